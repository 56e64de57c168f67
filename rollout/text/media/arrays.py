"""Frames and waveforms that are already decoded, and their form in JSON."""

from __future__ import annotations

import base64
import reprlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rollout.common import checks
from rollout.text.media.files import FileReader

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PACKED_KEYS = {"dtype", "shape", "base64"}
_DTYPES = {"uint8": "u1", "float32": "<f4"}


def is_array(value: Any) -> bool:
    """An array or a tensor of numbers."""
    return getattr(value, "ndim", 0) > 0 and getattr(getattr(value, "dtype", None), "kind", "") not in ("O", "U", "T")


def is_packed(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() == _PACKED_KEYS


def to_numpy(what: str, value: Any) -> NDArray[Any]:
    """Of uint8 or float32, from an array, a tensor on any device, or a list of those or of numbers."""
    import numpy as np

    def on_host(part: Any) -> Any:
        if not hasattr(part, "detach"):
            return part
        return (part.float() if part.is_floating_point() else part).detach().cpu().numpy()

    try:
        array = np.asarray([*map(on_host, value)] if isinstance(value, list | tuple) else on_host(value))
    except (ValueError, TypeError):
        raise ValueError(f"{what} must be numbers in rows of one length, not {reprlib.repr(value)}") from None
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            array = array.astype(np.float32, copy=False)
        if not np.isfinite(array).all():
            raise ValueError(f"{what} must be finite, but there is a NaN or an infinity")
    elif array.dtype != np.uint8:
        raise ValueError(f"{what} cannot be of type {array.dtype}: give floats, or uint8 for pixels")
    return array


def pack_array(array: NDArray[Any]) -> dict[str, Any]:
    data = array.astype(_DTYPES[array.dtype.name], copy=False).tobytes()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "base64": base64.b64encode(data).decode()}


def unpack_array(packed: Mapping[str, Any], files: FileReader) -> NDArray[Any]:
    import numpy as np

    dtype = _DTYPES[checks.choice("an array's dtype", packed["dtype"], tuple(_DTYPES))]
    shape = [checks.integer("a size", size, 0, 1 << 40) for size in checks.listing("shape", packed["shape"], most=4)]
    if not isinstance(packed["base64"], str):
        raise ValueError(f"an array's base64 must be a string, not {reprlib.repr(packed['base64'])}")
    data = files.from_base64(packed["base64"])
    try:
        return np.frombuffer(data, dtype).reshape(shape)
    except ValueError:
        raise ValueError(f"{len(data)} bytes are no array of {packed['dtype']} with the shape {shape}") from None
