"""Rank 0's weights and adapters. They take and give whole tensors, and keep only the first slice of each."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rollout.errors import ClosedError
from rollout.models.adapters import Adapters, Draft
from rollout.models.spec import ModelSpec
from rollout.models.weights import Outline, Weights
from rollout.parallel.cuts import Cut, narrow_spec
from rollout.parallel.followers import Followers
from weight_sync import staging
from weight_sync.manifest import Bucket, Manifest, factor_names

_DEAL_BYTES = 1 << 28  # of all ranks' slices in one scatter, unless a single tensor has more


class LeadWeights(Weights):
    def __init__(
        self, followers: Followers, spec: ModelSpec, dtype: torch.dtype, device: torch.device, tied: bool
    ) -> None:
        self._followers, own = followers, narrow_spec(spec, followers.size)
        self._whole = Outline(spec, dtype, tied)
        self._shared = set[str](followers.ask("lay_out_weights", replace(own, tower=False), dtype, tied)[0])
        super().__init__(own, dtype, device, tied)
        self.adapters = _LeadAdapters(followers, self.adapters, self._whole.adapters)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._whole.shape(name)

    def write(self, bucket: Bucket) -> None:
        shared = {name: self._shared_name(name) for name, _ in bucket}
        super().write([pair for pair in bucket if not shared[pair[0]]])
        parts = [(shared[name], tensor, self._cut(name)) for name, tensor in bucket if shared[name]]
        _deal(self._followers, parts, self.dtype_of, "write", super().write)

    def read(self, name: str) -> Tensor:
        own = super().read(name)
        if (cut := self._cut(name)).whole == cut.own:
            return own
        return cut.join([own, *map(partial(_from_bytes, own), self._followers.ask("read", self._shared_name(name)))])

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
            return sum(filter(None, [own, *self._followers.ask("weights", *call)]))
        except Exception:
            if undo is not None and not self._followers.ended.done():
                self._everywhere(undo)
            raise

    def _shared_name(self, name: str) -> str:
        """What the followers call it; empty for a vision tower's, which is rank 0's alone."""
        return next((known for known in (name, self.own_name(name)) if known in self._shared), "")

    def _cut(self, name: str) -> Cut:
        return Cut(self.shape(name), super().shape(name), halves=name.endswith(".experts.gate_up_proj"))


class _LeadAdapters(Adapters):
    """Where a projection is cut by rows, so is B; where by columns, A. The sum over the ranks is the whole term."""

    def __init__(self, followers: Followers, own: Adapters, whole: Adapters) -> None:
        super().__init__(own._projections, own._dtype, own._device)
        self._followers, self._whole = followers, whole

    def draft(self, manifest: Manifest, own_name: Callable[[str], str]) -> Draft:
        assert manifest.adapter is not None
        self._whole.draft(manifest, own_name)  # for its checks
        scales, cuts, names = {}, {}, dict[str, str]()
        for module, scale in manifest.adapter["scales"].items():
            known = own_name(f"{module}.weight").removesuffix(".weight")
            (place, part), (a, b) = self._modules[known], factor_names(module)
            rank = manifest.shapes[a][0]
            cuts[a], cuts[b] = (
                Cut(manifest.shapes[a], (rank, place.inputs)),
                Cut(manifest.shapes[b], (place.parts[part], rank)),
            )
            scales[known] = scale
            names.update(zip((a, b), factor_names(known), strict=True))
        shapes = {names[name]: cut.own for name, cut in cuts.items()}
        own = Manifest(shapes, full=False, adapter={"name": manifest.adapter["name"], "scales": scales})
        draft = super().draft(own, own_name)
        self._followers.ask("draft", own)
        return _LeadDraft(self._followers, draft, {name: (names[name], cut) for name, cut in cuts.items()})

    def prepare(self, draft: Draft) -> None:
        super().prepare(draft)
        self._followers.ask("prepare_draft")

    def install(self, draft: Draft) -> None:
        super().install(draft)
        self._followers.ask("install")

    def remove(self, name: str) -> None:
        super().remove(name)
        self._followers.ask("remove", name)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """As one rank alone would hold them."""
        for index, (name, own) in enumerate(super().tensors()):
            ranks = [own, *map(partial(_from_bytes, own), self._followers.ask("planes", index))]
            whole = torch.empty(len(own), self._whole._cells, dtype=own.dtype, device="cpu")
            for module, (place, part) in self._modules.items():
                wide = self._whole._modules[module][0]
                for target, factor in ((wide.a(whole, part), place.a), (wide.b(whole, part), place.b)):
                    slices = [factor(planes, part) for planes in ranks]
                    target.copy_(Cut(tuple(target.shape), tuple(slices[0].shape)).join(slices))
            yield name, whole


class _LeadDraft(Draft):
    def __init__(self, followers: Followers, own: Draft, factors: Mapping[str, tuple[str, Cut]]) -> None:
        self.name, self.planes = own.name, own.planes
        self._followers, self._own, self._factors = followers, own, factors

    def write(self, bucket: Bucket) -> None:
        parts = [(self._factors[name][0], tensor, self._factors[name][1]) for name, tensor in bucket]
        # In fp32, because B is scaled before it is rounded.
        _deal(self._followers, parts, lambda _: torch.float32, "write_draft", self._own.write)

    def check(self) -> None:
        self._own.check()
        self._followers.ask("check_draft")

    def discard(self) -> None:
        with suppress(ClosedError):
            self._followers.tell("discard_draft")


def _deal(
    followers: Followers, parts: list[tuple[str, Tensor, Cut]], dtype_of: Callable[[str], torch.dtype],
    command: str, keep: Callable[[Bucket], None],
) -> None:  # fmt: skip
    """Give each rank its slices. Rank 0 will `keep` them, and the others follow `command`."""
    team = followers.team
    while parts:
        forms = [(cut.own, dtype_of(name)) for name, _, cut in parts]
        ends = list(accumulate(staging.padded_size(*form) for form in forms))
        count = max(1, bisect_right(ends, _DEAL_BYTES // team.size))
        dealt, parts, forms, size = parts[:count], parts[count:], forms[:count], ends[count - 1]
        names = [name for name, *_ in dealt]
        lines = torch.empty(1 + team.size, size, dtype=torch.uint8, device=team.device)  # received, then to be sent
        for rank, line in enumerate(lines[1:]):
            targets = [cut.arrange(view) for view, (*_, cut) in zip(staging.views(line, forms), dealt, strict=True)]
            staging.copy_all(targets, [cut.take(tensor, rank, team.size) for _, tensor, cut in dealt])
        followers.ask("make_room", size)
        with followers.lockstep("receive", command, names, forms):
            team.scatter(lines[0], lines[1:])
            team.settle()
        keep(list(zip(names, staging.views(lines[0], forms), strict=True)))
    followers.ask("settle")


def _from_bytes(like: Tensor, data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=like.dtype).view(like.shape)
