"""Temperature and truncation: what is drawn, and what is reported about it."""

import json
import math

import pytest
import torch
from scipy.stats import chisquare
from support import VOCAB, random_prompts, reference_logits, tiny_model
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

MODEL = tiny_model(num_hidden_layers=1)
TRUNCATIONS = [{}, {"top_k": 6}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 12, "top_p": 0.8, "min_p": 0.3}]
SETTINGS = [{"temperature": temperature, **cut} for temperature in (0, 0.6, 1, 1.5) for cut in TRUNCATIONS]


def distributions(logits, temperature, top_k=VOCAB, top_p=1.0, min_p=0.0):
    """The logprobs of each mode, from transformers' own warpers in transformers' order."""
    kept = tempered = logits / (temperature or 1)
    for warper in TopKLogitsWarper(top_k if temperature else 1), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p):
        kept = warper(None, kept)
    return {"raw": logits.log_softmax(-1), "tempered": tempered.log_softmax(-1), "sampled": kept.log_softmax(-1)}


def generate_with_each_setting(engine, extra, **arguments):
    """One batch that mixes all the settings. Yields each reply with its reference distributions."""
    prompts = random_prompts(*range(3, 3 + len(SETTINGS)))
    params = [{**setting, **extra, "max_new_tokens": 6, "sampling_seed": i} for i, setting in enumerate(SETTINGS)]
    replies = engine.generate(input_ids=prompts, sampling_params=params, return_logprob=True, **arguments)
    for prompt, setting, reply in zip(prompts, SETTINGS, replies, strict=True):
        yield reply, distributions(reference_logits(MODEL, prompt, reply["output_ids"]), **setting)


def assert_triples(triples, ids, logprobs):
    assert [token for _, token, _ in triples] == ids
    assert [logprob for logprob, _, _ in triples] == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize("mode", ["tempered", "raw", "sampled", None])
def test_logprobs_follow_the_formula_of_their_mode(make_engine, mode):
    for reply, expected in generate_with_each_setting(make_engine(MODEL), {"logprob_mode": mode}):
        ids = reply["output_ids"]
        assert expected["sampled"][range(6), ids].isfinite().all(), "a truncated token was drawn"
        assert_triples(reply["meta_info"]["output_token_logprobs"], ids, expected[mode or "tempered"][range(6), ids])


@pytest.mark.parametrize("mode", ["tempered", "raw", "sampled"])
def test_details_describe_the_distribution_of_their_mode(make_engine, mode):
    options, chosen = {"logprob_mode": mode, "return_entropy": True, "return_candidates": True}, [319, 0, 7]
    replies = generate_with_each_setting(make_engine(MODEL), options, top_logprobs_num=4, token_ids_logprob=chosen)
    for reply, expected in replies:
        meta, ids = reply["meta_info"], reply["output_ids"]
        assert_triples(meta["output_token_logprobs"], ids, expected[mode][range(6), ids])
        entropies = torch.distributions.Categorical(logits=expected[mode]).entropy()
        assert meta["output_token_entropies"] == pytest.approx(entropies.tolist(), abs=1e-4)
        assert meta["output_token_candidates"] == [p.isfinite().nonzero()[:, 0].tolist() for p in expected["sampled"]]
        for position, logprobs in enumerate(expected[mode]):
            top = logprobs.topk(min(4, int(logprobs.isfinite().sum())))
            assert_triples(meta["output_top_logprobs"][position], top.indices.tolist(), top.values)
            finite = logprobs[chosen].clamp(min=torch.finfo(torch.float32).min)
            assert_triples(meta["output_token_ids_logprobs"][position], chosen, finite)


