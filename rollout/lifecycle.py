"""The one state machine for pause, release and updates: what holds now, and which calls that rules out."""

from __future__ import annotations

from dataclasses import dataclass, field

from rollout.errors import ClosedError, StateError
from rollout.models.weights import some
from rollout.update import Series

TAGS = ("kv_cache", "weights", "cuda_graph")
PAUSE_MODES = ("abort", "retract", "in_place")


@dataclass
class Lifecycle:
    paused: bool = False
    released: set[str] = field(default_factory=set)
    unwritten: set[str] = field(default_factory=set)  # weights that must arrive before anything is computed
    damage: str = ""  # how they came to be so
    series: Series | None = None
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

    def check_alive(self) -> None:
        if self.failure is not None:
            raise ClosedError(f"the engine has failed ({self.failure!r}); create a new one") from self.failure
        if self.closed:
            raise ClosedError("the engine is shut down; create a new one")

    def check_weights(self) -> None:
        self.check_alive()
        if self.series is not None and self.series.names:
            raise StateError(
                "the engine's weights are half written, by an update that has begun: "
                "finish it with end_weight_update(), or send a full update"
            )
        if self.unwritten:
            raise StateError(
                f"the engine's weights are {self.damage}, and {some(self.unwritten)} must still be written: "
                "send a full update, with WeightSync.push() or update_weights_from_disk()"
            )

    def check_accepts_requests(self) -> None:
        if self.paused and self.series is not None:  # they wait for its end
            self.check_alive()
        else:
            self.check_weights()
        if self.released:
            raise StateError(
                f"the engine is released ({', '.join(sorted(self.released))}): "
                "call resume_memory_occupation(), or generate inside `with engine.awake():`"
            )
