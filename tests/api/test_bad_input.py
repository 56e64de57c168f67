"""Bad input is a ValueError that names the cause and the prompt, before any work starts. The engine goes on."""

import asyncio
import math
from functools import partial

import pytest
import torch
from support import VOCAB, assert_matches, tiny_model
from tiny_tokenizers import byte_level

from rollout import RolloutEngine

MODEL = tiny_model()
GOOD = [4, 5]
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def engine(make_engine):
    return make_engine(MODEL, byte_level(), context_length=64)


def assert_refused(engine, call, message):
    engine.flush_cache()  # waits for the loop, which may still be tidying up after an earlier call
    before = engine.stats()
    with pytest.raises(ValueError, match=message):
        call()
    engine.flush_cache()  # by now the loop has taken in anything that was submitted
    assert engine.stats() == before
    assert_matches(MODEL, engine.rollout([GOOD], max_new_tokens=1))


def cases(*rows):
    """Rows of (input, message), named by their message."""
    return pytest.mark.parametrize(("given", "message"), rows, ids=[message for _, message in rows])


@cases(
    ([1, VOCAB], f"id {VOCAB} at position 1, outside the vocabulary"),
    ([-100], "id -100 at position 0"),
    ([2**40], "outside the vocabulary"),
    ([1, 2.0], "must be an integer, not 2.0"),
    ([True], "must be an integer, not True"),
    ([[1, 2]], "must be an integer, not .1, 2"),
    ([], "empty"),
    ("", "empty"),
    ([1] * 65, "65 tokens, more than the context length of 64"),
    ("x" * 100, "101 tokens, more than the context"),
    ([1] * 64, "leaves no room"),
    (None, "a prompt is a string"),
    (b"bytes", "a prompt is a string"),
    (HELLO[0], "list of chat messages"),
    ("\ud83d", "not valid Unicode"),
    ([{"content": "hello"}], "with a role and content"),
    ([{"role": "user", "content": None}], "with a role and content"),
    ([*HELLO, "hello"], "with a role and content"),
    ([{"role": "user", "content": [{"type": "image"}]}], "reads no images"),
)
def test_a_bad_prompt(engine, given, message):
    assert_refused(engine, lambda: engine.rollout([GOOD, given]), f"^prompt 1: .*{message}")


