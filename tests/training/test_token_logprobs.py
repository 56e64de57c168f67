"""The packed pass against the plain padded one: values, and the gradient of every parameter."""

import copy
import functools
from contextlib import ExitStack

import numpy as np
import peft
import pytest
import torch
from padded_pass import COMPLETIONS, PROMPTS, assert_same_gradients, gradients, loss_of, padded, padded_pass
from serving import with_adapter
from support import VOCAB, random_prompts, tiny_model
from torch.distributed._composable import checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from vision_models import tiny_vision_model
from zoo import HYBRIDS, LARGE_GEMMA4, MIXTURES, ON_BOTH_PATHS, build, projections

from rollout import UnsupportedError, token_logprobs

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", *MIXTURES, *HYBRIDS, *ON_BOTH_PATHS, "gemma4_large"]


@pytest.fixture
def device(pytestconfig):
    return pytestconfig.getoption("--device")


def model_of(family, **overrides):
    if family == "gemma4_large":
        return build("gemma4_text", **LARGE_GEMMA4).train()
    if family == "qwen3_5":
        return tiny_vision_model(family).train()
    return build(family, **({"sliding_window": 12} if family == "mistral" else {}), **overrides).train()


def assert_same(model, prompts=PROMPTS, completions=COMPLETIONS, **options):
    got = token_logprobs(model, prompts, completions, return_entropy=True, **options)
    options.pop("exact", None)
    expected = padded_pass(model, prompts, completions, **options)
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)
    assert_same_gradients(gradients(model, loss_of(*got)), gradients(model, loss_of(*expected)))


def state_of(model):
    modules = [
        (sorted(vars(each)), len(each._forward_hooks), vars(each).get("_gradient_checkpointing_func"))
        for each in model.modules()
    ]
    return modules, model.config.to_dict(), model.config._attn_implementation


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5"])
def test_each_family_by_itself_and_with_lora_and_checkpointing(family, device):
    model = model_of(family).to(device)
    no_media = [[[token % 200 for token in ids] for ids in lists] for lists in (PROMPTS, COMPLETIONS)]
    assert_same(model, *no_media, temperature=0.7)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    tuned = with_adapter(model, targets=[name for name in projections(model) if "visual" not in name]).train()
    before = state_of(tuned)
    assert_same(tuned, *no_media)
    assert state_of(tuned) == before


