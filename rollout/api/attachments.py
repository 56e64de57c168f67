"""What a prompt has besides its tokens: an adapter and media."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import psutil

from rollout.common import checks
from rollout.common.modalities import MEDIA_ARGUMENTS, PLURALS, Modality
from rollout.common.request import Adapter, Images, Ints
from rollout.errors import ContextLengthError, OutOfMemoryError
from rollout.layers.lora import Adapters
from rollout.memory import gib
from rollout.models.spec import ModelSpec
from rollout.text.media.sources import Media, Source, media_list, read_source
from rollout.text.plain import is_null
from rollout.text.vision import Processed, Vision

_NEEDS = {
    "image": "a generating model with a vision tower",
    "video": "a generating Qwen-VL, Qwen3.5 or Gemma 4 with its vision tower, on our own decoder",
    "audio": "a generating Gemma 4 with an audio tower, on our own decoder",
}


class Content(NamedTuple):
    ids: Ints  # with the media spelt out
    adapter: Adapter | None
    images: Images | None
    sources: Mapping[Modality, list[Any]] = {}  # of the media


class Attachments:
    """For one call. Trainers repeat prompts, so a medium that is given again is not processed again."""

    def __init__(self, spec: ModelSpec, vision: Vision | None, adapters: Adapters, context: int) -> None:
        self._spec = spec
        self._vision = vision
        self._adapters = adapters
        self._context = context
        self._processed: dict[object, tuple[Any, Processed]] = {}  # with the source, which keeps its `id` taken
        self._bytes = 0

    def need(self, kind: Modality) -> Vision:
        if self._vision is None or kind not in self._spec.modalities:
            reason = self._spec.text_alone or f"they need {_NEEDS[kind]}"
            raise ValueError(f"this engine reads no {PLURALS[kind]}: it runs {self._spec.class_name}, and {reason}")
        return self._vision

    def attach(self, ids: Ints, lora_path: Any, given: Mapping[Modality, Any], parts: Media | None = None) -> Content:
        """`given` has one or a list of each kind. `parts` are those of the messages; it fills those that are None."""
        adapter = None if is_null(lora_path) else self._adapters.find(checks.string("lora_path", lora_path))
        sources = {kind: _sources(kind, given.get(kind), (parts or {}).get(kind)) for kind in MEDIA_ARGUMENTS}
        processed: dict[Modality, list[Processed]] = {}
        tokens = 0
        for kind, own in sources.items():
            for source in own:  # one by one, since thousands of them could fill the memory
                processed.setdefault(kind, []).append(self._process(source))
                tokens += len(processed[kind][-1].expansion.ids)
                if tokens > self._context:
                    names = " and ".join(PLURALS[each] for each in processed)
                    raise ContextLengthError(f"its {names} have more tokens than the context length of {self._context}")
        if self._vision is None:
            return Content(ids, adapter, None)
        ids, images = self._vision.place(ids, processed)
        return Content(ids, adapter, images, {kind: [each.plain() for each in sources[kind]] for kind in processed})

    def _process(self, source: Source) -> Processed:
        kind, data, options = source
        key = kind, data if isinstance(data, str | bytes) else id(data), repr(options)
        if key not in self._processed:
            if self._bytes > psutil.virtual_memory().available:  # a small file can make a hundred megabytes
                raise OutOfMemoryError(
                    f"the call's first {len(self._processed)} {PLURALS[kind]} take {gib(self._bytes)} once processed, "
                    "which is half of the host's free memory: send fewer at a time"
                )
            self._processed[key] = data, self.need(kind).process(source)
            self._bytes += sum(tensor.nbytes for tensor in self._processed[key][1].inputs.values())
        return self._processed[key][1]


def _sources(kind: Modality, given: Any, parts: list[Any] | None) -> list[Source]:
    sources = media_list(kind, given)
    if parts:
        if len(sources) != (bare := sum(part is None for part in parts)):
            raise ValueError(
                f"its messages have {bare} {kind} parts without their {kind}, "
                f"and {MEDIA_ARGUMENTS[kind]} {len(sources)}"
            )
        fillers = iter(sources)
        sources = [next(fillers) if part is None else part for part in parts]
    return [read_source(kind, source) for source in sources]
