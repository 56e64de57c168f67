"""The LoRA adapters that are resident. Each is one tensor of planes, as `kernels.lora` describes them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rollout.errors import OutOfMemoryError
from rollout.kernels.lora import MAX_PLANES, RANK, Place
from rollout.models.lora_targets import read_targets
from rollout.models.stack import Projection
from rollout.types import Adapter
from weight_sync.manifest import OWN_ADAPTER, Bucket, Manifest, factor_names


class Adapters:
    def __init__(self, projections: Mapping[object, Projection], dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._lay_out(projections)
        self.named: dict[str, Adapter] = {}  # replaced and never changed, so any thread may read it
        self.planes: dict[int, Tensor] = {}  # [planes, cells], by the adapter's number; likewise
        self._numbers = itertools.count(1)
        self._parked = False

    @property
    def mapped(self) -> int:
        return 0 if self._parked else sum(planes.nbytes for planes in self.planes.values())

    def keep_only(self, keys: Container[object]) -> None:
        """Before any adapter is loaded: the other projections do not see each token once."""
        self._lay_out({key: projection for key, projection in self._projections.items() if key in keys})

    def has(self, name: str) -> bool:
        return self._number(name) in self.planes

    def find(self, name: str) -> Adapter:
        if (adapter := self.named.get(name)) is None:
            raise ValueError(f"there is no adapter {name!r:.80}; those loaded are: {', '.join(self.named) or 'none'}")
        return adapter

    def draft(self, manifest: Manifest, own_name: Callable[[str], str]) -> Draft:
        """Check what a manifest says of its adapter. `own_name` resolves the other names of a weight."""
        assert manifest.adapter is not None
        name, targets, rank = manifest.adapter["name"], {}, 0
        untouched = dict(self._modules)
        chosen, left_out = read_targets(manifest.adapter.get("target_settings", {})), []
        for module, scale in manifest.adapter["scales"].items():
            if (known := own_name(f"{module}.weight").removesuffix(".weight")) not in self._modules:
                raise ValueError(
                    f"the adapter changes {module}, which is none of this language model's attention and dense MLP "
                    "projections. A resident adapter can change only those; WeightSync without `adapter` merges any"
                )
            if (found := untouched.pop(known, None)) is None:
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
        others = sum(len(planes) for number, planes in self.planes.items() if number != self._number(name))
        if count + others > MAX_PLANES:
            raise ValueError(
                f"the ranks of the resident adapters, each rounded up to {RANK}, may add up to {MAX_PLANES * RANK}; "
                f"this one has {rank}, and the others {others * RANK}"
            )
        return Draft(name, targets, lambda: torch.zeros(count, self._cells, dtype=self._dtype, device=self._device))

    def prepare(self, draft: Draft) -> None:
        """All of `install` that can fail, so that replicas and ranks get an adapter, and its number, together."""
        if self._parked:
            draft.planes = draft.planes.cpu()

    def install(self, draft: Draft) -> None:
        if (number := self._number(draft.name)) is None:
            number = next(self._numbers)
        self.planes = {**self.planes, number: draft.planes}
        if number and draft.name not in self.named:
            self.named = {**self.named, draft.name: Adapter(draft.name, number)}

    def remove(self, name: str) -> None:
        gone = self._number(name)
        self.named = {other: adapter for other, adapter in self.named.items() if other != name}
        self.planes = {number: planes for number, planes in self.planes.items() if number != gone}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name in sorted([OWN_ADAPTER, *self.named]):
            if self.has(name):
                yield f"adapter {name}", self.planes[self._number(name) or 0]

    def park(self) -> int:
        freed = self.mapped if self._device.type == "cuda" else 0
        self.planes, self._parked = {number: planes.cpu() for number, planes in self.planes.items()}, True
        return freed

    def restore(self) -> None:
        self.planes = {number: _room(planes.to, self._device) for number, planes in self.planes.items()}
        self._parked = False

    def close(self) -> None:
        self.named, self.planes = {}, {}

    def _lay_out(self, projections: Mapping[object, Projection]) -> None:
        self._projections, self._cells = projections, 0
        self.places: dict[object, Place] = {}
        self._modules: dict[str, tuple[Place, int]] = {}  # with which part of the projection each is
        for key, (inputs, modules) in projections.items():
            place = self.places[key] = Place(self._cells, inputs, tuple(modules.values()))
            self._modules.update({name: (place, part) for part, name in enumerate(modules)})
            self._cells = place.end

    def _number(self, name: str) -> int | None:
        return 0 if name == OWN_ADAPTER else self.named[name].number if name in self.named else None


class Draft:
    """An adapter while it arrives, in memory of its own: the one that it replaces stays whole until the commit."""

    def __init__(
        self, name: str, targets: Mapping[str, tuple[Place, int, float | None]], allocate: Callable[[], Tensor]
    ) -> None:
        self.name, self._targets = name, targets
        with torch.inference_mode():
            self.planes = _room(allocate)

    def write(self, bucket: Bucket) -> None:
        """Returns when the values have been copied. The scale goes into B."""
        for name, tensor in bucket:
            place, part, scale = self._targets[name]
            if scale is None:
                for target, ranks in zip(place.a(self.planes, part), tensor.split(RANK), strict=False):
                    target[: len(ranks)] = ranks
            else:
                scaled = tensor.float() * scale
                for target, ranks in zip(place.b(self.planes, part), scaled.split(RANK, 1), strict=False):
                    target[:, : ranks.shape[1]] = ranks
        if self.planes.is_cuda:
            torch.cuda.current_stream(self.planes.device).synchronize()

    def check(self) -> None:
        if not torch.stack(self.planes.aminmax()).isfinite().all():
            raise ValueError(f"the adapter holds NaN, infinity, or a value too large for {self.planes.dtype}")

    def discard(self) -> None:
        """When the update has ended, whether this was installed or not."""


def _room(make: Callable[..., Tensor], *arguments: Any) -> Tensor:
    try:
        return make(*arguments)
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(f"there is no room for an adapter: {error}") from None
