"""Adapters, experts, images, scores and the generic path in 16 bits on the GPU, against transformers and PEFT."""

import copy

import pytest
import torch
from support import gaps, random_prompts, reference_logprobs, tiny_model
from transformers import AutoModelForSequenceClassification
from zoo import HYBRIDS, LARGE_GEMMA4, ON_BOTH_PATHS, build

from weight_sync import WeightSync

pytestmark = pytest.mark.gpu

SHAPE = {"head_dim": 64, "initializer_range": 0.1}
TIGHT = {"device": "cuda", "dtype": "bfloat16", "chunked_prefill_size": 100, "max_total_tokens": 768}
PROMPTS, BUDGETS = random_prompts(3, 64, 150, 17), [150, 90, 20, 120]


def narrowed(model):
    """A bf16 copy, with the model left on the same values. Not .to(dtype), which would round RoPE's frequencies."""
    rounded = copy.deepcopy(model.cuda())
    for exact, parameter in zip(model.parameters(), rounded.parameters(), strict=True):
        parameter.data = parameter.data.bfloat16()
        exact.data = parameter.data.float()
    return rounded


def assert_as_close_as_transformers(exact, rounded, rows, slack=1.2):
    """`rows` are (prompt, completion, logprobs)."""
    truth, theirs = (torch.cat([reference_logprobs(model, p, c) for p, c, _ in rows]) for model in (exact, rounded))
    ours = torch.cat([torch.tensor(logprobs) for *_, logprobs in rows])
    assert (ours - truth).abs().mean() <= slack * (theirs - truth).abs().mean()


def rows_of(batch):
    return list(zip(batch.prompt_ids, batch.completion_ids, batch.logprobs, strict=True))


def with_lora(model, seed, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    return get_peft_model(copy.deepcopy(model), config).eval()


@pytest.mark.parametrize(("family", "expected"), [("qwen3", True), ("llama", False), ("cohere2", False)])
def test_adapters_mixed_with_the_base(make_engine, family, expected):
    """If they are not `expected`, their graphs are captured while the base's samples run."""
    base = tiny_model(family, **SHAPE).cuda()
    exact = {None: base, "a": with_lora(base, 1), "b": with_lora(base, 2, r=24, use_rslora=True)}
    rounded = {name: narrowed(model) for name, model in exact.items()}
    engine = make_engine(base, enable_lora=expected, **TIGHT)
    running = engine.generate(input_ids=PROMPTS[0], sampling_params={"max_new_tokens": 400}, stream=True)
    for name in "ab":
        engine.load_lora_adapter(name, exact[name])

    def check(names):
        batch = engine.rollout(
            PROMPTS * 3, n=2, max_new_tokens=BUDGETS * 3, lora_path=[None] * 4 + [*"aaaabbbb"], seed=0
        )
        for index, name in enumerate(names):
            assert_as_close_as_transformers(exact[name], rounded[name], rows_of(batch)[8 * index : 8 * index + 8])

    check([None, "a", "b"])
    assert len(list(running)[-1]["output_ids"]) == 400
    WeightSync(exact["b"], engine, adapter="a").push()
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    check([None, "b", "b"])
    assert engine.stats()["graph_sizes"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 64, "mlp_only_layers": [1], "num_hidden_layers": 3}),
        ("mixtral", {"num_local_experts": 4}),
    ],
)
def test_experts(make_engine, family, shape, dtype):
    first, exact = (tiny_model(family, seed, num_experts_per_tok=2, **SHAPE, **shape) for seed in range(2))
    rounded = narrowed(exact)
    engine = make_engine(first, **{**TIGHT, "dtype": dtype})
    WeightSync(exact, engine).push()
    batch = engine.rollout(PROMPTS, n=6, max_new_tokens=BUDGETS, seed=0)
    routed = engine.rollout(PROMPTS, n=2, max_new_tokens=20, seed=0, return_routed_experts=True)
    assert engine.stats()["preemptions"]
    assert engine.stats()["graph_sizes"]
    if dtype == "float32":
        assert gaps(exact, batch).max() < 1e-4
    else:
        assert_as_close_as_transformers(exact, rounded, rows_of(batch))
    for (prompt, completion, _), experts in zip(rows_of(routed), routed.routed_experts, strict=True):
        logits = exact(torch.tensor([prompt + completion[:-1]]).cuda(), output_router_logits=True).router_logits
        expected, sparse = torch.stack(logits, 1).topk(2).indices.cpu().numpy(), experts[0, :, 0] >= 0
        assert (experts[:, sparse] == expected).mean() >= (1 if dtype == "float32" else 0.8)


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("gemma2", {"sliding_window": 40, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24, "head_dim": 256}),
        ("gpt_oss", {"sliding_window": 40, "num_local_experts": 4, "num_experts_per_tok": 2}),
        ("gpt2", {}),
        ("qwen3", {}),
    ],
)
def test_the_generic_path(make_engine, family, shape):
    exact = tiny_model(family, **{**SHAPE, **shape})
    exact.set_attn_implementation("eager")
    rounded = narrowed(exact)
    engine = make_engine(exact, model_impl="transformers", **TIGHT)
    with engine.awake():
        engine.rollout(PROMPTS, max_new_tokens=2)
    with engine.awake():
        batch = engine.rollout(PROMPTS, n=4, max_new_tokens=BUDGETS, seed=0)
    assert bool(engine.stats()["graph_sizes"]) == (family != "gpt_oss")  # which has experts
    assert_as_close_as_transformers(exact, rounded, rows_of(batch), slack=1.3)  # the arithmetic is mostly theirs


