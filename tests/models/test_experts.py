"""Qwen3-MoE and Mixtral on our own decoder: logprobs, the names of their weights, and the experts that tokens took."""

import base64
import copy
import threading
from functools import partial

import numpy as np
import peft
import pytest
import torch
from packaging.version import Version
from safetensors.torch import load_file
from serving import with_adapter
from support import OLD_TRANSFORMERS, assert_matches, gaps, random_prompts
from tiny_tokenizers import byte_level, ids_of, saying
from zoo import LARGE_GEMMA4, MIXTURES, build, pair

from weight_sync import WeightSync

PROMPT = random_prompts(40)[0]  # two full pages, so that serving it warms the prefix cache
EXPERTS = "model.layers.0.mlp.experts"

each_family = pytest.mark.parametrize("family", MIXTURES)


def assert_serves(engine, model):
    assert_matches(model, engine.rollout([PROMPT], max_new_tokens=3, seed=0))


@torch.no_grad()
def reference_routes(model, ids):
    """[tokens, layers, K], likeliest first; -1 in a dense layer."""
    logits = iter(model(torch.tensor([ids], device=model.device), output_router_logits=True).router_logits)
    chosen, dense = model.config.num_experts_per_tok, getattr(model.config, "mlp_only_layers", ())
    layers = [
        np.full((len(ids), chosen), -1) if layer in dense else next(logits).topk(chosen).indices.cpu().numpy()
        for layer in range(model.config.num_hidden_layers)
    ]
    return np.stack(layers, 1)


def assert_routes(model, batch):
    for prompt, completion, routes in zip(batch.prompt_ids, batch.completion_ids, batch.routed_experts, strict=True):
        assert routes.dtype == np.int16
        np.testing.assert_array_equal(routes, reference_routes(model, (prompt + completion)[:-1]))


def interrupt(engine, launches, action):
    """Run `action` in another thread, so that it takes effect after so many more steps. Returns that thread."""
    loop, thread, plans = engine._backend.loop, threading.Thread(target=action, daemon=True), []
    launch = loop.replicas[0].runner.launch

    def counting(plan, catch_up):
        plans.append(plan)
        if len(plans) == launches:
            thread.start()
            while thread.is_alive() and not (loop._exclusive_waiters or loop._cancelled):
                thread.join(0.001)
        return launch(plan, catch_up)

    loop.replicas[0].runner.launch = counting
    return thread


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"norm_topk_prob": True, "tie_word_embeddings": True, "num_experts_per_tok": 3}),
        ("qwen3_moe", {"mlp_only_layers": [], "use_sliding_window": True, "sliding_window": 12}),
        ("mixtral", {}),
        ("mixtral", {"sliding_window": 12, "num_experts_per_tok": 1}),
    ],
)
def test_logprobs_and_routes_before_and_after_a_push(make_engine, family, overrides):
    a, b = (build(family, seed, **overrides) for seed in range(2))
    engine = make_engine(a, chunked_prefill_size=24)
    assert engine.stats()["model_impl"] == "rollout"
    for model in (a, b):
        batch = engine.rollout([[7], PROMPT], n=2, max_new_tokens=5, seed=0, return_routed_experts=True)
        assert_matches(model, batch)
        assert_routes(model, batch)
        WeightSync(b, engine).push()
        engine.release_memory_occupation()
        engine.resume_memory_occupation()


def test_every_second_layer_may_be_dense(make_engine):
    model = build("qwen3_moe", mlp_only_layers=[], decoder_sparse_step=2)
    batch = make_engine(model).rollout([PROMPT], max_new_tokens=3, seed=0, return_routed_experts=True)
    assert_matches(model, batch)
    assert (batch.routed_experts[0] >= 0).all((0, 2)).tolist() == [False, True, False]


