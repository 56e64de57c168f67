"""verl's real worker, with its FSDP engine, drives the adapter."""

import asyncio
import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from serving import until
from support import random_prompts, reference_logits, reference_logprobs, tiny_model
from tiny_tokenizers import EOS, byte_level
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient

from rollout import StateError

PROMPT = random_prompts(40)[0]
LORA = ("model.lora_rank=4", "model.lora_alpha=8")
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def gap(model, prompt, output, temperature=1.0):
    expected = reference_logprobs(model, prompt, output.token_ids, temperature)
    return (expected - torch.tensor(output.log_probs)).abs().max()


async def follows_training(trainer, tolerance=1e-4):
    for _ in range(3):
        await trainer.step()
        output = await trainer.generate(PROMPT, temperature=0.7, ignore_eos=True)
        assert len(output.token_ids) == 8
        assert output.extra_fields["global_steps"] == trainer.steps
        assert output.extra_fields["num_cached_tokens"] == 0
        assert gap(trainer.model, PROMPT, output, 0.7) < tolerance
    assert (await trainer.generate(PROMPT)).extra_fields["num_cached_tokens"] == 32
    return output


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("actor.strategy=fsdp",),
        ("rollout.free_cache_engine=False", "rollout.checkpoint_engine.update_weights_bucket_megabytes=0"),
        LORA,
        (*LORA, "actor.strategy=fsdp"),
        (*LORA, "rollout.load_format=safetensors", "rollout.layered_summon=True"),
        ("++model.override_config.rms_norm_eps=0.1", "++model.override_config.rope_theta=10.0"),
    ],
    ids=" ".join,
)
def test_samples_follow_the_trainers_weights(make_trainer, saved, overrides):
    output = asyncio.run(follows_training(make_trainer(*overrides)))
    assert gap(saved[0].model, PROMPT, output, 0.7) > 0.1


@pytest.mark.parametrize("override", ["model.lora.rank=4", "model.lora_adapter_path=adapter"])
def test_an_adapter_that_verl_does_not_train_is_refused(make_trainer, override):
    with pytest.raises(ValueError, match=r"model\.lora_rank"):
        asyncio.run(make_trainer(override).step())


def test_an_adapter_with_modules_to_save_is_refused(make_trainer, saved, tmp_path):
    config = LoraConfig(r=4, task_type="CAUSAL_LM", target_modules=["q_proj"], modules_to_save=["lm_head"])
    get_peft_model(copy.deepcopy(saved[0].model), config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="adapter with modules_to_save"):
        asyncio.run(make_trainer(*LORA, f"model.lora_adapter_path={tmp_path}").step())


def test_an_update_without_a_step_keeps_the_last(make_trainer):
    """verl makes one when it has validated with a reward model on the same GPUs."""
    trainer = make_trainer()

    async def run():
        await trainer.step()
        await trainer.server.sleep()
        await trainer.worker.update_weights()
        return await trainer.generate(PROMPT)

    assert asyncio.run(run()).extra_fields["global_steps"] == 1


def test_a_merged_adapter_arrives_as_whole_weights(make_trainer, saved):
    trainer = make_trainer(*LORA, "model.lora.merge=True")
    output = asyncio.run(follows_training(trainer, tolerance=0.15))  # verl rounds what it merges to bf16
    assert gap(saved[0].model, PROMPT, output, 0.7) > 0.3
    assert not trainer.engine.stats()["adapters"]


@pytest.mark.parametrize(("family", "shape"), [("qwen3_moe", EXPERTS), ("llama", {"tie_word_embeddings": True})])
def test_experts_and_a_tied_head_may_straddle_buckets(make_trainer, tmp_path, family, shape):
    tiny_model(family, **shape).save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    trainer = make_trainer("rollout.checkpoint_engine.update_weights_bucket_megabytes=0", folder=tmp_path)
    asyncio.run(follows_training(trainer))


def test_sleep_frees_the_memory_and_nothing_is_sampled_from_partial_weights(make_trainer, saved):
    trainer = make_trainer()
    weights = list(saved[1].model.state_dict().items())

    def broken():
        yield from weights[:5]
        raise ConnectionError

    async def run():
        with pytest.raises(StateError, match="discarded"):  # verl's load_format is dummy
            await trainer.generate(PROMPT)
        await trainer.step()
        await trainer.generate(PROMPT)
        assert trainer.engine.stats()["bytes"]["weights"] > 0
        await trainer.server.sleep()
        assert not any(trainer.engine.stats()["bytes"].values())

        await trainer.server.wake_up()
        await trainer.worker.rollout.update_weights(iter(weights[1:]))
        with pytest.raises(StateError, match=weights[0][0]):
            await trainer.generate(PROMPT)
        await trainer.step()
        object.__setattr__(trainer.worker.rollout.config.checkpoint_engine, "update_weights_bucket_megabytes", 0)
        with pytest.raises(ConnectionError):
            await trainer.worker.rollout.update_weights(broken())
        with pytest.raises(StateError, match="half written"):
            await trainer.generate(PROMPT)
        await follows_training(trainer)

    asyncio.run(run())


