"""More about a distribution than the drawn token's logprob: top tokens, chosen tokens, entropy, candidates."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollout.common.request import LogprobDetails
from rollout.common.sampling_params import SamplingParams
from rollout.memory.staging import download, upload

_LOWEST = torch.finfo(torch.float32).min  # stands for an impossible token, because JSON has no infinity


class PendingDetails:
    """Starts the work on the device. `result` may be called once the stream has got past it."""

    def __init__(
        self,
        logprobs: Tensor,
        targets: Tensor,
        params: Sequence[SamplingParams],
        known: Tensor | None,
        survivors: Tensor | None = None,
    ) -> None:
        """`logprobs` is [N, vocab], and each line has a target token and options. `survivors` is a bool [N, vocab].

        `known` [N] are the targets' logprobs, where those must be the sampler's own to the bit.
        """
        self._params = params
        known = logprobs.gather(1, targets.long()[:, None])[:, 0] if known is None else known
        self._target = download(known.clamp(min=_LOWEST))
        self._top = [download(x) for x in logprobs.topk(max(p.top_logprobs_num for p in params))]

        width = max(len(p.token_ids_logprob) for p in params)
        ids = np.zeros((len(params), width), np.int64)
        for line, p in enumerate(params) if width else ():
            ids[line, : len(p.token_ids_logprob)] = p.token_ids_logprob
        self._chosen = download(logprobs.gather(1, upload(ids, logprobs.device)).clamp(min=_LOWEST))

        self._entropy = None
        if any(p.return_entropy for p in params):
            self._entropy = download(torch.special.entr(logprobs.exp()).sum(1))
        self._candidates = None
        if survivors is not None:
            wanted = upload([p.return_candidates for p in params], logprobs.device, bool)
            self._candidates = download((survivors & wanted[:, None]).nonzero().T)  # [2, candidates]: line, id

    def result(self) -> list[LogprobDetails]:
        count = len(self._params)
        values, ids = (x.tolist() for x in self._top)
        targets, chosen = self._target.tolist(), self._chosen.tolist()
        entropies = [None] * count if self._entropy is None else self._entropy.tolist()
        candidates: list[list[int] | None] = [None] * count
        if self._candidates is not None:
            lines, tokens = self._candidates.numpy()
            candidates = [part.tolist() for part in np.split(tokens, np.searchsorted(lines, range(1, count)))]
        return [
            LogprobDetails(
                logprob=targets[line],
                top=[
                    (token, value)
                    for token, value in zip(ids[line], values[line][: p.top_logprobs_num], strict=False)
                    if value > -math.inf
                ],
                chosen=list(zip(p.token_ids_logprob, chosen[line], strict=False)),
                entropy=entropies[line] if p.return_entropy else None,
                candidates=candidates[line] if p.return_candidates else None,
            )
            for line, p in enumerate(self._params)
        ]


def describe_draws(
    logits: Tensor,
    raw: Tensor | None,
    thresholds: Tensor,
    tokens: Tensor,
    params: Sequence[SamplingParams],
    known: Tensor | None,
) -> PendingDetails:
    """Details of drawn `tokens` [N], each in its own logprob mode. `raw` is given if `logits` were adjusted."""
    columns = [(p.temperature == 0, p.logprob_mode == "raw", p.logprob_mode == "sampled") for p in params]
    greedy, is_raw, is_sampled = upload(columns, logits.device, bool).T[:, :, None]  # [N, 1] each
    temperatures = [1.0 if p.logprob_mode == "raw" else p.temperature or 1.0 for p in params]

    drawn = torch.arange(logits.shape[1], device=logits.device) == tokens[:, None]
    survivors = torch.where(greedy, drawn, (logits >= thresholds[:, None]) & (logits > -math.inf))
    if raw is not None:
        logits = torch.where(is_raw, raw, logits)
    logits = (logits - logits.amax(1, keepdim=True)) / upload(temperatures, logits.device, np.float32)[:, None]
    logprobs = logits.masked_fill_(is_sampled & ~survivors, -math.inf).log_softmax(1)
    wanted = any(p.return_candidates for p in params)
    return PendingDetails(logprobs, tokens, params, known, survivors if wanted else None)