@each_family
@pytest.mark.parametrize("fused", [False, True])
def test_folders_and_tensors_under_either_kind_of_name(make_engine, tmp_path, family, fused):
    a, b = pair(family)
    a.save_pretrained(tmp_path, save_original_format=not fused)
    saved = load_file(tmp_path / "model.safetensors")
    part = "gate_up_proj" if fused else {"qwen3_moe": "mlp.experts.0.up_proj", "mixtral": "moe.experts.0.w3"}[family]
    assert any(part in name for name in saved)
    engine = make_engine(tmp_path)
    assert_serves(engine, a)
    checksum = engine.weights_checksum()

    engine.update_weights_from_tensor(b.state_dict())
    assert_serves(engine, b)
    engine.update_weights_from_disk(tmp_path)
    assert engine.weights_checksum() == checksum
    engine.release_memory_occupation(keep_weights=False)
    engine.resume_memory_occupation()
    engine.update_weights_from_tensor(saved)
    assert_serves(engine, a)


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen3_moe", f"{EXPERTS}.1.up_proj.weight"), ("mixtral", "model.layers.0.block_sparse_moe.experts.1.w3.weight")],
)
def test_one_matrix_of_one_expert_is_updated_alone(make_engine, family, name):
    model = build(family)
    engine = make_engine(model)
    before = engine.rollout([PROMPT], max_new_tokens=3, seed=0)
    _, up = model.get_parameter(f"{EXPERTS}.gate_up_proj").data[1].chunk(2)
    engine.update_weights_from_tensor({name: up.neg_()})
    assert gaps(model, before).max() > 1e-2
    assert_serves(engine, model)
    assert engine.get_weights_by_name(name) == up.tolist()


@pytest.mark.parametrize(
    "names",
    [
        [f"{EXPERTS}.down_proj", f"{EXPERTS}.2.down_proj.weight"],
        [f"{EXPERTS}.down_proj", "model.layers.0.block_sparse_moe.experts.2.w2.weight"],
        ["model.layers.0.mlp.gate.weight", "model.layers.0.block_sparse_moe.gate.weight"],
    ],
)
def test_an_update_that_writes_a_place_twice_is_refused(make_engine, names):
    model, _ = pair("mixtral")
    engine = make_engine(model)
    tensors = {name: torch.zeros_like(torch.tensor(engine.get_weights_by_name(name))) for name in names}
    with pytest.raises(ValueError, match="given twice, under different names"):
        engine.update_weights_from_tensor(tensors)
    assert_serves(engine, model)


def test_released_weights_need_every_expert_back(make_engine, tmp_path):
    model, _ = pair("qwen3_moe")
    model.save_pretrained(tmp_path)
    saved, last = load_file(tmp_path / "model.safetensors"), f"{EXPERTS}.5.gate_proj.weight"
    engine = make_engine(model)
    engine.release_memory_occupation(keep_weights=False)
    engine.resume_memory_occupation()
    engine.update_weights_from_tensor({name: tensor for name, tensor in saved.items() if name != last})
    with pytest.raises(RuntimeError, match=last):
        assert_serves(engine, model)
    engine.update_weights_from_tensor({last: saved[last]})
    assert_serves(engine, model)


@pytest.mark.parametrize("change", [{"num_experts_per_tok": 3}, {"norm_topk_prob": True}], ids=str)
def test_a_model_that_routes_in_another_way_is_refused(make_engine, change):
    engine = make_engine(pair("qwen3_moe")[0])
    with pytest.raises(ValueError, match="differ in moe"):
        WeightSync(build("qwen3_moe", **change), engine).push()


def test_shared_experts_follow_the_model(make_engine, pytestconfig):
    model = build("mixtral").to(pytestconfig.getoption("--device"))
    engine = make_engine(model, share_weights=True)
    assert_serves(engine, model)
    model.load_state_dict(pair("mixtral")[1].state_dict())
    WeightSync(model, engine).push()
    assert_serves(engine, pair("mixtral")[1])


