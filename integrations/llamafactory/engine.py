"""LLaMA-Factory's `BaseEngine` on a `RolloutEngine`."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from llamafactory.chat.base_engine import BaseEngine, Response
from llamafactory.data import get_template_and_fix_tokenizer
from llamafactory.model import load_tokenizer

from integrations.llamafactory import sampling
from integrations.llamafactory.loading import check_arguments, load_engine
from integrations.llamafactory.media import checked
from integrations.llamafactory.prompts import encode_chat

Messages = Sequence[Mapping[str, str]]
Media = Sequence[Any] | None


class RolloutChatEngine(BaseEngine):
    """Takes what `get_infer_args` returns, and `RolloutEngine`'s options. `model` is that engine."""

    name = "rollout"

    def __init__(
        self, model_args: Any, data_args: Any, finetuning_args: Any, generating_args: Any, **options: Any
    ) -> None:
        self.can_generate = finetuning_args.stage == "sft"
        self.generating_args = generating_args.to_dict()
        sampling.check_search(self.generating_args)
        check_arguments(model_args, options)
        loaded = load_tokenizer(model_args)
        self.tokenizer, self.processor = loaded["tokenizer"], loaded["processor"]
        self.template = get_template_and_fix_tokenizer(self.tokenizer, data_args)
        # The first call resets a saved tokenizer's padding and truncation, which fails while another thread uses it.
        self.tokenizer.encode("")
        self._stop_ids = self.template.get_stop_token_ids(self.tokenizer)
        reader = self.processor if hasattr(self.processor, "image_processor") else self.tokenizer
        self.model, self._inherited = load_engine(model_args, finetuning_args, reader, self._stop_ids, options)
        self._context: int = self.model.stats()["context_length"]

    async def chat(
        self,
        messages: Messages,
        system: str | None = None,
        tools: str | None = None,
        images: Media = None,
        videos: Media = None,
        audios: Media = None,
        **input_kwargs: Any,
    ) -> list[Response]:
        call = await asyncio.to_thread(
            self._generate_args, messages, system, tools, images, videos, audios, input_kwargs
        )
        replies: Any = await self.model.async_generate(**call)
        return [self._response(reply, call) for reply in (replies if isinstance(replies, list) else [replies])]

    async def stream_chat(
        self,
        messages: Messages,
        system: str | None = None,
        tools: str | None = None,
        images: Media = None,
        videos: Media = None,
        audios: Media = None,
        **input_kwargs: Any,
    ) -> AsyncGenerator[str, None]:
        call = await asyncio.to_thread(
            self._generate_args, messages, system, tools, images, videos, audios, input_kwargs
        )
        if call["sampling_params"]["n"] > 1:
            raise ValueError("a stream has one reply, so num_return_sequences must be 1")
        chunks: Any = await self.model.async_generate(**call, stream=True, incremental=True, coalesce=True)
        first_ids: list[int] | None = []  # until there is text
        async with aclosing(chunks):
            async for chunk in chunks:
                text = _text(chunk)
                if first_ids is not None:
                    first_ids += chunk["output_ids"]
                    if text:
                        text, first_ids = self._as_decoded_alone(text, first_ids, call), None
                if text:
                    yield text

    async def get_scores(self, batch_input: Sequence[str], **input_kwargs: Any) -> list[float]:
        if self.can_generate:
            raise ValueError("stage=sft loads a model to chat with; to score with a reward model, set stage=rm")
        if not isinstance(batch_input, list | tuple) or not all(isinstance(text, str) for text in batch_input):
            raise ValueError(f"batch_input must be a list of strings, not {batch_input!r:.80}")
        limit = sampling.known(input_kwargs, ("max_length",)).get("max_length")
        return await self.model.async_score(await asyncio.to_thread(self._truncated, batch_input, limit))

    def shutdown(self) -> None:
        self.model.shutdown()

    def _generate_args(
        self,
        messages: Messages,
        system: str | None,
        tools: str | None,
        images: Media,
        videos: Media,
        audios: Media,
        arguments: Mapping[str, Any],
    ) -> dict[str, Any]:
        if not self.can_generate:
            raise ValueError("this is a reward model, which only scores; to chat, set stage=sft")
        given = {"image": images, "video": videos, "audio": audios}
        media = {kind: checked(self.model, self.processor, kind, own or []) for kind, own in given.items()}
        prompt = encode_chat(self.template, self.tokenizer, self.processor, messages, system, tools, media)
        ids = prompt["input_ids"]
        if len(ids) >= self._context:
            raise ValueError(f"the prompt's {len(ids)} tokens leave no room in the context length of {self._context}")
        params = sampling.sampling_params(self._inherited, self.generating_args, arguments, len(ids), self._stop_ids)
        # A stop token is part of LLaMA-Factory's text, unless it is skipped as a special one.
        return {**prompt, "sampling_params": {**params, "no_stop_trim": True}}

    def _as_decoded_alone(self, text: str, ids: list[int], call: Mapping[str, Any]) -> str:
        """The engine's text continues its prompt. LLaMA-Factory decodes a reply alone, which can drop a space."""
        alone = self.tokenizer.decode(ids, skip_special_tokens=call["sampling_params"]["skip_special_tokens"])
        dropped = len(text) - len(text.lstrip(" ")) > len(alone) - len(alone.lstrip(" "))
        return text[1:] if dropped else text

    def _response(self, reply: Mapping[str, Any], call: Mapping[str, Any]) -> Response:
        meta = reply["meta_info"]
        text = self._as_decoded_alone(_text(reply), reply["output_ids"], call)
        return Response(
            response_text=self.tokenizer.clean_up_tokenization(text),  # as its Hugging Face engine does
            response_length=meta["completion_tokens"],
            prompt_length=meta["prompt_tokens"],
            finish_reason=meta["finish_reason"]["type"],
        )

    def _truncated(self, texts: Sequence[str], max_length: int | None) -> list[list[int]]:
        """Not by the tokenizer, which would keep the setting where other threads read it."""
        limit = self._context if max_length is None else sampling.count("max_length", max_length)
        rows = [self.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        if max_length is None and any(len(row) > limit for row in rows):
            warnings.warn(f"a text is cut to the context length of {limit} tokens before it is scored", stacklevel=1)
        return [row[-limit:] if self.tokenizer.truncation_side == "left" else row[:limit] for row in rows]


def _text(reply: Mapping[str, Any]) -> str:
    """Without its stop string, which a stream holds back until its last chunk."""
    finish = reply["meta_info"]["finish_reason"] or {}
    if finish.get("type") == "abort":
        raise RuntimeError("the reply was aborted, by a pause, an update or abort_request")
    matched = finish.get("matched")
    return str(reply["text"]).removesuffix(matched if isinstance(matched, str) else "")
