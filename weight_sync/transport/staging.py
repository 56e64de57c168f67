"""Buffers that carry buckets between processes, and where each tensor lies in one."""

from __future__ import annotations

import base64
import math
import mmap
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from weight_sync.manifest import Bucket, read_dtype
from weight_sync.modes import outside_inference_mode

SHARED_FOLDER = Path("/dev/shm")
_ALIGNMENT = 256
# Each bucket costs a round trip, and both buffers stay allocated between pushes.
_BUCKETS, _MOST_BYTES = 14, 1 << 30
_KEPT_LAYOUTS, _LARGE_BYTES = 256, 1 << 25

Shapes = Mapping[str, Sequence[int]]
TensorSpec = tuple[tuple[int, ...], torch.dtype]


def padded_size(shape: Sequence[int], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


class Dtypes(NamedTuple):
    """An engine's, in which tensors travel."""

    usual: torch.dtype
    wide: frozenset[str] = frozenset()  # the names that it keeps in fp32

    @classmethod
    def of(cls, stats: Mapping[str, Any]) -> Dtypes:
        return cls(read_dtype("the engine", stats["dtype"]), frozenset(stats["fp32_weights"]))

    def form(self, name: str, shape: Sequence[int]) -> TensorSpec:
        return tuple(shape), torch.float32 if name in self.wide else self.usual

    def sizes(self, bucket: Bucket) -> list[int]:
        return [padded_size(*self.form(name, tensor.shape)) for name, tensor in bucket]


def bucket_size(shapes: Shapes, dtypes: Dtypes) -> int:
    """A tensor is never split, so the largest has to fit."""
    sizes = [padded_size(*dtypes.form(name, shape)) for name, shape in shapes.items()]
    return max(_ALIGNMENT, *sizes, min(padded_size([sum(sizes) // _BUCKETS], torch.uint8), _MOST_BYTES))


def split_into_buckets(sizes: Sequence[int], capacity: int, used: int = 0) -> Iterator[slice]:
    """Runs of consecutive tensors that fit one buffer each. One that fits none gets a run to itself.

    The first run joins the `used` bytes that are already there, and is empty if nothing fits beside them.
    """
    first = 0
    for index, size in enumerate(sizes):
        if used and used + size > capacity:
            yield slice(first, index)
            first, used = index, 0
        used += size
    if sizes:
        yield slice(first, len(sizes))


class BucketMeta(NamedTuple):
    """Where the tensors of a bucket lie in its bytes."""

    names: tuple[str, ...]
    forms: tuple[TensorSpec, ...]

    @property
    def size(self) -> int:
        return sum(padded_size(*form) for form in self.forms)

    def open(self, buffer: Tensor) -> Bucket:
        return list(zip(self.names, views(buffer, self.forms), strict=True))


def views(buffer: Tensor, forms: Sequence[TensorSpec], start: int = 0) -> list[Tensor]:
    """Tensors of these forms in a uint8 buffer, one after another from `start`."""
    with outside_inference_mode():  # they are kept for later pushes, which may be outside it
        values = {dtype: buffer.view(dtype) for dtype in {dtype for _, dtype in forms}}
    found = []
    for shape, dtype in forms:
        first, start = start // dtype.itemsize, start + padded_size(shape, dtype)
        if start > len(buffer):
            raise ValueError("the bucket's tensors do not fit its buffer")
        found.append(values[dtype][first : first + math.prod(shape)].view(shape))
    return found


class Slot:
    """A buffer that keeps its `views`: every push asks for the same, and making them takes as long as filling them."""

    def __init__(self, buffer: Tensor) -> None:
        self.buffer = buffer
        self.views = lru_cache(_KEPT_LAYOUTS)(partial(views, buffer))


@torch.no_grad()
def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Small tensors share their launches. A large one is faster by itself."""
    # By dtypes: before torch 2.11, a launch on a GPU takes all its targets to have the first one's.
    small: dict[tuple[torch.dtype, torch.dtype], list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target.nbytes < _LARGE_BYTES:
            small.setdefault((target.dtype, source.dtype), []).append((target, source))
        else:
            target.copy_(source)
    for pairs in small.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def gpu_name(device: torch.device) -> str | None:
    """The same in every process, whatever its CUDA_VISIBLE_DEVICES."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def machine_name() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@contextmanager
def export(size: int, device: torch.device) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """uint8 [size], and a JSON description that another process can open until the block ends."""
    if device.type == "cuda":
        from weight_sync.transport import cuda_ipc as cuda

        memory, handle = cuda.export(size, device)
        yield memory, {"kind": "cuda", "handle": base64.b64encode(handle).decode(), "size": size}
        return
    path = SHARED_FOLDER / f"weight-sync-{secrets.token_hex(16)}"
    try:
        with open(path, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            os.posix_fallocate(file.fileno(), 0, size)  # or a full folder would end the process at some later write
            mapping = mmap.mmap(file.fileno(), size)
    except OSError as error:
        path.unlink(missing_ok=True)
        raise ConnectionError(f"{size >> 20} MiB of shared memory cannot be had in {SHARED_FOLDER}: {error}") from None
    try:
        with outside_inference_mode():
            memory = torch.frombuffer(mapping, dtype=torch.uint8)
        yield memory, {"kind": "shared", "handle": path.name, "size": size}
    finally:
        path.unlink()  # so nothing is left, however the processes end


def open_exported(kind: str, handle: str, size: int, device: torch.device) -> Tensor:
    if size <= 0 or size % (2 * _ALIGNMENT):
        raise ValueError(f"staging buffers cannot have {size} bytes")
    if kind == "cuda":
        if device.type != "cuda":
            raise ValueError("a CUDA IPC handle needs an engine on a GPU")
        from weight_sync.transport import cuda_ipc as cuda

        return cuda.open_handle(base64.b64decode(handle), size, device)
    return torch.frombuffer(map_shared(checked_name(handle), size), dtype=torch.uint8)


def checked_name(name: str) -> str:
    """Of something of ours in the shared folder."""
    if not re.fullmatch("weight-sync-[0-9a-f]{32}", name):
        raise ValueError("the handle is not the name of a staging buffer")
    return name


def map_shared(name: str, size: int) -> mmap.mmap:
    """The first bytes of another process's shared memory, whose name has been checked."""
    try:
        with open(SHARED_FOLDER / name, "r+b", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW)) as file:
            return mmap.mmap(file.fileno(), size)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"the sender's shared memory cannot be opened ({error}): both must be one user, with one {SHARED_FOLDER}"
        ) from None
