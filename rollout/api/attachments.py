"""What a prompt has besides its tokens: an adapter and images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil

from rollout.common import checks
from rollout.common.request import Adapter, Images, Ints
from rollout.errors import ContextLengthError, OutOfMemoryError
from rollout.layers.lora import Adapters
from rollout.memory import gib
from rollout.models.families import VISION_FAMILIES
from rollout.models.spec import ModelSpec
from rollout.text.images import image_list, image_source
from rollout.text.plain import is_null
from rollout.text.vision import Processed, Vision


class Content(NamedTuple):
    ids: Ints  # with the images spelt out
    adapter: Adapter | None
    images: Images | None
    sources: Sequence[Any] = ()  # of the images


class Attachments:
    """For one call. Trainers repeat prompts, so an image that is given again is not processed again."""

    def __init__(self, spec: ModelSpec, vision: Vision | None, adapters: Adapters, context: int) -> None:
        self._spec = spec
        self._vision = vision
        self._adapters = adapters
        self._context = context
        self._processed: dict[object, tuple[Any, Processed]] = {}  # with the source, which keeps its `id` taken
        self._bytes = 0

    def need_vision(self) -> Vision:
        if self._vision is None:
            raise ValueError(
                f"this engine reads no images: it runs {self._spec.class_name}, and images need a generating model "
                f"of type {', '.join(VISION_FAMILIES)} on our own decoder"
            )
        return self._vision

    def attach(self, ids: Ints, lora_path: Any, image_data: Any, parts: Sequence[Any] = ()) -> Content:
        """`image_data` is one image or a list. `parts` are those of the messages; it fills those that are None."""
        adapter = None if is_null(lora_path) else self._adapters.find(checks.string("lora_path", lora_path))
        sources = image_list(image_data)
        if parts:
            if len(sources) != (bare := sum(part is None for part in parts)):
                raise ValueError(
                    f"its messages have {bare} image parts without an image, and image_data {len(sources)}"
                )
            fillers = iter(sources)
            sources = [next(fillers) if part is None else part for part in parts]
        if not sources and self._vision is None:
            return Content(ids, adapter, None)
        processed, tokens = [], 0
        for source in sources:  # one by one, since thousands of them could fill the memory
            processed.append(self._process(source))
            tokens = tokens + len(processed[-1].ids)
            if tokens > self._context:
                raise ContextLengthError(f"its images have more tokens than the context length of {self._context}")
        ids, images = self.need_vision().place(ids, processed)
        return Content(ids, adapter, images, sources)

    def _process(self, source: Any) -> Processed:
        source = image_source(source)
        key = source if isinstance(source, str | bytes) else id(source)
        if key not in self._processed:
            if self._bytes > psutil.virtual_memory().available:  # a small file can make a hundred megabytes
                raise OutOfMemoryError(
                    f"the call's first {len(self._processed)} images take {gib(self._bytes)} once processed, which is "
                    "half of the host's free memory: send fewer at a time"
                )
            self._processed[key] = source, self.need_vision().process(source)
            self._bytes += sum(tensor.nbytes for tensor in self._processed[key][1].inputs.values())
        return self._processed[key][1]
