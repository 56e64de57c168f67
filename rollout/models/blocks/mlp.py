"""The dense MLP."""

from __future__ import annotations

from torch import Tensor

from rollout.kernels.operands import Normed
from rollout.models.blocks.builder import Builder
from rollout.models.blocks.step import Block, Next, Step

GATE_UP = "gate and up"  # the name of their buffer


class Mlp(Block):
    def __init__(self, builder: Builder, prefix: str, size: int) -> None:
        model, names = builder.spec, builder.spec.names
        parts = 1 if model.activation == "relu2" else 2
        outputs = dict.fromkeys(names.gate_up, size * parts // len(names.gate_up))
        segments = (1,) * (parts // len(names.gate_up))
        self._input = builder.linear(prefix, outputs, model.hidden_size, model.biases.mlp, segments)
        self.down = builder.linear(prefix, {names.down: model.hidden_size}, size, model.biases.mlp)
        self.first_weight = self._input.weight
        self._gate_up = builder.buffer(GATE_UP, 2 * size) if parts == 2 else None
        self._inner = builder.buffer("inner", size, gemm_input=True)

    def forward(self, x: Normed, step: Step, after: Next) -> Normed:
        return step.add(self.inner(x, step), self.down, self, after)

    def inner(self, x: Normed, step: Step) -> Tensor:
        """The input of `down`."""
        ops, inner = step.kernels.layers, step.buffers[self._inner]
        if self._gate_up is None:
            ops.activate_rows(step.project(x, self._input, inner, self.down.weight), step.scratch.activation)
        else:
            scratch = step.scratch._replace(gate_up=step.buffers[self._gate_up])
            ops.project_gated(x, step.adapted(self._input), inner, scratch, self.down.weight)
        return inner
