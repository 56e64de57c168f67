"""From placeholders and media to tokens and the towers' inputs, by transformers' processor."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rollout.common.lazy import lazy
from rollout.common.modalities import MEDIA_ARGUMENTS, PLURALS, Modality
from rollout.common.request import Images, Ints, Picture
from rollout.errors import StateError
from rollout.models.spec import ModelSpec
from rollout.text.forks import Guarded, PerProcess
from rollout.text.media.mrope import mrope_positions
from rollout.text.media.placeholders import Expansion, apply_splices, find_splices, join_seams
from rollout.text.media.readers import Readers
from rollout.text.media.sources import Source

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class Processed(NamedTuple):
    key: bytes
    inputs: dict[str, Any]
    expansion: Expansion


class LazyProcessor:
    """Loaded at its first use, so that text needs none of the libraries for media."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load = load
        self._loaders: list[int] = []  # the process of each thread that is loading it

    @lazy
    def _guarded(self) -> PerProcess:
        if any(pid != os.getpid() for pid in self._loaders):  # its imports would wait for that thread without end
            raise StateError("this process was forked while the model's processor was loading: fork it again")
        try:
            self._loaders.append(os.getpid())
            return PerProcess(self._load())
        except Exception as error:
            raise ValueError(f"media need the model's processor, which cannot be loaded: {error}") from error
        finally:
            del self._loaders[-1:]

    def get(self) -> Guarded:
        """With the lock of its tokenizer."""
        return self._guarded.get()


