"""Scores and embeddings with the lengths of their prompts, as SGLang's and OpenAI's routes report them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from rollout.api.engine import RolloutEngine
from rollout.api.intake import blame
from rollout.common import checks
from rollout.common.modalities import as_arguments, media_of
from rollout.server.service import Service
from rollout.server.threads import off_loop
from rollout.text.media.sources import by_prompt
from rollout.text.parts import may_hold_media

Task = Literal["score", "encode"]

_FEW_PROMPTS = 8


async def pool(
    service: Service, task: Task, prompts: list[Any], dimensions: Any = None, **options: Any
) -> tuple[list[list[float]], list[int]]:
    """A list of values for each prompt, and its count of tokens."""
    engine = service.engine
    if dimensions is not None:
        if task != "encode":
            raise ValueError("dimensions applies to embeddings, and not to scores")
        checks.integer("dimensions", dimensions, 1)
    samples = await off_loop(service.measure, len(prompts), [{"pooled": True, "lora_path": options.get("lora_path")}])
    method = engine.async_score if task == "score" else engine.async_encode
    with service.admit(samples):
        has_media = await off_loop(may_hold_media, prompts, options)
        # Items that share a query are many times the size of their body.
        ids = await off_loop(_tokenize, engine, prompts, options, large=has_media or len(prompts) > _FEW_PROMPTS)
        values = await method(prompts if has_media else ids, **options)
    rows = [row if isinstance(row, list) else [row] for row in values]
    if dimensions is not None:
        rows = await off_loop(lambda: [_shortened(row, dimensions) for row in rows], large=len(rows) > _FEW_PROMPTS)
    return rows, [*map(len, ids)]


def _tokenize(engine: RolloutEngine, prompts: list[Any], options: Mapping[str, Any]) -> list[list[int]]:
    media = by_prompt(media_of(options), len(prompts))
    ids = []
    for index, prompt in enumerate(prompts):
        is_chat = isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping)
        template_options = {"add_generation_prompt": False} if is_chat else None
        with blame(index):
            ids.append(engine.tokenize(prompt, chat_template_kwargs=template_options, **as_arguments(media[index])))
    return ids


def _shortened(row: list[float], dimensions: int) -> list[float]:
    """A vector of length one stays so."""
    if dimensions > len(row):
        raise ValueError(f"dimensions is {dimensions}, but the model's embeddings have only {len(row)}")
    kept = np.array(row[:dimensions])
    if abs(np.linalg.norm(row) - 1) < 1e-6:
        kept /= max(float(np.linalg.norm(kept)), 1e-12)
    return list(kept.tolist())
