"""Multi-head latent attention (MLA), in the absorbed form that `kernels.latent` describes, for prompts too."""

from __future__ import annotations

from rollout.kernels.attention.reference import ScoreMod
from rollout.kernels.latent.reference import UpProjection
from rollout.kernels.operands import Normed, RopeArgs
from rollout.layers.lora_layout import Projection
from rollout.models.blocks.builder import Builder
from rollout.models.blocks.step import Block, Next, Step
from rollout.models.mixers import LatentSpec

_EPS = 1e-6  # of the two inner norms, whatever the configuration says


class LatentAttention(Block):
    def __init__(self, builder: Builder, layer: str, index: int, spec: LatentSpec) -> None:
        model, prefix, heads = builder.spec, f"{layer}.self_attn", spec.heads
        self._spec, self._index, self._interleaved = spec, index, model.interleaved_rope
        self._cache = model.cached_layers.index(index)
        self._score_mod = ScoreMod(model.scales.scores)

        query_dim = spec.key_dim + spec.rotary_dim
        parts = {"q_proj": heads * query_dim} if spec.query_rank is None else {"q_a_proj": spec.query_rank}
        parts["kv_a_proj_with_mqa"] = spec.cache.dim
        self._input = builder.linear(prefix, parts, model.hidden_size)
        self.first_weight = self._input.weight
        self._widths = list(parts.values())
        self._projected = builder.buffer("projected", sum(self._widths))
        if spec.query_rank is not None:
            self._query_norm = builder.norm(f"{prefix}.q_a_layernorm", spec.query_rank)._replace(eps=_EPS)
            self._query_up = builder.linear(prefix, {"q_b_proj": heads * query_dim}, spec.query_rank)
            self._low_rank = builder.buffer("low rank queries", spec.query_rank, gemm_input=True)
            self._queries = builder.buffer("queries", heads * query_dim)
        self._latent_norm = builder.norm(f"{prefix}.kv_a_layernorm", spec.latent)._replace(eps=_EPS)

        # It is multiplied head by head, and so by no linear method.
        rows = heads * (spec.key_dim + spec.value_dim)
        self._up = builder.table.add(f"{prefix}.kv_b_proj.weight", (rows, spec.latent))
        builder.projections[id(self._up)] = Projection(spec.latent, {f"{prefix}.kv_b_proj": rows})
        self._output = builder.linear(prefix, {"o_proj": model.hidden_size}, heads * spec.value_dim)
        self._absorbed = builder.buffer("absorbed queries", heads, spec.cache.dim)
        self._attended = builder.buffer("attended latents", heads, spec.latent)
        self._values = builder.buffer("attended", heads, spec.value_dim, gemm_input=True)

    def forward(self, x: Normed, step: Step, after: Next) -> Normed:
        spec, ops, buffers = self._spec, step.kernels.latent, step.buffers
        next_weight = self._up if spec.query_rank is None else self._query_up.weight
        queries, compressed = step.project(x, self._input, buffers[self._projected], next_weight).split(self._widths, 1)
        if spec.query_rank is not None:
            low_rank = step.kernels.layers.rms_norm(queries, self._query_norm, buffers[self._low_rank])
            queries = step.project(low_rank, self._query_up, buffers[self._queries], self._up)
        queries = queries.unflatten(1, (spec.heads, -1))

        absorbed, attended, values = buffers[self._absorbed], buffers[self._attended], buffers[self._values]
        up = UpProjection(self._up.view(spec.heads, -1, spec.latent), step.adapters.get(id(self._up)))
        rope_args = RopeArgs(
            step.rope_tokens, step.ropes[self._index], None, step.caches[self._cache], interleaved=self._interleaved
        )
        ops.store_latent(compressed, self._latent_norm, queries, absorbed, rope_args)
        ops.absorb_keys(queries[..., : spec.key_dim], up, absorbed[..., : spec.latent], step.kernels.batch_invariant)
        if step.attention is not None:
            step.attention.attend(self._cache, absorbed, attended, self._score_mod)
        ops.expand_values(attended, up, values, step.kernels.batch_invariant)
        return step.add(values.flatten(1), self._output, self, after)