@cases(
    ({"temperature": -0.1}, "temperature must be in"),
    ({"temperature": math.nan}, "temperature must be in"),
    ({"temperature": math.inf}, "temperature must be in"),
    ({"temperature": "0.7"}, "temperature must be a number"),
    ({"top_k": 0}, "top_k must be at least 1, or -1"),
    ({"top_k": 0.9}, "top_k must be an integer"),
    ({"top_p": 0}, "top_p must be in"),
    ({"top_p": 90}, "top_p must be in"),
    ({"min_p": 1.1}, "min_p must be in"),
    ({"frequency_penalty": 2.1}, "frequency_penalty must be in"),
    ({"presence_penalty": -2.1}, "presence_penalty must be in"),
    ({"repetition_penalty": 0}, "repetition_penalty must be in"),
    ({"n": 0}, "n must be at least 1"),
    ({"max_new_tokens": -1}, "max_new_tokens must be at least 0"),
    ({"max_new_tokens": 63}, "2 tokens and max_new_tokens=63 exceed the context length of 64"),
    ({"min_new_tokens": 5, "max_new_tokens": 4}, "min_new_tokens=5 is more than"),
    ({"seed": 1.5}, "seed must be an integer"),
    ({"seed": 1, "sampling_seed": 1}, "give one"),
    ({"logit_bias": {VOCAB: 1}}, "an id in logit_bias must be at most"),
    ({"logit_bias": {"cat": 1}}, "an id in logit_bias must be an integer"),
    ({"logit_bias": {1: math.inf}}, "logit_bias.1. must be in"),
    ({"stop": [""]}, "stop must be a string that is not empty"),
    ({"stop": [2]}, "stop must be a string"),
    ({"stop_token_ids": [VOCAB]}, "an id in stop_token_ids"),
    ({"stop_regex": "(a"}, "not a valid regular expression"),
    ({"stop_regex": "a*"}, "matches the empty text"),
    ({"ignore_eos": "false"}, "ignore_eos must be True or False"),
    ({"logprob_mode": "processed"}, "logprob_mode must be one of"),
    ({"top_logprobs_num": VOCAB + 1}, "top_logprobs_num must be at most"),
    ({"stream_interval": 0}, "stream_interval must be at least 1"),
    ({"regex": "(a"}, "regex is not valid"),
    ({"regex": r"(a)\1"}, "regex is not valid"),
    ({"regex": "a", "ebnf": 'root ::= "a"'}, "cannot be combined"),
    ({"json_schema": "{"}, "json_schema is not valid"),
    ({"json_schema": {"type": "text"}}, "json_schema is not valid"),
    ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema is not valid"),
    ({"json_schema": {"enum": {1, 2}}}, "json_schema is not JSON"),
    ({"ebnf": "root ::= missing"}, "ebnf is not valid"),
    ({"structural_tag": "{}"}, "structural_tag is not supported"),
    ({"custom_logit_processor": "pickled"}, "must be a function"),
    ({"custom_params": {"a": 1}}, "without a custom_logit_processor"),
    ({"temprature": 1}, "unknown sampling option 'temprature'; did you mean 'temperature'"),
    ({"max_tokens": 1}, "did you mean 'max_new_tokens'"),
)
def test_a_bad_sampling_option(engine, given, message):
    assert_refused(engine, lambda: engine.generate(None, [{}, given], [GOOD, GOOD]), f"^prompt 1: .*{message}")
    assert_refused(engine, lambda: engine.rollout([GOOD], **given), message)


@cases(
    ({"prompts": "hello"}, "prompts must be a list"),
    ({"prompts": GOOD}, "prompt 0: a prompt is a string"),
    ({"max_new_tokens": [1, 2, 3]}, "max_new_tokens has 3 entries where 2"),
    ({"max_new_tokens": [1, [1, 2]]}, "prompt 1: max_new_tokens has 2 entries where 1"),
    ({"seed": [1]}, "seed has 1 entries where 2"),
    ({"rid": ["a", 7]}, "prompt 1: rid must be a string"),
    ({"tools": [{"name": "search"}]}, "prompt 0: tools and chat_template_kwargs apply only"),
    ({"prompts": [HELLO], "chat_template_kwargs": {"chat_template": "{{ 1 / 0 }}"}}, "prompt 0: the chat template"),
)
def test_a_bad_argument_of_rollout(engine, given, message):
    arguments = {"prompts": [GOOD, GOOD], **given}
    assert_refused(engine, lambda: asyncio.run(engine.async_rollout(**arguments)), message)


@cases(
    ({"input_ids": None}, "either prompt or input_ids"),
    ({"prompt": "hello"}, "either prompt or input_ids"),
    ({"input_ids": []}, "prompt 0: the prompt is empty"),
    ({"input_ids": [GOOD, 4]}, "prompt 1: input_ids must be a list"),
    ({"input_ids": None, "prompt": GOOD}, "prompt 0: .*token ids go in input_ids"),
    ({"sampling_params": [{}]}, "sampling_params has 1 entries where 2"),
    ({"sampling_params": [{"n": 1}, {"n": 2}]}, "n must be the same"),
    ({"return_logprob": True, "logprob_start_len": [0, 3]}, "prompt 1: logprob_start_len must be at most 2"),
    ({"return_logprob": True, "token_ids_logprob": [[1], [VOCAB]]}, "prompt 1: an id in token_ids_logprob"),
    ({"top_logprobs_num": 2}, "need return_logprob"),
    ({"rid": ["a", "a"]}, "duplicate"),
    ({"image_data": "cat.png"}, "reads no images"),
    ({"video_data": "cat.mp4"}, "reads no videos"),
    ({"return_logprobs": True}, "did you mean 'return_logprob'"),
)
def test_a_bad_argument_of_generate_is_raised_before_a_stream_is_read(engine, given, message):
    assert_refused(engine, lambda: engine.generate(**{"input_ids": [GOOD, GOOD], **given}, stream=True), message)


