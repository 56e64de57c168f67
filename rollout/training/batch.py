"""The arguments of the trainer's pass, checked and packed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.common import checks
from rollout.models.decoder_spec import DecoderSpec
from rollout.training.packing import Indices, Packing, pack


class Batch(NamedTuple):
    """Its R completion tokens are in the order of the samples."""

    packing: Packing
    mask: Tensor  # bool [samples, longest completion]: where those tokens are in the result
    lines: Tensor  # [R] the packed token that predicts each
    targets: Tensor  # [R]
    candidates: Tensor | None  # [R, most candidates], padded with -1. A line of only that stands for all tokens


def read_batch(
    prompt_ids: Any,
    completion_ids: Any,
    candidates: Any,
    routed_experts: Any,
    spec: DecoderSpec,
    device: torch.device,
    every_token: bool,
) -> Batch:
    """A sample's last token predicts nothing, and is left out unless `every_token` is wanted."""
    prompts = _id_lists("prompt_ids", prompt_ids, spec.vocab_size, None)
    completions = _id_lists("completion_ids", completion_ids, spec.vocab_size, len(prompts))
    sequences = []
    for sample, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        if not len(prompt):
            raise ValueError(f"prompt_ids[{sample}] is empty, so nothing predicts its completion's first token")
        whole = np.concatenate([prompt, completion])
        sequences.append(whole if every_token else whole[: -1 if len(completion) else 0])
    routes = None if routed_experts is None else _routes(routed_experts, prompts, completions, sequences, spec)
    lengths = [len(prompt) for prompt in prompts]
    if any(map(len, sequences)):
        packing = pack(sequences, lengths, routes)
    else:  # the other ranks count on this one's forward and backward passes
        packing = pack([*sequences, np.zeros(1, np.int64)], [*lengths, 1], None)

    none = np.zeros(0, np.int64)
    lines = [path[len(p) - 1 :][: len(c)] for path, p, c in zip(packing.paths, prompts, completions, strict=False)]
    counts = np.array([len(completion) for completion in completions], np.int64)
    arrays = (
        np.arange(counts.max(initial=0)) < counts[:, None],
        np.concatenate([none, *lines]),
        np.concatenate([none, *completions]),
    )
    mask, predicting, targets = (torch.from_numpy(array).to(device) for array in arrays)
    sets = None if candidates is None else _candidates(candidates, mask, targets, spec.vocab_size)
    return Batch(packing, mask, predicting, targets, sets)


def _integers(name: str, given: Any, ndim: int, least: int, most: int) -> Indices:
    try:
        values = np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} must be integers in {ndim} dimensions: {error}") from None
    if values.ndim != ndim or (values.size and values.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be integers in {ndim} dimensions, not {given!r:.80}")
    if values.size and not least <= values.min() <= values.max() <= most:
        wrong = values.min() if values.min() < least else values.max()
        raise ValueError(f"{name} holds {wrong}, and the model has {least} to {most}")
    return values.astype(np.int64)


def _id_lists(name: str, given: Any, vocab_size: int, count: int | None) -> list[Indices]:
    if isinstance(given, Tensor | np.ndarray) and given.ndim == 2:
        raise ValueError(f"{name} must be a list of id lists: in an array, padding could not be told from tokens")
    rows = checks.listing(name, given, count)
    return [_integers(f"{name}[{index}]", row, 1, 0, vocab_size - 1) for index, row in enumerate(rows)]


def _routes(
    given: Any,
    prompts: Sequence[Indices],
    completions: Sequence[Indices],
    sequences: Sequence[Indices],
    spec: DecoderSpec,
) -> list[Indices]:
    if spec.moe is None:
        raise ValueError("routed_experts needs a model with experts")
    routes = []
    for sample, own in enumerate(checks.listing("routed_experts", given, len(prompts))):
        name, count = f"routed_experts[{sample}]", len(prompts[sample]) + len(completions[sample]) - 1
        chosen = _integers(name, own, 3, -1, spec.moe.experts - 1)
        shape = count, len(spec.moe.layers), spec.moe.top_k
        never_ran = not len(completions[sample]) and chosen.shape[1:] == shape[1:]  # and so may have fewer
        if chosen.shape != shape and not never_ran:
            raise ValueError(f"{name} has the shape {chosen.shape}, and its sample needs {shape}")
        if (chosen[:, list(spec.moe.layers)] < 0).any():
            raise ValueError(f"{name} has -1 in a layer with experts")
        padded = np.concatenate([chosen, np.full((count + 1, *shape[1:]), -1)])
        routes.append(padded[: len(sequences[sample])])
    return routes


def _candidates(given: Any, mask: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
    """From a list of ids for each token of each sample, or from a tensor of those that is padded with -1."""
    if isinstance(given, Tensor):
        if given.ndim != 3 or len(given) != len(mask) or given.shape[1] < mask.shape[1] or given.is_floating_point():
            raise ValueError(
                f"candidates must be integers [{len(mask)}, {mask.shape[1]}, any], not {list(given.shape)}"
            )
        sets = given.to(mask.device)[:, : mask.shape[1]][mask].long()
    else:
        samples = zip(checks.listing("candidates", given, len(mask)), mask.sum(1).tolist(), strict=True)
        lists = [
            ids
            for index, (own, count) in enumerate(samples)
            for ids in checks.listing(f"candidates[{index}]", own, count)
        ]
        padded = np.full((len(lists), max(map(len, lists), default=0)), -1)
        for line, ids in zip(padded, lists, strict=True):
            line[: len(ids)] = _integers("a token's candidates", ids, 1, 0, vocab_size - 1)
        sets = torch.from_numpy(padded).to(mask.device)
    if (sets >= vocab_size).any():
        raise ValueError(f"candidates holds {int(sets.max())}, and the model has 0 to {vocab_size - 1}")
    if ((sets >= 0).any(1) & (sets != targets[:, None]).all(1)).any():
        raise ValueError("a completion's token is not among its own candidates")
    return sets
