"""The distribution at one position, as far as it was asked for.

It is kept as one `bytes`, which is smaller than lists and which the garbage collector never visits:
a head, then the top pairs and the chosen pairs of (id, logprob), then the ids of the candidates.
"""

from __future__ import annotations

import struct
from collections.abc import Collection

Pairs = list[tuple[int, float]]

# The token's logprob, the entropy, the token's rank, and the numbers of top and of chosen pairs.
HEAD = struct.Struct("=ffiii")
PAIR = struct.Struct("=if")


def pack(
    logprob: float,
    top: Collection[tuple[int, float]],
    chosen: Collection[tuple[int, float]],
    entropy: float,
    candidates: Collection[int],
) -> bytes:
    """From a `Rollouts`, which has no ranks."""
    pairs = b"".join(PAIR.pack(*pair) for pair in (*top, *chosen))
    return (
        HEAD.pack(logprob, entropy, 0, len(top), len(chosen)) + pairs + struct.pack(f"={len(candidates)}i", *candidates)
    )


def logprob(details: bytes) -> float:
    value: float = HEAD.unpack_from(details)[0]
    return value


def entropy(details: bytes) -> float:
    value: float = HEAD.unpack_from(details)[1]
    return value


def rank(details: bytes) -> int:
    """One more than the number of likelier tokens."""
    value: int = HEAD.unpack_from(details)[2]
    return value


def top(details: bytes) -> Pairs:
    return [*PAIR.iter_unpack(details[HEAD.size : _ends(details)[0]])]


def chosen(details: bytes) -> Pairs:
    return [*PAIR.iter_unpack(details[slice(*_ends(details))])]


def candidates(details: bytes) -> list[int]:
    return memoryview(details)[_ends(details)[1] :].cast("i").tolist()


def _ends(details: bytes) -> tuple[int, int]:
    """Of the top pairs and of the chosen ones."""
    *_, tops, chosens = HEAD.unpack_from(details)
    return HEAD.size + tops * PAIR.size, HEAD.size + (tops + chosens) * PAIR.size
