"""Self-attention over paged keys and values."""

from __future__ import annotations

import math

from rollout.kernels.attention.reference import ScoreMod
from rollout.kernels.operands import Normed, RopeArgs
from rollout.models.blocks.builder import Builder
from rollout.models.blocks.step import Block, Next, Step
from rollout.models.mixers import AttentionSpec


class SelfAttention(Block):
    def __init__(self, builder: Builder, layer: str, index: int, spec: AttentionSpec) -> None:
        model, (heads, kv_heads, dim) = builder.spec, spec.cache.shape
        prefix, queries, keys = f"{layer}.{model.names.attention}", heads * dim, kv_heads * dim
        self._spec, self._index, self._interleaved = spec, index, model.interleaved_rope
        self._cache = model.cached_layers.index(index if spec.source is None else spec.source)

        self._norms = None
        if spec.qk_norm is not None:
            q_name, k_name = (f"{prefix}.{name}" for name in model.names.qk_norms)
            q_size, k_size = (queries, keys) if spec.qk_norm == "whole" else (dim, dim)
            q_norm = builder.norm(q_name, q_size)
            self._norms = q_norm, builder.norm(k_name, k_size) if spec.source is None else q_norm
        parts = {"q_proj": queries * (1 + spec.output_gate)}
        if spec.source is None:
            parts |= {"k_proj": keys} if spec.keys_as_values else {"k_proj": keys, "v_proj": keys}
        width = sum(parts.values())
        outputs, segments = ({"qkv_proj": width}, tuple(parts.values())) if model.fused_qkv else (parts, (1,))
        self._input = builder.linear(prefix, outputs, model.hidden_size, model.biases.qkv, segments)
        self._output = builder.linear(prefix, {model.names.output: model.hidden_size}, queries, model.biases.output)
        self.first_weight = self._input.weight

        sinks = builder.table.add(f"{prefix}.sinks", (heads,)) if spec.sinks else None
        scale = model.scales.scores
        usual = scale is None or math.isclose(scale, dim**-0.5)
        self._score_mod = ScoreMod(None if usual else scale, model.scales.score_cap, sinks)
        # Only a plain softmax is blind to what all keys have in common.
        plain = sinks is None and not model.scales.score_cap and self._norms is None and spec.source is None
        bias = self._input.bias
        self._key_bias = bias[parts["q_proj"] :][:keys] if plain and bias is not None else None
        self._qkv = builder.buffer("qkv", *spec.cache.qkv_shape)
        self._projected = None if width == queries + 2 * keys else builder.buffer("projected", width // dim, dim)
        self._attended = builder.buffer("attended", heads, dim, gemm_input=True)

    def forward(self, x: Normed, step: Step, after: Next) -> Normed:
        ops, qkv, attended = step.kernels.layers, step.buffers[self._qkv], step.buffers[self._attended]
        rope_args = RopeArgs(
            step.rope_tokens if self._spec.cache.window is None else step.window_tokens,
            step.ropes[self._index],
            self._norms,
            step.caches[self._cache],
            None if self._projected is None else step.buffers[self._projected],
            self._interleaved,
            self._spec.value_norm,
        )
        if step.cache_scales:
            rope_args = rope_args._replace(cache_scales=step.cache_scales[self._cache], key_bias=self._key_bias)
        if self._norms is not None and self._spec.qk_norm == "whole":
            queries, keys = (len(norm.weight) for norm in self._norms)
            parts = step.project(x, self._input, qkv, self._output.weight).flatten(1).split([queries, keys, keys], 1)
            for part, norm in zip(parts, self._norms, strict=False):
                ops.rms_norm(part, norm, part)
            ops.rope_and_store_kv(qkv, rope_args._replace(norms=None))
        else:
            ops.project_qkv(x, step.adapted(self._input), qkv, rope_args, step.scratch, self._output.weight)
        if step.attention is not None:
            lookahead = step.lookahead if self._spec.bidirectional_images else None
            step.attention.attend(self._cache, qkv, attended, self._score_mod._replace(lookahead=lookahead))
        if self._spec.output_gate:
            ops.gate_heads(attended, rope_args.projected)
        return step.add(attended.flatten(1), self._output, self, after)
