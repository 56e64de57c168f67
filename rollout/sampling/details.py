"""More about a distribution than the drawn token's logprob: top tokens, chosen tokens, entropy, candidates."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.common.details import HEAD, PAIR
from rollout.common.sampling_params import SamplingParams
from rollout.kernels import Kernels
from rollout.kernels.details.reference import CHUNK, Distributions
from rollout.memory.staging import download, upload

_LOWEST = torch.finfo(torch.float32).min  # stands for an impossible token, because JSON has no infinity

# What is asked of one distribution. A `truncated` one has only the tokens that could be drawn.
ASKED = np.dtype(
    [
        ("temperature", np.float32),
        *((name, np.int32) for name in ("top", "chosen")),
        *((name, bool) for name in ("raw", "truncated", "greedy", "candidates")),
        ("chosen_ids", object),
    ]
)
Asked = NDArray[Any]


def asked_of_draws(p: SamplingParams) -> tuple[Any, ...]:
    raw, truncated = p.logprob_mode == "raw", p.logprob_mode == "sampled"
    sizes = p.top_logprobs_num, len(p.token_ids_logprob)
    temperature = 1.0 if raw else p.temperature or 1.0
    return temperature, *sizes, raw, truncated, p.temperature == 0, p.return_candidates, p.token_ids_logprob


def asked_of_prompt(p: SamplingParams, temperature: float) -> tuple[Any, ...]:
    return temperature, p.top_logprobs_num, len(p.token_ids_logprob), False, False, False, False, p.token_ids_logprob


def temporaries(asked: Asked, vocab: int) -> int:
    """About how many elements describing one of these lines takes."""
    return max(min(int(asked["top"].max()) * CHUNK, vocab), int(asked["chosen"].max()), -(-vocab // 32))


class Described(NamedTuple):
    """By line."""

    details: list[bytes]  # as in `common.details`
    logprobs: NDArray[np.float32]
    entries: NDArray[np.int64]  # pairs and candidates


@dataclass
class PendingDetails:
    """The host's copies, which `result` may read once the stream has got past them."""

    asked: Asked
    head: Tensor  # int32 [N, 4]: the token, the bits of its logprob and of the entropy, and its rank
    top: Tensor | None = None  # int32 [N, most, 2]: ids, and the bits of their logprobs
    chosen: Tensor | None = None
    survivors: Tensor | None = None  # a bitmask for each line that asks for candidates

    def result(self, drawn: NDArray[np.bool_] | None = None) -> Described:
        """A line that has not `drawn` gets no candidates: its row has ended, so that nothing was ruled out."""
        asked, head = self.asked, self.head.numpy()
        tops = np.zeros(len(asked), np.int32)
        if self.top is not None:
            tops = np.minimum(asked["top"], (self.top.numpy()[:, :, 1].view(np.float32) > -math.inf).sum(1))
        heads = np.stack([*head.T[1:], tops, asked["chosen"]], 1).astype(np.int32)
        parts: list[list[bytes]] = [heads.view(f"V{HEAD.size}")[:, 0].tolist()]
        for pairs, counts in (self.top, tops), (self.chosen, asked["chosen"]):
            if pairs is not None:
                starts = np.arange(len(asked)) * (pairs.shape[1] * PAIR.size)
                parts.append(_cut(pairs.numpy(), starts, counts * PAIR.size))
        entries = tops.astype(np.int64) + asked["chosen"]
        if self.survivors is not None:
            masks = self.survivors.numpy()
            if drawn is not None:
                masks[~drawn[asked["candidates"]]] = 0
            ids, counts = self._candidates(masks)
            parts.append(_cut(ids, 4 * (counts.cumsum() - counts), 4 * counts))
            entries += counts
        return Described([*map(b"".join, zip(*parts, strict=True))], head[:, 1].view(np.float32), entries)

    def _candidates(self, masks: NDArray[np.uint8]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """All lines' ids, and how many are each one's."""
        lines = np.flatnonzero(self.asked["candidates"])
        greedy = np.flatnonzero(self.asked["greedy"][lines])
        tokens = self.head.numpy()[lines[greedy], 0]
        masks[greedy] = 0
        masks[greedy, tokens // 8] = 1 << tokens % 8
        words = masks.view(np.uint64).ravel()  # most of which are zero
        used = np.flatnonzero(words != 0)
        bits = np.flatnonzero(np.unpackbits(words[used].view(np.uint8), bitorder="little").view(bool))
        owners, ids = np.divmod(used[bits // 64] * 64 + bits % 64, 8 * masks.shape[1])
        return ids.astype(np.int32), np.bincount(lines[owners], minlength=len(self.asked))


def _cut(values: NDArray[Any], starts: NDArray[Any], sizes: NDArray[Any]) -> list[bytes]:
    data = values.tobytes()
    return [data[start:end] for start, end in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]


class Describer:
    """For N lines of logits, in any number of steps. A line is read once, and once more for its candidates."""

    def __init__(self, kernels: Kernels, asked: Asked, lines: NDArray[Any], device: torch.device) -> None:
        self._kernels, self._asked = kernels, asked
        self.lines = upload(lines, device)
        self._temperatures = upload(asked["temperature"], device, np.float32)
        self._truncated = upload(asked["truncated"], device, bool)
        self._single = upload(asked["truncated"] & asked["greedy"], device, bool)
        self._with_candidates = upload(lines[asked["candidates"]], device) if asked["candidates"].any() else None
        self._chosen = None
        if asked["chosen"].any():
            ids = np.zeros((len(asked), asked["chosen"].max()), np.int64)
            for line in np.flatnonzero(asked["chosen"]).tolist():
                ids[line, : asked["chosen"][line]] = asked["chosen_ids"][line]
            self._chosen = upload(ids, device)

    def start(
        self, logits: Tensor, thresholds: Tensor, tokens: Tensor, known: Tensor | None, raw: Tensor | None = None
    ) -> PendingDetails:
        """`thresholds` go with the lines of `logits`, and the rest is [N]: int64 `tokens`, and their logprobs if known.

        `raw` [N, vocab] is described in place of the logits, which then only tell the candidates.
        """
        floors = torch.where(self._truncated, thresholds[self.lines], -math.inf)
        of = Distributions(self.lines, self._temperatures, floors, torch.where(self._single, tokens, -1), tokens)
        if raw is None:
            pending = self._describe(logits, of, known)
        else:
            pending = self._describe(raw, of._replace(lines=torch.arange(len(raw), device=raw.device)), known)
        if self._with_candidates is not None:
            masks = logits.new_empty((len(self._with_candidates), -(-logits.shape[1] // 64) * 8), dtype=torch.uint8)
            self._kernels.bitmask.pack_survivors(logits, self._with_candidates, thresholds, masks)
            pending.survivors = download(masks)
        return pending

    def _describe(self, logits: Tensor, of: Distributions, known: Tensor | None) -> PendingDetails:
        count, vocab, most = len(of.tokens), logits.shape[1], int(self._asked["top"].max())
        summary, maxima = logits.new_empty(4, count), logits.new_empty(count, -(-vocab // CHUNK)) if most else None
        self._kernels.details.summarize(logits, of, summary, maxima)
        top, log_mass, entropy, rank = summary[:, :, None]

        def logprobs(values: Tensor) -> Tensor:
            return (values - top) / of.temperatures[:, None] - log_mass

        own = logits[of.lines, of.tokens][:, None]
        own_logprob = (logprobs(own) if known is None else known[:, None]).clamp(min=_LOWEST)

        def pairs(ids: Tensor, values: Tensor, least: float) -> Tensor:
            # The token has the same logprob wherever it is listed, and so has any with the same logit.
            listed = torch.where(values == own, own_logprob, logprobs(values)).clamp(min=least)
            return download(torch.stack([ids.int(), listed.view(torch.int32)], 2))

        head = of.tokens[:, None].int(), own_logprob.view(torch.int32), entropy.view(torch.int32), rank.int()
        pending = PendingDetails(self._asked, download(torch.cat(head, 1)))
        if maxima is not None:  # the top k tokens lie in the k chunks with the largest maxima
            chunks = maxima.topk(min(most, maxima.shape[1]), sorted=False).indices
            ids = (chunks[:, :, None] * CHUNK + torch.arange(CHUNK, device=logits.device)).flatten(1)
            values = logits[of.lines[:, None], ids.clamp(max=vocab - 1)].masked_fill_(ids >= vocab, -math.inf)
            values, places = of.possible(values, ids).topk(most)
            pending.top = pairs(ids.gather(1, places), values, -math.inf)
        if self._chosen is not None:
            values = of.possible(logits[of.lines[:, None], self._chosen], self._chosen)
            pending.chosen = pairs(self._chosen, values, _LOWEST)
        return pending
