"""The trainer's call, and what it returns."""

import asyncio
import pickle

import pytest
import torch
from support import assert_matches, random_prompts, reference_logits, tiny_model
from tiny_tokenizers import EOS, PAD, byte_level

from rollout import Rollouts

MODEL = tiny_model()
PROMPTS = random_prompts(3, 20)


def test_sample_k_of_prompt_i_is_row_i_times_n_plus_k(make_engine):
    engine = make_engine(MODEL, byte_level())
    batch = engine.rollout(PROMPTS, n=3, max_new_tokens=[[1, 0, 9], 4], ignore_eos=True)
    assert len(batch) == len(set(batch.seeds)) == 6
    assert batch.prompt_ids == [PROMPTS[0]] * 3 + [PROMPTS[1]] * 3
    assert [len(ids) for ids in batch.completion_ids] == [1, 0, 9, 4, 4, 4]
    assert batch.weight_versions == [[0] * len(ids) for ids in batch.completion_ids]
    assert batch.finish_reasons == ["length"] * 6
    known = [[token for token in ids if token < len(engine.tokenizer)] for ids in batch.completion_ids]
    assert batch.texts == [engine.tokenizer.decode(ids, skip_special_tokens=True) for ids in known]
    assert batch.top_logprobs is batch.token_ids_logprobs is batch.entropies is batch.candidates is None
    assert_matches(MODEL, batch)


def test_the_default_length_is_what_the_context_leaves(make_engine):
    engine = make_engine(MODEL, context_length=32)
    batch = engine.rollout(PROMPTS)
    assert [len(ids) for ids in batch.completion_ids] == [29, 12]
    assert [len(row) for row in engine.logprobs(batch.prompt_ids, batch.completion_ids)] == [29, 12]


def test_the_sampling_defaults_of_a_checkpoint_are_not_used(make_engine):
    model = tiny_model()
    model.generation_config.update(do_sample=True, temperature=0.1, top_k=1, repetition_penalty=2.0, max_new_tokens=2)
    options = {"n": 4, "seed": 0, "max_new_tokens": 8}
    assert make_engine(model).rollout(PROMPTS, **options) == make_engine(MODEL).rollout(PROMPTS, **options)


def test_details_on_request(make_engine):
    asked = {"top_logprobs_num": 3, "token_ids_logprob": [8], "return_entropy": True, "return_candidates": True}
    batch = make_engine(MODEL).rollout(PROMPTS, n=2, max_new_tokens=[[2, 5], 3], top_k=3, **asked)
    for row, (prompt, ids) in enumerate(zip(batch.prompt_ids, batch.completion_ids, strict=True)):
        logprobs = reference_logits(MODEL, prompt, ids).log_softmax(-1)
        values, best = (x.tolist() for x in logprobs.topk(3))
        assert [list(top) for top in batch.top_logprobs[row]] == best
        assert [list(top.values()) for top in batch.top_logprobs[row]] == [pytest.approx(v, abs=1e-4) for v in values]
        assert batch.token_ids_logprobs[row] == [{8: pytest.approx(v, abs=1e-4)} for v in logprobs[:, 8].tolist()]
        assert batch.entropies[row] == pytest.approx(torch.special.entr(logprobs.exp()).sum(1).tolist(), abs=1e-4)
        assert batch.candidates[row] == list(map(sorted, best))


