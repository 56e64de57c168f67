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


def test_norm_and_gated_projection(chance, dtype):
    count, hidden, width = chance.randint(1, 9), chance.randint(8, 300), chance.randint(8, 1300)
    x, norm = normal(count, hidden, dtype=dtype), Norm(normal(hidden, dtype=dtype), 1e-5)
    layer = Linear(normal(2 * width, hidden, dtype=dtype) / hidden**0.5, normal(2 * width, dtype=dtype))
    results = []
    for kernels in (layers_triton, layers):
        scratch = Scratch(poison(count, hidden, dtype=dtype), poison(count, 2 * width, dtype=dtype))
        normed, gated = poison(count, hidden, dtype=dtype), poison(count, width, dtype=dtype)
        kernels.rms_norm(x, norm, normed)
        kernels.norm_gated(x, norm, layer, gated, scratch)
        results.append((normed, gated))
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected)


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
