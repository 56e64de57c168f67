"""Positions in time, height and width, by the model's own rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from rollout.common.request import Ints, Picture

_TOKEN_TYPES = {"image": 1, "video": 2}  # transformers' `mm_token_type_ids`
_POSITION_INPUTS = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")


def mrope_positions(config: Any, pictures: Sequence[Picture]) -> tuple[Ints, int]:
    """[3, tokens up to the last picture's end], and what is added to the position of each later token.

    Releases of transformers differ in how they space a video's frames, and the trainer follows the installed one.
    """
    end = int(pictures[-1].places[-1]) + 1
    types = np.zeros((1, end + 1), np.int64)  # one token of text after the last
    for picture in pictures:
        types[0, picture.places] = _TOKEN_TYPES[picture.kind]
    inputs = {}
    for name in _POSITION_INPUTS:
        if values := [picture.inputs[name] for picture in pictures if name in picture.inputs]:
            inputs[name] = torch.cat(values)
    model = object.__new__(transformers.MODEL_MAPPING[type(config)])  # the method reads only the configuration
    vars(model)["config"] = config
    with torch.device("cpu"):
        positions, _ = model.get_rope_index(
            torch.zeros(types.shape, dtype=torch.long), torch.from_numpy(types), **inputs
        )
    axes = positions[:, 0].clamp(0, 1 << 30).int().numpy()  # the caller refuses what is beyond the context
    return axes[:, :end], int(axes[0, end]) - end
