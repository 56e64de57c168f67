"""Rank 0's runner and KV cache, which have the workers do as they do; and the runner of a worker."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from rollout.common.request import Ints
from rollout.common.step import StepPlan, StepResult, no_rows
from rollout.distributed.tp_decoder import TPDecoder
from rollout.distributed.tp_driver import TPDriver
from rollout.distributed.tp_group import TPGroup
from rollout.errors import OutOfMemoryError
from rollout.memory.staging import upload
from rollout.models.network import ImageTokens
from rollout.runner.cache import KVCache
from rollout.runner.pending import PendingStep
from rollout.runner.runner import Runner
from weight_sync.transport import nccl


class TPDriverCache(KVCache):
    """It has the pages that every rank has."""

    def __init__(self, driver: TPDriver, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._driver = driver
        self.max_pages = min(self.max_pages, *driver.call("lay_out_cache", *arguments[:3], options))
        self._pages = 0

    @property
    def pages(self) -> int:
        return min(super().pages, self._pages)

    def grow(self, pages: int) -> int:
        if min(pages, self.max_pages) > self.pages:
            self._pages = min(self._driver.call("grow", pages))
        return super().grow(pages)

    def release(self) -> int:
        self._pages = 0
        return super().release()


class _TPRunner(Runner):
    def _capture(self, use_lora: bool) -> None:
        with nccl.without_graph_registration() if self._graphs is not None else nullcontext():
            super()._capture(use_lora)


class TPDriverRunner(_TPRunner):
    def __init__(self, driver: TPDriver, *arguments: Any, vocab_size: int, **options: Any) -> None:
        decoder = partial(TPDecoder, driver.tp_group, driver, vocab_size)
        super().__init__(*arguments, vocab_size=vocab_size, decoder=decoder, **options)
        self._driver = driver
        driver.call("lay_out_runner", self._limits, self.backend, vocab_size, options)

    def report_failures(self, report: Callable[[BaseException], None]) -> None:
        def ended(end: Future[BaseException | None]) -> None:
            failure = end.result()
            if failure is not None:
                report(failure)

        self._driver.ended.add_done_callback(ended)

    def warm_up(self) -> None:
        with self._driver.lockstep("warm_up"):
            super().warm_up()
        self._driver.started()

    def wake(self) -> None:
        if not self.workspace.mapped:
            super().wake()
            try:
                self._driver.call("wake")
            except OutOfMemoryError:
                self.release(cache=False)
                raise

    def release(self, *, cache: bool) -> int:
        if self._driver.ended.done():
            return super().release(cache=cache)
        with self._driver.waiting():
            freed = super().release(cache=cache)
        return freed + sum(self._driver.call("release", cache))

    def close(self) -> None:
        self._graphs = None  # first, because NCCL cannot let go of a group that graphs use
        self._driver.close()
        super().close()

    def forget_lora_blocks(self) -> None:
        super().forget_lora_blocks()
        if not self._driver.ended.done():
            self._driver.notify("forget_lora_blocks")

    def result(self, step: PendingStep) -> StepResult:
        with self._driver.waiting():
            return super().result(step)

    def launch(self, plan: StepPlan) -> PendingStep:
        if len(plan.repaged):  # apart from the step, which may fail before the workers hear of it
            prompts = [(admission.row, admission.sample.prompt) for admission in plan.admitted]
            settings = [(row, prompt.adapter_number, prompt.rope_shift) for row, prompt in prompts]
            self._driver.notify("admit", plan.repaged, plan.page_table[plan.repaged], settings)
        return super().launch(plan)

    def _run_network(self, plan: StepPlan, images: ImageTokens | None) -> bool:
        bare = replace(plan, page_table=no_rows(), samples=[], admitted=[])
        with self._driver.lockstep("step", bare, images and [tensor.cpu() for tensor in images]):
            return super()._run_network(plan, images)


class TPWorkerRunner(_TPRunner):
    def __init__(self, tp_group: TPGroup, *arguments: Any, vocab_size: int, **options: Any) -> None:
        super().__init__(*arguments, vocab_size=None, decoder=partial(TPDecoder, tp_group, None, vocab_size), **options)
        self._pages = np.zeros((self._limits.rows, self._limits.row_pages), np.int32)

    def admit(self, repaged: Ints, pages: Ints, settings: list[tuple[int, int, int]]) -> None:
        """The lines of the page table that have changed, and what the network reads of the new rows' settings."""
        self._pages[repaged], tables = pages, self._tables
        tables.pages[upload(repaged, self.device)] = upload(pages, self.device, np.int32)
        if settings:
            rows, adapters, shifts = upload(settings, self.device, np.int32).T
            tables.adapter[rows], tables.rope_shift[rows] = adapters, shifts

    def step(self, plan: StepPlan, images: list[Tensor] | None) -> None:
        plan.page_table = self._pages
        self._run_network(plan, None if images is None else ImageTokens(*(each.to(self.device) for each in images)))

    def logits(self, count: int) -> None:
        self._network.logits(self._network.hidden[:count], self._network.hidden)

    def _head_and_draw(self, count: int, width: int = 1) -> None:
        self.logits(count)
