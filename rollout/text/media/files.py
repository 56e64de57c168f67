"""The bytes of a file that is given as such, in base64, by its path or by its URL."""

from __future__ import annotations

import base64
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rollout.common.modalities import Modality
from rollout.text.media import fetch

# How PNG, JPEG, RIFF, GIF, BMP, MP4, Matroska, Ogg, FLAC and MP3 begin in base64, whose alphabet also fits many paths.
_BASE64 = re.compile(r"\s*(iVBORw|/9j/|UklGR|R0lGOD|Qk[0-3]|AAAA.GZ0eX|GkXfo|T2dnUw|ZkxhQ|SUQz)[A-Za-z0-9+/=\s]*")
_LONGEST_PATH = 4096


@dataclass(frozen=True)
class FileReader:
    kind: Modality
    max_bytes: int
    folder: str | None  # files are read only beneath it
    domains: tuple[str, ...]  # URLs are fetched only from these: "host" for any of its ports, or "host:port"

    def read(self, source: str | bytes | bytearray | os.PathLike[str]) -> bytes:
        kind = self.kind
        if isinstance(source, bytes | bytearray):
            fetch.check_size(kind, len(source), self.max_bytes)
            return bytes(source)
        if isinstance(source, os.PathLike):
            return self._file(os.fsdecode(source))
        if is_url(source):
            return fetch.download(kind, source, self.domains, self.max_bytes)
        path = file_of(kind, source)
        if path is not None:
            guess = f"is neither a URL nor {kind} data in base64, and as a file it " if path == source else ""
            return self._file(path, guess)
        if source[:5].lower() != "data:":
            return self.from_base64(source)
        header, _, text = source.partition(",")
        if not header.lower().endswith(";base64"):
            raise ValueError(f"the {kind}'s data URL must begin like 'data:{kind}/...;base64,', not {source[:40]!r}")
        return self.from_base64(text)

    def from_base64(self, text: str) -> bytes:
        text = text.translate(dict.fromkeys(b" \t\r\n")).rstrip("=")
        fetch.check_size(self.kind, len(text) * 3 // 4, self.max_bytes)
        try:
            return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
        except ValueError as error:
            raise ValueError(f"the {self.kind} is not valid base64: {error}") from None

    def _file(self, path: str, guess: str = "") -> bytes:
        try:
            return fetch.read_file(self.kind, fetch.resolve_within(self.folder, path), self.max_bytes)
        except ValueError as error:
            raise ValueError(f"the {self.kind} {path!r:.200} {guess}cannot be read: {error}") from None


def is_file(value: Any) -> bool:
    """Whether it has one of the forms that a `FileReader` takes."""
    return isinstance(value, bytes | bytearray | os.PathLike) or (isinstance(value, str) and bool(value))


def is_url(source: str) -> bool:
    return re.match(r"(?i)https?://", source) is not None


def file_of(kind: Modality, source: str) -> str | None:
    """The path that a string other than a host's URL names. None if it holds the file itself."""
    if source[:5].lower() == "data:":
        return None
    local = re.match(r"(?i)file:(//localhost|//)?(?=/(?!/))", source)
    if local:
        return unquote(source[local.end() :])
    if re.match(r"[\w+.-]{1,20}://", source):
        raise ValueError(f"the {kind}'s URL must begin with http://, https://, file:/// or data:, not {source:.40}")
    return None if len(source) > _LONGEST_PATH or _BASE64.fullmatch(source) else source


def own_file(kind: Modality, source: bytes | bytearray | os.PathLike[str]) -> bytes:
    """A client's file, which no option of the engine's restricts."""
    if not isinstance(source, os.PathLike):
        return bytes(source)
    try:
        return fetch.read_file(kind, Path(source), None)
    except ValueError as error:
        raise ValueError(f"the {kind} {os.fspath(source)!r:.200} cannot be read: {error}") from None


def data_url(data: bytes, media_type: str = "application/octet-stream") -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
