"""Weights in FP8 and in 4 bits, through the engine."""

import copy
from functools import partial

import pytest
import torch
from quantized_files import import_bitsandbytes, save_bitsandbytes, save_compressed, save_fp8
from quantized_models import WIDE, in_4_bits, in_fp8, with_qlora
from serving import with_adapter
from support import KERNEL_DEVICE, assert_matches, gaps, random_prompts, tiny_model

from weight_sync import WeightSync

PROMPTS = random_prompts(5, 40, 17)
A, B = (tiny_model("llama", seed, attention_bias=True, **WIDE) for seed in range(2))
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
DOWN = "model.layers.1.mlp.down_proj.weight"


def drawn(engine, **options):
    return engine.rollout(PROMPTS, n=2, max_new_tokens=5, **options)


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_way_in_is_rounded_to_fp8(make_engine, tmp_path, ranks):
    first, second = (tiny_model("llama", seed, **{**WIDE, "head_dim": 64}) for seed in range(2))
    engine = make_engine(first, tp_size=ranks, quantization="fp8")
    assert engine.stats()["quantization"] == "fp8"
    assert_matches(in_fp8(first, ranks), batch := drawn(engine))
    assert gaps(first, batch).max() > 1e-2

    WeightSync(second, engine).push()
    engine.release_memory_occupation()
    torch.testing.assert_close(
        torch.tensor(engine.get_weights_by_name(DOWN, 128)), in_fp8(second, ranks).state_dict()[DOWN]
    )
    with engine.awake():
        assert_matches(in_fp8(second, ranks), drawn(engine))
        first.save_pretrained(tmp_path)
        engine.update_weights_from_disk(tmp_path)
        assert_matches(in_fp8(first, ranks), drawn(engine))
        engine.update_weights_from_tensor(second.state_dict())
        assert_matches(in_fp8(second, ranks), drawn(engine))


def test_fp8_does_not_follow_updates_that_a_trainer_in_bfloat16_cannot_see(make_engine):
    model = copy.deepcopy(A)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    engine = make_engine(model, quantization="fp8", dtype="bfloat16")
    before = engine.weights_checksum()
    for parameter in model.parameters():
        parameter.data *= 1 + 1e-3 * torch.randn_like(parameter).sign()
    WeightSync(model, engine).push()
    assert engine.weights_checksum() == before


def test_experts_are_rounded_and_their_routers_are_not(make_engine, tmp_path):
    first, second = (tiny_model("qwen3_moe", seed, **EXPERTS) for seed in range(2))
    first.save_pretrained(tmp_path)
    engine = make_engine(tmp_path, quantization="fp8")
    assert_matches(in_fp8(first), drawn(engine))
    WeightSync(second, engine).push()
    assert_matches(in_fp8(second), drawn(engine))


def test_an_adapter_goes_on_top_of_fp8(make_engine):
    """It is the trainer's own base that the adapter is checked against, not the rounded one."""
    engine = make_engine(A, quantization="fp8")
    engine.load_lora_adapter("tuned", with_adapter(A))
    assert_matches(with_adapter(in_fp8(A)), drawn(engine, lora_path="tuned"))
    with pytest.raises(ValueError, match="other weights than the engine"):
        engine.load_lora_adapter("other", with_adapter(B))


def test_a_saved_adapter_finds_its_base_in_fp8(make_engine, tmp_path):
    A.save_pretrained(tmp_path / "base")
    with_adapter(type(A).from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "adapter")
    engine = make_engine(tmp_path / "base", quantization="fp8", lora_paths={"tuned": tmp_path / "adapter"})
    assert_matches(with_adapter(in_fp8(A)), drawn(engine, lora_path="tuned"))


