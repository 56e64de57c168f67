import math
import random

import pytest
import torch
from kernel_cases import DEVICE, integers, make_tables, normal, poison

from rollout.common.step import BROKEN, FULL, RUNNING, STOPPED
from rollout.kernels.sampling import reference as sampler
from rollout.kernels.sampling import triton as sampler_triton

# The interpreter's NumPy warns of the infinities that the kernels compute with on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SIZES = [(300, 12), (5003, 6), pytest.param(151936, 96, marks=pytest.mark.gpu)]


def random_tables(count, seed):
    chance, tables = random.Random(seed), make_tables(count, context=40)
    choices = {
        "temperature": [0, 0.01, 0.6, 1, 1, 1.5],
        "top_k": [-1, -1, 1, 7, 200],
        "top_p": [1, 1, 0.01, 0.5, 0.95],
        "min_p": [0, 0, 0.1, 1],
        "mode": range(3),
        "length": range(1, 30),
        "max_length": [20, 40],
        "seed_low": range(-(2**31), 2**31),
        "seed_high": range(-(2**31), 2**31),
    }
    for name, values in choices.items():
        getattr(tables, name).copy_(torch.tensor([chance.choice(values) for _ in range(tables.rows)]))
    tables.stop_ids.fill_(-1)
    tables.status[0] = STOPPED
    return tables


def random_logits(count, vocab, seed):
    """Flat, peaked, tied and partly forbidden."""
    torch.manual_seed(seed)
    logits = normal(count, vocab) * torch.tensor([0.5, 4], device=DEVICE).repeat(count // 2)[:, None] + 3 * seed
    logits[1::3] = logits[1::3].round(decimals=1)
    logits[2::5, 5:] = -math.inf
    logits[3::5, : vocab - 100] = -math.inf
    return logits


def run_draw(kernels, logits, rows, tables, thresholds):
    kernels.draw(logits, rows, tables, thresholds, poison(len(rows), kernels.scratch_size(logits.shape[1])))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("vocab", "count"), SIZES)
def test_cuts_keep_the_same_tokens(vocab, count, seed):
    logits, tables, rows = random_logits(count, vocab, seed), random_tables(count, seed), integers(range(count))
    kept = []
    for kernels in (sampler_triton, sampler):
        thresholds = poison(count)
        kernels.top_k_top_p_threshold(logits, rows, tables, thresholds)
        assert not thresholds.isnan().any()
        kept.append((logits >= thresholds[:, None]) & (logits > -math.inf))
    # Where the mass reaches top_p within rounding, the token at the border may fall either way.
    probabilities = (logits / tables.temperature[:count, None].clamp(min=1e-3)).softmax(1)
    disputed = kept[0] != kept[1]
    assert (probabilities * disputed).sum(1).max() < 3e-5
    assert not disputed[tables.top_p[:count] == 1].any()
    assert kept[0].sum() < (logits > -math.inf).sum()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("vocab", "count"), SIZES)
def test_draws_agree(vocab, count, seed):
    logits, thresholds = random_logits(count, vocab, seed), poison(count)
    rows = integers(random.Random(seed).sample(range(count), count))
    got, expected = random_tables(count, seed), random_tables(count, seed)
    sampler.top_k_top_p_threshold(logits, rows, expected, thresholds)
    for kernels, tables in ((sampler_triton, got), (sampler, expected)):
        tables.stop_ids[7, rows.long()] = logits.argmax(1).int()
        run_draw(kernels, logits, rows, tables, thresholds)
    for name in ("tokens", "recent_tokens", "length", "status", "hint"):
        assert torch.equal(getattr(got, name), getattr(expected, name)), name
    torch.testing.assert_close(got.recent_logprobs, expected.recent_logprobs, atol=2e-5, rtol=1e-5)
    assert got.tokens[0].sum() == 0  # had stopped before
    assert set(got.status.tolist()) <= {RUNNING, STOPPED, FULL}


@pytest.mark.parametrize("kernels", [sampler_triton, sampler])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_without_a_distribution_is_marked_broken(kernels, temperature):
    logits, tables, rows, thresholds = normal(4, 5003), make_tables(4, context=8), integers(range(4)), poison(4)
    logits[0, 4500], logits[1, 7], logits[2] = math.nan, math.inf, -math.inf
    tables.temperature.fill_(temperature), tables.top_k.fill_(5), tables.top_p.fill_(0.9)
    tables.length.fill_(1), tables.max_length.fill_(8), tables.stop_ids.fill_(-1)
    kernels.top_k_top_p_threshold(logits, rows, tables, thresholds)
    run_draw(kernels, logits, rows, tables, thresholds)
    assert tables.status[:4].tolist() == [BROKEN, BROKEN, BROKEN, RUNNING]
    assert tables.length[:4].tolist() == [1, 1, 1, 2]


@pytest.mark.parametrize("kernels", [sampler, sampler_triton])
@pytest.mark.parametrize(("vocab", "count"), SIZES)
def test_a_score_has_the_bits_of_the_draw(kernels, vocab, count):
    logits, tables, rows = random_logits(count, vocab, 1), make_tables(count, context=8), integers(range(count))
    tables.temperature[:], tables.max_length[:] = 0.7, 8
    run_draw(kernels, logits, rows, tables, torch.full((count,), -math.inf, device=DEVICE))
    scratch = poison(count, kernels.scratch_size(vocab))
    assert torch.equal(kernels.score(logits, tables.tokens[:count, 0], 0.7, scratch), tables.recent_logprobs[0, :count])


@pytest.mark.parametrize("kernels", [sampler, sampler_triton])
def test_a_row_advances_while_it_draws_its_guesses(kernels):
    count, width = 8, 4
    logits, thresholds = random_logits(count * width, 300, 0), torch.full((count * width,), -math.inf, device=DEVICE)
    plain, got, rows = random_tables(count, 0), random_tables(count, 0), integers(range(count))
    starts = plain.length.clone()
    for lane in range(width):
        run_draw(sampler, logits[lane::width], rows, plain, thresholds)
    got.tokens.copy_(plain.tokens)
    for row in range(count):
        miss = starts[row] + row % 5
        got.tokens[row, miss] = (
            -1 if row == 6 else plain.tokens[row, miss] ^ 1
        )  # no draft token, or its first wrong one
    kernels.draw(
        logits, rows.repeat_interleave(width), got, thresholds, poison(count * width, kernels.scratch_size(300)), width
    )
    for row in range(count):
        end = min(int(starts[row]) + row % 5 + 1, int(plain.length[row]))
        assert got.length[row] == end
        assert torch.equal(got.tokens[row, : end * bool(row)], plain.tokens[row, : end * bool(row)])
    # Each line's logits are given, so the line behind a wrong draft token draws what plain decoding draws next.
    hinted = [row for row in (1, 2, 5, 7) if got.length[row] < plain.length[row]]
    hints = [int(plain.tokens[row, got.length[row]]) if row in hinted else -1 for row in range(1, count)]
    assert len(hinted) >= 2
    assert got.hint[1:count].tolist() == hints
