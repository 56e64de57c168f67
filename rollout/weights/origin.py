"""Where an engine's weights came from, by which it tells whether a saved adapter was made for them."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rollout.common import checks
from rollout.models.layout import format_names
from rollout.models.parameters import LEADING, Weights, first_values
from rollout.models.spec import ModelSpec, read_spec
from rollout.weights.checkpoint import Checkpoint
from rollout.weights.folder import ADAPTER_CONFIG, ModelFolder
from rollout.weights.hub import Hub, local_folder
from weight_sync.manifest import Manifest
from weight_sync.sources.model import MERGED

logger = logging.getLogger("rollout")

Sample = dict[str, list[float]]  # the leading values of each tensor

ROUNDING = torch.finfo(torch.bfloat16).eps  # either side may once have been kept in the coarsest dtype
_LEFT_TO_TRAINERS = ("vocab_size", "pad_token_id", "max_position_embeddings")


@dataclass(frozen=True)
class Provenance:
    """What the source of some weights says of them."""

    name: str = ""  # a folder or a hub name
    merged: bool = False  # they have an adapter in them
    quantized: bool = False

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> Provenance:
        return cls(checkpoint.name, merged=checkpoint.adapter is not None, quantized=bool(checkpoint.quantization))


@dataclass
class NamedBase:
    """What this machine holds of the base that an adapter names. A hub name may be here in several revisions."""

    name: str
    is_own: bool = False  # the engine's weights came under the same name
    samples: list[Sample] = field(default_factory=list)


class Origin:
    """Its methods that read the weights are called in a turn."""

    def __init__(self, spec: ModelSpec, weights: Weights, hub: Hub, overrides: Mapping[str, Any]) -> None:
        self._spec = spec
        self._weights = weights
        self._hub = hub
        self._overrides = overrides
        self._loaded = self._pushed = Provenance()
        self._sample: Sample | None = None  # of the weights as they were loaded; None while they are dummies
        self._began_as_dummies = False
        self._last_warning = ""

    def note_load(self, provenance: Provenance, dummies: bool = False) -> None:
        self._loaded, self._pushed, self._began_as_dummies = provenance, Provenance(), dummies
        before, self._sample = self._sample, None if dummies else sample_weights(self._weights)
        if self._sample != before and (resident := self._weights.adapters.named):
            self._warn(f"The resident adapters ({format_names(resident)}) now go on the weights of {provenance.name}")

    def note_push(self, manifest: Manifest) -> None:
        if manifest.announced:
            config = manifest.config or {}
            self._pushed = Provenance(str(config.get("_name_or_path") or ""), merged=bool(config.get(MERGED)))
        if manifest.full and self._sample is None:
            self._sample = sample_weights(self._weights)

    def find_base(self, manifest: Manifest) -> NamedBase | None:
        """None unless it announces a saved adapter. Refuses a base whose configuration is another model's."""
        if manifest.adapter is None or "base" not in manifest.adapter or manifest.announced:
            return None
        named = checks.mapping("the adapter's base", manifest.adapter["base"])
        name = str(named.get("name") or "")
        revision = str(named.get("revision") or "") or None
        if not name:
            return NamedBase(name)
        base = NamedBase(name, _spelling(name) in map(_spelling, (self._loaded.name, self._pushed.name)))
        paths = self._hub.local_copies(name, revision)
        if base.is_own:  # a model that was loaded from a subfolder has the name of the whole
            paths += [config.parent for path in paths for config in path.glob("*/config.json")]
        folders = readable_folders(paths)
        if not base.is_own:  # or its configuration was changed on purpose, after it was read
            differences = [self._difference(folder) for folder in folders]
            if differences and all(differences):
                raise _another_base(name, f"their configurations differ in {differences[0]}")
        base.samples = [sample for sample in map(self._sample_folder, folders) if sample]
        return base

    def check_base(self, base: NamedBase | None, readable: bool) -> None:
        """The weights are not `readable` after they have been discarded."""
        if base is None:
            return
        present = sample_weights(self._weights) if readable else {}
        if any(_agree(sample, present) for sample in base.samples):
            return
        moved = present != self._sample
        if readable and (self._pushed if moved else self._loaded).merged:
            raise ValueError(
                "the engine's weights have an adapter merged into them, which this one may repeat. Start the engine "
                "from the base, or send both with WeightSync(model, engine, adapter=name). If it was trained on the "
                "merged weights, save those, and name their folder in its base_model_name_or_path"
            )
        if not base.samples or self._sample is None:
            if base.name and not base.is_own:
                served = self._loaded.name or "a model without a name"
                self._warn(
                    f"The adapter was made for {base.name}, which cannot be compared with the engine's, {served}"
                )
            return
        was_loaded = any(_agree(sample, self._sample) for sample in base.samples)
        if not was_loaded and not (base.is_own and (moved or self._began_as_dummies)):
            raise _another_base(base.name, f"they differ in {format_names(_differing(base.samples[0], self._sample))}")
        self._warn(f"The adapter was made for {base.name}, and the engine's weights have been updated since")

    def _warn(self, message: str) -> None:
        """Not at every step of a trainer."""
        if message != self._last_warning:
            logger.warning(message)
        self._last_warning = message

    def _difference(self, folder: ModelFolder) -> str | None:
        values = {**folder.config, "architectures": None}  # a classifier is made from a language model
        try:
            spec = read_spec(values, self._overrides, generic=self._spec.decoder is None)
        except ValueError:
            return None if values.get("model_type") == self._spec.config.model_type else "model_type"
        return self._spec.difference(spec, ignored=_LEFT_TO_TRAINERS)

    def _sample_folder(self, folder: ModelFolder) -> Sample:
        """Under the engine's names. Empty if it has no weights to compare."""
        try:
            shapes = {name: shape for name, shape in folder.stored_shapes.items() if shape and _is_sampled(name)}
        except ValueError:
            return {}
        sample = {}
        for name, shape in shapes.items():
            if not self._weights.has(name):
                continue
            own = self._weights.own_name(name)
            # Quantising leaves the embedding alone.
            if own == self._weights.embedding_name or not (folder.quantization or self._loaded.quantized):
                first_row = (*(slice(1) for _ in shape[1:]), slice(min(LEADING, shape[-1])))
                sample[own] = leading_values(folder.stored_part(name, first_row))
        return sample


