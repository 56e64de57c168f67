"""Keeps the prompts and the stop tokens of a rollout those that the trainer itself would use."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from integrations.generation_config import as_list

_TEXT = "What is 12 + 30?\nCafé"


def prompting_for(trainer: Any) -> Prompting:
    if hasattr(getattr(trainer.data_collator, "template", None), "encode_oneturn"):
        prompting: Prompting = import_module("integrations.llamafactory.training").TemplatePrompting(trainer)
        return prompting
    return Prompting(trainer)


class Prompting:
    """An engine that is built for the trainer gets its `processing_class`. One that is handed in has its own."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.processing_class = trainer.processing_class
        if self.processing_class is None:
            self.processing_class = getattr(trainer.data_collator, "tokenizer", None)
        self.stop_ids: list[int] = []
        self._engine: Any = None
        self._unchecked: set[str] = set()

    def adopt(self, engine: Any) -> None:
        """Of an engine that was handed in."""
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        model = self._trainer.accelerator.unwrap_model(self._trainer.model)
        declarations = tokenizer, getattr(model, "generation_config", None)
        ends = [token for each in declarations for token in as_list(getattr(each, "eos_token_id", None))]
        vocab_size = engine.stats()["vocab_size"]
        self.stop_ids += [token for token in ends if 0 <= token < vocab_size]
        if tokenizer is not None:
            self._engine, self._unchecked = engine, {"text", "chat"}

    def prepare(self, prompts: Any, sampling: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        if self._unchecked and hasattr(prompts, "__len__") and not isinstance(prompts, str):
            kinds = {"text" if isinstance(each, str) else "chat" if is_chat(each) else "ids" for each in prompts}
            for kind in self._unchecked & kinds:
                self._check(kind, sampling.get("chat_template_kwargs") or {})
                self._unchecked.remove(kind)
        if not self.stop_ids:
            return prompts, dict(sampling)
        return prompts, {**sampling, "stop_token_ids": [*as_list(sampling.get("stop_token_ids")), *self.stop_ids]}

    def _check(self, kind: str, template_options: Mapping[str, Any]) -> None:
        reader = self.processing_class
        tokenizer = getattr(reader, "tokenizer", reader)
        if kind == "text":
            own, theirs = tokenizer.encode(_TEXT), self._engine.tokenize(_TEXT)
        elif reader.chat_template is None and "chat_template" not in template_options:
            return
        else:
            chat = [{"role": "user", "content": _TEXT if reader is tokenizer else [{"type": "text", "text": _TEXT}]}]
            options = {"add_generation_prompt": True, **template_options, "tokenize": False}
            own = tokenizer.encode(reader.apply_chat_template(chat, **options), add_special_tokens=False)
            theirs = self._engine.tokenize(chat, chat_template_kwargs=template_options or None)
        if own != theirs:
            raise ValueError(
                f"the engine's {'tokenizer' if kind == 'text' else 'chat template'} is not the trainer's: they make "
                f"{theirs!r:.120} and {own!r:.120} of one {kind}. Give the engine the trainer's, or pass token ids"
            )


def is_chat(prompt: Any) -> bool:
    """Anything but a text or token ids. The engine says what is wrong with it, if anything is."""
    if isinstance(prompt, str) or not hasattr(prompt, "__iter__"):
        return False
    return not hasattr(next(iter(prompt), 0), "__index__")
