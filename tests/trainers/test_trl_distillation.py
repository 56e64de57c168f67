"""The other trainers of TRL that generate through vLLM's seam."""

from importlib import import_module

import pytest
from datasets import Dataset
from tiny_tokenizers import EOS, byte_level
from training import PROMPTS, arguments, logged, policy
from zoo import build

from integrations.trl import use_rollout

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from `trl.experimental`")

CHATS = [[{"role": "user", "content": text}] for text in PROMPTS]
DIALOGUES = {"messages": [[*chat, {"role": "assistant", "content": "the cat sat"}] for chat in CHATS]}
HINTED = {"prompt": CHATS, "privileged_context": ["answer 12"] * len(CHATS)}
# Each has its module, its dataset, and settings under which it always generates.
TRAINERS = {
    "Distillation": ("trl", {"prompt": CHATS}, {}),
    "GOLD": ("trl.experimental.gold", DIALOGUES, {"lmbda": 1.0, "max_length": 128}),
    "IWOPD": ("trl.experimental.iw_opd", DIALOGUES, {"lmbda": 1.0, "max_length": 128}),
    "SDFT": ("trl.experimental.sdft", HINTED, {"num_generations": 2}),
    "SDPO": ("trl.experimental.sdpo", HINTED, {"num_generations": 2, "success_reward_threshold": 0.0}),
}


def saved(model, folder):
    """Some of them load the model again, or its tokenizer."""
    model.save_pretrained(folder)
    byte_level().save_pretrained(folder)
    return type(model).from_pretrained(folder)


def trainer_for(name, tmp_path, make=policy, **changes):
    module, data, settings = TRAINERS[name]
    kind, config = (getattr(import_module(module), name + suffix) for suffix in ("Trainer", "Config"))
    sizes = {"per_device_train_batch_size": 4, "max_completion_length": 8, "temperature": 0.8}
    parts = {"args": arguments(tmp_path, config, **{**sizes, **settings, **changes}), "processing_class": byte_level()}
    if name == "SDPO":
        parts["reward_funcs"] = lambda completion_ids, **_: [sum(ids) / 1000 for ids in completion_ids]
    elif name != "SDFT":
        parts["teacher_model"] = saved(make(seed=1), tmp_path / "teacher")
    return kind(saved(make(), tmp_path / "student"), train_dataset=Dataset.from_dict(data), **parts)


@pytest.mark.parametrize("name", TRAINERS)
def test_the_student_samples_from_its_present_weights(tmp_path, name):
    trainer = trainer_for(name, tmp_path)
    trainer.model.generate = None
    use_rollout(trainer)
    trainer.train()
    assert [gap < 1e-4 for gap in logged(trainer, "rollout/logprob_gap_max")] == [True] * 3
    assert min(logged(trainer, "rollout/tokens")) >= 4
    assert min(logged(trainer, "grad_norm")) > 0


@pytest.mark.parametrize("name", ["Distillation", "GOLD", "IWOPD"])
def test_a_teacher_with_learned_positions_skips_the_padding_as_its_student_does(tmp_path, name):
    def twin(**_):
        return build("gpt2", eos_token_id=EOS, pad_token_id=0, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)

    trainer = trainer_for(name, tmp_path, twin, max_steps=1)
    use_rollout(trainer)
    trainer.train()
    assert logged(trainer, "loss") == pytest.approx([0], abs=1e-4)


def test_what_cannot_be_followed_is_refused(tmp_path):
    with pytest.raises(ValueError, match="packed=True"):
        use_rollout(trainer_for("Distillation", tmp_path), packed=True)
    with pytest.raises(ValueError, match="vllm_sync_frequency"):
        use_rollout(trainer_for("GOLD", tmp_path, vllm_sync_frequency=4))
