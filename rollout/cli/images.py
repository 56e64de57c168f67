"""The images of a line of input. A file or a URL can change while the line stays the same."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rollout.cli.output import Output
from rollout.cli.prompts import Job, digest
from rollout.text.chat.messages import is_chat, read_chat, with_images
from rollout.text.images import ImageReader, file_of, image_list, image_source, is_url


class Loaded(NamedTuple):
    """A line with each image as its bytes, so that the digest is of what the model sees."""

    prompt: Any
    image_data: list[bytes]
    digest: str


def image_sources(job: Job) -> list[Any]:
    in_messages = read_chat(job.prompt)[1] if is_chat(job.prompt) else []
    sources = [*in_messages, *image_list(job.options.get("image_data"))]
    return [image_source(source) for source in sources if source is not None]


def load_images(job: Job, reader: ImageReader) -> Loaded:
    prompt, in_messages = job.prompt, []
    if is_chat(prompt):
        messages, sources = read_chat(prompt)
        in_messages = [None if source is None else reader.encoded(source) for source in sources]
        prompt = with_images(messages, in_messages)
    beside = [*map(reader.encoded, image_list(job.options.get("image_data")))]
    hashes = [hashlib.sha256(data).hexdigest() for data in (*in_messages, *beside) if data is not None]
    return Loaded(prompt, beside, digest(hashes))


def forget_changed_images(jobs: Sequence[Job], output: Output, reader: ImageReader) -> None:
    changed = 0
    for job in filter(output.__contains__, jobs):
        try:
            sources = image_sources(job)
        except ValueError:  # an earlier release may have answered what this one refuses
            continue
        if not sources:
            continue
        try:
            images = load_images(job, reader).digest
        except ValueError as error:
            raise output.refusal(f"answers line {job.line}, whose images cannot be compared: {error}") from None
        if output.images(job) is None and all(_untouched_since(source, output.written_at) for source in sources):
            output.stamp(job, images)
        elif output.images(job) != images:
            output.forget(job)
            changed += 1
    if changed:
        print(f"The images of {changed} finished lines have changed, so those are run again.", file=sys.stderr)


def _untouched_since(source: str, time: float) -> bool:
    """By the time of the last change, which unlike that of the last write is also set by a move or a new link."""
    if is_url(source):
        return False
    name = file_of(source)
    return name is None or max(Path(name).stat().st_ctime, Path(name).lstat().st_ctime) < time
