"""What TRL's configuration says about sampling, stopping, padding and precision is followed or refused."""

import pytest
import tool_use
import torch
import transformers
import vision_models as vision
from datasets import Dataset
from tiny_tokenizers import EOS, byte_level
from training import PROMPTS, logged, policy
from trl import GRPOTrainer, RLOOTrainer
from trl_training import assert_on_policy, trainer_for

from integrations.hf_trainer import DriftWarning, RolloutCallback
from integrations.trl import rollout_func, use_rollout

pytestmark = pytest.mark.filterwarnings("error::integrations.drift.DriftWarning")

RATIOS = "sampling/importance_sampling_ratio/min", "sampling/importance_sampling_ratio/max"
TOKENIZER = byte_level()
LETTERS = list("abcdefghijklmnopqrstuvwxyz")
LETTER_IDS = TOKENIZER.convert_tokens_to_ids(LETTERS)
SEAMS = ["grpo", "rloo", "rollout_func"]


def trainer_on(seam, tmp_path, options=(), extras=(), **changes):
    extras, options, changes = dict(extras), dict(options), {"max_steps": 1, **changes}
    if seam == "rollout_func":
        extras |= {"rollout_func": rollout_func, "callbacks": [RolloutCallback(**options)]}
    trainer = trainer_for(tmp_path, RLOOTrainer if seam == "rloo" else GRPOTrainer, extras=extras, **changes)
    if seam != "rollout_func":
        use_rollout(trainer, **options)
    return trainer


def drawn_by(trainer):
    trainer.train()
    return trainer.drawn[0]


def rows_in_the_loss(trainer):
    """Trains, and returns each row's ids, padding and all, with the number of them that count."""
    rows, compute_loss = [], trainer.compute_loss

    def note(model, inputs, **kwargs):
        rows.extend(zip(inputs["completion_ids"].tolist(), inputs["completion_mask"].sum(1).tolist(), strict=True))
        return compute_loss(model, inputs, **kwargs)

    trainer.compute_loss = note
    trainer.train()
    return rows


