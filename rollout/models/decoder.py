"""Our own forward pass, over a flat list of tokens. Its layers are made of `blocks/`, as `families/` say."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rollout.attention import Attention
from rollout.attention.recurrent import Recurrence
from rollout.common.step import BatchLimits
from rollout.kernels import Kernels
from rollout.kernels.fp8.reference import Rows
from rollout.kernels.lora.reference import LoRAArgs, LoRABlocks
from rollout.kernels.moe.reference import Routing
from rollout.kernels.operands import M_PADDING, Scratch
from rollout.kernels.tables import RowTables, StepTokens
from rollout.layers.rope import rope_table
from rollout.layers.vocab_parallel import VocabParallel
from rollout.memory import Region
from rollout.models.blocks.step import Next, Step
from rollout.models.decoder_spec import DecoderSpec
from rollout.models.decoder_weights import DecoderWeights
from rollout.models.network import ImageTokens
from rollout.models.parameters import Weights

_DEQUANTIZED = 48 << 20  # values of a quantised matrix at a time. With a third of that, a layer took 8% to 19% longer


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
        cache_scales: Sequence[Tensor],
    ) -> None:
        assert weights.decoder is not None
        self._weights = weights
        self._parameters = weights.decoder
        self._kernels = kernels
        self._tables = tables
        self._caches, self._cache_scales = caches, cache_scales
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
        self._window_slots = region.take((lines,), torch.int32) if limits.window_table else None
        self._adapters = {key: LoRAArgs(lora_blocks, place) for key, place in weights.adapters.layout.places.items()}
        self.work: int | None = _work(weights.decoder)

        def buffer(*shape: int, dtype: torch.dtype = weights.dtype) -> Tensor:
            return region.take((lines, *shape), dtype)

        self.hidden = buffer(spec.hidden_size)  # the residual stream
        self._buffers = {
            each: buffer(*each.shape, dtype=each.dtype or weights.dtype) for each in weights.decoder.buffers
        }
        self._gemm_inputs = [self.hidden, *(tensor for each, tensor in self._buffers.items() if each.gemm_input)]
        aligned = all(x[0].nbytes % 16 == 0 for x in self._gemm_inputs)
        self._scratch = new_scratch(
            kernels, region, buffer(spec.hidden_size), aligned, spec, weights.quantization is not None
        )
        projections = weights.decoder.projections.values()
        if weights.quantization is not None and not kernels.batch_invariant:
            shapes = [(sum(each.modules.values()), each.inputs) for each in projections if not each.experts]
            cells = max(min(outputs + 64, _DEQUANTIZED // inputs) * inputs for outputs, inputs in shapes)
            self._scratch = self._scratch._replace(dequantized=region.take((cells,), weights.dtype))
        if weights.spec.quantization.fp8 and weights.dtype.itemsize == 2:
            widest = max(each.inputs for each in projections)
            room = Rows(buffer(widest, dtype=torch.uint8), buffer(1, dtype=torch.float32))
            self._scratch = self._scratch._replace(fp8_inputs=room)
        self._final = self._scratch.normed  # the input of the head, in its dtype
        self._head_halves = None  # not in the layers' scratch, whose routers call `head` too
        if weights.embedding.dtype != weights.dtype:
            self._final = buffer(spec.hidden_size, dtype=weights.embedding.dtype)
            if weights.dtype == torch.bfloat16:
                self._head_halves = region.take((2, lines, spec.hidden_size), weights.dtype)
        apart = spec.norms.after_attention is not None or spec.scales.branch != 1
        self._branch = buffer(spec.hidden_size) if apart else None
        # Rounded as transformers does for Gemma.
        self._embedding_scale = torch.tensor(spec.scales.embedding, dtype=weights.dtype, device="cpu").item()
        ids = torch.arange(weights.spec.vocab_size, dtype=torch.int32, device=weights.device)
        for token, alias in spec.token_aliases:
            ids[token] = alias
        self._aliases = ids if spec.token_aliases else None
        self._vocab = None
        if group is not None:
            has_head = weights.head is not None
            self._vocab = VocabParallel(group, weights.embedding, ids, limits, region, has_head)
        self.routes: Tensor | None = None
        self._routing: Routing | None = None
        moe = spec.moe
        if moe is not None:
            self.routes = region.take((len(moe.layers), lines, moe.top_k), torch.int32)
            self._routing = Routing(
                logits=buffer(moe.experts, dtype=torch.float32),
                topk_ids=self.routes,
                topk_weights=buffer(moe.top_k, dtype=torch.float32),
                counts=region.take((moe.experts,), torch.int32),
                sorted_ids=region.take((moe.experts, lines), torch.int32),
                gated=buffer(moe.top_k, moe.intermediate_size),
                outputs=buffer(moe.top_k, spec.hidden_size),
            )

    def forward(self, tokens: StepTokens, attention: Attention, use_lora: bool, images: ImageTokens | None) -> None:
        step = self._begin(tokens, attention, use_lora, images)
        attention.begin(tokens)
        self._run_layers(step, images)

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
        """The kernels change at 8, 16, 32 and each multiple of 64; those of experts and FP8 at doublings too."""
        tokens.rows.fill_(self._tables.rows - 1)  # which has always finished
        most = len(tokens.rows)
        counts = 8, 16, 32, *range(64, 1024 + 128, 64), *(1 << power for power in range(11, most.bit_length())), most
        for count in sorted({min(count, most) for count in counts}):
            self._run_layers(self._begin(tokens.first(count), None, use_lora, None), None)

    def reset(self) -> None:
        self._scratch.arrivals.zero_()
        for tensor in self._gemm_inputs if self._recurrence is not None else ():
            tensor.zero_()  # recurrent layers write nothing for padding
        if self.routes is not None:
            self.routes.fill_(-1)  # dense layers leave theirs so

    def _head(self, x: Tensor, out: Tensor) -> None:
        scratch = self._scratch._replace(normed=x, head_halves=self._head_halves)
        self._kernels.layers.head(x, self._weights.head, out, scratch)

    def _embed(self, tokens: StepTokens) -> None:
        hidden = self.hidden[: len(tokens.rows)]
        if self._vocab is None:
            self._kernels.embedding.embed(self._tables, tokens, self._parameters.embedding, hidden, self._aliases)
        else:
            self._vocab.embed(self._kernels, self._tables, tokens, hidden, self._final[: len(hidden)])
        if self._embedding_scale != 1:
            hidden *= self._embedding_scale

    def _begin(
        self, tokens: StepTokens, attention: Attention | None, use_lora: bool, images: ImageTokens | None
    ) -> Step:
        """Find the tokens' positions, and embed them."""
        self._embed(tokens)
        count, routing = len(tokens.rows), self._routing
        if routing is not None:
            by_token = ("logits", "topk_weights", "gated", "outputs")
            lines = {name: getattr(routing, name)[:count] for name in by_token}
            routing = routing._replace(topk_ids=routing.topk_ids[:, :count], **lines)
        rope_tokens = window_tokens = self._rope_positions(tokens, images)
        if self._window_slots is not None:
            window_tokens = rope_tokens._replace(slots=self._window_slots[:count])
            self._kernels.embedding.window_slots(self._tables, tokens, window_tokens.slots)
        step = Step(
            kernels=self._kernels,
            tokens=tokens,
            rope_tokens=rope_tokens,
            window_tokens=window_tokens,
            ropes=self._ropes,
            attention=attention,
            recurrence=None if attention is None else self._recurrence,
            caches=self._caches,
            cache_scales=self._cache_scales,
            lookahead=None if images is None else images.lookahead,
            hidden=self.hidden[:count],
            branch=None if self._branch is None else self._branch[:count],
            branch_scale=self._parameters.spec.scales.branch,
            buffers={each: tensor[:count] for each, tensor in self._buffers.items()},
            scratch=self._scratch._replace(normed=self._scratch.normed[:count]),
            routing=routing,
            adapters=self._adapters if use_lora else {},
            group=self._group,
        )
        if images is not None:
            step.hidden[images.lines] = images.features[0]
        if self._parameters.per_layer is not None:
            self._parameters.per_layer.embed(step, self._tables, self._aliases)
        return step

    def _run_layers(self, step: Step, images: ImageTokens | None) -> None:
        layers, final_norm, head = self._parameters.layers, self._parameters.norm, self._weights.head
        following = [Next(block.norm, block.first_weight) for blocks in layers for block in blocks]
        following.append(Next(final_norm, final_norm.weight if head is None else head))
        after = following.pop(0)
        x = step.norm(after.norm)
        for index, blocks in enumerate(layers):
            for block in blocks:
                after = following.pop(0)
                x = block.forward(x, step, after)
            if images is not None and index + 1 < len(images.features):
                step.hidden[images.lines] += images.features[index + 1]
                x = step.norm(after.norm)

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
            table = max(self._ropes, key=lambda rope: rope.shape[1])  # the one that these families have
            table[own] = table.gather(0, images.axes[self._axes].T)
            indices[images.mrope_rows] = own.int()
        return tokens._replace(positions=indices)


def new_scratch(
    kernels: Kernels, region: Region, normed: Tensor, aligned: bool, spec: DecoderSpec, quantized: bool
) -> Scratch:
    squares, partial, arrivals = kernels.layers.scratch_size(spec.hidden_size)
    return Scratch(
        normed=normed,
        gate_up=normed[:0],
        squares=region.take((squares,), torch.float32),
        partial=region.take((partial,), torch.float32),
        arrivals=region.take((arrivals,), torch.int32),
        aligned=aligned,
        batch_invariant=kernels.batch_invariant,
        quantized=quantized,
        activation=spec.activation,
    )


def _work(parameters: DecoderWeights) -> int:
    linears = [each for each in parameters.projections.values() if not each.parameter]
    dense = sum(each.inputs * sum(each.modules.values()) for each in linears)
    moe = parameters.spec.moe
    if moe is None:
        return dense
    return dense + sum(moe.layers) * moe.top_k * 3 * moe.intermediate_size * parameters.spec.hidden_size
