"""What callers get when their samples are aborted."""

import asyncio
import threading

import pytest
from support import random_prompts, reference_logprobs, tiny_model
from tiny_tokenizers import byte_level

MODEL = tiny_model()


def test_queued_running_and_preempted_samples_each_return_once_with_what_they_have(make_engine):
    engine = make_engine(MODEL, byte_level(), max_total_tokens=256, max_running_requests=6)
    prompts, params = random_prompts(*[10] * 40), {"max_new_tokens": 240, "ignore_eos": True, "stop": "never said"}
    preempted = threading.Event()

    def watch(logits, rows):
        if engine.stats()["preemptions"]:
            preempted.set()
        return logits

    options = {"return_logprob": True, "rid": "all", "custom_logit_processor": watch}
    stream = engine.generate(None, params, prompts, stream=True, **options)
    assert preempted.wait(60)
    engine.abort_request("all")  # the oldest sample has some 200 steps to go
    chunks = list(stream)
    finals = [chunk for chunk in chunks if chunk["meta_info"]["finish_reason"]]
    assert sorted(chunk["index"] for chunk in finals) == list(range(len(prompts)))

    kinds = set()
    for chunk in finals:
        ids, meta = chunk["output_ids"], chunk["meta_info"]
        expected = reference_logprobs(MODEL, prompts[chunk["index"]], ids).tolist()
        assert [logprob for logprob, _, _ in meta["output_token_logprobs"]] == pytest.approx(expected, abs=1e-4)
        streamed = [other["output_ids"] for other in chunks if other["index"] == chunk["index"]]
        assert ids == max(streamed, key=len)
        if meta["finish_reason"]["type"] == "abort":
            kinds.add("preempted" if meta["num_retractions"] else "running" if ids else "queued")
    assert kinds == {"queued", "running", "preempted"}


def test_an_aborted_rollout_keeps_all_its_rows(make_engine):
    engine = make_engine(MODEL, byte_level())
    engine.pause_generation("in_place")

    async def abort():
        task = asyncio.create_task(engine.async_rollout([[1], [2]], n=2, max_new_tokens=3, rid=["keep", "drop"]))
        await asyncio.sleep(0)
        engine.abort_request("drop")
        engine.continue_generation()
        return await task

    batch = asyncio.run(abort())
    assert [reason == "abort" for reason in batch.finish_reasons] == [False, False, True, True]
    assert batch.completion_ids[2:] == batch.logprobs[2:] == batch.weight_versions[2:] == [[], []]
    assert batch.texts[2:] == ["", ""]
    assert batch.to_tensors()["completion_mask"].any(1).tolist() == [True, True, False, False]
