"""Weights that are a live model's own parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from rollout.errors import StateError
from rollout.layers.linear import Shapes, Stored
from rollout.layers.lora import Adapters
from rollout.layers.parameter_table import Parameter
from rollout.layers.quantization import Incoming
from rollout.layers.ranks import Ranks
from rollout.models.layout import WeightLayout, format_names, stacked
from rollout.models.parameters import Weights
from rollout.models.spec import ModelSpec
from weight_sync.manifest import OWN_ADAPTER
from weight_sync.sources.model import ModelSource, Reading
from weight_sync.sources.packed import Packed, is_packed, scale_fingerprints
from weight_sync.sources.survey import fingerprints

_ALIGNMENT = 16  # what the kernels' wide loads need
_REFUSAL = "share_weights is not possible, because {}. Without it, the engine keeps a copy"


class SharedWeights(Weights):
    """Where the decoder wants matrices stacked, the trainer's parameters are moved side by side, once.

    Of a matrix in bitsandbytes' 4 bits the codes are shared. Its scales are a copy, which is checked before each call.
    """

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device, source: ModelSource) -> None:
        self._source, self.keeps_adapter_apart = source, source.uses_peft
        reading = self.read_model()
        if reading.sharded:
            raise ValueError(_REFUSAL.format("the model is sharded, and no rank holds its weights whole"))
        # Laid out twice: first on no device, so that a model that does not fit is refused before it is touched.
        outline = WeightLayout(spec, dtype, bool(reading.tied))
        names = outline.check_manifest(reading.manifest())
        self.spec, self.ranks = spec, Ranks()
        if reading.adapter is not None:
            adapters = Adapters(outline.projections, outline.projections, dtype, outline.device, self.ranks)
            adapters.stage(reading.manifest(), outline.own_name)
        tensors = {name: tensor for name, tensor in reading.tensors.items() if isinstance(tensor, Tensor)}
        plain = {name: tensor for name, tensor in tensors.items() if name in names}
        self._packed = {outline.parameters[name].name: each for name, each in reading.packed.items() if name in names}
        self._parameters = {**plain, **{name: each.parameter for name, each in reading.packed.items() if name in names}}
        obstacle = _misfit(self._parameters, outline, device)
        if obstacle is not None:
            raise ValueError(_REFUSAL.format(obstacle))
        self._by_own_name = {outline.parameters[name].name: tensor for name, tensor in self._parameters.items()}
        outline.measure([*plain.items()])
        for name, each in self._packed.items():
            outline.measure([(name, each.scales())])
        with torch.inference_mode(False), torch.no_grad():
            WeightLayout.__init__(self, spec, dtype, bool(reading.tied), device)
        self.adapters = Adapters(self.projections, self.projections, dtype, device, self.ranks)
        self.stale_values, self._unrounded = set(), {}
        self._scale_fingerprints = scale_fingerprints(self._packed)
        self._scale_bytes = sum(each.shape.numel() // each.state.blocksize * 4 for each in self._packed.values())
        self._writes = self._count_writes()
        self._fingerprints: dict[str, float] = {}
        if device.type == "cuda":
            self._synchronize()
            torch.cuda.empty_cache()

    @property
    def mapped(self) -> int:
        return self.adapters.mapped + self._scale_bytes

    @property
    def parked(self) -> bool:
        return True

    @property
    def size(self) -> int:
        return sum(parameter.nbytes for parameter in self._parameters.values()) + self._scale_bytes

    def read_model(self) -> Reading:
        """An adapter cannot be merged into weights that are shared, so it is kept beside them."""
        return self._source.read(OWN_ADAPTER if self.keeps_adapter_apart else None)

    def look(self) -> bool:
        """Wait for the trainer's kernels, and tell whether torch has seen a write since the last look."""
        try:
            reading = self.read_model()
        except ValueError as error:
            raise StateError(f"the model whose weights the engine shares has changed: {error}") from None
        if self.adapters.has(OWN_ADAPTER) and not self._source.uses_peft:
            raise StateError("the model whose weights the engine shares has lost or merged its adapter: push it again")
        present = reading.tensors.keys() - reading.manifest().adapter_names
        names = self._parameters.keys() | {name for name in present if not self.is_unused(name)}
        moved = {name for name in names if not self._is_own(name, reading.tensors.get(name))}
        moved = moved | reading.adapted.keys()
        if reading.adapter is not None and not self.keeps_adapter_apart:  # over 4 bits, a reading always sets it apart
            moved = moved | reading.adapter["scales"].keys()
        if moved:
            raise StateError(
                f"the engine shares the model's weights, but {format_names(moved)} have since been moved, replaced "
                "or given an adapter: create the engine after the model has been prepared for training"
            )
        scales = scale_fingerprints(
            {self.parameters[name].name: reading.packed[name] for name in names if name in reading.packed}
        )
        if changed := [name for name, value in scales.items() if value != self._scale_fingerprints[name]]:
            raise StateError(
                f"the engine shares the model's 4-bit codes, but the scales of {format_names(changed)} have changed "
                "since it copied them: create a new engine"
            )
        self._synchronize()
        before, self._writes = self._writes, self._count_writes()
        return before != self._writes

    def values_changed(self) -> bool:
        """Since the last call. It reads them all, because torch does not see a fused optimizer's writes."""
        before, self._fingerprints = (
            self._fingerprints,
            fingerprints({name: each.data for name, each in self._parameters.items()}),
        )
        return before != self._fingerprints

    def check_bucket(self, bucket: Incoming, measured: Mapping[str, float]) -> None:
        foreign = [
            name for name, tensor in bucket if not (self._is_own(name, tensor) or self._equals_packed(name, tensor))
        ]
        if foreign:
            raise ValueError(
                f"the engine shares a model's weights, and would overwrite that model's {format_names(foreign)}: "
                "load new values into the model itself, and push that"
            )

    def write(self, bucket: Incoming) -> None:
        self._synchronize()

    def forget_value_head(self) -> None:
        self.stale_values = set()

    def set_tied(self, tied: bool) -> None:
        if tied != self.tied:
            raise ValueError("the engine shares a model's weights, so its head cannot be tied or untied")

    def release(self, keep: bool) -> int:
        return self.adapters.park()

    def restore(self) -> None:
        self.adapters.restore()

    def close(self) -> None:
        self.adapters.close()

    def _readable(self, parameter: Parameter) -> Stored:
        return parameter.stored

    def _is_own(self, name: str, tensor: object) -> bool:
        if not self.has(name):
            return False
        own, format = self.parameters[name].stored.weight, self.parameters[name].method.format
        if isinstance(tensor, Packed):
            return tensor.codes.data_ptr() == own.data_ptr() and tensor.format == str(format)
        if not isinstance(tensor, Tensor):
            return False
        same = (tensor.data_ptr(), tensor.dtype, tensor.shape) == (own.data_ptr(), own.dtype, own.shape)
        return same and tensor.is_contiguous()

    def _equals_packed(self, name: str, tensor: object) -> bool:
        """A push brings such a matrix as its values. bitsandbytes gives FP4's levels in fewer digits."""
        parameter = self.parameters[name]
        if parameter.method.format is None or not isinstance(tensor, Tensor):
            return False
        own = parameter.method.read(parameter.stored)
        return torch.allclose(tensor.to(own), own, rtol=1e-4, atol=0)

    def _count_writes(self) -> int:
        return sum(parameter._version for parameter in self._parameters.values() if not parameter.is_inference())

    def _allocate_head(self, name: str, tied: bool) -> Tensor:
        return self.embedding if tied else self._allocate({name: self.embedding.shape}, self.embedding.dtype)

    def _allocate(self, shapes: Shapes, dtype: torch.dtype) -> Tensor:
        parameters = [self._by_own_name[name] for name in shapes]
        if not shapes.keys() <= self._packed.keys():
            return _side_by_side(parameters)
        if dtype == torch.uint8:  # the codes, which bitsandbytes keeps flat and in any dtype
            return _side_by_side(parameters).flatten().view(dtype).view(stacked(shapes))
        return torch.cat([self._packed[name].scales() for name in shapes]).view(stacked(shapes))


