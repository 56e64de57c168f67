"""Parameters of which each rank holds a part, under FSDP 1, FSDP 2 or ZeRO-3.

They are gathered into new memory from the parts that the optimizer writes. The frameworks' own ways to gather swap
the parameters' data, a whole unit at a time, and fail on one that is being prefetched.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from weight_sync.modes import outside_inference_mode
from weight_sync.sources.packed import Packed, is_packed, read_packed

PLAIN_TYPES = (nn.Parameter, Tensor)


@dataclass(frozen=True, eq=False)
class Sharded:
    shape: torch.Size
    device: torch.device  # of the gathered tensor; the part may be offloaded
    part: Tensor  # this rank's
    requires_grad: bool
    identity: object  # equal for tied parameters
    gather: Callable[[], Tensor]  # every rank must call it, in the same order

    @property
    def dtype(self) -> torch.dtype:
        return self.part.dtype


Stored = Tensor | Sharded | Packed


class GatherQueue:
    """The gathers that the other ranks count on this one to take part in, in order, whatever else befalls it."""

    def __init__(self, inputs: Iterable[Stored]) -> None:
        self._pending = deque(stored for stored in inputs if isinstance(stored, Sharded))

    def gather(self, stored: Stored) -> Tensor:
        if not isinstance(stored, Sharded):
            return stored.dequantize() if isinstance(stored, Packed) else stored
        assert stored is self._pending[0]
        try:
            # gloo fills the result from a thread of its own, which may not write to an inference tensor.
            with outside_inference_mode(), torch.no_grad():
                tensor = stored.gather()
        except torch.OutOfMemoryError:
            raise  # for the result, so the others are still waiting in this gather
        except Exception:
            self._pending.clear()  # the group has failed, and each further gather could take its whole timeout
            raise
        self._pending.popleft()
        return tensor

    def finish(self) -> None:
        while self._pending:
            self.gather(self._pending[0])


def local(stored: Stored) -> Tensor:
    return stored.part if isinstance(stored, Sharded) else stored.codes if isinstance(stored, Packed) else stored


def own_class(module: nn.Module) -> type:
    """FSDP 2 puts a class of its own in front."""
    return type(module).__bases__[-1] if _is_fsdp(module, "FSDPModule") else type(module)


def _is_fsdp(module: nn.Module, kind: str) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), kind, ()))


class Shards:
    """Finds the parameters of a model, given with all its wrappers, in whatever form they are kept."""

    def __init__(self, model: nn.Module) -> None:
        self.flattened: dict[nn.Module, dict[str, Sharded]] = {}  # FSDP 1 takes parameters out of their modules
        self._hidden: dict[tuple[nn.Module, str], Tensor] = {}  # FSDP 2 shows gathered copies in their places
        self.uses_fsdp = False
        for module in model.modules():
            if _is_fsdp(module, "FSDPModule"):
                self.uses_fsdp = True
                self._hidden.update(_fsdp2_hidden_shards(module))
            elif _is_fsdp(module, "FullyShardedDataParallel") and module._handle is not None:
                self.uses_fsdp = True
                for owner, key, sharded in _fsdp1_parameters(module._handle):
                    self.flattened.setdefault(owner, {})[key] = sharded

    def find(self, module: nn.Module, key: str, name: str) -> Stored | None:
        """`name` is for error messages."""
        if self.flattened and key in self.flattened.get(module, ()):
            return self.flattened[module][key]
        tensor = module._parameters[key] if key in module._parameters else getattr(module, key, None)
        if self._hidden:
            tensor = self._hidden.get((module, key), tensor)
        if tensor is None or (type(tensor) in PLAIN_TYPES and not vars(tensor)):
            return tensor
        if hasattr(tensor, "ds_id"):
            return _from_zero3(tensor, name)
        if hasattr(tensor, "device_mesh"):
            return _from_dtensor(tensor)
        if getattr(tensor, "_fsdp_flattened", False):
            raise ValueError(f"{name} is sharded by FSDP: pass the outermost FullyShardedDataParallel wrapper")
        return read_packed(tensor, name) if is_packed(tensor) else tensor


def _fsdp2_hidden_shards(unit: Any) -> Iterator[tuple[tuple[nn.Module, str], Tensor]]:
    """The shards of an FSDP 2 unit that a forward pass has left gathered, in copies that no step updates.

    Resharding it would be simpler, but if only some ranks did, the next forward would gather on those alone.
    """
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in groups:
        for parameter in group.fsdp_params if group is not None and not group.is_sharded else ():
            info = parameter._module_info
            modules, keys = [info.module, *info.shared_modules], [info.param_name, *info.shared_param_names]
            for place in zip(modules, keys, strict=True):
                yield place, parameter.sharded_param


def _from_dtensor(tensor: Any) -> Sharded:
    kind = tensor.device_mesh.device_type
    device = torch.device(kind) if kind == "cpu" else torch.device(kind, torch.accelerator.current_device_index())
    with outside_inference_mode():  # in which a DTensor cannot be detached
        detached = tensor.detach()
        part = detached.to_local()
    gather = lambda: detached.to(device).full_tensor()  # noqa: E731
    return Sharded(tensor.shape, device, part, tensor.requires_grad, id(tensor), gather)


def _from_zero3(tensor: Any, name: str) -> Sharded:
    part = tensor.ds_tensor
    group = tensor.ds_process_group
    shape = torch.Size(tensor.ds_shape)
    if part is None or hasattr(part, "ds_quant_scale") or getattr(part, "final_location", None) == "nvme":
        raise ValueError(f"{name} is quantised or offloaded to NVMe by DeepSpeed, which is not supported")
    ranks = dist.get_world_size(group)
    if part.numel() != -(-shape.numel() // ranks):
        raise ValueError(f"DeepSpeed has not split {name} into {ranks} equal parts, which is not supported")

    def gather() -> Tensor:
        padded = torch.empty(ranks, part.numel(), dtype=part.dtype, device=tensor.device)
        dist.all_gather(list(padded), part.detach().to(tensor.device), group)
        return padded.view(-1)[: shape.numel()].view(shape)

    own = max(0, shape.numel() - dist.get_rank(group) * part.numel())  # the padding may hold anything
    return Sharded(shape, tensor.device, part.detach()[:own], tensor.requires_grad, id(tensor), gather)


def _fsdp1_parameters(handle: Any) -> Iterator[tuple[nn.Module, str, Sharded]]:
    """The parameters of one FSDP 1 unit, which lie end to end in a vector that is cut into equal parts."""
    flat = handle.flat_param
    part = getattr(flat, "_local_shard", flat).detach()
    offsets = accumulate(flat._numels_with_padding, initial=0)
    starts = [start for start, padding in zip(offsets, flat._is_padding_mask, strict=False) if not padding]
    first = handle.rank * len(part) if handle.uses_sharded_strategy else 0
    found = {}
    for index, (info, shape, start) in enumerate(zip(flat._param_infos, flat._shapes, starts, strict=True)):
        own = part[max(0, start - first) : max(0, start + shape.numel() - first)]
        trainable = (flat._params[index] if flat._params else flat).requires_grad
        gather = partial(_gather_span, handle, own, start, len(part), shape)
        found[info.module, info.param_name] = Sharded(shape, handle.device, own, trainable, (id(flat), index), gather)
        yield info.module, info.param_name, found[info.module, info.param_name]
    for info in flat._shared_param_infos:
        yield info.module, info.param_name, found[info.prim_module, info.prim_param_name]


def _gather_span(handle: Any, own: Tensor, start: int, stride: int, shape: torch.Size) -> Tensor:
    if not handle.uses_sharded_strategy:
        return own.to(handle.device).view(shape)
    span = torch.empty(shape.numel(), dtype=own.dtype, device=handle.device)
    group = handle.process_group
    for rank in range(start // stride, -(-(start + len(span)) // stride)):
        piece = span[max(0, rank * stride - start) : (rank + 1) * stride - start]
        if rank == handle.rank:
            piece.copy_(own)
        dist.broadcast(piece, dist.get_global_rank(group, rank), group)
    return span.view(shape)
