"""A live model as a source of manifests and buckets."""

import itertools
from collections.abc import Iterator, Mapping
from statistics import mode
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from weight_sync.layout import Layout, find_model
from weight_sync.manifest import Bucket, Manifest
from weight_sync.merge import Weight

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PLAIN_TYPES = (nn.Parameter, torch.Tensor)
_PLAIN_DTYPES = frozenset({torch.float64, torch.float32, torch.bfloat16, torch.float16})


class _Reading(NamedTuple):
    tensors: dict[str, torch.Tensor]  # everything to send, as it is stored
    adapted: dict[str, Weight]  # those of them that need merging
    tied: bool | None  # whether the head was left out for being the embedding; None without a head


class ModelSource:
    """The weights with which a plain transformers model would compute what `model` computes in eval mode.

    `model` may be compiled, data-parallel, checkpointed, adapted with PEFT or given a value head. It is read afresh
    by every call and never written to. Whatever cannot be expressed as plain weights raises `ValueError`.
    """

    def __init__(self, model: nn.Module, bucket_bytes: int = 256 << 20) -> None:
        self._wrapped = model
        self._bucket_bytes = bucket_bytes
        self._layout = Layout(self.model)
        self._read()  # refuse at set-up, not at the first push

    @property
    def model(self) -> "PreTrainedModel":
        """The transformers model inside the wrappers."""
        return find_model(self._wrapped)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of most base matrices: trainers often keep norms, heads and adapters in a wider one."""
        return mode(matrix.dtype for matrix in self._matrices())

    @property
    def device(self) -> torch.device:
        """The device of most base matrices."""
        return mode(matrix.device for matrix in self._matrices())

    def manifest(self) -> Manifest:
        tensors, _, tied = self._read()
        return Manifest({name: tuple(tensor.shape) for name, tensor in tensors.items()}, full=True, tied=tied)

    def buckets(self) -> Iterator[Bucket]:
        """The manifest's tensors. Refusals are raised by this call, before anything is iterated.

        The first bucket holds every tensor that needs no merging, so that a receiver can check them all before
        it writes any. The others are merged on demand, about `bucket_bytes` at a time, from inputs checked here.
        """
        tensors, adapted, _ = self._read()
        stored = [(name, tensor) for name, tensor in tensors.items() if name not in adapted]
        if adapted:
            _check_finite(adapted)
        return itertools.chain([stored], self._merge(adapted))

    def _merge(self, weights: Mapping[str, Weight]) -> Iterator[Bucket]:
        bucket: Bucket = []
        used = 0
        for name, weight in weights.items():
            size = weight.base.numel() * weight.merged_dtype.itemsize
            if bucket and used + size > self._bucket_bytes:
                yield bucket
                bucket, used = [], 0
            bucket.append((name, weight.merge()))
            used += size
        if bucket:
            yield bucket

    def _matrices(self) -> list[torch.Tensor]:
        return [tensor for tensor in self._read().tensors.values() if tensor.ndim > 1]

    def _read(self) -> _Reading:
        model, layout = self.model, self._layout
        if getattr(model, "is_quantized", False):
            raise ValueError(f"{type(model).__name__} is quantised, which is not supported")
        if layout.model is not model or not layout.is_current():
            layout = self._layout = Layout(model)

        tensors = layout.tensors()
        adapted = {name: Weight(tensors[name], edits) for name, edits in layout.edits.items()}
        for name, tensor in itertools.chain(tensors.items(), _adapter_tensors(adapted)):
            _check_plain(name, tensor)
        if (head := model.get_output_embeddings()) is None:
            return _Reading(tensors, adapted, tied=None)

        # The config is no guide: adapters untie a tied model, and so does replacing a parameter.
        names = [layout.prefixes[module] + "weight" for module in (head, model.get_input_embeddings())]
        output, embedding = (Weight(tensors[name], layout.edits.get(name, ())) for name in names)
        if tied := output.is_tied_to(embedding):
            del tensors[names[0]]
            adapted.pop(names[0], None)
        return _Reading(tensors, adapted, tied)


def _adapter_tensors(weights: Mapping[str, Weight]) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor that the edits read, described for an error message."""
    for name, weight in weights.items():
        for edit in weight.edits:
            for value in vars(edit).values():
                if isinstance(value, torch.Tensor):
                    yield f"adapter {edit.adapter!r} of {name}", value


def _check_plain(name: str, tensor: torch.Tensor) -> None:
    """Refuse a tensor that does not hold the whole of its values as ordinary numbers."""
    if type(tensor) not in _PLAIN_TYPES:
        raise ValueError(f"{name} is a {type(tensor).__name__}: sharded and quantised tensors are not supported")
    if hasattr(tensor, "ds_id"):
        raise ValueError(f"{name} is sharded by DeepSpeed ZeRO-3, which is not supported")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device: offloaded and unloaded weights have no values to send")
    if tensor.dtype not in _PLAIN_DTYPES and type(tensor) is nn.Parameter:  # buffers may be counters or masks
        raise ValueError(f"{name} is {tensor.dtype}: quantised weights are not supported")


@torch.no_grad()
def _check_finite(weights: Mapping[str, Weight]) -> None:
    """Find NaN and infinity before merging, since a receiver would find them only after writing earlier buckets."""
    inputs = [(name, weight.base) for name, weight in weights.items()]
    inputs += _adapter_tensors(weights)
    # One wait for the device clears them all. A norm can also overflow, so it convicts nothing.
    if nn.utils.get_total_norm([tensor for _, tensor in inputs]).isfinite():
        return
    for name, tensor in inputs:
        if not tensor.isfinite().all():
            raise ValueError(f"{name} contains NaN or infinity")
