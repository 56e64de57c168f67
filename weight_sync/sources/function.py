"""A function that yields a model's whole tensors, as Megatron's bridges do, as a source of manifests and buckets."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from statistics import mode
from typing import Any

import torch

from weight_sync.manifest import Bucket, Manifest
from weight_sync.sources import survey
from weight_sync.sources.shards import PLAIN_TYPES

NamedTensors = Callable[[], Iterable[tuple[str, torch.Tensor]]]

_HEAD = "lm_head.weight"


class FunctionSource:
    """The function runs twice for a push: once so that all can be checked before any is written, and once to send."""

    sharded = False  # as far as anyone can tell

    def __init__(self, function: NamedTensors, bucket_bytes: int = 256 << 20) -> None:
        self._function = function
        self._bucket_bytes = bucket_bytes

    def read(self, adapter: str | None = None) -> "FunctionReading":
        return FunctionReading(self)

    @contextmanager
    def buckets(self) -> Iterator[Iterator[Bucket]]:
        """The function always runs to its end, because other ranks may wait for this one in its gathers."""
        given = self._function()
        if not isinstance(given, Iterable) or isinstance(given, str | torch.Tensor):
            raise ValueError(f"the function must return (name, tensor) pairs, not {type(given).__name__}")
        pairs = iter(given.items() if isinstance(given, Mapping) else given)
        try:
            yield self._fill(pairs)
        except Exception:
            with suppress(Exception):
                _drain(pairs)
            raise
        _drain(pairs)

    def _fill(self, pairs: Iterator[Any]) -> Iterator[Bucket]:
        """The function may reuse a tensor's memory for the next, so one that has to wait for that is copied."""
        bucket: Bucket = []
        used = 0
        for name, tensor in map(_checked, pairs):
            used += tensor.nbytes
            if used < self._bucket_bytes:
                bucket.append((name, tensor.clone()))
            else:
                yield [*bucket, (name, tensor)]
                bucket, used = [], 0
        if bucket:
            yield bucket


class FunctionReading:
    """What a first run of the function has shown. Its methods are those of a model's `Reading`."""

    sharded = False

    def __init__(self, source: FunctionSource) -> None:
        self._source = source
        self._seen: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        self._magnitudes: dict[str, float] = {}
        devices = []
        ends: dict[str, float] = {}  # the fingerprints of the head, and of what may be the embedding
        with source.buckets() as buckets:
            for bucket in buckets:
                for name, tensor in bucket:
                    if name in self._seen:
                        raise ValueError(f"the function yields {name} twice")
                    self._seen[name] = tuple(tensor.shape), tensor.dtype
                    devices.append(tensor.device)
                self._magnitudes |= survey.magnitudes(dict(bucket))
                ends |= survey.fingerprints({name: tensor for name, tensor in bucket if _is_at_an_end(name)})
        if not self._seen:
            raise ValueError("the function yields no tensor: it must start afresh at each call, on every rank")
        self.device = mode(devices)
        self._tied = None
        if _HEAD in ends:
            head = self._seen[_HEAD], ends.pop(_HEAD)
            self._tied = any((self._seen[name], value) == head for name, value in ends.items())
        if self._tied:
            del self._magnitudes[_HEAD]

    def outline(self) -> str:
        return hashlib.sha256(repr((self._seen, self._tied)).encode()).hexdigest()

    def manifest(self) -> Manifest:
        return Manifest({name: self._seen[name][0] for name in self._magnitudes}, True, self._tied)

    def magnitudes(self) -> dict[str, float]:
        return self._magnitudes

    def fingerprints(self) -> dict[str, float]:
        return {}

    def deliver(self, names: Collection[str], writers: Collection[Callable[[Bucket], None]]) -> None:
        missing = set(names) if writers else set()
        with self._source.buckets() as buckets:
            for bucket in buckets if writers else ():
                missing.difference_update(name for name, _ in bucket)
                for write in writers:
                    write([(name, tensor) for name, tensor in bucket if not (self._tied and name == _HEAD)])
        if missing:
            raise ValueError(f"the function's second run lacks {min(missing)}: it must start afresh at each call")


def _is_at_an_end(name: str) -> bool:
    return name == _HEAD or "embed" in name or name.endswith("wte.weight")


def _checked(pair: Any) -> tuple[str, torch.Tensor]:
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
        raise ValueError(f"the function must yield (name, tensor) pairs, not {pair!r:.80}")
    name, tensor = pair
    if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided:
        raise ValueError(f"{name} must be a whole, dense tensor, not this {type(tensor).__name__}")
    return name, tensor.detach()


def _drain(pairs: Iterator[Any]) -> None:
    for _ in pairs:
        pass
