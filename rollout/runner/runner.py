"""One step on the device: embed, layers, logits, draw. Nothing here waits for the device unless it says so."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollout.attention import Setup, create_backend
from rollout.attention.recurrent import Recurrence
from rollout.common.request import Ints, Needs
from rollout.common.step import (
    DRAFT_SHAPES,
    FULL,
    MAX_DECODE_STEPS,
    BatchLimits,
    StepPlan,
    StepResult,
    draft_shape,
    no_rows,
)
from rollout.errors import OutOfMemoryError
from rollout.kernels import load_kernels
from rollout.kernels.lora.reference import LoRABlocks
from rollout.kernels.tables import RowTables, StepTokens
from rollout.layers.cache_spec import KVCacheSpec, in_fp8, scale_specs
from rollout.memory import new_region
from rollout.memory.staging import download, upload, upload_into
from rollout.models.decoder import Decoder
from rollout.models.generic import GenericDecoder, Probed
from rollout.models.network import ImageTokens, Network
from rollout.models.parameters import Weights
from rollout.runner.admit import RowChanges, retire_scorers, update_tables
from rollout.runner.cache import Caches, KVCache
from rollout.runner.graphs import Graphs
from rollout.runner.images import ImageEncoder
from rollout.runner.pending import PendingStep
from rollout.runner.pooling import pool
from rollout.runner.sampler import Describing, Sampler
from weight_sync.transport import nccl

# Tokens times weights. A step with more takes the device longer than launching it without a graph takes the host.
_GRAPHED_WORK = 4 * 10**12
_WHOLE = 2**31 - 1  # as the tokens of a copy


class Runner:
    def __init__(
        self,
        weights: Weights,
        probed: Probed | None,
        caches: Caches,
        limits: BatchLimits,
        backend: str,
        *,
        use_graphs: bool,
        expect_adapters: bool,
        expect_drafts: bool,
        batch_invariant: bool,
    ) -> None:
        """`probed` is None for our own decoder. The graphs of what is expected are captured at the start."""
        self.caches = caches
        self.cache = caches.kv
        self.backend, self.device = backend, weights.device
        self.ranks = weights.ranks
        self._weights = weights
        self._limits = limits
        self._expect_adapters = expect_adapters
        on_gpu = self.device.type == "cuda"
        self._stream = torch.cuda.Stream(self.device) if on_gpu else None
        self._kernels = kernels = load_kernels(on_gpu or backend == "triton", batch_invariant)

        # All that a step reads or writes besides weights and KV. It matters only while samples are running.
        self.workspace = region = new_region(self.device, "the engine's workspace")
        self._tables = tables = RowTables(region, limits)
        self._tokens = StepTokens(*(region.take((limits.tokens,), torch.int32) for _ in StepTokens._fields))
        self._lora_blocks = LoRABlocks(
            region, tables, self._tokens.rows, weights.dtype, kernels.lora.scratch_size(limits.tokens)
        )
        self._recurrence = None
        if caches.states is not None:
            self._recurrence = Recurrence(caches.states.layers, limits, tables.rows, region, batch_invariant)
        specs = cache_specs(weights, probed)
        memory = caches.layers(specs + scale_specs(specs))
        layers, scales = memory[: len(specs)], memory[len(specs) :]
        parts = weights, kernels, limits, region, tables, layers, self._lora_blocks
        self.network: Network = (
            Decoder(*parts, self._recurrence, scales) if probed is None else GenericDecoder(*parts, probed)
        )
        self._images = ImageEncoder(weights) if weights.spec.modalities else None
        self._sampler = None
        if weights.head is not None and not self.ranks.rank:
            self._sampler = Sampler(self.network, kernels, tables, limits, region, weights.spec.vocab_size)
        setup = Setup(specs, layers, tables, limits, region, batch_invariant, scales, weights.dtype)
        self._attention = create_backend(backend, setup)
        work = None if weights.head is None else self.network.work  # a model that only reads prompts needs no graphs
        graphed = on_gpu and use_graphs and self._attention.capturable and work is not None
        self._graphed_prompts = 0  # the most tokens of a step that has prompts and runs in a graph
        if graphed and work and self._attention.follows_device:
            self._graphed_prompts = min(limits.tokens, max(limits.rows, _GRAPHED_WORK // work))
        self._graphs = Graphs(limits.rows, max(limits.rows, self._graphed_prompts), self.device) if graphed else None
        self._captured_heads: dict[bool, Tensor | None] = {}  # by whether the graphs apply adapters
        self._staged: Ints | None = None  # the rows that the device is set up to decode again
        self._staged_width = 1
        copied = 1 + limits.window_table if self.ranks.rank else 0
        self._page_tables = np.zeros((copied, limits.rows, limits.row_pages), np.int32)  # a worker's
        self._lengths = np.zeros(tables.rows, np.int32)  # as of the last result
        self._drafts = [shape for shape in DRAFT_SHAPES if expect_drafts and draft_shape(shape.rows, limits.rows)]
        self._in_use: list[int] | None = None  # the adapters whose LoRA blocks the device has listed

    @property
    def graph_sizes(self) -> list[int]:
        return [] if self._graphs is None else [size for size in self._graphs.sizes if size <= self._limits.rows]

    @property
    def max_decode_steps(self) -> int:
        return MAX_DECODE_STEPS if self._graphs is not None and self._attention.follows_device else 1

    def context(self) -> AbstractContextManager[object]:
        """For the thread that launches steps. It has a stream of its own, so the trainer's is never held up."""
        if self._stream is None:
            return nullcontext()
        torch.cuda.set_device(self.device)
        return torch.cuda.stream(self._stream)

    def wake(self) -> None:
        """Map the workspace, if it is not there."""
        if not self.workspace.mapped:
            self.workspace.map()
            self._staged = self._in_use = None
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                self._tables.status.fill_(FULL)
                self._tables.settings.zero_()  # padding reads its row's
                self._lora_blocks.use([])
                self.network.reset()
            try:
                self.ranks.call(Runner.wake)
            except OutOfMemoryError:
                self.release(cache=False)
                raise

    def settle(self) -> None:
        """Wait for the steps that have been launched."""
        if self._stream is not None:
            self._stream.synchronize()

    def release(self, *, cache: bool) -> int:
        """Unmap the workspace, and the KV cache too if asked. No row may be running."""
        alive = self.ranks.alive
        with self.ranks.waiting() if alive else nullcontext():
            self.settle()
        if self._images is not None:
            self._images.forget()
        freed = self.workspace.unmap() + sum(each.release() for each in self.caches.present if cache)
        if self.ranks.rank and cache and self._stream is not None:
            torch.cuda.empty_cache()  # the engine's command does that only in its own process
        return freed + sum(self.ranks.call(Runner.release, cache=cache) if alive else ())

    def close(self) -> None:
        if self.ranks.size > 1 and not self.ranks.rank:
            self._graphs = None  # first, because NCCL cannot let go of a group that graphs use
            self.ranks.close()
        self.release(cache=True)
        self.forget_lora_blocks()
        self._weights.close()
        self._graphs = None

    def forget_lora_blocks(self) -> None:
        """Before adapters are replaced or moved."""
        self._in_use, self._lora_blocks.listed = None, []
        if self.ranks.alive:
            self.ranks.notify(Runner.forget_lora_blocks)

    def warm_up(self) -> None:
        """Compile every kernel and capture every graph now, so that no later step stalls. Holds no memory after."""
        with self.ranks.lockstep(Runner.warm_up):
            if self._stream is not None and self.network.work is not None:
                self._warm_up()

    def _warm_up(self) -> None:
        self.wake()
        for cache in self.caches.present:
            cache.region.map(cache.page_bytes)
        self._stage(self._idle_plan(1), None)
        self._forward(1, False)
        self.network.warm_up(self._tokens, False)
        for cache in self.caches.present:
            self._copy_pages(cache, [(0, 0, 0)])
        generates = self._weights.head is not None
        # Kernels are chosen by powers of two.
        for size in sorted({min(2**power, self._limits.rows) for power in range(14)}) if generates else ():
            self._stage(self._idle_plan(0), size)
            if self._attention.capturable:
                self._forward(size, False)
            self._head_and_draw(size)
        if self._sampler is not None:
            self._sampler.warm_up()
        if self._drafts and self._sampler is not None:
            self._sampler.propose(self._tokens.rows[:1], 1)
        for use_lora in (False, True) if self._expect_adapters else (False,):
            self._capture(use_lora)
        self.release(cache=True)

    def launch(self, plan: StepPlan, catch_up: Callable[[], None]) -> PendingStep:
        """`catch_up` takes in the steps before. It runs beside the forward pass, if the draws need their tokens."""
        step = PendingStep(plan, catch_up)
        if self.ranks.size > 1 and len(plan.repaged):  # apart from the step, which may fail before they hear of it
            self.ranks.notify(Runner.follow_rows, RowChanges.of(plan))
        update_tables(self._tables, plan)
        if self._sampler is not None:
            self._sampler.admit(plan.admitted)
        try:
            self._compute(step)
        except torch.OutOfMemoryError as error:  # transformers' modules take their temporaries from torch
            step.failure = OutOfMemoryError(f"a step ran out of memory. Free some and repeat the call: {error}")
            self._staged = None
        step.progress = download(self._tables.progress)
        if self._stream is not None:
            step.done = self._stream.record_event()
        return step

    def result(self, step: PendingStep) -> StepResult:
        with self.ranks.waiting():
            return step.result(self._lengths)

    def follow_rows(self, changes: RowChanges) -> None:
        """A worker's part in admitting samples, of which it holds none."""
        changes.apply(self._tables, self._page_tables)

    def follow_step(self, plan: StepPlan, images: list[Tensor] | None) -> None:
        """A worker's part in a step."""
        plan.page_table = self._page_tables[0]
        plan.windows = plan.windows and plan.windows._replace(page_table=self._page_tables[1])
        self._run_network(plan, None if images is None else ImageTokens(*(each.to(self.device) for each in images)))

    def _compute(self, step: PendingStep) -> None:
        plan = step.plan
        images = None if self._images is None else self._images.encode(step)
        describing: Describing = nullcontext
        if self._sampler is not None and plan.needs & Needs.DETAILS.value:
            describing = self._sampler.describing(step)
        with self._with_workers(plan, images):
            drawn = self._run_network(plan, images, describing)
        hidden, rows = self.network.hidden[: plan.decoding], self._tokens.rows
        if not plan.only_decodes:
            hidden, rows = self._finish_prompts(step)
        if self._sampler is not None and len(hidden) and not drawn:
            with describing(hidden):
                self._sampler.draw(hidden, rows, step)
        if len(plan.routed) and self.network.routes is not None:
            step.routes = download(self.network.routes[:, : int(plan.counts.sum())].contiguous())

    def _with_workers(self, plan: StepPlan, images: ImageTokens | None) -> AbstractContextManager[None]:
        if self.ranks.size == 1:
            return nullcontext()
        windows = plan.windows and plan.windows._replace(page_table=no_rows())
        bare = replace(plan, page_table=no_rows(), windows=windows, samples=[], admitted=[])
        return self.ranks.lockstep(
            Runner.follow_step, bare, None if images is None else [each.cpu() for each in images if each is not None]
        )

    def _run_network(self, plan: StepPlan, images: ImageTokens | None, describing: Describing = nullcontext) -> bool:
        """The part of a step that every rank runs. True if a graph has made the draws too."""
        use_lora, count = self._use_adapters(plan), int(plan.counts.sum())
        if self._graphs is not None and self._captured_heads.get(use_lora) is not self._weights.head:
            self._capture(use_lora)
        if plan.states is not None and self._recurrence is not None:
            self._recurrence.admit(plan.states)
            self._copy_states(plan.states.restores)
        if images is not None and plan.lookahead is not None:
            images = images._replace(lookahead=upload(plan.lookahead, self.device, np.int32))
        if plan.width > 1:
            self._verify_drafts(plan, use_lora, describing)
            return True
        graphs = self._graphs if plan.only_decodes or (count <= self._graphed_prompts and images is None) else None
        count = count if graphs is None else graphs.size_for(count)
        if not self._is_staged(plan):
            self._stage(plan, None if graphs is None else count)

        if graphs is not None and plan.only_decodes and not plan.needs & Needs.ADJUSTMENT.value:
            for _ in range(plan.num_decode_steps):
                with describing(None):
                    graphs.replay(("step", use_lora, 1), count)
            return True
        assert plan.num_decode_steps == 1
        if graphs is None:
            self._forward(count, use_lora, images)
        else:
            graphs.replay(("forward", use_lora), count)
        self._copy_pages(self.cache, plan.copies)
        if plan.windows is not None and self.caches.windows is not None:
            self._copy_pages(self.caches.windows, plan.windows.copies)
        if plan.states is not None:
            self._copy_states(plan.states.forks)
        return False

    def _copy_pages(self, cache: KVCache, copies: Sequence[tuple[int, int, int]]) -> None:
        if copies:
            uploaded = upload(copies, self.device, np.int32)
            for block in cache.blocks:
                self._kernels.embedding.copy_pages(block, uploaded)

    def _copy_states(self, copies: Sequence[tuple[int, int]]) -> None:
        if self.caches.states is not None:
            self._copy_pages(self.caches.states, [(source, target, _WHOLE) for source, target in copies])

    def _verify_drafts(self, plan: StepPlan, use_lora: bool, describing: Describing) -> None:
        shape, lanes = draft_shape(len(plan.rows), self._limits.rows), plan.lanes()
        assert shape is not None
        size = None if self._graphs is None else shape.rows * shape.width
        if len(plan.repaged) or not self._is_staged(lanes):  # a row's tokens share the pages that were full by then
            self._stage(lanes, size)
        for _ in range(plan.num_decode_steps):
            with describing(None):
                if self._graphs is None or size is None:
                    self._step(len(lanes.rows), use_lora, plan.width)
                else:
                    self._graphs.replay(("step", use_lora, plan.width), size)

    def _is_staged(self, plan: StepPlan) -> bool:
        if plan.windows is not None and len(plan.windows.parted):
            return False
        alike = plan.only_decodes and plan.width == self._staged_width
        return alike and self._staged is not None and np.array_equal(plan.rows, self._staged)

    def _use_adapters(self, plan: StepPlan) -> bool:
        """List the LoRA blocks that the plan needs, and tell whether there are any."""
        resident = self._weights.adapters.lora_blocks
        assert resident.keys() >= set(plan.adapters), "a sample would silently go without its adapter"
        numbers = [number for number in (0, *plan.adapters) if number in resident]
        if numbers and numbers != self._in_use:
            listed = [(lora_block, number) for number in numbers for lora_block in resident[number]]
            self._lora_blocks.use(listed, self._weights.adapters.layout.stacks_start)
            self._in_use = numbers
        return bool(numbers)

    def _idle_plan(self, prompts: int) -> StepPlan:
        """No prompt, or one of one token, and no draws. The last row has always finished, so nothing is written."""
        idle, ones = self._tables.rows - 1, np.ones(prompts, np.int32)
        self._tables.pages[idle] = self._tables.window_pages[idle] = 0
        pages = np.zeros((self._tables.rows, 1), np.int32)
        return StepPlan(ones * idle, ones - 1, ones, ones, decoding=0, page_table=pages, samples=[])

    def _stage(self, plan: StepPlan, graph_size: int | None) -> None:
        """Tell the device which tokens to compute."""
        rows, only_decodes = np.repeat(plan.rows, plan.counts), plan.only_decodes
        count = graph_size or len(rows)
        upload_into(self._tokens.rows[:count], _padded(rows, count, self._tables.rows - 1))
        # Decoding tokens are all one behind, and each copy leaves the device idle for some microseconds.
        if not only_decodes or self._staged is None or max(plan.width, self._staged_width) > 1:
            first_tokens = plan.counts.cumsum() - plan.counts
            behind = np.repeat(plan.lengths - plan.starts + first_tokens, plan.counts) - np.arange(len(rows))
            count = max(count, self._limits.rows)
            upload_into(self._tokens.behind[:count], _padded(behind, count, 1))
        self._attention.prepare(plan, graph_size)
        if self._recurrence is not None:
            self._recurrence.prepare(plan, graph_size)
        self._staged_width = plan.width
        self._staged = plan.rows if only_decodes and self._attention.follows_device else None

    def _forward(self, count: int, use_lora: bool, images: ImageTokens | None = None) -> None:
        self.network.forward(self._tokens.first(count), self._attention, use_lora, images)

    def _head_and_draw(self, count: int, width: int = 1) -> None:
        if self._sampler is not None:
            self._sampler.draw(self.network.hidden[:count], self._tokens.rows, width=width)
        else:
            assert isinstance(self.network, Decoder)
            self.network.contribute_logits(count)

    def _step(self, count: int, use_lora: bool, width: int) -> None:
        if width > 1 and self._sampler is not None:
            self._sampler.propose(self._tokens.rows[:count], width)
        self._forward(count, use_lora)
        self._head_and_draw(count, width)

    def _capture(self, use_lora: bool) -> None:
        """Whole steps, again whenever an update has tied or untied the head, which moves it. And, once, the layers
        alone: for steps with prompts, and for logits that get adjusted."""
        first = use_lora not in self._captured_heads
        collectives = self._graphs is not None and self.ranks.size > 1
        with nccl.without_graph_registration() if collectives else nullcontext():
            if use_lora and first:
                self.network.warm_up(self._tokens, use_lora)
            if self._graphs is not None:
                # Largest first, so that the generic path's temporaries fit in memory that the graphs' pool has.
                for size in reversed(self._graphs.sizes) if first else ():
                    self._stage(self._idle_plan(int(self._graphed_prompts > 0)), size)
                    self._graphs.capture(("forward", use_lora), size, partial(self._forward, size, use_lora))
                shapes = [(size, 1) for size in reversed(self.graph_sizes)] + [shape[:2] for shape in self._drafts]
                for rows, width in shapes:
                    size = rows * width
                    self._stage(self._idle_plan(0), size)
                    self._graphs.capture(("step", use_lora, width), size, partial(self._step, size, use_lora, width))
        self._captured_heads[use_lora] = self._weights.head

    def _finish_prompts(self, step: PendingStep) -> tuple[Tensor, Tensor]:
        """What follows the forward pass of a step with prompts. Returns the hidden states and rows to draw for."""
        plan = step.plan
        ends = plan.counts.cumsum()
        if self._sampler is not None:
            self._sampler.score(step)
        retire_scorers(self._tables, plan)
        hidden = self.network.hidden[upload(ends[plan.draw_entries] - 1, self.device)]
        pool(step, hidden, self.network, self._weights)
        return hidden, upload(plan.draw_rows, self.device, np.int32)


def cache_specs(weights: Weights, probed: Probed | None) -> tuple[KVCacheSpec, ...]:
    if probed is not None:
        return probed.attention
    assert weights.decoder is not None
    paged = weights.decoder.spec.paged
    return in_fp8(paged) if weights.spec.fp8_cache else paged


def _padded(values: Ints, count: int, padding: int) -> Ints:
    cells = np.full(count, padding, np.int32)
    cells[: len(values)] = values
    return cells
