"""A plain model loaded from a source must compute what the wrapped model computes."""

import copy
import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from bitsandbytes.nn import Int8Params, Params4bit
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from weight_sync.sources.model import ModelSource, Reading
from weight_sync.sources.shards import Sharded
from weight_sync.transport.staging import copy_all

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

VOCABULARY = 48
IDS = torch.arange(VOCABULARY).view(2, -1)
Q_PROJ = "model.layers.0.self_attn.q_proj"


def tiny(family="qwen2", tied=False, auto=AutoModelForCausalLM):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    if family != "gpt2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
    config = AutoConfig.for_model(
        family, vocab_size=VOCABULARY, tie_word_embeddings=tied, bos_token_id=1, eos_token_id=2, **sizes
    )
    return train(auto.from_config(config))


def train(model):
    """Move every trainable parameter, so that no adapter is still a no-op and no copy still equals its original."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj", "down_proj"]} | options)


def adapted(base=None, **options):
    return train(peft.get_peft_model(tiny() if base is None else base, lora(**options)))


def sent(source):
    return {name: tensor for bucket in source.read().buckets() for name, tensor in bucket}


@torch.no_grad()
def assert_matches(source, model):
    """Returns the logits, after checking them, the manifest, and that the trainer's tensors are untouched."""
    before = copy.deepcopy(model.state_dict())
    manifest, tensors = source.read().manifest(), sent(source)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert manifest.full
    assert manifest.shapes == {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    config = copy.deepcopy(source.model.config)
    config.tie_word_embeddings = manifest.tied
    plain = AutoModelForCausalLM.from_config(config).eval()
    report = plain.load_state_dict(tensors, strict=False)
    assert report.missing_keys == (["lm_head.weight"] if manifest.tied else [])
    assert all(name.startswith("v_head.") for name in report.unexpected_keys)
    with torch.compiler.set_stance("force_eager"):
        logits = model(IDS).logits
    torch.testing.assert_close(plain(IDS).logits, logits, rtol=0, atol=2e-5)
    return logits


class WithValueHead(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.pretrained_model = model
        self.v_head = nn.Linear(16, 1)

    def forward(self, ids):
        return self.pretrained_model(ids)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2"])
def test_a_plain_model_is_one_bucket_of_its_own_memory(family, tied):
    model = tiny(family, tied)
    source = ModelSource(model, bucket_bytes=1)
    assert_matches(source, model)
    assert source.read().manifest().tied is tied
    [bucket] = source.read().buckets()
    assert {name: tensor.data_ptr() for name, tensor in bucket} == {
        name: parameter.data_ptr() for name, parameter in model.named_parameters()
    }


def test_a_model_without_a_head_states_no_tie():
    manifest = ModelSource(tiny(tied=True, auto=AutoModelForSequenceClassification)).read().manifest()
    assert manifest.tied is None
    assert "score.weight" in manifest.shapes


def test_replaced_parameters_and_modules_are_seen():
    model = tiny(tied=True)
    source = ModelSource(model)
    assert source.read().manifest().tied
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    assert source.read().manifest().tied is False
    assert_matches(source, model)
    model.model.norm = train(copy.deepcopy(model.model.norm))
    assert_matches(source, model)


def test_added_and_removed_tensors_are_seen():
    model = tiny()
    source = ModelSource(model)
    for change in (
        lambda: setattr(model.lm_head, "bias", nn.Parameter(torch.ones(VOCABULARY))),
        lambda: model.model.register_buffer("expert_counts", torch.arange(4)),
        lambda: delattr(model.get_submodule(Q_PROJ), "bias"),
        lambda: model.model.layers.pop(0),
    ):
        change()
        assert sent(source).keys() == model.state_dict().keys()


def test_a_replaced_parameter_is_not_kept_alive():
    model = tiny()
    source = ModelSource(model)
    old = weakref.ref(model.lm_head.weight)
    model.lm_head.weight = nn.Parameter(torch.ones_like(old()))
    assert old() is None
    assert_matches(source, model)


def test_the_model_inside_a_wrapper_can_be_replaced():
    model = WithValueHead(tiny())
    source = ModelSource(model)
    model.pretrained_model = tiny("llama")
    assert_matches(source, model)


def wrap_parts(model):
    base = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    layers = base.model.layers
    layers[0].mlp.down_proj = checkpoint_wrapper(layers[0].mlp.down_proj)
    layers[0] = torch.compile(checkpoint_wrapper(layers[0]))
    layers[1] = checkpoint_wrapper(torch.compile(layers[1]))
    base.lm_head = torch.compile(base.lm_head)
    base.model = torch.compile(base.model)
    return model


WRAPPERS = {
    "compile": torch.compile,
    "parts": wrap_parts,
    "ddp": nn.parallel.DistributedDataParallel,
    "value head": WithValueHead,
    "nested": lambda model: torch.compile(nn.parallel.DistributedDataParallel(WithValueHead(torch.compile(model)))),
}


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("use_lora", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers(wrapper, use_lora):
    base = tiny(tied=True)
    model = WRAPPERS[wrapper](adapted(base) if use_lora else base)
    source = ModelSource(model)
    assert source.model is base
    assert source.read().manifest().tied
    assert_matches(source, model)


def test_data_parallel():
    model = tiny()
    assert ModelSource(nn.DataParallel(model)).read().manifest() == ModelSource(model).read().manifest()


LORA_OPTIONS = {
    "plain": {},
    "all linear": {"target_modules": "all-linear", "lora_dropout": 0.5},
    "rslora": {"use_rslora": True},
    "a parameter": {"target_modules": [], "target_parameters": ["q_proj.weight"]},
    "per-module rank": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 3}},
    "embedding": {"target_modules": ["embed_tokens"]},
    "lora_bias": {"target_modules": ["q_proj", "v_proj"], "lora_bias": True},
    "trained biases": {"bias": "all"},
    "dora": {"use_dora": True},
    "dora embedding": {"use_dora": True, "target_modules": ["embed_tokens"]},
    "pissa": {"init_lora_weights": "pissa"},
    "modules_to_save": {"modules_to_save": ["lm_head", "input_layernorm", "layers.1.mlp"]},
    "trainable tokens": {"trainable_token_indices": [3, 40]},
    "replicated layers": {"layer_replication": [(0, 1), (0, 1)]},
}


@pytest.mark.parametrize("case", LORA_OPTIONS)
def test_lora_enabled_disabled_and_merged(case):
    model = adapted(**LORA_OPTIONS[case])
    source = ModelSource(model)
    enabled = assert_matches(source, model)
    with model.disable_adapter():
        assert not torch.allclose(assert_matches(source, model), enabled, atol=1e-2)
    model.merge_adapter()
    assert_matches(source, model)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize(
    ("family", "targets"), [("gpt2", ["c_attn", "c_proj", "wte"]), ("gemma3_text", ["embed_tokens", "o_proj"])]
)
def test_transposed_layers_and_scaled_embeddings(family, targets, use_dora):
    model = adapted(tiny(family), target_modules=targets, use_dora=use_dora)
    assert_matches(ModelSource(model), model)


@pytest.mark.parametrize(("first_dora", "second_dora"), [(False, False), (False, True), (True, False), (True, True)])
def test_several_adapters(first_dora, second_dora):
    model = adapted(target_modules=["q_proj", "v_proj", "embed_tokens"], use_dora=first_dora)
    source = ModelSource(model)
    model.add_adapter("second", lora(r=2, target_modules=["q_proj", "up_proj", "embed_tokens"], use_dora=second_dora))
    for active in (["second"], ["default"], ["default", "second"], ["second", "default"]):
        model.base_model.set_adapter(active)
        assert_matches(source, train(model))
    model.merge_adapter(["default"])
    assert_matches(source, model)


def test_saved_modules_follow_the_active_adapter():
    model = adapted(modules_to_save=["lm_head"])
    source = ModelSource(model)
    model.add_adapter("own head", lora(modules_to_save=["lm_head"]))
    model.add_adapter("base head", lora())
    for active in ("own head", "base head", "default"):
        model.set_adapter(active)
        assert_matches(source, train(model))


def test_adapters_injected_after_the_source_was_made():
    model = tiny()
    source = ModelSource(model)
    peft.inject_adapter_in_model(lora(modules_to_save=["lm_head"]), model)
    enabled = assert_matches(source, train(model))
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer | peft.utils.ModulesToSaveWrapper):
            module.enable_adapters(False)
    assert not torch.allclose(assert_matches(source, model), enabled, atol=1e-2)


