"""Video and audio files, opened by PyAV so that it reads nothing but the bytes that it is given."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rollout.common.modalities import Modality

# FFmpeg's other demuxers include playlists and scripts, which name further files and URLs.
_DEMUXERS = {"video": "mov,matroska,avi,ogg,gif", "audio": "wav,flac,mp3,aac,ogg,mov,matroska"}
_NAMES = {"video": "an MP4, MOV, WebM, MKV, AVI, Ogg or GIF", "audio": "a WAV, FLAC, MP3, AAC, Ogg, MP4 or WebM"}


def import_av(purpose: str) -> Any:
    try:
        import av
    except ImportError:
        raise ValueError(f"{purpose} needs PyAV: pip install av") from None
    return av


@contextmanager
def open_stream(kind: Modality, data: bytes, max_pixels: int) -> Iterator[Any]:
    """The file's main stream of this kind. FFmpeg decodes a few frames as it opens one, so it gets the limit too."""
    av = import_av(f"decoding {kind}")
    limit = {"max_pixels": str(min(max_pixels, (1 << 31) - 1))}
    options = {"format_whitelist": _DEMUXERS[kind], "protocol_whitelist": "none", **limit}
    # Until it dropped the argument, PyAV refused a file with a tag that is not UTF-8.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        container = av.open(io.BytesIO(data), "r", options=options, **lenient)
    except (av.FFmpegError, OSError, ValueError):
        raise ValueError(f"the {kind} is damaged, or not {_NAMES[kind]} file: it begins with {data[:16]!r}") from None
    with container:
        stream = container.streams.best(kind)
        if stream is None or stream.codec_context is None:
            raise ValueError(f"the file has no {kind} stream that can be decoded")
        stream.codec_context.options = limit
        try:
            yield stream
        except (av.FFmpegError, OSError) as error:
            raise ValueError(f"the {kind} cannot be decoded: {error.strerror}") from None
