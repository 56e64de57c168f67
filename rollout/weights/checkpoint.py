"""What a folder or a hub name stands for: a model's plain tensors, and perhaps an adapter on top of them."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch

from rollout.common import checks
from rollout.layers.quantization import PackedMatrix
from rollout.weights.folder import ADAPTER_CONFIG, INDEX, SINGLE, VALUE_HEAD_FILE, ModelFolder, read_json
from rollout.weights.hub import Hub, local_folder
from rollout.weights.quantized import pick_reader
from rollout.weights.quantized.reader import Parts, Quantized, find_quantized

logger = logging.getLogger("rollout")

OWN_CODE = "the checkpoint brings its own model code, which the engine cannot run"


class Checkpoint(ModelFolder):
    def __init__(self, folder: Path, adapter: Path | None = None, name: str | None = None) -> None:
        """`adapter` is a PEFT folder, whose adapter is part of the model. `name` is what the user calls the whole."""
        super().__init__(folder)
        self.adapter, self.name = adapter, name or str(folder)
        self._reader = pick_reader(self.quantization)
        self.quant_method = None if self._reader is None else self._reader.method
        self.format = None if self._reader is None else self._reader.format  # gptq, awq, fp8, nf4, fp4, int or mxfp4

    @property
    def folders(self) -> list[Path]:
        """Where a tokenizer and the like may be, in order of precedence."""
        return [self.folder] if self.adapter in (None, self.folder) else [self.adapter, self.folder]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the plain model's tensors."""
        plain, quantized = self._contents
        return {**plain, **{name: weight.shape for name, weight in quantized.items()}}

    @cached_property
    def quantized_names(self) -> frozenset[str]:
        """Those of `shapes` that are stored quantised."""
        return frozenset(self._contents[1])

    @property
    def formats(self) -> dict[str, str]:
        """As in a manifest."""
        return {name: weight.format for name, weight in self._contents[1].items() if weight.format}

    def read(self, name: str) -> torch.Tensor:
        """One of the names of `shapes`, in fp32 if it is stored quantised."""
        return self._contents[1][name].dequantize() if name in self.quantized_names else self.stored(name)

    def read_packed(self, name: str) -> PackedMatrix:
        """One of the names of `formats`, whose format `comes_packed`."""
        pack = self._contents[1][name].pack
        assert pack is not None
        return pack()

    @cached_property
    def _contents(self) -> tuple[dict[str, tuple[int, ...]], dict[str, Quantized]]:
        """The shapes of what is stored plain, and the quantised weights."""
        tensors = self._tensors  # a reference to self would make a cycle, which keeps the files open
        parts = Parts(self.headers, lambda name: tensors[name][0].get_tensor(name))
        quantized = {} if self._reader is None else find_quantized(self._reader, parts)
        if self.config.get("model_type") == "gpt2":  # quantisers turn its Conv1D layers, [in, out], into Linear ones
            quantized = {name: each.transposed() if ".c_" in name else each for name, each in quantized.items()}
        return {name: header.shape for name, header in parts.left.items()}, quantized

    @cached_property
    def normalizes(self) -> bool | None:
        """Whether sentence-transformers would give embeddings of length one; None if the folder is not for it."""
        path = self.folder / "modules.json"
        if not path.exists():
            return None
        modules = {str(each.get("type")).rpartition(".")[2]: each for each in read_json(path, list)}
        other = modules.keys() - {"Transformer", "Pooling", "Normalize"}
        if other:
            raise ValueError(f"{path} has a {min(other)} module, which is not supported")
        if "Pooling" in modules:
            pooling = read_json(self.folder / str(modules["Pooling"].get("path")) / "config.json")
            modes = {key.removeprefix("pooling_mode_") for key in pooling if "_mode_" in key and pooling[key]}
            modes = modes or {str(pooling.get("pooling_mode"))}
            if modes != {"lasttoken"}:
                raise ValueError(f"{self.folder} pools by {' and '.join(sorted(modes))}; only lasttoken is supported")
        path = self.folder / "config_sentence_transformers.json"
        if path.exists():
            settings = read_json(path)
            prompts = checks.mapping(f"prompts in {path}", settings.get("prompts") or {})
            prompt = prompts.get(str(settings.get("default_prompt_name")))
            if prompt:
                raise ValueError(
                    f"{path} puts {prompt!r:.80} before every text, which the engine does not: "
                    "remove its default_prompt_name, and put the prompt before the texts yourself"
                )
        return "Normalize" in modules

    def _paths(self) -> list[Path]:
        with suppress(ValueError):  # an index that is not read may be broken
            if self.weights_file == SINGLE and all((self.folder / name).exists() for name in self.shards(INDEX)):
                logger.warning("%s holds weights twice. As transformers does, the engine reads %s", self.folder, SINGLE)
        value_heads = [path for folder in self.folders for path in folder.glob(VALUE_HEAD_FILE)]  # LLaMA-Factory's
        return [*super()._paths(), *value_heads[:1]]


def open_checkpoint(
    hub: Hub, name: str | os.PathLike[str], *, weights: bool, revision: str | None = None
) -> Checkpoint:
    """Without `weights`, only the small files of a hub name are downloaded."""
    given = str(name)
    folder = hub.find_folder(name, weights=weights, revision=revision)
    adapter = folder if (folder / ADAPTER_CONFIG).exists() else None
    # Only a local folder's own model is the base of its adapter. For a hub name, transformers fetches the one named.
    if adapter is not None and not (local_folder(name) and (folder / "config.json").exists()):
        name, revision = _base_of(adapter)
        try:
            folder = hub.find_folder(name, weights=weights, revision=None if local_folder(name) else revision)
        except ValueError as error:
            raise ValueError(f"{adapter} holds a PEFT adapter, whose base cannot be found: {error}") from error
        if folder != adapter and (folder / ADAPTER_CONFIG).exists():
            raise ValueError(
                f"the base of the adapter in {adapter} is {name}, which has an adapter too: merge that one"
            )
    checkpoint = Checkpoint(folder, adapter, given)
    if hub.trust_remote_code and any(key.startswith("AutoModel") for key in checkpoint.config.get("auto_map") or ()):
        raise ValueError(OWN_CODE)
    if weights and not local_folder(name):  # its files may have other names than the usual ones
        if "transformers_weights" in checkpoint.config:
            hub.complete(name, folder, [checkpoint.weights_file], revision)
        hub.complete(name, folder, checkpoint.file_names(), revision)
    return checkpoint


def _base_of(adapter: Path) -> tuple[str, str | None]:
    """Its name and its revision."""
    settings = read_json(adapter / ADAPTER_CONFIG)
    name = settings.get("base_model_name_or_path")
    revision = settings.get("revision")
    if not name:
        raise ValueError(
            f"{adapter} is not a whole model: it is a PEFT adapter that names no base, "
            "so give it in lora_paths, or load it with PEFT and pass the model"
        )
    name = checks.string(f"base_model_name_or_path in {adapter / ADAPTER_CONFIG}", name)
    return name, checks.string(f"revision in {adapter / ADAPTER_CONFIG}", revision) if revision else None
