"""What an update consists of: a manifest that announces the tensors, then buckets that carry them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

Bucket = list[tuple[str, torch.Tensor]]
"""Whole tensors under their Hugging Face names, in any dtype and on any device.

They may be a trainer's own parameters: read them under `torch.no_grad()`, and never write to them.
"""


@dataclass(frozen=True)
class Manifest:
    """Announces an update, so that a receiver can refuse it before anything is written."""

    shapes: Mapping[str, tuple[int, ...]]
    """The whole shape of each tensor, by its Hugging Face name."""

    full: bool
    """The sender claims that this is the whole model, so a missing tensor is an error."""

    tied: bool | None = None
    """True: the head is the embedding, and `lm_head.weight` is not listed. False: it is its own. None: not stated."""
