"""What an update consists of: a manifest that announces the tensors, then buckets that carry them."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch

Bucket = list[tuple[str, torch.Tensor]]
"""Whole tensors under their Hugging Face names, in any dtype and on any device.

They may be a trainer's own parameters: read them under `torch.no_grad()`, and never write to them.
"""

VALUE_HEAD = "v_head"  # where TRL's and LLaMA-Factory's wrappers keep theirs
OWN_ADAPTER = ""  # the name of the adapter that serves the requests that name none


def factor_names(module: str) -> tuple[str, str]:
    """Of an adapter's A [rank, in] and B [out, rank]."""
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


@dataclass(frozen=True)
class Manifest:
    """Announces an update, so that a receiver can refuse it before anything is written."""

    shapes: Mapping[str, tuple[int, ...]]
    """The whole shape of each tensor, by its Hugging Face name."""

    full: bool
    """The sender claims that this is the whole model, so a missing tensor is an error."""

    tied: bool | None = None
    """True: the head is the embedding, and `lm_head.weight` is not listed. False: it is its own. None: not stated."""

    magnitudes: Mapping[str, float] = field(default_factory=dict)
    """The largest absolute value of each tensor that the sender has measured. The others are checked on arrival."""

    config: Mapping[str, Any] | None = None
    """The model's transformers configuration. With other RoPE settings, say, the same weights are another model."""

    name: str | None = None
    """What a later update may call the weights that this one leaves."""

    base: str | None = None
    """The weights that this one adds to. A receiver that does not hold exactly those raises `MissingBaseError`."""

    adapter: Mapping[str, Any] | None = None
    """A LoRA adapter that stays apart: its "name", and its "scales" by module. Its factors are among the tensors.

    Its "stacks" are the modules that are stacks of "experts", with their number, and perhaps whether PEFT takes them
    for "transposed"."""

    formats: Mapping[str, str] = field(default_factory=dict)
    """The tensors that are a quantised model's, dequantised exactly: each one's kind and group size, as in "nf4/64"."""

    @property
    def adapter_names(self) -> set[str]:
        return {name for module in (self.adapter or {}).get("scales", ()) for name in factor_names(module)}

    @property
    def announced(self) -> bool:
        """Whether it is a whole step from one model to the next, and not some tensors that may be part of one."""
        return self.full or self.base is not None

    def to_json(self) -> dict[str, Any]:
        return {own.name: getattr(self, own.name) for own in fields(self) if own.name != "formats" or self.formats}

    @classmethod
    def from_json(cls, values: Any) -> "Manifest":
        """Raises ValueError for anything that `to_json` could not have given."""
        if not isinstance(values, dict) or not {"shapes", "full"} <= values.keys() <= _TYPES.keys():
            raise ValueError(f"a manifest is an object with shapes and full, and no keys but {', '.join(_TYPES)}")
        for key, value in values.items():
            if not isinstance(value, _TYPES[key]):
                raise ValueError(f"the manifest's {key} cannot be {reprlib.repr(value)}")
        shapes = {name: read_shape(name, shape) for name, shape in values["shapes"].items()}
        for name, size in values.get("magnitudes", {}).items():
            if name not in shapes or type(size) is not float or not 0 <= size < math.inf:
                raise ValueError(f"the manifest's magnitude of {name:.200} cannot be {reprlib.repr(size)}")
        if not all(isinstance(format, str) for format in values.get("formats", {}).values()):
            raise ValueError("each of the manifest's formats must be a string")
        match values.get("adapter"):
            case None:
                pass
            case {"name": str(), "scales": dict(scales)} if scales and all(map(_is_number, scales.values())):
                stacks = values["adapter"].get("stacks", {})
                if not isinstance(stacks, dict) or not all(map(_is_stack, stacks.values())):
                    raise ValueError("each of the stacks in the manifest's adapter must have a number of experts")
            case _:
                raise ValueError("the manifest's adapter must have a name, and a scale for each module")
        return cls(**{**values, "shapes": shapes})


_TYPES: dict[str, Any] = {
    "shapes": dict,
    "full": bool,
    "tied": bool | None,
    "magnitudes": dict,
    "config": dict | None,
    "name": str | None,
    "base": str | None,
    "adapter": dict | None,
    "formats": dict,
}


def _is_stack(value: Any) -> bool:
    return isinstance(value, dict) and type(value.get("experts")) is int and value["experts"] > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def read_shape(name: str, shape: Any) -> tuple[int, ...]:
    """A shape that someone else has described."""
    valid = isinstance(shape, list | tuple) and len(shape) <= 8 and all(type(size) is int for size in shape)
    if not valid or min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) >= 1 << 48:
        raise ValueError(f"the shape of {name:.200} must be a short list of sizes")
    return tuple(shape)


def read_dtype(name: str, dtype: Any) -> torch.dtype:
    """From "bfloat16" or "torch.bfloat16"."""
    found = vars(torch).get(dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) or (dtype_name(found) not in _DTYPES and "float8" not in str(found)):
        raise ValueError(f"the dtype of {name:.200} must be one of {', '.join(_DTYPES)}, or a float8")
    return found


_DTYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
