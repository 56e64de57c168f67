"""CUDA graphs of one function, for a ladder of batch sizes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Hashable

import torch


def _ladder(most: int) -> list[int]:
    """Padding stays under an eighth of a large batch. A small batch is bound by memory, so its padding is free."""
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 512, 16), *range(512, 1024, 32), 1024]
    while sizes[-1] < most:
        sizes.append(sizes[-1] + (1 << sizes[-1].bit_length() - 4))
    return [*(size for size in sizes if size < most), most]


class Graphs:
    def __init__(self, rows: int, tokens: int, device: torch.device) -> None:
        """For steps in which up to `rows` tokens decode, among up to `tokens` in all."""
        self.sizes = sorted({*_ladder(rows), *_ladder(tokens)})
        # cuBLAS takes a workspace for each stream that it meets. On a stream used only for capture, that comes from
        # the graphs' own pool, and stays theirs even if something in the trainer clears cuBLAS's workspaces.
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[tuple[Hashable, int], torch.cuda.CUDAGraph] = {}

    def size_for(self, count: int) -> int:
        return self.sizes[bisect_left(self.sizes, count)]

    def capture(self, name: Hashable, size: int, work: Callable[[], object]) -> None:
        graph = torch.cuda.CUDAGraph()
        # Not torch.cuda.graph, which synchronises the device and empties the trainer's cache. "relaxed" lets the
        # trainer's threads go on using CUDA meanwhile, though not synchronise the device or draw random numbers.
        with torch.cuda.stream(self._stream):
            # This creates state in torch's generator, which the trainer's own captures must be able to write.
            with torch.inference_mode(False):
                graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                work()
            finally:
                graph.capture_end()
        if size <= 1024:
            graph.replay()  # a first launch takes milliseconds more
        self._graphs[name, size] = graph

    def replay(self, name: Hashable, size: int) -> None:
        self._graphs[name, size].replay()
