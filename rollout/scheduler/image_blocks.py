"""Images whose tokens all see each other, and so have to be computed in one step."""

from __future__ import annotations

import numpy as np

from rollout.common.request import Images, Ints


def lookahead(images: Images | None, length: int) -> Ints | None:
    """For each of a sample's first tokens, how many later ones are in its block. Each frame of a video is a block."""
    seen = [picture.places for picture in (images.pictures if images else ()) if picture.kind != "audio"]
    if not seen:
        return None
    places = np.concatenate(seen)
    lasts = places[np.append(np.diff(places) != 1, True)]
    ahead = np.zeros(length, np.int32)
    ahead[places] = lasts[np.searchsorted(lasts, places)] - places
    return ahead


def whole_blocks(ahead: Ints, start: int, count: int) -> int:
    """The most of so many tokens that do not end inside a block."""
    ends = np.flatnonzero(ahead[start : start + count] == 0)
    return int(ends[-1]) + 1 if len(ends) else 0
