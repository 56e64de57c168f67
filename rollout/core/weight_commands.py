"""Updates of the weights and of adapters, their versions, and what becomes of the samples that are running."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

from rollout.common import checks
from rollout.common.limits import MAX_WEIGHT_VALUES
from rollout.core.commands import Commands, command
from rollout.models.layout import format_names
from rollout.weights.update import ShieldedUpdate, Update, Versions, check_beneath
from weight_sync.manifest import Manifest
from weight_sync.receiver import IN_FLIGHT_MODES, MissingBaseError

T = TypeVar("T")


class WeightCommands(Commands):
    @command
    def run(self, work: Callable[[], T]) -> T:
        """For the parts of a command that need no exclusive access, but change torch's modes or take locks."""
        return work()

    def checksum(self) -> str:
        return self._read(self._weights.checksum)

    def leading_rows(self, name: str, truncate_size: int) -> list[Any]:
        checks.string("name", name)
        checks.integer("truncate_size", truncate_size, 1)

        def read() -> torch.Tensor:
            rows = torch.atleast_1d(self._weights.read(name))[:truncate_size]
            if rows.numel() > MAX_WEIGHT_VALUES:
                raise ValueError(f"that is {rows.numel()} values, over {MAX_WEIGHT_VALUES}: lower truncate_size")
            return rows.to("cpu", copy=True)

        return [row.tolist() for row in self._read(read)]  # by rows, so that other threads get a turn

    @command
    def _read(self, read: Callable[[], T]) -> T:
        with self._loop.exclusive():
            self._state.check_weights()
            return read()

    @command
    def rename_version(self, new_version: int | str, abort_all_requests: bool) -> int:
        if new_version is None:
            raise ValueError("new_version must be an integer or a string")
        Versions.check(new_version)
        checks.flag("abort_all_requests", abort_all_requests)
        with self._exclusive():
            if abort_all_requests:
                self._loop.abort_all()
            self._versions.advance(new_version)
            self._invalidate_cache()
            return self._versions.current

    # One update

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
        with self._exclusive(drained=in_flight == "wait"):
            self._check_base(manifest)
            transaction = None if manifest.announced else self._state.transaction

            def advance(version: int | str | None) -> int:
                if transaction is None:
                    return self._versions.advance(version)
                transaction.version = transaction.version if version is None else version
                return self._versions.current

            update = Update(self._copies, manifest, partial(self._make_way, in_flight), advance)
            self._state.open_update()
            try:
                yield update
            finally:
                self._state.close_update()
                self._conclude(update, manifest)

    def _check_base(self, manifest: Manifest) -> None:
        if manifest.base not in (None, self._state.base):
            raise MissingBaseError

    def _make_way(self, in_flight: str) -> None:
        """Just before the first byte is written, so that an update that is refused changes nothing."""
        if "weights" in self._state.released:
            self._restore_weights()
            self._state.resume({"weights"})
        self._disturb(in_flight)

    def _disturb(self, in_flight: str) -> None:
        self._forget_lora_blocks()
        if in_flight == "abort":
            self._loop.abort_all(held=False)
        elif in_flight == "retract":
            self._retract()

    def _conclude(self, update: Update, manifest: Manifest) -> None:
        update.close()
        if not update.touched or self._state.failure is not None:
            return
        self._invalidate_cache()
        self._state.finish_update(update, manifest, self._weights.distinct(self._state.unwritten))
        if not update.committed or self._state.transaction is not None:
            self._refuse_stranded()

    # Adapters

    @contextmanager
    def _adapter_update(self, manifest: Manifest, in_flight: str) -> Iterator[Update]:
        """It leaves the weights and their version alone. A new adapter disturbs no sample."""
        assert manifest.adapter is not None
        others = manifest.shapes.keys() - manifest.adapter_names
        if others:
            raise ValueError(f"an adapter comes by itself or with a whole model, not with {format_names(others)}")
        name, adapters = manifest.adapter["name"], self._weights.adapters
        while True:
            replaces = adapters.has(name)
            with self._exclusive(drained=replaces and in_flight == "wait"):
                if replaces != adapters.has(name):  # another thread was quicker
                    continue
                make_way = partial(self._disturb, in_flight if replaces else "in_place")
                update = Update(self._copies, manifest, make_way, lambda _: self._versions.current)
                check_beneath(manifest.adapter, self._weights, self._state.unwritten)
                self._state.open_update()
                try:
                    yield update
                finally:
                    self._state.close_update()
                    update.close()
                    if replaces and update.touched and self._state.failure is None:
                        self._invalidate_cache()
                return

    @command
    def unload_adapter(self, lora_name: str) -> None:
        """After the running samples, if one needs it. Those that need it and are held back by a pause fail."""
        adapter = self._weights.adapters.find(checks.string("lora_name", lora_name))
        with self._exclusive(drained=bool(self._loop.requests_using(adapter))):
            if adapter.loaded:
                self._loop.withdraw(adapter)
                for weights in self._copies:
                    weights.adapters.remove(lora_name)
                self._forget_lora_blocks()

    # Several updates as one transaction

    @command
    def begin_transaction(self) -> None:
        with self._exclusive():
            self._state.begin_transaction()

    @command
    def commit_transaction(self, weight_version: int | str | None) -> int:
        Versions.check(weight_version)
        with self._exclusive():
            transaction = self._state.commit_transaction()
            if transaction.refusal is not None:
                self._refuse_stranded()
                raise ValueError(f"the update is not committed, because one of its calls failed: {transaction.refusal}")
            if transaction.names:
                self._versions.advance(transaction.version if weight_version is None else weight_version)
                self._invalidate_cache()
                if not self._state.paused:
                    self._warn_of_missing(transaction.names, "between begin_weight_update and end_weight_update")
            return self._versions.current

    @contextmanager
    def noting_refusals(self) -> Iterator[None]:
        """Without one of its calls, a transaction would commit a mix of old and new weights."""
        transaction = self._state.transaction
        try:
            yield
        except BaseException as error:
            if transaction is not None:
                transaction.fail(str(error) or type(error).__name__)
            raise

    def fail_transaction(self, reason: str) -> None:
        transaction = self._state.transaction
        if transaction is not None:
            transaction.fail(reason)
