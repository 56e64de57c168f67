from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from kernel_cases import DEVICE, DTYPES, assert_close, integers, normal, poison, quantized
from torch.nn.functional import rms_norm, silu

from rollout.kernels.fp8 import reference
from rollout.kernels.fp8 import triton as kernels
from rollout.kernels.fp8.convert_triton import decode, encode
from rollout.kernels.gemm import w8a8_triton as w8a8
from rollout.kernels.gemm.configs import pick_fp8_config
from rollout.kernels.layers import triton as layers
from rollout.kernels.operands import M_PADDING, Linear, Normed, RMSNorm, Scratch
from rollout.kernels.tables import StepTokens
from rollout.layers.quantization import BLOCK_FP8, FP8
from rollout.models.decoder import Decoder

FINITE = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8, device=DEVICE)


@triton.jit
def _convert(x, codes, back):
    cells = tl.arange(0, 1024)
    own = encode(tl.load(x + cells))
    tl.store(codes + cells, own)
    tl.store(back + cells, decode(own, tl.float32))


def test_every_number_and_every_border_between_two_converts_as_in_torch():
    values = FINITE.view(torch.float8_e4m3fn).float().sort().values
    borders = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, borders, borders.nextafter(values[1:]), borders.nextafter(values[:-1]), values[:11] / 1e9])
    codes, back = torch.empty_like(x, dtype=torch.uint8), torch.empty_like(x)
    _convert[(1,)](x, codes, back)
    assert torch.equal(codes, x.to(torch.float8_e4m3fn).view(torch.uint8))
    assert torch.equal(back, x.to(torch.float8_e4m3fn).float())


def scratch_for(x):
    """Its room has NaN in the lines beyond, which a GEMM may read."""
    (m, k), (_, partial, arrivals) = x.shape, layers.scratch_size(x.shape[1])
    room = reference.Rows(x.new_full((m + M_PADDING, k), 255, dtype=torch.uint8), poison(m, 1))
    return Scratch(x.clone(), x, poison(1), poison(partial), integers([0] * arrivals), True, fp8_inputs=room)


def rounded(scratch, k):
    codes, scales = scratch.fp8_inputs
    return reference.dequantize(reference.Rows(codes.flatten()[: len(scales) * k].view(-1, k), scales))


def random_linear(n, k, format):
    method, stored = quantized(normal(n, k) * normal(n, 1) / k**0.5, str(format))
    return Linear(stored.weight, None, None, stored.scales, method.gemm, method.format), method.read(stored)


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_are_rounded_as_torch_rounds_them(dtype):
    x = (normal(70, 208) * normal(70, 1).exp()).to(dtype)
    x[1] = 0
    kernels.quantize_into(x, got := reference.Rows(torch.empty_like(x, dtype=torch.uint8), poison(70, 1)))
    expected = reference.quantize(x.cpu())  # where torch divides, and does not multiply by a reciprocal
    assert torch.equal(got.scales.cpu(), expected.scales)
    assert torch.equal(got.codes.cpu(), expected.codes)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (17, 70, 336),  # with split-K
        (300, 300, 256),
        *(pytest.param(m, 6144, 4096, marks=pytest.mark.gpu) for m in (9, 40, 200, 3000)),
        *(pytest.param(m, 4096, 12288, marks=pytest.mark.gpu) for m in (20, 100, 256, 1100)),
    ],
)
@pytest.mark.parametrize("format", [FP8, BLOCK_FP8], ids=["rows", "blocks"])
def test_gemm_against_its_emulation(format, dtype, m, n, k, monkeypatch):
    if k < 1000 and (m > 100) == (format is FP8):
        monkeypatch.setattr(w8a8, "_has_tma", lambda: False)  # as on Ada
    torch.manual_seed(0)
    (layer, matrix), bias = random_linear(n, k, format), normal(n, dtype=dtype)
    x, start = (normal(m, k) * normal(m, 1).clamp(max=2).exp()).to(dtype), normal(m, n, dtype=dtype)
    x[1], x[2, 5] = 0, torch.nan
    scratch, sound = scratch_for(x), torch.arange(m, device=DEVICE) != 2
    plain, added, gated = start.clone(), start.clone(), poison(m, n // 2, dtype=dtype)
    w8a8.gemm(Normed(x), layer, plain, scratch)
    w8a8.gemm(Normed(x), layer._replace(bias=bias), added, scratch, accumulate=True)
    w8a8.gemm(Normed(x), layer._replace(bias=bias), gated, scratch, gated=True)
    product = rounded(scratch, k) @ matrix.T
    gate, up = (product + bias).chunk(2, 1)
    slack = 1 + 2 * (k > 1000) + 2 * (k > 10000)  # Hopper sums FP8 products in 14 bits
    for got, expected, factors in (plain, product, 1), (added, product + bias + start, 1), (gated, silu(gate) * up, 2):
        assert_close(got[sound], expected[sound], slack * factors)
        assert got[2].isnan().all()
    torch.testing.assert_close(rounded(scratch, k)[sound], x[sound].float(), rtol=1.001 * 2**-4, atol=2e-4)
    assert not scratch.arrivals.any()


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_the_norm_rounds_the_input_of_the_next_gemm(dtype, monkeypatch):
    torch.manual_seed(0)
    (first, _), (second, matrix) = random_linear(208, 208, FP8), random_linear(96, 208, FP8)
    x, residual, out = normal(9, 208, dtype=dtype), normal(9, 208, dtype=dtype), poison(9, 48, dtype=dtype)
    scratch, norm = scratch_for(x), RMSNorm(normal(208, dtype=dtype), 1e-6)
    normed = layers.add_and_norm(x, first, residual, norm, scratch, x)
    monkeypatch.delattr(w8a8, "quantize_into")
    layers.project_gated(normed, second, out, scratch, x)
    expected = rms_norm(residual.float(), norm.weight.shape, norm.weight.float(), 1e-6)
    assert_close(normed.values, expected)
    torch.testing.assert_close(rounded(scratch, 208), expected, rtol=1.001 * 2**-4, atol=1e-4)
    gate, up = (rounded(scratch, 208) @ matrix.T).chunk(2, 1)
    assert_close(out, silu(gate) * up, slack=2)


@pytest.mark.parametrize(("k", "gated"), [(512, False), (12288, False), (512, True)])
@pytest.mark.parametrize("n", [256, 576, 896, 2560, 4096, 6144])
def test_the_warm_up_meets_every_tile_before_a_graph_is_captured(n, k, gated):
    def tiles(counts):
        return {pick_fp8_config(m, n, k, 132, by_row=True, gated=gated) for m in counts if m > 8}

    warmed = []
    decoder = SimpleNamespace(_tables=SimpleNamespace(rows=1), _run_layers=mock.Mock())
    decoder._begin = lambda tokens, *_: warmed.append(len(tokens.rows))
    Decoder.warm_up(decoder, StepTokens(*torch.zeros(4, 9216)), False)
    assert tiles(warmed) == tiles(range(9216))
