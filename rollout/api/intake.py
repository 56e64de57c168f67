"""From a call's arguments to a request. Everything is checked here, in the caller's thread, before any work starts."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rollout.api.attachments import Attachments, Content
from rollout.common import checks
from rollout.common.lazy import lazy, once
from rollout.common.limits import MAX_CALL_TOKENS, MAX_NAME_LENGTH, MAX_SAMPLES
from rollout.common.modalities import MEDIA_ARGUMENTS, as_arguments, media_of
from rollout.common.request import Images, Ints, Prompt, PromptLogprobs, Request, RoutedExperts, Sample
from rollout.common.sampling_params import SamplingParams
from rollout.core.seeds import Seeds, derive, sample_seed
from rollout.errors import ContextLengthError
from rollout.text.chat.messages import is_chat, read_chat
from rollout.text.chat.options import read_options
from rollout.text.chat.rewrites import Chat
from rollout.text.chat.tools import Json, read_tools
from rollout.text.media.sources import Media, by_prompt
from rollout.text.parts import blame as blame
from rollout.text.parts import count_prompts
from rollout.text.plain import is_null, length
from rollout.text.stops import StopFilters, StopWatcher
from rollout.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from rollout.core.start import Parts
    from rollout.sampling.grammar import Grammars

_READER_OPTIONS = ("rid", "lora_path", "tools", "chat_template_kwargs", *MEDIA_ARGUMENTS.values())
_CHEAP_IDS = 1 << 20  # so many are read even where they cannot fit, since `tokenize` may be asked to count them


class Intake:
    def __init__(self, parts: Parts, seeds: Seeds, *, truncate: bool) -> None:
        self.tokenizer = parts.tokenizer
        self.vocab_size = parts.spec.vocab_size
        self.context = parts.context
        self._spec = parts.spec
        self._vision = parts.vision
        self._adapters = parts.copies[0].adapters
        self.seeds = seeds
        self._eos_ids = parts.eos_ids
        self._truncate = truncate
        self._check_process = parts.loop.check_process

    def need_generation(self) -> None:
        self._check_process()  # before the seeds' lock
        if self._spec.task != "generate":
            raise ValueError(f"this engine's model cannot generate or give logprobs: call {self._spec.task}()")

    def attachments(self) -> Attachments:
        """For the prompts of one call."""
        return Attachments(self._spec, self._vision, self._adapters, self.context)

    def need_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{what} needs a tokenizer, and the engine has none: pass tokenizer= or tokenizer_path=")
        return self.tokenizer

    def rollout_request(self, prompts: Any, n: Any, options: Mapping[str, Any]) -> Request:
        self.need_generation()
        count = count_prompts(prompts)
        n, options = checks.integer("n", n, 1, MAX_SAMPLES), dict(options)
        _check_samples(count * n)
        _check_tokens(_given_tokens(prompts, self.context) * n)
        budgets = checks.each("max_new_tokens", options.pop("max_new_tokens", None), count)
        seeds = checks.each("seed", pop_seed(options), count)
        places = _places(options.pop("prompt_indices", None), count)
        enough = self.enough_groups(options.pop("finish_groups", None))
        read = self._reader(options, count)
        params = SamplingParams.parse(options, self.vocab_size)

        request, call_seed = Request(), self.seeds.next() if None in seeds else 0
        tokens = 0
        for index, (given, place) in enumerate(zip(prompts, places, strict=True)):
            with blame(place):
                content, names = read(index, given)
                tokens += len(content.ids) * n
                _check_tokens(tokens)
                seed = call_seed if seeds[index] is None else checks.integer("seed", seeds[index])
                prompt = self.prompt(content, params, names)
                adapter = content.adapter and content.adapter.name
                media = {kind: content.sources.get(kind, []) for kind in self._spec.modalities or ("image",)}
                prompt.origin = place, {"sampling": options, "lora_path": adapter, **as_arguments(media)}
                self.add_samples(request, prompt, checks.each("max_new_tokens", budgets[index], n), derive(seed, place))
        request.count_groups(enough)
        return request

    @staticmethod
    def enough_groups(given: Any) -> int | None:
        return None if given is None else checks.integer("finish_groups", given, 1)

    def scoring_request(self, prompt_ids: Any, completion_ids: Any, temperature: Any, **options: Any) -> Request:
        """`options` are the others of a `LogprobsCall`."""
        self.need_generation()
        if checks.is_listing(prompt_ids):
            count_prompts(prompt_ids)
        prompts = checks.listing("prompt_ids", prompt_ids)
        completions = checks.listing("completion_ids", completion_ids, len(prompts))
        _check_tokens(_given_tokens([*prompts, *completions], self.context))
        read = self._reader(options, len(prompts))
        # As in sampling, greedy logprobs are those of temperature 1.
        temperature = SamplingParams.parse({"temperature": temperature}, self.vocab_size).temperature or 1.0
        request, params = Request(), SamplingParams.parse(options, self.vocab_size)  # the reader has taken its own
        for index, (given, completion) in enumerate(zip(prompts, completions, strict=True)):
            with blame(index):
                content, _ = read(index, self.token_ids("the prompt", given))
                if not len(content.ids):
                    raise ValueError("the prompt is empty")
                whole = content._replace(
                    ids=np.concatenate([content.ids, self.token_ids("the completion", completion)])
                )
                prompt = self.prompt(whole, params, (), PromptLogprobs(len(content.ids) - 1, temperature))
                self.add_samples(request, prompt, [0], 0)
        return request

    def pooling_request(self, task: str, prompts: Any, options: Mapping[str, Any]) -> Request:
        """`task` is "score" or "encode"."""
        if task != ("score" if self._spec.scores else self._spec.task):
            how = "a sequence classifier or a value head"
            how = how if task == "score" else "a decoder without a head, or a language model with is_embedding=True"
            raise ValueError(f"this engine's model is there to {self._spec.task}; {task}() needs {how}")
        options, request = dict(options), Request()
        read = self._reader(options, count_prompts(prompts), {"add_generation_prompt": False})
        checks.known("argument", options, _READER_OPTIONS)
        _check_tokens(_given_tokens(prompts, self.context))
        # transformers' classifiers read the last token that is not padding, and a template may end with that token.
        padding = self._spec.text.pad_token_id if task == "score" and not self._spec.value_head else None
        for index, given in enumerate(prompts):
            with blame(index):
                content, names = read(index, given)
                end = 1 + np.flatnonzero(content.ids != padding).max(initial=0)
                prompt = self.prompt(content._replace(ids=content.ids[:end]), SamplingParams(), names, pooled=True)
                self.add_samples(request, prompt, [0], 0)
        return request

    def tokenize(
        self, prompt: Any, tools: Any, chat_template_kwargs: Any, add_special_tokens: Any, **arguments: Any
    ) -> list[int]:
        """Without any media, a placeholder stays one token."""
        checks.flag("add_special_tokens", add_special_tokens)
        tools, template_options = read_tools(tools), read_options(chat_template_kwargs)
        ids, parts = self.encode(prompt, tools, template_options, add_special_tokens=add_special_tokens)
        media = media_of(arguments)
        if not all(map(is_null, media.values())) or any(each is not None for own in parts.values() for each in own):
            ids = self.attachments().attach(ids, None, media, parts).ids
        return ids.tolist()

    def _reader(
        self, options: dict[str, Any], count: int, template_defaults: Mapping[str, Any] | None = None
    ) -> Callable[[int, Any], tuple[Content, tuple[str, ...]]]:
        """Take out the options that say how prompts are read. The result reads one, and gives its request ids too."""
        media = by_prompt(media_of(options), count)
        rid, adapter, tools, template_options, *_ = (options.pop(name, None) for name in _READER_OPTIONS)
        rids = checks.each("rid", rid, count)
        adapters = checks.each("lora_path", adapter, count)
        tools, template_options = read_tools(tools), read_options(template_options)
        attachments = self.attachments()

        def read(index: int, given: Any) -> tuple[Content, tuple[str, ...]]:
            ids, parts = self.encode(given, tools, template_options, template_defaults)
            names = () if rid is None else (checks.string("rid", rids[index], MAX_NAME_LENGTH),)
            return attachments.attach(ids, adapters[index], media[index], parts), names

        return read

    def text_ids(self, text: str, add_special_tokens: bool = True) -> Ints:
        if not text:
            raise ValueError("the prompt is empty")
        ids = self.need_tokenizer("a text prompt").encode(text, self.context, add_special_tokens=add_special_tokens)
        return self.token_ids("the tokenised prompt", ids)

    def token_ids(self, what: str, given: Any) -> Ints:
        if checks.is_listing(given) and length(given) > max(self.context, _CHEAP_IDS):
            raise ContextLengthError(
                f"{what} has {length(given)} tokens, more than the context length of {self.context}"
            )
        if getattr(given, "ndim", 1) > 1:
            raise ValueError(f"each token id of {what} must be an integer, not a row of {reprlib.repr(given)}")
        values = checks.listing(what, given)
        if not set(map(type, values)) <= {int}:
            values = [checks.integer(f"each token id of {what}", value) for value in values]
        ids = np.array(values)  # of objects, if one is beyond 64 bits
        if values and not 0 <= ids.min() <= ids.max() < self.vocab_size:
            place, token = next((i, token) for i, token in enumerate(values) if not 0 <= token < self.vocab_size)
            raise ValueError(f"{what} has id {token} at position {place}, outside the vocabulary of {self.vocab_size}")
        return ids.astype(np.int32)

    def prompt(
        self,
        content: Content,
        params: SamplingParams,
        names: tuple[str, ...],
        scores: PromptLogprobs | None = None,
        pooled: bool = False,
    ) -> Prompt:
        ids = content.ids
        if params.return_routed_experts and self._spec.routes is None:
            raise ValueError("return_routed_experts needs a model with experts, of which each token takes its top k")
        if not len(ids):
            raise ValueError("the prompt is empty")
        if len(ids) > self.context:
            raise ContextLengthError(f"it has {len(ids)} tokens, more than the context length of {self.context}")
        images = content.images
        if images is not None and images.axes is not None:
            span = max(int(images.axes.max()) + 1, len(ids) + images.rope_shift)
            if span > self.context:
                raise ContextLengthError(
                    f"its videos' time takes it to position {span}, beyond the context length of {self.context}"
                )
        stop_ids = (*self._eos_ids, *params.stop_token_ids)
        if params.ignore_eos:
            stop_ids = self._eos_ids if params.constraint else ()  # nothing else can follow a complete text
        return Prompt(
            ids, params, tuple(dict.fromkeys(stop_ids)), names, scores, content.adapter, content.images, pooled
        )

    def room(self, ids: Ints, images: Images | None) -> int:
        """For new tokens. A video may take more positions than tokens, and RoPE's table ends with the context."""
        return self.context - len(ids) - (0 if images is None else max(images.rope_shift, 0))

    def add_samples(self, request: Request, prompt: Prompt, budgets: Sequence[Any], seed: int) -> list[Sample]:
        """One sample for each budget of new tokens; None is what the context leaves."""
        params = prompt.params
        room = self.room(prompt.ids, prompt.images)
        first = len(request.samples)
        _check_samples(first + len(budgets))
        stop_filter = self._stop_filters.of(params) if params.stop else None
        for k, given in enumerate(budgets):
            if given is None and not room:
                raise ContextLengthError(
                    f"it fills the context length of {self.context}, which leaves no room for a new token"
                )
            budget = room if given is None else checks.integer("max_new_tokens", given, 0)
            if budget > room and self._truncate:
                budget = room
            if budget > room:
                unit = "positions, with its videos' time," if prompt.rope_shift > 0 else "tokens"
                raise ContextLengthError(
                    f"its {self.context - room} {unit} and max_new_tokens={budget} "
                    f"exceed the context length of {self.context}"
                )
            if params.min_new_tokens > budget:
                raise ValueError(f"min_new_tokens={params.min_new_tokens} is more than max_new_tokens={budget}")
            sample = Sample(request, len(request.samples), prompt, budget, sample_seed(seed, k))
            constraint = params.constraint
            if constraint is not None:
                sample.grammar = self._grammars.matcher(*constraint)
            if params.stop or params.stop_regex:
                sample.stop_text = StopWatcher(self.need_tokenizer("a stop string"), params, prompt.ids, stop_filter)
            if params.return_routed_experts:
                sample.routes = RoutedExperts()
            request.samples.append(sample)
        return request.samples[first:]

    def encode(
        self,
        given: Any,
        tools: list[Json] | None,
        template_options: Json,
        template_defaults: Mapping[str, Any] | None = None,
        *,
        add_special_tokens: bool = True,
    ) -> tuple[Ints, Media]:
        """The prompt's ids, and what the media parts of its messages hold. Tools and options have been read."""
        if is_chat(given):
            messages, sources = read_chat(given)
            for kind in sources:
                self.attachments().need(kind)
            options = {**(template_defaults or {}), **template_options}
            ids = self.need_tokenizer("a chat prompt").encode_chat(Chat(messages, tools), options, self.context)
            return self.token_ids("the tokenised prompt", ids), sources
        if tools or template_options:
            raise ValueError("tools and chat_template_kwargs apply only to a prompt that is a list of chat messages")
        if isinstance(given, str):
            return self.text_ids(given, add_special_tokens), {}
        if not checks.is_listing(given):
            raise ValueError(
                f"a prompt is a string, a list of token ids or a list of chat messages, not {reprlib.repr(given)}"
            )
        return self.token_ids("the prompt", given), {}

    def routed_experts(self, sample: Sample) -> NDArray[np.int16] | None:
        """[tokens - 1, layers, K] of a finished sample that asked for them: its last token has not been computed."""
        if sample.routes is None:
            return None
        assert self._spec.routes is not None
        none = np.zeros((0, *self._spec.routes), np.int16)
        return np.concatenate([none, *sample.routes.pieces])[: len(sample.prompt.ids) + len(sample.ids) - 1]

    @lazy
    def _stop_filters(self) -> StopFilters:
        return StopFilters(self.need_tokenizer("a stop string"))

    @once
    def _grammars(self) -> Grammars:
        from rollout.sampling.grammar import Grammars

        return Grammars(self.need_tokenizer("a constraint").inner, self.vocab_size, self._eos_ids)


def _check_samples(count: int) -> None:
    if count > MAX_SAMPLES:
        raise ValueError(f"the call has {count} samples, and the limit is {MAX_SAMPLES}")


def _check_tokens(count: int) -> None:
    if count > MAX_CALL_TOKENS:
        raise ValueError(f"the call's samples have more than the limit of {MAX_CALL_TOKENS} tokens")


def _given_tokens(prompts: Iterable[Any], most: int) -> int:
    """Told by lengths alone. A prompt of more than `most` ids is refused by itself, with its index."""
    return sum(min(length(prompt), most) for prompt in prompts if checks.is_listing(prompt))


def _places(indices: Any, count: int) -> Sequence[int]:
    """What each prompt counts as, where a call is a part of a larger one."""
    if indices is None:
        return range(count)
    return [checks.integer("each of prompt_indices", i, 0) for i in checks.listing("prompt_indices", indices, count)]


def pop_seed(options: dict[str, Any]) -> Any:
    """It goes by two names."""
    seed, other = options.pop("seed", None), options.pop("sampling_seed", None)
    if seed is not None and other is not None:
        raise ValueError("seed and sampling_seed are the same option; give one")
    return other if seed is None else seed
