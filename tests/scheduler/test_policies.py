"""What the scheduler saves, and whom it serves first."""

import pytest
from simulation import Host, assert_as_if_alone, new_request, tokens


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("length", [3, 16, 18])
def test_a_group_and_equal_prompts_prefill_once_and_share_pages(length, cache):
    host = Host(cache=cache, chunk=8)
    requests = [host.add(tokens(length), n=3, seed=seed) for seed in (0, 10)]
    while host.scheduler.waiting:
        host.step()
    assert host.scheduler.pool.held == length // 4 + 6 * bool(length % 4)
    host.finish()
    assert host.scheduler.counters.prefilled_tokens == length
    for request in requests:
        assert_as_if_alone(request)


def test_siblings_stay_adjacent_although_their_prompts_arrive_interleaved():
    host = Host(chunk=8)
    host.add(tokens(9), tokens(9, seed=1), tokens(9), tokens(9, seed=1), n=2)
    while host.scheduler.waiting:
        host.step()
    plan = host.plans[-1]
    first_pages = plan.page_table[plan.draw_rows, 0].tolist()
    assert first_pages == [first_pages[0]] * 4 + [first_pages[-1]] * 4
    assert first_pages[0] != first_pages[-1]


def test_the_next_turn_of_a_conversation_reuses_what_was_generated():
    host = Host()
    [first] = host.add(tokens(10), max_new_tokens=15).samples
    host.finish()
    second = host.add(tokens(10) + first.ids + tokens(3))
    host.finish()
    assert second.samples[0].cached_tokens == 24  # the last drawn token was never computed
    assert_as_if_alone(second)


def test_a_long_prompt_does_not_hold_up_running_samples():
    host = Host(chunk=4, lead=0)
    [running] = host.add(tokens(2), max_new_tokens=30).samples
    host.step()
    host.add(tokens(40))
    host.finish()
    assert [(plan.decoding, plan.counts.tolist()) for plan in host.plans[1:11]] == [(1, [1, 4])] * 10
    assert running.retractions == 0


def test_the_youngest_is_preempted_and_comes_back_before_newer_requests():
    host = Host(rows=2, pages=10)
    request = host.add(tokens(4), tokens(4, seed=1), tokens(4, seed=2), max_new_tokens=30)
    host.finish()
    oldest, second, third = request.samples
    admitted = [admission.sample for plan in host.plans for admission in plan.admitted]
    assert admitted[:4] == [oldest, second, second, third]
    assert oldest.retractions == 0
    assert_as_if_alone(request)


def test_eviction_takes_the_ends_of_the_least_recently_used_prompts():
    host = Host(pages=10)
    for seed in (0, 1, 0, 2):
        host.add(tokens(17 if seed < 2 else 13, seed), max_new_tokens=1)
        host.finish()
    cached = []
    for seed in (0, 1):
        [sample] = host.add(tokens(17, seed), max_new_tokens=1).samples
        host.finish()
        cached.append(sample.cached_tokens)
    assert cached == [16, 8]


def test_the_pool_does_not_grow_for_cached_pages_beyond_the_spare_ones():
    host = Host(spare=6)
    for seed in range(30):
        host.add(tokens(16, seed), max_new_tokens=1)
        host.finish()
    assert 6 <= host.store.pages <= 6 + 4


@pytest.mark.parametrize("num_decode_steps", [1, 4])
def test_a_window_lets_a_sample_outgrow_the_pool(num_decode_steps):
    host = Host(window=6, pages=4, num_decode_steps=num_decode_steps)
    request = host.add(tokens(3), max_new_tokens=60)
    host.finish()
    assert host.scheduler.counters.preemptions == 0
    assert_as_if_alone(request)


def test_a_sample_that_cannot_fit_fails_only_its_own_request():
    host = Host(pages=4)
    before, too_long, after = (host.add(tokens(length, seed=length)) for length in (5, 17, 6))
    host.finish()
    with pytest.raises(MemoryError, match="5"):
        too_long.future.result(timeout=0)
    assert_as_if_alone(before)
    assert_as_if_alone(after)


@pytest.mark.parametrize("lead", [0, 1, 2])
def test_a_group_outlives_a_leader_that_is_aborted_during_its_prefill(lead):
    host = Host(chunk=8, lead=lead)
    leader, *others = host.add(tokens(40), n=3, scored_from=2).samples
    for _ in range(3):
        host.step()
    host.scheduler.abort([leader])
    host.finish()
    assert [sample.finish.reason for sample in (leader, *others)] == ["abort", "length", "length"]
    assert len(leader.prompt.scores.details) == 37


