"""LoRA fine-tuning in LLaMA-Factory with samples at each evaluation, then a chat with the adapter.

python examples/llamafactory_sft.py [key=value ...]
"""

import json
import sys
import tempfile
from pathlib import Path

from llamafactory.train.tuner import run_exp
from omegaconf import OmegaConf
from transformers import AutoModelForCausalLM, AutoTokenizer

from integrations.hf_trainer import RolloutCallback
from integrations.llamafactory import ChatModel

MODEL = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "template": "smollm2"}
SYSTEM = "Be brief."
ANSWERS = {f"What is {a}+{b}?": str(a + b) for a in range(1, 10) for b in range(1, 10)}
HELD_OUT = list(ANSWERS)[::21]


def exact(prompts, completions):
    right = [text == ANSWERS[prompt[-1]["content"]] for prompt, text in zip(prompts, completions, strict=True)]
    return {"exact": sum(right) / len(right)}


def write_datasets(folder):
    splits = {"train": [question for question in ANSWERS if question not in HELD_OUT], "held_out": HELD_OUT}
    for name, questions in splits.items():
        rows = [{"instruction": question, "input": "", "output": ANSWERS[question]} for question in questions]
        (folder / f"{name}.json").write_text(json.dumps(rows))
    (folder / "dataset_info.json").write_text(json.dumps({name: {"file_name": f"{name}.json"} for name in splits}))


def in_float32(name, folder):
    """LLaMA-Factory trains in the checkpoint's dtype, and most CPUs are very slow in 16 bits."""
    AutoModelForCausalLM.from_pretrained(name, dtype="float32").save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)


def main(folder):
    write_datasets(folder)
    adapter = str(folder / "adapter")
    args = {
        **MODEL,
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "output_dir": adapter,
        "dataset_dir": str(folder),
        "dataset": "train",
        "eval_dataset": "held_out",
        "default_system": SYSTEM,
        "max_steps": 8,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "logging_steps": 4,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "report_to": "none",
        **OmegaConf.to_container(OmegaConf.from_cli(sys.argv[1:])),
    }
    args["model_name_or_path"] = in_float32(args["model_name_or_path"], folder / "base")
    prompts = [[{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}] for text in HELD_OUT]
    sampling = {"max_new_tokens": 8, "temperature": 0}
    run_exp(args, callbacks=[RolloutCallback(eval_prompts=prompts, eval_sampling=sampling, eval_metric=exact)])

    with ChatModel({**{name: args[name] for name in MODEL}, "adapter_name_or_path": adapter}) as model:
        (reply,) = model.chat([{"role": "user", "content": HELD_OUT[0]}], SYSTEM, do_sample=False, max_new_tokens=8)
        print(f"{HELD_OUT[0]} -> {reply.response_text!r}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
