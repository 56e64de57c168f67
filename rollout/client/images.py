"""Prompts as JSON can carry them. An image that is a string goes as it is; any other becomes a data URL."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

from rollout.text.chat.messages import is_chat, read_chat, with_images
from rollout.text.chat.options import read_options
from rollout.text.chat.tools import read_tools
from rollout.text.images import image_source, is_image_list, to_data_url
from rollout.text.parts import blame, count_prompts, may_hold_images
from rollout.text.plain import is_null


def pack(prompts: Any, image_data: Any) -> tuple[Any, Any]:
    """Copies of both. Chats are read here, and fitted to the template by the server."""
    packer = _Packer()
    if prompts is not None:
        count_prompts(prompts)
        prompts = [packer.prompt(index, prompt) for index, prompt in enumerate(prompts)]
    return prompts, packer.images(image_data)


async def async_pack(prompts: Any, image_data: Any) -> tuple[Any, Any]:
    if may_hold_images(prompts, image_data):
        return await asyncio.to_thread(pack, prompts, image_data)
    return pack(prompts, image_data)


def pack_template_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """A call's options, with its tools as JSON schemas and its `chat_template_kwargs` as plain values."""
    readers = {"tools": read_tools, "chat_template_kwargs": read_options}
    return {name: (readers[name](value) or None) if name in readers else value for name, value in options.items()}


class _Packer:
    """For one call. Trainers repeat prompts, so an image that is given again is not encoded again."""

    def __init__(self) -> None:
        self._urls: dict[int, tuple[Any, str]] = {}  # with the image, which keeps its `id` taken

    def prompt(self, index: int, given: Any) -> Any:
        if not is_chat(given):
            return given
        with blame(index):
            messages, sources = read_chat(given)
            return with_images(messages, [*map(self._image, sources)])

    def images(self, given: Any, depth: int = 0) -> Any:
        """One image, a list of them, or a list of those."""
        if depth < 2 and is_image_list(given):
            return [self.images(entry, depth + 1) for entry in given]
        return self._image(given)

    def _image(self, given: Any) -> Any:
        if is_null(given):
            return None
        given = image_source(given)
        if isinstance(given, str | bool):
            return given
        if id(given) not in self._urls:
            self._urls[id(given)] = given, to_data_url(given)
        return self._urls[id(given)][1]
