"""The trainer's pass on the GPU's fused attention and kernels, in bf16."""

import copy
import functools

import pytest
import torch
from padded_pass import gradients, loss_of, padded_pass
from support import random_prompts
from zoo import build

from rollout import token_logprobs

pytestmark = pytest.mark.gpu

PROMPTS = [prompt for prompt in random_prompts(200, 3) for _ in range(4)]
# Every token takes every expert. One that rounding sends to another would outweigh all the other errors.
SHAPES = {
    "deepseek_v3": {"num_experts_per_tok": 8, "topk_group": 2},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2, "head_dim": 64},
}
COMPLETIONS = random_prompts(150, 1, 64, 0, 90, 17, 130, 5, seed=1)


@pytest.mark.parametrize("masters", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gpt_oss", "qwen3_5_text", "deepseek_v3"])
def test_it_is_as_close_to_fp32_as_the_padded_pass(family, masters):
    exact = build(family, initializer_range=0.1, **SHAPES.get(family, {"head_dim": 64})).cuda()
    model = copy.deepcopy(exact).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for wide, parameter in zip(exact.parameters(), model.parameters(), strict=True):
        wide.data = wide.data.bfloat16().float()
        parameter.data = wide.data.to(torch.float32 if masters else torch.bfloat16, copy=True)
    truth = padded_pass(exact, PROMPTS, COMPLETIONS)
    expected, errors = gradients(exact, loss_of(*truth)), []
    for run in (functools.partial(token_logprobs, return_entropy=True), padded_pass):
        with torch.autocast("cuda", torch.bfloat16, enabled=masters):
            result = run(model, PROMPTS, COMPLETIONS)
        found = gradients(model, loss_of(*result))
        errors.append(((result[0] - truth[0]).norm(), sum((found[name] - expected[name]).norm() for name in found)))
    for ours, theirs in zip(*errors, strict=True):
        assert ours <= 1.3 * theirs


@pytest.mark.parametrize(
    "sampling", [{}, {"top_p": 0.9, "logprob_mode": "sampled", "return_candidates": True}], ids=str
)
@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_exact_logprobs_are_the_samplers_to_the_bit(make_engine, family, sampling):
    model = build(family, hidden_size=512, intermediate_size=1024, head_dim=128, initializer_range=0.05).cuda()
    engine = make_engine(model, device="cuda", dtype="bfloat16", deterministic=True, page_size=None)
    batch = engine.rollout(random_prompts(300, 7, 70), n=6, max_new_tokens=[200, 150, 20], temperature=0.8, **sampling)
    with torch.autocast("cuda", torch.bfloat16):
        logprobs = token_logprobs(
            model, batch.prompt_ids, batch.completion_ids, 0.8, exact=True, candidates=batch.candidates
        )
    assert torch.equal(logprobs, batch.to_tensors("cuda")["logprobs"])
