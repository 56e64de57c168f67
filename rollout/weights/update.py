"""One update of the weights: a manifest, its buckets, and a commit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from rollout.common import checks
from rollout.common.limits import MAX_NAME_LENGTH
from rollout.errors import StateError
from rollout.layers.quantization import Incoming
from rollout.models.layout import format_names
from rollout.models.parameters import Weights
from rollout.weights.origin import leading_values
from weight_sync.manifest import OWN_ADAPTER, Bucket, Manifest
from weight_sync.receiver import is_version_number


class Versions:
    """Versions are integers. SGLang's are strings, so a version may also have a label."""

    def __init__(self) -> None:
        self.current = 0
        self._labels = {0: "default"}

    def label(self, version: int) -> str:
        return self._labels.get(version, str(version))

    @staticmethod
    def check(version: Any) -> None:
        if isinstance(version, str):
            checks.string("the weight version", version, MAX_NAME_LENGTH)
        elif version is not None:
            checks.integer("the weight version", version, 0, 10**18 - 1)

    def advance(self, version: int | str | None) -> int:
        """Move to this version, or to the next. Several calls may make up one version."""
        if isinstance(version, str) and not is_version_number(version):
            self.current += version != self.label(self.current)
            self._labels[self.current] = version
        else:
            self.current = self.current + 1 if version is None else int(version)
            self._labels.pop(self.current, None)
        return self.current


@dataclass
class UpdateTransaction:
    """The calls between `begin_weight_update` and `end_weight_update`, which make up one update."""

    names: set[str] = field(default_factory=set)
    version: int | str | None = None
    refusal: str | None = None  # why one of the calls failed

    def fail(self, reason: str) -> None:
        self.refusal = self.refusal or reason


class Update:
    def __init__(
        self,
        copies: Sequence[Weights],
        manifest: Manifest,
        make_way: Callable[[], None],
        advance: Callable[[int | str | None], int],
    ) -> None:
        """It writes to every copy of the weights. The first one checks for all."""
        self._copies = copies
        self._manifest = manifest
        self._make_way = make_way
        self._advance = advance
        self._weights = weights = copies[0]
        self._awaited = set(manifest.shapes)
        self._own = weights.check_manifest(manifest)
        self._tied = weights.tied if manifest.tied is None or weights.head is None else manifest.tied
        self.names = weights.distinct(self._own, self._tied)
        if self._tied != weights.tied and not self.names >= weights.distinct(weights.tie_names, self._tied):
            raise ValueError(f"an update that ties or unties the head must hold {weights.embedding_name} and its head")
        self._factors = manifest.adapter_names
        with_adapter = copies if manifest.adapter is not None else ()
        self._staged = [copy.adapters.stage(manifest, weights.own_name) for copy in with_adapter]
        self.touched = self.committed = self._closed = False

    @torch.inference_mode()
    def write(self, bucket: Incoming) -> None:
        """Check the whole bucket, then copy it. Returns when it has been copied."""
        self._check_open()
        for name, tensor in bucket:
            if name not in self._awaited:
                raise ValueError(f"{name} is not in the update's manifest, or was sent twice")
            if tensor.shape != self._manifest.shapes[name]:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, not the manifest's {self._manifest.shapes[name]}"
                )
        own = [pair for pair in bucket if pair[0] in self._own]
        self._weights.check_bucket(own, self._manifest.magnitudes)
        for staged in self._staged:
            staged.write([(name, each) for name, each in bucket if name in self._factors and torch.is_tensor(each)])
        for copy in self._copies if own else ():
            self._touch()
            copy.write(own)
            copy.stale_values -= {name for name, _ in own}
        self._awaited.difference_update(name for name, _ in bucket)

    @torch.inference_mode()
    def commit(self, version: int | str | None = None) -> int:
        self._check_open()
        Versions.check(version)
        if self._awaited:
            raise ValueError(f"the update lacks {format_names(self._awaited)}, which its manifest announced")
        for staged in self._staged:
            staged.check()
        self._touch()
        for staged in self._staged:
            staged.prepare()
        # It says what the whole model is, and an adapter that it lacks would be stale.
        for copy in self._copies if self._manifest.announced else ():
            copy.adapters.remove(OWN_ADAPTER)
        for staged in self._staged:
            staged.install()
        self.committed = True
        return self._advance(version)

    def close(self) -> None:
        for staged in self._staged:
            staged.discard()
        self._closed, self._staged = True, []

    def _check_open(self) -> None:
        if self.committed or self._closed:
            raise StateError("this update is over: it was committed, or its block has ended. Open a new one")

    def _touch(self) -> None:
        if not self.touched:
            self._make_way()
            for copy in self._copies:
                if self._own:  # an adapter may come to released weights, and this maps the head
                    copy.set_tied(self._tied)
                if self._manifest.full:
                    copy.forget_value_head()
                self.touched = True  # even if the next copy has no room for a head


