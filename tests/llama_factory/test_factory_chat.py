import asyncio
import json
import threading
from copy import deepcopy

import pytest
from factory import HELLO, greedy_ids, save_model
from llamafactory.chat import ChatModel as Reference
from llamafactory.data.template import TEMPLATES
from serving import dawdle, until
from tiny_tokenizers import EOS, byte_level, ids_of, saying, sentencepiece

from integrations.llamafactory import ChatModel
from rollout import StateError

TOOLS = json.dumps([{"name": "f", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}])
TURNS = [*HELLO, {"role": "assistant", "content": "the cat"}, {"role": "user", "content": "日本?"}]


@pytest.mark.parametrize(
    "call",
    [
        {},
        {"messages": TURNS, "system": "Be brief."},
        {"tools": TOOLS},
        {"max_new_tokens": 3, "max_length": 40},
        {"max_length": 40},
        {"repetition_penalty": 1.8, "max_new_tokens": 40},
        {"do_sample": True, "temperature": 0},
        {"do_sample": True, "top_k": 1},
        {"do_sample": True, "top_k": 0, "top_p": 1e-4},
        {"do_sample": True, "temperature": 1e-4},
        {"temperature": None, "stop": None},
    ],
    ids="-".join,
)
def test_replies_are_those_of_its_own_engine(ours, theirs, call):
    call = {"messages": HELLO, **call}
    assert ours.chat(**call) == theirs.chat(**call)


def test_a_stream_is_that_of_its_own_engine(ours, theirs):
    assert "".join(ours.stream_chat(TURNS)) == "".join(theirs.stream_chat(TURNS))


def test_max_length_in_the_configuration(args, make_model):
    args = {**args, "max_new_tokens": 0, "max_length": 30}
    (reply,) = make_model(args).chat(HELLO)
    assert [reply] == Reference(args).chat(HELLO)
    assert reply.prompt_length + reply.response_length == 30


@pytest.mark.parametrize("skip", [True, False])
def test_it_stops_at_the_eos_of_the_template_alone(args, theirs, tmp_path, make_model, monkeypatch, skip):
    ids = greedy_ids(theirs)
    at = next(
        at for at in range(3, 12) if ids[at] not in ids[:at] and theirs.engine.tokenizer.decode(ids[at]).isalpha()
    )
    args = save_model(tmp_path, eos_token_id=[EOS, ids[1]])
    template = deepcopy(TEMPLATES["default"])
    template.stop_words = [theirs.engine.tokenizer.convert_ids_to_tokens(ids[at])]
    monkeypatch.setitem(TEMPLATES, "default", template)
    (reply,), (expected,) = (m.chat(HELLO, skip_special_tokens=skip) for m in (make_model(args), Reference(args)))
    assert (reply.response_text, reply.response_length) == (expected.response_text, expected.response_length)
    assert (reply.response_length, reply.finish_reason) == (at + 1, "stop")


def test_several_replies_are_sampled_from_one_prompt(args, make_model):
    model = make_model(args, disable_radix_cache=True)
    replies = model.chat(HELLO, num_return_sequences=4, temperature=0)
    assert len({reply.response_text for reply in replies}) == 4
    assert model.engine.model.stats()["prefilled_tokens"] < 2 * replies[0].prompt_length


@pytest.fixture
def steer(ours, monkeypatch):
    """Adds sampling options for which LLaMA-Factory has no name."""
    generate = ours.engine.model.async_generate

    def steer(options):
        def steered(sampling_params, **call):
            return generate(sampling_params={**sampling_params, **options}, **call)

        monkeypatch.setattr(ours.engine.model, "async_generate", steered)

    return steer


def test_stop_strings_end_a_reply_and_never_show(ours, steer):
    steer(saying(ids_of(byte_level(), " the cat sat down here")))
    (reply,) = ours.chat(HELLO, stop=["at do"])
    assert (reply.response_text, reply.finish_reason) == (" the cat s", "stop")
    assert "".join(ours.stream_chat(HELLO, stop="at do")) == " the cat s"


def test_spaces_are_cleaned_up_in_a_reply_and_kept_in_a_stream(ours, steer):
    steer(saying([*ids_of(byte_level(), "a , b"), EOS]))
    assert ours.chat(HELLO, skip_special_tokens=False)[0].response_text == "a, b</s>"
    assert "".join(ours.stream_chat(HELLO)) == "a , b"


def test_a_sentencepiece_reply_starts_without_its_space(tmp_path, make_model):
    tokenizer = sentencepiece()
    args = save_model(tmp_path, {"sequence_bias": [[ids_of(tokenizer, "sat"), 99.0]]})
    tokenizer.save_pretrained(tmp_path)
    ours, theirs = make_model(args), Reference(args)
    assert ours.chat(HELLO) == theirs.chat(HELLO)
    assert "".join(ours.stream_chat(HELLO)) == ours.chat(HELLO)[0].response_text == " ".join(["sat"] * 12)


