"""Models with recurrent layers, against transformers: a state has to be right wherever a sample gets it from."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from serving import with_adapter
from support import assert_matches, random_prompts, reference_logprobs
from tiny_tokenizers import EOS, byte_level
from zoo import HYBRIDS, build, classifier, pair, projections

from rollout import OutOfMemoryError
from weight_sync import WeightSync

QWEN = "qwen3_5_text"
PROMPT = random_prompts(41)[0]  # two full pages


def cached_tokens(engine, model, prompt, **options):
    """Of one prompt, whose samples are checked."""
    before = engine.stats()["cached_tokens"]
    batch = engine.rollout([prompt], **{"n": 2, "max_new_tokens": 3, **options})
    assert_matches(model, batch)
    return engine.stats()["cached_tokens"] - before


@pytest.mark.parametrize("family", HYBRIDS)
def test_chunks_groups_preemption_a_push_and_a_release(make_engine, family):
    a, b = pair(family)
    engine = make_engine(a, chunked_prefill_size=23, max_total_tokens=176)
    assert engine.stats()["model_impl"] == "rollout"
    prompts = [*random_prompts(1, 2, 16, 17, seed=1), PROMPT]
    assert_matches(a, engine.rollout(prompts, n=3, max_new_tokens=36, seed=0))
    assert engine.stats()["preemptions"] > 0
    assert cached_tokens(engine, a, PROMPT) in (0, 16, 32)

    WeightSync(b, engine).push()
    assert [cached_tokens(engine, b, PROMPT) for _ in range(2)] == [0, 32]
    engine.release_memory_occupation()
    assert not any(engine.stats()["bytes"].values())
    engine.resume_memory_occupation()
    [scores] = engine.logprobs([PROMPT[:1]], [PROMPT[1:]], temperature=0.7)
    expected = reference_logprobs(b, PROMPT[:1], PROMPT[1:], temperature=0.7)
    torch.testing.assert_close(torch.tensor(scores), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_folder_in_the_published_layout(make_engine, tmp_path, family):
    a, b = pair(family)
    a.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    if family.startswith(("qwen", "nemotron")):  # which have a head for multi-token prediction
        save_file({**load_file(file), "mtp.fc.weight": torch.ones(4, 8)}, file, {"format": "pt"})
    engine = make_engine(tmp_path)
    cached_tokens(engine, a, PROMPT)
    WeightSync(b, engine).push()
    cached_tokens(engine, b, PROMPT)
    engine.update_weights_from_disk(tmp_path)
    assert cached_tokens(engine, a, PROMPT) == 0


def test_a_group_computes_its_prompt_once(make_engine):
    model = pair(QWEN)[0]
    engine = make_engine(model)
    assert_matches(model, engine.rollout([PROMPT], n=8, max_new_tokens=4))
    assert engine.stats()["prefilled_tokens"] == len(PROMPT)


@pytest.mark.parametrize("ending", ["length", "stop"])
def test_the_next_turn_starts_from_the_last_page_of_this_one(make_engine, ending):
    model = pair(QWEN)[0]
    engine, options = make_engine(model), {"max_new_tokens": 30, "seed": 3}
    [ids] = engine.rollout([PROMPT], **options).completion_ids
    if ending == "stop":
        engine.flush_cache()
        stop = next(token for index, token in enumerate(ids) if index >= 24 and token not in ids[:index])
        [ids] = engine.rollout([PROMPT], **{**options, "max_new_tokens": 60}, stop_token_ids=[stop]).completion_ids
    assert cached_tokens(engine, model, PROMPT + ids + [5, 6, 7]) == 64
    assert cached_tokens(engine, model, PROMPT + ids[:20] + [5]) == 32  # a turn that was rendered in another way


def test_so_does_one_after_a_constrained_turn_that_ends_with_its_page(make_engine):
    model = build(QWEN, eos_token_id=EOS)
    engine = make_engine(model, byte_level())
    [ids] = engine.rollout([PROMPT[:10]], regex="[x-z]{37}", max_new_tokens=80, seed=0).completion_ids
    assert len(ids) == 38
    assert cached_tokens(engine, model, PROMPT[:10] + ids + [5, 6, 7]) == 32


def test_a_system_prompt_is_shared_once_two_prompts_have_parted_at_it(make_engine):
    model = pair(QWEN)[0]
    engine = make_engine(model)
    questions = random_prompts(30, 31, 32, seed=2)
    assert [cached_tokens(engine, model, PROMPT + question) for question in questions] == [0, 0, 32]


def test_aborted_samples_go_on(make_engine):
    model = pair(QWEN)[0]
    engine = make_engine(model)
    batch = engine.rollout(random_prompts(9, 20), n=2, max_new_tokens=[12, 200], finish_groups=1)
    assert batch.aborted_rows
    assert_matches(model, engine.continue_rollout(batch))


def test_few_slots_make_samples_wait_and_none_is_an_error(make_engine, monkeypatch):
    model = pair(QWEN)[0]
    engine = make_engine(model)
    states = engine._backend.loop.replicas[0].runner.caches.states
    monkeypatch.setattr(states, "max_pages", 0)
    with pytest.raises(OutOfMemoryError, match="recurrent state"):
        engine.rollout([PROMPT])
    for slots in (1, 3):
        monkeypatch.setattr(states, "max_pages", slots)
        assert_matches(model, engine.rollout([PROMPT, PROMPT[:20]], n=4, max_new_tokens=10))


@pytest.mark.parametrize(
    ("family", "ranks"), [(QWEN, 1), *((family, 1 if family.startswith("granite") else 2) for family in HYBRIDS)]
)
def test_adapters_and_ranks(make_engine, family, ranks):
    model = pair(family)[0]
    tuned = with_adapter(model, targets=projections(model))
    one, engine = make_engine(model), make_engine(model, tp_size=ranks)
    for each in (one, engine):
        each.load_lora_adapter("tuned", tuned)
    assert engine.weights_checksum() == one.weights_checksum()
    assert cached_tokens(engine, model, PROMPT) == 0
    assert [cached_tokens(engine, tuned, PROMPT, lora_path="tuned") for _ in range(2)] == [0, 32]


def test_shared_weights(make_engine):
    model = build(QWEN).to(make_engine(pair(QWEN)[0]).stats()["device"])
    cached_tokens(make_engine(model, share_weights=True), model, PROMPT)


@pytest.mark.parametrize("family", [QWEN, "qwen3_5_moe_text", "lfm2", "nemotron_h"])
def test_deterministic_mode_gives_the_same_bits_in_any_batch_and_when_scoring(make_engine, family):
    model, options = pair(family)[0], {"max_new_tokens": 20, "n": 2, "seed": 1}
    alone = make_engine(model, deterministic=True).rollout([PROMPT], **options)
    assert_matches(model, alone)
    engine = make_engine(model, deterministic=True, chunked_prefill_size=7, max_total_tokens=112)
    crowded = engine.rollout([PROMPT, *random_prompts(3, 18)], **options)
    assert crowded.logprobs[:2] == alone.logprobs
    assert engine.logprobs(alone.prompt_ids, alone.completion_ids) == alone.logprobs


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_conv_bias": False}),
        ("granitemoehybrid", {"time_step_limit": (0.9, 1.1)}),
        ("nemotron_h", {"hybrid_override_pattern": "M-*-M", "mlp_bias": True, "use_bias": True, "time_step_min": 0.05}),
        ("lfm2", {"conv_bias": False, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
    ],
)
def test_other_settings(make_engine, family, overrides):
    model = build(family, **overrides)
    cached_tokens(make_engine(model, chunked_prefill_size=23), model, PROMPT)


def test_a_reward_model(make_engine):
    model = classifier(QWEN)
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT])).logits.item()
    assert make_engine(model).score([PROMPT]) == [pytest.approx(expected, abs=1e-4)]


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({}, {"speculation": "on"}, "cannot take back a wrong draft"),
        ({"linear_key_head_dim": 24}, {}, "a power of two"),
        ({"layer_types": ["linear_attention"] * 3}, {}, "needs one with attention"),
        ({"num_key_value_heads": 4}, {"tp_size": 4}, "key heads of linear attention, 2"),
    ],
)
def test_refusals(make_engine, overrides, options, message):
    with pytest.raises(ValueError, match=message):
        make_engine(build(QWEN, **overrides), **options)
