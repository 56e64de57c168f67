"""What all commands have in common: they run behind the interrupt shield, while no step is in flight."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

from rollout.core.loop import Loop
from rollout.core.shield import Shield
from rollout.errors import StateError
from rollout.models.layout import format_names
from rollout.models.parameters import Weights
from rollout.weights.update import Versions

logger = logging.getLogger("rollout")

P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound="Commands")


def command(method: Callable[Concatenate[C, P], T]) -> Callable[Concatenate[C, P], T]:
    """It is carried out whole or not at all, whenever its caller is interrupted."""

    @wraps(method)
    def shielded(self: C, /, *arguments: P.args, **options: P.kwargs) -> T:
        self._loop.check_caller()
        return self._shield.run(partial(method, self, *arguments, **options))

    return shielded


class Commands:
    """The base of the three groups of commands, which are for generation, memory and weights."""

    def __init__(self, loop: Loop, copies: Sequence[Weights], shield: Shield, versions: Versions) -> None:
        """Each replica has a copy of the weights. All are alike, so the first answers for them."""
        self._loop = loop
        self._state = loop.state
        self._copies = copies
        self._weights = copies[0]
        self._shield = shield
        self._versions = versions
        self._schedulers = [replica.scheduler for replica in loop.replicas]
        self._runners = [replica.runner for replica in loop.replicas]

    @contextmanager
    def _exclusive(self, drained: bool = False) -> Iterator[None]:
        with self._loop.exclusive_after_drain() if drained else self._loop.exclusive():
            if self._state.updating:
                raise StateError("an update is already open in this thread: leave its block first")
            yield

    def _retract(self) -> None:
        for scheduler in self._schedulers:
            scheduler.retract()

    def _invalidate_cache(self) -> None:
        """The weights or their version have changed, so no prefix that was computed so far may be reused."""
        for scheduler in self._schedulers:
            scheduler.change_weights(self._versions.current)

    def _forget_lora_blocks(self) -> None:
        for runner in self._runners:
            runner.forget_lora_blocks()

    def _restore_weights(self) -> None:
        """On every replica or on none."""
        with ExitStack() as undo:
            for weights in self._copies:
                keep = weights.parked
                weights.restore()
                undo.callback(weights.release, keep)
            undo.pop_all()

    def _refuse_stranded(self) -> None:
        """Fail the requests of an engine that has just become unable to compute, unless a pause tells them to wait."""
        if not self._state.paused:
            try:
                self._state.check_accepts_requests()
            except StateError as error:
                self._loop.fail_all(error)

    def _warn_of_missing(self, arrived: set[str], when: str) -> None:
        names = self._weights.names
        missing = names - arrived
        if arrived and missing:
            logger.warning(
                "Only %d of the model's %d tensors arrived %s. These keep their old values: %s",
                len(names) - len(missing),
                len(names),
                when,
                format_names(missing, 20),
            )
