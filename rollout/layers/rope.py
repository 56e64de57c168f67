"""Rotary position embeddings (RoPE): from a configuration to the table that the kernels read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rollout.common import checks

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


def read_rope(config: Any, dim: int) -> tuple[tuple[float, ...], float]:
    """Frequencies, and the factor on sines and cosines."""
    rope, scale = config.rope_parameters, 1.0
    kind = rope["rope_type"]
    theta = checks.number("the model's rope_theta", rope["rope_theta"], 0, 1e30, above=True)
    if kind != "default" and rope.get("factor") is not None:
        checks.number("the model's RoPE factor", rope["factor"], 0, 1e30, above=True)
    with torch.device("cpu"):
        # "dynamic" changes nothing within max_position_embeddings, which is where the context ends.
        if kind in ("default", "dynamic"):
            frequencies = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
        else:
            try:
                frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
            except (KeyError, TypeError, ArithmeticError) as error:
                raise ValueError(f"the model's {kind} RoPE parameters are not valid: {error}") from error
    if not frequencies.isfinite().all():
        raise ValueError(f"the model's RoPE parameters give frequencies that are not finite: {rope}")
    return tuple(frequencies.tolist()), checks.number("the model's RoPE attention_factor", scale, 0, 1e30, above=True)


def rope_table(frequencies: Sequence[float], scale: float, context: int) -> torch.Tensor:
    """fp32 [context, dim]: cosines, then sines."""
    positions = torch.arange(context, dtype=torch.float32, device="cpu")
    angles = positions[:, None] * torch.tensor(frequencies, dtype=torch.float32, device="cpu")
    return torch.cat([angles.cos(), angles.sin()], dim=1) * scale
