"""The tensors that SGLang's clients send: pickles, made by torch's ForkingPickler, of handles to their memory."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import Any

import torch
from torch import Tensor

from weight_sync.manifest import Bucket, read_dtype, read_shape
from weight_sync.sglang import storages
from weight_sync.sglang.pickles import Call, Decoder, Global

_REDUCTIONS = "torch.multiprocessing.reductions."
_CUDA_TENSORS = {_REDUCTIONS + "rebuild_cuda_tensor", "sglang.srt.utils.patch_torch._rebuild_cuda_tensor_modified"}
_WRAPPERS = {
    "sglang.srt.model_executor.model_runner.LocalSerializedTensor",
    "sglang.srt.model_executor.model_runner_components.weight_updater.LocalSerializedTensor",
}
_PARAMETERS = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}
_STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
}
_ALLOWED = {
    *_CUDA_TENSORS,
    *_WRAPPERS,
    *_PARAMETERS,
    *_STORAGE_DTYPES,
    *(str(value) for value in vars(torch).values() if isinstance(value, torch.dtype)),
    *(_REDUCTIONS + name for name in ("rebuild_tensor", "rebuild_typed_storage")),
    *(f"{_REDUCTIONS}rebuild_storage_{kind}" for kind in ("fd", "filename", "empty")),
    "torch.Tensor",
    "torch.nn.parameter.Parameter",
    "torch.Size",
    "collections.OrderedDict",
    "torch.storage.TypedStorage",
    "torch.storage.UntypedStorage",
    "torch.storage._load_from_bytes",
    "torch._utils._rebuild_tensor_v2",
    "multiprocessing.resource_sharer.DupFd",
    "sglang.srt.weight_sync.tensor_bucket.FlattenedTensorMetadata",
}
_MOST_RANKS = 64


def read_payload(texts: Sequence[str], load_format: str | None, device: torch.device, ranks: int = 1) -> Bucket:
    """Views of the sender's memory, which it may free once they have gone. `device` is the engine's.

    A sender gives each of the engine's `ranks` the same whole tensors, so those of the first are taken.
    """
    if len(texts) not in (1, ranks):
        raise ValueError(f"serialized_named_tensors has {len(texts)} entries, but the engine's tp_size is {ranks}")
    with closing(_Reader(device, ranks, texts[1:])) as reader:
        match reader.decode(_from_base64(texts[0])), load_format:
            case [*pairs], None:
                return list(reader.named(pairs))
            case {**named}, None if "metadata" not in named:
                return list(reader.named([*named.items()]))
            case {"metadata": []}, "flattened_bucket":
                return []
            case {"flattened_tensor": flat, "metadata": [*entries]}, "flattened_bucket":
                return _unflatten([*map(_entry, entries)], reader.tensor("the flattened bucket", flat))
    if load_format not in (None, "flattened_bucket"):
        raise ValueError(
            f"load_format {load_format!r:.60} is not supported; send Hugging Face's names, flattened or not"
        )
    expected = "flattened_tensor and metadata" if load_format else "a list of (name, tensor) pairs, or a dict"
    raise ValueError(f"with load_format {load_format!r}, the payload must hold {expected}")


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.replace("-", "+").replace("_", "/"), validate=True)
    except ValueError:
        raise ValueError("the payload is not base64") from None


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
    def __init__(self, device: torch.device, ranks: int, others: Sequence[str]) -> None:
        """`others` are the payloads of the other ranks."""
        self._device = device
        self._ranks = ranks
        self._others = others
        self._decoder = Decoder(_ALLOWED)
        self._opened: dict[Call, Tensor] = {}  # views share the record of their storage
        # By the id of the bytes, because equal ones may be two handles to one tensor. Each entry keeps its id in use.
        self._nested: dict[int, tuple[bytes, Any]] = {}
        self._saved: dict[int, tuple[bytes, tuple[Tensor, torch.dtype]]] = {}

    def decode(self, data: bytes) -> Any:
        return self._decoder.read(io.BytesIO(data))

    def close(self) -> None:
        """Sign off from every handle, read or not, or a refusal would cost the sender its memory."""
        # A wrapper holds the handles of all ranks, and the other payloads only repeat it.
        for text in () if any(call.name in _WRAPPERS for call in self._decoder.calls) else self._others:
            with suppress(ValueError):
                self.decode(_from_base64(text))
        for call in list(self._decoder.calls):
            match call:
                case Call(name=kind, state={"values": list(values)}) if kind in _WRAPPERS:
                    for data in values[:_MOST_RANKS]:
                        with suppress(ValueError):
                            self._unwrap(data)
        # Two handles to one file look alike. On a GPU each has a counter of its own, so equal ones are one handle.
        counters = {_counter(call) for call in self._opened}
        for call in self._decoder.calls:
            if call.name == _REDUCTIONS + "rebuild_storage_filename":
                storages.release_shared(call.args)
            elif call.name in _CUDA_TENSORS and (counter := _counter(call)) not in counters:
                counters.add(counter)
                storages.release_cuda(call.args)

    def named(self, pairs: list[Any]) -> Iterator[tuple[str, Tensor]]:
        for pair in pairs:
            match pair:
                case str(name), Call(name=kind, state={"values": [data, *more]}) if (
                    kind in _WRAPPERS and len(more) + 1 == self._ranks
                ):
                    yield name, self.tensor(name, self._unwrap(data))
                case str(name), Call(name=kind) if kind in _WRAPPERS:
                    raise ValueError(f"{name:.200} must have a value for each rank, and tp_size is {self._ranks}")
                case str(name), record:
                    yield name, self.tensor(name, record)
                case _:
                    raise ValueError("the payload must hold (name, tensor) pairs")

    def tensor(self, name: str, record: Any) -> Tensor:
        if isinstance(record, Call) and record.name in _PARAMETERS and record.args:
            record = record.args[0]
        match record:
            case Call(kind, (_, size, stride, offset, *_)) if kind in _CUDA_TENSORS and len(record.args) == 15:
                source = record
            case Call("torch.multiprocessing.reductions.rebuild_tensor", (_, source, (offset, size, stride, _))):
                pass
            case Call("torch._utils._rebuild_tensor_v2", (source, offset, size, stride, _, _)):
                pass  # a seventh argument would say that the values are to be negated
            case _:
                raise ValueError(f"{name:.200} is not a tensor, or not a plain one")
        shape = _shape(name, size)
        strides = stride if isinstance(stride, tuple) else (None,)
        in_range = all(type(step) is int and 0 <= step < 1 << 48 for step in (offset, *strides))
        if not in_range or len(strides) != len(shape) or 0 in shape:
            raise ValueError(f"{name:.200} is empty, or its strides or offset are damaged")
        data, dtype = self._storage(name, source)
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if max(last + 1, math.prod(shape)) * dtype.itemsize > len(data):
            raise ValueError(f"{name:.200} reaches beyond its memory")
        values = data[: len(data) // dtype.itemsize * dtype.itemsize].view(dtype)
        return values.as_strided(shape, strides, offset)

    def _unwrap(self, data: Any) -> Any:
        if not isinstance(data, bytes):
            return None
        if id(data) not in self._nested:
            self._nested[id(data)] = data, None  # so that one that is refused is read only once, too
            self._nested[id(data)] = data, self.decode(data)
        return self._nested[id(data)][1]

    def _storage(self, name: str, record: Any) -> tuple[Tensor, torch.dtype]:
        """uint8, and the dtype that it holds."""
        match record:
            case Call(kind, args) if kind in _CUDA_TENSORS and len(args) == 15:
                dtype = _dtype(name, args[5])
                if record not in self._opened:
                    self._opened[record] = storages.open_cuda(name, args, self._device)
                    storages.check_cuda_extent(args, self._opened[record])
                return self._opened[record], dtype
            case Call("torch.storage._load_from_bytes", (bytes(data),)):
                if id(data) not in self._saved:
                    self._saved[id(data)] = data, self._read_saved(name, data)
                return self._saved[id(data)][1]
            case Call("torch.multiprocessing.reductions.rebuild_typed_storage", (Call(kind, args) as file, named)):
                if kind == _REDUCTIONS + "rebuild_storage_filename":
                    dtype = _dtype(name, named)
                    if file not in self._opened:
                        self._opened[file] = storages.open_shared(name, args)
                    return self._opened[file], dtype
                if kind == _REDUCTIONS + "rebuild_storage_fd":
                    raise ValueError(
                        f"{name:.200} is shared as a file descriptor, which only the sender's own multiprocessing "
                        "children can fetch: first call torch.multiprocessing.set_sharing_strategy('file_system')"
                    )
        raise ValueError(f"the storage of {name:.200} is empty or damaged")

    def _read_saved(self, name: str, data: bytes) -> tuple[Tensor, torch.dtype]:
        """torch.save's old format: five pickles, of which the fourth describes the storage, a length, and the bytes."""
        stream = io.BytesIO(data)
        match [self._decoder.read(stream) for _ in range(5)][3]:
            case Call("persistent_id", ("storage", Global(kind), *_)) if kind in _STORAGE_DTYPES:
                values = bytearray(memoryview(data)[stream.tell() + 8 :])
                if values:
                    return torch.frombuffer(values, dtype=torch.uint8), _STORAGE_DTYPES[kind]
        raise ValueError(f"the storage of {name:.200} is empty or damaged")


def _counter(handle: Call) -> tuple[Any, ...]:
    """The file and the place in it at which a CUDA handle's user signs off."""
    return tuple(part for part in handle.args[11:13] if isinstance(part, bytes | int))


def _shape(name: str, record: Any) -> tuple[int, ...]:
    return read_shape(name, record.args[0] if isinstance(record, Call) and record.args else record)


def _dtype(name: str, record: Any) -> torch.dtype:
    return read_dtype(name, record.name if isinstance(record, Global) else None)
