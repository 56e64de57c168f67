"""Drafts a row's next tokens from what followed its last ones before: in its prompt, its own text or a sibling's.

The draft tokens go into the row's line of the token table, past its length, where the step finds them like any token.

Places compete by points. The noise of the coming draw is known, so a token that it favours gains by it. So does the
row's hint: that was drawn with the same noise, from a text that differs only in its last token.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rollout.common.step import RUNNING
from rollout.kernels.sampling.reference import gumbel
from rollout.kernels.tables import RowTables

SUFFIX = 8  # the most tokens that are compared
SOURCES = 16  # rows that are searched: its own, and the first others with its prompt

# Fitted to SmolLM2's longest samples at temperatures 1 and 0.6, and rounded: little depends on their exact values.
MATCH = 80  # times log2(1 + the tokens that match)
OWN = 32  # for a place in the row's own text
HINT = 56  # for a place that holds the hint. The end of its own text counts as one
NOISE = 8  # times the noise of the place's token, times the temperature up to 1


def propose(rows: Tensor, tables: RowTables, width: int, scratch: Tensor) -> None:
    """`rows` names each row `width` times. It gets `width - 1` draft tokens, of which the last may be -1, for none.

    The most points win, then the latest place, then the last row. `scratch` is int64 [rows, SOURCES].
    """
    for row in rows[::width].tolist():
        if tables.status[row] != RUNNING:
            continue
        length = int(tables.length[row])
        others = [
            other
            for other in torch.nonzero(tables.prompt_hash == tables.prompt_hash[row])[:, 0].tolist()
            if other != row
        ]
        points, place, source = max(_best(tables, row, source) for source in [row, *others][:SOURCES])
        end = int(tables.length[source])
        draft_tokens = torch.full((width - 1,), -1, device=rows.device)
        if points and place == end:
            draft_tokens[:1] = tables.hint[row]
        elif points:
            # Its own text may be repeating itself, and then goes on from what has just been drafted.
            text = tables.tokens[source, place:end].repeat(width if source == row else 1)[: width - 1]
            draft_tokens[: len(text)] = text
        draft_tokens[max(0, int(tables.max_length[row]) - 1 - length) :] = -1  # the last token is never computed
        target = tables.tokens[row, length : length + width - 1]
        target.copy_(draft_tokens[: len(target)])


def _best(tables: RowTables, row: int, source: int) -> tuple[int, int, int]:
    """The most points of any place in that source, or 0 if none matches; the place; and the source."""
    own, text = (tables.tokens[each, : int(tables.length[each])] for each in (row, source))
    hint, end = tables.hint[row, None], len(text)
    text, places = torch.cat([text, hint]), torch.arange(end + 1, device=text.device)
    matching = (places >= (1 if source == row else tables.prompt_length[row])) & (places < end)
    matched = torch.zeros_like(places)
    for back in range(1, min(SUFFIX, len(own)) + 1):
        matching &= (places >= back) & (text[(places - back).clamp(min=0)] == own[-back])
        matched += matching
    noise = gumbel(tables.seed_low[row, None], tables.seed_high[row, None], tables.length[row, None], text)[0]
    points = MATCH * (1 + matched).log2() + NOISE * tables.temperature[row].clamp(max=1) * noise
    points += OWN * (source == row) + HINT * (text == hint) + 0.5
    competing = (matched > 0) | ((places == end) & (source == row) & (hint >= 0))
    best = int((points.long() * competing * len(text) + places).max())
    return best // len(text), best % len(text), source
