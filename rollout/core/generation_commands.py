"""Pause, continue, abort and flush."""

from __future__ import annotations

from rollout.common import checks
from rollout.common.limits import MAX_NAME_LENGTH
from rollout.core.commands import Commands, command
from rollout.core.lifecycle import PAUSE_MODES
from rollout.weights.shared import SharedWeights


class GenerationCommands(Commands):
    @command
    def pause(self, mode: str) -> None:
        checks.choice("mode", mode, PAUSE_MODES)
        with self._exclusive(drained=mode == "wait"):
            self._state.pause()
            if mode == "abort":
                self._loop.abort_all()
            elif mode == "retract":
                self._retract()

    @command
    def unpause(self) -> None:
        with self._exclusive():
            if self._state.unwritten and not self._loop.idle:
                self._state.check_weights()
            if self._state.paused and isinstance(self._weights, SharedWeights):  # the trainer may have stepped
                self._invalidate_cache()
            self._warn_of_missing(self._state.unpause(), "between pause_generation and continue_generation")

    @command
    def abort(self, rid: str | None, abort_all: bool, within: float) -> None:
        if not checks.flag("abort_all", abort_all) and not isinstance(rid, str):
            raise ValueError(f"abort_request needs a rid, which is a string, or abort_all=True; got {rid!r}")
        checks.number("within", within, 0, 3600)
        with self._exclusive():
            if abort_all:
                self._loop.abort_all()
            elif rid:
                self._loop.abort(checks.string("rid", rid, MAX_NAME_LENGTH), within)

    @command
    def flush(self) -> None:
        with self._exclusive():
            for scheduler in self._schedulers:
                scheduler.flush_cache()

    @command
    def rest(self) -> None:
        self._loop.rest()
