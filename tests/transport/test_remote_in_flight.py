"""Pushes to a server under running requests: each token names the version that produced it."""

import asyncio
import time

import pytest
import torch
from served import PATIENCE
from serving import until
from support import assert_matches, random_prompts, reference_logprobs

from weight_sync import WeightSync
from weight_sync.deadline import spawn

TOKENS = 28  # which take twelve seconds while they linger


@torch.no_grad()
def expected_logprobs(a, b, prompt, completion, old, keeps_kv):
    """A draws the first `old` tokens, and B the rest: from A's keys and values, or from its own."""
    before = reference_logprobs(a, prompt, completion)[:old]
    if old == len(completion):
        return before
    if not keeps_kv:
        return torch.cat([before, reference_logprobs(b, prompt, completion)[old:]])
    ids, computed = torch.tensor([prompt + completion]), len(prompt) + old - 1
    _, cache = a(ids[:, :computed], use_cache=True, return_dict=False)
    after = b(ids[:, computed:-1], None, None, cache).logits[0].log_softmax(-1)
    return torch.cat([before, after[range(len(after)), completion[old:]]])


def start_32(client, flag):
    """A future of their results, once all have drawn some tokens and are slow."""
    options = {"custom_logit_processor": "linger", "custom_params": {"flag": str(flag)}, "max_new_tokens": TOKENS}

    async def calls():
        prompts = random_prompts(*(14 + index % 5 for index in range(32)), seed=1)
        return await asyncio.gather(*(client.async_rollout([p], ignore_eos=True, seed=0, **options) for p in prompts))

    flag.touch()
    client.pause_generation("in_place")
    results = spawn(asyncio.run, calls())
    until(lambda: results.done() or client.stats()["waiting"] == 32)
    client.continue_generation()
    until(lambda: (results.done() and results.result()) or flag.with_name("slow").exists())
    return results


@pytest.mark.parametrize("transport", ["ipc", "nccl"])
@pytest.mark.parametrize(
    ("paused", "mode"),
    [(False, "wait"), *((paused, mode) for paused in (False, True) for mode in ("abort", "retract", "in_place"))],
)
def test_a_push_under_32_requests(second, saved, tmp_path, transport, paused, mode):
    (a, _), (b, _), flag = *saved, tmp_path / "flag"
    with WeightSync(b, second, transport) as sync:
        results = start_32(second, flag)
        if paused:
            second.pause_generation(mode)
        push = spawn(sync.push, None, "wait" if paused else mode)
        if mode == "wait":
            time.sleep(0.5)
            assert not push.done()
            flag.unlink()
        assert push.result(PATIENCE) == 1
        flag.unlink(missing_ok=True)
        second.continue_generation()

    for batch in results.result(PATIENCE):
        [prompt], [completion], [versions] = batch.prompt_ids, batch.completion_ids, batch.weight_versions
        old = versions.count(0)
        assert old == TOKENS if mode == "wait" else 0 < old < TOKENS
        assert versions == [0] * old + [1] * (0 if mode == "abort" else TOKENS - old)
        assert batch.finish_reasons == ["abort" if mode == "abort" else "length"]
        expected = expected_logprobs(a, b, prompt, completion, old, keeps_kv=mode == "in_place")
        torch.testing.assert_close(torch.tensor(batch.logprobs[0]), expected, rtol=0, atol=1e-4)
    # What those samples leave behind was partly computed by A, and must serve nobody.
    assert_matches(b, second.rollout([prompt + completion], max_new_tokens=4, seed=0))
