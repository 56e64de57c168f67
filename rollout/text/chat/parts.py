"""The parts of a message's content, in the spellings of OpenAI's APIs, transformers and `datasets`."""

from collections.abc import Mapping
from typing import Any

from rollout.common import checks
from rollout.common.modalities import MEDIA_ARGUMENTS, PLURALS, Modality
from rollout.text.media.sources import DATA_KEYS, MAX_MEDIA, OPTIONS, Media, check_options, image_source, read_source

# Each is a type of part, and also a key that only such a part may have.
_MEDIA_TYPES: dict[str, Modality] = {
    "image": "image",
    "image_url": "image",
    "video": "video",
    "video_url": "video",
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
}
_RENAMED_TYPES = {"input_text": "text", "output_text": "text", "input_image": "image_url"}  # of OpenAI's Responses API
_CACHE_HINTS = ("uuid", "cache_control")  # which do not change the result
PART_TYPES = ("text", *_MEDIA_TYPES, *_RENAMED_TYPES)


def check_message(message: Mapping[Any, Any]) -> None:
    """A template would drop these without a word."""
    for medium in MEDIA_ARGUMENTS:
        for key in (medium, f"{medium}s", f"{medium}_url"):
            value = message.get(key)
            if value is not None and not (checks.is_listing(value) and not len(value)):
                raise ValueError(
                    f"a message has the key {key!r}, but {PLURALS[medium]} go in its content, as {medium!r} parts"
                )
    content = message.get("content")
    kind = content.get("type") if isinstance(content, Mapping) and message.get("role") != "tool" else None
    if isinstance(kind, str) and kind in PART_TYPES:
        raise ValueError("a message's content is a single part, and must be a list of parts")


def split_part(part: dict[str, Any], media: Media) -> dict[str, Any]:
    """Takes a copy of a part, without nulls, and gives it without its image, video or audio, which goes to `media`."""
    name = part.get("type", "text")
    if name == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    if isinstance(name, str) and name in _RENAMED_TYPES:
        name = part["type"] = _RENAMED_TYPES[name]
    if name == "text":
        for key in _MEDIA_TYPES:
            if key in part:
                raise ValueError(f"a message's part with {key!r} needs the type {key!r}")
        return part
    if not isinstance(name, str) or name not in _MEDIA_TYPES:
        raise ValueError(f"a message has a part of type {name!r:.80}; the types are text, {', '.join(_MEDIA_TYPES)}")
    kind = _MEDIA_TYPES[name]
    sources, keys = media.setdefault(kind, []), [key for key in DATA_KEYS[kind] if key in part]
    if len(sources) == MAX_MEDIA:
        raise ValueError(f"the chat has more than {MAX_MEDIA} {PLURALS[kind]}")
    if part.get("index") == len(sources):  # some datasets count their images, here in the order that they have anyway
        del part["index"]
    own = {key: part[key] for key in (*keys, *OPTIONS[kind]) if key in part and keys}
    check_options(kind, part, ("type", *_CACHE_HINTS, *own))
    if len(keys) > 1 or (name != kind and not keys):
        raise ValueError(f"a part of type {name!r} must hold one {kind}, but has {' and '.join(keys) or 'none'}")
    if not keys:
        sources.append(None)
    else:
        sources.append(image_source(own[keys[0]]) if kind == "image" else read_source(kind, own).plain())
    return {"type": kind}
