"""Changes to the logits of the samples that ask for them, in place and in the order of this file."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from rollout.common.request import Needs, Sample
from rollout.common.step import StepPlan
from rollout.kernels import Kernels
from rollout.kernels.tables import RowTables
from rollout.memory.staging import host_buffer, upload

_BLOCK_ELEMENTS = 1 << 22  # bounds the temporaries

Errors = list[tuple[Sample, Exception]]


def adjust(logits: Tensor, plan: StepPlan, tables: RowTables, kernels: Kernels) -> Errors:
    """`logits` is [S, vocab], by draw. Returns the samples whose grammar or processor failed."""
    _penalize(logits, plan, tables)
    _shift(logits, plan)
    return _process(logits, plan) + _constrain(logits, plan, kernels)


def _draws(plan: StepPlan, needs: Needs) -> list[tuple[int, Sample]]:
    """Without the samples that have ended since the plan was made, whose draws are dropped."""
    draws = np.flatnonzero(plan.draw_needs & needs.value)
    members = zip(draws.tolist(), map(plan.sample, plan.draw_rows[draws].tolist()), strict=True)
    return [(draw, sample) for draw, sample in members if sample.max_new_tokens and sample.finish is None]


def _penalize(logits: Tensor, plan: StepPlan, tables: RowTables) -> None:
    """Touches only the logits of tokens that the row has, so the cost does not grow with the vocabulary."""
    chosen = np.flatnonzero(plan.draw_needs & Needs.PENALTIES.value)
    if not len(chosen):
        return
    width, flat = int(plan.draw_positions[chosen].max()), logits.view(-1)
    positions = torch.arange(width, device=logits.device)
    for block in np.array_split(chosen, min(len(chosen), -(-len(chosen) * width // _BLOCK_ELEMENTS))):
        draws, rows = upload([block, plan.draw_rows[block]], logits.device)[:, :, None]  # [rows, 1] each
        length, prompt_length = tables.length[rows], tables.prompt_length[rows]
        # Positions outside a span repeat one inside it. Writing the same value twice is harmless.
        seen = torch.minimum(positions, length - 1)
        cells = draws * logits.shape[1] + tables.tokens[rows, seen]
        values, repetition = flat[cells], tables.repetition[rows]
        flat[cells] = torch.where(values > 0, values / repetition, values * repetition)

        cells = cells.gather(1, torch.maximum(seen, torch.minimum(prompt_length, length - 1)))
        flat[cells] = flat[cells] - tables.presence[rows] * (length > prompt_length)
        drawn = (positions >= prompt_length) & (positions < length)
        flat.scatter_add_(0, cells.flatten(), (-tables.frequency[rows] * drawn).flatten())


def _shift(logits: Tensor, plan: StepPlan) -> None:
    """Logit bias, and no stop token before min_new_tokens."""
    cells: list[int] = []
    shifts: list[float] = []
    for draw, sample in _draws(plan, Needs.BIAS | Needs.MIN_LENGTH):
        bias = sample.prompt.params.logit_bias
        if plan.draw_needs[draw] & Needs.MIN_LENGTH.value and sample.grammar is None:
            bias = {**bias, **dict.fromkeys(sample.prompt.stop_ids, -math.inf)}
        cells += [draw * logits.shape[1] + token for token in bias]
        shifts += bias.values()
    if cells:
        logits.view(-1).scatter_add_(0, upload(cells, logits.device), upload(shifts, logits.device, np.float32))


def _process(logits: Tensor, plan: StepPlan) -> Errors:
    """One call for the rows of a request that have the same processor."""
    calls: dict[tuple[int, int], list[tuple[int, Sample]]] = {}
    for draw, sample in _draws(plan, Needs.PROCESSOR):
        key = id(sample.request), id(sample.prompt.params.custom_logit_processor)
        calls.setdefault(key, []).append((draw, sample))
    errors: Errors = []
    for members in calls.values():
        first = members[0][1]
        processor = first.prompt.params.custom_logit_processor
        assert processor is not None
        draws = upload([draw for draw, _ in members], logits.device)
        arguments = [
            {
                **sample.prompt.params.custom_params,
                "prompt_ids": sample.prompt.ids.tolist(),
                "output_ids": sample.ids[:],
            }
            for _, sample in members
        ]
        try:
            result = processor(logits[draws], arguments)
            if not isinstance(result, Tensor) or result.shape != (len(members), logits.shape[1]):
                raise ValueError(
                    f"custom_logit_processor must return a tensor of shape {len(members), logits.shape[1]}"
                )
            logits[draws] = result.to(logits)
        except StopIteration:  # an asyncio future refuses this one, and its caller would wait for ever
            errors.append((first, RuntimeError("custom_logit_processor raised StopIteration")))
        except Exception as error:
            errors.append((first, error))
    return errors


def _constrain(logits: Tensor, plan: StepPlan, kernels: Kernels) -> Errors:
    """The device is still busy with the forward pass while the masks are filled."""
    members = _draws(plan, Needs.GRAMMAR)
    grammars = [sample.grammar for _, sample in members if sample.grammar is not None]
    if not grammars:
        return []
    draws = [draw for draw, _ in members]
    buffer = host_buffer((len(members), -(-logits.shape[1] // 32)), torch.int32, logits.device)
    failed = grammars[0].fill_masks(grammars, buffer.numpy())
    masks = buffer.view(torch.uint8)
    for index in np.flatnonzero(plan.draw_needs[draws] & Needs.MIN_LENGTH.value).tolist():
        mask = masks.numpy()[index]
        longer = mask.copy()
        for token in members[index][1].prompt.stop_ids:
            longer[token // 8] &= 0xFF ^ (1 << token % 8)
        if longer.any():  # a grammar that must end, ends
            mask[:] = longer
    lines = upload(draws, logits.device)
    kernels.bitmask.apply_token_bitmask(logits, lines, masks.to(logits.device, non_blocking=True))
    return [(members[index][1], error) for index, error in failed.items()]
