"""SGLang's `generate`: its arguments as a request, and that request's samples as its dicts."""

from __future__ import annotations

import base64
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from rollout.api.attachments import Content
from rollout.api.base import Reply as Reply
from rollout.api.intake import Intake, blame, pop_seed
from rollout.common import checks, details
from rollout.common.generate_arguments import PER_PROMPT, UNSUPPORTED
from rollout.common.limits import MAX_CALL_TOKENS, MAX_NAME_LENGTH, MAX_SAMPLES
from rollout.common.modalities import Modality, media_of
from rollout.common.request import Needs, Progress, Prompt, PromptLogprobs, Request, Sample
from rollout.common.sampling_params import SamplingParams
from rollout.core.seeds import derive
from rollout.text.decoding import GrowingText, final_text
from rollout.text.media.sources import by_prompt
from rollout.weights.update import Versions

_DEFAULT_NEW_TOKENS = 128
_SAMPLING_ARGUMENTS = ("top_logprobs_num", "token_ids_logprob", "custom_logit_processor", "return_routed_experts")


class Generation:
    def __init__(
        self, intake: Intake, versions: Versions, text: Any, sampling: Any, input_ids: Any, options: Mapping[str, Any]
    ) -> None:
        self._intake, self._versions = intake, versions
        self._started = time.monotonic()
        self.request = Request()
        self._with_logprobs: set[Sample] = set()
        self._first_routes: dict[Prompt, int] = {}  # the token from which a reply has the routed experts
        self._parsed: dict[tuple[int, ...], SamplingParams] = {}  # by the ids of what they were made of
        self._texts: dict[Sample, tuple[GrowingText, int]] = {}  # of streams, with the tokens they have seen
        self._sent: dict[Sample, tuple[int, int]] = {}  # of streams: the tokens and characters of the last chunk

        intake.need_generation()
        for name in UNSUPPORTED:
            if is_given(options.get(name)):
                raise ValueError(f"{name} is not supported")
        self._logprob_texts, self._token_versions, self._ranks, self._incremental, self.coalesce = (
            checks.flag(name, options.get(name) or False)
            for name in ("return_text_in_logprobs", "return_weight_versions", "return_ranks", "incremental", "coalesce")
        )
        if self._logprob_texts:
            intake.need_tokenizer("return_text_in_logprobs")

        batched, prompts = _prompts(text, input_ids)
        columns = {name: checks.each(name, options.get(name), len(prompts)) for name in PER_PROMPT}
        columns["sampling"] = checks.each("sampling_params", sampling, len(prompts))
        columns["token_ids_logprob"] = _id_lists(options.get("token_ids_logprob"), len(prompts))
        columns["names"] = _names(options.get("rid"), batched, len(prompts))
        media = media_by_prompt(options, batched, len(prompts))
        attachments = intake.attachments()
        self._call_seed: int | None = None
        sizes, tokens = set(), 0
        for index, given in enumerate(prompts):
            with blame(index):
                ids = intake.token_ids("input_ids", given) if text is None else intake.text_ids(_text(given))
                content = attachments.attach(ids, columns["lora_path"][index], media[index])
                sizes.add(self._add(index, content, {name: column[index] for name, column in columns.items()}))
            checks.integer("the number of samples", len(prompts) * max(sizes), 0, MAX_SAMPLES)
            tokens += len(content.ids)
            checks.integer("the number of tokens in the prompts", tokens, 0, MAX_CALL_TOKENS)
        if len(sizes) > 1:
            raise ValueError("n must be the same for every prompt of a batch")
        self._single = not batched and sizes == {1}

    def _add(self, index: int, content: Content, given: Mapping[str, Any]) -> int:
        ids = content.ids
        options = checks.mapping("sampling_params", {} if given["sampling"] is None else given["sampling"])
        n = options.pop("n", None)
        n = 1 if n is None else checks.integer("n", n, 1, MAX_SAMPLES)
        room = self._intake.room(ids, content.images)
        # Only an explicit number is too long for the context; None asks for all that it leaves.
        budget = options.pop("max_new_tokens", _DEFAULT_NEW_TOKENS if room >= _DEFAULT_NEW_TOKENS else None)
        seed = pop_seed(options)
        if seed is None:
            self._call_seed = self._call_seed or self._intake.seeds.next()
            seed = derive(self._call_seed, index)
        params = self._params(options, given)

        with_logprobs = given["return_logprob"] is not None and checks.flag("return_logprob", given["return_logprob"])
        start = -1 if given["logprob_start_len"] is None else given["logprob_start_len"]
        start = checks.integer("logprob_start_len", start, -1, len(ids))
        if not with_logprobs and (start >= 0 or params.top_logprobs_num or params.token_ids_logprob):
            raise ValueError("logprob_start_len, top_logprobs_num and token_ids_logprob need return_logprob=True")
        if self._ranks and not with_logprobs:
            raise ValueError("return_ranks needs return_logprob=True")

        prompt = self._intake.prompt(content, params, given["names"], PromptLogprobs(start) if start >= 0 else None)
        prompt.needs |= Needs.DETAILS.value * self._ranks
        if given["cache_salt"] not in (None, ""):
            prompt.salt(checks.string("cache_salt", given["cache_salt"], MAX_NAME_LENGTH))
        samples = self._intake.add_samples(self.request, prompt, [budget] * n, checks.integer("seed", seed))
        if given["routed_experts_start_len"] is not None:
            end = len(ids) + samples[0].max_new_tokens
            first = checks.integer("routed_experts_start_len", given["routed_experts_start_len"], 0, end)
            self._first_routes[prompt] = first
        for sample in samples:
            sample.rid = given["names"][0] if n == 1 and given["names"] else uuid.uuid4().hex
        self._with_logprobs.update(samples if with_logprobs else ())
        return n

    def _params(self, options: dict[str, Any], given: Mapping[str, Any]) -> SamplingParams:
        """Options that a batch shares are parsed once."""
        key = tuple(id(given[name]) for name in ("sampling", *_SAMPLING_ARGUMENTS))
        if key not in self._parsed:
            options |= {name: given[name] for name in _SAMPLING_ARGUMENTS if given[name] is not None}
            self._parsed[key] = SamplingParams.parse(options, self._intake.vocab_size)
        return self._parsed[key]

    def replies(self) -> Reply | list[Reply]:
        replies = [self._reply(Progress(s, len(s.ids), None, s.finish)) for s in self.request.samples]
        return replies[0] if self._single else replies

    def chunk(self, progress: Progress) -> Reply | None:
        """A stream's next item; None between two of a `stream_interval`."""
        sample = progress.sample
        tokens, characters = self._sent.get(sample, (0, 0))
        if progress.finish is None and progress.tokens - tokens < sample.prompt.params.stream_interval:
            return None
        reply = self._reply(progress, tokens if self._incremental else 0)
        self._sent[sample] = progress.tokens, len(reply.get("text", ""))
        if self._incremental and "text" in reply:
            reply["text"] = reply["text"][characters:]
        return reply if self._single else {**reply, "index": sample.index}

    def _reply(self, progress: Progress, first: int = 0) -> Reply:
        """Its lists leave out the tokens before `first`."""
        sample, count = progress.sample, progress.tokens
        spans = [
            {"version": self._versions.label(version), "start": start, "end": end}
            for version, start, end in sample.version_spans(count)
        ]
        meta = {
            "id": sample.rid,
            "finish_reason": _finish_reason(progress),
            "prompt_tokens": len(sample.prompt.ids),
            "completion_tokens": count,
            "cached_tokens": sample.cached_tokens,
            "num_retractions": sample.retractions,
            "weight_version": spans[-1]["version"] if spans else self._versions.label(self._versions.current),
            "weight_versions": spans,
        }
        if progress.finish is not None:
            meta["e2e_latency"] = sample.finished_at - self._started
            experts = self._intake.routed_experts(sample)
            if experts is not None:
                experts = experts[self._first_routes.get(sample.prompt, 0) :]
                meta["routed_experts"] = base64.b64encode(experts.astype("<i4").tobytes()).decode()
        if sample in self._with_logprobs:
            meta.update(self._logprobs(sample, first, count))
        if self._token_versions:  # numbers, as in `Rollouts`, where the spans have labels
            meta["output_token_weight_versions"] = sample.token_versions(first, count)
        if sample.prompt.params.return_entropy:
            meta["output_token_entropies"] = [*map(details.entropy, sample.details[first:count])]
        if sample.prompt.params.return_candidates:
            meta["output_token_candidates"] = [*map(details.candidates, sample.details[first:count])]
        text = {} if self._intake.tokenizer is None else {"text": self._text(progress)}
        return {**text, "output_ids": sample.ids[first:count], "meta_info": meta}

    def _text(self, progress: Progress) -> str:
        sample, tokenizer = progress.sample, self._intake.need_tokenizer("text")
        if progress.finish is not None:
            return final_text(tokenizer, sample)
        if progress.settled_text is not None:
            return progress.settled_text
        growing, seen = self._texts.get(sample) or (GrowingText(tokenizer, sample.prompt.params, sample.prompt.ids), 0)
        growing.extend(sample.ids[seen : progress.tokens])
        self._texts[sample] = growing, progress.tokens
        return growing.text

    def _logprobs(self, sample: Sample, first: int, count: int) -> dict[str, Any]:
        prompt, scores = sample.prompt, None if first else sample.prompt.scores
        drawn = zip(sample.ids[first:count], sample.logprobs[first:count], strict=True)
        scored_ids = [] if scores is None else prompt.ids[scores.start :].tolist()
        # Nothing is known of the first scored token.
        scored: list[bytes | None] = [None, *scores.details] if scores is not None and scored_ids else []
        scored_logprobs = [details.logprob(each) if each else None for each in scored]
        meta: dict[str, Any] = {
            "input_token_logprobs": self._triples(list(zip(scored_ids, scored_logprobs, strict=False))),
            "output_token_logprobs": self._triples(list(drawn)),
        }
        for side, rows in (("input", scored), ("output", sample.details[first:count])):
            if self._ranks:
                meta[f"{side}_token_ranks"] = [each and details.rank(each) for each in rows]
            if prompt.params.top_logprobs_num:
                meta[f"{side}_top_logprobs"] = [each and self._triples(details.top(each)) for each in rows]
            if prompt.params.token_ids_logprob:
                meta[f"{side}_token_ids_logprobs"] = [each and self._triples(details.chosen(each)) for each in rows]
        return meta

    def _triples(self, pairs: Sequence[tuple[int, float | None]]) -> list[list[Any]]:
        tokenizer = self._intake.tokenizer if self._logprob_texts else None
        return [[logprob, token, tokenizer and tokenizer.decode([token])] for token, logprob in pairs]


