"""Finds the weights of a transformers model, under their plain names, beneath whatever a trainer wrapped it in."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from torch import nn

from weight_sync.manifest import VALUE_HEAD
from weight_sync.sources.merge import Edit
from weight_sync.sources.shards import Shards, Stored

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# torch.compile, activation checkpointing and FSDP 1 each keep the real module as their only child.
_WRAPPED = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_FLAT = "_flat_param"  # FSDP 1 keeps a unit's parameters in one vector of this name
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def find_model(module: nn.Module) -> "PreTrainedModel":
    """The transformers model that `module` is, or wraps."""
    *_, model = _wrappers(module)
    return model


def _wrappers(module: nn.Module) -> Iterator[nn.Module]:
    """From the outermost to the transformers model."""
    from transformers import PreTrainedModel  # takes seconds, unless the caller already has such a model

    while not isinstance(module, PreTrainedModel):
        yield module
        inner = _delegate(module, "")
        if inner is None:
            inner = getattr(module, "pretrained_model", None)  # beside a value head
        if not isinstance(inner, nn.Module):
            raise ValueError(f"{type(module).__name__} is neither a transformers model nor a known wrapper around one")
        module = inner
    yield module


class Layout:
    """Where a model keeps each tensor of its bare `state_dict`, and what its active adapters do to them.

    Walking a model takes about as long as a GPU takes to copy it, so a layout is kept while `is_current`.
    It refers to places, not to tensors: a replaced parameter is seen, and its predecessor is not kept alive.
    """

    def __init__(self, model: "PreTrainedModel", outermost: nn.Module) -> None:
        self.model, self._shards = model, Shards(outermost)
        self.prefixes: dict[nn.Module, str] = {}
        self.edits: dict[str, list[Edit]] = {}
        self._places: list[tuple[str, nn.Module, str]] = []  # name, module, key
        self._visit(model, "")
        *wrappers, _ = _wrappers(outermost)
        self._holders = [each for each in wrappers if VALUE_HEAD in each._modules][:1]
        self._value_heads = [holder._modules[VALUE_HEAD] for holder in self._holders]
        for head in filter(None, self._value_heads):
            self._visit(head, f"{VALUE_HEAD}.")
        self.uses_peft = any(map(_is_peft, self.prefixes))
        self._children = [dict(module._modules) for module in self.prefixes]
        self._tables = [table for module in self.prefixes for table in (module._parameters, module._buffers)]
        self._outline = self._read_outline()

    def is_current(self) -> bool:
        """Whether walking the model again would find the same. Adapters and shards change without a trace."""
        return (
            not (self.uses_peft or self._shards.uses_fsdp)
            and self._children == [module._modules for module in self.prefixes]
            and self._value_heads == [holder._modules.get(VALUE_HEAD) for holder in self._holders]
            and self._outline == self._read_outline()
        )

    def tensors(self) -> dict[str, Stored]:
        """The stored tensors, before any edits."""
        find = self._shards.find
        return {name: stored for name, module, key in self._places if (stored := find(module, key, name)) is not None}

    def _read_outline(self) -> list[object]:
        """The modules' classes, which FSDP 2 changes, and the keys of their tensors."""
        return [*map(type, self.prefixes), *chain.from_iterable(self._tables)]

    def _visit(self, module: nn.Module, prefix: str) -> None:
        self.prefixes[module] = prefix
        if _FLAT in module._parameters and not self._shards.flattened:
            raise ValueError(
                f"{_describe(prefix)} is sharded by FSDP: pass the outermost FullyShardedDataParallel wrapper"
            )
        if "parametrizations" in module._modules:
            raise ValueError(f"{_describe(prefix)} has a torch parametrization, which is not supported")

        inner = _delegate(module, prefix)
        if inner is not None:
            self._visit(inner, prefix)
        elif _is_peft(module):
            from weight_sync.sources import peft as adapters

            self._visit(module.get_submodule("base_layer"), prefix)
            adapters.add_edits(module, prefix, self.edits, partial(self._find_in_adapter, prefix))
        else:
            buffers = [key for key in module._buffers if key not in module._non_persistent_buffers_set]
            keys = dict.fromkeys([*self._shards.flattened.get(module, ()), *module._parameters, *buffers])
            self._places += [(prefix + key, module, key) for key in keys if key != _FLAT]
            for key, child in module._modules.items():
                if child is not None:
                    self._visit(child, f"{prefix}{key}.")

    def _find_in_adapter(self, prefix: str, module: nn.Module, key: str) -> Stored | None:
        while inner := module._modules.keys() & _WRAPPED:
            module = module.get_submodule(inner.pop())
        return self._shards.find(module, key, f"the adapter of {prefix}weight")


def _delegate(module: nn.Module, prefix: str) -> nn.Module | None:
    """The module that a wrapper hands its forward to, or None if this is no wrapper."""
    children = module._modules
    if len(children) == 1:
        [(name, child)] = children.items()
        if name in _WRAPPED or isinstance(module, _DATA_PARALLEL):
            return child
    if "module" in children and any(cls.__name__ == "DeepSpeedEngine" for cls in type(module).__mro__):
        return children["module"]
    if _is_peft(module):
        from weight_sync.sources import peft as adapters

        return adapters.delegate(module, _describe(prefix))
    return None


def _is_peft(module: nn.Module) -> bool:
    # Every PEFT module has a child, which spares most others the search.
    return bool(module._modules) and any(cls.__module__.startswith("peft.") for cls in type(module).__mro__)


def _describe(prefix: str) -> str:
    return prefix.removesuffix(".") or "the model"
