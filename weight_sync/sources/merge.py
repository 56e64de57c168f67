"""The arithmetic of folding adapters into a copy of a weight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from weight_sync.sources.shards import Sharded, Stored

Gather = Callable[[Stored], torch.Tensor]  # to be called once for each of `Weight.inputs`, in their order


@dataclass(frozen=True, eq=False)
class LowRank:
    """LoRA, and DoRA if there is a magnitude."""

    adapter: str
    a: Stored  # [rank, in]
    b: Stored  # [out, rank]
    transposed: bool  # the weight is [in, out]
    scale: float
    magnitude: Stored | None  # [out]

    def apply(self, merged: torch.Tensor, base: torch.Tensor, gather: Gather) -> None:
        a = gather(self.a).to(merged)
        b = gather(self.b).to(merged)
        inputs = 0 if self.transposed else 1
        left, right = (a.t(), b.t()) if self.transposed else (b, a)
        # Autocast leaves in-place operations alone, so the caller's cannot lower the precision.
        merged.addmm_(left, right, alpha=self.scale)
        if self.magnitude is not None:
            # DoRA rescales everything added so far, but measures only the base and its own term.
            direction = base.to(merged, copy=True).addmm_(left, right, alpha=self.scale)
            length = torch.linalg.vector_norm(direction, dim=inputs, keepdim=True)
            merged.mul_(gather(self.magnitude).to(merged).unsqueeze(inputs) / length)


@dataclass(frozen=True, eq=False)
class LowRanks:
    """LoRA on each matrix of a stack of experts."""

    adapter: str
    a: Stored  # [experts * rank, in]
    b: Stored  # [out, rank * experts]
    transposed: bool  # the stack is [experts, in, out]
    scale: float

    def apply(self, merged: torch.Tensor, base: torch.Tensor, gather: Gather) -> None:
        a = gather(self.a).to(merged).unflatten(0, (len(merged), -1))
        b = gather(self.b).to(merged).unflatten(1, (-1, len(merged))).permute(2, 0, 1)
        merged.baddbmm_(*((a.mT, b.mT) if self.transposed else (b, a)), alpha=self.scale)


@dataclass(frozen=True, eq=False)
class Shift:
    """LoRA's own bias."""

    adapter: str
    values: Stored  # [features]
    scale: float

    def apply(self, merged: torch.Tensor, base: torch.Tensor, gather: Gather) -> None:
        merged.add_(gather(self.values).to(merged), alpha=self.scale)


@dataclass(frozen=True, eq=False)
class Rows:
    """Trainable tokens, which replace their rows."""

    adapter: str
    indices: list[int]
    values: Stored  # [len(indices), hidden]

    def apply(self, merged: torch.Tensor, base: torch.Tensor, gather: Gather) -> None:
        merged[self.indices] = gather(self.values).to(base).to(merged)  # PEFT's forward rounds them like that


Edit = LowRank | LowRanks | Shift | Rows


def inputs_of(edit: Edit) -> dict[str, Stored]:
    return {part: value for part, value in vars(edit).items() if isinstance(value, torch.Tensor | Sharded)}


@dataclass(frozen=True, eq=False)
class Weight:
    """A weight as the model's forward sees it: a stored tensor, then the edits of its active adapters in order."""

    base: Stored
    edits: Sequence[Edit]

    @property
    def inputs(self) -> list[Stored]:
        return [self.base, *(stored for edit in self.edits for stored in inputs_of(edit).values())]

    @property
    def merged_dtype(self) -> torch.dtype:
        """At least fp32. The receiver rounds once, so one in fp32 keeps updates that a bf16 base would lose."""
        return torch.promote_types(self.base.dtype, torch.float32) if self.edits else self.base.dtype

    @torch.no_grad()
    def merge(self, gather: Gather) -> torch.Tensor:
        """Compute the weight in new memory. Merging in place and back would erode a bf16 base."""
        base = gather(self.base)
        merged = base.to(self.merged_dtype, copy=bool(self.edits))
        for edit in self.edits:
            edit.apply(merged, base, gather)
        return merged

    def is_tied_to(self, other: "Weight") -> bool:
        """Whether both are computed in the same way from the same memory, and so are equal without looking."""
        return self._recipe() == other._recipe()

    def _recipe(self) -> list[object]:
        return [_identity(self.base), *([*map(_identity, vars(edit).values())] for edit in self.edits)]


def _identity(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
    return value.identity if isinstance(value, Sharded) else value
