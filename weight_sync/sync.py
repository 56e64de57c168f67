"""The trainer's side of an update."""

import hashlib
import uuid
import weakref
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from torch import nn

from weight_sync.consensus import RankConsensus
from weight_sync.manifest import OWN_ADAPTER, Manifest
from weight_sync.modes import keeping_grad_mode
from weight_sync.receiver import IN_FLIGHT_MODES, MissingBaseError, Receiver, Update, is_version_number
from weight_sync.sources.function import FunctionReading, FunctionSource, NamedTensors
from weight_sync.sources.model import ModelSource, Reading
from weight_sync.transport import remote
from weight_sync.transport.selection import TRANSPORTS, Links, handle_device

AnyReading = Reading | FunctionReading


@dataclass(frozen=True)
class _Base:
    """What the last push left in the engines."""

    manifest: Manifest
    fingerprints: dict[str, float]  # of this rank's parts of the tensors that no training step changes

    def fits(self, manifest: Manifest) -> bool:
        return (self.manifest.shapes, self.manifest.tied) == (manifest.shapes, manifest.tied)


class WeightSync:
    """Pushes a model's current weights to an engine or a client, or to a list of them. docs/sync.md is the manual.

    `model` is what the trainer holds, wrappers, shards and adapters included. It is only ever read.
    It may also be a function that yields (Hugging Face name, whole tensor) pairs.
    With `adapter`, its LoRA adapter is not merged, but becomes the resident adapter of that name.
    """

    def __init__(
        self,
        model: nn.Module | NamedTensors,
        engines: Any,
        transport: str = "auto",
        *,
        timeout: float = 600,
        address: str | None = None,
        all_ranks: bool = True,
        adapter: str | None = None,
    ) -> None:
        if transport not in TRANSPORTS:
            raise ValueError(f"transport must be one of {', '.join(TRANSPORTS)}, not {transport!r}")
        if not callable(model):
            raise ValueError(
                f"model must be a torch module, or a function that yields named tensors, not {type(model).__name__}"
            )
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout <= 86400:
            raise ValueError(f"timeout must be a number of seconds, above 0 and at most 86400, not {timeout!r}")
        if adapter is not None and not (isinstance(adapter, str) and adapter):
            raise ValueError(f"adapter must be a name, not {adapter!r}")
        self._engines, self._clients = _sort_out(engines, transport)
        self._source: ModelSource | FunctionSource | None
        if isinstance(model, nn.Module):
            if adapter is None and any(getattr(engine, "keeps_adapter_apart", False) for engine in self._engines):
                adapter = OWN_ADAPTER
            self._source = ModelSource(model)
            if adapter is not None:
                self._source.read(adapter)  # to refuse it at set-up
        elif adapter is None:
            self._source = FunctionSource(model)
        else:
            raise ValueError("adapter needs a PEFT model: a function yields whole weights, with any adapter merged")
        self._adapter = adapter
        if self._source.sharded and not all_ranks:
            raise ValueError("the model is sharded, so every rank has to push: all_ranks cannot be False")
        # A rank that fills engines of its own from a whole model has nothing to agree on.
        may_gather = self._source.sharded or isinstance(self._source, FunctionSource)
        needs_others = may_gather or bool(self._clients) or not self._engines
        self._timeout, self._together = timeout, all_ranks and needs_others
        if not (self._engines or self._clients or RankConsensus.find(all_ranks, timeout).count > 1):
            raise ValueError("there is no engine to push to")
        self._links = Links(transport, timeout, address)
        weakref.finalize(self, self._links.close).atexit = False
        self._base: _Base | None = None

    @keeping_grad_mode()
    def push(self, version: int | str | None = None, in_flight: str = "wait") -> int:
        """Send the model as it is now, and return the version that every engine then serves. Every rank calls it.

        `version` defaults to one more than the highest being served. `in_flight` says what becomes of running
        samples: they finish first ("wait"), end with what they have ("abort"), or go on under the new weights with
        their KV recomputed ("retract") or kept ("in_place").
        """
        ranks = RankConsensus.find(self._together, self._timeout)
        reading, manifest, base, servers = self._plan(ranks, version, in_flight)
        try:
            try:
                number = self._send(reading, manifest, servers, ranks, version, in_flight)
            except MissingBaseError:
                number = self._send(reading, base.manifest, servers, ranks, version, in_flight)
        except BaseException:
            self._links.close()  # a bucket may be on its way
            raise
        self._base = base
        return number

    def close(self) -> None:
        """Free the staging buffers and let go of the model and the engines, which keep running."""
        self._links.close()
        self._source, self._engines, self._clients = None, [], []

    def __enter__(self) -> "WeightSync":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _plan(
        self, ranks: RankConsensus, version: int | str | None, in_flight: str
    ) -> tuple[AnyReading, Manifest, _Base, list[remote.Server]]:
        """Before any sample is disturbed: what to send, what that will leave, and the servers that this rank serves."""
        reading: AnyReading
        servers: dict[str, remote.Server] = {}
        last, fingerprints = self._base, {}

        def look() -> dict[str, Any]:
            """All that can be refused is refused in here, so that the other ranks hear of it."""
            nonlocal reading
            if self._source is None:
                raise RuntimeError("this WeightSync is closed: create a new one to push again")
            _check_arguments(version, in_flight)
            reading = self._source.read(self._adapter)
            if reading.sharded and not self._together:
                raise ValueError("the model has been sharded, so every rank has to push: create a new WeightSync")
            fingerprints.update(reading.fingerprints())
            known = last.fingerprints if last is not None and last.fits(reading.manifest()) else {}
            answers = [remote.ask(client.channel, self._timeout) for client in self._clients]
            magnitudes = reading.magnitudes()
            servers.update({server.id: server for server in (answer() for answer in answers)})
            outline = reading.outline() if ranks.count > 1 else None
            return {
                "common": {"version": version, "in_flight": in_flight, "their models or adapters": outline},
                "magnitudes": magnitudes,
                "contents": _contents(reading, fingerprints),
                "unchanged": [name for name, value in fingerprints.items() if known.get(name) == value],
                "near": {name: handle_device(server, reading.device) is not None for name, server in servers.items()},
            }

        agreed = ranks.agree(look, _combine_looks)
        full = replace(reading.manifest(), magnitudes=agreed["magnitudes"], name=agreed["name"] or uuid.uuid4().hex)
        manifest, unchanged = full, set(agreed["unchanged"])
        if unchanged and last is not None:
            shapes = {name: shape for name, shape in full.shapes.items() if name not in unchanged}
            sizes = {name: size for name, size in full.magnitudes.items() if name not in unchanged}
            manifest = replace(full, shapes=shapes, magnitudes=sizes, full=False, base=last.manifest.name)
        own = [server for name, server in servers.items() if agreed["senders"][name] == ranks.rank]
        return reading, manifest, _Base(full, fingerprints), own

    def _send(
        self,
        reading: AnyReading,
        manifest: Manifest,
        servers: list[remote.Server],
        ranks: RankConsensus,
        version: int | str | None,
        in_flight: str,
    ) -> int:
        blocks: list[Generator[Update, None, None]] = []
        try:
            updates: list[Update] = []

            def open_all() -> list[int] | None:
                links = self._links.to(servers, reading.manifest().shapes, reading.device) if servers else []
                try:
                    for receiver in (*self._engines, *links):
                        blocks.append(_opened(receiver, manifest, in_flight))
                        updates.append(next(blocks[-1]))
                except MissingBaseError:
                    return None
                return [e.weight_version for e in self._engines] + [v for link in links for v in link.weight_versions]

            versions = ranks.agree(open_all, _combine_versions)
            if versions is None:
                raise MissingBaseError
            version = _common_version(version, versions)

            # No engine commits unless every rank got through: what was gathered from a failing one may be wrong.
            ranks.agree(lambda: reading.deliver(manifest.shapes, [update.write for update in updates]), len)

            def commit_all() -> list[int]:
                numbers = [update.commit(version) for update in updates]
                for block in reversed(blocks):  # before the other ranks go on to generate
                    next(block, None)
                return numbers

            return int(ranks.agree(commit_all, lambda lists: max(max(each, default=0) for each in lists)))
        finally:
            for block in reversed(blocks):
                block.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a WeightSync cannot be pickled or copied: create one in each process")


