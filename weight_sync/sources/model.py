"""A live model as a source of manifests and buckets."""

import hashlib
import json
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import mode
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from weight_sync.manifest import OWN_ADAPTER, Bucket, Manifest, factor_names
from weight_sync.sources import survey
from weight_sync.sources.merge import LowRank, LowRanks, Weight, inputs_of
from weight_sync.sources.packed import Packed, check_quantizer, scale_fingerprints
from weight_sync.sources.plain_lora import check_alpha, check_settings
from weight_sync.sources.shards import PLAIN_TYPES, GatherQueue, Sharded, Stored, local
from weight_sync.sources.unwrap import Layout, find_model

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MERGED = "has_merged_adapter"  # set in the configuration that is sent with weights that have an adapter in them

_PLAIN_DTYPES = frozenset({torch.float64, torch.float32, torch.bfloat16, torch.float16})


class ModelSource:
    """The weights with which a plain transformers model would compute what `model` computes in eval mode.

    `model` may be compiled, data-parallel, sharded, checkpointed, adapted with PEFT or given a value head. It is read
    afresh by every call and never written to. Whatever cannot be expressed as plain weights raises `ValueError`.
    """

    def __init__(self, model: nn.Module, bucket_bytes: int = 256 << 20) -> None:
        self._wrapped = model
        self._bucket_bytes = bucket_bytes
        self._layout = Layout(self.model, model)
        self._config: dict[str, Any] = {}
        self._config_of: object = None
        self.sharded = self.read().sharded  # and refuse at set-up, not at the first push

    @property
    def model(self) -> "PreTrainedModel":
        """The transformers model inside the wrappers."""
        return find_model(self._wrapped)

    @property
    def uses_peft(self) -> bool:
        return self._layout.uses_peft

    @property
    def embedding_name(self) -> str:
        return self._layout.prefixes[self.model.get_input_embeddings()] + "weight"

    def differs_from_base(self) -> bool:
        """Whether LoRA is part of the weights that `read()` gives. A new adapter, whose B is zero, is not yet."""
        edits = (edit for weight in self.read().adapted.values() for edit in weight.edits)
        trained = (local(edit.b).any() for edit in edits if isinstance(edit, LowRank | LowRanks))
        return _has_merged_in_place(self.model) or any(trained)

    def read(self, adapter: str | None = None) -> "Reading":
        """Moves no data, and needs no other rank. With `adapter`, LoRA is not merged but goes apart under that name.

        Over a quantised base it always goes apart.
        """
        model, layout = self.model, self._layout
        check_quantizer(model)
        if layout.model is not model or not layout.is_current():
            layout = self._layout = Layout(model, self._wrapped)

        tensors = layout.tensors()
        adapted = {name: Weight(tensors[name], edits) for name, edits in layout.edits.items()}
        tied = _drop_tied_head(layout, tensors, adapted)
        # A model reads its config only when it is built, so an edit counts only if it came with other tensors.
        built = (model, getattr(model.config, "vocab_size", None), len(tensors))
        if built != self._config_of:
            self._config, self._config_of = json.loads(model.config.to_json_string(use_diff=False)), built
        configs = getattr(model, "peft_config", {})
        for name in {edit.adapter for weight in adapted.values() for edit in weight.edits} & configs.keys():
            check_alpha(vars(configs[name]))
        if adapter is None and adapted and any(isinstance(each, Packed) for each in tensors.values()):
            adapter = OWN_ADAPTER
        apart = None if adapter is None else _set_apart(adapter, model, tensors, adapted)
        config = {**self._config, MERGED: True} if adapted else self._config
        reading = Reading(tensors, adapted, tied, layout.uses_peft, config, self._bucket_bytes, apart)
        for name, stored in reading.inputs.items():
            _check_plain(name, stored)
        if reading.sharded and getattr(model, "is_quantized", False):
            raise ValueError(f"{type(model).__name__} is both quantised and sharded, which is not supported")
        return reading


