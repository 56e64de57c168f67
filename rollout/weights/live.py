"""What a live model's configuration says of it, and where that cannot be trusted."""

from __future__ import annotations

import re
from typing import Any

import torch

from rollout.models.spec import read_spec
from rollout.weights.checkpoint import OWN_CODE
from rollout.weights.origin import ROUNDING


def read_live_config(model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """In the forms of config.json and generation_config.json."""
    config = {**model.config.to_dict(), "architectures": _architectures(model)}
    generation = getattr(model, "generation_config", None)
    return config, {"eos_token_id": getattr(generation, "eos_token_id", None)}


def check_rope(model: torch.nn.Module, config: dict[str, Any]) -> None:
    """A model works out its frequencies when it is built, and takes no notice of later changes to its configuration."""
    decoder = read_spec(config, {}).decoder
    if decoder is None:
        return
    stated = [torch.tensor(rope.frequencies, dtype=torch.float32, device="cpu") for rope in set(decoder.rope)]
    for name, built in model.named_buffers():
        # Not `inv_freq`, which under dynamic RoPE follows the longest sequence so far.
        is_rope = re.search(r"rotary_emb\.\w*original_inv_freq$", name) and not built.is_meta
        alike = [each for each in stated if is_rope and each.shape == built.shape]
        if alike and not any(torch.allclose(built.to(each), each, rtol=ROUNDING, atol=1e-7) for each in alike):
            raise ValueError(
                "the model does not compute with the RoPE settings in its configuration. Were they changed after it "
                "was built? Give them to from_pretrained, or for the engine alone in json_model_override_args"
            )


def _architectures(model: torch.nn.Module) -> list[str]:
    """Its configuration may be that of a checkpoint with another head, and trainers put classes of theirs in front."""
    packages = {kind.__name__: kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if "transformers_modules" in packages.values():  # where trust_remote_code puts a checkpoint's classes
        raise ValueError(OWN_CODE)
    return [next(name for name, package in packages.items() if package == "transformers")]
