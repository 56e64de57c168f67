"""Options cost the host little for each token, and change nothing by that."""

import gc
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name

import numpy as np
import pytest
import torch
from support import random_prompts, reference_logits, tiny_model
from tiny_tokenizers import byte_level, ids_of, sentencepiece

from rollout.common.sampling_params import SamplingParams
from rollout.sampling.details import PendingDetails
from rollout.text.stops import StopFilters, StopWatcher
from rollout.text.tokenizer import Tokenizer

MODEL = tiny_model(num_hidden_layers=1)
DETAILS = {"top_logprobs_num": 3, "token_ids_logprob": [5, 1], "return_entropy": True, "return_candidates": True}
PIECES = [*"ab<>/ .\n日本é", "answer", "</a>", " the", "END.", "<|turn|>", "<think>", "\n\n"]


@pytest.mark.parametrize("make_tokenizer", [byte_level, sentencepiece])
def test_skipping_what_the_filter_rules_out_finds_the_same_stops_and_texts(make_tokenizer):
    inner, chance = make_tokenizer(), random.Random(0)
    tokenizer, prompt, found, skipped = Tokenizer(inner), np.array([1], np.int32), 0, 0
    filters = StopFilters(tokenizer)
    for _ in range(400):
        ids = ids_of(inner, "".join(chance.choices(PIECES, k=40)))
        for _ in range(4):  # broken characters, and ids without text
            ids.insert(chance.randrange(len(ids)), chance.randrange(len(inner) + 30))
        text = tokenizer.decode(ids)
        stops = [text[at : at + chance.randint(1, 14)] for at in chance.sample(range(len(text)), 2)]
        switches = {name: chance.random() < 0.5 for name in ("no_stop_trim", "skip_special_tokens")}
        params, least = SamplingParams(stop=tuple(stops), **switches), chance.choice([0, 30])
        if (stop_filter := filters.of(params)) is None:
            continue
        each, bulk = (StopWatcher(tokenizer, params, prompt, stop_filter) for _ in range(2))
        for count, token in enumerate(ids, 1):
            expected = each.accept(token, count >= least)
            if int(stop_filter.classes.take(token, mode="clip")) & stop_filter.wanted:
                bulk.skip(ids[: count - 1])
                assert bulk.accept(token, count >= least) == expected
            else:
                assert expected is None
                skipped += 1
            if expected or chance.random() < 0.1:
                bulk.skip(ids[:count])
                assert bulk.settled == each.settled
            if expected:
                found += 1
                break
    assert found > 200
    assert skipped > 5000


@pytest.mark.parametrize("speculation", ["off", "on"])
def test_a_stop_string_cuts_tokens_and_details_alike(make_engine, speculation, monkeypatch):
    engine = make_engine(MODEL, byte_level(), speculation=speculation, disable_cuda_graph=True)
    options = {"max_new_tokens": 80, "ignore_eos": True, "seed": 1, "top_k": 4, **DETAILS}
    whole = engine.rollout([[5, 6]], **options)
    [ids], decode = whole.completion_ids, engine.tokenizer.decode
    stop = decode(ids[50:70]).rstrip("\ufffd ")[-8:]
    end = next(at for at in range(80) if stop in decode(ids[:at]))
    shown, accept = [], StopWatcher.accept
    monkeypatch.setattr(StopWatcher, "accept", lambda *given, **more: shown.append(0) or accept(*given, **more))
    batch = engine.rollout([[5, 6]], stop=stop, **options)
    assert (batch.completion_ids, batch.finish_reasons) == ([ids[:end]], ["stop"])
    assert batch.candidates == [whole.candidates[0][:end]]
    assert batch.entropies[0] == pytest.approx(whole.entropies[0][:end], abs=1e-4)
    assert 0 < len(shown) < end / 2


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_details_come_with_drafts_and_with_several_steps_at_once(make_engine, backend):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny_model(vocab_size=12, initializer_range=0.1, num_hidden_layers=1, **sizes)
    engine = make_engine(model, speculation="on", attention_backend=backend)
    engine._backend.loop.replicas[0].scheduler._decodes._max_repeats = 2
    prompts = random_prompts(30, vocab=12)
    options = {"max_new_tokens": [[9, 20]] if backend == "triton" else [[9, 60]], "temperature": 0.5, "top_k": 3}
    batch = engine.rollout(prompts, n=2, seed=0, **options, **DETAILS)
    assert engine.stats()["accepted_tokens"]
    for row, ids in enumerate(batch.completion_ids):
        logprobs = (reference_logits(model, prompts[0], ids) / 0.5).log_softmax(1)
        top = logprobs.topk(3)
        assert [[*each] for each in batch.top_logprobs[row]] == top.indices.tolist()
        assert batch.candidates[row] == top.indices.sort().values.tolist()
        assert [each[token] for each, token in zip(batch.top_logprobs[row], ids, strict=True)] == batch.logprobs[row]
        chosen = torch.tensor([[*each.values()] for each in batch.token_ids_logprobs[row]])
        torch.testing.assert_close(chosen, logprobs[:, [5, 1]], rtol=0, atol=1e-4)
        entropies = torch.special.entr(logprobs.exp()).sum(1)
        torch.testing.assert_close(torch.tensor(batch.entropies[row]), entropies, rtol=0, atol=1e-4)


