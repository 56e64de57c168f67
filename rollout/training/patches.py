"""Changes to the user's model that last for one forward pass, and come back when a checkpoint is recomputed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

# What transformers' layers and torch's CheckpointWrapper hand their forward to.
_CHECKPOINTERS = ("_gradient_checkpointing_func", "checkpoint_fn")
_ABSENT = object()


class Patches:
    def __init__(self, model: nn.Module) -> None:
        self._attributes: list[tuple[object, str, Any]] = []
        self._hooks: list[tuple[nn.Module, Callable[..., Any]]] = []
        self._active = False
        self._checkpointers = [
            (module, name) for module in model.modules() for name in _CHECKPOINTERS if name in vars(module)
        ]

    def set(self, owner: object, name: str, value: Any) -> None:
        self._attributes.append((owner, name, value))

    def after(self, module: nn.Module, hook: Callable[..., Any]) -> None:
        self._hooks.append((module, hook))

    @contextmanager
    def applied(self) -> Iterator[None]:
        if self._active:
            yield
            return
        # Not kept on `self`: that cycle would hold the patches' tensors until the next collection.
        wrapped = [
            (module, name, partial(self._checkpoint, vars(module)[name])) for module, name in self._checkpointers
        ]
        changes = [(self, "_active", True), *wrapped, *self._attributes]
        # Plain loops: this runs again for each layer that is recomputed, while the GPU waits.
        before = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in changes]
        with ExitStack() as undo:
            undo.callback(_put, before)
            _put(changes)
            for module, hook in self._hooks:
                undo.enter_context(module.register_forward_hook(hook))
            yield

    def _checkpoint(
        self, checkpoint: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return checkpoint(self.applied()(forward), *args, **kwargs)


def _put(changes: list[tuple[object, str, Any]]) -> None:
    """Past `__setattr__`, which on a module or a configuration would do more."""
    for owner, name, value in changes:
        if value is _ABSENT:
            owner.__dict__.pop(name, None)
        else:
            owner.__dict__[name] = value
