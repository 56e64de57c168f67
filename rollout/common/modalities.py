"""The kinds of media that a prompt may hold. The client imports this too."""

from collections.abc import Mapping
from typing import Any, Literal

Modality = Literal["image", "video", "audio"]

MEDIA_ARGUMENTS: dict[Modality, str] = {"image": "image_data", "video": "video_data", "audio": "audio_data"}
PLURALS: dict[Modality, str] = {"image": "images", "video": "videos", "audio": "audio clips"}


def media_of(arguments: Mapping[str, Any]) -> dict[Modality, Any]:
    """Those of a call's `image_data`, `video_data` and `audio_data` that are given."""
    return {kind: arguments[name] for kind, name in MEDIA_ARGUMENTS.items() if arguments.get(name) is not None}


def as_arguments(media: Mapping[Modality, Any]) -> dict[str, Any]:
    return {MEDIA_ARGUMENTS[kind]: value for kind, value in media.items()}
