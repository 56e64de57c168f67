"""The kinds of block that mix tokens, as sizes: what each keeps of a row, and how it is divided among ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch

from rollout.common import checks
from rollout.kernels.gated_delta.reference import GatedDeltaShape
from rollout.layers.cache_spec import KVCacheSpec, StateSpec

Divide = Callable[[str, int], int]  # from what a count is of, and the count, to one rank's share


@dataclass(frozen=True)
class AttentionSpec:
    cache: KVCacheSpec
    qk_norm: Literal["head", "whole"] | None = None  # an RMSNorm on each query and key head, or over all of them
    value_norm: bool = False  # on each value head, with no weight
    output_gate: bool = False  # `q_proj` also gives a sigmoid gate for each head's output
    sinks: bool = False
    keys_as_values: bool = False  # there is no `v_proj`
    source: int | None = None  # the earlier layer whose cache it reads, if it has none of its own
    bidirectional_images: bool = False  # an image's tokens all see each other

    def shard(self, size: int, divide: Divide) -> AttentionSpec:
        if self.qk_norm == "whole":
            raise ValueError("tp_size does not work with this model, which norms its queries across all heads")
        heads, kv_heads = divide("attention heads", self.cache.heads), self.cache.kv_heads
        kv_heads = 1 if size % kv_heads == 0 else divide("key and value heads", kv_heads)
        return replace(self, cache=replace(self.cache, heads=heads, kv_heads=kv_heads))


@dataclass(frozen=True)
class LatentSpec:
    """Multi-head latent attention (MLA)."""

    heads: int
    query_rank: int | None  # of the queries' own down-projection, if they have one
    latent: int
    key_dim: int  # without the rotary part
    rotary_dim: int
    value_dim: int

    def __post_init__(self) -> None:
        _check_sizes("latent attention", {name: size for name, size in vars(self).items() if size is not None})

    @property
    def cache(self) -> KVCacheSpec:
        return KVCacheSpec(self.heads, 1, self.latent + self.rotary_dim, latent=self.latent)

    def shard(self, size: int, divide: Divide) -> LatentSpec:
        """Every rank caches the whole latent."""
        return replace(self, heads=divide("attention heads", self.heads))


@dataclass(frozen=True)
class GatedDeltaSpec:
    shape: GatedDeltaShape

    def __post_init__(self) -> None:
        shape = self.shape
        _check_sizes("linear attention", dict(zip(shape._fields, shape[:-1], strict=False)))
        if shape.value_heads % shape.key_heads:
            raise ValueError(f"linear attention's {shape.value_heads} value heads are no multiple of its key heads")
        for dim in (shape.key_dim, shape.value_dim):
            if dim & (dim - 1) or dim > 256:
                raise ValueError(f"the heads of linear attention must be a power of two wide, up to 256, not {dim}")

    @property
    def states(self) -> tuple[StateSpec, ...]:
        _, heads, key_dim, value_dim, conv_width, _ = self.shape
        return StateSpec((heads, conv_width, 2 * key_dim + value_dim)), StateSpec(
            (heads, key_dim, value_dim), torch.float32
        )

    def shard(self, size: int, divide: Divide) -> GatedDeltaSpec:
        key_heads = divide("key heads of linear attention", self.shape.key_heads)
        return GatedDeltaSpec(self.shape._replace(key_heads=key_heads, value_heads=self.shape.value_heads // size))


@dataclass(frozen=True)
class Mamba2Spec:
    heads: int
    head_dim: int
    groups: int  # of heads that share B and C, and are normed together
    state_dim: int
    conv_width: int
    conv_bias: bool
    bias: bool  # of the projections
    dt_limits: tuple[float, float]

    def __post_init__(self) -> None:
        _check_sizes("Mamba layers", dict([*vars(self).items()][:5]))
        if self.heads % self.groups:
            raise ValueError(f"the {self.heads} heads of the model's Mamba layers are no multiple of their groups")
        if self.state_dim & (self.state_dim - 1) or max(self.state_dim, self.head_dim) > 256:
            raise ValueError(
                "a Mamba layer's heads and state may be up to 256 wide, and the state a power of two, "
                f"not {self.head_dim} and {self.state_dim}"
            )

    @property
    def channels(self) -> tuple[int, int, int]:
        """Of the convolution: x, B and C."""
        return self.heads * self.head_dim, self.groups * self.state_dim, self.groups * self.state_dim

    @property
    def states(self) -> tuple[StateSpec, ...]:
        matrices = StateSpec((self.heads, self.head_dim, self.state_dim), torch.float32)
        return StateSpec((self.conv_width, sum(self.channels))), matrices

    def shard(self, size: int, divide: Divide) -> Mamba2Spec:
        return replace(self, groups=divide("groups of Mamba heads", self.groups), heads=self.heads // size)


@dataclass(frozen=True)
class ShortConvSpec:
    """A convolution between two gates."""

    channels: int
    conv_width: int
    bias: bool

    def __post_init__(self) -> None:
        _check_sizes("convolution", {"width": self.conv_width})

    @property
    def states(self) -> tuple[StateSpec, ...]:
        return (StateSpec((self.conv_width, self.channels)),)

    def shard(self, size: int, divide: Divide) -> ShortConvSpec:
        return replace(self, channels=divide("channels of the convolution", self.channels))


Paged = AttentionSpec | LatentSpec
Recurrent = GatedDeltaSpec | Mamba2Spec | ShortConvSpec
Mixer = Paged | Recurrent


def _check_sizes(what: str, sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        checks.integer(f"the {name} of the model's {what}", size, 1)
