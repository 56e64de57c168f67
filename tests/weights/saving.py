"""Models and adapters as users save them, in folders and in the hub's cache."""

import copy
import hashlib
import json

import huggingface_hub
import peft
import torch
from support import random_prompts, reference_logprobs

PROMPT, COMPLETION = random_prompts(30, 12, vocab=256)


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def adapted(base, seed=1, **options):
    """A copy, under an adapter of which every part clearly changes it."""
    config = peft.LoraConfig(**{"target_modules": ["q_proj", "down_proj"], **options})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = peft.get_peft_model(copy.deepcopy(base), config).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def gap(engine, model, lora_path=None):
    [logprobs] = engine.logprobs([PROMPT], [COMPLETION], lora_path=lora_path)
    return (torch.tensor(logprobs) - reference_logprobs(model, PROMPT, COMPLETION)).abs().max()


class HubCache:
    """An empty cache, which the hub's own client reads offline."""

    def __init__(self, folder, monkeypatch):
        self._folder = folder
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def add(self, name, *parts, revision="main"):
        repository = self._folder / f"models--{name.replace('/', '--')}"
        commit = hashlib.sha1(revision.encode()).hexdigest()
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        return save(repository / "snapshots" / commit, *parts)
