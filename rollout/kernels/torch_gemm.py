"""The GEMM of an unquantised matrix in torch, which on a GPU is cuBLAS's."""

from __future__ import annotations

import torch
from torch import Tensor


def gemm(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, out: Tensor, accumulate: bool) -> None:
    """out = x @ weight.T + bias, or with `accumulate`, out += that. Every linear method's takes these arguments."""
    # For a few tokens, the CPU's BLAS is up to twice as fast with the weights as the left operand.
    few = x.is_cpu and x.dtype == torch.float32 and 1 < len(x) <= 64
    if accumulate:
        if few:
            out += (weight @ x.T).T
        else:
            out.addmm_(x, weight.T)
        if bias is not None:
            out += bias
    elif few:
        torch.add((weight @ x.T).T, 0 if bias is None else bias, out=out)
    elif bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)
