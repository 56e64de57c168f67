"""Where each module's A and B lie in a LoRA block, and whether an adapter fits the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from rollout.kernels.lora.reference import LoRAOffsets
from rollout.layers.lora_targets import read_targets
from rollout.layers.sharding import ShardSpec
from weight_sync.manifest import Manifest, factor_names


class Projection(NamedTuple):
    """A matrix that can take an adapter."""

    inputs: int
    modules: dict[str, int]  # that it is stacked from, with their rows
    segments: tuple[int, ...] = (1,)  # of the first module's rows, as in `ShardSpec`
    parameter: bool = False  # it is no linear layer, so PEFT reaches it by `target_parameters`
    experts: int = 0  # if it is a stack of so many such matrices
    transposed: bool = False  # which are stored as [in, out]


class Factor(NamedTuple):
    module: str
    scale: float | None  # of a B; None for an A
    experts: int = 0  # of a stack, whose A is [experts * rank, in] and whose B is [out, rank * experts]


class LoRALayout:
    def __init__(self, projections: Mapping[object, Projection]) -> None:
        self.projections = projections
        self.block_size = self.stacks_start = 0
        self.places: dict[object, LoRAOffsets] = {}
        self.modules: dict[str, tuple[LoRAOffsets, int]] = {}  # with which part of the projection each is
        self._owners: dict[str, Projection] = {}
        for key, projection in sorted(projections.items(), key=lambda item: item[1].experts > 0):
            parts = tuple(projection.modules.values()) * (projection.experts or 1)
            place = self.places[key] = LoRAOffsets(self.block_size, projection.inputs, parts)
            self.modules.update({name: (place, part) for part, name in enumerate(projection.modules)})
            self._owners.update(dict.fromkeys(projection.modules, projection))
            self.block_size = place.end
            if not projection.experts:
                self.stacks_start = place.end

    def factor(self, lora_blocks: Tensor, module: str, *, is_b: bool) -> Tensor:
        """[blocks, RANK, inputs] or [blocks, rows, RANK]; of a stack, with its experts as a second axis."""
        place, part = self.modules[module]
        if self._owners[module].experts:
            return place.stacked_b(lora_blocks) if is_b else place.stacked_a(lora_blocks)
        return place.b(lora_blocks, part) if is_b else place.a(lora_blocks, part)

    def shard(self, module: str, full: Sequence[int], *, is_b: bool) -> ShardSpec:
        """Of an A [..., rank, inputs] or a B [..., rows, rank], where this is one rank's layout."""
        place, part = self.modules[module]
        if is_b:
            segments = (1,) if part else self._owners[module].segments
            return ShardSpec(tuple(full), (*full[:-2], place.parts[part], full[-1]), segments)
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
                    f"the adapter changes {module}, which is none of this language model's projections, routers and "
                    "fused experts. A resident adapter can change only those; WeightSync without `adapter` merges any"
                )
            found = untouched.pop(known, None)
            if found is None:
                raise ValueError(f"the adapter changes {known} twice, under different names")
            if chosen is not None and not any(
                chosen.includes(name, self._owners[known].parameter) for name in (module, known)
            ):
                left_out.append(module)
            (place, part), (a, b) = found, factor_names(module)
            shapes = manifest.shapes.get(a), manifest.shapes.get(b)
            own = shapes[0][0] if shapes[0] else 0
            experts = self._checked_experts(known, manifest.adapter.get("stacks", {}).get(module))
            if not own or own % (experts or 1) or shapes != ((own, place.inputs), (place.parts[part], own)):
                raise ValueError(
                    f"the adapter's A and B of {module} have shapes {shapes[0]} and {shapes[1]}, but the model needs "
                    f"(rank, {place.inputs}) and ({place.parts[part]}, rank)"
                )
            factors.update({a: Factor(known, None, experts), b: Factor(known, scale, experts)})
        for lacking in untouched:
            if chosen is not None and chosen.includes(lacking, self._owners[lacking].parameter):
                setting = "target_parameters" if self._owners[lacking].parameter else "target_modules"
                raise ValueError(f"the adapter lacks the tensors of {lacking}, which its {setting} include")
        if left_out:
            raise ValueError(
                f"the adapter has tensors for {left_out[0]}, which its target_modules, exclude_modules or "
                "layers_to_transform leave out, so PEFT would pass them over"
            )
        return factors

    def _checked_experts(self, module: str, stack: Mapping[str, int] | None) -> int:
        """`stack` is what the manifest says of the module."""
        own, stated = self._owners[module], {"experts": 0} if stack is None else stack
        if stated["experts"] != own.experts:
            raise ValueError(f"the adapter has {stated['experts']} experts in {module}, and the model {own.experts}")
        if stated.get("transposed", own.transposed) != own.transposed:
            raise ValueError(
                f"this release of PEFT takes the inputs of {module} for its outputs, so the adapter cannot be "
                "resident: upgrade PEFT, or push without `adapter`, which merges it"
            )
        return own.experts
