"""Samples that wait for a row, in groups that prefill once."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from rollout.common.request import Ints, Request, Sample


@dataclass(eq=False)
class Group:
    """Waiting samples with the same tokens, from whichever requests."""

    name: Hashable
    tokens: Ints
    samples: OrderedDict[Sample, None] = field(default_factory=OrderedDict)
    keys: list[bytes] = field(default_factory=list)  # of its full pages, once they were needed

    @property
    def first(self) -> Sample:
        return next(iter(self.samples))


def groups_of(request: Request) -> Iterator[list[Sample]]:
    unfinished = (sample for sample in request.samples if sample.finish is None)
    return (list(samples) for _, samples in groupby(unfinished, lambda sample: (sample.prompt, sample.ids)))


def group_name(sample: Sample) -> Hashable:
    # Scores are collected for one prompt, so a scored prompt cannot ride on another's prefill.
    prompt = sample.prompt
    return sample.tokens().tobytes(), prompt.scores, prompt.extra_hash_keys


class WaitingQueue:
    """First come, first served, except that a sample joins the group of an equal prompt."""

    def __init__(self) -> None:
        self._groups: OrderedDict[Hashable, Group] = OrderedDict()
        self._group_of: dict[Sample, Group] = {}
        self.tokens = 0  # of the groups, each counted once

    def __len__(self) -> int:
        return len(self._group_of)

    def __iter__(self) -> Iterator[Sample]:
        return (sample for group in self._groups.values() for sample in group.samples)

    def __contains__(self, name: Hashable) -> bool:
        return name in self._groups

    @property
    def head(self) -> Group:
        return next(iter(self._groups.values()))

    @property
    def tail(self) -> Group:
        return next(reversed(self._groups.values()))

    def add(self, samples: list[Sample], *, front: bool = False) -> None:
        """Queue samples that have the same prompt and the same tokens so far."""
        group = self._groups.get(name := group_name(samples[0]))
        if group is None:
            group = self._groups[name] = Group(name, samples[0].tokens())
            self.tokens += len(group.tokens)
        for sample in samples:
            group.samples[sample] = None
            self._group_of[sample] = group
        if front:
            self._groups.move_to_end(name, last=False)
            for sample in reversed(samples):
                group.samples.move_to_end(sample, last=False)

    def pop(self, group: Group) -> Sample:
        sample = group.first
        self._take_out(sample)
        return sample

    def abort(self, samples: Iterable[Sample]) -> None:
        """End those of them that wait here."""
        for sample in samples:
            if sample in self._group_of:
                self._take_out(sample)
                sample.request.abort(sample)

    def _take_out(self, sample: Sample) -> None:
        group = self._group_of.pop(sample)
        del group.samples[sample]
        if not group.samples:
            del self._groups[group.name]
            self.tokens -= len(group.tokens)
