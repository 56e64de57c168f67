"""The checks of `rollout doctor`. Each returns whether it passed, and what it measured."""

from __future__ import annotations

import random
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout.api.engine import RolloutEngine
from rollout.memory import gib
from rollout.results import Rollouts
from weight_sync import WeightSync

_SMALL_MODEL = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,  # the least that FlashInfer takes
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # large enough that a mistake moves the logprobs
    "bos_token_id": None,
    "eos_token_id": None,
}
# Few rows, because a start compiles kernels and captures graphs for each batch size.
_LIMITS = {"context_length": 256, "max_running_requests": 32, "chunked_prefill_size": 128}
_PROMPT_LENGTHS = (3, 17, 64, 150)  # the last spans several pages and two chunks


class Checkup:
    """Holds transformers' model as the reference, and an engine in float32."""

    _model: Any
    _engine: RolloutEngine

    def __init__(self, folder: Path | None, device: torch.device, backend: str) -> None:
        self._folder, self._device, self._backend = folder, device, backend
        # Rounding grows with depth, and with the outliers that trained weights have.
        self._limit = 1e-4 if folder is None else 1e-3

    def __enter__(self) -> Checkup:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def start(self) -> tuple[bool, str]:
        began = time.monotonic()
        # FlashInfer has no float32, and so takes part in the last check only.
        replaced = self._backend == "flashinfer" and self._device.type == "cuda"
        self._open(torch.float32, "auto" if replaced else self._backend)
        backend = self._engine.stats()["attention_backend"]
        return True, f"{time.monotonic() - began:.1f} s, in float32 with {backend} attention"

    def parity(self) -> tuple[bool, str]:
        return self._compare(self._sample())

    def release(self) -> tuple[bool, str]:
        engine = self._engine
        self._sample()
        held = sum(engine.stats()["bytes"].values())
        freed = engine.release_memory_occupation()
        left = sum(engine.stats()["bytes"].values())
        engine.resume_memory_occupation()
        matches, figures = self._compare(self._sample())
        return matches and 0 < freed == held and not left, f"freed {gib(freed)} of {gib(held)}; resumed, {figures}"

    def sync(self) -> tuple[bool, str]:
        engine = self._engine
        engine.resume_memory_occupation()  # the last check may have failed half way
        before = self._sample()  # fills the prefix cache with keys and values that are about to be stale
        _disturb(self._model)
        moved = float(_gaps(self._model, before).max())
        with WeightSync(self._model, engine) as sync:
            sync.push()
        cached = engine.stats()["cached_tokens"]
        matches, figures = self._compare(self._sample())
        stale = engine.stats()["cached_tokens"] - cached
        passed = matches and not stale and moved > 100 * self._limit
        return passed, f"new weights move logprobs by {moved:.2f}; pushed, {figures}; {stale} stale tokens reused"

    def half(self, dtype: torch.dtype) -> tuple[bool, str]:
        """16 bits have no fixed limit: the engine must be about as close to float32 as transformers itself is."""
        self._close()
        self._open(dtype, self._backend)
        batch = self._sample(n=6, tokens=96)
        backend = self._engine.stats()["attention_backend"]
        self._engine.shutdown()
        rounded = _logprobs(self._model, batch)
        exact = _logprobs(_cast(self._model, torch.float32), batch)
        ours = (exact - _flat(batch)).abs()
        theirs = float((exact - rounded).abs().mean())
        mean, worst = float(ours.mean()), float(ours.max())
        # A trained model has rare tokens that are far off in any 16-bit arithmetic.
        passed = mean <= 1.2 * theirs and (self._folder is not None or worst <= 15 * theirs)
        figures = f"mean gap to float32 {mean:.4f}, transformers' own {theirs:.4f} (limit 1.2 times that)"
        return passed, f"{figures}, largest {worst:.3f}, with {backend} attention"

    def _open(self, dtype: torch.dtype, backend: str) -> None:
        options = {"device": self._device, "dtype": dtype, "attention_backend": backend, **_LIMITS}
        if self._folder is None:
            self._model = _cast(_small_model(), dtype).to(self._device)
            self._engine = RolloutEngine(self._model, skip_tokenizer_init=True, **options)
        else:  # the engine first, which says best why a checkpoint will not do
            self._engine = RolloutEngine(self._folder, skip_tokenizer_init=True, **options)
            self._model = AutoModelForCausalLM.from_pretrained(self._folder, dtype=dtype).to(self._device)

    def _close(self) -> None:
        self._model = None
        if hasattr(self, "_engine"):
            self._engine.shutdown()

    def _sample(self, n: int = 2, tokens: int = 24) -> Rollouts:
        """Always for the same prompts."""
        generator, vocab = random.Random(0), self._engine.stats()["vocab_size"]
        prompts = [[generator.randrange(vocab) for _ in range(length)] for length in _PROMPT_LENGTHS]
        return self._engine.rollout(prompts, n=n, max_new_tokens=tokens, ignore_eos=True, seed=0)

    def _compare(self, batch: Rollouts) -> tuple[bool, str]:
        gap = float(_gaps(self._model, batch).max())
        return gap <= self._limit, f"largest logprob gap to transformers {gap:.1e} (limit {self._limit:.0e})"


@torch.no_grad()
def _small_model() -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **_SMALL_MODEL))
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start as ones, which would hide a mix-up
                parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def _cast(model: Any, dtype: torch.dtype) -> Any:
    for parameter in model.parameters():  # not .to(dtype), which would round RoPE's frequencies too
        parameter.data = parameter.data.to(dtype)
    return model


@torch.no_grad()
def _disturb(model: Any) -> None:
    """Changes every tensor, so that one that a push leaves out shows."""
    generator = torch.Generator(model.device).manual_seed(1)
    for parameter in model.parameters():
        parameter *= torch.empty_like(parameter).uniform_(0.8, 1.2, generator=generator)


@torch.no_grad()
def _logprobs(model: Any, batch: Rollouts) -> torch.Tensor:
    """Transformers' logprob of every sampled token, flat and on the CPU."""
    rows = []
    for prompt, completion in zip(batch.prompt_ids, batch.completion_ids, strict=True):
        ids = torch.tensor([*prompt, *completion], device=model.device)
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1].float()
        rows.append(logits.log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0].cpu())
    return torch.cat(rows)


def _flat(batch: Rollouts) -> torch.Tensor:
    return torch.tensor([logprob for row in batch.logprobs for logprob in row])


def _gaps(model: Any, batch: Rollouts) -> torch.Tensor:
    return (_logprobs(model, batch) - _flat(batch)).abs()
