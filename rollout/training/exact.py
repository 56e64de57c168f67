"""A forward pass on the engine's own blocks and batch-invariant kernels, with the trainer's weights.

They are read as a push reads them, a layer at a time. So the logprobs have the bits of a deterministic engine's.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from rollout.attention import Setup, choose_backend, create_backend
from rollout.common.step import BatchLimits, StepPlan, default_page_size
from rollout.errors import UnsupportedError
from rollout.kernels import load_kernels
from rollout.kernels.attention.reference import NO_SCORE_MOD, ScoreMod
from rollout.kernels.operands import M_PADDING, RMSNorm, Scratch
from rollout.kernels.tables import RowTables, StepTokens
from rollout.layers.linear import Shapes
from rollout.layers.parameter_table import ParameterTable
from rollout.layers.quantization import Quantization
from rollout.layers.rope import rope_table
from rollout.memory import Region
from rollout.models.blocks.builder import Builder
from rollout.models.blocks.step import Next, Step
from rollout.models.decoder import new_scratch
from rollout.models.decoder_spec import DecoderSpec
from rollout.models.decoder_weights import layer_blocks
from rollout.models.families.family import PRE_NORMS, Scales
from rollout.models.layout import HEAD
from rollout.models.mixers import AttentionSpec
from rollout.training.batch import Batch
from rollout.training.packing import Packing
from weight_sync.sources.model import ModelSource

_HEAD_LINES = 1024
_MOST_CELLS = 1 << 31  # of a matrix that the GEMM reads or writes


def check_exact(spec: DecoderSpec) -> None:
    # With other norms or scales, the engine takes a layer's input from a sum that it never rounds.
    plain = spec.norms == PRE_NORMS and spec.scales == Scales() and spec.moe is None
    if not plain or not all(isinstance(mixer, AttentionSpec) for mixer in spec.attention):
        raise UnsupportedError(
            "exact=True covers dense pre-norm models with plain attention: not experts, recurrent layers, MLA, or "
            "norms and scales on a branch"
        )


class _Temporaries:
    """Stands in for a region."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(tuple(shape), dtype=dtype, device=self._device)


