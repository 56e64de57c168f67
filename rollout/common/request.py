"""Requests and their samples: the host's record, from which every device row can be rebuilt."""

from __future__ import annotations

import time
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import IntFlag
from hashlib import blake2b
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rollout.common.limits import MAX_CALL_LOGPROBS
from rollout.common.modalities import Modality
from rollout.common.sampling_params import SamplingParams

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
    HOST_CHECK = 64  # the host looks at each token as it arrives
    ROUTES = 128  # the experts of each token that is computed

    ADJUSTMENT = PENALTIES | BIAS | MIN_LENGTH | GRAMMAR | PROCESSOR
    # The host must know the last token before the next is drawn, though not to compute it.
    LOCKSTEP = GRAMMAR | PROCESSOR


class Finish(NamedTuple):
    reason: str  # "stop", "length" or "abort"
    matched: int | str | None = None


class Grammar(Protocol):
    def fill_masks(self, grammars: Sequence[Any], masks: Ints) -> dict[int, ValueError]:
        """For any of an engine's grammars at once: a bit for each token that may come next. Returns who has failed."""

    def advance(self, grammars: Sequence[Any], tokens: list[int]) -> dict[int, ValueError | None]:
        """Likewise, a drawn token for each. Returns who has failed, and with None, whose text the token has ended."""


class StopFilter(NamedTuple):
    """A token can complete a stop string only if `classes[token] & wanted`."""

    classes: NDArray[np.uint64]  # the same for all samples of an engine. The last entry is for any id beyond
    wanted: int


class StopText(Protocol):
    filter: StopFilter | None  # None if it must be shown every token as it comes

    def skip(self, ids: list[int]) -> None:
        """Take those of all the sample's tokens that it has not seen, none of which has passed the filter."""

    def accept(self, token: int, may_stop: bool) -> str | None:
        """Take a drawn token; the stop string or pattern that it completes, if any."""

    @property
    def settled(self) -> str:
        """The text that no later token can take back."""


@dataclass(eq=False)
class PromptLogprobs:
    """Logprobs of a prompt's own tokens: `details[i]`, as in `common.details`, is that of token `start + 1 + i`."""

    start: int
    temperature: float = 1.0
    details: list[bytes] = field(default_factory=list)


@dataclass(eq=False)
class Adapter:
    """A LoRA adapter's name, from when it is loaded until it is unloaded. A push replaces only its values."""

    name: str
    number: int  # never used again; 0 is what serves the prompts that name none
    loaded: bool = True


class Picture(NamedTuple):
    """An image, a video or an audio clip in a prompt."""

    key: bytes  # equal for equal pixels or samples
    inputs: Mapping[str, Any]  # tensors for its tower
    places: Ints  # the positions of the tokens that stand for it; text may lie between a video's frames
    kind: Modality = "image"


class Images(NamedTuple):
    pictures: list[Picture]
    axes: Ints | None = None  # [3, tokens up to the last picture's end]: their positions in time, height and width
    rope_shift: int = 0  # added to the position of any later token. Above 0 only for a video's time

    @property
    def end(self) -> int:
        return int(self.pictures[-1].places[-1]) + 1


# What else than the tokens decides the keys and values from a position on.
ExtraHashKeys = tuple[tuple[int, bytes], ...]


@dataclass(eq=False)
class Prompt:
    """What the samples of one prompt have in common."""

    ids: Ints
    params: SamplingParams
    stop_ids: tuple[int, ...]
    names: tuple[str, ...] = ()  # request ids
    scores: PromptLogprobs | None = None
    adapter: Adapter | None = None
    images: Images | None = None
    pooled: bool = False  # the result is what the model's head makes of the last token, and nothing is drawn
    origin: tuple[int, Mapping[str, Any]] | None = None  # in a rollout: its index, and what it takes to go on with it
    needs: int = field(init=False)
    extra_hash_keys: ExtraHashKeys = field(init=False)
    prompt_hash: int = field(init=False)  # above 0; drafts come from the samples whose prompts have the same

    def __post_init__(self) -> None:
        self.prompt_hash = zlib.crc32(self.ids.tobytes()) >> 1 or 1
        self.extra_hash_keys = () if self.adapter is None else ((0, b"adapter %d" % self.adapter.number),)
        if self.images is not None:
            self.extra_hash_keys += tuple((int(picture.places[0]), picture.key) for picture in self.images.pictures)
        params = self.params
        if params.return_routed_experts:  # the pages of other prompts come without their routing
            self.extra_hash_keys += ((0, b"routes"),)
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
            needs |= Needs.DETAILS.value
        if needs & Needs.PROCESSOR.value or len(self.stop_ids) > STOP_SLOTS:
            needs |= Needs.HOST_CHECK.value
        self.needs = needs | Needs.ROUTES.value * params.return_routed_experts

    def salt(self, cache_salt: str) -> None:
        """Share cached prefixes only with the prompts that have the same salt."""
        self.extra_hash_keys += ((0, b"salt %b" % blake2b(cache_salt.encode(errors="surrogatepass")).digest()),)

    @property
    def unscored_from(self) -> int | None:
        """The first position whose logits are still needed to score it."""
        if self.scores is None:
            return None
        position = self.scores.start + len(self.scores.details)
        return position if position < len(self.ids) - 1 else None

    @property
    def adapter_number(self) -> int:
        return 0 if self.adapter is None else self.adapter.number

    @property
    def rope_shift(self) -> int:
        return 0 if self.images is None else self.images.rope_shift


