"""A checkpoint in a folder, as named tensors."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from rollout import checks
from rollout.models.gptq import read_quantization


def read_json(path: Path, kind: type = dict) -> Any:
    """An object, or a list of them."""
    try:
        values = json.loads(path.read_bytes())  # from bytes, the encoding and a byte-order mark are detected
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is not readable JSON: {error}") from error
    if not isinstance(values, kind) or (isinstance(values, list) and not all(isinstance(v, dict) for v in values)):
        raise ValueError(f"{path} must hold {'a JSON object' if kind is dict else 'a list of JSON objects'}")
    return values


def open_tensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{path} is missing or is not a whole safetensors file: {error}") from error


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / "config.json").exists():
            adapter = (folder / "adapter_config.json").exists()
            hint = (
                ": it is a PEFT adapter, so give it in lora_paths, or load it with PEFT and pass the model"
                if adapter
                else ""
            )
            raise ValueError(f"{folder} has no config.json{hint}")
        self.config = read_json(folder / "config.json")
        generation = folder / "generation_config.json"
        self.generation_config = read_json(generation) if generation.exists() else {}
        quantization = self.config.get("quantization_config")
        if not quantization and (older := folder / "quantize_config.json").exists():
            quantization = {"quant_method": "gptq", **read_json(older)}
        self._gptq = read_quantization(quantization)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the plain model's tensors."""
        stored = {name: shape for name, (_, shape) in self._tensors.items()}
        return stored if self._gptq is None else self._gptq.shapes(stored)

    def read(self, name: str) -> torch.Tensor:
        return self._stored(name) if self._gptq is None else self._gptq.read(name, self._stored)

    @cached_property
    def normalizes(self) -> bool | None:
        """Whether sentence-transformers would give embeddings of length one; None if the folder is not for it."""
        if not (path := self.folder / "modules.json").exists():
            return None
        modules = {str(each.get("type")).rpartition(".")[2]: each for each in read_json(path, list)}
        if other := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise ValueError(f"{path} has a {min(other)} module, which is not supported")
        if "Pooling" in modules:
            pooling = read_json(self.folder / str(modules["Pooling"].get("path")) / "config.json")
            modes = {key.removeprefix("pooling_mode_") for key in pooling if "_mode_" in key and pooling[key]}
            if (modes := modes or {str(pooling.get("pooling_mode"))}) != {"lasttoken"}:
                raise ValueError(f"{self.folder} pools by {' and '.join(sorted(modes))}; only lasttoken is supported")
        if (path := self.folder / "config_sentence_transformers.json").exists():
            settings = read_json(path)
            prompts = checks.mapping(f"prompts in {path}", settings.get("prompts") or {})
            if prompt := prompts.get(str(settings.get("default_prompt_name"))):
                raise ValueError(
                    f"{path} puts {prompt!r:.80} before every text, which the engine does not: "
                    "remove its default_prompt_name, and put the prompt before the texts yourself"
                )
        return "Normalize" in modules

    def _stored(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._tensors[name][0].get_tensor(name)
        return tensor

    @cached_property
    def _tensors(self) -> dict[str, tuple[Any, tuple[int, ...]]]:
        """Each tensor's open file and shape."""
        tensors = {}
        for path in (*self._files(), *self.folder.glob("value_head.safetensors")):  # LLaMA-Factory keeps that apart
            file = open_tensors(path)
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
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
            raise ValueError(f"{index} has no weight_map from tensor names to file names")
        return [self.folder / name for name in sorted(set(places.values()))]
