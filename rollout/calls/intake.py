"""From a call's arguments to a request. Everything is checked here, in the caller's thread, before any work starts."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from rollout import checks
from rollout.calls.seeds import Seeds, derive, sample_seed
from rollout.params import SamplingParams
from rollout.text.decoding import StopWatcher
from rollout.text.tokenizer import Tokenizer
from rollout.types import Ints, Prompt, Request, Sample, Scores

if TYPE_CHECKING:
    from rollout.sampling.grammar import Grammars


@contextmanager
def blame(index: int) -> Iterator[None]:
    """Name the prompt in any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"prompt {index}: {error}") from error.__cause__


class Intake:
    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, context: int, eos_ids: Sequence[int], seeds: Seeds,
        *, truncate: bool,
    ) -> None:  # fmt: skip
        self.tokenizer, self.vocab_size, self.context, self.seeds = tokenizer, vocab_size, context, seeds
        self._eos_ids, self._truncate = tuple(eos_ids), truncate

    def need_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{what} needs a tokenizer, and the engine has none: pass tokenizer= or tokenizer_path=")
        return self.tokenizer

    def rollout_request(self, prompts: Any, n: Any, options: Mapping[str, Any]) -> Request:
        if not checks.is_listing(prompts):
            raise ValueError(f"prompts must be a list of prompts, not {reprlib.repr(prompts)}; wrap a single one in []")
        n, count, options = checks.integer("n", n, 1), len(prompts), dict(options)
        budgets = checks.each("max_new_tokens", options.pop("max_new_tokens", None), count)
        seeds = checks.each("seed", pop_seed(options), count)
        rid = options.pop("rid", None)
        rids = checks.each("rid", rid, count)
        tools, template_options = options.pop("tools", None), options.pop("chat_template_kwargs", None)
        params = SamplingParams.parse(options, self.vocab_size)

        request, call_seed = Request(), self.seeds.next() if None in seeds else 0
        for index, given in enumerate(prompts):
            with blame(index):
                ids = self.encode(given, tools, template_options)
                names = () if rid is None else (checks.string("rid", rids[index]),)
                seed = call_seed if seeds[index] is None else checks.integer("seed", seeds[index])
                prompt = self.prompt(ids, params, names)
                self.add_samples(request, prompt, checks.each("max_new_tokens", budgets[index], n), derive(seed, index))
        return request

    def scoring_request(self, prompt_ids: Any, completion_ids: Any, temperature: Any) -> Request:
        prompts = checks.listing("prompt_ids", prompt_ids)
        completions = checks.listing("completion_ids", completion_ids, len(prompts))
        # As in sampling, greedy logprobs are those of temperature 1.
        temperature = SamplingParams.parse({"temperature": temperature}, self.vocab_size).temperature or 1.0
        request, params = Request(), SamplingParams()
        for index, (given, completion) in enumerate(zip(prompts, completions, strict=True)):
            with blame(index):
                ids = self.token_ids("the prompt", given)
                if not len(ids):
                    raise ValueError("the prompt is empty")
                whole = np.concatenate([ids, self.token_ids("the completion", completion)])
                self.add_samples(request, self.prompt(whole, params, (), Scores(len(ids) - 1, temperature)), [0], 0)
        return request

    def text_ids(self, text: str) -> Ints:
        if not text:
            raise ValueError("the prompt is empty")
        return self.token_ids("the tokenised prompt", self.need_tokenizer("a text prompt").encode(text, self.context))

    def token_ids(self, what: str, given: Any) -> Ints:
        values = checks.listing(what, given)
        if not set(map(type, values)) <= {int}:
            values = [checks.integer(f"each token id of {what}", value) for value in values]
        ids = np.array(values)  # of objects, if one is beyond 64 bits
        if values and not 0 <= ids.min() <= ids.max() < self.vocab_size:
            place, token = next((i, token) for i, token in enumerate(values) if not 0 <= token < self.vocab_size)
            raise ValueError(f"{what} has id {token} at position {place}, outside the vocabulary of {self.vocab_size}")
        return ids.astype(np.int32)

    def prompt(self, ids: Ints, params: SamplingParams, names: tuple[str, ...], scores: Scores | None = None) -> Prompt:
        if not len(ids):
            raise ValueError("the prompt is empty")
        if len(ids) > self.context:
            raise ValueError(f"it has {len(ids)} tokens, more than the context length of {self.context}")
        stop_ids = (*self._eos_ids, *params.stop_token_ids)
        if params.ignore_eos:
            stop_ids = self._eos_ids if params.constraint else ()  # nothing else can follow a complete text
        return Prompt(ids, params, tuple(dict.fromkeys(stop_ids)), names, scores)

    def add_samples(self, request: Request, prompt: Prompt, budgets: Sequence[Any], seed: int) -> list[Sample]:
        """One sample for each budget of new tokens; None is what the context leaves."""
        params, room, first = prompt.params, self.context - len(prompt.ids), len(request.samples)
        for k, given in enumerate(budgets):
            if given is None and not room:
                raise ValueError(f"it fills the context length of {self.context}, which leaves no room for a new token")
            budget = room if given is None else checks.integer("max_new_tokens", given, 0)
            if budget > room and self._truncate:
                budget = room
            if budget > room:
                raise ValueError(
                    f"its {len(prompt.ids)} tokens and max_new_tokens={budget} "
                    f"exceed the context length of {self.context}"
                )
            if params.min_new_tokens > budget:
                raise ValueError(f"min_new_tokens={params.min_new_tokens} is more than max_new_tokens={budget}")
            sample = Sample(request, len(request.samples), prompt, budget, sample_seed(seed, k))
            if (constraint := params.constraint) is not None:
                sample.grammar = self._grammars.matcher(*constraint)
            if params.stop or params.stop_regex:
                sample.stop_text = StopWatcher(self.need_tokenizer("a stop string"), params)
            request.samples.append(sample)
        return request.samples[first:]

    def encode(self, given: Any, tools: Any, template_options: Any) -> Ints:
        template_options = checks.mapping("chat_template_kwargs", template_options or {})
        if checks.is_listing(given):
            given = checks.listing("the prompt", given)
        if isinstance(given, list) and given and isinstance(given[0], Mapping):
            ids = self.need_tokenizer("a chat prompt").encode_chat(given, tools, template_options, self.context)
            return self.token_ids("the tokenised prompt", ids)
        if tools or template_options:
            raise ValueError("tools and chat_template_kwargs apply only to a prompt that is a list of chat messages")
        if isinstance(given, str):
            return self.text_ids(given)
        if not checks.is_listing(given):
            raise ValueError(
                f"a prompt is a string, a list of token ids or a list of chat messages, not {reprlib.repr(given)}"
            )
        return self.token_ids("the prompt", given)

    @cached_property
    def _grammars(self) -> Grammars:
        from rollout.sampling.grammar import Grammars

        return Grammars(self.need_tokenizer("a constraint").inner, self.vocab_size, self._eos_ids)


def pop_seed(options: dict[str, Any]) -> Any:
    """It goes by two names."""
    seed, other = options.pop("seed", None), options.pop("sampling_seed", None)
    if seed is not None and other is not None:
        raise ValueError("seed and sampling_seed are the same option; give one")
    return other if seed is None else seed
