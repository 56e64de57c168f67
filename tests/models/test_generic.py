"""Any transformers decoder on our cache and scheduler: it gives its own logprobs, or is refused with the reason."""

import copy
import itertools
import json
from functools import partial

import pytest
import torch
import transformers
from support import assert_matches, gaps, random_prompts, reference_logprobs
from transformers import AutoModelForCausalLM
from zoo import GENERIC, WINDOW, build, pair

from rollout import OutOfMemoryError, StateError
from weight_sync import WeightSync

PROMPT = random_prompts(2 * WINDOW + 1)[0]  # two full pages, so that serving it warms the prefix cache


@pytest.fixture
def make_engine(make_engine):
    """Some of these families would otherwise run on our own decoder."""
    return partial(make_engine, model_impl="transformers")


def assert_serves(engine, model):
    assert_matches(model, engine.rollout([PROMPT], max_new_tokens=3, seed=0))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize("family", GENERIC)
def test_each_family_from_a_live_model(make_engine, family):
    a, b = pair(family)
    engine = make_engine(a, chunked_prefill_size=24, max_total_tokens=80)
    assert engine.stats()["model_impl"] == "transformers"
    engine.rollout([PROMPT], max_new_tokens=1)
    prompts = [PROMPT + rest for rest in random_prompts(5, 6, seed=1)]  # two groups, which outgrow the pool
    assert_matches(a, engine.rollout(prompts, n=2, max_new_tokens=5, seed=0))
    assert engine.stats()["cached_tokens"] > 0
    assert engine.stats()["preemptions"] > 0

    WeightSync(b, engine).push()
    assert_serves(engine, b)
    assert engine.release_memory_occupation() > 0
    engine.resume_memory_occupation()
    [scores] = engine.logprobs([PROMPT[:1]], [PROMPT[1:]], temperature=0.7)
    expected = reference_logprobs(b, PROMPT[:1], PROMPT[1:], temperature=0.7)
    torch.testing.assert_close(torch.tensor(scores), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", GENERIC)
def test_each_family_from_a_folder(make_engine, tmp_path, family):
    a, b = pair(family)
    a.save_pretrained(tmp_path, max_shard_size="200KB")
    engine = make_engine(tmp_path)
    assert_serves(engine, a)
    checksum = engine.weights_checksum()

    # What no update brings, such as RoPE's frequencies, has to outlive the weights.
    engine.release_memory_occupation(keep_weights=False)
    engine.resume_memory_occupation()
    with pytest.raises(StateError):
        assert_serves(engine, a)
    WeightSync(b, engine).push()
    assert_serves(engine, b)
    engine.update_weights_from_disk(tmp_path)
    assert engine.weights_checksum() == checksum
    assert_serves(engine, a)


@pytest.mark.parametrize(
    ("family", "overrides", "options"),
    [
        ("qwen3", {}, {"model_impl": "transformers"}),
        ("mixtral", {}, {"model_impl": "transformers"}),
        ("llama", {"hidden_act": "gelu"}, {"model_impl": "auto"}),
    ],
)
def test_a_family_of_our_decoder_can_take_this_path(make_engine, family, overrides, options):
    model = build(family, **overrides)
    engine = make_engine(model, **options)
    assert engine.stats()["model_impl"] == "transformers"
    assert_serves(engine, model)


def test_pages_behind_the_window_are_given_back(make_engine):
    model = build("phi3", sliding_window=WINDOW)
    engine = make_engine(model, max_total_tokens=160)
    assert_matches(model, engine.rollout(random_prompts(3, 4, 5), max_new_tokens=70, seed=0))
    assert engine.stats()["preemptions"] == 0


@pytest.mark.parametrize("family", ["phi3", "gemma3_text"])
def test_long_rope_ends_where_it_would_change_its_frequencies(make_engine, family):
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    if family == "gemma3_text":  # which has settings for each kind of layer
        long = {**rope, "original_max_position_embeddings": 48}
        rope = {"full_attention": long, "sliding_attention": {"rope_type": "default", "rope_theta": 500.0}}
    whole_heads = {"partial_rotary_factor": 1.0} if family == "phi3" else {}
    model = build(family, original_max_position_embeddings=48, rope_parameters=rope, **whole_heads)
    batch = make_engine(model).rollout([PROMPT], seed=0)
    assert len(PROMPT) + len(batch.completion_ids[0]) == 48
    assert_matches(model, batch)


def test_the_context_ends_with_a_table_of_positions(make_engine):
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    config = transformers.WhisperConfig(vocab_size=320, pad_token_id=0, max_target_positions=48, **sizes)
    model = transformers.WhisperForCausalLM(config).eval()
    with pytest.raises(ValueError, match="more than the model's 48"):
        make_engine(model, context_length=49)
    model.config.max_position_embeddings = 49
    with pytest.raises(ValueError, match=r"its forward pass fails .*IndexError"):
        make_engine(model, device="cpu")  # on a GPU, a bad index would end the process's use of it


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "deepseek_v3"])
def test_shared_weights_follow_an_optimizer(make_engine, pytestconfig, family):
    model = build(family).to(pytestconfig.getoption("--device"))
    engine = make_engine(model, share_weights=True)
    assert engine.stats()["bytes"]["weights"] == 0
    before = engine.rollout([PROMPT], max_new_tokens=3, seed=0)
    assert_matches(model, before)
    ids = torch.tensor([PROMPT], device=model.device)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert gaps(model, before).max() > 1e-2
    WeightSync(model, engine).push()
    assert_serves(engine, model)


