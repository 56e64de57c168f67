"""`Rollouts` as JSON values and back, for the server and the client alike. It imports no torch."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import groupby
from typing import Any

from rollout.results import Rollouts

Remainder = dict[str, Any]

_BY_TOKEN_ID = ("top_logprobs", "token_ids_logprobs")  # JSON has no integer keys, so these travel as pairs


def to_wire(batch: Rollouts, pack: Callable[[Remainder], Remainder]) -> dict[str, Any]:
    """Each prompt goes once, with its `n` rows. `pack` makes JSON values of those keys that a remainder has."""
    values = batch.__getstate__()
    del values["_decode"]
    groups = groupby(zip(batch.prompt_ids, batch.prompt_indices, strict=True))
    runs = [(ids, len(list(rows))) for (ids, _), rows in groups]
    sizes = [size for _, size in runs]
    values.update(prompt_ids=[ids for ids, _ in runs], n=sizes[0] if len(set(sizes)) == 1 else sizes)
    for name in _BY_TOKEN_ID:
        values[name] = values[name] and [[list(each.items()) for each in row] for row in values[name]]
    if batch.routed_experts is not None:
        values["routed_experts"] = [
            {"shape": array.shape, "data": base64.b64encode(array.astype("<i2").tobytes()).decode()}
            for array in batch.routed_experts
        ]
    if batch.remainders is not None:
        values["remainders"] = [changes and pack(changes) for changes in _delta_encode(batch.remainders)]
    return values


def from_wire(values: Mapping[str, Any]) -> Rollouts:
    # A newer server may send more.
    columns = {own.name: values[own.name] for own in fields(Rollouts) if own.name in values}
    sizes = group_sizes(values["n"], len(values["prompt_ids"]))
    columns["prompt_ids"] = [list(ids) for ids, n in zip(values["prompt_ids"], sizes, strict=True) for _ in range(n)]
    for name in _BY_TOKEN_ID:
        columns[name] = values.get(name) and [[dict(each) for each in row] for row in values[name]]
    packed = values.get("routed_experts")
    if packed:
        columns["routed_experts"] = [*map(_experts, packed)]
    remainders = values.get("remainders")
    if remainders:
        columns["remainders"] = list(_delta_decode(remainders))
    batch = Rollouts(**columns)
    if values.get("texts") is not None:
        batch.texts = values["texts"]
    return batch


def group_sizes(n: int | list[int], prompts: int) -> list[int]:
    return n if isinstance(n, list) else [n] * prompts


def _delta_encode(remainders: Sequence[Remainder | None]) -> Iterator[Remainder | None]:
    """Each without what it shares with the one before, so that an image or a schema is not sent for every row."""
    last: Remainder = {}
    for own in remainders:
        yield own and {key: value for key, value in own.items() if key not in last or last[key] is not value}
        last = own or last


def _delta_decode(deltas: Sequence[Remainder | None]) -> Iterator[Remainder | None]:
    last: Remainder = {}
    for changes in deltas:
        if changes is not None:
            last = {**last, **changes}
            if isinstance(last.get("sampling"), str):
                last["sampling"] = json.loads(last["sampling"])
        yield None if changes is None else last


def _experts(packed: Mapping[str, Any]) -> Any:
    import numpy as np

    try:
        return np.frombuffer(bytearray(base64.b64decode(packed["data"])), "<i2").reshape(packed["shape"])
    except ValueError as error:
        raise ValueError(f"routed_experts must hold base64 of as many int16 as their shape has: {error}") from None
