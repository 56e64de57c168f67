"""A linear method that the engine has never heard of works with updates, adapters, releases and several ranks."""

import copy
from dataclasses import replace

import pytest
import torch
from int8_method import Int8LinearMethod, quantize
from serving import with_adapter
from support import assert_matches, gaps, random_prompts, tiny_model

from rollout.core import start
from weight_sync import WeightSync

PROMPTS = random_prompts(5, 40, 17)
A, B = (tiny_model("llama", seed, attention_bias=True) for seed in range(2))


@pytest.fixture(autouse=True)
def int8(monkeypatch):
    read_spec = start.read_spec
    monkeypatch.setattr(
        start, "read_spec", lambda *a, **k: replace(read_spec(*a, **k), linear_method=Int8LinearMethod())
    )


@torch.no_grad()
def rounded(model, ranks=1):
    """Each rank has its own scales, which differ where the columns are divided."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            for shard in weight.chunk(ranks if "o_proj" in name or "down_proj" in name else 1, dim=1):
                shard.copy_(torch.mul(*quantize(shard)))
    return model


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_way_in_is_quantised(make_engine, tmp_path, ranks):
    engine = make_engine(A, tp_size=ranks)
    batch = engine.rollout(PROMPTS, n=2, max_new_tokens=6)
    assert_matches(rounded(A, ranks), batch)
    assert gaps(A, batch).max() > 1e-2

    WeightSync(B, engine).push()
    engine.release_memory_occupation()
    name = "model.layers.1.mlp.down_proj.weight"  # read from the host
    torch.testing.assert_close(torch.tensor(engine.get_weights_by_name(name)), rounded(B, ranks).state_dict()[name])
    with engine.awake():
        assert_matches(rounded(B, ranks), engine.rollout(PROMPTS, max_new_tokens=6))
        A.save_pretrained(tmp_path)
        engine.update_weights_from_disk(tmp_path)
        assert_matches(rounded(A, ranks), engine.rollout(PROMPTS, max_new_tokens=6))


def test_an_adapter_goes_on_top(make_engine):
    tuned, engine = with_adapter(rounded(A), targets=("q_proj", "down_proj")), make_engine(A)
    engine.load_lora_adapter("tuned", tuned)
    assert_matches(tuned, engine.rollout(PROMPTS, max_new_tokens=6, lora_path="tuned"))


@pytest.mark.gpu
def test_its_gemm_runs_where_the_fused_kernels_would(make_engine):
    """Those would read the integers as floats."""
    engine = make_engine(A, device="cuda", dtype="bfloat16")
    assert gaps(rounded(A), engine.rollout(PROMPTS, max_new_tokens=6)).mean() < 0.1
