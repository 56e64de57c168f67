"""`score` and `encode` against transformers: classifiers, value heads and embedding models."""

import asyncio
import json

import pytest
import torch
from safetensors.torch import save_file
from support import assert_matches, random_prompts
from tiny_tokenizers import PAD, byte_level
from torch import nn
from torch.nn import functional
from zoo import build, classifier, pair

from rollout import StateError
from weight_sync import WeightSync

PROMPTS = [[1 + token for token in prompt] for prompt in random_prompts(1, 16, 45, vocab=300)]  # none has padding
CHAT = [{"role": "user", "content": " the cat"}, {"role": "assistant", "content": " sat"}]

each_path = pytest.mark.parametrize("family", ["qwen3", "gpt2"])


class WithValueHead(nn.Module):
    """As TRL and LLaMA-Factory have it."""

    def __init__(self, model, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.pretrained_model = model
        self.v_head = nn.ModuleDict({"dropout": nn.Dropout(), "summary": nn.Linear(model.config.hidden_size, 1)})

    def forward(self, ids):
        return self.v_head.summary(self.pretrained_model(ids, output_hidden_states=True).hidden_states[-1][:, -1])

    def save(self, folder, apart):
        head = self.v_head.state_dict(prefix="v_head.")
        weights = {**self.pretrained_model.state_dict(), **({} if apart else head)}
        self.pretrained_model.save_pretrained(folder, state_dict=weights)
        if apart:
            save_file(head, folder / "value_head.safetensors")


def assert_close(got, expected):
    torch.testing.assert_close(torch.tensor(got), torch.stack(expected), rtol=0, atol=1e-4)


@torch.no_grad()
def assert_scores(engine, model, prompts=PROMPTS, ids=None):
    outputs = [model(torch.tensor([each])) for each in ids or prompts]
    assert_close(engine.score(prompts), [getattr(output, "logits", output)[0].squeeze(0) for output in outputs])


@torch.no_grad()
def assert_embeddings(engine, model, normalized=True):
    states = [model.base_model(torch.tensor([prompt])).last_hidden_state[0, -1] for prompt in PROMPTS]
    assert_close(engine.encode(PROMPTS), [functional.normalize(each, dim=0) if normalized else each for each in states])


def assert_holds_only_weights(engine):
    held = engine.stats()["bytes"]
    assert (held["kv_cache"], held["workspace"]) == (0, 0)


def sentence_transformer(folder, *modules, mode="lasttoken"):
    pair("qwen3")[0].base_model.save_pretrained(folder)
    listed = [{"path": f"{i}_{name}", "type": f"sentence_transformers.models.{name}"} for i, name in enumerate(modules)]
    (folder / "modules.json").write_text(json.dumps([{**listed[0], "path": ""}, *listed[1:]]))
    (folder / "1_Pooling").mkdir()
    modes = {f"pooling_mode_{each}": each == mode for each in ("cls_token", "mean_tokens", "lasttoken")}
    (folder / "1_Pooling/config.json").write_text(json.dumps({**modes, "include_prompt": True}))
    return folder


@pytest.mark.parametrize(
    ("family", "labels"), [("llama", 1), ("qwen3", 3), ("qwen3_moe", 1), ("gemma2", 1), ("gpt2", 2), ("gpt_neox", 1)]
)
def test_a_classifier_through_a_push_a_release_and_a_folder(make_engine, tmp_path, family, labels):
    a, b = (classifier(family, seed, labels) for seed in range(2))
    a.save_pretrained(tmp_path)
    engine = make_engine(tmp_path, chunked_prefill_size=24, max_running_requests=2)
    assert_holds_only_weights(engine)
    assert_scores(engine, a)
    assert_holds_only_weights(engine)
    WeightSync(b, engine).push()
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    assert_scores(engine, b)
    engine.update_weights_from_disk(tmp_path)
    assert_scores(engine, a)


@each_path
def test_a_live_classifier_reads_the_last_token_that_is_not_padding(make_engine, family):
    model = classifier(family)
    assert_scores(make_engine(model), model, [[5, 6, PAD, PAD], [5, PAD, 6], [PAD, 5], [PAD, PAD]])
    model.config.pad_token_id = None
    assert_scores(make_engine(model), model, [[5, 6, PAD, PAD]])


def test_texts_and_conversations(make_engine):
    model, tokenizer = classifier("qwen3"), byte_level()
    whole = tokenizer.apply_chat_template(CHAT, add_generation_prompt=False, return_dict=True)["input_ids"]
    engine = make_engine(model, tokenizer)
    assert_scores(engine, model, [CHAT, " the cat"], ids=[whole, tokenizer.encode(" the cat")])
    assert asyncio.run(engine.async_score([CHAT])) == pytest.approx(engine.score([whole]), abs=1e-5)
    assert engine.score([]) == []


def test_a_shared_classifier_follows_its_model(make_engine, pytestconfig):
    model, other = classifier("qwen3").to(pytestconfig.getoption("--device")), classifier("qwen3", 1)
    engine = make_engine(model, share_weights=True)
    model.load_state_dict(other.state_dict())
    WeightSync(model, engine).push()
    assert_scores(engine, other)


@each_path
def test_a_policy_with_a_value_head_generates_and_scores(make_engine, family):
    a, b = (WithValueHead(model, seed) for seed, model in enumerate(pair(family)))
    engine = make_engine(a)
    for model in (a, b):
        assert_matches(model.pretrained_model, engine.rollout(PROMPTS, max_new_tokens=2, seed=0))
        assert_scores(engine, model, [*PROMPTS, [5, 6, PAD]])  # it has a value for padding too
        WeightSync(b, engine).push()
    assert engine.stats()["cached_tokens"] > 0


@pytest.mark.parametrize("family", ["qwen3", "gpt_neox"])  # transformers has to convert the second
@pytest.mark.parametrize("apart", [False, True], ids=["trl", "llama-factory"])
def test_a_value_head_in_a_folder(make_engine, tmp_path, family, apart):
    a, b = (WithValueHead(model, seed) for seed, model in enumerate(pair(family)))
    a.save(tmp_path / "a", apart)
    b.save(tmp_path / "b", apart)
    engine = make_engine(tmp_path / "a", is_embedding=apart)
    assert engine.stats()["task"] == ("score" if apart else "generate")
    assert_scores(engine, a)
    engine.update_weights_from_disk(tmp_path / "b")
    assert_scores(engine, b)


@each_path
def test_a_value_head_that_an_update_left_behind_gives_no_scores(make_engine, family):
    a, b = (WithValueHead(model, seed) for seed, model in enumerate(pair(family)))
    engine = make_engine(a)
    WeightSync(b.pretrained_model, engine).push()
    for name, tensor in b.v_head.state_dict(prefix="v_head.").items():  # the weight alone is not enough
        with pytest.raises(StateError, match="no value head"):
            engine.score(PROMPTS)
        assert_matches(b.pretrained_model, engine.rollout(PROMPTS[-1:], max_new_tokens=2, seed=0))
        engine.update_weights_from_tensor({name: tensor})
    assert_scores(engine, b)


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "gemma3_text", "gpt_neox"])
def test_embeddings_of_a_decoder_with_or_without_its_head(make_engine, tmp_path, family):
    a, b = pair(family)
    a.base_model.save_pretrained(tmp_path / "bare")
    b.save_pretrained(tmp_path / "whole")
    engine = make_engine(tmp_path / "bare", chunked_prefill_size=24)
    assert_embeddings(engine, a)
    assert_holds_only_weights(engine)
    engine.update_weights_from_disk(tmp_path / "whole")
    assert_embeddings(engine, b)

    engine = make_engine(b, is_embedding=True)
    assert_embeddings(engine, b)
    WeightSync(a.base_model, engine).push()
    assert_embeddings(engine, a)


