import random

import pytest
import torch
from kernel_cases import DTYPES, assert_close, integers, make_tables, normal, poison

from rollout.kernels import layers, layers_triton, rows, rows_triton
from rollout.kernels.layers import Linear, Norm, Scratch
from rollout.kernels.tables import StepTokens
from rollout.step import STOPPED

pytestmark = [pytest.mark.parametrize("dtype", DTYPES), pytest.mark.parametrize("seed", range(3))]


@pytest.fixture
def chance(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def random_linear(outputs, inputs, bias, dtype):
    return Linear(normal(outputs, inputs, dtype=dtype) / inputs**0.5, normal(outputs, dtype=dtype) if bias else None)


def run_projections(kernels, x, residual, norm, linears):
    """Each op feeds the next, as in a layer, because a fused product finishes the norm of the one before."""
    (count, hidden), dtype, (into, gated, plain) = residual.shape, x.dtype, linears
    squares, partial, arrivals = kernels.scratch_size(hidden)
    scratch = Scratch(
        poison(count, hidden, dtype=dtype), poison(count, len(gated.weight), dtype=dtype),
        poison(squares), poison(partial), integers([0] * arrivals),
    )  # fmt: skip
    residual = residual.clone()
    outs = [poison(count, n, dtype=dtype) for n in (len(plain.weight), len(gated.weight) // 2, len(plain.weight))]
    kernels.project(kernels.rms_norm(residual, norm, scratch.normed), plain, outs[0], scratch, into.weight)
    normed = kernels.add_and_norm(x, into, residual, norm, scratch, gated.weight)
    kernels.project_gated(normed, gated, outs[1], scratch, plain.weight)
    kernels.project(normed, plain, outs[2], scratch, into.weight)
    assert not scratch.arrivals.any()
    return residual, *outs


@pytest.mark.filterwarnings("ignore:divide by zero")  # in a lane that is then not selected
@pytest.mark.parametrize("scale", [1, pytest.param(16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("most", [8, 16, 32, 64, 80])
def test_projections(chance, dtype, seed, most, scale):
    count, unit = chance.randint(most - 7, most), scale if seed else 1
    hidden, inner, width = (chance.randint(8, 150 * scale // unit) * unit for _ in range(3))
    shapes = (hidden, 2 * inner), (2 * inner, hidden), (width, hidden)
    linears = [random_linear(*shape, seed == 1, dtype) for shape in shapes]
    norm, x, residual = Norm(normal(hidden, dtype=dtype), 1e-5), normal(count, 2 * inner), normal(count, hidden)
    residual[0] *= 3000  # some tokens carry huge values, which must not overflow before their norm
    inputs = x.to(dtype), residual.to(dtype), norm, linears
    for got, expected in zip(run_projections(layers_triton, *inputs), run_projections(layers, *inputs), strict=True):
        assert_close(got, expected, slack=3)


@pytest.mark.parametrize("qk_norm", [False, True])
def test_rotate_and_store(chance, dtype, qk_norm):
    count, kv_heads, dim = chance.randint(2, 9), chance.randint(1, 5), chance.choice([8, 24, 64, 128])
    qkv = normal(count, kv_heads * (chance.randint(1, 7) + 2), dim, dtype=dtype)
    slots = integers([-1, *chance.sample(range(5 * 16), count - 1)])
    positions = integers([-1, *chance.choices(range(100), k=count - 1)])
    norms = (Norm(normal(dim, dtype=dtype), 1e-6), Norm(normal(dim, dtype=dtype), 1e-6)) if qk_norm else None
    rope, cache = normal(100, dim), normal(5, 3, 2, kv_heads, 16, dim, dtype=dtype)
    results = []
    for kernels in (layers_triton, layers):
        rotated, written = qkv.clone(), cache.clone()
        kernels.rotate_and_store(rotated, StepTokens(slots, slots, positions, slots), rope, norms, written[:, 1])
        results.append((rotated[:, : -2 * kv_heads], written.flatten(0, 4)))
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected)


def test_embed(chance, dtype):
    hidden, tables = chance.randint(8, 300), make_tables(rows=6, context=100)
    weight = normal(50, hidden, dtype=dtype)
    tables.tokens.random_(50), tables.pages.random_(1000), tables.length.random_(20, 100)
    tables.status[2] = STOPPED
    which, behind = integers([2, *chance.choices(range(6), k=9)]), integers(chance.choices(range(1, 20), k=10))
    results = []
    for kernels in (rows_triton, rows):
        tokens, out = StepTokens(which, behind, behind * 0, behind * 0), poison(10, hidden, dtype=dtype)
        kernels.embed(tables, tokens, weight, out)
        results.append((tokens.positions, tokens.slots, out))
    assert all(map(torch.equal, *results))
    assert results[0][0][0] == -1


def test_copy_pages(chance, dtype):
    cache = normal(6, chance.randint(1, 3), 2, chance.randint(1, 3), 16, chance.choice([8, 24, 64]), dtype=dtype)
    copies = integers([(4, 0, chance.randint(1, 15)), (4, 5, 15), (1, 2, 1)])
    got, expected = cache.clone(), cache.clone()
    rows_triton.copy_pages(got, copies)
    rows.copy_pages(expected, copies)
    assert torch.equal(got, expected)
    assert not torch.equal(got, cache)
