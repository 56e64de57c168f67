"""A batch that comes back to be continued. The engine trusts the form of a `Rollouts`, so that is checked here."""

from typing import Annotated, Any

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, Strict, field_validator

from rollout import checks
from rollout.results import Rollouts
from rollout.server.service import Service
from rollout.server.transport import Unchecked
from rollout.server.wire import from_wire, group_sizes

Count = Annotated[int, Field(ge=1)]
Number = float | None  # a reply has null for what is not finite
Pairs = list[Annotated[tuple[int, Number], Strict(False)]]  # which JSON has as lists

_ASKED_FOR_BY = {
    "top_logprobs": "top_logprobs_num", "token_ids_logprobs": "token_ids_logprob", "entropies": "return_entropy",
    "candidates": "return_candidates", "routed_experts": "return_routed_experts",
}  # fmt: skip


class _Exact(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Experts(_Exact):
    shape: Annotated[list[Annotated[int, Field(ge=0, lt=1 << 31)]], Field(min_length=3, max_length=3)]
    data: str


class Remainder(_Exact):
    """A key that is left out is as in the remainder before."""

    max_new_tokens: Unchecked[int] = 0
    sampling: dict[str, Any] = {}
    lora_path: str | None = None
    image_data: list[str | dict[str, Any]] | None = None

    @field_validator("sampling", mode="before", json_schema_input_type=str | dict[str, Any])
    @classmethod
    def _read_text(cls, given: Any) -> Any:
        try:
            return pydantic_core.from_json(given) if isinstance(given, str) else given
        except ValueError as error:
            raise ValueError(f"a remainder's sampling is not JSON: {error}") from None


class Returned(_Exact):
    """What /rollout has replied, or some of its rows."""

    prompt_ids: list[list[int]]
    n: Count | list[Count] = 1
    completion_ids: list[list[int]]
    logprobs: list[list[FiniteFloat]]
    weight_versions: list[list[int]]
    seeds: list[int]
    finish_reasons: list[str]
    prompt_indices: list[int]
    remainders: list[Remainder | None] | None = None
    top_logprobs: list[list[Pairs]] | None = None
    token_ids_logprobs: list[list[Pairs]] | None = None
    entropies: list[list[Number]] | None = None
    candidates: list[list[list[int]]] | None = None
    routed_experts: list[Experts] | None = None
    texts: list[str] | None = None
    pad_token_id: int = 0

    def admit(self, service: Service) -> Rollouts:
        """The limits come first, because `n` multiplies what a small body holds."""
        sizes = checks.listing("n", group_sizes(self.n, len(self.prompt_ids)), len(self.prompt_ids))
        service.settings.limits.check("max_n", max(sizes, default=0))
        rows, remainders = sum(sizes), [each for each in self.remainders or () if each is not None]
        service.admit(rows, [each.sampling for each in remainders])
        longest, context = max(map(len, self.prompt_ids), default=0), service.engine.stats()["context_length"]
        if longest > context:
            raise ValueError(f"a prompt has {longest} tokens, more than the context length of {context}")

        values = self.model_dump(exclude={"remainders"})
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
