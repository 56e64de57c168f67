"""The tensors that SGLang's clients send: pickles, made by torch's ForkingPickler, of handles to their memory."""

import base64
import io
import math
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from weight_sync import staging
from weight_sync.manifest import Bucket, read_dtype, read_shape
from weight_sync.pickles import Call, Global, read_pickle

_REDUCTIONS = "torch.multiprocessing.reductions."
_CUDA_TENSORS = {
    _REDUCTIONS + "rebuild_cuda_tensor",
    "sglang.srt.utils.patch_torch._rebuild_cuda_tensor_modified",
    "sglang.srt.patch_torch._rebuild_cuda_tensor_modified",
}
_WRAPPERS = {
    "sglang.srt.model_executor.model_runner.LocalSerializedTensor",
    "sglang.srt.model_executor.model_runner_components.weight_updater.LocalSerializedTensor",
}
_STORAGE_DTYPES = {
    f"torch.{kind}Storage": dtype
    for kind, dtype in [
        ("Double", torch.float64), ("Float", torch.float32), ("Half", torch.float16), ("BFloat16", torch.bfloat16),
        ("Long", torch.int64), ("Int", torch.int32), ("Char", torch.int8), ("Byte", torch.uint8),
    ]
}  # fmt: skip
_ALLOWED = {
    *_CUDA_TENSORS, *_WRAPPERS, *_STORAGE_DTYPES,
    *(str(value) for value in vars(torch).values() if isinstance(value, torch.dtype)),
    *(_REDUCTIONS + name for name in ("rebuild_tensor", "rebuild_typed_storage")),
    *(f"{_REDUCTIONS}rebuild_storage_{kind}" for kind in ("fd", "filename", "empty")),
    "torch.Tensor", "torch.nn.parameter.Parameter", "torch.Size", "collections.OrderedDict",
    "torch.storage.TypedStorage", "torch.storage.UntypedStorage", "torch.storage._load_from_bytes",
    "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter", "multiprocessing.resource_sharer.DupFd",
    "sglang.srt.weight_sync.tensor_bucket.FlattenedTensorMetadata",
}  # fmt: skip

_SHARED_NAME = re.compile(rb"/torch_\d{1,10}_\d{1,10}_\d{1,20}")
_SHARED_HEADER = 64  # bytes before the data in a file of torch's, of which the first four count its users
_COUNTERS = 10000  # in one of the files through which a CUDA sender learns that its memory is free again


def read_payload(text: str, load_format: str | None, device: torch.device) -> Bucket:
    """Views of the sender's memory, which it may free once they have gone. `device` is the engine's."""
    if load_format not in (None, "flattened_bucket"):
        raise ValueError(
            f"load_format {load_format!r:.60} is not supported; send Hugging Face's names, flattened or not"
        )
    try:
        data = base64.b64decode(text.replace("-", "+").replace("_", "/"), validate=True)
    except ValueError:
        raise ValueError("the payload is not base64") from None
    reader = _Reader(device)
    match read_pickle(io.BytesIO(data), _ALLOWED), load_format:
        case [*pairs], None:
            return list(reader.named(pairs))
        case {"metadata": []}, "flattened_bucket":
            return []
        case {"flattened_tensor": flat, "metadata": [*entries]}, "flattened_bucket":
            return _unflatten([*map(_entry, entries)], reader.tensor("the flattened bucket", flat))
    expected = "flattened_tensor and metadata" if load_format else "a list of (name, tensor) pairs"
    raise ValueError(f"with load_format {load_format!r}, the payload must hold {expected}")


