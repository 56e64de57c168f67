import math

import pytest
import torch
from kernel_cases import DEVICE, normal, poison

from rollout.kernels.bitmask import reference as bitmask
from rollout.kernels.bitmask import triton as bitmask_triton
from rollout.kernels.details import reference as details
from rollout.kernels.details import triton as details_triton

pytestmark = pytest.mark.parametrize("vocab", [12, 9001, pytest.param(151936, marks=pytest.mark.gpu)])


def case(vocab):
    """One line has nothing in its first tiles, and one lies far below zero, as GPT-2's do."""
    torch.manual_seed(0)
    logits = 4 * normal(7, vocab)
    logits[1, : vocab // 2], logits[2] = -math.inf, logits[2] - 100
    return logits, torch.tensor([6, 1, 2, 3, 1, 0], device=DEVICE)


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
@pytest.mark.parametrize("kernels", [details, details_triton])
def test_summarize(kernels, vocab):
    logits, lines = case(vocab)
    logits[0, 5] = math.nan
    columns = [1, 0.3, 2, 1e-5, 1e30, 1], [-math.inf, 1, -101, -math.inf, -math.inf, -math.inf], [-1, -1, -1, 7, -1, -1]
    of = details.Distributions(lines, *(torch.tensor(column, device=DEVICE) for column in (*columns, [7] * 6)))
    out, maxima = poison(4, 6), poison(6, -(-vocab // details.CHUNK))
    kernels.summarize(logits, of, out, maxima)

    kept = logits[lines].double().where(logits[lines] >= of.floors[:, None], -math.inf)[:5]
    kept[3, :7] = kept[3, 8:] = -math.inf
    tempered = (kept - kept.amax(1, keepdim=True)) / of.temperatures[:5, None]
    expected = kept.amax(1), tempered.logsumexp(1), torch.special.entr(tempered.softmax(1)).sum(1)
    torch.testing.assert_close(out[:3, :5], torch.stack(expected).float(), rtol=0, atol=1e-5)
    assert torch.equal(maxima[:5], torch.stack([each.amax(1) for each in kept.split(details.CHUNK, 1)], 1).float())
    assert out[3, :5].tolist() == (1 + (kept > logits[lines[:5], 7:8]).sum(1)).tolist()
    assert out[1, 5].isnan()


@pytest.mark.parametrize("kernels", [bitmask, bitmask_triton])
def test_a_mask_of_the_survivors_rules_out_the_others(kernels, vocab):
    logits, lines = case(vocab)
    lines, thresholds = lines[:4], logits.median(1).values
    masks = torch.full((4, -(-vocab // 64) * 8), 255, dtype=torch.uint8, device=DEVICE)
    kernels.pack_survivors(logits, lines, thresholds, masks)
    kept = (logits >= thresholds[:, None]) & logits.isfinite()
    numbers = [sum(1 << token for token in kept[line].nonzero()[:, 0].tolist()) for line in lines]
    assert [int.from_bytes(bytes(mask), "little") for mask in masks.tolist()] == numbers

    got, expected = torch.zeros_like(logits), torch.zeros_like(logits)
    kernels.apply_token_bitmask(got, lines, masks)
    expected[lines] = torch.where(kept[lines], 0, -math.inf)
    assert torch.equal(got, expected)
