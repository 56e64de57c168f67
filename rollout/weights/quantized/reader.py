"""What the formats share: a reader's interface, and the checks of settings and of the files' headers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor

from rollout.layers.quantization import PackedMatrix
from rollout.models.layout import EMBEDDING
from rollout.weights.folder import Header

Shape = tuple[int, ...]
Settings = Mapping[str, Any]

FLOATS = ("F32", "BF16", "F16", "F64")


class Quantized(NamedTuple):
    """A weight whose parts have passed every check that their headers allow."""

    shape: Shape
    dequantize: Callable[[], Tensor]  # to fp32
    format: str | None = None  # as in a manifest, if the engine can keep it packed
    pack: Callable[[], PackedMatrix] | None = None  # if that format `comes_packed`

    def transposed(self) -> Quantized:
        def dequantize() -> Tensor:
            return self.dequantize().T.contiguous()

        return Quantized(self.shape[::-1], dequantize)


class Parts:
    """A checkpoint's stored tensors. A reader takes those that make up quantised weights, and the rest are plain."""

    def __init__(self, headers: Mapping[str, Header], read: Callable[[str], Tensor]) -> None:
        self.headers, self.left, self.read = headers, dict(headers), read

    def stems(self, *suffixes: str) -> list[str]:
        """The names that end in any of these, without that end, each once."""
        found = (name.removesuffix(suffix) for name in self.left for suffix in suffixes if name.endswith(suffix))
        return list(dict.fromkeys(found))

    def shape(self, name: str, ndim: int | None = None) -> Shape:
        if name not in self.left:
            raise ValueError(f"the quantised checkpoint lacks {name}")
        shape = self.left[name].shape
        if ndim not in (None, len(shape)) or not all(shape):
            raise ValueError(f"{name} has shape {list(shape)}, which its format does not allow")
        return shape

    def take(self, name: str, dtypes: Collection[str], *shapes: Shape) -> Shape:
        """It must have one of these dtypes, and one of these shapes if any is given."""
        shape, dtype = self.shape(name), self.left.pop(name).dtype
        if dtype not in dtypes:
            raise ValueError(f"{name} is {dtype}, where its format has {' or '.join(dtypes)}")
        if shapes and shape not in shapes:
            raise ValueError(f"{name} has shape {list(shape)}, where its weight and settings imply {list(shapes[0])}")
        return shape

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            self.left.pop(name, None)


class Reader(Protocol):
    """Made from a quantization_config, which it refuses if the weights would come out wrong."""

    method: ClassVar[str]  # the settings' quant_method
    format: str  # of the numbers: gptq, awq, fp8, nf4, fp4, int or mxfp4

    def find(self, parts: Parts) -> dict[str, Quantized]:
        """The quantised weights, by their plain names. It takes their parts."""


def find_quantized(reader: Reader, parts: Parts) -> dict[str, Quantized]:
    """Afterwards, all that is left of `parts` is plain."""
    found = reader.find(parts)
    for name in found:
        if name.endswith(EMBEDDING):
            raise ValueError(f"a quantised embedding ({name}) is not supported")
        if name in parts.left:
            raise ValueError(f"{name} is stored both plain and quantised")
    for name, (_, dtype) in parts.left.items():
        if name.endswith(".weight") and dtype not in FLOATS:
            raise ValueError(f"{name} is {dtype}, but has none of the scales of a {reader.method} checkpoint")
    return found


def only(settings: Settings, key: str, *supported: str, where: str = "") -> None:
    """Refuses any other value, if there is one."""
    if settings.get(key) is not None and str(settings[key]).lower() not in supported:
        raise ValueError(
            f"quantisation with {where}{key}={settings[key]!r:.80} is not supported, only {' or '.join(supported)}"
        )


def refuse(settings: Settings, meanings: Mapping[str, str], where: str = "") -> None:
    """Refuses each of these keys, if it is set."""
    for key, meaning in meanings.items():
        if settings.get(key):
            raise ValueError(f"quantisation with {meaning} ({where}{key}) is not supported")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
