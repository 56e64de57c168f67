"""The LoRA adapters that are resident. Each is one tensor of LoRA blocks, as `kernels.lora` describes them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout.common.request import Adapter
from rollout.errors import OutOfMemoryError
from rollout.kernels.lora.reference import MAX_BLOCKS, RANK, LoRAOffsets
from rollout.layers.lora_targets import read_targets
from weight_sync.manifest import OWN_ADAPTER, Bucket, Manifest, factor_names


class Projection(NamedTuple):
    """A matrix that can take an adapter."""

    inputs: int
    modules: dict[str, int]  # that it is stacked from, with their rows


class Adapters:
    def __init__(self, projections: Mapping[object, Projection], dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._lay_out(projections)
        self.named: dict[str, Adapter] = {}  # replaced and never changed, so any thread may read it
        self.lora_blocks: dict[int, Tensor] = {}  # [LoRA blocks, elements], by the adapter's number; also never changed
        self._numbers = itertools.count(1)
        self._parked = False

    @property
    def mapped(self) -> int:
        return 0 if self._parked else sum(lora_blocks.nbytes for lora_blocks in self.lora_blocks.values())

    def keep_only(self, keys: Container[object]) -> None:
        """Before any adapter is loaded: the other projections do not see each token once."""
        self._lay_out({key: projection for key, projection in self._projections.items() if key in keys})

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
        name, targets, rank = manifest.adapter["name"], {}, 0
        untouched = dict(self._modules)
        chosen, left_out = read_targets(manifest.adapter.get("target_settings", {})), []
        for module, scale in manifest.adapter["scales"].items():
            known = own_name(f"{module}.weight").removesuffix(".weight")
            if known not in self._modules:
                raise ValueError(
                    f"the adapter changes {module}, which is none of this language model's attention and dense MLP "
                    "projections. A resident adapter can change only those; WeightSync without `adapter` merges any"
                )
            found = untouched.pop(known, None)
            if found is None:
                raise ValueError(f"the adapter changes {known} twice, under different names")
            if chosen is not None and not (chosen.includes(module) or chosen.includes(known)):
                left_out.append(module)
            (place, part), (a, b) = found, factor_names(module)
            shapes = manifest.shapes.get(a), manifest.shapes.get(b)
            own = shapes[0][0] if shapes[0] else 0
            if not own or shapes != ((own, place.inputs), (place.parts[part], own)):
                raise ValueError(
                    f"the adapter's A and B of {module} have shapes {shapes[0]} and {shapes[1]}, but the model needs "
                    f"(rank, {place.inputs}) and ({place.parts[part]}, rank)"
                )
            targets.update({a: (place, part, None), b: (place, part, scale)})
            rank = max(rank, own)
        if chosen is not None and (lacking := next(filter(chosen.includes, untouched), None)):
            raise ValueError(f"the adapter lacks the tensors of {lacking}, which its target_modules include")
        if left_out:
            raise ValueError(
                f"the adapter has tensors for {left_out[0]}, which its target_modules, exclude_modules or "
                "layers_to_transform leave out, so PEFT would pass them over"
            )
        count = -(-rank // RANK)
        others = sum(
            len(lora_blocks) for number, lora_blocks in self.lora_blocks.items() if number != self._number(name)
        )
        if count + others > MAX_BLOCKS:
            raise ValueError(
                f"the ranks of the resident adapters, each rounded up to {RANK}, may add up to {MAX_BLOCKS * RANK}; "
                f"this one has {rank}, and the others {others * RANK}"
            )
        return StagedLoRA(
            name, targets, lambda: torch.zeros(count, self._block_size, dtype=self._dtype, device=self._device)
        )

    def prepare(self, staged: StagedLoRA) -> None:
        """All of `install` that can fail, so that replicas and ranks get an adapter, and its number, together."""
        if self._parked:
            staged.lora_blocks = staged.lora_blocks.cpu()

    def install(self, staged: StagedLoRA) -> None:
        number = self._number(staged.name)
        if number is None:
            number = next(self._numbers)
        self.lora_blocks = {**self.lora_blocks, number: staged.lora_blocks}
        if number and staged.name not in self.named:
            self.named = {**self.named, staged.name: Adapter(staged.name, number)}

    def remove(self, name: str) -> None:
        gone = self._number(name)
        self.named = {other: adapter for other, adapter in self.named.items() if other != name}
        self.lora_blocks = {number: lora_blocks for number, lora_blocks in self.lora_blocks.items() if number != gone}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name in sorted([OWN_ADAPTER, *self.named]):
            if self.has(name):
                yield f"adapter {name}", self.lora_blocks[self._number(name) or 0]

    def park(self) -> int:
        freed = self.mapped if self._device.type == "cuda" else 0
        self.lora_blocks, self._parked = (
            {number: lora_blocks.cpu() for number, lora_blocks in self.lora_blocks.items()},
            True,
        )
        return freed

    def restore(self) -> None:
        self.lora_blocks = {
            number: _room(lora_blocks.to, self._device) for number, lora_blocks in self.lora_blocks.items()
        }
        self._parked = False

    def close(self) -> None:
        self.named, self.lora_blocks = {}, {}

    def _lay_out(self, projections: Mapping[object, Projection]) -> None:
        self._projections, self._block_size = projections, 0
        self.places: dict[object, LoRAOffsets] = {}
        self._modules: dict[str, tuple[LoRAOffsets, int]] = {}  # with which part of the projection each is
        for key, (inputs, modules) in projections.items():
            place = self.places[key] = LoRAOffsets(self._block_size, inputs, tuple(modules.values()))
            self._modules.update({name: (place, part) for part, name in enumerate(modules)})
            self._block_size = place.end

    def _number(self, name: str) -> int | None:
        return 0 if name == OWN_ADAPTER else self.named[name].number if name in self.named else None


class StagedLoRA:
    """An adapter while it arrives, in memory of its own: the one that it replaces stays whole until the commit."""

    def __init__(
        self, name: str, targets: Mapping[str, tuple[LoRAOffsets, int, float | None]], allocate: Callable[[], Tensor]
    ) -> None:
        self.name, self._targets = name, targets
        with torch.inference_mode():
            self.lora_blocks = _room(allocate)

    def write(self, bucket: Bucket) -> None:
        """Returns when the values have been copied. The scale goes into B."""
        for name, tensor in bucket:
            place, part, scale = self._targets[name]
            if scale is None:
                for target, ranks in zip(place.a(self.lora_blocks, part), tensor.split(RANK), strict=False):
                    target[: len(ranks)] = ranks
            else:
                scaled = tensor.float() * scale
                for target, ranks in zip(place.b(self.lora_blocks, part), scaled.split(RANK, 1), strict=False):
                    target[:, : ranks.shape[1]] = ranks
        if self.lora_blocks.is_cuda:
            torch.cuda.current_stream(self.lora_blocks.device).synchronize()

    def check(self) -> None:
        if not torch.stack(self.lora_blocks.aminmax()).isfinite().all():
            raise ValueError(f"the adapter holds NaN, infinity, or a value too large for {self.lora_blocks.dtype}")

    def discard(self) -> None:
        """When the update has ended, whether this was installed or not."""


def _room(make: Callable[..., Tensor], *arguments: Any) -> Tensor:
    try:
        return make(*arguments)
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(f"there is no room for an adapter: {error}") from None
