"""A stand-in for the device that knows what every page cell should hold, and a host loop to drive it."""

import random
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from rollout.common.request import Needs, Prompt, PromptLogprobs, Request, Sample, StopFilter
from rollout.common.sampling_params import SamplingParams
from rollout.common.step import FULL, RUNNING, STOPPED, BatchLimits, StepResult
from rollout.scheduler.scheduler import Scheduler

VOCAB = 12  # small, so that samples often agree for a while, and stop at uneven lengths
STOP, HOST_STOP = 0, 1  # the device knows of the first; the second stands for a stop string


def extend(prefix, token):
    return hash((prefix, token))


def prefixes(tokens):
    """For each position, a number that stands for all the tokens up to it."""
    return list(accumulate(tokens, extend, initial=0))[1:]


def next_token(seed, prefix, may_stop):
    token = hash((seed, prefix)) % VOCAB
    return token if may_stop or token != STOP else VOCAB - 1


def alone(sample):
    """The completion and finish reason that a sample gets with no scheduler at all."""
    ids, prefix = [], prefixes(sample.prompt.ids.tolist())[-1]
    while len(ids) < sample.max_new_tokens:
        ids.append(next_token(sample.seed, prefix, len(ids) >= sample.prompt.params.min_new_tokens))
        prefix = extend(prefix, ids[-1])
        if ids[-1] in sample.prompt.stop_ids or (sample.stop_text and ids[-1] == HOST_STOP):
            return ids, "stop"
    return ids, "length"


class CountingGrammar:
    taken = 0

    def advance(self, grammars, tokens):
        for grammar in grammars:
            grammar.taken += 1
        return {}


class StopOnHost:
    """For even seeds, its filter passes the stop and one other token."""

    settled = ""
    classes = np.isin(np.arange(VOCAB + 1), [HOST_STOP, 5]).astype(np.uint64)

    def __init__(self, seed):
        self.filter = None if seed % 2 else StopFilter(self.classes, 1)

    def skip(self, ids):
        assert HOST_STOP not in ids, "a stop was skipped"

    def accept(self, token, may_stop):
        return "stop" if token == HOST_STOP else None


def new_request(*prompts, n=1, max_new_tokens=8, seed=0, stops=False, scored_from=None, **options):
    request = Request()
    for ids in prompts:
        scores = None if scored_from is None else PromptLogprobs(scored_from)
        prompt = Prompt(np.array(ids, np.int32), SamplingParams(**options), (STOP,) * stops, scores=scores)
        for budget in max_new_tokens if isinstance(max_new_tokens, list) else [max_new_tokens] * n:
            index = len(request.samples)
            stop_text = StopOnHost(seed + index) if prompt.params.stop else None
            request.samples.append(Sample(request, index, prompt, budget, seed + index, stop_text=stop_text))
            request.samples[-1].grammar = CountingGrammar() if prompt.params.constraint else None
    return request


@dataclass
class Store:
    limit: int
    spare_pages: int
    pages: int = 0

    @property
    def max_pages(self):
        return self.limit

    def grow(self, pages):
        self.pages = max(self.pages, min(pages, self.limit))
        return self.pages

    def shrink(self):
        self.pages = 0

    def shortage(self, pages):
        return MemoryError(pages)


@dataclass
class DeviceRow:
    sample: Sample
    prefixes: list
    versions: list  # the weights that should have computed each position
    status: int = RUNNING
    pages: list = field(default_factory=list)
    window_pages: list = field(default_factory=list)
    slots: list = field(default_factory=list)


