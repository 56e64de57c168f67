"""Quantised checkpoints of small models, and the weights that the formats' own libraries read from them."""

import json
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from rollout.weights.checkpoint import Checkpoint


def write_tensors(folder, tensors):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def read_plain(stored, settings):
    """What the engine reads from a folder with these tensors and this quantization_config."""
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        write_tensors(folder, stored)
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
        checkpoint = Checkpoint(folder)
        plain = {name: checkpoint.read(name).clone() for name in checkpoint.shapes}
    assert {name: tensor.shape for name, tensor in plain.items()} == checkpoint.shapes
    return plain
