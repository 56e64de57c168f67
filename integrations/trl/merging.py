"""One packed pass for several micro-batches of an optimizer step.

Packed, a micro-batch has a fraction of the tokens that it was sized for, and the GPU would wait for the host. TRL still
computes each micro-batch's loss and calls its backward pass, but only the last of them goes on into the model.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional
from transformers import TrainerCallback

_MOST_TOKENS = 16384  # in one pass, however large the micro-batches
_SHARE = 0.75  # of the padded cells of TRL's largest micro-batch, so that its pass would take more memory than ours


class Samples(NamedTuple):
    prompts: list[np.ndarray]
    completions: list[np.ndarray]
    candidates: Tensor | None  # [samples, tokens, most candidates]

    @classmethod
    def unpadded(cls, ids: Tensor, mask: Tensor, width: int, candidates: Tensor | None) -> Samples:
        """Prompts are padded on the left, and the completions' `width` columns on the right."""
        rows = ids.masked_fill(mask == 0, -1).cpu().numpy()
        prompts, completions = ([row[row >= 0] for row in part] for part in (rows[:, :-width], rows[:, -width:]))
        return cls(prompts, completions, candidates)

    def split(self, size: int) -> list[Samples]:
        parts = (slice(start, start + size) for start in range(0, len(self.prompts), size))
        sets = self.candidates
        return [Samples(self.prompts[at], self.completions[at], None if sets is None else sets[at]) for at in parts]


def joined(parts: Sequence[Samples]) -> Samples:
    sets = [part.candidates for part in parts if part.candidates is not None]
    width = max((each.shape[1] for each in sets), default=0)
    sets = [functional.pad(each, (0, 0, 0, width - each.shape[1]), value=-1) for each in sets]
    prompts = [ids for part in parts for ids in part.prompts]
    completions = [ids for part in parts for ids in part.completions]
    return Samples(prompts, completions, torch.cat(sets) if sets else None)


def fitting(parts: Sequence[Samples], cells: int) -> int:
    """How many of the first go into one pass, where TRL's own would have so many cells."""
    prompts: dict[bytes, int] = {}
    tokens = 0
    for count, part in enumerate(parts):
        prompts |= {ids.tobytes(): len(ids) for ids in part.prompts}
        tokens += sum(map(len, part.completions))
        if tokens + sum(prompts.values()) > min(_SHARE * cells, _MOST_TOKENS):
            return max(count, 1)
    return len(parts)


def may_merge(trainer: Any) -> bool:
    """Not on a sharded model, whose ranks must make the same passes."""
    kind = trainer.accelerator.distributed_type.value
    by_itself = any(isinstance(module, FSDPModule) for module in trainer.model.modules())  # as transformers can load it
    return bool(kind == "NO" or kind.startswith("MULTI_")) and not trainer.is_fsdp_enabled and not by_itself


@dataclass
class _Pass:
    waiting: list[Samples]  # the micro-batches that have not had their results
    results: Tensor  # [logprobs and entropies, samples, tokens]
    detached: Tensor  # the same. It collects the gradients of all micro-batches but the last
    row: int = 0


class MergedPasses(TrainerCallback):
    """For the passes with gradients, of which TRL's own loss makes one for each micro-batch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._open: _Pass | None = None
        self._before = self._seen = 0  # micro-batches of this optimizer step: before the present one, and with it
        trainer.add_callback(self)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """A run may have stopped inside an optimizer step."""
        self._open, self._before, self._seen = None, 0, 0

    on_train_end = on_train_begin

    def count(self) -> None:
        """Each micro-batch, whichever pass it gets."""
        self._before = self._seen
        self._seen = 0 if self._trainer.accelerator.sync_gradients else self._seen + 1

    def results(self, model: Any, samples: Samples, run: Callable[[Samples], Tensor]) -> Tensor:
        """What `run` gives for the present micro-batch, perhaps with more padding."""
        if self._open is None:
            parts = self._mergeable(model)
            if len(parts) < 2 or not _same(parts[0], samples):
                return run(samples)
            results = run(joined(parts))
            self._open = _Pass(parts, results, results.detach().requires_grad_())
        own = self._open
        rows = slice(own.row, own.row + len(samples.prompts))
        own.row, expected = rows.stop, own.waiting.pop(0)
        cut_short = own.waiting and self._trainer.accelerator.sync_gradients
        if cut_short or _reduces(model) or not _same(expected, samples):
            raise RuntimeError("TRL has changed the order of its micro-batches: use_rollout needs packed=False here")
        if own.waiting:
            return own.detached[:, rows]
        self._open, earlier = None, own.detached.grad
        own.results.register_hook(lambda gradient: gradient + earlier)
        return own.results[:, rows]

    def _mergeable(self, model: Any) -> list[Samples]:
        """The present micro-batch, and those after it that fit into its pass."""
        trainer, buffered = self._trainer, self._trainer._buffered_inputs
        if not trainer.is_in_train or not buffered or _reduces(model):
            return []
        left = trainer.current_gradient_accumulation_steps - self._before
        left -= hasattr(model, "require_backward_grad_sync")  # DDP must see the step's last forward pass
        if left < 2:
            return []
        parts: list[Samples] = []
        cells = max(batch["prompt_ids"].numel() + batch["completion_ids"].numel() for batch in buffered)
        for batch in buffered[trainer._step % len(buffered) :][:left]:
            ids, mask = (torch.cat([batch[f"prompt_{x}"], batch[f"completion_{x}"]], 1) for x in ("ids", "mask"))
            parts.append(Samples.unpadded(ids, mask, batch["completion_ids"].shape[1], batch.get("sampling_mask")))
            if fitting(parts, cells) < len(parts):
                return parts[:-1]
        return parts


def _reduces(model: Any) -> bool:
    return bool(getattr(model, "require_backward_grad_sync", False))


def _same(first: Samples, second: Samples) -> bool:
    one, other = ([ids.tobytes() for ids in (*each.prompts, *each.completions)] for each in (first, second))
    return one == other and (first.candidates is None) == (second.candidates is None)
