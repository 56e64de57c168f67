"""A step of TRL's GRPO on the 1.7B shape, with its own generation and with ours: python benchmarks/trl_step.py

The weights are random, so no sample ends before its 512 tokens. Each side runs in a process of its own.
"""

from __future__ import annotations

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import MODELS

from integrations.trl import use_rollout

SIDES = {
    "trl": None,
    "unpacked": {"packed": False},
    "packed": {"packed": True},
    "exact": {"packed": True, "deterministic": True},
}
CONFIG, PROMPTS, SAMPLES, PROMPT_TOKENS, NEW_TOKENS, GIB = MODELS["qwen3-1.7b"], 8, 8, 128, 512, 1 << 30


class Clock(TrainerCallback):
    """Times whole steps, and watches the device's memory, of which torch sees only its own part."""

    def __init__(self) -> None:
        self.marks: list[float] = []
        self.peak = 0
        threading.Thread(target=self._watch, daemon=True).start()

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        torch.cuda.synchronize()
        self.marks.append(time.perf_counter())

    on_step_end = on_train_begin

    def _watch(self) -> None:
        while True:
            free, total = torch.cuda.mem_get_info()
            self.peak = max(self.peak, total - free)
            time.sleep(0.05)


def numbers_as_words() -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel({str(token): token for token in range(CONFIG["vocab_size"])}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    end = str(CONFIG["eos_token_id"])
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token=end, pad_token=end, padding_side="left")


def run(side: str, steps: int) -> None:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG), dtype=torch.bfloat16)
    chance, clock = random.Random(0), Clock()
    prompts = [" ".join(str(chance.randrange(1000, 100000)) for _ in range(PROMPT_TOKENS)) for _ in range(256)]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=1 + steps,
            num_generations=SAMPLES,
            max_completion_length=NEW_TOKENS,
            per_device_train_batch_size=16,
            gradient_accumulation_steps=PROMPTS * SAMPLES // 16,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model,
            lambda completion_ids, **_: [ids[0] % 2 for ids in completion_ids],
            config,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            processing_class=numbers_as_words(),
        )
        if SIDES[side] is not None:
            use_rollout(trainer, **SIDES[side])
        trainer.add_callback(clock)
        trainer.train()
    times = [after - before for before, after in zip(clock.marks[1:], clock.marks[2:], strict=False)]
    step, logs = statistics.median(times), trainer.state.log_history[1:-1]
    each = " ".join(f"{seconds:.2f}" for seconds in times)
    print(f"{side}: {step:.2f} s a step (median of {each}), at most {clock.peak / GIB:.1f} GiB in use on the device")
    if SIDES[side] is not None:
        names = ("generate_seconds", "sync_seconds", "handover_seconds", "logprob_gap")
        generate, sync, handover, gap = (statistics.median(log[f"rollout/{name}"] for log in logs) for name in names)
        print(f"  generating {generate:.2f} s, sync {sync * 1e3:.0f} ms, handover {handover * 1e3:.0f} ms")
        print(f"  sync and handover: {(sync + handover) / step:.1%} of the step; mean logprob gap {gap:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", choices=SIDES)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    args = parser.parse_args()
    if args.side:
        run(args.side, args.steps)
    else:
        for side in SIDES:
            subprocess.run([sys.executable, __file__, "--side", side, "--steps", str(args.steps)], check=True)
