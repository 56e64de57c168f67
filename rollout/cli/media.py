"""The media of a line of input. A file or a URL can change while the line stays the same."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rollout.cli.output import Output
from rollout.cli.prompts import Job, digest
from rollout.common.modalities import MEDIA_ARGUMENTS, Modality
from rollout.text.chat.messages import is_chat, read_chat, with_media
from rollout.text.media.files import file_of, is_file, is_url
from rollout.text.media.sources import Media, Source, media_list, read_source

if TYPE_CHECKING:
    from rollout.text.media.readers import Readers


class Loaded(NamedTuple):
    """A line with each file as its bytes, so that the digest is of what the model sees."""

    prompt: Any
    beside: Media
    digest: str


def media_sources(job: Job) -> list[Source]:
    in_messages = read_chat(job.prompt)[1] if is_chat(job.prompt) else {}
    return [
        read_source(kind, source)
        for kind, name in MEDIA_ARGUMENTS.items()
        for source in (*in_messages.get(kind, ()), *media_list(kind, job.options.get(name)))
        if source is not None
    ]


def load_media(job: Job, readers: Readers) -> Loaded:
    hashes = []

    def hashed(data: bytes) -> bytes:
        hashes.append(hashlib.sha256(data).hexdigest())
        return data

    def load(kind: Modality, given: Any) -> Any:
        source = read_source(kind, given)
        data = source.data
        if kind == "image":
            data = hashed(readers.image.encoded(data))
        elif is_file(data):
            data = hashed(getattr(readers, kind).files.read(data))
        elif kind == "video" and isinstance(data, list):
            data = [load("image", frame) for frame in data]
        return source._replace(data=data).plain()

    prompt = job.prompt
    if is_chat(prompt):
        messages, media = read_chat(prompt)
        loaded = {kind: [None if each is None else load(kind, each) for each in media[kind]] for kind in media}
        prompt = with_media(messages, loaded)
    given = {kind: media_list(kind, job.options.get(name)) for kind, name in MEDIA_ARGUMENTS.items()}
    beside = {kind: [load(kind, each) for each in own] for kind, own in given.items()}
    return Loaded(prompt, beside, digest(hashes))


def forget_changed_media(jobs: Sequence[Job], output: Output, readers: Readers) -> None:
    changed = 0
    for job in filter(output.__contains__, jobs):
        try:
            sources = media_sources(job)
        except ValueError:  # an earlier release may have answered what this one refuses
            continue
        if not sources:
            continue
        try:
            media = load_media(job, readers).digest
        except ValueError as error:
            raise output.refusal(f"answers line {job.line}, whose media cannot be compared: {error}") from None
        if output.images(job) is None and all(_untouched_since(source, output.written_at) for source in sources):
            output.stamp(job, media)
        elif output.images(job) != media:
            output.forget(job)
            changed += 1
    if changed:
        print(f"The media of {changed} finished lines have changed, so those are run again.", file=sys.stderr)


def _untouched_since(source: Source, time: float) -> bool:
    """By the time of the last change, which unlike that of the last write is also set by a move or a new link."""
    if not isinstance(source.data, str) or is_url(source.data):
        return False
    name = file_of(source.kind, source.data)
    return name is None or max(Path(name).stat().st_ctime, Path(name).lstat().st_ctime) < time
