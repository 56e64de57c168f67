"""How a family of models differs from the plain decoder, which is Llama without biases."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rollout.kernels.gated_delta.reference import GatedDeltaShape


class Biases(NamedTuple):
    qkv: bool = False
    output: bool = False
    mlp: bool = False


def attention_biases(config: Any) -> Biases:
    return Biases(qkv=bool(config.attention_bias), output=bool(config.attention_bias))


class MoESpec(NamedTuple):
    experts: int
    top_k: int  # experts for each token
    intermediate_size: int  # of one expert
    renormalize: bool  # a token's top-k weights add up to one
    layers: tuple[bool, ...]  # whether each has experts
    shared_size: int = 0  # of an expert that every token goes through, behind a sigmoid gate


class Scales(NamedTuple):
    embedding: float = 1.0
    scores: float | None = None  # of attention; by default, one over the root of a head's width
    score_cap: float = 0.0  # scores become cap * tanh(scores / cap)
    branch: float = 1.0  # on what attention and the MLP add to the residual stream
    logits: float = 1.0
    logit_cap: float = 0.0


class Norms(NamedTuple):
    """The names of a layer's RMSNorms, where it has them. Those after a branch come before the residual's add."""

    before_attention: str | None = "input_layernorm"
    before_mlp: str | None = "post_attention_layernorm"
    after_attention: str | None = None
    after_mlp: str | None = None


PRE_NORMS = Norms()


@dataclass(frozen=True)
class Family:
    """The functions take transformers' configuration of the language model."""

    norms: Norms = PRE_NORMS
    qk_norm: Literal["head", "whole"] | None = None  # an RMSNorm on each query and key head, or over all of them
    zero_centered_norms: bool = False  # an RMSNorm multiplies by 1 + weight
    partial_rope: bool = False  # it obeys `partial_rotary_factor`
    interleaved_rope: bool = False  # it rotates neighbours, not the two halves
    rope_layers: Callable[[Any], Sequence[int] | None] = lambda config: None  # whether each has RoPE; by default all
    activation: str = "hidden_act"  # the setting that names it
    fused: tuple[str, ...] = ()  # which of "qkv_proj" and "gate_up_proj" it has, in place of their parts
    scales: Callable[[Any], Scales] = lambda config: Scales()
    output_gate: bool = False  # `q_proj` also gives a sigmoid gate for each head's output
    biases: Callable[[Any], Biases] = lambda config: Biases()
    # The layers that use the configuration's `sliding_window`: none, all, or those that `layer_types` says.
    sliding: Literal["none", "all", "layer_types"] = "none"
    moe: Callable[[Any], MoESpec | None] = lambda config: None
    # The layers that `layer_types` calls "linear_attention".
    recurrent: Callable[[Any], GatedDeltaShape] | None = None
    unused: tuple[str, ...] = ()  # prefixes of tensors that checkpoints have, and transformers passes over too
    # Parts of the names in a live model, each with what the family's checkpoints have instead.
    checkpoint_names: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class VisionFamily:
    """A language model that we run, beside a vision tower that transformers runs."""

    prefix: str  # of the language model's weights
    text: Family | None = None  # by default, the one that its text configuration names
    # For M-RoPE. From the RoPE parameters and the number of frequencies, each frequency's axis: time, height or width.
    rope_axes: Callable[[Mapping[str, Any], int], tuple[int, ...]] | None = None
