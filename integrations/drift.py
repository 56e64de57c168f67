"""The distance between a trainer's logprobs and its sampler's. Importance ratios turn a wide one into no gradient."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rollout import Rollouts

_MOST_TOKENS = 256  # of a completion, which bounds the logits
# With one of these, the sampler's logprobs are not those of the model's plain forward pass on the ids.
_ADJUSTING = (
    "frequency_penalty", "presence_penalty", "logit_bias", "min_new_tokens", "regex", "json_schema", "ebnf",
    "custom_logit_processor",
)  # fmt: skip


class DriftWarning(UserWarning):
    """The trainer and the sampler disagree. `warnings.simplefilter("error", DriftWarning)` makes it end the run."""


def measure(trainer: Any, batch: Rollouts, sampling: Mapping[str, Any]) -> Tensor:
    """The gaps of some tokens, by a forward pass; none where a plain one cannot give the sampler's logprobs."""
    temperature = _comparable_temperature(sampling)
    image = getattr(trainer.accelerator.unwrap_model(trainer.model).config, "image_token_id", None)
    has_images = image is not None and any(image in ids for ids in (*batch.prompt_ids, *batch.completion_ids))
    plain = temperature is not None and "lora_path" not in sampling and not has_images
    with trainer.accelerator.autocast():
        gaps = _forward_gaps(trainer.model, trainer.args.device, batch if plain else None, temperature or 1)
    _forget_forward(trainer.model_wrapped)
    return gaps


def _comparable_temperature(sampling: Mapping[str, Any]) -> float | None:
    """That at which a forward pass gives the logprobs of this sampling; None if there is none."""
    mode = sampling.get("logprob_mode") or "tempered"
    if mode == "raw":
        return 1.0
    cut = (sampling.get("top_k") or -1) > 0 or (sampling.get("top_p") or 1) < 1 or sampling.get("min_p")
    adjusted = any(map(sampling.get, _ADJUSTING)) or (sampling.get("repetition_penalty") or 1) != 1
    if adjusted or (mode == "sampled" and (cut or sampling.get("temperature") == 0)):
        return None
    return float(sampling.get("temperature") or 1)


@torch.no_grad()
def _forward_gaps(model: nn.Module, device: torch.device, batch: Rollouts | None, temperature: float) -> Tensor:
    """Over the longest sample's first tokens. Without a sample it still runs: a sharded model needs every rank."""
    prompt, completion, logprobs = [0], [], []
    if batch is not None and len(batch):
        row = max(range(len(batch)), key=lambda row: len(batch.completion_ids[row]))
        prompt, completion = batch.prompt_ids[row], batch.completion_ids[row][:_MOST_TOKENS]
        logprobs = batch.logprobs[row][:_MOST_TOKENS]
    ids, kept = torch.tensor([prompt + completion], device=device), len(completion) + 1
    sparing = any("logits_to_keep" in inspect.signature(type(each).forward).parameters for each in _outer(model))
    output = model(input_ids=ids, use_cache=False, **({"logits_to_keep": kept} if sparing else {}))
    logits = (output.logits if hasattr(output, "logits") else output[0])[0, -kept:-1].float()
    own = (logits / temperature).log_softmax(1).gather(1, ids[0, len(prompt) :, None])[:, 0]
    return (own.cpu() - torch.tensor(logprobs)).abs()


def _forget_forward(wrapped: Any) -> None:
    """ZeRO-3 prefetches what its last forward pass used. TRL's gathers the head itself, and fails if that is due."""
    optimizer = getattr(wrapped, "optimizer", None)
    offload: Any = getattr(optimizer, "parameter_offload", optimizer)
    if hasattr(offload, "get_param_coordinator") and not (trace := offload.get_param_coordinator()).is_invalid_trace():
        trace._invalidate_trace()


def _outer(model: nn.Module) -> list[nn.Module]:
    """Its wrappers and itself."""
    found = [model]
    while not type(found[-1]).__module__.startswith("transformers") and (inner := next(found[-1].children(), None)):
        found.append(inner)
    return found


class DriftAlarm:
    def __init__(self, threshold: float) -> None:
        self._threshold = self._bar = threshold

    def check(self, gap: float, step: int, model: nn.Module, autocast: torch.dtype | None, engine: Any) -> None:
        """Warn of a mean gap above the threshold, and again whenever it has doubled."""
        if gap <= self._bar:
            return
        self._bar = 2 * gap if math.isfinite(gap) else self._bar
        causes = "; ".join(_causes(model, autocast, engine.stats()))
        warnings.warn(
            f"At step {step}, the trainer's logprobs are {gap:.3g} from the sampler's on average, more than "
            f"{self._threshold:g}. That biases the gradient, and an importance correction may zero it. "
            f"Likely causes: {causes}",
            DriftWarning,
            stacklevel=2,
        )


def _causes(model: nn.Module, autocast: torch.dtype | None, stats: Mapping[str, Any]) -> list[str]:
    """Those that can be seen come first."""
    modules, sampler = list(model.modules()), getattr(torch, stats["dtype"])
    trainer = autocast or max(model.parameters(), key=lambda each: getattr(each, "ds_numel", each.numel())).dtype
    dropout = any(
        (isinstance(each, nn.Dropout) and each.p) or getattr(each, "attention_dropout", 0) for each in modules
    )
    config = next((each.config for each in modules if hasattr(getattr(each, "config", None), "model_type")), None)
    rounded = any(name.endswith("inv_freq") and buffer.itemsize == 2 for name, buffer in model.named_buffers())
    seen = {
        "dropout is on in the trainer's model": dropout and model.training,
        f"the trainer computes in {trainer} and the engine in {sampler}, so set both to one": trainer != sampler,
        "its RoPE frequencies were rounded to 16 bits, as model.to(dtype) does: load it with dtype= instead": rounded,
        "SDPA drops this model's soft cap: train with attn_implementation='eager'": (
            getattr(config, "attn_logit_softcapping", None) and getattr(config, "_attn_implementation", None) == "sdpa"
        ),
        "rounding sends tokens to other experts": getattr(config, "num_experts_per_tok", None),
    }
    return [
        *(cause for cause, holds in seen.items() if holds),
        "the weights changed outside an optimizer step, so that no push followed",
        "the trainer's logprobs lack the sampler's temperature, truncation or penalties",
        "the trainer's padding, positions or patched forward pass differ from the plain model's",
    ]