def stats_in_training(trainer):
    seen = []

    class Look(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            [ours] = [each for each in trainer.callback_handler.callbacks if isinstance(each, RolloutCallback)]
            seen.append(ours.engine.stats())

    trainer.add_callback(Look())
    trainer.train()
    return seen[0]


# Stopping


@pytest.mark.parametrize(
    ("seam", "stops"),
    [
        *((seam, {"stop_strings": LETTERS}) for seam in SEAMS),
        ("grpo", {"stop": LETTERS[:9], "stop_strings": LETTERS[9:]}),
        ("grpo", {"stop_regex": "[a-z]"}),
        ("grpo", {"stop_token_ids": LETTER_IDS}),
        ("rloo", {"eos_token_id": LETTER_IDS}),
    ],
)
def test_stopped_samples_count_and_truncated_ones_do_not(tmp_path, seam, stops):
    def ends(token):
        by_id = stops.keys() & {"stop_token_ids", "eos_token_id"}
        return token == EOS or (token in LETTER_IDS if by_id else bool(set(TOKENIZER.decode(token)) & set(LETTERS)))

    sizes = {"per_device_train_batch_size": 32, "max_completion_length": 5, "prompts": PROMPTS * 2}
    trainer = trainer_on(seam, tmp_path, generation_kwargs=stops, mask_truncated_completions=True, **sizes)
    rows = rows_in_the_loss(trainer)
    finished = [ids for ids in trainer.drawn[0] if ends(ids[-1])]
    assert 0 < len(finished) < 32
    assert sorted(ids[:count] for ids, count in rows if count) == sorted(finished)
    assert not any(ends(token) for ids in trainer.drawn[0] for token in ids[:-1])
    assert {type(token) for ids in trainer.drawn[0] for token in ids} == {int}
    assert logged(trainer, "completions/clipped_ratio") == [1 - len(finished) / 32]
    mean = sum(map(len, finished)) / len(finished)
    assert logged(trainer, "completions/mean_terminated_length") == pytest.approx([mean])
    assert trainer.model.generation_config.eos_token_id in (EOS, [EOS])
    assert_on_policy(trainer, steps=1)


@pytest.mark.parametrize("seam", SEAMS)
@pytest.mark.parametrize("pad", ["a", "</s>"])
def test_a_completion_that_is_cut_after_a_pad_token_is_truncated(tmp_path, seam, pad):
    tokenizer = byte_level()
    tokenizer.pad_token = pad
    sampling = {"logit_bias": {tokenizer.pad_token_id: 100}, "ignore_eos": True}
    changes = {"generation_kwargs": sampling, "mask_truncated_completions": True}
    trainer = trainer_on(seam, tmp_path, extras={"processing_class": tokenizer}, **changes)
    assert [count for _, count in rows_in_the_loss(trainer)] == [0] * 8
    assert trainer.drawn[0] == [[tokenizer.pad_token_id] * 8] * 8
    assert logged(trainer, "completions/clipped_ratio") == [1]


def test_a_pad_token_that_is_eos_ends_a_completion(tmp_path):
    tokenizer = byte_level()
    tokenizer.pad_token = None
    changes = {"generation_kwargs": {"logit_bias": {EOS: 4}}, "mask_truncated_completions": True}
    trainer = trainer_on("grpo", tmp_path, extras={"processing_class": tokenizer}, **changes)
    counted = sorted(ids[:count] for ids, count in rows_in_the_loss(trainer) if count)
    assert counted == sorted(ids for ids in trainer.drawn[0] if ids[-1] == EOS) != []
    assert_on_policy(trainer, steps=1)


def test_with_tools_the_last_turn_decides_and_no_token_is_drawn_in_vain(tmp_path):
    stop = tool_use.WORDS.index("b")
    changes = {"per_device_train_batch_size": 64, "max_completion_length": 14, "mask_truncated_completions": True}
    parts = {"model": tool_use.policy(), "prompts": tool_use.CHATS * 4, "extras": tool_use.parts()}
    trainer = trainer_on("grpo", tmp_path, generation_kwargs={"stop": "b"}, **parts, **changes)
    counted = sorted(ids[:count] for ids, count in rows_in_the_loss(trainer) if count)
    finished = sorted(ids for ids in trainer.drawn[0] if ids[-1] in (stop, tool_use.END))
    assert counted == finished
    assert any(ids[-1] == stop and tool_use.END in ids for ids in finished)  # after a tool's result
    assert logged(trainer, "completions/clipped_ratio") == [1 - len(finished) / 64]
    full = sum(len(ids) == 14 for ids in trainer.drawn[0])  # a result may fill one, and a turn has at least a token
    assert 0 <= logged(trainer, "rollout/tokens")[0] - 64 * logged(trainer, "completions/mean_length")[0] < full
    assert_on_policy(trainer, steps=1)


# Sampling


@pytest.mark.parametrize("seam", SEAMS)
def test_none_and_neutral_values_leave_the_configurations(tmp_path, seam):
    names = [name for name in vars(transformers.GenerationConfig()) if name != "disable_compile" and name[0] != "_"]
    names += ["stop", "stop_token_ids", "logit_bias", "seed", "n", "max_tokens", "regex", "structured_outputs"]
    neutral = {"typical_p": 1.0, "num_beams": 1, "n": 1, "num_return_sequences": 1, "bad_words_ids": [], "logprobs": 0}
    changes = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "max_completion_length": 5}
    kwargs = None, dict.fromkeys(names), {**neutral, "temperature": 0.7, "use_cache": True, "length_penalty": 1.0}
    plain, *others = (drawn_by(trainer_on(seam, tmp_path, generation_kwargs=each, **changes)) for each in kwargs)
    assert others == [plain, plain]