class Device:
    """Like the runner, it hears only of what a plan says has changed. A token's logprob is its weight version."""

    def __init__(self, page_size, window, store, state_store, window_store):
        self.state_store, self.window_store = state_store, window_store
        self.states = {}  # slot -> (prefix, the version of each token in it)
        self.page_size, self.window, self.store = page_size, window, store
        self.version = 0
        self.rows = {}
        self.cells = {}  # (whether of the window's own table, page, offset) -> (prefix, version)

    def run(self, plan):
        for row, sample, tokens, _ in plan.admitted:
            self.rows[row] = DeviceRow(sample, prefixes(tokens.tolist()), [self.version] * len(tokens))
        for row in plan.repaged.tolist():
            self.rows[row].pages = plan.page_table[row].tolist()
            self.rows[row].window_pages = plan.pages_of(windowed=True)[row].tolist()
        if plan.states is not None:
            for row, slots in zip(plan.states.rows.tolist(), plan.states.slots.tolist(), strict=True):
                assert max(slots) < self.state_store.pages, "the slot has no memory behind it"
                self.rows[row].slots = slots
            self._copy_states(plan.states.restores)
        shape = len(plan.draw_rows), plan.num_decode_steps * plan.width
        counts, status = np.zeros((2, shape[0]), np.int32)
        result = StepResult(np.full(shape, -1, np.int32), np.full(shape, np.nan, np.float32), counts, status)
        assert shape[1] == 1 or plan.decoding == len(plan.rows)
        for _ in range(plan.num_decode_steps):
            self._forward(plan, result)
            for own, copies in enumerate([plan.copies, plan.windows.copies if plan.windows else []]):
                for source, target, count in copies:
                    self.cells.update({(own, target, at): self.cells[own, source, at] for at in range(count)})
            self._copy_states(plan.states.forks if plan.states else [])
            for draw in range(shape[0]):
                self._draw(plan, draw, result)
                if plan.width > 1:
                    self._verify(plan, draw, result)
        return result

    def _copy_states(self, copies):
        sources, targets = {source for source, _ in copies}, [target for _, target in copies]
        assert len(set(targets) - sources) == len(targets), "the copies of one kernel would race"
        self.states.update({target: self.states[source] for source, target in copies})

    def _recur(self, row, start, end):
        own, *checkpoints = row.slots
        expected = row.prefixes[start - 1], row.versions[:start]
        assert not start or self.states[own] == expected, "a row goes on from the wrong state"
        for length in range(start + 1, end + 1):
            self.states[own] = row.prefixes[length - 1], row.versions[:length]
            if length % self.page_size == 0 and (slot := checkpoints[length // self.page_size - 1]) >= 0:
                self.states[slot] = self.states[own]

    def _verify(self, plan, draw, result):
        """Some draft tokens are right, and are as further steps. The others leave wrong keys and values behind."""
        row = self.rows[int(plan.draw_rows[draw])]
        right = hash(row.prefixes[-1]) % (plan.width + 2)
        for draft in range(plan.width - 1) if row.status == RUNNING else ():
            position = len(row.prefixes) - 1 + max(0, draft - right)
            if row.status != RUNNING or position >= len(row.sample.prompt.ids) + row.sample.max_new_tokens - 1:
                break
            self._write(row, position, row.prefixes[-1] if draft < right else None)
            if draft < right:
                row.versions[position] = self.version
                self._draw(plan, draw, result)

    def _cell(self, row, position, own):
        page = (row.window_pages if own else row.pages)[position // self.page_size]
        assert 0 <= page < (self.window_store if own else self.store).pages, "the page has no memory behind it"
        return own, page, position % self.page_size

    @property
    def _windows(self):
        """That of each page table."""
        return [self.window] if self.window_store is None else [None, self.window]

    def _write(self, row, position, prefix):
        for own in range(len(self._windows)):
            self.cells[self._cell(row, position, own)] = prefix, self.version

    def _forward(self, plan, result):
        spans = []
        for entry, index in enumerate(plan.rows.tolist()):
            row = self.rows[index]
            if row.status == RUNNING:
                # The device counts back from its own length, which may be ahead of what the host has seen.
                start = len(row.prefixes) - int(plan.lengths[entry] - plan.starts[entry])
                spans.append((row, start, start + int(plan.counts[entry])))
        # As in a layer: every entry writes, and then every entry reads.
        for row, start, end in spans:
            for position in range(start, end):
                row.versions[position] = self.version
                self._write(row, position, row.prefixes[position])
        for row, start, end in spans:
            for own, window in enumerate(self._windows):
                for position in range(0 if window is None else max(0, start - window + 1), end):
                    found, expected = (
                        self.cells.get(self._cell(row, position, own)),
                        (row.prefixes[position], row.versions[position]),
                    )
                    assert found == expected, "a read of the wrong keys and values"
            if self.state_store is not None:
                self._recur(row, start, end)
            self._score(row, start, end, result)

    def _score(self, row, start, end, result):
        if (scores := row.sample.prompt.scores) is not None:
            positions = range(max(start, scores.start + len(scores.details)), min(end, len(row.sample.prompt.ids) - 1))
            if positions:
                details = [(row.prefixes[position], self.version) for position in positions]
                result.scores.append((scores, positions[0] - scores.start, details))

    def _draw(self, plan, draw, result):
        row, needs = self.rows[int(plan.draw_rows[draw])], int(plan.draw_needs[draw])
        sample = row.sample
        drawn = len(row.prefixes) - len(sample.prompt.ids)
        if not sample.max_new_tokens:
            row.status = FULL
        if row.status == RUNNING:
            source = self.rows[int(plan.rows[plan.draw_entries[draw]])]
            assert source.prefixes[len(row.prefixes) - 1] == row.prefixes[-1], "a draw from another prompt's logits"
            if sample.prompt.needs & Needs.LOCKSTEP and sample.finish is None:
                assert drawn == (sample.grammar.taken if sample.grammar else len(sample.ids)), "the host is behind"
            token = next_token(sample.seed, row.prefixes[-1], may_stop=not needs & Needs.MIN_LENGTH)
            row.prefixes.append(extend(row.prefixes[-1], token))
            row.versions.append(None)
            cell = draw, result.counts[draw]
            result.tokens[cell], result.logprobs[cell] = token, self.version
            result.counts[draw] += 1
            if needs & Needs.DETAILS:
                result.details.append([(int(plan.draw_rows[draw]), token, 1)])
            full = drawn + 1 == sample.max_new_tokens
            row.status = STOPPED if token in sample.prompt.stop_ids else FULL if full else RUNNING
        result.status[draw] = row.status


class Host:
    """Plans up to `lead` steps beyond the one it waits for, and audits the books after every step."""

    def __init__(
        self,
        *,
        rows=8,
        page_size=4,
        chunk=64,
        pages=1000,
        spare=None,
        window=None,
        cache=True,
        lead=1,
        num_decode_steps=1,
        speculation="off",
        slots=None,
        window_pages=None,
    ):
        self.limits = BatchLimits(rows=rows, context=64, page_size=page_size, chunk=chunk)
        self.store = Store(pages, pages if spare is None else spare)
        self.state_store = None if slots is None else Store(slots, slots)
        self.window_store = None if window_pages is None else Store(window_pages, self.store.spare_pages)
        self.scheduler = Scheduler(
            self.limits,
            self.store,
            window=window,
            prefix_cache=cache,
            max_decode_steps=num_decode_steps,
            speculation=speculation,
            state_store=self.state_store,
            window_store=self.window_store,
        )
        self.device = Device(page_size, window, self.store, self.state_store, self.window_store)
        self.lead, self.in_flight, self.plans = lead, deque(), []

    def add(self, *prompts, **options):
        request = new_request(*prompts, **options)
        self.scheduler.add(request)
        return request

    def step(self):
        plan = self.scheduler.plan() if len(self.in_flight) <= self.lead else None
        if plan is not None:
            named = {row for earlier, _ in self.in_flight for row in (*earlier.rows, *earlier.draw_rows)}
            assert not named & {admission.row for admission in plan.admitted}, "a row was reused while in flight"
            assert plan.counts[plan.decoding :].sum() <= self.limits.chunk
            self.plans.append(plan)
            if plan.needs & Needs.LOCKSTEP:
                self.drain()
            self.in_flight.append((plan, self.device.run(plan)))
        elif self.in_flight:
            self.scheduler.commit(*self.in_flight.popleft())
        else:
            assert self.scheduler.idle, "there is work, but no plan"
        self.scheduler.audit()

    def drain(self):
        while self.in_flight:
            self.scheduler.commit(*self.in_flight.popleft())
            self.scheduler.audit()

    def finish(self):
        for _ in range(20_000):
            if self.scheduler.idle and not self.in_flight:
                assert self.scheduler.pool.held == 0
                assert self.state_store is None or self.scheduler.states.pool.held == 0
                assert self.window_store is None or self.scheduler.windows.pool.held == 0
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def retract(self):
        self.drain()
        self.scheduler.retract()

    def change_weights(self):
        self.drain()
        self.device.version += 1
        self.scheduler.change_weights(self.device.version)

    def release(self):
        self.retract()
        self.scheduler.forget_memory()
        for store in filter(None, (self.store, self.state_store, self.window_store)):
            store.shrink()
        self.device.states.clear()
        self.device.cells.clear()
        self.device.rows.clear()


def tokens(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(VOCAB) for _ in range(length)]


def assert_as_if_alone(request):
    assert request.future.result(timeout=0) is None
    for sample in request.samples:
        assert (sample.ids, sample.finish.reason) == alone(sample)
