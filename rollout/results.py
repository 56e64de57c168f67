"""What `rollout` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rollout.common.lazy import deferrable, lazy

if TYPE_CHECKING:
    import torch


@dataclass(repr=False)
class Rollouts:
    """One row per sample: sample k of prompt i is row `i * n + k`. A stop token is part of its completion."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    logprobs: list[list[float]]
    weight_versions: list[list[int]]
    seeds: list[int]
    finish_reasons: list[str]  # "stop", "length" or "abort"

    # By row and token; None unless they were asked for. The lists are built when they are first read.
    top_logprobs: deferrable[list[list[dict[int, float]]]] = deferrable()  # id to logprob, likeliest first
    token_ids_logprobs: deferrable[list[list[dict[int, float]]]] = deferrable()
    entropies: deferrable[list[list[float]]] = deferrable()
    candidates: deferrable[list[list[list[int]]]] = deferrable()

    # By row, if asked for: a NumPy array, int16 [prompt + completion - 1, layers, experts of a token]; -1 if dense.
    routed_experts: list[Any] | None = field(default=None, compare=False)

    prompt_indices: list[int] = field(default_factory=list)  # by row: which of its call's prompts it answers
    # By row, if any was aborted: what `continue_rollout` needs to know of its call; None for a row that has finished.
    remainders: list[dict[str, Any] | None] | None = field(default=None, compare=False)

    pad_token_id: int = 0
    # By row, so that rows which are carried from step to step do not keep every batch that they have been in.
    _decode: list[Callable[[], str]] | None = field(default=None, compare=False)

    def __len__(self) -> int:
        return len(self.completion_ids)

    def __repr__(self) -> str:
        return f"Rollouts({len(self)} samples, {sum(map(len, self.completion_ids))} tokens)"

    @lazy
    def texts(self) -> list[str]:
        """Decoded when first read."""
        if self._decode is None:
            raise ValueError("texts needs a tokenizer, and the engine has none: pass tokenizer= or tokenizer_path=")
        return [decode() for decode in self._decode]

    @property
    def aborted_rows(self) -> list[int]:
        return [row for row, reason in enumerate(self.finish_reasons) if reason == "abort"]

    @property
    def aborted_groups(self) -> list[list[int]]:
        """`aborted_rows`, divided wherever the prompt or the options of its call change."""
        groups: list[list[int]] = []
        for row in self.aborted_rows:
            if not groups or not self._asked_alike(groups[-1][0], row):
                groups.append([])
            groups[-1].append(row)
        return groups

    def _asked_alike(self, first: int, second: int) -> bool:
        def asked(row: int) -> tuple[Any, ...]:
            remainder = self.remainders[row] if self.remainders else None
            call = {**remainder, "max_new_tokens": None} if isinstance(remainder, Mapping) else None
            return self.prompt_indices[row], self.prompt_ids[row], call

        try:
            return asked(first) == asked(second)
        except (ValueError, RuntimeError):  # two arrays or tensors. The rows of one call share theirs, and pass
            return False

    def select(self, rows: Iterable[int]) -> Rollouts:
        """A batch of these rows, in this order."""
        rows, columns = list(rows), {name: getattr(self, name) for name in _COLUMNS}
        outside = [row for row in rows if not -len(self) <= row < len(self)]
        if outside:
            raise ValueError(f"the batch has {len(self)} rows, and none is {outside[0]}")
        chosen: dict[str, Any] = {name: values and [values[row] for row in rows] for name, values in columns.items()}
        part = replace(self, **chosen)
        decoders = self._decoders()
        part._decode = None if decoders is None else [decoders[row] for row in rows]
        return part

    def split(self) -> tuple[Rollouts, Rollouts]:
        """The groups that are complete, and those with an aborted sample."""
        parts: tuple[list[int], list[int]] = [], []
        for _, members in groupby(range(len(self)), lambda row: (self.prompt_indices[row], self.prompt_ids[row])):
            rows = list(members)
            parts[any(self.finish_reasons[row] == "abort" for row in rows)].extend(rows)
        return self.select(parts[0]), self.select(parts[1])

    def continued(self, rest: Rollouts) -> Rollouts:
        """The batch with the rows of `rest` in place of its aborted ones."""
        places = {row: len(self) + index for index, row in enumerate(self.aborted_rows)}
        if len(rest) != len(places):
            raise ValueError(f"the batch has {len(places)} aborted rows, and {len(rest)} are to take their place")
        whole = Rollouts.concat([self, rest]).select(places.get(row, row) for row in range(len(self)))
        whole.remainders = whole.remainders if whole.aborted_rows else None
        return whole

    def _decoders(self) -> list[Callable[[], str]] | None:
        return [partial(str, text) for text in self.texts] if "texts" in vars(self) else self._decode

    @staticmethod
    def concat(batches: Sequence[Rollouts]) -> Rollouts:
        """The rows of several batches, one after another."""
        batches = [batch for batch in batches if len(batch)]
        if not batches:
            return Rollouts([], [], [], [], [], [], _decode=[])
        columns: dict[str, Any] = {}
        for name in _COLUMNS:
            parts = [getattr(batch, name) for batch in batches]
            if name == "remainders" and any(parts):
                parts = [part or [None] * len(batch) for part, batch in zip(parts, batches, strict=True)]
            if len({part is None for part in parts}) > 1:
                raise ValueError(f"only some of the batches have {name}")
            columns[name] = None if parts[0] is None else [row for part in parts for row in part]
        whole = Rollouts(**columns, pad_token_id=batches[0].pad_token_id)
        if None not in (decoders := [batch._decoders() for batch in batches]):
            whole._decode = [decode for part in decoders for decode in part or ()]
        return whole

    def __getstate__(self) -> dict[str, Any]:
        # The tokenizer stays behind, so the texts have to travel.
        texts = {} if self._decode is None else {"texts": self.texts}
        return {**self.__dict__, **{name: getattr(self, name) for name in _COLUMNS}, **texts, "_decode": None}

    def to_tensors(self, device: torch.device | str | None = None) -> dict[str, torch.Tensor]:
        """Prompts padded on the left and completions on the right, so that the two can be concatenated."""
        prompt_ids, prompt_mask = _padded(self.prompt_ids, self.pad_token_id, left=True)
        completion_ids, completion_mask = _padded(self.completion_ids, self.pad_token_id, left=False)
        tensors = {
            "prompt_ids": prompt_ids,
            "prompt_mask": prompt_mask,
            "completion_ids": completion_ids,
            "completion_mask": completion_mask,
            "logprobs": _padded(self.logprobs, 0.0, left=False)[0],
        }
        return {name: tensor.to(device) for name, tensor in tensors.items()}


_COLUMNS = [own.name for own in fields(Rollouts) if own.name not in ("pad_token_id", "_decode")]


def _padded(rows: Sequence[Sequence[float]], pad: float, *, left: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Values (int64 or fp32, as `pad` is) and an int64 mask, [rows, longest]."""
    import numpy as np
    import torch

    shape = len(rows), max(map(len, rows), default=0)
    values = np.full(shape, pad, np.float32 if isinstance(pad, float) else np.int64)
    mask = np.zeros(shape, np.int64)
    for index, row in enumerate(rows):
        span = slice(shape[1] - len(row), None) if left else slice(len(row))
        values[index, span], mask[index, span] = row, 1
    return torch.from_numpy(values), torch.from_numpy(mask)