@pytest.mark.parametrize("family", ["gemma2", "gpt_neox"])
def test_a_push_ties_and_unties_the_head(make_engine, family):
    tied, untied = (build(family, seed, tie_word_embeddings=not seed) for seed in range(2))
    engine = make_engine(tied)
    for model in (untied, tied):
        WeightSync(model, engine).push()
        assert engine.stats()["tied"] == (model is tied)
        assert_serves(engine, model)


@pytest.mark.parametrize(
    ("family", "setting", "value"),
    [
        ("gemma2", "attn_logit_softcapping", 3.0),
        ("gemma2", "sliding_window", WINDOW + 1),
        ("gemma3_text", "layer_types", ["full_attention", "sliding_attention"]),
        ("gpt2", "scale_attn_by_inverse_layer_idx", False),
        ("olmo2", "rope_parameters", {"rope_type": "default", "rope_theta": 77.0}),
        ("olmo2", "is_causal", False),
        ("deepseek_v3", "routed_scaling_factor", 1.0),
    ],
)
def test_the_same_shapes_under_another_configuration_are_refused(make_engine, tmp_path, family, setting, value):
    model, other = pair(family)[0], build(family, 1, **{setting: value})
    other.save_pretrained(tmp_path)
    engine = make_engine(model)
    with pytest.raises(ValueError, match=f"differ in {setting}"):
        WeightSync(other, engine).push()
    with pytest.raises(ValueError, match=f"differ in {setting}"):
        engine.update_weights_from_disk(tmp_path)
    assert_serves(engine, model)


def test_settings_of_training_are_no_difference(make_engine):
    engine = make_engine(pair("olmoe")[0])
    trained = build("olmoe", 1, use_cache=False, attention_dropout=0.1, router_aux_loss_coef=0.5, pad_token_id=3)
    WeightSync(trained, engine).push()
    assert_serves(engine, trained)


def test_how_a_checkpoint_was_run_does_not_matter(make_engine, tmp_path):
    model, _ = pair("olmoe")
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, attn_implementation="flash_attention_2", output_router_logits=True, return_dict=False)
    assert_serves(make_engine(tmp_path), model)


REFUSED = {
    "qwen3_5_text": ({}, "mix tokens outside attention"),
    "lfm2": ({}, "mix tokens outside attention"),
    "bloom": ({}, "does not use transformers' attention interface"),
    "falcon": ({"alibi": True}, "(does not use transformers' attention interface|makes its own attention mask)"),
    "mamba": ({}, "does not use transformers' attention interface"),
    "bert": ({}, "not causal"),
    "llama": ({"is_causal": False}, "not causal"),
    "gemma3_text": ({"use_bidirectional_attention": True}, "not causal"),
    "llama4_text": ({"num_local_experts": 2, "intermediate_size_mlp": 32}, "scales queries by their index"),
    "gemma": ({"head_dim": 272}, "heads are 272 wide"),
    "moshi": ({"ffn_dim": 32}, "its head and its embedding differ in shape"),
    "roberta": ({"is_decoder": True}, "does not count positions from zero"),
    "bart": ({"decoder_layers": 1, "decoder_ffn_dim": 32, "init_std": 0.2}, "takes a token's place in the batch"),
}


