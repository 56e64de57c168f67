"""The arithmetic of folding adapters into a copy of a weight."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class LowRank:
    """LoRA, and DoRA if there is a magnitude. The factors are laid out as the weight is."""

    adapter: str
    left: torch.Tensor  # [rows, rank]
    right: torch.Tensor  # [rank, columns]
    scale: float
    magnitude: torch.Tensor | None  # [rows, 1] or [1, columns]: one length for each output feature

    def apply(self, merged: torch.Tensor, base: torch.Tensor) -> None:
        left, right = self.left.to(merged), self.right.to(merged)
        # Autocast leaves in-place operations alone, so the caller's cannot lower the precision.
        merged.addmm_(left, right, alpha=self.scale)
        if self.magnitude is not None:
            # DoRA rescales everything added so far, but measures only the base and its own term.
            direction = base.to(merged, copy=True).addmm_(left, right, alpha=self.scale)
            length = torch.linalg.vector_norm(direction, dim=1 if self.magnitude.shape[1] == 1 else 0, keepdim=True)
            merged.mul_(self.magnitude.to(merged) / length)


@dataclass(frozen=True, eq=False)
class Shift:
    """LoRA's own bias."""

    adapter: str
    values: torch.Tensor  # [features]
    scale: float

    def apply(self, merged: torch.Tensor, base: torch.Tensor) -> None:
        merged.add_(self.values.to(merged), alpha=self.scale)


@dataclass(frozen=True, eq=False)
class Rows:
    """Trainable tokens, which replace their rows."""

    adapter: str
    indices: list[int]
    values: torch.Tensor  # [len(indices), hidden]

    def apply(self, merged: torch.Tensor, base: torch.Tensor) -> None:
        merged[self.indices] = self.values.to(base).to(merged)  # PEFT's forward rounds them to the base's dtype


Edit = LowRank | Shift | Rows


@dataclass(frozen=True, eq=False)
class Weight:
    """A weight as the model's forward sees it: a stored tensor, then the edits of its active adapters in order."""

    base: torch.Tensor
    edits: Sequence[Edit]

    @property
    def merged_dtype(self) -> torch.dtype:
        """At least fp32. The receiver rounds once, so one in fp32 keeps updates that a bf16 base would lose."""
        return torch.promote_types(self.base.dtype, torch.float32)

    @torch.no_grad()
    def merge(self) -> torch.Tensor:
        """Compute the weight in new memory. Merging in place and back would erode a bf16 base."""
        merged = self.base.to(self.merged_dtype, copy=True)
        for edit in self.edits:
            edit.apply(merged, self.base)
        return merged

    def is_tied_to(self, other: "Weight") -> bool:
        """Whether both are computed in the same way from the same memory, and so are equal without looking."""
        return self._recipe() == other._recipe()

    def _recipe(self) -> list[object]:
        return [_identities([self.base]), *(_identities(vars(edit).values()) for edit in self.edits)]


def _identities(values: Iterable[object]) -> list[object]:
    return [
        (value.device, value.data_ptr(), value.dtype, value.shape, value.stride()) if torch.is_tensor(value) else value
        for value in values
    ]
