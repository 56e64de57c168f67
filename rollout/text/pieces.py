"""The bytes of one token. Decoding it alone would lose a leading space, or part of a character."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


@lru_cache(maxsize=1 << 18)
def piece_bytes(tokenizer: Any, token: int) -> bytes:
    name = tokenizer.convert_ids_to_tokens(token)
    if not isinstance(name, str):  # models have more ids than their tokenizers
        return b""
    if token in _added(tokenizer):
        return name.encode()
    fallback = re.fullmatch("<0x([0-9A-F]{2})>", name)
    if fallback:
        return bytes.fromhex(fallback[1])
    if tokenizer.convert_tokens_to_string(["a", "Ġ", "a"]) == "a a" and set(name) <= _BYTES.keys():
        return bytes(_BYTES[character] for character in name)
    return name.replace("▁", " ").encode()


@lru_cache(maxsize=8)
def special_ids(tokenizer: Any) -> frozenset[int]:
    """The tokens that `skip_special_tokens` leaves out."""
    return frozenset(index for index, token in tokenizer.added_tokens_decoder.items() if token.special)


@lru_cache(maxsize=8)
def _added(tokenizer: Any) -> set[int]:
    return set(tokenizer.added_tokens_decoder)
