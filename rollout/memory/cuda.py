"""Regions in GPU memory, through the CUDA driver's virtual memory calls. torch's allocator knows nothing of them."""

from __future__ import annotations

import ctypes
import weakref
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver

from rollout.errors import OutOfMemoryError
from rollout.memory.region import Region, gib


def _checked(reply: tuple[Any, ...]) -> Any:
    status, *values = reply
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver answered {status.name}")
    return values[0] if values else None


def prefer_shared_memory(function: int) -> None:
    """Have a kernel's SMs set aside as much of their L1 cache for shared memory as they can."""
    carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    _checked(driver.cuFuncSetAttribute(driver.CUfunction(function), carveout, 100))


class CudaRegion(Region):
    def __init__(self, device: torch.device, name: str) -> None:
        super().__init__(device, name)
        total = torch.cuda.mem_get_info(device)[1]  # also creates the device's context
        virtual = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        if not _checked(driver.cuDeviceGetAttribute(virtual, _checked(driver.cuDeviceGet(device.index)))):
            raise ValueError(
                f"{device} ({torch.cuda.get_device_name(device)}) lacks CUDA's virtual memory management, by which the "
                "engine gives memory back. Some virtual GPUs turn it off: use a whole GPU, or device='cpu'"
            )

        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index

        smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.granularity = int(_checked(driver.cuMemGetAllocationGranularity(self._properties, smallest)))
        self.capacity = total // self.granularity * self.granularity
        self._address = int(_checked(driver.cuMemAddressReserve(self.capacity, 0, 0, 0)))
        weakref.finalize(self, _give_up, self._address, self.capacity, self._pieces).atexit = False
        self._pinned: torch.Tensor | None = None

        # torch asks the driver which device an address is on, so memory has to be there for a moment.
        self.map(1)
        layout = {"shape": (self.capacity,), "typestr": "|u1", "data": (self._address, False), "version": 2}
        self._bytes = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=device)
        assert self._bytes.data_ptr() == self._address
        self.unmap()

    def available(self, wanted: int = 0) -> int:
        free = torch.cuda.mem_get_info(self.device)[0]
        if free < wanted:
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info(self.device)[0]
        return free

    def close(self) -> None:
        super().close()
        self._pinned = None

    def _map(self, offset: int, size: int) -> bool:
        with torch.cuda.device(self.device):
            reply = driver.cuMemCreate(size, self._properties, 0)
            if reply[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                torch.cuda.empty_cache()
                reply = driver.cuMemCreate(size, self._properties, 0)
            if reply[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                return False
            handle = _checked(reply)
            try:
                _checked(driver.cuMemMap(self._address + offset, size, 0, handle, 0))
            finally:
                # From here on the mapping alone keeps the memory alive.
                _checked(driver.cuMemRelease(handle))
            status = driver.cuMemSetAccess(self._address + offset, size, [self._access], 1)
            if status[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:  # page tables take memory too
                self._unmap(offset, size)
                return False
            _checked(status)
        return True

    def _unmap(self, offset: int, size: int) -> None:
        _checked(driver.cuMemUnmap(self._address + offset, size))

    def _copy_out(self, data: torch.Tensor) -> torch.Tensor:
        # Pinning is slow, so the buffer is kept. torch's pinned allocator would round it up to a power of two.
        if self._pinned is None:
            torch.cuda.mem_get_info(self.device)  # makes a context current in this thread
            reply = driver.cuMemHostAlloc(len(data), driver.CU_MEMHOSTALLOC_PORTABLE)
            if reply[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise OutOfMemoryError(f"the host cannot pin {gib(len(data))} for {self.name}; pass keep_weights=False")
            address = int(_checked(reply))
            buffer = (ctypes.c_uint8 * len(data)).from_address(address)
            weakref.finalize(buffer, driver.cuMemFreeHost, address).atexit = False
            self._pinned = torch.frombuffer(buffer, dtype=torch.uint8)
        return self._pinned.copy_(data)


def _give_up(address: int, capacity: int, pieces: list[int]) -> None:
    offset = 0
    for piece in pieces:
        driver.cuMemUnmap(address + offset, piece)
        offset += piece
    driver.cuMemAddressFree(address, capacity)