def test_fp8_is_deterministic(make_engine):
    engine = make_engine(A, quantization="fp8", deterministic=True)
    batch = engine.rollout(PROMPTS[::2], max_new_tokens=3, seed=0)
    assert engine.logprobs(batch.prompt_ids[1:], batch.completion_ids[1:]) == batch.logprobs[1:]
    assert_matches(in_fp8(A), batch)


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:invalid value")
def test_the_fused_kernels_unpack_beside_plain_layers(make_engine, tmp_path):
    model = with_qlora(in_4_bits(A, tmp_path, skipped=["model.layers.0.mlp.down_proj"]), target_modules=["q_proj"])
    options = {"device": KERNEL_DEVICE, "dtype": "float16", "attention_backend": "triton"}
    for source, expected, quantization in (model, model, None), (A, in_fp8(copy.deepcopy(A).half().float()), "fp8"):
        engine = make_engine(source, quantization=quantization, **options)
        assert gaps(expected, engine.rollout(random_prompts(8), max_new_tokens=2)).max() < 2e-2
        if quantization is None:  # more tokens go to a dequantised matrix
            assert gaps(expected, engine.rollout(random_prompts(70), max_new_tokens=1)).max() < 2e-2
    # More tokens are rounded to FP8 as well.
    batch = engine.rollout(PROMPTS[1:2], n=16, max_new_tokens=1)
    assert 2e-2 < gaps(expected, batch).mean() < 0.3


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "fp8"], ids=["nf4", "fp8"])
def test_graphs_of_every_size_in_bfloat16(make_engine, tmp_path, quantization):
    model = A if quantization else with_qlora(in_4_bits(A, tmp_path))
    engine = make_engine(model, quantization=quantization, device="cuda", dtype="bfloat16", max_running_requests=160)
    batch = engine.rollout(random_prompts(5, 300, 70, 17), n=40, max_new_tokens=[[*range(1, 41)]] * 4, seed=0)
    found = gaps(in_fp8(A) if quantization else model, batch)
    print(f"mean gap {found.mean():.4f}, largest {found.max():.3f}")
    assert found.mean() < (0.15 if quantization else 0.02)


def test_quantised_weights_take_their_own_size(make_engine, tmp_path):
    model = tiny_model("llama", hidden_size=512, intermediate_size=2048)
    plain, fp8, nf4 = (
        make_engine(each, **options).stats()["bytes"]["weights"]
        for each, options in [(model, {}), (model, {"quantization": "fp8"}), (in_4_bits(model, tmp_path), {})]
    )
    projections = sum(each.numel() for name, each in model.named_parameters() if "_proj" in name)
    assert plain - fp8 == pytest.approx(projections * (3 - 4 / 128), rel=0.1)
    assert plain - nf4 == pytest.approx(projections * (3.5 - 4 / 64), rel=0.1)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (A, {"quantization": "int4"}, "quantization must be"),
        (A, {"quantization": "fp8", "share_weights": True}, "cannot be combined"),
        (A, {"quantization": "fp8", "model_impl": "transformers"}, "needs our own decoder"),
    ],
)
def test_what_cannot_be_quantised_is_refused(make_engine, model, options, cause):
    with pytest.raises(ValueError, match=cause):
        make_engine(model, **options)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"kind": "fp4", "double": False, "skipped": ["model.layers.0.self_attn.k_proj", "model.layers.1.mlp"]}, {}),
        ({}, {"tp_size": 2}),
        ({}, {"model_impl": "transformers"}),
    ],
)
def test_qlora(make_engine, tmp_path, monkeypatch, settings, options):
    model = with_qlora(in_4_bits(A, tmp_path, **settings))
    engine = make_engine(model, **options)
    assert engine.stats()["quantization"] == (None if "model_impl" in options else settings.get("kind", "nf4"))
    assert_matches(model, drawn(engine))

    sync, opened, manifests = WeightSync(model, engine), engine.open_update, []
    monkeypatch.setattr(engine, "open_update", lambda first, *more: manifests.append(first) or opened(first, *more))
    for _ in range(2):
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.mul_(-1.2).add_(0.01)
        sync.push()
        assert_matches(model, drawn(engine))
    assert manifests[-1].shapes.keys() == manifests[-1].adapter_names != set()

    engine.release_memory_occupation(keep_weights=False)
    engine.resume_memory_occupation()
    sync.push()
    assert_matches(model, drawn(engine))
    with model.disable_adapter():
        sync.push()
        assert_matches(model, drawn(engine))


