"""What the generic path puts in CUDA graphs, and which of a model's modules it fuses. No GPU is needed to tell."""

import pytest
import torch
from support import assert_matches, random_prompts
from torch import nn
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated
from zoo import build

from rollout.models.capturable import why_not_capturable
from rollout.models.generic_fusions import find_fusions

WAITING = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: bool(x.max() > 3),
    "where": lambda x: torch.where(x > 0),
    "mask": lambda x: x[x > 0],
    "masked write": lambda x: x.clone().index_put_((x > 0,), x),
    "list as index": lambda x: x[[0, 1]],
    "new tensor": lambda x: torch.tensor([1.0]),
    "repeats": lambda x: x.repeat_interleave(x.long()),
    "another device": lambda x: x.to("meta"),
}


@pytest.mark.parametrize("name", WAITING)
@torch.inference_mode()
def test_code_that_waits_for_the_device_is_found(name):
    x = torch.ones(4)
    assert why_not_capturable(lambda: WAITING[name](x), x.device).startswith("aten::")
    assert why_not_capturable(lambda: torch.where(x > 0, x[x.long()], 2.0).repeat_interleave(2), x.device) is None


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}}


@pytest.mark.parametrize(
    ("family", "overrides", "capturable"),
    [("qwen3", {}, True), ("gpt2", {}, True), ("gemma2", {}, True), ("olmoe", {}, False), ("llama", DYNAMIC, False)],
)
def test_which_models_decode_in_graphs(make_engine, family, overrides, capturable):
    engine = make_engine(build(family, **overrides), model_impl="transformers")
    assert (engine._backend.loop.replicas[0].runner.network.work is not None) == capturable


def test_only_plain_rms_norms_are_fused():
    plain = {LlamaRMSNorm(8, 1e-5): (1e-5, 0), Gemma2RMSNorm(8): (1e-6, 1), nn.RMSNorm(8, 1e-3): (1e-3, 0)}
    others = [nn.LayerNorm(8, bias=False), Qwen3NextRMSNormGated(8), Zamba2RMSNormGated(8, 4), nn.RMSNorm((2, 8), 1e-3)]
    assert find_fusions(nn.ModuleList([*plain, *others])).norms == plain


@pytest.mark.parametrize(("family", "fused"), [("qwen3", 2), ("gemma2", 2), ("cohere2", 0), ("glm", 0), ("gpt2", 0)])
def test_only_rope_by_halves_is_fused(family, fused):
    assert len(find_fusions(build(family, num_hidden_layers=2)).attentions) == fused


def test_more_lines_than_the_head_takes_at_once(make_engine):
    model = build("cohere2")
    engine = make_engine(model, max_running_requests=300)
    assert_matches(model, engine.rollout(random_prompts(3), n=300, max_new_tokens=2, seed=0))
