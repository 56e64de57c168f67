"""TRL's trainers on the small policy, with a reward for high token ids."""

from datasets import Dataset
from tiny_tokenizers import byte_level
from training import PROMPTS, arguments, logged, policy
from trl import GRPOConfig, GRPOTrainer, RLOOConfig


def trainer_for(tmp_path, kind=GRPOTrainer, model=None, prompts=PROMPTS, extras=(), **changes):
    drawn = []

    def high_ids(completion_ids, **_):
        drawn.append(completion_ids)
        return [sum(ids) / len(ids) / 320 for ids in completion_ids]

    sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 8, "beta": 0.0}
    config = arguments(tmp_path, GRPOConfig if kind is GRPOTrainer else RLOOConfig, **{**sizes, **changes})
    data = prompts if isinstance(prompts, Dataset) else Dataset.from_dict({"prompt": prompts})
    parts = {"processing_class": byte_level(), "train_dataset": data, "eval_dataset": data, **dict(extras)}
    trainer = kind(policy() if model is None else model, high_ids, config, **parts)
    trainer.drawn = drawn
    return trainer


def assert_on_policy(trainer, steps=3):
    assert [gap < 1e-4 for gap in logged(trainer, "rollout/logprob_gap_max")] == [True] * steps
    assert min(logged(trainer, "grad_norm")) > 0
