"""Resident LoRA adapters, with PEFT's own forward pass as the reference."""

import asyncio
import copy
import json

import peft
import pytest
import safetensors.torch
import torch
from core.harness import PATIENCE, PROMPT, A, B, in_flight, in_thread, queued, results, settled_stats, wait_until
from support import assert_matches, gaps, random_prompts, reference_logprobs, tiny_model
from sync.recording import Watched
from transformers import AutoModelForSequenceClassification

from rollout import StateError
from weight_sync import WeightSync

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
Q = "base_model.model.model.layers.1.self_attn.q_proj"


def adapted(base, seed=1, config=None, **options):
    config = config or peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False, **options})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return peft.get_peft_model(copy.deepcopy(base), config).eval()


def train(model):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data *= -1.5


def save(model, folder):
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def as_tensors(model):
    return peft.get_peft_model_state_dict(model, save_embedding_layers=False), model.peft_config["default"].to_dict()


def assert_serves(engine, models, prompt=PROMPT):
    """One batch, with the same prompt for each of the adapters that `models` names."""
    batch = engine.rollout([prompt] * len(models), n=2, max_new_tokens=4, seed=0, lora_path=list(models))
    for row, (completion, logprobs) in enumerate(zip(batch.completion_ids, batch.logprobs, strict=True)):
        expected = reference_logprobs([*models.values()][row // 2], prompt, completion)
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-4), [*models][row // 2]


X, Y = adapted(A, 1), adapted(A, 2, r=20)  # shared, like A and B


@pytest.fixture
def engine(make_engine):
    engine = make_engine(A, enable_lora=True)  # or on a GPU, a test would wait for the compiler
    engine.load_lora_adapter("x", X)
    return engine


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


# Parity


@pytest.mark.parametrize(
    ("family", "sizes", "targets", "patterned"),
    [
        ("qwen3", {}, "all-linear", "k_proj"),
        ("qwen2", {"tie_word_embeddings": True}, ["v_proj", "up_proj"], "v_proj"),
        ("qwen3_moe", MOE, ATTENTION, "o_proj"),
        ("gpt2", {}, "all-linear", "attn.c_proj"),
        ("phi3", {"pad_token_id": 0}, "all-linear", "qkv_proj"),
    ],
)
def test_a_mixed_batch_matches_peft_before_and_after_pushes(make_engine, tmp_path, family, sizes, targets, patterned):
    patterns = {"rank_pattern": {rf"1\..*{patterned}": 33, patterned: 3}, "alpha_pattern": {r"0\..*": 5}}
    kinds = {"folder": {"use_rslora": True, **patterns}, "live": {"r": 17, **patterns}, "tensors": {"r": 1}}

    def adapters_of(base):
        return {name: adapted(base, i, target_modules=targets, **kinds[name]) for i, name in enumerate(kinds)}

    first, second = tiny_model(family, **sizes), tiny_model(family, seed=1, **sizes)
    models = adapters_of(first)
    engine = make_engine(first, lora_paths={"folder": save(models["folder"], tmp_path)}, chunked_prefill_size=48)
    engine.load_lora_adapter("live", models["live"])
    engine.load_lora_adapter_from_tensors("tensors", *as_tensors(models["tensors"]))
    assert (engine.stats()["adapters"], engine.weight_version) == (list(kinds), 0)
    assert_serves(engine, {None: first, **models})

    WeightSync(second, engine).push()
    models = adapters_of(second)
    assert_serves(engine, {**models, None: second})

    train(models["folder"])
    WeightSync(models["folder"], engine, adapter="folder").push()
    assert_serves(engine, {**models, None: second})


def test_every_call_takes_an_adapter_for_each_prompt(engine):
    completion = random_prompts(5, seed=3)[0]
    expected = [pytest.approx(reference_logprobs(m, PROMPT, completion).tolist(), abs=1e-4) for m in (X, A)]
    arguments, names = ([PROMPT] * 2, [completion] * 2), ["x", None]
    assert engine.logprobs(*arguments, lora_path=names) == expected
    assert asyncio.run(engine.async_logprobs(*arguments, lora_path=names)) == expected
    replies = engine.generate(None, {"max_new_tokens": 3}, [PROMPT] * 2, lora_path=names, return_logprob=True)
    for model, reply in zip((X, A), replies, strict=True):
        logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        assert logprobs == pytest.approx(reference_logprobs(model, PROMPT, reply["output_ids"]).tolist(), abs=1e-4)


@torch.no_grad()
def test_a_reward_model_takes_adapters(make_engine):
    base = AutoModelForSequenceClassification.from_config(tiny_model(num_labels=1, pad_token_id=0).config).eval()
    model, engine = adapted(base, target_modules=ATTENTION), make_engine(base)
    engine.load_lora_adapter("x", model)
    expected = [float(each(input_ids=torch.tensor([PROMPT])).logits) for each in (model, base)]
    assert engine.score([PROMPT] * 2, lora_path=["x", None]) == pytest.approx(expected, abs=1e-4)


def test_tensors_may_keep_the_name_of_their_adapter(engine):
    tensors = {key.replace("default", "run-2"): value for key, value in Y.state_dict().items() if "lora_" in key}
    engine.load_lora_adapter_from_tensors("y", tensors, as_tensors(Y)[1])
    assert_serves(engine, {"y": Y})


# The prefix cache and groups


@pytest.mark.parametrize("prompt", [PROMPT[:5], PROMPT], ids=["part of a page", "pages"])
def test_equal_prompts_share_nothing_across_adapters(engine, prompt):
    engine.load_lora_adapter("y", Y)
    assert_serves(engine, {"x": X, None: A, "y": Y}, prompt)
    assert engine.stats()["cached_tokens"] == 0
    assert_serves(engine, {"y": Y, "x": X, None: A}, prompt)
    assert engine.stats()["cached_tokens"] == 3 * (len(prompt) // 16 * 16)

    engine.load_lora_adapter("x", Y)
    assert_serves(engine, {"x": Y}, prompt)
    engine.unload_lora_adapter("x")
    engine.load_lora_adapter("x", X)
    assert_serves(engine, {"x": X, "y": Y}, prompt)


# While samples run


def test_a_new_adapter_disturbs_no_sample(engine):
    calls, _ = in_flight(engine, lora_path="x")
    engine.load_lora_adapter("y", Y, in_flight="abort")
    for batch in results(calls):
        assert len(batch.completion_ids[0]) == 24
        assert_matches(X, batch)


@pytest.mark.parametrize("mode", ["wait", "abort", "retract", "in_place"])
def test_replacing_under_running_samples(engine, mode):
    calls, _ = in_flight(engine, lora_path="x")
    engine.load_lora_adapter("x", Y, in_flight=mode)
    for batch in results(calls):
        old = (gaps(X, batch) < 1e-4).cumprod(0).sum()
        assert (len(batch.completion_ids[0]) == 24) == (mode != "abort")
        assert old > 0
        assert (old == len(batch.completion_ids[0])) == (mode in ("wait", "abort"))
        if mode == "retract":
            assert gaps(Y, batch)[old:].max() < 1e-4
        assert_serves(engine, {"x": Y}, batch.prompt_ids[0] + batch.completion_ids[0])


def test_replacing_under_paused_and_waiting_samples(engine):
    calls, _ = in_flight(engine, lora_path="x")
    engine.pause_generation("retract")
    waiting = queued(engine, engine.rollout, [PROMPT], max_new_tokens=4, lora_path="x")
    engine.load_lora_adapter("x", Y)
    engine.continue_generation()
    assert_matches(Y, waiting.result(PATIENCE))
    for batch in results(calls):
        assert gaps(X, batch)[0] < 1e-4
        assert torch.minimum(gaps(X, batch), gaps(Y, batch)).max() < 1e-4
        assert gaps(Y, batch)[-1] < 1e-4


@pytest.mark.parametrize(
    "change", [lambda e: e.unload_lora_adapter("x"), lambda e: e.load_lora_adapter("x", Y)], ids=["unload", "replace"]
)
def test_preempted_samples_finish_before_their_adapter_goes(make_engine, change):
    engine = make_engine(A, max_total_tokens=128)
    engine.load_lora_adapter("x", X)
    calls, _ = in_flight(engine, 3, lora_path="x", max_new_tokens=60)
    change(engine)
    assert engine.stats()["preemptions"]
    for batch in results(calls):
        assert len(batch.completion_ids[0]) == 60
        assert_matches(X, batch)


def test_a_request_that_arrives_during_an_unload_fails(engine):
    calls, gate = in_flight(engine, manual=True, lora_path="x")
    unloading = in_thread(engine.unload_lora_adapter, "x")
    wait_until(gate.is_wanted)
    late, plain = (queued(engine, engine.rollout, [PROMPT], max_new_tokens=2, lora_path=name) for name in ("x", None))
    gate.open()
    unloading.result(PATIENCE)
    with pytest.raises(ValueError, match="'x' has been unloaded"):
        late.result(PATIENCE)
    assert_matches(A, plain.result(PATIENCE))
    assert_matches(X, results(calls)[0])


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_unloading_in_a_pause_fails_only_the_requests_that_need_it(engine, mode):
    calls, _ = in_flight(engine, lora_path="x")
    engine.pause_generation(mode)
    plain = queued(engine, engine.rollout, [PROMPT], max_new_tokens=4)
    engine.unload_lora_adapter("x")
    engine.load_lora_adapter("x", Y)
    engine.continue_generation()
    for call in calls:
        with pytest.raises(ValueError, match="'x' has been unloaded"):
            call.result(PATIENCE)
    assert_matches(A, plain.result(PATIENCE))
    assert settled_stats(engine)["pages"]["held"] == 0


# Memory


@pytest.mark.parametrize("keep", [True, False])
def test_adapters_outlive_a_release_and_can_change_during_one(engine, keep):
    engine.load_lora_adapter("gone", X)
    engine.load_lora_adapter("replaced", X)
    assert_serves(engine, {"x": X, "replaced": X})
    engine.release_memory_occupation(keep_weights=keep)
    engine.load_lora_adapter("replaced", Y)
    engine.load_lora_adapter("new", Y)
    engine.unload_lora_adapter("gone")
    assert engine.stats()["bytes"]["weights"] == 0
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    if not keep:
        with pytest.raises(StateError, match="discarded"):
            engine.rollout([PROMPT], lora_path="x")
        WeightSync(A, engine).push()
    assert_serves(engine, {"x": X, "replaced": Y, "new": Y, None: A})


def test_unloading_gives_the_memory_back(engine):
    before = engine.stats()["bytes"]["weights"], engine.weights_checksum()
    engine.load_lora_adapter("y", Y)
    assert engine.stats()["bytes"]["weights"] > before[0]
    assert engine.weights_checksum() != before[1]
    engine.unload_lora_adapter("y")
    assert (engine.stats()["bytes"]["weights"], engine.weights_checksum()) == before


# Pushes


def factors_of(model):
    return {key.removeprefix("base_model.model.") for key in as_tensors(model)[0]}


def test_a_push_sends_the_base_only_when_the_engine_lacks_it(make_engine):
    model, engine = adapted(A), Watched(make_engine(B))
    sync, base = WeightSync(model, engine, adapter="x"), set(A.state_dict())

    def push_sends(names):
        train(model)
        version = engine.weight_version
        assert sync.push() == version + 1
        assert engine.sent == factors_of(model) | names
        assert_serves(engine, {"x": model, None: A})

    push_sends(base)
    push_sends(set())
    engine.unload_lora_adapter("x")
    engine.load_lora_adapter("y", Y)
    push_sends(set())
    engine.update_weights_from_tensor({"model.norm.weight": B.model.norm.weight})
    push_sends(base)
    engine.release_memory_occupation(keep_weights=False)
    engine.resume_memory_occupation()
    push_sends(base)

    model.get_base_model().model.norm.weight.data *= 2
    sync.push()
    assert engine.sent == factors_of(model) | {"model.norm.weight"}
    assert_serves(engine, {"x": model})


def test_two_senders_share_a_frozen_base(make_engine):
    engine, models = Watched(make_engine(B)), {"x": adapted(A, 1), "y": adapted(A, 2, target_modules=ATTENTION)}
    syncs = {name: WeightSync(model, engine, adapter=name) for name, model in models.items()}
    for sync in syncs.values():
        sync.push()
    for name, model in models.items():
        train(model)
        syncs[name].push()
        assert engine.sent == factors_of(model)
    assert_serves(engine, {None: A, **models})


def test_an_adapter_that_was_merged_is_not_applied_twice(make_engine):
    engine = make_engine(X)
    merging, apart = WeightSync(X, engine), WeightSync(X, engine, adapter="x")
    for _ in range(2):
        assert_serves(engine, {None: X})
        with pytest.raises(ValueError, match=r"other weights.*layers\.0\.mlp\.down_proj.*WeightSync"):
            engine.load_lora_adapter("x", X)
        apart.push()
        assert_serves(engine, {"x": X, None: A})
        merging.push()


def test_a_live_adapter_may_come_from_its_base_in_another_precision(engine):
    model = adapted(copy.deepcopy(A).bfloat16(), 2, r=20)
    engine.load_lora_adapter("y", model)
    reference = adapted(A, r=20)
    peft.set_peft_model_state_dict(reference, as_tensors(model)[0])
    assert_serves(engine, {"y": reference})


def test_a_push_that_stops_half_way_leaves_the_old_adapter(make_engine, monkeypatch):
    model, engine = adapted(A), make_engine(A)
    sync = WeightSync(model, engine, adapter="x")
    sync.push()
    train(model)
    with monkeypatch.context() as patch:
        patch.setattr("rollout.weights.update.Update.commit", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            sync.push()
    assert_serves(engine, {"x": X})
    sync.push()
    assert_serves(engine, {"x": model})


def test_a_sharded_trainer_pushes_its_adapter(make_engine, process_group):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, engine = adapted(A), Watched(make_engine(B))
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    sync = WeightSync(model, engine, adapter="x")
    sync.push()
    sync.push()
    assert engine.sent == factors_of(X)
    engine.load_lora_adapter("live", model)
    assert_serves(engine, {"x": X, "live": X, None: A})


# Over a shared base


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_a_shared_model_serves_its_adapter_to_those_who_name_none(make_engine, device, family):
    base = tiny_model(family)
    model, other = adapted(base).to(device), adapted(base, 2, r=20)
    engine = Watched(make_engine(model, share_weights=True))
    engine.load_lora_adapter("other", other)
    sync = WeightSync(model, engine)
    assert_serves(engine, {None: model, "other": other})
    for _ in range(2):
        engine.release_memory_occupation(keep_weights=False)
        train(model)
        sync.push()
        with engine.awake():
            assert_serves(engine, {None: model, "other": other})
    assert engine.sent == factors_of(model)


@pytest.fixture
def shared(make_engine, device):
    model = adapted(A).to(device)
    return model, make_engine(model, share_weights=True)


def test_after_a_named_push_a_shared_engine_serves_the_base_as_any_other_does(shared):
    model, engine = shared
    train(model)
    WeightSync(model, engine, adapter="next").push()
    assert_serves(engine, {None: A, "next": model})


def test_the_trainer_may_disable_its_adapter_while_the_engine_generates(shared):
    model, engine = shared
    with model.disable_adapter():
        assert_serves(engine, {None: X})


def test_merging_into_shared_weights_does_not_apply_the_adapter_twice(shared):
    model, engine = shared
    sync = WeightSync(model, engine)
    model.merge_adapter()
    with pytest.raises(StateError, match="unmerge_adapter"):
        engine.rollout([PROMPT], max_new_tokens=1)
    with pytest.raises(ValueError, match="unmerge_adapter"):
        sync.push()
    model.unmerge_adapter()
    assert_serves(engine, {None: X})

    model.merge_and_unload()
    with pytest.raises(StateError, match="push"):
        engine.rollout([PROMPT])
    sync.push()
    assert_serves(engine, {None: X})


def test_one_push_serves_a_shared_engine_and_one_with_a_copy(shared, make_engine):
    model, engine = shared
    other = make_engine(model)
    train(model)
    WeightSync(model, [engine, other]).push()
    assert_serves(other, {None: model})
    WeightSync(B, other).push()
    assert_serves(other, {None: B})


@pytest.mark.parametrize(
    ("options", "reason"), [({"use_dora": True}, "DoRA"), ({"target_modules": ["lm_head"]}, "lm_")]
)
def test_what_needs_merging_cannot_be_shared(make_engine, device, options, reason):
    with pytest.raises(ValueError, match=reason):
        make_engine(adapted(A, **options).to(device), share_weights=True)


# Refusals


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"bias": "all"}, "bias='all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}, "(?i)alora"),
        ({"layer_replication": [[1, 2], [0, 1]]}, "layer_replication"),
        ({"config": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}, "PROMPT_TUNING"),
        ({"config": peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])}, "IA3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_plain_lora_is_refused_by_name(engine, tmp_path, options, reason):
    model = adapted(A, **options)
    for load in (
        lambda: engine.load_lora_adapter("x", model),
        lambda: engine.load_lora_adapter("x", save(model, tmp_path)),
        lambda: WeightSync(model, engine, adapter="x").push(),
    ):
        with pytest.raises(ValueError, match=reason):
            load()
    assert engine.weight_version == 0
    assert_serves(engine, {"x": X, None: A})


def test_lora_on_an_expert_by_itself_is_refused(make_engine):
    engine, name = make_engine(tiny_model("qwen3_moe", **MOE)), "model.layers.0.mlp.experts.0.up_proj"
    tensors = {f"{name}.lora_A.weight": torch.ones(2, 64), f"{name}.lora_B.weight": torch.ones(16, 2)}
    with pytest.raises(ValueError, match=name):
        engine.load_lora_adapter_from_tensors("x", tensors, {"r": 2, "lora_alpha": 2})


def test_a_live_model_needs_exactly_one_active_adapter(engine):
    model = adapted(A)
    model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"]))
    model.base_model.set_adapter(["default", "second"])
    for given, reason in ((model, "2: default, second"), (A, "none")):
        with pytest.raises(ValueError, match=f"one active LoRA adapter, and it has {reason}"):
            engine.load_lora_adapter("x", given)
        with pytest.raises(ValueError, match="one active"):
            WeightSync(given, engine, adapter="x")


def test_bad_tensors_and_settings_leave_the_old_adapter_whole(engine):
    tensors, settings = as_tensors(Y)
    a, b, far = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight", Q.replace(".1.", ".7.")
    for changed, other_settings, reason in [
        ({a: torch.ones(20, 63)}, {}, r"q_proj have shapes \(20, 63\)"),
        ({b: torch.ones(64, 19)}, {}, "q_proj.lora_B.weight has shape"),
        ({b: tensors[b] * torch.nan}, {}, "q_proj.lora_B.weight holds NaN"),
        ({b: torch.full((64, 20), 1e38)}, {"lora_alpha": 1000}, "too large"),
        ({a: tensors[a].int()}, {}, "q_proj.lora_A.weight has dtype"),
        ({b: None}, {}, "q_proj have shapes .* and None"),
        ({a: None, b: None}, {"target_modules": ATTENTION}, "lacks .*layers.1.self_attn.q_proj"),
        ({f"{Q}.lora_A.default.weight": tensors[a]}, {}, "twice"),
        ({a: None, b: None, f"{Q}.lora_A.p.weight": tensors[a], f"{Q}.lora_B.q.weight": tensors[b]}, {}, "p, q"),
        ({f"{far}.lora_A.weight": tensors[a], f"{far}.lora_B.weight": tensors[b]}, {}, "layers.7"),
        ({f"{Q}.base_layer.weight": torch.ones(64, 64)}, {}, "base_layer"),
        ({}, {"r": 8}, "rank 8"),
        ({}, {"lora_alpha": None}, "lora_alpha"),
        ({}, {"use_rslora": "false"}, "use_rslora"),
        ({}, {"rank_pattern": {"(": 4}}, "rank_pattern"),
        ({}, {"some_future_method": True}, "some_future_method"),
    ]:
        given = {key: value for key, value in (tensors | changed).items() if value is not None}
        with pytest.raises(ValueError, match=reason):
            engine.load_lora_adapter_from_tensors("x", given, settings | other_settings)
    assert_serves(engine, {"x": X})


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "absent"], "layers_to_transform": 0},
        {"target_modules": ["q_proj"], "exclude_modules": ["layers.0.self_attn.q_proj"]},
        {"target_modules": r".*\.1\..*_proj"},
        {"target_modules": ["1.mlp.up_proj", "absent"]},
    ],
)
def test_an_adapter_may_leave_out_what_its_settings_leave_out(engine, tmp_path, options):
    model = adapted(A, **options)
    engine.load_lora_adapter("x", save(model, tmp_path))
    assert_serves(engine, {"x": model})


