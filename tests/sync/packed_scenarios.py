"""The trainer's pass on two ranks that have unequal numbers of tokens. rank_scenarios.py runs these."""

import copy
from functools import partial

import torch
import trainers
import zoo
from padded_pass import COMPLETIONS, PROMPTS, assert_same_gradients, gradients, loss_of, padded_pass
from support import tiny_model
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

from rollout import token_logprobs

# Each step's samples, by rank. In the second, one rank has no token to score.
STEPS = [(slice(6), slice(6, None)), (slice(2, 3), slice(3, 7))]


def whole_gradient(parameter):
    if hasattr(parameter, "ds_id"):
        from deepspeed.utils import safe_get_full_grad

        return safe_get_full_grad(parameter)
    return parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad


def has_the_mean_gradient(wrap, build, exact, rank):
    model = build().train()
    twin = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    wrapped = wrap(model).model
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for parts in STEPS:
        expected = [padded_pass(twin, PROMPTS[part], COMPLETIONS[part]) for part in parts]
        own = PROMPTS[parts[rank.number]], COMPLETIONS[parts[rank.number]]
        with torch.no_grad():
            scored = token_logprobs(wrapped, *own, exact=exact)
        got = token_logprobs(wrapped, *own, return_entropy=True, exact=exact)
        torch.testing.assert_close(
            (*got, scored), (*expected[rank.number], expected[rank.number][0]), rtol=0, atol=1e-4
        )
        getattr(wrapped, "backward", torch.Tensor.backward)(loss_of(*got))
        found = {name: whole_gradient(each).clone() for name, each in trained.items()}
        assert_same_gradients(found, gradients(twin, sum(loss_of(*each) for each in expected) / 2))
        if hasattr(wrapped, "step"):  # which DeepSpeed needs before the next backward pass
            wrapped.optimizer.param_groups[0]["lr"] = 0
            wrapped.step()
        wrapped.zero_grad()


def by_layer_and_head(model):
    """In the model with experts, every linear layer is a unit too, and so is the head."""
    layer = next(type(each) for each in model.modules() if type(each).__name__.endswith("DecoderLayer"))
    return trainers.fsdp2(model, (layer, torch.nn.Linear) if "moe" in model.config.model_type else (layer,))


def zero3(model):
    return trainers.zero3(model, gradient_clipping=0)


def casts_to_bfloat16(rank):
    """FSDP's own mixed precision, with no autocast."""
    model = trainers.fsdp2(tiny_model(), mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16)).model
    engine = rank.engine(model, dtype="bfloat16", deterministic=True)
    batch = engine.rollout(PROMPTS[rank.number :: 6], n=2, max_new_tokens=3)
    lists, expected = (batch.prompt_ids, batch.completion_ids), batch.to_tensors()["logprobs"]
    assert (token_logprobs(model, *lists) - expected).abs().max() < 0.3
    with torch.autocast("cpu", torch.bfloat16):
        logprobs = token_logprobs(model, *lists, exact=True)
    assert torch.equal(logprobs, expected)
    logprobs.sum().backward()


MODELS = {
    "tied": (trainers.tied, False),
    "lora, exact": (lambda: trainers.adapted(tiny_model()), True),
    "qwen3.5": (partial(zoo.build, "qwen3_5_moe_text"), False),
}
SCENARIOS = {"packed, fsdp2 in bfloat16": casts_to_bfloat16}
for framework, wrap in {"ddp": trainers.ddp, "fsdp2": by_layer_and_head, "zero3": zero3}.items():
    for kind, (build, exact) in MODELS.items():
        SCENARIOS[f"packed, {framework}, {kind}"] = partial(has_the_mean_gradient, wrap, build, exact)