def test_peft_around_a_compiled_model():
    model = adapted(torch.compile(tiny()))
    assert_matches(ModelSource(model), model)


def test_trainable_tokens_alone():
    config = peft.TrainableTokensConfig(target_modules=["embed_tokens"], token_indices=[0, 7])
    model = train(peft.get_peft_model(tiny(tied=True), config))
    assert_matches(ModelSource(model), model)


@pytest.mark.parametrize(
    ("options", "tied"),
    [
        ({}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": [3, 40]}, True),
    ],
)
def test_the_tie_is_what_the_model_computes(options, tied):
    model = adapted(tiny(tied=True), **options)
    source = ModelSource(model)
    assert source.read().manifest().tied is tied
    assert_matches(source, model)
    with model.disable_adapter():
        assert source.read().manifest().tied
        assert_matches(source, model)


def test_a_bf16_base_is_merged_in_fp32_whatever_the_callers_modes():
    model = adapted(tiny().bfloat16(), modules_to_save=["embed_tokens"])
    model.get_input_embeddings().float()
    source = ModelSource(model)
    assert (source.read().dtype, source.read().device) == (torch.bfloat16, torch.device("cpu"))
    layer = source.model.get_submodule(Q_PROJ)
    exact = layer.weight.double() + 2 * layer.lora_B.default.weight.double() @ layer.lora_A.default.weight.double()

    with torch.autocast("cpu", torch.bfloat16):
        for bucket in source.read().buckets():
            assert torch.is_grad_enabled()
            assert torch.is_autocast_enabled("cpu")
            assert all(tensor.grad_fn is None for _, tensor in bucket)
        merged = sent(source)[f"{Q_PROJ}.weight"]
    torch.testing.assert_close(merged.double(), exact, rtol=0, atol=1e-6)
    with torch.inference_mode():
        assert torch.equal(sent(source)[f"{Q_PROJ}.weight"], merged)


def test_merged_tensors_come_in_bounded_buckets_after_the_stored_ones():
    model = adapted(target_modules=["q_proj", "o_proj", "embed_tokens"])
    _, *merged = ModelSource(model, bucket_bytes=2048).read().buckets()
    assert [[tensor.nbytes for _, tensor in bucket] for bucket in merged] == [[3072], [1024, 1024], [1024, 1024]]


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("part", ["lora_A.default", "lora_B.default", "lora_magnitude_vector.default", "base_layer"])
def test_non_finite_inputs_are_named_before_any_bucket(part, value):
    source = ModelSource(adapted(use_dora=True))
    source.model.get_submodule(f"model.layers.1.mlp.down_proj.{part}").weight.data.view(-1)[3] = value
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.down_proj\.weight .*holds NaN"):
        source.read().magnitudes()


def test_finite_weights_whose_norm_overflows_are_sent():
    source = ModelSource(adapted(tiny().half()))
    source.model.get_submodule(Q_PROJ).weight.data.fill_(60_000)
    source.read().magnitudes()
    assert sent(source)[f"{Q_PROJ}.weight"].isfinite().all()


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]), "IA3"),
        (peft.AdaLoraConfig(target_modules=["q_proj"], total_step=10), "ADALORA"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PREFIX_TUNING"),
        (lora(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "ALora"),
        (lora(target_modules=["down_proj"], lora_bias=True), "down_proj.weight uses lora_bias"),
    ],
)
def test_adapters_that_cannot_be_merged_are_refused(config, named):
    model = peft.get_peft_model(tiny(), config)
    with pytest.raises(ValueError, match=named):
        ModelSource(model)


