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
    full = spec.decoder
    if full is None:
        raise ValueError(f"tp_size needs our own decoder, and {spec.class_name} runs on transformers' modules")

    def divide(name: str, count: int) -> int:
        if count % size:
            raise ValueError(f"tp_size={size} does not divide the model's {name}, {count}")
        return count // size

    heads = divide("attention heads", full.attention.heads)
    kv_heads = full.attention.kv_heads
    moe = full.moe
    kv_heads = 1 if size % kv_heads == 0 else divide("key and value heads", kv_heads)
    dense = moe is None or not all(moe.layers)
    local = replace(
        full,
        vocab_size=-(-full.vocab_size // size),
        intermediate_size=divide("intermediate_size", full.intermediate_size) if dense else full.intermediate_size,
        attention=AttentionShape(heads, tuple(replace(layer, kv_heads=kv_heads) for layer in full.attention.layers)),
        moe=moe and moe._replace(intermediate_size=divide("size of an expert", moe.intermediate_size)),
    )
    return replace(spec, decoder=local)


def shard_start(rank: int, size: int, full: int, local: int) -> int:
    """Where a rank's `local` of `full` lines start. Neighbours may repeat a key head, and the last may overlap."""
    repeats = local * size // full if full % local == 0 else 1
    return min(rank // repeats * local, full - local)


class ShardSpec(NamedTuple):
    """Between a whole tensor and the ranks' slices of it."""

    full: Shape
    local: Shape
    halves: bool = False  # gates and then ups, which are sharded alike

    def take(self, tensor: Tensor, rank: int, size: int) -> Tensor:
        """A view, in the shape that `arrange` gives the slice."""
        if self.full == self.local:
            return tensor
        axis = self._axis + self.halves
        tensor = self.arrange(tensor)
        local = self.local[self._axis] // (1 + self.halves)
        return tensor.narrow(axis, shard_start(rank, size, tensor.shape[axis], local), local)

    def arrange(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(self._axis, (2, -1)) if self.halves else tensor

    def join(self, slices: list[Tensor]) -> Tensor:
        full = torch.empty(self.full, dtype=slices[0].dtype, device="cpu")
        for rank, local in enumerate(slices):
            self.take(full, rank, len(slices)).copy_(self.arrange(local))
        return full

    @property
    def _axis(self) -> int:
        return next(axis for axis, length in enumerate(self.full) if length != self.local[axis])
