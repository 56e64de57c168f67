"""Penalties, logit bias, min_new_tokens and custom processors: their formulas, and their order."""

import asyncio
import math

import pytest
import torch
from support import VOCAB, assert_matches, random_prompts, reference_logits, tiny_model
from transformers import RepetitionPenaltyLogitsProcessor

MODEL = tiny_model(num_hidden_layers=1)
STOP = 11


def scale(logits, rows):
    """Commutes with none of the other adjustments, and reads everything that it is given."""
    for line, row in zip(logits, rows, strict=True):
        line *= row["factor"]
        line[[*row["prompt_ids"], *row["output_ids"]][-1]] += 1
    return logits


# A few favoured tokens make the completions repeat themselves, which is what the penalties are about.
FAVOURED = {"logit_bias": {5: 7.0, 6: 7.0, "7": 6.5}}
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3}
LATE_STOP = {"min_new_tokens": 9, "stop_token_ids": [STOP]}
SETTINGS = [
    {},
    FAVOURED,
    {"logit_bias": dict.fromkeys(range(20, VOCAB), -math.inf)},
    {"repetition_penalty": 1.8},
    {"repetition_penalty": 0.5},
    {"presence_penalty": 1.5, **FAVOURED},
    {"presence_penalty": -2},
    {"frequency_penalty": 0.7, **FAVOURED},
    {"frequency_penalty": -1},
    {**LATE_STOP, "logit_bias": {STOP: 30}},
    {"custom_logit_processor": scale, "custom_params": {"factor": 0.5}},
    {**PENALTIES, **FAVOURED, **LATE_STOP, "temperature": 0.7},
    {**PENALTIES, **FAVOURED, **LATE_STOP, "custom_logit_processor": scale, "custom_params": {"factor": 1.5}},
]


def adjusted(logits, prompt, drawn, setting):
    repetition = RepetitionPenaltyLogitsProcessor(float(setting.get("repetition_penalty", 1)))
    logits = repetition(torch.tensor([prompt + drawn]), logits[None])[0]
    counts = torch.bincount(torch.tensor(drawn, dtype=torch.long), minlength=VOCAB)
    logits = logits - setting.get("presence_penalty", 0) * (counts > 0) - setting.get("frequency_penalty", 0) * counts
    for token, shift in setting.get("logit_bias", {}).items():
        logits[int(token)] += shift
    if len(drawn) < setting.get("min_new_tokens", 0):
        logits[STOP] = -math.inf
    if "custom_logit_processor" in setting:
        [logits] = scale(logits[None], [{**setting["custom_params"], "prompt_ids": prompt, "output_ids": drawn}])
    return logits / setting.get("temperature", 1)


