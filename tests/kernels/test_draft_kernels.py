import random

import pytest
import torch
from kernel_cases import DEVICE, integers, make_tables

from rollout.kernels.sampling import reference as sampler
from rollout.kernels.speculative import reference as drafts
from rollout.kernels.speculative import triton as drafts_triton

both = pytest.mark.parametrize("kernels", [drafts, drafts_triton])


def tables_of(texts, context=14):
    """Of (family, text, hint), at temperature 0."""
    tables = make_tables(len(texts), context)
    for row, (prompt_hash, text, hint) in enumerate(texts):
        tables.tokens[row, : len(text)] = integers(text)
        tables.prompt_hash[row], tables.length[row], tables.hint[row] = prompt_hash, len(text), hint
    tables.prompt_length[:], tables.max_length[:] = 2, context
    return tables


def drafts_of(kernels, tables, count):
    scratch = torch.zeros(count, drafts.SOURCES, dtype=torch.int64, device=DEVICE)
    kernels.propose(integers(range(count)).repeat_interleave(4), tables, 4, scratch)
    return [
        tables.tokens[row, length : length + 3].tolist() for row, length in enumerate(tables.length[:count].tolist())
    ]


@both
def test_draft_tokens(kernels):
    cases = [
        (1, [9, 9, 1, 2, 3, 4, 5, 6, 2, 7, 1, 2], -1, [3, -1]),  # the longer match wins over the later
        (2, [9, 9, 5, 6, 5, 6, 5], -1, [6, 5, 6]),  # a loop goes on
        (3, [9, 9, 8, 3, 4], -1, [5, 6, -1]),  # a sibling is ahead by two
        (3, [9, 9, 8, 3, 4, 5, 6], -1, [-1, -1, -1]),
        (4, [9, 9, 1, 2, 3, 4, 1], -1, [2, -1, -1]),  # room for one
        (5, [9, 8, 7], -1, [-1, -1, -1]),  # only another family has a match
        (6, [9, 8, 7], 4, [4, -1, -1]),  # nothing but a hint
        (7, [9, 9, 1, 2, 3, 1, 4, 5, 1], 2, [2, 3, 1]),  # the hint chooses between matches
        (8, [9, 9, 1, 2, 3, 4, 1, 2, 3], 7, [4, 1, 2]),  # but a match wins over a hint that stands alone
        (9, [9, 9, 1, 2, 1], -1, [2, 1, 2]),  # its own text wins over a sibling's
        (9, [9, 9, 3, 3, 3, 1, 4], -1, [-1, -1, -1]),
    ]
    tables = tables_of([case[:3] for case in cases])
    tables.max_length[4] = 9
    assert drafts_of(kernels, tables, len(cases)) == [case[3] for case in cases]


@both
def test_among_equal_matches_the_draft_is_the_token_that_is_then_drawn(kernels):
    """But for rounding of the points, and where the model too finds them equally likely."""
    count, continuations = 16, [3, 4, 5, 6]
    tables = tables_of([(row + 1, [9, 9, 1, 3, 1, 4, 1, 5, 1, 6, 1], -1) for row in range(count)], context=16)
    tables.temperature[:], tables.stop_ids[:], tables.seed_low[:count] = 1, -1, integers(range(count))
    draft_tokens = [draft_token[0] for draft_token in drafts_of(kernels, tables, count)]
    logits = torch.full((count, 10), -torch.inf, device=DEVICE)
    logits[:, continuations] = 0
    sampler.draw(logits, integers(range(count)), tables, logits[:, 0], logits[:, 0])
    assert set(draft_tokens) == set(continuations)
    assert (tables.tokens[:count, 11] == integers(draft_tokens)).sum() >= count - 1


@pytest.mark.parametrize(("count", "longest"), [(6, 2100), pytest.param(32, 9000, marks=pytest.mark.gpu)])
def test_the_twins_agree(count, longest):
    chance, draft_tokens = random.Random(0), []
    lengths = [2048, *(chance.randrange(3, longest) for _ in range(count - 1))]
    texts = [(1 + row // 20, chance.choices(range(60), k=n), chance.randrange(-1, 70)) for row, n in enumerate(lengths)]
    for kernels in (drafts, drafts_triton):
        tables = tables_of(texts, longest + 4)
        tables.temperature[:count] = torch.tensor([1, 0.6, 1.5, 0] * count)[:count]
        tables.seed_low[:count], tables.seed_high[:count] = integers(range(count)), -7
        draft_tokens.append(drafts_of(kernels, tables, count))
    assert draft_tokens[0] == draft_tokens[1]
