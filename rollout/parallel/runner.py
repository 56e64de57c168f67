"""Rank 0's runner and KV cache, which have the followers do as they do; and the runner of a follower."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from rollout.errors import OutOfMemoryError
from rollout.memory.staging import upload
from rollout.models.network import ImageTokens
from rollout.parallel.decoder import SplitDecoder
from rollout.parallel.followers import Followers
from rollout.parallel.team import Team
from rollout.runner.cache import KVCache
from rollout.runner.pending import PendingStep
from rollout.runner.runner import Runner
from rollout.step import StepPlan, StepResult, no_rows
from rollout.types import Ints
from weight_sync import nccl


class LeadCache(KVCache):
    """It has the pages that every rank has."""

    def __init__(self, followers: Followers, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._followers = followers
        self.max_pages = min(self.max_pages, *followers.ask("lay_out_cache", *arguments[:3], options))
        self._pages = 0

    @property
    def pages(self) -> int:
        return min(super().pages, self._pages)

    def grow(self, pages: int) -> int:
        if min(pages, self.max_pages) > self.pages:
            self._pages = min(self._followers.ask("grow", pages))
        return super().grow(pages)

    def release(self) -> int:
        self._pages = 0
        return super().release()


class _RankRunner(Runner):
    def _capture(self, adapted: bool) -> None:
        with nccl.without_graph_registration() if self._graphs is not None else nullcontext():
            super()._capture(adapted)


class LeadRunner(_RankRunner):
    def __init__(self, followers: Followers, *arguments: Any, vocab_size: int, **options: Any) -> None:
        decoder = partial(SplitDecoder, followers.team, followers, vocab_size)
        super().__init__(*arguments, vocab_size=vocab_size, decoder=decoder, **options)
        self._followers = followers
        followers.ask("lay_out_runner", self._limits, self.backend, vocab_size, options)

    def report_failures(self, report: Callable[[BaseException], None]) -> None:
        def ended(end: Future[BaseException | None]) -> None:
            if (failure := end.result()) is not None:
                report(failure)

        self._followers.ended.add_done_callback(ended)

    def warm_up(self) -> None:
        with self._followers.lockstep("warm_up"):
            super().warm_up()
        self._followers.started()

    def wake(self) -> None:
        if not self.workspace.mapped:
            super().wake()
            try:
                self._followers.ask("wake")
            except OutOfMemoryError:
                self.release(cache=False)
                raise

    def release(self, *, cache: bool) -> int:
        if self._followers.ended.done():
            return super().release(cache=cache)
        with self._followers.waiting():
            freed = super().release(cache=cache)
        return freed + sum(self._followers.ask("release", cache))

    def close(self) -> None:
        self._graphs = None  # first, because NCCL cannot let go of a group that graphs use
        self._followers.close()
        super().close()

    def forget_planes(self) -> None:
        super().forget_planes()
        if not self._followers.ended.done():
            self._followers.tell("forget_planes")

    def result(self, step: PendingStep) -> StepResult:
        with self._followers.waiting():
            return super().result(step)

    def launch(self, plan: StepPlan) -> PendingStep:
        if len(plan.repaged):  # apart from the step, which may fail before the followers hear of it
            prompts = [(admission.row, admission.sample.prompt) for admission in plan.admitted]
            settings = [(row, prompt.adapter_number, prompt.rope_shift) for row, prompt in prompts]
            self._followers.tell("admit", plan.repaged, plan.page_table[plan.repaged], settings)
        return super().launch(plan)

    def _run_network(self, plan: StepPlan, images: ImageTokens | None) -> bool:
        bare = replace(plan, page_table=no_rows(), samples=[], admitted=[])
        with self._followers.lockstep("step", bare, images and [tensor.cpu() for tensor in images]):
            return super()._run_network(plan, images)


class FollowingRunner(_RankRunner):
    def __init__(self, team: Team, *arguments: Any, vocab_size: int, **options: Any) -> None:
        super().__init__(*arguments, vocab_size=None, decoder=partial(SplitDecoder, team, None, vocab_size), **options)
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
