"""What the runner asks of a model, on either path."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from torch import Tensor

from rollout.attention import Attention
from rollout.kernels.tables import StepTokens


class ImageTokens(NamedTuple):
    """What a step's images change. Lines are indices into the step's tokens."""

    lines: Tensor  # [N] that stand for images
    features: Tensor  # [1 + layers, N, hidden]: their embeddings, then what is added after each of the first layers
    mrope_rows: Tensor  # [M] lines with their own RoPE positions
    axes: Tensor  # [3, M] those positions
    lookahead: Tensor | None = None  # [T], as in the plan


class Network(Protocol):
    hidden: Tensor  # [tokens, width]: what `forward` leaves
    routes: Tensor | None  # int32 [layers, tokens, K]: the experts that it chose
    # The weights that a token is multiplied by. 0 keeps prompts out of CUDA graphs, and None all steps.
    work: int | None

    def forward(self, tokens: StepTokens, attention: Attention, use_lora: bool, images: ImageTokens | None) -> None:
        """Find the tokens' positions, and take them through every layer. If `use_lora`, with the LoRA blocks in use."""

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Write fp32 logits for some lines of `hidden` to the first lines of `out`, and return those."""

    def final(self, hidden: Tensor) -> Tensor:
        """Some lines of `hidden` as a head takes them. The result lasts until the next call."""

    def warm_up(self, tokens: StepTokens, use_lora: bool) -> None:
        """Compile the layers' kernels for any number of tokens."""

    def reset(self) -> None:
        """After the buffers have been mapped."""
