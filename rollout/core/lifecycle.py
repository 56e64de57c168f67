"""The engine's state machine: what holds now, the transitions that change it, and the calls that it rules out.

Several states can hold at once, and `name` reports the lowest of this table.

    State                  Entered by                            Left by
    ready
    paused                 pause                                 unpause
    released               release                               resume
    weights discarded      discard_weights                       finish_update, with all that is unwritten
    weights half written   finish_update, uncommitted or inside  the same, or commit_transaction
                           a transaction
    shut down              close
    failed                 fail
"""

from __future__ import annotations

from dataclasses import dataclass, field

from rollout.errors import ClosedError, StateError
from rollout.models.layout import format_names
from rollout.weights.update import Update, UpdateTransaction
from weight_sync.manifest import Manifest

TAGS = ("kv_cache", "weights", "cuda_graph")
PAUSE_MODES = ("abort", "wait", "retract", "in_place")


@dataclass
class Lifecycle:
    """Others read its fields, and change them only through the transitions."""

    paused: bool = False
    released: set[str] = field(default_factory=set)
    unwritten: set[str] = field(default_factory=set)  # weights that must arrive before anything is computed
    damage: str = ""  # how they came to be so
    base: str | None = None  # what the sender of the present weights calls them
    arrived: set[str] = field(default_factory=set)  # in this pause, from senders that announce no manifest
    updating: bool = False  # an update is open
    transaction: UpdateTransaction | None = None
    failure: BaseException | None = None
    closed: bool = False

    @property
    def name(self) -> str:
        states = {
            "failed": self.failure is not None,
            "shut down": self.closed,
            f"weights {self.damage}": self.unwritten,
            "released": self.released,
            "paused": self.paused,
        }
        return next((name for name, holds in states.items() if holds), "ready")

    @property
    def computes(self) -> bool:
        return not (self.paused or self.released or self.unwritten or self.closed)

    # Transitions

    def pause(self) -> None:
        self.paused = True

    def unpause(self) -> set[str]:
        """Returns the weights that arrived during the pause without a manifest."""
        self.paused = False
        arrived, self.arrived = self.arrived, set()
        return arrived

    def release(self, tags: set[str]) -> None:
        self.released |= tags

    def resume(self, tags: set[str]) -> None:
        self.released -= tags

    def discard_weights(self, names: set[str]) -> None:
        self.unwritten = names
        self.damage = "discarded"
        self.base = None
        if self.transaction is not None:
            self.transaction.names.clear()

    def open_update(self) -> None:
        self.updating = True

    def close_update(self) -> None:
        self.updating = False

    def finish_update(self, update: Update, manifest: Manifest, unwritten: set[str]) -> None:
        """After an update that has written something. `unwritten` is our own, recounted for the head's new tying."""
        self.base = manifest.name if update.committed else None
        if manifest.announced:
            self.transaction = None
            self.arrived = set()
        elif update.committed and self.paused:
            self.arrived |= update.names

        if update.committed and self.transaction is None:
            self.unwritten = unwritten - update.names
            return
        if self.transaction is not None:
            self.transaction.names |= update.names
            if not update.committed:
                self.transaction.refusal = "it stopped half way"
        self.unwritten = unwritten | update.names
        self.damage = "half written"

    def begin_transaction(self) -> None:
        """What an earlier one wrote without reaching its end stays half written."""
        self.transaction = UpdateTransaction()

    def commit_transaction(self) -> UpdateTransaction:
        """It ends either way, but one with a `refusal` leaves its weights half written."""
        transaction, self.transaction = self.transaction, None
        if transaction is None:
            raise StateError("no update has begun, or a full one has replaced it: call begin_weight_update() first")
        if transaction.refusal is None:
            self.unwritten -= transaction.names
        return transaction

    def close(self) -> None:
        self.closed = True

    def fail(self, error: BaseException) -> None:
        """The first failure is the cause."""
        self.failure = self.failure or error

    # Guards

    def check_alive(self) -> None:
        if self.failure is not None:
            raise ClosedError(f"the engine has failed ({self.failure!r}); create a new one") from self.failure
        if self.closed:
            raise ClosedError("the engine is shut down; create a new one")

    def check_weights(self) -> None:
        self.check_alive()
        if self.transaction is not None and self.transaction.names:
            raise StateError(
                "the engine's weights are half written, by an update that has begun: "
                "finish it with end_weight_update(), or send a full update"
            )
        if self.unwritten:
            raise StateError(
                f"the engine's weights are {self.damage}, and {format_names(self.unwritten)} must still be written: "
                "send a full update, with WeightSync.push() or update_weights_from_disk()"
            )

    def check_accepts_requests(self) -> None:
        if self.paused and self.transaction is not None:  # they wait for its end
            self.check_alive()
        else:
            self.check_weights()
        if self.released:
            raise StateError(
                f"the engine is released ({', '.join(sorted(self.released))}): "
                "call resume_memory_occupation(), or generate inside `with engine.awake():`"
            )
