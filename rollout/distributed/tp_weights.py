"""Rank 0's weights and adapters. They take and give whole tensors, and keep only the first slice of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout.distributed.sharding import ShardSpec, shard_model_spec
from rollout.distributed.tp_driver import TPDriver
from rollout.errors import ClosedError
from rollout.layers.lora import Adapters, StagedLoRA
from rollout.models.parameters import MetaWeights, Weights
from rollout.models.spec import ModelSpec
from weight_sync.manifest import Bucket, Manifest, factor_names
from weight_sync.transport import staging

_SCATTER_BYTES = 1 << 28  # of all ranks' slices in one scatter, unless a single tensor has more


class TPDriverWeights(Weights):
    def __init__(self, driver: TPDriver, spec: ModelSpec, dtype: torch.dtype, device: torch.device, tied: bool) -> None:
        self._driver, own = driver, shard_model_spec(spec, driver.size)
        self._whole = MetaWeights(spec, dtype, tied)
        self._shared = set[str](driver.call("lay_out_weights", replace(own, tower=False), dtype, tied)[0])
        super().__init__(own, dtype, device, tied)
        self.adapters = _TPDriverAdapters(driver, self.adapters, self._whole.adapters)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._whole.shape(name)

    def write(self, bucket: Bucket) -> None:
        shared = {name: self._shared_name(name) for name, _ in bucket}
        super().write([pair for pair in bucket if not shared[pair[0]]])
        parts = [(shared[name], tensor, self._shard_spec(name)) for name, tensor in bucket if shared[name]]
        _scatter_shards(self._driver, parts, self.dtype_of, "write", super().write)

    def read(self, name: str) -> Tensor:
        own = super().read(name)
        shard = self._shard_spec(name)
        if shard.full == shard.local:
            return own
        return shard.join([own, *map(partial(_from_bytes, own), self._driver.call("read", self._shared_name(name)))])

    def set_tied(self, tied: bool) -> None:
        if tied != self.tied:
            self._everywhere(("set_tied", tied), undo=("set_tied", not tied))

    def release(self, keep: bool) -> int:
        return self._everywhere(("release", keep), undo=("restore",))

    def restore(self) -> None:
        self._everywhere(("restore",), undo=("release", self.parked))

    def _everywhere(self, call: tuple[Any, ...], undo: tuple[Any, ...] | None = None) -> int:
        """A method and its arguments, on every rank or on none. Returns the sum of the results."""
        own = getattr(super(), call[0])(*call[1:])
        try:
            return sum(filter(None, [own, *self._driver.call("weights", *call)]))
        except Exception:
            if undo is not None and not self._driver.ended.done():
                self._everywhere(undo)
            raise

    def _shared_name(self, name: str) -> str:
        """What the workers call it; empty for a vision tower's, which is rank 0's alone."""
        return next((known for known in (name, self.own_name(name)) if known in self._shared), "")

    def _shard_spec(self, name: str) -> ShardSpec:
        return ShardSpec(self.shape(name), super().shape(name), halves=name.endswith(".experts.gate_up_proj"))


class _TPDriverAdapters(Adapters):
    """Where a projection is sharded by rows, so is B; where by columns, A. The sum over the ranks is the whole term."""

    def __init__(self, driver: TPDriver, own: Adapters, whole: Adapters) -> None:
        super().__init__(own._projections, own._dtype, own._device)
        self._driver, self._whole = driver, whole

    def stage(self, manifest: Manifest, own_name: Callable[[str], str]) -> StagedLoRA:
        assert manifest.adapter is not None
        self._whole.stage(manifest, own_name)  # for its checks
        scales = {}
        shards = {}
        names = dict[str, str]()
        for module, scale in manifest.adapter["scales"].items():
            known = own_name(f"{module}.weight").removesuffix(".weight")
            (place, part), (a, b) = self._modules[known], factor_names(module)
            rank = manifest.shapes[a][0]
            shards[a], shards[b] = (
                ShardSpec(manifest.shapes[a], (rank, place.inputs)),
                ShardSpec(manifest.shapes[b], (place.parts[part], rank)),
            )
            scales[known] = scale
            names.update(zip((a, b), factor_names(known), strict=True))
        shapes = {names[name]: shard.local for name, shard in shards.items()}
        own = Manifest(shapes, full=False, adapter={"name": manifest.adapter["name"], "scales": scales})
        staged = super().stage(own, own_name)
        self._driver.call("stage_lora", own)
        return _TPStagedLoRA(self._driver, staged, {name: (names[name], shard) for name, shard in shards.items()})

    def prepare(self, staged: StagedLoRA) -> None:
        super().prepare(staged)
        self._driver.call("prepare_lora")

    def install(self, staged: StagedLoRA) -> None:
        super().install(staged)
        self._driver.call("install")

    def remove(self, name: str) -> None:
        super().remove(name)
        self._driver.call("remove", name)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """As one rank alone would hold them."""
        for index, (name, own) in enumerate(super().tensors()):
            ranks = [own, *map(partial(_from_bytes, own), self._driver.call("lora_blocks", index))]
            whole = torch.empty(len(own), self._whole._block_size, dtype=own.dtype, device="cpu")
            for module, (place, part) in self._modules.items():
                wide = self._whole._modules[module][0]
                for target, factor in ((wide.a(whole, part), place.a), (wide.b(whole, part), place.b)):
                    slices = [factor(shard, part) for shard in ranks]
                    target.copy_(ShardSpec(tuple(target.shape), tuple(slices[0].shape)).join(slices))
            yield name, whole


class _TPStagedLoRA(StagedLoRA):
    def __init__(self, driver: TPDriver, own: StagedLoRA, factors: Mapping[str, tuple[str, ShardSpec]]) -> None:
        self.name, self.lora_blocks = own.name, own.lora_blocks
        self._driver, self._own, self._factors = driver, own, factors

    def write(self, bucket: Bucket) -> None:
        parts = [(self._factors[name][0], tensor, self._factors[name][1]) for name, tensor in bucket]
        # In fp32, because B is scaled before it is rounded.
        _scatter_shards(self._driver, parts, lambda _: torch.float32, "write_lora", self._own.write)

    def check(self) -> None:
        self._own.check()
        self._driver.call("check_lora")

    def discard(self) -> None:
        with suppress(ClosedError):
            self._driver.notify("discard_lora")


def _scatter_shards(
    driver: TPDriver,
    parts: list[tuple[str, Tensor, ShardSpec]],
    dtype_of: Callable[[str], torch.dtype],
    command: str,
    keep: Callable[[Bucket], None],
) -> None:
    """Give each rank its slices. Rank 0 will `keep` them, and the others follow `command`."""
    tp_group = driver.tp_group
    all_forms = [(shard.local, dtype_of(name)) for name, _, shard in parts]
    sizes = [staging.padded_size(*form) for form in all_forms]
    for run in staging.split_into_buckets(sizes, _SCATTER_BYTES // tp_group.size):
        scattered = parts[run]
        forms = all_forms[run]
        size = sum(sizes[run])
        names = [name for name, *_ in scattered]
        # Received, then to be sent.
        buffers = torch.empty(1 + tp_group.size, size, dtype=torch.uint8, device=tp_group.device)
        for rank, buffer in enumerate(buffers[1:]):
            targets = [
                shard.arrange(view) for view, (*_, shard) in zip(staging.views(buffer, forms), scattered, strict=True)
            ]
            staging.copy_all(targets, [shard.take(tensor, rank, tp_group.size) for _, tensor, shard in scattered])
        driver.call("alloc_recv_buffer", size)
        with driver.lockstep("receive", command, names, forms):
            tp_group.scatter(buffers[0], buffers[1:])
            tp_group.synchronize()
        keep(list(zip(names, staging.views(buffers[0], forms), strict=True)))
    driver.call("settle")


def _from_bytes(like: Tensor, data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=like.dtype).view(like.shape)