@pytest.mark.parametrize(("pad_token", "pad"), [("<pad>", PAD), (None, EOS)])
def test_to_tensors_pads_prompts_left_and_completions_right(make_engine, pad_token, pad):
    tokenizer = byte_level()
    tokenizer.pad_token = pad_token
    batch = make_engine(MODEL, tokenizer).rollout([[7], [PAD, 8, 9]], max_new_tokens=[2, 1], ignore_eos=True)
    (first, second), (first_logprobs, second_logprobs) = batch.completion_ids, batch.logprobs
    tensors = batch.to_tensors()
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == {
        "prompt_ids": [[pad, pad, 7], [PAD, 8, 9]],
        "prompt_mask": [[0, 0, 1], [1, 1, 1]],
        "completion_ids": [first, [*second, pad]],
        "completion_mask": [[1, 1], [1, 0]],
        "logprobs": [first_logprobs, [*second_logprobs, 0]],
    }
    assert [tensor.dtype for tensor in tensors.values()] == [torch.int64] * 4 + [torch.float32]
    assert not any(tensor.is_inference() for tensor in tensors.values())
    assert all(tensor.is_meta for tensor in batch.to_tensors("meta").values())


def test_no_prompts_give_no_rows(make_engine):
    batch = make_engine(MODEL, byte_level()).rollout([], n=4)
    assert (len(batch), batch.texts) == (0, [])
    assert {tensor.shape for tensor in batch.to_tensors().values()} == {(0, 0)}


def test_editing_a_row_changes_neither_its_siblings_nor_its_text(make_engine):
    engine, options = make_engine(MODEL, byte_level()), {"n": 2, "seed": 0, "max_new_tokens": 5}
    batch = engine.rollout(PROMPTS, **options)
    batch.prompt_ids[0].clear()
    batch.completion_ids[0].clear()
    assert batch.prompt_ids[1] == PROMPTS[0]
    assert batch.texts == engine.rollout(PROMPTS, **options).texts


def test_a_pickle_holds_the_texts_and_nothing_of_the_engine(make_engine):
    engine = make_engine(MODEL, byte_level())
    options = {"stop": "e", "custom_logit_processor": lambda logits, _: logits, "return_entropy": True}
    batch = engine.rollout(PROMPTS, n=2, max_new_tokens=8, **options)
    engine.shutdown()
    data = pickle.dumps(batch)
    assert b"transformers" not in data
    copy = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert copy == batch
    assert copy.texts == batch.texts


def test_without_a_tokenizer_there_are_ids_but_no_texts(make_engine):
    batch = pickle.loads(pickle.dumps(make_engine(MODEL).rollout(PROMPTS, max_new_tokens=2)))
    assert_matches(MODEL, batch)
    with pytest.raises(ValueError, match="needs a tokenizer"):
        _ = batch.texts


def test_async_calls_give_what_blocking_ones_do(make_engine):
    engine, options = make_engine(MODEL), {"seed": 3, "max_new_tokens": 6}

    async def all_three():
        calls = engine.async_rollout(PROMPTS, n=2, **options), engine.async_generate(None, options, PROMPTS)
        return *await asyncio.gather(*calls), engine.rollout(PROMPTS, n=2, **options)

    batch, replies, blocking = asyncio.run(all_three())
    assert batch.completion_ids == blocking.completion_ids
    assert [r["output_ids"] for r in replies] == [r["output_ids"] for r in engine.generate(None, options, PROMPTS)]


def test_a_call_can_be_made_in_parts(make_engine):
    engine, prompts = make_engine(tiny_model(), byte_level()), random_prompts(5, 9, 7)
    options = {"n": 2, "max_new_tokens": 6, "seed": 3, "return_entropy": True}
    whole = engine.rollout(prompts, **options)
    parts = [engine.rollout(prompts[:1], **options), engine.rollout(prompts[1:], prompt_indices=[1, 2], **options)]
    joined = Rollouts.concat([parts[0], engine.rollout([]), pickle.loads(pickle.dumps(parts[1]))])
    assert (joined.seeds, joined.completion_ids, joined.texts) == (whole.seeds, whole.completion_ids, whole.texts)
    assert (len(joined.entropies), joined.top_logprobs) == (6, None)
    with pytest.raises(ValueError, match="only some of the batches have entropies"):
        Rollouts.concat([whole, engine.rollout(prompts, max_new_tokens=1)])
    with pytest.raises(ValueError, match="prompt 7: the prompt is empty"):
        engine.rollout([[]], prompt_indices=[7])