def split_bytes(flat: Tensor, start: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor in a flattened bucket, which has no padding."""
    data = flat[start : start + math.prod(shape) * dtype.itemsize]
    return (data.clone() if data.storage_offset() % dtype.itemsize else data).view(dtype).view(tuple(shape))


def _entry(entry: Any) -> tuple[str, int, tuple[int, ...], torch.dtype]:
    match entry:
        case Call(
            state={"name": str(name), "start_idx": int(start), "end_idx": int(end), "shape": size, "dtype": kind}
        ):
            shape, dtype = _shape(name, size), _dtype(name, kind)
            if start >= 0 and end - start == math.prod(shape) * dtype.itemsize:
                return name, start, shape, dtype
            raise ValueError(f"the bytes of {name:.200} in the flattened bucket do not match its shape and dtype")
    raise ValueError("the flattened bucket's metadata is damaged")


def _unflatten(entries: list[tuple[str, int, tuple[int, ...], torch.dtype]], flat: Tensor) -> Bucket:
    if flat.dtype != torch.uint8 or flat.ndim != 1 or flat.stride(0) != 1:
        raise ValueError("a flattened bucket must be one row of uint8")
    ends = [start + math.prod(shape) * dtype.itemsize for _, start, shape, dtype in entries]
    if max(ends) > len(flat) or sum(ends) - sum(entry[1] for entry in entries) > len(flat):
        raise ValueError("the flattened bucket is shorter than its metadata says")
    return [(name, split_bytes(flat, start, shape, dtype)) for name, start, shape, dtype in entries]


class _Reader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._read: dict[int, Any] = {}  # by the id of a record: views share a storage, which must be opened once
        self._nested: dict[int, Any] = {}

    def named(self, pairs: list[Any]) -> Iterator[tuple[str, Tensor]]:
        for pair in pairs:
            match pair:
                case str(name), Call(name=kind, state={"values": [bytes(data)]}) if kind in _WRAPPERS:
                    if id(data) not in self._nested:
                        self._nested[id(data)] = read_pickle(io.BytesIO(data), _ALLOWED)
                    yield name, self.tensor(name, self._nested[id(data)])
                case str(name), Call(name=kind) if kind in _WRAPPERS:
                    raise ValueError(f"{name:.200} must come with one value, for the engine's one rank")
                case str(name), record:
                    yield name, self.tensor(name, record)
                case _:
                    raise ValueError("the payload must hold (name, tensor) pairs")

    def tensor(self, name: str, record: Any) -> Tensor:
        if isinstance(record, Call) and record.name == "torch._utils._rebuild_parameter" and record.args:
            record = record.args[0]
        match record:
            case Call(kind, (_, size, stride, offset, _, dtype, *handle)) if kind in _CUDA_TENSORS:
                source, dtype = record, _dtype(name, dtype)
                opener = lambda: (self._open_cuda(name, handle), dtype)  # noqa: E731
            case Call("torch.multiprocessing.reductions.rebuild_tensor", (_, source, (offset, size, stride, _))) | Call(
                "torch._utils._rebuild_tensor_v2", (source, offset, size, stride, *_)
            ):
                opener = lambda: _open_storage(name, source)  # noqa: E731
            case _:
                raise ValueError(f"{name:.200} is not a tensor")
        shape, strides = _shape(name, size), stride if isinstance(stride, tuple) else (None,)
        in_range = all(type(step) is int and 0 <= step < 1 << 48 for step in (offset, *strides))
        if not in_range or len(strides) != len(shape) or 0 in shape:
            raise ValueError(f"{name:.200} is empty, or its strides or offset are damaged")
        if id(source) not in self._read:
            self._read[id(source)] = opener()
        data, dtype = self._read[id(source)]
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if max(last + 1, math.prod(shape)) * dtype.itemsize > len(data):
            raise ValueError(f"{name:.200} reaches beyond its memory")
        values = data[: len(data) // dtype.itemsize * dtype.itemsize].view(dtype)
        return values.as_strided(shape, strides, offset)

    def _open_cuda(self, name: str, fields: list[Any]) -> Tensor:
        match fields:
            case [gpu, bytes(handle), int(size), int(start), _, bytes(counters), int(counter), event, bool(wait)] if (
                _SHARED_NAME.fullmatch(counters) and 0 <= counter < _COUNTERS
                and 0 < size < 1 << 48 and 0 <= start < 1 << 48 and len(handle) >= 64
                and (not wait or (isinstance(event, bytes) and len(event) == 64))
            ):  # fmt: skip
                pass
            case _:
                raise ValueError(f"the CUDA handle of {name:.200} is damaged")
        # An index means nothing outside its own process, so without a UUID the GPU is taken to be ours.
        own = staging.gpu_name(self._device)
        if own is None or (isinstance(gpu, str) and gpu.removeprefix("GPU-") != own):
            raise ValueError(f"{name:.200} is on a GPU that is not the engine's ({own or 'it is on the CPU'})")
        try:
            storage = torch.UntypedStorage._new_shared_cuda(
                self._device.index, handle, size, start, counters, counter, event or b"", wait
            )
        except RuntimeError as error:
            raise ConnectionError(
                f"the CUDA handle of {name:.200} cannot be opened: {str(error).splitlines()[0]}"
            ) from None
        if len(handle) <= 66:  # a longer one is of an expandable segment, which the driver knows only in pieces
            from weight_sync import cuda

            cuda.check_extent(storage.data_ptr(), size, self._device)
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)


def _open_storage(name: str, record: Any) -> tuple[Tensor, torch.dtype]:
    """uint8, and the dtype that it holds."""
    match record:
        case Call("torch.storage._load_from_bytes", (bytes(data),)):
            return _read_saved_storage(name, data)
        case Call("torch.multiprocessing.reductions.rebuild_typed_storage", (Call(kind, args), dtype)):
            if kind == _REDUCTIONS + "rebuild_storage_filename":
                return _open_shared(name, args), _dtype(name, dtype)
            if kind == _REDUCTIONS + "rebuild_storage_fd":
                raise ValueError(
                    f"{name:.200} is shared as a file descriptor, which only the sender's own multiprocessing children "
                    "can fetch: first call torch.multiprocessing.set_sharing_strategy('file_system')"
                )
    raise ValueError(f"the storage of {name:.200} is empty or damaged")


def _open_shared(name: str, args: tuple[Any, ...]) -> Tensor:
    """Mapped by hand, because torch would connect to a socket that the payload names."""
    match args:
        case _, _, bytes(handle), int(size) if _SHARED_NAME.fullmatch(handle) and 0 < size < 1 << 48:
            file = handle.decode()[1:]
        case _:
            raise ValueError(f"the shared memory handle of {name:.200} is damaged")
    mapping = staging.map_shared(file, _SHARED_HEADER + size)
    # The sender counted us as a user. Our mapping outlives the file, so we can sign off at once.
    [users] = struct.unpack_from("i", mapping)
    struct.pack_into("i", mapping, 0, users - 1)
    if users == 1:
        (staging.SHARED_FOLDER / file).unlink(missing_ok=True)
    return torch.frombuffer(mapping, dtype=torch.uint8, offset=_SHARED_HEADER)


def _read_saved_storage(name: str, data: bytes) -> tuple[Tensor, torch.dtype]:
    """torch.save's old format: five pickles, of which the fourth describes the storage, then a length and the bytes."""
    stream = io.BytesIO(data)
    match [read_pickle(stream, _ALLOWED) for _ in range(5)][3]:
        case Call("persistent_id", ("storage", Global(kind), *_)) if kind in _STORAGE_DTYPES:
            if values := bytearray(data[stream.tell() + 8 :]):
                return torch.frombuffer(values, dtype=torch.uint8), _STORAGE_DTYPES[kind]
    raise ValueError(f"the storage of {name:.200} is empty or damaged")


def _shape(name: str, record: Any) -> tuple[int, ...]:
    return read_shape(name, record.args[0] if isinstance(record, Call) and record.args else record)


def _dtype(name: str, record: Any) -> torch.dtype:
    return read_dtype(name, record.name if isinstance(record, Global) else None)
