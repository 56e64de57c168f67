"""Which parameters a model has, under which names and in which shapes, and whether an update fits them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from rollout.common import checks
from rollout.kernels.operands import Linear
from rollout.layers.linear import Shapes
from rollout.layers.parameter_table import Parameter, ParameterTable
from rollout.layers.quantization import Incoming
from rollout.models.decoder_weights import DecoderWeights
from rollout.models.families import VISION_FAMILIES
from rollout.models.hosted import TransformersModel
from rollout.models.spec import ModelSpec
from weight_sync.manifest import VALUE_HEAD, Manifest
from weight_sync.sources.survey import magnitudes

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"  # in most models
VALUE_NAMES = (f"{VALUE_HEAD}.summary.weight", f"{VALUE_HEAD}.summary.bias")


def format_names(names: Collection[str], most: int = 3) -> str:
    """A few of the names, for a message."""
    shown = sorted(names)[:most]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")


_META = torch.device("meta")


class WeightLayout:
    """By itself it has no memory. `Weights` adds that."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, tied: bool, device: torch.device = _META) -> None:
        self.dtype, self.device = dtype, device
        self.passed_over = () if spec.decoder is None else spec.decoder.unused  # prefixes, in checkpoints
        self._table = table = ParameterTable(self._allocate, dtype)
        self.parameters = table.parameters  # by each of their names
        self.stored_names = table.stored
        self.decoder: DecoderWeights | None = None
        self.hosted: TransformersModel | None = None  # the generic path's model, or the vision tower
        body: DecoderWeights | TransformersModel
        if spec.decoder is None:
            body = self.hosted = TransformersModel(spec, table, device)
            self.head_name = body.head_name
            if body.model.base_model is body.model:
                table.rename("", f"{body.model.base_model_prefix}.")
        else:
            embedding_dtype = torch.float32 if spec.fp32_head else dtype
            body = self.decoder = DecoderWeights(spec.decoder, table, embedding_dtype, spec.quantization)
            self.head_name = HEAD if spec.task == "generate" else None
            if spec.sees_images:
                self.hosted = TransformersModel(spec, table, device, left_out=(f"{spec.decoder.prefix}.",))
                for live, saved in VISION_FAMILIES[spec.config.model_type].checkpoint_names:
                    table.rename(live, saved)
            elif spec.task == "encode":
                table.rename("model.", "")
        self.projections = body.projections
        self.embedding_name = body.embedding_name
        self._embedding = self._own_head = self.parameters[body.embedding_name]
        self.embedding = self._embedding.stored.weight
        self._embedding_names = [name for name, each in self.parameters.items() if each is self._embedding]
        if self.head_name is not None:
            self._own_head = Parameter.plain(self.head_name, self._allocate_head(self.head_name, tied))
            self.parameters[self.head_name] = self._embedding if tied else self._own_head
            self.stored_names.append(self.head_name)
        self.fp32_names = [name for name, each in self.parameters.items() if each.dtype != dtype]
        kinds = {each.method.format.kind for each in self.parameters.values() if each.method.format}
        self.quantization = ", ".join(sorted(kinds)) or None
        self.scorer = self._lay_out_scorer(spec)
        table.seal()

    def _lay_out_scorer(self, spec: ModelSpec) -> Linear | None:
        add, width = self._table.add, spec.text.hidden_size
        if spec.value_head:
            return Linear(add(VALUE_NAMES[0], (1, width)), add(VALUE_NAMES[1], (1,)))
        if spec.task != "score":
            return None
        if spec.decoder is not None:
            return Linear(add("score.weight", (spec.config.num_labels, width)), None)
        if not self.has("score.weight"):
            raise ValueError(f"{spec.class_name} does not score by one linear layer on the last token")
        bias = self.parameters.get("score.bias")
        return Linear(self.parameters["score.weight"].stored.weight, None if bias is None else bias.stored.weight)

    def _allocate(self, shapes: Shapes, dtype: torch.dtype) -> Tensor:
        return torch.empty(stacked(shapes), dtype=dtype, device=_META)

    def _allocate_head(self, name: str, tied: bool) -> Tensor:
        return torch.empty_like(self.embedding)

    @property
    def head(self) -> Tensor | None:
        """None if the model is not to generate."""
        return None if self.head_name is None else self.parameters[self.head_name].stored.weight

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
        return self.distinct(self.stored_names)

    def distinct(self, names: Iterable[str], tied: bool | None = None) -> set[str]:
        """The units that these names cover, with a tied head counted as the embedding. A value head is optional."""
        units = set(self._table.units(names)).difference(VALUE_NAMES)
        if self.head_name in units and (self.tied if tied is None else tied):
            return units - {self.head_name} | {self.embedding_name}
        return units

    def has(self, name: str) -> bool:
        return name in self.parameters

    def shape(self, name: str) -> tuple[int, ...]:
        """Of the whole tensor."""
        return self.parameters[name].shard.full

    def fits(self, name: str, shape: tuple[int, ...]) -> bool:
        return self.shape(name) == shape if self.has(name) else self.is_unused(name)

    def own_name(self, name: str) -> str:
        """The first of a matrix's names."""
        return self._table.units([name])[0]

    def is_unused(self, name: str) -> bool:
        """Whether it belongs to a head that a whole model may bring, and that this engine has no use for."""
        heads = (f"{VALUE_HEAD}.", *(("lm_head.", "embed_out.") if self.head_name is None else ()))
        return name.startswith(heads) and name not in self.parameters

    def check_manifest(self, manifest: Manifest) -> set[str]:
        """Returns the names that are to be written here."""
        names = manifest.shapes.keys() - manifest.adapter_names
        names -= {name for name in names if manifest.announced and self.is_unused(name)}
        checks.known("weight", (name for name in manifest.shapes if name in names), self.parameters)
        for name, shape in manifest.shapes.items():
            if name in names and self.shape(name) != shape:
                raise ValueError(f"{name} has shape {tuple(shape)}, but the model's is {self.shape(name)}")
        self._check_formats(names, manifest)
        units = self._table.units(names)
        if len(units) > len(set(units)):
            raise ValueError(f"{Counter(units).most_common(1)[0][0]} is given twice, under different names")
        if manifest.full:
            missing = self.distinct(self.stored_names, manifest.tied) - self.distinct(names, manifest.tied)
            if missing:
                raise ValueError(f"the weights lack {format_names(missing)}")
        self._check_magnitudes({name: size for name, size in manifest.magnitudes.items() if name in names})
        return names

    def measure(self, bucket: Incoming) -> dict[str, float]:
        """Each tensor's largest absolute value. Refuses one that would not be finite in the engine's dtype."""
        sizes = magnitudes({name: each if isinstance(each, Tensor) else each.bounds() for name, each in bucket})
        self._check_magnitudes(sizes)
        return sizes

    def _check_formats(self, names: Iterable[str], manifest: Manifest) -> None:
        """Rounding to 4 bits would undo a training step, and lose an adapter that was merged."""
        for name in sorted(names) if self.quantization else ():
            format = self.parameters[name].method.format
            if format is not None and format.kind != "fp8" and not format.holds(manifest.formats.get(name)):
                raise ValueError(
                    f"the engine keeps {name} as {format}, but the update has it "
                    f"{'as ' + manifest.formats[name] if name in manifest.formats else 'unquantised'}. "
                    "Send that format or an adapter by itself, or start the engine with dequantize=True"
                )

    def _check_magnitudes(self, sizes: Mapping[str, float]) -> None:
        largest = torch.finfo(self.dtype).max
        for name, size in sizes.items():
            if size > largest and name not in self.fp32_names:
                raise ValueError(f"{name} holds a value too large for {self.dtype}")


def stacked(shapes: Shapes) -> tuple[int, ...]:
    first, *others = shapes.values()
    return (sum(shape[0] for shape in shapes.values()), *first[1:]) if others else first