def test_a_sibling_that_arrives_later_decodes_beside_its_group():
    host = Host(chunk=32, lead=0)
    for seed in (0, 1, 0):
        host.add(tokens(9, seed=seed), max_new_tokens=40)
        host.step()
        host.step()
    host.step()
    plan = host.plans[-1]
    first, second, third = plan.page_table[plan.rows, 0].tolist()
    assert first == second != third


def test_a_full_engine_refills_its_rows_in_batches():
    host = Host(rows=64, chunk=256)
    requests = [host.add(tokens(3, seed=seed), max_new_tokens=10 + seed * 7 % 50) for seed in range(320)]
    host.finish()
    *refills, _ = [len(plan.admitted) for plan in host.plans if plan.admitted]
    assert min(refills) >= 7
    for request in requests:
        assert_as_if_alone(request)


def test_an_episodes_next_turn_decodes_beside_the_others_of_its_prompt():
    host = Host()
    first = host.add(tokens(16), max_new_tokens=[9, 40])
    host.add(tokens(16, seed=1), max_new_tokens=40)
    while first.samples[0].finish is None:
        host.step()
    turn = host.add(tokens(16) + first.samples[0].ids + tokens(5, seed=2), max_new_tokens=20)
    for _ in range(6):
        host.step()
    plan = host.plans[-1]
    assert [plan.sample(row) for row in plan.rows[:2]] == [first.samples[1], turn.samples[0]]
    assert turn.samples[0].cached_tokens > 16


def test_the_cache_grows_until_waiting_episodes_keep_their_pages():
    host, episodes, missed = Host(spare=6), [tokens(16, seed) for seed in range(6)], []
    for _ in range(6):
        missed.append(0)
        for ids in episodes:
            [sample] = host.add(ids, max_new_tokens=1).samples
            host.finish()
            missed[-1] += sample.cached_tokens < len(ids) - 4
            ids += tokens(4, seed=9)
    assert missed[1] == 6
    assert missed[-1] == 0
    assert host.store.spare_pages <= 96


@pytest.mark.parametrize("scored_from", [0, 15])
def test_the_cache_does_not_grow_for_pages_that_a_score_could_not_have_used(scored_from):
    host = Host(spare=6)
    for seed in range(10):
        host.add(tokens(16, seed), max_new_tokens=1)
        host.finish()
        host.add(tokens(16, seed) + tokens(6), max_new_tokens=0, scored_from=scored_from)
        host.finish()
    assert host.store.spare_pages == 6


def test_many_streams_share_a_budget_of_chunks(monkeypatch):
    monkeypatch.setattr("rollout.scheduler.streams._CHUNKS_PER_SECOND", 0)
    host, reports = Host(), []
    request = new_request(tokens(4), n=8, max_new_tokens=40)
    request.listener, request.paced = reports.append, True
    host.scheduler.add(request)
    host.finish()
    for sample in request.samples:
        counts = [report.tokens for report in reports if report.sample is sample]
        assert (counts[0], counts[-1]) == (1, 40)
        assert 8 < len(counts) < 14


@pytest.mark.parametrize("length", [9, 12, 13])
@pytest.mark.parametrize("pools", [{}, {"cache": False}, {"slots": 20}, {"window": 5, "window_pages": 100}], ids=str)
def test_scoring_computes_a_prompt_once_and_its_last_token_for_each_sample(length, pools):
    host, sizes = Host(rows=16, **pools), [7, 1, 12, 4]
    prompts = [tokens(length, seed) for seed in range(3)]
    wholes = [prompt + tokens(size, size) for prompt in prompts for size in sizes]
    request = host.add(*wholes, max_new_tokens=0, scored_from=length - 1)
    host.finish()
    assert [len(sample.prompt.scores.details) for sample in request.samples] == 3 * sizes
    assert host.scheduler.counters.prefilled_tokens == 3 * (length - 1 + sum(sizes) + len(sizes))


def test_scoring_takes_pages_only_a_few_steps_ahead():
    host, most = Host(rows=64, chunk=8, page_size=2), 0
    host.add(*([3, 4, *tokens(20, seed)] for seed in range(60)), max_new_tokens=0, scored_from=1)
    while not host.scheduler.idle:
        host.step()
        most = max(most, host.scheduler.running)
    assert 1 < most <= 4
