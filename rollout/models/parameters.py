"""The memory of a model's parameters, and the one way in for new values: a named tensor is copied into its slice."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rollout.common import checks
from rollout.layers.linear import LinearMethod, Shapes, Stored
from rollout.layers.lora import Adapters
from rollout.layers.parameter_table import Parameter
from rollout.layers.quantization import Incoming, PackedMatrix
from rollout.layers.ranks import Ranks
from rollout.layers.sharding import Sharded
from rollout.memory import new_region
from rollout.models.layout import VALUE_NAMES, WeightLayout, stacked
from rollout.models.sharding import shard_model_spec
from rollout.models.spec import ModelSpec
from weight_sync.manifest import Bucket

Action = tuple[Callable[..., Any], tuple[Any, ...]]  # a method that acts on one rank, and its arguments

LEADING = 16


def first_values(tensor: Tensor) -> Tensor:
    rows = torch.atleast_2d(tensor.detach())
    return rows[(0,) * (rows.ndim - 1)][:LEADING]


def _packed_parts(parameter: Parameter, matrix: PackedMatrix) -> Iterator[Sharded]:
    """Its codes and its scales, which are sharded as its values are."""
    assert parameter.method.format is not None
    wholes = matrix.in_groups_of(parameter.method.format.group)
    for part, whole, own in zip(Stored._fields, wholes, parameter.stored, strict=True):
        assert whole is not None
        assert own is not None
        spec = parameter.shard._replace(full=tuple(whole.shape), local=tuple(own.shape))
        yield Sharded(f"{parameter.name}/{part}", whole, spec, own.dtype)


class Weights(WeightLayout):
    """It holds one rank's shards. On rank 0 it takes and gives whole tensors, and acts for all ranks."""

    keeps_adapter_apart = False  # a trainer is to send its adapter by itself, not merged
    stale_values: set[str]  # the parts of a value head that do not belong to the present weights

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, tied: bool, device: torch.device, ranks: Ranks) -> None:
        self.spec, self.ranks = spec, ranks
        self._region = new_region(device, "the weights")
        # The head has addresses of its own even when it is tied: an adapter on either end can untie it later.
        self._head_region = new_region(device, "the head's weights")
        super().__init__(shard_model_spec(spec, ranks.size), dtype, tied, device)
        whole: WeightLayout = self
        if ranks.size > 1:
            whole = WeightLayout(spec, dtype, tied)
            for parameter in {*self.parameters.values(), self._own_head}:
                parameter.shard = parameter.shard._replace(full=whole.shape(parameter.name))
        self._unrounded: dict[int, Tensor] = {}  # the leading values of quantised matrices, by their addresses
        self.adapters = Adapters(self.projections, whole.projections, dtype, device, ranks)
        self.forget_value_head()
        self._restore()

    @property
    def mapped(self) -> int:
        return self._region.mapped + self._head_region.mapped + self.adapters.mapped

    @property
    def parked(self) -> bool:
        return self._region.parked

    @property
    def size(self) -> int:
        """Bytes, whoever holds them."""
        return self.mapped

    # Values

    def check_bucket(self, bucket: Incoming, measured: Mapping[str, float]) -> None:
        """Before any of it is written."""
        for name, tensor in bucket:
            format = self.parameters[name].method.format
            if format is not None and format.comes_packed and isinstance(tensor, Tensor):
                raise ValueError(f"the engine keeps {name} as {format}, which only update_weights_from_disk can bring")
        self.measure([(name, tensor) for name, tensor in bucket if name not in measured])

    def write(self, bucket: Incoming) -> None:
        """Returns when the values have been copied."""
        local, sharded = [], []
        packed: list[Sharded] = []
        for name, tensor in bucket:
            parameter = self.parameters[name]
            if isinstance(tensor, PackedMatrix):
                packed += _packed_parts(parameter, tensor)
            elif self.ranks.size > 1 and parameter.on_every_rank:
                dtype = parameter.dtype if parameter.method.format is None else tensor.dtype  # to be rounded once
                sharded.append(Sharded(parameter.name, tensor, parameter.shard, dtype))
            else:
                local.append((name, tensor))
        self.write_shards(local)
        if sharded:
            self.ranks.scatter(self.write_shards, sharded)
        if packed:
            self.ranks.scatter(self.write_packed_shards, packed)

    def write_packed_shards(self, bucket: Bucket) -> None:
        for key, tensor in bucket:
            name, _, part = key.rpartition("/")
            getattr(self.parameters[name].stored, part).copy_(tensor)
        self._synchronize()

    def write_shards(self, bucket: Bucket) -> None:
        by_method: dict[LinearMethod, tuple[list[Stored], list[Tensor]]] = {}
        for name, tensor in bucket:
            parameter = self.parameters[name]
            targets, values = by_method.setdefault(parameter.method, ([], []))
            targets.append(parameter.stored)
            values.append(tensor)
            if parameter.method.format is not None:
                self._unrounded[parameter.stored.weight.data_ptr()] = first_values(tensor).clone()
        for method, (targets, values) in by_method.items():
            method.write(targets, values)
        self._synchronize()

    def read(self, name: str) -> Tensor:
        checks.known("weight", [name], self.parameters)
        if name in self.stale_values:
            raise ValueError(f"the last full update did not bring {name}")
        parameter, own = self.parameters[name], self.read_shard(name)
        if parameter.shard.full == parameter.shard.local:
            return own
        return parameter.shard.join(self.ranks.gather(own, Weights.read_shard, parameter.name))

    def read_shard(self, name: str, rows: int | None = None) -> Tensor:
        parameter = self.parameters[name]
        stored = self._readable(parameter)
        if rows is not None and stored.scales is not None:  # the others are not worth dequantising
            stored = Stored(stored.weight[:rows], stored.scales[:rows])
        return parameter.method.read(stored).to(parameter.dtype)

    def _readable(self, parameter: Parameter) -> Stored:
        region = self._head_region if parameter.name == self.head_name else self._region
        return Stored(*(region.readable(tensor) for tensor in parameter.stored if tensor is not None))

    def leading_values(self, name: str) -> Tensor:
        """Those by which weights are recognised, as they came. Under tensor parallelism they are rank 0's."""
        parameter = self.parameters[name]
        unrounded = parameter.method.format and self._unrounded.get(parameter.stored.weight.data_ptr())
        return unrounded if isinstance(unrounded, Tensor) else first_values(self.read_shard(name, rows=1))

    def checksum(self) -> str:
        digest = hashlib.sha256()
        tensors = [(name, self.read(name)) for name in sorted({*self.stored_names} - self.stale_values)]
        for name, tensor in (*tensors, *self.adapters.tensors()):
            digest.update(name.encode())
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def forget_value_head(self) -> None:
        self.stale_values = set(filter(self.has, VALUE_NAMES))

    # Memory

    def set_tied(self, tied: bool) -> None:
        """An untied head is undefined until it is written."""
        if self.head_name is not None and tied != self.tied:
            self._on_every_rank((Weights._set_tied, (tied,)), undo=(Weights._set_tied, (not tied,)))

    def release(self, keep: bool) -> int:
        """Adapters are small and have no other source, so they are always kept."""
        return self._on_every_rank((Weights._release, (keep,)), undo=(Weights._restore, ()))

    def restore(self) -> None:
        """Map the memory, whole or not at all, and bring back what was parked."""
        self._on_every_rank((Weights._restore, ()), undo=(Weights._release, (self.parked,)))

    def close(self) -> None:
        self._region.close()
        self._head_region.close()
        self.adapters.close()

    def _on_every_rank(self, action: Action, undo: Action | None = None) -> int:
        """Or on none. Returns the sum of the results."""
        method, arguments = action
        own = method(self, *arguments)
        try:
            return sum(filter(None, [own, *self.ranks.call(method, *arguments)]))
        except Exception:
            if undo is not None and self.ranks.alive:
                self._on_every_rank(undo)
            raise

    def _set_tied(self, tied: bool) -> None:
        assert self.head_name is not None
        if tied:
            self._head_region.discard()
        else:
            self._head_region.map()
        self.parameters[self.head_name] = self._embedding if tied else self._own_head

    def _release(self, keep: bool) -> int:
        regions = (self._region, self._head_region)
        try:
            freed = self.adapters.park()
            if keep:
                return freed + sum(region.park() for region in regions)
        except Exception:
            self._restore()
            raise
        self.forget_value_head()
        return freed + sum(region.discard() for region in regions)

    def _restore(self) -> None:
        regions = [self._region, *([] if self.tied else [self._head_region])]
        before = [region.mapped for region in regions]
        try:
            for region in regions:
                region.map()
            self.adapters.restore()
        except Exception:
            for region, size in zip(regions, before, strict=True):
                region.unmap(down_to=size)
            raise
        for region in regions:
            region.restore()

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _allocate(self, shapes: Shapes, dtype: torch.dtype) -> Tensor:
        return self._region.take(stacked(shapes), dtype)

    def _allocate_head(self, name: str, tied: bool) -> Tensor:
        return self._head_region.take(self.embedding.shape, self.embedding.dtype)
