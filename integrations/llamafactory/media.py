"""Images, videos and audio as LLaMA-Factory's plugin hands them to the processor, in training too."""

from __future__ import annotations

import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rollout import RolloutEngine


def image_data(plugin: Any, processor: Any, images: Sequence[Any]) -> list[Image.Image]:
    if getattr(processor, "image_do_pan_and_scan", False):
        raise ValueError("image_do_pan_and_scan is not supported")
    limits = {"image_max_pixels": processor.image_max_pixels, "image_min_pixels": processor.image_min_pixels}
    return [*map(_bare, plugin._regularize_images(images, **limits)["images"])]


def video_data(plugin: Any, processor: Any, videos: Sequence[Any]) -> list[dict[str, Any]]:
    sampled = plugin._regularize_videos(
        rewound(videos),
        image_max_pixels=processor.video_max_pixels,
        image_min_pixels=processor.video_min_pixels,
        video_fps=processor.video_fps,
        video_maxlen=processor.video_maxlen,
    )
    result = []
    for index, frames in enumerate(sampled["videos"]):
        if "second_per_grid_ts" in processor.model_input_names:  # Qwen2.5-VL, which knows a rate and no timestamps
            fps, indices = sampled["fps_per_video"][index], list(range(len(frames)))
        else:
            fps, indices = processor.video_fps, list(sampled["frames_indices"][index])
            indices += indices[-1:] * (len(frames) - len(indices))  # for the frame that makes Qwen's number even
        metadata = {"fps": fps, "frames_indices": indices, "total_num_frames": len(frames)}
        result.append({"video": [*map(_bare, frames)], "video_metadata": metadata})
    return result


def waveforms(plugin: Any, processor: Any, audios: Sequence[Any]) -> list[Any]:
    rate, expected = processor.audio_sampling_rate, processor.feature_extractor.sampling_rate
    if rate != expected:
        raise ValueError(f"audio_sampling_rate is {rate}, but the model's processor takes {expected}")
    try:
        return list(plugin._regularize_audios(rewound(audios), sampling_rate=rate)["audios"])
    except (ImportError, RuntimeError) as error:
        raise ValueError(f"LLaMA-Factory cannot read the audio: {error!s:.300}") from error


def checked(engine: RolloutEngine, processor: Any, kind: str, given: Any) -> list[Any]:
    """A chat's list of one kind. LLaMA-Factory's decoders follow playlists, so the engine reads each file first."""
    if not isinstance(given, list | tuple):
        raise ValueError(f"{kind}s must be a list, not a {type(given).__name__}")
    if kind == "image" or not given:
        return list(given)
    if not engine.stats()["videos" if kind == "video" else "audio"]:
        raise ValueError(f"{kind}s are not supported for this model")
    sources = [readable(kind, source) for source in given]
    for source in sources:
        if isinstance(source, str | io.BytesIO):
            file = source if isinstance(source, str) else source.getvalue()
            data: dict[str, Any] = {f"{kind}_data": {"video": file, "num_frames": 2} if kind == "video" else file}
            engine.tokenize(getattr(processor, f"{kind}_token"), **data)
    return sources


def readable(kind: str, given: Any) -> Any:
    """A video or audio in a form that the plugin takes, and that can be read more than once."""
    if isinstance(given, list if kind == "video" else np.ndarray):
        return given
    if hasattr(given, "read"):  # as its API server gives them, perhaps straight from a socket
        given = given.read()
    if isinstance(given, bytes):
        return io.BytesIO(given)
    with suppress(TypeError, OSError):
        if Path(given).is_file():
            return str(Path(given).absolute())  # FFmpeg would take "a:b" for a protocol
    decoded = "a list of frames" if kind == "video" else "an array"
    raise ValueError(f"the {kind} {given!r:.200} is not a file, nor {decoded}")


def rewound(sources: Sequence[Any]) -> list[Any]:
    """The plugin reads a file object to its end, and appends to a list of frames."""

    def fresh(source: Any) -> Any:
        if isinstance(source, io.BytesIO):
            return io.BytesIO(source.getvalue())
        return list(source) if isinstance(source, list) else source

    return [*map(fresh, sources)]


def _bare(image: Image.Image) -> Image.Image:
    """The engine would turn an image by its EXIF tag, and LLaMA-Factory does not."""
    return Image.frombytes(image.mode, image.size, image.tobytes())
