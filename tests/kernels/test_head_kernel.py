import pytest
import torch
from kernel_cases import DTYPES, normal, poison

from rollout.kernels.gemm import bf16x3_triton


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(40, 300, 72), (130, 129, 64), pytest.param(1000, 151936, 2048, marks=pytest.mark.gpu)]
)
def test_three_products_of_halves_are_as_good_as_fp32(dtype, m, n, k):
    torch.manual_seed(0)
    x, weight, out = normal(m, k), normal(n, k), poison(m, n)
    bf16x3_triton.gemm(x, weight, out, poison(2, m + 3, k, dtype=dtype))
    expected = x.double() @ weight.double().T
    assert ((out - expected).norm(dim=1) < 3e-5 * expected.norm(dim=1)).all()