def is_given(value: Any) -> bool:
    """Clients send null, false, an empty list or a list of nulls for what they do not use."""
    return any(map(is_given, value)) if isinstance(value, list) else value is not None and value is not False


def _prompts(text: Any, input_ids: Any) -> tuple[bool, list[Any]]:
    """Whether the call is a batch, and its prompts."""
    if text is not None:
        return (True, checks.listing("prompt", text, most=MAX_SAMPLES)) if checks.is_listing(text) else (False, [text])
    values = checks.listing("input_ids", input_ids)
    if values and checks.is_listing(values[0]):
        return True, checks.listing("input_ids", values, most=MAX_SAMPLES)
    return False, [values]


def _text(given: Any) -> str:
    if not isinstance(given, str):
        raise ValueError(f"prompt must be a string, not {given!r:.80}; token ids go in input_ids")
    return given


def media_by_prompt(options: Mapping[str, Any], batched: bool, count: int) -> list[dict[Modality, Any]]:
    """One prompt takes a list as its own; in a batch, a single image, video or audio clip is for all."""
    media = {kind: given for kind, given in media_of(options).items() if is_given(given)}
    return by_prompt(media, count, shared=True) if batched else [media]


def _id_lists(given: Any, count: int) -> list[Any]:
    values = [] if given is None else checks.listing("token_ids_logprob", given)
    nested = any(value is None or checks.is_listing(value) for value in values)
    return checks.listing("token_ids_logprob", values, count) if nested else [given] * count


def _names(rid: Any, batched: bool, count: int) -> list[tuple[str, ...]]:
    """For each prompt, its own request id and then its batch's."""
    if rid is None:
        return [()] * count
    if not checks.is_listing(rid):
        checks.string("rid", rid, MAX_NAME_LENGTH)
        return [(f"{rid}_{index}", rid) for index in range(count)] if batched else [(rid,)]
    rids = [checks.string("rid", name, MAX_NAME_LENGTH) for name in checks.listing("rid", rid, count)]
    if len(set(rids)) < count:
        raise ValueError("rid holds a duplicate")
    return [(name,) for name in rids]


def _finish_reason(progress: Progress) -> dict[str, Any] | None:
    if progress.finish is None:
        return None
    reasons: dict[str, dict[str, Any]] = {
        "stop": {"matched": progress.finish.matched},
        "length": {"length": progress.tokens},
        "abort": {"message": "Aborted", "status_code": None, "err_type": None},
    }
    return {"type": progress.finish.reason, **reasons[progress.finish.reason]}
