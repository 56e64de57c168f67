"""`rollout.token_logprobs` in place of TRL's own pass, for the policy's, the old and the reference logprobs."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
import trl
from torch import Tensor
from torch.nn import functional

import rollout
from integrations.engine_options import compute_dtype
from integrations.hf_trainer import RolloutCallback

logger = logging.getLogger("rollout")

SEAM = "_get_per_token_logps_and_entropies"
_FOLLOWED = (
    "model",
    "input_ids",
    "attention_mask",
    "logits_to_keep",
    "batch_size",
    "compute_entropy",
    "compute_aux_loss",
    "sampling_mask",
)

Result = tuple[Tensor, Tensor | None, Tensor | None]  # logprobs, entropies and the auxiliary loss


class PackedPass:
    """Where it does not apply, it raises if it is `required`. If not, it keeps TRL's pass and logs why, once."""

    def __init__(self, trainer: Any, callback: RolloutCallback, *, required: bool, exact: bool, named: bool) -> None:
        """`named` says whether pushes make the adapter a resident one."""
        self._trainer, self._callback = trainer, callback
        self._own: Callable[..., Result] = getattr(trainer, SEAM)
        self._required, self._exact, self._named = required, exact, named
        self._logged: set[str] = set()
        self._temperature = trainer.temperature  # TRL's head and the sampler also keep the first
        # A subclass's pass may compute anything.
        overridden = not getattr(self._own, "__module__", "").startswith(f"{trl.__name__}.")
        self._obstacle = f"the trainer has its own {SEAM}" if overridden else None

    @cached_property
    def applies(self) -> bool:
        """To the policy in training. Asked with no samples, because rows are regrouped before its first pass."""
        if self._obstacle is not None:
            return False
        try:
            with torch.no_grad(), self._trainer.accelerator.autocast():
                rollout.token_logprobs(self._trainer.model, [], [])
        except rollout.UnsupportedError:
            return False
        return True

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        given = inspect.signature(self._own).bind(*args, **kwargs).arguments
        obstacle = self._obstacle or self._other_inputs(given)
        if obstacle is None:
            try:
                return self._run(**{name: value for name, value in given.items() if name in _FOLLOWED})
            except rollout.UnsupportedError as error:
                obstacle = str(error)
        self._give_up("TRL's own padded pass computes the logprobs", obstacle)
        return self._own(*args, **kwargs)

    def _give_up(self, consequence: str, reason: str) -> None:
        if self._required:
            raise ValueError(f"packed=True, but {reason}")
        if consequence + reason not in self._logged:
            self._logged.add(consequence + reason)
            logger.warning("%s, because %s", consequence, reason)

    def _other_inputs(self, given: Mapping[str, Any]) -> str | None:
        """The ranks agree on it, since under ZeRO-3 the two passes gather in different ways."""
        others = any(_is_given(value) for name, value in given.items() if name not in _FOLLOWED)
        if hasattr(self._trainer.processing_class, "image_processor"):
            accelerator = self._trainer.accelerator
            others = bool(accelerator.gather(torch.tensor([others], device=accelerator.device).int()).any())
        return "the batch has images, or other inputs beside its tokens" if others else None

    def _run(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        sampling_mask: Tensor | None = None,
    ) -> Result:
        """Prompts are padded on the left, and the completions' `logits_to_keep` columns on the right."""
        rows = input_ids.masked_fill(attention_mask == 0, -1).cpu().numpy()
        prompts = [row[row >= 0] for row in rows[:, :-logits_to_keep]]
        completions = [row[row >= 0] for row in rows[:, -logits_to_keep:]]
        options = {"return_entropy": compute_entropy, "return_aux_loss": compute_aux_loss}
        results, size = [], batch_size or len(rows)
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            candidates = None if sampling_mask is None else sampling_mask[part]
            result = self._logprobs(model, prompts[part], completions[part], candidates=candidates, **options)
            results.append(result if isinstance(result, tuple) else (result,))

        def joined(index: int) -> Tensor:
            return torch.cat(
                [functional.pad(each[index], (0, logits_to_keep - each[index].shape[1])) for each in results]
            )

        aux_loss = torch.stack([each[-1] for each in results]).mean() if compute_aux_loss else None
        return joined(0), joined(1) if compute_entropy else None, aux_loss

    def _logprobs(self, model: Any, prompts: Any, completions: Any, **options: Any) -> Any:
        trainer = self._trainer
        options |= {
            "temperature": self._temperature,
            "fp32_head": bool(getattr(trainer.args, "cast_lm_head_to_fp32", False)),
        }
        if self._exact:
            try:
                self._check_engine()
                dtype = compute_dtype(trainer)  # which FSDP's or DeepSpeed's casts may bring about without autocast
                with torch.autocast(trainer.args.device.type, dtype, enabled=dtype != torch.float32):
                    return rollout.token_logprobs(model, prompts, completions, exact=True, **options)
            except rollout.UnsupportedError as error:
                self._give_up("The trainer's logprobs are not the sampler's to the bit", str(error))
                self._exact = False
        with trainer.accelerator.autocast():
            return rollout.token_logprobs(model, prompts, completions, **options)

    def _check_engine(self) -> None:
        engine, trainer = self._callback.engine, self._trainer
        stats = engine.stats()
        fp32_head = any(name.endswith("lm_head.weight") for name in stats["fp32_weights"])
        differences = {
            "is not deterministic": not stats["deterministic"],
            "has quantised weights": stats["quantization"] is not None,
            "has a quantised KV cache": stats["kv_cache_dtype"] != "auto",
            "has several ranks": stats["tp_size"] > 1,
            "has another dtype than the trainer": getattr(torch, stats["dtype"]) != compute_dtype(trainer),
            "is on another kind of device": torch.device(stats["device"]).type != trainer.args.device.type,
            "has a page_size other than its default": stats["device"] != "cpu" and stats["pages"]["size"] != 64,
            "has an fp32 head, and the trainer has none": fp32_head
            and not getattr(trainer.args, "cast_lm_head_to_fp32", False),
            "does not merge the adapter": self._named or getattr(engine, "keeps_adapter_apart", False),
        }
        for difference, present in differences.items():
            if present:
                raise rollout.UnsupportedError(f"the engine {difference}")


def _is_given(value: Any) -> bool:
    return any(map(_is_given, value)) if isinstance(value, list | tuple) else value is not None
