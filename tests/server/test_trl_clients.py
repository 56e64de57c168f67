"""The clients that TRL has for a vLLM server, unchanged but for their check that vLLM is installed."""

import asyncio
import queue
from types import SimpleNamespace

import aiohttp
import pytest
from datasets import Dataset
from plain_http import PROMPT
from serving import until, with_adapter
from support import reference_logits
from tiny_tokenizers import EOS, byte_level
from trl import AsyncGRPOConfig
from trl.generation import vllm_client
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, select_adapter_sync


def assert_normalised(model, ids, logprobs, masks, temperature):
    rows = reference_logits(model, PROMPT, ids) / temperature
    expected = [(row[token] - row[mask].logsumexp(0)).item() for row, token, mask in zip(rows, ids, masks, strict=True)]
    assert logprobs == pytest.approx(expected, abs=1e-4)
    assert {len(mask) for mask in masks} == {8}


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    client = vllm_client.VLLMClient(server.url)
    with client.session:
        yield client


@pytest.mark.parametrize("from_0_32", [False, True])
def test_server_mode_samples_with_masks(client, saved, monkeypatch, from_0_32):
    monkeypatch.setattr(vllm_client, "_HAS_GENERATE_LOGPROBS", from_0_32)  # by the vLLM beside the trainer
    output = client.generate([PROMPT] * 2, n=2, temperature=0.7, top_k=8, max_tokens=4, return_sampling_mask=True)
    assert len(output["completion_ids"]) == 4
    for ids, logprobs, masks in zip(output["completion_ids"], output["logprobs"], output["sampling_mask"], strict=True):
        assert_normalised(saved[0].model, ids, [logprob for [logprob] in logprobs], masks, 0.7)


def test_server_mode_learns_that_there_is_no_weight_transfer(client):
    assert (client.model, client.get_world_size()) == ("tiny", 1)
    client.reset_prefix_cache()
    client.reset_encoder_cache()
    with pytest.raises(RuntimeError, match="has no weight-transfer engine"):
        client.init_communicator()


def rollout_loop(config, version):
    unused = ("token_allowance", "heartbeat_value", "failed_event", "exception_info_queue")
    return AsyncRolloutLoop(
        config,
        "tiny",
        Dataset.from_dict({"prompt": ["a"]}),
        [len],
        byte_level(),
        [EOS],
        queue.Queue(),
        version,
        metrics_queue=queue.Queue(),
        lora_name="policy",
        **dict.fromkeys(unused),
    )


def test_the_asynchronous_trainers_loop_samples_each_adapter(server, saved, tmp_path):
    config = AsyncGRPOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        vllm_server_base_url=server.url,
        temperature=0.7,
        top_k=8,
        max_completion_length=4,
        max_concurrent_rollouts=10**9,
    )
    client, version = AsyncVLLMClient(server.url, timeout=60), SimpleNamespace(value=0)
    loop, policies = rollout_loop(config, version), [with_adapter(saved[0].model, seed) for seed in (1, 2)]
    client.wait_for_server_ready()
    assert (client.get_dtype(), client.get_max_model_len()) == ("torch.float32", 512)
    assert select_adapter_sync(client.get_server_info(), policies[0], config)

    async def run():
        async with aiohttp.ClientSession() as loop.session:
            await loop._check_sampling_replay()
            assert loop.sampling_replay
            await loop._init_kv_cap()
            assert loop._kv_cap == server.stats()["max_total_tokens"] // 512
            for version.value, policy in enumerate(policies, 1):
                policy.save_pretrained(tmp_path / "adapter")
                client.pause()
                client.load_lora_adapter(f"policy-v{version.value}", str(tmp_path / "adapter"))
                client.resume()
                turn = await loop.generate_one_turn(PROMPT)
                assert_normalised(policy, turn.output_ids, turn.output_log_probs, turn.output_sampling_mask, 0.7)
                client.unload_lora_adapter(f"policy-v{version.value}")

            # It raises its cap when it reads of an idle server.
            loop._kv_cap, loop._total_rollouts, loop._metrics_poll_s, stop = 4, 4, 0.01, asyncio.Event()
            control = asyncio.create_task(loop._control_loop(stop))
            await asyncio.to_thread(until, lambda: loop._kv_cap == 5)
            stop.set()
            await control

    loop._loop.run_until_complete(run())
    loop._loop.close()
    assert server.stats()["adapters"] == []
