"""/v1/files and /v1/batches. They wait for the disk, so they are plain functions, which FastAPI runs in threads."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Form, Query, Request, Response, UploadFile
from fastapi.responses import StreamingResponse

from rollout.common.limits import MAX_NAME_LENGTH
from rollout.server.errors import NotFoundError
from rollout.server.openai.batch_lines import read_batch
from rollout.server.openai.batches import RUNNING, Batches
from rollout.server.openai.handler import Json
from rollout.server.openai.schema import BatchRequest
from rollout.server.transport import Route, reply

router = APIRouter(prefix="/v1", route_class=Route)


async def _batches(request: Request) -> Batches:
    batches: Batches = request.app.state.batches
    return batches


Stored = Annotated[Batches, Depends(_batches)]
Limit = Annotated[int, Query(ge=1, le=10000)]
Purpose = Literal["batch", "assistants", "fine-tune", "vision", "user_data", "evals"]


def _page(records: list[Json], after: str | None, limit: int) -> Response:
    names: list[Any] = [None, *(record["id"] for record in records)]
    if after not in names:
        raise NotFoundError(f"after={after!r:.80} is not in the list")
    rest = records[names.index(after) :]
    page = rest[:limit]
    ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
    return reply({"object": "list", "data": page, **ends, "has_more": len(rest) > limit})


@router.post("/files")
def upload_file(
    file: UploadFile,
    purpose: Annotated[Purpose, Form()],
    batches: Stored,
    expiry: Annotated[str | None, Form(alias="expires_after[seconds]", include_in_schema=False)] = None,
) -> Response:
    if expiry is not None:
        raise ValueError("expires_after is not supported: a file stays until it is deleted")
    data = file.file.read()
    name = (file.filename or "file").encode(errors="replace").decode()
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"the file's name is over the limit of {MAX_NAME_LENGTH} characters")
    if purpose == "batch":
        read_batch(data, name)
    with batches.storage.transaction(create=True) as records:
        file_record = records.add_file(name, purpose, [data])
    return reply(file_record)


@router.get("/files")
def list_files(
    batches: Stored,
    purpose: str | None = None,
    after: str | None = None,
    limit: Limit = 10000,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    with batches.storage.transaction() as records:
        files = [file for file in records.all("files") if purpose in (None, file["purpose"])]
    return _page(files if order == "asc" else files[::-1], after, limit)


@router.get("/files/{name}")
def get_file(name: str, batches: Stored) -> Response:
    with batches.storage.transaction() as records:
        return reply(records.get("files", name))


@router.get("/files/{name}/content")
def download_file(name: str, batches: Stored) -> Response:
    with batches.storage.transaction() as records:
        headers = {"Content-Length": str(records.get("files", name)["bytes"])}
    return StreamingResponse(batches.storage.read(name), headers=headers, media_type="application/octet-stream")


@router.delete("/files/{name}")
def delete_file(name: str, batches: Stored) -> Response:
    with batches.storage.transaction() as records:
        records.get("files", name)
        for batch in batches.all():
            if (batch["input_file_id"], batch["status"]) == (name, RUNNING):
                raise ValueError(f"the file is the input of {batch['id']}, which has not finished: cancel that first")
        records.delete_file(name)
    return reply({"id": name, "object": "file", "deleted": True})


@router.post("/batches")
def create_batch(body: BatchRequest, batches: Stored) -> Response:
    return reply(batches.create(body))


@router.get("/batches")
def list_batches(batches: Stored, after: str | None = None, limit: Limit = 20) -> Response:
    return _page(batches.all()[::-1], after, limit)


@router.get("/batches/{name}")
def get_batch(name: str, batches: Stored) -> Response:
    return reply(batches.get(name))


@router.post("/batches/{name}/cancel")
def cancel_batch(name: str, batches: Stored) -> Response:
    return reply(batches.cancel(name))