def _opened(receiver: Receiver, manifest: Manifest, in_flight: str) -> Generator[Update, None, None]:
    """An open update. An ExitStack would lose it to an interrupt that comes just as it is entered or left."""
    with receiver.open_update(manifest, in_flight) as update:
        yield update


def _check_arguments(version: Any, in_flight: Any) -> None:
    if in_flight not in IN_FLIGHT_MODES:
        raise ValueError(f"in_flight must be one of {', '.join(IN_FLIGHT_MODES)}, not {in_flight!r}")
    if not (version is None or isinstance(version, str) or (type(version) is int and 0 <= version < 10**18)):
        raise ValueError(f"version must be a non-negative integer or a string, not {version!r}")


def _contents(reading: AnyReading, fingerprints: dict[str, float]) -> str | None:
    """Of a frozen base beneath an adapter. Named by this, it can be shared by the senders of several adapters."""
    manifest = reading.manifest()
    if manifest.adapter is None or manifest.shapes.keys() - fingerprints.keys() - manifest.adapter_names:
        return None
    return hashlib.sha256(repr(sorted(fingerprints.items())).encode()).hexdigest()


def _combine_looks(looks: list[dict[str, Any]]) -> dict[str, Any]:
    """A server is served by the first rank that can reach it by handles, or else by the first that knows it."""
    for rank, look in enumerate(looks):
        for what, value in look["common"].items():
            if value != looks[0]["common"][what]:
                raise ValueError(
                    f"ranks 0 and {rank} differ in {what}, but all ranks make one push together; "
                    "ranks that push by themselves need WeightSync(..., all_ranks=False)"
                )
    contents = [look["contents"] for look in looks]
    offers = sorted((not near, rank, name) for rank, look in enumerate(looks) for name, near in look["near"].items())
    return {
        "magnitudes": {name: max(look["magnitudes"][name] for look in looks) for name in looks[0]["magnitudes"]},
        "unchanged": sorted(set.intersection(*(set(look["unchanged"]) for look in looks))),
        "name": "" if None in contents else hashlib.sha256("".join(contents).encode()).hexdigest(),
        "senders": {name: rank for _, rank, name in reversed(offers)},
    }


