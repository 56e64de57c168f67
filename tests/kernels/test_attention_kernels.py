import random

import numpy as np
import pytest
import torch
from kernel_cases import DEVICE, DTYPES, assert_close, assert_same, integers, make_tables, normal, poison

from rollout.attention.shared_prefix import find_runs
from rollout.kernels.attention import reference as attention
from rollout.kernels.attention.paged_triton import PagedAttention
from rollout.kernels.attention.work_items_triton import count_segments
from rollout.kernels.fp8 import reference as fp8
from rollout.kernels.tables import StepTokens
from rollout.memory import new_region


class Case:
    """Groups of rows over shuffled pages. Cells that no row has written hold NaN."""

    def __init__(self, seed, dtype, window, groups, longest, batch_invariant=False, dim=None, page=None, latent=None):
        """`latent` is (heads, the latent's width, the rest of a key)."""
        chance = random.Random(seed)
        torch.manual_seed(seed)
        self.kv_heads, self.dim = chance.randint(1, 2), dim or chance.choice([16, 24, 64, 128])
        self.heads, page = self.kv_heads * chance.choice([1, 2, 4, 7]), page or chance.choice([16, 64])
        self.latent = latent[1] if latent else 0
        if latent:
            self.heads, self.kv_heads, self.dim = latent[0], 1, sum(latent[1:])
        self.window, self.dtype, self.page = window, dtype, page
        self.score_mod = (
            attention.ScoreMod(0.3, 2.0, normal(self.heads, dtype=dtype)) if seed % 2 else attention.NO_SCORE_MOD
        )

        self.lengths, held, pages = [], [], 0
        for _ in range(groups):
            shared = list(range(pages, pages + chance.randint(0, longest // page // 2)))
            pages += len(shared)
            for _ in range(chance.choice([1, 2, 5, 11])):
                own = chance.randint(1, longest // 2)
                held.append(shared + list(range(pages, pages + -(-own // page))))
                pages += -(-own // page)
                self.lengths.append(len(shared) * page + own)
        shuffled = torch.randperm(pages)
        self.tables = make_tables(len(held), longest + page, page)
        self.cache = normal(pages, 2, 1 if latent else 2, self.kv_heads, page, self.dim, dtype=dtype)[:, 1]
        for row, (ids, length) in enumerate(zip(held, self.lengths, strict=True)):
            self.tables.pages[row, : len(ids)] = shuffled[ids]
            self.cache[shuffled[ids[-1]], :, :, (length - 1) % page + 1 :] = torch.nan

        self.region = new_region(DEVICE, "attention")
        self.kernels = PagedAttention(
            self.region, self.tables, self.heads, self.cache, window, len(held), batch_invariant, self.latent
        )
        self.region.map()

    scales = None

    def in_fp8(self):
        """A page has its codes, and then their scales."""
        rows = fp8.quantize(self.cache * normal(*self.cache.shape[:-1], 1).mul(0.5).exp())
        pages = torch.cat([each.flatten(1).view(torch.uint8) for each in rows], 1)
        codes, scales = pages.split(rows.codes[0].numel(), 1)
        self.cache, self.scales = codes.view(rows.codes.shape), scales.view(torch.float32).view(rows.scales.shape)
        settings = self.window, len(self.lengths), self.kernels._batch_invariant
        self.region = new_region(DEVICE, "attention")
        self.kernels = PagedAttention(self.region, self.tables, self.heads, self.cache, *settings, dtype=self.dtype)
        self.region.map()
        return self

    def queries(self, count):
        qkv = normal(count, self.heads + (0 if self.latent else 2 * self.kv_heads), self.dim, dtype=self.dtype)
        return qkv, poison(count, self.heads, self.latent or self.dim, dtype=self.dtype)

    def expected(self, qkv, rows, positions):
        """`positions` is [len(rows), queries]."""
        cache = (self.cache if self.scales is None else fp8.dequantize(fp8.Rows(self.cache, self.scales))).double()
        view = attention.locate(cache, self.tables.pages[rows], positions, self.window, self.score_mod.lookahead)
        queries = qkv[:, : self.heads].double().unflatten(0, positions.shape)
        return attention.attend(queries, cache, view, self.score_mod, self.latent).flatten(0, 1)


SIZES = [(2, 150), pytest.param(1, 9000, marks=pytest.mark.gpu), pytest.param(80, 700, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("groups", "longest"), SIZES)
@pytest.mark.parametrize(("seed", "window"), [(0, None), (1, None), (2, None), (3, 37), (2, 100)])
def test_decode(seed, window, groups, longest, dtype):
    check_decode(Case(seed, dtype, window, groups, longest))


def check_decode(case):
    count, positions = len(case.lengths), np.array(case.lengths) - 1
    runs = find_runs(
        case.tables.pages.cpu().numpy(), np.arange(count), positions // case.page, case.kernels.tokens_per_tile(count)
    )
    positions[1::4] = -1  # rows that finished after the host made its plan, leaders of runs among them
    rows, positions = integers(range(count)), integers(positions)
    if left_out := not runs[0][-1]:  # as a prompt's token is
        runs[0][-1] = -1
    tokens, (qkv, out) = StepTokens(rows, rows, positions, rows), case.queries(count)
    case.kernels.list_items(tokens, *map(integers, runs))
    # The copy stands in for the kernels that a layer runs between these two.
    case.kernels.decode(qkv.clone(), case.cache, tokens, out, case.score_mod, case.scales)
    if left_out:
        assert out[-1].isnan().all() == (positions[-1] >= 0)
        out[-1], positions[-1] = 0, -1
    assert_close(out[positions >= 0], case.expected(qkv, rows, positions[:, None])[positions >= 0])
    assert out.isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("longest", [300, pytest.param(5000, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("seed", "window"), [(0, None), (1, None), (2, 1), (3, 37)])
def test_prefill(seed, window, longest, dtype):
    check_prefill(Case(seed, dtype, window, 1, longest), seed)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:(?s)Value .* exceeds the maximum bitwidth")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("groups", "longest"), [(1, 100), *SIZES[1:]])
@pytest.mark.parametrize(("seed", "window", "batch_invariant"), [(0, None, False), (3, 37, True)])
def test_a_cache_in_fp8(seed, window, batch_invariant, groups, longest, dtype):
    case = Case(seed, dtype, window, groups, longest, batch_invariant).in_fp8()
    check_decode(case)
    check_prefill(case, seed)


def check_prefill(case, seed, blocks=False):
    length, tile = case.lengths[0], case.kernels.tokens_per_tile()
    start = random.Random(seed).randrange(length)
    if blocks:  # of 50 tokens, which cross tiles and pages, with 20 causal ones between them
        ahead = [min(69 - at % 70, length - 1 - at) * (at % 70 >= 20) for at in range(start, length)]
        case.score_mod = case.score_mod._replace(lookahead=integers(ahead))
    items = [(at - start, min(tile, length - at), 0, at) for at in range(start, length, tile)]
    positions, (qkv, out) = integers(range(start, length)), case.queries(length - start)
    programs = [len(items), len(items) + 3, 2, 1][seed]  # a graph has as many as it was captured with
    tokens, items = StepTokens(*[positions] * 4), integers([[len(items)] * 4, *items])
    case.kernels.prefill(qkv, case.cache, tokens, items, programs, out, case.score_mod, case.scales)
    assert_close(out, case.expected(qkv, [0], positions[None]))


@pytest.mark.filterwarnings("ignore:(?s)Value .* exceeds the maximum bitwidth")
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("seed", "window", "batch_invariant"), [(0, None, False), (3, 37, False), (3, 37, True)])
def test_bidirectional_blocks(seed, window, batch_invariant, dtype):
    case = Case(seed, dtype, window, 1, 500, batch_invariant)
    check_prefill(case, seed, blocks=True)
    assert case.score_mod.lookahead.max() > 16


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("longest", "latent"),
    [
        (70, (5, 48, 8)),
        (20, (40, 32, 64)),  # whose heads take two programs
        *(pytest.param(3000, (heads, 512, 64), marks=pytest.mark.gpu) for heads in (16, 20, 128)),
    ],
    ids=str,
)
def test_a_latent_that_is_key_and_value(longest, latent, dtype):
    case = Case(2, dtype, None, 1, longest, page=16 if longest < 100 else 64, latent=latent)
    check_decode(case)
    check_prefill(case, 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("room", "dim", "window"), [(232448, 256, None), (232448, 512, 200), (101376, 128, 37), (65536, 256, None)]
)
def test_a_page_is_read_in_pieces_where_shared_memory_is_short(monkeypatch, room, dim, window, dtype):
    monkeypatch.setattr("rollout.kernels.attention.paged_triton.shared_memory", lambda device: room)
    case = Case(1, dtype, window, 1, 520, dim=dim, page=128)
    check_decode(case)
    check_prefill(case, 1)


@pytest.mark.filterwarnings("ignore:(?s)Value .* exceeds the maximum bitwidth")  # the interpreter, of any vector shift
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("groups", "longest"), [(1, 400), pytest.param(12, 9000, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("seed", "window"), [(1, None), (4, None), (3, 100)])
def test_in_fixed_order_a_token_decodes_as_it_prefills(seed, window, groups, longest, dtype):
    case = Case(seed, dtype, window, groups, longest, batch_invariant=True)
    count, ends = len(case.lengths), np.array(case.lengths) - 1
    rows, positions, (qkv, decoded) = integers(range(count)), integers(ends), case.queries(count)
    runs = find_runs(
        case.tables.pages.cpu().numpy(), np.arange(count), ends // case.page, case.kernels.tokens_per_tile(count)
    )
    tokens = StepTokens(rows, rows, positions, rows)
    case.kernels.list_items(tokens, *map(integers, runs))
    case.kernels.decode(qkv.clone(), case.cache, tokens, decoded, case.score_mod)
    assert_close(decoded, case.expected(qkv, rows, positions[:, None]))
    filled, items = torch.empty_like(decoded), [[count] * 4, *([row, 1, row, end] for row, end in enumerate(ends))]
    case.kernels.prefill(qkv, case.cache, tokens, integers(items), count, filled, case.score_mod)
    assert_same(filled, decoded)


def test_segments_follow_each_other_and_stay_few():
    assert [count_segments(pages) for pages in (1, 4, 5, 32, 33, 64, 512, 1 << 16)] == [1, 1, 2, 8, 9, 12, 24, 52]


@pytest.mark.parametrize(
    ("pages", "longest", "shared", "lengths"),
    [
        ([[1, 2, 7], [1, 2, 8], [3, 4, 9]], 4, [2, 2, 0], [2, 0, 0]),
        ([[1, 2, 9]] * 5, 2, [2, 2, 2, 2, 0], [2, 0, 2, 0, 0]),  # cut into tiles; the page being written is not shared
        ([[1, 2, 0], [1, 3, 0], [1, 4, 0]], 4, [1, 1, 1], [3, 0, 0]),  # only a system prompt
        ([[1, 2, 0], [1, 2, 0], [1, 3, 0], [1, 3, 0]], 4, [2, 2, 2, 2], [2, 0, 2, 0]),  # two groups under one
    ],
)
def test_runs_of_rows_that_share_pages(pages, longest, shared, lengths):
    found = find_runs(np.array(pages), np.arange(len(pages)), np.full(len(pages), 2), longest)
    assert [column.tolist() for column in found] == [shared, lengths]
