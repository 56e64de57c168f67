"""What a server was launched with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rollout.protocol.server_limits import ServerLimits
from rollout.protocol.sockets import url_of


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
    quant_method: str | None  # that --quantization expects of the checkpoint
    weight_version: str | None  # of the weights that it starts with
    max_loaded_loras: int | None
    max_lora_rank: int | None
    sets_cumem: bool  # whether NCCL_CUMEM_ENABLE is the server's to choose, and not the user's
    limits: ServerLimits

    @property
    def url(self) -> str:
        return url_of(self.host, self.port)
