"""TRL pads its prompts on the left. What else enters its forward pass has to agree with that."""

from __future__ import annotations

from typing import Any

from torch import nn


def align_padding(trainer: Any) -> None:
    if hasattr(trainer.processing_class, "tokenizer"):
        # The processor pads the token types, which place the images. On the right they would miss the shorter prompts'.
        trainer.processing_class.tokenizer.padding_side = "left"
    models = [getattr(trainer, name, None) for name in ("model", "ref_model", "teacher_model")]
    for model in filter(None, [*models, *getattr(trainer, "teacher_models", {}).values()]):
        for module in model.modules():
            # GPT-2 and its kin learn absolute positions, and count the padding among them.
            if isinstance(getattr(module, "wpe", None), nn.Embedding) and not hasattr(module, "_skips_padding"):
                module._skips_padding = module.register_forward_pre_hook(_skip_padding, with_kwargs=True)


def _skip_padding(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    mask = kwargs.get("attention_mask")  # [rows, tokens]
    placed = kwargs.get("position_ids") is not None or kwargs.get("past_key_values") is not None
    if placed or mask is None or mask.ndim != 2:
        return args, kwargs
    return args, {**kwargs, "position_ids": (mask.long().cumsum(1) - 1).clamp(min=0)}