@pytest.mark.parametrize("mode", ["tempered", "raw"])
@pytest.mark.parametrize("lockstep", [False, True], ids=["launched ahead", "with processors"])
@pytest.mark.parametrize("pool", [None, 160], ids=["roomy", "preempting"])
def test_a_mixed_batch_follows_the_formulas(make_engine, mode, lockstep, pool):
    engine = make_engine(MODEL, max_total_tokens=pool)
    settings = [setting for setting in SETTINGS if lockstep or "custom_logit_processor" not in setting]
    prompts = [[5, 5, *rest] for rest in random_prompts(*range(8, 8 + len(settings)))]
    params = [{**setting, "n": 2, "max_new_tokens": 24, "seed": 0, "logprob_mode": mode} for setting in settings]
    replies = engine.generate(input_ids=prompts, sampling_params=params, return_logprob=True)
    assert (engine.stats()["preemptions"] > 0) == (pool is not None)
    for row, reply in enumerate(replies):
        prompt, setting, ids = prompts[row // 2], settings[row // 2], reply["output_ids"]
        logits = reference_logits(MODEL, prompt, ids)
        if mode != "raw":
            logits = torch.stack([adjusted(line, prompt, ids[:i], setting) for i, line in enumerate(logits)])
        expected = logits.log_softmax(-1)[range(len(ids)), ids].tolist()
        got = [logprob for logprob, _, _ in reply["meta_info"]["output_token_logprobs"]]
        assert got == pytest.approx(expected, abs=1e-4), setting


def test_greedy_text_under_a_repetition_penalty_is_that_of_transformers(make_engine):
    [prompt], options = random_prompts(60), {"repetition_penalty": 1.5, "max_new_tokens": 30}
    expected = MODEL.generate(torch.tensor([prompt]), do_sample=False, **options)[0, len(prompt) :].tolist()
    engine = make_engine(MODEL)
    assert engine.rollout([prompt], temperature=0, **options).completion_ids == [expected]
    assert engine.rollout([prompt], temperature=0, max_new_tokens=30).completion_ids != [expected]


def test_truncation_applies_to_the_adjusted_logits(make_engine):
    options = {"logit_bias": {1: 40, 2: 40}, "top_k": 2, "return_candidates": True, "logprob_mode": "raw"}
    batch = make_engine(MODEL).rollout(random_prompts(5), max_new_tokens=4, **options)
    assert batch.candidates == [[[1, 2]] * 4]
    assert_matches(MODEL, batch)


@pytest.mark.parametrize("least", [0, 1, 6])
def test_a_stop_token_comes_right_after_min_new_tokens(make_engine, least):
    options = {"stop_token_ids": [STOP], "logit_bias": {STOP: 50}, "min_new_tokens": least}
    batch = make_engine(MODEL).rollout(random_prompts(5), n=3, max_new_tokens=20, **options)
    assert [ids.index(STOP) for ids in batch.completion_ids] == [least] * 3


def test_a_processor_is_called_once_a_step_with_the_rows_of_its_request(make_engine):
    calls = []

    def watch(logits, rows):
        calls.append((logits.shape, logits.dtype, rows))
        return logits.cpu().double()  # it need not come back as it went

    options = {"custom_logit_processor": watch, "custom_params": {"key": "value"}}
    batch = make_engine(MODEL).rollout([[1, 2], [3]], n=2, max_new_tokens=3, **options)
    assert_matches(MODEL, batch)
    assert len(calls) == 3
    for step, (shape, dtype, rows) in enumerate(calls):
        assert (shape, dtype) == ((4, VOCAB), torch.float32)
        samples = zip(batch.prompt_ids, batch.completion_ids, strict=True)
        assert rows == [{"key": "value", "prompt_ids": prompt, "output_ids": ids[:step]} for prompt, ids in samples]


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda logits: 1 / 0, ZeroDivisionError, "division"),
        (lambda logits: next(iter(())), RuntimeError, "StopIteration"),
        (lambda logits: None, ValueError, "must return a tensor of shape"),
        (lambda logits: logits[0], ValueError, "must return a tensor of shape"),
        (lambda logits: logits * math.nan, RuntimeError, "no valid distribution"),
        (lambda logits: logits - math.inf, RuntimeError, "no valid distribution"),
    ],
    ids=["raises", "StopIteration", "None", "wrong shape", "NaN", "nothing allowed"],
)
def test_a_faulty_processor_fails_only_its_own_request(make_engine, fault, error, message):
    engine = make_engine(MODEL)

    def processor(logits, rows):
        return fault(logits) if len(rows[0]["output_ids"]) == 2 else logits

    async def together():
        engine.pause_generation("in_place")  # so that both start in one step
        good = asyncio.create_task(engine.async_rollout([[1, 2]], n=2, max_new_tokens=12))
        bad = asyncio.create_task(engine.async_rollout([[1, 2]], n=2, top_p=0.9, custom_logit_processor=processor))
        await asyncio.sleep(0)
        engine.continue_generation()
        with pytest.raises(error, match=message):
            await asyncio.wait_for(bad, 30)
        return await good

    batch = asyncio.run(together())
    assert batch.finish_reasons == ["length"] * 2
    assert_matches(MODEL, batch)