@pytest.mark.parametrize("way", ["reentrant", "selective", "wrapped", "compiled"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_other_ways_to_run_a_layer(family, way):
    model = model_of(family)
    if way == "reentrant":
        model.gradient_checkpointing_enable({"use_reentrant": True})
    elif way == "selective":
        contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    elif way == "wrapped":
        apply_activation_checkpointing(model, check_fn=lambda module: module in model.model.layers)
    else:
        model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    assert_same(model)


def test_two_passes_and_a_plain_one_share_a_backward_pass():
    model, halves = model_of("qwen3"), (slice(4), slice(4, None))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    packed = functools.partial(token_logprobs, return_entropy=True)
    got, expected = (
        gradients(
            model,
            sum(loss_of(*run(model, PROMPTS[half], COMPLETIONS[half])) for half in halves)
            + loss_of(*padded_pass(model)),
        )
        for run in (packed, padded_pass)
    )
    assert_same_gradients(got, expected)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_a_shared_prefix_is_computed_once(family):
    model, seen = model_of(family), []
    for name, module in model.named_modules():
        if name.endswith("_proj") or "in_proj" in name:
            module.register_forward_hook(lambda module, inputs, output: seen.append(output.shape[:-1].numel()))
    token_logprobs(model, PROMPTS, COMPLETIONS)
    prompts = 9 + 14 + 3 + 1
    completions = sum(len(ids) - 1 for ids in COMPLETIONS if ids)
    assert set(seen) == {prompts + completions + 3}  # the later turn adds an answer's last token, and two more


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_the_head_in_chunks_and_over_candidates(monkeypatch, family, device):
    for name in ("_CHUNK_CELLS", "_GPU_CHUNK_CELLS"):
        monkeypatch.setattr(f"rollout.training.head.{name}", 5 * VOCAB)
    model = model_of(family, tie_word_embeddings=True).to(device)
    candidates = [
        [[] if token % 5 == 0 else sorted({token, *range(0, token, 40)}) for token in ids] for ids in COMPLETIONS
    ]
    assert_same(model, candidates=candidates, temperature=1.3)


def test_modules_that_differ_from_the_configuration_are_not_fused():
    model = model_of("qwen3")
    model.model.norm.variance_epsilon = 0.1
    model.model.layers[0].mlp.act_fn = torch.nn.GELU()
    model.model.layers[1].mlp.act_fn.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_same(model)


def test_a_head_with_a_bias_that_peft_has_copied():
    model = model_of("llama")
    model.lm_head = torch.nn.Linear(64, VOCAB)
    settings = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    tuned = peft.get_peft_model(model, settings)
    tuned.lm_head.modules_to_save["default"].bias.data += torch.randn(VOCAB)
    assert_same(tuned)
    with tuned.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(
            token_logprobs(tuned, PROMPTS, COMPLETIONS), padded_pass(tuned)[0], rtol=0, atol=1e-4
        )


@pytest.mark.parametrize(("prompts", "completions"), [([], []), ([[1, 2]], [[]])])
@pytest.mark.parametrize("exact", [False, True])
def test_with_no_token_to_score_every_parameter_gets_a_gradient_of_zero(prompts, completions, exact):
    model = model_of("qwen3")
    logprobs = token_logprobs(model, prompts, completions, exact=exact)
    assert (logprobs.shape, logprobs.dtype) == ((len(prompts), 0), torch.float32)
    found = gradients(model, logprobs.sum())
    assert found.keys() == dict(model.named_parameters()).keys()
    assert not any(each.any() for each in found.values())


def test_under_autocast_it_is_as_close_to_fp32_as_the_plain_pass(device):
    model = model_of("qwen3").to(device)
    exact = padded_pass(model)
    truth = gradients(model, loss_of(*exact))
    errors = []
    for run in (functools.partial(token_logprobs, return_entropy=True), padded_pass):
        with torch.autocast(device, torch.bfloat16):
            result = run(model, PROMPTS, COMPLETIONS)
        found = gradients(model, loss_of(*result))
        errors.append(((result[0] - exact[0]).norm(), sum((found[name] - truth[name]).norm() for name in truth)))
    assert all(0 < ours <= 1.3 * theirs for ours, theirs in zip(*errors, strict=True))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_the_auxiliary_loss_counts_a_shared_token_for_each_sample(family):
    model, (ids, mask) = model_of(family, output_router_logits=True), padded(PROMPTS, COMPLETIONS)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    logprobs, got = token_logprobs(model, PROMPTS, COMPLETIONS, return_aux_loss=True)
    logits = []  # by hooks, because DeepSeek returns them only in later releases of transformers
    with ExitStack() as hooks:
        for router in (module for module in model.modules() if type(module).__name__.endswith("Router")):
            hooks.enter_context(router.register_forward_hook(lambda _, inputs, output: logits.append(output[0])))
        model.model(ids, attention_mask=mask, use_cache=False)
    expected = load_balancing_loss_func(tuple(logits), logits[0].shape[1], 2, mask)
    torch.testing.assert_close((logprobs, got), (padded_pass(model)[0], expected), rtol=0, atol=1e-4)
    assert_same_gradients(gradients(model, got), gradients(model, expected))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "gemma4_large", "granitemoehybrid"])
def test_the_samplers_routing_is_replayed(make_engine, family):
    model = model_of(family)
    batch = make_engine(model).rollout(random_prompts(20, 3), n=2, max_new_tokens=5, return_routed_experts=True)
    lists = batch.prompt_ids, batch.completion_ids
    replayed = token_logprobs(model, *lists, return_entropy=True, routed_experts=batch.routed_experts)
    assert_same_gradients(gradients(model, loss_of(*replayed)), gradients(model, loss_of(*padded_pass(model, *lists))))

    # One sibling's prompt goes through other experts, and the rest stay as they were.
    routes = copy.deepcopy(batch.routed_experts)
    routes[1][5:] = np.where(routes[1][5:] < 0, -1, [0, 3])
    changed = (token_logprobs(model, *lists, routed_experts=routes) - replayed[0]).abs().amax(1)
    assert (changed > 1e-4).tolist() == [False, True, False, False]


