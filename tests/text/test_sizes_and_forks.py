import threading
from functools import reduce

import numpy as np
import pytest
import vision_models
from caps import in_child, memory_cap
from chats import call, calling, parts, say, tool
from support import tiny_model
from tiny_tokenizers import byte_level

from rollout.common.limits import MAX_NAME_LENGTH, MAX_SAMPLES
from rollout.errors import ContextLengthError, StateError
from rollout.text.chat.messages import MAX_CALLS, MAX_MESSAGES, MAX_PARTS
from rollout.text.chat.tools import MAX_TOOLS
from rollout.text.media.sources import MAX_MEDIA

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
ASK = say("user", "the cat")


@pytest.mark.timeout(120)
def test_what_is_too_large_is_refused_before_it_is_made(make_engine):
    engine, circular = make_engine(tiny_model(), byte_level()), dict(ASK)
    circular["reply_to"] = circular
    doubled = reduce(lambda inner, _: [inner, inner], range(60), 0)
    most_images = [say("user", [{"type": "image"}] * MAX_MEDIA)]
    for work, cause in [
        (lambda: engine.rollout([[1]], n=10**12), f"n must be at most {MAX_SAMPLES}"),
        (lambda: engine.rollout([[1]] * 2048, n=2048), "4194304 samples, and the limit"),
        (lambda: engine.rollout(range(10**12)), "prompts, and the limit"),
        (lambda: engine.rollout(range(10**30)), "prompts, and the limit"),
        (lambda: engine.logprobs(range(10**12), range(10**12)), "prompts, and the limit"),
        (lambda: engine.rollout([range(10**12)]), "prompt 0: the prompt has 1000000000000 tokens"),
        (lambda: engine.rollout([np.broadcast_to(1, 10**12)]), "more than the context length of 512"),
        (lambda: engine.rollout([np.broadcast_to(1, (2, 10**12))]), "must be an integer"),
        (lambda: engine.logprobs([[1]], [range(10**12)]), "the completion has 1000000000000 tokens"),
        (lambda: engine.rollout([[1]], rid="a" * (MAX_NAME_LENGTH + 1)), "rid has 4097 characters"),
        (lambda: engine.rollout([[1]], image_data=[range(10**12)]), "entries, and the limit"),
        (lambda: engine.tokenize("a" * 70_000_000), "70000000 characters: the limit"),
        (lambda: engine.tokenize([say("user", "a" * 10**7)] * 1000), "more than 67108864 characters"),
        (lambda: engine.tokenize([ASK] * (MAX_MESSAGES + 1)), "the limit is 10000"),
        (lambda: engine.tokenize([say("user", parts("") * (MAX_PARTS + 1))]), "the limit is 10000"),
        (lambda: engine.tokenize([say("user", parts("") * MAX_PARTS)] * MAX_MESSAGES), "more than 1000000 values"),
        (lambda: engine.tokenize([calling(*[call("f", {})] * (MAX_CALLS + 1))]), "the limit is 1024"),
        (lambda: engine.tokenize(most_images * 2), "more than 4096 images"),
        (lambda: engine.tokenize([ASK], tools=[tool("f")] * (MAX_TOOLS + 1)), "the limit is 4096"),
        (lambda: engine.tokenize([ASK], tools=[{"name": "f", "parameters": circular}]), "holds itself"),
        (lambda: engine.tokenize([circular]), "holds itself"),
        (lambda: engine.tokenize([calling(call("f", '{"a":' * 200 + "1" + "}" * 200))]), "nested more than 64 deep"),
        (lambda: engine.tokenize([say("tool", range(10**12))]), "more than 1000000 values"),
        (lambda: engine.tokenize([ASK], chat_template_kwargs={"opening": doubled}), "more than 1000000 values"),
    ]:
        with memory_cap(1 << 30), pytest.raises(ValueError, match=cause):
            work()


def test_the_tokens_of_a_call_are_limited(make_engine, monkeypatch):
    engine = make_engine(tiny_model(), byte_level())
    monkeypatch.setattr("rollout.api.intake.MAX_CALL_TOKENS", 100)
    for prompt in ([1] * 20, "x" * 19):
        assert len(engine.rollout([prompt], n=5, max_new_tokens=1)) == 5
        with pytest.raises(ValueError, match="more than the limit of 100 tokens"):
            engine.rollout([prompt] * 2, n=3, max_new_tokens=1)


def test_a_chat_at_the_limit_is_read(make_engine):
    engine, chat = (
        make_engine(tiny_model(max_position_embeddings=16384), byte_level()),
        [say("user", "a")] * MAX_MESSAGES,
    )
    assert engine.tokenize(chat) == engine.tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
    with pytest.raises(ContextLengthError):
        engine.rollout([chat])


@pytest.mark.parametrize("by", ["the engine", "the trainer"])
def test_a_forked_child_tokenises_while_a_thread_of_its_parent_does(make_engine, by):
    tokenizer, text = byte_level(), "the cat sat " * 4000
    engine = make_engine(tiny_model(max_position_embeddings=16384), tokenizer)
    expected, done, busy = engine.tokenize([ASK]), threading.Event(), threading.Event()

    def tokenise():
        while not done.is_set():
            engine.tokenize(text) if by == "the engine" else tokenizer([text, "a"], padding=True)
            busy.set()

    thread = threading.Thread(target=tokenise)
    thread.start()
    try:
        for _ in range(8):
            busy.clear()
            assert busy.wait(30)
            assert in_child(lambda: engine.tokenize([ASK]), seconds=10) == repr(expected)
    finally:
        done.set()
        thread.join()


def test_a_child_does_not_wait_for_an_image_processor_that_was_loading(make_engine):
    processor, started, go_on = vision_models.tiny_processor("idefics3"), threading.Event(), threading.Event()
    engine = make_engine(vision_models.tiny_vision_model("idefics3"), processor)
    engine._backend.intake._vision._processor._load = lambda: (started.set(), go_on.wait(), processor)[-1]

    def tokenise():
        return engine.tokenize("<image>", image_data=vision_models.picture(8, 8))

    thread = threading.Thread(target=tokenise)
    thread.start()
    try:
        assert started.wait(30)
        assert in_child(tokenise).startswith(StateError.__name__)
    finally:
        go_on.set()
        thread.join()
    with engine._backend.intake._vision._processor.get().lock:
        answer = in_child(tokenise)
    assert answer == repr(tokenise())
