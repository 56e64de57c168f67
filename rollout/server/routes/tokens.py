"""From texts and chats to token ids, and back."""

from functools import lru_cache
from typing import Any

from fastapi import APIRouter, Response

from rollout.api.engine import RolloutEngine
from rollout.api.intake import blame
from rollout.common import checks
from rollout.common.modalities import as_arguments, media_of
from rollout.common.sampling_params import SamplingParams
from rollout.server.keys import Body
from rollout.server.routes.generation import Clips, Ids, Images, Prompt
from rollout.server.service import Served, Service, check_template_options
from rollout.server.threads import off_loop
from rollout.server.transport import Route, Unchecked, reply
from rollout.text.media.sources import by_prompt
from rollout.text.tokenizer import Tokenizer

router = APIRouter(route_class=Route)

_TEMPLATE_OPTIONS = ("add_generation_prompt", "continue_final_message", "reasoning_effort")


class Tokenize(Body):
    prompt: Unchecked[Prompt | list[str] | None] = None
    messages: Unchecked[list[dict[str, Any]] | None] = None
    add_special_tokens: Unchecked[bool | None] = None
    tools: Unchecked[list[dict[str, Any]] | None] = None
    tool_choice: Unchecked[str | None] = None
    chat_template_kwargs: Unchecked[dict[str, Any] | None] = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    image_data: Unchecked[Images] = None
    video_data: Unchecked[Clips] = None
    audio_data: Unchecked[Clips] = None
    model: str | None = None

    @classmethod
    def check_other_key(cls, key: str, value: Any) -> None:
        raise ValueError(f"{key} is not supported")

    def options(self) -> dict[str, Any]:
        """Those of the engine's `tokenize`."""
        check_template_options(self.chat_template_kwargs)
        template_options = dict(self.chat_template_kwargs or {})
        for name in _TEMPLATE_OPTIONS:
            value = getattr(self, name)
            if value is None or (name, value) == ("continue_final_message", False):
                continue
            if template_options.setdefault(name, value) != value:
                raise ValueError(f"{name} has another value in chat_template_kwargs")
        # Any other choice changes the prompt as only the chat route knows how, and that has `return_token_ids`.
        checks.choice("tool_choice", self.tool_choice or "auto", ("auto",))
        options: dict[str, Any] = {"tools": self.tools, **as_arguments(media_of(dict(self)))}
        options["chat_template_kwargs"] = template_options
        if self.add_special_tokens is not None:
            options["add_special_tokens"] = self.add_special_tokens
        return options


@router.post("/v1/tokenize", name="tokenize_v1")
@router.post("/tokenize")
async def tokenize(body: Tokenize, service: Served) -> Response:
    service.choose_adapter(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise ValueError("give either prompt or messages")
    is_plain = isinstance(body.prompt, str) and not media_of(dict(body))
    tokens, count = await off_loop(_tokenize, service, body, large=not is_plain)
    return reply({"tokens": tokens, "count": count, "max_model_len": service.engine.stats()["context_length"]})


def _tokenize(service: Service, body: Tokenize) -> tuple[Any, Any]:
    """The ids and their count, or a list of each for a list of texts."""
    engine = service.engine
    prompt = body.prompt
    options = body.options()
    if body.messages is not None:
        prompt = checks.listing("messages", body.messages)
        if not (prompt and isinstance(prompt[0], dict)):
            raise ValueError("messages must be a list of chat messages that is not empty")
        if body.add_special_tokens:
            raise ValueError("add_special_tokens applies to a text; a chat has those that its template writes")
    if not (isinstance(prompt, list) and all(isinstance(text, str) for text in prompt)):
        ids = _ids(engine, prompt, options)
        return ids, len(ids)
    service.settings.limits.check("max_batch_size", len(prompt))
    media = by_prompt(media_of(options), len(prompt), shared=True)
    batch = []
    total = 0
    for index, text in enumerate(prompt):
        with blame(index):
            batch.append(_ids(engine, text, {**options, **as_arguments(media[index])}))
        total += len(batch[-1])
        service.settings.limits.check("max_body_values", total)  # they could not be sent back as a prompt
    return batch, [*map(len, batch)]


def _ids(engine: RolloutEngine, prompt: Any, options: dict[str, Any]) -> list[int]:
    if prompt == "" and not any((options["tools"], options["chat_template_kwargs"], *media_of(options).values())):
        # No prompt for the engine, but a text like any other.
        special = checks.flag("add_special_tokens", options.get("add_special_tokens", True))
        return list(_need_tokenizer(engine).encode("", add_special_tokens=special))
    return engine.tokenize(prompt, **options)


class Detokenize(Body):
    tokens: Unchecked[Ids | list[Ids]]
    skip_special_tokens: Unchecked[bool | None] = None
    model: str | None = None


@router.post("/v1/detokenize", name="detokenize_v1")
@router.post("/detokenize")
async def detokenize(body: Detokenize, service: Served) -> Response:
    service.choose_adapter(body.model)
    return reply({"text": await off_loop(_detokenize, service, body)})


def _detokenize(service: Service, body: Detokenize) -> str | list[str]:
    tokenizer = _decoder(_need_tokenizer(service.engine))
    vocab_size = service.engine.stats()["vocab_size"]
    skip = body.skip_special_tokens is None or checks.flag("skip_special_tokens", body.skip_special_tokens)
    params = SamplingParams(skip_special_tokens=skip)

    def decode(given: Any) -> str:
        ids = [checks.integer("each of tokens", token, 0, vocab_size - 1) for token in checks.listing("tokens", given)]
        return tokenizer.decode(ids, params)

    tokens = checks.listing("tokens", body.tokens)
    if not (tokens and isinstance(tokens[0], list)):
        return decode(tokens)
    service.settings.limits.check("max_batch_size", len(tokens))
    return [*map(decode, tokens)]


@lru_cache(maxsize=1)
def _decoder(tokenizer: Any) -> Tokenizer:
    """It decodes as the engine does, and studies the vocabulary once."""
    return Tokenizer(tokenizer)


def _need_tokenizer(engine: RolloutEngine) -> Any:
    if engine.tokenizer is None:
        raise ValueError("the server has no tokenizer")
    return engine.tokenizer
