"""How a model is divided among ranks. Each holds a narrower model, with fewer heads, MLP columns and tokens."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.layers.cache_spec import AttentionShape
from rollout.models.spec import ModelSpec

Shape = tuple[int, ...]


def shard_model_spec(spec: ModelSpec, size: int) -> ModelSpec:
    """What each of `size` ranks runs."""
    whole = spec.decoder
    if whole is None:
        raise ValueError(f"tp_size needs our own decoder, and {spec.class_name} runs on transformers' modules")

    def divide(name: str, count: int) -> int:
        if count % size:
            raise ValueError(f"tp_size={size} does not divide the model's {name}, {count}")
        return count // size

    heads = divide("attention heads", whole.attention.heads)
    kv_heads = whole.attention.kv_heads
    moe = whole.moe
    kv_heads = 1 if size % kv_heads == 0 else divide("key and value heads", kv_heads)
    dense = moe is None or not all(moe.layers)
    own = replace(
        whole,
        vocab_size=-(-whole.vocab_size // size),
        intermediate_size=divide("intermediate_size", whole.intermediate_size) if dense else whole.intermediate_size,
        attention=AttentionShape(heads, tuple(replace(layer, kv_heads=kv_heads) for layer in whole.attention.layers)),
        moe=moe and moe._replace(intermediate_size=divide("size of an expert", moe.intermediate_size)),
    )
    return replace(spec, decoder=own)


def shard_start(rank: int, size: int, whole: int, own: int) -> int:
    """Where a rank's `own` of `whole` lines start. Neighbours may repeat a key head, and the last may overlap."""
    repeats = own * size // whole if whole % own == 0 else 1
    return min(rank // repeats * own, whole - own)


class ShardSpec(NamedTuple):
    """Between a whole tensor and the ranks' slices of it."""

    whole: Shape
    own: Shape
    halves: bool = False  # gates and then ups, which are sharded alike

    def take(self, tensor: Tensor, rank: int, size: int) -> Tensor:
        """A view, in the shape that `arrange` gives the slice."""
        if self.whole == self.own:
            return tensor
        axis = self._axis + self.halves
        tensor = self.arrange(tensor)
        own = self.own[self._axis] // (1 + self.halves)
        return tensor.narrow(axis, shard_start(rank, size, tensor.shape[axis], own), own)

    def arrange(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(self._axis, (2, -1)) if self.halves else tensor

    def join(self, slices: list[Tensor]) -> Tensor:
        whole = torch.empty(self.whole, dtype=slices[0].dtype, device="cpu")
        for rank, own in enumerate(slices):
            self.take(whole, rank, len(slices)).copy_(self.arrange(own))
        return whole

    @property
    def _axis(self) -> int:
        return next(axis for axis, length in enumerate(self.whole) if length != self.own[axis])
