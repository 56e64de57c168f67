"""A checkpoint or a PEFT folder as a manifest and buckets, like any other source of weights."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import regex
import torch

from rollout.common import checks
from rollout.layers.lora_targets import TARGET_KEYS, ModuleSetting
from rollout.models.layout import format_names
from rollout.models.parameters import Weights
from rollout.models.spec import ModelSpec
from rollout.weights.checkpoint import Checkpoint
from rollout.weights.conversion import load_with_transformers
from rollout.weights.folder import ADAPTER_CONFIG, VALUE_HEAD_FILE, read_json, read_tensors
from rollout.weights.hub import local_folder
from rollout.weights.origin import leading_values
from weight_sync.manifest import VALUE_HEAD, Bucket, Manifest, factor_names
from weight_sync.sources.model import ModelSource
from weight_sync.sources.plain_lora import check_settings
from weight_sync.sources.survey import magnitudes

logger = logging.getLogger("rollout")

_BUCKET_BYTES = 1 << 28


class Load(NamedTuple):
    manifest: Manifest
    buckets: Callable[[], Iterator[Bucket]]

    def for_base(self, check_base: Any) -> Load:
        """Unless `check_base`, without the evidence of what the adapter was made for."""
        if checks.flag("check_base", check_base):
            return self
        adapter = {key: value for key, value in (self.manifest.adapter or {}).items() if key not in ("base", "beneath")}
        return Load(replace(self.manifest, adapter=adapter), self.buckets)


def read_checkpoint(checkpoint: Checkpoint, spec: ModelSpec, weights: Weights) -> Load:
    """`spec` is the checkpoint's own."""
    # GPTQ's packers give every layer a bias.
    idle = {name for name in checkpoint.shapes if _is_idle_bias(name, checkpoint, weights)}
    idle |= {name for name in checkpoint.shapes if name.startswith(weights.passed_over)}
    shapes = {name: shape for name, shape in checkpoint.shapes.items() if name not in idle}
    tied = spec.tied and weights.head is not None
    if tied and len(both := [name for name in weights.tie_names if name in shapes]) > 1:
        if not torch.equal(*map(checkpoint.read, both[-2:])):
            raise ValueError(
                f"{checkpoint.folder} contradicts itself: tie_word_embeddings is true, but {both[-1]} differs from "
                f"{both[-2]}. To use both, pass json_model_override_args={{'tie_word_embeddings': False}}"
            )
        del shapes[both[-1]]
    complete = weights.distinct(shapes, tied) >= weights.distinct(weights.names, tied)
    renamed = spec.decoder is None and not (complete and all(map(weights.fits, shapes, shapes.values())))
    if renamed or checkpoint.adapter is not None:
        return _converted(checkpoint, shapes, spec, weights)
    return Load(Manifest(shapes, full=True, tied=tied), partial(_buckets, shapes, checkpoint.read))


def random_weights(weights: Weights, seed: int) -> Load:
    """For load_format="dummy". Norms are ones. The values do not depend on the number of ranks."""
    names = sorted({*weights.stored_names} - {weights.head_name if weights.tied else ""})

    def buckets() -> Iterator[Bucket]:
        generator = torch.Generator(weights.device).manual_seed(seed)
        for name in names:
            values = torch.ones(weights.shape(name), dtype=weights.parameters[name].dtype, device=weights.device)
            if not name.endswith(".weight") or values.ndim > 1:
                values.normal_(0, 0.02, generator=generator)
            yield [(name, values)]

    shapes = {name: weights.shape(name) for name in names}
    return Load(Manifest(shapes, full=True, tied=weights.tied, magnitudes=dict.fromkeys(names, 1.0)), buckets)


def _is_idle_bias(name: str, checkpoint: Checkpoint, weights: Weights) -> bool:
    spare = name.endswith(".bias") and not weights.has(name) and weights.has(name.removesuffix("bias") + "weight")
    return spare and not checkpoint.read(name).any()


def _buckets(names: Iterable[str], read: Callable[[str], torch.Tensor]) -> Iterator[Bucket]:
    bucket: Bucket = []
    size = 0
    for name in names:
        bucket.append((name, read(name)))
        size += bucket[-1][1].nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


def _converted(checkpoint: Checkpoint, names: Iterable[str], spec: ModelSpec, weights: Weights) -> Load:
    """The files name or split the weights in another way than the model, or an adapter is to be merged into them."""
    value_head = {name: checkpoint.read(name) for name in names if name.startswith(f"{VALUE_HEAD}.")}
    others = [name for name in names if name not in value_head]
    if checkpoint.adapter is None:
        assert weights.hosted is not None
        class_name = type(weights.hosted.model).__name__
        others = [name for name in others if not weights.is_unused(name)]
    else:
        class_name = spec.saved_class_name  # the adapter's names are those of this class
    model = load_with_transformers(checkpoint, others, class_name, spec.config, weights.dtype)
    reading = ModelSource(model).read()
    shapes = {name: tuple(tensor.shape) for name, tensor in {**reading.tensors, **value_head}.items()}
    manifest = Manifest(shapes, full=True, tied=reading.tied)
    return Load(manifest, lambda: chain(reading.buckets(), [list(value_head.items())]))


