"""`share_weights` with a base in bitsandbytes' 4 bits."""

from functools import partial

import pytest
import quantized_models
import torch
from quantized_files import import_bitsandbytes
from quantized_models import WIDE, with_qlora
from support import assert_matches, gaps, random_prompts, tiny_model

from rollout import StateError
from weight_sync import WeightSync

A, B = (tiny_model("llama", seed, attention_bias=True, **WIDE) for seed in range(2))
KEYS = "model.layers.1.self_attn.k_proj"  # which is moved beside its queries


@pytest.fixture
def in_4_bits(request):
    return partial(quantized_models.in_4_bits, device=request.config.getoption("--device"))


def drawn(engine):
    return engine.rollout(random_prompts(5, 21), n=2, max_new_tokens=3)


@pytest.mark.parametrize(
    "settings", [{}, {"kind": "fp4", "double": False, "storage": "float32", "skipped": ["model.layers.0.mlp"]}]
)
def test_the_codes_are_shared_and_the_adapter_is_pushed(make_engine, in_4_bits, tmp_path, settings):
    base, untouched = (in_4_bits(A, tmp_path, **settings) for _ in range(2))
    model = with_qlora(base)
    engine = make_engine(model, share_weights=True)
    assert engine.stats()["quantization"] == settings.get("kind", "nf4")
    assert_matches(with_qlora(untouched), drawn(engine))

    sync = WeightSync(model, engine)
    for _ in range(2):
        ids = torch.tensor([[1, 2, 3]], device=model.device)
        model(ids, labels=ids).loss.backward()
        torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.1).step()
        assert gaps(model, drawn(engine)).max() > 1e-2
        sync.push()
        assert_matches(model, drawn(engine))
        engine.release_memory_occupation(keep_weights=False)
        engine.resume_memory_occupation()

    with engine.awake():
        before = drawn(engine)
        base.get_submodule(KEYS).base_layer.weight.data.view(torch.uint8).bitwise_xor_(0x11)
        assert gaps(model, before).max() > 1e-2
        assert_matches(model, drawn(engine))


def test_the_engine_holds_only_the_scales_and_the_model_can_be_saved(make_engine, in_4_bits, tmp_path):
    model = in_4_bits(A, tmp_path / "plain")
    engine = make_engine(model, share_weights=True)
    count = sum(each.numel() for name, each in A.named_parameters() if name.endswith("_proj.weight"))
    assert engine.stats()["bytes"]["weights"] == count // 64 * 4
    model.save_pretrained(tmp_path / "packed")
    assert make_engine(tmp_path / "packed").weights_checksum() == engine.weights_checksum()


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.absmax.data[5].add_(1),
        lambda state: state.state2.absmax.data.mul_(2),
        lambda state: state.offset.data.mul_(2),
    ],
)
def test_scales_that_have_changed_are_noticed(make_engine, in_4_bits, tmp_path, change):
    model = in_4_bits(A, tmp_path)
    engine = make_engine(model, share_weights=True)
    change(model.get_submodule(KEYS).weight.quant_state)
    with pytest.raises(StateError, match=f"scales of {KEYS}.weight have changed"):
        drawn(engine)
    with pytest.raises(ValueError, match=f"overwrite that model's {KEYS}.weight"):
        WeightSync(model, engine).push()


def replace_keys(model):
    layer = model.get_submodule(KEYS)
    layer.weight.data = layer.weight.data.clone()


def repack_keys(model):
    weight = model.get_submodule(KEYS).weight
    weight.data, _ = import_bitsandbytes()._convert_weight_packed_for_cpu(weight.data, weight.quant_state)


@pytest.mark.parametrize("change", [replace_keys, repack_keys, lambda model: with_qlora(model, target_modules=[KEYS])])
def test_a_model_that_has_changed_is_noticed(make_engine, in_4_bits, tmp_path, change):
    model = in_4_bits(A, tmp_path, device="cpu")  # where bitsandbytes repacks
    engine = make_engine(model, device="cpu", share_weights=True)
    change(model)
    with pytest.raises(StateError, match=KEYS):
        drawn(engine)


def test_another_base_is_refused(make_engine, in_4_bits, tmp_path):
    model = in_4_bits(A, tmp_path)
    engine = make_engine(model, share_weights=True)
    with pytest.raises(ValueError, match="would overwrite"):
        WeightSync(in_4_bits(B, tmp_path / "b"), engine).push()
    assert_matches(model, drawn(engine))


@pytest.mark.parametrize(
    ("skipped", "options", "cause"),
    [
        ([KEYS], {}, r"layers\.1\.self_attn\.q_proj\.weight is in 4 bits"),
        ([], {"model_impl": "transformers"}, "is in 4 bits"),
        ([], {"dtype": "bfloat16"}, "is torch.float32"),
        ([], {"dequantize": True}, "cannot be combined"),
    ],
)
def test_what_cannot_be_shared_is_refused(make_engine, in_4_bits, tmp_path, skipped, options, cause):
    with pytest.raises(ValueError, match=cause):
        make_engine(in_4_bits(A, tmp_path, skipped=skipped), share_weights=True, **options)