def test_broken_folders(engine, make_engine, tmp_path):
    folder = save(Y, tmp_path)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    whole = {path: path.read_bytes() for path in (config, weights)}
    for path, contents, reason in [
        (config, None, "no adapter_config.json"),
        (config, whole[config][:50], "adapter_config.json is not readable JSON"),
        (config, b"[]", "JSON object"),
        (weights, None, "adapter_model.safetensors is missing"),
        (weights, whole[weights][:-9], "not a whole safetensors file"),
        (weights, safetensors.torch.save({}), "no tensors"),
        (folder / "value_head.safetensors", safetensors.torch.save({}), "value_head"),
    ]:
        path.unlink() if contents is None else path.write_bytes(contents)
        with pytest.raises(ValueError, match=reason):
            engine.load_lora_adapter("x", folder)
        if path is config:
            with pytest.raises(ValueError, match=reason):
                make_engine(A, lora_paths={"x": folder})
        path.write_bytes(whole[path]) if path in whole else path.unlink()
    with pytest.raises(ValueError, match="not a folder"):
        engine.load_lora_adapter("x", folder / "absent")
    assert_serves(engine, {"x": X})

    config.write_text(json.dumps(json.loads(whole[config]), indent=2), "utf-8-sig", newline="\r\n")
    engine.load_lora_adapter("x", str(folder))
    assert_serves(engine, {"x": Y})


