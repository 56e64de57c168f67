"""How a family of models differs from the plain decoder, which is Llama without biases."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class Biases(NamedTuple):
    qkv: bool = False
    output: bool = False
    mlp: bool = False


class MoESpec(NamedTuple):
    experts: int
    top_k: int  # experts for each token
    intermediate_size: int  # of one expert
    renormalize: bool  # a token's top-k weights add up to one
    layers: tuple[bool, ...]  # whether each has experts


@dataclass(frozen=True)
class Family:
    """The functions take transformers' configuration of the language model."""

    qk_norm: bool = False  # an RMSNorm on each query and key head
    biases: Callable[[Any], Biases] = lambda config: Biases()
    # The layers that use the configuration's `sliding_window`: none, all, or those that `layer_types` says.
    sliding: Literal["none", "all", "layer_types"] = "none"
    moe: Callable[[Any], MoESpec | None] = lambda config: None
    # Parts of the names in a live model, each with what the family's checkpoints have instead.
    checkpoint_names: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class VisionFamily:
    """A language model that we run, beside a vision tower that transformers runs."""

    prefix: str  # of the language model's weights
    text: Family | None = None  # by default, the one that its text configuration names
    # For M-RoPE. From the RoPE parameters and the number of frequencies, each frequency's axis: time, height or width.
    rope_axes: Callable[[Mapping[str, Any], int], tuple[int, ...]] | None = None
