"""Streams, blocking and async, and callers that stop listening."""

import asyncio
import time

import pytest
from support import random_prompts, tiny_model
from tiny_tokenizers import byte_level

MODEL = tiny_model()
PROMPTS = random_prompts(4, 18)
PARAMS = {"max_new_tokens": 10, "seed": 0, "ignore_eos": True}


def blocking(engine, *arguments, **options):
    return list(engine.generate(*arguments, stream=True, **options))


def awaited(engine, *arguments, **options):
    async def collect():
        return [chunk async for chunk in await engine.async_generate(*arguments, stream=True, **options)]

    return asyncio.run(collect())


both_kinds = pytest.mark.parametrize("stream", [blocking, awaited])


@both_kinds
def test_chunks_are_cumulative_and_end_in_the_whole_reply(make_engine, stream):
    engine, options = make_engine(MODEL, byte_level()), {"return_logprob": True, "top_logprobs_num": 2}
    *chunks, last = stream(engine, None, PARAMS, PROMPTS[0], **options)
    whole = engine.generate(None, PARAMS, PROMPTS[0], **options)
    assert (last["text"], last["output_ids"]) == (whole["text"], whole["output_ids"])
    assert (last.keys(), last["meta_info"].keys()) == (whole.keys(), whole["meta_info"].keys())
    assert len(chunks) == 9
    for count, chunk in enumerate(chunks, 1):
        meta = chunk["meta_info"]
        assert (meta["finish_reason"], meta["completion_tokens"]) == (None, count)
        assert "e2e_latency" not in meta
        assert chunk["output_ids"] == last["output_ids"][:count]
        for name in "output_token_logprobs", "output_top_logprobs":
            assert meta[name] == last["meta_info"][name][:count]


@both_kinds
def test_the_chunks_of_a_batch_name_their_row_and_keep_their_own_interval(make_engine, stream):
    engine = make_engine(MODEL)
    params = [{**PARAMS, "n": 2, "stream_interval": interval} for interval in (4, 5)]
    chunks = stream(engine, None, params, PROMPTS)
    for index, whole in enumerate(engine.generate(None, params, PROMPTS)):
        counts = [4, 8, 10] if index < 2 else [5, 10]
        own = [chunk["output_ids"] for chunk in chunks if chunk["index"] == index]
        assert own == [whole["output_ids"][:count] for count in counts]


@both_kinds
def test_a_stream_with_nothing_to_draw_still_ends(make_engine, stream):
    engine = make_engine(MODEL, byte_level())
    [chunk] = stream(engine, None, {"max_new_tokens": 0}, [1, 2], return_logprob=True, logprob_start_len=0)
    assert len(chunk["meta_info"]["input_token_logprobs"]) == 2
    assert stream(engine, []) == []


@both_kinds
def test_a_failure_is_raised_from_the_stream(make_engine, stream):
    def failing(logits, rows):
        return 1 / 0 if rows[0]["output_ids"] else logits

    with pytest.raises(ZeroDivisionError):
        stream(make_engine(MODEL), None, PARAMS, [1], custom_logit_processor=failing)


def unfinished(engine):
    stats = engine.stats()
    return stats["running"] + stats["waiting"]


async def until_empty(engine):
    """The engine is paused, so its samples can leave only by being cancelled."""
    deadline = time.monotonic() + 30
    while unfinished(engine) or engine.stats()["pages"]["held"]:
        assert time.monotonic() < deadline
        await asyncio.sleep(0.001)


LONG = {"n": 8, "max_new_tokens": 480}


@pytest.mark.parametrize("closed", [False, True], ids=["dropped", "closed"])
@pytest.mark.parametrize("started", [False, True], ids=["never read", "half read"])
def test_an_abandoned_stream_frees_its_samples(make_engine, started, closed):
    engine = make_engine(MODEL, max_running_requests=4)
    stream = engine.generate(None, LONG, PROMPTS, stream=True)
    if started:
        next(stream)
    engine.pause_generation("in_place")
    assert unfinished(engine)
    if closed:
        stream.close()
    else:
        del stream
    asyncio.run(until_empty(engine))


@pytest.mark.parametrize("closed", [False, True], ids=["dropped", "closed"])
@pytest.mark.parametrize("started", [False, True], ids=["never read", "half read"])
def test_an_abandoned_async_stream_frees_its_samples(make_engine, started, closed):
    engine = make_engine(MODEL, max_running_requests=4)

    async def abandon():
        stream = await engine.async_generate(None, LONG, PROMPTS, stream=True)
        if started:
            await anext(stream)
        engine.pause_generation("in_place")
        assert unfinished(engine)
        if closed:
            await stream.aclose()
        else:
            del stream
        await until_empty(engine)

    asyncio.run(abandon())


def test_a_cancelled_task_frees_its_samples(make_engine):
    engine = make_engine(MODEL)
    engine.pause_generation("in_place")

    async def cancel():
        task = asyncio.create_task(engine.async_rollout(PROMPTS, **LONG))
        await asyncio.sleep(0)
        assert unfinished(engine) == 16
        task.cancel()
        await until_empty(engine)

    asyncio.run(cancel())