def with_lora_on_experts(base, stacks=("gate_up_proj", "down_proj"), **settings):
    if Version(peft.__version__) < Version("0.19") and base.config.model_type != "gpt_oss":
        pytest.skip("this PEFT takes the experts' inputs for their outputs, so the engine only merges such an adapter")
    if OLD_TRANSFORMERS and base.config.model_type == "deepseek_v3":
        pytest.skip("this transformers cannot run the model with an adapter on its router")
    router = "router.weight" if base.config.model_type == "gpt_oss" else "gate.weight"
    targets = [*(f"experts.{name}" for name in stacks), router]
    settings = {"r": 3, "target_modules": ["q_proj"], "init_lora_weights": False, **settings}
    torch.manual_seed(0)
    return peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(target_parameters=targets, **settings)).eval()


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("mixtral", {}), ("qwen3_moe", {"moe_intermediate_size": 32, "mlp_only_layers": []}), ("gpt_oss", {})],
    ids=["oblong", "square", "transposed"],
)
def test_lora_on_experts_resident_on_two_ranks_and_merged(make_engine, tmp_path, family, overrides):
    base = build(family, **overrides)
    adapted = with_lora_on_experts(base, rank_pattern={"gate_up_proj": 18}, alpha_pattern={"weight": 2})
    plain = with_adapter(base, targets=["o_proj"])
    adapted.save_pretrained(tmp_path)
    one, engine = make_engine(base), make_engine(base, tp_size=2)
    for each, source in ((one, adapted), (engine, tmp_path)):
        each.load_lora_adapter("experts", source)
        each.load_lora_adapter("plain", plain)
        batch = each.rollout([PROMPT] * 3, max_new_tokens=3, lora_path=["experts", "plain", None])
        for row, model in enumerate((adapted, plain, base)):
            assert gaps(model, batch).view(3, 3)[row].max() < 1e-4 < gaps(model, batch).view(3, 3)[row - 1].max()
    assert engine.weights_checksum() == one.weights_checksum()
    WeightSync(adapted, engine).push()
    assert_serves(engine, adapted)


@pytest.mark.parametrize(
    ("family", "stacks"),
    [("deepseek_v3", ["down_proj"]), ("nemotron_h", ["up_proj", "down_proj"]), ("mixtral", ["gate_up_proj"])],
)
def test_saved_lora_on_some_stacks_in_deterministic_mode(make_engine, tmp_path, family, stacks):
    adapted = with_lora_on_experts(pair(family)[0], stacks)
    adapted.save_pretrained(tmp_path)
    engine = make_engine(pair(family)[0], deterministic=True, lora_paths={"experts": str(tmp_path)})
    batch = engine.rollout([PROMPT[:9], PROMPT[:3]], max_new_tokens=4, lora_path="experts")
    assert_matches(adapted, batch)
    assert engine.logprobs(batch.prompt_ids, batch.completion_ids, lora_path="experts") == batch.logprobs


def test_shared_weights_keep_lora_on_experts_apart(make_engine, pytestconfig):
    adapted = with_lora_on_experts(build("qwen3_moe").to(pytestconfig.getoption("--device")))
    assert_serves(make_engine(adapted, share_weights=True), adapted)


def test_only_an_adapter_on_experts_takes_room_for_them(make_engine):
    base = pair("mixtral")[0]
    engine = make_engine(base)
    sizes = [engine.stats()["bytes"]["weights"]]
    for name, adapted in (("plain", with_adapter(base, targets=["o_proj"])), ("experts", with_lora_on_experts(base))):
        engine.load_lora_adapter(name, adapted)
        sizes.append(engine.stats()["bytes"]["weights"])
    layers, experts, rank, widths = 2, 4, 16, (64 + 2 * 96) + (96 + 64)
    assert np.diff(sizes, 2).item() == layers * experts * rank * widths * torch.float32.itemsize