@pytest.mark.parametrize("normalized", [True, False])
def test_a_sentence_transformers_folder_says_whether_to_normalize(make_engine, tmp_path, normalized):
    sentence_transformer(tmp_path, "Transformer", "Pooling", *["Normalize"] * normalized)
    assert_embeddings(make_engine(tmp_path), pair("qwen3")[0], normalized)


def test_what_sentence_transformers_would_do_otherwise_is_refused(make_engine, tmp_path):
    with pytest.raises(ValueError, match="pools by mean_tokens"):
        make_engine(sentence_transformer(tmp_path / "mean", "Transformer", "Pooling", mode="mean_tokens"))
    with pytest.raises(ValueError, match="has a Dense module"):
        make_engine(sentence_transformer(tmp_path / "dense", "Transformer", "Pooling", "Dense"))
    folder = sentence_transformer(tmp_path / "prompted", "Transformer", "Pooling")
    settings = {"prompts": {"query": "Query: ", "document": ""}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="puts 'Query: ' before every text"):
        make_engine(folder)
    (folder / "config_sentence_transformers.json").write_text(
        json.dumps({**settings, "default_prompt_name": "document"})
    )
    assert_embeddings(make_engine(folder), pair("qwen3")[0], normalized=False)
    with pytest.raises(ValueError, match="not causal"):
        make_engine(build("gemma3_text", use_bidirectional_attention=True).base_model)


@each_path
def test_a_score_that_is_not_finite_is_an_error(make_engine, family):
    model = classifier(family)
    engine = make_engine(model, dtype="float16")
    engine.update_weights_from_tensor({name: each * 1e4 for name, each in model.named_parameters() if "mlp" in name})
    with pytest.raises(RuntimeError, match="NaN or infinity"):
        engine.score(PROMPTS)
    WeightSync(model, engine).push()
    assert torch.tensor(engine.score(PROMPTS)).isfinite().all()


def test_an_engine_refuses_the_calls_and_weights_of_another_task(make_engine):
    policy, model = pair("qwen3")[0], classifier("qwen3")
    generating, scoring, encoding = map(make_engine, (policy, model, policy.base_model))
    for call, message in [
        (generating.score, "needs a sequence classifier"),
        (generating.encode, "is_embedding=True"),
        (scoring.rollout, r"call score\(\)"),
        (scoring.encode, "is there to score"),
        (encoding.rollout, r"call encode\(\)"),
        (encoding.score, "is there to encode"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(PROMPTS)
    with pytest.raises(ValueError, match=r"lack score\.weight"):
        WeightSync(policy, scoring).push()
    with pytest.raises(ValueError, match=r"score\.weight has shape"):
        WeightSync(classifier("qwen3", num_labels=2), scoring).push()
    with pytest.raises(ValueError, match="differ in pad_token_id"):
        WeightSync(classifier("qwen3", pad_token_id=5), scoring).push()
    with pytest.raises(ValueError, match="prompt 1: the prompt is empty"):
        scoring.score([[5], []])
    assert_scores(scoring, model)