def read_live_adapter(name: str, source: ModelSource) -> Load:
    """Of the weights beneath it, only enough to recognise them."""
    reading = source.read(name)
    whole = reading.manifest()
    factors = whole.adapter_names
    shapes = {key: shape for key, shape in whole.shapes.items() if key in factors}
    adapter = dict(whole.adapter or {})
    # Shards are gathered whole, so of those only the first and the last matrix that the adapter changes.
    first, last = (f"{choose(adapter['scales'])}.weight" for choose in (min, max))
    at_hand = {key for key, each in reading.tensors.items() if isinstance(each, torch.Tensor)}
    compared = [key for key in reading.tensors if key not in factors and (key in at_hand or key in (first, last))]
    adapter["beneath"] = {key: leading_values(each) for bucket in reading.buckets(compared) for key, each in bucket}
    adapter["rounding"] = torch.finfo(reading.dtype).eps
    return Load(Manifest(shapes, full=False, config=whole.config, adapter=adapter), lambda: reading.buckets(shapes))


def read_adapter_folder(name: str, folder: Path) -> Load:
    if not (folder / ADAPTER_CONFIG).exists():
        raise ValueError(f"{folder} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter")
    settings = read_json(folder / ADAPTER_CONFIG)
    check_settings(settings)  # first, because other methods save other files
    if (folder / VALUE_HEAD_FILE).exists():
        raise ValueError(f"{folder} has a {VALUE_HEAD_FILE}, which a resident adapter cannot have")
    tensors = read_tensors(folder / "adapter_model.safetensors")
    load = read_adapter(name, settings, tensors)
    if not any(tensor.any() for key, tensor in tensors.items() if ".lora_B." in key):
        logger.warning("The adapter in %s changes nothing: its B is zero, as before any training", folder)
    return load


def read_adapter(name: str, settings: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> Load:
    """From what PEFT saves: its configuration, and its tensors under their names."""
    check_settings(settings)
    parsed = {key: _parse_factor_name(key) for key in tensors}
    stabilized = checks.flag("the adapter's use_rslora", settings.get("use_rslora") or False)
    ranks = ModuleSetting(settings, "r", "rank_pattern")
    alphas = ModuleSetting(settings, "lora_alpha", "alpha_pattern")
    factors, scales = {}, {}
    for key, tensor in tensors.items():
        module, is_b, _ = parsed[key]
        rank = ranks.of(module)
        if tensor.ndim != 2 or tensor.shape[is_b] != rank:
            raise ValueError(f"{key} has shape {tuple(tensor.shape)}, but the adapter's settings give it rank {rank:g}")
        own = factor_names(module)[is_b]
        if own in factors:
            raise ValueError(f"the adapter holds {own} twice")
        factors[own] = tensor
        scales[module] = alphas.of(module) / (math.sqrt(rank) if stabilized else rank)
    owners = {owner for *_, owner in parsed.values() if owner is not None}
    if len(owners) > 1:
        raise ValueError(f"the tensors are those of several adapters: {format_names(owners)}")
    sizes = magnitudes(factors)  # which also refuses what is not a finite float
    if not scales:
        raise ValueError("the adapter holds no tensors")
    if not any(sizes.values()):  # even a new adapter has one factor that is not
        raise ValueError("all the adapter's tensors are zero, so it would change nothing")
    if not any(scales.values()):
        raise ValueError("the adapter's alpha_pattern gives every module an alpha of 0, so it would change nothing")
    shapes = {key: tuple(tensor.shape) for key, tensor in factors.items()}
    targets = {key: [*value] if isinstance(value := settings.get(key), set) else value for key in TARGET_KEYS}
    adapter = {"name": name, "scales": scales, "target_settings": targets, "base": _named_base(settings)}
    return Load(Manifest(shapes, full=False, adapter=adapter), partial(_buckets, factors, factors.__getitem__))


def _parse_factor_name(key: str) -> tuple[str, bool, str | None]:
    """Its module, whether it is B, and the adapter's name if it has kept that."""
    match = regex.fullmatch(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.([^.]+))?\.weight", key)
    if match is None:
        raise ValueError(f"the adapter holds {key:.200}, which is not LoRA's A or B of a linear layer")
    return match[1], match[2] == "B", match[3]


def _named_base(settings: Mapping[str, Any]) -> dict[str, str]:
    """A folder by its whole path, because the engine may be in another process."""
    name = str(settings.get("base_model_name_or_path") or "")
    folder = local_folder(name)
    return {"name": name if folder is None else str(folder.resolve()), "revision": str(settings.get("revision") or "")}
