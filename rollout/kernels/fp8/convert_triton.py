"""From and to e4m3 inside a kernel: by the GPU's instructions from Ada on, and by the bits before."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from rollout.kernels.launch_triton import INTERPRETED


@triton.jit
def scale_of(magnitudes: tl.tensor) -> tl.tensor:
    """[..., 1], from `magnitude_bits` [..., width]. A row's largest value becomes FP8's, and so loses nothing."""
    largest = tl.max(magnitudes, -1, keep_dims=True)
    return tl.div_rn(tl.maximum(largest, 0x0DA24260).to(tl.float32, bitcast=True), 448.0)  # at least 1e-30


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """They sort as the magnitudes do, with NaN on top. A maximum of floats would hide it."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """The nearest code to each fp32 of at most 448, ties to even."""
    if cuda_capability_geq(8, 9) and not INTERPRETED:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        bits = magnitude_bits(x)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        subnormal = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) & 15  # that sum's last bit is worth 2^-9
        code = tl.minimum(tl.where(tl.abs(x) < 2.0**-6, subnormal, normal), 126)
        return (code | x.to(tl.int32, bitcast=True) >> 24 & 128).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if cuda_capability_geq(8, 9) and not INTERPRETED:
        return codes.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:  # the same bits in a float16 are 2^-8 times the value, subnormal or not
        bits = codes.to(tl.int32)
        return (((bits & 127) << 7 | (bits & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True) * 256).to(dtype)


@triton.jit
def decode_pairs(pairs: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second code of each uint16."""
    if cuda_capability_geq(8, 9) and dtype == tl.float16 and not INTERPRETED:
        return tl.inline_asm_elementwise(
            """{ .reg .b32 sorted; .reg .b16 firsts, seconds;
            prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {firsts, seconds}, sorted;
            cvt.rn.f16x2.e4m3x2 $0, firsts; cvt.rn.f16x2.e4m3x2 $1, seconds; }""",
            "=r,=r,r",
            [pairs],
            (tl.float16, tl.float16),
            is_pure=True,
            pack=2,
        )
    else:
        return decode(pairs.to(tl.uint8), dtype), decode((pairs >> 8).to(tl.uint8), dtype)
