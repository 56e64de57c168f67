"""The engine's logprobs against transformers' forward pass, for each kind of model and each way of scheduling it."""

import copy

import pytest
import torch
from support import SMOLLM, assert_matches, gaps, random_prompts, reference_logprobs, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


def windows(*kinds, size=12):
    return {"use_sliding_window": True, "sliding_window": size, "layer_types": [f"{kind}_attention" for kind in kinds]}


MODELS = {
    **{
        f"{family}-{'tied' if tied else 'untied'}": (family, {"tie_word_embeddings": tied})
        for family in ("llama", "mistral", "qwen2", "qwen3")
        for tied in (False, True)
    },
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3-biases": ("qwen3", {"attention_bias": True}),
    "norm-epsilon": ("qwen3", {"rms_norm_eps": 0.05}),
    "mistral-window": ("mistral", {"sliding_window": 12}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2-later-windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}),
    "qwen2-unused-window": ("qwen2", {"use_sliding_window": False, "sliding_window": 12, "max_window_layers": 0}),
    "qwen3-first-window": ("qwen3", windows("sliding", "full")),
    "qwen3-all-windows": ("qwen3", windows("sliding", "sliding", size=17)),
    "rope-theta": ("llama", rope("default")),
    "rope-linear": ("llama", rope("linear", factor=3.0)),
    "rope-dynamic": ("llama", rope("dynamic", factor=3.0)),
    "rope-llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    ),
    "rope-yarn": ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "rope-yarn-tuned": (
        "qwen3",
        rope("yarn", factor=4.0, original_max_position_embeddings=128, attention_factor=0.8, beta_fast=8, beta_slow=2),
    ),
    "head-size-10": ("qwen3", {"head_dim": 10}),
    "head-size-40": ("llama", {"head_dim": 40}),
    "groups-of-1": ("qwen3", {"num_key_value_heads": 4}),
    "groups-of-7": ("qwen2", {"hidden_size": 56, "num_attention_heads": 7, "num_key_value_heads": 1}),
    "odd-sizes": (
        "qwen3",
        {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 9, "num_key_value_heads": 3},
    ),
}


