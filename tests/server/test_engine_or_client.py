"""One suite for the engine and for the client: the same calls, the same results, the same errors."""

import asyncio
import dataclasses
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import serving
import torch
from serving import until
from support import assert_matches, gaps, random_prompts, reference_logits, reference_logprobs

from rollout import RolloutClient, RolloutEngine, StateError

CHAT = [{"role": "user", "content": "the cat"}]
PROMPTS = random_prompts(5, 40, 17)


@pytest.fixture
def local(make_engine, saved):
    return make_engine(saved[0].folder, **serving.ENGINE_OPTIONS)


@pytest.fixture(params=["local", "server"])
def engine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def slowly(engine):
    """Options under which a sample takes seconds."""
    processor = "dawdle" if isinstance(engine, RolloutClient) else serving.dawdle
    return {"custom_logit_processor": processor, "max_new_tokens": 400, "ignore_eos": True}


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def test_a_teachers_top_k(engine, saved):
    prompts, completions = [[4, 9], [7]], [[8, 3, 200], []]
    logprobs, top = engine.logprobs(prompts, completions, 0.5, top_logprobs_num=3)
    expected = (reference_logits(saved[0].model, prompts[0], completions[0]) / 0.5).log_softmax(1)
    assert logprobs == [pytest.approx(expected[range(3), completions[0]].tolist(), abs=1e-4), []]
    assert [[[*each] for each in row] for row in top] == [expected.topk(3).indices.tolist(), []]
    assert [*top[0][2].values()] == pytest.approx(expected[2].topk(3).values.tolist(), abs=1e-4)
    with pytest.raises(ValueError, match="top_logprobs_num"):
        engine.logprobs(prompts, completions, top_logprobs_num=-1)


def has_drawn(engine):
    before = engine.stats()["generated_tokens"]
    until(lambda: engine.stats()["generated_tokens"] > before + 2)


def is_idle(engine):
    stats = engine.stats()
    return not (stats["running"] or stats["waiting"] or stats["pages"]["held"])


def assert_serves(engine, model):
    assert_matches(model, engine.rollout(PROMPTS, n=2, max_new_tokens=6))


def test_the_client_has_every_method_with_the_same_arguments():
    def arguments(method):
        return [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()]

    for name, own in inspect.getmembers(RolloutEngine):
        if not name.startswith("_") and name not in ("open_update", "keeps_adapter_apart"):
            theirs = getattr(RolloutClient, name)
            assert isinstance(own, property) or arguments(own) == arguments(theirs), name


def test_seeded_rollouts_are_equal_in_every_field(local, server):
    options = {
        "n": 3,
        "seed": 2**64 - 1,
        "max_new_tokens": [4, [1, 0, 9], 7],
        "temperature": 0.7,
        "top_p": 0.9,
        "top_logprobs_num": 2,
        "token_ids_logprob": {7, 9},
        "return_entropy": True,
        "return_candidates": True,
        "logit_bias": {7: float("-inf"), 30: 2},
        "stop": ("cat",),
    }
    ours, theirs = (each.rollout(["the cat", CHAT, np.array(PROMPTS[0])], **options) for each in (local, server))
    for field in dataclasses.fields(ours):
        if field.compare:
            own, sent = getattr(ours, field.name), getattr(theirs, field.name)
            if field.name in ("logprobs", "top_logprobs", "token_ids_logprobs", "entropies"):
                torch.testing.assert_close(sent, own, atol=1e-4, rtol=0)
            else:
                assert sent == own, field.name
    assert ours.texts == theirs.texts == pickle.loads(pickle.dumps(theirs)).texts
    torch.testing.assert_close(theirs.to_tensors(), ours.to_tensors(), atol=1e-4, rtol=0)


