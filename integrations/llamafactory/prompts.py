"""From LLaMA-Factory's messages and media to token ids and the engine's arguments, by its template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from llamafactory.extras.constants import AUDIO_PLACEHOLDER, IMAGE_PLACEHOLDER, VIDEO_PLACEHOLDER

from integrations.llamafactory import media

PLACEHOLDERS = {"image": IMAGE_PLACEHOLDER, "video": VIDEO_PLACEHOLDER, "audio": AUDIO_PLACEHOLDER}
_ROLES = ("user", "assistant", "observation", "function")


def encode_chat(
    template: Any,
    tokenizer: Any,
    processor: Any,
    messages: Sequence[Mapping[str, str]],
    system: str | None,
    tools: str | None,
    given: Mapping[str, Sequence[Any]],
) -> dict[str, Any]:
    """`input_ids`, and the media beside them. `given` has a list for each of PLACEHOLDERS' keys."""
    plugin, turns = template.mm_plugin, _copy_messages(messages)
    for name, value in (("system", system), ("tools", tools)):
        if not isinstance(value, str | None):
            raise ValueError(f"{name} must be a string, not a {type(value).__name__}")
    for kind, placeholder in PLACEHOLDERS.items():
        if all(placeholder not in turn["content"] for turn in turns):
            turns[0]["content"] = placeholder * len(given[kind]) + turns[0]["content"]
    images, videos, audios = given["image"], given["video"], given["audio"]
    plugin._validate_input(processor, images, videos, audios)
    try:
        # First, since the plugin for Gemma 4 counts an audio's tokens by the length of whatever it is given.
        audios = media.waveforms(plugin, processor, audios) if audios else []
        turns = plugin.process_messages(turns, images, media.rewound(videos), audios, processor)
        data = {
            "image_data": media.image_data(plugin, processor, images) if images else None,
            "video_data": media.video_data(plugin, processor, videos) if videos else None,
            "audio_data": audios or None,
        }
    except OSError as error:
        raise ValueError(f"an image, a video or an audio file cannot be read: {error}") from error
    ids, _ = template.encode_oneturn(tokenizer, [*turns, {"role": "assistant", "content": ""}], system, tools)
    ids, _ = plugin.process_token_ids(ids, None, images, videos, audios, tokenizer, processor)
    return {"input_ids": ids, **data}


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
