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
from rollout.kernels.tables import StepTokens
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
    [(17, 70, 203), (300, 300, 256), *(pytest.param(m, 6144, 4096, marks=pytest.mark.gpu) for m in (40, 200, 3000))],
)
def test_gemm_against_its_emulation(dtype, m, n, k):
    torch.manual_seed(0)
    method, stored = quantized(normal(n, k) * normal(n, 1) / k**0.5, "fp8/128")
    x, start = (normal(m, k) * normal(m, 1).exp()).to(dtype), normal(m, n, dtype=dtype)
    x[1], x[2, 5] = 0, torch.nan
    room = reference.Rows(torch.empty_like(x, dtype=torch.uint8), poison(m, 1))
    sound = torch.arange(m, device=DEVICE) != 2
    for bias, accumulate in (None, False), (normal(n, dtype=dtype), True):
        got = start.clone()
        kernels.gemm(room, x, *stored, bias, got, accumulate)
        expected = reference.dequantize(room) @ method.read(stored).T + (start.float() + bias if accumulate else 0)
        assert_close(got[sound], expected[sound])
        assert got[2].isnan().all()
    emulated = reference.quantize(x[sound].cpu())  # where torch divides, and does not multiply by a reciprocal
    assert torch.equal(room.scales[sound].cpu(), emulated.scales)
    assert torch.equal(room.codes[sound].cpu(), emulated.codes)


@pytest.mark.parametrize("n", [256, 576, 896, 4096])
def test_the_warm_up_meets_every_tile_before_a_graph_is_captured(monkeypatch, n):
    monkeypatch.setattr(kernels, "num_sms", lambda _: 132)
    monkeypatch.setattr(kernels, "quantize_into", lambda *_: None)
    monkeypatch.setattr(kernels, "_fp8_gemm", launches := mock.MagicMock())
    x, weight = torch.empty(9216, 0), torch.empty(n, 0, dtype=torch.uint8)

    def tiles(counts):
        launches.reset_mock()
        for m in counts:
            kernels.gemm(reference.Rows(weight, x), x[:m], weight, None, None, x, False)
        return {(call.kwargs["BLOCK_M"], call.kwargs["BLOCK_N"]) for call in launches[0].call_args_list}

    warmed = []
    decoder = SimpleNamespace(_tables=SimpleNamespace(rows=1), _run_layers=mock.Mock())
    decoder._begin = lambda tokens, *_: warmed.append(len(tokens.rows))
    Decoder.warm_up(decoder, StepTokens(*torch.zeros(4, len(x))), False)
    assert tiles(warmed) == tiles(range(64, len(x), 64))
