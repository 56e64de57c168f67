"""Handing memory to the trainer and taking it back: release, resume and `awake` blocks."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from rollout.common import checks
from rollout.core.commands import Commands, command
from rollout.core.lifecycle import TAGS
from rollout.core.shield import POLL_SECONDS, check_interrupt
from rollout.errors import StateError
from rollout.weights.shared import SharedWeights


class MemoryCommands(Commands):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._awake = 0  # blocks that are open
        self._awake_lock = threading.Lock()
        self._cache_is_stale = False  # shared weights have changed, and the prefix cache has not been emptied yet

    @command
    def release(self, tags: Any, keep_weights: bool) -> int:
        tags = _parse_tags(tags)
        checks.flag("keep_weights", keep_weights)
        with self._exclusive(), torch.inference_mode():
            if self._state.computes and not self._loop.idle:
                raise StateError(
                    "the engine is generating, so its memory is in use: wait for the requests, "
                    "or first call pause_generation('retract') or abort_request(abort_all=True)"
                )
            freed = 0
            self._forget_lora_blocks()
            if "weights" in tags:  # first, because parking can fail
                # Before the attempt: if that fails on one device, another may have let go of its weights.
                if not keep_weights and not isinstance(self._weights, SharedWeights):
                    self._state.discard_weights(self._weights.names)
                freed += self._release_weights(keep_weights)
            self._state.release(tags)
            if tags != {"weights"}:
                self._retract()
                if "kv_cache" in tags:
                    for scheduler in self._schedulers:
                        scheduler.forget_memory()
                freed += sum(runner.release(cache="kv_cache" in tags) for runner in self._runners)
            self._refuse_stranded()
            if "cuda_graph" in tags and self._weights.device.type == "cuda":
                torch.cuda.empty_cache()  # our few temporaries, which another process could not get at
            return freed

    @command
    def resume(self, tags: Any) -> None:
        tags = _parse_tags(tags)
        with self._exclusive(), torch.inference_mode():
            waking = tags & self._state.released
            with ExitStack() as undo:
                # Mapped here rather than at the next step, so that a shortage is this call's error.
                if waking and waking == self._state.released:
                    for runner in self._runners:
                        if not runner.workspace.mapped:
                            runner.wake()
                            undo.callback(runner.release, cache=False)
                if "weights" in waking:
                    self._restore_weights()
                undo.pop_all()
            self._state.resume(tags)

    def awake(self) -> AbstractContextManager[None]:
        self._loop.check_caller()
        return self._shield.block(self._stay_awake(), lambda *_: None)

    def before_call(self) -> None:
        if self._loop.has_exclusive or isinstance(self._weights, SharedWeights):
            self._catch_up()

    @command
    def _catch_up(self) -> None:
        """After all that this thread has set off, such as the end of an update that was interrupted."""
        if not isinstance(self._weights, SharedWeights):
            return
        # An optimizer changes shared weights unseen, so a cached prefix may not outlive a call or an `awake` block.
        self._cache_is_stale |= self._weights.look() or not self._awake
        if self._cache_is_stale:
            with self._exclusive():
                self._invalidate_cache()
            self._cache_is_stale = False
        if self._awake and not self._loop.has_requests:  # otherwise the trainer has had no chance to step
            with self._exclusive():
                if not self._loop.has_requests and self._weights.values_changed():
                    self._invalidate_cache()

    @contextmanager
    def _stay_awake(self) -> Iterator[None]:
        while not self._awake_lock.acquire(timeout=POLL_SECONDS):  # another block may be waiting to end
            check_interrupt()
        try:
            self.resume(None)
            if isinstance(self._weights, SharedWeights) and not self._awake:
                with self._exclusive():
                    self._invalidate_cache()
            self._awake += 1
        finally:
            self._awake_lock.release()
        try:
            yield
        finally:
            with self._awake_lock:
                self._awake -= 1
                if not self._awake and not self._state.closed:
                    with self._exclusive(drained=True):
                        self.release(["kv_cache"], keep_weights=True)

    def _release_weights(self, keep: bool) -> int:
        with ExitStack() as undo:
            freed = 0
            for weights in self._copies:
                freed += weights.release(keep)
                if "weights" not in self._state.released:
                    undo.callback(weights.restore)
            undo.pop_all()
        return freed


def _parse_tags(tags: Any) -> set[str]:
    if isinstance(tags, str):
        tags = [tags]
    elif isinstance(tags, set | frozenset):
        tags = sorted(tags, key=str)
    names = [] if tags is None else checks.listing("tags", tags)
    return {checks.choice("a tag", name, TAGS) for name in names or TAGS}
