"""The Triton kernels against the torch reference, which tests/models/test_hybrids.py compares with transformers."""

import pytest
import torch
from kernel_cases import DEVICE, DTYPES, assert_close, assert_same, normal, poison
from recurrent_steps import crossing_pages, run_steps

from rollout.kernels.gated_delta import reference, triton
from rollout.kernels.gated_delta.reference import GatedDeltaShape, GatedDeltaWeights, RecurrentState
from rollout.kernels.operands import RMSNorm

SHAPES = [
    GatedDeltaShape(1, 2, 16, 32, 4, interleaved=False),
    GatedDeltaShape(2, 4, 32, 16, 3, interleaved=True),
    pytest.param(GatedDeltaShape(16, 32, 128, 128, 4, interleaved=False), marks=pytest.mark.gpu),
]


class Case:
    def __init__(self, shape, dtype, rows, page_size):
        torch.manual_seed(0)
        heads, self.page_size = shape.value_heads, page_size
        conv, norm = normal(sum(shape.channels), 1, shape.conv_width, dtype=dtype), normal(shape.value_dim, dtype=dtype)
        rates = torch.linspace(-6, 2, heads, device=DEVICE).to(dtype)
        self.weights = GatedDeltaWeights(shape, conv / 2, rates, normal(heads, dtype=dtype), RMSNorm(norm, 1e-4))
        self.inputs = normal(rows, 3 * page_size, shape.width, dtype=dtype)

    def run(self, kernels, steps, batch_invariant=False):
        """Gives the outputs and the states."""
        shape, rows, dtype = self.weights.shape, len(self.inputs), self.inputs.dtype
        ring = poison(
            2 * rows, 2, shape.value_heads, shape.conv_width, 2 * shape.key_dim + shape.value_dim, dtype=dtype
        )
        state = RecurrentState(ring[:, 1], poison(2 * rows, 2, shape.value_heads, shape.key_dim, shape.value_dim)[:, 1])

        def mix(projected, tokens, plan, out):
            scratch = poison(len(out), *ring.shape[2::2], dtype=dtype)
            kernels.gated_delta(projected, self.weights, state, tokens, plan, scratch, out)

        return run_steps(mix, self.inputs, shape.channels[2], steps, self.page_size, batch_invariant), state


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_prompts_decoding_and_checkpoints(shape, dtype):
    size = 64 if shape.key_dim == 128 else 16
    case = Case(shape, dtype, rows=4, page_size=size)
    steps = crossing_pages(size)
    (got, state), (expected, expected_state) = case.run(triton, steps), case.run(reference, steps)
    slack = 4 if dtype == torch.float32 else 3
    assert_close(got, expected, slack)
    written = [0, 1, 2, 3, 6]
    assert_close(state.matrix[written].to(dtype), expected_state.matrix[written].to(dtype), slack)
    assert state.matrix[[4, 5, 7]].isnan().all()
    for slot, end in ((0, size), (6, 2 * size), (1, size + 1), (3, 2 * size + 4)):
        last = [position % shape.conv_width for position in range(end - shape.conv_width + 1, end)]
        assert torch.equal(state.ring[slot, :, last], expected_state.ring[slot, :, last])


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("shape", [SHAPES[0], SHAPES[-1]])
def test_keys_that_repeat_and_never_decay(shape, dtype):
    """The triangular system of a chunk is then as far from the identity as it gets."""
    case = Case(shape, dtype, rows=2, page_size=32)
    case.inputs[:] = case.inputs[:, :1].clone()
    case.inputs[..., -2 * shape.value_heads :] = 6
    case.weights.a_log.fill_(-14)
    steps = [(0, [(0, 0, 70)])]
    assert_close(case.run(triton, steps)[0][0, :70], case.run(reference, steps)[0][0, :70], slack=5)


@pytest.mark.parametrize("shape", [SHAPES[0], SHAPES[-1]])
def test_batch_invariant_bits_do_not_depend_on_the_steps(shape):
    case = Case(shape, torch.float16, rows=2, page_size=16)
    whole, _ = case.run(triton, [(0, [(0, 0, 19)])], batch_invariant=True)
    steps = [(0, [(1, 0, 3), (0, 0, 14)]), *((1, [(0, start, 1)]) for start in range(14, 19))]
    assert_same(case.run(triton, steps, batch_invariant=True)[0][:1], whole[:1])
