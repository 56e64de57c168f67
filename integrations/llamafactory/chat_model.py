"""LLaMA-Factory's `ChatModel`, whose constructor knows only its own engines."""

from __future__ import annotations

import asyncio
import threading
import warnings
from collections.abc import Mapping
from typing import Any

from llamafactory import chat
from llamafactory.hparams import get_infer_args, read_args

from integrations.llamafactory.engine import RolloutChatEngine


class ChatModel(chat.ChatModel):
    """`args` are LLaMA-Factory's, by default from the command line. `options` add to their `rollout_config`."""

    def __init__(self, args: Mapping[str, Any] | list[str] | None = None, **options: Any) -> None:
        given = read_args(args)
        if isinstance(given, Mapping):
            given = dict(given)
            config = given.pop("rollout_config", None) or {}
            if not isinstance(config, Mapping):
                raise ValueError(f"rollout_config must be a mapping of engine options, not {config!r:.80}")
            options = {**config, **options}
            # LLaMA-Factory's parser would insist that this engine be installed.
            backend = given.pop("infer_backend", None)
            if backend not in (None, "huggingface", "rollout"):
                warnings.warn(f"rollout takes the place of infer_backend={backend}", stacklevel=2)
        elif not isinstance(given, list):
            raise ValueError(f"args must be a dict of LLaMA-Factory's arguments, not {given!r:.80}")
        self.engine = RolloutChatEngine(*get_infer_args(given), **options)
        self._loop = asyncio.new_event_loop()  # on which the base class runs its blocking calls
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollout-chat", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Frees the engine. Calls that still wait raise `StateError`."""
        self.engine.shutdown()
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(_drain(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()  # so that a later blocking call raises, and does not wait for ever

    def __enter__(self) -> ChatModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


async def _drain() -> None:
    await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}), return_exceptions=True)
