"""Servers for tests: real ones, in other processes, on two small checkpoints."""

import copy
import math
import os
import time
from pathlib import Path
from typing import NamedTuple

import torch
from support import tiny_model
from tiny_tokenizers import EOS, byte_level

from rollout import RolloutClient

TESTS = str(Path(__file__).parent)
ENGINE_OPTIONS = {"page_size": 16, "max_running_requests": 64, "chunked_prefill_size": 256, "random_seed": 0}
PROCESSORS = {"dictate": "serving:dictate", "dawdle": "serving:dawdle"}


class Saved(NamedTuple):
    model: torch.nn.Module
    folder: str


def save_tiny_model(folder, seed):
    model = tiny_model(seed=seed, eos_token_id=EOS)
    model.save_pretrained(folder)
    byte_level().save_pretrained(folder)
    return Saved(model, str(folder))


def with_adapter(model, seed=0, targets=("q_proj", "v_proj", "down_proj"), rank=4):
    """A copy, under a LoRA adapter that clearly changes it."""
    from peft import LoraConfig, get_peft_model

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        settings = LoraConfig(r=rank, lora_alpha=8, target_modules=list(targets), init_lora_weights=False)
        return get_peft_model(copy.deepcopy(model), settings).eval()


def launch(folder, monkeypatch, **options):
    """It can import this file's processors, and never asks a hub for anything. It has a key only if given one."""
    options.setdefault("allow_no_api_key", "api_key" not in options)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", TESTS, prepend=os.pathsep)
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        return RolloutClient.launch(folder, **{**ENGINE_OPTIONS, "logit_processors": PROCESSORS, **options})


def reset(engine, saved):
    """An engine or a client, from whatever state a test left it in, to ready on these weights at version 0."""
    engine.pause_generation("abort")
    engine.resume_memory_occupation()
    engine.update_weights_from_disk(saved.folder, weight_version=0)
    engine.load_state_dict({"random_seed": 0, "calls": 0})  # or a test would draw EOS in one run of many
    engine.continue_generation()


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not come about in time"
        time.sleep(0.005)
    return value


def dictate(logits, rows):
    """The model says custom_params["ids"], then EOS."""
    forced = torch.full_like(logits, -math.inf)
    forced[range(len(rows)), [[*row["ids"], EOS][len(row["output_ids"])] for row in rows]] = 0
    return forced


def dawdle(logits, rows):
    """Keeps a sample running for long enough to do something to it."""
    time.sleep(rows[0].get("seconds", 0.01))
    return logits
