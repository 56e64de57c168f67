"""The LoRA adapters that are resident. Each is one tensor of LoRA blocks, as `kernels.lora` describes them.

Where a projection is sharded by rows, so is B; where by columns, A. The sum over the ranks is the whole term.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from rollout.common.request import Adapter
from rollout.errors import ClosedError, OutOfMemoryError
from rollout.kernels.lora.reference import MAX_BLOCKS, RANK
from rollout.layers.lora_layout import Factor, LoRALayout, Projection
from rollout.layers.ranks import Ranks
from rollout.layers.sharding import Sharded
from weight_sync.manifest import OWN_ADAPTER, Bucket, Manifest


class Adapters:
    def __init__(
        self,
        projections: Mapping[object, Projection],
        whole: Mapping[object, Projection],
        dtype: torch.dtype,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        """`projections` are this rank's shards of the `whole` ones."""
        self.layout = LoRALayout(projections)
        self.whole_layout = LoRALayout(whole)
        self.ranks = ranks
        self._dtype, self._device = dtype, device
        self.named: dict[str, Adapter] = {}  # replaced and never changed, so any thread may read it
        self.lora_blocks: dict[int, Tensor] = {}  # [LoRA blocks, elements], by the adapter's number; also never changed
        self._numbers = itertools.count(1)
        self.parked = False

    @property
    def mapped(self) -> int:
        return 0 if self.parked else sum(lora_blocks.nbytes for lora_blocks in self.lora_blocks.values())

    def keep_only(self, keys: Container[object]) -> None:
        """On one rank, before any adapter is loaded: the other projections do not see each token once."""
        kept = {key: projection for key, projection in self.layout.projections.items() if key in keys}
        self.layout = self.whole_layout = LoRALayout(kept)

    def has(self, name: str) -> bool:
        return self._number(name) in self.lora_blocks

    def find(self, name: str) -> Adapter:
        adapter = self.named.get(name)
        if adapter is None:
            raise ValueError(f"there is no adapter {name!r:.80}; those loaded are: {', '.join(self.named) or 'none'}")
        return adapter

    def stage(self, manifest: Manifest, own_name: Callable[[str], str]) -> StagedLoRA:
        """Check what a manifest says of its adapter. `own_name` resolves the other names of a weight."""
        assert manifest.adapter is not None
        name = manifest.adapter["name"]
        factors = self.whole_layout.read_factors(manifest, own_name)
        ranks = (manifest.shapes[key][0] // (each.experts or 1) for key, each in factors.items() if each.scale is None)
        rank = max(ranks, default=0)
        count = -(-rank // RANK)
        others = sum(
            len(lora_blocks) for number, lora_blocks in self.lora_blocks.items() if number != self._number(name)
        )
        if count + others > MAX_BLOCKS:
            raise ValueError(
                f"the ranks of the resident adapters, each rounded up to {RANK}, may add up to {MAX_BLOCKS * RANK}; "
                f"this one has {rank}, and the others {others * RANK}"
            )
        staged = self.allocate(name, factors, count)
        self.ranks.call(Adapters.allocate, name, factors, count)
        return staged

    @torch.inference_mode()
    def allocate(self, name: str, factors: Mapping[str, Factor], count: int) -> StagedLoRA:
        size = self.layout.block_size if any(each.experts for each in factors.values()) else self.layout.stacks_start
        lora_blocks = _room(torch.zeros, count, size, dtype=self._dtype, device=self._device)
        return StagedLoRA(self, name, factors, lora_blocks)

    def install(self, name: str, lora_blocks: Tensor) -> None:
        number = self._number(name)
        if number is None:
            number = next(self._numbers)
        self.lora_blocks = {**self.lora_blocks, number: lora_blocks}
        if number and name not in self.named:
            self.named = {**self.named, name: Adapter(name, number)}

    def remove(self, name: str) -> None:
        gone = self._number(name)
        self.named = {other: adapter for other, adapter in self.named.items() if other != name}
        self.lora_blocks = {number: lora_blocks for number, lora_blocks in self.lora_blocks.items() if number != gone}
        self.ranks.call(Adapters.remove, name)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """As one rank alone would hold them."""
        for name in filter(self.has, sorted([OWN_ADAPTER, *self.named])):
            shards = self.ranks.gather(self.read_shard(name), Adapters.read_shard, name)
            yield f"adapter {name}", shards[0] if len(shards) == 1 else self._join(shards)

    def read_shard(self, name: str) -> Tensor:
        return self.lora_blocks[self._number(name) or 0]

    def _join(self, shards: list[Tensor]) -> Tensor:
        layout = self.whole_layout
        size = layout.block_size if shards[0].shape[1] == self.layout.block_size else layout.stacks_start
        whole = torch.empty(len(shards[0]), size, dtype=self._dtype, device="cpu")
        for module, (place, _) in layout.modules.items():
            for is_b in (False, True) if place.end <= size else ():
                target = layout.factor(whole, module, is_b=is_b)
                slices = [self.layout.factor(shard, module, is_b=is_b) for shard in shards]
                target.copy_(self.layout.shard(module, target.shape, is_b=is_b).join(slices))
        return whole

    def park(self) -> int:
        freed = self.mapped if self._device.type == "cuda" else 0
        self.lora_blocks = {number: lora_blocks.cpu() for number, lora_blocks in self.lora_blocks.items()}
        self.parked = True
        return freed

    def restore(self) -> None:
        self.lora_blocks = {
            number: _room(lora_blocks.to, self._device) for number, lora_blocks in self.lora_blocks.items()
        }
        self.parked = False

    def close(self) -> None:
        self.named, self.lora_blocks = {}, {}

    def _number(self, name: str) -> int | None:
        return 0 if name == OWN_ADAPTER else self.named[name].number if name in self.named else None


class StagedLoRA:
    """An adapter while it arrives, in memory of its own: the one that it replaces stays whole until the commit."""

    def __init__(self, adapters: Adapters, name: str, factors: Mapping[str, Factor], lora_blocks: Tensor) -> None:
        self._adapters = adapters
        self._ranks = adapters.ranks
        self._name = name
        self._factors = factors
        self._lora_blocks = lora_blocks

    def write(self, bucket: Bucket) -> None:
        """Returns when the values have been copied."""
        sharded = []
        for name, tensor in bucket:
            factor = self._factors[name]
            spec = self._adapters.layout.shard(factor.module, tensor.shape, is_b=factor.scale is not None)
            # In fp32, because B is scaled before it is rounded.
            sharded.append(Sharded(name, tensor, spec, torch.float32))
        self._ranks.scatter(self.write_shards, sharded)

    def write_shards(self, bucket: Bucket) -> None:
        """The scale goes into B."""
        for name, tensor in bucket:
            module, scale, experts = self._factors[name]
            targets = self._adapters.layout.factor(self._lora_blocks, module, is_b=scale is not None)
            if scale is None:
                values = tensor.unflatten(0, (experts, -1)) if experts else tensor
            else:  # with its ranks second to last, as in A
                values, targets = tensor.float() * scale, targets.mT
                values = values.unflatten(1, (-1, experts)).permute(2, 1, 0) if experts else values.T
            for target, ranks in zip(targets, values.split(RANK, -2), strict=False):
                target[..., : ranks.shape[-2], :] = ranks
        if self._lora_blocks.is_cuda:
            torch.cuda.current_stream(self._lora_blocks.device).synchronize()

    def check(self) -> None:
        if not torch.stack(self._lora_blocks.aminmax()).isfinite().all():
            raise ValueError(f"the adapter holds NaN, infinity, or a value too large for {self._lora_blocks.dtype}")
        self._ranks.call(StagedLoRA.check)

    def prepare(self) -> None:
        """All of `install` that can fail, so that replicas and ranks get an adapter, and its number, together."""
        if self._adapters.parked:
            self._lora_blocks = self._lora_blocks.cpu()
        self._ranks.call(StagedLoRA.prepare)

    def install(self) -> None:
        self._adapters.install(self._name, self._lora_blocks)
        self._ranks.call(StagedLoRA.install)

    def discard(self) -> None:
        """When the update has ended, whether this was installed or not."""
        del self._lora_blocks
        with suppress(ClosedError):
            self._ranks.notify(StagedLoRA.discard)


def _room(make: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    try:
        return make(*arguments, **options)
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(f"there is no room for an adapter: {error}") from None
