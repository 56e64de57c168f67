"""From hidden states to tokens, and to what is asked about their distributions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.common.request import Needs
from rollout.common.step import DRAFT_SHAPES, RECENT, Admission, BatchLimits
from rollout.kernels import Kernels
from rollout.kernels.speculative.reference import SOURCES
from rollout.kernels.tables import RowTables
from rollout.memory import Region
from rollout.memory.staging import download, upload
from rollout.models.network import Network
from rollout.runner.pending import DrawDetails, PendingStep, Scored
from rollout.sampling.adjust import adjust
from rollout.sampling.details import ASKED, Asked, Describer, asked_of_draws, asked_of_prompt, temporaries

_DETAIL_ELEMENTS = 1 << 24  # bounds the temporaries of details and scores, for any number of tokens

# Wraps each draw of a plan, and takes its hidden states if the logits are adjusted.
Describing = Callable[[Tensor | None], AbstractContextManager[object]]


class _Part(NamedTuple):
    """Lines of a plan that are described together."""

    describer: Describer
    draws: NDArray[np.intp]
    rows: Tensor
    lanes: Tensor  # how many draft tokens each line comes after
    raw: bool  # its logits are adjusted, and are to be described as they were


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
        self._kernels = kernels
        self._tables = tables
        self._vocab, self._device = vocab_size, region.device
        self._asked = np.zeros(limits.rows, ASKED)  # by row
        self._block = max(1, min(_DETAIL_ELEMENTS // vocab_size, limits.tokens))
        self._logits = region.take((max(limits.rows, self._block), vocab_size), torch.float32)
        self._thresholds = region.take((len(self._logits),), torch.float32)
        self._reports = region.take((len(self._logits), kernels.sampling.scratch_size(vocab_size)), torch.float32)
        self._matches = region.take((DRAFT_SHAPES[-1].rows, SOURCES), torch.int64)

    def warm_up(self) -> None:
        """Compile the kernels of details and of grammars, which no graph holds."""
        asked, logits = np.zeros(1, ASKED), self._logits[:1]
        asked["temperature"], asked["candidates"] = 1, True
        for top in 0, 1:
            asked["top"] = top
            describer = Describer(self._kernels, asked, np.arange(1), self._device)
            describer.start(logits, self._thresholds, describer.lines, None)
        masks = logits.new_zeros(1, -(-self._vocab // 32), dtype=torch.int32).view(torch.uint8)
        self._kernels.bitmask.apply_token_bitmask(logits, describer.lines, masks)

    def admit(self, admitted: Sequence[Admission]) -> None:
        for row, sample, *_ in admitted:
            if sample.prompt.needs & Needs.DETAILS.value:
                self._asked[row] = asked_of_draws(sample.prompt.params)

    def propose(self, rows: Tensor, width: int) -> None:
        self._kernels.speculative.propose(rows, self._tables, width, self._matches)

    def draw(self, hidden: Tensor, rows: Tensor, step: PendingStep | None = None, width: int = 1) -> None:
        """For each line of `hidden` that follows no wrong draft token. Without a `step`, it can go into a graph."""
        logits = self._network.logits(hidden, self._logits)
        if step is not None and step.plan.needs & Needs.ADJUSTMENT.value:
            if step.plan.needs & Needs.LOCKSTEP.value:
                step.catch_up()
            step.errors += adjust(logits, step.plan, self._tables, self._kernels)
        rows, thresholds = rows[: len(logits)], self._thresholds[: len(logits)]
        self._kernels.sampling.top_k_top_p_threshold(logits, rows, self._tables, thresholds)
        self._kernels.sampling.draw(logits, rows, self._tables, thresholds, self._reports, width)

    def score(self, step: PendingStep) -> None:
        """Logprobs of the prompts' own tokens, for the positions that the step has just computed."""
        plan, spans, asked = step.plan, [], []
        columns = np.stack([plan.rows, plan.starts, plan.counts, plan.counts.cumsum() - plan.counts], 1)
        for row, start, count, first_token in columns[plan.decoding :].tolist():
            sample = plan.sample(row)
            scores = sample.prompt.scores
            if scores is None:
                continue
            low, end = max(start, scores.start + len(scores.details)), min(start + count, len(sample.prompt.ids) - 1)
            if low < end:
                step.scored.append(Scored(sample, scores, low - scores.start, end - low))
                positions = np.arange(low, end)
                spans.append([first_token - start + positions, sample.prompt.ids[positions + 1]])
                asked.append(asked_of_prompt(sample.prompt.params, scores.temperature))
        if not spans:
            return
        by_line = np.array(asked, ASKED).repeat([each.length for each in step.scored])
        lines, tokens = upload(np.concatenate(spans, 1), self._logits.device)
        for block in _blocks(len(by_line), min(len(self._logits), self._fitting(by_line))):
            own, logits = by_line[block], self._network.logits(self._network.hidden[lines[block]], self._logits)
            known = self._exact(logits, tokens[block], own["temperature"]) if self._kernels.batch_invariant else None
            describer = Describer(self._kernels, own, np.arange(len(own)), logits.device)
            step.scores.append(describer.start(logits, self._thresholds, tokens[block], known))

    def describing(self, step: PendingStep) -> Describing:
        plan = step.plan
        draws = np.flatnonzero(plan.draw_needs & Needs.DETAILS.value).repeat(plan.width)
        lanes = np.arange(len(draws)) % plan.width
        asked = self._asked[plan.draw_rows[draws]]
        # The sampler sees only the adjusted logits.
        apart = asked["raw"] & (plan.draw_needs[draws] & Needs.ADJUSTMENT.value > 0)
        parts = []
        for raw, most in (False, self._fitting(asked)), (True, self._block):
            members = np.flatnonzero(apart == raw)
            for own in (members[block] for block in _blocks(len(members), most)):
                describer = Describer(self._kernels, asked[own], draws[own] * plan.width + lanes[own], self._device)
                rows, own_lanes = upload([plan.draw_rows[draws[own]], lanes[own]], self._device)
                parts.append(_Part(describer, draws[own], rows, own_lanes, raw))
        return partial(self._describe, step, parts)

    @contextmanager
    def _describe(self, step: PendingStep, parts: list[_Part], hidden: Tensor | None) -> Iterator[None]:
        tables = self._tables
        places = [tables.length[part.rows] + part.lanes for part in parts]
        yield
        for part, positions in zip(parts, places, strict=True):
            # A line that has drawn nothing finds whatever was there before.
            drawn = positions < tables.length[part.rows]
            tokens = torch.where(drawn, tables.recent_tokens[positions % RECENT, part.rows], 0).long()
            known: Tensor | None = tables.recent_logprobs[positions % RECENT, part.rows]
            raw = None
            if part.raw:  # computed again rather than kept: a copy of all the logits would be large
                assert hidden is not None
                raw = self._network.logits(
                    hidden[part.describer.lines], self._logits.new_empty(len(tokens), self._vocab)
                )
                known = self._exact(raw, tokens, np.ones(len(raw))) if self._kernels.batch_invariant else None
            pending = part.describer.start(self._logits, self._thresholds, tokens, known, raw)
            step.details.append(DrawDetails(part.draws, download(drawn), pending, part.raw))

    def _fitting(self, asked: Asked) -> int:
        """How many such lines may be described at once."""
        return max(1, _DETAIL_ELEMENTS // temporaries(asked, self._vocab))

    def _exact(self, logits: Tensor, tokens: Tensor, temperatures: NDArray[Any]) -> Tensor:
        """The tokens' logprobs, with the bits that a draw would give them."""
        ends = [0, *(np.flatnonzero(np.diff(temperatures)) + 1).tolist(), len(logits)]
        spans = [slice(*each) for each in pairwise(ends)]
        score = self._kernels.sampling.score
        return torch.cat([score(logits[at], tokens[at], float(temperatures[at.start]), self._reports) for at in spans])


def _blocks(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]
