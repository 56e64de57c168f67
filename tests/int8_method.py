"""Int8 weights with a scale for each row. In a module of its own, so that a worker's process can import it."""

import torch

from rollout.kernels import torch_gemm
from rollout.layers.linear import Stored


def quantize(matrix):
    matrix = matrix.float().cpu()  # a GPU may round the quotient in the other direction
    scales = matrix.abs().amax(1, keepdim=True) / 127
    return (matrix / scales).round(), scales


class Int8LinearMethod:
    fused = False

    def create(self, allocate, shapes, dtype):
        rows = {name: (shape[0], 1) for name, shape in shapes.items()}
        return Stored(allocate(shapes, torch.int8), allocate(rows, torch.float32))

    def write(self, targets, values):
        for target, matrix in zip(targets, values, strict=True):
            for tensor, value in zip(target, quantize(matrix), strict=True):
                tensor.copy_(value)

    def read(self, stored):
        return stored.weight * stored.scales

    def gemm(self, x, weight, scales, bias, out, accumulate):
        torch_gemm.gemm(x, (weight * scales).to(x.dtype), None, bias, out, accumulate)
