"""What users call an image, as a PIL image. The client imports this too, and pillow is optional."""

from __future__ import annotations

import base64
import io
import os
import re
import reprlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from rollout.common.limits import MAX_SAMPLES
from rollout.common.options import EngineOptions
from rollout.text import fetch
from rollout.text.plain import holds_objects, is_null, length

if TYPE_CHECKING:
    from PIL.Image import Image

_SIGNATURES = {"PNG": rb"\x89PNG", "JPEG": rb"\xff\xd8\xff", "WEBP": rb"RIFF....WEBP", "GIF": rb"GIF8", "BMP": rb"BM"}
# The same beginnings in base64, whose alphabet alone would also fit many paths.
_BASE64 = re.compile(r"\s*(iVBORw|/9j/|UklGR|R0lGOD|Qk[0-3])[A-Za-z0-9+/=\s]*")
_LONGEST_PATH = 4096

MAX_IMAGES = 4096  # of one prompt


@dataclass(frozen=True)
class ImageReader:
    max_bytes: int  # of the encoded file
    max_pixels: int
    folder: str | None  # files are read only beneath it
    domains: tuple[str, ...]  # URLs are fetched only from these: "host" for any of its ports, or "host:port"

    @classmethod
    def of(cls, options: EngineOptions) -> ImageReader:
        return cls(
            options.max_image_bytes,
            options.max_image_pixels,
            options.allowed_local_media_path,
            options.allowed_media_domains,
        )

    def read(self, source: Any) -> Image:
        """A new RGB image, fully loaded, with the pixels that transformers' `load_image` gives."""
        source = image_source(source)
        if not _is_pil(source):
            data = self.encoded(source)
            # Pillow 11 fills an animated PNG's canvas as soon as it has read the header.
            for size in _png_sizes(data):
                self._check_pixels(*size)
            source = _open(data)
        self._check_pixels(*source.size)
        return _rgb(source)

    def _check_pixels(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise ValueError(f"the image has {width}x{height} pixels, but max_image_pixels is {self.max_pixels}")

    def encoded(self, source: Any) -> bytes:
        """The image's file."""
        source = image_source(source)
        if isinstance(source, bytes | bytearray):
            fetch.check_size(len(source), self.max_bytes)
            return bytes(source)
        if isinstance(source, os.PathLike):
            return self._file(os.fsdecode(source))
        if not isinstance(source, str) or not source:
            raise ValueError(f"an image must be a PIL image, bytes, base64, a path or a URL, not {source!r:.80}")
        if is_url(source):
            return fetch.download(source, self.domains, self.max_bytes)
        path = file_of(source)
        if path is not None:
            guess = "is neither a URL nor an image in base64, and as a file it " if path == source else ""
            return self._file(path, guess)
        if source[:5].lower() != "data:":
            return self._base64(source)
        header, _, text = source.partition(",")
        if not header.lower().endswith(";base64"):
            raise ValueError(f"an image's data URL must begin like 'data:image/png;base64,', not {source[:40]!r}")
        return self._base64(text)

    def _base64(self, text: str) -> bytes:
        text = text.translate(dict.fromkeys(b" \t\r\n")).rstrip("=")
        fetch.check_size(len(text) * 3 // 4, self.max_bytes)
        try:
            return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
        except ValueError as error:
            raise ValueError(f"the image is not valid base64: {error}") from None

    def _file(self, path: str, guess: str = "") -> bytes:
        try:
            return fetch.read_file(fetch.resolve_within(self.folder, path), self.max_bytes)
        except ValueError as error:
            raise ValueError(f"the image {path!r:.200} {guess}cannot be read: {error}") from None


def is_url(source: str) -> bool:
    return re.match(r"(?i)https?://", source) is not None


def file_of(source: str) -> str | None:
    """The path that a string other than a host's URL names. None if it holds the image itself."""
    if source[:5].lower() == "data:":
        return None
    local = re.match(r"(?i)file:(//localhost|//)?(?=/(?!/))", source)
    if local:
        return unquote(source[local.end() :])
    if re.match(r"[\w+.-]{1,20}://", source):
        raise ValueError(f"an image's URL must begin with http://, https://, file:/// or data:, not {source:.40}")
    return None if len(source) > _LONGEST_PATH or _BASE64.fullmatch(source) else source


def is_image_list(value: Any) -> bool:
    """An array of numbers is pixels, and no list of images."""
    if not holds_objects(value):
        return False
    if length(value) > MAX_SAMPLES:
        raise ValueError(f"image_data has {length(value)} entries, and the limit is {MAX_SAMPLES}")
    return True


def image_list(image_data: Any) -> list[Any]:
    """The images of one prompt, from one, a list of them, or a null."""
    if not is_image_list(image_data):
        return [] if is_null(image_data) else [image_data]
    if len(image_data) > MAX_IMAGES:
        raise ValueError(f"it has {len(image_data)} images, and the limit is {MAX_IMAGES}")
    return list(image_data)


def to_data_url(image: Any) -> str:
    """Reading the result gives the same pixels as reading `image`. Files are sent as they are."""
    if isinstance(image, os.PathLike):
        try:
            data = fetch.read_file(Path(image), None)
        except ValueError as error:
            raise ValueError(f"the image {os.fspath(image)!r:.200} cannot be read: {error}") from None
    elif isinstance(image, bytes | bytearray):
        data = bytes(image)
    elif _is_pil(image):
        buffer = io.BytesIO()
        _rgb(image).save(buffer, "PNG", compress_level=1)
        data = buffer.getvalue()
    else:
        raise ValueError(f"an image must be a PIL image, bytes or a path object, not {image!r:.80}")
    return f"data:image/{_format(data).lower()};base64,{base64.b64encode(data).decode()}"


def _is_pil(value: Any) -> bool:
    if find_spec("PIL") is None:
        raise ValueError("images need pillow: pip install pillow")
    from PIL.Image import Image

    return isinstance(value, Image)


def _format(data: bytes) -> str:
    for name, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return name
    raise ValueError(f"the image is not a PNG, JPEG, WebP, GIF or BMP file: it begins with {data[:16]!r}")


def _png_sizes(data: bytes) -> Iterator[tuple[int, int]]:
    """PIL lets a second header replace the first, so each one counts."""
    at = 8
    while data.startswith(b"\x89PNG") and at + 16 <= len(data):
        length, kind, width, height = struct.unpack_from(">I4sII", data, at)
        if kind == b"IDAT":
            return
        if kind == b"IHDR":
            yield width, height
        at += length + 12


def _open(data: bytes) -> Image:
    """Reads only the header."""
    from PIL import Image

    name = _format(data)
    Image.init()
    try:
        # Image.open would apply PIL's own limit on pixels, which is global.
        return Image.OPEN[name][0](io.BytesIO(data), "")
    except Exception as error:  # PIL's parsers raise many kinds
        raise ValueError(f"the {name} image cannot be decoded: {error!s:.200}") from None


def _rgb(image: Image) -> Image:
    from PIL import ImageOps

    if not image.width or not image.height:
        raise ValueError("the image has no pixels")
    try:
        # An MPO is a camera's JPEG, whose further frames are previews or depth maps.
        if image.format == "MPO" or not getattr(image, "is_animated", False):
            upright = ImageOps.exif_transpose(image)
            upright.info = {}  # converting warns of a palette's transparency, which has no effect on the result
            return upright if upright.mode == "RGB" else upright.convert("RGB")
    except Exception as error:
        raise ValueError(f"the image cannot be decoded: {error!s:.200}") from None
    raise ValueError("the image has several frames, and video is not supported; give one frame as an image of its own")


def image_source(source: Any) -> Any:
    """Out of the dict in which OpenAI's clients or `datasets` put it."""
    if not isinstance(source, Mapping):
        return source
    present = {key: value for key, value in source.items() if not is_null(value)}
    if "bytes" in source and present and present.keys() <= {"bytes", "path"}:
        return present.get("bytes", present.get("path"))
    if source.get("url") is None:
        keys = reprlib.repr(list(source))
        raise ValueError(f"an image that is a dict needs a 'url', or 'bytes' and 'path', but has the keys {keys}")
    check_image_options(source, ("url",))
    return source["url"]


def check_image_options(values: Mapping[Any, Any], used: Sequence[str]) -> None:
    for key, value in values.items():
        if key not in used and value is not None and not (key == "detail" and value in ("auto", "high")):
            raise ValueError(f"the image option {key!s:.40}={value!r:.40} is not supported")