def test_an_injected_method_is_refused_at_the_next_push():
    model = tiny()
    source = ModelSource(model)
    peft.inject_adapter_in_model(peft.LoHaConfig(target_modules=["q_proj"]), model)
    with pytest.raises(ValueError, match=rf"{Q_PROJ} is a peft\.tuners\.loha"):
        source.read().manifest()


def test_merged_and_disabled_is_refused():
    model = adapted()
    model.merge_adapter()
    model.base_model.disable_adapter_layers()
    with pytest.raises(ValueError, match="unmerge_adapter"):
        ModelSource(model)


def test_dora_over_lora_bias_is_refused():
    model = adapted(target_modules=["q_proj"], lora_bias=True)
    model.add_adapter("dora", lora(use_dora=True))
    model.base_model.set_adapter(["default", "dora"])
    with pytest.raises(ValueError, match="DoRA on top of an adapter with lora_bias"):
        ModelSource(model)


@pytest.mark.parametrize("part", ["base_layer", "lora_A.default"])
@pytest.mark.parametrize(
    ("replace", "named"),
    [
        (lambda weight: nn.Parameter(weight.to("meta")), "meta device"),
        (lambda weight: nn.Parameter(weight.to(torch.int8), requires_grad=False), "int8"),
        (lambda weight: nn.Parameter(weight.to(torch.float8_e4m3fn)), "float8"),
        (lambda weight: Int8Params(weight, has_fp16_weights=True), "Int8Params"),
        (Params4bit, "not been quantised yet"),
    ],
)
def test_tensors_without_their_whole_values_are_refused(replace, named, part):
    source = ModelSource(adapted())
    layer = source.model.get_submodule(f"{Q_PROJ}.{part}")
    layer.weight = replace(layer.weight.detach())
    with pytest.raises(ValueError, match=rf"{Q_PROJ}\.weight .*{named}"):
        source.read()


