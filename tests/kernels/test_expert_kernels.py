import random

import pytest
import torch
from kernel_cases import DTYPES, assert_close, integers, normal, poison

from rollout.kernels import experts, experts_triton
from rollout.kernels.experts import Experts, Routing


def routing_for(logits, k, inner, hidden, dtype):
    (count, number), none = logits.shape, integers([-7])
    return Routing(
        logits, none.repeat(count, k), poison(count, k), none.repeat(number), none.repeat(number, count),
        poison(count, k, inner, dtype=dtype), poison(count, k, hidden, dtype=dtype),
    )  # fmt: skip


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("count", "number", "k", "width"),
    [
        (2, 5, 3, 150), (19, 6, 2, 150), (70, 3, 2, 100), (150, 2, 2, 70),
        *(pytest.param(count, 128, 8, 1500, marks=pytest.mark.gpu) for count in (2, 64, 700, 3000)),
    ],
)  # fmt: skip
def test_experts(dtype, count, number, k, width):
    chance = random.Random(count)
    torch.manual_seed(count)
    hidden, inner = (128, 256) if count in (19, 64) else (chance.randint(8, width) for _ in range(2))
    gate_up, down = normal(number, 2 * inner, hidden, dtype=dtype), normal(number, hidden, inner, dtype=dtype)
    layer = Experts(None, gate_up / hidden**0.5, down / inner**0.5, renormalize=count % 2 == 0)
    x, start, logits = normal(count, hidden, dtype=dtype), normal(count, hidden, dtype=dtype), normal(count, number)
    logits[:, 0] += 2  # one expert gets several blocks, and some get none
    positions, results = integers([-1, *range(count - 1)]), []
    for kernels in (experts_triton, experts):
        routing, residual = routing_for(logits, k, inner, hidden, dtype), start.clone()
        kernels.route(routing, positions, layer.renormalize)
        kernels.mix(x, layer, routing, residual)
        results.append((routing, residual))
    (got, residual), (expected, expected_residual) = results
    assert torch.equal(got.chosen, expected.chosen)
    assert_close(got.shares, expected.shares)
    assert torch.equal(residual[0], start[0])
    assert_close(residual, expected_residual, slack=2)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
def test_a_token_with_nan_keeps_it_and_has_different_experts():
    logits = normal(2, 6)
    logits[0] = torch.nan
    routing = routing_for(logits, 3, 8, 8, torch.float32)
    experts_triton.route(routing, integers([0, 1]), renormalize=False)
    assert routing.shares.isnan().all(1).tolist() == [True, False]
    assert all(len({*chosen} & {*range(6)}) == 3 for chosen in routing.chosen.tolist())