@pytest.mark.parametrize(
    ("dropped", "settings", "message"),
    [
        ("layers.1.mlp.experts.base_layer", {}, "lacks the tensors of model.layers.1.mlp.experts.gate_up_proj"),
        ("nothing", {"rank_pattern": {"down_proj": 6}}, "has 2 experts in .* and the model 4"),
        ("nothing", {"peft_version": "0.18.1"}, "takes the inputs of model.layers.0.mlp.experts.* for its outputs"),
        ("nothing", {"target_parameters": ["gate.weight"]}, "has shape .* give it rank 3"),
    ],
)
def test_a_saved_adapter_that_does_not_fit_the_experts_is_refused(make_engine, dropped, settings, message):
    base = pair("mixtral")[0]
    adapted = with_lora_on_experts(base)
    tensors = {name: each for name, each in peft.get_peft_model_state_dict(adapted).items() if dropped not in name}
    with pytest.raises(ValueError, match=message):
        make_engine(base).load_lora_adapter_from_tensors(
            "x", tensors, {**adapted.peft_config["default"].to_dict(), **settings}
        )


@pytest.mark.parametrize("family", ["mixtral", "qwen3_next"])
def test_a_later_turn_gets_its_routes_from_the_prefix_cache(make_engine, family):
    model = pair(family)[0]
    engine, options = make_engine(model), {"n": 2, "max_new_tokens": 12, "return_routed_experts": True}
    first = engine.rollout([PROMPT, [*PROMPT[:35], 1]], **options)  # the second finds pages of the same step
    turns = [PROMPT + ids + [5, 6] for ids in first.completion_ids[:2]]
    before = engine.stats()["prefilled_tokens"]
    second = engine.rollout(turns, **options)
    assert engine.stats()["prefilled_tokens"] - before == 2 * (54 - 48)
    for batch in (first, second):
        assert_routes(model, batch)


@pytest.mark.parametrize("overlap", [True, False])
def test_routes_survive_groups_chunks_and_preemption(make_engine, overlap):
    model, _ = pair("qwen3_moe")
    options = {"max_total_tokens": 80, "max_running_requests": 4, "disable_overlap_schedule": not overlap}
    engine = make_engine(model, chunked_prefill_size=13, **options)
    engine.rollout([PROMPT], max_new_tokens=1)  # cached pages have no routes, so they must not be used
    prompts, budgets = [PROMPT, PROMPT[:32], [7]], [[26, 1, 12, 0, 20]] * 3
    batch = engine.rollout(prompts, n=5, max_new_tokens=budgets, seed=0, return_routed_experts=True)
    assert engine.stats()["preemptions"] > 0
    assert_matches(model, batch)
    for prompt, completion, routes in zip(batch.prompt_ids, batch.completion_ids, batch.routed_experts, strict=True):
        np.testing.assert_array_equal(routes, reference_routes(model, prompt + completion)[:-1])


def test_routes_are_for_those_who_ask_in_sglangs_form(make_engine):
    model, _ = pair("mixtral")
    engine = make_engine(model)
    params = [{"max_new_tokens": 4, "return_routed_experts": wanted} for wanted in (False, True)]
    plain, asking = engine.generate(input_ids=[[5, 6, 7], PROMPT], sampling_params=params)
    assert "routed_experts" not in plain["meta_info"]
    routes = np.frombuffer(base64.b64decode(asking["meta_info"]["routed_experts"]), "<i4")
    np.testing.assert_array_equal(routes, reference_routes(model, PROMPT + asking["output_ids"][:-1]).flatten())


def test_routes_end_with_a_stop(make_engine):
    model, tokenizer = pair("mixtral")[0], byte_level()
    engine, said = make_engine(model, tokenizer), ids_of(tokenizer, " the cat sat the cat")
    for stop in ({"stop": ["t s"]}, {"stop_token_ids": [said[2]]}):
        batch = engine.rollout([PROMPT], n=2, return_routed_experts=True, **stop, **saying(said))
        assert batch.completion_ids == [said[:3]] * 2
        assert_routes(model, batch)


