"""Puts the tokens of a prompt's media in the place of their placeholders, as the model's processor does in text."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rollout.common.modalities import PLURALS, Modality
from rollout.common.request import Ints


class Expansion(NamedTuple):
    """The tokens of one image, video or audio clip."""

    ids: Ints
    core: slice  # of `ids`: from its first special token to its last. The text outside may merge with the prompt's
    placeholder: int  # as a rule the token that stands for its features, but Gemma 3 has another
    wrapper: tuple[int, int] | None  # tokens around the placeholder that go with it, since the expansion has its own


class Splice(NamedTuple):
    start: int
    end: int
    expansion: Expansion


def find_splices(
    ids: Ints, kind: Modality, token: int, expansions: Sequence[Expansion], *, apart: bool
) -> list[Splice]:
    """Each has one placeholder in `ids`, or is spelt out already and needs no splice. With `apart`, no two touch."""
    marks = [token, *{expansion.placeholder for expansion in expansions}]
    marked = np.flatnonzero(np.isin(ids, marks))
    splices, done = [], 0
    for index, expansion in enumerate(expansions):
        later = marked[np.searchsorted(marked, done) :]
        if not len(later):
            raise ValueError(f"it has a place for {index} of its {len(expansions)} {PLURALS[kind]} (token {marks[-1]})")
        at, core = int(later[0]), expansion.ids[expansion.core]
        start = at - int(np.isin(core, marks).argmax())
        if start >= done and np.array_equal(ids[start : start + len(core)], core):
            done = start + len(core)
        else:
            wrapped = at > done and tuple(ids[at - 1 : at + 2 : 2]) == expansion.wrapper
            done = at + 1 + wrapped
            splices.append(Splice(at - wrapped, done, expansion))
        if apart and token in ids[done : done + 1]:
            count = np.count_nonzero(core == token)
            raise ValueError(f"{kind} {index} has {count} tokens, and the prompt neither as many nor just one")
    if len(marked) and marked[-1] >= done:
        raise ValueError(
            f"it has more {kind} tokens (id {ids[marked[-1]]}) than its {len(expansions)} {PLURALS[kind]} account for"
        )
    return splices


def apply_splices(ids: Ints, splices: Sequence[Splice]) -> tuple[Ints, list[int]]:
    """The new ids, and the seams in them: where an expansion's own text meets what is before or after it."""
    pieces, seams = [], []
    done = 0  # tokens of `ids` that are in the pieces
    length = 0  # of the pieces
    for start, end, expansion in sorted(splices, key=lambda splice: splice.start):
        pieces += [ids[done:start], expansion.ids]
        length += start - done
        if expansion.core.start:
            seams.append(length)
        length += len(expansion.ids)
        if expansion.core.stop < len(expansion.ids):
            seams.append(length)
        done = end
    return np.concatenate([*pieces, ids[done:]]), seams


def join_seams(ids: Ints, seams: Sequence[int], special: Ints, tokenizer: Any) -> Ints:
    """Tokenises the text around each seam as one, so that Gemma 3's "\\n" and "\\n\\n" become a single token.

    Ids that their own text would not give, such as sampled ones, stay as they are.
    """
    bounds = np.concatenate([[-1], np.flatnonzero(np.isin(ids, special)), [len(ids)]])
    runs: dict[tuple[int, int], list[int]] = {}  # of text between two special tokens, with the seams inside
    for seam in seams:
        after = int(np.searchsorted(bounds, seam))
        start, end = int(bounds[after - 1]) + 1, int(bounds[after])
        if start < seam < end:
            runs.setdefault((start, end), []).append(seam)

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    def decode(part: list[int]) -> str:
        return str(tokenizer.decode(part, clean_up_tokenization_spaces=False))

    pieces, done = [], 0
    for (start, end), inner in runs.items():
        parts = [ids[low:high].tolist() for low, high in pairwise([start, *inner, end])]
        texts = [*map(decode, parts)]
        joined = encode("".join(texts))
        if [*map(encode, texts)] == parts and decode(joined) == "".join(texts) and not np.isin(joined, special).any():
            pieces += [ids[done:start], np.array(joined, np.int32)]
            done = end
    return np.concatenate([*pieces, ids[done:]])
