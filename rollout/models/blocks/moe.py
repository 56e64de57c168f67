"""Mixtures of experts. Under tensor parallelism every rank has a slice of each expert."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rollout.kernels.moe.reference import Experts, Router
from rollout.kernels.operands import Normed, RMSNorm
from rollout.layers.linear import Stored
from rollout.layers.lora_layout import Projection
from rollout.models.blocks.builder import Builder
from rollout.models.blocks.mlp import Mlp
from rollout.models.blocks.step import Block, Next, Step
from rollout.models.families.family import MoESpec


class _Routed(Block):
    """Its `first_weight` is the router's matrix."""

    _router: Router

    def __init__(self, builder: Builder, prefix: str, index: int, spec: MoESpec) -> None:
        self._index = index
        self._experts = _experts(builder, prefix, spec)

    def _add_router(self, builder: Builder, name: str, spec: MoESpec, is_linear: bool) -> None:
        hidden, dtype = builder.spec.hidden_size, torch.float32 if spec.fp32_router else builder.table.dtype
        self.first_weight = builder.table.add(f"{name}.weight", (spec.experts, hidden), dtype)
        builder.projections[id(self.first_weight)] = Projection(hidden, {name: spec.experts}, parameter=not is_linear)
        self._widened = None if dtype == builder.table.dtype else builder.buffer("widened", hidden, dtype=dtype)

    def _add_experts(self, routed_by: Tensor, x: Tensor, step: Step, total: Tensor) -> None:
        assert step.routing is not None
        routing = step.routing._replace(topk_ids=step.routing.topk_ids[self._index])
        wide = routed_by if self._widened is None else step.buffers[self._widened].copy_(routed_by)
        step.kernels.layers.head(wide, self.first_weight, routing.logits, step.scratch._replace(normed=wide))
        experts = self._experts._replace(down_bias=None) if step.rank else self._experts
        if step.adapters:
            router, gate_up, down = (
                step.adapters[id(each)] for each in (self.first_weight, experts.gate_up, experts.down)
            )
            step.kernels.lora.add(routed_by, router, routing.logits, step.kernels.batch_invariant)
            experts = experts._replace(lora_args=(gate_up, down))
        step.kernels.moe.select_experts(routing, step.tokens.positions, self._router)
        step.kernels.moe.fused_moe(x, experts, routing, total)


class MoE(_Routed):
    """With a shared expert, if the model has one."""

    def __init__(self, builder: Builder, layer: str, index: int, spec: MoESpec) -> None:
        add, names, hidden = builder.table.add, builder.spec.names, builder.spec.hidden_size
        super().__init__(builder, f"{layer}.{names.moe}.experts", index, spec)
        router, each = f"{layer}.{names.moe}.{names.router}", (spec.experts,)
        self._add_router(builder, router, spec, is_linear=False)
        self._router = Router(
            spec.renormalize,
            spec.sigmoid,
            spec.groups,
            spec.scale,
            bias=add(f"{router}.bias", each) if spec.clamp else None,
            correction=add(f"{router}.e_score_correction_bias", each, torch.float32) if spec.sigmoid else None,
        )
        self._shared, self._shared_gate = None, None
        if spec.shared_size:
            self._shared = Mlp(builder, f"{layer}.{names.shared_expert}", spec.shared_size)
            if spec.shared_gate:
                self._shared_gate = add(f"{layer}.{names.shared_expert}_gate.weight", (1, hidden))

    def forward(self, x: Normed, step: Step, after: Next) -> Normed:
        x = step.norm(self.norm) if x.parts else x
        total = step.begin_sum()
        if self._shared is not None:
            inner = self._shared.inner(x, step)
            if self._shared_gate is not None:
                step.kernels.layers.gate_tokens(inner, x.values, self._shared_gate)
            step.kernels.layers.add(
                inner, step.row_parallel(self._shared.down), total, step.scratch, self.first_weight[:0]
            )
        self._add_experts(x.values, x.values, step, total)
        return step.end_sum(self, after)


