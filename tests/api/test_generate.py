"""The arguments and result dicts of SGLang's call."""

import copy
from unittest.mock import ANY

import pytest
from support import random_prompts, tiny_model
from tiny_tokenizers import byte_level, ids_of, saying

MODEL = tiny_model()
ONE_TOKEN = {"max_new_tokens": 1}


def test_a_reply(make_engine):
    engine = make_engine(MODEL, byte_level())
    ids = ids_of(engine.tokenizer, "a cat")
    reply = engine.generate("x", saying(ids), rid="mine", return_logprob=True, return_text_in_logprobs=True)
    assert 0 < reply["meta_info"].pop("e2e_latency") < 300
    assert reply == {
        "text": "a cat",
        "output_ids": ids,
        "meta_info": {
            "id": "mine",
            "finish_reason": {"type": "length", "length": 2},
            "prompt_tokens": 2,
            "completion_tokens": 2,
            "cached_tokens": 0,
            "num_retractions": 0,
            "weight_version": "default",
            "weight_versions": [{"version": "default", "start": 0, "end": 2}],
            "input_token_logprobs": [],
            "output_token_logprobs": [[0.0, ids[0], "a"], [0.0, ids[1], " cat"]],
        },
    }


def test_without_a_tokenizer_or_logprobs_their_keys_are_absent(make_engine):
    reply = make_engine(MODEL).generate(input_ids=[1], sampling_params=ONE_TOKEN)
    assert reply == {"output_ids": ANY, "meta_info": ANY}
    assert not [name for name in reply["meta_info"] if "logprob" in name]


@pytest.mark.parametrize(
    ("arguments", "n", "prompt_tokens"),
    [
        ({"prompt": "xy"}, 2, [3, 3]),
        ({"prompt": ["xy"]}, 1, [3]),
        ({"prompt": ["xy", "x"]}, 2, [3, 3, 2, 2]),
        ({"prompt": []}, 1, []),
        ({"input_ids": [5]}, 2, [1, 1]),
        ({"input_ids": [[5]]}, 1, [1]),
        ({"input_ids": [[5], [5, 6]]}, 3, [1, 1, 1, 2, 2, 2]),
    ],
    ids=str,
)
def test_a_batch_or_a_group_is_a_flat_list(make_engine, arguments, n, prompt_tokens):
    replies = make_engine(MODEL, byte_level()).generate(sampling_params={**ONE_TOKEN, "n": n}, **arguments)
    assert [reply["meta_info"]["prompt_tokens"] for reply in replies] == prompt_tokens
    assert len({reply["meta_info"]["id"] for reply in replies}) == len(prompt_tokens)


@pytest.mark.parametrize(("rid", "ids"), [("job", ["job_0", "job_1"]), (["a", "b"], ["a", "b"])])
def test_the_request_ids_of_a_batch(make_engine, rid, ids):
    engine = make_engine(MODEL)
    for _ in range(2):  # a finished request's id is free again
        assert [reply["meta_info"]["id"] for reply in engine.generate(None, ONE_TOKEN, [[1], [2]], rid=rid)] == ids


def test_128_new_tokens_are_the_default_where_the_context_allows(make_engine):
    params = [None, {}, {"max_new_tokens": None}]
    replies = make_engine(MODEL, context_length=150).generate(None, params, random_prompts(2, 140, 10))
    assert [len(reply["output_ids"]) for reply in replies] == [128, 10, 140]


def test_null_stands_for_a_default_and_arguments_are_left_unchanged(make_engine):
    engine, plain = make_engine(MODEL), {"sampling_seed": 0, "max_new_tokens": 4}
    nulls = dict.fromkeys(["n", "stop", "top_k", "temperature", "logit_bias", "regex", "structural_tag", "seed"])
    params = {**plain, **nulls, "stop_token_ids": []}
    before = copy.deepcopy(params)
    reply = engine.generate(None, params, [1], image_data=None, lora_path=None, return_logprob=None, rid=None)
    assert reply["output_ids"] == engine.generate(None, plain, [1])["output_ids"]
    assert params == before


def test_a_processor_may_be_given_for_each_prompt(make_engine):
    processors = [saying([token])["custom_logit_processor"] for token in (7, 9)]
    replies = make_engine(MODEL).generate(None, ONE_TOKEN, [[1], [1]], custom_logit_processor=processors)
    assert [reply["output_ids"] for reply in replies] == [[7], [9]]


def test_auto_truncation_shortens_the_budget_and_never_the_prompt(make_engine):
    engine = make_engine(tiny_model(), context_length=32, allow_auto_truncate=True)
    assert len(engine.generate(None, {"max_new_tokens": 100}, [1] * 30)["output_ids"]) == 2
    with pytest.raises(ValueError, match="more than the context length"):
        engine.generate(None, {"max_new_tokens": 100}, [1] * 33)
