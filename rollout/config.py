"""The engine's options, validated."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from rollout import checks
from rollout.models.hub import Hub
from rollout.text.images import ImageReader
from weight_sync.manifest import dtype_name

_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
}


@dataclass(frozen=True)
class EngineOptions:
    """None leaves a choice to the engine. docs/engine.md describes each option."""

    dtype: torch.dtype | None = None
    device: torch.device | None = None
    context_length: int | None = None
    mem_fraction_static: float | None = None
    max_total_tokens: int | None = None
    max_running_requests: int | None = None
    chunked_prefill_size: int | None = None
    page_size: int | None = None
    attention_backend: str = "auto"
    disable_cuda_graph: bool = False
    disable_radix_cache: bool = False
    disable_overlap_schedule: bool = False
    skip_tokenizer_init: bool = False
    load_format: str = "auto"
    random_seed: int | None = None
    trust_remote_code: bool = False
    tokenizer_path: str | None = None
    revision: str | None = None
    download_dir: str | None = None
    share_weights: bool = False
    dist_timeout: float = 600
    use_modelscope: bool = False
    allow_auto_truncate: bool = False
    json_model_override_args: Mapping[str, Any] = field(default_factory=dict)
    model_impl: str = "auto"
    is_embedding: bool = False
    lora_paths: Mapping[str, str] = field(default_factory=dict)
    enable_lora: bool = False
    max_image_bytes: int = 20 << 20
    max_image_pixels: int = 25_000_000
    allowed_local_media_path: str | None = "/"
    allowed_media_domains: tuple[str, ...] = ()
    deterministic: bool = False
    fp32_head: bool = False
    speculation: str = "auto"
    tp_size: int = 1
    dp_size: int = 1
    devices: tuple[torch.device, ...] | None = None
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: tuple[str, int] | None = None
    dist_secret: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> EngineOptions:
        checks.known("engine option", options, _PARSERS)
        return cls(**{name: _PARSERS[name](name, value) for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        if self.device is not None and self.devices is not None:
            raise ValueError("device and devices cannot be combined")
        if self.share_weights and self.tp_size * self.dp_size > 1:
            raise ValueError("share_weights needs tp_size=1 and dp_size=1, because the model is on one device")
        if self.node_rank >= self.nnodes:
            raise ValueError(f"node_rank={self.node_rank} is not among nnodes={self.nnodes}, which count from 0")
        if self.nnodes > 1 and self.dp_size > 1:
            raise ValueError("replicas share one machine. Across machines, use integrations.ray or a server on each")
        if self.tp_size % self.nnodes:
            raise ValueError(f"nnodes={self.nnodes} does not divide tp_size={self.tp_size}")
        if self.nnodes > 1 and self.dist_init_addr is None:
            raise ValueError("nnodes needs dist_init_addr, the HOST:PORT at which the others reach node 0")

    @property
    def meeting_point(self) -> tuple[str, int] | None:
        """Launch scripts give an address to one machine alone too, whose ranks need none."""
        return self.dist_init_addr if self.nnodes > 1 else None

    @property
    def hub(self) -> Hub:
        return Hub(self.download_dir, self.use_modelscope, self.trust_remote_code)

    @property
    def image_reader(self) -> ImageReader:
        limits = self.max_image_bytes, self.max_image_pixels
        return ImageReader(*limits, self.allowed_local_media_path, self.allowed_media_domains)

    def pick_device(self, model_device: torch.device | None) -> torch.device:
        device = self.device
        if device is None and model_device is not None and model_device.type == "cuda":
            device = model_device
        if device is None:
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return self.resolve_device(device)

    @staticmethod
    def resolve_device(device: torch.device) -> torch.device:
        if device.type == "cpu":
            return torch.device("cpu")
        if (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"device is {str(device)!r}, but torch sees {torch.cuda.device_count()} CUDA devices")
        return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)

    def pick_dtype(self, model_dtype: torch.dtype | None, devices: Sequence[torch.device]) -> torch.dtype:
        dtype = self.dtype or model_dtype or torch.float32
        if dtype not in _DTYPES.values():
            raise ValueError(f"the model's dtype is {dtype}; pass dtype='float32', 'bfloat16' or 'float16'")
        if dtype == torch.bfloat16 and (old := [device for device in devices if not has_bfloat16(device)]):
            if self.dtype is None:
                return torch.float16
            raise ValueError(f"{old[0]} has no bfloat16, which needs compute capability 8.0: pass dtype='float16'")
        return dtype


def has_bfloat16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def _dtype(name: str, value: Any) -> torch.dtype | None:
    if isinstance(value, torch.dtype):
        value = dtype_name(value)
    return _DTYPES.get(checks.choice(name, value, ["auto", *_DTYPES]))


def _device(name: str, value: Any) -> torch.device | None:
    if value == "auto":
        return None
    try:
        device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {value!r}")
    return device


def _chunk(name: str, value: Any) -> int:
    return -1 if value == -1 else checks.integer(name, value, 1)


def _page_size(name: str, value: Any) -> int:
    size = checks.integer(name, value, 1, 128)
    if size & (size - 1):
        raise ValueError(f"{name} must be a power of two, not {size}")
    return size


def _path(name: str, value: Any) -> str:
    return checks.string(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def _overrides(name: str, value: Any) -> dict[str, Any]:
    try:
        return checks.mapping(name, json.loads(value) if isinstance(value, str) else value)
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None


def _listed(name: str, value: Any) -> list[Any]:
    return [value] if isinstance(value, str | os.PathLike) else checks.listing(name, value)


def _lora_paths(name: str, value: Any) -> dict[str, str]:
    """From a dict, or from a list of "name=path", where a path alone is its own name."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        entries = [_path(name, entry) for entry in _listed(name, value)]
        pairs = [(entry.split("=", 1)[0], entry.split("=", 1)[-1]) for entry in entries]
    paths = {checks.string(f"a name in {name}", key): _path(f"a path in {name}", path) for key, path in pairs}
    if len(paths) < len(pairs):
        raise ValueError(f"{name} gives one name to two adapters")
    return paths


