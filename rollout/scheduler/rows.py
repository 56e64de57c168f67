"""The host's table of running samples. Each column is an array, so a step costs no Python per row."""

from __future__ import annotations

import heapq
import itertools

import numpy as np
from numpy.typing import NDArray

from rollout.common.request import Ints, Needs, Sample
from rollout.common.step import RECENT, BatchLimits
from rollout.scheduler.pages import PagePool
from rollout.scheduler.prefix import page_keys
from rollout.scheduler.windows import WindowPages


class Rows:
    def __init__(self, limits: BatchLimits, pool: PagePool, windows: WindowPages | None) -> None:
        self._pool, self._windows = pool, windows
        self._page_size = limits.page_size
        self._free = list(range(limits.rows))
        self.samples: list[Sample | None] = [None] * limits.rows
        self.row_of: dict[Sample, int] = {}
        # The keys of a row's first pages; None if its pages may not enter the prefix cache.
        self.keys: list[list[bytes] | None] = [None] * limits.rows

        self.open = np.zeros(limits.rows, bool)  # its sample still takes tokens
        self.needs = np.zeros(limits.rows, np.int32)
        self.watched: set[int] = set()  # the rows with stop strings or streams
        self.paced = np.zeros(limits.rows, bool)  # it is streamed, in chunks of any size
        self.reported = np.zeros(limits.rows, np.int32)  # the tokens of such a row that its stream has
        self._stop_classes = np.zeros(0, np.uint64)  # as in `StopFilter`
        self._wanted_classes = np.zeros(limits.rows, np.uint64)
        self.adapter = np.zeros(limits.rows, np.int32)
        self.computed = np.zeros(limits.rows, np.int32)  # tokens whose keys and values are written or planned, at least
        self.final = np.zeros(limits.rows, np.int32)  # `computed` once the last allowed token is drawn
        self.min_length = np.zeros(limits.rows, np.int32)
        self.drawn = np.zeros(limits.rows, np.int32)  # completion tokens that have reached the host
        self.admission_order = np.zeros(limits.rows, np.int64)
        self._admissions = itertools.count()
        self.last_step = np.zeros(limits.rows, np.int64)  # the latest step that names the row

        # A row holds pages[row, first_page:end_page]. Earlier ones have left the attention window.
        self.pages = np.zeros((limits.rows, limits.row_pages), np.int32)
        self.first_page = np.zeros(limits.rows, np.int32)
        self.end_page = np.zeros(limits.rows, np.int32)

        self._tokens = np.zeros((limits.rows, 0), np.int32)  # [rows, longest completion so far]
        self._logprobs = np.zeros((limits.rows, 0), np.float32)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def occupied(self) -> int:
        return len(self.samples) - len(self._free)

    def sample(self, row: int) -> Sample:
        sample = self.samples[row]
        assert sample is not None
        return sample

    def occupy(self, samples: list[Sample], shared: Ints, fresh: int, keys: list[bytes] | None) -> Ints:
        """Give each sample a row, with the `shared` pages (already held for it) and `fresh` new ones."""
        rows, end = [heapq.heappop(self._free) for _ in samples], len(shared) + fresh
        own = self._pool.take(len(rows) * fresh) if fresh else []
        # Cell by cell: for the few rows of a group, that is faster than NumPy's indexing by arrays.
        for index, (row, sample) in enumerate(zip(rows, samples, strict=True)):
            prompt, length = sample.prompt, len(sample.prompt.ids)
            self.samples[row], self.keys[row], self.open[row] = sample, keys, True
            self.row_of[sample] = row
            self.needs[row] = prompt.needs
            if sample.stop_text is not None or sample.request.listener is not None:
                self._watch(row, sample)
            self.adapter[row] = prompt.adapter_number
            self.final[row] = length + sample.max_new_tokens - 1
            self.min_length[row] = length + prompt.params.min_new_tokens
            self.drawn[row], self.admission_order[row] = len(sample.ids), next(self._admissions)
            self.computed[row], self.end_page[row] = len(shared) * self._page_size, end
            self.pages[row, : len(shared)] = shared
            if fresh:
                self.pages[row, len(shared) : end] = own[index * fresh : (index + 1) * fresh]
        return np.array(rows, np.int32)

    def _watch(self, row: int, sample: Sample) -> None:
        stops, request = sample.stop_text, sample.request
        self.watched.add(row)
        self.paced[row], self.reported[row] = request.paced, len(sample.ids)
        if stops is not None and stops.filter is not None:
            self._stop_classes, self._wanted_classes[row] = stops.filter
        if (stops is not None and stops.filter is None) or (request.listener is not None and not request.paced):
            self.needs[row] |= Needs.HOST_CHECK.value

    def needs_at(self, rows: Ints, lengths: Ints) -> Ints:
        """What the rows need for the draw that follows so many tokens."""
        long_enough = lengths >= self.min_length[rows]
        return self.needs[rows] & ~(long_enough * np.int32(Needs.MIN_LENGTH.value))

    def may_stop(self, rows: Ints, tokens: Ints, counts: Ints) -> NDArray[np.bool_]:
        """Whether any of each row's new tokens could complete a stop string. The arguments are those of `append`."""
        wanted = self._wanted_classes[rows, None]
        if not wanted.any():
            return np.zeros(len(rows), bool)
        passed = self._stop_classes.take(tokens, mode="clip") & wanted > 0
        return np.asarray((passed & (np.arange(tokens.shape[1]) < counts[:, None])).any(1))

    def vacate(self, row: int) -> None:
        """The only place where a row and its pages are given up. No step in flight may name the row."""
        self._pool.release(self.held(row))
        if self._windows is not None:
            self._windows.vacate(row)
        del self.row_of[self.sample(row)]
        if row in self.watched:
            self.watched.remove(row)
            self.paced[row], self._wanted_classes[row] = False, 0
        self.samples[row] = self.keys[row] = None
        self.first_page[row] = self.end_page[row] = 0
        heapq.heappush(self._free, row)

    def held(self, row: int) -> Ints:
        return self.pages[row, self.first_page[row] : self.end_page[row]]

    def beside_kin(self, order: Ints, rows: Ints, pages: int) -> Ints:
        """`order` with `rows` put after the last row that has the most of their first `pages` pages, if any has one.

        An episode's next turn thus rejoins the others of its prompt, and attention reads that prompt once.
        """
        at = len(order)
        kin = np.flatnonzero(self.pages[order, 0] == self.pages[rows[0], 0]) if pages else order[:0]
        if len(kin):
            same = self.pages[order[kin], :pages] == self.pages[rows[0], :pages]
            common = np.minimum(same.cumprod(1).sum(1), self.end_page[order[kin]])
            at = int(kin[common == common.max()][-1]) + 1
        return np.concatenate([order[:at], rows, order[at:]])

    def add_page(self, rows: Ints) -> None:
        self.pages[rows, self.end_page[rows]] = self._pool.take(len(rows))
        if self._windows is not None:
            self._windows.add_page(rows, self.end_page[rows])
        self.end_page[rows] += 1

    def slide(self, rows: Ints, window: int) -> None:
        """Give back the pages that no later token of these rows attends to."""
        first = (self.computed[rows] - window + 1) // self._page_size
        moved = first > self.first_page[rows]
        for row, page in zip(rows[moved].tolist(), first[moved].tolist(), strict=True):
            self._pool.release(self.pages[row, self.first_page[row] : page])
            self.first_page[row] = page

    def publish(self, row: int, tokens: Ints, since: int = 0) -> None:
        """Offer to the prefix cache the full pages of `tokens`, from page `since` on."""
        known = self.keys[row]
        end = len(tokens) // self._page_size
        if known is not None and since < end:
            keys = page_keys(tokens, self._page_size, self.sample(row).prompt.extra_hash_keys, known)
            for index in range(max(since, int(self.first_page[row])), end):
                self._pool.index.add(keys[index], int(self.pages[row, index]))
            if self._windows is not None:
                self._windows.publish(row, keys, since, end)

    def append(self, rows: Ints, tokens: Ints, logprobs: NDArray[np.float32], counts: Ints) -> None:
        """Store drawn tokens: [S, K] each, of which `counts` [S] are valid."""
        drawn = self.drawn[rows]
        needed = int(drawn.max(initial=0)) + RECENT
        if needed > self._tokens.shape[1]:
            more = ((0, 0), (0, max(256, 2 * needed) - self._tokens.shape[1]))
            self._tokens, self._logprobs = np.pad(self._tokens, more), np.pad(self._logprobs, more)
        cells = rows[:, None], drawn[:, None] + np.arange(tokens.shape[1])
        self._tokens[cells], self._logprobs[cells] = tokens, logprobs
        self.drawn[rows] = drawn + counts

    def record(self, row: int, but: int = 0) -> tuple[list[int], list[float]]:
        """Bring the row's sample up to date, but for so many of the newest tokens. Returns those, with logprobs."""
        sample = self.sample(row)
        span = slice(len(sample.ids), self.drawn[row])
        tokens, logprobs = self._tokens[row, span].tolist(), self._logprobs[row, span].tolist()
        older = len(tokens) - but
        sample.ids += tokens[:older]
        sample.logprobs += logprobs[:older]
        return tokens[older:], logprobs[older:]

    def audit(self) -> None:
        taken = [row for row, sample in enumerate(self.samples) if sample is not None]
        assert sorted([*taken, *self._free]) == list(range(len(self.samples))), "a row has leaked"
        self._pool.audit(np.concatenate([np.zeros(0, np.int32), *map(self.held, taken)]))
        if self._windows is not None:
            self._windows.audit()
