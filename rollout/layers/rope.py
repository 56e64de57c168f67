"""Rotary position embeddings (RoPE): from a configuration to the table that the kernels read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rollout.common import checks

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")


class RopeSpec(NamedTuple):
    frequencies: tuple[float, ...]  # fewer than half a head's width, if only a part of it is rotated
    scale: float = 1.0  # on sines and cosines


NO_ROPE = RopeSpec((0.0,))


def rope_parameters(config: Any, layer_type: str) -> Mapping[str, Any]:
    """Some models have them for each type of layer."""
    return config.rope_parameters.get(layer_type, config.rope_parameters)


def read_rope(config: Any, layer_type: str, dim: int) -> RopeSpec:
    """For `dim` rotated dimensions."""
    rope, scale = rope_parameters(config, layer_type), 1.0
    which = {"layer_type": layer_type} if layer_type in config.rope_parameters else {}
    kind = rope["rope_type"]
    theta = checks.number("the model's rope_theta", rope["rope_theta"], 0, 1e30, above=True)
    if kind != "default" and rope.get("factor") is not None:
        checks.number("the model's RoPE factor", rope["factor"], 0, 1e30, above=True)
    with torch.device("cpu"):
        # "dynamic" changes nothing within max_position_embeddings, which is where the context ends.
        # Under "longrope" it ends before the short factors would give way to the long ones.
        if kind in ("default", "dynamic", "proportional"):
            frequencies = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
            if kind == "proportional":
                frequencies[int(rope.get("partial_rotary_factor", 1) * dim // 2) :] = 0
                frequencies /= rope.get("factor") or 1
        else:
            try:
                frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, **which)
            except (KeyError, TypeError, ArithmeticError) as error:
                raise ValueError(f"the model's {kind} RoPE parameters are not valid: {error}") from error
    if not frequencies.isfinite().all():
        raise ValueError(f"the model's RoPE parameters give frequencies that are not finite: {rope}")
    scale = checks.number("the model's RoPE attention_factor", scale, 0, 1e30, above=True)
    return RopeSpec(tuple(frequencies.tolist()), scale)


def rope_table(rope: RopeSpec, context: int) -> torch.Tensor:
    """fp32 [context, rotated]: cosines, then sines."""
    positions = torch.arange(context, dtype=torch.float32, device="cpu")
    angles = positions[:, None] * torch.tensor(rope.frequencies, dtype=torch.float32, device="cpu")
    return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.scale
