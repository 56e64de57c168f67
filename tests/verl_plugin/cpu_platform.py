"""The CPU as a hardware platform of verl's, which ships none. `VERL_USE_EXTERNAL_MODULES` loads it in every process.

It replaces the calls on the device, and two that assume one. Ray's GPUs exist only in its books.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import torch
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


def nothing(*_, **__):
    return 0


class DeviceId(str):
    """verl takes it for a device, and also writes it after a colon."""

    def __format__(self, _):
        return "0"


def init_gloo(backend=None, init=torch.distributed.init_process_group, **options):
    """verl would ask for "cpu:gloo,cpu:gloo", which torch refuses."""
    init("gloo", **options)


torch.distributed.init_process_group = init_gloo
_init_utils._check_module_states_for_sync_module_states = nothing  # FSDP 1 assumes that only a GPU can broadcast


@PlatformRegistry.register(platform="cpu")
class PlatformCPU(PlatformCUDA):
    device_name = "cpu"
    device_module = SimpleNamespace(
        **dict.fromkeys(["empty_cache", "synchronize", "set_device", "memory_allocated", "memory_reserved"], nothing),
        **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], nothing),
        is_available=lambda: True,
        get_device_name=lambda: "CPU",
        mem_get_info=lambda: (psutil.virtual_memory().available, psutil.virtual_memory().total),
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
    )
    set_allocator_settings = empty_cache = synchronize = nothing

    def is_available(self):
        return True

    def current_device(self):
        return DeviceId("cpu")

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, msg):
        return nullcontext()