def test_an_abort_leaves_the_routes_so_far(make_engine):
    model, _ = pair("mixtral")
    engine = make_engine(model, max_running_requests=2)
    interrupt(engine, 4, lambda: engine.abort_request(abort_all=True))
    batch = engine.rollout([PROMPT, [5, 6, 7]], n=2, max_new_tokens=30, seed=0, return_routed_experts=True)
    assert batch.finish_reasons == ["abort"] * 4
    for completion, routes in zip(batch.completion_ids[:2], batch.routed_experts[:2], strict=True):
        assert completion
        np.testing.assert_array_equal(routes, reference_routes(model, PROMPT + completion[:-1]))
    assert [routes.shape for routes in batch.routed_experts[2:]] == [(0, 2, 2)] * 2  # these never ran


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_token_keeps_the_route_of_the_weights_that_drew_from_it(make_engine, mode):
    a, b = pair("mixtral")
    engine = make_engine(a)
    push = interrupt(engine, 4, lambda: WeightSync(b, engine).push(in_flight=mode))
    batch = engine.rollout([PROMPT], n=2, max_new_tokens=12, seed=0, return_routed_experts=True)
    push.join()
    for ids, versions, routes in zip(batch.completion_ids, batch.weight_versions, batch.routed_experts, strict=True):
        assert set(versions) == {0, 1}
        old, tokens = len(PROMPT) + versions.count(0) - 1, PROMPT + ids[:-1]
        assert len(routes) == len(tokens)
        np.testing.assert_array_equal(routes[:old], reference_routes(a, tokens[:old]))
        if mode == "in_place":
            with torch.no_grad():
                _, cache = a(torch.tensor([tokens[:old]]), use_cache=True, return_dict=False)
                logits = b(torch.tensor([tokens[old:]]), None, None, cache, output_router_logits=True).router_logits
            np.testing.assert_array_equal(routes[old:], torch.stack(logits, 1).topk(2).indices)
        else:
            np.testing.assert_array_equal(routes[old:], reference_routes(b, tokens)[old:])


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_prompt_that_a_push_cuts_short_has_only_new_routes(make_engine, mode):
    a, b = pair("mixtral")
    engine = make_engine(a, chunked_prefill_size=8)
    push = interrupt(engine, 2, lambda: WeightSync(b, engine).push(in_flight=mode))
    batch = engine.rollout([PROMPT], n=2, max_new_tokens=2, seed=0, return_routed_experts=True)
    push.join()
    assert engine.stats()["prefilled_tokens"] > len(PROMPT)
    assert_routes(b, batch)


@pytest.mark.parametrize(
    ("family", "path"),
    [
        *((family, "transformers") for family in ("olmoe", "gpt_oss", "deepseek_v3", "granitemoe", "qwen3_moe")),
        *((family, "auto") for family in ("gpt_oss", "deepseek_v3", "gemma4_text", "granitemoehybrid", "nemotron_h")),
    ],
)
def test_routes_are_the_experts_that_the_models_own_routers_choose(make_engine, family, path):
    if OLD_TRANSFORMERS and family.startswith("granite"):
        pytest.skip("this transformers has no module that is called with Granite's routes")
    model, chosen = build(family, **(LARGE_GEMMA4 if family == "gemma4_text" else {})), {}
    batch = make_engine(model, model_impl=path).rollout([PROMPT], max_new_tokens=4, return_routed_experts=True)

    def record(layer, module, arguments):
        chosen[layer] = arguments[1].sort().values

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(partial(record, int(name.split(".")[2])))
    model(torch.tensor([PROMPT + batch.completion_ids[0][:-1]]))
    dense = torch.full_like(chosen[max(chosen)], -1)
    expected = torch.stack([chosen.get(layer, dense) for layer in range(model.config.num_hidden_layers)], 1)
    np.testing.assert_array_equal(np.sort(batch.routed_experts[0]), expected)


@pytest.mark.parametrize(("family", "options"), [("qwen3", {}), ("qwen3", {"model_impl": "transformers"})])
def test_routes_are_refused_where_none_are_recorded(make_engine, family, options):
    with pytest.raises(ValueError, match="return_routed_experts needs"):
        make_engine(pair(family)[0], **options).rollout([PROMPT], max_new_tokens=1, return_routed_experts=True)
