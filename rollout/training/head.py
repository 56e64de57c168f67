"""The language head, fused with the softmax and in chunks, so that the logits of all tokens never exist at once."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rollout.kernels import for_tensor
from rollout.kernels.logprobs.reference import Tempering
from rollout.models.families.family import Scales
from rollout.training.batch import Batch

_CHUNK_CELLS, _GPU_CHUNK_CELLS = 1 << 24, 1 << 27  # logits at a time


class HeadResult(NamedTuple):
    logprobs: Tensor  # [R]
    entropy: Tensor  # [R], over the whole vocabulary


class FusedHead:
    """Its `forward` stands in for that of the model's head, whose hooks then gather the weight as they always do."""

    def __init__(self, batch: Batch, scales: Scales, temperature: float, fp32: bool) -> None:
        self._batch, self._fp32 = batch, fp32
        self._tempering = Tempering(scales.logits / temperature)
        if scales.logit_cap:
            self._tempering = Tempering(scales.logit_cap / temperature, scales.logits / scales.logit_cap)
        self._result: HeadResult | None = None
        self.dtype: torch.dtype | None = None  # that the model has computed in

    @torch.compiler.disable  # type: ignore[misc,untyped-decorator,unused-ignore]
    def forward(self, head: nn.Linear, hidden: Tensor) -> Tensor:
        """What it returns takes the logits' place. The model may scale or cap that, so the result is kept here."""
        batch, kind = self._batch, hidden.device.type
        self.dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
        dtype = torch.float32 if self._fp32 else self.dtype
        ids = batch.targets[:, None]
        if batch.candidates is not None:
            ids = torch.cat([ids, batch.candidates.clamp(min=0)], 1)
        inputs = hidden[0, batch.lines].to(dtype)
        with torch.autocast(kind, enabled=False):
            chosen, lse, entropy = _Head.apply(inputs, head.weight, head.bias, ids, self._tempering)
        if batch.candidates is not None:
            listed = batch.candidates >= 0
            # The whole vocabulary stands as the one candidate of a token that has none listed.
            whole = lse.masked_fill(listed.any(1), -torch.inf)
            lse = torch.cat([whole[:, None], chosen[:, 1:].masked_fill(~listed, -torch.inf)], 1).logsumexp(1)
        self._result = HeadResult(chosen[:, 0] - lse, entropy)
        return torch.stack(self._result, 1)[None]

    def take(self, logits: Tensor) -> HeadResult:
        """`logits` are the model's output. DDP, FSDP and ZeRO start their backward work when that gets a gradient."""
        result, self._result = self._result, None
        assert result is not None
        return HeadResult(*Substitute.apply(logits, torch.stack(result), False).unbind())

    @property
    def was_called(self) -> bool:
        return self._result is not None


class Substitute(torch.autograd.Function):
    """The value is the second tensor's. The gradient goes to the first if `through`; if not, that gets zeros."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, through: bool) -> Tensor:
        ctx.through, ctx.first = through, (first.shape, first.dtype)
        return second.to(first.dtype if through else second.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:  # type: ignore[override,unused-ignore]
        shape, dtype = ctx.first
        return (gradient, None, None) if ctx.through else (gradient.new_zeros(shape, dtype=dtype), gradient, None)


class _Head(torch.autograd.Function):
    """The scores of some `ids` [R, K], and each line's log-sum-exp and entropy.

    The forward pass goes by lines. The backward pass computes the logits again, and goes by the vocabulary, so that
    each part of the weight's gradient is one GEMM and needs no sum in fp32.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, tempering: Tempering
    ) -> tuple[Tensor, ...]:
        rounded, parts = weight.to(x.dtype), []
        lines = max(1, _chunk_cells(x) // len(weight))
        with torch.cuda.device_of(x):  # where Triton launches
            for own, own_ids in zip(x.split(lines), ids.split(lines), strict=True):
                logits = _logits(own, rounded, bias)
                parts.append(
                    (
                        tempering.scores(logits.gather(1, own_ids)),
                        *for_tensor("logprobs", own).statistics(logits, tempering),
                    )
                )
        chosen, lse, entropy = map(torch.cat, zip(*parts, strict=True))
        ctx.tempering = tempering
        ctx.save_for_backward(x, weight, bias, ids, chosen, lse, entropy)
        return chosen, lse, entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_chosen: Tensor, d_lse: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override,unused-ignore]
        x, weight, bias, ids, chosen, lse, entropy = ctx.saved_tensors
        d_chosen = d_chosen * ctx.tempering.slope(chosen)
        d_x = torch.zeros_like(x, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        width = max(1, _chunk_cells(x) // max(len(x), 1) // 128) * 128
        with torch.cuda.device_of(x), torch.autocast(x.device.type, enabled=False):
            for start in range(0, len(weight), width):
                part = slice(start, start + width)
                rounded = weight[part].to(x.dtype)
                d_logits = _logits(x, rounded, None if bias is None else bias[part])
                for_tensor("logprobs", x).gradient(d_logits, ctx.tempering, lse, entropy, d_lse, d_entropy)
                inside = (ids >= start) & (ids < start + width)
                d_logits = d_logits.scatter_add_(1, (ids - start) * inside, d_chosen * inside).to(x.dtype)
                d_x += _logits(d_logits, rounded.T, None)
                if d_weight is not None:
                    d_weight[part] = d_logits.T @ x
                if d_bias is not None:
                    d_bias[part] = d_logits.sum(0)
        return d_x.to(x.dtype), d_weight, d_bias, None, None


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In fp32. On a GPU they are not rounded to 16 bits, as the sampler's are not."""
    wide = x.is_cuda and _widens(x.dtype, torch.cuda.get_device_capability(x.device))
    logits = torch.mm(x, weight.T, out_dtype=torch.float32) if wide else (x @ weight.T).float()
    return logits if bias is None else logits.add_(bias)


def _widens(dtype: torch.dtype, capability: tuple[int, int]) -> bool:
    """Whether `mm` takes an `out_dtype`. TRL's default is bf16 even on a T4, where it does not."""
    return dtype == torch.float16 or (dtype == torch.bfloat16 and capability >= (8, 0))


def _chunk_cells(x: Tensor) -> int:
    return _GPU_CHUNK_CELLS if x.is_cuda else _CHUNK_CELLS