class _TreeAttention:
    """The engine's attention. Each branch is a row, whose pages get a copy of the keys and values that it shares."""

    capturable = follows_device = False

    def __init__(self, spec: DecoderSpec, packing: Packing, dtype: torch.dtype, device: torch.device) -> None:
        paths, shared = (
            [branch.path for branch in packing.branches],
            np.array([branch.shared for branch in packing.branches], np.int32),
        )
        lengths, size = np.array([len(path) for path in paths], np.int32), default_page_size(device.type)
        limits, rows = (
            BatchLimits(len(paths), int(lengths.max()), size, len(packing.ids)),
            np.arange(len(paths), dtype=np.int32),
        )
        region = cast(Region, _Temporaries(device))
        pages = -(-lengths // size)
        first_pages = pages.cumsum() - pages
        page_table = np.minimum(first_pages[:, None] + np.arange(limits.row_pages), pages.sum() - 1).astype(np.int32)
        tables = RowTables(region, limits)
        tables.pages[: len(paths)] = torch.from_numpy(page_table)

        of_token = np.repeat(rows, lengths - shared)
        slots = first_pages[of_token] * size + packing.positions
        columns = of_token, lengths[of_token] - packing.positions, packing.positions, slots
        self.tokens = StepTokens(*(torch.from_numpy(each.astype(np.int32)).to(device) for each in columns))
        sources = np.concatenate([slots[path[:count]] for path, count in packing.branches])
        targets = np.concatenate(
            [first * size + np.arange(count) for first, count in zip(first_pages, shared, strict=True)]
        )
        self._sources, self._targets = (
            torch.from_numpy(np.stack(np.divmod(each, size))).to(device) for each in (sources, targets)
        )

        # The layers take turns in one cache.
        cache = region.take((int(pages.sum()), *spec.paged[0].page_shape(size)), dtype)
        self.caches = [cache] * len(spec.paged)
        setup = Setup(spec.paged, self.caches, tables, limits, region, batch_invariant=True)
        self._backend = create_backend(choose_backend("auto", device), setup)
        self.prepare(StepPlan(rows, shared, lengths - shared, lengths, 0, page_table, []), None)
        self.begin(self.tokens)

    def prepare(self, plan: StepPlan, graph_size: int | None) -> None:
        self._backend.prepare(plan, graph_size)

    def begin(self, tokens: StepTokens) -> None:
        self._backend.begin(tokens)

    def attend(self, layer: int, qkv: Tensor, out: Tensor, score_mod: ScoreMod = NO_SCORE_MOD) -> None:
        cache = self.caches[layer]
        cache[self._targets[0], :, :, self._targets[1]] = cache[self._sources[0], :, :, self._sources[1]]
        self._backend.attend(layer, qkv, out, score_mod)


class ExactPass:
    def __init__(self, model: nn.Module, spec: DecoderSpec, device: torch.device, fp32_head: bool) -> None:
        try:
            self._reading = ModelSource(model).read()
        except ValueError as error:
            raise UnsupportedError(f"exact=True needs weights that a push can read: {error}") from error
        if self._reading.packed:
            raise UnsupportedError("exact=True does not cover a quantised model")
        autocast = torch.is_autocast_enabled(device.type)
        self.dtype = torch.get_autocast_dtype(device.type) if autocast else self._reading.dtype
        self._head_dtype = torch.float32 if fp32_head else self.dtype
        self._spec, self._device = spec, device
        self._kernels = load_kernels(choose_backend("auto", device) == "triton", batch_invariant=True)
        self.hidden_states: list[Tensor] = []  # [T, hidden] after each layer

    @torch.no_grad()
    def run(self, batch: Batch, temperature: float, keep_layers: bool) -> Tensor:
        """[R] logprobs."""
        with torch.autocast(self._device.type, enabled=False), torch.cuda.device_of(batch.lines):
            spec, count = self._spec, len(batch.packing.ids)
            embedding = f"{spec.prefix}.{spec.names.embedding}.weight"
            table = self._read([embedding], self._head_dtype)
            hidden = self._buffer(count, spec.hidden_size).copy_(
                table[torch.from_numpy(batch.packing.ids).to(self._device)]
            )
            self._run_layers(hidden, batch.packing, keep_layers)
            head = table if self._reading.tied else self._read([HEAD], self._head_dtype)
            return self._score(hidden, head, batch, temperature)

    def _run_layers(self, hidden: Tensor, packing: Packing, keep_layers: bool) -> None:
        spec, count = self._spec, len(hidden)
        attention = _TreeAttention(spec, packing, self.dtype, self._device)
        tables = {rope: rope_table(rope, int(packing.positions.max()) + 1).to(self._device) for rope in set(spec.rope)}
        step = None
        for index in range(len(spec.attention)):
            builder = Builder(spec, ParameterTable(self._allocate, self.dtype), Quantization())
            blocks = list(layer_blocks(builder, index, None))
            if step is None:  # the layers are all alike
                buffers = {each: self._buffer(count, *each.shape) for each in builder.buffers}
                inputs = [hidden, *(tensor for each, tensor in buffers.items() if each.gemm_input)]
                self._aligned = all(x[0].nbytes % 16 == 0 for x in inputs)
                step = Step(
                    kernels=self._kernels,
                    tokens=attention.tokens,
                    rope_tokens=attention.tokens,
                    window_tokens=attention.tokens,
                    ropes=[tables[rope] for rope in spec.rope],
                    attention=attention,
                    caches=attention.caches,
                    hidden=hidden,
                    buffers=buffers,
                    scratch=self._scratch(self._buffer(count, spec.hidden_size)),
                )
            x = step.norm(blocks[0].norm)
            # The next layer's norm has not been read yet, so the last block applies one that nobody needs.
            for block, following in zip(blocks, [*blocks[1:], blocks[-1]], strict=True):
                x = block.forward(x, step, Next(following.norm, following.first_weight))
            if keep_layers:
                self.hidden_states.append(hidden.clone())

    def _score(self, hidden: Tensor, head: Tensor, batch: Batch, temperature: float) -> Tensor:
        spec, kernels, logprobs = self._spec, self._kernels, [hidden.new_zeros(0, dtype=torch.float32)]
        norm = RMSNorm(
            self._read([f"{spec.prefix}.{spec.names.final_norm}.weight"], self.dtype), spec.norm_eps, spec.norm_offset
        )
        for start in range(0, len(batch.lines), _HEAD_LINES):
            part = slice(start, start + _HEAD_LINES)
            x = hidden[batch.lines[part]]
            final = kernels.layers.rms_norm(x, norm, self._buffer(*x.shape, dtype=self._head_dtype)).values
            logits = x.new_empty(len(x), len(head), dtype=torch.float32)
            kernels.layers.head(final, head, logits, self._scratch(final))
            if batch.candidates is not None:
                sets = batch.candidates[part]
                ids = torch.where(sets >= 0, sets, batch.targets[part, None])
                outside = (sets >= 0).any(1, keepdim=True).repeat(1, len(head)).scatter_(1, ids, False)
                logits.masked_fill_(outside, -torch.inf)
            reports = logits.new_empty(len(x), kernels.sampling.scratch_size(len(head)))
            logprobs.append(kernels.sampling.score(logits, batch.targets[part], temperature, reports))
        return torch.cat(logprobs)

    def _read(self, names: Iterable[str], dtype: torch.dtype) -> Tensor:
        """Stacked by rows."""
        names = list(names)
        tensors = {name: tensor for bucket in self._reading.buckets(names) for name, tensor in bucket}
        return torch.cat([tensors[name].to(self._device, dtype) for name in names])

    def _allocate(self, shapes: Shapes, dtype: torch.dtype) -> Tensor:
        return self._read(shapes, dtype)

    def _buffer(self, count: int, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        lines = -(-count // M_PADDING) * M_PADDING
        if lines * np.prod(shape) >= _MOST_CELLS:
            raise ValueError(f"exact=True multiplies matrices of under 2**31 cells, and {count} tokens are too many")
        return torch.empty(lines, *shape, dtype=dtype or self.dtype, device=self._device)[:count]

    def _scratch(self, normed: Tensor) -> Scratch:
        region = cast(Region, _Temporaries(self._device))
        return new_scratch(self._kernels, region, normed, self._aligned, self._spec, quantized=False)
