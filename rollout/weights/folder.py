"""The files of a saved model, chosen as transformers' `from_pretrained` chooses them."""

from __future__ import annotations

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from rollout.common import checks

ADAPTER_CONFIG, VALUE_HEAD_FILE = "adapter_config.json", "value_head.safetensors"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it: BF16, F8_E4M3, I32


def read_json(path: Path, kind: type = dict) -> Any:
    """An object, or a list of them."""
    try:
        values = json.loads(path.read_bytes())  # from bytes, the encoding and a byte-order mark are detected
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not readable JSON: {error}") from error
    if not isinstance(values, kind) or (isinstance(values, list) and not all(isinstance(v, dict) for v in values)):
        raise ValueError(f"{path} must hold {'a JSON object' if kind is dict else 'a list of JSON objects'}")
    return values


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def open_tensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{path} is missing or is not a whole safetensors file: {error}") from error


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    file = open_tensors(path)
    return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)


class ModelFolder:
    """A configuration and tensors as they are stored, whether the engine can run them or not."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "config.json").exists():
            raise ValueError(f"{folder} has no config.json")
        self.folder = folder
        self.config = _read_config(folder)
        self.generation_config = read_optional_json(folder / "generation_config.json")

    @cached_property
    def quantization(self) -> Any:
        older = self.folder / "quantize_config.json"
        if not self.config.get("quantization_config") and older.exists():
            return {"quant_method": "gptq", **read_json(older)}
        return self.config.get("quantization_config") or None

    @property
    def weights_file(self) -> str:
        """The name of the one file, or of the index of several."""
        named = self.config.get("transformers_weights")
        if named is None:
            return SINGLE if (self.folder / SINGLE).exists() else INDEX
        name = os.path.normpath(checks.string("transformers_weights", named))
        if name.startswith(("..", os.sep)) or not name.endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(f"transformers_weights must name safetensors or their index in {self.folder}, not {named}")
        return name

    @property
    def has_weights(self) -> bool:
        return (self.folder / self.weights_file).exists()

    def shards(self, index: str) -> list[str]:
        places = read_json(self.folder / index).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
            raise ValueError(f"{self.folder / index} has no weight_map from tensor names to file names")
        return sorted(set(places.values()))

    def file_names(self) -> list[str]:
        """Of those that hold the model's tensors."""
        name = self.weights_file
        if name == INDEX and not self.has_weights:
            raise ValueError(f"{self.folder} has neither {SINGLE} nor {INDEX}; only safetensors are read")
        return self.shards(name) if name.endswith(".json") else [name]

    @property
    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: header.shape for name, header in self.headers.items()}

    @property
    def headers(self) -> dict[str, Header]:
        return {name: header for name, (_, header) in self._tensors.items()}

    def stored(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._tensors[name][0].get_tensor(name)
        return tensor

    def stored_part(self, name: str, index: tuple[slice, ...]) -> torch.Tensor:
        """Without reading the rest."""
        part: torch.Tensor = self._tensors[name][0].get_slice(name)[index]
        return part

    def _paths(self) -> list[Path]:
        # Where there are such files, transformers reads them and not the others.
        if any(self.folder.glob("shard-*-model-*-of-*.safetensors")):
            raise ValueError(f"{self.folder} holds a checkpoint in the shards of several ranks: consolidate it first")
        return [self.folder / name for name in self.file_names()]

    @cached_property
    def _tensors(self) -> dict[str, tuple[Any, Header]]:
        """Each tensor's open file and header."""
        tensors = {}
        for path in self._paths():
            file = open_tensors(path)
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if name in tensors:
                    raise ValueError(f"{self.folder} contradicts itself: {name} is in more than one file")
                if not name.endswith("rotary_emb.inv_freq"):  # older checkpoints store what the configuration implies
                    entry = file.get_slice(name)
                    tensors[name] = file, Header(tuple(entry.get_shape()), entry.get_dtype())
        return tensors


def _read_config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = read_json(folder / "config.json")
    if "configuration_files" in config:  # one for each range of transformers' versions
        from transformers.configuration_utils import get_configuration_file

        names = checks.listing("configuration_files", config["configuration_files"])
        config = read_json(folder / get_configuration_file([*map(str, names)]))
    if config.get("model_type") == "mistral" and "layer_types" in config:  # AutoConfig's rule, for Ministral-8B
        config["model_type"] = "ministral"
        if config.get("architectures") == ["MistralModel"]:
            config["architectures"] = ["MinistralModel"]
    return config