@pytest.mark.parametrize(
    "changes",
    [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 1.8, "temperature": 0.7, "top_k": 5},
        {"temperature": 0.7, "generation_kwargs": {"presence_penalty": 2, "logit_bias": {40: 5}}},
        {"temperature": 0.7, "generation_kwargs": {"suppress_tokens": list(range(100)), "min_tokens": 4}},
        {"generation_kwargs": {"suppress_tokens": list(range(100)), "top_k": 5}},
        {"temperature": 0.7, "generation_kwargs": {"do_sample": False}},
    ],
    ids=["penalty", "penalty and cut", "bias", "bans", "bans and cut", "greedy"],
)
def test_no_option_biases_the_importance_ratio(tmp_path, changes):
    trainer = trainer_on("grpo", tmp_path, **changes)
    trainer.train()
    assert [logged(trainer, key)[0] for key in RATIOS] == pytest.approx([1, 1], abs=1e-3)


@pytest.mark.parametrize("seam", ["grpo", "rollout_func"])
def test_the_off_policy_mask_drops_nothing_that_is_on_policy(tmp_path, seam):
    changes = {"temperature": 0.7, "vllm_structured_outputs_regex": "[a-m]+", "vllm_importance_sampling_correction": 0}
    trainers = [trainer_on(seam, tmp_path, off_policy_mask_threshold=each, **changes) for each in (None, 0.01)]
    for trainer in trainers:
        trainer.train()
    assert logged(trainers[1], "grad_norm") == pytest.approx(logged(trainers[0], "grad_norm"))


@pytest.mark.parametrize("origin", ["generation_kwargs", "the model", "the trainer's generation_config"])
def test_transformers_settings_give_trls_own_completions(tmp_path, origin):
    def greedy(settings, ours):
        model = policy()
        kwargs = settings if origin == "generation_kwargs" else None
        if origin == "the model":
            model.generation_config.update(**settings, do_sample=True, temperature=0.1, repetition_penalty=1.9)
        trainer = trainer_for(tmp_path, model=model, top_k=1, generation_kwargs=kwargs, per_device_eval_batch_size=4)
        if origin == "the trainer's generation_config":
            trainer.generation_config.update(**settings)
        if ours:
            use_rollout(trainer)
        trainer.evaluate()
        return [batch[0] for batch in trainer.drawn]

    a, b, c, d = plain = greedy({}, ours=False)
    settings = {
        "suppress_tokens": [a[2]],
        "begin_suppress_tokens": [b[0]],
        "bad_words_ids": [c[1:3], [d[3]]],
        "sequence_bias": [[[a[0], 50], 30.0], [[51], 3.0]],
        "no_repeat_ngram_size": 2,
    }
    expected = greedy(settings, ours=False)
    assert all(before != after for before, after in zip(plain, expected, strict=True))
    assert greedy(settings, ours=True) == expected


@pytest.mark.parametrize(
    ("given", "texts"),
    [({"choice": ["a b", 'c"']}, {"a b", 'c"'}), ({"regex": "[xy]"}, {"x", "y"}), ({"json": {"const": 7}}, {"7"})],
)
def test_vllms_structured_outputs(tmp_path, given, texts):
    trainer = trainer_on("grpo", tmp_path, generation_kwargs={"structured_outputs": given})
    assert set(TOKENIZER.batch_decode(drawn_by(trainer), skip_special_tokens=True)) <= texts
    assert logged(trainer, RATIOS[0]) == pytest.approx([1], abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "lengths"),
    [
        ({"generation_kwargs": {"max_new_tokens": 3}}, {3}),
        ({"generation_kwargs": {"max_tokens": 11}}, {11}),
        ({"generation_kwargs": {"min_tokens": 2, "logit_bias": {EOS: 100}}}, {3}),
        ({"vllm_max_model_length": 9}, {9 - len(TOKENIZER.encode(PROMPTS[0]))}),
    ],
)
def test_lengths(tmp_path, changes, lengths):
    trainer = trainer_on("grpo", tmp_path, prompts=PROMPTS[:1] * 2, top_k=1, **changes)
    assert set(map(len, drawn_by(trainer))) == lengths