def test_a_router_that_returns_more_than_its_choices_is_refused():
    """As Granite's does in earlier releases of transformers, with a list among its tensors."""
    model = model_of("qwen3_moe")
    model.model.layers[0].mlp.gate.register_forward_hook(lambda _, inputs, output: (*output, [1, 2]))
    with pytest.raises(UnsupportedError, match="do not return their choices"):
        token_logprobs(model, PROMPTS, COMPLETIONS, return_aux_loss=True)


def test_the_model_is_left_as_it_was_after_an_exception():
    model = model_of("qwen3_next")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    failure = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    before = state_of(model)
    with pytest.raises(ZeroDivisionError):
        token_logprobs(model, PROMPTS, COMPLETIONS, return_aux_loss=True)
    assert state_of(model) == before
    failure.remove()
    assert_same(model)


def test_a_recomputation_that_escapes_the_packing_fails_and_mixes_no_samples():
    model = model_of("qwen3")
    layer = model.model.layers[1]
    own = layer.forward
    layer.forward = functools.wraps(own)(
        lambda x, **options: torch.utils.checkpoint.checkpoint(functools.partial(own, **options), x, use_reentrant=True)
    )
    for implementation in ("eager", "sdpa"):
        model.set_attn_implementation(implementation)
        with pytest.raises(RuntimeError, match=r"size|shape"):
            token_logprobs(model, PROMPTS, COMPLETIONS).sum().backward()


def with_own_attention():
    model = tiny_model()
    model.model.layers[0].self_attn.forward = lambda *_, **__: None
    return model


def changed(change):
    model = tiny_model()
    change(model)
    return model


def halve_logits(model):
    class Halved(type(model)):
        def forward(self, **inputs):
            return (super().forward(**inputs).logits / 2,)

    model.__class__ = Halved


def with_peft(settings):
    return peft.get_peft_model(tiny_model(), settings).train()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: build("gpt2"), "this gpt2 is none"),
        (lambda: tiny_model().model, "no transformers model with a language head"),
        (lambda: tiny_model(attention_dropout=0.1).train(), "attention_dropout"),
        (lambda: build("mixtral", router_jitter_noise=0.1).train(), "jitter_noise"),
        (lambda: with_peft(peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.1)), "dropout"),
        (lambda: with_peft(peft.LoraConfig(target_modules=["lm_head"])), "needs a plain head"),
        (lambda: with_peft(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), "prompt learning"),
        (with_own_attention, "not transformers' own"),
        (lambda: changed(halve_logits), "class with its own forward"),
        (lambda: changed(lambda model: model.lm_head.register_forward_hook(lambda *_: None)), "head has a hook"),
        (lambda: changed(lambda model: setattr(model.lm_head, "forward", lambda x: x)), "forward of its own"),
        (lambda: changed(lambda model: checkpoint(model.model.layers[0])), "composable checkpoint"),
        (lambda: changed(lambda model: model.model.layers.pop(1)), "has 1 layers"),
        (lambda: changed(lambda model: setattr(model.config, "num_key_value_heads", 3)), "cannot read"),
        (lambda: tiny_vision_model("qwen2_vl"), "reads no images"),
    ],
)
def test_what_would_come_out_otherwise_is_refused_by_name(make, reason):
    with pytest.raises(UnsupportedError, match=reason):
        token_logprobs(make(), [[1, 202, 3]], [[4]])