def test_rollouts_and_scores_match_transformers(engine, saved):
    batch = engine.rollout(torch.tensor(random_prompts(9, 9)), n=2, max_new_tokens=12, temperature=0.6)
    assert_matches(saved[0].model, batch, 0.6)
    scores = engine.logprobs(batch.prompt_ids, batch.completion_ids, 0.6)
    torch.testing.assert_close(scores, batch.logprobs, atol=1e-4, rtol=0)
    scores = asyncio.run(engine.async_logprobs(batch.prompt_ids, batch.completion_ids, 0.6))
    torch.testing.assert_close(scores, batch.logprobs, atol=1e-4, rtol=0)
    assert len(engine.rollout([])) == 0


def test_generate_gives_sglangs_dicts(engine, saved):
    sampling = {"max_new_tokens": 5, "n": 2, "ignore_eos": True}
    replies = engine.generate(None, sampling, PROMPTS, return_logprob=True, logprob_start_len=0)
    assert len(replies) == 6
    for index, reply in enumerate(replies):
        prompt, meta = PROMPTS[index // 2], reply["meta_info"]
        expected = reference_logprobs(saved[0].model, prompt[:1], prompt[1:] + reply["output_ids"]).tolist()
        first, *triples = meta["input_token_logprobs"] + meta["output_token_logprobs"]
        assert first == [None, prompt[0], None]
        assert [triple[0] for triple in triples] == pytest.approx(expected, abs=1e-4)
        assert meta["finish_reason"] == {"type": "length", "length": 5}


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("coalesce", [False, True])
def test_streams_add_up_to_the_whole(engine, incremental, coalesce):
    call = {"prompt": "the cat", "sampling_params": {"max_new_tokens": 30, "ignore_eos": True, "sampling_seed": 1}}
    call.update(return_logprob=True, logprob_start_len=0, top_logprobs_num=2)
    whole = engine.generate(**call)
    call.update(stream=True, incremental=incremental, coalesce=coalesce)

    async def read():
        return [chunk async for chunk in await engine.async_generate(**call)]

    for chunks in (list(engine.generate(**call)), asyncio.run(read())):
        assert coalesce or len(chunks) == 30
        assert chunks[-1]["meta_info"]["finish_reason"] == whole["meta_info"]["finish_reason"]
        parts = chunks if incremental else chunks[-1:]
        assert "".join(part["text"] for part in parts) == whole["text"]
        assert [token for part in parts for token in part["output_ids"]] == whole["output_ids"]
        for key in ("input_token_logprobs", "output_token_logprobs", "input_top_logprobs", "output_top_logprobs"):
            assert sum(len(part["meta_info"][key]) for part in parts) == len(whole["meta_info"][key])


def test_a_slow_reader_of_a_coalesced_stream_gets_the_newest_state(local):
    chunks = local.generate("the", {"max_new_tokens": 30, "ignore_eos": True, "n": 2}, stream=True, coalesce=True)
    until(lambda: is_idle(local))
    assert [len(chunk["output_ids"]) for chunk in chunks] == [30, 30]


def test_a_dropped_stream_and_a_cancelled_task_free_their_samples(engine, slowly):
    chunks = engine.generate("the", slowly, stream=True)
    has_drawn(engine)
    del chunks
    until(lambda: is_idle(engine), 2)

    groups = engine.iter_rollouts(["the", "cat"], **{**slowly, "max_new_tokens": [400, 2]})
    assert (next(groups).prompt_indices, engine.stats()["running"]) == ([1], 1)
    del groups
    until(lambda: is_idle(engine), 2)

    async def cancel(call):
        task = asyncio.create_task(call)
        await asyncio.to_thread(has_drawn, engine)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    async def read():
        return [group async for group in await engine.async_iter_rollouts(["the"], **slowly)]

    engine.abort_request("early", within=10)
    stopped = engine.rollout(["the"], rid="early", **slowly)
    for call in (engine.async_rollout(["the"], n=2, **slowly), read(), engine.async_continue_rollout(stopped)):
        asyncio.run(cancel(call))
        until(lambda: is_idle(engine), 2)


def test_an_abort_returns_the_tokens_so_far(engine, saved, slowly, background):
    running = background(engine.rollout, PROMPTS[:1], rid="mine", **slowly)
    has_drawn(engine)
    engine.abort_request("mine")
    assert running.result().finish_reasons == ["abort"]
    assert_matches(saved[0].model, running.result())


def test_an_abort_can_overtake_its_request_once(engine):
    engine.abort_request("unknown")
    engine.abort_request("early", within=30)
    engine.abort_request("stale", within=1e-6)
    call = {"max_new_tokens": 2, "ignore_eos": True, "rid": ["unknown", "early", "stale"]}
    assert engine.rollout(PROMPTS, **call).finish_reasons == ["length", "abort", "length"]
    assert engine.rollout(PROMPTS, **call).finish_reasons == ["length"] * 3


def test_an_update_under_a_pause_labels_each_token(engine, saved, slowly, background):
    running = background(engine.rollout, PROMPTS[:1], **{**slowly, "max_new_tokens": 60})
    has_drawn(engine)
    engine.pause_generation("retract")
    assert engine.update_weights_from_disk(saved[1].folder, weight_version="step-1") == engine.weight_version == 1
    engine.continue_generation()
    versions = torch.tensor(running.result().weight_versions[0])
    assert set(versions.tolist()) == {0, 1}
    for version, (model, _) in enumerate(saved):
        assert gaps(model, running.result())[versions == version].max() < 1e-4
    assert engine.generate("the", {"max_new_tokens": 1})["meta_info"]["weight_version"] == "step-1"


@pytest.mark.parametrize(
    ("given", "number"), [(7, 7), ("12", 12), ("007", 1), ("9" * 4000, 1), ("v2", 1)], ids=range(5)
)
def test_a_version_is_reported_as_it_was_given(engine, given, number):
    assert engine.update_weight_version(given) == number
    assert engine.generate("the", {"max_new_tokens": 1})["meta_info"]["weight_version"] == str(given)
    assert engine.rollout(["the"], max_new_tokens=1).weight_versions == [[number]]


def test_what_is_served_can_be_read(engine, saved):
    before = engine.weights_checksum()
    engine.update_weights_from_disk(saved[1].folder)
    assert engine.weights_checksum() != before
    assert engine.get_weights_by_name("lm_head.weight", 2) == saved[1].model.lm_head.weight[:2].tolist()


def test_release_and_resume(engine, saved):
    assert_serves(engine, saved[0].model)
    held = sum(engine.stats()["bytes"].values())
    assert engine.release_memory_occupation(keep_weights=False) == held > 0
    engine.resume_memory_occupation()
    with pytest.raises(StateError, match="discarded"):
        engine.rollout(PROMPTS)
    engine.update_weights_from_disk(saved[1].folder)
    assert_serves(engine, saved[1].model)


def test_awake_nests_and_ends_on_an_error(engine, saved):
    def fail():
        with engine.awake():
            with engine.awake():
                pass
            assert_serves(engine, saved[0].model)
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert engine.stats()["bytes"]["kv_cache"] == 0
    with pytest.raises(StateError, match="released"):
        engine.generate("the", stream=True)


def test_a_flush_works_beside_running_samples(engine, slowly):
    def cached():
        return engine.generate(None, {"max_new_tokens": 1}, PROMPTS[1])["meta_info"]["cached_tokens"]

    chunks = engine.generate("the", slowly, stream=True)
    assert [cached(), cached()] == [0, 32]
    engine.flush_cache()
    assert cached() == 0
    chunks.close()


def test_the_state_dict_repeats_unseeded_calls(engine):
    state = engine.state_dict()
    first, second = (engine.rollout(PROMPTS, max_new_tokens=4).seeds for _ in range(2))
    engine.load_state_dict(state)
    assert engine.rollout(PROMPTS, max_new_tokens=4).seeds == first != second


def test_the_tokenizer_gives_the_engines_ids(engine):
    tools = [{"name": "search"}]
    ids = engine.tokenizer.apply_chat_template(CHAT, tools, add_generation_prompt=True, return_dict=False)
    assert engine.tokenize(CHAT, tools=tools) == ids
    assert engine.tokenize("the cat<think>") == engine.tokenizer.encode("the cat<think>")
    assert engine.tokenizer.decode(ids, skip_special_tokens=True) == "[search]user\nthe catassistant\n"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.rollout("the"), "must be a list of prompts"),
        (lambda e: e.rollout(["the"], temprature=1), "did you mean 'temperature'"),
        (lambda e: e.rollout(["the"], temperature=float("nan")), "temperature must be in"),
        (lambda e: e.rollout(["the"], n=0), "n must be at least 1"),
        (lambda e: e.rollout([[1], [999]]), "prompt 1: .* outside the vocabulary"),
        (lambda e: e.rollout(["the cat " * 10**6]), "more tokens than the context length"),
        (lambda e: e.iter_rollouts(["the"], finish_groups=0), "finish_groups must be at least 1"),
        (lambda e: e.continue_rollout([]), "not a list"),
        (lambda e: e.continue_rollout(e.rollout([]), finish_groups=0), "finish_groups must be at least 1"),
        (lambda e: e.generate(), "either prompt or input_ids"),
        (lambda e: e.generate("the", retrun_logprob=True), "did you mean 'return_logprob'"),
        (lambda e: e.generate("the", {"structural_tag": "{}"}), "structural_tag is not supported"),
        (lambda e: e.generate("the", lora_path="x"), "there is no adapter 'x'"),
        (lambda e: e.logprobs([[1]], [[2]], lora_path="x"), "there is no adapter 'x'"),
        (lambda e: e.unload_lora_adapter("x"), "there is no adapter 'x'"),
        (lambda e: e.load_lora_adapter("x", "/nowhere"), "is not a folder"),
        (lambda e: e.load_lora_adapter("x", 5), "lora_path must be a string"),
        (lambda e: e.load_lora_adapter_from_tensors("x", {"a": torch.ones(1)}, {}), "not LoRA's A or B"),
        (lambda e: e.score(["the"]), "needs a sequence classifier"),
        (lambda e: e.encode(["the"]), "with is_embedding=True"),
        (lambda e: e.tokenize("the", image_data=b"BM"), "this engine reads no images"),
        (lambda e: e.rollout([[{"role": "user", "content": [{"type": "video", "video": b""}]}]]), "reads no videos"),
        (lambda e: e.generate("the", {"max_new_tokens": 600}, stream=True), "exceed the context length"),
        (lambda e: e.logprobs([[1]], []), "completion_ids has 0 entries"),
        (lambda e: e.release_memory_occupation(["kv"]), "a tag must be one of"),
        (lambda e: e.pause_generation("stop"), "mode must be one of"),
        (lambda e: e.abort_request(), "needs a rid"),
        (lambda e: e.update_weights_from_disk("/nowhere"), "is not a folder"),
        (lambda e: e.update_weight_version(-1), "must be at least 0"),
        (lambda e: e.get_weights_by_name("nothing"), "nothing"),
        (lambda e: e.load_state_dict({"calls": 1}), "random_seed must be an integer"),
    ],
)
def test_bad_input_raises_the_same_error(engine, call, message):
    with pytest.raises(ValueError, match=message):
        call(engine)


@pytest.mark.parametrize("stream", [False, True])
def test_a_sample_that_fails_raises_in_its_own_call(engine, saved, stream):
    everything = {"logit_bias": dict.fromkeys(range(320), float("-inf"))}
    with pytest.raises(RuntimeError, match="no valid distribution"):
        list(engine.generate("the", everything, stream=stream))
    assert_serves(engine, saved[0].model)


def test_shutdown_ends_the_calls_that_wait(engine, slowly, background):
    own = RolloutClient(engine.url) if isinstance(engine, RolloutClient) else engine
    running = background(own.rollout, ["the"], **slowly)
    has_drawn(engine)
    own.shutdown()
    with pytest.raises(StateError, match="shut down"):
        running.result()
    with pytest.raises(StateError, match="shut down"):
        own.rollout(["the"])
