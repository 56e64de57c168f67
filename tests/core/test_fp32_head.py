import pytest
import torch
from support import random_prompts, tiny_model
from vision_models import never_drawn, picture, placeholder, tiny_processor, tiny_vision_model

from rollout.kernels.layers import reference as layers
from weight_sync import WeightSync

HEAD = "lm_head.weight"


def mixed_logprobs(model, body, prompt, completion):
    """A trainer's, with its body in bfloat16 and its head in fp32."""
    with torch.no_grad():
        hidden = body(torch.tensor([prompt + completion])).last_hidden_state[0, len(prompt) - 1 : -1]
        return model.lm_head(hidden.float()).log_softmax(1)[range(len(completion)), completion]


@pytest.mark.parametrize("options", [{}, {"tp_size": 2}], ids=str)
@pytest.mark.parametrize("tied", [False, True])
def test_the_head_keeps_every_bit_of_a_push(make_engine, tied, options):
    engine = make_engine(tiny_model(tie_word_embeddings=tied), dtype="bfloat16", fp32_head=True, **options)
    model = tiny_model(seed=1, tie_word_embeddings=tied)
    WeightSync(model, engine).push()
    assert engine.get_weights_by_name(HEAD, 320) == model.lm_head.weight.tolist()
    assert HEAD in engine.stats()["fp32_weights"]
    assert len(engine.rollout(random_prompts(9), max_new_tokens=3).completion_ids[0]) == 3


def test_it_narrows_the_gap_to_a_trainer_with_such_a_head(make_engine):
    model, body = tiny_model(), tiny_model().model.bfloat16()
    with torch.no_grad():  # a large part that all tokens share: it cancels in fp32, and drowns the rest in bfloat16
        model.lm_head.weight += 8 * torch.randn(64, generator=torch.Generator().manual_seed(0))
    gaps = []
    for wide in (True, False):
        batch = make_engine(model, dtype="bfloat16", fp32_head=wide).rollout(
            random_prompts(9), max_new_tokens=60, seed=0
        )
        expected = mixed_logprobs(model, body, batch.prompt_ids[0], batch.completion_ids[0])
        gaps.append((expected - torch.tensor(batch.logprobs[0])).abs().mean())
    assert gaps[0] < gaps[1] / 2


def test_chunks_before_and_in_an_image(make_engine):
    model = tiny_vision_model("qwen3_vl")
    engine = make_engine(model, tiny_processor("qwen3_vl"), dtype="bfloat16", fp32_head=True, chunked_prefill_size=4)
    prompt = "w20 " * 6 + placeholder("qwen3_vl")
    batch = engine.rollout([prompt], image_data=[picture(40, 24)], max_new_tokens=2, **never_drawn(model))
    assert batch.finish_reasons == ["length"]


def test_the_generic_path_refuses_it(make_engine):
    with pytest.raises(ValueError, match="fp32_head needs"):
        make_engine(tiny_model(), fp32_head=True, model_impl="transformers")


def test_routers_are_not_multiplied_in_halves_as_the_head_is(make_engine, monkeypatch):
    """An fp32 router would lose bits by that, and one in bf16 would take three products for one."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model, halved = tiny_model("qwen3_moe", **experts), {}
    engine = make_engine(model, dtype="bfloat16", fp32_head=True, disable_cuda_graph=True)
    head = layers.head

    def note(x, weight, out, scratch):
        halved[len(weight)] = scratch.head_halves is not None
        head(x, weight, out, scratch)

    monkeypatch.setattr(engine._backend.loop.replicas[0].runner._kernels.layers, "head", note)
    engine.rollout(random_prompts(9), max_new_tokens=1)
    assert halved == {4: False, 320: True}