def test_each_prompt_gets_the_details_that_it_asked_for(make_engine):
    replies = make_engine(MODEL).generate(
        input_ids=random_prompts(4, 4, 4),
        sampling_params=[{"max_new_tokens": 2, "return_entropy": index == 2} for index in range(3)],
        return_logprob=[True, True, False],
        top_logprobs_num=[1, 3, 0],
        token_ids_logprob=[[5, 6], None, None],
    )
    first, second, third = (reply["meta_info"] for reply in replies)
    assert [len(top) for top in first["output_top_logprobs"] + second["output_top_logprobs"]] == [1, 1, 3, 3]
    assert [token for _, token, _ in first["output_token_ids_logprobs"][1]] == [5, 6]
    assert not {"output_token_ids_logprobs", "output_token_entropies"} & set(second)
    assert [name for name in third if name.startswith("output")] == ["output_token_entropies"]


def assert_drawn_from(tokens, probabilities):
    counts, expected = torch.bincount(torch.tensor(tokens), minlength=VOCAB), probabilities.double() * len(tokens)
    assert counts[expected == 0].sum() == 0
    # The test needs about five draws in each cell, so the rare tokens share one.
    cells = [expected == 0, (expected > 0) & (expected < 5), *torch.eye(VOCAB, dtype=bool)[expected >= 5]]
    cells = [cell for cell in cells if expected[cell].sum() > 0]
    observed, wanted = (torch.stack([x[cell].sum() for cell in cells]).double() for x in (counts, expected))
    if len(cells) > 1:
        assert chisquare(observed, wanted * len(tokens) / wanted.sum()).pvalue > 1e-4


def test_draws_pass_a_chi_square_test(make_engine):
    [prompt], n = random_prompts(5), 300
    params = [{**setting, "n": n, "max_new_tokens": 1, "sampling_seed": i} for i, setting in enumerate(SETTINGS)]
    replies = make_engine(MODEL).generate(input_ids=[prompt] * len(params), sampling_params=params)
    logits = reference_logits(MODEL, prompt, [0])
    for index, setting in enumerate(SETTINGS):
        tokens = [reply["output_ids"][0] for reply in replies[index * n : (index + 1) * n]]
        assert_drawn_from(tokens, distributions(logits, **setting)["sampled"][0].exp())


def test_noise_is_fresh_at_each_position(make_engine):
    """At this temperature the model does not matter, so any pattern in the tokens is the noise's."""
    batch = make_engine(MODEL).rollout([[1]], n=32, temperature=1e9, max_new_tokens=100, seed=0)
    ids = torch.tensor(batch.completion_ids)
    for tokens in ids, (ids[:, 1:] - ids[:, :-1]) % VOCAB, (ids[1:] - ids[:-1]) % VOCAB:
        assert_drawn_from(tokens.flatten().tolist(), torch.full((VOCAB,), 1 / VOCAB))


@pytest.mark.parametrize(
    "narrow", [{"top_k": 1}, {"top_p": 1e-9}, {"top_p": 1e-60}, {"min_p": 1}, {"temperature": 2e-6}], ids=str
)
def test_the_narrowest_settings_are_greedy(make_engine, narrow):
    [prompt] = random_prompts(5)
    [ids] = make_engine(MODEL).rollout([prompt], max_new_tokens=8, **narrow).completion_ids
    assert ids == reference_logits(MODEL, prompt, ids).argmax(-1).tolist()


@pytest.mark.parametrize("mode", ["tempered", "sampled"])
def test_a_reply_at_a_low_temperature_is_strict_json(make_engine, mode):
    params = {"temperature": 0.01, "top_p": 0.9, "logit_bias": {3: -math.inf}, "max_new_tokens": 8}
    reply = make_engine(MODEL).generate(
        input_ids=[1, 2, 3],
        sampling_params={**params, "logprob_mode": mode, "return_entropy": True, "return_candidates": True},
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=5,
        token_ids_logprob=[3],
    )
    assert json.loads(json.dumps(reply, allow_nan=False)) == reply
    assert mode == "sampled" or {len(top) for top in reply["meta_info"]["output_top_logprobs"]} == {5}
