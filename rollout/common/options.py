"""The engine's options, each declared once: its type, its check, its flag and its default."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from rollout.common import checks

if TYPE_CHECKING:  # the command line reads this module before it imports torch
    import torch


class Flag(NamedTuple):
    """An option on the command line."""

    kind: type  # of its value: bool for a switch, list for several strings
    help: str
    aliases: tuple[str, ...] = ()


def _option(
    parse: Callable[[str, Any], Any], help: str | None, kind: type = str, aliases: tuple[str, ...] = (), **settings: Any
) -> Any:
    """`parse` takes the option's name and the user's value. An option without `help` has no flag."""
    flag = None if help is None else Flag(kind, help, aliases)
    return field(metadata={"parse": parse, "flag": flag}, **settings)


def _integer(
    help: str, *aliases: str, low: int | None = None, high: int | None = None, default: int | None = None
) -> Any:
    return _option(partial(checks.integer, low=low, high=high), help, int, aliases, default=default)


def _positive(help: str, *, high: float, default: float | None = None) -> Any:
    return _option(partial(checks.number, low=0, high=high, above=True), help, float, default=default)


def _switch(help: str | None, *aliases: str) -> Any:
    return _option(checks.flag, help, bool, aliases, default=False)


def _auto_or(*choices: str, help: str) -> Any:
    return _option(partial(checks.choice, choices=("auto", *choices)), help, default="auto")


def _dtype(name: str, value: Any) -> torch.dtype | None:
    import torch

    if isinstance(value, torch.dtype):
        value = str(value).removeprefix("torch.")
    value = checks.choice(name, value, ("auto", "float32", "float", "bfloat16", "float16", "half"))
    return None if value == "auto" else getattr(torch, value)


def _device(name: str, value: Any) -> torch.device | None:
    import torch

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
    listed = checks.listing(name, value)
    entries = [int(each) if isinstance(each, str) and each.isdecimal() else each for each in listed]
    devices = [_device(f"each of {name}", entry) for entry in entries]
    if None in devices:
        raise ValueError(f"each of {name} must be a GPU's number, 'cuda:N' or 'cpu', not 'auto'")
    return tuple(filter(None, devices))


def _address(name: str, value: Any) -> tuple[str, int]:
    host, _, port = checks.string(name, value).removeprefix("tcp://").rpartition(":")
    if not host or not port.isdecimal():
        raise ValueError(f"{name} must be like HOST:PORT, not {value!r}")
    return host.strip("[]"), checks.integer(f"the port of {name}", int(port), 1, 65535)


def _media_path(name: str, value: Any) -> str | None:
    return None if value is False else _path(name, value)


def _hosts(name: str, value: Any) -> tuple[str, ...]:
    return tuple(checks.string(name, host) for host in _listed(name, value))


@dataclass(frozen=True)
class EngineOptions:
    """None leaves a choice to the engine. docs/options.md describes each option."""

    device: torch.device | None = _option(_device, "auto, cpu, cuda or cuda:N", default=None)
    dtype: torch.dtype | None = _option(_dtype, "auto, float32, bfloat16 or float16", default=None)
    context_length: int | None = _integer("most tokens in a prompt and its completion; default: the model's", low=2)
    mem_fraction_static: float | None = _positive(
        "cap on weights and KV cache, as a share of the device's memory", high=1
    )
    max_total_tokens: int | None = _integer("cap on the KV cache, in tokens", low=2)
    max_running_requests: int | None = _integer("samples that run at once", low=1, high=8192)
    chunked_prefill_size: int | None = _option(
        _chunk, "prompt tokens computed in one step; -1 for the context length", int, default=None
    )
    page_size: int | None = _option(_page_size, "tokens in a page of the KV cache", int, default=None)
    attention_backend: str = _auto_or("triton", "flashinfer", "torch", help="auto, triton, flashinfer or torch")
    disable_cuda_graph: bool = _switch("launch each kernel by itself")
    disable_radix_cache: bool = _switch("turn off the prefix cache")
    disable_overlap_schedule: bool = _switch("wait for each step before planning the next")
    allow_auto_truncate: bool = _switch("shorten a max_new_tokens that exceeds the context, instead of refusing it")
    random_seed: int | None = _integer("seeds the calls that bring no seed")

    load_format: str = _auto_or("safetensors", "dummy", help="auto, safetensors, or dummy for random weights")
    json_model_override_args: Mapping[str, Any] = _option(
        _overrides, "JSON that overrides keys of the model's configuration", default_factory=dict
    )
    revision: str | None = _option(checks.string, "the hub revision of the model", default=None)
    download_dir: str | None = _option(_path, "where hub downloads go", default=None)
    use_modelscope: bool = _switch("look model names up on ModelScope")
    tokenizer_path: str | None = _option(_path, "a folder or hub name; default: the model's", default=None)
    skip_tokenizer_init: bool = _switch("take and return token ids only")
    trust_remote_code: bool = _switch("let the tokenizer run its own code")
    dist_timeout: float = _positive(
        "seconds to wait for another rank, or a trainer in a weight update group; default: 600", high=86400, default=600
    )
    model_impl: str = _auto_or(
        "transformers", help="auto, or transformers to run its modules even where our decoder could"
    )
    is_embedding: bool = _switch("load a language model to embed, or to score by its value head, and not to generate")
    lora_paths: Mapping[str, str] = _option(
        _lora_paths, "adapters to load, each as NAME=FOLDER", list, default_factory=dict
    )
    enable_lora: bool = _switch("capture the graphs for adapters at the start, and not when one is first used")

    max_image_bytes: int = _integer("largest image file; default: 20 MiB", low=1, default=20 << 20)
    max_image_pixels: int = _integer("largest image; default: 25,000,000", low=1, default=25_000_000)
    max_video_bytes: int = _integer("largest video file; default: 256 MiB", low=1, default=256 << 20)
    max_video_frames: int = _integer("most frames of a video, after sampling; default: 768", low=1, default=768)
    max_video_pixels: int = _integer("most pixels in those frames together; default: 2^30", low=1, default=1 << 30)
    max_video_seconds: float = _positive("longest video; default: 3600", high=1e9, default=3600.0)
    max_audio_bytes: int = _integer("largest audio file; default: 64 MiB", low=1, default=64 << 20)
    max_audio_seconds: float = _positive("longest audio clip; default: 600", high=1e9, default=600.0)
    allowed_local_media_path: str | None = _option(
        _media_path, "the folder from which media may be read; a server's default: none", default="/"
    )
    allowed_media_domains: tuple[str, ...] = _option(
        _hosts, "the hosts from which media may be fetched; default: none", list, default=()
    )

    deterministic: bool = _switch(
        "make a seeded sample's tokens and logprobs independent of its batch, to the bit",
        "--enable-deterministic-inference",
    )
    fp32_head: bool = _switch("keep the head and the embedding in float32", "--enable-fp32-lm-head")
    quantization: str | None = _option(
        partial(checks.choice, choices=("fp8",)), "fp8 to keep the projections and experts in 8 bits", default=None
    )
    dequantize: bool = _switch("keep a quantised model's weights in the engine's dtype, so that any update fits")
    kv_cache_dtype: str = _auto_or("fp8_e4m3", help="auto for the model's, or fp8_e4m3")
    speculation: str = _auto_or(
        "on", "off", help="auto, on or off: verify drafts from the prompt and the group, once few samples are left"
    )

    tp_size: int = _integer(
        "ranks that share each copy of the model", "--tp", "--tensor-parallel-size", low=1, high=256, default=1
    )
    dp_size: int = _integer("copies of the model", "--dp", "--data-parallel-size", low=1, high=256, default=1)
    devices: tuple[torch.device, ...] | None = _option(
        _devices,
        "this machine's GPUs, by number, one for each rank; default: those from --device on",
        list,
        default=None,
    )
    nnodes: int = _integer("machines over which the ranks of --tp-size are spread", low=1, default=1)
    node_rank: int = _integer("this machine's number among them. Only machine 0 takes requests", low=0, default=0)
    dist_init_addr: tuple[str, int] | None = _option(
        _address, "HOST:PORT at which the other machines reach machine 0", aliases=("--nccl-init-addr",), default=None
    )
    share_weights: bool = _switch(help=None)
    dist_secret: str | None = _option(checks.string, help=None, default=None, repr=False)

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> EngineOptions:
        parsers = {option.name: option.metadata["parse"] for option in fields(cls)}
        checks.known("engine option", options, parsers)
        return cls(**{name: parsers[name](name, value) for name, value in options.items() if value is not None})

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        return {option.name: option.metadata["flag"] for option in fields(cls) if option.metadata["flag"]}

    def __post_init__(self) -> None:
        if self.device is not None and self.devices is not None:
            raise ValueError("device and devices cannot be combined")
        if self.share_weights and self.tp_size * self.dp_size > 1:
            raise ValueError("share_weights needs tp_size=1 and dp_size=1, because the model is on one device")
        if self.share_weights and self.quantization is not None:
            raise ValueError("share_weights and quantization cannot be combined: quantised weights are a copy")
        if self.share_weights and self.dequantize:
            raise ValueError("share_weights and dequantize cannot be combined: dequantised weights are a copy")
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
