"""A checkpoint in a folder or on the hub, read as a manifest and buckets like any other source of weights."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from rollout.models.weights import EMBEDDING, HEAD
from weight_sync.manifest import Bucket, Manifest

_BUCKET_BYTES = 1 << 28


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())  # from bytes, the encoding and a byte-order mark are detected
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is not readable JSON: {error}") from error
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return values


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / "config.json").exists():
            adapter = (folder / "adapter_config.json").exists()
            hint = ": it is a PEFT adapter, so load it with PEFT and pass the model" if adapter else ""
            raise ValueError(f"{folder} has no config.json{hint}")
        self.config = _read_json(folder / "config.json")
        generation = folder / "generation_config.json"
        self.generation_config = _read_json(generation) if generation.exists() else {}

    def manifest(self, tied: bool) -> Manifest:
        """`tied` is what the configuration says."""
        shapes = {name: shape for name, (_, shape) in self._tensors.items()}
        if tied and HEAD in shapes and EMBEDDING in shapes and not torch.equal(self._read(HEAD), self._read(EMBEDDING)):
            raise ValueError(
                f"{self.folder} contradicts itself: tie_word_embeddings is true, but {HEAD} differs from {EMBEDDING}. "
                "To use both, pass json_model_override_args={'tie_word_embeddings': False}"
            )
        return Manifest(shapes, full=True, tied=tied)

    def buckets(self) -> Iterator[Bucket]:
        bucket: Bucket = []
        size = 0
        for name in self._tensors:
            bucket.append((name, self._read(name)))
            size += bucket[-1][1].nbytes
            if size >= _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket

    def _read(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._tensors[name][0].get_tensor(name)
        return tensor

    @cached_property
    def _tensors(self) -> dict[str, tuple[Any, tuple[int, ...]]]:
        """Each tensor's open file and shape."""
        tensors = {}
        for path in self._files():
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise ValueError(f"{path} is missing or is not a whole safetensors file: {error}") from error
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if name in tensors:
                    raise ValueError(f"{self.folder} contradicts itself: {name} is in more than one file")
                if not name.endswith("rotary_emb.inv_freq"):  # older checkpoints store what the configuration implies
                    tensors[name] = file, tuple(file.get_slice(name).get_shape())
        return tensors

    def _files(self) -> list[Path]:
        single, index = self.folder / "model.safetensors", self.folder / "model.safetensors.index.json"
        if single.exists():  # transformers prefers it too
            return [single]
        if not index.exists():
            raise ValueError(f"{self.folder} has neither {single.name} nor {index.name}; only safetensors are read")
        places = _read_json(index).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
            raise ValueError(f"{index} has no weight_map from tensor names to file names")
        return [self.folder / name for name in sorted(set(places.values()))]
