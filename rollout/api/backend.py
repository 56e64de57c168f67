"""What carries out an engine's methods: this process, a trainer's ranks, a server, or Ray actors.

A call that makes samples is one of the five types below. Any other is a command, by its method's name and arguments.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from rollout.results import Rollouts


class RolloutCall(NamedTuple):
    """Gives `Rollouts`; as a stream, one for each group."""

    prompts: Any
    n: Any
    sampling: Mapping[str, Any]


class ContinueCall(NamedTuple):
    """Gives the `Rollouts` of the batch's aborted rows alone."""

    batch: Rollouts
    finish_groups: Any
    rid: Any


class GenerateCall(NamedTuple):
    """Gives SGLang's dicts. Exactly one of `prompt` and `input_ids` is None."""

    prompt: Any
    sampling_params: Any
    input_ids: Any
    options: Mapping[str, Any]


class LogprobsCall(NamedTuple):
    prompt_ids: Any
    completion_ids: Any
    temperature: Any
    lora_path: Any
    image_data: Any
    video_data: Any = None
    audio_data: Any = None
    top_logprobs_num: Any = 0


class PoolingCall(NamedTuple):
    task: str  # "score" or "encode"
    prompts: Any
    options: Mapping[str, Any]


Call = RolloutCall | ContinueCall | GenerateCall | LogprobsCall | PoolingCall
StreamedCall = RolloutCall | GenerateCall


class Backend(Protocol):
    """However a caller stops waiting (Ctrl-C, a cancellation, a dropped stream), its samples stop too."""

    @property
    def tokenizer(self) -> Any | None: ...

    def submit(self, call: Call) -> Any:
        """Waits for the result."""

    async def async_submit(self, call: Call) -> Any: ...

    def stream(self, call: StreamedCall) -> Iterator[Any]:
        """The call starts now, not at the first `next`, and keeps its engine alive."""

    async def async_stream(self, call: StreamedCall) -> AsyncIterator[Any]: ...

    def command(self, name: str, /, **arguments: Any) -> Any: ...

    def awake(self) -> AbstractContextManager[None]: ...

    def shutdown(self) -> None: ...
