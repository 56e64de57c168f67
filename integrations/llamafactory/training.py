"""Under LLaMA-Factory's trainers, a rollout's chats go through the template that is trained, not the tokenizer's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from PIL import Image

from integrations.generation_config import as_list
from integrations.llamafactory.media import readable
from integrations.llamafactory.prompts import PLACEHOLDERS, encode_chat
from integrations.prompting import Prompting, is_chat
from rollout import normalize_chat

# For a template that drops nothing, a chat is only brought to one spelling. Parts beside media stay parts.
_AS_IT_IS = {
    "chat_template": "{{ tools | tojson }}{% for message in messages %}"
    "{% if message.content | selectattr('type', 'in', ['image', 'video', 'audio']) | list %}"
    "{{ message.content | map(attribute='text') | join }}{{ message.get('tool_calls') | tojson }}"
    "{% else %}{{ message | tojson }}{% endif %}{% endfor %}"
}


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
        columns = {}
        for kind in PLACEHOLDERS:
            given = options.pop(f"{kind}_data", None)
            columns[kind] = [None] * len(prompts) if given is None or not len(given) else list(given)
            if len(columns[kind]) != len(prompts):
                raise ValueError(f"{kind}_data has {len(columns[kind])} entries where {len(prompts)} are needed")
        for index, prompt in enumerate(prompts):
            if is_chat(prompt):
                encoded = self._encode(prompt, tools, {kind: _listed(kind, columns[kind][index]) for kind in columns})
                prompts[index] = encoded["input_ids"]
                for kind, column in columns.items():
                    column[index] = encoded[f"{kind}_data"]
        media = {f"{kind}_data": column for kind, column in columns.items() if any(x is not None for x in column)}
        return super().prepare(prompts, {**options, **media})

    def _encode(self, chat: Any, tools: Any, media: dict[str, list[Any]]) -> dict[str, Any]:
        messages, tools = normalize_chat(self._tokenizer, chat, tools, _AS_IT_IS)
        turns = [_turn(message, media) for message in messages]
        system = turns.pop(0)["content"] if turns[0]["role"] in ("system", "developer") else None
        if [turn["role"] in ("user", "observation") for turn in turns] != [True, False] * (len(turns) // 2) + [True]:
            raise ValueError("in LLaMA-Factory, a user or a tool takes turns with the assistant, and has the last")
        functions = json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False) if tools else None
        media |= {kind: [readable(kind, source) for source in media[kind]] for kind in ("video", "audio")}
        return encode_chat(self._template, self._tokenizer, self._processor, turns, system, functions, media)


def _listed(kind: str, given: Any) -> list[Any]:
    """Those of one prompt. A list of frames is one video."""
    if kind == "image":
        return [given] if isinstance(given, bytes) else as_list(given)
    if isinstance(given, list | tuple) and not any(isinstance(entry, Image.Image) for entry in given):
        return list(given)
    return [] if given is None else [given]


def _turn(message: Mapping[str, Any], media: dict[str, list[Any]]) -> dict[str, str]:
    """In LLaMA-Factory's roles, with a string as its content. Its images, videos and audio are added to `media`."""
    role, content = message["role"], message.get("content") or ""
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        for part in content:
            if (kind := part["type"]) in media and kind in part:
                if others := part.keys() - {"type", kind}:
                    raise ValueError(f"a {kind} part has {min(others)}, but LLaMA-Factory's arguments decide that")
                media[kind].append(part[kind])
        content = "".join(PLACEHOLDERS.get(part["type"]) or part["text"] for part in content)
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