def _devices(name: str, value: Any) -> tuple[torch.device, ...]:
    """A command line gives numbers as text."""
    entries = [
        int(each) if isinstance(each, str) and each.isdecimal() else each for each in checks.listing(name, value)
    ]
    devices = [_device(f"each of {name}", entry) for entry in entries]
    if None in devices:
        raise ValueError(f"each of {name} must be a GPU's number, 'cuda:N' or 'cpu', not 'auto'")
    return tuple(filter(None, devices))


def _address(name: str, value: Any) -> tuple[str, int]:
    host, _, port = checks.string(name, value).removeprefix("tcp://").rpartition(":")
    if not host or not port.isdecimal():
        raise ValueError(f"{name} must be like HOST:PORT, not {value!r}")
    return host.strip("[]"), checks.integer(f"the port of {name}", int(port), 1, 65535)


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "dtype": _dtype,
    "device": _device,
    "context_length": partial(checks.integer, low=2),
    "mem_fraction_static": partial(checks.number, low=0, high=1, above=True),
    "max_total_tokens": partial(checks.integer, low=2),
    "max_running_requests": partial(checks.integer, low=1, high=8192),
    "chunked_prefill_size": _chunk,
    "page_size": _page_size,
    "attention_backend": partial(checks.choice, choices=("auto", "triton", "flashinfer", "torch")),
    "disable_cuda_graph": checks.flag,
    "disable_radix_cache": checks.flag,
    "disable_overlap_schedule": checks.flag,
    "skip_tokenizer_init": checks.flag,
    "load_format": partial(checks.choice, choices=("auto", "safetensors", "dummy")),
    "random_seed": checks.integer,
    "trust_remote_code": checks.flag,
    "tokenizer_path": _path,
    "revision": checks.string,
    "download_dir": _path,
    "share_weights": checks.flag,
    "dist_timeout": partial(checks.number, low=0, high=86400, above=True),
    "use_modelscope": checks.flag,
    "allow_auto_truncate": checks.flag,
    "json_model_override_args": _overrides,
    "model_impl": partial(checks.choice, choices=("auto", "transformers")),
    "is_embedding": checks.flag,
    "lora_paths": _lora_paths,
    "enable_lora": checks.flag,
    "max_image_bytes": partial(checks.integer, low=1),
    "max_image_pixels": partial(checks.integer, low=1),
    "allowed_local_media_path": lambda name, value: None if value is False else _path(name, value),
    "allowed_media_domains": lambda name, value: tuple(checks.string(name, host) for host in _listed(name, value)),
    "deterministic": checks.flag,
    "fp32_head": checks.flag,
    "speculation": partial(checks.choice, choices=("auto", "on", "off")),
    "tp_size": partial(checks.integer, low=1, high=256),
    "dp_size": partial(checks.integer, low=1, high=256),
    "devices": _devices,
    "nnodes": partial(checks.integer, low=1),
    "node_rank": partial(checks.integer, low=0),
    "dist_init_addr": _address,
    "dist_secret": checks.string,
}
