"""What users call a video, as the frames that the model's processor samples from it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rollout.common import checks
from rollout.text.media.arrays import is_array, is_packed, to_numpy, unpack_array
from rollout.text.media.containers import open_stream
from rollout.text.media.files import FileReader, is_file
from rollout.text.media.images import ImageReader
from rollout.text.media.sources import Source
from rollout.text.plain import holds_objects, length, without_none

if TYPE_CHECKING:
    from transformers.video_utils import VideoMetadata

_METADATA = ("fps", "total_num_frames", "frames_indices", "duration", "width", "height", "video_backend")
_MAX_FPS = 10_000
_MAX_INDEX = 1 << 24
_DECODED_PER_KEPT = 256  # the frames between the sampled ones are decoded too: so many times `max_pixels` in all


@dataclass(frozen=True)
class VideoReader:
    files: FileReader
    images: ImageReader  # of single frames
    max_frames: int  # after sampling
    max_pixels: int  # of those frames together
    max_seconds: float

    def read(self, source: Source, processor: Any) -> tuple[NDArray[Any], VideoMetadata]:
        """The sampled frames, with the metadata that says when each is shown. `processor` is the video processor."""
        data, options = source.data, dict(source.options)
        if is_file(data):
            if "video_metadata" in options:
                raise ValueError("video_metadata describes frames that are already decoded, and a file has its own")
            return self._decode(self.files.read(data), processor, options)
        frames = self._frames(data)
        metadata = _read_metadata(options, len(frames))
        if metadata.frames_indices is not None:
            indices: Sequence[int] = range(len(frames))
            self._check_count(len(frames))
        else:
            indices = self._sample(metadata, processor, options)
        if metadata.fps:
            self._check_seconds(max(metadata.total_num_frames, *metadata.frames_indices) / metadata.fps)
        return self._stack(frames, indices), metadata

    def _frames(self, data: Any) -> Any:
        """An array of four axes, or a list of images that are yet to be read."""
        if is_packed(data):
            data = unpack_array(data, self.files)
        if holds_objects(data):
            checks.integer("the number of a video's frames", length(data), 1, _MAX_INDEX)
            return list(data)
        if not is_array(data):
            raise ValueError(f"a video must be a path, a URL, bytes, base64, or its frames, not {data!r:.80}")
        if data.ndim != 4 or not len(data):
            raise ValueError(f"a video's array must have frames of three axes, but its shape is {tuple(data.shape)}")
        return data

    def _stack(self, frames: Any, indices: Sequence[int]) -> NDArray[Any]:
        kept: list[NDArray[Any]] = []
        for index in indices:
            frame = frames[index]
            frame = to_numpy("a video's pixels", frame) if is_array(frame) else np.asarray(self.images.read(frame))
            if frame.ndim != 3 or 3 not in frame.shape[::2]:
                raise ValueError(f"a frame must be [height, width, 3] or [3, height, width], not {list(frame.shape)}")
            if kept and frame.shape != kept[0].shape:
                raise ValueError(f"the video's frames have different shapes: {kept[0].shape} and {frame.shape}")
            height, width = frame.shape[:2] if frame.shape[2] == 3 else frame.shape[1:]
            self._check_pixels(len(indices), width, height)
            kept.append(frame)
        return np.stack(kept)

    def _decode(self, data: bytes, processor: Any, options: dict[str, Any]) -> tuple[NDArray[Any], VideoMetadata]:
        with open_stream("video", data, self.images.max_pixels) as stream:
            metadata = self._scan(stream)
        indices = np.array(self._sample(metadata, processor, options))
        self._check_pixels(len(indices), metadata.width, metadata.height)
        wanted, decoded = set(indices.tolist()), 0
        with open_stream("video", data, self.images.max_pixels) as stream:
            frames = None
            for index, frame in enumerate(stream.container.decode(stream)):
                decoded += frame.width * frame.height  # a stream may change its size after the header
                self._check_work(decoded)
                if index in wanted:
                    pixels = frame.to_ndarray(format="rgb24", width=metadata.width, height=metadata.height)
                    if frames is None:
                        turns = round(frame.rotation / 90)  # a phone stores an upright video on its side
                        frames = np.empty((len(indices), *np.rot90(pixels, turns).shape), np.uint8)
                    frames[indices == index] = np.rot90(pixels, turns)
                    wanted.remove(index)
                    if not wanted:
                        return frames, metadata
        raise ValueError(f"the video is damaged: frame {min(wanted)} of {metadata.total_num_frames} cannot be decoded")

    def _scan(self, stream: Any) -> VideoMetadata:
        """From the packets, without decoding them: a header may lack the number of frames, or be wrong about it."""
        width, height = stream.codec_context.width, stream.codec_context.height
        if not width or not height:
            raise ValueError(f"the video is damaged, or its frames exceed max_image_pixels={self.images.max_pixels}")
        self._check_pixels(1, width, height)
        count, begin, end = 0, np.inf, -np.inf
        for packet in stream.container.demux(stream):
            if packet.size and not packet.is_discard:
                count += 1
                self._check_work(count * width * height)
                time = packet.dts if packet.pts is None else packet.pts
                if time is not None:
                    begin, end = min(begin, time), max(end, time + (packet.duration or 0))
        seconds = float(end * stream.time_base) - float(begin * stream.time_base) if begin < end else 0
        if not count or not (seconds or stream.guessed_rate):
            raise ValueError("the video has no frames, or no frame rate")
        seconds = seconds or float(count / stream.guessed_rate)
        self._check_seconds(seconds)
        return _video_metadata(count, count / seconds, width=width, height=height, duration=seconds)

    def _sample(self, metadata: VideoMetadata, processor: Any, options: dict[str, Any]) -> list[int]:
        """Those that the processor would take. They go into the metadata too."""
        rate = {name: options.get(name) for name in ("fps", "num_frames")}
        chosen = without_none(rate)
        samples = checks.flag(
            "do_sample_frames", options.get("do_sample_frames", bool(chosen or processor.do_sample_frames))
        )
        if len(chosen) + (not samples) > 1:
            raise ValueError("a video takes only one of fps, num_frames and do_sample_frames=False")
        if "fps" in chosen:
            checks.number("a video's fps", chosen["fps"], 0, _MAX_FPS, above=True)
            if metadata.fps is None:
                raise ValueError("fps is the rate to sample at; give the frames' own as video_metadata={'fps': ...}")
        if "num_frames" in chosen:
            self._check_count(checks.integer("a video's num_frames", chosen["num_frames"], 1))
        if chosen:  # the processor's own setting of the other one would win
            processor = copy.copy(processor)
            processor.fps, processor.num_frames = rate["fps"], rate["num_frames"]
        indices: Any = range(metadata.total_num_frames)
        if samples:
            try:
                indices = processor.sample_frames(metadata=metadata, fps=processor.fps, num_frames=processor.num_frames)
            except Exception as error:
                raise ValueError(f"the model's processor cannot sample the video's frames: {error}") from error
        if not len(indices) or int(indices[-1]) >= metadata.total_num_frames:
            raise ValueError(f"the video's {metadata.total_num_frames} frames are too few to sample at that rate")
        self._check_count(len(indices))
        metadata.frames_indices = [*map(int, indices)]
        return list(metadata.frames_indices)

    def _check_count(self, frames: int) -> None:
        if frames > self.max_frames:
            raise ValueError(
                f"the video has {frames} sampled frames, but max_video_frames is {self.max_frames}: "
                "give it a lower fps or num_frames"
            )

    def _check_pixels(self, frames: int, width: int, height: int) -> None:
        if width * height > self.images.max_pixels:
            raise ValueError(f"a frame has {width}x{height} pixels, but max_image_pixels is {self.images.max_pixels}")
        if frames * width * height > self.max_pixels:
            raise ValueError(
                f"the video has {frames} sampled frames of {width}x{height}, but max_video_pixels is {self.max_pixels}"
            )

    def _check_work(self, pixels: int) -> None:
        if pixels > _DECODED_PER_KEPT * self.max_pixels:
            raise ValueError(f"the whole video has more than {_DECODED_PER_KEPT} times max_video_pixels to decode")

    def _check_seconds(self, seconds: float) -> None:
        if seconds > self.max_seconds:
            raise ValueError(f"the video lasts {seconds:g} seconds, but max_video_seconds is {self.max_seconds:g}")


def _video_metadata(total_num_frames: float, fps: float | None, **others: Any) -> VideoMetadata:
    from transformers.video_utils import VideoMetadata  # which imports torchvision, for seconds

    return VideoMetadata(total_num_frames=total_num_frames, fps=fps, **others)


def _read_metadata(options: dict[str, Any], count: int) -> VideoMetadata:
    """Of `count` decoded frames. With `frames_indices`, they have been sampled already."""
    given = without_none(checks.mapping("video_metadata", options.get("video_metadata", {})))
    if "do_sample_frames" in given:  # where vLLM has it
        options.setdefault("do_sample_frames", given.pop("do_sample_frames"))
    checks.known("key of video_metadata", given, _METADATA)
    fps = checks.number("the fps in video_metadata", given["fps"], 0, _MAX_FPS, above=True) if "fps" in given else None
    if "frames_indices" not in given:
        if given.get("total_num_frames", count) != count:
            raise ValueError(f"the video has {count} frames, not total_num_frames: say which in frames_indices")
        return _video_metadata(count, fps)
    if options.keys() & {"fps", "num_frames"} or options.get("do_sample_frames", False) is not False:
        raise ValueError("frames that have frames_indices are sampled already, and cannot be sampled again")
    total = checks.number("total_num_frames, beside frames_indices,", given.get("total_num_frames"), 1, _MAX_INDEX)
    indices = checks.listing("frames_indices", given["frames_indices"], count)
    indices = [checks.number("each of frames_indices", index, 0, _MAX_INDEX) for index in indices]
    return _video_metadata(total, fps, frames_indices=indices)
