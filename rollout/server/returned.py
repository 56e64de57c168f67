"""A batch that comes back to be continued. The engine trusts the form of a `Rollouts`, so that is checked here."""

from typing import Annotated, Any, TypeVar

import pydantic_core
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat, Strict, field_validator

from rollout.common import checks
from rollout.errors import ContextLengthError
from rollout.protocol.rollouts_json import from_wire, group_sizes
from rollout.results import Rollouts
from rollout.server.service import Service
from rollout.server.transport import ListOf, Unchecked

T = TypeVar("T")
Count = Annotated[int, Field(ge=1)]
Number = float | None  # a reply has null for what is not finite
Pairs = ListOf[Annotated[tuple[int, Number], Strict(False)]]  # which JSON has as lists
# pydantic holds the GIL but for calls into Python, so there is one for each row.
Rows = ListOf[Annotated[ListOf[T], AfterValidator(lambda row: row)]]

_MAX_SAMPLING_TEXT = 1 << 24

_ASKED_FOR_BY = {
    "top_logprobs": "top_logprobs_num",
    "token_ids_logprobs": "token_ids_logprob",
    "entropies": "return_entropy",
    "candidates": "return_candidates",
    "routed_experts": "return_routed_experts",
}


class _Exact(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Experts(_Exact):
    shape: Annotated[ListOf[Annotated[int, Field(ge=0, lt=1 << 31)]], Field(min_length=3, max_length=3)]
    data: str


class Remainder(_Exact):
    """A key that is left out is as in the remainder before."""

    max_new_tokens: Unchecked[int] = 0
    sampling: dict[str, Any] = {}
    lora_path: str | None = None
    image_data: ListOf[str | dict[str, Any]] | None = None
    video_data: ListOf[str | dict[str, Any]] | None = None
    audio_data: ListOf[str | dict[str, Any]] | None = None

    @field_validator("sampling", mode="before", json_schema_input_type=str | dict[str, Any])
    @classmethod
    def _read_text(cls, given: Any) -> Any:
        try:
            return pydantic_core.from_json(given) if isinstance(given, str) else given
        except ValueError as error:
            raise ValueError(f"a remainder's sampling is not JSON: {error}") from None


class Returned(_Exact):
    """What /rollout has replied, or some of its rows."""

    prompt_ids: Rows[int]
    n: Count | ListOf[Count] = 1
    completion_ids: Rows[int]
    logprobs: Rows[FiniteFloat]
    weight_versions: Rows[int]
    seeds: ListOf[int]
    finish_reasons: ListOf[str]
    prompt_indices: ListOf[int]
    remainders: ListOf[Remainder | None] | None = None
    top_logprobs: Rows[Pairs] | None = None
    token_ids_logprobs: Rows[Pairs] | None = None
    entropies: Rows[Number] | None = None
    candidates: Rows[ListOf[int]] | None = None
    routed_experts: ListOf[Experts] | None = None
    texts: ListOf[str] | None = None
    pad_token_id: int = 0

    @field_validator("remainders", mode="before")
    @classmethod
    def _limit_texts(cls, given: Any) -> Any:
        """JSON inside a string has met none of the limits on a body's values."""
        texts = [each.get("sampling") for each in given if isinstance(each, dict)] if isinstance(given, list) else []
        if sum(len(text) for text in texts if isinstance(text, str)) > _MAX_SAMPLING_TEXT:
            raise ValueError(f"the remainders' sampling is over the server's limit of {_MAX_SAMPLING_TEXT} characters")
        return given

    def checked(self, service: Service) -> Rollouts:
        """The limits come first, because `n` multiplies what a small body holds."""
        sizes = checks.listing("n", group_sizes(self.n, len(self.prompt_ids)), len(self.prompt_ids))
        service.settings.limits.check("max_n", max(sizes, default=0))
        rows = sum(sizes)
        remainders = [each for each in self.remainders or () if each is not None]
        budgets = {"max_new_tokens": [each.max_new_tokens for each in remainders], "rows_have_prompts": True}
        prompt_tokens = sum(size * len(ids) for size, ids in zip(sizes, self.prompt_ids, strict=True))
        service.measure(rows, [budgets, *(each.sampling for each in remainders)], prompt_tokens)
        longest = max(map(len, self.prompt_ids), default=0)
        context = service.engine.stats()["context_length"]
        if longest > context:
            raise ContextLengthError(f"a prompt has {longest} tokens, more than the context length of {context}")

        values = dict(self)
        values["routed_experts"] = self.routed_experts and [*map(dict, self.routed_experts)]
        values["remainders"] = self.remainders and [each and _read(each, service) for each in self.remainders]
        for name, column in values.items():
            if isinstance(column, list) and name not in ("prompt_ids", "n"):
                checks.listing(name, column, rows)
        batch = from_wire(values)
        for row in range(rows):
            _check_row(batch, row)
        return batch


def _read(remainder: Remainder, service: Service) -> dict[str, Any]:
    given = {key: getattr(remainder, key) for key in remainder.model_fields_set}
    return given | ({"sampling": service.with_processors(given["sampling"])} if "sampling" in given else {})


def _check_row(batch: Rollouts, row: int) -> None:
    reason = checks.choice(f"the finish reason of row {row}", batch.finish_reasons[row], ("stop", "length", "abort"))
    remainder = batch.remainders[row] if batch.remainders else None
    if reason != "abort" or remainder is None or "sampling" not in remainder:  # the engine names what is missing
        return
    for column, option in _ASKED_FOR_BY.items():
        if bool(remainder["sampling"].get(option)) != (getattr(batch, column) is not None):
            raise ValueError(f"row {row}: the batch must have {column} if its sampling has {option}, and only then")
    computed = len(batch.prompt_ids[row]) + len(batch.completion_ids[row]) - 1
    if batch.routed_experts and batch.completion_ids[row] and len(batch.routed_experts[row]) != computed:
        raise ValueError(f"row {row} has routed_experts for {len(batch.routed_experts[row])} tokens, not {computed}")