def test_a_quantised_model_is_refused():
    model = tiny()
    model.is_quantized = True  # as every transformers quantiser leaves it
    with pytest.raises(ValueError, match="quantised"):
        ModelSource(model)


@pytest.mark.usefixtures("process_group")
def test_sharding_after_the_source_was_made_is_seen_even_while_parameters_are_gathered():
    source = ModelSource(tiny())
    fully_shard(source.model, mesh=init_device_mesh("cpu", (1,))).unshard()
    assert source.read().sharded


@pytest.mark.usefixtures("process_group")
@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_is_read_through_its_wrapper_only(use_orig_params):
    model = tiny(tied=True)
    expected = copy.deepcopy(dict(model.named_parameters()))
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    torch.testing.assert_close(sent(ModelSource(wrapped)), expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="outermost FullyShardedDataParallel"):
        ModelSource(model)


@pytest.mark.parametrize(("error", "gathered"), [(torch.OutOfMemoryError, "abbc"), (RuntimeError, "ab")])
def test_a_rank_that_is_short_of_memory_still_gathers_but_one_whose_group_failed_does_not(error, gathered):
    calls = []

    def gather(name):
        calls.append(name)
        if calls == ["a", "b"]:
            raise error("failed")
        return torch.ones(1)

    one = torch.ones(1)
    tensors = {name: Sharded(one.shape, one.device, one, True, name, partial(gather, name)) for name in "abc"}
    with pytest.raises(error, match="failed"):
        Reading(tensors, {}, None, False, {}, 1).deliver(tensors, [len])
    assert "".join(calls) == gathered


def test_a_parametrization_is_refused():
    model = tiny()
    nn.utils.parametrizations.weight_norm(model.get_submodule(Q_PROJ))
    with pytest.raises(ValueError, match=f"{Q_PROJ} has a torch parametrization"):
        ModelSource(model)


def test_an_unknown_wrapper_is_refused():
    with pytest.raises(ValueError, match="Sequential is neither"):
        ModelSource(nn.Sequential(tiny()))


def test_libraries_are_imported_only_when_the_model_needs_them():
    script = """
import sys
from weight_sync.sources.model import ModelSource
assert not {"transformers", "rollout"} & sys.modules.keys()
from transformers import GPT2Config, GPT2LMHeadModel
list(ModelSource(GPT2LMHeadModel(GPT2Config(n_embd=12, n_layer=1))).read().buckets())
assert "peft" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_tensors_that_share_a_launch_have_one_pair_of_dtypes(monkeypatch):
    """Older releases of torch write wrong values on a GPU otherwise."""
    launches, together = [], torch._foreach_copy_
    monkeypatch.setattr(torch, "_foreach_copy_", lambda *sides: launches.append(sides) or together(*sides))
    targets = [torch.zeros(2, dtype=dtype) for dtype in (torch.bfloat16, torch.float32, torch.bfloat16)]
    copy_all(targets, [torch.full((2,), float(value)) for value in range(3)])
    assert [target.tolist() for target in targets] == [[0, 0], [1, 1], [2, 2]]
    assert [len({target.dtype for target in launch[0]}) for launch in launches] == [1, 1]
