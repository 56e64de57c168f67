"""Whatever arrives and whatever interrupts it, each sample ends once, as it would have alone.

The simulated device checks every read of the cache, and the host audits the pages after every step.
"""

import random
from collections import Counter

import pytest
from simulation import Host, alone, new_request, prefixes, tokens

WINDOWS = [None, None, None, 1, 7]  # one run with each
OPTIONS = [{}, {}, {}, {"stop": ("stop",)}, {"regex": "."}, {"top_logprobs_num": 1}, {"presence_penalty": 1.0}]


class Traffic:
    def __init__(self, seed, pool, **settings):
        self.random = chance = random.Random(seed)
        page_size = chance.choice([1, 2, 4, 8])
        longest = 64 // page_size
        # A starved pool cannot hold the longest samples even when they are alone.
        pages = {"starved": longest // 2, "tight": longest, "growing": 100 * longest}[pool]
        self.host = Host(
            rows=64 if "speculation" in settings else chance.choice([2, 5, 16]),
            page_size=page_size,
            chunk=chance.choice([3, 16, 64]),
            pages=pages,
            spare=chance.choice([0, 4, pages]),
            cache=chance.random() < 0.85,
            **settings,
        )
        self.requests, self.reports, self.aborted = [], {}, set()
        self.histories = [tokens(30, seed)]

    def run(self):
        host = self.host
        moves = {
            host.step: 150,
            self.arrive: 9,
            self.arrive_to_be_scored: 2,
            self.abort: 2,
            host.retract: 1,
            host.change_weights: 2,
            host.release: 0.5,
            host.scheduler.flush_cache: 0.5,
        }
        for move in self.random.choices(list(moves), list(moves.values()), k=300):
            move()
        host.finish()

    def prompt(self):
        """New tokens, an earlier prompt again, or part of an earlier conversation with something added."""
        chance = self.random
        history = chance.choice(self.histories)
        fresh = tokens(chance.randint(1, 12), chance.random())
        return chance.choice([fresh, history, history[: chance.randint(1, len(history))] + fresh])[:40]

    def arrive(self):
        chance = self.random
        prompts = [self.prompt() for _ in range(chance.randint(1, 2))]
        request = new_request(
            *prompts,
            max_new_tokens=[chance.choice([0, 1, 5, 13, 24, 24]) for _ in range(chance.choice([1, 1, 3, 6]))],
            seed=chance.randrange(4),
            stops=(stops := chance.random() < 0.5),
            min_new_tokens=chance.choice([0, 0, 6]) * stops,
            scored_from=chance.randrange(min(map(len, prompts))) if chance.random() < 0.2 else None,
            **chance.choice(OPTIONS),
        )
        if chance.random() < 0.2:
            request.listener = self.reports.setdefault(request, []).append
            request.paced = chance.random() < 0.5
        self.histories += [*prompts, prompts[0] + alone(request.samples[0])[0]]
        self.requests.append(request)
        self.host.scheduler.add(request)

    def arrive_to_be_scored(self):
        """Completions of one prompt, some of which go on."""
        chance, prompt = self.random, self.prompt()
        completions = [tokens(chance.randint(0, 12), chance.random()) for _ in range(chance.randint(2, 6))]
        wholes = [prompt + completion for completion in completions]
        request = new_request(*wholes, max_new_tokens=chance.choice([0, 0, 9]), scored_from=len(prompt) - 1)
        self.histories.append(wholes[-1])
        self.requests.append(request)
        self.host.scheduler.add(request)

    def abort(self):
        unfinished = [sample for request in self.requests for sample in request.samples if sample.finish is None]
        chosen = {sample for sample in unfinished if self.random.random() < 0.3}
        self.aborted |= chosen
        self.host.scheduler.abort(list(chosen))

    def check(self, request):
        assert request.finished == len(request.samples)
        if (error := request.future.exception(timeout=0)) is not None:
            longest = max(len(sample.prompt.ids) + len(sample.ids) for sample in request.samples)
            assert isinstance(error, MemoryError)
            assert longest > self.host.store.limit * self.host.limits.page_size, "refused, although it fits"
        for sample in request.samples:
            ids, reason = alone(sample)
            if sample.finish.reason == "abort":
                assert error or sample in self.aborted
                assert sample.ids == ids[: len(sample.ids)]
            else:
                assert sample not in self.aborted
                assert (sample.ids, sample.finish.reason) == (ids, reason)
                check_scores(sample.prompt)
            spans = sample.version_spans(len(sample.ids))
            assert [version for version, start, end in spans for _ in range(start, end)] == sample.logprobs
            if sample.prompt.params.top_logprobs_num:
                assert sample.details == sample.ids
            if request.listener and not error:
                reports = [report for report in self.reports[request] if report.sample is sample]
                assert [report.finish for report in reports] == [None] * (len(reports) - 1) + [sample.finish]
                counts = [report.tokens for report in reports[:-1]]
                assert counts == (sorted(set(counts)) if request.paced else list(range(1, len(reports))))
                assert reports[-1].tokens == len(sample.ids)


def check_scores(prompt):
    if prompt.scores is not None:
        scored = prompt.scores.details
        assert [prefix for prefix, _ in scored] == prefixes(prompt.ids.tolist())[prompt.scores.start : -1]
        assert len({version for _, version in scored}) <= 1, "a prompt was scored by two versions"


@pytest.mark.parametrize("pool", ["starved", "tight", "growing"])
@pytest.mark.parametrize(("lead", "num_decode_steps"), [(0, 1), (0, 4), (1, 1), (1, 2), (1, 4), (2, 3)])
def test_every_sample_ends_as_it_would_alone(lead, num_decode_steps, pool):
    seen = Counter()
    for run, window in enumerate(WINDOWS):
        traffic = Traffic(
            f"{run} {lead} {num_decode_steps} {pool}", pool, lead=lead, num_decode_steps=num_decode_steps, window=window
        )
        traffic.run()
        for request in traffic.requests:
            traffic.check(request)
        samples, plans = [sample for request in traffic.requests for sample in request.samples], traffic.host.plans
        seen.update(
            vars(traffic.host.scheduler.counters),
            forks=sum(admission.leader is not None for plan in plans for admission in plan.admitted),
            repeated=sum(plan.num_decode_steps > 1 for plan in plans),
            aborts=len(traffic.aborted),
            retractions=sum(sample.retractions for sample in samples),
            mixed=sum(len(set(sample.logprobs)) > 1 for sample in samples),
            refusals=sum(request.future.exception() is not None for request in traffic.requests),
        )
    assert all(seen[event] for event in ("cached_tokens", "forks", "aborts", "retractions", "mixed"))
    assert bool(seen["repeated"]) == (num_decode_steps > 1)
    assert bool(seen["refusals"]) == (pool == "starved")
    assert bool(seen["preemptions"]) == (pool != "growing")


@pytest.mark.parametrize("pool", ["tight", "growing"])
@pytest.mark.parametrize("speculation", ["on", "auto"])
@pytest.mark.parametrize(("lead", "num_decode_steps"), [(0, 1), (1, 1), (1, 4), (2, 3)])
def test_and_with_drafts(lead, num_decode_steps, speculation, pool, monkeypatch):
    monkeypatch.setattr("rollout.scheduler.speculation._OPENING", 0)
    accepted = 0
    for run, window in enumerate(WINDOWS):
        traffic = Traffic(
            f"{run} {lead} {pool}",
            pool,
            lead=lead,
            num_decode_steps=num_decode_steps,
            window=window,
            speculation=speculation,
        )
        traffic.run()
        for request in traffic.requests:
            traffic.check(request)
        accepted += traffic.host.scheduler.counters.accepted_tokens
    assert accepted


@pytest.mark.parametrize("pool", ["tight", "growing"])
@pytest.mark.parametrize(("lead", "num_decode_steps"), [(0, 1), (1, 4), (2, 3)])
def test_recurrent_states_are_those_of_each_rows_own_tokens(lead, num_decode_steps, pool):
    seen = Counter()
    for slots in (1, 2, 5, 12, 40, 1000):
        settings = {"lead": lead, "num_decode_steps": num_decode_steps, "slots": slots}
        traffic = Traffic(f"{settings} {pool}", pool, **settings)
        traffic.run()
        for request in traffic.requests:
            traffic.check(request)
        plans = [plan.states for plan in traffic.host.plans if plan.states is not None]
        seen.update(restores=sum(len(plan.restores) for plan in plans), forks=sum(len(plan.forks) for plan in plans))
    assert seen["restores"] > 5 < seen["forks"]


@pytest.mark.parametrize("pool", ["tight", "growing"])
@pytest.mark.parametrize(("lead", "num_decode_steps", "speculation"), [(0, 1, "off"), (1, 4, "off"), (2, 3, "on")])
def test_layers_with_a_window_have_pages_of_their_own(lead, num_decode_steps, speculation, pool):
    seen = Counter()
    for window, pages in ((1, 64), (3, 64), (8, 70), (9, 1000), (20, 1000)):
        settings = {"lead": lead, "num_decode_steps": num_decode_steps, "window": window, "window_pages": pages}
        traffic = Traffic(f"{settings} {pool}", pool, speculation=speculation, **settings)
        traffic.run()
        for request in traffic.requests:
            traffic.check(request)
        plans = [plan.windows for plan in traffic.host.plans]
        seen.update(vars(traffic.host.scheduler.counters), parted=sum(len(plan.parted) for plan in plans))
    assert seen["cached_tokens"] > 0 < seen["parted"]
