"""What users call an audio clip, as a mono waveform at the sampling rate of the model's processor."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout.common import checks
from rollout.text.media.arrays import is_packed, to_numpy, unpack_array
from rollout.text.media.containers import import_av, open_stream
from rollout.text.media.files import FileReader, is_file
from rollout.text.media.sources import Source
from rollout.text.plain import length

_RATES = 1000, 768_000  # FFmpeg's resampler needs memory in proportion to the ratio of two
_MAX_CHANNELS = 8
_MAX_COVER_PIXELS = 1 << 24  # of the picture that a music file may hold


@dataclass(frozen=True)
class AudioReader:
    files: FileReader
    max_seconds: float

    def read(self, source: Source, rate: int) -> NDArray[np.float32]:
        data, own_rate = source.data, source.options.get("sampling_rate")
        if is_file(data):
            if own_rate is not None:
                raise ValueError("sampling_rate describes a waveform, and an audio file has its own")
            with open_stream("audio", self.files.read(data), _MAX_COVER_PIXELS) as stream:
                return self._resample(stream.container.decode(stream), rate)
        own_rate = rate if own_rate is None else checks.integer("the audio's sampling_rate", own_rate, *_RATES)
        if is_packed(data):
            data = unpack_array(data, self.files)
        if not checks.is_listing(data):
            raise ValueError(f"audio must be a path, a URL, bytes, base64, or a waveform, not {data!r:.80}")
        self._check_seconds(length(data) / own_rate)  # before it is copied; this may also be its channels
        waveform = self._mono(data)
        self._check_seconds(len(waveform) / own_rate)
        if own_rate == rate:
            return waveform
        frame = import_av("resampling audio").AudioFrame.from_ndarray(waveform[None], format="fltp", layout="mono")
        frame.sample_rate = own_rate
        return self._resample([frame], rate)

    def _mono(self, data: Any) -> NDArray[np.float32]:
        samples = to_numpy("the audio's samples", data)
        if not samples.size:
            raise ValueError("the audio has no samples")
        if samples.dtype != np.float32:
            raise ValueError(f"the audio's samples must be floats from -1 to 1, not of type {samples.dtype}")
        if samples.ndim == 1:
            return samples.copy()
        if samples.ndim > 2 or min(samples.shape) > _MAX_CHANNELS:
            raise ValueError(f"a waveform has up to {_MAX_CHANNELS} channels, unlike an array of shape {samples.shape}")
        mono: NDArray[np.float32] = samples.mean(int(np.argmin(samples.shape)))  # libraries differ in the axes' order
        return mono

    def _resample(self, frames: Iterable[Any], rate: int) -> NDArray[np.float32]:
        """By FFmpeg's resampler, as in torchcodec, with which transformers loads audio."""
        resampler = import_av("resampling audio").AudioResampler(format="fltp", layout="mono", rate=rate)
        pieces, seconds = [], 0.0
        for frame in chain(frames, [None]):  # which flushes it
            if frame is not None:
                own_rate = checks.integer("the audio's sampling rate", frame.sample_rate, *_RATES)
                seconds += frame.samples / own_rate
                self._check_seconds(round(seconds, 6))
            pieces += [each.to_ndarray()[0] for each in resampler.resample(frame)]
        if not pieces:
            raise ValueError("the audio has no samples")
        return to_numpy("the audio's samples", np.concatenate(pieces))

    def _check_seconds(self, seconds: float) -> None:
        if seconds > self.max_seconds:
            raise ValueError(f"the audio is longer than the {self.max_seconds:g} seconds that max_audio_seconds allows")