@pytest.mark.parametrize("family", REFUSED)
def test_what_would_come_out_wrong_is_refused(make_engine, family):
    overrides, reason = REFUSED[family]
    if family == "falcon":  # which cannot be given a head_dim
        sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.FalconForCausalLM(transformers.FalconConfig(**sizes, **overrides))
    else:
        model = build(family, **overrides)
    # Also where the real weights come later, and 16 bits blur a comparison.
    for options in ({}, {"load_format": "dummy", "dtype": "bfloat16"}):
        with pytest.raises(ValueError, match=f"{type(model).__name__} cannot be served, because .*{reason}"):
            make_engine(model, **options)


def test_chunked_attention_is_served_within_its_first_chunk(make_engine):
    options = {"attention_chunk_size": 48, "attn_temperature_tuning": False}
    model = build("llama4_text", **REFUSED["llama4_text"][0], **options)
    with pytest.raises(ValueError, match="a shorter context_length"):
        make_engine(model)
    assert_serves(make_engine(model, context_length=48), model)


def test_encoders_are_refused(make_engine):
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    for kind, reason in [
        (transformers.BertModel, "not causal"),
        (transformers.BertForSequenceClassification, "does not score by one linear layer"),
        (transformers.BertForMaskedLM, "is not a causal language model"),
    ]:
        with pytest.raises(ValueError, match=reason):
            make_engine(kind(transformers.BertConfig(**sizes, intermediate_size=16)))
    config = transformers.T5Config(vocab_size=32, d_model=16, d_ff=16, num_layers=1)
    with pytest.raises(ValueError, match="encoder-decoder"):
        make_engine(transformers.T5ForConditionalGeneration(config))


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"is_embedding": True}], ids=str)
def test_what_only_the_models_own_attention_knows_is_found_by_comparing(make_engine, monkeypatch, options):
    code = transformers.models.olmo2.modeling_olmo2
    plain = code.eager_attention_forward

    def with_alibi(module, query, key, value, attention_mask, **others):
        slope = 2 * torch.arange(key.shape[2]).to(query)
        return plain(module, query, key, value, attention_mask + slope, **others)

    monkeypatch.setattr(code, "eager_attention_forward", with_alibi)
    with pytest.raises(ValueError, match="differ from those of its own forward pass"):
        make_engine(pair("olmo2")[0], **options)


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "gpt_oss"])
def test_16_bits_are_as_close_to_fp32_as_transformers_own(make_engine, tmp_path, family):
    pair(family)[0].save_pretrained(tmp_path)
    narrow = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, attn_implementation="eager")
    exact = copy.deepcopy(narrow).float()
    batch = make_engine(narrow).rollout(random_prompts(5, 30), n=6, max_new_tokens=10, seed=0)
    rows = zip(batch.prompt_ids, batch.completion_ids, strict=True)
    theirs = torch.cat([reference_logprobs(narrow, *row) - reference_logprobs(exact, *row) for row in rows])
    assert gaps(exact, batch).median() <= 1.5 * theirs.abs().median()


def test_the_rounding_of_large_logits_is_no_reason_to_refuse(make_engine):
    model = build("phi")
    model.lm_head.weight.data.div_(4).add_(torch.linspace(-30, 30, 64))  # moves all alike, as in GPT-2
    batch = make_engine(model, dtype="bfloat16").rollout([PROMPT], max_new_tokens=3, seed=0)
    assert gaps(model, batch).max() < 2


