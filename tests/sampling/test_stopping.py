"""Stop ids, stop strings and stop patterns."""

import random

import pytest
from support import assert_matches, random_prompts, tiny_model
from tiny_tokenizers import EOS, TURN, byte_level, ids_of, saying, sentencepiece

MODEL = tiny_model(num_hidden_layers=1)


def continuation(tokenizer, text):
    """Without the space that SentencePiece puts before a whole text."""
    return ids_of(tokenizer, "<|turn|>" + text)[1:]


@pytest.fixture(params=[byte_level, sentencepiece])
def engine(request, make_engine):
    return make_engine(MODEL, request.param())


@pytest.mark.parametrize("source", ["live model", "folder"])
def test_every_declared_eos_id_stops_a_sample_unless_ignored(make_engine, tmp_path, source):
    model = tiny_model(eos_token_id=10)
    model.generation_config.eos_token_id = [20, 30]
    model.save_pretrained(tmp_path)
    engine = make_engine(model if source == "live model" else tmp_path, byte_level())
    for eos in 10, 20, 30, EOS, 40:
        options = {"logit_bias": {eos: 50}, "stop_token_ids": [40], "max_new_tokens": 3}
        reply = engine.generate(None, options, [1])
        assert (reply["output_ids"], reply["text"]) == ([eos], "")
        assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": eos}
        assert engine.rollout([[1]], ignore_eos=True, **options).completion_ids == [[eos] * 3]


@pytest.mark.parametrize("count", [8, 9, 40], ids="{} ids".format)
def test_a_sample_ends_at_its_first_stop_id(make_engine, count):
    """A device row holds eight; the host checks the rest, after more tokens have been drawn."""
    engine, prompts, stops = make_engine(MODEL), random_prompts(5, 20), range(100, 100 + count)
    free = engine.rollout(prompts, n=16, max_new_tokens=60, seed=0).completion_ids
    batch = engine.rollout(prompts, n=16, max_new_tokens=60, seed=0, stop_token_ids=list(stops))
    ends = [next((i + 1 for i, token in enumerate(ids) if token in stops), None) for ids in free]
    assert batch.completion_ids == [ids[:end] for ids, end in zip(free, ends, strict=True)]
    assert batch.finish_reasons == ["stop" if end else "length" for end in ends]
    assert {ids[-1] for ids in batch.completion_ids} & set(stops[8:] or stops)
    assert_matches(MODEL, batch)


@pytest.mark.parametrize("stop", [{"stop_token_ids": [87]}, {"stop": "t"}], ids=str)
def test_a_stop_at_the_last_allowed_token_is_a_stop(make_engine, stop):
    engine = make_engine(MODEL, byte_level())
    assert engine.tokenizer.decode([87]) == "t"
    batch = engine.rollout([[1]], logit_bias={87: 50}, max_new_tokens=1, **stop)
    assert (batch.finish_reasons, batch.texts) == (["stop"], [""])


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "ab"),
        ({"no_stop_trim": True}, "ab"),
        ({"skip_special_tokens": False}, "a<|turn|>b"),
        ({"skip_special_tokens": False, "no_stop_trim": True}, "a<|turn|>b</s>"),
    ],
    ids=str,
)
def test_special_tokens_in_the_text(engine, options, text):
    ids = continuation(engine.tokenizer, "a<|turn|>b</s>")
    assert engine.rollout([[1]], **saying(ids), **options).texts == [text]


# What the model would say, the options, what it has said when it stops, the text, and what matched.
CASES = {
    "spans tokens and ends inside one": ("a the cat sat", {"stop": "he ca"}, "a the cat", "a t", "he ca"),
    "untrimmed": ("a the cat sat", {"stop": "he ca", "no_stop_trim": True}, "a the cat", "a the ca", "he ca"),
    "inside one token": ("a cat sat", {"stop": "ca"}, "a cat", "a ", "ca"),
    "at the start": ("a cat", {"stop": "a"}, "a", "", "a"),
    "after a false start": ("xxxyz", {"stop": "xxy"}, "xxxy", "x", "xxy"),
    "the earlier of two": ("a cat sat", {"stop": ["at", "ca"]}, "a cat", "a ", "ca"),
    "not a pattern": ("ab.*c", {"stop": ".*"}, "ab.*", "ab", ".*"),
    "over byte tokens": ("é😀😁z", {"stop": "😁"}, "é😀😁", "é😀", "😁"),
    "a special token": ("ab<|turn|>c", {"stop": "<|turn|>"}, "ab<|turn|>", "ab", "<|turn|>"),
    "part of a special token": ("ab<|turn|>c", {"stop": "turn"}, "ab<|turn|>", "ab", "turn"),
    "after a special token": ("a<|turn|>bcd", {"stop": "c"}, "a<|turn|>bc", "ab", "c"),
    "too early": ("xyxyxyz", {"stop": "xy", "min_new_tokens": 4}, "xyxy", "xy", "xy"),
    "a pattern": ("x=345;y", {"stop_regex": r"\d+;"}, "x=345;", "x=", r"\d+;"),
    "a lookbehind": ("b1a1z", {"stop_regex": "(?<=a)1"}, "b1a1", "b1a", "(?<=a)1"),
    "a word boundary": ("x\nQ:y", {"stop_regex": r"\n\bQ"}, "x\nQ", "x", r"\n\bQ"),
    "a pattern and a string": ("x=345;y", {"stop_regex": "=3+4", "stop": ";"}, "x=34", "x", "=3+4"),
    "never completed": ("a the ca", {"stop": " cat"}, "a the ca", "a the ca", None),
    "only in the prompt": ("bc", {"stop": ["x", "xb"]}, "bc", "bc", None),
}