@dataclass(frozen=True)
class Reading:
    """A model's weights as they stand, until it is next changed."""

    tensors: dict[str, Stored]  # everything to send, as it is stored
    adapted: dict[str, Weight]  # those of them that need merging
    tied: bool | None  # whether the head was left out for being the embedding; None without a head
    uses_peft: bool
    config: Mapping[str, Any]
    bucket_bytes: int
    adapter: Mapping[str, Any] | None = None  # as in a manifest

    @cached_property
    def inputs(self) -> dict[str, Stored]:
        """Every tensor that is read, with those of adapters described for an error message."""
        found = dict(self.tensors)
        for name, weight in self.adapted.items():
            for edit in weight.edits:
                for part, value in inputs_of(edit).items():
                    found[f"adapter {edit.adapter!r} of {name} ({type(edit).__name__}.{part})"] = value
        return found

    @cached_property
    def packed(self) -> dict[str, Packed]:
        return {name: stored for name, stored in self.tensors.items() if isinstance(stored, Packed)}

    @cached_property
    def sharded(self) -> bool:
        return any(isinstance(stored, Sharded) for stored in self.inputs.values())

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype of most base matrices: trainers often keep norms, heads and adapters in a wider one."""
        return mode(each.state.dtype if isinstance(each, Packed) else each.dtype for each in self._base_matrices())

    @cached_property
    def device(self) -> torch.device:
        """The device of most base matrices."""
        return mode(stored.device for stored in self._base_matrices())

    def _base_matrices(self) -> list[Stored]:
        factors = self.manifest().adapter_names
        return [stored for name, stored in self.tensors.items() if len(stored.shape) > 1 and name not in factors]

    def outline(self) -> str:
        """Equal on ranks that would gather the same tensors in the same order."""
        rows = [(name, *each.shape, each.dtype, isinstance(each, Sharded)) for name, each in self.inputs.items()]
        return hashlib.sha256(repr(rows).encode()).hexdigest()

    def manifest(self) -> Manifest:
        formats = {name: stored.format for name, stored in self.packed.items()}
        return Manifest(self._shapes, True, self.tied, config=self.config, adapter=self.adapter, formats=formats)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(stored.shape) for name, stored in self.tensors.items()}

    def magnitudes(self) -> dict[str, float]:
        """Of this rank's parts of the tensors that are sent as they are. Raises if any input is not finite."""
        sizes = survey.magnitudes({name: local(each) for name, each in self.inputs.items() if name not in self.packed})
        return {name: sizes[name] for name in self.tensors if name in sizes and name not in self.adapted}

    def fingerprints(self) -> dict[str, float]:
        """Of this rank's parts of the tensors that adapter training leaves alone."""
        stored = self.tensors.items() if self.uses_peft else ()
        changing = self.adapted.keys() | self.manifest().adapter_names
        frozen = {name: each for name, each in stored if not (each.requires_grad or name in changing)}
        sums = survey.fingerprints({name: local(each) for name, each in frozen.items()})
        scales = scale_fingerprints({name: each for name, each in self.packed.items() if name in frozen})
        return {name: value + scales.get(name, 0) for name, value in sums.items()}

    def buckets(self, names: Collection[str] | None = None) -> Iterator[Bucket]:
        """First all that is ready to be read; then what must be gathered or merged, about `bucket_bytes` at a time."""
        return self._buckets(*self._choose(names))

    def deliver(self, names: Collection[str], writers: Collection[Callable[[Bucket], None]]) -> None:
        """Give every bucket to every writer. A rank that has none, or that fails, still helps the others to gather."""
        ready, weights, gathers = self._choose(names)
        try:
            if writers:
                _write(self._buckets(ready, weights, gathers), writers)
        except Exception as error:
            if self.sharded:
                traceback.clear_frames(error.__traceback__)  # they hold the bucket, and memory may be what is short
            gathers.finish()
            raise
        gathers.finish()

    def _choose(self, names: Collection[str] | None) -> tuple[Bucket, dict[str, Weight], GatherQueue]:
        ready: Bucket = []
        weights = {}
        for name in self.tensors if names is None else names:
            stored = self.tensors[name]
            if isinstance(stored, torch.Tensor) and name not in self.adapted:
                ready.append((name, stored))
            else:
                weights[name] = self.adapted.get(name) or Weight(stored, ())
        return ready, weights, GatherQueue(stored for weight in weights.values() for stored in weight.inputs)

    def _buckets(self, ready: Bucket, weights: dict[str, Weight], gathers: GatherQueue) -> Iterator[Bucket]:
        yield ready
        bucket: Bucket = []
        used = 0
        for name, weight in weights.items():
            size = weight.base.shape.numel() * weight.merged_dtype.itemsize
            if bucket and used + size > self.bucket_bytes:
                yield bucket
                bucket, used = [], 0
            bucket.append((name, weight.merge(gathers.gather)))
            used += size
        if bucket:
            yield bucket


