"""The blocks that keep a state of fixed size: Gated DeltaNet, Mamba-2 and the gated short convolution."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from rollout.kernels.gated_delta.reference import GatedDeltaWeights, RecurrentState
from rollout.kernels.mamba2.reference import Scan
from rollout.kernels.operands import Linear, Normed
from rollout.kernels.sequences import Sequences
from rollout.kernels.short_conv.reference import Conv
from rollout.models.blocks.builder import Builder
from rollout.models.blocks.step import Block, Next, Step
from rollout.models.mixers import GatedDeltaSpec, Mamba2Spec, Recurrent, ShortConvSpec


class _RecurrentBlock(Block):
    def _connect(self, builder: Builder, prefix: str, index: int, into: Linear, inner: int, bias: bool) -> None:
        """`into` is the input projection, and `inner` the width of what the output projection takes."""
        model = builder.spec
        counts = [len(mixer.states) if isinstance(mixer, Recurrent) else 0 for mixer in model.attention]
        self._parts = slice(sum(counts[:index]), sum(counts[: index + 1]))
        self._input, self.first_weight = into, into.weight
        self._output = builder.linear(prefix, {"out_proj": model.hidden_size}, inner, bias)
        self._projected = builder.buffer("projected", sum(builder.projections[id(into.weight)].modules.values()))
        self._mixed = builder.buffer("mixed", inner, gemm_input=True)

    def forward(self, x: Normed, step: Step, after: Next) -> Normed:
        projected = step.project(x, self._input, step.buffers[self._projected], self._output.weight)
        mixed = step.buffers[self._mixed]
        if step.recurrence is not None:
            self._mix(projected, step.recurrence.parts[self._parts], step.recurrence.sequences, step, mixed)
        return step.add(mixed, self._output, self, after)

    def _mix(self, projected: Tensor, state: Sequence[Tensor], plan: Sequences, step: Step, out: Tensor) -> None:
        raise NotImplementedError


class GatedDelta(_RecurrentBlock):
    def __init__(self, builder: Builder, layer: str, index: int, spec: GatedDeltaSpec) -> None:
        shape, prefix = spec.shape, f"{layer}.{builder.spec.names.recurrent}"
        add, hidden = builder.table.add, builder.spec.hidden_size
        channels, values, heads = sum(shape.channels), shape.channels[2], shape.value_heads
        if shape.interleaved:
            into = builder.linear(prefix, {"in_proj_qkvz": channels + values, "in_proj_ba": 2 * heads}, hidden)
        else:
            outputs = {"in_proj_qkv": channels, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
            into = builder.linear(prefix, outputs, hidden, segments=shape.channels)
        self._weights = GatedDeltaWeights(
            shape,
            conv=_conv(builder, f"{prefix}.conv1d", shape.channels, shape.conv_width, bias=False)[0],
            a_log=add(f"{prefix}.A_log", (heads,)),
            dt_bias=add(f"{prefix}.dt_bias", (heads,)),
            norm=builder.norm(f"{prefix}.norm", shape.value_dim)._replace(offset=0),
        )
        self._convolved = builder.buffer("convolved", heads, 2 * shape.key_dim + shape.value_dim)
        self._connect(builder, prefix, index, into, values, bias=False)

    def _mix(self, projected: Tensor, state: Sequence[Tensor], plan: Sequences, step: Step, out: Tensor) -> None:
        arguments = self._weights, RecurrentState(*state), step.tokens, plan, step.buffers[self._convolved]
        step.kernels.gated_delta.gated_delta(projected, *arguments, out)


class Mamba2(_RecurrentBlock):
    def __init__(self, builder: Builder, layer: str, index: int, spec: Mamba2Spec) -> None:
        prefix, inner = f"{layer}.{builder.spec.names.recurrent}", spec.channels[0]
        self._groups = spec.groups
        self._widths = [inner, sum(spec.channels), spec.heads]  # the gate, the convolution's input, and dt
        segments = inner, *spec.channels, spec.heads
        into = builder.linear(prefix, {"in_proj": sum(segments)}, builder.spec.hidden_size, spec.bias, segments)
        self._conv = Conv(
            *_conv(builder, f"{prefix}.conv1d", spec.channels, spec.conv_width, spec.conv_bias), gated=False
        )
        a_log, d, dt_bias = (builder.table.add(f"{prefix}.{name}", (spec.heads,)) for name in ("A_log", "D", "dt_bias"))
        self._scan = Scan(a_log, d, dt_bias, spec.dt_limits)
        self._norm = builder.norm(f"{prefix}.norm", inner)
        self._convolved = builder.buffer("convolved", sum(spec.channels))
        self._connect(builder, prefix, index, into, inner, spec.bias)

    def _mix(self, projected: Tensor, state: Sequence[Tensor], plan: Sequences, step: Step, out: Tensor) -> None:
        (ring, matrices), convolved = state, step.buffers[self._convolved]
        gates, inputs, dt = projected.split(self._widths, 1)
        step.kernels.short_conv.short_conv(inputs, self._conv, ring, step.tokens, plan, convolved)
        step.kernels.mamba2.selective_scan(convolved, dt, self._scan, matrices, step.tokens, plan, out)
        step.kernels.layers.gated_group_norm(out, gates, self._norm, self._groups)


class ShortConv(_RecurrentBlock):
    def __init__(self, builder: Builder, layer: str, index: int, spec: ShortConvSpec) -> None:
        prefix = f"{layer}.{builder.spec.names.recurrent}"
        into = builder.linear(prefix, {"in_proj": 3 * spec.channels}, builder.spec.hidden_size, spec.bias, (1, 1, 1))
        self._conv = Conv(*_conv(builder, f"{prefix}.conv", (spec.channels,), spec.conv_width, spec.bias), gated=True)
        self._connect(builder, prefix, index, into, spec.channels, spec.bias)

    def _mix(self, projected: Tensor, state: Sequence[Tensor], plan: Sequences, step: Step, out: Tensor) -> None:
        step.kernels.short_conv.short_conv(projected, self._conv, state[0], step.tokens, plan, out)


def _conv(
    builder: Builder, name: str, channels: tuple[int, ...], width: int, bias: bool
) -> tuple[Tensor, Tensor | None]:
    """Each of the `channels` is sharded by itself."""

    def add(kind: str, *shape: int) -> Tensor:
        tensor = builder.table.add(f"{name}.{kind}", (sum(channels), *shape))
        builder.table.set_segments(f"{name}.{kind}", channels)
        return tensor

    return add("weight", 1, width), add("bias") if bias else None
