"""The short convolution and the selective scan against their references, which tests/models/test_hybrids.py checks."""

import pytest
import torch
from kernel_cases import DEVICE, DTYPES, assert_close, assert_same, normal, poison
from recurrent_steps import crossing_pages, run_steps

from rollout.kernels.mamba2 import reference as mamba2
from rollout.kernels.mamba2 import triton as mamba2_triton
from rollout.kernels.short_conv import reference as short_conv
from rollout.kernels.short_conv import triton as short_conv_triton

WRITTEN = [0, 1, 2, 3, 6]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("channels", "taps", "gated", "size"),
    [(150, 4, False, 16), (40, 3, True, 16), (40, 4, True, 2), pytest.param(6144, 4, False, 64, marks=pytest.mark.gpu)],
)
def test_short_conv(channels, taps, gated, size, dtype):
    torch.manual_seed(0)
    conv = short_conv.Conv(
        normal(channels, 1, taps, dtype=dtype), None if taps == 3 else normal(channels, dtype=dtype), gated
    )
    inputs = normal(4, 3 * size + 2, 8 + 3 * channels, dtype=dtype)
    steps = (
        crossing_pages(size)
        if size > 2
        else [(0, [(0, 0, 1), (2, 0, 5)]), (1, [(2, 5, 1), (0, 1, 2)]), (1, [(0, 3, 1)])]
    )

    def run(kernels):
        ring = poison(8, 2, taps, channels, dtype=dtype)[:, 1]

        def mix(x, *step):
            kernels.short_conv(x[:, 8 : 8 + channels * (3 if gated else 1)], conv, ring, *step)

        return run_steps(mix, inputs, channels, steps, size), ring

    (got, ring), (expected, expected_ring) = run(short_conv_triton), run(short_conv)
    assert_close(got.flatten(0, 1), expected.flatten(0, 1))
    ends = {0: size, 6: 2 * size, 1: size + 1, 3: 2 * size + 4} if size > 2 else {0: 4, 6: 6}
    for slot, end in ends.items():
        last = [position % taps for position in range(end - taps + 1, end)]
        assert torch.equal(ring[slot, last], expected_ring[slot, last])
    assert ring[[4, 5, 7]].isnan().all()


def scanner(heads, groups, dim, state_dim, dtype, page_size):
    torch.manual_seed(0)
    rates = torch.linspace(-6, 1, heads, device=DEVICE).to(dtype)
    scan = mamba2.Scan(rates, normal(heads, dtype=dtype), normal(heads, dtype=dtype), (0.2, 2.0))
    inputs = normal(4, 3 * page_size, heads * dim + 2 * groups * state_dim + heads, dtype=dtype)

    def run(kernels, steps, batch_invariant=False):
        states = poison(8, 2, heads, dim, state_dim)[:, 1]

        def mix(x, *step):
            kernels.selective_scan(x[:, :-heads].contiguous(), x[:, -heads:], scan, states, *step)

        return run_steps(mix, inputs, heads * dim, steps, page_size, batch_invariant), states

    return run


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "size"), [((4, 2, 24, 16), 16), pytest.param((64, 8, 64, 128), 64, marks=pytest.mark.gpu)], ids=str
)
def test_selective_scan(shape, size, dtype):
    run = scanner(*shape, dtype, size)
    (got, states), (expected, expected_states) = (run(each, crossing_pages(size)) for each in (mamba2_triton, mamba2))
    assert_close(got.flatten(0, 1), expected.flatten(0, 1), slack=3)
    assert_close(states[WRITTEN].to(dtype), expected_states[WRITTEN].to(dtype), slack=3)
    assert states[[4, 5, 7]].isnan().all()


def test_batch_invariant_bits_do_not_depend_on_the_steps():
    run = scanner(2, 1, 16, 16, torch.float16, 16)
    steps = [(0, [(1, 0, 3), (0, 0, 14)]), *((1, [(0, start, 1)]) for start in range(14, 19))]
    assert_same(run(mamba2_triton, steps, True)[0][:1], run(mamba2_triton, [(0, [(0, 0, 19)])], True)[0][:1])
