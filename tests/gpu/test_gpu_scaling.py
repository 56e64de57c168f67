"""Ranks and replicas that share one GPU. The ranks talk by real NCCL, over loopback, also inside CUDA graphs."""

import copy
import signal
import time

import pytest
import serving
import torch
from core.harness import in_thread, wait_until
from support import assert_matches, gaps, random_prompts, tiny_model
from test_gpu_parity import own_gap
from test_gpu_sync import trainer
from torch_sender import FORMS, TorchSender

from rollout import RolloutClient, RolloutEngine, StateError
from weight_sync import WeightSync

pytestmark = pytest.mark.gpu

PROMPTS = random_prompts(3, 40, 150)
SMALL = {"max_running_requests": 16, "chunked_prefill_size": 64, "max_total_tokens": 4096, "page_size": 16}
RANKS = {"tp_size": 2, "devices": [0, 0], **SMALL}


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")


def test_two_ranks_through_pushes_releases_and_adapters():
    first, second = tiny_model(seed=0).cuda(), tiny_model(seed=1, tie_word_embeddings=True).cuda()
    with RolloutEngine(first, **SMALL) as one, RolloutEngine(first, **RANKS) as two:
        assert two.stats()["graph_sizes"]
        for model in (first, second):
            WeightSync(model, [one, two]).push()
            with two.awake():
                expected, batch = (engine.rollout(PROMPTS, n=3, max_new_tokens=24, seed=0) for engine in (one, two))
            assert batch.completion_ids == expected.completion_ids
            assert_matches(model, batch)
            assert two.weights_checksum() == one.weights_checksum()
            two.release_memory_occupation()
        two.resume_memory_occupation()
        two.load_lora_adapter("tuned", tuned := serving.with_adapter(second))
        options = {"repetition_penalty": 1.2, "logprob_mode": "raw", "lora_path": "tuned"}
        assert_matches(tuned, two.rollout(PROMPTS, max_new_tokens=8, **options))
        assert_matches(tuned, two.rollout(PROMPTS, max_new_tokens=8, lora_path="tuned"))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_two_ranks_in_bfloat16(family):
    shape = {"attention_bias": True}
    if family == "qwen3_moe":
        shape = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    rounded = tiny_model(family, head_dim=64, initializer_range=0.1, **shape).cuda()
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16()
    exact = copy.deepcopy(rounded).float()
    with RolloutEngine(rounded, **RANKS) as engine:
        batch = engine.rollout(PROMPTS, n=4, max_new_tokens=40, seed=0)
    assert gaps(exact, batch).mean() <= 1.5 * own_gap(exact, rounded, batch)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_rank_that_fails_inside_a_graph_leaves_the_gpu_usable(blow):
    with RolloutEngine(tiny_model().cuda(), dist_timeout=4, **RANKS) as engine:
        [worker] = engine._backend.parts.drivers[0]._workers._processes.values()
        call = in_thread(engine.rollout, PROMPTS, n=4, max_new_tokens=350)
        wait_until(lambda: engine.stats()["generated_tokens"] > 50)
        began = time.monotonic()
        worker.send_signal(blow)
        with pytest.raises(StateError, match="rank"):
            call.result(10)
    torch.cuda.synchronize()
    assert worker.poll() is not None
    assert time.monotonic() - began < 12


def test_replicas():
    first, second = (tiny_model(seed=seed).cuda() for seed in range(2))
    with RolloutEngine(first, dp_size=2, devices=[0, 0], **SMALL) as engine:
        for model in (first, second):
            WeightSync(model, engine).push()
            with engine.awake():
                assert_matches(model, engine.rollout(PROMPTS, n=4, max_new_tokens=30))
        assert all(replica["generated_tokens"] for replica in engine.stats()["replicas"])


def test_a_server_with_two_ranks_takes_every_transport(saved, monkeypatch):
    models = (tiny_model(seed=seed).cuda() for seed in range(1, 9))

    def assert_serves(model):
        assert_matches(model, client.rollout(PROMPTS, n=2, max_new_tokens=8))

    monkeypatch.setenv("NCCL_HOSTID", "server")
    with serving.launch(saved[0].folder, monkeypatch, **RANKS) as client:
        monkeypatch.setenv("NCCL_HOSTID", "trainer")
        for transport in ("ipc", "nccl"):
            with WeightSync(model := next(models), client, transport) as sync:
                sync.push()
            assert_serves(model)
        sender = TorchSender(client.url, "cuda", "nccl", tp_size=2)
        for form in FORMS:
            model = next(models)
            torch.cuda.ipc_collect()
            before = torch.cuda.memory_allocated()
            sender.send_handles(model.state_dict(), form)
            torch.cuda.ipc_collect()
            assert torch.cuda.memory_allocated() <= before
            assert_serves(model)
        with sender.group():
            sender.broadcast((model := next(models)).state_dict())
        assert_serves(model)


def test_the_trainers_two_ranks_make_one_engine(tmp_path):
    group, nobody = {"WORLD_SIZE": "2", "MEETING": f"file://{tmp_path}/store"}, RolloutClient("http://127.0.0.1")
    ranks = [trainer("one_engine", nobody, **group, RANK=str(rank), NCCL_HOSTID=f"rank-{rank}") for rank in range(2)]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
