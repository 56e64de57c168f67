"""The parts of a message's content, in the spellings of OpenAI's APIs, transformers and `datasets`."""

from collections.abc import Mapping
from typing import Any

from rollout.common import checks
from rollout.text.images import check_image_options, image_source

_SOURCE_KEYS = ("image_url", "image", "url", "path", "base64")
_OTHER_MEDIA = ("video", "video_url", "audio", "audio_url", "input_audio")
_RENAMED_TYPES = {"input_text": "text", "output_text": "text", "input_image": "image_url"}  # of OpenAI's Responses API
PART_TYPES = ("text", "image", "image_url", *_RENAMED_TYPES, *_OTHER_MEDIA)


def check_message(message: Mapping[Any, Any]) -> None:
    """A template would drop these without a word."""
    for key in ("image", "images", "image_url"):
        value = message.get(key)
        if value is not None and not (checks.is_listing(value) and not len(value)):
            raise ValueError(f"a message has the key {key!r}, but images go in its content, as parts of type 'image'")
    content = message.get("content")
    kind = content.get("type") if isinstance(content, Mapping) and message.get("role") != "tool" else None
    if isinstance(kind, str) and kind in PART_TYPES:
        raise ValueError("a message's content is a single part, and must be a list of parts")


def split_part(part: dict[str, Any], sources: list[Any]) -> dict[str, Any]:
    """Takes a copy of a part, without nulls, and gives it without its image, which is added to `sources`."""
    kind = part.get("type", "text")
    if kind == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    if isinstance(kind, str) and kind in _RENAMED_TYPES:
        kind = part["type"] = _RENAMED_TYPES[kind]
    keys = [key for key in _SOURCE_KEYS if key in part]
    if kind in _OTHER_MEDIA or any(key in part for key in _OTHER_MEDIA):
        raise ValueError("a message has a video or audio part; only text and images are supported")
    if kind == "text":
        if "image" in keys or "image_url" in keys:
            raise ValueError(f"a message's part with {keys[0]!r} needs the type {keys[0]!r}")
        return part
    if kind not in ("image", "image_url"):
        raise ValueError(f"a message has a part of type {kind!r:.80}; the types are 'text', 'image' and 'image_url'")
    if part.get("index") == len(sources):  # some datasets count their images, here in the order that they have anyway
        del part["index"]
    check_image_options(part, ("type", "uuid", "cache_control", *keys))  # hints for caches do not change the result
    if len(keys) > 1 or (kind == "image_url" and not keys):
        raise ValueError(f"a part of type {kind!r} must hold one image, but has {' and '.join(keys) or 'none'}")
    source = part[keys[0]] if keys else None
    sources.append(image_source(source))
    return {"type": "image"}
