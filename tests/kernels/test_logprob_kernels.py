"""The trainer's head against its reference, which tests/training compares with autograd."""

import pytest
import torch
from kernel_cases import normal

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
