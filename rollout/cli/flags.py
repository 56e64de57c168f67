"""The engine's options as flags. The engine checks their values."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import Any

# The type of each option's value, with bool for a switch and list for several strings, and its help.
_OPTIONS: dict[str, tuple[type, str]] = {
    "device": (str, "auto, cpu, cuda or cuda:N"),
    "dtype": (str, "auto, float32, bfloat16 or float16"),
    "context_length": (int, "most tokens in a prompt and its completion; default: the model's"),
    "mem_fraction_static": (float, "cap on weights and KV cache, as a share of the device's memory"),
    "max_total_tokens": (int, "cap on the KV cache, in tokens"),
    "max_running_requests": (int, "samples that run at once"),
    "chunked_prefill_size": (int, "prompt tokens computed in one step; -1 for the context length"),
    "page_size": (int, "tokens in a page of the KV cache"),
    "attention_backend": (str, "auto, triton, flashinfer or torch"),
    "disable_cuda_graph": (bool, "launch each kernel by itself"),
    "disable_radix_cache": (bool, "turn off the prefix cache"),
    "disable_overlap_schedule": (bool, "wait for each step before planning the next"),
    "allow_auto_truncate": (bool, "shorten a max_new_tokens that exceeds the context, instead of refusing it"),
    "random_seed": (int, "seeds the calls that bring no seed"),
    "load_format": (str, "auto, safetensors, or dummy for random weights"),
    "json_model_override_args": (str, "JSON that overrides keys of the model's configuration"),
    "revision": (str, "the hub revision of the model"),
    "download_dir": (str, "where hub downloads go"),
    "use_modelscope": (bool, "look model names up on ModelScope"),
    "tokenizer_path": (str, "a folder or hub name; default: the model's"),
    "skip_tokenizer_init": (bool, "take and return token ids only"),
    "trust_remote_code": (bool, "let the tokenizer run its own code"),
    "dist_timeout": (float, "seconds to wait for another rank, or a trainer in a weight update group; default: 600"),
    "model_impl": (str, "auto, or transformers to run its modules even where our decoder could"),
    "is_embedding": (bool, "load a language model to embed, or to score by its value head, and not to generate"),
    "lora_paths": (list, "adapters to load, each as NAME=FOLDER"),
    "enable_lora": (bool, "capture the graphs for adapters at the start, and not when one is first used"),
    "max_image_bytes": (int, "largest image file; default: 20 MiB"),
    "max_image_pixels": (int, "largest image; default: 25,000,000"),
    "allowed_local_media_path": (str, "the folder from which images may be read; a server's default: none"),
    "allowed_media_domains": (list, "the hosts from which images may be fetched; default: none"),
    "deterministic": (bool, "make a seeded sample's tokens and logprobs independent of its batch, to the bit"),
    "fp32_head": (bool, "keep the head and the embedding in float32"),
    "speculation": (str, "auto, on or off: verify drafts from the prompt and the group, once few samples are left"),
    "tp_size": (int, "ranks that share each copy of the model"),
    "dp_size": (int, "copies of the model"),
    "devices": (list, "this machine's GPUs, by number, one for each rank; default: those from --device on"),
    "nnodes": (int, "machines over which the ranks of --tp-size are spread"),
    "node_rank": (int, "this machine's number among them. Only machine 0 takes requests"),
    "dist_init_addr": (str, "HOST:PORT at which the other machines reach machine 0"),
}
UNSET: tuple[Any, ...] = (None, "None", [], ["None"])  # launch scripts print an option that is not set as None
_ALIASES = {
    "deterministic": ["--enable-deterministic-inference"],
    "fp32_head": ["--enable-fp32-lm-head"],
    "tp_size": ["--tp", "--tensor-parallel-size"],
    "dp_size": ["--dp", "--data-parallel-size"],
    "dist_init_addr": ["--nccl-init-addr"],
}


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a folder or a hub name")
    parser.add_argument("--model-path", "--model", metavar="MODEL", help="the same as MODEL")


def add_engine_flags(parser: argparse.ArgumentParser, only: Iterable[str] = _OPTIONS) -> None:
    group = parser.add_argument_group("engine options")
    for name in only:
        kind, summary = _OPTIONS[name]
        value: dict[str, Any] = {"action": "store_true"} if kind is bool else {"type": kind, "metavar": "VALUE"}
        if kind is list:
            value = {"nargs": "*", "metavar": "VALUE"}
        group.add_argument(flag(name), *_ALIASES.get(name, ()), default=None, help=summary, **value)


def model_name(args: argparse.Namespace) -> str:
    names = {args.model, args.model_path} - {None}
    if len(names) != 1 or "" in names:
        raise ValueError("give one model: a folder or a hub name")
    return str(names.pop())


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given."""
    return {name: value for name in _OPTIONS if (value := getattr(args, name, None)) not in UNSET}
