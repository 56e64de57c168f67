"""What the engines have been told, kept short: the steps that bring a new one to where the others are."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ray

from weight_sync import OWN_ADAPTER, BucketMeta, Manifest

Stamp = tuple[tuple[str, int, int], ...]  # the name, size and time of each of a folder's files, or a hub name's commit
Kept = tuple[BucketMeta, "ray.ObjectRef[Any]"]  # with its bytes in the object store


class Status(NamedTuple):
    version: int = 0
    label: str = "default"
    paused: bool = False
    released: tuple[str, ...] = ()

    @classmethod
    def of(cls, stats: Mapping[str, Any]) -> Status:
        return cls(stats["weight_version"], stats["weight_label"], stats["paused"], tuple(stats["released"]))


@dataclass(frozen=True)
class Command:
    """A call of a method of the engine."""

    method: str
    arguments: Any = field(default_factory=dict)  # by their names; in the object store if they hold tensors
    folder: str | None = None  # which it reads
    options: Mapping[str, Any] = field(default_factory=dict)  # more arguments


@dataclass(frozen=True)
class Unchanged:
    """A folder that is read again must be as one of the actors found it. Their machines may each have a copy."""

    folder: str
    stamps: frozenset[Stamp]


@dataclass(frozen=True)
class Pushed:
    manifest: Manifest
    metas: Sequence[Kept]

    def only(self, names: Collection[str], **changes: Any) -> Pushed:
        shapes = {name: shape for name, shape in self.manifest.shapes.items() if name in names}
        sizes = {name: size for name, size in self.manifest.magnitudes.items() if name in names}
        metas = [kept for kept in self.metas if not shapes.keys().isdisjoint(kept[0].names)]
        return Pushed(replace(self.manifest, shapes=shapes, magnitudes=sizes, **changes), metas)


Step = Command | Unchanged | Pushed


class Record:
    """A step is forgotten, and its bytes are freed, when later ones have overwritten all that it wrote."""

    def __init__(self) -> None:
        self.status = Status()
        self.adapters: dict[str, Sequence[Step]] = {}
        self._whole: Sequence[Step] = ()
        self._parts: list[tuple[set[str], Step]] = []

    def steps(self) -> list[Step]:
        """Adapters come first, because the last step may discard the weights."""
        steps = [step for loading in self.adapters.values() for step in loading]
        base = None
        for step in (*self._whole, *(step for _, step in self._parts)):
            if isinstance(step, Pushed):  # the push that it builds on may have been forgotten
                step, base = Pushed(replace(step.manifest, base=base), step.metas), step.manifest.name
            steps.append(step)
        return steps

    def write_all(self, *steps: Step) -> None:
        self._whole, self._parts = steps, []

    def write(self, names: Iterable[str], step: Step) -> None:
        written = set(names)
        self._parts = [(left - written, earlier) for left, earlier in self._parts if left - written]
        self._parts.append((written, step))

    def push(self, pushed: Pushed) -> None:
        """A named adapter is kept apart, because it outlives the weights that it came with."""
        manifest, weights = pushed.manifest, pushed
        if manifest.adapter is not None and manifest.adapter["name"] != OWN_ADAPTER:
            adapter = {key: manifest.adapter[key] for key in ("name", "scales", "stacks") if key in manifest.adapter}
            alone = pushed.only(manifest.adapter_names, adapter=adapter, full=False, tied=None, name=None, base=None)
            self.adapters[adapter["name"]] = [alone]
            weights = pushed.only(manifest.shapes.keys() - manifest.adapter_names, adapter=None)
        if manifest.full:
            self.write_all(weights)
        else:  # one that is announced also sets the model's own adapter, if only to none
            self.write([*weights.manifest.shapes, *[OWN_ADAPTER] * manifest.announced], weights)
