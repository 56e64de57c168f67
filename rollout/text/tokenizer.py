"""A transformers tokenizer, as the engine uses it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rollout.common.lazy import lazy, once
from rollout.common.sampling_params import SamplingParams
from rollout.errors import ContextLengthError
from rollout.text.chat.formatter import Formatter, apply_template
from rollout.text.chat.rewrites import Chat
from rollout.text.forks import PerProcess
from rollout.text.plain import MAX_CHARACTERS

# Without one of these, transformers makes up an empty tokenizer from config.json.
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "*.tiktoken")

UNFINISHED = "\ufffd"  # what part of a character decodes to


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
        self.inner, self._formatter = tokenizer, Formatter(tokenizer)
        # Encoding first sets padding and truncation on the shared Rust object, which one thread may do at a time.
        self._encoder = PerProcess(tokenizer)
        # Stop strings decode at every token, where transformers' wrapper costs several times the work itself.
        self._plain = all(
            getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name, NotImplemented)
            for name in ("decode", "_decode")
        )

    def encode(self, text: str, context: int, *, add_special_tokens: bool = True) -> list[int]:
        if len(text) > MAX_CHARACTERS:
            raise ContextLengthError(
                f"it has {len(text)} characters: the limit is {MAX_CHARACTERS}, and the context length is {context}"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode: {error}") from None
        # A megabyte takes a second, so a text that cannot fit is refused by its beginning.
        if len(text) > 16 * max(context, 1024) and len(self.encode(text[: len(text) // 2], context)) > context + 64:
            raise ContextLengthError(f"it has more tokens than the context length of {context}")
        lock, tokenizer = self._encoder.get()
        with lock:
            ids: list[int] = tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        # Text that went through a chat template already has its BOS.
        bos = self.inner.bos_token
        doubled = add_special_tokens and bos and text.startswith(bos) and ids[:2] == [self.inner.bos_token_id] * 2
        return ids[1:] if doubled else ids

    def encode_chat(self, chat: Chat, options: dict[str, Any], context: int) -> list[int]:
        chat = self._formatter.fit(chat, options)
        ids = self.encode(self._formatter.render(chat, options), context, add_special_tokens=False)
        if self._formatter.encodes_itself(options):  # only now, when the text is known not to be far too long
            lock, tokenizer = self._encoder.get()
            with lock:
                return list(apply_template(tokenizer, chat, options, tokenize=True, return_dict=False))
        return ids

    def decode(self, ids: Sequence[int], params: SamplingParams | None = None) -> str:
        """Without `params`, special tokens are kept. Ids beyond the tokenizer's vocabulary have no text."""
        skip = params is not None and params.skip_special_tokens
        ids = [token for token in ids if token < self._size]
        text = self._decode(ids, skip, params)
        if UNFINISHED in text and self._bytes:
            shown = [token for token in ids if not (skip and token in self._special_ids)]
            text = self._decode(self._mend_bytes(shown), skip, params)
        return text

    def token_texts(self) -> list[str] | None:
        """Of each token alone. None if the tokenizer decodes in its own way, which may add to those."""
        if not self._plain:
            return None
        decode = self.inner.backend_tokenizer.decode
        return [decode([token], skip_special_tokens=False) for token in range(self._size)]

    def _decode(self, ids: list[int], skip: bool, params: SamplingParams | None) -> str:
        if self._plain:
            return str(self.inner.backend_tokenizer.decode(ids, skip_special_tokens=skip))
        spaces = params is not None and params.spaces_between_special_tokens
        options = {"spaces_between_special_tokens": spaces, "clean_up_tokenization_spaces": False}
        return str(self.inner.decode(ids, skip_special_tokens=skip, **options))

    def _mend_bytes(self, ids: list[int]) -> list[int]:
        """Byte fallback gives up a whole run of bytes if one is out of place, and so takes back streamed characters."""
        mended: list[int] = []
        for is_byte, run in groupby(ids, self._bytes.__contains__):
            if is_byte:
                valid = bytes(self._bytes[token] for token in run).decode(errors="replace").encode()
                mended += [self._byte_ids[byte] for byte in valid]
            else:
                mended += run
        return mended

    @once
    def _size(self) -> int:
        return int(max(self.inner.get_vocab().values())) + 1

    @lazy
    def _special_ids(self) -> set[int]:
        return {index for index, token in self.inner.added_tokens_decoder.items() if token.special}

    @lazy
    def _byte_ids(self) -> list[int]:
        """The id of each byte; none unless the tokenizer has byte fallback."""
        ids = self.inner.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in range(256)])
        return ids if len(set(ids)) == 256 else []

    @lazy
    def _bytes(self) -> dict[int, int]:
        return {token: byte for byte, token in enumerate(self._byte_ids)}