class MoEBesideMlp(_Routed):
    """The branch is the sum of a dense MLP's output and of the experts', each with its own norms before and after."""

    def __init__(self, builder: Builder, layer: str, index: int, spec: MoESpec) -> None:
        super().__init__(builder, f"{layer}.experts", index, spec)
        add, hidden = builder.table.add, builder.spec.hidden_size
        self._mlp = Mlp(builder, f"{layer}.mlp", builder.spec.intermediate_size[index])
        self._add_router(builder, f"{layer}.router.proj", spec, is_linear=True)
        self._router_norm = RMSNorm(add(f"{layer}.router.scale", (hidden,)), builder.spec.norm_eps)
        expert_scales = add(f"{layer}.router.per_expert_scale", (spec.experts,))
        self._router = Router(spec.renormalize, logit_scale=hidden**-0.5, expert_scales=expert_scales)
        self._before_experts = builder.norm(f"{layer}.pre_feedforward_layernorm_2", hidden)
        self._after_mlp = builder.norm(f"{layer}.post_feedforward_layernorm_1", hidden)
        self._after_experts = builder.norm(f"{layer}.post_feedforward_layernorm_2", hidden)
        self._buffers = [
            builder.buffer(name, hidden) for name in ("router's input", "experts' input", "experts' output")
        ]

    def forward(self, x: Normed, step: Step, after: Next) -> Normed:
        ops, dense = step.kernels.layers, step.branch
        routed_by, inputs, routed = (step.buffers[buffer] for buffer in self._buffers)
        assert dense is not None
        ops.project_branch(
            self._mlp.inner(x, step), step.row_parallel(self._mlp.down), dense, step.scratch, self.first_weight
        )
        step.all_reduce(dense)
        ops.rms_norm(dense, self._after_mlp, dense)
        ops.rms_norm(step.hidden, self._router_norm, routed_by)
        ops.rms_norm(step.hidden, self._before_experts, inputs)
        self._add_experts(routed_by, inputs, step, routed.zero_())
        step.all_reduce(routed)
        ops.add_branch(routed, self._after_experts, 1.0, dense, None, dense)
        return step.add_branch(self, after)


def _experts(builder: Builder, prefix: str, spec: MoESpec) -> Experts:
    table, hidden, inner = builder.table, builder.spec.hidden_size, spec.intermediate_size
    activation, transposed = builder.spec.activation, spec.clamp is not None

    gated = ["up_proj"] if activation == "relu2" else ["gate_proj", "up_proj"]
    # A live model has all experts in one tensor, and a checkpoint one for each part of each.
    names = [f"{prefix}.{expert}.{part}.weight" for expert in range(spec.experts) for part in (*gated, "down_proj")]
    stacks = f"{prefix}.{'gate_up_proj' if len(gated) == 2 else 'up_proj'}", f"{prefix}.down_proj"
    method = builder.method_for(stacks if transposed else names, math.gcd(hidden, inner), transposed)

    def stack(name: str, parts: list[str], rows: int, inputs: int) -> Stored:
        outputs, segments = len(parts) * rows, (1,) if transposed else (1,) * len(parts)
        shape = (spec.experts, inputs, outputs) if transposed else (spec.experts, outputs, inputs)
        whole = table.stack({name: shape}, method)
        table.set_segments(name, segments)
        projection = Projection(inputs, {name: outputs}, segments, True, spec.experts, transposed)
        builder.projections[id(whole.weight)] = projection
        if not transposed:
            table.divide(name, [f"{prefix}.{expert}.{part}.weight" for expert in range(spec.experts) for part in parts])
        return whole

    gate_up, gate_up_scales = stack(stacks[0], gated, inner, hidden)
    down, down_scales = stack(stacks[1], ["down_proj"], hidden, inner)
    scales = None if gate_up_scales is None or down_scales is None else (gate_up_scales, down_scales)
    if not transposed:
        return Experts(gate_up, down, activation, format=method.format, scales=scales)
    gate_up_bias = table.add(f"{prefix}.gate_up_proj_bias", (spec.experts, 2 * inner))
    down_bias = table.add(f"{prefix}.down_proj_bias", (spec.experts, hidden))
    return Experts(
        gate_up, down, activation, spec.clamp, transposed, gate_up_bias, down_bias, None, method.format, scales
    )
