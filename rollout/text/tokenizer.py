"""A transformers tokenizer, as the engine uses it."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import regex
from transformers import AutoTokenizer

from rollout.params import SamplingParams

# Without one of these, transformers makes up an empty tokenizer from config.json.
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "*.tiktoken")


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any | None:
    """None if the folder holds no tokenizer."""
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain exceptions
        raise ValueError(f"the tokenizer in {folder} cannot be loaded: {error}") from error


class Tokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.inner = tokenizer
        # Encoding first sets padding and truncation on the shared Rust object, which one thread may do at a time.
        self._encoding = threading.Lock()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode: {error}") from None
        with self._encoding:
            ids: list[int] = self.inner(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        # Text that went through a chat template already has its BOS.
        bos = self.inner.bos_token
        doubled = add_special_tokens and bos and text.startswith(bos) and ids[:2] == [self.inner.bos_token_id] * 2
        return ids[1:] if doubled else ids

    def encode_chat(self, messages: Sequence[Any], tools: Any, options: Mapping[str, Any]) -> list[int]:
        for message in messages:
            if not isinstance(message, Mapping) or "role" not in message or not {"content", "tool_calls"} & {*message}:
                raise ValueError(f"a chat message must be a dict with a role and content, not {message!r:.80}")
            parts = message.get("content")
            for part in parts if isinstance(parts, list) else ():
                if isinstance(part, Mapping) and part.get("type", "text") != "text":
                    raise ValueError(f"a message has a part of type {part['type']!r}; the model reads only text")
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        try:
            text = self.inner.apply_chat_template(list(messages), tools=tools, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template failed: {error}") from error
        return self.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int], params: SamplingParams | None = None) -> str:
        """Without `params`, special tokens are kept. Ids beyond the tokenizer's vocabulary have no text."""
        text: str = self.inner.decode(
            [token for token in ids if token < self._size],
            skip_special_tokens=params is not None and params.skip_special_tokens,
            spaces_between_special_tokens=params is not None and params.spaces_between_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return text

    def strip_special(self, text: str) -> str:
        return self._special.sub("", text)

    @cached_property
    def _size(self) -> int:
        return int(max(self.inner.get_vocab().values())) + 1

    @cached_property
    def _special(self) -> regex.Pattern[str]:
        added = [token.content for token in self.inner.added_tokens_decoder.values() if token.special]
        longest_first = sorted({*added, *self.inner.all_special_tokens}, key=len, reverse=True)
        return regex.compile("|".join(map(regex.escape, longest_first)))