@pytest.mark.parametrize(("script", "options", "said", "text", "matched"), CASES.values(), ids=CASES)
def test_only_the_text_is_trimmed_and_a_stream_never_leaks(engine, script, options, said, text, matched):
    script, said = continuation(engine.tokenizer, script), continuation(engine.tokenizer, said)
    if "min_new_tokens" in options:
        options = {**options, "min_new_tokens": len(said)}
    chunks = list(engine.generate("x", {**saying(script), **options}, stream=True, return_logprob=True))
    last, meta = chunks[-1], chunks[-1]["meta_info"]
    assert (last["output_ids"], last["text"], meta["finish_reason"].get("matched")) == (said, text, matched)
    assert meta["completion_tokens"] == len(meta["output_token_logprobs"]) == meta["weight_versions"][-1]["end"]
    assert meta["completion_tokens"] == len(said)
    assert all(text.startswith(chunk["text"]) for chunk in chunks)
    assert engine.rollout(["x"], **saying(script), **options).texts == [text]


def test_a_stream_holds_back_only_what_may_become_a_stop(make_engine):
    engine = make_engine(MODEL, byte_level())
    chunks = engine.generate("x", {**saying(ids_of(engine.tokenizer, "axyzxy!")), "stop": "xy!"}, stream=True)
    assert [chunk["text"] for chunk in chunks] == ["a", "a", "a", "axyz", "axyz", "axyz", "axyz"]


@pytest.mark.parametrize(
    "pieces", [["a<", "s>b", "!"], [TURN, " the cat", "!"]], ids=["spelling a special token", "starting with one"]
)
def test_a_stop_string_changes_nothing_before_it(engine, pieces):
    tokens = [[piece] if piece == TURN else ids_of(engine.tokenizer, piece) for piece in pieces]
    ids = [token for part in tokens for token in part]
    [whole] = engine.rollout([[1]], **saying(ids)).texts
    chunks = [chunk["text"] for chunk in engine.generate(None, {**saying(ids), "stop": "!"}, [1], stream=True)]
    assert chunks[-1] + "!" == whole
    assert all(whole.startswith(chunk) for chunk in chunks)


def test_tokens_drawn_past_a_stop_string_are_taken_back(engine):
    """Unlike a dictated text, a free one runs ahead of the host."""
    prompts, options, stops = random_prompts(5, 20), {"n": 8, "max_new_tokens": 50, "seed": 0}, ["a", "t"]
    free = engine.rollout(prompts, **options)
    batch = engine.rollout(prompts, stop=stops, **options)
    assert "stop" in batch.finish_reasons
    assert_matches(MODEL, batch)
    for ids, text, whole_ids, whole in zip(
        batch.completion_ids, batch.texts, free.completion_ids, free.texts, strict=True
    ):
        assert ids == whole_ids[: len(ids)]
        assert whole.startswith(text)
        assert not any(stop in text for stop in stops)


def test_a_pattern_that_backtracks_without_end_fails_its_own_call(make_engine, monkeypatch):
    monkeypatch.setattr("rollout.text.stops._SEARCH_SECONDS", 0.01)
    engine = make_engine(tiny_model(), byte_level())
    with pytest.raises(ValueError, match="stop_regex took over"):
        engine.rollout([[5]], stop_regex=r"(a|a?)+(a|a?)+\1\2\d", **saying(ids_of(engine.tokenizer, "a" * 200)))
    assert len(engine.rollout([[5]], max_new_tokens=1)) == 1


@pytest.mark.parametrize("prompt", ["the cat", "日本", "the cat<|turn|>"])
def test_a_completion_keeps_its_leading_space(engine, prompt):
    said = saying(continuation(engine.tokenizer, " sat the"))
    assert engine.generate(prompt, said)["text"] == " sat the"
    assert engine.rollout([prompt], **said).texts == [" sat the"]
    assert [chunk["text"] for chunk in engine.generate(prompt, said, stream=True)] == [" sat", " sat the"]
    for stop in {"stop": " sat"}, {"stop_regex": " s.t"}:
        reply = engine.generate(prompt, {**said, **stop})
        assert (reply["text"], len(reply["output_ids"]), reply["meta_info"]["finish_reason"]["type"]) == ("", 1, "stop")


def test_a_prompt_that_ends_inside_a_character_leaves_the_text_alone(engine):
    prompt = continuation(engine.tokenizer, "a😀")[:-1]
    assert engine.rollout([prompt], **saying(continuation(engine.tokenizer, " sat"))).texts == [" sat"]


def test_many_stop_strings_agree_with_a_plain_search(make_engine):
    engine, chance = make_engine(MODEL, byte_level()), random.Random(0)
    for _ in range(20):
        stops = ["".join(chance.choices("xyz", k=chance.randint(5, 9))) for _ in range(40)]
        text = "".join(chance.choices("xyz", k=40))
        end = next((end for end in range(41) if text[:end].endswith(tuple(stops))), None)
        kept = text if end is None else text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]
        assert engine.rollout([[1]], stop=stops, **saying(ids_of(engine.tokenizer, text))).texts == [kept]
