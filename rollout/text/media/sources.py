"""The ways to spell one image, video or audio clip, and a list of them. Nothing is read or decoded here."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollout.common import checks
from rollout.common.limits import MAX_SAMPLES
from rollout.common.modalities import MEDIA_ARGUMENTS, PLURALS, Modality
from rollout.text.media.arrays import is_array, is_packed
from rollout.text.plain import Copier, fields, holds_objects, is_null, is_record, length

MAX_MEDIA = 4096  # of one kind in one prompt

# The keys that may hold the thing itself.
DATA_KEYS: dict[Modality, tuple[str, ...]] = {
    "image": ("image_url", "image", "url", "path", "base64"),
    "video": ("video_url", "video", "url", "path", "base64"),
    "audio": ("audio_url", "input_audio", "audio", "url", "path", "base64", "data", "array"),
}
# The keywords of transformers' processors that may stand beside it.
OPTIONS: dict[Modality, tuple[str, ...]] = {
    "image": (),
    "video": ("fps", "num_frames", "do_sample_frames", "video_metadata"),
    "audio": ("sampling_rate",),
}
_MAX_NESTING = 4

Media = dict[Modality, list[Any]]  # the sources of each kind that a prompt has, in order


class Source(NamedTuple):
    kind: Modality
    data: Any  # a file in any form, a PIL image, frames or a waveform
    options: dict[str, Any]

    def plain(self) -> Any:
        """A form that `read_source` takes, and that cannot be mistaken for a list of several."""
        return {self.kind: self.data, **self.options} if self.options or holds_objects(self.data) else self.data


def read_source(kind: Modality, given: Any) -> Source:
    """Out of the dicts and pairs in which OpenAI's clients, `datasets` and trainers put it."""
    if kind == "image":
        return Source(kind, image_source(given), {})
    options: dict[str, Any] = {}
    for _ in range(_MAX_NESTING):
        if _is_pair(kind, given):
            given = {kind: given[0], "video_metadata" if kind == "video" else "sampling_rate": given[1]}
        elif kind == "audio" and hasattr(given, "get_all_samples"):  # torchcodec's decoder, which `datasets` gives
            samples = given.get_all_samples()
            given = {kind: samples.data, "sampling_rate": samples.sample_rate}
        else:
            given = getattr(given, "_hf_encoded", given)  # the file behind a video decoder of `datasets`
        if not isinstance(given, Mapping) or is_packed(given):
            return Source(kind, given, Copier(f"the {kind}'s options").copy(options))
        given = _unwrap(kind, given, options)
    raise ValueError(f"the {kind} is nested in more than {_MAX_NESTING - 1} dicts")


def _unwrap(kind: Modality, record: Mapping[Any, Any], options: dict[str, Any]) -> Any:
    present = {key: value for key, value in record.items() if not is_null(value)}
    keys = [key for key in ("bytes", *DATA_KEYS[kind]) if key in present]
    if keys == ["bytes", "path"] or keys == ["path", "array"]:  # `datasets` keeps the name of the file that it has read
        keys.remove("path")
        del present["path"]
    if len(keys) != 1:
        names = reprlib.repr(list(present))
        raise ValueError(f"a dict must hold one {kind}, under {kind!r}, 'url' or 'path', but has the keys {names}")
    # OpenAI's `format` names what the file's first bytes tell.
    check_options(kind, present, (*keys, *OPTIONS[kind], *(["format"] if keys == ["data"] else [])))
    for name in present.keys() & OPTIONS[kind]:
        if name in options:
            raise ValueError(f"the {kind} has its {name} twice")
        options[name] = present[name]
    data = present[keys[0]]
    is_bare = keys[0] in ("base64", "data") and isinstance(data, str) and data[:5].lower() != "data:"
    return f"data:;base64,{data}" if is_bare else data


def _is_pair(kind: Modality, value: Any) -> bool:
    """(frames, metadata) or (waveform, sampling rate), as vLLM and qwen-vl-utils have them."""
    if not (isinstance(value, tuple) and len(value) == 2 and checks.is_listing(value[0])):
        return False
    if kind == "audio":
        return isinstance(value[1], numbers.Real)
    return kind == "video" and is_record(value[1]) and not fields(value[1]).keys() & {"bytes", *DATA_KEYS[kind]}


def image_source(source: Any) -> Any:
    if not isinstance(source, Mapping):
        return source
    present = {key: value for key, value in source.items() if not is_null(value)}
    if "bytes" in source and present and present.keys() <= {"bytes", "path"}:
        return present.get("bytes", present.get("path"))
    if source.get("url") is None:
        keys = reprlib.repr(list(source))
        raise ValueError(f"an image that is a dict needs a 'url', or 'bytes' and 'path', but has the keys {keys}")
    check_options("image", source, ("url",))
    return source["url"]


def check_options(kind: Modality, values: Mapping[Any, Any], used: Sequence[str]) -> None:
    for key, value in values.items():
        if key not in used and value is not None and not (key == "detail" and value in ("auto", "high")):
            raise ValueError(f"the {kind} option {key!s:.40}={value!r:.40} is not supported")


def is_media_list(kind: Modality, value: Any) -> bool:
    """Whether it holds several. An array of numbers is one, and so is a list of frames or of samples."""
    if not holds_objects(value) or _is_pair(kind, value):
        return False
    first = next(iter(value), None)
    if kind == "video" and (hasattr(first, "getpixel") or (is_array(first) and first.ndim == 3)):  # type: ignore[union-attr]
        return False
    if kind == "audio" and isinstance(first, numbers.Real) and not is_null(first) and not isinstance(first, bool):
        return False
    if length(value) > MAX_SAMPLES:
        raise ValueError(f"{MEDIA_ARGUMENTS[kind]} has {length(value)} entries, and the limit is {MAX_SAMPLES}")
    return True


def media_list(kind: Modality, given: Any) -> list[Any]:
    """Those of one prompt, from one, a list of them, or a null."""
    if not is_media_list(kind, given):
        return [] if is_null(given) else [given]
    if len(given) > MAX_MEDIA:
        raise ValueError(f"it has {len(given)} {PLURALS[kind]}, and the limit is {MAX_MEDIA}")
    return list(given)


def by_prompt(media: Mapping[Modality, Any], count: int, *, shared: bool = False) -> list[dict[Modality, Any]]:
    """Each prompt's entries of a call's lists. With `shared`, what is no list of several is every prompt's."""
    columns = {}
    for kind, given in media.items():
        name = MEDIA_ARGUMENTS[kind]
        if shared and not is_media_list(kind, given):
            columns[kind] = [given] * count
        elif kind != "image" and checks.is_listing(given) and not is_media_list(kind, given):
            raise ValueError(f"{name} must be a list with an entry for each prompt; wrap a single one in []")
        else:
            columns[kind] = checks.listing(name, given, count)
    return [{kind: column[index] for kind, column in columns.items()} for index in range(count)]
