"""From the queue to rows that decode: admission, the prefix cache, chunked prefill and forks.

A group's leader computes its tokens, and the others fork from the end. Samples that are scored have the same prompt
and then differ, so they branch off where their scores start, and each computes its own rest.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollout.common.request import Ints, Request
from rollout.common.step import Admission, BatchLimits
from rollout.scheduler.image_blocks import lookahead, whole_blocks
from rollout.scheduler.pages import PageStore
from rollout.scheduler.pools import Pools
from rollout.scheduler.prefix import page_keys
from rollout.scheduler.queue import Group, WaitingQueue
from rollout.scheduler.rows import Rows

_REFILL_SHARE = 8
_FIRST_ADMISSIONS = 128
_BRANCHED_CHUNKS = 4  # a branch holds its pages while it waits, so only about this much work is started ahead


class _Filling(NamedTuple):
    """A row whose prompt is partly computed. The rest of its group waits for the last chunk."""

    row: int
    group: Group
    cached: int  # pages that the prefix cache had
    lookahead: Ints | None = None  # for each of its tokens, if it has bidirectional images
    branch_point: int | None = None  # the tokens that it has in common with the groups behind it


@dataclass
class Prefill:
    """What a plan has beyond its decoding rows."""

    entries: list[tuple[int, int, int, int]] = field(default_factory=list)  # (row, start, count, length)
    draws: list[tuple[int, int]] = field(default_factory=list)  # (row, index into entries)
    admitted: list[Admission] = field(default_factory=list)
    copies: list[tuple[int, int, int]] = field(default_factory=list)
    lookahead: dict[int, Ints] = field(default_factory=dict)  # by the index into entries
    forked: list[tuple[Ints, int]] = field(default_factory=list)  # rows that decode from now on, and their cached pages
    cached_tokens: int = 0
    refused: tuple[Request, Exception] | None = None  # to be failed once the plan, which may name its rows, is made


class PrefillPlanner:
    def __init__(
        self,
        limits: BatchLimits,
        waiting: WaitingQueue,
        rows: Rows,
        pools: Pools,
        *,
        prefix_cache: bool,
        bidirectional_images: bool,
    ) -> None:
        self._limits, self._waiting, self._rows, self._pools = limits, waiting, rows, pools
        self._prefix_cache = prefix_cache
        self._bidirectional_images = bidirectional_images
        self._filling: dict[int, _Filling] = {}  # by row, in the order of their turns
        # Copies follow a step's forward pass, so the branches of the plan under construction go on in the next.
        self._branched: list[_Filling] = []
        self._branched_tokens = 0
        self._short_of_pages = False  # at the last attempt to admit a group

    @property
    def is_full(self) -> bool:
        """Whether another sample would have to wait for running ones to end."""
        if self._short_of_pages and self._waiting:
            return True
        return self._rows.free < max(len(self._waiting) + 1, self._rows.occupied // _REFILL_SHARE)

    @property
    def unfinished_rows(self) -> list[int]:
        return list(self._filling)

    def drop(self, row: int) -> None:
        self._filling.pop(row, None)

    def plan(self) -> Prefill:
        prefill, rows = Prefill(), self._rows
        # A step with a prompt costs more and cannot repeat. So a full engine refills rows in batches, not as each ends.
        if not self._filling and rows.free < min(len(self._waiting), rows.occupied // _REFILL_SHARE):
            return prefill
        # Admission is the host's slowest work. An idle device gets a few samples soon, and then twice as many a step.
        most = max(_FIRST_ADMISSIONS, rows.occupied)
        budget = self._limits.chunk
        while budget and (self._filling or (len(prefill.admitted) < most and self._admit(prefill))):
            count = self._compute_chunk(budget, prefill)
            if not count:
                break
            budget -= count
        self._filling.update((filling.row, filling) for filling in self._branched)
        self._branched, self._branched_tokens = [], 0
        return prefill

    def _compute_chunk(self, budget: int, prefill: Prefill) -> int:
        """Of the first unfinished prompt. Returns its tokens."""
        rows, size = self._rows, self._limits.page_size
        row, group, _, ahead, branch_point = next(iter(self._filling.values()))
        start = int(rows.computed[row])
        count = min(budget, (branch_point or len(group.tokens)) - start)
        if ahead is not None:
            count = whole_blocks(ahead, start, count)
            if not count:
                return 0
            prefill.lookahead[len(prefill.entries)] = ahead[start : start + count]
        end = rows.computed[row] = start + count
        prefill.entries.append((row, start, count, len(group.tokens)))
        rows.publish(row, group.tokens[:end], since=start // size)
        if self._pools.states is not None and rows.keys[row] is not None:
            self._pools.states.passed(row, group.keys, start // size + 1, end // size)
        if end == len(group.tokens):
            self._fork(self._filling.pop(row), prefill)
        elif end == branch_point:
            self._branch(self._filling.pop(row), end, prefill)
        return count

    @property
    def _may_start_ahead(self) -> bool:
        return self._branched_tokens < _BRANCHED_CHUNKS * self._limits.chunk

    def _admit(self, prefill: Prefill) -> bool:
        """Start on the first waiting group, if a row and pages can be had."""
        if not (self._waiting and self._rows.free and self._may_start_ahead):
            return False
        group, pools = self._waiting.head, self._pools
        ahead = lookahead(group.first.prompt.images, len(group.tokens)) if self._bidirectional_images else None
        if ahead is not None and ahead.max() >= self._limits.chunk:
            message = f"an image's {ahead.max() + 1} tokens must be computed together: raise chunked_prefill_size"
            prefill.refused = group.first.request, ValueError(message)
            return False
        shortage = self._try_to_admit(group, ahead, prefill)
        if shortage is not None and not self._rows.occupied and len(pools.all) > 1:
            pools.empty()  # one pool may have grown into the memory that another needs now
            for pool in pools.all:
                pool.store.shrink()
            shortage = self._try_to_admit(group, ahead, prefill)
        self._short_of_pages = shortage is not None
        if shortage is not None and not self._rows.occupied:
            store, pages = shortage
            prefill.refused = group.first.request, store.shortage(pages)
        return shortage is None

    def _try_to_admit(self, group: Group, ahead: Ints | None, prefill: Prefill) -> tuple[PageStore, int] | None:
        """If it cannot, the store that is short, and what the group needs of it."""
        size, pool, windows, states = self._limits.page_size, self._pools.main, self._pools.windows, self._pools.states
        if self._prefix_cache:
            group.keys = page_keys(group.tokens, size, group.first.prompt.extra_hash_keys, group.keys)
        reusable = _reusable(group) // size
        matched = pool.index.match(group.keys[:reusable])
        second = states or windows
        usable = len(matched) if second is None else second.resumable(group.keys[: len(matched)])
        keys, cached = group.keys[:usable], np.array(matched[:usable], np.int32)
        pool.hold(cached)
        fresh = -(-len(group.tokens) // size) - usable
        # A page to spare for each running row keeps a newcomer from being preempted at once.
        wanted, shortage = fresh + self._rows.occupied, None
        if not pool.reserve(wanted):
            shortage = pool.store, usable + fresh
        elif windows is not None and not windows.reserve(keys, wanted):
            shortage = windows.pool.store, fresh
        elif states is not None and not states.reserve(keys):
            shortage = states.pool.store, 1
        if shortage is not None:
            pool.release(cached)
            return shortage
        prefill.cached_tokens += usable * size
        self._pools.growth.admitted(group.keys, usable, reusable)
        [row] = self._start(group, 1, cached, fresh, usable, prefill, None).tolist()
        self._filling[row] = _Filling(row, group, usable, ahead, self._branch_point(group, row))
        if windows is not None:
            windows.start(row, keys, fresh)
        if states is not None:
            ends = {(len(group.tokens) - 1) // size, len(matched)} if self._prefix_cache else set()
            states.start(row, keys, [end for end in sorted(ends)[::-1] if end > usable])
        return None

    def _branch_point(self, group: Group, row: int) -> int | None:
        """Of a group that has just been admitted."""
        prompt = self._rows.sample(row).prompt
        point = prompt.unscored_from
        if point is None or group.samples or point <= self._rows.computed[row]:
            return None
        if prompt.images is not None and prompt.images.end > point:
            return None
        return point if self._next_branch(row, point) is not None else None

    def _next_branch(self, leader: int, point: int) -> Group | None:
        """The first waiting group, if it is one sample that is scored from that point of the leader's tokens."""
        if not self._waiting or len((group := self._waiting.head).samples) > 1:
            return None
        ours, theirs = self._rows.sample(leader).prompt, group.first.prompt
        alike = theirs.unscored_from == point and theirs.extra_hash_keys == ours.extra_hash_keys
        return group if alike and np.array_equal(theirs.ids[:point], ours.ids[:point]) else None

    def _branch(self, filled: _Filling, point: int, prefill: Prefill) -> None:
        """Let the waiting samples that have the leader's tokens up to that point go on from there."""
        rows, size, states, leader = self._rows, self._limits.page_size, self._pools.states, filled.row
        self._branched.append(_Filling(leader, filled.group, filled.cached))
        self._branched_tokens += len(filled.group.tokens) - point
        while rows.free and self._may_start_ahead and (group := self._next_branch(leader, point)) is not None:
            fresh = -(-len(group.tokens) // size) - point // size
            if not self._pools.reserve_pages(fresh + rows.occupied) or (states is not None and not states.room_for(1)):
                return
            if self._prefix_cache:
                known = filled.group.keys[: point // size]
                group.keys = page_keys(group.tokens, size, group.first.prompt.extra_hash_keys, known)
            [row] = self._share(filled, group, 1, point, fresh, prefill).tolist()
            self._branched.append(_Filling(row, group, filled.cached))
            self._branched_tokens += len(group.tokens) - point

    def _fork(self, filled: _Filling, prefill: Prefill) -> None:
        """Let the rest of a group draw from the leader's logits."""
        rows, states, leader, group = self._rows, self._pools.states, filled.row, filled.group
        full, rest = divmod(len(group.tokens), self._limits.page_size)
        count = min(len(group.samples), rows.free)
        fresh = int(rest > 0)
        for pool in self._pools.paged:
            if count > 0 and not pool.reserve(count * (fresh + 1) + rows.occupied - 1):  # as if admitted one by one
                count = (pool.available - rows.occupied + 1) // (fresh + 1)
        if count > 0 and states is not None:
            count = states.room_for(count)
        drawing = np.array([leader], np.int32)
        if count > 0:
            drawing = np.concatenate([drawing, self._share(filled, group, count, len(group.tokens), fresh, prefill)])
        if states is not None:
            for row in drawing[rows.final[drawing] // self._limits.page_size > full].tolist():
                if rows.keys[row] is not None:
                    states.follow(row, full + 1)
        prefill.draws += [(row, len(prefill.entries) - 1) for row in drawing.tolist()]
        prefill.forked.append((drawing, filled.cached))

    def _share(self, filled: _Filling, group: Group, count: int, length: int, fresh: int, prefill: Prefill) -> Ints:
        """Rows for the first samples of a group, which have the leader's first `length` tokens and `fresh` own pages.

        They share the full pages, and get copies of the last one and of the recurrent state.
        """
        rows, pools, leader = self._rows, self._pools, filled.row
        full, rest = divmod(length, self._limits.page_size)
        pools.main.hold(rows.pages[leader, :full], count)
        twin = leader if group is filled.group else None
        siblings = self._start(group, count, rows.pages[leader, :full], fresh, filled.cached, prefill, twin)
        rows.computed[siblings] = length
        if rows.keys[leader] is None:  # what has kept its pages from the prefix cache holds for theirs too
            for row in siblings.tolist():
                rows.keys[row] = None
        if rest:
            source = int(rows.pages[leader, full])
            prefill.copies += [(source, page, rest) for page in rows.pages[siblings, full].tolist()]
        if pools.windows is not None:
            pools.windows.fork(leader, siblings, full, rest, fresh)
        if pools.states is not None:
            pools.states.fork(leader, siblings.tolist())
        return siblings

    def _start(
        self, group: Group, count: int, shared: Ints, fresh: int, cached: int, prefill: Prefill, leader: int | None
    ) -> Ints:
        """Give rows to the first samples of a group, for which the prefix cache had `cached` pages."""
        samples = [self._waiting.pop(group) for _ in range(count)]
        rows = self._rows.occupy(samples, shared, fresh, group.keys if self._prefix_cache else None)
        for row, sample in zip(rows.tolist(), samples, strict=True):
            if not sample.retractions:
                sample.cached_tokens = cached * self._limits.page_size
            prefill.admitted.append(Admission(row, sample, group.tokens, leader))
        return rows


def _reusable(group: Group) -> int:
    """How many of a group's tokens may come from the prefix cache. The last is always computed, for its logits."""
    unscored = group.first.prompt.unscored_from
    return len(group.tokens) - 1 if unscored is None else min(len(group.tokens) - 1, unscored)
