"""Finds the pages that already hold a prefix of some tokens."""

from __future__ import annotations

from collections.abc import Iterable
from hashlib import blake2b

from rollout.common.request import ExtraHashKeys, Ints


def page_keys(tokens: Ints, page_size: int, extra_hash_keys: ExtraHashKeys, known: Iterable[bytes] = ()) -> list[bytes]:
    """A key for each full page, which covers every token and extra key up to its end. `known` are the first keys."""
    keys = list(known)
    for start in range(len(keys) * page_size, len(tokens) - page_size + 1, page_size):
        data = (keys[-1] if keys else bytes(16)) + tokens[start : start + page_size].tobytes()
        data += b"".join(b"%d:%b" % mark for mark in extra_hash_keys if start <= mark[0] < start + page_size)
        keys.append(blake2b(data, digest_size=16).digest())
    return keys


class PrefixIndex:
    """Keys to pages. It owns nothing: the pool drops a page from here before it reuses it."""

    def __init__(self) -> None:
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def match(self, keys: Iterable[bytes]) -> list[int]:
        pages = []
        for key in keys:
            page = self._pages.get(key)
            if page is None:
                break
            pages.append(page)
        return pages

    def add(self, key: bytes, page: int) -> None:
        if key not in self._pages:
            self._pages[key] = page
            self._keys[page] = key

    def drop(self, page: int) -> None:
        del self._pages[self._keys.pop(page)]

    def clear(self) -> None:
        self._pages.clear()
        self._keys.clear()