@pytest.mark.parametrize("seam", SEAMS)
def test_text_parts_and_chat_template_kwargs_reach_the_prompt(tmp_path, seam):
    chats = [[{"role": "user", "content": [{"type": "text", "text": "the cat"}]}]] * 2
    trainer = trainer_on(seam, tmp_path, prompts=chats, chat_template_kwargs={"opening": "answer"})
    prompts, compute_loss = [], trainer.compute_loss
    trainer.compute_loss = lambda model, rows, **_: prompts.append(rows["prompt_ids"]) or compute_loss(model, rows)
    trainer.train()
    assert TOKENIZER.decode(prompts[0][0]) == "<s><|turn|>user\nthe cat<|turn|>assistant\nanswer"


@pytest.mark.parametrize("seam", SEAMS)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"generation_kwargs": {"temperature": 0.5}}, "set the configuration's temperature"),
        ({"generation_kwargs": {"max_length": 9}}, "use max_completion_length"),
        ({"generation_kwargs": {"max_tokens": 3, "max_new_tokens": 4}}, "max_new_tokens two values"),
        ({"generation_kwargs": {"lora_path": "other"}}, "cannot set lora_path"),
        ({"generation_kwargs": {"ignore_eos": True, "stop_token_ids": [5]}}, "ignore_eos would go on"),
        ({"generation_kwargs": {"structured_outputs": {"structural_tag": "{}"}}}, "cannot follow structural_tag"),
        ({"generation_kwargs": {"regex": "a"}, "vllm_structured_outputs_regex": "b"}, "two patterns"),
        ({"generation_kwargs": {"top_p": "0.9"}}, "top_p must be a number"),
        ({"generation_kwargs": {"bad_words": ["cat"]}}, "unknown sampling option 'bad_words'"),
        ({"vllm_mode": "server"}, "give its URL"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, seam, changes, message):
    with pytest.raises(ValueError, match=message):
        trainer_on(seam, tmp_path, **changes).train()


def test_a_setting_of_the_model_that_cannot_be_followed_is_refused_unless_it_is_overridden(tmp_path):
    model = policy()
    model.generation_config.update(do_sample=True, typical_p=0.5)
    with pytest.raises(ValueError, match=r"generation_config sets typical_p=0\.5"):
        trainer_on("grpo", tmp_path, model=model)
    assert drawn_by(trainer_on("grpo", tmp_path, model=model, generation_kwargs={"typical_p": 1.0}))


# Padding


def pictured(family, inside=None):
    processor, model = vision.tiny_processor(family), vision.tiny_vision_model(family)
    processor.tokenizer.pad_token = processor.tokenizer.eos_token = "w0"
    assert processor.tokenizer.padding_side == "right"
    pictures = [vision.picture(40, 24), vision.picture(16, 16, 1)]
    chats = [[{"role": "user", "content": text}] for text in ("w5 w6 w7 w8", "w5")]
    columns = {"prompt": chats, "image": pictures}
    if inside:
        columns = {"prompt": [[{"role": "user", "content": [{"type": inside, inside: "cat"}]}]] * 2}
    return {"model": model, "prompts": Dataset.from_dict(columns), "extras": {"processing_class": processor}}


