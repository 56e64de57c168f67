"""From the name of a model to a folder on this machine."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt"]
_WEIGHTS = ["model*.safetensors", "adapter_model.safetensors", "value_head.safetensors"]


@dataclass(frozen=True)
class Hub:
    cache_dir: str | None
    modelscope: bool
    code: bool = False  # whether a tokenizer may bring its own

    def find_folder(self, name: str | os.PathLike[str], *, weights: bool, revision: str | None = None) -> Path:
        """A local folder as it is; a hub name after downloading it."""
        path, name = Path(os.path.expanduser(name)), str(name)  # noqa: PTH111 (pathlib's raises for an unknown user)
        if os.path.isdir(path):  # noqa: PTH112 (and this for a name that is too long)
            if revision is not None:
                raise ValueError(f"revision applies to a hub name, but {name!r} is a folder")
            return path
        if path.is_absolute() or os.path.exists(path) or name.startswith((".", "~")):  # noqa: PTH110
            raise ValueError(f"{name!r} is not a folder")
        patterns = [*_SMALL_FILES, *_WEIGHTS * weights, *["*.py"] * self.code]
        download = huggingface_hub.snapshot_download
        if self.modelscope:
            try:
                from modelscope import snapshot_download as download  # type: ignore[no-redef]
            except ImportError as error:
                raise ValueError("use_modelscope needs ModelScope's package: pip install modelscope") from error
        try:
            return Path(download(name, revision=revision, cache_dir=self.cache_dir, allow_patterns=patterns))
        except Exception as error:  # a hub's client raises its HTTP library's errors as well as its own
            hub = "ModelScope" if self.modelscope else "the hub"
            raise ValueError(f"{name!r} is not a folder, and could not be fetched from {hub}: {error}") from error
