"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL, which place an image's tokens by M-RoPE."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from rollout.common import checks
from rollout.models.families.family import VisionFamily
from rollout.models.families.qwen import QWEN2, QWEN3


def _sections(rope: Mapping[str, Any], default: list[int]) -> list[int]:
    given = checks.listing("mrope_section", rope.get("mrope_section", default), 3)
    return [checks.integer("a size in mrope_section", size, 0) for size in given]


def _contiguous_axes(rope: Mapping[str, Any], frequencies: int) -> tuple[int, ...]:
    sizes = _sections(rope, [16, 24, 24])
    if sum(sizes) != frequencies:
        raise ValueError(f"the model's mrope_section {sizes} must add up to half of its head size, {frequencies}")
    return tuple(axis for axis, size in enumerate(sizes) for _ in range(size))


def interleaved_axes(default: list[int], rope: Mapping[str, Any], frequencies: int) -> tuple[int, ...]:
    """The axes take turns, and time gets what is left."""
    sizes = _sections(rope, default)
    return tuple(index % 3 if index < 3 * sizes[index % 3] else 0 for index in range(frequencies))


OLDER_NAMES = (("model.language_model.", "model."), ("model.visual.", "visual."))
QWEN2_VL = VisionFamily("model.language_model", QWEN2, _contiguous_axes, OLDER_NAMES)
QWEN3_VL = VisionFamily(
    "model.language_model", replace(QWEN3, sliding="none"), partial(interleaved_axes, [24, 20, 20]), OLDER_NAMES
)
