"""A quick look at unchecked prompts, for the messages in parts that may hold images."""

from collections.abc import Mapping, Sequence
from typing import Any


def may_hold_images(prompts: Any, image_data: Any) -> bool:
    """Reading or encoding an image is too slow for an event loop."""
    return image_data is not None or (is_list(prompts) and any(map(has_parts, prompts)))


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def has_parts(prompt: Any) -> bool:
    return is_list(prompt) and len(prompt) > 0 and isinstance(prompt[0], Mapping) and any(map(is_in_parts, prompt))


def is_in_parts(message: Any) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("content"), list)
