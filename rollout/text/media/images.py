"""What users call an image, as a PIL image. The client imports this too, and pillow is optional."""

from __future__ import annotations

import io
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from rollout.text.media.files import FileReader, data_url, is_file, own_file
from rollout.text.media.sources import image_source

if TYPE_CHECKING:
    from PIL.Image import Image

_SIGNATURES = {"PNG": rb"\x89PNG", "JPEG": rb"\xff\xd8\xff", "WEBP": rb"RIFF....WEBP", "GIF": rb"GIF8", "BMP": rb"BM"}


@dataclass(frozen=True)
class ImageReader:
    max_bytes: int  # of the encoded file
    max_pixels: int
    folder: str | None
    domains: tuple[str, ...]

    @property
    def files(self) -> FileReader:
        return FileReader("image", self.max_bytes, self.folder, self.domains)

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
        if not is_file(source):
            raise ValueError(f"an image must be a PIL image, bytes, base64, a path or a URL, not {source!r:.80}")
        return self.files.read(source)


def to_data_url(image: Any) -> str:
    """Reading the result gives the same pixels as reading `image`. Files are sent as they are."""
    if isinstance(image, bytes | bytearray | os.PathLike):
        data = own_file("image", image)
    elif _is_pil(image):
        buffer = io.BytesIO()
        _rgb(image).save(buffer, "PNG", compress_level=1)
        data = buffer.getvalue()
    else:
        raise ValueError(f"an image must be a PIL image, bytes or a path object, not {image!r:.80}")
    return data_url(data, f"image/{_format(data).lower()}")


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
    raise ValueError("the image has several frames: give it as a video, or one frame as an image of its own")
