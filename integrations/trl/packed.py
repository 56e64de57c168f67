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
from integrations.trl.merging import MergedPasses, Samples, fitting, joined, may_merge
from integrations.trl.siblings import has_trls_loss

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
        # Whether a micro-batch has images is known only in its turn.
        self._may_merge = may_merge(trainer) and not hasattr(trainer.processing_class, "image_processor")
        self._merged = MergedPasses(trainer) if self._may_merge and has_trls_loss(trainer) else None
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
        if self._merged is not None and torch.is_grad_enabled():
            self._merged.count()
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
        samples = Samples.unpadded(input_ids, attention_mask, logits_to_keep, sampling_mask)
        size = batch_size or len(input_ids)
        aux_losses: list[Tensor] = []

        def run(own: Samples) -> Tensor:
            """[logprobs and perhaps entropies, samples, tokens]"""
            options = {"return_entropy": compute_entropy, "return_aux_loss": compute_aux_loss}
            result = self._logprobs(model, own.prompts, own.completions, candidates=own.candidates, **options)
            result = result if isinstance(result, tuple) else (result,)
            aux_losses.extend(result[1 + compute_entropy :])
            return torch.stack(result[: 1 + compute_entropy])

        results, parts = [], samples.split(size)
        merges = self._may_merge and not compute_aux_loss  # which is a mean over one micro-batch
        if merges and self._merged is not None and torch.is_grad_enabled() and len(parts) == 1:
            results.append(self._merged.results(model, parts.pop(), run))
        while parts:
            count = fitting(parts, size * input_ids.shape[1]) if merges and not torch.is_grad_enabled() else 1
            results.append(run(joined(parts[:count])))
            del parts[:count]
        whole = torch.cat([functional.pad(each, (0, logits_to_keep - each.shape[2])) for each in results], 1)
        return whole[0], whole[1] if compute_entropy else None, torch.stack(aux_losses).mean() if aux_losses else None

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
