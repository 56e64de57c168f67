import random

import pytest
import torch
from kernel_cases import DEVICE, DTYPES, assert_close, integers, make_tables, normal, poison, quantized

from rollout.kernels.lora.reference import LoRAArgs, LoRABlocks, LoRAOffsets
from rollout.kernels.moe import reference as experts
from rollout.kernels.moe import triton as experts_triton
from rollout.kernels.moe.reference import Clamp, Experts, Router, Routing
from rollout.memory import new_region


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
    ("count", "number", "k", "width", "kind"),
    [
        (2, 5, 3, 150, "silu"),
        (19, 6, 2, 150, "silu"),
        (70, 3, 2, 100, "silu"),
        (150, 2, 2, 70, "silu"),
        (3, 4, 2, 100, "clamped"),
        (71, 2, 2, 100, "clamped"),
        (3, 4, 2, 70, "gelu"),
        (3, 4, 2, 70, "relu2"),
        (5, 3, 2, 70, "lora"),
        (4, 3, 2, 150, "fp8/128"),
        (64, 2, 1, 0, "nf4/64"),
        (7, 2, 1, 0, "int4/32/float16"),
        (7, 3, 2, 0, "mxfp4/32/uint8"),
        (72, 2, 2, 40, "lora"),
        *(
            pytest.param(count, 128, 8, 1500, kind, marks=pytest.mark.gpu)
            for count in (2, 64, 700, 3000)
            for kind in ("silu", "clamped", "lora", "fp8/128")
        ),
        *(
            pytest.param(count, 32, 4, 0, kind, marks=pytest.mark.gpu)
            for count in (2, 700, 3000)
            for kind in ("int4/32/float16", "mxfp4/32/uint8")
        ),
    ],
)
def test_experts(dtype, count, number, k, width, kind):
    chance = random.Random(count)
    torch.manual_seed(count)
    hidden, inner = (128, 256) if count in (19, 64) else (chance.randint(8, width) if width else 96 for _ in range(2))
    gate_up, down = normal(number, 2 * inner, hidden, dtype=dtype), normal(number, hidden, inner, dtype=dtype)
    layer = Experts(gate_up / hidden**0.5, down / inner**0.5, "gelu" if kind == "gelu" else "silu")
    if kind == "relu2":
        layer = layer._replace(gate_up=layer.gate_up[:, :inner].contiguous(), activation=kind)
    elif kind == "clamped":
        biases = normal(number, 2 * inner, dtype=dtype), normal(number, hidden, dtype=dtype)
        layer = Experts(*(each.mT.contiguous() for each in layer[:2]), "silu", Clamp(1.7, 1.0), True, *biases)
    elif "/" in kind:
        (method, gate_up), (_, down) = (quantized(each, kind) for each in layer[:2])
        layer = Experts(gate_up.weight, down.weight, format=method.format, scales=(gate_up.scales, down.scales))
        if kind.startswith("mxfp4"):  # as gpt-oss has them
            biases = {
                "gate_up_bias": normal(number, 2 * inner, dtype=dtype),
                "down_bias": normal(number, hidden, dtype=dtype),
            }
            layer = layer._replace(clamp=Clamp(1.7, 1.0), transposed=True, **biases)
    elif kind == "lora":  # for two rows of three. The first adapter has no part for the experts
        tables, region = make_tables(4, 16), new_region(DEVICE, "LoRA blocks")
        lora_blocks = LoRABlocks(region, tables, integers([token % 3 for token in range(count)]), dtype, 1)
        region.map()
        tables.adapter[:3] = integers([4, 5, 6])
        first = LoRAOffsets(32, hidden, (2 * inner,) * number)
        second = LoRAOffsets(first.end, inner, (hidden,) * number)
        blocks = [(normal(second.end, dtype=dtype) / width**0.5, adapter) for adapter in (5, 6, 6)]
        lora_blocks.use([(poison(32, dtype=dtype), 4), *blocks], stacks_start=32)
        layer = layer._replace(lora_args=(LoRAArgs(lora_blocks, first), LoRAArgs(lora_blocks, second)))
    x, start, logits = normal(count, hidden, dtype=dtype), normal(count, hidden, dtype=dtype), normal(count, number)
    logits[:, 0] += 2  # one expert gets several blocks, and some get none
    positions, results = integers([-1, *range(count - 1)]), []
    for kernels in (experts_triton, experts):
        routing, residual = routing_for(logits, k, inner, hidden, dtype), start.clone()
        kernels.select_experts(routing, positions, Router(renormalize=count % 2 == 0))
        kernels.fused_moe(x, layer, routing, residual)
        results.append((routing, residual))
    (got, residual), (expected, expected_residual) = results
    assert torch.equal(got.topk_ids, expected.topk_ids)
    assert_close(got.topk_weights, expected.topk_weights)
    assert torch.equal(residual[0], start[0])
    assert_close(residual, expected_residual, slack=2)


@pytest.mark.parametrize(
    ("number", "router"),
    [
        (12, lambda each: Router(True, sigmoid=True, groups=(3, 2), scale=2.5, correction=each - 1)),
        (7, lambda each: Router(False, sigmoid=True, correction=each)),
        (6, lambda each: Router(True, bias=each.bfloat16())),
        (6, lambda each: Router(True, logit_scale=0.3, expert_scales=each.bfloat16())),
    ],
    ids=["groups", "sigmoid", "bias", "scales"],
)
def test_routers(number, router):
    torch.manual_seed(0)
    logits, router = normal(9, number), router(normal(number))
    got, expected = (routing_for(logits, 3, 8, 8, torch.float32) for _ in range(2))
    experts_triton.select_experts(got, integers(range(-1, 8)), router)
    experts.select_experts(expected, integers(range(-1, 8)), router)
    assert torch.equal(got.topk_ids, expected.topk_ids)
    assert_close(got.topk_weights, expected.topk_weights)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_token_with_nan_keeps_it_and_has_different_experts(sigmoid):
    logits = normal(2, 6)
    logits[0] = torch.nan
    routing = routing_for(logits, 3, 8, 8, torch.float32)
    router = Router(False, True, (3, 2), correction=normal(6)) if sigmoid else Router(False)
    experts_triton.select_experts(routing, integers([0, 1]), router)
    assert routing.topk_weights.isnan().all(1).tolist() == [True, False]
    assert all(len({*topk_ids} & {*range(6)}) == 3 for topk_ids in routing.topk_ids.tolist())
