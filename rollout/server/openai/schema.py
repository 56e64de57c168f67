"""The bodies of OpenAI's requests, with the fields that SGLang adds to them."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from rollout.common.limits import MAX_NAME_LENGTH
from rollout.server.transport import ListOf
from rollout.text.chat.messages import MAX_MESSAGES
from rollout.text.chat.tools import MAX_TOOLS

# Fields that do not bear on the result.
_HARMLESS = {
    "user",
    "store",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "prediction",
    "priority",
    "separate_reasoning",
    "stream_reasoning",
}
# Fields of other servers, each with the value that asks for what we do anyway. There is no rule for false or 0:
# `do_sample: false` asks for greedy decoding.
_NEUTRAL = {
    "best_of": 1,
    "echo": False,
    "function_call": "none",
    "tool_choice": "none",
    "verbosity": "medium",
    "do_sample": True,
    "use_beam_search": False,
    "early_stopping": False,
    "length_penalty": 1,
    "include_stop_str_in_output": False,
    "use_audio_in_video": False,
}


def _whole(value: Any) -> Any:
    """A batch file that went through pandas has 16.0 for 16. A very large float may have lost digits."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


_Integer = Annotated[int | None, BeforeValidator(_whole)]
_Count = Annotated[Annotated[int, Field(ge=0)] | None, BeforeValidator(_whole)]


def as_batch(given: str | list[Any]) -> list[Any]:
    """From one prompt, which is a string or token ids, or from a list of them."""
    return given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class JsonSchema(_Strict):
    name: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict, extra="allow"):
    type: str = Field(examples=["text", "json_object", "json_schema"])
    json_schema: JsonSchema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        if self.type not in ("text", "json_object", "json_schema"):
            raise ValueError(f"response_format {self.type!r:.40} is not supported; use json_object or json_schema")
        for name, value in self:
            if value is not None and name not in ("type", self.type):
                raise ValueError(f"response_format is of type {self.type}, so it cannot have {name:.80}")
        if self.type == "json_schema":
            if self.json_schema is None:
                raise ValueError("response_format is of type json_schema, but has no json_schema")
            return self.json_schema.schema_
        return None if self.type == "text" else {"type": "object"}


class StreamOptions(_Strict, extra="forbid"):
    include_obfuscation: bool | None = None  # padding for OpenAI's own network
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Sampling(_Strict):
    """The fields that the engine knows by the same name."""

    n: _Integer = None
    seed: _Integer = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: _Integer = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | ListOf[str] | None = None
    stop_regex: str | ListOf[str] | None = None
    stop_token_ids: ListOf[int] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    regex: str | None = None
    ebnf: str | None = None
    json_schema: str | dict[str, Any] | None = None
    custom_logit_processor: str | None = None
    custom_params: dict[str, Any] | None = None
    logprob_mode: Literal["tempered", "raw", "sampled"] | None = None


class ModelRequest(_Strict, extra="allow"):
    neutral: ClassVar[dict[str, Any]]

    model: str | None = None
    lora_path: str | None = None
    rid: str | None = None

    def refuse_other_fields(self) -> None:
        """Those that ask for something."""
        for name, value in (self.model_extra or {}).items():
            if not self._asks_nothing(name, value):
                hint = ": it is code, so launch the server with --chat-template" if name == "chat_template" else ""
                raise ValueError(f"{name:.80} is not supported{hint}")

    def _asks_nothing(self, name: str, value: Any) -> bool:
        if name in _HARMLESS or value in (None, "", []):
            return True
        neutral = self.neutral.get(name, False if name.startswith("return_") else None)
        return bool(value == neutral) and isinstance(value, bool) == isinstance(neutral, bool)


class EmbeddingRequest(ModelRequest):
    neutral: ClassVar[dict[str, Any]] = {"add_special_tokens": True}

    input: str | ListOf[int] | ListOf[str] | ListOf[ListOf[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_whole)] = None


class GenerationRequest(Sampling, ModelRequest):
    max_tokens: _Count = None
    min_tokens: _Integer = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    prompt_logprobs: _Count = None
    return_routed_experts: bool | None = None
    routed_experts_start_len: _Count = None
    cache_salt: str | None = None
    extra_key: str | None = None

    def sampling(self) -> dict[str, Any]:
        """The engine's `sampling_params`."""
        self.refuse_other_fields()
        options = {name: value for name in Sampling.model_fields if (value := getattr(self, name)) not in (None, "")}
        if options.get("top_k") == 0:  # vLLM's way to say "no limit"
            del options["top_k"]
        if self.response_format and (schema := self.response_format.as_schema()) is not None:
            if "json_schema" in options:
                raise ValueError("response_format and json_schema cannot be combined")
            options["json_schema"] = schema
        return {**options, "max_new_tokens": self.max_tokens, "min_new_tokens": self.min_tokens}


class CompletionRequest(GenerationRequest):
    neutral: ClassVar[dict[str, Any]] = _NEUTRAL

    prompt: str | ListOf[int] | ListOf[str] | ListOf[ListOf[int]]
    max_tokens: _Count = 16
    logprobs: int | None = Field(None, ge=0)
    echo: bool | None = None
    add_special_tokens: bool | None = None
    best_of: _Integer = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _read_false_as_absent(cls, value: Any) -> Any:
        """Clients that share their defaults between the two routes send it."""
        return None if value is False else _whole(value)


class Function(_Strict):
    name: str = Field(min_length=1)
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Strict):
    type: Literal["function"] = "function"
    function: Function
    strict: bool | None = None  # where OpenAI's other API has it


class FunctionName(_Strict):
    name: str


class NamedChoice(_Strict):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(_Strict):
    mode: Literal["auto", "required"]
    tools: ListOf[NamedChoice] = Field(min_length=1, max_length=MAX_TOOLS)


class AllowedToolsChoice(_Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(GenerationRequest):
    neutral: ClassVar[dict[str, Any]] = {**_NEUTRAL, "add_special_tokens": False}

    messages: ListOf[dict[str, Any]] | None = Field(None, max_length=MAX_MESSAGES)
    input_ids: ListOf[int] | None = Field(None, description="The prompt, in place of rendering `messages`")
    max_completion_tokens: _Count = None
    logprobs: bool | None = None
    top_logprobs: _Count = None
    # Kept as they came, because the template prints them, in their order of keys.
    tools: ListOf[dict[str, Any]] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedToolsChoice | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | int | float | None = None
    separate_reasoning: bool | None = None
    stream_reasoning: bool | None = None
    modalities: ListOf[Literal["text"]] | None = None

    @field_validator("reasoning_effort", "separate_reasoning", "stream_reasoning", mode="before")
    @classmethod
    def _read_empty_as_absent(cls, value: Any) -> Any:
        return None if value in ("", []) else value


_Label = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]


class BatchRequest(_Strict, extra="forbid"):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings"]
    completion_window: Literal["24h"] = "24h"
    metadata: dict[_Label, _Label] | None = Field(None, max_length=256)
