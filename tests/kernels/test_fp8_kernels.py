from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from kernel_cases import DEVICE, DTYPES, assert_close, normal, poison, quantized

from rollout.kernels.fp8 import reference
from rollout.kernels.fp8 import triton as kernels
from rollout.kernels.fp8.convert_triton import decode, encode
from rollout.kernels.operands import M_PADDING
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


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(17, 70, 208), (300, 300, 256), *(pytest.param(m, 6144, 4096, marks=pytest.mark.gpu) for m in (40, 200, 3000))],
)
@pytest.mark.parametrize("format", [FP8, BLOCK_FP8], ids=["rows", "blocks"])
def test_gemm_against_its_emulation(format, dtype, m, n, k):
    torch.manual_seed(0)
    method, stored = quantized(normal(n, k) * normal(n, 1) / k**0.5, str(format))
    x, start = (normal(m, k) * normal(m, 1).exp()).to(dtype), normal(m, n, dtype=dtype)
    x[1], x[2, 5] = 0, torch.nan
    padded = reference.Rows(x.new_full((m + M_PADDING, k), 255, dtype=torch.uint8), poison(m, 1))
    room = padded._replace(codes=padded.codes[:m])
    sound = torch.arange(m, device=DEVICE) != 2
    for bias, accumulate in (None, False), (normal(n, dtype=dtype), True):
        got = start.clone()
        kernels.gemm(padded, x, *stored, bias, got, accumulate)
        expected = reference.dequantize(room) @ method.read(stored).T + (start.float() + bias if accumulate else 0)
        assert_close(got[sound], expected[sound], slack=1 + 2 * (k > 1000))  # Hopper sums FP8 products in 14 bits
        assert got[2].isnan().all()
    emulated = reference.quantize(x[sound].cpu())  # where torch divides, and does not multiply by a reciprocal
    assert torch.equal(room.scales[sound].cpu(), emulated.scales)
    assert torch.equal(room.codes[sound].cpu(), emulated.codes)


@pytest.mark.parametrize("n", [256, 576, 896, 4096])
def test_the_warm_up_meets_every_tile_before_a_graph_is_captured(n):
    def tiles(counts):
        return {kernels._pick_tile(m, n, True, 132) for m in counts if m > 16}

    warmed = []
    decoder = SimpleNamespace(_tables=SimpleNamespace(rows=1), _run_layers=mock.Mock())
    decoder._begin = lambda tokens, *_: warmed.append(len(tokens.rows))
    Decoder.warm_up(decoder, StepTokens(*torch.zeros(4, 9216)), False)
    assert tiles(warmed) == tiles(range(17, 9216))
