"""A call as pieces of one prompt each, and their results as the call's. The engines check all that is not split."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout import MAX_CALL_TOKENS, MAX_SAMPLES, Rollouts
from rollout.backend import (
    MEDIA_ARGUMENTS,
    Call,
    ContinueCall,
    GenerateCall,
    LogprobsCall,
    PoolingCall,
    RolloutCall,
    by_prompt,
    checks,
    count_prompts,
    derive,
    is_media_list,
    media_of,
)

_SEEDS = ("seed", "sampling_seed")


@dataclass
class Piece:
    """A call of the engine for one prompt; or for none, so that the engine checks an empty call too."""

    method: str
    arguments: dict[str, Any]
    index: int = 0  # of the prompt in its call
    prompt: Any = ()
    samples: int = 1
    names: tuple[str, ...] = ()  # the caller's request ids

    @property
    def needs_seed(self) -> bool:
        return self._sampling is not None and all(self._sampling.get(name) is None for name in _SEEDS)

    def seed_from(self, call_seed: int) -> None:
        """Before the first attempt, so that a second one draws the same tokens."""
        if self._sampling is not None and self.needs_seed:
            self._sampling["seed"] = call_seed if self.method == "rollout" else derive(call_seed, self.index)

    def blame(self, error: ValueError) -> None:
        """To its engine, a piece is prompt 0, unless `prompt_indices` says otherwise."""
        if self.method not in ("rollout", "continue_rollout"):
            error.args = (re.sub("^prompt 0:", f"prompt {self.index}:", str(error)),)

    @property
    def _sampling(self) -> dict[str, Any] | None:
        if not self.samples:
            return None
        return self.arguments if self.method == "rollout" else self.arguments.get("sampling_params")


class Split(NamedTuple):
    pieces: list[Piece]
    join: Callable[[list[Any]], Any]  # from their results to the call's


def split(call: Call) -> Split:
    match call:
        case RolloutCall(prompts, n, sampling):
            count = count_prompts(prompts)
            if sampling.get("prompt_indices") is None:
                sampling = {**sampling, "prompt_indices": range(count)}
            columns = (*_SEEDS, "max_new_tokens", "prompt_indices")
            return Split(
                _split("rollout", "prompts", {**sampling, "prompts": prompts, "n": n}, columns), Rollouts.concat
            )
        case ContinueCall():
            return Split(_continuation(*call), Rollouts.concat)
        case GenerateCall():
            generate = _Generate(*call)
            return Split(generate.pieces, generate.join)
        case LogprobsCall():
            join = _flatten_pairs if call.top_logprobs_num else _flatten
            return Split(_split("logprobs", "prompt_ids", call._asdict(), ("completion_ids",)), join)
        case PoolingCall(task, prompts, options):
            count_prompts(prompts)
            return Split(_split(task, "prompts", {**options, "prompts": prompts}, ()), _flatten)


def _continuation(batch: Rollouts, finish_groups: Any, rid: str | None) -> list[Piece]:
    pieces, names = [], () if rid is None else (rid,)
    for part in map(batch.select, batch.aborted_groups):
        so_far = [*part.prompt_ids[0], *part.completion_ids[0]]  # it leads to the actor that may still have it cached
        arguments = {"batch": part, "finish_groups": finish_groups}
        pieces.append(Piece("continue_rollout", arguments, part.prompt_indices[0], so_far, len(part), names))
    return pieces or [Piece("continue_rollout", {"batch": batch.select([]), "finish_groups": finish_groups}, samples=0)]


class _Generate:
    """SGLang's call, in which one prompt is not a batch of one."""

    _COLUMNS = (
        "sampling_params",
        "return_logprob",
        "logprob_start_len",
        "top_logprobs_num",
        "custom_logit_processor",
        "return_routed_experts",
    )

    def __init__(self, prompt: Any, sampling: Any, input_ids: Any, options: Mapping[str, Any]) -> None:
        key, given = ("input_ids", _listing("input_ids", input_ids)) if prompt is None else ("prompt", prompt)
        self._batched = checks.is_listing(given) and (key == "prompt" or any(map(checks.is_listing, given[:1])))
        arguments = {**options, key: given if self._batched else [given], "sampling_params": sampling}
        columns: tuple[str, ...] = self._COLUMNS
        for kind, media in media_of(options).items():
            if not (self._batched and is_media_list(kind, media) and len(media)):  # then they are every prompt's
                arguments[MEDIA_ARGUMENTS[kind]] = [media] * len(arguments[key])
        ids: Any = options.get("token_ids_logprob")
        if checks.is_listing(ids) and any(i is None or checks.is_listing(i) for i in ids):
            columns += ("token_ids_logprob",)
        self.pieces = _split("generate", key, arguments, columns)
        for piece in self.pieces if arguments[key] else ():
            params = piece.arguments["sampling_params"][0] if checks.is_listing(sampling) else sampling
            params = {} if params is None else checks.mapping(f"prompt {piece.index}: sampling_params", params)
            piece.arguments["sampling_params"] = params
            piece.samples = _samples(params.get("n"))
            if self._batched and isinstance(rid := options.get("rid"), str):
                piece.names = f"{rid}_{piece.index}", rid
        _check_size(self.pieces)
        if len({piece.samples for piece in self.pieces}) > 1:
            raise ValueError("n must be the same for every prompt of a batch")

    def join(self, parts: list[list[dict[str, Any]]]) -> Any:
        for piece, part in zip(self.pieces, parts, strict=True):
            if piece.names and len(part) == 1:
                part[0]["meta_info"]["id"] = piece.names[0]
        replies = _flatten(parts)
        return replies if self._batched or len(replies) > 1 else replies[0]


