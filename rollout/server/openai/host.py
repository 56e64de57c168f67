"""What a handler needs of the place where it runs: a server's `Service`, or a `Session` in the trainer's process."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from rollout.api.base import BaseEngine


class HostSettings(Protocol):
    @property
    def served_model_name(self) -> str: ...

    @property
    def tool_call_parser(self) -> str | None: ...

    @property
    def reasoning_parser(self) -> str | None: ...


class Host(Protocol):
    @property
    def engine(self) -> BaseEngine: ...

    @property
    def settings(self) -> HostSettings: ...

    def choose_adapter(self, model: str | None, lora_path: str | None = None) -> str | None: ...

    def measure(self, prompts: int, sampling: Iterable[Any] = (), prompt_tokens: int = 0) -> int: ...

    def admit(self, samples: int) -> AbstractContextManager[None]: ...

    def with_processors(self, options: Any) -> Any: ...
