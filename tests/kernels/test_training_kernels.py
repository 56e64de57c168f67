"""The kernels of the trainer's pass against their references, which tests/training compares with autograd."""

import numpy as np
import pytest
import torch
from kernel_cases import DTYPES, assert_close, integers, normal

from rollout.kernels.attention.reference import ScoreMod
from rollout.kernels.elementwise import reference as elementwise
from rollout.kernels.elementwise import triton as elementwise_triton
from rollout.kernels.logprobs import reference, triton
from rollout.kernels.tree_attention import triton as tree_attention
from rollout.training.attention import _by_branch
from rollout.training.packing import pack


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
        norm = x, up[0, 0], 0.1, *angles[..., :12].repeat(1, 1, 2)
        d_x, d_weight = kernels.norm_and_rotate_gradient(*norm, gradient)
        normed = kernels.norm_and_rotate(*norm), d_x, d_weight[None]
        return *rotated, *normed, kernels.swiglu(x, up), *kernels.swiglu_gradient(x, up, gradient)

    for got, expected in zip(run(elementwise_triton), run(elementwise), strict=True):
        assert_close(got, expected)


def random_tree(scale):
    """Two groups, a sample that goes on from another, and one that is all prompt."""
    chance = np.random.default_rng(0)
    first, second = chance.integers(0, 99, 70 * scale), chance.integers(0, 99, 3)
    prompts = [first, first, first, second, second, first[:9]]
    lengths = 40 * scale, 1, 66 * scale, 30 * scale, 5, 0
    sequences = [np.append(prompt, chance.integers(0, 99, n)) for prompt, n in zip(prompts, lengths, strict=True)]
    prompts.append(sequences[0][:-7])
    sequences.append(np.append(prompts[-1], chance.integers(0, 99, 20)))
    return pack(sequences, list(map(len, prompts)), None)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("scale", "heads", "dims", "window", "cap", "sinks"),
    [
        (2, (2, 1), (16, 16), None, 0.0, False),
        (2, (1, 1), (16, 16), 140, 0.0, False),
        (1, (2, 2), (24, 8), 37, 2.0, True),
        pytest.param(15, (16, 8), (128, 128), None, 0.0, False, marks=pytest.mark.gpu),
        pytest.param(9, (8, 1), (64, 64), 128, 0.0, True, marks=pytest.mark.gpu),
        pytest.param(5, (4, 4), (192, 128), None, 0.0, False, marks=pytest.mark.gpu),
        pytest.param(5, (4, 2), (256, 256), 300, 5.0, False, marks=pytest.mark.gpu),
        pytest.param(2, (4, 1), (512, 512), None, 0.0, False, marks=pytest.mark.gpu),
    ],
)
def test_tree_attention_and_its_gradients(dtype, scale, heads, dims, window, cap, sinks):
    torch.manual_seed(0)
    packing = random_tree(scale)
    shapes = (heads[0], dims[0]), (heads[1], dims[0]), (heads[1], dims[1]), (heads[0], dims[1])
    *inputs, outer = (normal(len(packing.ids), *shape, dtype=dtype) for shape in shapes)
    inputs += [normal(heads[0], dtype=dtype)] * sinks
    wide = [each.float().requires_grad_() for each in inputs]
    out = _by_branch(*wide[:3], packing, window, ScoreMod(None, cap, *wide[3:]))
    expected = out, *torch.autograd.grad(out, wide, outer.float())

    settings = tree_attention.Tree(integers(packing.ends), integers(packing.positions)), window
    score_mod = ScoreMod(None, cap, *inputs[3:])
    out, lses = tree_attention.attend(*inputs[:3], *settings, score_mod)
    found = out, *tree_attention.gradients((*inputs[:3], out, lses), outer, *settings, score_mod)
    for got, wanted in zip(found, expected, strict=False):
        # Beside a one, because the gradient of a sample's first query is zero.
        padded = (torch.nn.functional.pad(torch.atleast_2d(each), (0, 1), value=1) for each in (got, wanted))
        assert_close(*padded, slack=2)
