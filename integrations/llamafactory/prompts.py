"""From LLaMA-Factory's messages and images to token ids and pixels, by its template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from llamafactory.extras.constants import IMAGE_PLACEHOLDER
from PIL import Image

_ROLES = ("user", "assistant", "observation", "function")


def encode_chat(
    template: Any,
    tokenizer: Any,
    processor: Any,
    messages: Sequence[Mapping[str, str]],
    system: str | None,
    tools: str | None,
    images: Sequence[Any],
) -> tuple[list[int], list[Image.Image]]:
    plugin, turns = template.mm_plugin, _copy_messages(messages)
    for name, value in (("system", system), ("tools", tools)):
        if not isinstance(value, str | None):
            raise ValueError(f"{name} must be a string, not a {type(value).__name__}")
    if not isinstance(images, list | tuple):
        raise ValueError(f"images must be a list, not a {type(images).__name__}")
    if images and all(IMAGE_PLACEHOLDER not in turn["content"] for turn in turns):
        turns[0]["content"] = IMAGE_PLACEHOLDER * len(images) + turns[0]["content"]
    try:
        turns = plugin.process_messages(turns, images, [], [], processor)
        pixels = _resized(plugin, processor, images)
    except OSError as error:
        raise ValueError(f"an image cannot be read: {error}") from error
    ids, _ = template.encode_oneturn(tokenizer, [*turns, {"role": "assistant", "content": ""}], system, tools)
    ids, _ = plugin.process_token_ids(ids, None, images, [], [], tokenizer, processor)
    return ids, pixels


def _copy_messages(messages: Any) -> list[dict[str, str]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a list that is not empty, not {messages!r:.80}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise ValueError(f"message {index} must be a dict whose content is a string, not {message!r:.80}")
        role = message.get("role")
        if role not in _ROLES:
            hint = "; a system prompt goes in system=" if role == "system" else ""
            raise ValueError(f"message {index} has the role {role!r}, and the roles are {', '.join(_ROLES)}{hint}")
        if message.get("tool_calls"):
            raise ValueError(f"message {index} has tool_calls, which a template reads only as the role 'function'")
    return [dict(message) for message in messages]


def _resized(plugin: Any, processor: Any, images: Sequence[Any]) -> list[Image.Image]:
    """As the plugin hands them to the processor."""
    if not images:
        return []
    limits = {"image_max_pixels": processor.image_max_pixels, "image_min_pixels": processor.image_min_pixels}
    resized = plugin._regularize_images(images, **limits)["images"]
    # Bare pixels: the engine would turn an image by its EXIF tag, and LLaMA-Factory, in training too, does not.
    return [Image.frombytes(image.mode, image.size, image.tobytes()) for image in resized]
