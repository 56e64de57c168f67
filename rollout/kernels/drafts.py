"""Guesses a row's next tokens from what followed its last ones before: in its prompt, its own text or a sibling's.

The guesses go into the row's line of the token table, past its length, where the step finds them like any token.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rollout.kernels.tables import RowTables
from rollout.step import RUNNING

SUFFIX = 8  # the most tokens that are compared
SOURCES = 16  # rows that are searched: its own, and the first others of its family


def propose(rows: Tensor, tables: RowTables, width: int, scratch: Tensor) -> None:
    """`rows` names each row `width` times. It gets `width - 1` guesses, of which the last may be -1, for none.

    The longest match wins, then the latest place, then the last row. `scratch` is int64 [rows, SOURCES].
    """
    for row in rows[::width].tolist():
        if tables.status[row] != RUNNING:
            continue
        length = int(tables.length[row])
        others = [other for other in torch.nonzero(tables.family == tables.family[row])[:, 0].tolist() if other != row]
        matched, place, source = max(_best(tables, row, source) for source in [row, *others][:SOURCES])
        end = int(tables.length[source])
        places = torch.arange(width - 1, device=rows.device)
        # Its own text may be repeating itself, and then goes on from what has just been guessed.
        places = place + (places % (end - place) if source == row else places)
        guesses = tables.tokens[source, places.clamp(max=end - 1)].masked_fill((places >= end) | (matched == 0), -1)
        guesses[max(0, int(tables.max_length[row]) - 1 - length) :] = -1  # the last token is never computed
        room = tables.tokens[row, length : length + width - 1]
        room.copy_(guesses[: len(room)])


def _best(tables: RowTables, row: int, source: int) -> tuple[int, int, int]:
    """How many tokens match, before which place, in that source."""
    own, text = (tables.tokens[each, : int(tables.length[each])] for each in (row, source))
    places = torch.arange(len(text), device=text.device)
    matching = places >= (1 if source == row else tables.prompt_length[row])
    matched = torch.zeros_like(places)
    for back in range(1, min(SUFFIX, len(own)) + 1):
        matching &= (places >= back) & (text[(places - back).clamp(min=0)] == own[-back])
        matched += matching
    best = int((matched * len(text) + places).max())
    return best // len(text), best % len(text), source
