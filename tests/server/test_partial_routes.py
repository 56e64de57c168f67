"""Groups as they finish and batches that go on, through a server, against an engine in this process."""

import asyncio
import dataclasses
import json
import math

import pytest
import serving
import torch
from plain_http import Http, altered, events, stopped
from support import random_prompts

from rollout import Rollouts

PROMPTS = random_prompts(20, 5, 9, vocab=250)
CALL = {"n": 2, "max_new_tokens": [[60, 4], [3, 6], [30, 35]], "seed": 4, "ignore_eos": True}


@pytest.fixture
def local(make_engine, saved):
    return make_engine(saved[0].folder, **serving.ENGINE_OPTIONS)


def assert_same(batch, expected):
    for name in (field.name for field in dataclasses.fields(batch) if field.compare):
        ours, theirs = getattr(batch, name), getattr(expected, name)
        if name in ("logprobs", "top_logprobs", "token_ids_logprobs", "entropies"):
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
        else:
            assert ours == theirs, name
    assert (batch.texts, batch.remainders) == (expected.texts, None)


def test_groups_come_as_they_finish(server, local):
    async def stop_early_and_go_on():
        groups = [group async for group in await server.async_iter_rollouts(PROMPTS, finish_groups=1, **CALL)]
        assert [bool(group.aborted_rows) for group in groups] == [False, True, True]
        return await server.async_continue_rollout(Rollouts.concat(sorted(groups, key=lambda g: g.prompt_indices)))

    for ours, theirs in zip(*(list(it.iter_rollouts(PROMPTS, **CALL)) for it in (server, local)), strict=True):
        assert_same(ours, theirs)
    assert_same(asyncio.run(stop_early_and_go_on()), local.rollout(PROMPTS, **CALL))
    assert list(server.iter_rollouts([])) == []


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": dict.fromkeys(range(160), -math.inf), "repetition_penalty": 1.5},
        {
            "top_k": 5,
            "return_candidates": True,
            "return_entropy": True,
            "top_logprobs_num": 2,
            "token_ids_logprob": [7],
        },
        {"custom_logit_processor": "dictate", "custom_params": {"ids": [*range(40, 100)]}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_call_that_stops_early_and_goes_on_is_the_whole_call(server, local, options):
    batch = server.rollout(PROMPTS, finish_groups=1, **CALL, **options)
    assert batch.aborted_rows == [0, 4, 5]  # so the groups that are sent back differ in size
    assert batch.remainders[5]["sampling"].keys() == {*options, "ignore_eos"}
    batch = server.continue_rollout(batch, finish_groups=1)
    assert batch.aborted_rows == [0]
    batch = server.continue_rollout(batch)
    assert server.continue_rollout(batch) == batch
    code = {"custom_logit_processor": serving.dictate} if "custom_params" in options else {}
    assert_same(batch, local.rollout(PROMPTS, **CALL, **options | code))


def test_a_batch_may_go_on_elsewhere_but_its_code_is_not_sent(server, local):
    for begins, ends in ((local, server), (server, local)):
        batch = ends.continue_rollout(begins.rollout(PROMPTS, finish_groups=1, **CALL))
        assert_same(batch, local.rollout(PROMPTS, **CALL))
    batch = local.rollout(PROMPTS, finish_groups=1, custom_logit_processor=serving.dawdle, **CALL)
    with pytest.raises(ValueError, match="is code, which a server does not take"):
        server.continue_rollout(batch)


def test_a_reply_can_be_sent_back_as_it_is(server):
    http, sampling = Http(server.url), {key: value for key, value in CALL.items() if key != "n"}
    body = {"prompts": PROMPTS, "n": 2, "sampling": {**sampling, "finish_groups": 1}}
    first, whole = http.post("/rollout", body), http.post("/rollout", {**body, "sampling": sampling})
    assert (first["n"], first["prompt_ids"], json.loads(first["remainders"][0]["sampling"])) == (
        2,
        PROMPTS,
        {"ignore_eos": True},
    )
    last = http.post("/continue_rollout", {"batch": first})
    assert {**last, "logprobs": None} == {**whole, "logprobs": None} != {**first, "logprobs": None}
    [_, group, _] = events(http.send("POST", "/iter_rollouts", {**body, "sampling": sampling}).content)
    assert group["completion_ids"] == whole["completion_ids"][4:]


def test_a_batch_that_is_not_sound_is_refused_by_name(server):
    http, good, experts = Http(server.url), stopped(2), {"shape": [1, 1, 1], "data": "AAA="}
    assert http.post("/continue_rollout", good)["completion_ids"][1][0] == 7
    for body, message in [
        ({**good, "n": 2}, "unknown key 'n'"),
        (altered(good, colour=1), "batch.colour: Extra inputs"),
        (altered(good, n=10**12), "(--max-n)"),
        (altered(good, n=[1, 1]), "n has 2 entries where 1"),
        (altered(good, seeds=[1]), "seeds has 1 entries where 2"),
        (altered(good, logprobs=[["-1"]] * 2), "batch.logprobs.0.0: Input should be a valid number"),
        (altered(good, logprobs=[[]] * 2), "logprobs has 0 entries where 1"),
        (altered(good, logprobs=[[-1.0], [None]]), "batch.logprobs.1.0"),
        (altered(good, prompt_ids=[[5] * 513]), "a prompt has 513 tokens"),
        (altered(good, completion_ids=[[7], [999]]), "outside the vocabulary"),
        (altered(good, finish_reasons=["abort", "aborted"]), "the finish reason of row 1"),
        (altered(good, remainders=None), "do not say how"),
        (altered(good, remainders=[{"max_new_tokens": 2}, {}]), "do not say how"),
        (altered(good, entropies=[[1.0]] * 2), "must have entropies if its sampling has return_entropy"),
        (altered(good, routed_experts=[{**experts, "data": ""}] * 2), "as many int16"),
        (altered(stopped(1, {"return_routed_experts": True}), routed_experts=[experts]), "for 1 tokens, not 2"),
        (stopped(1, "{"), "sampling is not JSON"),
        (stopped(1, {"regex": "z+"}), "constraint cannot be followed"),
        (stopped(max_new_tokens=600), "exceed the context length"),
        (stopped(lora_path="none"), "there is no adapter"),
    ]:
        assert message in http.refusal("/continue_rollout", body)
