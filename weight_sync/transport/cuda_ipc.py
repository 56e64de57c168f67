"""GPU memory that another process can open. It comes from the driver, so torch's allocator settings do not matter."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

from weight_sync.modes import outside_inference_mode

_HANDLE_BYTES, _PAGE = 64, 2 << 20


def export(size: int, device: torch.device) -> tuple[torch.Tensor, bytes]:
    """uint8 [size], and its handle."""
    with _context(device):
        whole = -(-size // _PAGE) * _PAGE  # a smaller allocation shares its page, and its handle, with others
        reply = driver.cuMemAlloc(whole)
        if reply[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            torch.cuda.empty_cache()
            reply = driver.cuMemAlloc(whole)
        address = int(_checked(reply, f"taking {size >> 20} MiB for the staging buffers")[0])
        memory = _tensor(address, size, device, driver.cuMemFree)
        [handle] = _checked(driver.cuIpcGetMemHandle(address), "exporting the staging buffers")
        return memory, ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)


def open_handle(data: bytes, size: int, device: torch.device) -> torch.Tensor:
    """uint8 [size]. The handle is closed when the tensor and its views have gone."""
    if len(data) != _HANDLE_BYTES:
        raise ValueError(f"a CUDA IPC handle has {_HANDLE_BYTES} bytes, not {len(data)}")
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), data, _HANDLE_BYTES)
    with _context(device):
        flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
        address = int(_checked(driver.cuIpcOpenMemHandle(handle, flags), "opening the staging buffers")[0])
        memory = _tensor(address, size, device, driver.cuIpcCloseMemHandle)
    check_extent(address, size, device)
    return memory


def check_extent(address: int, size: int, device: torch.device) -> None:
    """A read beyond an allocation would end every later use of the GPU in this process."""
    with _context(device):
        start, length = _checked(driver.cuMemGetAddressRange(address), "measuring the sender's memory")
    if address + size > int(start) + length:
        raise ValueError("a CUDA IPC handle holds less memory than its sender claims")


class _Memory:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}


def _tensor(address: int, size: int, device: torch.device, give_up: Callable[[int], Any]) -> torch.Tensor:
    def finalize() -> None:
        with _context(device):
            give_up(address)

    memory = _Memory(address, size)  # the tensor keeps it alive
    weakref.finalize(memory, finalize).atexit = False
    with outside_inference_mode():
        tensor = torch.as_tensor(memory, device=device)
    assert tensor.data_ptr() == address, "torch has made a copy"
    return tensor


@contextmanager
def _context(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device):
        torch.cuda.mem_get_info()  # makes the device's context current in this thread
        yield


def _checked(reply: tuple[Any, ...], what: str) -> tuple[Any, ...]:
    if reply[0] != driver.CUresult.CUDA_SUCCESS:
        raise ConnectionError(f"{what} failed: the CUDA driver answered {reply[0].name}")
    return reply[1:]
