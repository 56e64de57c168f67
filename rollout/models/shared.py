"""Weights that are a live model's own parameters."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from rollout.errors import StateError
from rollout.models.spec import ModelSpec
from rollout.models.weights import HEAD, Weights, some
from weight_sync.manifest import Bucket
from weight_sync.sources import ModelSource, Reading

_ALIGNMENT = 16  # what the kernels' wide loads need


class SharedWeights(Weights):
    """Where the decoder wants matrices stacked, the trainer's parameters are moved side by side, once."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device, source: ModelSource) -> None:
        self._source, reading = source, source.read()
        if (obstacle := _obstacle(reading, dtype, device)) is not None:
            raise ValueError(f"share_weights is not possible, because {obstacle}. Without it, the engine keeps a copy")
        # Laid out twice: first on no device, so that a model that does not fit is refused before it is touched.
        outline = _Outline(spec, dtype, device, bool(reading.tied))
        outline.check_manifest(reading.manifest())
        self._parameters = {name: tensor for name, tensor in reading.tensors.items() if isinstance(tensor, Tensor)}
        outline.measure(list(self._parameters.items()))
        with torch.inference_mode(False), torch.no_grad():
            self._lay_out(spec, dtype, device)
            self._slices[HEAD] = self.embedding if reading.tied else self._stack({HEAD: self.embedding.shape})
        self._writes = self._count_writes()
        if device.type == "cuda":
            self._synchronize()
            torch.cuda.empty_cache()

    @property
    def mapped(self) -> int:
        return 0

    def look(self) -> bool:
        """Wait for the trainer's kernels, and tell whether torch has seen a write since the last look."""
        try:
            reading = self._source.read()
        except ValueError as error:
            raise StateError(f"the model whose weights the engine shares has changed: {error}") from None
        moved = {
            name for name in self.names | reading.tensors.keys() if not self._is_own(name, reading.tensors.get(name))
        }
        if moved := moved | reading.adapted.keys():
            raise StateError(
                f"the engine shares the model's weights, but {some(moved)} have since been moved, replaced or given "
                "an adapter: create the engine after the model has been prepared for training"
            )
        self._synchronize()
        before, self._writes = self._writes, self._count_writes()
        return before != self._writes

    def check_bucket(self, bucket: Bucket, measured: Mapping[str, float]) -> None:
        if foreign := [name for name, tensor in bucket if not self._is_own(name, tensor)]:
            raise ValueError(
                f"the engine shares a model's weights, and would overwrite that model's {some(foreign)}: "
                "load new values into the model itself, and push that"
            )

    def write(self, bucket: Bucket) -> None:
        self._synchronize()

    def set_tied(self, tied: bool) -> None:
        if tied != self.tied:
            raise ValueError("the engine shares a model's weights, so its head cannot be tied or untied")

    def release(self, keep: bool) -> int:
        return 0

    def restore(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _readable(self, tensor: Tensor) -> Tensor:
        return tensor

    def _is_own(self, name: str, tensor: object) -> bool:
        own = self._slices.get(name)
        if own is None or not isinstance(tensor, Tensor):
            return False
        same = (tensor.data_ptr(), tensor.dtype, tensor.shape) == (own.data_ptr(), own.dtype, own.shape)
        return same and tensor.is_contiguous()

    def _count_writes(self) -> int:
        return sum(parameter._version for parameter in self._parameters.values() if not parameter.is_inference())

    def _allocate(self, shapes: Mapping[str, tuple[int, ...]]) -> Tensor:
        parameters = [self._parameters[name] for name in shapes]
        first = parameters[0]
        if len(parameters) == 1 and first.is_contiguous() and first.data_ptr() % _ALIGNMENT == 0:
            return first.data
        whole = torch.cat(parameters).contiguous()
        for parameter, part in zip(parameters, whole.split([len(p) for p in parameters]), strict=True):
            # Through DLPack each gets a storage of its own. Views of one would pass for tied, and checkpoint writers
            # drop or clone those.
            parameter.data = from_dlpack(part)
        return whole


class _Outline(Weights):
    """Names and shapes alone."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device, tied: bool) -> None:
        self._lay_out(spec, dtype, device)
        self._slices[HEAD] = self.embedding if tied else self._stack({HEAD: self.embedding.shape})

    def _allocate(self, shapes: Mapping[str, tuple[int, ...]]) -> Tensor:
        return torch.cat([torch.empty(shape, device="meta") for shape in shapes.values()])


def _obstacle(reading: Reading, dtype: torch.dtype, device: torch.device) -> str | None:
    if reading.sharded:
        return "the model is sharded, and no rank holds its weights whole"
    if reading.uses_peft:
        return "the model has adapters, which must be merged into a copy"
    places: dict[int, str] = {}
    for name, tensor in reading.tensors.items():
        assert isinstance(tensor, Tensor)
        if (tensor.dtype, tensor.device) != (dtype, device):
            return f"{name} is {tensor.dtype} on {tensor.device}, and the engine computes in {dtype} on {device}"
        storage = tensor.untyped_storage()
        # A mapped checkpoint is one large storage too, but not one that can be resized.
        if storage.resizable() and storage.nbytes() > tensor.nbytes:
            return f"{name} lies in a flat buffer, such as ZeRO's, that its optimizer depends on"
        if places.setdefault(tensor.data_ptr(), name) != name:
            return f"{name} is tied to {places[tensor.data_ptr()]}"
    return None
