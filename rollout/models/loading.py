"""A checkpoint or a PEFT folder as a manifest and buckets, like any other source of weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import regex
import torch
import transformers

from rollout import checks
from rollout.models.checkpoint import Checkpoint, open_tensors, read_json
from rollout.models.spec import ModelSpec
from rollout.models.weights import Weights, some
from weight_sync.manifest import Bucket, Manifest, factor_names
from weight_sync.plain_lora import check_settings
from weight_sync.sources import ModelSource
from weight_sync.survey import magnitudes

_BUCKET_BYTES = 1 << 28
_COMPARED = 16  # values of each tensor


class Load(NamedTuple):
    manifest: Manifest
    buckets: Callable[[], Iterator[Bucket]]


def read_checkpoint(checkpoint: Checkpoint, spec: ModelSpec, weights: Weights) -> Load:
    """`spec` is the checkpoint's own."""
    # GPTQ's packers give every layer a bias.
    idle = {name for name in checkpoint.shapes if _is_idle_bias(name, checkpoint, weights)}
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
    if spec.decoder is None and not (complete and all(map(weights.fits, shapes, shapes.values()))):
        return _converted(checkpoint, shapes, spec, weights)
    return Load(Manifest(shapes, full=True, tied=tied), partial(_buckets, shapes, checkpoint.read))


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
    """The files name or split the weights in another way than the model, which only transformers' loader knows."""
    from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_enabled

    if is_deepspeed_zero3_enabled() or is_fsdp_enabled():
        raise ValueError(
            f"transformers has to convert {checkpoint.folder}, and under this process's ZeRO-3 or FSDP settings it "
            "would load only a part: create the engine before the trainer's arguments, or pass a live model"
        )
    assert weights.hosted is not None
    ours = {name for name in names if name.startswith("v_head.")}
    kind = getattr(transformers, type(weights.hosted.model).__name__)
    try:
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            tensors = {name: checkpoint.read(name) for name in names if not (name in ours or weights.is_unused(name))}
            model, report = kind.from_pretrained(
                None, config=spec.config, state_dict=tensors, dtype=weights.dtype, output_loading_info=True
            )
    except Exception as error:
        raise ValueError(f"transformers cannot load {checkpoint.folder}: {error}") from error
    if report["missing_keys"]:
        raise ValueError(f"the weights lack {some(report['missing_keys'])}")
    if report["unexpected_keys"]:
        raise ValueError(f"the model has no place for {some(report['unexpected_keys'])}")
    reading = ModelSource(model).read()
    found: dict[str, Any] = {**reading.tensors, **{name: checkpoint.read(name) for name in ours}}
    shapes = {name: tuple(tensor.shape) for name, tensor in found.items()}
    return Load(Manifest(shapes, full=True, tied=reading.tied), partial(_buckets, found, found.__getitem__))


def read_live_adapter(name: str, source: ModelSource) -> Load:
    """Of the weights beneath it, only enough to recognise them. Shards are not gathered for that."""
    reading = source.read(name)
    whole = reading.manifest()
    factors = whole.adapter_names
    shapes = {key: shape for key, shape in whole.shapes.items() if key in factors}
    base = {key: each for key, each in reading.tensors.items() if key not in shapes and isinstance(each, torch.Tensor)}
    beneath = {key: each.detach().flatten()[:_COMPARED].nan_to_num().tolist() for key, each in base.items()}
    adapter = {**(whole.adapter or {}), "beneath": beneath, "rounding": torch.finfo(reading.dtype).eps}
    return Load(Manifest(shapes, full=False, config=whole.config, adapter=adapter), lambda: reading.buckets(shapes))


def read_adapter_folder(name: str, folder: Path) -> Load:
    if not (folder / "adapter_config.json").exists():
        raise ValueError(f"{folder} has no adapter_config.json, so it is not a PEFT adapter")
    settings = read_json(folder / "adapter_config.json")
    check_settings(settings)  # first, because other methods save other files
    if (folder / "value_head.safetensors").exists():
        raise ValueError(f"{folder} has a value_head.safetensors, which a resident adapter cannot have")
    file = open_tensors(folder / "adapter_model.safetensors")
    return read_adapter(name, settings, {key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118 (no dict)


def read_adapter(name: str, settings: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> Load:
    """From what PEFT saves: its configuration, and its tensors under their names."""
    check_settings(settings)
    stabilized = checks.flag("the adapter's use_rslora", settings.get("use_rslora") or False)
    factors, scales, owners = {}, {}, set()
    for key, tensor in tensors.items():
        if (match := regex.fullmatch(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.([^.]+))?\.weight", key)) is None:
            raise ValueError(f"the adapter holds {key:.200}, which is not LoRA's A or B of a linear layer")
        module, is_b = match[1], match[2] == "B"
        rank = _setting(settings, "r", "rank_pattern", module)
        if tensor.ndim != 2 or tensor.shape[is_b] != rank:
            raise ValueError(f"{key} has shape {tuple(tensor.shape)}, but the adapter's settings give it rank {rank:g}")
        if (own := factor_names(module)[is_b]) in factors:
            raise ValueError(f"the adapter holds {own} twice")
        factors[own] = tensor
        owners.add(match[3])
        alpha = _setting(settings, "lora_alpha", "alpha_pattern", module)
        scales[module] = alpha / (math.sqrt(rank) if stabilized else rank)
    if len(owners := owners - {None}) > 1:
        raise ValueError(f"the tensors are those of several adapters: {some(owners)}")
    magnitudes(factors)  # to refuse what is not a finite float
    if not scales:
        raise ValueError("the adapter holds no tensors")
    shapes = {key: tuple(tensor.shape) for key, tensor in factors.items()}
    manifest = Manifest(shapes, full=False, adapter={"name": name, "scales": scales, "targets": _targets(settings)})
    return Load(manifest, partial(_buckets, factors, factors.__getitem__))


def _targets(settings: Mapping[str, Any]) -> list[str]:
    """The ends of the names of modules that the adapter is sure to have. Subtler choices are left to its tensors."""
    targets = settings.get("target_modules")
    narrowed = settings.get("exclude_modules") or settings.get("layers_to_transform") is not None
    return [] if narrowed or not isinstance(targets, list | tuple | set) else [*map(str, targets)]


def _setting(settings: Mapping[str, Any], usual: str, patterns: str, module: str) -> float:
    """The value of the first pattern that matches the end of the module's name."""
    for pattern, value in checks.mapping(patterns, settings.get(patterns) or {}).items():
        try:
            if regex.fullmatch(rf"(.*\.)?({pattern})", module, timeout=1):
                return checks.number(f"{patterns}[{pattern!r}]", value, 0, 1e9, above=usual == "r")
        except (regex.error, TimeoutError) as error:
            raise ValueError(f"{pattern!r:.80} in {patterns} cannot be matched: {error}") from None
    return checks.number(f"the adapter's {usual}", settings.get(usual), 0, 1e9, above=usual == "r")
