"""Takes rows of a recurrent layer through some steps."""

import torch
from kernel_cases import DEVICE, integers, poison

from rollout.kernels.sequences import Sequences
from rollout.kernels.tables import StepTokens


def crossing_pages(size):
    """A step is (decoding, its entries), and an entry (row, start, count). It writes the slots 0, 1, 2, 3 and 6."""
    return [
        (0, [(0, 0, size - 1), (1, 0, 1), (2, 0, size - 2), (3, -1, 2)]),
        (3, [(0, size - 1, 1), (3, -1, 1), (1, 1, 1), (2, size - 2, size + 5)]),  # both pass the end of a page
        (2, [(2, 2 * size + 3, 1), (0, size, 1), (1, 2, 2)]),
    ]


def run_steps(mix, inputs, width, steps, page_size, batch_invariant=False):
    """Row r has slot r + 1 and, for even r, a checkpoint in slot 0 or in one after the rows'.

    `inputs` is [rows, length, ...], `mix` takes (inputs, tokens, plan, out), and the result is [rows, length, width].
    """
    (rows, length), dtype = inputs.shape[:2], inputs.dtype
    slots = integers([[row + 1, *[-1 if row % 2 else row and rows + row] * 3] for row in range(rows)])
    outputs = torch.zeros(rows, length, width, dtype=dtype, device=DEVICE)
    for decoding, entries in steps:
        decoding = 0 if batch_invariant else decoding
        cells = [(row, start + index if start >= 0 else -1) for row, start, n in entries for index in range(n)]
        of_row, positions = integers(cells).T.contiguous()
        counts = [count for *_, count in entries]
        spans = [[sum(counts[:index]), count] for index, count in enumerate(counts)][decoding:]
        listed = integers([[len(spans), decoding], *spans])
        plan = Sequences(slots, page_size, decoding, spans, listed, min(2, len(spans)), batch_invariant)
        out, live = poison(len(cells), width, dtype=dtype), positions >= 0
        mix(inputs[of_row, positions], StepTokens(of_row, of_row, positions, of_row), plan, out)
        outputs[of_row[live], positions[live]] = out[live]
        assert out[~live].isnan().all()
    return outputs
