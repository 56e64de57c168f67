"""From the name of a model to a folder on this machine."""

from __future__ import annotations

import glob
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from rollout.common.options import EngineOptions

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt"]
_WEIGHTS = ["model*.safetensors", "adapter_model.safetensors", "value_head.safetensors"]


@dataclass(frozen=True)
class Hub:
    cache_dir: str | None
    modelscope: bool
    trust_remote_code: bool = False  # whether a tokenizer may bring its own code

    @classmethod
    def of(cls, options: EngineOptions) -> Hub:
        return cls(options.download_dir, options.use_modelscope, options.trust_remote_code)

    def find_folder(self, name: str | os.PathLike[str], *, weights: bool, revision: str | None = None) -> Path:
        """A local folder as it is; a hub name after downloading it."""
        name = str(name)
        folder = local_folder(name)
        if folder is not None:
            if revision is not None:
                raise ValueError(f"revision applies to a hub name, but {name!r} is a folder")
            return folder
        if os.path.exists(name) or name.startswith((os.sep, ".", "~")):  # noqa: PTH110 (pathlib's may raise)
            raise ValueError(f"{name!r} is not a folder")
        patterns = _SMALL_FILES + _WEIGHTS if weights else _SMALL_FILES
        code = ["*.py"] if self.trust_remote_code else []
        return self._download(name, patterns + code, revision)

    def complete(self, name: str | os.PathLike[str], folder: Path, files: list[str], revision: str | None) -> None:
        """Download those of a hub name's files that its folder lacks."""
        lacking = [glob.escape(file) for file in files if not (folder / file).exists()]
        if lacking:
            self._download(str(name), lacking, revision)

    def local_copies(self, name: str, revision: str | None = None) -> list[Path]:
        """The folder of this name, or the revisions of a hub name that are on this machine. Nothing is downloaded."""
        folder = local_folder(name)
        if folder is not None:
            return [folder]
        copies: list[Path] = []
        for cache in dict.fromkeys(filter(None, (self.cache_dir, huggingface_hub.constants.HF_HUB_CACHE))):
            with suppress(ValueError, OSError):  # it is no hub name
                if revision is None:
                    copies += sorted(Path(cache, f"models--{name.replace('/', '--')}", "snapshots").iterdir())
                else:
                    config = huggingface_hub.try_to_load_from_cache(name, "config.json", cache, revision)
                    copies += [Path(config).parent] if isinstance(config, str) else []
        return copies

    def _download(self, name: str, patterns: list[str], revision: str | None) -> Path:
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


def local_folder(name: str | os.PathLike[str]) -> Path | None:
    path = os.path.expanduser(name)  # noqa: PTH111 (pathlib's raises for an unknown user)
    return Path(path) if os.path.isdir(path) else None  # noqa: PTH112 (and this for a name that is too long)
