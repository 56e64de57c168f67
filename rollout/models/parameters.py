"""A model's parameters, and the one way in for new values: a named tensor is copied into its slice."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from rollout.common import checks
from rollout.kernels.operands import Linear
from rollout.layers.lora import Adapters
from rollout.layers.parameter_table import ParameterTable, Shapes
from rollout.memory import new_region
from rollout.models.decoder_weights import DecoderWeights
from rollout.models.hosted import TransformersModel
from rollout.models.spec import ModelSpec
from weight_sync.manifest import VALUE_HEAD, Bucket, Manifest
from weight_sync.sources.survey import magnitudes
from weight_sync.transport.staging import copy_all

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"  # in most models
VALUE_NAMES = (f"{VALUE_HEAD}.summary.weight", f"{VALUE_HEAD}.summary.bias")


def format_names(names: Collection[str], most: int = 3) -> str:
    """A few of the names, for a message."""
    shown = sorted(names)[:most]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")


class Weights:
    keeps_adapter_apart = False  # a trainer is to send its adapter by itself, not merged
    stale_values: set[str]  # the parts of a value head that do not belong to the present weights

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device, tied: bool) -> None:
        self._region = new_region(device, "the weights")
        # The head has addresses of its own even when it is tied: an adapter on either end can untie it later.
        self._head_region = new_region(device, "the head's weights")
        self._lay_out(spec, dtype, device, tied)
        self.restore()

    @property
    def head(self) -> Tensor | None:
        """None if the model is not to generate."""
        return None if self.head_name is None else self._slices[self.head_name]

    @property
    def tied(self) -> bool:
        return self.head is self.embedding

    @property
    def tie_names(self) -> list[str]:
        """All the names of the embedding, and last that of the head. Empty if there is no head."""
        return [] if self.head_name is None else [*self._embedding_names, self.head_name]

    @property
    def tied_names(self) -> list[str]:
        return self.tie_names if self.tied else []

    @property
    def names(self) -> set[str]:
        """What a full update must write."""
        return self.distinct(self._stored)

    @property
    def all_names(self) -> list[str]:
        return list(self._slices)

    @property
    def mapped(self) -> int:
        return self._region.mapped + self._head_region.mapped + self.adapters.mapped

    @property
    def parked(self) -> bool:
        return self._region.parked

    @property
    def size(self) -> int:
        """Bytes, whoever holds them."""
        return self.mapped or sum(self._slices[name].nbytes for name in self.names)

    def distinct(self, names: Iterable[str], tied: bool | None = None) -> set[str]:
        """The units that these names cover, with a tied head counted as the embedding. A value head is optional."""
        units = set(self._table.units(names)).difference(VALUE_NAMES)
        if self.head_name in units and (self.tied if tied is None else tied):
            return units - {self.head_name} | {self.embedding_name}
        return units

    def has(self, name: str) -> bool:
        return name in self._slices

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._slices[name].shape)

    def dtype_of(self, name: str) -> torch.dtype:
        return self._slices[name].dtype

    def fits(self, name: str, shape: tuple[int, ...]) -> bool:
        return self.shape(name) == shape if self.has(name) else self.is_unused(name)

    def own_name(self, name: str) -> str:
        """The first of a matrix's names."""
        return self._table.units([name])[0]

    def is_unused(self, name: str) -> bool:
        """Whether it belongs to a head that a whole model may bring, and that this engine has no use for."""
        heads = (f"{VALUE_HEAD}.", *(("lm_head.", "embed_out.") if self.head_name is None else ()))
        return name.startswith(heads) and name not in self._slices

    def check_manifest(self, manifest: Manifest) -> set[str]:
        """Returns the names that are to be written here."""
        names = manifest.shapes.keys() - manifest.adapter_names
        names -= {name for name in names if manifest.announced and self.is_unused(name)}
        checks.known("weight", (name for name in manifest.shapes if name in names), self._slices)
        for name, shape in manifest.shapes.items():
            if name in names and self.shape(name) != shape:
                raise ValueError(f"{name} has shape {tuple(shape)}, but the model's is {self.shape(name)}")
        units = self._table.units(names)
        if len(units) > len(set(units)):
            raise ValueError(f"{Counter(units).most_common(1)[0][0]} is given twice, under different names")
        if manifest.full:
            missing = self.distinct(self._stored, manifest.tied) - self.distinct(names, manifest.tied)
            if missing:
                raise ValueError(f"the weights lack {format_names(missing)}")
        self._check_magnitudes({name: size for name, size in manifest.magnitudes.items() if name in names})
        return names

    def measure(self, bucket: Bucket) -> dict[str, float]:
        """Each tensor's largest absolute value. Refuses one that would not be finite in the engine's dtype."""
        sizes = magnitudes(dict(bucket))
        self._check_magnitudes(sizes)
        return sizes

    def check_bucket(self, bucket: Bucket, measured: Mapping[str, float]) -> None:
        """Before any of it is written."""
        self.measure([(name, tensor) for name, tensor in bucket if name not in measured])

    def write(self, bucket: Bucket) -> None:
        """Returns when the values have been copied."""
        copy_all([self._slices[name] for name, _ in bucket], [tensor for _, tensor in bucket])
        self._synchronize()

    def set_tied(self, tied: bool) -> None:
        """An untied head is undefined until it is written."""
        if self.head_name is not None:
            if tied:
                self._head_region.discard()
            else:
                self._head_region.map()
            self._slices[self.head_name] = self.embedding if tied else self._own_head

    def randomize(self, seed: int) -> None:
        generator = torch.Generator(self.device).manual_seed(seed)
        for name in sorted({*self._stored} - {self.head_name if self.tied else ""}):
            values = torch.ones(self.shape(name), dtype=self.dtype_of(name), device=self.device)
            if not name.endswith(".weight") or values.ndim > 1:
                values.normal_(0, 0.02, generator=generator)
            self.write([(name, values)])
        self.stale_values = set()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def release(self, keep: bool) -> int:
        """Adapters are small and have no other source, so they are always kept."""
        regions = (self._region, self._head_region)
        try:
            freed = self.adapters.park()
            if keep:
                return freed + sum(region.park() for region in regions)
        except Exception:
            self.restore()
            raise
        self.forget_value_head()
        return freed + sum(region.discard() for region in regions)

    def forget_value_head(self) -> None:
        self.stale_values = set(filter(self.has, VALUE_NAMES))

    def close(self) -> None:
        self._region.close()
        self._head_region.close()
        self.adapters.close()

    def restore(self) -> None:
        """Map the memory, whole or not at all, and bring back what was parked."""
        regions = [self._region, *([] if self.tied else [self._head_region])]
        before = [region.mapped for region in regions]
        try:
            for region in regions:
                region.map()
            self.adapters.restore()
        except Exception:
            for region, size in zip(regions, before, strict=True):
                region.unmap(down_to=size)
            raise
        for region in regions:
            region.restore()

    def read(self, name: str) -> Tensor:
        checks.known("weight", [name], self._slices)
        if name in self.stale_values:
            raise ValueError(f"the last full update did not bring {name}")
        return self._readable(self._slices[name])

    def checksum(self) -> str:
        digest = hashlib.sha256()
        tensors = [(name, self.read(name)) for name in sorted({*self._stored} - self.stale_values)]
        for name, tensor in (*tensors, *self.adapters.tensors()):
            digest.update(name.encode())
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _readable(self, tensor: Tensor) -> Tensor:
        return (self._head_region if tensor is self._own_head else self._region).readable(tensor)

    def _check_magnitudes(self, sizes: Mapping[str, float]) -> None:
        largest = torch.finfo(self.dtype).max
        for name, size in sizes.items():
            if size > largest and name not in self.fp32_names:
                raise ValueError(f"{name} holds a value too large for {self.dtype}")

    def _allocate(self, shapes: Shapes, dtype: torch.dtype) -> Tensor:
        return self._region.take(_stacked(shapes), dtype)

    def _allocate_head(self, name: str, tied: bool) -> Tensor:
        return self._head_region.take(self.embedding.shape, self.embedding.dtype)

    def _lay_out(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device, tied: bool) -> None:
        self.dtype, self.device = dtype, device
        self._table = table = ParameterTable(self._allocate, dtype)
        self._slices, self._stored = table.slices, table.stored
        self.decoder: DecoderWeights | None = None
        self.hosted: TransformersModel | None = None  # the generic path's model, or the vision tower
        body: DecoderWeights | TransformersModel
        if spec.decoder is None:
            body = self.hosted = TransformersModel(spec, table, device)
            self.head_name = body.head_name
            if body.model.base_model is body.model:
                table.rename("", f"{body.model.base_model_prefix}.")
        else:
            body = self.decoder = DecoderWeights(spec.decoder, table, torch.float32 if spec.fp32_head else dtype)
            self.head_name = HEAD if spec.task == "generate" else None
            if spec.sees_images:
                self.hosted = TransformersModel(spec, table, device, left_out=(f"{spec.decoder.prefix}.",))
                table.rename("model.language_model.", "model.")  # as Qwen's older checkpoints have them
                table.rename("model.visual.", "visual.")
            elif spec.task == "encode":
                table.rename("model.", "")
        self.embedding_name, self.embedding = body.embedding_name, table.slices[body.embedding_name]
        self._embedding_names = [name for name, tensor in table.slices.items() if tensor is self.embedding]
        self._own_head = self.embedding[:0]
        if self.head_name is not None:
            self._own_head = self._allocate_head(self.head_name, tied)
            table.slices[self.head_name] = self.embedding if tied else self._own_head
            table.stored.append(self.head_name)
        self.fp32_names = [name for name, tensor in table.slices.items() if tensor.dtype != dtype]
        self.scorer = self._lay_out_scorer(spec)
        self.forget_value_head()
        self.adapters = Adapters(body.projections, dtype, device)
        table.seal()

    def _lay_out_scorer(self, spec: ModelSpec) -> Linear | None:
        stack, width = self._table.stack, spec.text.hidden_size
        if spec.value_head:
            return Linear(stack({VALUE_NAMES[0]: (1, width)}), stack({VALUE_NAMES[1]: (1,)}))
        if spec.task != "score":
            return None
        if spec.decoder is not None:
            return Linear(stack({"score.weight": (spec.config.num_labels, width)}), None)
        if not self.has("score.weight"):
            raise ValueError(f"{spec.class_name} does not score by one linear layer on the last token")
        return Linear(self._slices["score.weight"], self._slices.get("score.bias"))


class MetaWeights(Weights):
    """Names and shapes alone."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, tied: bool) -> None:
        self._lay_out(spec, dtype, torch.device("meta"), tied)

    def stored_name(self, name: str) -> str:
        return name if name in self._stored else self.own_name(name)

    def _allocate_head(self, name: str, tied: bool) -> Tensor:
        return torch.empty(self.embedding.shape, dtype=self.embedding.dtype, device="meta")

    def _allocate(self, shapes: Shapes, dtype: torch.dtype) -> Tensor:
        return torch.empty(_stacked(shapes), dtype=dtype, device="meta")


def _stacked(shapes: Shapes) -> tuple[int, ...]:
    first, *others = shapes.values()
    return (sum(shape[0] for shape in shapes.values()), *first[1:]) if others else first
