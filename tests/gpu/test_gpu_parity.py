"""The 16-bit fast path, with each attention back end, against transformers."""

import copy

import pytest
import torch
from support import SMOLLM, gaps, random_prompts, reference_logprobs, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["triton", "flashinfer"])]

QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists, and describe how it works.",
    "A train travels 180 km in 2 hours, then 90 km in 3 hours. What is its mean speed? Think step by step.",
    "Summarise this: " + "The committee met on Monday and could not agree on the budget. " * 30,
]


def own_gap(exact, rounded, batch):
    """How far transformers in 16 bits is from itself in fp32, on the same tokens."""
    pairs = list(zip(batch.prompt_ids, batch.completion_ids, strict=True))
    exact, rounded = (torch.cat([reference_logprobs(model, *pair) for pair in pairs]) for model in (exact, rounded))
    return (exact - rounded).abs().mean()


@pytest.mark.hub
def test_smollm_in_bfloat16_is_as_close_to_float32_as_transformers_is(make_engine, backend):
    exact, rounded = (
        AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype).cuda() for dtype in (torch.float32, torch.bfloat16)
    )
    engine = make_engine(
        rounded, AutoTokenizer.from_pretrained(SMOLLM), device="cuda", attention_backend=backend, page_size=None
    )
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    batch = engine.rollout(chats, n=8, max_new_tokens=256, seed=0)
    ours, theirs = gaps(exact, batch).mean(), own_gap(exact, rounded, batch)
    print(f"{backend}: mean gap to fp32 {ours:.4f}, transformers' own {theirs:.4f}, {batch}")
    assert ours <= 1.2 * theirs


@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize(
    ("family", "shape", "dtype"),
    [
        ("qwen3", {}, torch.bfloat16),
        ("llama", {"attention_bias": True, "mlp_bias": True}, torch.float16),
        ("mistral", {"sliding_window": 40}, torch.bfloat16),
        ("ministral", {"sliding_window": 40, "layer_types": ["full_attention", "sliding_attention"]}, torch.bfloat16),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}, torch.bfloat16),
    ],
)
def test_groups_chunks_and_preemption(make_engine, backend, family, shape, dtype, graphs):
    rounded = tiny_model(family, head_dim=64, initializer_range=0.1, **shape).cuda()
    for parameter in rounded.parameters():  # not .to(dtype), which would round RoPE's frequencies too
        parameter.data = parameter.data.to(dtype)
    exact = copy.deepcopy(rounded).float()
    engine = make_engine(
        rounded,
        device="cuda",
        attention_backend=backend,
        disable_cuda_graph=not graphs,
        chunked_prefill_size=100,
        max_total_tokens=768,
    )
    batch = engine.rollout(random_prompts(3, 64, 150, 17), n=6, max_new_tokens=[150, 90, 20, 120], seed=0)
    assert engine.stats()["preemptions"]
    ours, theirs = gaps(exact, batch), own_gap(exact, rounded, batch)
    assert ours.mean() <= 1.2 * theirs
    assert ours.max() <= 15 * theirs


def test_a_full_graph_of_wide_groups(make_engine, backend):
    """Seven query heads to a key head, on 1,024 rows: the shape that asks most of a back end's workspace."""
    shape = {"hidden_size": 256, "num_attention_heads": 14, "head_dim": 64, "initializer_range": 0.05}
    exact = tiny_model("qwen2", **shape).cuda()
    engine = make_engine(
        exact,
        device="cuda",
        dtype="bfloat16",
        attention_backend=backend,
        page_size=None,
        max_running_requests=1024,
        chunked_prefill_size=2048,
    )
    batch = engine.rollout(random_prompts(*range(20, 148)), n=8, max_new_tokens=24, seed=0)
    assert engine.stats()["steps"] < 40  # all ran at once
    assert gaps(exact, batch).max() < 0.1
