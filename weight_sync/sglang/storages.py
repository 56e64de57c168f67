"""The memory behind torch's pickled tensors. A sender counts each handle as a user, which has to sign off."""

import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from weight_sync.transport import staging

_SHARED_NAME = re.compile(rb"/torch_\d{1,10}_\d{1,10}_\d{1,20}")
_SHARED_HEADER = 64  # bytes before the data in a file of torch's, of which the first four count its users
_COUNTERS = 10000  # in one of the files through which a CUDA sender learns that its memory is free again
_DRIVER_HANDLE = 64
_SEGMENTS = struct.Struct("=2x8xQQ")  # after the version, the kind and a pid: the size of a piece, and their number


def open_shared(name: str, args: Sequence[Any]) -> Tensor:
    """uint8, from the arguments of `rebuild_storage_filename`. torch would connect to a socket that they name."""
    file, size = _shared_file(args)
    if file is None or not _within(size, 1):
        raise ValueError(f"the shared memory handle of {name:.200} is empty or damaged")
    return torch.frombuffer(staging.map_shared(file, _SHARED_HEADER + size), dtype=torch.uint8, offset=_SHARED_HEADER)


def release_shared(args: Sequence[Any]) -> None:
    """A mapping outlives its file, so this need not wait until the tensors have gone."""
    file = _shared_file(args)[0]
    if file is not None:
        with suppress(ConnectionError), staging.map_shared(file, _SHARED_HEADER) as header:
            [users] = struct.unpack_from("i", header)
            struct.pack_into("i", header, 0, users - 1)
            if users == 1:
                (staging.SHARED_FOLDER / file).unlink(missing_ok=True)


def _shared_file(args: Sequence[Any]) -> tuple[str | None, int]:
    match args:
        case _, _, bytes(handle), int(size) if _SHARED_NAME.fullmatch(handle):
            return handle.decode()[1:], size
    return None, 0


def open_cuda(name: str, args: Sequence[Any], device: torch.device) -> Tensor:
    """uint8, from the arguments of `rebuild_cuda_tensor`. torch signs off when the tensor and its views have gone."""
    match args[6:16]:
        case gpu, bytes(handle), size, start, _, counters, counter, bytes(event), bool(wait) if (
            _is_counter(counters, counter)
            and _within(size, 1)
            and _within(start, 0)
            and len(event) == _DRIVER_HANDLE
            and (_is_allocation(handle) or _holds_segments(handle, start + size))
        ):
            pass
        case _:
            raise ValueError(f"the CUDA handle of {name:.200} is empty or damaged")
    # An index means nothing outside its own process, so without a UUID the GPU is taken to be ours.
    own = staging.gpu_name(device)
    if own is None or (isinstance(gpu, str) and gpu.removeprefix("GPU-") != own):
        raise ValueError(f"{name:.200} is on a GPU that is not the engine's ({own or 'it is on the CPU'})")
    try:
        storage = torch.UntypedStorage._new_shared_cuda(
            device.index, handle, size, start, counters, counter, event, wait
        )
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise ConnectionError(f"the CUDA handle of {name:.200} cannot be opened: {reason}") from None
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def check_cuda_extent(args: Sequence[Any], memory: Tensor) -> None:
    """Of what `open_cuda` made of these arguments. The driver knows an expandable segment only in pieces."""
    if _is_allocation(args[7]):
        from weight_sync.transport import cuda_ipc as cuda

        cuda.check_extent(memory.data_ptr(), len(memory), memory.device)


def release_cuda(args: Sequence[Any]) -> None:
    """For a handle that is not opened. Its sender could never use that memory again."""
    if len(args) == 15 and _is_counter(args[11], args[12]):
        with suppress(RuntimeError):  # this torch was built without CUDA
            torch.UntypedStorage._release_ipc_counter_cuda(args[11], args[12])


def _within(number: Any, low: int, end: int = 1 << 48) -> bool:
    return type(number) is int and low <= number < end


def _is_counter(file: Any, index: Any) -> bool:
    return isinstance(file, bytes) and bool(_SHARED_NAME.fullmatch(file)) and _within(index, 0, _COUNTERS)


def _is_allocation(handle: bytes) -> bool:
    """The driver's handle, which newer releases of torch put after a version and a kind."""
    return len(handle) == _DRIVER_HANDLE or (len(handle) == 2 + _DRIVER_HANDLE and handle[1:2] == b"c")


def _holds_segments(handle: bytes, end: int) -> bool:
    """Whether it is of an expandable segment with that many bytes. It has four bytes or more for each piece."""
    if handle[1:2] != b"e" or len(handle) < _SEGMENTS.size:
        return False
    size, count = _SEGMENTS.unpack_from(handle)
    return bool(_SEGMENTS.size + 4 * count <= len(handle) and end <= size * count)
