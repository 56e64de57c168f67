"""/v1/embeddings"""

from __future__ import annotations

import base64
import uuid

import numpy as np

from rollout.server.openai.context import check_length, openai_wording
from rollout.server.openai.handler import Json
from rollout.server.openai.schema import EmbeddingRequest, as_batch
from rollout.server.pooling import pool
from rollout.server.service import Service
from rollout.server.threads import off_loop

_FEW_ROWS = 16


async def embed(service: Service, body: EmbeddingRequest) -> Json:
    adapter = service.choose_adapter(body.model, body.lora_path)
    body.refuse_other_fields()
    inputs = as_batch(body.input)
    check_length(service, inputs)
    with openai_wording(service):
        rows, counts = await pool(service, "encode", inputs, body.dimensions, rid=body.rid, lora_path=adapter)
    data = await off_loop(_entries, rows, body.encoding_format == "base64", large=len(rows) > _FEW_ROWS)
    return {
        "id": f"embd-{uuid.uuid4().hex}",
        "object": "list",
        "model": adapter or service.settings.served_model_name,
        "data": data,
        "usage": {"prompt_tokens": sum(counts), "total_tokens": sum(counts)},
    }


def _entries(rows: list[list[float]], packed: bool) -> list[Json]:
    vectors = map(_packed, rows) if packed else rows
    return [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)]


def _packed(row: list[float]) -> str:
    return base64.b64encode(np.array(row, "<f4").tobytes()).decode()
