"""A batch as a prefix tree, laid out flat: every token once, however many samples begin with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class Branch(NamedTuple):
    """The packed tokens that one sample adds. They follow each other, and are the end of its path."""

    path: Indices  # the packed index of each of the sample's tokens
    shared: int  # how many of those an earlier branch has


class Piece(NamedTuple):
    """Packed tokens from which no branch sets off, except after the last."""

    start: int
    end: int
    parent: int  # the piece before it, or -1


@dataclass(frozen=True)
class Packing:
    ids: Indices  # [T]
    positions: Indices  # [T]
    paths: list[Indices]  # by sample
    branches: list[Branch]  # in the order of the tokens
    routes: Indices | None  # [T, layers, K], -1 where the model is to choose

    @cached_property
    def parents(self) -> Indices:
        """[T] the token before each, or -1."""
        parents = np.arange(len(self.ids)) - 1
        for path, shared in self.branches:
            parents[path[shared]] = path[shared - 1] if shared else -1
        return parents

    @cached_property
    def ends(self) -> Indices:
        """[T] where each token's descendants end. The tokens are in depth-first order, so those follow it directly."""
        ends = np.zeros(len(self.ids), np.int64)
        for path, _ in self.branches:
            ends[path] = path[-1] + 1
        return ends

    @cached_property
    def pieces(self) -> list[Piece]:
        firsts = np.array([path[shared] for path, shared in self.branches])
        cuts = np.unique([*firsts, *self.parents[firsts] + 1, len(self.ids)])
        parents = np.searchsorted(cuts, self.parents[cuts[:-1]], side="right") - 1
        return [Piece(*span, parent) for span, parent in zip(pairwise(cuts.tolist()), parents.tolist(), strict=True)]

    @cached_property
    def lineages(self) -> list[list[int]]:
        """For each branch, the pieces of its path."""
        starts = np.array([piece.start for piece in self.pieces])
        return [np.flatnonzero(np.isin(starts, branch.path)).tolist() for branch in self.branches]

    @property
    def multiplicity(self) -> Indices:
        """[T] the samples that have each token."""
        return np.bincount(np.concatenate(self.paths), minlength=len(self.ids))


def pack(sequences: Sequence[Indices], prompt_lengths: Sequence[int], routes: Sequence[Indices] | None) -> Packing:
    """A sample shares no more than its prompt: siblings that happen to start alike would only make the tree deep.

    `routes` are [tokens, layers, K] for each. Equal tokens that took other experts are not the same.
    """
    paths: list[Indices] = [np.zeros(0, np.int64)] * len(sequences)
    branches, sources, count, previous = [], [], 0, None
    # In this order, no earlier sample has more in common with one than the one just before it.
    for sample in sorted(range(len(sequences)), key=lambda sample: sequences[sample].astype(">i8").tobytes()):
        own, shared = sequences[sample], 0
        if not len(own):
            continue
        if previous is not None:
            most = min(len(sequences[previous]), len(own), prompt_lengths[sample])
            equal = own[:most] == sequences[previous][:most]
            if routes is not None:
                equal &= (routes[sample][:most] == routes[previous][:most]).all((1, 2))
            shared = int(np.append(equal, False).argmin())
        inherited = paths[sample if previous is None else previous][:shared]
        paths[sample] = np.concatenate([inherited, count + np.arange(len(own) - shared)])
        if shared < len(own):
            branches.append(Branch(paths[sample], shared))
            sources.append((sample, shared))
            count += len(own) - shared
        previous = sample
    return Packing(
        ids=np.concatenate([sequences[sample][shared:] for sample, shared in sources]),
        positions=np.concatenate([np.arange(shared, len(path)) for path, shared in branches]),
        paths=paths,
        branches=branches,
        routes=None if routes is None else np.concatenate([routes[sample][shared:] for sample, shared in sources]),
    )
