"""What a server was launched with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from rollout import checks
from rollout.server.sockets import url_of


def _limit(default: int, what: str) -> Any:
    return field(default=default, metadata={"what": what})


@dataclass(frozen=True)
class Limits:
    """Far above what RL clients send. They turn a mistake into a quick error, instead of a server out of memory."""

    max_body_bytes: int = _limit(256 << 20, "bytes in a request or an uploaded file")
    max_body_values: int = _limit(40_000_000, "JSON values in a request")
    max_body_seconds: int = _limit(300, "seconds of waiting for a request's body")
    max_reply_bytes: int = _limit(2 << 30, "bytes in a reply")
    max_batch_size: int = _limit(65536, "samples in a request")
    max_n: int = _limit(4096, "samples of one prompt")
    max_logprobs: int = _limit(1024, "extra logprobs at one position")
    max_queued_requests: int = _limit(131072, "samples that may wait before new requests are turned away")
    max_queued_bytes: int = _limit(8 << 30, "bytes of memory that large requests may hold together")

    def __post_init__(self) -> None:
        for limit in fields(self):
            checks.integer(limit.name, getattr(self, limit.name), 1)

    def check(self, name: str, count: int) -> None:
        if count > (most := getattr(self, name)):
            what = next(limit.metadata["what"] for limit in fields(self) if limit.name == name)
            raise ValueError(f"{count} {what} are over the server's limit of {most} (--{name.replace('_', '-')})")


@dataclass(frozen=True)
class Settings:
    model_path: str
    engine_options: Mapping[str, Any]
    served_model_name: str
    host: str
    port: int
    api_key: str | None = field(repr=False)
    allowed_origins: tuple[str, ...]
    local_names: tuple[str, ...] | None  # this machine's, if being on it is all that guards the server
    chat_template: str | None
    tool_call_parser: str | None  # None: chosen from the model
    reasoning_parser: str | None
    logit_processors: Mapping[str, str]  # MODULE:OBJECT by name
    incremental_streaming_output: bool
    file_storage_path: str | None
    temporary_storage: str | None  # a folder in place of the default, which goes with the server
    watchdog_timeout: float
    enable_memory_saver: bool  # only reported: slime compares it with what it asked for
    enable_return_routed_experts: bool  # likewise, once the model has shown that it can
    expects_gptq: bool
    weight_version: str | None  # of the weights that it starts with
    max_loaded_loras: int | None
    max_lora_rank: int | None
    sets_cumem: bool  # whether NCCL_CUMEM_ENABLE is the server's to choose, and not the user's
    limits: Limits

    @property
    def url(self) -> str:
        return url_of(self.host, self.port)