@cases(
    (([GOOD, GOOD], [GOOD]), "completion_ids has 1 entries where 2"),
    (([GOOD, []], [GOOD, GOOD]), "prompt 1: the prompt is empty"),
    (([GOOD, GOOD], [GOOD, [-100]]), "prompt 1: the completion has id -100"),
    (([GOOD], [[1] * 63]), "prompt 0: it has 65 tokens"),
    (([GOOD], ["text"]), "prompt 0: the completion must be a list"),
    (([GOOD], [GOOD], -1), "temperature must be in"),
)
def test_a_bad_argument_of_logprobs(engine, given, message):
    assert_refused(engine, partial(engine.logprobs, *given), message)


@pytest.mark.parametrize("given", [{"prompts": ["x"]}, {"prompts": [HELLO]}, {"stop": "x"}, {"regex": "x"}], ids=str)
def test_text_without_a_tokenizer(make_engine, given):
    engine = make_engine(MODEL)
    assert_refused(engine, lambda: engine.rollout(**{"prompts": [GOOD], **given}), "^prompt 0: .*needs a tokenizer")


def test_text_with_a_token_that_the_model_lacks(make_engine):
    tokenizer = byte_level()
    tokenizer.add_tokens([f"word{index}" for index in range(100)])
    engine = make_engine(MODEL, tokenizer)
    assert_refused(engine, lambda: engine.rollout(["word99"]), "^prompt 0: the tokenised prompt has id")


def test_a_request_id_that_is_in_use(engine):
    engine.pause_generation("in_place")
    stream = engine.generate(None, {"max_new_tokens": 2, "ignore_eos": True}, GOOD, rid="a", stream=True)
    with pytest.raises(ValueError, match="rid 'a' belongs to a request that is still running"):
        engine.rollout([GOOD], rid="a")
    engine.continue_generation()
    assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "length"


@cases(
    ({"mem_fraction": 0.5}, "unknown engine option 'mem_fraction'; did you mean 'mem_fraction_static'"),
    ({"mem_fraction_static": 80}, "mem_fraction_static must be in"),
    ({"dtype": "int8"}, "dtype must be one of"),
    ({"dtype": torch.float64}, "dtype must be one of"),
    ({"device": "gpu"}, "device must be"),
    ({"device": "cuda:99"}, "CUDA devices"),
    ({"context_length": 513}, "more than the model's 512"),
    ({"max_running_requests": 0}, "max_running_requests must be at least 1"),
    ({"chunked_prefill_size": 0}, "chunked_prefill_size must be at least 1"),
    ({"page_size": 24}, "power of two"),
    ({"attention_backend": "fa3"}, "attention_backend must be one of"),
    ({"disable_cuda_graph": "no"}, "disable_cuda_graph must be True or False"),
    ({"tp_size": 3}, "tp_size=3 does not divide the model's attention heads, 4"),
    ({"json_model_override_args": "{"}, "not valid JSON"),
    ({"json_model_override_args": {"rope_thta": 1}}, "did you mean 'rope_theta'"),
    ({"tokenizer": object()}, "must be a transformers tokenizer"),
    ({"tokenizer_path": "./nowhere"}, "is not a folder"),
    ({"tokenizer_path": "./nowhere", "skip_tokenizer_init": True}, "cannot be combined"),
    ({"revision": "main"}, "not to a live model"),
    ({"model": None}, "model must be a hub name"),
    ({"model": torch.nn.Linear(2, 2)}, "transformers"),
)
def test_a_bad_engine_option(given, message):
    with pytest.raises(ValueError, match=message):
        RolloutEngine(**{"model": MODEL, **given})
