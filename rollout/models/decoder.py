"""Our own forward pass, over a flat list of tokens. `families/` says which models it runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.attention import Attention
from rollout.attention.recurrent import Recurrence
from rollout.common.step import BatchLimits
from rollout.kernels import Kernels
from rollout.kernels.attention.reference import ScoreMod
from rollout.kernels.lora.reference import LoRAArgs, LoRABlocks
from rollout.kernels.moe.reference import Routing
from rollout.kernels.operands import M_PADDING, Linear, Normed, RMSNorm, RopeArgs, Scratch
from rollout.kernels.tables import RowTables, StepTokens
from rollout.layers.cache_spec import KVCacheSpec
from rollout.layers.rope import rope_table
from rollout.layers.vocab_parallel import VocabParallel
from rollout.memory import Region
from rollout.models.decoder_weights import DecoderWeights, Layer, Mlp, SelfAttention
from rollout.models.network import ImageTokens
from rollout.models.parameters import Weights


class _Mixing(NamedTuple):
    """The buffers between a layer's input and output projections."""

    projected: Tensor
    qkv: Tensor  # the same, unless that has gates between the queries
    mixed: Tensor  # [T, heads, dim]


class Decoder:
    def __init__(
        self,
        weights: Weights,
        kernels: Kernels,
        limits: BatchLimits,
        region: Region,
        tables: RowTables,
        caches: Sequence[Tensor],
        lora_blocks: LoRABlocks,
        recurrence: Recurrence | None,
    ) -> None:
        assert weights.decoder is not None
        self._weights = weights
        self._parameters = weights.decoder
        self._kernels = kernels
        self._tables = tables
        self._caches = caches
        self._recurrence = recurrence
        self._group = group = weights.ranks.group
        self._context = limits.context
        spec, lines = weights.decoder.spec, -(-limits.tokens // M_PADDING) * M_PADDING
        # In torch's own memory: no release may take it, because no update would bring it back. The lines after the
        # context's are for the tokens of images.
        positions = limits.context + (lines if spec.rope_axes else 0)
        tables_of = {rope: rope_table(rope, positions).to(weights.device) for rope in set(spec.rope)}
        self._ropes = [tables_of[rope] for rope in spec.rope]  # by layer
        self._axes = None if spec.rope_axes is None else torch.tensor(2 * spec.rope_axes, device=weights.device)
        self._rope_indices = region.take((lines,), torch.int32)  # each token's line of that table
        self._with_lora = [_with_lora(layer, weights, lora_blocks) for layer in self._parameters.layers]
        self.work: int | None = _work(weights.decoder)

        def buffer(*shape: int, dtype: torch.dtype = weights.dtype) -> Tensor:
            return region.take((lines, *shape), dtype)

        self.hidden = buffer(spec.hidden_size)  # the residual stream
        self._mixing: dict[object, _Mixing] = {}  # by a layer's kind
        for kind in dict.fromkeys(spec.attention):
            if isinstance(kind, KVCacheSpec):
                qkv = buffer(*kind.qkv_shape)
                projected = buffer(spec.projection_width(kind) // kind.dim, kind.dim) if spec.output_gate else qkv
                self._mixing[kind] = _Mixing(projected, qkv, buffer(kind.heads, kind.dim))
            else:
                projected = buffer(kind.width)
                self._mixing[kind] = _Mixing(projected, projected, buffer(kind.value_heads, kind.value_dim))
        # By the width of a dense MLP or of a shared expert: its gate and up, and their product.
        widths = dict.fromkeys(filter(None, (spec.intermediate_size, spec.moe.shared_size if spec.moe else 0)))
        self._gate_up = {width: buffer(2 * width) for width in widths}
        self._gated = {width: buffer(width) for width in widths}
        inputs = self.hidden, *(each.mixed for each in self._mixing.values()), *self._gated.values()
        squares, partial, arrivals = kernels.layers.scratch_size(spec.hidden_size)
        self._scratch = Scratch(
            normed=buffer(spec.hidden_size),
            gate_up=self.hidden[:0],
            squares=region.take((squares,), torch.float32),
            partial=region.take((partial,), torch.float32),
            arrivals=region.take((arrivals,), torch.int32),
            aligned=all(x[0].nbytes % 16 == 0 for x in inputs),
            batch_invariant=kernels.batch_invariant,
            fused=weights.decoder.method.fused,
            gelu=spec.gelu,
        )
        self._final = self._scratch.normed  # the input of the head, in its dtype
        if weights.embedding.dtype != weights.dtype:
            self._final = buffer(spec.hidden_size, dtype=weights.embedding.dtype)
        # A branch that is normed or scaled before it is added cannot go straight into the residual stream.
        apart = spec.norms.after_attention is not None or spec.scales.branch != 1
        self._branch = buffer(spec.hidden_size) if apart else None
        self._score_mod = ScoreMod(spec.scales.scores, spec.scales.score_cap)
        if spec.scales.scores is not None and math.isclose(spec.scales.scores, spec.paged[0].dim ** -0.5):
            self._score_mod = self._score_mod._replace(scale=None)
        # Rounded as transformers does for Gemma.
        self._embedding_scale = torch.tensor(spec.scales.embedding, dtype=weights.dtype, device="cpu").item()
        self._vocab = None
        if group is not None:
            has_head = weights.head is not None
            self._vocab = VocabParallel(group, weights.embedding, weights.spec.vocab_size, limits, region, has_head)
        self.routes: Tensor | None = None
        moe = spec.moe
        if moe is not None:
            self.routes = region.take((len(moe.layers), lines, moe.top_k), torch.int32)
            self._routing = Routing(
                logits=buffer(moe.experts, dtype=torch.float32),
                topk_ids=self.routes[0],
                topk_weights=buffer(moe.top_k, dtype=torch.float32),
                counts=region.take((moe.experts,), torch.int32),
                sorted_ids=region.take((moe.experts, lines), torch.int32),
                gated=buffer(moe.top_k, moe.intermediate_size),
                outputs=buffer(moe.top_k, spec.hidden_size),
            )

    def forward(self, tokens: StepTokens, attention: Attention, use_lora: bool, images: ImageTokens | None) -> None:
        self._embed(tokens)
        attention.begin(tokens)
        self._run_layers(tokens, attention, use_lora, images)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        out = out[: len(hidden)]
        if self._vocab is None:
            self._head(self.final(hidden), out)
        else:
            with self._weights.ranks.lockstep(Decoder.contribute_logits, len(hidden)):
                self._vocab.logits(self.final(hidden), self._head, out)
        scales = self._parameters.spec.scales
        if scales.logit_cap:
            out.mul_(scales.logits / scales.logit_cap).tanh_().mul_(scales.logit_cap)
        elif scales.logits != 1:
            out.mul_(scales.logits)
        return out

    def contribute_logits(self, count: int) -> None:
        """A worker's part in `logits`."""
        assert self._vocab is not None
        self._vocab.logits(self._final[:count], self._head, out=self._final[:0])

    def final(self, hidden: Tensor) -> Tensor:
        values: Tensor = self._kernels.layers.rms_norm(hidden, self._parameters.norm, self._final[: len(hidden)])[0]
        return values

    def warm_up(self, tokens: StepTokens, use_lora: bool) -> None:
        """The kernels change at 8, at 16 and at each multiple of 64; those of experts also for many more tokens."""
        tokens.rows.fill_(self._tables.rows - 1)  # which has always finished
        most = len(tokens.rows)
        for count in sorted({min(count, most) for count in (8, 16, *range(64, 1024 + 128, 64), most)}):
            self._embed(tokens.first(count))
            self._run_layers(tokens.first(count), None, use_lora, None)

    def reset(self) -> None:
        self._scratch.arrivals.zero_()
        for buffers in self._mixing.values() if self._recurrence is not None else ():
            buffers.mixed.zero_()  # recurrent layers write nothing for padding
        if self.routes is not None:
            self.routes.fill_(-1)  # dense layers leave theirs so

    def _head(self, x: Tensor, out: Tensor) -> None:
        self._kernels.layers.head(x, self._weights.head, out, self._scratch._replace(normed=x))

    def _embed(self, tokens: StepTokens) -> None:
        hidden = self.hidden[: len(tokens.rows)]
        if self._vocab is None:
            self._kernels.embedding.embed(self._tables, tokens, self._parameters.embedding, hidden)
        else:
            self._vocab.embed(self._kernels, self._tables, tokens, hidden, self._final[: len(hidden)])
        if self._embedding_scale != 1:
            hidden *= self._embedding_scale

    def _run_layers(
        self, tokens: StepTokens, attention: Attention | None, use_lora: bool, images: ImageTokens | None
    ) -> None:
        """Without `attention`, tokens are not mixed, which serves to compile the other kernels."""
        ops, parameters = self._kernels.layers, self._parameters
        spec, count = parameters.spec, len(tokens.rows)
        layers = self._with_lora if use_lora else parameters.layers
        hidden = self.hidden[:count]
        scratch = self._scratch._replace(normed=self._scratch.normed[:count])
        mixing = {kind: _Mixing(*(each[:count] for each in buffers)) for kind, buffers in self._mixing.items()}
        rope_tokens = self._rope_positions(tokens, images)
        caches = enumerate(self._caches)
        states = iter(() if self._recurrence is None else self._recurrence.states)
        after: list[tuple[RMSNorm | None, Tensor]] = [
            (layer.attention_norm, layer.input.weight) for layer in layers[1:]
        ]
        after.append((parameters.norm, parameters.norm.weight if self._weights.head is None else self._weights.head))
        if images is not None:
            hidden[images.lines] = images.features[0]
        x = self._norm(hidden, layers[0].attention_norm, scratch)
        for index, (layer, (next_norm, next_weight)) in enumerate(zip(layers, after, strict=True)):
            projected, qkv, mixed = mixing[spec.attention[index]]
            if isinstance(layer.mixer, SelfAttention):
                cache_index, cache = next(caches)
                gated = projected if spec.output_gate else None
                norms = layer.mixer.qk_norms
                rope_args = RopeArgs(rope_tokens, self._ropes[index], norms, cache, gated, spec.interleaved_rope)
                self._project_qkv(x, layer, qkv, rope_args, scratch)
                if attention is not None:
                    attention.attend(cache_index, qkv, mixed, self._score_mod)
                if gated is not None:
                    ops.gate_heads(mixed, gated)
            else:
                ops.project(x, layer.input, projected, scratch, next_weight=layer.output.weight)
                if attention is not None and self._recurrence is not None:
                    arguments = layer.mixer, next(states), tokens, self._recurrence.sequences
                    self._kernels.gated_delta.gated_delta(projected, *arguments, mixed.flatten(1))
            mlp = layer.mlp
            first_weight = layer.first_mlp_weight
            x = self._add(mixed.flatten(1), layer.output, layer.post_norms[0], layer.mlp_norm, scratch, first_weight)
            if layer.experts is not None:
                x = self._norm(hidden, layer.mlp_norm, scratch) if x.parts else x
                self._moe(x.values, layer, index, tokens, scratch)
                x = self._norm(hidden, next_norm, scratch)
            elif mlp is not None:
                activated = self._gate(x, mlp, spec.intermediate_size, scratch)
                x = self._add(activated, mlp.down, layer.post_norms[1], next_norm, scratch, next_weight)
            if images is not None and index + 1 < len(images.features):
                hidden[images.lines] += images.features[index + 1]
                x = self._norm(hidden, next_norm, scratch)

    def _norm(self, hidden: Tensor, norm: RMSNorm | None, scratch: Scratch) -> Normed:
        return Normed(hidden) if norm is None else self._kernels.layers.rms_norm(hidden, norm, scratch.normed)

    def _project_qkv(self, x: Normed, layer: Layer, qkv: Tensor, rope_args: RopeArgs, scratch: Scratch) -> None:
        ops = self._kernels.layers
        if rope_args.norms is None or self._parameters.spec.qk_norm == "head":
            ops.project_qkv(x, layer.input, qkv, rope_args, scratch, next_weight=layer.output.weight)
            return
        ops.project(x, layer.input, qkv.flatten(1), scratch, next_weight=layer.output.weight)
        queries, keys = (len(norm.weight) for norm in rope_args.norms)
        for part, norm in zip(qkv.flatten(1).split([queries, keys, keys], 1), rope_args.norms, strict=False):
            ops.rms_norm(part, norm, part)
        ops.rope_and_store_kv(qkv, rope_args._replace(norms=None))

    def _gate(self, x: Normed, mlp: Mlp, width: int, scratch: Scratch) -> Tensor:
        count = len(x.values)
        out, scratch = self._gated[width][:count], scratch._replace(gate_up=self._gate_up[width][:count])
        self._kernels.layers.project_gated(x, mlp.gate_up, out, scratch, next_weight=mlp.down.weight)
        return out

    def _add(
        self,
        x: Tensor,
        layer: Linear,
        post_norm: RMSNorm | None,
        norm: RMSNorm | None,
        scratch: Scratch,
        next_weight: Tensor,
    ) -> Normed:
        """The last projection of attention or of a dense MLP, its all-reduce, the residual's add, and the next norm."""
        ops, hidden = self._kernels.layers, self.hidden[: len(x)]
        if self._weights.ranks.rank:  # rank 0 alone brings the bias and the residual into the sum
            layer = layer._replace(bias=None)
        if self._branch is not None:
            branch = self._branch[: len(x)]
            ops.project_branch(x, layer, branch, scratch, next_weight)
            if self._group is not None:
                self._group.all_reduce(branch)
            return ops.add_branch(branch, post_norm, self._parameters.spec.scales.branch, hidden, norm, scratch.normed)
        if self._group is None:
            return ops.add_and_norm(x, layer, hidden, norm, scratch, next_weight)
        if self._group.rank:
            hidden.zero_()
        ops.add(x, layer, hidden, scratch, next_weight)
        self._group.all_reduce(hidden)
        return ops.rms_norm(hidden, norm, scratch.normed)

    def _moe(self, x: Tensor, layer: Layer, index: int, tokens: StepTokens, scratch: Scratch) -> None:
        experts, moe = layer.experts, self._parameters.spec.moe
        assert self.routes is not None
        assert experts is not None
        assert moe is not None
        whole, count = self._routing, len(x)
        routing = whole._replace(
            logits=whole.logits[:count],
            topk_ids=self.routes[index, :count],
            topk_weights=whole.topk_weights[:count],
            gated=whole.gated[:count],
            outputs=whole.outputs[:count],
        )
        self._kernels.layers.head(x, experts.router, routing.logits, scratch)
        self._kernels.moe.topk_softmax(routing, tokens.positions, experts.renormalize)
        hidden = self.hidden[:count]
        if self._weights.ranks.rank:
            hidden.zero_()
        if layer.mlp is not None:
            shared = self._gate(Normed(x), layer.mlp, moe.shared_size, scratch)
            self._kernels.layers.gate_tokens(shared, x, layer.shared_gate)
            self._kernels.layers.add(shared, layer.mlp.down, hidden, scratch, next_weight=experts.router[:0])
        self._kernels.moe.fused_moe(x, experts, routing, hidden)
        if self._group is not None:
            self._group.all_reduce(hidden)

    def _rope_positions(self, tokens: StepTokens, images: ImageTokens | None) -> StepTokens:
        """The tokens with their lines of the RoPE table as positions. An image takes fewer of those than tokens."""
        if self._axes is None:
            return tokens
        indices = torch.index_select(
            self._tables.rope_shift, 0, tokens.rows, out=self._rope_indices[: len(tokens.rows)]
        )
        indices += tokens.positions
        if images is not None:
            own = torch.arange(self._context, self._context + len(images.mrope_rows), device=indices.device)
            table = self._ropes[0]  # which every layer of these families has
            table[own] = table.gather(0, images.axes[self._axes].T)
            indices[images.mrope_rows] = own.int()
        return tokens._replace(positions=indices)


def _with_lora(layer: Layer, weights: Weights, lora_blocks: LoRABlocks) -> Layer:
    def adapt(linear: Linear) -> Linear:
        return linear._replace(lora_args=LoRAArgs(lora_blocks, weights.adapters.layout.places[id(linear.weight)]))

    mlp = None if layer.mlp is None else Mlp(*map(adapt, layer.mlp))
    return layer._replace(input=adapt(layer.input), output=adapt(layer.output), mlp=mlp)


def _work(parameters: DecoderWeights) -> int:
    dense = sum(each.inputs * sum(each.modules.values()) for each in parameters.projections.values())
    moe = parameters.spec.moe
    if moe is None:
        return dense
    return dense + sum(moe.layers) * moe.top_k * 3 * moe.intermediate_size * parameters.spec.hidden_size