def readable_folders(paths: Collection[Path]) -> list[ModelFolder]:
    """Those that hold a model by themselves."""
    folders = []
    for path in paths:
        with suppress(ValueError, OSError):
            folders.append(ModelFolder(path))
    return folders


def leading_values(tensor: torch.Tensor) -> list[float]:
    return first_values(tensor).float().nan_to_num().tolist()


def sample_weights(weights: Weights) -> Sample:
    names = {weights.own_name(name) for name in weights.parameters if _is_sampled(name)} - weights.stale_values
    return {name: leading_values(weights.leading_values(name)) for name in names}


def _is_sampled(name: str) -> bool:
    return ".experts." not in name  # there are thousands, in several layouts


def _differing(one: Sample, other: Sample) -> list[str]:
    close = partial(math.isclose, rel_tol=ROUNDING, abs_tol=1e-7)
    return [name for name in one.keys() & other.keys() if not all(map(close, one[name], other[name]))]


def _agree(one: Sample, other: Sample) -> bool:
    return bool(one.keys() & other.keys()) and not _differing(one, other)


def _spelling(name: str) -> str:
    """The same for all the ways to write a folder or a hub name."""
    folder = local_folder(name)
    return name.lower() if folder is None else str(folder.resolve())


def _another_base(name: str, evidence: str) -> ValueError:
    return ValueError(
        f"the adapter was made for another base than the engine's model, {name}: {evidence}. "
        f"To use it on this model all the same, load it with check_base=False, or set base_model_name_or_path in its "
        f"{ADAPTER_CONFIG} to null"
    )
