"""Requests and their samples: the host's record, from which every device row can be rebuilt."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntFlag
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rollout.params import SamplingParams

Ints = NDArray[np.int32]

STOP_SLOTS = 8  # stop ids that a device row holds; a sample with more is checked by the host


class Needs(IntFlag):
    """The work beyond a plain draw that a sample pays for."""

    PENALTIES = 1
    BIAS = 2
    MIN_LENGTH = 4
    GRAMMAR = 8
    PROCESSOR = 16
    DETAILS = 32
    ATTENDANCE = 64  # the host looks at each token as it arrives

    ADJUSTMENT = PENALTIES | BIAS | MIN_LENGTH | GRAMMAR | PROCESSOR
    LOCKSTEP = GRAMMAR | PROCESSOR  # the host must know the last token before the next is drawn


class Finish(NamedTuple):
    reason: str  # "stop", "length" or "abort"
    matched: int | str | None = None


class Details(NamedTuple):
    """The distribution at one position, as far as it was asked for."""

    logprob: float
    top: list[tuple[int, float]]
    chosen: list[tuple[int, float]]
    entropy: float | None = None
    candidates: list[int] | None = None


class Grammar(Protocol):
    def allowed(self) -> bytes:
        """One bit per token id, lowest first."""

    def accept(self, token: int) -> bool:
        """Take a drawn token; True if it ends the text."""


class StopText(Protocol):
    def accept(self, token: int, may_stop: bool) -> str | None:
        """Take a drawn token; the stop string or pattern that it completes, if any."""

    @property
    def settled(self) -> str:
        """The text that no later token can take back."""


@dataclass(eq=False)
class Scores:
    """Logprobs of a prompt's own tokens: `details[i]` is that of token `start + 1 + i`."""

    start: int
    temperature: float = 1.0
    details: list[Details] = field(default_factory=list)


@dataclass(eq=False)
class Prompt:
    """What the samples of one prompt have in common."""

    ids: Ints
    params: SamplingParams
    stop_ids: tuple[int, ...]
    names: tuple[str, ...] = ()  # request ids
    scores: Scores | None = None
    needs: int = field(init=False)

    def __post_init__(self) -> None:
        params = self.params
        adjustments = {
            Needs.PENALTIES: params.penalized,
            Needs.BIAS: params.logit_bias,
            Needs.MIN_LENGTH: params.min_new_tokens and (self.stop_ids or params.constraint),
            Needs.GRAMMAR: params.constraint,
            Needs.PROCESSOR: params.custom_logit_processor is not None,
        }
        needs = sum(need.value for need, given in adjustments.items() if given)
        # The sampler sees only adjusted logits, so a raw logprob has to be taken separately.
        raw_apart = needs and params.logprob_mode == "raw"
        asked = params.top_logprobs_num or params.token_ids_logprob or params.return_entropy or params.return_candidates
        if raw_apart or asked:
            needs |= Needs.DETAILS.value | Needs.ATTENDANCE.value
        if needs & Needs.LOCKSTEP.value or params.stop or params.stop_regex or len(self.stop_ids) > STOP_SLOTS:
            needs |= Needs.ATTENDANCE.value
        self.needs = needs


@dataclass(eq=False, slots=True)
class Sample:
    """One completion. Its lists only grow, so another thread may read the part it was told about."""

    request: Request
    index: int
    prompt: Prompt
    max_new_tokens: int
    seed: int
    rid: str | None = None
    grammar: Grammar | None = None
    stop_text: StopText | None = None

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    details: list[Details] = field(default_factory=list)
    versions: list[tuple[int, int]] = field(default_factory=list)  # (first token, weight version)
    finish: Finish | None = None
    finished_at: float = 0.0
    cached_tokens: int = 0
    retractions: int = 0

    @property
    def names(self) -> tuple[str, ...]:
        """The request ids that abort this sample."""
        return self.prompt.names if self.rid is None else (self.rid, *self.prompt.names)

    def tokens(self) -> Ints:
        return np.concatenate([self.prompt.ids, np.array(self.ids, np.int32)]) if self.ids else self.prompt.ids

    def accept(self, token: int, logprob: float) -> Finish | None:
        """Record a token, and apply the stop rules that the device cannot."""
        self.ids.append(token)
        self.logprobs.append(logprob)
        if (self.grammar is not None and self.grammar.accept(token)) or token in self.prompt.stop_ids:
            return Finish("stop", token)
        if self.stop_text is None:
            return None
        matched = self.stop_text.accept(token, may_stop=len(self.ids) >= self.prompt.params.min_new_tokens)
        return None if matched is None else Finish("stop", matched)

    def use_version(self, version: int) -> None:
        """Tokens from here on are drawn with this version of the weights."""
        if not self.versions or self.versions[-1][1] != version:
            self.versions.append((len(self.ids), version))

    def version_spans(self, count: int) -> list[tuple[int, int, int]]:
        """(version, start, end) over the first `count` tokens."""
        marks = list(self.versions)
        ends = [min(start, count) for start, _ in marks[1:]] + [count]
        return [(version, start, end) for (start, version), end in zip(marks, ends, strict=False) if start < end]


class Progress(NamedTuple):
    """A sample as it stood at one moment, for a stream."""

    sample: Sample
    tokens: int
    settled_text: str | None  # given where stop strings hold text back
    finish: Finish | None


class Request:
    """One call's samples. The future resolves when the last has finished, or with the first error."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.finished = 0
        self.listener: Callable[[Progress], None] | None = None
        self.on_end: Callable[[Request], None] | None = None  # runs before any caller is woken
        self.future: Future[None] = Future()
        # A running future cannot be cancelled, so only the loop ever resolves it.
        self.future.set_running_or_notify_cancel()

    def report(self, sample: Sample) -> None:
        if self.listener is not None:
            text = None if sample.stop_text is None else sample.stop_text.settled
            self.listener(Progress(sample, len(sample.ids), text, sample.finish))

    def finish(self, sample: Sample, finish: Finish) -> None:
        assert sample.finish is None, "a sample finishes once"
        sample.finish, sample.finished_at = finish, time.monotonic()
        self.finished += 1
        if self.future.done():
            return
        if last := self.finished == len(self.samples):
            self._end()
        self.report(sample)
        if last:
            self.future.set_result(None)

    def _end(self) -> None:
        if (on_end := self.on_end) is not None:
            on_end(self)

    def abort(self, sample: Sample) -> None:
        self.finish(sample, Finish("abort"))

    def fail(self, error: BaseException) -> None:
        if not self.future.done():
            self._end()
            self.future.set_exception(error)
