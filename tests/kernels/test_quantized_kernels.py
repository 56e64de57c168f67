import pytest
import torch
from kernel_cases import DEVICE, DTYPES, assert_close, normal, poison, quantized
from quantized_files import import_bitsandbytes

from rollout.kernels.formats import QuantFormat
from rollout.kernels.quantized import reference
from rollout.kernels.quantized import triton as kernels
from rollout.layers.quantization import BLOCK_FP8, FP8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("format", "m", "n", "k"),
    [
        ("fp8/128", 3, 70, 203),
        (str(FP8), 20, 70, 203),
        ("nf4/64", 40, 65, 192),
        ("fp4/32", 130, 9, 96),
        ("nf4/256", 17, 9, 512),
        ("int4/16/float16", 3, 70, 80),
        ("int4/128/bfloat16", 17, 9, 256),
        ("int8/32", 70, 9, 96),
        *(
            pytest.param(each, 3000, 6144, 4096, marks=pytest.mark.gpu)
            for each in ("fp8/128", "nf4/64", "int4/128/float16", "int8/32/bfloat16")
        ),
    ],
)
def test_gemm(dtype, format, m, n, k):
    method, stored = quantized(normal(n, k) * normal(n, 1) / k**0.5, format)
    x, start = normal(m, k, dtype=dtype), normal(m, n, dtype=dtype)
    for bias, accumulate in (None, False), (normal(n, dtype=dtype), True):
        got, in_pieces, expected = start.clone(), start.clone(), start.clone()
        kernels.gemm(method.format, x, *stored, bias, got, accumulate)
        reference.gemm(method.format, x, *stored, bias, expected, accumulate)
        assert_close(got, expected)
        room = poison(max(64, n // 3) * k, dtype=dtype)
        kernels.dequantize_and_gemm(method.format, room, x, *stored, bias, in_pieces, accumulate)
        assert_close(in_pieces, expected)


def test_every_finite_fp8_number_is_unpacked_exactly():
    codes = torch.tensor([[code for code in range(256) if code % 128 != 127]], dtype=torch.uint8, device=DEVICE)
    out, ones = normal(254, 1), torch.ones(1, 2, device=DEVICE)
    kernels.gemm(BLOCK_FP8, torch.eye(254, device=DEVICE), codes, ones, None, out, False)
    assert torch.equal(out.T, codes.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("exponent", [0, 1, 127, 252])
def test_every_mxfp4_number_is_unpacked_exactly(exponent):
    codes = torch.tensor([[0x01, 0x23, 0x45, 0x67, 0x89, 0xAB, 0xCD, 0xEF]], dtype=torch.uint8, device=DEVICE)
    out, scales = normal(16, 1), torch.full_like(codes[:, :1], exponent)
    kernels.gemm(QuantFormat("mxfp4", 16, "uint8"), torch.eye(16, device=DEVICE), codes, scales, None, out, False)
    e2m1 = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
    assert out[:, 0].tolist() == [value * 2.0 ** (exponent - 127) for value in e2m1]


def test_an_outlier_costs_only_its_own_group_precision():
    values = normal(4, 300)
    values[0, 0], values[1] = 1e6, 0
    back = reference.dequantize(*reference.quantize_fp8(values, BLOCK_FP8, search=False), BLOCK_FP8)
    torch.testing.assert_close(back[:, 128:], values[:, 128:], rtol=2**-4, atol=2e-5)
    assert back[0, 0].item() == pytest.approx(1e6)
    assert not back[1].any()


def test_fp8_under_a_scale_for_each_block_is_kept():
    values = (normal(128, 256) * normal(128, 1) ** 3 * 3).clamp(-448, 448).to(torch.float8_e4m3fn).float() * 0.0123
    for search in (True, False):
        back = reference.dequantize(*reference.quantize_fp8(values, BLOCK_FP8, search), BLOCK_FP8)
        assert torch.allclose(back, values, rtol=1e-6, atol=0) == search


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("group", "double"), [(64, True), (128, False)])
def test_what_bitsandbytes_has_quantised_is_kept(kind, group, double):
    bnb, matrix = import_bitsandbytes(), normal(64, 256)
    matrix[1], matrix[2:40] = 0, matrix[2:40] * 1e-4  # rows that have died, as real models have
    values = bnb.dequantize_4bit(*bnb.quantize_4bit(matrix, None, None, group, double, kind))
    format = QuantFormat(kind, group)
    codes, scales = reference.quantize_4bit(values, format)
    torch.testing.assert_close(reference.dequantize(codes, scales, format), values, rtol=1e-4, atol=0)