def test_the_ranks_have_a_limit_that_a_replaced_adapter_does_not_count_against(engine):
    large = adapted(A, r=1008, target_modules=["0.self_attn.k_proj"])
    for _ in range(2):
        engine.load_lora_adapter("large", large)
    with pytest.raises(ValueError, match="may add up to 1024"):
        engine.load_lora_adapter("y", X)
    assert_serves(engine, {"x": X, "large": large})


def test_bad_names(engine):
    for call, reason in [
        (lambda: engine.rollout([PROMPT] * 2, lora_path=["x", "z"]), "prompt 1: there is no adapter 'z'.* x"),
        (lambda: engine.rollout([PROMPT] * 2, lora_path=["x"]), "lora_path has 1 entries"),
        (lambda: engine.rollout([PROMPT], lora_path=""), "lora_path"),
        (lambda: engine.unload_lora_adapter("z"), "no adapter 'z'"),
        (lambda: engine.load_lora_adapter("", X), "lora_name"),
        (lambda: engine.load_lora_adapter("y", None), "lora_path"),
        (lambda: engine.load_lora_adapter("y", X, in_flight="later"), "in_flight"),
        (lambda: WeightSync(X, engine, adapter=""), "adapter must be a name"),
    ]:
        with pytest.raises(ValueError, match=reason):
            call()
    assert engine.stats()["adapters"] == ["x"]
