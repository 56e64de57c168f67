"""Continuous batching: joins decode and prefill into a step, preempts, and closes the rows that have ended.

Plans run on the device in the order they are made, while the host plans on. So whatever an earlier plan writes
counts as written, and a row that has finished may still be named by later plans: the device skips it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollout.common.request import Finish, Ints, Needs, Request, RoutedExperts, Sample
from rollout.common.step import FULL, STOPPED, BatchLimits, StepPlan, StepResult
from rollout.scheduler import outputs
from rollout.scheduler.decode import Decode, DecodePlanner
from rollout.scheduler.pages import PageStore
from rollout.scheduler.pools import Pools
from rollout.scheduler.prefill import Prefill, PrefillPlanner
from rollout.scheduler.prefix import page_keys
from rollout.scheduler.queue import WaitingQueue, groups_of
from rollout.scheduler.routed_experts import RouteCache
from rollout.scheduler.rows import Rows
from rollout.scheduler.streams import StreamPacer


@dataclass
class Counters:
    steps: int = 0
    generated_tokens: int = 0
    prefilled_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    draft_steps: int = 0  # counted for each row
    accepted_tokens: int = 0  # draft tokens that were right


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
        self._limits = limits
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
        self._decodes = DecodePlanner(
            limits,
            self._rows,
            pools,
            window=window if window_store is None else None,
            max_decode_steps=max_decode_steps,
            speculation=speculation,
        )
        self._closed: list[int] = []  # rows that wait for the last step that names them
        self._planned = self._committed = 0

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
        while True:
            decode = self._decodes.plan()
            if decode is None:
                if in_flight:
                    return None
                self._preempt_youngest()
                continue
            prefill = self._prefills.plan()
            plan = self._finish_plan(decode, prefill) if len(decode.rows) or prefill.entries else None
            if prefill.refused is not None:
                self.fail(*prefill.refused)
            if plan is not None or prefill.refused is None:
                return plan

    def _finish_plan(self, decode: Decode, prefill: Prefill) -> StepPlan:
        rows, (decoding, num_decode_steps, width, repaged) = self._rows, decode
        for admission in prefill.admitted:
            admission.sample.use_version(self.version)
        for forked, cached in prefill.forked:
            self._decodes.add(forked, cached)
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
        self._decodes.advance(plan)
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
            for request, error in outputs.keep_details(rows, result):
                self.fail(request, error)
        counts = result.counts * rows.open[plan.draw_rows]
        rows.append(plan.draw_rows, result.tokens, result.logprobs, counts)
        self.counters.generated_tokens += int(counts.sum())
        draft_steps, accepted = self._decodes.commit(plan, counts, result.status)
        self.counters.draft_steps += draft_steps
        self.counters.accepted_tokens += accepted
        if self.states is not None:  # the device has skipped what was planned beyond a row's end
            for row in plan.draw_rows[np.isin(result.status, (STOPPED, FULL)) & rows.open[plan.draw_rows]].tolist():
                rows.computed[row] = len(rows.sample(row).prompt.ids) + rows.drawn[row] - 1
        for row, ending in outputs.endings(rows, plan, result, counts):
            if isinstance(ending, Finish):
                self._finish(row, ending)
            else:
                self.fail(rows.sample(row).request, ending)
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
            draw_needs=self._rows.needs_at(draw_rows, (starts + counts)[draw_entries]),
            admitted=prefill.admitted,
            repaged=repaged,
            copies=prefill.copies,
            lookahead=ahead,
            page_table=self._rows.pages,
            samples=self._rows.samples,
        )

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
            self._decodes.drop_closed()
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
