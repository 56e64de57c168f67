"""use_rollout and rollout_func inside TRL's trainers."""

import copy

import pytest
import torch
import trl
import vision_models as vision
from datasets import Dataset
from tiny_tokenizers import EOS, byte_level
from training import PROMPTS, logged, policy
from trl import GRPOTrainer, RLOOTrainer
from trl_training import assert_on_policy, trainer_for
from zoo import build

from integrations.hf_trainer import DriftWarning, RolloutCallback
from integrations.trl import rollout_func, use_rollout

pytestmark = [pytest.mark.filterwarnings("error::integrations.drift.DriftWarning")]

GAP, RATIO = "sampling/sampling_logp_difference/max", "sampling/importance_sampling_ratio/min"
CHATS = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 0.7, "top_p": 0.8}, {"top_k": 5}, {"min_p": 0.2}, {"vllm_structured_outputs_regex": "[a-m]+"}],
    ids=str,
)
def test_the_importance_ratio_is_one(tmp_path, sampling):
    trainer = trainer_for(tmp_path, **sampling)
    use_rollout(trainer)
    trainer.train()
    assert_on_policy(trainer)
    assert max(logged(trainer, GAP)) < 1e-4
    assert logged(trainer, RATIO) == pytest.approx([1] * 3, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen3_5_text", False),
        ("qwen3_5_text", True),
        *((family, False) for family in ("gemma4_text", "gpt_oss", "lfm2", "granitemoehybrid", "nemotron_h")),
        ("deepseek_v3", True),  # whose experts and routers PEFT counts among the linear layers
    ],
)
def test_other_kinds_of_layer_are_on_policy(tmp_path, family, lora):
    """The prompts differ in length, so the trainer's recurrent states have to pass over its left padding."""
    from peft import LoraConfig

    extras = {"peft_config": LoraConfig(target_modules="all-linear", lora_alpha=64)} if lora else {}
    # As in the published models. With these biases, transformers lets the padding into the state.
    biases = {"lfm2": {"conv_bias": False}, "granitemoehybrid": {"mamba_proj_bias": False}}.get(family, {})
    trainer = trainer_for(tmp_path, model=build(family, eos_token_id=EOS, **biases), extras=extras)
    use_rollout(trainer)
    trainer.train()
    assert_on_policy(trainer)


@pytest.mark.parametrize("kind", [GRPOTrainer, RLOOTrainer])
def test_greedy_completions_are_trls_own(tmp_path, kind):
    stop, drawn = policy().generate(torch.tensor([byte_level()(PROMPTS[0]).input_ids]), max_new_tokens=3)[0, -1], []
    for ours in (False, True):
        model = policy()
        model.generation_config.eos_token_id = [EOS, int(stop)]
        trainer = trainer_for(tmp_path, kind, model, top_k=1)
        if ours:
            use_rollout(trainer)
        trainer.evaluate()
        drawn.append(trainer.drawn)
    assert drawn[0] == drawn[1]
    assert {3, 8} <= {len(ids) for batch in drawn[1] for ids in batch}


@pytest.mark.parametrize("kind", [GRPOTrainer, RLOOTrainer])
@pytest.mark.parametrize("way", ["own engine", "lora", "url"])
def test_training_raises_the_reward(tmp_path, server, kind, way):
    from peft import LoraConfig

    extras = {"peft_config": LoraConfig(target_modules="all-linear", lora_alpha=64)} if way == "lora" else {}
    settings = {"max_steps": 12, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 6}
    trainer = trainer_for(tmp_path, kind, prompts=CHATS, extras=extras, beta=0.01 * (way == "lora"), **settings)
    use_rollout(trainer, server.url if way == "url" else None)
    trainer.train()
    rewards = logged(trainer, "reward")
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.05
    assert len(logged(trainer, "eval_reward")) == 2
    assert max(logged(trainer, "rollout/logprob_gap_max")) < 1e-4


def test_generations_that_serve_several_steps(tmp_path):
    trainer = trainer_for(tmp_path, num_iterations=2, max_steps=4)
    use_rollout(trainer)
    trainer.train()
    assert_on_policy(trainer, steps=4)
    assert len(trainer.drawn) == len(logged(trainer, "rollout/tokens")) == 2


def test_an_evaluation_after_the_best_checkpoint_is_loaded_uses_it(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "reward", "greater_is_better": False}
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "max_steps": 8}
    trainer = trainer_for(tmp_path, **best, **settings)
    use_rollout(trainer)
    trainer.train()
    assert trainer.state.best_global_step < 8
    assert trainer.evaluate()[f"eval_{GAP}"] < 1e-4


def test_a_prediction_leaves_no_engine(tmp_path):
    trainer = trainer_for(tmp_path)
    callback = use_rollout(trainer)
    trainer.predict(trainer.eval_dataset)
    assert trainer.drawn
    assert callback.engine is None


def test_images(tmp_path):
    processor, model = vision.tiny_processor("qwen2_5_vl"), vision.tiny_vision_model("qwen2_5_vl")
    processor.tokenizer.pad_token = processor.tokenizer.eos_token = "w0"
    processor.tokenizer.padding_side = "left"  # as TRL needs
    chats = [[{"role": "user", "content": "w5 w6"}]] * 2
    data = Dataset.from_dict({"prompt": chats, "image": [vision.picture(40, 24), vision.picture(32, 32, 1)]})
    trainer = trainer_for(tmp_path, model=model, prompts=data, extras={"processing_class": processor}, top_k=20)
    use_rollout(trainer)
    trainer.train()
    assert_on_policy(trainer)


def test_the_alarm_rings_on_trls_own_gap(tmp_path):
    trainer = trainer_for(tmp_path, model=policy(attention_dropout=0.5), max_steps=1)
    use_rollout(trainer)
    with pytest.warns(DriftWarning, match="dropout is on"):
        trainer.train()


@pytest.mark.parametrize("prompts", [PROMPTS, CHATS], ids=["texts", "chats"])
@pytest.mark.parametrize("callback", [False, True])
def test_the_public_seam(tmp_path, prompts, callback):
    extras = {"rollout_func": rollout_func, "callbacks": [RolloutCallback(share_weights=True)] * callback}
    trainer = trainer_for(tmp_path, prompts=prompts, extras=extras, temperature=0.8)
    trainer.train()
    assert_on_policy(trainer)
    assert not trainer.use_vllm
    expected, *_ = trainer._tokenize_prompts(copy.deepcopy(prompts))
    assert rollout_func(prompts, trainer)["prompt_ids"] == expected
    [callback] = [each for each in trainer.callback_handler.callbacks if isinstance(each, RolloutCallback)]
    callback.close()


def test_a_trl_without_the_seam_is_told_which_works(tmp_path, monkeypatch):
    trainer = trainer_for(tmp_path)
    monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", lambda self: self.llm.generate())
    with pytest.raises(RuntimeError, match=f"TRL {trl.__version__} has in another form. It works with TRL 1"):
        use_rollout(trainer)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"generation_kwargs": {"num_beams": 2}}, "beam search"),
        ({"generation_kwargs": {"typical_p": 0.5}}, "unknown sampling option 'typical_p'"),
        ({"generation_kwargs": {"seed": 1}}, "cannot set seed"),  # every rank and step would draw alike
        ({"loss_type": "vespo"}, "token_truncate"),
        ({"vllm_tensor_parallel_size": 2}, "leave use_vllm and its sizes unset"),
    ],
)
def test_settings_that_cannot_be_honoured(tmp_path, changes, message):
    trainer = trainer_for(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        use_rollout(trainer), trainer.train()
