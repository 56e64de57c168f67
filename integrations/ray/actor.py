"""One engine in a Ray actor. It does as it is told; the coordinator remembers and decides."""

from __future__ import annotations

import asyncio
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch
from huggingface_hub import try_to_load_from_cache

import rollout
from integrations.ray.record import Command, Kept, Pushed, Stamp, Status, Step, Unchanged
from weight_sync import Listener, Manifest

_OVERTAKING_SECONDS = 600  # by which an abort may arrive before its request
_READ = ("*.safetensors", "*model*.bin", "*config.json")


class BrokenError(Exception):
    """The engine has failed for good, though its process lives."""


class Done(NamedTuple):
    result: Any
    status: Status
    stamp: Stamp = ()


class EngineActor:
    def __init__(self) -> None:
        _see_only_own_gpus()
        # An update belongs to the thread that opened it, and no command may hold up the event loop.
        self._commands = ThreadPoolExecutor(1, "pool-commands")
        self._opened = ExitStack()

    async def command(self, name: str, *arguments: Any) -> Any:
        """Call one of the blocking methods below."""
        with self._watched():
            return await asyncio.wrap_future(self._commands.submit(getattr(self, f"_{name}"), *arguments))

    async def serve(self, method: str, arguments: Mapping[str, Any]) -> Any:
        with self._watched():
            return await getattr(self._engine, f"async_{method}")(**arguments)

    async def abort(self, rid: str) -> None:
        with self._watched():
            await asyncio.to_thread(self._engine.abort_request, rid, within=_OVERTAKING_SECONDS)

    async def tokenize(self, arguments: Mapping[str, Any]) -> list[int]:
        return await asyncio.to_thread(self._engine.tokenize, **arguments)

    async def tokenizer(self) -> Any:
        return self._engine.tokenizer

    async def stats(self) -> dict[str, Any]:
        self._check()
        return {**self._engine.stats(), "pid": os.getpid(), "visible_devices": os.getenv("CUDA_VISIBLE_DEVICES")}

    async def leave(self) -> None:
        """Not a command, because it is what frees one that waits for a broadcast."""
        await asyncio.to_thread(self._listener.leave)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._check()
            raise

    def _check(self) -> None:
        if hasattr(self, "_engine") and (state := self._engine.stats()["state"]) in ("failed", "shut down"):
            raise BrokenError(f"its engine is {state}")

    def _done(self, result: Any = None, stamp: Stamp = ()) -> Done:
        return Done(result, Status.of(self._engine.stats()), stamp)

    # Commands

    def _start(self, model: str, tokenizer: Any, options: Mapping[str, Any]) -> tuple[Stamp, Any]:
        stamp, self._cache = _stamp(model), options.get("download_dir")
        self._engine = rollout.RolloutEngine(model, tokenizer, **options)
        self._listener = Listener(self._engine.stats())
        self._commits = {model: self._commit_of(model, options.get("revision"))}
        return stamp or self._commits[model], self._listener.receiver_info

    def _apply(self, step: Step, options: Mapping[str, Any]) -> Done:
        match step:
            case Command(method, arguments, folder):
                stamp = () if folder is None else _stamp(folder)
                arguments = _get(arguments) if isinstance(arguments, ray.ObjectRef) else arguments
                result = getattr(self._engine, method)(**arguments, **step.options, **options)
                if folder is not None and not stamp:
                    stamp = self._commits[folder] = self._commit_of(folder)
                return self._done(result, stamp)
            case Unchanged(folder, stamps) if (_stamp(folder) or self._commits.get(folder, ())) not in stamps:
                raise ValueError(f"the tensors in {folder} have changed since the pool read them")
            case Pushed(manifest, metas):
                with self._engine.open_update(manifest, options.get("in_flight", "wait")) as update:
                    for kept in metas:
                        update.write([pair for pair in _fetch(kept) if pair[0] in manifest.shapes])
                    update.commit(options.get("weight_version"))
        return self._done()

    def _commit_of(self, name: str, revision: str | None = None) -> Stamp:
        """Of a hub name that has just been loaded. Its branch may have moved since another actor loaded it."""
        for file in () if Path(name).is_dir() else ("config.json", "adapter_config.json"):
            path = try_to_load_from_cache(name, file, self._cache, revision)
            if isinstance(path, str):
                return ((Path(path).parent.name, 0, 0),)
        return ()

    def _restore(self, steps: Sequence[Step], status: Status) -> None:
        engine = self._engine
        for step in steps:
            self._apply(step, {})
        if self._done().status[:2] != status[:2]:
            if status.version and status.label != str(status.version):  # a label adds one to the version
                engine.update_weight_version(status.version - 1)
                engine.update_weight_version(status.label)
            else:
                engine.update_weight_version(status.version)
        engine.resume_memory_occupation()
        if status.released:
            engine.release_memory_occupation(status.released)
        if status.paused:
            engine.pause_generation()

    def _open(self, manifest: Manifest, in_flight: str) -> None:
        self._update = self._opened.enter_context(self._engine.open_update(manifest, in_flight))

    def _join(self, invitation: Any) -> None:
        self._listener.join(invitation)

    def _receive(self, kept: Kept) -> None:
        self._bucket = self._listener.receive(kept[0])

    def _write(self, kept: Kept, received: bool) -> None:
        bucket, self._bucket = self._bucket if received else None, None
        self._update.write(_fetch(kept) if bucket is None else bucket)

    def _commit(self, version: int | str | None) -> Done:
        with self._opened:
            self._update.commit(version)
        return self._done()

    def _close(self) -> None:
        self._bucket = None
        self._opened.close()

    def _shutdown(self) -> None:
        self._opened.close()
        self._listener.leave()
        self._engine.shutdown()


def _see_only_own_gpus() -> None:
    """As Ray does itself, unless RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES is set. Then all would take GPU 0.

    Its ids are already those of the machine, where the node was started with only some of them visible.
    """
    ids = sorted(map(str, ray.get_gpu_ids()), key=lambda name: (len(name), name))
    if ids:
        if torch.cuda.is_initialized() and set(ids) != set(os.getenv("CUDA_VISIBLE_DEVICES", "").split(",")):
            raise RuntimeError("a set-up hook has started CUDA in this actor, so it cannot be kept to its own GPUs")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(ids)


def _fetch(kept: Kept) -> list[tuple[str, torch.Tensor]]:
    meta, data = kept
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # the engine only reads it
        return meta.open(torch.from_numpy(_get(data)))


def _get(stored: ray.ObjectRef[Any]) -> Any:
    """`ray.get` would warn that it blocks the event loop, on whichever thread it runs."""
    return stored.future().result()


def _stamp(folder: str) -> Stamp:
    """Empty for a hub name."""
    files = {path.name: path.stat() for pattern in _READ for path in Path(folder).glob(pattern)}
    return tuple(sorted((name, file.st_size, file.st_mtime_ns) for name, file in files.items()))
