"""The kernels run on the GPU where there is one, and otherwise under Triton's interpreter."""

import pytest
import torch

from rollout.common.step import BatchLimits
from rollout.kernels.formats import QuantFormat
from rollout.kernels.tables import RowTables
from rollout.layers.quantization import QuantizedLinearMethod
from rollout.memory import new_region

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# The interpreter has no bfloat16 arithmetic.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def quantized(matrix, format):
    """Its linear method, and what that stores. A format without a quantiser gets random values of about that size."""
    method = QuantizedLinearMethod(QuantFormat.parse(format))

    def allocate(shapes, dtype):
        return torch.empty(shapes["matrix"], dtype=dtype, device=DEVICE)

    stored = method.create(allocate, {"matrix": matrix.shape}, matrix.dtype)
    if not method.format.comes_packed:
        method.write([stored], [matrix])
        return method, stored
    codes, scales = stored
    codes.random_(256)
    if method.format.has_zero_points:
        levels = 256 if method.format.kind == "int8" else 16
        scales[..., ::2] = normal(*scales[..., ::2].shape) * matrix.std() * 3 / levels
        scales[..., 1::2] = torch.randint_like(scales[..., 1::2], levels)
    else:
        scales.random_(3).add_(124 + int(matrix.std().log2()))
    return method, stored


def poison(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def integers(values):
    return torch.as_tensor(values).to(DEVICE, torch.int32).contiguous()


def make_tables(rows, context, page_size=16):
    """Zeroed tables. They keep their region alive."""
    region = new_region(DEVICE, "tables")
    tables = RowTables(region, BatchLimits(rows, context, page_size, chunk=context))
    region.map()
    for block in (tables.tokens, tables.pages, tables.progress, tables.settings):
        block.zero_()
    tables.region = region
    return tables


def assert_close(got, expected, slack=1):
    """Line by line, so that one wrong token cannot hide among many. NaN never passes."""
    tolerance = slack * _TOLERANCES[got.dtype]
    got, expected = got.flatten(1).float(), expected.flatten(1).float()
    assert ((got - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


def assert_same(got, expected):
    """To the bit on a GPU. The interpreter multiplies with NumPy, in whatever order that likes."""
    if DEVICE.type == "cuda":
        assert torch.equal(got, expected), f"{(got != expected).sum()} of {got.numel()} differ"
    else:
        assert_close(got, expected)
