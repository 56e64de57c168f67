"""Several ranks against one, and against transformers. On the CPU, the workers are threads here."""

import pytest
import torch
from core.harness import A, B, assert_serves
from serving import with_adapter
from support import assert_matches, random_prompts, tiny_model
from thread_ranks import workers_of
from vision_models import never_drawn, picture, placeholder, tiny_processor, tiny_vision_model

from rollout import OutOfMemoryError, RolloutEngine
from weight_sync import WeightSync

PROMPTS = random_prompts(3, 40, 70, vocab=300)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODELS = {
    "biases, an odd vocabulary": ("llama", 2, {"attention_bias": True, "mlp_bias": True, "vocab_size": 301}),
    "repeated key heads, tied": ("qwen3", 4, {"tie_word_embeddings": True}),
    "a window": ("mistral", 2, {"sliding_window": 20}),
    "experts beside a dense layer": ("qwen3_moe", 2, {**EXPERTS, "mlp_only_layers": [0]}),
    "experts under other names": ("mixtral", 2, {"num_local_experts": 4}),
}


def assert_alike(one, many, prompts=PROMPTS, **options):
    options = {"n": 2, "max_new_tokens": 12, "seed": 1, **options}
    expected, batch = one.rollout(prompts, **options), many.rollout(prompts, **options)
    assert batch.completion_ids == expected.completion_ids
    torch.testing.assert_close(batch.to_tensors()["logprobs"], expected.to_tensors()["logprobs"], atol=1e-4, rtol=0)
    assert many.weights_checksum() == one.weights_checksum()
    return batch


@pytest.mark.parametrize("kind", MODELS)
def test_ranks_match_one_engine_before_and_after_a_push_and_a_load(make_engine, kind, tmp_path):
    family, size, shape = MODELS[kind]
    first, second = (tiny_model(family, seed, **shape) for seed in range(2))
    one, many = make_engine(first), make_engine(first, tp_size=size, chunked_prefill_size=32, max_total_tokens=160)
    assert_matches(first, assert_alike(one, many))
    WeightSync(second, [one, many]).push()
    assert_matches(second, assert_alike(one, many))
    first.save_pretrained(tmp_path)
    many.update_weights_from_disk(tmp_path)
    assert_matches(first, many.rollout(PROMPTS, max_new_tokens=4))


def test_each_rank_keeps_only_its_slice(make_engine):
    one, many = make_engine(A), make_engine(A, tp_size=2)
    assert 0.5 < many.stats()["bytes"]["weights"] / one.stats()["bytes"]["weights"] < 0.53
    [worker], name = workers_of(many), "model.layers.1.mlp.down_proj.weight"
    assert torch.equal(worker.weights.read_shard(name), A.state_dict()[name][:, 48:])
    assert many.get_weights_by_name(name, 3) == A.state_dict()[name][:3].tolist()


def test_what_rank_0_does_with_the_logits(make_engine):
    one, many = make_engine(A), make_engine(A, tp_size=2, max_running_requests=4)
    options = {"repetition_penalty": 1.3, "top_k": 20, "logprob_mode": "raw", "top_logprobs_num": 2}
    batch = assert_alike(one, many, **options)
    scored = many.logprobs(batch.prompt_ids, batch.completion_ids)
    torch.testing.assert_close(torch.tensor(scored), torch.tensor(batch.logprobs), atol=1e-4, rtol=0)


def test_adapters(make_engine):
    targets = ("q_proj", "k_proj", "o_proj", "up_proj", "down_proj")
    tuned, engines = with_adapter(A, targets=targets), [make_engine(A), make_engine(A, tp_size=4)]
    for engine in engines:
        engine.load_lora_adapter("tuned", tuned)
    assert_alike(*engines, lora_path=["tuned", None, "tuned"])
    assert_matches(tuned, engines[1].rollout(PROMPTS, max_new_tokens=4, lora_path="tuned"))
    engines[1].unload_lora_adapter("tuned")
    assert all(not worker.weights.adapters.lora_blocks for worker in workers_of(engines[1]))


def test_images(make_engine):
    model, processor = tiny_vision_model("qwen3_vl"), tiny_processor("qwen3_vl")
    one, many = make_engine(model, processor), make_engine(model, processor, tp_size=2, chunked_prefill_size=8)
    prompt = f"w20 {placeholder('qwen3_vl')} w21"
    assert_alike(one, many, [prompt], image_data=[picture(40, 24)], **never_drawn(model))


