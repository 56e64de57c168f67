"""Images as JSON can carry them. A string goes as it is, for the server to read; all else becomes a data URL."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from rollout.text.images import split_images, to_data_url
from rollout.text.parts import has_parts, is_in_parts, is_list, may_hold_images


def pack(prompts: Any, image_data: Any) -> tuple[Any, Any]:
    """Copies of both. What is malformed is left for the server to name."""
    if not may_hold_images(prompts, image_data):
        return prompts, None
    packer = _Packer()
    if is_list(prompts):
        prompts = [packer.chat(prompt) if has_parts(prompt) else prompt for prompt in prompts]
    return prompts, packer.images(image_data)


async def async_pack(prompts: Any, image_data: Any) -> tuple[Any, Any]:
    return (
        await asyncio.to_thread(pack, prompts, image_data) if may_hold_images(prompts, image_data) else (prompts, None)
    )


class _Packer:
    """For one call. Trainers repeat prompts, so an image that is given again is not encoded again."""

    def __init__(self) -> None:
        self._urls: dict[int, tuple[Any, str]] = {}  # with the image, which keeps its `id` taken

    def images(self, given: Any) -> Any:
        if given is None or isinstance(given, str | bool):
            return given
        if isinstance(given, Mapping):
            return {**given, "url": self.images(given["url"])} if "url" in given else given
        if is_list(given):
            return [*map(self.images, given)]
        if id(given) not in self._urls:
            self._urls[id(given)] = given, to_data_url(given)
        return self._urls[id(given)][1]

    def chat(self, given: Sequence[Any]) -> list[Any]:
        messages, sources = split_images(given)
        parts = (part for message in messages if is_in_parts(message) for part in message["content"])
        bare = (part for part in parts if isinstance(part, dict) and part.get("type") == "image")
        for part, source in zip(bare, sources, strict=True):
            part["image"] = self.images(source)
        return messages