def _combine_versions(lists: list[Any]) -> list[int] | None:
    """None if any rank has an engine that lacks the base."""
    return None if None in lists else sorted(set().union(*lists))


def _sort_out(given: Any, transport: str) -> tuple[list[Receiver], list[Any]]:
    """Engines and clients, each once. The order is one that all threads share, because an open update is a lock."""
    listed = list(given) if isinstance(given, Sequence) else [given]
    engines, clients = [], []
    for _, each in sorted({id(each): each for each in listed}.items()):
        if hasattr(each, "open_update") and transport in ("auto", "direct"):
            engines.append(each)
        elif hasattr(each, "channel") and transport != "direct":
            clients.append(each)
        elif hasattr(each, "open_update") or hasattr(each, "channel"):
            where = "in this process" if transport == "direct" else "in another process, through a RolloutClient"
            raise ValueError(f"transport {transport!r} is only for an engine {where}; use 'auto'")
        else:
            raise ValueError(f"expected an engine, a client or a list of them, not {type(each).__name__}")
    return engines, clients


def _common_version(requested: int | str | None, current: list[int]) -> int | str:
    if not current:
        raise ValueError("no rank has an engine to push to")
    if requested is None:
        return max(current) + 1
    if isinstance(requested, str) and not is_version_number(requested) and len(current) > 1:
        raise ValueError(
            f"the engines are at versions {current}, and the label {requested!r} gives them no common "
            "number: push once without a label"
        )
    return requested
