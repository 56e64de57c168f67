"""What all Triton kernels share: constants, programmatic dependent launch (PDL), and the interpreter's quirks."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from rollout.common import step

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
RUNNING = tl.constexpr(step.RUNNING)
LOG2_E, NEVER = tl.constexpr(1.4426950408889634), tl.constexpr(float("-inf"))


@cache
def launch_options(device: torch.device, fp_fusion: bool = True) -> dict[str, Any]:
    """They let a kernel start while the one before it still runs, where the GPU can do that.

    Kernels that must agree to the bit go without `fp_fusion`: the compiler fuses a product with a sum here in one, and
    there in another. It is always given, because its default differs between releases of Triton.
    """
    if device.type == "cuda" and not INTERPRETED and torch.cuda.get_device_capability(device)[0] >= 9:
        return {"USE_PDL": True, "launch_pdl": True, "enable_fp_fusion": fp_fusion}
    return {"USE_PDL": False, "enable_fp_fusion": fp_fusion}


@cache
def num_sms(device: torch.device) -> int:
    # The interpreter pretends to be a small GPU, so that small tests split their work too.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


@cache
def shared_memory(device: torch.device) -> int:
    """Bytes that one program may use. The interpreter pretends to have an H100's."""
    if device.type != "cuda":
        return 232448
    return int(torch.cuda.get_device_properties(device).shared_memory_per_block_optin)  # type: ignore[attr-defined]


def leave_room(kernel: CompiledKernel | None) -> None:
    """For what a launch has returned. From its next launch on, the kernel lets those after it start on its SMs.

    An SM divides its memory between L1 cache and shared memory while it is idle, to suit the next program. One that
    needs little would keep the next GEMM out, whose programs would then crowd onto the other SMs. It is not
    for every kernel: that slows steps with LoRA by up to 9%, and does little for other models.
    """
    if kernel is not None and kernel.function and kernel.metadata.launch_pdl:
        _prefer_shared_memory(kernel)


@cache
def _prefer_shared_memory(kernel: CompiledKernel) -> None:
    from rollout.memory.cuda import prefer_shared_memory

    prefer_shared_memory(kernel.function)


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr, TRIGGER: tl.constexpr = True) -> None:
    """Wait for the previous kernel to end. Then let the next one start, unless that is left to `pdl_trigger`.

    In that order, a kernel can only overlap its direct predecessor. So before this call it may read whatever older
    kernels wrote, and it must write nothing. Every program has to come through here, even one with no work.
    """
    if USE_PDL:
        gdc_wait()
        if TRIGGER:
            gdc_launch_dependents()


@triton.jit
def pdl_trigger(USE_PDL: tl.constexpr) -> None:
    """Let the next kernel start, which takes a microsecond. A kernel that is shorter does so before its own wait.

    The next then overlaps the previous one as well, so that must write nothing that any but this kernel reads.
    """
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor, sizes: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """Start some bytes on their way into the L2 cache, in multiples of 16. The GPUs that can overlap can do this."""
    if USE_PDL:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
            "=r,l,r",
            [addresses, sizes],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def masked_if(flag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`mask & flag`, for a scalar `flag`. Triton 3.9's interpreter makes integers of that, and then refuses them."""
    return tl.where(flag, mask, False)


@triton.jit
def fast_log2(x: tl.tensor) -> tl.tensor:
    """One instruction. Its absolute error near x = 1 is 2**-22."""
    if INTERPRETED:
        return tl.log2(x)
    else:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def fast_sigmoid(x: tl.tensor) -> tl.tensor:
    """A third of the instructions of `tl.sigmoid`, most of which serve results below 2**-126. Here those are 0."""
    if INTERPRETED:
        return tl.sigmoid(x)
    else:
        divisor = 1 + tl.exp2(x * -LOG2_E)
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], tl.float32, is_pure=True, pack=1
        )
