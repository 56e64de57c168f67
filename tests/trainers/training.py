"""A small policy, and trainers that train it on the CPU."""

import torch
from support import tiny_model
from tiny_tokenizers import EOS, byte_level
from transformers import Trainer, TrainingArguments

PROMPTS = ["the cat", "12 12", "answer", "sat the"]


def policy(seed=0, **overrides):
    return tiny_model(seed=seed, eos_token_id=EOS, pad_token_id=0, **overrides)


def arguments(folder, kind=TrainingArguments, **changes):
    usual = {
        "max_steps": 3,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "gradient_checkpointing": False,
        "optim": "adamw_torch",
    }
    return kind(output_dir=str(folder), **{**usual, **changes})


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


class Reinforce(Trainer):
    """Rewards high token ids. `batches` has each rollout, and `gaps` how far its logprobs were from the model's."""

    def __init__(self, model, args, callback, late=False, **more):
        rows = [{"input_ids": [10 + index, 20, 30], "labels": [0, 0, 0]} for index in range(16)]
        super().__init__(
            model,
            args,
            train_dataset=rows,
            eval_dataset=rows[:2],
            processing_class=byte_level(),
            callbacks=[] if late else [callback],
            **more,
        )
        if late:
            self.add_callback(callback)
        self.callback, self.batches, self.gaps = callback, [], []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        batch = self.callback.rollout(inputs["input_ids"].tolist(), n=2, max_new_tokens=6, ignore_eos=True)
        tensors = batch.to_tensors(self.args.device)
        drawn = tensors["completion_ids"]
        logits = model(input_ids=torch.cat([tensors["prompt_ids"], drawn], 1)).logits[:, -7:-1]
        logprobs = logits.float().log_softmax(-1).gather(2, drawn[..., None])[..., 0]
        self.batches.append(batch)
        self.gaps.append(float((logprobs.detach() - tensors["logprobs"]).abs().max()))
        loss = -((drawn / 160 - 1) * logprobs).mean()
        return (loss, {}) if return_outputs else loss