def by_channel(model, folder):
    return save_compressed(model, folder, {"weights": {"num_bits": 8, "type": "float", "strategy": "channel"}})


@pytest.mark.parametrize(
    ("family", "write", "kept", "ranks"),
    [
        ("qwen3", partial(save_fp8, block=(128, 128)), "fp8", 2),
        ("qwen3_moe", partial(save_fp8, block=(128, 128)), "fp8", 1),
        ("qwen3", by_channel, "fp8", 1),
        ("qwen3", partial(save_fp8, block=(64, 64)), None, 1),
        ("qwen3", partial(save_bitsandbytes, use_double_quant=True), "nf4", 1),
    ],
)
def test_a_folder_stays_packed_where_that_loses_nothing(make_engine, tmp_path, family, write, kept, ranks):
    experts = {**EXPERTS, "moe_intermediate_size": 128} if family == "qwen3_moe" else {}
    first, second = (write(tiny_model(family, seed, **WIDE, **experts), tmp_path / str(seed)) for seed in range(2))
    engine = make_engine(tmp_path / "0", tp_size=ranks)
    assert engine.stats()["quantization"] == kept
    assert_matches(first, drawn(engine))
    engine.update_weights_from_disk(tmp_path / "1")
    assert_matches(second, drawn(engine))


def test_qlora_goes_to_a_server_that_has_a_plain_model(server, saved, tmp_path):
    model = with_qlora(in_4_bits(saved[1].model, tmp_path))
    with WeightSync(model, server) as sync:
        sync.push()
    assert_matches(model, drawn(server))


def test_a_live_qlora_adapter_is_loaded_by_name(make_engine, tmp_path):
    base = in_4_bits(A, tmp_path)
    engine, tuned = make_engine(base), with_qlora(in_4_bits(A, tmp_path))
    engine.load_lora_adapter("tuned", tuned)
    assert_matches(tuned, drawn(engine, lora_path="tuned"))
    assert_matches(base, drawn(engine))


def test_a_base_that_bitsandbytes_has_repacked_for_the_cpu_is_refused(make_engine, tmp_path):
    model = in_4_bits(A, tmp_path)
    weight = model.get_parameter(DOWN)
    weight.data, _ = import_bitsandbytes()._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    with pytest.raises(ValueError, match=f"repacked {DOWN}"):
        make_engine(model)


def test_an_update_that_4_bits_would_round_is_refused(make_engine, tmp_path):
    base = in_4_bits(A, tmp_path / "a")
    engine = make_engine(base)
    updates = (
        WeightSync(B, engine).push,
        WeightSync(with_adapter(A), engine).push,
        WeightSync(in_4_bits(B, tmp_path / "b", "fp4"), engine).push,
        lambda: engine.update_weights_from_disk(tmp_path / "b"),
        lambda: engine.update_weights_from_tensor(B.state_dict()),
    )
    for update in updates:
        with pytest.raises(ValueError, match=r"keeps model\.layers\.0\.mlp\.down_proj\.weight as nf4/64"):
            update()
    assert_matches(base, drawn(engine))
    WeightSync(other := in_4_bits(B, tmp_path / "b"), engine).push()
    assert_matches(other, drawn(engine))


def test_what_4_bits_cannot_do_is_refused(make_engine, tmp_path):
    with pytest.raises(ValueError, match="quantised already"):
        make_engine(in_4_bits(A, tmp_path), quantization="fp8")
    with pytest.raises(ValueError, match="DoRA"):
        make_engine(with_qlora(in_4_bits(A, tmp_path), use_dora=True))
