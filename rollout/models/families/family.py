"""How a family of models differs from the plain decoder, which is Llama without biases."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rollout.kernels.moe.reference import Clamp
from rollout.models.mixers import AttentionSpec, Mixer, Recurrent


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
    shared_size: int = 0  # of an expert that every token goes through
    shared_gate: bool = False  # which is then behind a sigmoid gate
    # As in the kernels' `Router`. Sigmoid scores come with a correction.
    sigmoid: bool = False
    groups: tuple[int, int] = (1, 1)
    scale: float = 1.0
    fp32_router: bool = False  # its matrix
    clamp: Clamp | None = None  # such experts also have biases, as has their router, and transposed matrices
    beside_mlp: bool = False  # the layer has its dense MLP too, and each of the two has its own norms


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


class Names(NamedTuple):
    """Of the other modules, each within its parent."""

    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    attention: str = "self_attn"
    output: str = "o_proj"
    qk_norms: tuple[str, str] = ("q_norm", "k_norm")
    recurrent: str = "linear_attn"
    mlp: str = "mlp"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")  # or one name, if they are one matrix or there is no gate
    down: str = "down_proj"
    moe: str = "mlp"
    router: str = "gate"
    shared_expert: str = "mlp.shared_expert"  # within the layer


class PerLayerInputs(NamedTuple):
    """A second embedding of a token for each layer, which gates a small projection at that layer's end."""

    vocab_size: int
    size: int


PRE_NORMS, LLAMA_NAMES = Norms(), Names()


@dataclass(frozen=True)
class Family:
    """The functions take transformers' configuration of the language model."""

    supports: Callable[[Any], bool] = lambda config: True  # if not, the model is left to the generic path
    names: Names = LLAMA_NAMES
    norms: Norms = PRE_NORMS
    norm_eps: str = "rms_norm_eps"  # the setting that holds it
    qk_norm: Literal["head", "whole"] | None = None  # as in `AttentionSpec`
    zero_centered_norms: bool = False  # an RMSNorm multiplies by 1 + weight
    partial_rope: bool = False  # it obeys `partial_rotary_factor`
    interleaved_rope: Callable[[Any], bool] = lambda config: False  # it rotates neighbours, not the two halves
    rope_layers: Callable[[Any], Sequence[int] | None] = lambda config: None  # whether each has RoPE; by default all
    activation: Callable[[Any], str] = lambda config: config.hidden_act
    fused_qkv: bool = False  # it has `qkv_proj` in place of its parts
    scales: Callable[[Any], Scales] = lambda config: Scales()
    # From a layer's index and its plain attention, the attention that it has.
    attention: Callable[[Any, int, AttentionSpec], Mixer] = lambda config, index, plain: plain
    # By layer, the width of its dense MLP, or 0. By default, those without experts have `intermediate_size`.
    mlp_sizes: Callable[[Any], Sequence[int] | None] = lambda config: None
    layer_gains: bool = False  # each layer's output is multiplied by its `layer_scalar`
    per_layer_inputs: Callable[[Any], PerLayerInputs | None] = lambda config: None
    biases: Callable[[Any], Biases] = lambda config: Biases()
    # The layers that use the configuration's `sliding_window`: none, all, or those that `layer_types` says.
    sliding: Literal["none", "all", "layer_types"] = "none"
    # Those that it may have. "mlp" and "moe" mix no tokens, and all but the kinds of attention are `recurrent`.
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    per_layer_settings: frozenset[str] = frozenset()  # those that its `per_layer_config` may hold
    moe: Callable[[Any], MoESpec | None] = lambda config: None
    recurrent: Callable[[Any], Recurrent] | None = None
    # Prefixes of tensors that checkpoints have, and that transformers passes over too.
    unused: Callable[[Any], Sequence[str]] = lambda config: ()
    # Parts of the names in a live model, each with what the family's checkpoints have instead.
    checkpoint_names: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class VisionFamily:
    """A language model that we run, beside a vision tower that transformers runs."""

    prefix: str  # of the language model's weights
    text: Family | None = None  # by default, the one that its text configuration names
    # For M-RoPE. From the RoPE parameters and the number of frequencies, each frequency's axis: time, height or width.
    rope_axes: Callable[[Mapping[str, Any], int], tuple[int, ...]] | None = None
    checkpoint_names: tuple[tuple[str, str], ...] = ()  # as in `Family`, and for the tower too
    # From the whole configuration: tokens, each with the one in whose place it is looked up in every embedding.
    token_aliases: Callable[[Any], Mapping[int, int]] = lambda config: {}
