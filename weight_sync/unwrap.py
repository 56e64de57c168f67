"""Finds the weights of a transformers model, under their plain names, beneath whatever a trainer wrapped it in."""

import functools
from typing import TYPE_CHECKING

from torch import nn

from weight_sync.merge import Weight

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# torch.compile, activation checkpointing and FSDP 1 each keep the real module as their only child.
_WRAPPED = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def find_model(module: nn.Module) -> "PreTrainedModel":
    """The transformers model that `module` is, or wraps."""
    from transformers import PreTrainedModel  # takes seconds, unless the caller already has such a model

    while not isinstance(module, PreTrainedModel):
        inner = _delegate(module, "")
        if inner is None:
            inner = getattr(module, "pretrained_model", None)  # beside a value head
        if not isinstance(inner, nn.Module):
            raise ValueError(f"{type(module).__name__} is neither a transformers model nor a known wrapper around one")
        module = inner
    return module


def find_weights(model: nn.Module) -> tuple[dict[str, Weight], dict[nn.Module, str]]:
    """The weights by the names in the bare model's `state_dict`, and the prefix of those names for each module."""
    weights: dict[str, Weight] = {}
    prefixes: dict[nn.Module, str] = {}
    _visit(model, "", weights, prefixes)
    return weights, prefixes


def _visit(module: nn.Module, prefix: str, weights: dict[str, Weight], prefixes: dict[nn.Module, str]) -> None:
    # This runs for every module at every push. torch's public iterators would cost several times as much.
    prefixes[module] = prefix
    if "_is_fsdp_managed_module" in module.__dict__:
        raise ValueError(f"{_describe(prefix)} is sharded by FSDP, which is not supported")
    if module._modules:
        if (inner := _delegate(module, prefix)) is not None:
            _visit(inner, prefix, weights, prefixes)
            return
        if _is_peft(type(module)):
            from weight_sync import adapters

            _visit(module.get_submodule("base_layer"), prefix, weights, prefixes)
            adapters.add_edits(module, prefix, weights)
            return
        if "parametrizations" in module._modules:
            raise ValueError(f"{_describe(prefix)} has a torch parametrization, which is not supported")

    for name, parameter in module._parameters.items():
        if parameter is not None:
            weights[prefix + name] = Weight(parameter)
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            weights[prefix + name] = Weight(buffer)
    for name, child in module._modules.items():
        if child is not None:
            _visit(child, f"{prefix}{name}.", weights, prefixes)


def _delegate(module: nn.Module, prefix: str) -> nn.Module | None:
    """The module that a wrapper hands its forward to, or None if this is no wrapper."""
    children = module._modules
    if len(children) == 1:
        [(name, child)] = children.items()
        if name in _WRAPPED or isinstance(module, _DATA_PARALLEL):
            return child
    if _is_peft(type(module)):
        from weight_sync import adapters  # imports PEFT, which only those who use it have

        return adapters.delegate(module, _describe(prefix))
    return None


@functools.lru_cache(maxsize=256)
def _is_peft(cls: type) -> bool:
    return any(base.__module__.startswith("peft.") for base in cls.__mro__)


def _describe(prefix: str) -> str:
    return prefix.removesuffix(".") or "the model"
