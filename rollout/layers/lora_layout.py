"""Where each module's A and B lie in a LoRA block, and whether an adapter fits the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rollout.kernels.lora.reference import LoRAOffsets
from rollout.layers.lora_targets import read_targets
from rollout.layers.sharding import ShardSpec
from weight_sync.manifest import Manifest, factor_names


class Projection(NamedTuple):
    """A matrix that can take an adapter."""

    inputs: int
    modules: dict[str, int]  # that it is stacked from, with their rows
    segments: tuple[int, ...] = (1,)  # of the first module's rows, as in `ShardSpec`


class Factor(NamedTuple):
    module: str
    scale: float | None  # of a B; None for an A


class LoRALayout:
    def __init__(self, projections: Mapping[object, Projection]) -> None:
        self.projections = projections
        self.block_size = 0
        self.places: dict[object, LoRAOffsets] = {}
        self.modules: dict[str, tuple[LoRAOffsets, int]] = {}  # with which part of the projection each is
        self._segments: dict[str, tuple[int, ...]] = {}
        for key, (inputs, modules, segments) in projections.items():
            place = self.places[key] = LoRAOffsets(self.block_size, inputs, tuple(modules.values()))
            self.modules.update({name: (place, part) for part, name in enumerate(modules)})
            self._segments[next(iter(modules))] = segments
            self.block_size = place.end

    def shard(self, module: str, full: Sequence[int], *, is_b: bool) -> ShardSpec:
        """Of an A [..., rank, inputs] or a B [..., rows, rank], where this is one rank's layout."""
        place, part = self.modules[module]
        if is_b:
            return ShardSpec(tuple(full), (*full[:-2], place.parts[part], full[-1]), self._segments.get(module, (1,)))
        return ShardSpec(tuple(full), (*full[:-1], place.inputs))

    def read_factors(self, manifest: Manifest, own_name: Callable[[str], str]) -> dict[str, Factor]:
        """By their names in the manifest. `own_name` resolves the other names of a weight."""
        assert manifest.adapter is not None
        factors = {}
        untouched = dict(self.modules)
        chosen, left_out = read_targets(manifest.adapter.get("target_settings", {})), []
        for module, scale in manifest.adapter["scales"].items():
            known = own_name(f"{module}.weight").removesuffix(".weight")
            if known not in self.modules:
                raise ValueError(
                    f"the adapter changes {module}, which is none of this language model's attention and dense MLP "
                    "projections. A resident adapter can change only those; WeightSync without `adapter` merges any"
                )
            found = untouched.pop(known, None)
            if found is None:
                raise ValueError(f"the adapter changes {known} twice, under different names")
            if chosen is not None and not (chosen.includes(module) or chosen.includes(known)):
                left_out.append(module)
            (place, part), (a, b) = found, factor_names(module)
            shapes = manifest.shapes.get(a), manifest.shapes.get(b)
            own = shapes[0][0] if shapes[0] else 0
            if not own or shapes != ((own, place.inputs), (place.parts[part], own)):
                raise ValueError(
                    f"the adapter's A and B of {module} have shapes {shapes[0]} and {shapes[1]}, but the model needs "
                    f"(rank, {place.inputs}) and ({place.parts[part]}, rank)"
                )
            factors.update({a: Factor(known, None), b: Factor(known, scale)})
        if chosen is not None and (lacking := next(filter(chosen.includes, untouched), None)):
            raise ValueError(f"the adapter lacks the tensors of {lacking}, which its target_modules include")
        if left_out:
            raise ValueError(
                f"the adapter has tensors for {left_out[0]}, which its target_modules, exclude_modules or "
                "layers_to_transform leave out, so PEFT would pass them over"
            )
        return factors