class ShieldedUpdate:
    """An update as its sender sees it. `run` carries out a call behind the shield."""

    def __init__(self, update: Update, run: Callable[[Callable[[], Any]], Any]) -> None:
        self._update, self._run = update, run

    def write(self, bucket: Incoming) -> None:
        self._run(partial(self._update.write, bucket))

    def commit(self, version: int | str | None = None) -> int:
        return int(self._run(partial(self._update.commit, version)))


def check_beneath(adapter: Mapping[str, Any], weights: Weights, unwritten: set[str]) -> None:
    """A live model's adapter brings the first values of its base. Over weights that hold it merged, it counts twice."""
    rounding = max(checks.number("rounding", adapter.get("rounding", 0), 0, 1), torch.finfo(weights.dtype).eps)
    other = []
    for name, values in checks.mapping("beneath", adapter.get("beneath", {})).items():
        if weights.has(name) and name not in weights.stale_values and not weights.distinct([name]) & unwritten:
            theirs = [checks.number(name, value, -math.inf, math.inf) for value in checks.listing(name, values)]
            pairs = zip(leading_values(weights.leading_values(name)), theirs, strict=False)
            if not all(math.isclose(*pair, rel_tol=rounding, abs_tol=1e-7) for pair in pairs):
                other.append(name)
    if other:
        raise ValueError(
            f"beneath its adapter, the model has other weights than the engine, in {format_names(other)}; do the "
            "engine's hold the adapter merged? WeightSync(model, engine, adapter=name) sends both. To put the adapter "
            "on the engine's weights as they are, pass check_base=False"
        )


def check_sglang_options(load_format: Any, flush_cache: Any) -> None:
    if load_format is not None:
        raise ValueError(f"load_format={load_format!r} is not supported; pass named tensors")
    checks.flag("flush_cache", flush_cache)


def gather_tensors(named_tensors: Any, tied: Sequence[str] = ()) -> Bucket:
    """A dict, or any iterable of (name, tensor), as one bucket. `tied` are names for one matrix, the head's last."""
    if not isinstance(named_tensors, Iterable) or isinstance(named_tensors, str | torch.Tensor):
        raise ValueError("named_tensors must be a dict of tensors, or an iterable of (name, tensor) pairs")
    tensors: dict[str, torch.Tensor] = {}
    for pair in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise ValueError(f"named_tensors must hold (name, tensor) pairs, not {pair!r:.80}")
        name, tensor = pair
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise ValueError(f"{name} must be a whole, dense tensor, not this {type(tensor).__name__}")
        if name in tensors:
            raise ValueError(f"{name} is given twice")
        tensors[name] = tensor
    if not tensors:
        raise ValueError("named_tensors is empty; was it a generator that had already been used?")
    both = [name for name in tied if name in tensors]
    if len(both) > 1:
        head, embedding = tensors.pop(both[-1]), tensors[both[-2]]
        same_memory = head.device == embedding.device and head.is_set_to(embedding)
        if not same_memory and not torch.equal(head.to(embedding), embedding):
            raise ValueError(
                f"{both[-1]} differs from {both[-2]}, but the model ties them; WeightSync.push() can untie them"
            )
    return list(tensors.items())
