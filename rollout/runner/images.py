"""Puts the images, videos and audio of a step's prompts through their towers."""

from __future__ import annotations

import inspect

import numpy as np
import torch
from torch import Tensor

from rollout.common.request import Picture
from rollout.errors import SampleError
from rollout.memory.staging import upload
from rollout.models.generic_images import image_features
from rollout.models.network import ImageTokens
from rollout.models.parameters import Weights
from rollout.runner.pending import PendingStep


class ImageEncoder:
    """Each is encoded when its first token is computed: once for a group, and never if its pages are cached."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._unfinished: dict[bytes, Tensor] = {}  # of the picture that a chunk has ended in
        self._checked = False  # on the generic path, that images are no more than embeddings

    def forget(self) -> None:
        self._unfinished = {}

    def encode(self, step: PendingStep) -> ImageTokens | None:
        plan, device = step.plan, self._weights.device
        first_lines = plan.counts.cumsum() - plan.counts
        lines, features, mrope_rows, axes = [], [], [], []
        continued = plan.decoding < len(plan.rows) and all(a.row != plan.rows[plan.decoding] for a in plan.admitted)
        encoded, self._unfinished = self._unfinished if continued else {}, {}
        failures: dict[bytes, str] = {}
        for entry in range(plan.decoding, len(plan.rows)):
            sample, start = plan.sample(plan.rows[entry]), int(plan.starts[entry])
            images = sample.prompt.images
            if images is None or start >= images.end:
                continue
            end, to_line = start + int(plan.counts[entry]), int(first_lines[entry]) - start
            for picture in images.pictures:
                low, high = np.searchsorted(picture.places, (start, end)).tolist()
                if low < high:
                    if picture.key not in encoded:
                        encoded[picture.key] = self._features(picture, failures)
                    if picture.key in failures:
                        message = (
                            f"the {picture.kind} of sample {sample.index} cannot be encoded: {failures[picture.key]}"
                        )
                        step.errors.append((sample, SampleError(message)))
                        step.spoiled = True
                    lines.append(picture.places[low:high] + to_line)
                    features.append(encoded[picture.key][:, low:high])
                # A whole chunk may lie in the text between two frames.
                if 0 < high < len(picture.places) and picture.key in encoded:
                    self._unfinished[picture.key] = encoded[picture.key]
            if images.axes is not None:
                axes.append(images.axes[:, start:end])
                mrope_rows.append(np.arange(axes[-1].shape[1]) + start + to_line)
        if not lines and not mrope_rows:
            return None
        none = np.zeros((3, 0), np.int32)
        return ImageTokens(
            lines=upload(np.concatenate([none[0], *lines]), device),
            features=torch.cat(features, 1) if features else self._weights.embedding[None, :0].to(self._weights.dtype),
            mrope_rows=upload(np.concatenate([none[0], *mrope_rows]), device),
            axes=upload(np.concatenate([none, *axes], 1), device),
        )

    def _features(self, picture: Picture, failures: dict[bytes, str]) -> Tensor:
        """[1 + layers, tokens, hidden]. Other samples may already count on its pages, so a failure leaves NaN there."""
        weights, width = self._weights, self._weights.embedding.shape[1]
        assert weights.hosted is not None
        model, count = weights.hosted.model, len(picture.places)
        generic = weights.decoder is None
        layers = 0 if generic else len(getattr(model.config.vision_config, "deepstack_visual_indexes", ()))
        try:
            if generic:
                inputs = {name: tensor.to(weights.device) for name, tensor in picture.inputs.items()}
                features = image_features(weights.hosted, inputs, check=not self._checked)
                self._checked = True
                return features.reshape(1, count, width).to(weights.dtype)
            method = f"get_{picture.kind}_features"
            taken = inspect.signature(getattr(type(model.model), method)).parameters
            inputs = {name: tensor.to(weights.device) for name, tensor in picture.inputs.items() if name in taken}
            output = getattr(model.model, method)(**inputs, return_dict=True)
            if picture.kind == "audio":  # whose features come padded
                output.pooler_output = output.pooler_output[output.attention_mask]
            parts = [output.pooler_output, *(output.deepstack_features if layers else ())]
            whole = [part if isinstance(part, Tensor) else torch.cat(part) for part in parts]
            return torch.stack([part.reshape(count, width) for part in whole]).to(weights.dtype)
        except Exception as error:
            failures[picture.key] = str(error)
            return weights.embedding.new_full((), torch.nan, dtype=weights.dtype).expand(1 + layers, count, width)
