"""SGLang's /v1/score: for a query with each item, the probabilities of label tokens or a classifier's scores."""

from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field

from rollout.common import checks
from rollout.errors import AbortedError
from rollout.server.keys import Body
from rollout.server.pooling import pool
from rollout.server.routes.generation import Ids
from rollout.server.service import Served, Service
from rollout.server.threads import off_loop
from rollout.server.transport import CancellableRoute, Unchecked, reply

router = APIRouter(route_class=CancellableRoute)

Rows = list[list[float]]


class Score(Body):
    query: Unchecked[str | Ids | None] = None
    items: Unchecked[str | list[str] | list[Ids]]
    label_token_ids: Unchecked[Ids | list[Ids] | None] = None
    item_first: bool | None = None
    apply_softmax: bool | None = None
    temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    return_token_logprobs: bool | None = None
    model: str | None = None
    rid: str | None = None


@router.post("/v1/score")
async def score_items(body: Score, service: Served) -> Response:
    adapter = service.choose_adapter(body.model)
    if body.temperature not in (None, 1) and not body.apply_softmax:
        raise ValueError("temperature needs apply_softmax")
    prompts = await off_loop(_prompts, service, body)
    by_labels = body.label_token_ids is not None
    if by_labels:
        rows, counts = await _label_logprobs(service, body, prompts, adapter)
    elif not service.engine.stats()["scores"]:
        raise ValueError("label_token_ids is needed, because the model has no head that scores")
    elif body.return_token_logprobs:
        raise ValueError("return_token_logprobs needs label_token_ids")
    else:
        rows, counts = await pool(service, "score", prompts, rid=body.rid, lora_path=adapter)

    def scores() -> Rows:
        if body.apply_softmax:
            return [_softmax(row, body.temperature or 1) for row in rows]
        return [np.exp(row).tolist() for row in rows] if by_labels else rows

    return reply(
        {
            "object": "scoring",
            "model": adapter or service.settings.served_model_name,
            "scores": await off_loop(scores, large=len(rows) > 64),
            "token_logprobs": rows if body.return_token_logprobs else None,
            "pooled_hidden_states": None,
            "usage": {"prompt_tokens": sum(counts), "completion_tokens": 0, "total_tokens": sum(counts)},
        }
    )


def _prompts(service: Service, body: Score) -> list[Any]:
    """Texts are joined before they are tokenised."""
    items = [body.items] if isinstance(body.items, str) else checks.listing("items", body.items)
    kind = type(items[0]) if items else type(body.query or "")
    query: Any = kind() if body.query is None and kind in (str, list) else body.query
    if kind not in (str, list) or any(type(part) is not kind for part in (query, *items)):
        raise ValueError("query and items must be a string and strings, or token ids and lists of token ids")
    # The query is copied for each item, so it is held to the limits of a body that has it that often.
    limits = service.settings.limits
    limits.check("max_batch_size", len(items))
    limits.check("max_body_bytes" if kind is str else "max_body_values", len(query) * len(items))
    return [item + query if body.item_first else query + item for item in items]


async def _label_logprobs(
    service: Service, body: Score, prompts: list[Any], adapter: str | None
) -> tuple[Rows, list[int]]:
    labels = checks.listing("label_token_ids", body.label_token_ids)
    if not labels or [] in labels or None in labels:
        raise ValueError("label_token_ids must have at least one id for each item")
    if not prompts:
        return [], []
    # The logprobs at the next position come with the token that is drawn there. A seed leaves other calls theirs.
    sampling = {"max_new_tokens": 1, "logprob_mode": "raw", "seed": 0}
    options: dict[str, Any] = {"token_ids_logprob": labels, "lora_path": adapter, "rid": body.rid}
    samples = await off_loop(service.measure, len(prompts), [sampling, options])
    texts, ids = (prompts, None) if isinstance(prompts[0], str) else (None, prompts)
    with service.admit(samples):
        replies: Any = await service.engine.async_generate(texts, sampling, ids, return_logprob=True, **options)

    def read() -> tuple[Rows, list[int]]:
        metas = [each["meta_info"] for each in replies]
        if not all(meta["completion_tokens"] for meta in metas):
            raise AbortedError("the request was aborted before all of its items were scored")
        rows = [[logprob for logprob, *_ in meta["output_token_ids_logprobs"][0]] for meta in metas]
        return rows, [meta["prompt_tokens"] for meta in metas]

    return await off_loop(read, large=len(prompts) > 64)


def _softmax(row: list[float], temperature: float) -> list[float]:
    weights = np.exp((np.array(row) - max(row)) / temperature)
    return list((weights / weights.sum()).tolist())
