"""The kernels of the trainer's pass against their references, which tests/training compares with autograd."""

import pytest
import torch
from kernel_cases import DTYPES, assert_close, normal

from rollout.kernels.elementwise import reference as elementwise
from rollout.kernels.elementwise import triton as elementwise_triton
from rollout.kernels.logprobs import reference, triton


@pytest.mark.parametrize("vocab", [7, 9000])
@pytest.mark.parametrize(
    "tempering", [reference.Tempering(1.4), reference.Tempering(6.0, 0.2)], ids=["plain", "capped"]
)
def test_statistics_and_their_gradient(vocab, tempering):
    torch.manual_seed(0)
    logits = 4 * normal(4, vocab) + torch.linspace(0, 9, vocab).to(normal(1))
    logits[1] -= 200
    logits[2, -1] = 90
    expected = reference.statistics(logits.double(), tempering)
    torch.testing.assert_close(
        triton.statistics(logits, tempering), [each.float() for each in expected], rtol=1e-6, atol=2e-5
    )
    by_line, got, wanted = (*(each.float() for each in expected), normal(4), normal(4)), logits.clone(), logits.clone()
    triton.gradient(got, tempering, *by_line)
    reference.gradient(wanted, tempering, *by_line)
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rope_and_swiglu(dtype):
    torch.manual_seed(0)
    (x, up, gradient), angles = normal(3, 5, 19, 24, dtype=dtype), normal(2, 5, 24)

    def run(kernels):
        rotated = (kernels.rotate(x, *angles, sign) for sign in (1, -1))
        return *rotated, kernels.swiglu(x, up), *kernels.swiglu_gradient(x, up, gradient)

    for got, expected in zip(run(elementwise_triton), run(elementwise), strict=True):
        assert_close(got, expected)
