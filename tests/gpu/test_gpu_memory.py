"""Handing GPU memory back and forth. These tests measure free memory, so they need the GPU to themselves."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import assert_matches, random_prompts, tiny_model

from rollout import OutOfMemoryError
from weight_sync import WeightSync

pytestmark = pytest.mark.gpu

MIB = 1 << 20


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def python(code, **environment):
    here = Path(__file__).parent
    path = os.pathsep.join([str(here.parent), str(here.parent.parent), os.environ.get("PYTHONPATH", "")])
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": path, **environment}, check=True)


@pytest.fixture
def leave_free():
    """Acts as a trainer that holds all of the GPU but some bytes. None hands it back to torch's cache."""
    held = []

    def take(size):
        held.clear()
        if size is not None:
            torch.cuda.empty_cache()
            held.append(torch.empty(free_bytes() - size, dtype=torch.uint8, device="cuda"))

    yield take
    held.clear()
    torch.cuda.empty_cache()


@pytest.fixture
def hungry_model():
    """Its KV cache takes 256 KiB a token."""
    return tiny_model(num_hidden_layers=8, num_attention_heads=32, num_key_value_heads=32, head_dim=128).cuda()


def test_released_bytes_are_free_and_another_process_can_take_them(make_engine, hungry_model, leave_free):
    engine = make_engine(hungry_model, device="cuda")
    engine.rollout(random_prompts(*[500] * 32), max_new_tokens=12)
    leave_free(1024 * MIB)
    before = free_bytes()
    freed = engine.release_memory_occupation()
    assert freed > 3000 * MIB
    assert free_bytes() - before >= freed
    python(f"import torch; torch.ones({freed}, dtype=torch.uint8, device='cuda').sum(dtype=torch.uint8).item()")


def test_resume_after_the_trainer_has_grown(make_engine, leave_free):
    model = tiny_model(
        num_hidden_layers=8, num_attention_heads=32, num_key_value_heads=32, head_dim=128, initializer_range=0.02
    )
    engine, prompts = make_engine(model, device="cuda"), random_prompts(*[400] * 12)
    with engine.awake():
        engine.rollout(prompts, max_new_tokens=60)
        roomy = engine.stats()["bytes"]
    engine.release_memory_occupation()

    leave_free(roomy["workspace"] + 16 * MIB)
    with pytest.raises(OutOfMemoryError, match=r"[MG]iB are needed .* free of"):
        engine.resume_memory_occupation()
    assert not any(engine.stats()["bytes"].values())

    leave_free(roomy["workspace"] + roomy["weights"] + 1024 * MIB)  # all but the headroom
    with pytest.raises(OutOfMemoryError, match=r"a sample needs .* of KV memory"), engine.awake():
        engine.rollout(prompts, max_new_tokens=60)

    leave_free(roomy["workspace"] + roomy["weights"] + 1400 * MIB)
    with engine.awake():
        assert_matches(model, engine.rollout(prompts[:6], max_new_tokens=60))
        assert engine.stats()["bytes"]["kv_cache"] < 512 * MIB < roomy["kv_cache"]

    leave_free(None)
    with engine.awake():
        engine.rollout(prompts, max_new_tokens=60)
        assert engine.stats()["bytes"]["kv_cache"] > 1024 * MIB


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_expandable_segments(variable):
    code = """
import torch
from support import assert_matches, random_prompts, tiny_model
from rollout import RolloutEngine
from weight_sync import WeightSync

a, b = tiny_model(seed=0).cuda(), tiny_model(seed=1).cuda()
assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
engine = RolloutEngine(a, page_size=16, max_running_requests=32)
for model in (b, a, b):
    WeightSync(model, engine).push()
    assert engine.release_memory_occupation()
    with engine.awake():
        assert_matches(model, engine.rollout(random_prompts(20, 33), n=3, max_new_tokens=9))
"""
    python(code, **{variable: "expandable_segments:True"})


def test_graphs_survive_fifty_releases(make_engine):
    models = [tiny_model(seed=seed).cuda() for seed in range(2)]
    graphed, eager = (
        make_engine(models[0], device="cuda", max_running_requests=1024, disable_cuda_graph=flag)
        for flag in (False, True)
    )
    sizes = graphed.stats()["graph_sizes"]
    assert len(sizes) > 50
    for cycle in range(50):
        graphed.release_memory_occupation(keep_weights=cycle % 3 > 0)
        torch.full((1024 * MIB,), torch.nan, device="cuda")
        torch.cuda.empty_cache()
        WeightSync(models[cycle % 2], [graphed, eager]).push()
        with graphed.awake():
            for size in sizes if cycle == 49 else sizes[cycle::25]:
                got, expected = (
                    engine.rollout(random_prompts(20), n=size, max_new_tokens=3, seed=cycle)
                    for engine in (graphed, eager)
                )
                assert got.completion_ids == expected.completion_ids
                assert (torch.tensor(got.logprobs) - torch.tensor(expected.logprobs)).abs().max() < 1e-4
    assert_matches(models[1], got)


def test_start_beside_a_neighbour_that_allocates_and_frees(make_engine):
    stop, rounds = threading.Event(), []

    def neighbour():
        while not stop.is_set():
            rounds.append(torch.ones((1 + len(rounds) % 7) * 64 * MIB, device="cuda").sum().item())
            torch.cuda.empty_cache()

    thread = threading.Thread(target=neighbour)
    thread.start()
    try:
        model = tiny_model()
        engine = make_engine(model, device="cuda")
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()
    assert rounds
    assert_matches(model, engine.rollout(random_prompts(20, 33), n=3, max_new_tokens=9))


@pytest.mark.parametrize("rows", [8, 256])
def test_nothing_compiles_after_the_start(make_engine, rows):
    import triton

    model = tiny_model(hidden_size=128, head_dim=32).to("cuda", torch.bfloat16)
    engine, compiled = make_engine(model, device="cuda", max_running_requests=rows), []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda *, repr, **_: compiled.append(repr)
        for n, options in ((1, {}), (5, {"top_p": 0.9, "min_new_tokens": 2}), (61, {"top_logprobs_num": 2})):
            prompts = random_prompts(1, 16, 37, 300, seed=n)
            batch = engine.rollout(prompts, n=n, max_new_tokens=[3, 9, 20, 40], **options)
        engine.logprobs(batch.prompt_ids[::20], batch.completion_ids[::20])
    assert not compiled
