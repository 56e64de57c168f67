"""From hidden states to tokens, and to what is asked about their distributions."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from rollout.common.request import Needs
from rollout.common.step import DRAFT_SHAPES, RECENT, BatchLimits
from rollout.kernels import Kernels
from rollout.kernels.speculative.reference import SOURCES
from rollout.kernels.tables import RowTables
from rollout.memory import Region
from rollout.memory.staging import upload
from rollout.models.network import Network
from rollout.runner.pending import PendingStep
from rollout.sampling.adjust import adjust
from rollout.sampling.details import PendingDetails, describe_draws

_DETAIL_ELEMENTS = 1 << 24  # logits described or scored at once, which bounds the memory for any number of tokens


class Sampler:
    def __init__(
        self,
        network: Network,
        kernels: Kernels,
        tables: RowTables,
        limits: BatchLimits,
        region: Region,
        vocab_size: int,
    ) -> None:
        self._network = network
        self._kernels = kernels.sampling
        self._tables = tables
        self._drafts, self._batch_invariant = kernels.speculative, kernels.batch_invariant
        self._block = max(1, min(_DETAIL_ELEMENTS // vocab_size, limits.tokens))
        self._logits = region.take((max(limits.rows, self._block), vocab_size), torch.float32)
        self._thresholds = region.take((limits.rows,), torch.float32)
        self._reports = region.take((len(self._logits), kernels.sampling.scratch_size(vocab_size)), torch.float32)
        self._matches = region.take((DRAFT_SHAPES[-1].rows, SOURCES), torch.int64)

    def propose(self, rows: Tensor, width: int) -> None:
        self._drafts.propose(rows, self._tables, width, self._matches)

    def draw(self, hidden: Tensor, rows: Tensor, step: PendingStep | None = None, width: int = 1) -> None:
        """For each line of `hidden` that follows no wrong draft token. Without a `step`, it can go into a graph."""
        logits = self._network.logits(hidden, self._logits)
        if step is not None and step.plan.needs & Needs.ADJUSTMENT.value:
            step.errors += adjust(logits, step.plan, self._tables)
        rows, thresholds = rows[: len(logits)], self._thresholds[: len(logits)]
        self._kernels.top_k_top_p_threshold(logits, rows, self._tables, thresholds)
        self._kernels.draw(logits, rows, self._tables, thresholds, self._reports, width)

    def score(self, step: PendingStep, entry: int, first_token: int) -> None:
        """Logprobs of the prompt's own tokens, for the positions that this entry has just computed."""
        row, start = int(step.plan.rows[entry]), int(step.plan.starts[entry])
        sample = step.plan.sample(row)
        scores = sample.prompt.scores
        if scores is None:
            return
        end = min(start + int(step.plan.counts[entry]), len(sample.prompt.ids) - 1)
        for low in range(max(start, scores.start + len(scores.details)), end, self._block):
            high = min(low + self._block, end)
            hidden = self._network.hidden[first_token + low - start : first_token + high - start]
            logits = self._network.logits(hidden, self._logits)
            targets = self._tables.tokens[row, low + 1 : high + 1]
            known = (
                self._kernels.score(logits, targets, scores.temperature, self._reports)
                if self._batch_invariant
                else None
            )
            if scores.temperature != 1:
                logits.sub_(logits.amax(1, keepdim=True)).div_(scores.temperature)
            pending = PendingDetails(
                torch.log_softmax(logits, 1, out=logits), targets, [sample.prompt.params] * (high - low), known
            )
            step.scores.append((sample, scores, low - scores.start, pending))

    def describe(self, step: PendingStep, hidden: Tensor) -> None:
        plan, tables = step.plan, self._tables
        chosen = np.flatnonzero(plan.draw_needs & Needs.DETAILS.value)
        for start in range(0, len(chosen), self._block):
            block = chosen[start : start + self._block]
            params = [plan.sample(row).prompt.params for row in plan.draw_rows[block].tolist()]
            draws, rows = upload([block, plan.draw_rows[block]], hidden.device)
            logits, raw = self._logits[draws], None
            adjusted = (plan.draw_needs[block] & Needs.ADJUSTMENT.value).tolist()
            apart = [bool(needs) and p.logprob_mode == "raw" for needs, p in zip(adjusted, params, strict=True)]
            if any(apart):
                # Computed again rather than kept: a copy of all the logits would be large.
                raw = self._network.logits(hidden[draws], torch.empty_like(logits))
            # A row that drew nothing points at an older token, which may never have been uploaded.
            tokens = tables.tokens[rows, tables.length[rows] - 1].clamp(0, logits.shape[1] - 1)
            known = tables.recent_logprobs[(tables.length[rows] - 1) % RECENT, rows] if self._batch_invariant else None
            if known is not None and raw is not None:
                unadjusted = self._kernels.score(raw, tokens, 1.0, self._reports)
                known = torch.where(upload(apart, raw.device, bool), unadjusted, known)
            step.details.append(
                (block.tolist(), describe_draws(logits, raw, self._thresholds[draws], tokens, params, known))
            )
