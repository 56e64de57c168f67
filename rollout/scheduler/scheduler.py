"""Continuous batching: admission, chunked prefill, groups and preemption.

Plans run on the device in the order they are made, while the host plans on. So whatever an earlier plan writes
counts as written, and a row that has finished may still be named by later plans: the device skips it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from rollout.common.request import Finish, Ints, Needs, Request, RoutedExperts, Sample
from rollout.common.step import (
    BROKEN,
    FULL,
    MAX_DECODE_STEPS,
    RUNNING,
    STOPPED,
    Admission,
    BatchLimits,
    StepPlan,
    StepResult,
    no_rows,
)
from rollout.errors import SampleError
from rollout.scheduler.image_blocks import lookahead, whole_blocks
from rollout.scheduler.pages import CacheGrowth, PagePool, PageStore
from rollout.scheduler.prefix import page_keys
from rollout.scheduler.queue import Group, WaitingQueue, groups_of
from rollout.scheduler.routed_experts import RouteCache
from rollout.scheduler.rows import Rows
from rollout.scheduler.speculation import SpeculationPolicy
from rollout.scheduler.states import RecurrentStates
from rollout.scheduler.streams import StreamPacer
from rollout.scheduler.windows import WindowPages

# Repeating a step spares the host, but finished rows ride along until the end; so only small batches repeat.
_REPEAT_ROWS = 128
_REFILL_SHARE = 8
_FIRST_ADMISSIONS = 128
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


class _Filling(NamedTuple):
    """The row whose prompt is partly computed. The rest of its group waits for the last chunk."""

    row: int
    group: Group
    cached: int  # pages that the prefix cache had
    lookahead: Ints | None  # for each of its tokens, if it has bidirectional images


@dataclass
class _Prefill:
    """What a plan under construction has beyond its decoding rows."""

    entries: list[tuple[int, int, int, int]] = field(default_factory=list)  # (row, start, count, length)
    draws: list[tuple[int, int]] = field(default_factory=list)  # (row, index into entries)
    admitted: list[Admission] = field(default_factory=list)
    copies: list[tuple[int, int, int]] = field(default_factory=list)
    lookahead: dict[int, Ints] = field(default_factory=dict)  # by the index into entries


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
        assert state_store is None or window_store is None
        assert state_store is None or speculation == "off", "a state cannot be rolled back past a wrong draft"
        assert max_decode_steps <= MAX_DECODE_STEPS
        self._limits = limits
        self._window = window if window_store is None else None
        self._bidirectional_images = bidirectional_images
        self._prefix_cache = prefix_cache
        self._max_repeats = max_decode_steps
        self.pool = PagePool(store)
        self.states = None if state_store is None else RecurrentStates(limits, state_store)
        self.windows = None if window_store is None or window is None else WindowPages(limits, window_store, window)
        self._page_pools = [self.pool] if self.windows is None else [self.pool, self.windows.pool]
        self._pools = self._page_pools + ([] if self.states is None else [self.states.pool])
        self.waiting = WaitingQueue()
        self.counters = Counters()
        self.version = 0
        self._rows = Rows(limits, self.pool, self.windows)
        self._routes = RouteCache(limits.page_size)
        self._streams = StreamPacer(self._rows)
        self._growth = CacheGrowth(self._pools)
        self._decoding = no_rows()  # rows that share pages are adjacent
        self._filling: _Filling | None = None
        self._closed: list[int] = []  # rows that wait for the last step that names them
        self._planned = self._committed = 0
        self._drafting = SpeculationPolicy(speculation, limits.rows)
        self._drafted = 0  # for each row, in the steps in flight
        self._short_of_pages = False  # at the last attempt to admit a group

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
        return not self.waiting and not self._occupied

    @property
    def load(self) -> int:
        return self._occupied + len(self.waiting)

    @property
    def is_full(self) -> bool:
        """Whether another sample would have to wait for running ones to end."""
        if self._short_of_pages and self.waiting:
            return True
        return self._rows.free < max(len(self.waiting) + 1, self._occupied // _REFILL_SHARE)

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
        rows = self._rows
        in_flight = self._planned > self._committed
        if not self._occupied:
            self._drafting.reset()
        while (paged := self._page_decoding_rows()) is None:
            if in_flight:
                return None
            self._preempt_youngest()
        decoding, num_decode_steps, width, repaged = paged
        prefill = self._plan_prefill()
        states = None if self.states is None else self.states.finish_plan()
        if not len(decoding) and not prefill.entries:
            return None
        plan = self._assemble(decoding, repaged, prefill)
        plan.states = states
        if self.windows is not None:
            plan.windows = self.windows.finish_plan(decoding)
            plan.repaged = np.union1d(plan.repaged, plan.windows.parted)
        if not prefill.entries:
            plan.num_decode_steps, plan.width = num_decode_steps, width
        self._drafted += plan.num_decode_steps * (plan.width - 1)
        rows.computed[decoding] += plan.num_decode_steps
        self._planned += 1
        rows.last_step[plan.rows] = rows.last_step[plan.draw_rows] = self._planned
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
        attended = (counts > 0) & (plan.draw_needs & Needs.HOST_CHECK.value > 0)
        if rows.watched:
            attended |= rows.may_stop(plan.draw_rows, result.tokens, counts)
        for draw in np.flatnonzero(attended | (result.status != RUNNING)).tolist():
            row = int(plan.draw_rows[draw])
            if self.states is not None and result.status[draw] in (STOPPED, FULL) and rows.open[row]:
                # The device has skipped what was planned beyond.
                rows.computed[row] = len(rows.sample(row).prompt.ids) + rows.drawn[row] - 1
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
        running = np.flatnonzero(self._rows.open)
        self._retract(running[np.argsort(-self._rows.admission_order[running])].tolist())

    def change_weights(self, version: int) -> None:
        """Nothing computed so far may serve another sample. Running rows go on from the keys and values they have."""
        assert self._planned == self._committed
        if self._filling is not None:
            self._retract_youngest()
        self._forget_prefixes()
        self.version = version
        for row in np.flatnonzero(self._rows.open).tolist():
            self._rows.record(row)
            self._rows.sample(row).use_version(version)
        for sample in self.waiting:
            if _unscored_from(sample) is not None and sample.prompt.scores is not None:
                sample.prompt.scores.details.clear()
            if sample.routes is not None and not sample.ids:
                sample.routes = RoutedExperts()

    def audit(self) -> None:
        self._rows.audit()
        if self.states is not None:
            self.states.audit()

    def flush_cache(self) -> None:
        for pool in self._pools:
            pool.flush()
        self._growth.forget()

    def forget_memory(self) -> None:
        """While no row is occupied, before the memory of pages and states goes."""
        for pool in self._pools:
            pool.empty()
        self._growth.forget()
        self._routes = RouteCache(self._limits.page_size)

    def _forget_prefixes(self) -> None:
        """Those that are cached, and those that running rows would offer later."""
        self.flush_cache()
        self._rows.keys[:] = [None] * len(self._rows.keys)

    def _page_decoding_rows(self) -> tuple[Ints, int, int, Ints] | None:
        """The rows that decode next, their steps and width, and which gained pages. None without room."""
        rows = self._rows
        alive = rows.open[self._decoding] & (rows.computed[self._decoding] < rows.final[self._decoding])
        decoding = self._decoding = self._decoding[alive]
        if not len(decoding):
            return decoding, 1, 1, no_rows()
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
                    return decoding, drafts, shape.width, repaged
        repaged = self._page(decoding, num_decode_steps)
        return None if repaged is None else (decoding, num_decode_steps, 1, repaged)

    def _page(self, decoding: Ints, tokens: int) -> Ints | None:
        """Give the rows pages for so many more tokens, even if every draft in flight is right. Returns who got any."""
        rows = self._rows
        ends = np.minimum(rows.computed[decoding] + (self._drafted + tokens), rows.final[decoding])
        missing = -(-ends // self._limits.page_size) - rows.end_page[decoding]
        short = decoding[missing > 0]
        if len(short):
            count = int(missing[missing > 0].sum())
            if not all(pool.reserve(count) for pool in self._page_pools):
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

    def _plan_prefill(self) -> _Prefill:
        prefill = _Prefill()
        rows = self._rows
        budget, size = self._limits.chunk, self._limits.page_size
        # A step with a prompt costs more and cannot repeat. So a full engine refills rows in batches, not as each ends.
        if self._filling is None and rows.free < min(len(self.waiting), self._occupied // _REFILL_SHARE):
            return prefill
        # Admission is the host's slowest work. An idle device gets a few samples soon, and then twice as many a step.
        most = max(_FIRST_ADMISSIONS, self._occupied)
        while budget and (self._filling is not None or (len(prefill.admitted) < most and self._admit(prefill))):
            assert self._filling is not None
            row, group, _, ahead = self._filling
            start = int(rows.computed[row])
            count = min(budget, len(group.tokens) - start)
            if ahead is not None:
                count = whole_blocks(ahead, start, count)
                if not count:
                    break
                prefill.lookahead[len(prefill.entries)] = ahead[start : start + count]
            budget -= count
            prefill.entries.append((row, start, count, len(group.tokens)))
            rows.computed[row] += count
            rows.publish(row, group.tokens[: start + count], since=start // size)
            if self.states is not None and rows.keys[row] is not None:
                self.states.passed(row, group.keys, start // size + 1, (start + count) // size)
            self.counters.prefilled_tokens += count
            if start + count == len(group.tokens):
                self._fork(self._filling, prefill)
                self._filling = None
        return prefill

    def _admit(self, prefill: _Prefill) -> bool:
        """Start on the first waiting group, if a row and pages can be had."""
        while self.waiting and self._rows.free:
            group = self.waiting.head
            ahead = lookahead(group.first.prompt.images, len(group.tokens)) if self._bidirectional_images else None
            if ahead is not None and ahead.max() >= self._limits.chunk:
                message = f"an image's {ahead.max() + 1} tokens must be computed together: raise chunked_prefill_size"
                self.fail(group.first.request, ValueError(message))
                continue
            shortage = self._try_to_admit(group, ahead, prefill)
            if shortage is not None and not self._occupied and len(self._pools) > 1:
                self.forget_memory()  # one pool may have grown into the memory that another needs now
                for pool in self._pools:
                    pool.store.shrink()
                shortage = self._try_to_admit(group, ahead, prefill)
            self._short_of_pages = shortage is not None
            if shortage is None or self._occupied:
                return shortage is None
            store, pages = shortage
            self.fail(group.first.request, store.shortage(pages))
        return False

    def _try_to_admit(self, group: Group, ahead: Ints | None, prefill: _Prefill) -> tuple[PageStore, int] | None:
        """If it cannot, the store that is short, and what the group needs of it."""
        size, second = self._limits.page_size, self.states or self.windows
        if self._prefix_cache:
            group.keys = page_keys(group.tokens, size, group.first.prompt.extra_hash_keys, group.keys)
        reusable = _reusable(group) // size
        matched = self.pool.index.match(group.keys[:reusable])
        usable = len(matched) if second is None else second.resumable(group.keys[: len(matched)])
        keys, cached = group.keys[:usable], np.array(matched[:usable], np.int32)
        self.pool.hold(cached)
        fresh = -(-len(group.tokens) // size) - usable
        # A page to spare for each running row keeps a newcomer from being preempted at once.
        wanted, shortage = fresh + self._occupied, None
        if not self.pool.reserve(wanted):
            shortage = self.pool.store, usable + fresh
        elif self.windows is not None and not self.windows.reserve(keys, wanted):
            shortage = self.windows.pool.store, fresh
        elif self.states is not None and not self.states.reserve(keys):
            shortage = self.states.pool.store, 1
        if shortage is not None:
            self.pool.release(cached)
            return shortage
        self.counters.cached_tokens += usable * size
        self._growth.admitted(group.keys, usable, reusable)
        [row] = self._start(group, 1, cached, fresh, usable, prefill, None).tolist()
        self._filling = _Filling(row, group, usable, ahead)
        if self.windows is not None:
            self.windows.start(row, keys, fresh)
        if self.states is not None:
            ends = {(len(group.tokens) - 1) // size, len(matched)} if self._prefix_cache else set()
            self.states.start(row, keys, [end for end in sorted(ends)[::-1] if end > usable])
        return None

    def _fork(self, filled: _Filling, prefill: _Prefill) -> None:
        """Let the rest of a group draw from the leader's logits and share its full pages."""
        rows, (leader, group, cached, _) = self._rows, filled
        full, rest = divmod(len(group.tokens), self._limits.page_size)
        count = min(len(group.samples), rows.free)
        fresh = int(rest > 0)
        drawing = np.array([leader], np.int32)
        for pool in self._page_pools:
            if count > 0 and not pool.reserve(count * (fresh + 1) + self._occupied - 1):  # as if admitted one by one
                count = (pool.available - self._occupied + 1) // (fresh + 1)
        if count > 0 and self.states is not None:
            count = self.states.room_for(count)
        if count > 0:
            self.pool.hold(rows.pages[leader, :full], count)
            siblings = self._start(group, count, rows.pages[leader, :full], fresh, cached, prefill, leader)
            rows.computed[siblings] = len(group.tokens)
            drawing = np.concatenate([drawing, siblings])
            if self.windows is not None:
                self.windows.fork(leader, siblings, full, rest)
            if rest:
                source = int(rows.pages[leader, full])
                prefill.copies += [(source, page, rest) for page in rows.pages[siblings, full].tolist()]
        if self.states is not None:
            self.states.fork(leader, drawing[1:].tolist())
            for row in drawing[rows.final[drawing] // self._limits.page_size > full].tolist():
                if rows.keys[row] is not None:
                    self.states.follow(row, full + 1)
        prefill.draws += [(row, len(prefill.entries) - 1) for row in drawing.tolist()]
        self._decoding = rows.beside_kin(self._decoding, drawing, cached)

    @property
    def _occupied(self) -> int:
        return self._limits.rows - self._rows.free

    def _start(
        self, group: Group, count: int, shared: Ints, fresh: int, cached: int, prefill: _Prefill, leader: int | None
    ) -> Ints:
        """Give rows to the first samples of a group, for which the prefix cache had `cached` pages."""
        samples = [self.waiting.pop(group) for _ in range(count)]
        rows = self._rows.occupy(samples, shared, fresh, group.keys if self._prefix_cache else None)
        for row, sample in zip(rows.tolist(), samples, strict=True):
            sample.use_version(self.version)
            if not sample.retractions:
                sample.cached_tokens = cached * self._limits.page_size
            prefill.admitted.append(Admission(row, sample, group.tokens, leader))
        return rows

    def _assemble(self, decoding: Ints, repaged: Ints, prefill: _Prefill) -> StepPlan:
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

    def _attend(self, row: int, count: int) -> None:
        """Show a row's newest tokens to its sample one by one, and drop those drawn past a stop."""
        sample = self._rows.sample(row)
        for token, logprob in zip(*self._rows.record(row, but=count), strict=True):
            try:
                finish = sample.accept(token, logprob)
            except Exception as error:  # from this request's grammar or tokenizer: the others go on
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
        if self._filling is not None and self._filling.row == row:
            self._filling = None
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
        self._retract_youngest()

    def _retract_youngest(self) -> None:
        self._retract([int(np.where(self._rows.open, self._rows.admission_order, -1).argmax())])

    def _retract(self, youngest_first: list[int]) -> None:
        for row in youngest_first:
            assert self._planned == self._committed, "tokens in flight would be lost"
            sample = self._close(row)
            sample.retractions += 1
            self.waiting.add([sample], front=True)
        self._vacate_closed()


def _reusable(group: Group) -> int:
    """How many of a group's tokens may come from the prefix cache. The last is always computed, for its logits."""
    unscored = _unscored_from(group.first)
    return len(group.tokens) - 1 if unscored is None else min(len(group.tokens) - 1, unscored)


def _unscored_from(sample: Sample) -> int | None:
    """The first position whose logits are still needed to score the sample's prompt."""
    scores = sample.prompt.scores
    if scores is None or scores.start + len(scores.details) >= len(sample.prompt.ids) - 1:
        return None
    return scores.start + len(scores.details)
