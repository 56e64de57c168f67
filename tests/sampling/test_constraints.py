"""Regex, JSON-schema and EBNF constraints."""

import json
import math
import re
from unittest import mock

import pytest
import torch
from support import VOCAB, assert_matches, random_prompts, reference_logits, tiny_model
from tiny_tokenizers import EOS, byte_level, ids_of, sentencepiece

from rollout.sampling import grammar

MODEL = tiny_model()
SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "integer", "minimum": 0, "maximum": 99}, "pet": {"enum": ["cat", "犬"]}},
    "required": ["answer", "pet"],
    "additionalProperties": False,
}
OBJECT = r'\{"answer": \d\d?, "pet": "(cat|犬)"\}'
# Each constraint, and a pattern for the same texts.
CONSTRAINTS = [
    ({"regex": r"[a-c]{2,9}( the| cat)\.[0-9]{3}"}, r"[a-c]{2,9}( the| cat)\.[0-9]{3}"),
    ({"regex": "(日本|😀|é){3}"}, "(日本|😀|é){3}"),
    ({"regex": "<think>[ab]{4}</s>"}, "<think>[ab]{4}</s>"),  # an added token, and the text of a special one
    ({"json_schema": SCHEMA}, OBJECT),
    ({"json_schema": json.dumps(SCHEMA)}, OBJECT),
    ({"ebnf": 'root ::= term "+" term\nterm ::= [0-9] | "(" [x-z] ")"'}, r"(\d|\([x-z]\))\+(\d|\([x-z]\))"),
]


@pytest.mark.parametrize("make_tokenizer", [byte_level, sentencepiece])
@pytest.mark.parametrize("pool", [None, 128], ids=["roomy", "preempting"])
def test_each_sample_of_a_mixed_batch_keeps_to_its_constraint(make_engine, make_tokenizer, pool):
    tokenizer = make_tokenizer()
    engine = make_engine(MODEL, tokenizer, max_total_tokens=pool)
    params = [{**constraint, "n": 4, "max_new_tokens": 60, "seed": 0} for constraint, _ in CONSTRAINTS]
    replies = engine.generate(None, params, random_prompts(*[14] * len(params)))
    assert (engine.stats()["preemptions"] > 0) == (pool is not None)
    for row, reply in enumerate(replies):
        assert re.fullmatch(CONSTRAINTS[row // 4][1], reply["text"])
        assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": EOS}


def test_logprobs_are_normalised_over_the_allowed_tokens_unless_raw(make_engine):
    tokenizer, [prompt] = byte_level(), random_prompts(5)
    engine, options = make_engine(MODEL, tokenizer), {"regex": "[x-z]{6}", "temperature": 0.8, "seed": 0}
    batch, raw = engine.rollout([prompt], **options), engine.rollout([prompt], logprob_mode="raw", **options)
    [ids], mask = batch.completion_ids, torch.full((7, VOCAB), -math.inf)
    mask[:6, ids_of(tokenizer, "xyz")] = mask[6, EOS] = 0
    expected = (reference_logits(MODEL, prompt, ids) / 0.8 + mask).log_softmax(-1)[range(7), ids]
    assert batch.logprobs == [pytest.approx(expected.tolist(), abs=1e-4)]
    assert raw.completion_ids == [ids]
    assert_matches(MODEL, raw)


def test_the_constraint_has_the_last_word(make_engine):
    options = {"logit_bias": {9: 100}, "custom_logit_processor": lambda logits, _: torch.zeros_like(logits)}
    assert make_engine(MODEL, byte_level()).rollout([[1]], regex="yes", top_k=1, **options).texts == ["yes"]


@pytest.mark.parametrize("make_tokenizer", [byte_level, sentencepiece])
def test_ids_beyond_the_tokenizer_and_special_tokens_are_never_allowed(make_engine, make_tokenizer):
    tokenizer = make_tokenizer()
    assert len(tokenizer) < VOCAB
    batch = make_engine(MODEL, tokenizer).rollout([[1]], regex="(.|\n)+", max_new_tokens=1, return_candidates=True)
    [[allowed]] = batch.candidates
    assert max(tokenizer.all_special_ids) < min(allowed) < max(allowed) < len(tokenizer)


def test_a_tokenizer_may_have_more_ids_than_the_model(make_engine):
    tokenizer = byte_level()
    tokenizer.add_tokens([f"word{index}" for index in range(100)])
    batch = make_engine(MODEL, tokenizer).rollout([[1]], n=4, regex="word99 [a-z]{4}[0-9]{2}")
    assert all(re.fullmatch("word99 [a-z]{4}[0-9]{2}", text) for text in batch.texts)


@pytest.mark.parametrize("ignore_eos", [False, True])
@pytest.mark.parametrize(("pattern", "length"), [("[x-z]+", 6), ("[x-z]{1,3}", 3)], ids=["can go on", "must end"])
def test_min_new_tokens_holds_as_long_as_the_constraint_can_go_on(make_engine, ignore_eos, pattern, length):
    options = {"regex": pattern, "min_new_tokens": 6, "logit_bias": {EOS: 50}, "ignore_eos": ignore_eos}
    batch = make_engine(MODEL, byte_level()).rollout([[1]], n=2, max_new_tokens=20, **options)
    assert [len(text) for text in batch.texts] == [length] * 2
    assert batch.finish_reasons == ["stop"] * 2


@pytest.mark.parametrize("eos", [EOS, 3, 310], ids=["the tokenizer's", "special", "beyond the tokenizer"])
def test_any_declared_eos_ends_a_complete_text_and_no_other(make_engine, eos):
    engine = make_engine(tiny_model(eos_token_id=[3, 310]), byte_level())
    batch = engine.rollout([[1]], regex="[x-z]{3,}", logit_bias={eos: 50}, max_new_tokens=20)
    assert batch.completion_ids[0][3:] == [eos]


def test_a_constrained_sample_can_run_out_of_tokens(make_engine):
    batch = make_engine(MODEL, byte_level()).rollout([[1]], n=2, regex="x{9}", max_new_tokens=[[4, 0]])
    assert (batch.texts, batch.finish_reasons) == (["xxxx", ""], ["length", "length"])


def test_a_constraint_needs_an_eos_token_from_the_tokenizer_or_the_model(make_engine):
    tokenizer = byte_level()
    tokenizer.eos_token = None
    assert make_engine(tiny_model(eos_token_id=3), tokenizer).rollout([[1]], regex="a").texts == ["a"]
    with pytest.raises(ValueError, match="needs an EOS token"):
        make_engine(MODEL, tokenizer).rollout([[1]], regex="a")


def test_an_added_token_is_drawn_whole_where_the_constraint_spells_it(make_engine):
    tokenizer = byte_level()
    batch = make_engine(MODEL, tokenizer).rollout([[1]], regex="<think> the cat")
    assert batch.completion_ids == [[*ids_of(tokenizer, "<think> the cat"), EOS]]


def test_many_samples_of_one_grammar_have_several_lexers(make_engine, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(2))
    engine = make_engine(MODEL, byte_level(), max_running_requests=160)
    with mock.patch.object(grammar, "compile_grammar", wraps=grammar.compile_grammar) as compiling:
        batch = engine.rollout(random_prompts(5), n=140, regex="[a-c]{2,4}", max_new_tokens=5)
    assert compiling.call_count == 2
    assert all(re.fullmatch("[a-c]{2,4}", text) for text in batch.texts)
