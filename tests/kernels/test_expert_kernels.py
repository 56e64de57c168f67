import random

import pytest
import torch
from kernel_cases import DTYPES, assert_close, integers, normal, poison

from rollout.kernels.moe import reference as experts
from rollout.kernels.moe import triton as experts_triton
from rollout.kernels.moe.reference import MoEWeights, Routing


def routing_for(logits, k, inner, hidden, dtype):
    (count, number), none = logits.shape, integers([-7])
    return Routing(
        logits,
        none.repeat(count, k),
        poison(count, k),
        none.repeat(number),
        none.repeat(number, count),
        poison(count, k, inner, dtype=dtype),
        poison(count, k, hidden, dtype=dtype),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("count", "number", "k", "width"),
    [
        (2, 5, 3, 150),
        (19, 6, 2, 150),
        (70, 3, 2, 100),
        (150, 2, 2, 70),
        *(pytest.param(count, 128, 8, 1500, marks=pytest.mark.gpu) for count in (2, 64, 700, 3000)),
    ],
)
def test_experts(dtype, count, number, k, width):
    chance = random.Random(count)
    torch.manual_seed(count)
    hidden, inner = (128, 256) if count in (19, 64) else (chance.randint(8, width) for _ in range(2))
    gate_up, down = normal(number, 2 * inner, hidden, dtype=dtype), normal(number, hidden, inner, dtype=dtype)
    layer = MoEWeights(None, gate_up / hidden**0.5, down / inner**0.5, renormalize=count % 2 == 0)
    x, start, logits = normal(count, hidden, dtype=dtype), normal(count, hidden, dtype=dtype), normal(count, number)
    logits[:, 0] += 2  # one expert gets several blocks, and some get none
    positions, results = integers([-1, *range(count - 1)]), []
    for kernels in (experts_triton, experts):
        routing, residual = routing_for(logits, k, inner, hidden, dtype), start.clone()
        kernels.topk_softmax(routing, positions, layer.renormalize)
        kernels.fused_moe(x, layer, routing, residual)
        results.append((routing, residual))
    (got, residual), (expected, expected_residual) = results
    assert torch.equal(got.topk_ids, expected.topk_ids)
    assert_close(got.topk_weights, expected.topk_weights)
    assert torch.equal(residual[0], start[0])
    assert_close(residual, expected_residual, slack=2)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
def test_a_token_with_nan_keeps_it_and_has_different_experts():
    logits = normal(2, 6)
    logits[0] = torch.nan
    routing = routing_for(logits, 3, 8, 8, torch.float32)
    experts_triton.topk_softmax(routing, integers([0, 1]), renormalize=False)
    assert routing.topk_weights.isnan().all(1).tolist() == [True, False]
    assert all(len({*topk_ids} & {*range(6)}) == 3 for topk_ids in routing.topk_ids.tolist())