WIDE = {
    "qwen3_5_text": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "gemma4_text": {"global_head_dim": 512},
    "gemma4_large": LARGE_GEMMA4,
    "deepseek_v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
    "glm4_moe_lite": {"qk_rope_head_dim": 64},
    "nemotron_h": {"mamba_head_dim": 64, "ssm_state_size": 128},
}


@pytest.mark.parametrize("family", [*HYBRIDS, *ON_BOTH_PATHS, "gemma4_large"])
def test_the_other_families(make_engine, family):
    exact = build(family.replace("large", "text"), **SHAPE, **WIDE.get(family, {}))
    rounded = narrowed(exact)
    engine = make_engine(exact, **TIGHT, max_running_requests=16)
    batch = engine.rollout(PROMPTS, n=4, max_new_tokens=BUDGETS, seed=0)
    turn = engine.rollout([[*batch.prompt_ids[-1], *batch.completion_ids[-1], 5]], max_new_tokens=8, seed=0)
    assert engine.stats()["graph_sizes"]
    assert engine.stats()["preemptions"] or family == "phi3"  # whose window keeps its rows small
    assert_as_close_as_transformers(exact, rounded, rows_of(batch) + rows_of(turn))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "idefics3"])
def test_images(make_engine, family):
    import vision_models as vision

    exact, processor = vision.tiny_vision_model(family), vision.tiny_processor(family)
    rounded, place = narrowed(exact), vision.placeholder(family)
    texts = [f"w5 {place} w7 w9 {place} w8", "w3 w4", f"{place} w5"]
    images = [[vision.picture(40, 24), vision.picture(32, 56, 1)], [], [vision.picture(64, 64)]]
    engine = make_engine(exact, processor, **{**TIGHT, "chunked_prefill_size": 40})
    batch = engine.rollout(texts, n=4, max_new_tokens=60, image_data=images, seed=0, **vision.never_drawn(exact))
    rows = [(texts[row // 4], images[row // 4], completion) for row, completion in enumerate(batch.completion_ids)]
    truth, theirs = (
        torch.cat([vision.reference(model, processor, *row)[1] for row in rows]) for model in (exact, rounded)
    )
    assert (torch.tensor(batch.logprobs).flatten() - truth).abs().mean() <= 1.3 * (theirs - truth).abs().mean()
    assert engine.stats()["graph_sizes"]


@torch.no_grad()
def test_scores(make_engine):
    exact = AutoModelForSequenceClassification.from_config(tiny_model(**SHAPE).config).eval()
    rounded, prompts = narrowed(exact), random_prompts(*range(1, 200, 3))
    engine = make_engine(exact, **TIGHT)
    ours = torch.tensor(engine.score(prompts))
    truth, theirs = (
        torch.cat([model(torch.tensor([p]).cuda()).logits for p in prompts]).cpu() for model in (exact, rounded)
    )
    assert (ours - truth).abs().mean() <= 1.3 * (theirs - truth).abs().mean()
    assert engine.stats()["bytes"]["kv_cache"] == engine.stats()["bytes"]["workspace"] == 0
