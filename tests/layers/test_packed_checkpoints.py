"""GPTQ, AWQ, compressed-tensors' integers and MXFP4, which the engine keeps in the checkpoint's own codes."""

from functools import partial

import pytest
import torch
import zoo
from gptq_files import quantize, save_gptq
from peft import LoraConfig, get_peft_model
from quantized_files import awq_model, read_folder, save_awq, save_compressed, save_mxfp4, write_folder
from serving import with_adapter
from support import KERNEL_DEVICE, assert_matches, gaps, random_prompts, tiny_model

from weight_sync import WeightSync
from weight_sync.manifest import Manifest

PROMPTS = random_prompts(5, 21)
DOWN = "model.layers.0.mlp.down_proj"
ASYMMETRIC = partial(save_gptq, sym=False, checkpoint_format="gptq_v2")
GPT_OSS = partial(zoo.build, "gpt_oss")


def drawn(engine, **options):
    return engine.rollout(PROMPTS, n=2, max_new_tokens=4, **options)


def compressed(dtype=torch.float32, **weights):
    def write(model, folder):
        save_compressed(model.to(dtype), folder, {"weights": {"symmetric": False, **weights}})

    return write


def save_gptq_experts(model, folder):
    model.save_pretrained(folder)
    stored = read_folder(folder)[0]
    for layer in [name.removesuffix(".weight") for name in stored if ".experts." in name]:
        parts, _ = quantize(stored.pop(f"{layer}.weight"), group_size=-1, sym=False, checkpoint_format="gptq_v2")
        stored.update({f"{layer}.{part}": tensor for part, tensor in parts.items()})
    write_folder(folder, stored, {"quant_method": "gptq", "bits": 4, "group_size": -1, "format": "gptq_v2"})


@pytest.mark.parametrize(
    ("build", "write", "kept"),
    [
        (tiny_model, ASYMMETRIC, "int4"),
        (partial(tiny_model, "phi3", pad_token_id=0), partial(save_gptq, group_size=48), "int4"),
        (tiny_model, partial(ASYMMETRIC, bits=8, group_size=-1, desc_act=True), "int8"),
        (tiny_model, partial(save_gptq, dynamic={"k_proj": None, "down_proj": {"bits": 8}}), "int4, int8"),
        (tiny_model, partial(save_gptq, desc_act=True), None),
        (tiny_model, partial(save_gptq, group_size=8), None),
        (partial(zoo.build, "qwen3_moe", moe_intermediate_size=32), save_gptq_experts, "int4"),
        (awq_model, save_awq, "int4"),
        (tiny_model, compressed(num_bits=4, strategy="group", group_size=16), "int4"),
        (tiny_model, compressed(torch.bfloat16, num_bits=8, strategy="channel"), "int8"),
        (GPT_OSS, save_mxfp4, "mxfp4"),
    ],
)
def test_packing_changes_no_bit_of_the_weights(make_engine, tmp_path, build, write, kept):
    write(build(), tmp_path)
    packed, plain = (make_engine(tmp_path, dtype="float32", dequantize=each) for each in (False, True))
    assert (packed.stats()["quantization"], plain.stats()["quantization"]) == (kept, None)
    assert packed.weights_checksum() == plain.weights_checksum()
    batch = drawn(packed, ignore_eos=True)
    expected = plain.logprobs(batch.prompt_ids, batch.completion_ids)
    torch.testing.assert_close(batch.logprobs, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "write", "packed", "bits"),
    [
        ("llama", partial(save_gptq, group_size=128), "_proj.weight", 4 + 32 / 128),
        ("gpt_oss", save_mxfp4, "_proj", 4.25),
    ],
)
def test_they_take_their_own_size(make_engine, tmp_path, family, write, packed, bits):
    model = write(zoo.build(family, hidden_size=512, intermediate_size=1024, head_dim=32), tmp_path)
    engines = (make_engine(tmp_path, device="cpu", dequantize=each) for each in (False, True))  # a GPU rounds to 2 MiB
    small, large = (engine.stats()["bytes"]["weights"] for engine in engines)
    count = sum(each.numel() for name, each in model.named_parameters() if name.endswith(packed))
    assert large - small == pytest.approx(count * (32 - bits) / 8, rel=0.005)


@pytest.mark.parametrize(
    ("build", "write", "name"),
    [
        (partial(tiny_model, "phi3", pad_token_id=0), ASYMMETRIC, f"{DOWN}.weight"),
        (GPT_OSS, save_mxfp4, "model.layers.0.mlp.experts.down_proj"),
    ],
)
def test_ranks_may_split_a_group(make_engine, tmp_path, build, write, name):
    """Each has 48 inputs of `down_proj`, whose groups are 32 long."""
    first, second = (write(build(seed=seed), tmp_path / str(seed)) for seed in range(2))
    engine = make_engine(tmp_path / "0", tp_size=2)
    assert_matches(first, drawn(engine))
    engine.release_memory_occupation()
    assert engine.get_weights_by_name(name) == first.get_parameter(name).tolist()
    engine.resume_memory_occupation()
    assert_matches(first, drawn(engine))
    with pytest.raises(ValueError, match=f"keeps {name} as (int4|mxfp4)/16/"):
        engine.update_weights_from_tensor({name: second.get_parameter(name)})
    engine.release_memory_occupation(keep_weights=False)
    engine.resume_memory_occupation()
    engine.update_weights_from_disk(tmp_path / "1")
    assert_matches(second, drawn(engine))


