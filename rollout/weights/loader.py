"""A checkpoint as a manifest and buckets, like any other source of weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from rollout.common import checks
from rollout.layers.quantization import Incoming, PackedMatrix
from rollout.models.layout import HEAD
from rollout.models.parameters import Weights
from rollout.models.spec import ModelSpec
from rollout.weights.checkpoint import Checkpoint
from rollout.weights.conversion import load_with_transformers
from weight_sync.manifest import VALUE_HEAD, Bucket, Manifest
from weight_sync.sources.model import ModelSource

_BUCKET_BYTES = 1 << 28


class Load(NamedTuple):
    manifest: Manifest
    buckets: Callable[[], Iterator[Incoming]]

    def for_base(self, check_base: Any) -> Load:
        """Unless `check_base`, without the evidence of what the adapter was made for."""
        if checks.flag("check_base", check_base):
            return self
        adapter = {key: value for key, value in (self.manifest.adapter or {}).items() if key not in ("base", "beneath")}
        return Load(replace(self.manifest, adapter=adapter), self.buckets)


def read_checkpoint(checkpoint: Checkpoint, spec: ModelSpec, weights: Weights) -> Load:
    """`spec` is the checkpoint's own."""
    # GPTQ's packers give every layer a bias.
    idle = {name for name in checkpoint.shapes if _is_idle_bias(name, checkpoint, weights)}
    idle |= {name for name in checkpoint.shapes if name.startswith(weights.passed_over)}
    shapes = {name: shape for name, shape in checkpoint.shapes.items() if name not in idle}
    tied = spec.tied and weights.head is not None
    if tied and len(both := [name for name in weights.tie_names if name in shapes]) > 1:
        if not torch.equal(*map(checkpoint.read, both[-2:])):
            raise ValueError(
                f"{checkpoint.folder} contradicts itself: tie_word_embeddings is true, but {both[-1]} differs from "
                f"{both[-2]}. To use both, pass json_model_override_args={{'tie_word_embeddings': False}}"
            )
        del shapes[both[-1]]
    complete = weights.distinct(shapes, tied) >= weights.distinct(weights.names, tied)
    renamed = spec.decoder is None and not (complete and all(map(weights.fits, shapes, shapes.values())))
    if renamed or _needs_transformers(checkpoint, spec):
        return _converted(checkpoint, shapes, spec, weights)
    manifest = Manifest(shapes, full=True, tied=tied, formats=checkpoint.formats)

    def read(name: str) -> torch.Tensor | PackedMatrix:
        format = weights.parameters[name].method.format if weights.has(name) else None
        return checkpoint.read_packed(name) if format is not None and format.comes_packed else checkpoint.read(name)

    return Load(manifest, partial(buckets_of, shapes, read))


def packed_formats(checkpoint: Checkpoint, spec: ModelSpec) -> dict[str, str]:
    """Of the weights that `read_checkpoint` will give exactly as they are stored."""
    return {} if _needs_transformers(checkpoint, spec) else checkpoint.formats


def _needs_transformers(checkpoint: Checkpoint, spec: ModelSpec) -> bool:
    # A head's name can have no alias, because tying moves it. Gemma 3's checkpoints have it inside the language model.
    nested_head = spec.sees_images and any(name.endswith(f".{HEAD}") for name in checkpoint.shapes)
    return nested_head or checkpoint.adapter is not None


def random_weights(weights: Weights, seed: int) -> Load:
    """For load_format="dummy". Norms are ones. The values do not depend on the number of ranks."""
    names = sorted({*weights.stored_names} - {weights.head_name if weights.tied else ""})

    def buckets() -> Iterator[Bucket]:
        generator = torch.Generator(weights.device).manual_seed(seed)
        for name in names:
            values = torch.ones(weights.shape(name), dtype=weights.parameters[name].dtype, device=weights.device)
            if not name.endswith(".weight") or values.ndim > 1:
                values.normal_(0, 0.02, generator=generator)
            yield [(name, values)]

    shapes = {name: weights.shape(name) for name in names}
    return Load(Manifest(shapes, full=True, tied=weights.tied, magnitudes=dict.fromkeys(names, 1.0)), buckets)


def _is_idle_bias(name: str, checkpoint: Checkpoint, weights: Weights) -> bool:
    spare = name.endswith(".bias") and not weights.has(name) and weights.has(name.removesuffix("bias") + "weight")
    return spare and not checkpoint.read(name).any()


def buckets_of(names: Iterable[str], read: Callable[[str], torch.Tensor | PackedMatrix]) -> Iterator[Incoming]:
    bucket = []
    size = 0
    for name in names:
        bucket.append((name, read(name)))
        size += bucket[-1][1].nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


def _converted(checkpoint: Checkpoint, names: Iterable[str], spec: ModelSpec, weights: Weights) -> Load:
    """The files name or split the weights in another way than the model, or an adapter is to be merged into them."""
    value_head = {name: checkpoint.read(name) for name in names if name.startswith(f"{VALUE_HEAD}.")}
    others = [name for name in names if name not in value_head]
    if checkpoint.adapter is None:
        assert weights.hosted is not None
        class_name = type(weights.hosted.model).__name__
        others = [name for name in others if not weights.is_unused(name)]
    else:
        class_name = spec.saved_class_name  # the adapter's names are those of this class
    model = load_with_transformers(checkpoint, others, class_name, spec.config, weights.dtype)
    reading = ModelSource(model).read()
    shapes = {name: tuple(tensor.shape) for name, tensor in {**reading.tensors, **value_head}.items()}
    manifest = Manifest(shapes, full=True, tied=reading.tied)
    return Load(manifest, lambda: chain(reading.buckets(), [list(value_head.items())]))
