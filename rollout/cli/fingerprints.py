"""Digests of a model and not of its name: a folder may be moved, and a trainer may save new weights into it."""

from __future__ import annotations

import hashlib
from pathlib import Path

from rollout.api.engine import RolloutEngine
from rollout.cli.prompts import digest
from rollout.common.options import EngineOptions
from rollout.weights.checkpoint import open_checkpoint
from rollout.weights.hub import Hub

_PROCESSOR_FILES = "*processor_config.json"
# Merges and special tokens can change while the vocabulary stays.
_TOKENIZER_FILES = (
    "tokenizer*.json",
    "tokenizer.model",
    "tokenization_*.py",
    "*.tiktoken",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    _PROCESSOR_FILES,
)


def fingerprints(engine: RolloutEngine, model: str, options: EngineOptions) -> dict[str, str]:
    checkpoint = open_checkpoint(Hub.of(options), model, weights=False, revision=options.revision)
    config = {**checkpoint.config, **options.json_model_override_args}, checkpoint.generation_config
    files = [path for folder in checkpoint.folders for path in sorted(folder.glob(_PROCESSOR_FILES))]
    text, tokenizer = None, engine.tokenizer
    if tokenizer is not None:
        text = tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.eos_token_id
        files += sorted(path for pattern in _TOKENIZER_FILES for path in Path(tokenizer.name_or_path).glob(pattern))
    hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files if path.is_file()]
    return {"model": digest([engine.weights_checksum(), config, text]), "tokenizer": digest(hashes)}
