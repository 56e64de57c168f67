"""One rank's share of the forward pass. Every rank has the whole residual stream."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import Tensor

from rollout.kernels import Kernels
from rollout.kernels.experts import Experts
from rollout.kernels.layers import LINE_PADDING, Linear, Norm, Normed, Scratch
from rollout.kernels.lora import Planes
from rollout.kernels.tables import RowTables, StepTokens
from rollout.memory import Region
from rollout.models.decoder import Decoder
from rollout.models.weights import Weights
from rollout.parallel.cuts import first_of
from rollout.parallel.followers import Followers
from rollout.parallel.team import Team
from rollout.step import Limits


class SplitDecoder(Decoder):
    """Only rank 0 knows the samples' tokens, and only it gets the logits. So the ranks cannot come to disagree."""

    def __init__(
        self, team: Team, followers: Followers | None, vocab_size: int,
        weights: Weights, kernels: Kernels, limits: Limits, region: Region,
        tables: RowTables, cache: Tensor, planes: Planes,
    ) -> None:  # fmt: skip
        super().__init__(weights, kernels, limits, region, tables, cache, planes)
        self._team, self._followers, self._width = team, followers, len(weights.embedding)
        self._firsts = [first_of(rank, team.size, vocab_size, self._width) for rank in range(team.size)]
        # An embedding of each id as itself, with which the usual kernel finds a step's tokens.
        self._ids = torch.arange(vocab_size, dtype=torch.int32, device=weights.device)[:, None]
        self._found = region.take((3 * limits.tokens,), torch.int32)
        self._lines = -(-limits.rows // LINE_PADDING) * LINE_PADDING  # of logits at a time
        if weights.head is not None:
            # The rank's own, and on rank 0 then those of all.
            blocks = 1 if team.rank else 1 + team.size
            self._logits = region.take((blocks, self._lines * self._width), torch.float32)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Of a follower's arguments, only the length of `hidden` counts."""
        count, team = len(hidden), self._team
        with nullcontext() if self._followers is None else self._followers.lockstep("logits", count):
            normed = self._final[:count] if team.rank else self.final(hidden)
            team.broadcast(normed)
            for start in range(0, count, self._lines):
                lines = normed[start : start + self._lines]
                blocks = self._logits[:, : len(lines) * self._width].unflatten(1, (len(lines), -1))
                self._head(lines, blocks[0])
                team.gather(blocks[0], blocks[1:])
                for first, block in zip(self._firsts, blocks[1:], strict=False):
                    out[start : start + len(lines), first : first + self._width] = block
        return out[:count]

    def _embed(self, tokens: StepTokens) -> None:
        team, hidden = self._team, self.hidden[: len(tokens.rows)]
        found = self._found[: 3 * len(hidden)].view(3, -1)
        ids, positions, slots = found
        if not team.rank:
            self._kernels.rows.embed(self._tables, tokens, self._ids, ids[:, None])
            torch.stack([tokens.positions, tokens.slots], out=found[1:])
        team.broadcast(found)
        tokens.positions.copy_(positions)
        tokens.slots.copy_(slots)
        lines = (ids - self._firsts[team.rank]).clamp_(0, self._width - 1)
        hidden.copy_(torch.index_select(self._stack.embedding, 0, lines, out=self._final[: len(hidden)]))
        hidden.masked_fill_(((ids // self._width != team.rank) | (positions < 0))[:, None], 0)
        team.add_up(hidden)

    def _add(self, x: Tensor, layer: Linear, norm: Norm, scratch: Scratch, ahead: Tensor) -> Normed:
        hidden = self.hidden[: len(x)]
        if self._team.rank:  # rank 0 alone brings the residual and the bias into the sum
            hidden.zero_()
            layer = layer._replace(bias=None)
        self._kernels.layers.add(x, layer, hidden, scratch, ahead)
        self._team.add_up(hidden)
        normed: Normed = self._kernels.layers.rms_norm(hidden, norm, scratch.normed)
        return normed

    def _mix(self, x: Tensor, experts: Experts, layer: int, tokens: StepTokens, scratch: Scratch) -> None:
        if self._team.rank:
            self.hidden[: len(x)].zero_()
        super()._mix(x, experts, layer, tokens, scratch)
        self._team.add_up(self.hidden[: len(x)])
