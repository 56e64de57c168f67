"""The engine in this process, alone or on the ranks of a trainer's process group."""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch

from rollout.api.base import UpdateGroupEngine
from rollout.api.local import LocalBackend
from rollout.api.process_group.backend import ProcessGroupBackend
from rollout.common.options import EngineOptions
from rollout.core.engine_core import EngineCore
from rollout.core.seeds import Seeds
from rollout.core.start import start
from weight_sync.deadline import spawn
from weight_sync.manifest import Manifest
from weight_sync.receiver import Update


class RolloutEngine(UpdateGroupEngine):
    """Generates from its own copy of a model's weights, beside a trainer. Any thread may call it.

    `model` is a hub name, a folder or a live transformers model. No option is required. With `process_group`, the
    ranks of that group make one engine together. Each may then generate by itself, and all must give a command.
    """

    _backend: LocalBackend | ProcessGroupBackend

    def __init__(self, model: Any, tokenizer: Any = None, *, process_group: Any = None, **options: Any) -> None:
        if process_group is not None and not isinstance(process_group, torch.distributed.ProcessGroup):
            raise ValueError(f"process_group must be a group that this rank is in, not {process_group!r}")
        if process_group is not None and process_group.size() > 1:
            self._backend = backend = ProcessGroupBackend(process_group, model, tokenizer, options)
            weakref.finalize(self, spawn, backend.shutdown).atexit = False
            backend.finish_start(self, model)
            return
        if process_group is not None and options.get("tp_size") not in (None, 1):
            raise ValueError(f"{type(self).__name__} cannot run with this tp_size on a group of 1")
        parsed = EngineOptions.parse(options)
        core = EngineCore(start(model, tokenizer, parsed), parsed)
        self._backend = LocalBackend(core, Seeds(parsed.random_seed))

    def open_update(self, manifest: Manifest, in_flight: str = "wait") -> AbstractContextManager[Update]:
        """The receiving end of `WeightSync`."""
        return self._backend.open_update(manifest, in_flight)

    @property
    def keeps_adapter_apart(self) -> bool:
        """For `WeightSync`: the engine shares the base of a PEFT model, so it cannot take merged weights."""
        return isinstance(self._backend, LocalBackend) and self._backend.parts.copies[0].keeps_adapter_apart

    def __reduce__(self) -> NoReturn:
        """Its tensors span reserved addresses, which pickle would copy. And `datasets` caches by a pickle's hash."""
        raise TypeError(
            "a RolloutEngine cannot be pickled or copied: to call it from other processes, use RolloutClient.launch()"
        )

    def __exit__(self, *exception: object) -> None:
        if isinstance(self._backend, ProcessGroupBackend) and exception[0] is not None:
            self._backend.close()  # without waiting for the other ranks, which may be waiting for this one
        else:
            self.shutdown()
