"""The commands that change the engine's state. Each runs behind the shield, while no step is in flight."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from rollout import checks
from rollout.errors import StateError
from rollout.lifecycle import PAUSE_MODES, TAGS
from rollout.limits import MAX_NAME_LENGTH
from rollout.loop import Loop
from rollout.models.shared import SharedWeights
from rollout.models.weights import Weights, some
from rollout.shield import POLL_SECONDS, Shield, check_interrupt
from rollout.update import Series, ShieldedUpdate, Update, Versions, check_beneath
from weight_sync.manifest import Manifest
from weight_sync.receiver import IN_FLIGHT_MODES, MissingBaseError

logger = logging.getLogger("rollout")

P = ParamSpec("P")
T = TypeVar("T")


def _command(method: Callable[Concatenate[Control, P], T]) -> Callable[Concatenate[Control, P], T]:
    """It is carried out whole or not at all, whenever its caller is interrupted."""

    @wraps(method)
    def shielded(self: Control, /, *arguments: P.args, **options: P.kwargs) -> T:
        self._loop.check_caller()
        return self._shield.run(partial(method, self, *arguments, **options))

    return shielded


class Control:
    def __init__(self, loop: Loop, copies: Sequence[Weights]) -> None:
        """Each replica has a copy of the weights. All are alike, so the first answers for them."""
        self._loop, self._state, self._copies, self._weights = loop, loop.state, copies, copies[0]
        self._schedulers = [replica.scheduler for replica in loop.replicas]
        self._runners = [replica.runner for replica in loop.replicas]
        self.versions = Versions()
        self._updating = False
        self._base: str | None = None  # what the sender of the present weights calls them
        self._arrived: set[str] = set()  # in this pause, from senders that announce no manifest
        self._changed_unseen = False  # shared weights have, and what was computed is not yet forgotten
        self._awake = 0
        self._awake_lock = threading.Lock()
        self._shield = Shield(self._weights.device)
        loop.on_end = self._shield.stop

    @property
    def updating(self) -> bool:
        return self._updating

    @contextmanager
    def _turn(self, settled: bool = False) -> Iterator[None]:
        with self._loop.settled_turn() if settled else self._loop.turn():
            if self._updating:
                raise StateError("an update is already open in this thread: leave its block first")
            yield

    @_command
    def pause(self, mode: str) -> None:
        checks.choice("mode", mode, PAUSE_MODES)
        with self._turn():
            self._state.paused = True
            if mode == "abort":
                self._loop.abort_all()
            elif mode == "retract":
                self._retract()

    @_command
    def proceed(self) -> None:
        with self._turn():
            if self._state.unwritten and not self._loop.idle:
                self._state.check_weights()
            if self._state.paused and isinstance(self._weights, SharedWeights):  # the trainer may have stepped
                self._change_weights(self.versions.current)
            self._state.paused = False
            arrived, self._arrived = self._arrived, set()
            self._warn_of_missing(arrived, "between pause_generation and continue_generation")

    def before_call(self) -> None:
        if self._loop.in_own_turn or isinstance(self._weights, SharedWeights):
            self._catch_up()

    @_command
    def _catch_up(self) -> None:
        """After all that this thread has set off, such as the end of an update that was interrupted."""
        # An optimizer changes shared weights unseen, so a cached prefix may not outlive a call or an `awake` block.
        if isinstance(self._weights, SharedWeights):
            self._changed_unseen |= self._weights.look() or not self._awake
            if self._changed_unseen:
                self._forget_computed()
                self._changed_unseen = False
            if self._awake and self._loop.idle:  # otherwise the trainer has had no chance to step
                with self._turn():
                    if self._loop.idle and self._weights.values_changed():
                        self._change_weights(self.versions.current)

    @_command
    def run(self, work: Callable[[], T]) -> T:
        """For the parts of a command that need no turn, but change torch's modes or take other libraries' locks."""
        return work()

    @_command
    def rest(self) -> None:
        self._loop.rest()

    @_command
    def read_weights(self, read: Callable[[Weights], T]) -> T:
        with self._loop.turn():
            self._state.check_weights()
            return read(self._weights)

    def shut_down(self, close: Callable[[], object]) -> None:
        if self._loop.takes_commands:
            self._shield.run(close)
            self._shield.join()
        else:
            close()

    def _forget_computed(self) -> None:
        with self._turn():
            self._change_weights(self.versions.current)

    @_command
    def abort(self, rid: str | None, abort_all: bool, within: float) -> None:
        if not checks.flag("abort_all", abort_all) and not isinstance(rid, str):
            raise ValueError(f"abort_request needs a rid, which is a string, or abort_all=True; got {rid!r}")
        checks.number("within", within, 0, 3600)
        with self._turn():
            if abort_all:
                self._loop.abort_all()
            elif rid:
                self._loop.abort(checks.string("rid", rid, MAX_NAME_LENGTH), within)

    @_command
    def rename_version(self, version: int | str, abort_all: bool) -> int:
        if version is None:
            raise ValueError("new_version must be an integer or a string")
        Versions.check(version)
        checks.flag("abort_all_requests", abort_all)
        with self._turn():
            if abort_all:
                self._loop.abort_all()
            self._change_weights(self.versions.advance(version))
            return self.versions.current

    @_command
    def flush(self) -> None:
        with self._turn():
            for scheduler in self._schedulers:
                scheduler.pool.flush()

    @_command
    def release(self, tags: Any, keep_weights: bool) -> int:
        tags = _parse_tags(tags)
        checks.flag("keep_weights", keep_weights)
        with self._turn(), torch.inference_mode():
            if self._state.computes and not self._loop.idle:
                raise StateError(
                    "the engine is generating, so its memory is in use: wait for the requests, "
                    "or first call pause_generation('retract') or abort_request(abort_all=True)"
                )
            freed = 0
            self._forget_planes()
            if "weights" in tags:  # first, because parking can fail
                # Before the attempt: if that fails on one device, another may have let go of its weights.
                if not keep_weights and not isinstance(self._weights, SharedWeights):
                    self._state.unwritten, self._state.damage = self._weights.names, "discarded"
                    self._base = None
                    if (series := self._state.series) is not None:
                        series.names.clear()
                freed += self._release_weights(keep_weights)
            self._state.released |= tags
            if tags != {"weights"}:
                self._retract()
                for scheduler in self._schedulers if "kv_cache" in tags else ():
                    scheduler.pool.empty()
                freed += sum(runner.release(cache="kv_cache" in tags) for runner in self._runners)
            self._refuse_stranded()
            if "cuda_graph" in tags and self._weights.device.type == "cuda":
                torch.cuda.empty_cache()  # our few temporaries, which another process could not get at
            return freed

    @_command
    def resume(self, tags: Any) -> None:
        tags = _parse_tags(tags)
        with self._turn(), torch.inference_mode():
            waking = tags & self._state.released
            # Mapped here rather than at the next step, so that a shortage is this call's error.
            with ExitStack() as undo:
                for runner in self._runners if waking and waking == self._state.released else ():
                    if not runner.workspace.mapped:
                        runner.wake()
                        undo.callback(runner.release, cache=False)
                if "weights" in waking:
                    self._restore_weights()
                undo.pop_all()
            self._state.released -= tags

    def _release_weights(self, keep: bool) -> int:
        with ExitStack() as undo:
            freed = 0
            for weights in self._copies:
                freed += weights.release(keep)
                if "weights" not in self._state.released:
                    undo.callback(weights.restore)
            undo.pop_all()
        return freed

    def _restore_weights(self) -> None:
        with ExitStack() as undo:
            for weights in self._copies:
                keep = weights.parked
                weights.restore()
                undo.callback(weights.release, keep)
            undo.pop_all()

    def awake(self) -> AbstractContextManager[None]:
        self._loop.check_caller()
        return self._shield.block(self._stay_awake(), lambda *_: None)

    @contextmanager
    def _stay_awake(self) -> Iterator[None]:
        while not self._awake_lock.acquire(timeout=POLL_SECONDS):  # another block may be waiting to end
            check_interrupt()
        try:
            self.resume(None)
            if isinstance(self._weights, SharedWeights) and not self._awake:
                self._forget_computed()
            self._awake += 1
        finally:
            self._awake_lock.release()
        try:
            yield
        finally:
            with self._awake_lock:
                self._awake -= 1
                if not self._awake and not self._state.closed:
                    with self._turn(settled=True):
                        self.release(["kv_cache"], keep_weights=True)

    def shielded(self, block: AbstractContextManager[Update]) -> AbstractContextManager[ShieldedUpdate]:
        """For a block around `update`."""
        self._loop.check_caller()
        return self._shield.block(block, ShieldedUpdate)

    @contextmanager
    def update(self, manifest: Manifest, in_flight: str) -> Iterator[Update]:
        checks.choice("in_flight", in_flight, IN_FLIGHT_MODES)
        if manifest.adapter is not None and not manifest.announced:
            with self._adapter_update(manifest, in_flight) as update:
                yield update
            return
        self._check_base(manifest)  # before the wait too, so that the sender's full push comes sooner
        with self._turn(settled=in_flight == "wait"):
            self._check_base(manifest)
            series = None if manifest.announced else self._state.series

            def advance(version: int | str | None) -> int:
                if series is None:
                    return self.versions.advance(version)
                series.version = series.version if version is None else version
                return self.versions.current

            update = Update(self._copies, manifest, lambda: self._make_way(in_flight), advance)
            self._updating = True
            try:
                yield update
            finally:
                self._updating = False
                self._conclude(update, manifest)

    @contextmanager
    def _adapter_update(self, manifest: Manifest, in_flight: str) -> Iterator[Update]:
        """It leaves the weights and their version alone. A new adapter disturbs no sample."""
        assert manifest.adapter is not None
        if others := manifest.shapes.keys() - manifest.adapter_names:
            raise ValueError(f"an adapter comes by itself or with a whole model, not with {some(others)}")
        name, adapters = manifest.adapter["name"], self._weights.adapters
        while True:
            replaces = adapters.has(name)
            with self._turn(settled=replaces and in_flight == "wait"):
                if replaces != adapters.has(name):  # another thread was quicker
                    continue
                make_way = partial(self._disturb, in_flight if replaces else "in_place")
                update = Update(self._copies, manifest, make_way, lambda _: self.versions.current)
                check_beneath(manifest.adapter, self._weights, self._state.unwritten)
                self._updating = True
                try:
                    yield update
                finally:
                    self._updating = False
                    update.close()
                    if replaces and update.touched and self._state.failure is None:
                        self._change_weights(self.versions.current)
                return

    @_command
    def unload_adapter(self, name: str) -> None:
        """After the running samples. Those that a pause or a release holds back fail, if they need it."""
        adapter = self._weights.adapters.find(checks.string("lora_name", name))
        with self._turn(settled=True):
            if adapter.loaded:
                self._loop.withdraw(adapter)
                for weights in self._copies:
                    weights.adapters.remove(name)
                self._forget_planes()

    @_command
    def begin(self) -> None:
        """What an earlier series wrote without reaching its end stays half written."""
        with self._turn():
            self._state.series = Series()

    @_command
    def end(self, version: int | str | None) -> int:
        Versions.check(version)
        with self._turn():
            state, series = self._state, self._state.series
            if series is None:
                raise StateError("no update has begun, or a full one has replaced it: call begin_weight_update() first")
            state.series = None
            if series.refusal is not None:
                self._refuse_stranded()
                raise ValueError(f"the update is not committed, because one of its calls failed: {series.refusal}")
            if series.names:
                state.unwritten -= series.names
                self._change_weights(self.versions.advance(series.version if version is None else version))
                if not state.paused:
                    self._warn_of_missing(series.names, "between begin_weight_update and end_weight_update")
            return self.versions.current

    @contextmanager
    def noting_refusals(self) -> Iterator[None]:
        """Without one of its calls, a series would commit a mix of old and new weights."""
        series = self._state.series
        try:
            yield
        except BaseException as error:
            if series is not None:
                series.fail(str(error) or type(error).__name__)
            raise

    def fail_series(self, reason: str) -> None:
        if (series := self._state.series) is not None:
            series.fail(reason)

    def _check_base(self, manifest: Manifest) -> None:
        if manifest.base not in (None, self._base):
            raise MissingBaseError

    def _warn_of_missing(self, arrived: set[str], when: str) -> None:
        names = self._weights.names
        if arrived and (missing := names - arrived):
            logger.warning(
                "Only %d of the model's %d tensors arrived %s. These keep their old values: %s",
                len(names) - len(missing), len(names), when, some(missing, 20),
            )  # fmt: skip

    def _make_way(self, in_flight: str) -> None:
        """Just before the first byte is written, so that an update that is refused changes nothing."""
        if "weights" in self._state.released:
            self._restore_weights()
            self._state.released.remove("weights")
        self._disturb(in_flight)

    def _disturb(self, in_flight: str) -> None:
        self._forget_planes()
        if in_flight == "abort":
            self._loop.abort_all(held=False)
        elif in_flight == "retract":
            self._retract()

    def _forget_planes(self) -> None:
        for runner in self._runners:
            runner.forget_planes()

    def _retract(self) -> None:
        for scheduler in self._schedulers:
            scheduler.retract()

    def _change_weights(self, version: int) -> None:
        for scheduler in self._schedulers:
            scheduler.change_weights(version)

    def _conclude(self, update: Update, manifest: Manifest) -> None:
        update.close()
        if not update.touched or self._state.failure is not None:
            return
        state = self._state
        self._change_weights(self.versions.current)
        self._base = manifest.name if update.committed else None
        if manifest.announced:
            state.series, self._arrived = None, set()
        elif update.committed and state.paused:
            self._arrived |= update.names
        if update.committed and state.series is None:
            state.unwritten = self._weights.distinct(state.unwritten) - update.names
            return
        if state.series is not None:
            state.series.names |= update.names
            if not update.committed:
                state.series.refusal = "it stopped half way"
        state.unwritten, state.damage = self._weights.distinct(state.unwritten) | update.names, "half written"
        self._refuse_stranded()

    def _refuse_stranded(self) -> None:
        """Fail the requests of an engine that has just become unable to compute, unless a pause tells them to wait."""
        if not self._state.paused:
            try:
                self._state.check_accepts_requests()
            except StateError as error:
                self._loop.fail_all(error)


def _parse_tags(tags: Any) -> set[str]:
    names = [tags] if isinstance(tags, str) else [] if tags is None else tags
    names = sorted(names, key=str) if isinstance(names, set | frozenset) else checks.listing("tags", names)
    return {checks.choice("a tag", name, TAGS) for name in names or TAGS}
