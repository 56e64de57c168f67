"""Which of PEFT's settings describe an adapter that can stay apart from its base: W x + scale * B A x, and no more."""

from collections.abc import Mapping
from typing import Any

# These choose the modules, ranks and scales, or matter only in training. Any other must be off, also a future one.
_HARMLESS = frozenset({
    "peft_type", "task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode",
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout", "fan_in_fan_out",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "init_lora_weights", "eva_config",
    "megatron_core", "qalora_group_size", "ensure_weight_tying", "runtime_config", "unsloth_fixed",
})  # fmt: skip
_LEAVE_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal")


def check_settings(settings: Mapping[str, Any]) -> None:
    hint = "which a resident adapter cannot have; load it with PEFT, and give the engine the model to merge"
    if (method := getattr(kind := settings.get("peft_type", "LORA"), "value", kind)) != "LORA":
        raise ValueError(f"the adapter's peft_type is {method!r:.40}, and only 'LORA' can be resident")
    for name, value in settings.items():
        if name not in _HARMLESS and value and (name, value) != ("bias", "none"):
            raise ValueError(f"the adapter has {name!s:.80}={value!r:.80}, {hint}")
    if (start := settings.get("init_lora_weights")) not in _LEAVE_THE_BASE:
        raise ValueError(f"the adapter has init_lora_weights={start!r:.40} and so a changed base, {hint}")
