"""Logprobs of tokens that were given rather than drawn."""

from concurrent import futures

import psutil
import pytest
import torch
from support import random_prompts, reference_logits, reference_logprobs, tiny_model
from zoo import build

MODEL = tiny_model(num_hidden_layers=1)
[PROMPT] = random_prompts(70)


def assert_scored(reply, prompt, start):
    triples = reply["meta_info"]["input_token_logprobs"]
    assert [token for _, token, _ in triples] == prompt[start:]
    if triples:
        assert triples[0][0] is None
        expected = reference_logprobs(MODEL, prompt[: start + 1], prompt[start + 1 :]).tolist()
        assert [logprob for logprob, _, _ in triples[1:]] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("chunk", [7, 256])
@pytest.mark.parametrize("new_tokens", [0, 2])
def test_scoring_starts_at_logprob_start_len_and_so_ends_the_use_of_the_cache(make_engine, chunk, new_tokens):
    engine = make_engine(MODEL, chunked_prefill_size=chunk)
    engine.rollout([PROMPT], max_new_tokens=1)
    # None of these may touch the prompt's logprobs.
    params = {"temperature": 0.5, "top_k": 2, "repetition_penalty": 2, "n": 3, "max_new_tokens": new_tokens}
    for start in 0, 1, 15, 16, 17, 48, 68, 69, 70:
        replies = engine.generate(None, params, PROMPT, return_logprob=True, logprob_start_len=start)
        for reply in replies:
            assert_scored(reply, PROMPT, start)
            assert reply["meta_info"]["cached_tokens"] == start // 16 * 16
            assert len(reply["output_ids"]) == new_tokens


def test_equal_prompts_are_each_scored_from_their_own_start(make_engine):
    starts = [-1, 30, 0, 30]
    replies = make_engine(MODEL).generate(
        None, {"max_new_tokens": 1}, [PROMPT] * 4, return_logprob=True, logprob_start_len=starts
    )
    for reply, start in zip(replies, starts, strict=True):
        assert_scored(reply, PROMPT, len(PROMPT) if start < 0 else start)


def test_a_group_larger_than_the_engine_is_scored_once_through_preemptions(make_engine):
    engine = make_engine(MODEL, max_running_requests=4, max_total_tokens=176, chunked_prefill_size=24)
    prompts = random_prompts(30, 45)
    replies = engine.generate(None, {"n": 6, "max_new_tokens": 50}, prompts, return_logprob=True, logprob_start_len=3)
    assert engine.stats()["preemptions"]
    for row, reply in enumerate(replies):
        assert_scored(reply, prompts[row // 6], 3)


def test_top_and_chosen_logprobs_of_a_prompt(make_engine):
    options = {"logprob_start_len": 20, "top_logprobs_num": 3, "token_ids_logprob": [9, 4]}
    engine = make_engine(MODEL, chunked_prefill_size=16)
    meta = engine.generate(None, {"max_new_tokens": 0}, PROMPT, return_logprob=True, **options)["meta_info"]
    top, chosen = meta["input_top_logprobs"], meta["input_token_ids_logprobs"]
    assert top[0] is chosen[0] is None
    logprobs = reference_logits(MODEL, PROMPT[:21], PROMPT[21:]).log_softmax(-1)
    for line, best, picked in zip(logprobs, top[1:], chosen[1:], strict=True):
        ids = [*line.topk(3).indices.tolist(), 9, 4]
        assert best + picked == [[pytest.approx(line[token].item(), abs=1e-4), token, None] for token in ids]
    assert meta["output_token_logprobs"] == meta["output_top_logprobs"] == []
    assert meta["finish_reason"] == {"type": "length", "length": 0}


@pytest.mark.parametrize("temperature", [0, 0.6, 1])
def test_logprobs_of_given_completions(make_engine, temperature):
    engine = make_engine(MODEL, chunked_prefill_size=32)
    prompts, completions = [[4], PROMPT, PROMPT, PROMPT, [5]], random_prompts(40, 1, 25, 0, 0, seed=1)
    got = engine.logprobs(prompts, completions, temperature)
    assert engine.stats()["cached_tokens"], "completions of one prompt share its pages"
    for prompt, completion, logprobs in zip(prompts, completions, got, strict=True):
        expected = reference_logprobs(MODEL, prompt, completion, temperature or 1)
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert engine.logprobs([], []) == []
    assert engine.logprobs([], [], top_logprobs_num=2) == ([], [])


def peak_growth(device, work):
    """What `work` returns, and the most bytes in use while it ran, above those in use before."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before, result = torch.cuda.memory_allocated(device), work()
        return result, torch.cuda.max_memory_allocated(device) - before
    process = psutil.Process()
    before = peak = process.memory_info().rss
    with futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while not futures.wait([running], 0.005).done:
            peak = max(peak, process.memory_info().rss)
    return running.result(), peak - before


def test_scoring_long_prompts_with_a_large_vocabulary_takes_bounded_memory(make_engine):
    vocab, chunk = 32768, 8192
    model = tiny_model(vocab_size=vocab)
    engine = make_engine(model, chunked_prefill_size=chunk)
    completions = random_prompts(*[200] * 50, vocab=vocab)
    got, growth = peak_growth(engine.stats()["device"], lambda: engine.logprobs([[1]] * 50, completions))
    assert growth < vocab * 4 * chunk / 4, "not even one step's logits may be held at once"
    assert got[-1] == pytest.approx(reference_logprobs(model, [1], completions[-1]).tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "phi3", "qwen3_5_text", "deepseek_v3", "gpt2"])
def test_completions_of_one_prompt_share_it_to_the_token(make_engine, family):
    model = build(family)
    engine = make_engine(model, chunked_prefill_size=40)
    prompts = [prompt for prompt in random_prompts(45, 33, 32) for _ in range(3)]
    completions = random_prompts(*[30, 1, 7] * 3, seed=1)
    for prompt, completion, got in zip(prompts, completions, engine.logprobs(prompts, completions), strict=True):
        assert got == pytest.approx(reference_logprobs(model, prompt, completion).tolist(), abs=1e-4)
    assert engine.stats()["prefilled_tokens"] == 45 + 33 + 32 + 3 * (38 + 2)