def test_a_routers_bias_stays_in_fp32(make_engine, tmp_path):
    name, model = "model.layers.1.mlp.gate.e_score_correction_bias", build("deepseek_v3")
    bias = model.get_buffer(name).add_(100)  # where bfloat16 has steps of 0.5, and would choose other experts
    model.save_pretrained(tmp_path)
    engine = make_engine(tmp_path, dtype="bfloat16")
    assert name in engine.stats()["fp32_weights"]
    assert engine.get_weights_by_name(name) == bias.tolist()
    bias += 0.01
    WeightSync(model, engine).push()
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    assert engine.get_weights_by_name(name) == bias.tolist()
    assert gaps(model, engine.rollout([PROMPT], n=4, max_new_tokens=6, seed=0)).median() < 0.1


@pytest.mark.parametrize("source", ["live", "folder"])
def test_the_process_and_the_model_are_left_as_they_were(make_engine, monkeypatch, tmp_path, source):
    model = build("olmoe", output_router_logits=True).train()
    model.save_pretrained(tmp_path)  # with a tensor for each expert, which transformers has to convert
    post_init = type(model).post_init
    # Some models draw random numbers even when they are built on no device, as DiffLlama does.
    monkeypatch.setattr(type(model), "post_init", lambda self: (torch.rand(1, device="cpu"), post_init(self)))

    def state():
        modules = [(each.training, sorted(vars(each)), len(each._forward_hooks)) for each in model.modules()]
        tensors = [(each.data_ptr(), each._version, each.requires_grad) for each in model.parameters()]
        process = torch.get_rng_state().tolist(), torch.get_default_dtype(), torch.is_grad_enabled()
        return modules, tensors, process, model.config.to_dict(), model.config._attn_implementation

    before = state()
    make_engine(model if source == "live" else tmp_path, dtype="bfloat16").rollout([PROMPT], max_new_tokens=2)
    assert state() == before


def test_a_callers_autocast_and_default_dtype_change_nothing(make_engine, pytestconfig):
    model = build("gemma2", hidden_size=48)  # it scales embeddings by the root of that
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast(torch.device(pytestconfig.getoption("--device")).type, torch.bfloat16):
            engine = make_engine(model)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_serves(engine, model)


@pytest.mark.hub
def test_greedy_text_of_a_real_model(make_engine):
    name, text = "distilbert/distilgpt2", "The capital of France is"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batch = make_engine(name, dtype="float32").rollout([text], temperature=0, max_new_tokens=6)
    expected = model.generate(torch.tensor(batch.prompt_ids), do_sample=False, max_new_tokens=6)
    assert batch.prompt_ids[0] + batch.completion_ids[0] == expected[0].tolist()
    assert gaps(model, batch).max() < 2e-4  # its logits lie near -100, where fp32 has steps of 1e-5


def test_weights_without_dimensions(make_engine):
    model = build("apertus")
    engine = make_engine(model)
    assert_matches(model, engine.rollout(random_prompts(20), max_new_tokens=3, seed=0))
    name = "model.layers.0.mlp.act_fn.beta"
    assert engine.get_weights_by_name(name) == [model.get_buffer(name).item()]


def test_a_live_model_with_code_of_its_own_is_refused(make_engine):
    model = build("llama")

    def forward(self, *args, **kwargs):
        output = super(type(self), self).forward(*args, **kwargs)
        output.logits *= 2
        return output

    # Where trust_remote_code puts a checkpoint's classes.
    model.__class__ = type(
        "OwnForCausalLM", (type(model),), {"forward": forward, "__module__": "transformers_modules.own"}
    )
    with pytest.raises(ValueError, match="its own model code"):
        make_engine(model)


def test_a_step_that_runs_out_of_memory_fails_its_calls_and_leaves_no_pages(make_engine):
    model, (prompt,), calls = build("gpt2"), random_prompts(90), itertools.count()
    engine = make_engine(model, chunked_prefill_size=32)

    def fail_once(*_):
        if next(calls) == 1:
            raise torch.OutOfMemoryError("the trainer has it")

    engine._backend.parts.copies[0].hosted.model.transformer.h[0].register_forward_pre_hook(fail_once)
    with pytest.raises(OutOfMemoryError, match="repeat the call: the trainer has it"):
        engine.rollout([prompt], n=2, max_new_tokens=4)
    assert_matches(model, engine.rollout([prompt], n=2, max_new_tokens=4))
