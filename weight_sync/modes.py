"""Autograd's modes on the trainer's thread, where a KeyboardInterrupt can skip the exit of any block."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


@contextmanager
def keeping_grad_mode() -> Iterator[None]:
    """Or the trainer might go on inside a `no_grad` of this block."""
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        yield


def outside_inference_mode() -> AbstractContextManager[Any]:
    """Without need, torch's guard is avoided: one that is left open resets the modes of the thread that collects it."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
