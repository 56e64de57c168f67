"""What deterministic mode cannot be combined with, and its check of the device at the start."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch

from rollout.common import details
from rollout.common.options import EngineOptions
from rollout.common.request import Prompt, PromptLogprobs, Request, Sample
from rollout.common.sampling_params import SamplingParams
from rollout.common.step import BatchLimits
from rollout.core import waiting
from rollout.core.loop import Loop
from rollout.models.blocks.mlp import GATE_UP
from rollout.models.layout import WeightLayout
from rollout.models.spec import ModelSpec
from rollout.scheduler.scheduler import Counters

_MOST_ELEMENTS = 1 << 31
_PROMPT, _DRAWN = 5, 4
_STEPS = (16, 40, 100, 200, 400, 800, 2000)  # tokens in a step; the GEMMs are tiled differently for each


def check_options(spec: ModelSpec, options: EngineOptions, backend: str, limits: BatchLimits) -> None:
    obstacles = {
        f"{spec.config.model_type} models, or any on transformers' modules": spec.decoder is None,
        "FlashInfer, which cuts its work by the batch": backend == "flashinfer",
        "more than two ranks, whose order in a sum depends on the batch": options.tp_size > 2,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ValueError(f"deterministic=True does not work with {obstacle}")
    decoder = spec.decoder
    assert decoder is not None
    vocab = decoder.vocab_size
    outline = WeightLayout(replace(spec, tower=False), torch.bfloat16, tied=True).decoder
    assert outline is not None
    # The gated GEMM never writes its gates and ups.
    widest = max(decoder.hidden_size, *(math.prod(each.shape) for each in outline.buffers if each.name != GATE_UP))
    if max(limits.tokens * widest, max(limits.rows, decoder.hidden_size) * vocab) >= _MOST_ELEMENTS:
        raise ValueError(
            "deterministic=True multiplies matrices of under 2**31 cells: lower chunked_prefill_size or "
            "max_running_requests, unless the model's head itself is larger"
        )


def check_device(loop: Loop, vocab_size: int, context: int) -> None:
    """The kernels count on a GPU's matrix instructions to round alike at every tile size, which no manual promises."""
    drawn = min(_DRAWN, context // 2)
    ids = np.arange(min(_PROMPT, context - drawn), dtype=np.int32) * 7 % vocab_size
    [first] = _run(loop, [Prompt(ids, SamplingParams(), ())], drawn)
    tokens = first.tokens()
    for size in _STEPS:
        scores = [PromptLogprobs(len(ids) - 1) for _ in range(size // len(tokens))]
        _run(loop, [Prompt(tokens, SamplingParams(), (), scores=each) for each in scores], 0)
        if any([*map(details.logprob, each.details)] != first.logprobs for each in scores):
            raise ValueError(f"deterministic=True does not work on this GPU: steps of 1 and of {size} tokens differ")
    with loop.exclusive():
        for replica in loop.replicas:
            replica.free_memory()
            replica.scheduler.counters = Counters()


def _run(loop: Loop, prompts: list[Prompt], drawn: int) -> list[Sample]:
    request = Request()
    request.samples = [Sample(request, index, prompt, drawn, seed=0) for index, prompt in enumerate(prompts)]
    waiting.wait(loop, request)
    return request.samples
