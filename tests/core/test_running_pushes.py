"""Pushes under running requests: each token names the version that produced it."""

import pytest
import torch
from harness import PATIENCE, PROMPT, A, B, assert_serves, in_flight, in_thread, queued, results, wait_until
from support import assert_matches, reference_logprobs

from weight_sync import WeightSync


@torch.no_grad()
def expected_logprobs(prompt, completion, old, keeps_kv):
    """A draws the first `old` tokens, and B the rest: from A's keys and values, or from its own."""
    before = reference_logprobs(A, prompt, completion)[:old]
    if old == len(completion):
        return before
    if not keeps_kv:
        return torch.cat([before, reference_logprobs(B, prompt, completion)[old:]])
    ids, computed = torch.tensor([prompt + completion]), len(prompt) + old - 1
    _, cache = A(ids[:, :computed], use_cache=True, return_dict=False)
    # By position, because the releases of transformers name the cache differently.
    after = B(ids[:, computed:-1], None, None, cache).logits[0].log_softmax(-1)
    return torch.cat([before, after[range(len(after)), completion[old:]]])


@pytest.mark.parametrize(
    ("paused", "mode"),
    [(False, "wait"), *((paused, mode) for paused in (False, True) for mode in ("abort", "retract", "in_place"))],
)
def test_a_push_under_32_requests(make_engine, paused, mode):
    engine = make_engine(A)
    calls, _ = in_flight(engine, 32)
    if paused:
        engine.pause_generation(mode)
        WeightSync(B, engine).push()
        engine.continue_generation()
    else:
        WeightSync(B, engine).push(in_flight=mode)

    for batch in results(calls):
        [prompt], [completion], [versions] = batch.prompt_ids, batch.completion_ids, batch.weight_versions
        old = versions.count(0)
        assert old == 24 if mode == "wait" else 0 < old < 24
        assert versions == [0] * old + [1] * (0 if mode == "abort" else 24 - old)
        assert batch.finish_reasons == ["abort" if mode == "abort" else "length"]
        expected = expected_logprobs(prompt, completion, old, keeps_kv=mode == "in_place")
        torch.testing.assert_close(torch.tensor(batch.logprobs[0]), expected, rtol=0, atol=1e-4)
    # What those samples leave behind was partly computed by A, and must serve nobody.
    assert_matches(B, engine.rollout([prompt + completion], max_new_tokens=4, seed=0))


def test_requests_that_arrive_while_a_push_waits_get_the_new_weights(make_engine):
    engine = make_engine(A)
    calls, gate = in_flight(engine, manual=True)
    push = in_thread(WeightSync(B, engine).push)
    wait_until(gate.is_wanted)
    late = queued(engine, engine.rollout, [PROMPT], max_new_tokens=4)
    gate.open()
    assert push.result(PATIENCE) == 1
    assert_matches(B, late.result(PATIENCE))
    for batch in results(calls):
        assert_matches(A, batch)


def test_requests_behind_a_waiting_push_can_be_aborted(make_engine):
    engine = make_engine(A)
    calls, gate = in_flight(engine, manual=True)
    push = in_thread(WeightSync(B, engine).push)
    wait_until(gate.is_wanted)
    late = queued(engine, engine.rollout, [PROMPT])
    abort = in_thread(engine.abort_request, abort_all=True)
    wait_until(lambda: engine._backend.loop._exclusive_waiters)
    gate.open()
    results([abort, push])
    assert [batch.finish_reasons for batch in results([*calls, late])] == [["abort"]] * 3
    assert_serves(engine, B)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_prompt_that_is_partly_computed_starts_again(make_engine, mode):
    engine = make_engine(A, chunked_prefill_size=16)
    runner, pushes = engine._backend.loop.replicas[0].runner, []

    def launch_with_a_push_waiting(*arguments):
        del runner.launch  # only the first chunk waits
        pushes.append(in_thread(WeightSync(B, engine).push, in_flight=mode))
        wait_until(lambda: engine._backend.loop._exclusive_waiters)
        return runner.launch(*arguments)

    runner.launch = launch_with_a_push_waiting
    [scores] = engine.logprobs([PROMPT[:1]], [PROMPT[1:]])
    assert results(pushes) == [1]
    assert engine.stats()["prefilled_tokens"] == 16 + len(PROMPT)
    torch.testing.assert_close(torch.tensor(scores), reference_logprobs(B, PROMPT[:1], PROMPT[1:]), rtol=0, atol=1e-4)
