"""The output of `rollout generate`, which is also all that a run needs in order to go on where another stopped."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from rollout.cli.prompts import Job
from rollout.common.jsonl import encode_line

_OPENING = b'{"rollout_id": "'  # tells a torn line of ours from the last line of somebody else's file
# Settings that earlier releases did not record. They are compared with the lines that have them.
_OPTIONAL = ("tokenizer", "deterministic", "fp32_head")


class _Place(NamedTuple):
    offset: int
    line: int  # of the input, when this was written
    images: str | None  # the digest of its images, videos and audio


class Output:
    """Lines are appended as they finish. Nothing is written before `begin`, so a refused file stays as it was."""

    def __init__(self, path: Path, file: BinaryIO, jobs: Sequence[Job]) -> None:
        self.path, self._file = path, file
        self._jobs = {job.id: job for job in jobs}
        self._places: dict[str, _Place] = {}
        self._settings: dict[str, Any] | None = None
        self._stamps: dict[str, str] = {}  # digests of images, for lines that have none yet
        self.written_at = os.fstat(file.fileno()).st_mtime

    def __contains__(self, job: Job) -> bool:
        return job.id in self._places

    def read(self) -> None:
        """Find the finished lines. Failed ones are left out, to be run again."""
        self._file.seek(0)
        end = 0
        for number, raw in enumerate(self._file, 1):
            offset, end = end, end + len(raw)
            try:
                record = json.loads(raw)
            except (ValueError, RecursionError):
                # A machine that loses power can leave zeros where the last write was to go.
                torn = not raw.endswith(b"\n") and _OPENING.startswith(raw.rstrip(b"\0")[: len(_OPENING)])
                if torn or raw.isspace():
                    continue
                record = None
            if not _is_ours(record):
                raise self.refusal(f"has a line that rollout generate did not write (line {number})")
            if "error" in record:
                continue
            job = self._jobs.get(record["rollout_id"])
            if job is None:
                raise self.refusal(f"came from other input: its line {number} answers no line of this one")
            if job in self:
                raise self.refusal(f"answers line {job.line} of the input twice")
            self.check_settings(record["settings"])
            self._settings = {**(self._settings or {}), **record["settings"]}
            self._places[job.id] = _Place(offset, record["line"], record.get("images"))

    def images(self, job: Job) -> str | None:
        """The digest of those that a finished line was shown."""
        return self._places[job.id].images

    def stamp(self, job: Job, images: str) -> None:
        self._stamps[job.id] = images

    def forget(self, job: Job) -> None:
        del self._places[job.id]

    def check_settings(self, settings: Mapping[str, Any], *, unknown: Sequence[str] = ()) -> None:
        """Refuse to mix these with other settings. The `unknown` ones have to wait for the model."""
        theirs = settings if self._settings is None else self._settings
        for name in sorted({*theirs, *settings} - {*unknown}):
            if name in _OPTIONAL and (name not in theirs or name not in settings):
                continue
            if theirs.get(name) != settings.get(name):
                if name in ("model", "tokenizer"):
                    raise self.refusal("came from another model (weights, dtype, configuration or tokenizer)")
                old, new = (json.dumps(side[name]) if name in side else "not set" for side in (theirs, settings))
                raise self.refusal(f"came from other settings: {name} was {old:.80}, and is now {new:.80}")

    def begin(self, settings: dict[str, Any]) -> None:
        """With settings that have been checked."""
        self._settings = settings
        if self._file.seek(0, os.SEEK_END):
            self.rewrite()

    def append(self, job: Job, result: Mapping[str, Any]) -> None:
        record = {"rollout_id": job.id, "line": job.line, "input": job.input, **result, "settings": self._settings}
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(encode_line(record))
        self._file.flush()
        self._places[job.id] = _Place(offset, job.line, result.get("images"))

    def rewrite(self) -> None:
        """Put the known lines in the input's order. The file is replaced whole or not at all."""
        target = self.path.resolve()  # a link stays a link
        draft = target.with_name(f".{target.name}.rewrite")
        file, places = draft.open("w+b"), {}
        try:
            fcntl.flock(file, fcntl.LOCK_EX)  # before it has the name under which other runs look for it
            for job in filter(self.__contains__, self._jobs.values()):
                places[job.id] = _Place(file.tell(), job.line, self._stamps.get(job.id, self.images(job)))
                file.write(self._updated_line(job))
            file.flush()
            os.fsync(file.fileno())
            shutil.copymode(target, draft)
            draft.replace(target)
            self._file, self._places, file = file, places, self._file
        finally:
            draft.unlink(missing_ok=True)
            file.close()

    def _updated_line(self, job: Job) -> bytes:
        """It is parsed only if it must change."""
        place = self._places[job.id]
        self._file.seek(place.offset)
        raw = self._file.readline()
        if place.line != job.line or not (raw.startswith(_OPENING) and raw.endswith(b"}\n")):
            raw = encode_line({**json.loads(raw), "line": job.line})
        if job.id in self._stamps:
            raw = encode_line({**json.loads(raw), "images": self._stamps[job.id]})
        return raw

    def close(self) -> None:
        self._file.close()

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"{self.path} {problem}. It is unchanged: name another --output, or remove it to start over")


@contextmanager
def open_output(path: Path, source: Path, jobs: Sequence[Job]) -> Iterator[Output]:
    existed = path.exists()
    if existed and not path.is_file():
        raise ValueError(f"{path} is not a regular file, which the output must be")
    if existed and path.samefile(source):
        raise ValueError(f"{path} is the input itself: name another --output")
    if not os.access(folder := path.resolve().parent, os.W_OK):  # the rewrite would find out only at the end
        raise ValueError(f"cannot write {path}: the folder {folder} is {'read-only' if folder.exists() else 'missing'}")
    output = Output(path, _lock(path), jobs)
    try:
        output.read()
        yield output
    finally:
        if not existed and path.exists() and not path.stat().st_size:
            path.resolve().unlink()
        output.close()


def _lock(path: Path) -> BinaryIO:
    """The lock is on the file itself, so it holds under any of its names, and ends with the process."""
    while True:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ValueError(f"another run is writing {path}") from None
        if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return file
        file.close()  # another run replaced it just now


def _is_ours(record: Any) -> bool:
    kinds = {"rollout_id": str, "line": int, "settings": dict}
    if not isinstance(record, dict) or not all(isinstance(record.get(key), kind) for key, kind in kinds.items()):
        return False
    return ("samples" in record) != ("error" in record)
