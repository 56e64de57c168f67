"""NCCL groups of our own, across torch's two implementations.

Up to torch 2.14, the back end "nccl" connects at a group's first collective. From 2.15 it is another class, which
connects when the group is made, and publishes NCCL's unique id under another key of the store.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

_GRAPH_REGISTER, _BLOCKING_WAIT = "NCCL_GRAPH_REGISTER", "TORCH_NCCL_BLOCKING_WAIT"
_locks = {_GRAPH_REGISTER: threading.RLock(), _BLOCKING_WAIT: threading.RLock()}


def create_backend(store: Store, name: str, rank: int, size: int, timeout: timedelta) -> Any:
    """Not yet connected, and without the watchdog, which ends the process when a peer dies."""
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout, options.group_name = timeout, name
    # The newer class connects in its constructor, where nothing can end its wait, unless it is reconfigurable.
    if _is_nccl2():
        options.enable_reconfigure = True
    with _setting(_BLOCKING_WAIT, "1"):  # which is read as the group is made
        backend = dist.ProcessGroupNCCL(store, rank, size, options)
    if _is_nccl2():
        options.enable_reconfigure = False  # it shares this object
    return backend


def connect(backend: Any, device: torch.device) -> None:
    """Before the first collective. Returns when all ranks have come."""
    torch.cuda.set_device(device)
    backend.eager_connect_single_device(device)


def make_revocable(backend: Any) -> None:
    """For a group that one thread may abort while another waits for its work.

    In the newer class both threads would free the communicator, which corrupts the heap. A reconfigurable one is only
    revoked, and is freed with the object, where torch warns of a leak.
    """
    if _is_nccl2():
        backend.options.enable_reconfigure = True


def abort(backend: Any) -> None:
    """Kernels that wait for a peer give up."""
    backend.abort()
    if _is_nccl2() and not backend.options.enable_reconfigure:
        with suppress(RuntimeError):
            backend.shutdown()  # without which it warns of a leak


def _is_nccl2() -> bool:
    return dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None)


def adopt_unique_id(store: Store, name: str) -> bool:
    """Whether rank 0 has begun to connect. If so, its id is now where either implementation looks for it."""
    keys = ["0", f"{name}/nccl_storekey_0"]
    for key, other in (keys, keys[::-1]):
        if store.check([key]):
            store.set(other, store.get(key))  # type: ignore[arg-type]
            return True
    return store.check([f"{keys[1]}_0"])  # over 128 ranks have several ids


@contextmanager
def without_graph_registration() -> Iterator[None]:
    """Around a capture. NCCL would map the buffers of its collectives into the peers for as long as the graph lives,
    and a release replaces the memory behind ours. It reads the variable once, in the process's first such capture."""
    if os.environ.get(_GRAPH_REGISTER, "0").strip() != "0":
        raise ValueError(f"tp_size with CUDA graphs cannot run with {_GRAPH_REGISTER} on: unset it, or set it to 0")
    with _setting(_GRAPH_REGISTER, "0"):
        yield


@contextmanager
def _setting(variable: str, value: str) -> Iterator[None]:
    with _locks[variable]:
        before = os.environ.get(variable)
        os.environ[variable] = value
        try:
            yield
        finally:
            del os.environ[variable]
            if before is not None:
                os.environ[variable] = before