@dataclass(eq=False)
class RoutedExperts:
    """The experts of a sample's first `count` tokens, as they were when each was first computed."""

    pieces: list[NDArray[np.int16]] = field(default_factory=list)  # [tokens, layers, K]; siblings share the prompt's
    count: int = 0

    def extend(self, start: int, piece: NDArray[np.int16]) -> None:
        """After a step that failed, and with it the sample, a piece may not follow on."""
        if start <= self.count and len(new := piece[self.count - start :]):
            self.pieces.append(new)
            self.count += len(new)

    def follow(self, leader: RoutedExperts) -> None:
        start = 0
        for piece in leader.pieces:
            self.extend(start, piece)
            start += len(piece)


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
    details: list[bytes] = field(default_factory=list)
    versions: tuple[tuple[int, int], ...] = ()  # (first token, weight version)
    pooled: list[float] | None = None
    routes: RoutedExperts | None = None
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
        if self.stop_text is not None:
            self.stop_text.skip(self.ids)
        self.ids.append(token)
        self.logprobs.append(logprob)
        if token in self.prompt.stop_ids:
            return Finish("stop", token)
        if self.stop_text is None:
            return None
        matched = self.stop_text.accept(token, may_stop=len(self.ids) >= self.prompt.params.min_new_tokens)
        return None if matched is None else Finish("stop", matched)

    def use_version(self, version: int) -> None:
        """Tokens from here on are drawn with this version of the weights."""
        if not self.versions or self.versions[-1][1] != version:
            self.versions += ((len(self.ids), version),)

    def token_versions(self, first: int, count: int) -> list[int]:
        """The version that drew each of `ids[first:count]`."""
        versions: list[int] = []
        for version, start, end in self.version_spans(count):
            versions += [version] * (end - max(start, first))
        return versions

    def version_spans(self, count: int) -> list[tuple[int, int, int]]:
        """(version, start, end) over the first `count` tokens."""
        changes = self.versions
        ends = [min(start, count) for start, _ in changes[1:]] + [count]
        return [(version, start, end) for (start, version), end in zip(changes, ends, strict=False) if start < end]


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
        self._ended = False  # not `future.done()`, which takes a lock that an interrupted caller may have kept
        self.extra_logprobs = 0  # top logprobs, chosen logprobs and candidates so far
        self.listener: Callable[[Progress], None] | None = None
        self.paced = False  # the listener need not hear of every token
        self.on_group: Callable[[list[Sample]], None] | None = None  # when the last of a prompt's samples has ended
        self.on_enough: Callable[[Request], None] | None = None  # asks for the rest to be aborted
        self._groups: dict[Prompt, list[Sample]] = {}
        self._unfinished: Counter[Prompt] = Counter()
        self._wanted = 0  # groups that have yet to be complete; 0 or less if there is no such limit
        self.on_end: Callable[[Request], None] | None = None  # runs before any caller is woken
        self.lock: AbstractContextManager[object] = nullcontext()  # the loop's, whose replicas each have a thread
        self.future: Future[None] = Future()
        # A running future cannot be cancelled, so only the loop ever resolves it.
        self.future.set_running_or_notify_cancel()

    def count_groups(self, enough: int | None) -> None:
        """Once all samples are there."""
        self._wanted = enough or 0
        for sample in self.samples:
            self._groups.setdefault(sample.prompt, []).append(sample)
        self._unfinished.update(sample.prompt for sample in self.samples)

    def count_details(self, entries: int) -> None:
        self.extra_logprobs += entries
        if self.extra_logprobs > MAX_CALL_LOGPROBS:
            raise ValueError(
                f"the call has passed the limit of {MAX_CALL_LOGPROBS} top logprobs, chosen logprobs and candidates: "
                "ask for fewer, or divide it"
            )

    def report(self, sample: Sample) -> None:
        if self.listener is not None:
            text = None
            if sample.stop_text is not None and sample.finish is None:
                sample.stop_text.skip(sample.ids)
                text = sample.stop_text.settled
            self.listener(Progress(sample, len(sample.ids), text, sample.finish))

    def finish(self, sample: Sample, finish: Finish) -> None:
        assert sample.finish is None, "a sample finishes once"
        sample.finish, sample.finished_at = finish, time.monotonic()
        sample.grammar = None  # its state can be large
        with self.lock:
            self.finished += 1
            last = self.finished == len(self.samples)
            if self._ended:
                if last:
                    self._let_go()
                return
            if last:
                self._end()
            self.report(sample)
            if self._groups:
                self._count(sample.prompt)
            if last:
                self._let_go()
                self.future.set_result(None)

    def _let_go(self) -> None:
        """Or the samples and their request, a cycle, would keep all their tokens until a full garbage collection."""
        for sample in self.samples:
            sample.request = _ENDED

    def _count(self, prompt: Prompt) -> None:
        self._unfinished[prompt] -= 1
        if not self._unfinished[prompt]:
            group = self._groups[prompt]
            if self.on_group is not None:
                self.on_group(group)
            if all(sample.finish and sample.finish.reason != "abort" for sample in group):
                self._wanted -= 1
                if not self._wanted and self.on_enough is not None:
                    self.on_enough(self)

    def _end(self) -> None:
        self._ended = True
        on_end = self.on_end
        if on_end is not None:
            on_end(self)

    def abort(self, sample: Sample) -> None:
        self.finish(sample, Finish("abort"))

    def fail(self, error: BaseException) -> None:
        with self.lock:
            if not self._ended:
                self._end()
                self.future.set_exception(error)


_ENDED = Request()  # of the samples whose own request has finished. Nobody listens to it, and failing it does nothing
_ENDED._end()