@pytest.mark.parametrize(
    ("prompts", "completions", "options", "message"),
    [
        ([[1], [2]], [[3]], {}, "completion_ids"),
        ([[]], [[3]], {}, r"prompt_ids\[0\] is empty"),
        ([[1]], [[3, -100]], {}, r"completion_ids\[0\] holds -100"),
        ([[VOCAB]], [[3]], {}, f"holds {VOCAB}"),
        (["text"], [[3]], {}, "must be integers"),
        ([[1.0]], [[3]], {}, "must be integers"),
        ([1, 2], [3, 4], {}, "must be integers"),
        (torch.ones(1, 2).long(), [[3]], {}, "padding could not be told"),
        ([[1]], [[3]], {"temperature": 0}, "temperature"),
        ([[1]], [[3]], {"exact": "yes"}, "exact"),
        ([[1]], [[3]], {"candidates": [[[4, 5]]]}, "not among its own candidates"),
        ([[1]], [[3]], {"candidates": [[]]}, r"candidates\[0\]"),
        (
            [[1]],
            [[3]],
            {"routed_experts": [[[[0, 1]]]]},
            r"has the shape \(1, 1, 2\), and its sample needs \(1, 2, 2\)",
        ),
        ([[1]], [[3]], {"routed_experts": [[[[0, 1], [-1, -1]]]]}, "-1 in a layer with experts"),
    ],
)
def test_bad_arguments(prompts, completions, options, message):
    with pytest.raises(ValueError, match=message):
        token_logprobs(build("mixtral"), prompts, completions, **options)


def test_an_auxiliary_loss_without_experts_is_unsupported():
    """TRL asks for one wherever the configuration has its coefficient, as that of a dense Granite 4 does."""
    with pytest.raises(UnsupportedError, match="needs a model with experts"):
        token_logprobs(tiny_model(), [[1]], [[2]], return_aux_loss=True)


# Exact logprobs


def assert_same_bits(model, engine, **sampling):
    prompts = [PROMPTS[0], PROMPTS[3], PROMPTS[6], [7]]
    batch = engine.rollout(prompts, n=2, max_new_tokens=[3, 6, 2, 4], **sampling)
    options = {"exact": True, "candidates": batch.candidates, "fp32_head": bool(engine.stats()["fp32_weights"])}
    expected = batch.to_tensors(engine.stats()["device"])["logprobs"]
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            got = token_logprobs(
                model, batch.prompt_ids, batch.completion_ids, sampling.get("temperature", 1.0), **options
            )
        assert torch.equal(got, expected)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "phi3", "glm", "smollm3"])
def test_exact_logprobs_are_a_deterministic_engines_to_the_bit(make_engine, family, device):
    model = model_of(family).to(device)
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(
            model, make_engine(model, deterministic=True, dtype="bfloat16", page_size=None), temperature=0.8
        )


def test_exact_with_lora_candidates_and_an_fp32_head(make_engine, device):
    model = with_adapter(model_of("qwen3", tie_word_embeddings=True).to(device, torch.bfloat16))
    engine = make_engine(model, deterministic=True, fp32_head=True, page_size=None)
    assert_same_bits(model, engine, top_k=20, top_p=0.9, logprob_mode="sampled", return_candidates=True)


def test_exact_on_the_gpus_kernels(make_engine, monkeypatch, device):
    """The interpreter multiplies in any order, so there this shows only that the kernels get the right operands."""
    monkeypatch.setattr("rollout.training.exact.choose_backend", lambda name, device: "triton")
    model, lists = model_of("qwen3").to(device), ([[1, 2, 3], [1, 2, 3]], [[4, 5], [6, 7]])
    with torch.no_grad():
        expected = padded_pass(model, *lists)[0]
        torch.testing.assert_close(token_logprobs(model.half(), *lists, exact=True), expected, rtol=0, atol=0.02)


def test_exact_has_the_ordinary_gradient():
    model = model_of("qwen3")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(model, exact=True, temperature=0.7)


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "qwen3_5_text"])
def test_what_exact_does_not_cover(family):
    with pytest.raises(UnsupportedError, match="exact=True covers dense"):
        token_logprobs(model_of(family), PROMPTS, COMPLETIONS, exact=True)


def test_exact_notices_an_autocast_that_it_cannot_see():
    model = model_of("qwen3")
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # as accelerate prepares one
    with pytest.raises(ValueError, match=r"call it under torch.autocast\('cpu', torch.bfloat16\)"):
        token_logprobs(model, PROMPTS, COMPLETIONS, exact=True)
