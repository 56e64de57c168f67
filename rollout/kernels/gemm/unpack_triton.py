"""From the codes of a quantised matrix to a tile of a GEMM, in registers."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from rollout.kernels.formats import LEVELS
from rollout.kernels.fp8.convert_triton import decode
from rollout.kernels.launch_triton import INTERPRETED


def _look_up_ptx(kind: str, dtype: torch.dtype) -> tl.constexpr:
    """Four bytes of codes ($4) to four pairs of levels ($0 to $3), each times the sum of two scales ($5+i, $9+i).

    The levels' low and high bytes make two tables. A `prmt` picks four of eight bytes, so a code's three low bits pick
    from both halves of a table, and its top bit then picks the half. The tables are added to %ctaid.z, which is 0,
    so that they stay in registers: the assembler would load a constant again for each use.
    """
    pair = "bf16x2" if dtype == torch.bfloat16 else "f16x2"
    tables = torch.tensor(LEVELS[kind], dtype=dtype, device="cpu").view(torch.uint8).view(16, 2).T
    words = tables.flatten().view(torch.uint32).tolist()
    lines = [
        ".reg .b32 index, half, a, b, zero, byte<2>, pair<4>, table<8>;",
        "mov.u32 a, %ctaid.z;",
        *(f"add.u32 table{i}, a, {word};" for i, word in enumerate(words)),
        "mov.b32 zero, 0x80008000;",
        "and.b32 index, $4, 0x77777777;",
        "shr.u32 half, $4, 1;",
        "lop3.b32 half, half, 0x44444444, 0x32103210, 0xEA;",  # (half & 4) | its own place
    ]
    for first in 0, 2:
        for byte in 0, 1:
            lines.append(f"prmt.b32 a, table{4 * byte}, table{4 * byte + 1}, index;")
            lines.append(f"prmt.b32 b, table{4 * byte + 2}, table{4 * byte + 3}, index;")
            lines.append(f"prmt.b32 byte{byte}, a, b, half;")
        # Of a byte's two codes, the first is in the high bits.
        lines.append(f"prmt.b32 pair{first}, byte0, byte1, 0x4051; prmt.b32 pair{first + 1}, byte0, byte1, 0x6273;")
        lines.append("shr.u32 index, index, 16; shr.u32 half, half, 16;")
    for i in range(4):
        lines.append(f"fma.rn.{pair} a, pair{i}, ${9 + i}, zero; fma.rn.{pair} pair{i}, pair{i}, ${5 + i}, a;")
    lines += [f"mov.b32 ${i}, pair{i};" for i in range(4)]  # last, because an output may share an input's register
    return tl.constexpr("{" + "\n".join(lines) + "}")


_NF4_BF16, _NF4_FP16 = _look_up_ptx("nf4", torch.bfloat16), _look_up_ptx("nf4", torch.float16)
_FP4_BF16, _FP4_FP16 = _look_up_ptx("fp4", torch.bfloat16), _look_up_ptx("fp4", torch.float16)


@triton.jit
def _twice(x: tl.tensor) -> tl.tensor:
    """A 16-bit number in both halves of a register."""
    return x.to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001


@triton.jit
def _look_up(pairs: tl.tensor, factors: tl.tensor, KIND: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """[N, groups, bytes, 2], from `pairs` [N, groups, bytes]. A table in memory would cost three times as much."""
    high = factors.to(dtype)
    low = (factors - high.to(tl.float32)).to(dtype)
    if dtype == tl.bfloat16:
        PTX: tl.constexpr = _NF4_BF16 if KIND == "nf4" else _FP4_BF16
    else:
        PTX: tl.constexpr = _NF4_FP16 if KIND == "nf4" else _FP4_FP16  # type: ignore[no-redef]
    both = tl.inline_asm_elementwise(
        PTX,
        "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r",
        [pairs, _twice(high)[:, :, None], _twice(low)[:, :, None]],
        tl.uint32,
        is_pure=True,
        pack=4,
    )
    return tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16)).to(dtype, bitcast=True)


@triton.jit
def unpack_tile(
    weight: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    rows: tl.tensor,
    at: tl.tensor,
    k: tl.tensor,
    BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """[N, BLOCK_K] of a quantised matrix, for `rows` [N, 1]. GROUP and KIND are its `QuantFormat`'s.

    Without `scales`, those are left to the caller.
    """
    N: tl.constexpr = rows.shape[0]
    COUNT: tl.constexpr = (BLOCK_K + GROUP - 1) // GROUP
    PER_BYTE: tl.constexpr = 1 if KIND == "fp8" or KIND == "int8" else 2
    depth, width = at // PER_BYTE + tl.arange(0, BLOCK_K // PER_BYTE)[None, :], k // PER_BYTE
    codes = tl.load(weight + rows * width + depth, depth < width, 0, eviction_policy="evict_first")
    codes = tl.reshape(codes, [N, COUNT, BLOCK_K // PER_BYTE // COUNT])
    groups, index = tl.cdiv(k, GROUP), at // GROUP + tl.arange(0, COUNT)[None, :]
    if scales is None:
        factors = tl.full([N, COUNT], 1.0, tl.float32)
    elif KIND == "int4" or KIND == "int8":
        cells = scales + 2 * (rows * groups + index)
        factors = tl.load(cells, index < groups, 0.0).to(tl.float32)
        zeros = tl.load(cells + 1, index < groups, 0.0).to(tl.float32)
    elif KIND == "mxfp4":  # a float32's exponent, but for 0, which is the subnormal 2^-127
        exponents = tl.load(scales + rows * groups + index, index < groups, 0).to(tl.int32)
        factors = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        factors = tl.load(scales + rows * groups + index, index < groups, 0.0)

    if (KIND == "nf4" or KIND == "fp4") and dtype.primitive_bitwidth == 16 and not INTERPRETED:
        return tl.reshape(_look_up(codes, factors, KIND, dtype), [N, BLOCK_K])
    else:
        bits = codes.to(tl.int32)
        if PER_BYTE == 2:
            bits = tl.interleave(bits >> 4, bits & 15)
        if KIND == "fp8":
            values = decode(codes, tl.float32)
        elif KIND == "mxfp4":  # the same bits in a float16 are 2^-14 times the value, subnormal or not
            values = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True)
            values = values.to(tl.float32) * 16384
        elif levels is not None:
            values = tl.load(levels + bits)
        else:  # 2^23 plus the code: a conversion has a fraction of the throughput of an OR
            values = (bits | 0x4B000000).to(tl.float32, bitcast=True) - (zeros + 2.0**23)[:, :, None]
        return tl.reshape((values * factors[:, :, None]).to(dtype), [N, BLOCK_K])