def _drop_tied_head(layout: Layout, tensors: dict[str, Stored], adapted: dict[str, Weight]) -> bool | None:
    """Whether the head is the embedding, and so has been left out. None if there is no head.

    The config is no guide: adapters untie a tied model, and so does replacing a parameter.
    """
    head = layout.model.get_output_embeddings()
    if head not in layout.prefixes:
        return None
    names = [layout.prefixes[module] + "weight" for module in (head, layout.model.get_input_embeddings())]
    output, embedding = (Weight(tensors[name], layout.edits.get(name, ())) for name in names)
    tied = output.is_tied_to(embedding)
    if tied:
        del tensors[names[0]]
        adapted.pop(names[0], None)
    return tied


def _set_apart(
    name: str, model: "PreTrainedModel", tensors: dict[str, Stored], adapted: dict[str, Weight]
) -> dict[str, Any] | None:
    """Move the active adapter's factors from `adapted` to `tensors`, and describe it."""
    active = {edit.adapter for weight in adapted.values() for edit in weight.edits}
    if not active and name == OWN_ADAPTER:
        if _has_merged_in_place(model):
            raise ValueError(
                "the adapter is merged into weights that are shared or quantised: call unmerge_adapter() first"
            )
        return None
    if len(active) != 1:
        found = f"{len(active)}: {', '.join(sorted(active))}" if active else "none that is enabled and unmerged"
        raise ValueError(f"to be sent by itself, the model needs one active LoRA adapter, and it has {found}")
    if name != OWN_ADAPTER:  # whose base serves nobody else, so it may be trained too
        check_settings(vars(model.peft_config[min(active)]))
    scales, stacks = {}, {}
    for key, weight in adapted.items():
        edit, *others = weight.edits
        if others or not (isinstance(edit, LowRanks) or (isinstance(edit, LowRank) and edit.magnitude is None)):
            raise ValueError(f"{key} has DoRA, lora_bias or trainable tokens, which need merging")
        module = key.removesuffix(".weight")
        tensors.update(zip(factor_names(module), (edit.a, edit.b), strict=True))
        scales[module] = float(edit.scale)
        if isinstance(edit, LowRanks):
            stacks[module] = {"experts": tensors[key].shape[0], "transposed": edit.transposed}
    if name != OWN_ADAPTER and not any(scales.values()):
        raise ValueError(f"adapter {min(active)!r} has a scale of 0 in every module, so it would change nothing")
    adapted.clear()
    return {"name": name, "scales": scales, "stacks": stacks}


def _has_merged_in_place(model: nn.Module) -> bool:
    return any(vars(module).get("merged_adapters") for module in model.modules())


def _write(buckets: Iterator[Bucket], writers: Collection[Callable[[Bucket], None]]) -> None:
    for bucket in buckets:
        for write in writers:
            write(bucket)
        del bucket  # free gathered and merged tensors before the next ones are made


def _check_plain(name: str, stored: Stored) -> None:
    """Refuse a tensor that does not hold its values as ordinary numbers."""
    if isinstance(stored, Packed):
        return
    tensor = local(stored)
    if type(tensor) not in PLAIN_TYPES:
        raise ValueError(f"{name} is a {type(tensor).__name__}: quantised and other such tensors are not supported")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device: offloaded and unloaded weights have no values to send")
    if tensor.dtype not in _PLAIN_DTYPES and type(stored) is not torch.Tensor:  # buffers may be counters or masks
        raise ValueError(f"{name} is {tensor.dtype}: quantised weights are not supported")