def test_the_checkpoints_generation_settings_apply_or_are_refused(tmp_path, theirs, make_model):
    model = make_model(save_model(tmp_path / "cut", {"do_sample": True, "min_p": 1.0}))
    assert model.chat(HELLO, do_sample=True, temperature=2.0) == theirs.chat(HELLO)
    first, second, *_ = greedy_ids(theirs)
    for index, bans in enumerate([{"suppress_tokens": [first]}, {"bad_words_ids": [[first, second]]}]):
        args = save_model(tmp_path / str(index), {**bans, "no_repeat_ngram_size": 2})
        assert make_model(args).chat(HELLO) == Reference(args).chat(HELLO) != theirs.chat(HELLO)
    with pytest.raises(ValueError, match="generation_config sets typical_p"):
        make_model(save_model(tmp_path / "typical", {"do_sample": True, "typical_p": 0.5}))


def test_a_reply_ends_with_the_context(args, make_model):
    model = make_model({**args, "rollout_config": {"context_length": 32}})
    (reply,) = model.chat(HELLO, max_new_tokens=1024)
    assert (reply.prompt_length + reply.response_length, reply.finish_reason) == (32, "length")
    with pytest.raises(ValueError, match="no room in the context length of 32"):
        model.chat([{"role": "user", "content": "x" * 40}])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ({"num_beams": 2}, "num_beams"),
        ({"typical_p": 0.5}, "typical_p is not supported"),
        ({"max_length": 3}, "max_length=3 leaves no room"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"num_return_sequences": 0}, "num_return_sequences"),
        ({"do_sample": "false"}, "do_sample"),
        ({"top_p": 7}, "top_p"),
        ({"videos": ["a.mp4"]}, "videos"),
        ({"audios": ["a.wav"]}, "audios"),
        ({"images": ["a.png"]}, "does not support image"),
        ({"tools": [{}]}, "tools must be a string"),
        ({"messages": "Hello"}, "messages must be a list"),
        ({"messages": [{"role": "user", "content": None}]}, "message 0"),
        ({"messages": [{"role": "system", "content": "Be brief."}, *HELLO]}, "system="),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(ours, call, cause):
    with pytest.raises(ValueError, match=cause):
        ours.chat(**{"messages": HELLO, **call})


def test_other_misuse_is_named(ours):
    with pytest.warns(UserWarning, match="length_penalty"):
        ours.chat(HELLO, length_penalty=2.0)
    with pytest.raises(ValueError, match="num_return_sequences"):
        next(ours.stream_chat(HELLO, num_return_sequences=2))
    with pytest.raises(ValueError, match="stage=rm"):
        ours.get_scores(["a"])


def load(model):
    stats = model.engine.model.stats()
    return stats["running"] + stats["waiting"]


def test_concurrent_calls_share_steps(args, theirs, make_model):
    model = make_model(args)
    chats = [[{"role": "user", "content": "Hello" * size}] for size in range(1, 7)]

    async def main():
        model.engine.model.pause_generation("in_place")
        replies = asyncio.gather(*map(model.achat, chats))
        await asyncio.to_thread(until, lambda: load(model) == len(chats))
        model.engine.model.continue_generation()
        return await replies

    assert asyncio.run(main()) == [theirs.chat(chat) for chat in chats]
    assert model.engine.model.stats()["steps"] < 2 * 12


def test_the_template_does_not_run_on_the_event_loop(ours, monkeypatch):
    threads, encode = set(), ours.engine.template.encode_oneturn
    monkeypatch.setattr(
        ours.engine.template, "encode_oneturn", lambda *given: threads.add(threading.get_ident()) or encode(*given)
    )

    async def main():
        await ours.achat(HELLO)
        return [text async for text in ours.astream_chat(HELLO)]

    asyncio.run(main())
    assert threads
    assert threading.get_ident() not in threads


def test_a_cancelled_call_frees_its_samples(args, make_model):
    model = make_model(args)
    model.engine.model.pause_generation("in_place")

    async def main():
        task = asyncio.create_task(model.achat(HELLO, num_return_sequences=3))
        await asyncio.to_thread(until, lambda: load(model) == 3)
        task.cancel()
        await asyncio.to_thread(until, lambda: load(model) == 0)

    asyncio.run(main())


def test_a_dropped_stream_frees_its_sample(ours, steer):
    steer({"custom_logit_processor": dawdle, "custom_params": {"seconds": 0.1}, "ignore_eos": True})
    stream = ours.stream_chat(HELLO, max_new_tokens=480)  # far longer than `until` waits
    next(stream)
    assert load(ours) == 1
    del stream
    until(lambda: load(ours) == 0)


def test_an_abort_or_a_close_raises_in_the_caller(args):
    async def main(model, end, error):
        model.engine.model.pause_generation("in_place")
        task = asyncio.create_task(asyncio.to_thread(model.chat, HELLO))
        await asyncio.to_thread(until, lambda: load(model) == 1)
        end()
        with pytest.raises(error, match=r"aborted|shut down"):
            await task

    with ChatModel(args) as model:
        asyncio.run(main(model, lambda: model.engine.model.abort_request(abort_all=True), RuntimeError))
        asyncio.run(main(model, model.close, StateError))
    assert not model._thread.is_alive()
