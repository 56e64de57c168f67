"""Images as JSON can carry them. A string goes as it is, for the server to read; all else becomes a data URL."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from rollout.text.images import split_images, to_data_url


def pack(prompts: Any, image_data: Any) -> tuple[Any, Any]:
    """Copies of both. What is malformed is left for the server to name."""
    if not _holds_images(prompts, image_data):
        return prompts, None
    packer = _Packer()
    if _is_list(prompts):
        prompts = [packer.chat(prompt) if _has_parts(prompt) else prompt for prompt in prompts]
    return prompts, packer.images(image_data)


async def async_pack(prompts: Any, image_data: Any) -> tuple[Any, Any]:
    """Encoding an image is too slow for an event loop."""
    return await asyncio.to_thread(pack, prompts, image_data) if _holds_images(prompts, image_data) else (prompts, None)


class _Packer:
    """For one call. Trainers repeat prompts, so an image that is given again is not encoded again."""

    def __init__(self) -> None:
        self._urls: dict[int, tuple[Any, str]] = {}  # with the image, which keeps its `id` taken

    def images(self, given: Any) -> Any:
        if given is None or isinstance(given, str | bool):
            return given
        if isinstance(given, Mapping):
            return {**given, "url": self.images(given["url"])} if "url" in given else given
        if _is_list(given):
            return [*map(self.images, given)]
        if id(given) not in self._urls:
            self._urls[id(given)] = given, to_data_url(given)
        return self._urls[id(given)][1]

    def chat(self, given: Sequence[Any]) -> list[Any]:
        messages, sources = split_images(given)
        parts = (part for message in messages if _is_in_parts(message) for part in message["content"])
        bare = (part for part in parts if isinstance(part, dict) and part.get("type") == "image")
        for part, source in zip(bare, sources, strict=True):
            part["image"] = self.images(source)
        return messages


def _holds_images(prompts: Any, image_data: Any) -> bool:
    return image_data is not None or (_is_list(prompts) and any(map(_has_parts, prompts)))


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _has_parts(prompt: Any) -> bool:
    return _is_list(prompt) and len(prompt) > 0 and isinstance(prompt[0], Mapping) and any(map(_is_in_parts, prompt))


def _is_in_parts(message: Any) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("content"), list)
