"""The body of /inference/v1/generate, and its options under the engine's names."""

from __future__ import annotations

from json import dumps
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, model_validator

from rollout.common.limits import MAX_NAME_LENGTH
from rollout.server.keys import OwnBody
from rollout.server.transport import ListOf

_Count = Annotated[int, Field(ge=0)]
_Name = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]

_SAME_NAME = {
    "n",
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "stream_interval",
}


class _Strict(OwnBody):
    model_config = ConfigDict(strict=True)
    unsupported: ClassVar[dict[str, str]] = {}  # keys of vLLM's, each with what to do instead

    @classmethod
    def check_other_key(cls, key: str, value: Any) -> None:
        if value and key in cls.unsupported:
            raise ValueError(f"{key} is not supported; {cls.unsupported[key]}")
        if key not in cls.harmless:
            super().check_other_key(key, value)


class StructuredOutputs(_Strict):
    json_schema: str | dict[str, Any] | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[ListOf[str], Field(min_length=1)] | None = None
    grammar: str | None = None

    hint: ClassVar[str] = "structured_outputs takes json, json_object, regex, choice or grammar"

    def constraint(self) -> dict[str, Any]:
        choices = self.choice and "root ::= " + " | ".join(dumps(text, ensure_ascii=False) for text in self.choice)
        kinds = [
            ("json_schema", self.json_schema),
            ("json_schema", {"type": "object"} if self.json_object else None),
            ("regex", self.regex),
            ("ebnf", choices),
            ("ebnf", self.grammar),
        ]
        given = [kind for kind in kinds if kind[1] is not None]
        if len(given) != 1:
            raise ValueError(f"{self.hint}: give exactly one")
        return dict(given)


class SamplingParams(_Strict):
    # They shape text, which this route does not return, or ask for what it always does.
    harmless = (
        "detokenize",
        "flat_logprobs",
        "include_stop_str_in_output",
        "output_kind",
        "return_token_ids",
        "skip_special_tokens",
        "spaces_between_special_tokens",
    )
    unsupported: ClassVar[dict[str, str]] = {
        "allowed_token_ids": "use logit_bias or structured_outputs",
        "bad_words": "use logit_bias",
    }

    n: int | None = None
    seed: int | None = None
    max_tokens: _Count | None = None
    min_tokens: _Count | None = None
    temperature: float = 1
    top_p: float = 1
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: float = 0
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | ListOf[str] | None = None
    stop_token_ids: ListOf[int] | None = None
    ignore_eos: bool | None = None
    structured_outputs: StructuredOutputs | None = None
    logprobs: _Count | None = None
    prompt_logprobs: _Count | None = None
    stream_interval: int | None = None
    routed_experts_prompt_start: Literal[0] = 0

    @model_validator(mode="after")
    def _check_stops(self) -> SamplingParams:
        if self.ignore_eos and self.stop_token_ids:  # vLLM would still stop at them, and the engine would not
            raise ValueError("ignore_eos cannot be combined with stop_token_ids")
        return self

    @property
    def has_mask(self) -> bool:
        """vLLM has a launch flag for it, so no request asks. It serves to renormalise logprobs."""
        narrows = self.top_k > 0 or self.top_p < 1 or self.min_p > 0 or self.structured_outputs is not None
        return narrows and self.logprobs is not None and self.temperature > 0

    def for_engine(self, room: int) -> dict[str, Any]:
        """`room` is what the prompt leaves of the context, at whose end vLLM stops with "length"."""
        return {
            **{name: getattr(self, name) for name in _SAME_NAME},
            **(self.structured_outputs.constraint() if self.structured_outputs else {}),
            "sampling_seed": None if self.seed == -1 else self.seed,
            "max_new_tokens": self.max_tokens if self.max_tokens is not None and self.max_tokens <= room else None,
            "min_new_tokens": self.min_tokens,
            "top_k": self.top_k or -1,
            "logprob_mode": "sampled" if self.has_mask else "tempered",  # vLLM's "processed_logprobs"
            "return_candidates": self.has_mask,
        }


class StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerateRequest(_Strict):
    unsupported: ClassVar[dict[str, str]] = dict.fromkeys(
        ("features", "content_parts"), "send media to /generate or /v1/chat/completions"
    )

    token_ids: Annotated[ListOf[int], Field(min_length=1)]
    sampling_params: SamplingParams
    model: str | None = None
    request_id: _Name | None = None
    cache_salt: _Name | None = None
    return_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    output_mode: Literal["tokens"] = "tokens"
    priority: Literal[0] = 0

    @model_validator(mode="after")
    def _check_stream(self) -> GenerateRequest:
        if self.stream and self.sampling_params.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs cannot be combined with stream")
        if self.stream_options is not None and not self.stream:
            raise ValueError("stream_options needs stream")
        return self
