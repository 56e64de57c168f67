"""A LoRA adapter, live or saved by PEFT, as a manifest and buckets."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import regex
import torch

from rollout.common import checks
from rollout.layers.lora_targets import TARGET_KEYS, ModuleSetting, parameter_matcher
from rollout.models.layout import format_names
from rollout.weights.folder import ADAPTER_CONFIG, VALUE_HEAD_FILE, read_json, read_tensors
from rollout.weights.hub import local_folder
from rollout.weights.loader import Load, buckets_of
from rollout.weights.origin import leading_values
from weight_sync.manifest import Manifest, factor_names
from weight_sync.sources.model import ModelSource
from weight_sync.sources.plain_lora import check_settings, peft_release
from weight_sync.sources.survey import magnitudes

logger = logging.getLogger("rollout")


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
    is_target = parameter_matcher(settings)
    # PEFT 0.18 takes every stack for [experts, in, out], which the factors of a square one would not show.
    layout = {"transposed": True} if peft_release(settings) == [0, 18] else {}
    factors, scales, stacks = {}, {}, {}
    for key, tensor in tensors.items():
        module, is_b, _ = parsed[key]
        stack = _stack_of(module, is_target)
        module = stack or module
        target = f"{module}.weight" if is_target(f"{module}.weight") else module  # the name that patterns go by
        rank = ranks.of(target)
        experts = max(1, int(tensor.shape[is_b] // rank)) if stack and tensor.ndim == 2 else 1
        if stack:
            stacks[stack] = {"experts": experts, **layout}
        if tensor.ndim != 2 or tensor.shape[is_b] != experts * rank:
            raise ValueError(f"{key} has shape {tuple(tensor.shape)}, but the adapter's settings give it rank {rank:g}")
        own = factor_names(module)[is_b]
        if own in factors:
            raise ValueError(f"the adapter holds {own} twice")
        factors[own] = tensor
        scales[module] = alphas.of(target) / (math.sqrt(rank) if stabilized else rank)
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
    adapter = {
        "name": name,
        "scales": scales,
        "stacks": stacks,
        "target_settings": targets,
        "base": _named_base(settings),
    }
    return Load(Manifest(shapes, full=False, adapter=adapter), partial(buckets_of, factors, factors.__getitem__))


def _parse_factor_name(key: str) -> tuple[str, bool, str | None]:
    """Its module, whether it is B, and the adapter's name if it has kept that."""
    match = regex.fullmatch(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.([^.]+))?\.weight", key)
    if match is None:
        raise ValueError(f"the adapter holds {key:.200}, which is not LoRA's A or B of a linear layer")
    return match[1], match[2] == "B", match[3]


def _stack_of(module: str, is_target: Callable[[str], bool]) -> str | None:
    """PEFT wraps the experts' module once for each of its target parameters, and saves only how deep a wrapper lies."""
    owner, *wrappers = module.split(".base_layer")
    stacks = [f"{owner}.{name}" for name in ("down_proj", "up_proj", "gate_up_proj") if is_target(f"{owner}.{name}")]
    return stacks[len(wrappers)] if owner.endswith(".experts") and len(wrappers) < len(stacks) else None


def _named_base(settings: Mapping[str, Any]) -> dict[str, str]:
    """A folder by its whole path, because the engine may be in another process."""
    name = str(settings.get("base_model_name_or_path") or "")
    folder = local_folder(name)
    return {"name": name if folder is None else str(folder.resolve()), "revision": str(settings.get("revision") or "")}
