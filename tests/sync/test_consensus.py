"""How ranks agree, with a thread for each rank and torch's own stores."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from weight_sync.consensus import RankConsensus

COUNT = 3


def tcp_stores():
    """The first holds the data, as rank 0's does when there is no torchrun."""
    host = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    return [host, *(dist.TCPStore("127.0.0.1", host.port, timeout=timedelta(seconds=5)) for _ in range(COUNT - 1))]


@pytest.fixture(params=["tcp", "file"])
def stores(request, tmp_path):
    return tcp_stores() if request.param == "tcp" else [dist.FileStore(str(tmp_path / "store")) for _ in range(COUNT)]


def run(stores, work, seconds=10, present=range(COUNT)):
    """What each rank returned or raised."""
    with ThreadPoolExecutor(COUNT) as pool:
        futures = [pool.submit(lambda r: work(RankConsensus(stores[r], r, COUNT, seconds)), rank) for rank in present]
    return [future.exception() or future.result() for future in futures]


def roll_call(ranks):
    return [ranks.agree(lambda: ranks.rank + first, list) for first in (0, 10)]  # noqa: B023


def assert_in_step(stores):
    assert run(stores, roll_call) == [[[0, 1, 2], [10, 11, 12]]] * COUNT


def fail(error):
    raise error


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize(("kind", "others"), [(ValueError,) * 2, (ConnectionError,) * 2, (KeyError, RuntimeError)])
def test_one_ranks_error_is_raised_by_all(stores, culprit, kind, others):
    errors = run(stores, lambda ranks: ranks.agree(lambda: ranks.rank == culprit and fail(kind("oh")), list))
    assert type(errors.pop(culprit)) is kind
    assert all(type(error) is others and f"rank {culprit}: " in str(error) for error in errors)
    assert_in_step(stores)


def test_a_failure_to_combine_is_raised_by_all(stores):
    errors = run(stores, lambda ranks: ranks.agree(list, lambda _: fail(ValueError("oh"))))
    assert [*map(repr, errors)] == ["ValueError('oh')"] * COUNT
    assert_in_step(stores)


@pytest.mark.parametrize("absent", [0, 2])
def test_ranks_meet_again_after_one_was_absent(stores, absent):
    for _ in range(2):
        errors = run(stores, roll_call, 0.1, {0, 1, 2} - {absent})
        assert [*map(type, errors)] == [TimeoutError] * 2
        assert_in_step(stores)


def test_a_ranks_own_error_is_not_hidden_by_a_timeout(stores):
    [error] = run(stores, lambda ranks: ranks.agree(lambda: fail(ValueError()), list), 0.05, [1])
    assert type(error) is ValueError


@pytest.mark.parametrize("slow", [0, 2])
def test_a_rank_that_was_given_up_on_hears_of_it_at_once(stores, slow):
    def work(ranks):
        ranks.agree(list, list)
        ranks._seconds = 1000 if ranks.rank == slow else 0.05
        while ranks.rank == slow and ranks._current_round() == 1:
            time.sleep(0.01)
        ranks.agree(list, list)

    assert [*map(type, run(stores, work))] == [TimeoutError] * COUNT
    assert_in_step(stores)


def test_a_rank_that_left_half_way_and_began_again_is_noticed(stores):
    def work(ranks):
        ranks.agree(list, list)
        (RankConsensus(stores[1], 1, COUNT, 10) if ranks.rank == 1 else ranks).agree(list, list)

    assert all("different pushes" in str(error) for error in run(stores, work))
    assert_in_step(stores)


def test_an_interrupted_rank_leaves_no_report_behind(stores, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("weight_sync.consensus._poll", lambda *_: fail(KeyboardInterrupt()))
        assert [*map(type, run(stores, roll_call, present=[1]))] == [KeyboardInterrupt]
    assert [*map(type, run(stores, roll_call, 0.1, [0, 2]))] == [TimeoutError] * 2
    assert_in_step(stores)


def test_rank_0_may_take_the_store_down_as_soon_as_it_is_through():
    stores = tcp_stores()

    def work(ranks):
        if ranks.rank == 0:
            time.sleep(0.5)  # by when the others look only now and then
        result = ranks.agree(lambda: 1, sum)
        if ranks.rank == 0:
            stores[0] = ranks._store = None
        return result

    assert run(stores, work) == [COUNT] * COUNT
    assert [*map(type, run(stores, roll_call, present=[1]))] == [ConnectionError]
