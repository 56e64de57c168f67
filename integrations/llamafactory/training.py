"""Under LLaMA-Factory's trainers, a rollout's chats go through the template that is trained, not the tokenizer's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from llamafactory.extras.constants import IMAGE_PLACEHOLDER

from integrations.generation_config import as_list
from integrations.llamafactory.prompts import encode_chat
from integrations.prompting import Prompting, is_chat
from rollout import normalize_chat

# For a template that drops nothing, a chat is only brought to one spelling.
_AS_IT_IS = {"chat_template": "{{ tools | tojson }}{{ messages | tojson }}"}


class TemplatePrompting(Prompting):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        collator = trainer.data_collator
        self._template = collator.template
        self._tokenizer = collator.tokenizer
        self._processor = collator.processor
        if hasattr(self._processor, "image_processor"):
            self.processing_class = self._processor
        self.stop_ids = self._template.get_stop_token_ids(self._tokenizer)

    def prepare(self, prompts: Any, sampling: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        # Whoever gives options for the tokenizer's template asks for that one.
        if isinstance(prompts, str) or sampling.get("chat_template_kwargs") or not any(map(is_chat, prompts)):
            return super().prepare(prompts, sampling)
        options, prompts = dict(sampling), list(prompts)
        tools = options.pop("tools", None)
        images = list(options.get("image_data") or [None] * len(prompts))
        if len(images) != len(prompts):
            raise ValueError(f"image_data has {len(images)} entries where {len(prompts)} are needed")
        for index, prompt in enumerate(prompts):
            if is_chat(prompt):
                prompts[index], images[index] = self._encode(prompt, tools, images[index])
        return super().prepare(prompts, {**options, "image_data": images if any(images) else None})

    def _encode(self, chat: Any, tools: Any, given_images: Any) -> tuple[list[int], list[Any] | None]:
        messages, tools = normalize_chat(self._tokenizer, chat, tools, _AS_IT_IS)
        images = [given_images] if isinstance(given_images, bytes) else as_list(given_images)
        turns = [_turn(message, images) for message in messages]
        system = turns.pop(0)["content"] if turns[0]["role"] in ("system", "developer") else None
        if [turn["role"] in ("user", "observation") for turn in turns] != [True, False] * (len(turns) // 2) + [True]:
            raise ValueError("in LLaMA-Factory, a user or a tool takes turns with the assistant, and has the last")
        functions = json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False) if tools else None
        ids, pixels = encode_chat(self._template, self._tokenizer, self._processor, turns, system, functions, images)
        return ids, pixels or None


def _turn(message: Mapping[str, Any], images: list[Any]) -> dict[str, str]:
    """In LLaMA-Factory's roles, with a string as its content. Its images are added to `images`."""
    role, content = message["role"], message.get("content") or ""
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        images += [part["image"] for part in content if "image" in part]
        content = "".join(IMAGE_PLACEHOLDER if part["type"] == "image" else part["text"] for part in content)
    elif not isinstance(content, str):  # a tool's result
        content = json.dumps(content, ensure_ascii=False)
    if not message.get("tool_calls"):
        return {"role": "observation" if role == "tool" else role, "content": content}
    if content:
        raise ValueError("LLaMA-Factory's templates have no place for an assistant's text beside its tool_calls")
    functions = [call.get("function", call) for call in message["tool_calls"]]
    calls = [{"name": each["name"], "arguments": _parsed(each["arguments"])} for each in functions]
    return {"role": "function", "content": json.dumps(calls, ensure_ascii=False)}


def _parsed(arguments: Any) -> Any:
    return json.loads(arguments) if isinstance(arguments, str) else arguments