@pytest.mark.parametrize("seam", SEAMS)
def test_a_processor_that_pads_on_the_right(tmp_path, seam):
    trainer = trainer_on(seam, tmp_path, **pictured("qwen2_5_vl"), max_steps=2)
    [callback] = [each for each in trainer.callback_handler.callbacks if isinstance(each, RolloutCallback)]
    sampled, gaps = {}, []
    rollout, forward = callback.rollout, trainer._get_per_token_logps_and_entropies

    def note_samples(*args, **kwargs):
        batch = rollout(*args, **{**kwargs, "logprob_mode": "raw"})
        sampled.update(zip(map(tuple, batch.completion_ids), batch.logprobs, strict=True))
        return batch

    def note_gaps(model, ids, mask, kept, *args, **kwargs):
        result = forward(model, ids, mask, kept, *args, **kwargs)
        for row, real, own in zip(ids[:, -kept:], mask[:, -kept:].bool(), result[0].detach(), strict=True):
            if real.sum() > 2:  # then no other sample has its ids
                gaps.append(float((own[real] - torch.tensor(sampled[tuple(row[real].tolist())])).abs().max()))
        return result

    callback.rollout, trainer._get_per_token_logps_and_entropies = note_samples, note_gaps
    trainer.train()
    assert max(gaps) < 1e-4
    assert_on_policy(trainer, steps=2)


@pytest.mark.parametrize(("kind", "cause"), [("image", "images that are inside the messages"), ("video", "video or")])
def test_the_public_seam_refuses_media_that_the_loss_would_not_see(tmp_path, kind, cause):
    with pytest.raises(ValueError, match=cause):
        trainer_on("rollout_func", tmp_path, **pictured("qwen2_5_vl", inside=kind)).train()


def test_padding_does_not_shift_absolute_positions(tmp_path):
    sizes = {"vocab_size": 320, "n_positions": 64, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=EOS))
    trainer = trainer_on("grpo", tmp_path, model=model, prompts=["a", "a b c d e"], disable_dropout=True)
    trainer.train()
    assert_on_policy(trainer, steps=1)


# Precision


@pytest.mark.parametrize("seam", ["grpo", "rollout_func"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_head_is_in_fp32_if_the_trainers_is(tmp_path, seam, tied):
    model = policy(tie_word_embeddings=tied).bfloat16()
    trainer = trainer_on(seam, tmp_path, {"drift_threshold": 1}, model=model, cast_lm_head_to_fp32=True)
    stats = stats_in_training(trainer)
    assert stats["dtype"] == "bfloat16"
    assert "lm_head.weight" in stats["fp32_weights"]


def test_an_engine_that_is_handed_in_must_fit_the_configuration(tmp_path, make_engine):
    plain, wide = (make_engine(policy(), TOKENIZER, dtype="bfloat16", fp32_head=each) for each in (False, True))
    with pytest.raises(ValueError, match="start the engine with fp32_head=True"):
        trainer_on("grpo", tmp_path, {"engine": plain}, cast_lm_head_to_fp32=True).train()
    with pytest.raises(ValueError, match="vllm_max_model_length is 20"):
        trainer_on("grpo", tmp_path, {"engine": plain}, vllm_max_model_length=20).train()
    with pytest.raises(ValueError, match="cast_lm_head_to_fp32 asks for fp32_head=True"):
        trainer_on("grpo", tmp_path, {"dtype": "bfloat16", "fp32_head": False}, cast_lm_head_to_fp32=True).train()
    assert drawn_by(trainer_on("grpo", tmp_path, {"engine": wide, "drift_threshold": 1}, cast_lm_head_to_fp32=True))


@pytest.mark.parametrize("by", ["bf16", "accelerate launch"])
def test_the_engine_computes_in_the_dtype_of_autocast(tmp_path, monkeypatch, by):
    if by != "bf16":
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    trainer = trainer_on("grpo", tmp_path, {"drift_threshold": 1, "dtype": None}, bf16=by == "bf16")
    assert stats_in_training(trainer)["dtype"] == "bfloat16"


@pytest.mark.parametrize("seam", SEAMS)
def test_the_alarm_names_neftune_whatever_the_sampling(tmp_path, seam):
    trainer = trainer_on(seam, tmp_path, neftune_noise_alpha=5, repetition_penalty=1.3)
    with pytest.warns(DriftWarning, match="Likely causes: NEFTune"):
        trainer.train()