def _flatten(parts: list[list[Any]]) -> list[Any]:
    return [row for part in parts for row in part]


def _flatten_pairs(parts: list[Any]) -> Any:
    return _flatten([first for first, _ in parts]), _flatten([second for _, second in parts])


def _split(method: str, key: str, arguments: dict[str, Any], columns: Sequence[str]) -> list[Piece]:
    """`key` names the prompts. Each of `columns` is shared by all prompts, or is a list with an entry for each."""
    prompts = _listing(key, arguments[key])
    _check_count(len(prompts) * _samples(arguments.get("n")))
    names = (key, *columns, "rid", "lora_path")
    lists = {
        name: _listing(name, arguments[name], len(prompts)) for name in names if checks.is_listing(arguments.get(name))
    }
    media = by_prompt({kind: own for kind, own in media_of(arguments).items() if checks.is_listing(own)}, len(prompts))
    pieces = []
    for index, prompt in enumerate(prompts):
        own = {**arguments, **{name: [_plain(values[index])] for name, values in lists.items()}}
        own.update({MEDIA_ARGUMENTS[kind]: [given] for kind, given in media[index].items()})
        own.update({name: own[name][0] for name in (*_SEEDS, "rid") if name in lists})
        rid = own.pop("rid", None)
        rids = () if rid is None else (checks.string(f"prompt {index}: rid", rid),)
        pieces.append(Piece(method, own, index, _plain(prompt), _samples(own.get("n")), rids))
    _check_size(pieces)
    return pieces or [Piece(method, arguments, samples=0)]


def _check_count(samples: int) -> None:
    """Each engine sees one prompt, so only the pool can keep the limits of a whole call."""
    if samples > MAX_SAMPLES:
        raise ValueError(f"the call asks for {samples} samples, and the limit is {MAX_SAMPLES}: lower n, or split it")


def _check_size(pieces: Sequence[Piece]) -> None:
    _check_count(sum(piece.samples for piece in pieces))
    tokens = sum(len(piece.prompt) * piece.samples for piece in pieces if isinstance(piece.prompt, list | tuple))
    if tokens > MAX_CALL_TOKENS:
        raise ValueError(f"the samples' prompts hold {tokens} tokens, and a call's limit is {MAX_CALL_TOKENS}")


def _samples(n: Any) -> int:
    """The engine refuses a bad one."""
    return int(n) if hasattr(n, "__index__") else 1


def _listing(name: str, value: Any, length: int | None = None) -> list[Any]:
    return checks.listing(name, value, length, most=MAX_SAMPLES)


def _plain(value: Any) -> Any:
    """Token ids may be a tensor on a GPU, which the coordinator does not have."""
    return value.tolist() if getattr(value, "ndim", 0) in (1, 2) and hasattr(value, "tolist") else value
