"""Prompts as JSON can carry them. A string goes as it is, any other file as a data URL, and an array in base64."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from rollout.common.modalities import MEDIA_ARGUMENTS, Modality, as_arguments, media_of
from rollout.text.chat.messages import is_chat, read_chat, with_media
from rollout.text.chat.options import read_options
from rollout.text.chat.tools import read_tools
from rollout.text.media.arrays import is_array, pack_array, to_numpy
from rollout.text.media.files import data_url, own_file
from rollout.text.media.images import to_data_url
from rollout.text.media.sources import image_source, is_media_list, read_source
from rollout.text.parts import blame, count_prompts
from rollout.text.plain import holds_objects, is_null


def pack(prompts: Any, arguments: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Copies of a call's prompts and other arguments. Chats are read here, and fitted to the template by the server."""
    packer = _Packer()
    if prompts is not None:
        count_prompts(prompts)
        prompts = [packer.prompt(index, prompt) for index, prompt in enumerate(prompts)]
    media = {kind: packer.media(kind, given) for kind, given in media_of(arguments).items()}
    others = {name: value for name, value in arguments.items() if name not in MEDIA_ARGUMENTS.values()}
    return prompts, {**others, **as_arguments(media)}


def pack_template_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """A call's options, with its tools as JSON schemas and its `chat_template_kwargs` as plain values."""
    readers = {"tools": read_tools, "chat_template_kwargs": read_options}
    return {name: (readers[name](value) or None) if name in readers else value for name, value in options.items()}


class _Packer:
    """For one call. Trainers repeat prompts, so what is given again is not encoded again."""

    def __init__(self) -> None:
        self._packed: dict[tuple[Modality, int], tuple[Any, Any]] = {}  # with the data, which keeps its `id` taken

    def prompt(self, index: int, given: Any) -> Any:
        if not is_chat(given):
            return given
        with blame(index):
            messages, media = read_chat(given)
            return with_media(messages, {kind: [self._one(kind, each) for each in media[kind]] for kind in media})

    def media(self, kind: Modality, given: Any, depth: int = 0) -> Any:
        """One, a list of them, or a list of those."""
        if depth < 2 and is_media_list(kind, given):
            return [self.media(kind, entry, depth + 1) for entry in given]
        return self._one(kind, given)

    def _one(self, kind: Modality, given: Any) -> Any:
        if is_null(given):
            return None
        source = read_source(kind, given)
        return source._replace(data=self._data(kind, source.data)).plain()

    def _data(self, kind: Modality, data: Any) -> Any:
        if isinstance(data, str | bool | Mapping):
            return data
        if (kind, id(data)) not in self._packed:
            self._packed[kind, id(data)] = data, self._encode(kind, data)
        return self._packed[kind, id(data)][1]

    def _encode(self, kind: Modality, data: Any) -> Any:
        if kind == "image":
            return to_data_url(data)
        if isinstance(data, bytes | bytearray | os.PathLike):
            return data_url(own_file(kind, data))
        if kind == "video" and holds_objects(data) and not any(map(is_array, data)):
            return [self._data("image", image_source(frame)) for frame in data]
        if not (is_array(data) or holds_objects(data)):
            raise ValueError(f"{kind} must be a path, a URL, bytes, base64, or already decoded, not {data!r:.80}")
        return pack_array(to_numpy(f"the {kind}'s values", data))