def test_details_change_no_logprob_and_build_no_objects_until_they_are_read(make_engine):
    engine = make_engine(MODEL, disable_radix_cache=True)
    options = {"prompts": random_prompts(4), "n": 8, "max_new_tokens": 100, "seed": 0, "top_p": 0.9}
    plain = engine.rollout(**options)
    gc.collect()
    before = len(gc.get_objects())
    batch = engine.rollout(**options, **DETAILS)
    assert len(gc.get_objects()) - before < 800
    assert (batch.completion_ids, batch.logprobs) == (plain.completion_ids, plain.logprobs)
    copied = pickle.loads(pickle.dumps(batch))
    assert copied == batch
    assert type(copied.top_logprobs[7][99]) is dict
    assert batch.candidates is batch.candidates


def test_no_candidates_are_listed_for_rows_that_have_ended(make_engine, monkeypatch):
    """They ride along in the step that was launched ahead, with no threshold: all the vocabulary would be theirs."""
    engine, entries, result = make_engine(MODEL), [], PendingDetails.result

    def counted(*given):
        described = result(*given)
        entries.extend(described.entries.tolist())
        return described

    options = {"prompts": [[1, 2]], "max_new_tokens": 8, "top_k": 2, "return_candidates": True}
    first = engine.rollout(**options).candidates[0][0]
    monkeypatch.setattr(PendingDetails, "result", counted)
    assert engine.rollout(**options, n=4, stop_token_ids=first).candidates == [[first]] * 4
    engine.flush_cache()  # which waits for that step
    assert entries[:8] == [2] * 4 + [0] * 4
    assert not any(entries[8:])


@pytest.mark.parametrize(
    ("slow", "option"),
    [
        ("text.tokenizer.Tokenizer.token_texts", {"stop": "a"}),
        ("sampling.grammar._Vocabulary.__init__", {"regex": "a"}),
    ],
)
def test_callers_that_come_together_read_the_vocabulary_once(make_engine, monkeypatch, slow, option):
    tokenizer, calls, real = byte_level(), [], resolve_name(f"rollout.{slow}")
    engine = make_engine(tiny_model(eos_token_id=tokenizer.eos_token_id), tokenizer)
    monkeypatch.setattr(f"rollout.{slow}", lambda *given: calls.append(time.sleep(0.2)) or real(*given))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: engine.rollout([[5]], max_new_tokens=1, **option), range(4)))
    assert len(calls) == 1


def test_a_processor_runs_while_the_next_forward_pass_is_already_launched(make_engine):
    engine, seen = make_engine(MODEL), []
    scheduler = engine._backend.loop.replicas[0].scheduler
    commit = scheduler.commit
    scheduler.commit = lambda *given: seen.append(scheduler._planned - scheduler._committed) or commit(*given)

    def count_up(logits, rows):
        return torch.nn.functional.one_hot(torch.tensor([len(rows[0]["output_ids"])]), logits.shape[1]).log()

    assert engine.rollout([[1]], max_new_tokens=5, custom_logit_processor=count_up).completion_ids == [[0, 1, 2, 3, 4]]
    assert seen == [2, 2, 2, 2, 1]
