"""The ways in for new weights: tensors, a checkpoint, a broadcast group. All end in one `Control.update`."""

from __future__ import annotations

import dataclasses
import math
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, repeat
from typing import Any

import torch

from rollout import checks
from rollout.config import EngineOptions
from rollout.control import Control
from rollout.errors import OutOfMemoryError
from rollout.models.checkpoint import Checkpoint
from rollout.models.loading import Load, read_adapter, read_adapter_folder, read_checkpoint, read_live_adapter
from rollout.models.spec import ModelSpec, read_spec
from rollout.models.weights import Weights
from rollout.update import Update, Versions, gather_tensors
from weight_sync.broadcast import Group
from weight_sync.manifest import Bucket, Manifest, read_dtype, read_shape
from weight_sync.payloads import split_bytes
from weight_sync.sources import ModelSource


class Updater:
    def __init__(self, control: Control, weights: Weights, spec: ModelSpec, options: EngineOptions) -> None:
        self._control, self._weights, self._spec, self._options = control, weights, spec, options
        self._same_config: Mapping[str, Any] | None = None  # the last that was found to describe the engine's model
        self._groups: dict[str, tuple[Group, threading.Lock]] = {}

    @contextmanager
    def open(self, manifest: Manifest, in_flight: str) -> Iterator[Update]:
        with self._control.noting_refusals():
            self._weights.check_manifest(manifest)
            if manifest.config is not None and manifest.config != self._same_config:
                # A trainer's model may have come from a checkpoint with another head.
                self._check_spec(self._read_spec({**manifest.config, "architectures": None}), "the sender's")
                self._same_config = manifest.config
            with self._control.update(manifest, in_flight) as update:
                yield update
                if not update.committed:  # as when its sender has died, which fails a series like any refusal
                    self._control.fail_series("it was not committed")

    def fail(self, reason: Any, group_name: Any) -> None:
        self._control.fail_series(checks.string("reason", reason)[:500])
        if group_name is not None and (entry := self._groups.get(checks.string("group_name", group_name))):
            entry[0].close()

    def from_tensors(self, named_tensors: Any, version: int | str | None, in_flight: str) -> int:
        with self._control.noting_refusals():
            bucket = gather_tensors(named_tensors, self._weights.tied_names)  # first: a sender may be broadcasting
            Versions.check(version)
        with self.open(Manifest({name: tuple(t.shape) for name, t in bucket}, full=False), in_flight) as update:
            update.write(bucket)
            return update.commit(version)

    def from_disk(self, path: str | os.PathLike[str], version: int | str | None, in_flight: str) -> int:
        Versions.check(version)
        checks.string("model_path", os.fspath(path) if isinstance(path, os.PathLike) else path)
        checkpoint = Checkpoint(self._options.hub.find_folder(path, weights=True))
        spec = self._read_spec(checkpoint.config)
        if self._spec.decoder is None:
            self._check_spec(spec, str(path))  # before transformers tries to load it
        manifest, buckets = read_checkpoint(checkpoint, spec, self._weights)
        self._weights.check_manifest(manifest)
        self._check_spec(spec, str(path))
        # Read twice, so that a bad value in the last file cannot cost the weights that are being served.
        sizes = {name: size for bucket in buckets() for name, size in self._weights.measure(bucket).items()}
        return self._apply(Load(dataclasses.replace(manifest, magnitudes=sizes), buckets), version, in_flight)

    def load_adapter(self, name: Any, source: Any, settings: Any, in_flight: str) -> None:
        checks.string("lora_name", name)
        if settings is not None:
            load = read_adapter(name, checks.mapping("config_dict", settings), dict(gather_tensors(source)))
        elif isinstance(source, torch.nn.Module):
            load = read_live_adapter(name, ModelSource(source))
        else:
            checks.string("lora_path", os.fspath(source) if isinstance(source, os.PathLike) else source)
            load = read_adapter_folder(name, self._options.hub.find_folder(source, weights=True))
        self._apply(load, None, in_flight)

    def _apply(self, load: Load, version: int | str | None, in_flight: str) -> int:
        with self.open(load.manifest, in_flight) as update:
            for bucket in load.buckets():
                update.write(bucket)
            return update.commit(version)

    def _read_spec(self, config: Mapping[str, Any]) -> ModelSpec:
        return read_spec(config, self._options.json_model_override_args, generic=self._spec.decoder is None)

    def _check_spec(self, spec: ModelSpec, whose: str) -> None:
        if (setting := self._spec.difference(spec)) is not None:
            raise ValueError(f"{whose} is another model than the engine's: they differ in {setting}")

    # SGLang's groups

    def join(self, address: Any, port: Any, rank: Any, size: Any, name: Any, backend: Any) -> None:
        port = checks.integer(
            "master_port", int(port) if isinstance(port, str) and port.isdecimal() else port, 1, 65535
        )
        rank = checks.integer("rank_offset", rank, 1, checks.integer("world_size", size, 2, 1 << 20) - 1)
        master = checks.string("master_address", address).strip("[]"), port
        group = Group(backend, self._weights.device, self._options.dist_timeout)
        if checks.string("group_name", name) in self._groups:  # of a trainer that has died, as a rule
            self.leave(name)
        entry = self._groups[name] = group, threading.Lock()
        try:
            with entry[1]:
                group.join(master, name, rank, size)
        except BaseException:
            if self._groups.get(name) is entry:
                self.leave(name)
            raise

    def leave(self, name: Any) -> None:
        self._group(name)[0].close()
        self._groups.pop(name, None)

    def close(self) -> None:
        for name in list(self._groups):
            self.leave(name)

    def receive(self, names: Any, dtypes: Any, shapes: Any, name: Any, load_format: Any) -> Iterator[Any]:
        """The tensors of one call. All are received before any is judged, because a refusal would block the sender."""
        group, lock = self._group(name)
        try:
            with lock:
                bucket = _receive(group, names, dtypes, shapes, load_format)
        except BaseException as error:
            group.close()  # which fails the sender's broadcast
            if isinstance(error, RuntimeError):
                raise OutOfMemoryError(f"there is no room for the tensors of this call; send fewer: {error}") from None
            raise
        yield from bucket

    def _group(self, name: Any) -> tuple[Group, threading.Lock]:
        if (entry := self._groups.get(checks.string("group_name", name))) is None:
            raise ValueError(f"there is no weight update group {name!r:.80}; call init_weights_update_group first")
        return entry


def _receive(group: Group, names: Any, dtypes: Any, shapes: Any, load_format: Any) -> Bucket:
    names = [checks.string("a name", name) for name in checks.listing("names", names)]
    dtypes = [*map(read_dtype, names, checks.listing("dtypes", dtypes, len(names)))]
    shapes = [*map(read_shape, names, checks.listing("shapes", shapes, len(names)))]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
    if load_format is None:
        tensors = [*map(split_bytes, map(group.room, sizes), repeat(0), shapes, dtypes)]
        group.broadcast(tensors)
        return list(zip(names, tensors, strict=True))
    checks.choice("load_format", load_format, ["flattened_bucket"])
    flat = group.room(sum(sizes))
    group.broadcast([flat])
    places = zip(names, accumulate(sizes, initial=0), shapes, dtypes, strict=False)
    return [(name, split_bytes(flat, start, shape, dtype)) for name, start, shape, dtype in places]