def _side_by_side(parameters: Sequence[Tensor]) -> Tensor:
    first = parameters[0]
    if len(parameters) == 1:
        if not first.is_contiguous() or first.data_ptr() % _ALIGNMENT:
            first.data = first.data.clone(memory_format=torch.contiguous_format)
        return first.data
    whole = torch.cat([parameter.data for parameter in parameters]).contiguous()
    for parameter, part in zip(parameters, whole.split([len(p) for p in parameters]), strict=True):
        # Through DLPack each gets a storage of its own. Views of one would pass for tied, and checkpoint writers
        # drop or clone those.
        parameter.data = from_dlpack(part)
    return whole


def _misfit(parameters: Mapping[str, Tensor], outline: WeightLayout, device: torch.device) -> str | None:
    places: dict[int, str] = {}
    for name, tensor in parameters.items():
        own = outline.parameters[name]
        if is_packed(tensor) and own.method.format is None:
            return f"{name} is in 4 bits, and the engine can only keep that matrix dequantised"
        if tensor.device != device or (tensor.dtype != own.dtype and not is_packed(tensor)):
            return f"{name} is {tensor.dtype} on {tensor.device}, and the engine computes in {own.dtype} on {device}"
        storage = tensor.untyped_storage()
        # A mapped checkpoint is one large storage too, but not one that can be resized.
        if storage.resizable() and storage.nbytes() > tensor.nbytes:
            return f"{name} lies in a flat buffer, such as ZeRO's, that its optimizer depends on"
        if places.setdefault(tensor.data_ptr(), name) != name:
            return f"{name} is tied to {places[tensor.data_ptr()]}"
    return None