def test_a_step_that_fails_on_rank_0_alone_leaves_the_ranks_in_step(make_engine, monkeypatch):
    model = tiny_vision_model("qwen3_vl")
    engine = make_engine(model, tiny_processor("qwen3_vl"), tp_size=2)
    images, options = (
        engine._backend.loop.replicas[0].runner._images,
        {"max_new_tokens": 4, "seed": 0, **never_drawn(model)},
    )
    expected = engine.rollout(["w20 w21"], **options)
    engine.release_memory_occupation()
    engine.resume_memory_occupation()

    def run_out(step):
        monkeypatch.undo()
        raise torch.OutOfMemoryError

    monkeypatch.setattr(images, "encode", run_out)
    with pytest.raises(OutOfMemoryError):
        engine.rollout(["w20 " * 50], n=3, **options)
    assert engine.rollout(["w20 w21"], **options).logprobs == [pytest.approx(expected.logprobs[0], abs=1e-5)]


def test_random_weights_do_not_depend_on_the_ranks(make_engine, saved):
    assert_alike(*(make_engine(saved[0].folder, load_format="dummy", tp_size=size) for size in (1, 2)))


def test_release_frees_every_rank(make_engine):
    engine = make_engine(A, tp_size=2)
    [worker] = workers_of(engine)

    def held():
        return worker.weights.mapped + worker.runner.workspace.mapped + worker.caches.kv.region.mapped

    assert_serves(engine, A)
    expected = held() + sum(engine.stats()["bytes"].values())
    assert (engine.release_memory_occupation(), held()) == (expected, 0)
    with engine.awake():
        assert_serves(engine, A)
    engine.release_memory_occupation(keep_weights=False)
    WeightSync(B, engine).push()
    with engine.awake():
        assert_serves(engine, B)


@pytest.mark.parametrize("region", ["weights", "workspace"])
def test_a_shortage_on_a_worker_can_be_mended(make_engine, monkeypatch, region):
    engine = make_engine(A, tp_size=2)
    [worker] = workers_of(engine)
    engine.release_memory_occupation()
    with monkeypatch.context() as patch:
        short = worker.weights._region if region == "weights" else worker.runner.workspace
        patch.setattr(short, "_map", lambda *_: False)
        with pytest.raises(OutOfMemoryError):
            engine.resume_memory_occupation()
    assert not any(engine.stats()["bytes"].values())
    with engine.awake():
        assert_serves(engine, A)


def test_the_cache_is_as_large_as_the_smallest_ranks(make_engine, monkeypatch):
    engine = make_engine(A, tp_size=2)
    cache = workers_of(engine)[0].caches.kv
    monkeypatch.setattr(cache, "max_pages", 8)
    assert_matches(A, engine.rollout(PROMPTS, n=2, max_new_tokens=30))
    assert engine.stats()["pages"]["total"] == 8


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ({}, {"tp_size": 3}, "tp_size=3 does not divide the model's attention heads, 4"),
        ({"num_attention_heads": 12, "num_key_value_heads": 3}, {"tp_size": 2}, "key and value heads, 3"),
        ({"intermediate_size": 98}, {"tp_size": 4}, "intermediate_size, 98"),
        ({}, {"tp_size": 2, "model_impl": "transformers"}, "needs our own decoder"),
        ({}, {"tp_size": 2, "share_weights": True}, "share_weights needs tp_size=1"),
        ({}, {"tp_size": 2, "dp_size": 2, "devices": ["cpu"] * 2}, "has 2 entries, but this machine is to run 4"),
        ({}, {"tp_size": 2, "nnodes": 2}, "needs dist_init_addr"),
        ({}, {"tp_size": 2, "dp_size": 2, "device": "cuda:0"}, "need 4 GPUs here, from cuda:0 on, but torch sees 3"),
        ({}, {"dp_size": 2, "devices": [0, 5]}, "'cuda:5', but torch sees 3"),
    ],
)
def test_refusals_come_before_anything_starts(monkeypatch, shape, options, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for part in ("launch_workers", "_load"):
        monkeypatch.setattr(f"rollout.core.start.{part}", lambda *_: pytest.fail("it got too far"))
    with pytest.raises(ValueError, match=message):
        RolloutEngine(tiny_model(**shape), **options)
