"""Finds an engine's tokenizer and, for a model that sees images, its processor."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

import transformers

from rollout.config import EngineOptions
from rollout.models.checkpoint import read_json
from rollout.models.spec import ModelSpec
from rollout.text.tokenizer import Tokenizer, load_tokenizer
from rollout.text.vision import Vision


def open_text(
    given: Any, origin: str, spec: ModelSpec, options: EngineOptions
) -> tuple[Tokenizer | None, Vision | None]:
    """`given` is a tokenizer, a processor, a name or None. `origin` is the model's name, if it has one."""
    choices = {"tokenizer": given is not None, "tokenizer_path": options.tokenizer_path is not None}
    choices["skip_tokenizer_init"] = options.skip_tokenizer_init
    if sum(choices.values()) > 1:
        raise ValueError(f"{' and '.join(name for name, chosen in choices.items() if chosen)} cannot be combined")
    named = given if isinstance(given, str | os.PathLike) else options.tokenizer_path
    processor = given if hasattr(given, "image_processor") else None
    inner, template = None, getattr(processor, "chat_template", None)
    if given is not None and named is None:
        inner = given if processor is None else processor.tokenizer
        if not hasattr(inner, "added_tokens_decoder"):
            raise ValueError(f"tokenizer must be a transformers tokenizer or processor, not a {type(given).__name__}")
    elif not options.skip_tokenizer_init and (folder := _find(named, origin, options)) is not None:
        inner = load_tokenizer(folder, options.trust_remote_code)
        if inner is not None and (folder / "chat_template.json").exists():  # a processor's, which it prefers
            inner.chat_template = read_json(folder / "chat_template.json").get("chat_template", inner.chat_template)
    if inner is None and named is not None:
        raise ValueError(f"{str(named)!r} holds no tokenizer")
    if inner is not None and template not in (None, inner.chat_template):
        inner = copy.copy(inner)  # the trainer's stays as it is
        inner.chat_template = template

    def load_processor() -> Any:
        if processor is not None:
            return processor
        if (folder := _find(named, origin, options)) is None:
            raise ValueError("the model has no folder; pass the processor as tokenizer=")
        # Qwen's tokens follow from the grid, and its whole processor would need libraries for video.
        by_grid = spec.decoder is not None and spec.decoder.rope_axes is not None
        loader = transformers.AutoImageProcessor if by_grid else transformers.AutoProcessor
        return loader.from_pretrained(folder, trust_remote_code=options.trust_remote_code)

    vision = Vision(spec.config, load_processor, options.image_reader) if spec.sees_images else None
    return None if inner is None else Tokenizer(inner, takes_parts=spec.sees_images), vision


def _find(named: Any, origin: str, options: EngineOptions) -> Path | None:
    try:
        return options.hub.find_folder(named or origin, weights=False) if named is not None or origin else None
    except ValueError:
        # A live model may have outlived its folder. It still takes token ids, and says so when it is given text.
        if named is not None:
            raise
        return None
