"""The client as its users see it. docs/server.md is the manual."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any
from urllib.parse import urlsplit

from rollout.api.backend import GenerateCall
from rollout.api.base import UpdateGroupEngine
from rollout.client.backend import Channel, HttpBackend
from rollout.client.child import Child
from rollout.common import checks


class RolloutClient(UpdateGroupEngine):
    """`RolloutEngine`'s methods and results, from a server. Any thread, event loop or forked process may call it."""

    _backend: HttpBackend

    def __init__(self, url: str, api_key: str | None = None) -> None:
        parts = urlsplit(checks.string("url", url))
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"url must be like http://host:port, not {url!r}")
        self._backend = HttpBackend(url.rstrip("/").removesuffix("/v1"), api_key)

    @classmethod
    def launch(cls, model: str | os.PathLike[str], *, timeout: float | None = None, **options: Any) -> RolloutClient:
        """Start a server on a free port, and wait until it has warmed up. It ends with the client or this process.

        `options` are the flags of `rollout serve`, with underscores. Without an `api_key` it makes one up, which the
        client has as `api_key`, unless `allow_no_api_key` is set.
        """
        seconds = None if timeout is None else checks.number("timeout", timeout, 0, 1e9)
        child = Child(model, options)
        client = cls(child.url, child.api_key)
        client._backend.launch(child, seconds)
        return client

    @property
    def url(self) -> str:
        return self._backend.url

    @property
    def api_key(self) -> str | None:
        return self._backend.api_key

    @api_key.setter
    def api_key(self, key: str | None) -> None:
        self._backend.set_api_key(key)

    @property
    def channel(self) -> Channel:
        """The receiving end of `WeightSync`."""
        return self._backend.channel

    def get_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("the server has no tokenizer")
        return self.tokenizer

    async def stream_text(self, prompt: str, sampling_params: Mapping[str, Any] | None = None) -> AsyncIterator[str]:
        """The new text of one sample, piece by piece."""
        if checks.mapping("sampling_params", sampling_params or {}).get("n") not in (None, 1):
            raise ValueError("stream_text follows one sample; for more, use async_generate(..., stream=True)")
        options = {"incremental": True, "coalesce": True}
        call = GenerateCall(checks.string("prompt", prompt), sampling_params, None, options)
        async with aclosing(await self._backend.async_stream(call)) as chunks:
            async for chunk in chunks:
                if chunk["text"]:
                    yield chunk["text"]

    def cache_prefix(self, text: str) -> None:
        """Compute a text now, so that the prompts that begin with it find it in the prefix cache."""
        self.generate(checks.string("text", text), {"max_new_tokens": 0, "seed": 0})

    def __repr__(self) -> str:
        return f"RolloutClient({self.url!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy reaches the same server, and does not own it.

        No two pickles are alike. `datasets` takes one as a key to its cache, and the server's weights are not in it.
        """
        return type(self), (self.url, self.api_key), {"_pickle_id": os.urandom(16)}