def test_adapters_go_on_top_in_deterministic_mode(make_engine, tmp_path):
    model = with_adapter(ASYMMETRIC(tiny_model(), tmp_path))
    engine = make_engine(tmp_path, deterministic=True)
    engine.load_lora_adapter("tuned", model)
    assert_matches(model, batch := drawn(engine, lora_path="tuned"))
    assert engine.logprobs(batch.prompt_ids[3:], batch.completion_ids[3:], lora_path="tuned") == batch.logprobs[3:]
    with pytest.raises(ValueError, match="other weights than the engine"):
        engine.load_lora_adapter("other", with_adapter(tiny_model(seed=1)))


def test_an_adapter_goes_on_packed_experts(make_engine, tmp_path):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    settings = LoraConfig(r=2, lora_alpha=1, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = get_peft_model(save_mxfp4(GPT_OSS(), tmp_path), settings).eval()
    engine = make_engine(tmp_path)
    engine.load_lora_adapter("tuned", model)
    assert_matches(model, drawn(engine, lora_path="tuned"))
    assert gaps(model, drawn(engine)).max() > 1e-2


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:invalid value")
def test_the_fused_kernels_unpack_integers(make_engine, tmp_path):
    model = ASYMMETRIC(tiny_model("llama", num_hidden_layers=1), tmp_path, dynamic={"down_proj": {"bits": 8}})
    engine = make_engine(tmp_path, device=KERNEL_DEVICE, dtype="float16", attention_backend="triton")
    assert gaps(model, engine.rollout(PROMPTS[1:], max_new_tokens=2)).max() < 2e-2


def test_an_update_that_does_not_fit_is_refused_unless_the_engine_dequantises(make_engine, tmp_path):
    served, other = save_gptq(tiny_model(), tmp_path / "served"), tiny_model(seed=1)
    other.save_pretrained(tmp_path / "plain")
    folders = {
        "plain": other,
        "act-order": save_gptq(other, tmp_path / "act-order", desc_act=True),
        "8 bits": save_gptq(other, tmp_path / "8 bits", bits=8),
        "shorter groups": save_gptq(other, tmp_path / "shorter groups", group_size=16),
    }
    updates = [
        (other, lambda engine: WeightSync(other, engine).push()),
        (other, lambda engine: engine.update_weights_from_tensor(other.state_dict())),
        *[
            (model, lambda engine, name=name: engine.update_weights_from_disk(tmp_path / name))
            for name, model in folders.items()
        ],
    ]
    packed, plain = (make_engine(tmp_path / "served", dequantize=each) for each in (False, True))
    for model, update in updates:
        with pytest.raises(ValueError, match=f"keeps {DOWN}.weight as int4/32/float16.*dequantize=True"):
            update(packed)
        update(plain)
        assert_matches(model, drawn(plain))

    name, values = f"{DOWN}.weight", other.get_parameter(f"{DOWN}.weight")
    claim = Manifest({name: tuple(values.shape)}, full=False, formats={name: "int4/32/float16"})
    with (
        pytest.raises(ValueError, match=f"{name} .* only update_weights_from_disk"),
        packed.open_update(claim) as update,
    ):
        update.write([(name, values)])
    assert_matches(served, drawn(packed))

    longer = save_gptq(other, tmp_path / "longer groups", group_size=-1)
    packed.update_weights_from_disk(tmp_path / "longer groups")
    assert_matches(longer, drawn(packed))


@pytest.mark.parametrize(
    ("build", "write", "scales", "value", "message"),
    [
        (tiny_model, save_gptq, "model.layers.1.mlp.up_proj.scales", torch.nan, "up_proj.weight holds NaN"),
        (tiny_model, save_gptq, "model.layers.1.mlp.up_proj.scales", 1e4, "up_proj.weight holds a value too large"),
        (GPT_OSS, save_mxfp4, "model.layers.1.mlp.experts.down_proj_scales", 255, "down_proj holds NaN"),
        (GPT_OSS, save_mxfp4, "model.layers.1.mlp.experts.down_proj_scales", 141, "down_proj holds a value too large"),
    ],
)
def test_a_bad_scale_leaves_the_weights(make_engine, tmp_path, build, write, scales, value, message):
    for seed in range(2):
        write(build(seed=seed), tmp_path / str(seed))
    stored, settings = read_folder(tmp_path / "1")
    stored[scales][-1, -1] = value
    write_folder(tmp_path / "1", stored, settings)
    engine = make_engine(tmp_path / "0", dtype="float16")
    before = engine.weights_checksum()
    with pytest.raises(ValueError, match=message):
        engine.update_weights_from_disk(tmp_path / "1")
    assert engine.weights_checksum() == before


def test_fp8_needs_the_weights_dequantised(make_engine, tmp_path):
    save_gptq(tiny_model(), tmp_path)
    with pytest.raises(ValueError, match="quantised already, as int4"):
        make_engine(tmp_path, quantization="fp8")
    assert make_engine(tmp_path, quantization="fp8", dequantize=True).stats()["quantization"] == "fp8"
