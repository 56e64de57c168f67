"""Continuous batching: a step's decoding rows and its prefill, preemption, and the step's result.

Plans run on the device in the order they are made, while the host plans on. So whatever an earlier plan writes
counts as written, and a row that has finished may still be named by later plans: the device skips it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from rollout.common.request import Finish, Ints, Needs, Request, RoutedExperts, Sample
from rollout.common.step import (
    BROKEN,
    FULL,
    MAX_DECODE_STEPS,
    RUNNING,
    STOPPED,
    BatchLimits,
    StepPlan,
    StepResult,
    no_rows,
)
from rollout.errors import SampleError
from rollout.scheduler.pages import PageStore
from rollout.scheduler.pools import Pools
from rollout.scheduler.prefill import Prefill, PrefillPlanner
from rollout.scheduler.prefix import page_keys
from rollout.scheduler.queue import WaitingQueue, groups_of
from rollout.scheduler.routed_experts import RouteCache
from rollout.scheduler.rows import Rows
from rollout.scheduler.speculation import SpeculationPolicy
from rollout.scheduler.streams import StreamPacer

# Repeating a step spares the host, but finished rows ride along until the end; so only small batches repeat.
_REPEAT_ROWS = 128
_EACH_STEP = (Needs.ADJUSTMENT | Needs.ROUTES).value


@dataclass
class Counters:
    steps: int = 0
    generated_tokens: int = 0
    prefilled_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    draft_steps: int = 0  # counted for each row
    accepted_tokens: int = 0  # draft tokens that were right


class _Decoding(NamedTuple):
    """As in `StepPlan`, if the step has no prefill."""

    rows: Ints
    num_decode_steps: int
    width: int
    repaged: Ints


class Scheduler:
    def __init__(
        self,
        limits: BatchLimits,
        store: PageStore,
        *,
        window: int | None,
        prefix_cache: bool,
        max_decode_steps: int,
        speculation: str,
        state_store: PageStore | None = None,
        window_store: PageStore | None = None,
        bidirectional_images: bool = False,
    ) -> None:
        """`state_store` is for recurrent layers. `window_store` is for those with a window, if others have none.

        `window` is the furthest that the layers of `window_store` look back; without that, the furthest that any does.
        """
        assert state_store is None or speculation == "off", "a state cannot be rolled back past a wrong draft"
        assert max_decode_steps <= MAX_DECODE_STEPS
        self._limits = limits
        self._window = window if window_store is None else None
        self._max_repeats = max_decode_steps
        self._pools = pools = Pools(limits, store, state_store, window_store, window)
        self.pool, self.states, self.windows = pools.main, pools.states, pools.windows
        self.waiting = WaitingQueue()
        self.counters = Counters()
        self.version = 0
        self._rows = Rows(limits, self.pool, self.windows)
        self._routes = RouteCache(limits.page_size)
        self._streams = StreamPacer(self._rows)
        self._prefills = PrefillPlanner(
            limits,
            self.waiting,
            self._rows,
            pools,
            prefix_cache=prefix_cache,
            bidirectional_images=bidirectional_images,
        )
        self._decoding = no_rows()  # rows that share pages are adjacent
        self._closed: list[int] = []  # rows that wait for the last step that names them
        self._planned = self._committed = 0
        self._drafting = SpeculationPolicy(speculation, limits.rows)
        self._drafted = 0  # for each row, in the steps in flight

    @property
    def running(self) -> int:
        return int(self._rows.open.sum())

    @property
    def max_running(self) -> int:
        return self._limits.rows

    @property
    def context(self) -> int:
        return self._limits.context

    @property
    def idle(self) -> bool:
        return not self.waiting and not self._rows.occupied

    @property
    def load(self) -> int:
        return self._rows.occupied + len(self.waiting)

    @property
    def is_full(self) -> bool:
        return self._prefills.is_full

    @property
    def has_room(self) -> bool:
        """Whether the next step could start on another group."""
        return not self.is_full and self.waiting.tokens < self._limits.chunk

    def prefix_keys(self, sample: Sample) -> list[bytes]:
        return page_keys(sample.tokens()[:-1], self._limits.page_size, sample.prompt.extra_hash_keys)

    def add(self, request: Request) -> None:
        for samples in groups_of(request):
            self.waiting.add(samples)

    def plan(self) -> StepPlan | None:
        """The next step, or None if there is nothing to do before the steps in flight have come back.

        If it needs LOCKSTEP, those must be committed before its draws are made.
        """
        in_flight = self._planned > self._committed
        if not self._rows.occupied:
            self._drafting.reset()
        while True:
            paged = self._page_decoding_rows()
            if paged is None:
                if in_flight:
                    return None
                self._preempt_youngest()
                continue
            prefill = self._prefills.plan()
            plan = self._finish_plan(paged, prefill) if len(paged.rows) or prefill.entries else None
            if prefill.refused is not None:
                self.fail(*prefill.refused)
            if plan is not None or prefill.refused is None:
                return plan

    def _finish_plan(self, paged: _Decoding, prefill: Prefill) -> StepPlan:
        rows, (decoding, num_decode_steps, width, repaged) = self._rows, paged
        for admission in prefill.admitted:
            admission.sample.use_version(self.version)
        for forked, cached in prefill.forked:
            self._decoding = rows.beside_kin(self._decoding, forked, cached)
        self.counters.cached_tokens += prefill.cached_tokens
        self.counters.prefilled_tokens += sum(count for _, _, count, _ in prefill.entries)
        plan = self._assemble(decoding, repaged, prefill)
        if self.states is not None:
            plan.states = self.states.finish_plan()
        if self.windows is not None:
            plan.windows = self.windows.finish_plan(decoding)
            plan.repaged = np.union1d(plan.repaged, plan.windows.parted)
        if not prefill.entries:
            plan.num_decode_steps, plan.width = num_decode_steps, width
        self._drafted += plan.num_decode_steps * (plan.width - 1)
        rows.computed[decoding] += plan.num_decode_steps
        self._planned += 1
        rows.last_step[plan.rows] = rows.last_step[plan.repaged] = self._planned  # a new row has gained pages
        return plan

    def commit(self, plan: StepPlan, result: StepResult) -> None:
        """Take in the result of the oldest step in flight."""
        rows = self._rows
        self._committed += 1
        self.counters.steps += plan.num_decode_steps
        for scores, offset, details in result.scores:
            # A sibling that was admitted in the meantime may score the same tokens again.
            scores.details += details[len(scores.details) - offset :]
        for sample, values in result.pooled:
            sample.pooled = values
        if result.routes is not None:
            self._routes.record(plan, result.routes)
        if result.spoiled or result.failure is not None:
            self._forget_prefixes()
        if result.failure is not None:
            for request in {rows.sample(row).request for row in np.flatnonzero(rows.open).tolist()}:
                self.fail(request, result.failure)
        for sample, error in result.errors:
            self.fail(sample.request, error)

        if result.details:
            self._keep_details(result)
        counts = result.counts * rows.open[plan.draw_rows]
        rows.append(plan.draw_rows, result.tokens, result.logprobs, counts)
        self.counters.generated_tokens += int(counts.sum())
        self._count_drafts(plan, counts, result.status)
        if self.states is not None:  # the device has skipped what was planned beyond a row's end
            for row in plan.draw_rows[np.isin(result.status, (STOPPED, FULL)) & rows.open[plan.draw_rows]].tolist():
                rows.computed[row] = len(rows.sample(row).prompt.ids) + rows.drawn[row] - 1
        if plan.needs & Needs.GRAMMAR.value:
            constrained = (counts > 0) & (plan.draw_needs & Needs.GRAMMAR.value > 0)
            self._advance_grammars(plan.draw_rows[constrained].tolist(), result.tokens[constrained, 0].tolist())
        attended = (counts > 0) & (plan.draw_needs & Needs.HOST_CHECK.value > 0)
        if rows.watched:
            attended |= rows.may_stop(plan.draw_rows, result.tokens, counts)
        for draw in np.flatnonzero(attended | (result.status != RUNNING)).tolist():
            row = int(plan.draw_rows[draw])
            if attended[draw] and rows.open[row]:
                self._attend(row, int(counts[draw]))
            if result.status[draw] != RUNNING and rows.open[row]:
                self._finish_as_device_says(row, int(result.status[draw]))
        if rows.watched:
            self._streams.report(everything=self._planned == self._committed)
        self._vacate_closed()

    def abort(self, samples: Sequence[Sample]) -> None:
        """End those of them that are here, with the tokens they have."""
        for sample in samples:
            row = self._rows.row_of.get(sample)
            if row is not None and self._rows.open[row]:
                self._finish(row, Finish("abort"))
        self.waiting.abort(samples)
        self._vacate_closed()

    def fail(self, request: Request, error: BaseException) -> None:
        request.fail(error)
        self.abort(request.samples)

    def retract(self) -> None:
        """Send every running sample back to the queue, to be recomputed when its turn comes."""
        self._retract(np.flatnonzero(self._rows.open).tolist())

    def change_weights(self, version: int) -> None:
        """Nothing computed so far may serve another sample. Running rows go on from the keys and values they have."""
        assert self._planned == self._committed
        self._retract(self._prefills.unfinished_rows)
        self._forget_prefixes()
        self.version = version
        for row in np.flatnonzero(self._rows.open).tolist():
            self._rows.record(row)
            self._rows.sample(row).use_version(version)
        for sample in self.waiting:
            if sample.prompt.unscored_from is not None and sample.prompt.scores is not None:
                sample.prompt.scores.details.clear()
            if sample.routes is not None and not sample.ids:
                sample.routes = RoutedExperts()

    def audit(self) -> None:
        self._rows.audit()
        if self.states is not None:
            self.states.audit()

    def flush_cache(self) -> None:
        self._pools.flush()

    def forget_memory(self) -> None:
        """While no row is occupied, before the memory of pages and states goes."""
        self._pools.empty()
        self._routes = RouteCache(self._limits.page_size)

    def _forget_prefixes(self) -> None:
        """Those that are cached, and those that running rows would offer later."""
        self.flush_cache()
        self._rows.keys[:] = [None] * len(self._rows.keys)

    def _page_decoding_rows(self) -> _Decoding | None:
        """None without room."""
        rows = self._rows
        alive = rows.open[self._decoding] & (rows.computed[self._decoding] < rows.final[self._decoding])
        decoding = self._decoding = self._decoding[alive]
        if not len(decoding):
            return _Decoding(decoding, 1, 1, no_rows())
        if self._window is not None:
            rows.slide(decoding, self._window)
        computed = rows.computed[decoding]
        if self.windows is not None:
            self.windows.slide(decoding, computed)
        num_decode_steps = min(self._max_repeats, self._limits.page_size, max(1, _REPEAT_ROWS // len(decoding)))
        shape = self._drafting.shape(len(decoding))
        if num_decode_steps > 1 or shape is not None:
            plain = not (self._needs(decoding, computed + 1) & _EACH_STEP).any()
            num_decode_steps = min(num_decode_steps, int((rows.final[decoding] - computed).max())) if plain else 1
            if plain and shape is not None:
                drafts = min(num_decode_steps, self._drafting.num_decode_steps(shape))
                repaged = self._page(decoding, drafts * shape.width)
                if repaged is not None:
                    return _Decoding(decoding, drafts, shape.width, repaged)
        repaged = self._page(decoding, num_decode_steps)
        return None if repaged is None else _Decoding(decoding, num_decode_steps, 1, repaged)

    def _page(self, decoding: Ints, tokens: int) -> Ints | None:
        """Give the rows pages for so many more tokens, even if every draft in flight is right. Returns who got any."""
        rows = self._rows
        ends = np.minimum(rows.computed[decoding] + (self._drafted + tokens), rows.final[decoding])
        missing = -(-ends // self._limits.page_size) - rows.end_page[decoding]
        short = decoding[missing > 0]
        if len(short):
            count = int(missing[missing > 0].sum())
            if not self._pools.reserve_pages(count):
                return None
            for page in range(int(missing.max())):
                rows.add_page(decoding[missing > page])
        return short

    def _count_drafts(self, plan: StepPlan, counts: Ints, status: Ints) -> None:
        if plan.width > 1:
            self._drafted -= plan.num_decode_steps * (plan.width - 1)
            accepted = np.maximum(counts - plan.num_decode_steps, 0)
            self._rows.computed[plan.rows] += accepted
            self.counters.draft_steps += int((counts - accepted).sum())
            self.counters.accepted_tokens += int(accepted.sum())
            counts = counts[(status == RUNNING) & (counts > 0)]
        self._drafting.record(plan, counts)

    def _needs(self, rows: Ints, lengths: Ints) -> Ints:
        long_enough = lengths >= self._rows.min_length[rows]
        return self._rows.needs[rows] & ~(long_enough * np.int32(Needs.MIN_LENGTH.value))

    def _assemble(self, decoding: Ints, repaged: Ints, prefill: Prefill) -> StepPlan:
        rows = decoding
        starts = self._rows.computed[decoding]
        counts = np.ones(len(decoding), np.int32)
        lengths = starts + 1
        draw_rows = decoding
        draw_entries = np.arange(len(decoding), dtype=np.int32)
        if prefill.entries:
            entries = np.array(prefill.entries, np.int32).T
            rows, starts, counts, lengths = np.concatenate([np.stack([rows, starts, counts, lengths]), entries], axis=1)
            draws = np.array(prefill.draws, np.int32).reshape(-1, 2).T
            draw_rows = np.concatenate([decoding, draws[0]])
            draw_entries = np.concatenate([draw_entries, draws[1] + len(decoding)])
            repaged = np.concatenate([repaged, np.array([admission.row for admission in prefill.admitted], np.int32)])
        ahead = None
        if prefill.lookahead:
            own = [
                prefill.lookahead.get(index - len(decoding), np.zeros(n, np.int32)) for index, n in enumerate(counts)
            ]
            ahead = np.concatenate(own)
        adapters = self._rows.adapter[rows]
        return StepPlan(
            rows=rows,
            starts=starts,
            counts=counts,
            lengths=lengths,
            decoding=len(decoding),
            adapters=tuple(sorted(set(adapters.tolist()) - {0})) if adapters.any() else (),
            routed=np.flatnonzero(self._rows.needs[rows] & Needs.ROUTES.value).astype(np.int32),
            draw_rows=draw_rows,
            draw_entries=draw_entries,
            draw_needs=self._needs(draw_rows, (starts + counts)[draw_entries]),
            admitted=prefill.admitted,
            repaged=repaged,
            copies=prefill.copies,
            lookahead=ahead,
            page_table=self._rows.pages,
            samples=self._rows.samples,
        )

    def _keep_details(self, result: StepResult) -> None:
        samples, entries = self._rows.samples, Counter[Request]()
        for row, details, size in chain.from_iterable(result.details):
            sample = samples[row]
            if sample is not None and sample.finish is None:
                sample.details.append(details)
                entries[sample.request] += size
        for request, count in entries.items():
            try:
                request.count_details(count)
            except ValueError as error:
                self.fail(request, error)

    def _advance_grammars(self, rows: list[int], tokens: list[int]) -> None:
        """Such rows draw one token in a step."""
        grammars: list[Any] = [self._rows.sample(row).grammar for row in rows]
        outcomes = grammars[0].advance(grammars, tokens) if grammars else {}
        for line, error in outcomes.items():
            row = rows[line]
            if not self._rows.open[row]:  # an earlier line has failed its request
                continue
            if error is not None:
                self.fail(self._rows.sample(row).request, error)
            else:
                self._rows.record(row)
                self._finish(row, Finish("stop", tokens[line]))

    def _attend(self, row: int, count: int) -> None:
        """Show a row's newest tokens to its sample one by one, and drop those drawn past a stop."""
        sample = self._rows.sample(row)
        for token, logprob in zip(*self._rows.record(row, but=count), strict=True):
            try:
                finish = sample.accept(token, logprob)
            except Exception as error:  # from this request's tokenizer: the others go on
                self.fail(sample.request, error)
                return
            if finish is not None:
                self._rows.drawn[row] = len(sample.ids)
                del sample.details[len(sample.ids) :]
                self._finish(row, finish)
                return
            if len(sample.ids) < sample.max_new_tokens and not sample.request.paced:
                sample.request.report(sample)

    def _finish_as_device_says(self, row: int, status: int) -> None:
        self._rows.record(row)
        sample = self._rows.sample(row)
        if status == BROKEN:
            message = (
                f"token {len(sample.ids)} of sample {sample.index} has no valid distribution: its logits hold NaN or "
                "infinity, or every token is ruled out. float16 can overflow where bfloat16 does not"
            )
            self.fail(sample.request, SampleError(message))
        else:
            self._finish(row, Finish("stop", sample.ids[-1]) if status == STOPPED else Finish("length"))

    def _finish(self, row: int, finish: Finish) -> None:
        sample = self._close(row)
        sample.request.finish(sample, finish)

    def _close(self, row: int) -> Sample:
        """Take the sample out of a row, leaving its pages to the prefix cache."""
        rows = self._rows
        rows.record(row)
        rows.open[row] = False
        self._closed.append(row)
        self._prefills.drop(row)
        sample = rows.sample(row)
        if sample.ids:
            # The newest token has been drawn but not computed.
            tokens = sample.tokens()[:-1][: rows.computed[row]]
            rows.publish(row, tokens, since=len(rows.keys[row] or ()))
            self._publish_state(row, tokens)
        return sample

    def _publish_state(self, row: int, tokens: Ints) -> None:
        """Unless steps that were launched before a stop string or an abort may take the row past another page."""
        known, size = self._rows.keys[row], self._limits.page_size
        pages = len(tokens) // size
        if self.states is not None and known is not None and 0 < pages == self._rows.computed[row] // size:
            keys = page_keys(tokens, size, self._rows.sample(row).prompt.extra_hash_keys, known)
            self.states.publish(row, pages, keys[pages - 1])

    def _vacate_closed(self) -> None:
        if self._closed:
            self._decoding = self._decoding[self._rows.open[self._decoding]]
            closed, self._closed = self._closed, []
            for row in closed:
                if self._rows.last_step[row] <= self._committed:
                    self._rows.vacate(row)
                    if self.states is not None:
                        self.states.vacate(row)
                else:
                    self._closed.append(row)

    def _preempt_youngest(self) -> None:
        self.counters.preemptions += 1
        self._retract([int(np.where(self._rows.open, self._rows.admission_order, -1).argmax())])

    def _retract(self, rows: list[int]) -> None:
        for row in sorted(rows, key=lambda row: -self._rows.admission_order[row]):
            assert self._planned == self._committed, "tokens in flight would be lost"
            sample = self._close(row)
            sample.retractions += 1
            self.waiting.add([sample], front=True)
        self._vacate_closed()
