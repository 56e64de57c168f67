"""Which of PEFT's settings describe an adapter that can stay apart from its base: W x + scale * B A x, and no more."""

import re
from collections.abc import Collection, Mapping
from typing import Any

_NEWEST_PEFT = [0, 22]  # whose settings are all in the next two sets

# These choose the modules, ranks and scales, or matter only in training or to an `init_lora_weights`.
_HARMLESS = frozenset(
    {
        "peft_type",
        "task_type",
        "auto_mapping",
        "peft_version",
        "base_model_name_or_path",
        "revision",
        "inference_mode",
        "r",
        "lora_alpha",
        "rank_pattern",
        "alpha_pattern",
        "use_rslora",
        "lora_dropout",
        "fan_in_fan_out",
        "target_modules",
        "target_parameters",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "init_lora_weights",
        "eva_config",
        "loftq_config",
        "corda_config",
        "astra_config",
        "lora_ga_config",
        "megatron_core",
        "qalora_group_size",
        "ensure_weight_tying",
        "runtime_config",
        "merge_weights",
    }
)
# These change the arithmetic, or bring other tensors.
_VARIANTS = frozenset(
    {
        "bias",
        "lora_bias",
        "modules_to_save",
        "trainable_token_indices",
        "layer_replication",
        "use_dora",
        "use_qalora",
        "use_bdlora",
        "alora_invocation_tokens",
        "arrow_config",
        "kasa_config",
        "velora_config",
        "monteclora_config",
        "megatron_config",
        "enable_lora",
    }
)
_LEAVE_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def check_settings(settings: Mapping[str, Any]) -> None:
    hint = "which a resident adapter cannot have; load it with PEFT, and give the engine the model to merge"
    kind = settings.get("peft_type", "LORA")
    method = getattr(kind, "value", kind)
    if method != "LORA":
        raise ValueError(f"the adapter's peft_type is {method!r:.40}, and only 'LORA' can be resident")
    variant = find_variant(settings)
    if variant is not None:
        raise ValueError(f"the adapter has {variant}, {hint}")
    start = settings.get("init_lora_weights")
    if start not in _LEAVE_THE_BASE:
        raise ValueError(f"the adapter has init_lora_weights={start!r:.40} and so a changed base, {hint}")
    check_alpha(settings)


def check_alpha(settings: Mapping[str, Any]) -> None:
    if settings.get("lora_alpha") == 0:
        raise ValueError("the adapter has lora_alpha=0, which multiplies it by 0: set it to the value used in training")


def peft_release(settings: Mapping[str, Any]) -> list[int]:
    """Major and minor, of the PEFT that wrote them. Empty if they do not say."""
    return [int(number) for number in re.findall(r"\d{1,9}", str(settings.get("peft_version")))[:2]]


def find_variant(settings: Mapping[str, Any], besides: Collection[str] = ()) -> str | None:
    """A setting, with its value, that makes the adapter more than plain LoRA or may do so."""
    release = peft_release(settings)
    for name, value in settings.items():
        if not value or name in _HARMLESS or name in besides or (name, value) == ("bias", "none"):
            continue
        if name in _VARIANTS or _may_be_variant(str(name), value, from_newer_peft=release > _NEWEST_PEFT):
            return f"{name!s:.80}={value!r:.80}"
    return None


def _may_be_variant(name: str, value: Any, from_newer_peft: bool) -> bool:
    """Trainers leave notes of their own among the settings. PEFT and its forks turn a variant on in one of two ways."""
    if name.startswith("_") or "unsloth" in name or isinstance(value, str):
        return False
    return from_newer_peft or value is True or name.endswith("_config")