def test_sampling_parameters(make_trainer, saved):
    trainer, model = make_trainer("rollout.load_format=auto", "rollout.max_model_len=80"), saved[0].model

    async def run():
        greedy = await trainer.generate(PROMPT, temperature=0, top_k=-1, top_p=1, repetition_penalty=1.0)
        assert greedy.token_ids == reference_logits(model, PROMPT, greedy.token_ids).argmax(-1).tolist()
        assert gap(model, PROMPT, greedy) < 1e-4
        assert greedy.stop_reason == "completed"
        assert (await trainer.generate(PROMPT, top_k=1)).log_probs == pytest.approx([0] * 8, abs=1e-6)
        assert gap(model, PROMPT, await trainer.generate(PROMPT, top_k=0)) < 1e-4
        assert (await trainer.generate(PROMPT, logprobs=False)).log_probs is None

        stopped = await trainer.generate(PROMPT, temperature=0, stop_token_ids=greedy.token_ids[2:3])
        assert stopped.token_ids == greedy.token_ids[:3]
        with pytest.raises(ValueError, match="stop_token_ids with ignore_eos"):
            await trainer.generate(PROMPT, stop_token_ids=[5], ignore_eos=True)
        assert (await trainer.generate(PROMPT, logit_bias={EOS: 100})).token_ids == [EOS]
        for length, params, expected in [(69, {}, 3), (40, {"max_tokens": 20}, 20), (75, {"max_new_tokens": 20}, 5)]:
            output = await trainer.generate(random_prompts(length)[0], ignore_eos=True, **params)
            assert len(output.token_ids) == expected

        before = trainer.engine.stats()["prefilled_tokens"]
        prompt = random_prompts(48, seed=1)[0]
        group = await asyncio.gather(*(trainer.generate(prompt) for _ in range(8)))
        assert len({tuple(output.token_ids) for output in group}) == 8
        assert trainer.engine.stats()["prefilled_tokens"] - before <= 48 + 7 * 16

        for name, value in [("best_of", 2), ("n", 2), ("prompt_logprobs", 0)]:
            bad, good = await asyncio.gather(
                trainer.generate(PROMPT, **{name: value}), trainer.generate(PROMPT), return_exceptions=True
            )
            assert isinstance(bad, ValueError)
            assert f" {name} " in f"{bad} ".replace("'", "").replace(";", " ").replace(",", " ")
            assert gap(model, PROMPT, good) < 1e-4
        for name, value in [("video_data", ["a.mp4"]), ("mm_processor_kwargs", {"max_pixels": 1})]:
            with pytest.raises(ValueError, match=name):
                await trainer.client.generate("id", prompt_ids=PROMPT, sampling_params={}, **{name: value})

    asyncio.run(run())


def test_partial_rollouts_go_on_under_new_weights(make_trainer, saved):
    """As in trainer_mode=colocate_async. At the abort one request runs, one is on its way, and one is to come."""
    trainer = make_trainer("rollout.load_format=auto", "rollout.response_length=400", "rollout.ignore_eos=True")
    trainer.client = FullyAsyncLLMServerClient(trainer.config, trainer.balancer)

    async def run():
        running = asyncio.create_task(trainer.generate(PROMPT))
        await asyncio.to_thread(until, lambda: trainer.engine.stats()["generated_tokens"] > 1)
        arriving = asyncio.create_task(trainer.server.generate("id", prompt_ids=PROMPT, sampling_params={}))
        await asyncio.sleep(0)
        await trainer.server.abort_all_requests()
        assert (await arriving).stop_reason == "aborted"
        late = asyncio.create_task(trainer.generate(PROMPT, max_tokens=8))
        await trainer.step()
        await asyncio.sleep(0.1)
        assert not late.done()
        await trainer.server.resume_generation()
        return await running, await late

    output, late = asyncio.run(run())
    assert gap(trainer.model, PROMPT, late) < 1e-4
    assert len(output.token_ids) == 400
    old, new = (
        (reference_logprobs(model, PROMPT, output.token_ids) - torch.tensor(output.log_probs)).abs() < 1e-4
        for model in (saved[0].model, trainer.model)
    )
    cut = int(old.cumprod(0).sum())
    assert 0 < cut < 400
    assert new[cut:].all()
    assert output.extra_fields["max_global_steps"] == 1


def test_an_fp8_engine_quantises_what_arrives(make_trainer, saved):
    trainer = make_trainer("rollout.quantization=fp8")

    async def run():
        await trainer.step()
        return await trainer.generate(PROMPT, ignore_eos=True)

    output = asyncio.run(run())
    assert trainer.engine.stats()["quantization"] == "fp8"
    assert 1e-4 < gap(trainer.model, PROMPT, output) < gap(saved[0].model, PROMPT, output) / 2
