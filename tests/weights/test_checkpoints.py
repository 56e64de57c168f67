"""Starting from a folder: the forms that are read, and the broken ones that are refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_matches, gaps, random_prompts, tiny_model
from tiny_tokenizers import byte_level

from rollout import RolloutEngine

MODEL = tiny_model()
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
INDEX = "model.safetensors.index.json"
ABSENT = object()


@pytest.fixture
def folder(tmp_path):
    MODEL.save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def sharded(tmp_path):
    MODEL.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    return tmp_path


def changed(values, changes):
    return {name: value for name, value in {**values, **changes}.items() if value is not ABSENT}


def edit_json(path, changes):
    path.write_text(json.dumps(changed(json.loads(path.read_text()), changes)))


def edit_tensors(path, changes):
    save_file(changed({name: tensor.clone() for name, tensor in load_file(path).items()}, changes), path)


def sample(engine):
    return engine.rollout(random_prompts(5, 40), max_new_tokens=4, ignore_eos=True, seed=0)


def assert_refused(folder, message, **options):
    with pytest.raises(ValueError, match=message):
        RolloutEngine(folder, device="cpu", **options)


def test_a_folder_with_its_tokenizer(make_engine, folder):
    assert make_engine(folder).tokenizer is None
    byte_level().save_pretrained(folder)
    engine = make_engine(str(folder))
    assert_matches(MODEL, engine.rollout(["the cat", [{"role": "user", "content": "sat"}]], max_new_tokens=4))
    assert make_engine(folder, skip_tokenizer_init=True).tokenizer is None


def test_a_tokenizer_from_another_folder(make_engine, tmp_path):
    byte_level().save_pretrained(tmp_path)
    for engine in make_engine(MODEL, tokenizer_path=tmp_path), make_engine(MODEL, str(tmp_path)):
        assert engine.rollout(["the cat"], max_new_tokens=1).prompt_ids == [byte_level()("the cat")["input_ids"]]


def test_shards_beside_files_that_the_index_does_not_name(make_engine, sharded):
    save_file({NORM: torch.zeros(64)}, sharded / "model-00001-of-00099.safetensors")
    assert_matches(MODEL, sample(make_engine(sharded)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_editors_save_it(make_engine, sharded, encoding):
    for name in "config.json", "generation_config.json", INDEX:
        (sharded / name).write_text((sharded / name).read_text(), encoding, newline="\r\n")
    assert_matches(MODEL, sample(make_engine(sharded)))


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]], ids=str)
def test_a_tied_head_under_either_name_or_both(make_engine, tmp_path, stored):
    model = tiny_model(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    tensors = {name: model.lm_head.weight.detach().clone() for name in stored}
    edit_tensors(tmp_path / "model.safetensors", {EMBEDDING: ABSENT, HEAD: ABSENT, **tensors})
    assert_matches(model, sample(make_engine(tmp_path)))


def test_stored_rotary_frequencies_are_passed_over(make_engine, folder):
    edit_tensors(folder / "model.safetensors", {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert_matches(MODEL, sample(make_engine(folder)))


def test_bfloat16_weights_in_a_float32_engine(make_engine, tmp_path):
    tiny_model().bfloat16().save_pretrained(tmp_path)
    rounded = tiny_model()
    rounded.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_matches(rounded, sample(make_engine(tmp_path, dtype="float32")))


def test_dummy_weights_need_only_a_configuration_and_follow_the_seed(make_engine, tmp_path):
    MODEL.config.save_pretrained(tmp_path)
    first, same, other = (make_engine(tmp_path, load_format="dummy", random_seed=seed) for seed in (1, 1, 2))
    assert first.weights_checksum() == same.weights_checksum() != other.weights_checksum()
    assert sample(first).finish_reasons == ["length"] * 2
    first.update_weights_from_tensor(MODEL.state_dict())
    assert_matches(MODEL, sample(first))


def test_the_number_of_layers_can_be_overridden(make_engine, folder):
    engine = make_engine(folder, load_format="dummy", json_model_override_args={"num_hidden_layers": 1})
    model = tiny_model(num_hidden_layers=1)
    engine.update_weights_from_tensor(model.state_dict())
    assert_matches(model, sample(engine))


def test_the_older_name_of_dtype_overrides_the_newer(make_engine, folder):
    edit_json(folder / "config.json", {"dtype": "float8"})
    assert_refused(folder, "float8")
    assert_matches(MODEL, sample(make_engine(folder, json_model_override_args={"torch_dtype": "float32"})))


LINEAR, YARN = {"rope_type": "linear", "factor": 2.0}, {"rope_type": "yarn", "factor": 4.0}
FILE_SPELLINGS = {
    "new file": {"rope_parameters": {**LINEAR, "rope_theta": 500.0}},
    "old file": {"rope_parameters": ABSENT, "rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 500},
}


@pytest.mark.parametrize("spelling", FILE_SPELLINGS.values(), ids=FILE_SPELLINGS)
@pytest.mark.parametrize(
    ("overrides", "meaning"),
    [
        ({}, {**LINEAR, "rope_theta": 500.0}),
        ({"rope_theta": 50}, {**LINEAR, "rope_theta": 50.0}),
        ({"rope_scaling": YARN}, {**YARN, "rope_theta": 500.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 500.0}),
        ({"rope_parameters": {**YARN, "rope_theta": 50}}, {**YARN, "rope_theta": 50.0}),
    ],
    ids=["as it is", "old theta", "old scaling", "no scaling", "new parameters"],
)
def test_rope_in_either_spelling_overrides_either(make_engine, folder, spelling, overrides, meaning):
    edit_json(folder / "config.json", spelling)
    batch = sample(make_engine(folder, json_model_override_args=json.dumps(overrides)))
    assert_matches(tiny_model(rope_parameters=dict(meaning)), batch)
    assert gaps(MODEL, batch).max() > 0.01


def test_an_override_can_lengthen_the_context(make_engine, folder):
    for overrides in {"max_position_embeddings": 2048}, {"rope_scaling": YARN}:
        assert make_engine(folder, json_model_override_args=overrides).stats()["context_length"] == 2048


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt9"}, "installed transformers does not know"),
        ({"model_type": ABSENT}, "model_type must be a string"),
        ({"model_type": "llama"}, "unknown weight .*_norm"),
        ({"architectures": ["Qwen3ForTokenClassification"]}, "not a causal language model"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "lack score.weight"),
        ({"architectures": "Qwen3ForCausalLM"}, "field 'architectures'|architectures must be a list"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"hidden_size": ABSENT}, "lacks hidden_size"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"hidden_size": 128}, "has shape"),
        ({"vocab_size": 300}, "has shape"),
        ({"vocab_size": 10**12}, "has shape"),
        ({"intermediate_size": 10**12}, "has shape"),
        ({"vocab_size": 0}, "vocab_size"),
        ({"head_dim": 15}, "head_dim"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "not a multiple"),
        ({"num_key_value_heads": 4}, "has shape"),
        ({"num_hidden_layers": 1, "layer_types": ABSENT}, "unknown weight 'model.layers.1"),
        ({"num_hidden_layers": 3, "layer_types": ABSENT}, "lack model.layers.2"),
        ({"num_hidden_layers": 3}, "layer.types"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ({"attention_bias": True}, "lack .*bias"),
        ({"tie_word_embeddings": True}, "contradicts itself"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"hidden_act": "gelatine"}, "gelatine"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"rope_parameters": {**LINEAR, "factor": -2.0}}, "factor"),
        ({"rope_parameters": {**YARN, "attention_factor": float("nan")}}, "attention_factor"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ({"rope_parameters": "default"}, "rope_parameters must be a dict"),
        ({"rope_theta": 500.0}, "disagree about rope_theta"),
        ({"rope_parameters": {"rope_theta": 500.0}, "rope_scaling": YARN}, "disagree about rope_theta"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_configuration(folder, changes, message):
    edit_json(folder / "config.json", changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: ABSENT}, f"lack {NORM}"),
        ({HEAD: ABSENT}, f"lack {HEAD}"),
        ({EMBEDDING: ABSENT}, f"lack {EMBEDDING}"),
        ({"score.weight": torch.ones(1, 64)}, "unknown weight 'score.weight'"),
        ({NORM: torch.ones(65)}, f"{NORM} has shape"),
        ({NORM: torch.full((64,), torch.nan)}, f"{NORM} holds NaN"),
        ({NORM: torch.ones(64, dtype=torch.int8)}, f"{NORM} has dtype"),
        ({NORM: torch.full((64,), 1e6)}, f"{NORM} holds a value too large for torch.float16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensors(folder, changes, message):
    edit_tensors(folder / "model.safetensors", changes)
    assert_refused(folder, message, dtype="float16")


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-10],
    "a list": lambda data: b"[]",
    "a Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("pattern", ["config.json", "generation_config.json", INDEX, "*-00002-*", "tokenizer.json"])
def test_a_damaged_file_is_named(sharded, pattern, damage):
    byte_level().save_pretrained(sharded)
    [path] = sharded.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(sharded, "the tokenizer in" if pattern == "tokenizer.json" else path.name)


@pytest.mark.parametrize("pattern", ["config.json", INDEX, "*-00002-*"])
def test_a_missing_file_is_named(sharded, pattern):
    [path] = sharded.glob(pattern)
    path.unlink()
    assert_refused(sharded, path.name)


def test_a_tensor_in_two_shards(sharded):
    for path in sharded.glob("*.safetensors"):
        edit_tensors(path, {NORM: torch.ones(64)})
    assert_refused(sharded, f"{NORM} is in more than one file")


@pytest.mark.parametrize("places", [ABSENT, [], {NORM: None}], ids=["absent", "a list", "no file name"])
def test_an_index_without_a_weight_map(sharded, places):
    edit_json(sharded / INDEX, {"weight_map": places})
    assert_refused(sharded, "has no weight_map")


def test_what_is_not_a_checkpoint(folder):
    assert_refused(folder / "nowhere", "is not a folder")
    assert_refused(folder / "model.safetensors", "is not a folder")
    assert_refused(folder, "revision applies to a hub name", revision="main")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, "only safetensors are read")
    (folder / "config.json").rename(folder / "adapter_config.json")
    assert_refused(folder, "it is a PEFT adapter")


@pytest.mark.parametrize("trusted", [False, True])
def test_a_hubs_code_is_fetched_only_when_it_is_trusted(make_engine, monkeypatch, tmp_path, trusted):
    tiny_model().save_pretrained(tmp_path)
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, **given: asked.append(given) or tmp_path)
    make_engine("org/model", trust_remote_code=trusted)
    assert ("*.py" in asked[0]["allow_patterns"]) == trusted
