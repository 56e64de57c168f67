"""From placeholders and images to tokens and the vision tower's inputs, by transformers' processor."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollout.common.lazy import lazy
from rollout.common.request import Images, Ints, Picture
from rollout.errors import StateError
from rollout.text.forks import PerProcess
from rollout.text.images import ImageReader


class Processed(NamedTuple):
    key: bytes
    inputs: dict[str, Any]
    ids: Ints  # that take the place of one placeholder
    grid: tuple[int, int] | None  # of its tokens, where positions have several axes


class Vision:
    def __init__(self, config: Any, load_processor: Callable[[], Any], reader: ImageReader) -> None:
        self.token: int = config.image_token_id
        self._video_token = getattr(config, "video_token_id", None)
        self._merge: int | None = getattr(config.vision_config, "spatial_merge_size", None)
        self._load_processor, self._reader = load_processor, reader
        self._loaders: list[int] = []  # the process of each thread that is loading it

    @lazy
    def _guarded(self) -> PerProcess:
        """Only now, so that text needs none of the libraries for images."""
        if any(pid != os.getpid() for pid in self._loaders):  # its imports would wait for that thread without end
            raise StateError("this process was forked while the image processor was loading: fork it again")
        try:
            self._loaders.append(os.getpid())
            return PerProcess(self._load_processor())
        except Exception as error:
            raise ValueError(f"images need the model's processor, which cannot be loaded: {error}") from error
        finally:
            del self._loaders[-1:]

    def process(self, source: Any) -> Processed:
        image = self._reader.read(source)
        lock, processor = self._guarded.get()
        image_processor = getattr(processor, "image_processor", processor)
        try:
            if self._merge is None:
                with lock:  # of the processor's tokenizer
                    text = str(processor.image_token)
                    inputs = dict(processor(text=text, images=[image], add_special_tokens=False, return_tensors="pt"))
                ids, grid = inputs["input_ids"][0].numpy().astype(np.int32), None
            else:
                inputs = dict(image_processor(images=[image], return_tensors="pt"))
                _, height, width = (inputs["image_grid_thw"][0] // self._merge).tolist()
                ids, grid = np.full(height * width, self.token, np.int32), (height, width)
        except Exception as error:
            raise ValueError(
                f"the model's processor refuses a {image.width} x {image.height} image: {error}"
            ) from error
        inputs = {name: value for name, value in inputs.items() if name.startswith(("pixel_", "image_grid"))}
        inputs |= {name: value.bool() for name, value in inputs.items() if name.endswith("mask")}  # not 8 bytes a pixel
        # The processor may be the trainer's, which can change its settings between two calls.
        digest = hashlib.sha256(f"{image_processor!r} {image.size} ".encode() + image.tobytes())
        return Processed(digest.digest(), inputs, ids, grid)

    def place(self, ids: Ints, images: Sequence[Processed]) -> tuple[Ints, Images | None]:
        """Each image has one placeholder in `ids`, or is already spelt out as the processor would."""
        if self._video_token is not None and (ids == self._video_token).any():
            raise ValueError("it holds the model's video token, and video is not supported")
        pieces, pictures = [], []
        done = 0  # tokens of `ids` that are in the pieces
        length = 0  # of the pieces
        for index, image in enumerate(images):
            later = np.flatnonzero(ids[done:] == self.token)
            if not len(later):
                raise ValueError(f"it has a place for {index} of its {len(images)} images (token {self.token})")
            own = np.flatnonzero(image.ids == self.token).astype(np.int32)
            placeholder = done + int(later[0])
            start = placeholder - int(own[0])
            end = start + len(image.ids)
            if start < done or not np.array_equal(ids[start:end], image.ids):  # it is not spelt out
                start, end = placeholder, placeholder + 1
            pieces += [ids[done:start], image.ids]
            length += start - done
            pictures.append(Picture(image.key, image.inputs, own + length))
            length += len(image.ids)
            done = end
            if image.grid is not None and self.token in ids[done : done + 1]:
                raise ValueError(f"image {index} has {len(own)} tokens, and the prompt neither as many nor just one")
        if self.token in ids[done:]:
            raise ValueError(f"it has more image tokens (id {self.token}) than its {len(images)} images account for")
        if not images:
            return ids, None
        grids = [image.grid for image in images if image.grid is not None]
        positions = _mrope_positions(pictures, grids) if grids else None
        return np.concatenate([*pieces, ids[done:]]), Images(pictures, positions)


def _mrope_positions(pictures: Sequence[Picture], grids: Sequence[tuple[int, int]]) -> Ints:
    """Text advances on all three axes. An image stands still in time, and the text goes on after its longer side."""
    parts, done, position = [], 0, 0
    for picture, (height, width) in zip(pictures, grids, strict=True):
        text = int(picture.places[0]) - done
        parts.append(position + np.tile(np.arange(text), (3, 1)))
        parts.append(position + text + np.indices((1, height, width)).reshape(3, -1))
        done += text + height * width
        position += text + max(height, width)
    return np.concatenate(parts, 1).astype(np.int32)
