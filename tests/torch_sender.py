"""A trainer as SGLang's clients write it, from torch and requests alone. It imports nothing of this project.

sender = TorchSender(url, "cuda", "nccl")
sender.send_handles(tensors, "flattened")
with sender.group():
    sender.broadcast(tensors)
"""

import base64
import io
import pickle
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from types import ModuleType

import requests
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _new_process_group_helper, _world
from torch.multiprocessing.reductions import reduce_tensor

FORMS = ("handles", "wrapped", "flattened", "by_value")
SECONDS = 60


class RefusedError(Exception):
    """The server answered 400."""


class FlattenedTensorMetadata:
    __module__ = "sglang.srt.weight_sync.tensor_bucket"

    def __init__(self, name, tensor, start):
        self.name, self.shape, self.dtype = name, tensor.shape, tensor.dtype
        self.start_idx, self.end_idx, self.numel = start, start + tensor.nbytes, tensor.nbytes


class LocalSerializedTensor:
    __module__ = "sglang.srt.model_executor.model_runner"

    def __init__(self, values):
        self.values = values


def _rebuild_cuda_tensor_modified(*arguments):
    raise AssertionError("a receiver must not call what a payload names")


_rebuild_cuda_tensor_modified.__module__ = "sglang.srt.utils.patch_torch"


def _reduce_with_uuid(tensor):
    rebuild, arguments = reduce_tensor(tensor)
    if not tensor.is_cuda:
        return rebuild, arguments
    uuid = str(torch.cuda.get_device_properties(tensor.device).uuid)
    return _rebuild_cuda_tensor_modified, (*arguments[:6], uuid, *arguments[7:])


@contextmanager
def sglang_names():
    """Pickle imports what it writes the name of."""
    modules = {}
    for thing in (FlattenedTensorMetadata, LocalSerializedTensor, _rebuild_cuda_tensor_modified):
        parts = thing.__module__.split(".")
        for name in (".".join(parts[: count + 1]) for count in range(len(parts))):
            modules.setdefault(name, ModuleType(name))
        setattr(modules[thing.__module__], thing.__name__, thing)
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]


def dumps(value, strategy="file_system", patched=False):
    """Handles to the tensors' memory, into which CPU tensors move. `patched` names GPUs by UUID, as slime and verl."""
    before, stream = torch.multiprocessing.get_sharing_strategy(), io.BytesIO()
    pickler = ForkingPickler(stream)
    if patched:
        pickler.dispatch_table.update(dict.fromkeys([torch.Tensor, torch.nn.Parameter], _reduce_with_uuid))
    torch.multiprocessing.set_sharing_strategy(strategy)
    try:
        with sglang_names():
            pickler.dump(value)
    finally:
        torch.multiprocessing.set_sharing_strategy(before)
    return stream.getvalue()


def flatten(pairs, device="cpu"):
    metadata, parts = [], [torch.empty(0, dtype=torch.uint8, device=device)]
    for name, tensor in pairs:
        metadata.append(FlattenedTensorMetadata(name, tensor, metadata[-1].end_idx if metadata else 0))
        parts.append(tensor.detach().flatten().view(torch.uint8))
    return {"flattened_tensor": torch.cat(parts), "metadata": metadata}


def encode(data):
    return base64.b64encode(data).decode()


@contextmanager
def own_port():
    """Bound but not listening, so that no stranger can take it, while a server that reuses addresses can."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def host_group(port, size, name, backend):
    """Rank 0's side. It returns when the others have come."""
    timeout = timedelta(seconds=SECONDS)
    store, _, _ = next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, size, timeout=timeout))
    store.set_timeout(timeout)
    group, _ = _new_process_group_helper(
        size, 0, [], dist.Backend(backend), dist.PrefixStore(name, store), group_name=name, timeout=timeout
    )
    _world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    return group


class TorchSender:
    """`tensors` is always a dict by Hugging Face names. `fields` go into the request's body."""

    def __init__(self, url, device="cpu", backend="gloo", name="weights", tp_size=1, dp_size=1):
        self.url, self.device, self.backend, self.name = url, torch.device(device), backend, name
        self.tp_size, self.world_size = tp_size, 1 + tp_size * dp_size
        self.process_group = None

    def post(self, route, **fields):
        answer = requests.post(f"{self.url}/{route}", json=fields, timeout=SECONDS)
        if answer.status_code == 400:
            assert answer.json()["success"] is False
            raise RefusedError(answer.json()["message"])
        assert answer.status_code == 200, answer.text
        return answer.json()

    def send_handles(self, tensors, form="handles", patched=False, **fields):
        pairs, ranks = self._copies(tensors), range(self.tp_size)  # the pairs live until the reply
        if form == "flattened":
            pairs, fields = flatten(pairs, self.device), {"load_format": "flattened_bucket", **fields}
        if form == "wrapped":
            sent = [
                (name, LocalSerializedTensor([dumps(each, patched=patched) for _ in ranks])) for name, each in pairs
            ]
            data = [dumps(sent) for _ in ranks]
        else:
            data = [pickle.dumps(pairs) if form == "by_value" else dumps(pairs, patched=patched) for _ in ranks]
        return self.send_pickle(*data, **fields)

    def send_pickle(self, *data, **fields):
        return self.post("update_weights_from_tensor", serialized_named_tensors=[*map(encode, data)], **fields)

    def join(self, port, init=None):
        """`init` stands in for the request: an engine's or a client's `init_weights_update_group`."""
        init = init or (lambda **fields: self.post("init_weights_update_group", **fields))
        fields = {"master_address": "127.0.0.1", "master_port": str(port), "rank_offset": 1}
        with ThreadPoolExecutor(1) as pool:
            joined = pool.submit(init, **fields, world_size=self.world_size, group_name=self.name, backend=self.backend)
            self.process_group = host_group(port, self.world_size, self.name, self.backend)
        joined.result()

    def leave(self):
        """Only this side, as a trainer that ends does."""
        group, self.process_group = self.process_group, None
        if group is not None:
            dist.destroy_process_group(group)

    @contextmanager
    def group(self, receiver=None):
        """With a `receiver`, an engine or a client, its methods are called in place of the routes."""
        with own_port() as port, ThreadPoolExecutor(1) as pool:
            try:
                self.join(port, receiver and receiver.init_weights_update_group)
                yield
            finally:
                if receiver is None:
                    left = pool.submit(self.post, "destroy_weights_update_group", group_name=self.name)
                else:
                    left = pool.submit(receiver.destroy_weights_update_group, self.name)
                self.leave()
            left.result()

    def broadcast(self, tensors, flattened=False, receiver=None, **fields):
        pairs = self._copies(tensors)
        fields = {
            "names": list(tensors),
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
            "group_name": self.name,
            "load_format": "flattened_bucket" if flattened else None,
            **fields,
        }
        with ThreadPoolExecutor(1) as pool:
            if receiver is None:
                reply = pool.submit(self.post, "update_weights_from_distributed", **fields)
            else:
                reply = pool.submit(receiver.update_weights_from_distributed, **fields)
            for tensor in [flatten(pairs, self.device)["flattened_tensor"]] if flattened else dict(pairs).values():
                dist.broadcast(tensor, 0, group=self.process_group)
        return reply.result()

    def _copies(self, tensors):
        return [(name, tensor.detach().to(self.device, copy=True).contiguous()) for name, tensor in tensors.items()]
