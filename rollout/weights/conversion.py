"""A checkpoint through transformers' own loader, which knows each family's renamings and each kind of adapter."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from rollout.models.layout import format_names
from rollout.weights.checkpoint import Checkpoint
from rollout.weights.folder import ADAPTER_CONFIG, read_json, read_tensors

logger = logging.getLogger("rollout")


def load_with_transformers(
    checkpoint: Checkpoint, names: Iterable[str], class_name: str, config: Any, dtype: torch.dtype
) -> torch.nn.Module:
    """In host memory. What transformers would only warn of, such as a weight left random, is refused."""
    from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_enabled

    if is_deepspeed_zero3_enabled() or is_fsdp_enabled():
        raise ValueError(
            f"transformers has to convert {checkpoint.folders[0]}, and under this process's ZeRO-3 or FSDP settings it "
            "would load only a part: create the engine before the trainer's arguments, or pass a live model"
        )
    adapter_config = None if checkpoint.adapter is None else _adapter_config(checkpoint.adapter)
    with _loading(checkpoint.folder):
        tensors = {}
        for name in names:  # in fp32, all the dequantised weights together would take twice the memory
            tensor = checkpoint.read(name)
            tensors[name] = tensor.to(dtype) if name in checkpoint.quantized_names else tensor
        model, report = getattr(transformers, class_name).from_pretrained(
            None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True
        )
    if report["missing_keys"]:
        raise ValueError(f"the weights lack {format_names(report['missing_keys'])}")
    if report["unexpected_keys"]:
        raise ValueError(f"the model has no place for {format_names(report['unexpected_keys'])}")
    if checkpoint.adapter is not None:
        _add_adapter(model, checkpoint.adapter, adapter_config)
    if checkpoint.adapter == checkpoint.folder:
        logger.warning(
            "%s holds weights and also an adapter, which is added to them, as transformers does. "
            "If they have it merged already, remove %s",
            checkpoint.folder,
            ADAPTER_CONFIG,
        )
    return model


def _add_adapter(model: Any, folder: Path, config: Any) -> None:
    with _loading(folder):
        tensors = read_tensors(folder / "adapter_model.safetensors")
        report = model.load_adapter(peft_config=config, adapter_state_dict=tensors)
    hint = "If the adapter is whole, load it with PEFT, and give the engine that model"
    if report.missing_keys:
        raise ValueError(f"transformers finds no {format_names(report.missing_keys)} in {folder}. {hint}")
    if report.unexpected_keys:
        raise ValueError(f"transformers has no place for {format_names(report.unexpected_keys)} of {folder}. {hint}")


def _adapter_config(folder: Path) -> Any:
    try:
        from weight_sync.sources.peft import make_config
    except ImportError as error:
        raise ValueError(f"{folder} has an {ADAPTER_CONFIG}, and its adapter needs PEFT: pip install peft") from error
    settings = read_json(folder / ADAPTER_CONFIG)
    with _loading(folder):
        return make_config(settings)


@contextmanager
def _loading(folder: Path) -> Iterator[None]:
    try:
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            yield
    except ImportError as error:
        raise ValueError(f"transformers cannot load {folder} with the installed release of PEFT: {error}") from error
    except Exception as error:  # transformers and PEFT raise many types
        raise ValueError(f"transformers cannot load {folder}: {error}") from error
