"""The readers of all kinds of media, with the limits that the engine's options set."""

from __future__ import annotations

from typing import NamedTuple

from rollout.common.options import EngineOptions
from rollout.text.media.audio import AudioReader
from rollout.text.media.files import FileReader
from rollout.text.media.images import ImageReader
from rollout.text.media.videos import VideoReader


class Readers(NamedTuple):
    image: ImageReader
    video: VideoReader
    audio: AudioReader

    @classmethod
    def of(cls, options: EngineOptions) -> Readers:
        access = options.allowed_local_media_path, options.allowed_media_domains
        images = ImageReader(options.max_image_bytes, options.max_image_pixels, *access)
        video_limits = options.max_video_frames, options.max_video_pixels, options.max_video_seconds
        return cls(
            images,
            VideoReader(FileReader("video", options.max_video_bytes, *access), images, *video_limits),
            AudioReader(FileReader("audio", options.max_audio_bytes, *access), options.max_audio_seconds),
        )
