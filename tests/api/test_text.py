"""From prompts to ids, and from ids back to text."""

import json
import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from support import SMOLLM, VOCAB, assert_matches, tiny_model
from tiny_tokenizers import BOS, EOS, byte_level, ids_of, saying, sentencepiece
from transformers import PreTrainedTokenizerFast

MODEL = tiny_model()
CHAT = [{"role": "system", "content": "the cat"}, {"role": "user", "content": "sat 日本?"}]


@pytest.fixture(params=[byte_level, sentencepiece])
def engine(request, make_engine):
    return make_engine(MODEL, request.param())


def prompt_ids(engine, prompts, **options):
    return engine.rollout(prompts, max_new_tokens=1, **options).prompt_ids


def test_ids_that_no_tokenizer_would_produce_come_back_exactly(engine):
    one_by_one = [token for letter in "the" for token in ids_of(engine.tokenizer, letter)]
    odd = [VOCAB - 1, *one_by_one, BOS, BOS, 0, *ids_of(engine.tokenizer, "😀")[-2:], VOCAB - 2]
    batch = engine.rollout([odd, [EOS]], logprob_mode="raw", **saying(odd))
    assert (batch.prompt_ids, batch.completion_ids) == ([odd, [EOS]], [odd, odd])
    assert_matches(MODEL, batch)


def test_whatever_is_sampled_is_valid_input(engine):
    batch = engine.rollout([[1]], n=8, temperature=50, max_new_tokens=60, ignore_eos=True, seed=0)
    assert max(map(max, batch.completion_ids)) >= len(engine.tokenizer)
    assert prompt_ids(engine, batch.completion_ids) == batch.completion_ids
    assert len(prompt_ids(engine, [*batch.texts, *([{"role": "user", "content": text}] for text in batch.texts)])) == 16
    scored = engine.logprobs(batch.prompt_ids, batch.completion_ids, temperature=50)
    assert np.allclose(scored, batch.logprobs, atol=1e-4)


def test_text_and_chat_have_one_bos(engine):
    rendered = engine.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    expected = engine.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    plain, chat, templated = prompt_ids(engine, ["the cat", CHAT, rendered])
    assert plain == [BOS, *ids_of(engine.tokenizer, "the cat")]
    assert chat == templated == expected
    assert chat.count(BOS) == 1
    assert engine.generate(rendered, {"max_new_tokens": 1})["meta_info"]["prompt_tokens"] == len(expected)


@pytest.mark.parametrize(
    "options", [{"opening": "<think>"}, {"add_generation_prompt": False}, {"continue_final_message": True}], ids=str
)
def test_tools_and_options_reach_the_chat_template(engine, options):
    tools, prompting = [{"name": "search"}], {"add_generation_prompt": "opening" in options}
    expected = engine.tokenizer.apply_chat_template(CHAT, tools, return_dict=False, **{**prompting, **options})
    assert prompt_ids(engine, [CHAT], tools=tools, chat_template_kwargs=options) == [expected]


def test_prompts_may_come_in_any_sequence_or_array(engine):
    for prompts in torch.tensor([[1, 2, 3]]), np.array([[1, 2, 3]]), ([np.int64(1), 2, 3],), [range(1, 4)]:
        assert prompt_ids(engine, prompts) == [[1, 2, 3]]
    assert prompt_ids(engine, np.array([CHAT], object)) == prompt_ids(engine, [CHAT])
    assert prompt_ids(engine, np.array(["the cat"])) == prompt_ids(engine, ["the cat"])


def test_a_tokenizer_that_the_trainer_set_to_truncate_does_not_cut_prompts(engine):
    expected = engine.tokenizer("the cat sat 12")["input_ids"]
    engine.tokenizer(["a"], truncation=True, max_length=2, padding="max_length")
    assert prompt_ids(engine, ["the cat sat 12"]) == [expected]


def streamed_texts(engine, ids, **options):
    return [chunk["text"] for chunk in engine.generate(None, {**saying(ids), **options}, [1], stream=True)]


@pytest.mark.parametrize("options", [{}, {"stop": "never"}, {"stream_interval": 3}], ids=str)
def test_characters_over_byte_tokens_stream_whole(engine, options):
    text = "a 😀👩‍👩‍👧日本語 the  cat é."
    pieces = streamed_texts(engine, ids_of(engine.tokenizer, text), **options)
    assert pieces[-1] == text
    assert all(later.startswith(piece) for piece, later in pairwise(pieces))
    assert len(set(pieces)) > 8, "text arrives as it is drawn"


@pytest.mark.parametrize("missing", [1, 2, 3])
def test_a_cut_in_mid_character_loses_only_that_character(engine, missing):
    pieces = streamed_texts(engine, ids_of(engine.tokenizer, "a語😀😀")[:-missing])
    assert pieces[-2:] == ["a語😀", "a語😀\ufffd"]


@pytest.mark.parametrize("options", [{}, {"skip_special_tokens": False}, {"stop_regex": "Z+Q|at"}], ids=str)
def test_a_stream_of_random_tokens_never_takes_text_back(engine, options):
    generator = random.Random(0)
    pool = [*ids_of(engine.tokenizer, "😀日本é the cat Z<think>"), 0, BOS, VOCAB - 1]
    params = [{**saying(generator.choices(pool, k=24)), **options} for _ in range(24)]
    texts = [""] * len(params)
    for chunk in engine.generate(None, params, [[1]] * len(params), stream=True):
        assert chunk["text"].startswith(texts[chunk["index"]])
        texts[chunk["index"]] = chunk["text"]
    assert texts == [reply["text"] for reply in engine.generate(None, params, [[1]] * len(params))]


def test_a_tokenizer_with_its_own_decoding_is_obeyed(make_engine):
    class Shouting(PreTrainedTokenizerFast):
        def _decode(self, *arguments, **options):
            return super()._decode(*arguments, **options).upper()

    tokenizer = Shouting(tokenizer_object=byte_level().backend_tokenizer)
    assert make_engine(MODEL, tokenizer).rollout([[1]], **saying(ids_of(tokenizer, "a cat"))).texts == ["A CAT"]


@pytest.mark.hub
def test_a_hub_name_brings_weights_tokenizer_template_and_eos(make_engine):
    engine = make_engine(SMOLLM, dtype="float32", context_length=256)
    chat = [{"role": "user", "content": "What is the capital of France? Answer in one short sentence."}]
    batch = engine.rollout([chat], temperature=0, max_new_tokens=16)
    assert batch.prompt_ids == [engine.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]]
    assert "Paris" in batch.texts[0]
    assert batch.completion_ids[0][-1] == engine.tokenizer.eos_token_id
    schema = {"properties": {"city": {"enum": ["Paris"]}}, "required": ["city"], "additionalProperties": False}
    [text] = engine.rollout([chat], json_schema={"type": "object", **schema}, max_new_tokens=16).texts
    assert json.loads(text) == {"city": "Paris"}


def test_tools_that_the_template_would_drop_are_refused(engine):
    template = {"chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}"}
    with pytest.raises(ValueError, match="has no place for them"):
        engine.rollout([CHAT], tools=[{"name": "search"}], chat_template_kwargs=template)
