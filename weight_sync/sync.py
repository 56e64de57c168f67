"""The trainer's side of an update."""

from collections.abc import Sequence
from contextlib import ExitStack

from torch import nn

from weight_sync.receiver import IN_FLIGHT_MODES, Receiver, is_version_number
from weight_sync.sources import ModelSource

_TRANSPORTS = ("auto", "direct")


class WeightSync:
    """Pushes a model's current weights to an engine, or to a list of them.

    `model` is what the trainer holds, wrappers and adapters included. It is only ever read.
    """

    def __init__(self, model: nn.Module, engines: Receiver | Sequence[Receiver], transport: str = "auto") -> None:
        if transport not in _TRANSPORTS:
            raise ValueError(
                f"transport {transport!r} is not available: use 'auto' or 'direct', with engines in this process"
            )
        if not isinstance(model, nn.Module):
            raise ValueError(f"model must be a torch module, not {type(model).__name__}")
        self._engines = _in_locking_order(engines)
        self._source: ModelSource | None = ModelSource(model)

    def push(self, version: int | str | None = None, in_flight: str = "wait") -> int:
        """Send the model as it is now, and return the version that every engine then serves.

        `version` defaults to one more than the highest being served. `in_flight` says what becomes of running
        samples: they finish first ("wait"), end with what they have ("abort"), or go on under the new weights with
        their KV recomputed ("retract") or kept ("in_place").
        """
        engines, source = self._engines, self._source
        if source is None:
            raise RuntimeError("this WeightSync is closed: create a new one to push again")
        if in_flight not in IN_FLIGHT_MODES:
            raise ValueError(f"in_flight must be one of {', '.join(IN_FLIGHT_MODES)}, not {in_flight!r}")
        if not (version is None or isinstance(version, str) or (type(version) is int and 0 <= version < 10**18)):
            raise ValueError(f"version must be a non-negative integer or a string, not {version!r}")

        # Both can refuse the model, which should happen before any running sample is disturbed.
        manifest, buckets = source.manifest(), source.buckets()
        with ExitStack() as stack:
            updates = [stack.enter_context(engine.open_update(manifest, in_flight)) for engine in engines]
            version = _common_version(version, [engine.weight_version for engine in engines])
            for bucket in buckets:
                for update in updates:
                    update.write(bucket)
                del bucket  # free merged tensors before the next ones are made
            numbers = [update.commit(version) for update in updates]
        return numbers[0]

    def close(self) -> None:
        """Let go of the model and the engines, which keep running. Closing twice is harmless."""
        self._source = None
        self._engines = []

    def __enter__(self) -> "WeightSync":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _in_locking_order(engines: Receiver | Sequence[Receiver]) -> list[Receiver]:
    """Each engine once, in an order that all threads share: an open update is a lock, and a push holds several."""
    listed = list(engines) if isinstance(engines, Sequence) else [engines]
    if not listed:
        raise ValueError("there is no engine to push to")
    for engine in listed:
        if not hasattr(engine, "open_update"):
            raise ValueError(f"expected an engine or a list of engines, not {type(engine).__name__}")
    return sorted({id(engine): engine for engine in listed}.values(), key=id)


def _common_version(requested: int | str | None, current: list[int]) -> int | str:
    if requested is None:
        return max(current) + 1
    if isinstance(requested, str) and not is_version_number(requested) and len(set(current)) > 1:
        raise ValueError(
            f"the engines are at versions {sorted(current)}, and the label {requested!r} gives them no common "
            "number: push once without a label"
        )
    return requested
