"""MLA's kernels against the torch reference, which tests/models/test_families.py compares with transformers."""

import pytest
import torch
from kernel_cases import DEVICE, DTYPES, assert_close, integers, make_tables, normal, poison

from rollout.kernels.latent import reference, triton
from rollout.kernels.latent.reference import UpProjection
from rollout.kernels.lora.reference import LoRAArgs, LoRABlocks, LoRAOffsets
from rollout.kernels.operands import RMSNorm, RopeArgs
from rollout.kernels.tables import StepTokens
from rollout.memory import new_region

pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES),
    pytest.mark.parametrize(
        ("count", "heads", "latent", "key_dim", "rotary", "value_dim"),
        [(35, 3, 80, 24, 12, 70), pytest.param(300, 20, 512, 192, 64, 256, marks=pytest.mark.gpu)],
    ),
]


@pytest.mark.parametrize("interleaved", [False, True])
def test_store_latent(dtype, count, heads, latent, key_dim, rotary, value_dim, interleaved):
    torch.manual_seed(0)
    width = heads * (key_dim + rotary)
    queries, compressed = normal(count, width + latent + rotary, dtype=dtype).split([width, latent + rotary], 1)
    slots, positions = integers([-1, *range(2 * count - 3, 0, -2)]), integers(range(-1, count - 1))
    start, norm = (
        normal(count // 8 + 1, 2, 1, 1, 16, latent + rotary, dtype=dtype),
        RMSNorm(normal(latent, dtype=dtype), 1e-6),
    )
    rope_args = RopeArgs(
        StepTokens(slots, slots, positions, slots), normal(count, rotary), None, start, None, interleaved
    )

    def run(kernels):
        cache, out = start.clone(), poison(count, heads, latent + rotary, dtype=dtype)
        kernels.store_latent(
            compressed, norm, queries.unflatten(1, (heads, -1)), out, rope_args._replace(cache=cache[:, 1])
        )
        assert out[..., :latent].isnan().all()
        return cache.flatten(0, 4), out[..., latent:]

    for got, expected in zip(run(triton), run(reference), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("adapters", [False, True])
def test_the_up_projection_head_by_head(dtype, count, heads, latent, key_dim, rotary, value_dim, adapters):
    torch.manual_seed(0)
    up = UpProjection(normal(heads, key_dim + value_dim, latent, dtype=dtype) / latent**0.5)
    if adapters:
        tables, region = make_tables(4, 16), new_region(DEVICE, "LoRA blocks")
        lora_blocks = LoRABlocks(region, tables, integers([token % 3 for token in range(count)]), dtype, 1)
        region.map()
        tables.adapter[:3] = integers([0, 5, 6])
        place = LoRAOffsets(32, latent, (heads * (key_dim + value_dim),))
        lora_blocks.use([(normal(place.end, dtype=dtype) / 6, number) for number in (5, 6, 6)])
        up = up._replace(lora_args=LoRAArgs(lora_blocks, place))
    queries, attended = normal(count, heads, key_dim + rotary, dtype=dtype), normal(count, heads, latent, dtype=dtype)

    def run(kernels):
        absorbed, values = (
            poison(count, heads, latent + rotary, dtype=dtype),
            poison(count, heads, value_dim, dtype=dtype),
        )
        kernels.absorb_keys(queries[..., :key_dim], up, absorbed[..., :latent], False)
        kernels.expand_values(attended, up, values, False)
        assert absorbed[..., latent:].isnan().all()
        return absorbed[..., :latent], values

    for got, expected in zip(run(triton), run(reference), strict=True):
        assert_close(got, expected, slack=2)
