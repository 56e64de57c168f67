"""The tokenizer that is saved in a folder, and how it compares with another."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollout.text.tokenizer import load_tokenizer
from rollout.weights.folder import read_optional_json

_FILES = (
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.tiktoken",
    "tekken.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "processor_config.json",
)
_PROBE = "The cat's 12345 answers,  naïve 日本:\n\n\tEND."


class SavedTokenizers:
    """Reads folders for one model. Loading takes a second or so, and a trainer's checkpoints have the same files."""

    def __init__(self, multimodal: bool, trust_remote_code: bool) -> None:
        self._multimodal, self._trust_remote_code = multimodal, trust_remote_code
        self._loaded: dict[str, Any] = {}

    def first(self, folders: Sequence[Path]) -> tuple[Path, Any] | None:
        """The first of the folders that holds a tokenizer, and that tokenizer."""
        for folder in folders:
            key = files_digest([folder])
            if key not in self._loaded:
                self._loaded[key] = self._load(folder)
            if self._loaded[key] is not None:
                return folder, self._loaded[key]
        return None

    def _load(self, folder: Path) -> Any | None:
        tokenizer = load_tokenizer(folder, self._trust_remote_code)
        # A processor prefers these files to its tokenizer's template. For a text model, transformers never reads them.
        if tokenizer is not None and (self._multimodal or tokenizer.chat_template is None):
            for name in ("chat_template.json", "processor_config.json"):
                template = read_optional_json(folder / name).get("chat_template")
                tokenizer.chat_template = template or tokenizer.chat_template
        return tokenizer


def files_digest(folders: Sequence[Path]) -> str:
    """Equal for folders that have the same files for a tokenizer."""
    digest = hashlib.sha256()
    for path in (path for folder in folders for pattern in _FILES for path in sorted(folder.glob(pattern))):
        try:
            digest.update(path.name.encode() + path.read_bytes() if path.is_file() else b"")
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error}") from error
    return digest.hexdigest()


def vocabulary_difference(ours: Any, theirs: Any) -> str | None:
    """A token of theirs that we lack, or know by another id. We may have more."""
    known = ours.get_vocab()
    other = [(index, token) for token, index in theirs.get_vocab().items() if known.get(token) != index]
    return "the token {1!r}, of id {0}".format(*min(other)) if other else None


def usage_difference(ours: Any, theirs: Any) -> str | None:
    """What would make other prompts, or end samples elsewhere, with the same vocabulary."""
    if ours(_PROBE)["input_ids"] != theirs(_PROBE)["input_ids"]:
        return "how a text is encoded"
    if theirs.chat_template not in (None, ours.chat_template):
        return "the chat template"
    return None if ours.eos_token_id == theirs.eos_token_id else "the EOS token"
