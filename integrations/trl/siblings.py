"""Brings the samples of a prompt into one micro-batch, where the packed pass computes that prompt once.

TRL shuffles a generation batch before it cuts it up. Rows move only among micro-batches of the same optimizer steps.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import trl
from torch import Tensor

Inputs = dict[str, Any]

# These weigh a token alike in whichever of an optimizer step's micro-batches it is.
_LOSSES = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")


def has_trls_loss(trainer: Any) -> bool:
    """And its handling of micro-batches. A subclass's may do anything, such as skip one."""
    names = "compute_loss", "_compute_loss", "_prepare_inputs", "training_step"
    modules = (getattr(getattr(trainer, name), "__module__", "") for name in names if hasattr(trainer, name))
    return all(module.startswith((f"{trl.__name__}.trainer.", "transformers.trainer")) for module in modules)


def may_regroup(trainer: Any) -> bool:
    """Not if some part of the loss is a mean or a quantile over one micro-batch's tokens."""
    by_micro_batch = (
        getattr(trainer, "loss_type", "grpo") not in _LOSSES,
        getattr(trainer, "top_entropy_quantile", 1) < 1,
        getattr(trainer, "_entropy_bonus_enabled", False),
        getattr(trainer, "aux_loss_enabled", False),
    )
    return has_trls_loss(trainer) and not any(by_micro_batch)


class Regrouping:
    """In place of the trainer's `_prepare_inputs`."""

    def __init__(self, trainer: Any, is_packed: Callable[[], bool]) -> None:
        self._trainer, self._is_packed = trainer, is_packed
        self._prepare: Callable[[Any], Inputs] = trainer._prepare_inputs
        # An epoch's end cuts an optimizer step short, so the trainer's count of micro-batches does not tell them apart.
        self._global_step, self._began = -1, 0  # the optimizer step, and that count at its start

    def __call__(self, batch: Any) -> Inputs:
        trainer = self._trainer
        before = trainer._buffered_inputs
        inputs = self._prepare(batch)
        if trainer.model.training and trainer.state.global_step != self._global_step:
            self._global_step, self._began = trainer.state.global_step, trainer._step
        buffered = trainer._buffered_inputs
        if buffered is before or not self._is_packed():
            return inputs
        first = trainer._step - trainer._step % (len(buffered) * trainer.num_iterations) - self._began
        by_steps = defaultdict(list)
        for index in range(len(buffered)):
            uses = (first + iteration * len(buffered) + index for iteration in range(trainer.num_iterations))
            by_steps[tuple(use // trainer.args.gradient_accumulation_steps for use in uses)].append(index)
        for indices in by_steps.values():
            for index, regrouped in zip(indices, _regrouped([buffered[index] for index in indices]), strict=True):
                buffered[index] = regrouped
        result: Inputs = buffered[trainer._step % len(buffered)]
        return result


def _regrouped(batches: list[Inputs]) -> list[Inputs]:
    size = len(batches[0]["prompt_ids"])
    by_row = [
        name for name, value in batches[0].items() if isinstance(value, Tensor) and value.ndim and len(value) == size
    ]
    # What is the same for the whole batch, such as its number of tokens, can stay where it is.
    others = [value for name, value in batches[0].items() if name not in by_row]
    if len(batches) == 1 or not all(each is None or (isinstance(each, Tensor) and not each.ndim) for each in others):
        return batches
    whole = {name: _joined([batch[name] for batch in batches]) for name in by_row}
    rows = zip(whole["prompt_ids"].tolist(), whole["prompt_mask"].sum(1).tolist(), strict=True)
    prompts = [ids[len(ids) - length :] for ids, length in rows]
    order = torch.tensor(sorted(range(len(prompts)), key=prompts.__getitem__)).split(size)
    return [
        batch | {name: rows[own] for name, rows in whole.items()} for batch, own in zip(batches, order, strict=True)
    ]


def _joined(parts: list[Tensor]) -> Tensor:
    """TRL may have cut each micro-batch's completions to its own longest."""
    if parts[0].ndim == 1:
        return torch.cat(parts)
    rows = [row for part in parts for row in part]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
