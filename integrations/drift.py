"""The distance between a trainer's logprobs and its sampler's. Importance ratios turn a wide one into no gradient."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from integrations.engine_options import autocast_dtype, compute_dtype
from rollout import Rollouts

_MOST_TOKENS = 256  # of a completion, which bounds the logits
CONSTRAINTS = ("regex", "json_schema", "ebnf")
_THRESHOLD, _FP8_THRESHOLD = 0.05, 0.2  # twice the gaps that rounding causes in SmolLM2-135M
_JITTERS = ("jitter_noise", "router_jitter_noise", "input_jitter_noise", "moe_jitter_eps")


class DriftWarning(UserWarning):
    """The trainer and the sampler disagree. `warnings.simplefilter("error", DriftWarning)` makes it end the run."""


class Probe(NamedTuple):
    """Some tokens, with the engine's logprobs of them at a temperature."""

    prompt: list[int]
    completion: list[int]
    logprobs: list[float]
    temperature: float


def choose_probe(
    trainer: Any, batch: Rollouts, sampling: Mapping[str, Any], score: Callable[..., list[list[float]]]
) -> Probe:
    """The longest sample's first tokens. They are scored anew if a plain pass cannot give their logprobs."""
    if not any(batch.completion_ids):
        return Probe([0], [], [], 1)
    row = max(range(len(batch)), key=lambda row: len(batch.completion_ids[row]))
    prompt, completion = batch.prompt_ids[row], batch.completion_ids[row][:_MOST_TOKENS]
    temperature = _comparable_temperature(sampling)
    config = trainer.accelerator.unwrap_model(trainer.model).config
    media = {getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")}
    if temperature is not None and "lora_path" not in sampling and media.isdisjoint((*prompt, *completion)):
        return Probe(prompt, completion, batch.logprobs[row][:_MOST_TOKENS], temperature)
    prompt = [token for token in prompt if token not in media] or [0]
    completion = [token for token in completion if token not in media]
    return Probe(prompt, completion, score([prompt], [completion])[0] if completion else [], 1)


@torch.no_grad()
def measure(trainer: Any, probe: Probe) -> Tensor:
    """The gap of each token, by a forward pass. Without a token it still runs: a sharded model needs every rank."""
    prompt, completion, logprobs, temperature = probe
    ids = torch.tensor([prompt + completion], device=trainer.args.device)
    kept = len(completion) + 1
    options = {"logits_to_keep": kept} if _takes_logits_to_keep(trainer.model) else {}
    with trainer.accelerator.autocast():
        output = trainer.model(input_ids=ids, use_cache=False, **options)
    _forget_forward(trainer.model_wrapped)
    logits = (output.logits if hasattr(output, "logits") else output[0])[0, -kept:-1].float()
    own = (logits / temperature).log_softmax(1).gather(1, ids[0, len(prompt) :, None])[:, 0]
    return (own.cpu() - torch.tensor(logprobs)).abs()


def reshapes(sampling: Mapping[str, Any]) -> bool:
    """Whether these options change the odds between tokens that stay possible."""
    shifts = dict(sampling.get("logit_bias") or {}).values()
    penalised = any(map(sampling.get, ("frequency_penalty", "presence_penalty", "custom_logit_processor")))
    return penalised or (sampling.get("repetition_penalty") or 1) != 1 or not set(shifts) <= {0, -math.inf}


def _comparable_temperature(sampling: Mapping[str, Any]) -> float | None:
    """That at which a forward pass gives the logprobs of this sampling; None if there is none."""
    mode = sampling.get("logprob_mode") or "tempered"
    if mode == "raw":
        return 1.0
    cut = (sampling.get("top_k") or -1) > 0 or (sampling.get("top_p") or 1) < 1 or sampling.get("min_p")
    adjusted = reshapes(sampling) or any(map(sampling.get, ("logit_bias", "min_new_tokens", *CONSTRAINTS)))
    if adjusted or (mode == "sampled" and (cut or sampling.get("temperature") == 0)):
        return None
    return float(sampling.get("temperature") or 1)


def _forget_forward(wrapped: Any) -> None:
    """ZeRO-3 prefetches what its last forward pass used. TRL's gathers the head itself, and fails if that is due."""
    optimizer = getattr(wrapped, "optimizer", None)
    offload: Any = getattr(optimizer, "parameter_offload", optimizer)
    if hasattr(offload, "get_param_coordinator") and not (trace := offload.get_param_coordinator()).is_invalid_trace():
        trace._invalidate_trace()


def _takes_logits_to_keep(model: nn.Module) -> bool:
    """Whether it does, or the transformers model that it wraps."""
    if "logits_to_keep" in inspect.signature(type(model).forward).parameters:
        return True
    inner = None if type(model).__module__.startswith("transformers") else next(model.children(), None)
    return inner is not None and _takes_logits_to_keep(inner)


class DriftAlarm:
    def __init__(self, threshold: float | None) -> None:
        """Without a threshold, it goes by the engine's number format."""
        self._threshold = threshold
        self._bar = threshold or _THRESHOLD

    def check(self, gap: float, trainer: Any, engine: Any) -> None:
        """Warn of a mean gap above the threshold, and again whenever it has doubled."""
        if gap <= self._bar:
            return
        stats = engine.stats()
        in_fp8 = stats["quantization"] == "fp8" or stats["kv_cache_dtype"] != "auto"
        threshold = self._threshold or (_FP8_THRESHOLD if in_fp8 else _THRESHOLD)
        if gap <= threshold:
            self._bar = threshold
            return
        self._bar = 2 * gap if math.isfinite(gap) else self._bar
        causes = "; ".join(_causes(trainer, stats))
        warnings.warn(
            f"At step {trainer.state.global_step}, the trainer's logprobs are {gap:.3g} from the sampler's on average, "
            f"more than {threshold:g}. That biases the gradient, and an importance correction may zero it. "
            f"Likely causes: {causes}",
            DriftWarning,
            stacklevel=2,
        )


def _causes(trainer: Any, stats: Mapping[str, Any]) -> list[str]:
    """Those that can be seen come first."""
    model = trainer.model
    modules = list(model.modules())
    config = trainer.accelerator.unwrap_model(model).config
    text = config.get_text_config()
    own, sampler = compute_dtype(trainer), getattr(torch, stats["dtype"])
    how = "" if autocast_dtype(trainer) is None else " under autocast"

    def any_module_sets(*names: str) -> bool:
        values = (getattr(module, name, None) for module in modules for name in names)
        return any(isinstance(value, int | float) and value > 0 for value in values)

    dropout = any(isinstance(each, nn.Dropout) and each.p for each in modules)
    dropout = dropout or any_module_sets("attention_dropout", "dropout", "hidden_dropout", "layerdrop")
    rounded = any(name.endswith("inv_freq") and buffer.itemsize == 2 for name, buffer in model.named_buffers())
    seen = {
        "NEFTune adds noise to the trainer's embeddings, so unset neftune_noise_alpha": (
            model.training and any_module_sets("neftune_noise_alpha")
        ),
        "dropout is on in the trainer's model": model.training and dropout,
        "router jitter adds noise to the trainer's experts, so set it to 0 in the model's configuration": (
            model.training and any_module_sets(*_JITTERS)
        ),
        "the trainer's base is quantised, and its kernels round otherwise than the engine's": (
            getattr(config, "quantization_config", None)
        ),
        "the engine rounds its weights to FP8": stats["quantization"] == "fp8",
        "the engine rounds its keys and values to FP8": stats["kv_cache_dtype"] != "auto",
        f"the trainer computes in {own}{how} and the engine in {sampler}, so set both to one": own != sampler,
        "the trainer computes in fp8": trainer.accelerator.mixed_precision == "fp8",
        "its RoPE frequencies were rounded to 16 bits, as model.to(dtype) does: load it with dtype= instead": rounded,
        "SDPA drops this model's soft cap: train with attn_implementation='eager'": (
            getattr(text, "attn_logit_softcapping", None) and getattr(text, "_attn_implementation", None) == "sdpa"
        ),
    }
    possible = {
        "rounding sends tokens to other experts": getattr(text, "num_experts_per_tok", None),
        f"both round to {own}{how}, each in its own way": own == sampler != torch.float32,
        "Liger's kernels replace the trainer's layers": getattr(trainer.args, "use_liger_kernel", False),
        "the weights changed outside an optimizer step, so that no push followed": True,
        "the trainer's logprobs lack the sampler's temperature, truncation or penalties": True,
        "the trainer's padding, positions or patched forward pass differ from the plain model's": True,
    }
    return [cause for cause, holds in (seen | possible).items() if holds]
