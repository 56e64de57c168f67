"""The ways in for new weights: tensors, a checkpoint, a broadcast group. All end in one `WeightCommands.update`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from rollout.common import checks
from rollout.common.options import EngineOptions
from rollout.core.shield import check_interrupt
from rollout.core.start import Parts
from rollout.core.weight_commands import WeightCommands
from rollout.distributed.update_groups import UpdateGroups
from rollout.models.config import declared_eos_ids
from rollout.models.spec import ModelSpec, read_spec
from rollout.weights.adapters import read_adapter, read_adapter_folder, read_live_adapter
from rollout.weights.checkpoint import Checkpoint, open_checkpoint
from rollout.weights.hub import Hub
from rollout.weights.loader import Load, read_checkpoint
from rollout.weights.origin import Provenance
from rollout.weights.update import ShieldedUpdate, Update, Versions, check_sglang_options, gather_tensors
from weight_sync.deadline import finish, spawn
from weight_sync.manifest import Manifest
from weight_sync.sources.model import ModelSource


class Updater:
    def __init__(self, commands: WeightCommands, parts: Parts, options: EngineOptions) -> None:
        self._commands = commands
        self._weights = parts.copies[0]
        self._spec = parts.spec
        self._options = options
        self._drivers = parts.drivers
        self._state = parts.loop.state
        self._origin = parts.origin
        self._tokenizer_guard, self._eos_ids = parts.tokenizer_guard, parts.eos_ids
        self._normalizes = parts.normalizes
        self._same_config: Mapping[str, Any] | None = None  # the last that was found to describe the engine's model
        self._groups = [
            UpdateGroups(weights.device, options.dist_timeout, index * options.tp_size)
            for index, weights in enumerate(parts.copies)
        ]

    def open(
        self, manifest: Manifest, in_flight: str, loaded: Provenance | None = None
    ) -> AbstractContextManager[ShieldedUpdate]:
        """If it is `loaded` from a checkpoint, that becomes the model with which adapters are compared."""
        return self._commands.shielded(self._open(manifest, in_flight, loaded))

    @contextmanager
    def _open(self, manifest: Manifest, in_flight: str, loaded: Provenance | None) -> Iterator[Update]:
        with self._commands.noting_refusals():
            self._weights.check_manifest(manifest)
            if manifest.config is not None and manifest.config != self._same_config:
                # A trainer's model may have come from a checkpoint with another head.
                self._check_spec(self._read_spec({**manifest.config, "architectures": None}), "the sender's")
                self._same_config = manifest.config
            base = self._origin.find_base(manifest)  # before taking exclusive access, because it reads files
            with self._commands.update(manifest, in_flight) as update:
                self._origin.check_base(base, readable=not self._state.unwritten)
                yield update
                if not update.committed:  # as when its sender has died, which fails a transaction like any refusal
                    self._commands.fail_transaction("it was not committed")
                elif loaded is None:
                    self._origin.note_push(manifest)
                else:
                    self._origin.note_load(loaded)

    def fail(self, reason: Any, group_name: Any) -> None:
        self._commands.fail_transaction(checks.string("reason", reason)[:500])
        if group_name is not None:
            self._on_every_rank(UpdateGroups.break_off, checks.string("group_name", group_name))

    def from_tensors(
        self, named_tensors: Any, load_format: Any, flush_cache: Any, weight_version: Any, in_flight: str
    ) -> int:
        with self._commands.noting_refusals():
            check_sglang_options(load_format, flush_cache)
            bucket = gather_tensors(named_tensors, self._weights.tied_names)  # first: a sender may be broadcasting
            Versions.check(weight_version)
        manifest = Manifest({name: tuple(tensor.shape) for name, tensor in bucket}, full=False)
        return self._apply(Load(manifest, lambda: iter([bucket])), weight_version, in_flight)

    def from_disk(self, model_path: Any, weight_version: Any, in_flight: str) -> int:
        Versions.check(weight_version)
        path = _path("model_path", model_path)
        checkpoint = open_checkpoint(Hub.of(self._options), model_path, weights=True)  # where Ctrl-C ends a download
        return self._commands.run(partial(self._load_checkpoint, checkpoint, path, weight_version, in_flight))

    def _load_checkpoint(self, checkpoint: Checkpoint, path: str, version: int | str | None, in_flight: str) -> int:
        spec = self._read_spec(checkpoint.config)
        if self._spec.decoder is None or checkpoint.adapter is not None:
            self._check_spec(spec, path)  # before transformers tries to load it
        manifest, buckets = read_checkpoint(checkpoint, spec, self._weights)
        self._weights.check_manifest(manifest)
        self._check_spec(spec, path)
        self._tokenizer_guard.check(checkpoint.folders)
        self._check_eos(checkpoint)
        if self._spec.task == "encode" and checkpoint.normalizes not in (None, self._normalizes):
            raise ValueError(f"{path} is another model than the engine's: only one of them normalises its embeddings")
        # Read twice, so that a bad value in the last file cannot cost the weights that are being served.
        sizes: dict[str, float] = {}
        for bucket in buckets():
            check_interrupt()
            sizes.update(self._weights.measure(bucket))
        load = Load(dataclasses.replace(manifest, magnitudes=sizes), buckets)
        return self._apply(load, version, in_flight, Provenance.of_checkpoint(checkpoint))

    def load_adapter(self, lora_name: Any, lora_path: Any, in_flight: str, check_base: Any) -> None:
        checks.string("lora_name", lora_name)
        if isinstance(lora_path, torch.nn.Module):
            self._load_adapter(lambda: read_live_adapter(lora_name, ModelSource(lora_path)), in_flight, check_base)
        else:
            _path("lora_path", lora_path)
            folder = Hub.of(self._options).find_folder(lora_path, weights=True)
            self._load_adapter(lambda: read_adapter_folder(lora_name, folder), in_flight, check_base)

    def load_adapter_from_tensors(
        self, lora_name: Any, tensors: Any, config_dict: Any, in_flight: str, check_base: Any
    ) -> None:
        settings = checks.mapping("config_dict", config_dict)
        read = partial(read_adapter, checks.string("lora_name", lora_name), settings, dict(gather_tensors(tensors)))
        self._load_adapter(read, in_flight, check_base)

    def _load_adapter(self, read: Callable[[], Load], in_flight: str, check_base: Any) -> None:
        self._commands.run(lambda: self._apply(read().for_base(check_base), None, in_flight))

    def _apply(self, load: Load, version: int | str | None, in_flight: str, loaded: Provenance | None = None) -> int:
        with self.open(load.manifest, in_flight, loaded) as update:
            for bucket in load.buckets():
                update.write(bucket)
            return update.commit(version)

    def _check_eos(self, checkpoint: Checkpoint) -> None:
        config = {**checkpoint.config, **self._options.json_model_override_args}
        declared = declared_eos_ids(config, checkpoint.generation_config)
        missed = [token for token in declared if token < self._spec.vocab_size and token not in self._eos_ids]
        if missed and self._spec.task == "generate":
            raise ValueError(
                f"the model in {checkpoint.folder} ends its samples with id {missed[0]}, at which the engine does not "
                "stop, and an update changes only the weights: start an engine from that folder"
            )

    def _read_spec(self, config: Mapping[str, Any]) -> ModelSpec:
        return read_spec(config, self._options.json_model_override_args, generic=self._spec.decoder is None)

    def _check_spec(self, spec: ModelSpec, whose: str) -> None:
        setting = self._spec.difference(spec)
        if setting is not None:
            raise ValueError(f"{whose} is another model than the engine's: they differ in {setting}")

    # SGLang's groups

    def join(
        self, master_address: Any, master_port: Any, rank_offset: Any, world_size: Any, group_name: Any, backend: Any
    ) -> None:
        self._state.check_alive()
        port = int(master_port) if isinstance(master_port, str) and master_port.isdecimal() else master_port
        port = checks.integer("master_port", port, 1, 65535)
        size = checks.integer("world_size", world_size, 2, 1 << 20)
        rank = checks.integer("rank_offset", rank_offset, 1, size - 1)
        ranks = self._options.tp_size * self._options.dp_size
        if rank + ranks > size:
            raise ValueError(f"the engine has {ranks} ranks from rank_offset={rank} on, and world_size is only {size}")
        master = checks.string("master_address", master_address).strip("[]"), port
        self._on_every_rank(UpdateGroups.join, checks.string("group_name", group_name), master, rank, size, backend)

    def leave(self, group_name: Any) -> None:
        self._groups[0].find(group_name)
        self._on_every_rank(UpdateGroups.leave, group_name)

    def close(self) -> None:
        for groups in self._groups:
            groups.close()

    def from_group(
        self, names: Any, dtypes: Any, shapes: Any, group_name: Any, flush_cache: Any, load_format: Any, **options: Any
    ) -> int:
        """Every rank takes part in the broadcast. What the first one gets goes the way of any other tensors."""
        with self._commands.noting_refusals():
            self._groups[0].find(group_name)
            tensors = self._on_every_rank(UpdateGroups.receive, group_name, names, dtypes, shapes, load_format)
        return self.from_tensors(tensors, None, True, **options)

    def _on_every_rank(self, method: Callable[..., Any], name: str, *arguments: Any) -> Any:
        """All at once, because each waits for the others."""
        first, *others = self._groups
        work = [spawn(method, groups, name, *arguments) for groups in others]
        for driver in self._drivers:
            work += driver.call_concurrently(method, name, *arguments)
        try:
            result = method(first, name, *arguments)
            finish(work, self._options.dist_timeout, f"the weight update group {name!r}")
        except BaseException:
            if work and method is not UpdateGroups.break_off:
                with suppress(Exception):
                    self._on_every_rank(UpdateGroups.break_off, name)
            raise
        return result


def _path(name: str, path: Any) -> str:
    return checks.string(name, os.fspath(path) if isinstance(path, os.PathLike) else path)