def assert_scores_match(model, engine, batch, temperature=1.0):
    scored = engine.logprobs(batch.prompt_ids, batch.completion_ids, temperature)
    for prompt, completion, got in zip(batch.prompt_ids, batch.completion_ids, scored, strict=True):
        expected = reference_logprobs(model, prompt, completion, temperature)
        torch.testing.assert_close(torch.tensor(got), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model(make_engine, name):
    family, overrides = MODELS[name]
    model = tiny_model(family, **overrides)
    engine = make_engine(model, chunked_prefill_size=24)
    batch = engine.rollout(random_prompts(1, 16, 70), n=2, max_new_tokens=18, seed=0)
    assert_matches(model, batch)
    assert_scores_match(model, engine, batch)
    assert engine.stats()["cached_tokens"] > 0


@pytest.mark.parametrize("name", ["llama-tied", "qwen2-later-windows", "rope-llama3", "rope-yarn"])
def test_a_sharded_folder(make_engine, tmp_path, name):
    family, overrides = MODELS[name]
    model = tiny_model(family, **overrides)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_matches(model, make_engine(tmp_path).rollout(random_prompts(40), max_new_tokens=8, seed=0))


@pytest.mark.parametrize("attention", ["full", "sliding"])
@pytest.mark.parametrize(
    ("page_size", "chunk", "pool", "overlap"),
    [(1, 7, 96, True), (4, 1, 96, False), (16, 24, 96, True), (64, -1, 384, False)],
)
def test_scheduling_changes_no_sample(make_engine, page_size, chunk, pool, overlap, attention):
    model = tiny_model(**(windows(attention, attention, size=page_size + 36) if attention == "sliding" else {}))
    [system] = random_prompts(max(20, 2 * page_size - 16))
    prompts = [system + rest for rest in random_prompts(1, 13, 5, seed=1)]
    sampling = {"n": 3, "max_new_tokens": [[48, 9, 30]] * 3, "temperature": 0.8, "seed": 0}
    engine = make_engine(
        model,
        **({"attention_backend": "torch"} if page_size < 16 else {}),  # Triton's tiles are larger
        page_size=page_size,
        chunked_prefill_size=chunk,
        max_total_tokens=pool,
        disable_overlap_schedule=not overlap,
    )
    batch = engine.rollout(prompts, **sampling)
    assert engine.stats()["preemptions"] > 0
    assert engine.stats()["cached_tokens"] > 0
    assert_matches(model, batch, temperature=0.8)

    undisturbed = make_engine(model, disable_radix_cache=True)
    assert undisturbed.rollout(prompts, **sampling).completion_ids == batch.completion_ids
    assert undisturbed.stats()["preemptions"] == undisturbed.stats()["cached_tokens"] == 0


def test_scores_at_a_temperature_with_fewer_rows_than_prompts(make_engine):
    model = tiny_model()
    engine = make_engine(model, max_running_requests=2, chunked_prefill_size=10)
    batch = engine.rollout(random_prompts(1, 33, 16), n=3, max_new_tokens=18, temperature=0.7, seed=0)
    assert_matches(model, batch, temperature=0.7)
    assert_scores_match(model, engine, batch, temperature=0.7)


@pytest.mark.parametrize("options", [{}, {"max_total_tokens": 500}], ids=["model", "pool"])
def test_up_to_the_last_position(make_engine, options):
    model = tiny_model(**rope("dynamic", factor=2.0))
    engine, context = make_engine(model, **options), options.get("max_total_tokens", 512)
    batch = engine.rollout(random_prompts(context - 20, context - 1), n=2, seed=0)
    assert [len(ids) for ids in batch.completion_ids] == [20, 20, 1, 1]
    assert_matches(model, batch)
    assert_scores_match(model, engine, batch)


@pytest.mark.parametrize(("last_layer", "given_back"), [("sliding", True), ("full", False)])
def test_pages_behind_a_window_are_given_back_if_no_layer_needs_them(make_engine, last_layer, given_back):
    model = tiny_model(**windows("sliding", last_layer))
    # Four samples of 100 tokens fit in 256 only if each lets go of what it has passed.
    engine = make_engine(model, max_total_tokens=256)
    assert_matches(model, engine.rollout(random_prompts(3, 4, 5, 6), max_new_tokens=100, seed=0))
    assert (engine.stats()["preemptions"] == 0) == given_back


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_16_bits_are_as_close_to_fp32_as_transformers_own(make_engine, tmp_path, family, dtype):
    # Through a folder, because casting a live model would also round its RoPE frequencies.
    tiny_model(family).save_pretrained(tmp_path)
    narrow = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    exact = copy.deepcopy(narrow).float()
    engine = make_engine(narrow)
    assert engine.stats()["dtype"] == str(dtype).removeprefix("torch.")
    batch = engine.rollout(random_prompts(5, 20, 40, 70), n=4, max_new_tokens=40, seed=0)
    rows = zip(batch.prompt_ids, batch.completion_ids, strict=True)
    theirs = torch.cat([reference_logprobs(narrow, *row) - reference_logprobs(exact, *row) for row in rows])
    assert gaps(exact, batch).mean() <= 1.1 * theirs.abs().mean()


@pytest.mark.hub
def test_greedy_text_of_a_real_model(make_engine):
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    chats = [[{"role": "user", "content": text}] for text in ("What is the capital of France?", "Write a long story.")]
    batch = make_engine(SMOLLM, dtype="float32").rollout(chats, temperature=0, max_new_tokens=16)
    for row, chat in enumerate(chats):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        expected = model.generate(**inputs, do_sample=False, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
        assert batch.completion_ids[row] == expected.tolist()
        assert batch.texts[row] == tokenizer.decode(expected, skip_special_tokens=True)
    assert batch.finish_reasons == ["stop", "length"]
    assert_matches(model, batch)