class Vision:
    def __init__(self, spec: ModelSpec, load_processor: Callable[[bool], Any], readers: Readers) -> None:
        """`load_processor` is told whether the image processor alone will do."""
        self._config, self._modalities, self._readers = spec.config, spec.modalities, readers
        tokens = {kind: getattr(spec.config, f"{kind}_token_id", None) for kind in MEDIA_ARGUMENTS}
        self._tokens: dict[Modality, int] = {kind: token for kind, token in tokens.items() if token is not None}
        self._mrope = spec.decoder is not None and spec.decoder.rope_axes is not None
        self._left_out = () if spec.decoder is None else _TEXT_INPUTS  # the generic path runs the whole model on them
        self._processor = LazyProcessor(lambda: load_processor(False))
        # With M-RoPE an image's tokens follow from its grid, so images work without a tokenizer.
        self._image_processor = LazyProcessor(lambda: load_processor(True))

    def process(self, source: Source) -> Processed:
        return {"image": self._image, "video": self._video, "audio": self._audio}[source.kind](source)

    def _image(self, source: Source) -> Processed:
        image = self._readers.image.read(source.data)
        what = f"a {image.width} x {image.height} image"
        processor = (self._image_processor if self._mrope else self._processor).get().value
        image_processor = getattr(processor, "image_processor", processor)
        if self._mrope:
            inputs = _call(image_processor, what, images=[image])
            count = int(inputs["image_grid_thw"].prod()) // self._config.vision_config.spatial_merge_size**2
            token = self._tokens["image"]
            expansion = Expansion(np.full(count, token, np.int32), slice(0, count), token, None)
        else:
            inputs, expansion = self._expand("image", what, images=[image])
        # The processor may be the trainer's, which can change its settings between two calls.
        settings = f"{image_processor!r} {image.size} {len(expansion.ids)} "
        return Processed(hashlib.sha256(settings.encode() + image.tobytes()).digest(), inputs, expansion)

    def _video(self, source: Source) -> Processed:
        frames, metadata = self._readers.video.read(source, self._part("video", "video_processor"))
        what = f"a video of the shape {list(frames.shape)}"
        inputs, expansion = self._expand(
            "video", what, videos=[frames], video_metadata=[metadata], do_sample_frames=False
        )
        return Processed(_digest(inputs), inputs, expansion)

    def _audio(self, source: Source) -> Processed:
        rate = self._part("audio", "feature_extractor").sampling_rate
        waveform = self._readers.audio.read(source, rate)
        processor, seconds = self._processor.get().value, len(waveform) / rate
        longest = processor.audio_seq_length * processor.audio_ms_per_token / 1000
        if seconds > longest:  # the longest that it was trained on
            raise ValueError(f"the audio lasts {seconds:g} seconds, and the model takes {longest:g}: give it in pieces")
        # The processor would also cut it to any `max_length` that its tokenizer was saved with.
        inputs, expansion = self._expand("audio", f"{seconds:g} seconds of audio", audio=[waveform], truncation=False)
        return Processed(_digest(inputs), inputs, expansion)

    def _part(self, kind: Modality, name: str) -> Any:
        part = getattr(self._processor.get().value, name, None)
        if part is None:
            raise ValueError(f"{PLURALS[kind]} need the model's processor, and the engine's has no {name}")
        return part

    def _expand(self, kind: Modality, what: str, **media: Any) -> tuple[dict[str, Any], Expansion]:
        """The processor's result for a prompt that is only the placeholder."""
        special, token = self._special_ids, self._tokens[kind]
        # Releases of transformers differ in which token Gemma 3's processor calls its `image_token`.
        attribute = "boi_token" if self._config.model_type == "gemma3" else f"{kind}_token"
        # Processors differ, also between releases, in whether they keep the two tokens around a video's placeholder.
        start, end = (getattr(self._config, f"vision_{side}_token_id", None) for side in ("start", "end"))
        wrapper = (start, end) if kind == "video" and start is not None and end is not None else None
        lock, processor = self._processor.get()
        with lock:
            text = str(getattr(processor, attribute))
            before, after = processor.tokenizer.convert_ids_to_tokens(list(wrapper)) if wrapper else ("", "")
            inputs = _call(processor, what, text=before + text + after, add_special_tokens=False, **media)
            placeholder = processor.tokenizer.convert_tokens_to_ids(text)
        ids = inputs["input_ids"][0].numpy().astype(np.int32)
        if token not in ids:
            raise ValueError(f"the model's processor makes no {kind} token (id {token}) of {what}")
        if (ids[0], ids[-1]) == wrapper:
            ids, wrapper = ids[1:-1], None
        fixed = np.flatnonzero(np.isin(ids, special) | (ids == placeholder))
        expansion = Expansion(ids, slice(int(fixed[0]), int(fixed[-1]) + 1), placeholder, wrapper)
        return {name: value for name, value in inputs.items() if name not in self._left_out}, expansion

    @lazy
    def _special_ids(self) -> Ints:
        lock, processor = self._processor.get()
        with lock:
            added = processor.tokenizer.added_tokens_decoder
        return np.array([*self._tokens.values(), *(index for index, token in added.items() if token.special)], np.int32)

    def place(self, ids: Ints, media: Mapping[Modality, Sequence[Processed]]) -> tuple[Ints, Images | None]:
        """Each has one placeholder in `ids`, or is already spelt out as the processor would."""
        splices = []
        for kind, token in self._tokens.items():
            expansions = [each.expansion for each in media.get(kind, ())]
            if expansions or token in ids:
                if kind not in self._modalities:
                    raise ValueError(f"it holds the model's {kind} token, and this engine reads no {PLURALS[kind]}")
                splices += find_splices(ids, kind, token, expansions, apart=self._mrope)
        if not any(media.values()):
            return ids, None
        ids, seams = apply_splices(ids, splices)
        if seams:
            special = self._special_ids
            lock, processor = self._processor.get()
            with lock:
                ids = join_seams(ids, seams, special, processor.tokenizer)
        pictures = sorted(self._pictures(ids, media), key=lambda picture: picture.places[0])
        return ids, Images(pictures, *mrope_positions(self._config, pictures)) if self._mrope else Images(pictures)

    def _pictures(self, ids: Ints, media: Mapping[Modality, Sequence[Processed]]) -> list[Picture]:
        pictures = []
        for kind, processed in media.items():
            token = self._tokens[kind]
            ends = np.cumsum([np.count_nonzero(each.expansion.ids == token) for each in processed])
            places = np.split(np.flatnonzero(ids == token).astype(np.int32), ends[:-1])
            pictures += [Picture(each.key, each.inputs, own, kind) for each, own in zip(processed, places, strict=True)]
        return pictures


def _call(processor: Any, what: str, **arguments: Any) -> dict[str, Any]:
    """The tensors of its result."""
    try:
        result = processor(**arguments, return_tensors="pt")
    except Exception as error:
        raise ValueError(f"the model's processor refuses {what}: {error}") from error
    tensors = {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
    return tensors | {
        name: value.bool() for name, value in tensors.items() if name.endswith("mask")
    }  # not 8 bytes each


def _digest(inputs: Mapping[str, torch.Tensor]) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in sorted(inputs.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.digest()
