"""Runs batches one after another, on a thread of its own. A line is stored as soon as it has finished."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
import uuid
from itertools import islice
from pathlib import Path

from rollout.errors import AbortedError, ClosedError, OutOfMemoryError, StateError
from rollout.jsonl import Line, encode_line, read_lines
from rollout.server.errors import BusyError, describe
from rollout.server.openai.chat import Chat
from rollout.server.openai.completions import Completion
from rollout.server.openai.embeddings import embed
from rollout.server.openai.exchange import Exchange, Json
from rollout.server.openai.schema import BatchRequest, ChatRequest, CompletionRequest, EmbeddingRequest
from rollout.server.openai.storage import Records, Storage
from rollout.server.service import Service

logger = logging.getLogger("rollout")

RUNNING = "in_progress"
_LOOK_SECONDS = 0.1  # how soon a cancellation or a shutdown is noticed
_RETRY_SECONDS = 1.0

Result = tuple[int, bool, bytes]  # a line's number, whether it failed, and its line of output


class Batches:
    def __init__(self, service: Service, storage: Storage) -> None:
        self._service, self.storage = service, storage
        self._model = {
            "model": service.settings.served_model_name,
            "model_path": _resolved(service.settings.model_path),
        }
        self._wanted, self._closed = threading.Event(), False
        storage.on_open = self._wanted.set  # the default folder may become ours only later, with batches in it
        self._wanted.set()
        self._thread = threading.Thread(target=self._work, name="rollout-batches", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """An unfinished batch goes on when a server next opens the folder."""
        self._closed = True
        self._wanted.set()
        self._thread.join()

    def create(self, request: BatchRequest) -> Json:
        total, now = len(self._lines(request.input_file_id)), int(time.time())
        batch = {
            "id": f"batch_{uuid.uuid4().hex}",
            "object": "batch",
            **request.model_dump(),
            **self._model,
            "status": RUNNING,
            "created_at": now,
            "in_progress_at": now,
            "request_counts": {"total": total, "completed": 0, "failed": 0},
            **dict.fromkeys(["output_file_id", "error_file_id", "errors", "completed_at", "cancelled_at"]),
        }
        with self.storage.transaction(create=True) as records:
            records.get("files", request.input_file_id)  # it may have been deleted since
            records.put("batches", batch)
        self._wanted.set()
        return batch

    def cancel(self, name: str) -> Json:
        """The lines that have finished are kept."""
        with self.storage.transaction() as records:
            batch = records.get("batches", name)
            if batch["status"] not in (RUNNING, "cancelled"):
                raise ValueError(f"the batch is {batch['status']}, so it cannot be cancelled")
            return _conclude(records, batch, "cancelled") if batch["status"] == RUNNING else batch

    def _lines(self, file: str) -> list[Line]:
        return read_lines(b"".join(self.storage.read(file)), f"the file {file}")

    def _work(self) -> None:
        retry = None
        while True:
            self._wanted.wait(retry)
            self._wanted.clear()
            if self._closed:
                return
            waiting, retry = [], None
            try:
                with self.storage.transaction() as records:
                    waiting = [batch for batch in records.all("batches") if batch["status"] == RUNNING]
                for batch in waiting:
                    if self._model.items() <= batch.items():
                        asyncio.run(self._run(batch))
                    else:
                        logger.warning("%(id)s waits for a server of %(model_path)s, named %(model)s", batch)
            except ClosedError:
                return
            except Exception as error:  # the disk may have room again, later
                logger.warning("Batches cannot run: %s", error, exc_info=not isinstance(error, BusyError))
                retry = 10 if waiting else None

    async def _run(self, batch: Json) -> None:
        name, window = batch["id"], self._service.engine.stats()["max_running_requests"]
        with self.storage.transaction() as records:
            if self._closed or records.get("batches", name)["status"] != RUNNING:
                return
            finished = records.finished_lines(name)
        try:
            lines = self._lines(batch["input_file_id"])
        except ValueError as error:  # the release that took the file read it otherwise, or it has just been deleted
            with self.storage.transaction() as records:
                if (batch := records.get("batches", name))["status"] == RUNNING:
                    errors = {"object": "list", "data": [{"code": "invalid_file", "message": str(error)}]}
                    _conclude(records, {**batch, "errors": errors}, "failed")
            return
        first_uses = {_custom_id(line): line.number for line in reversed(lines)}
        todo, running = (line for line in lines if line.number not in finished), set[asyncio.Task[Result]]()
        while not self._closed:
            for line in islice(todo, window - len(running)):
                running.add(asyncio.create_task(self._answer(line, batch["endpoint"], first_uses)))
            done: set[asyncio.Task[Result]] = set()
            if running:
                done, running = await asyncio.wait(running, timeout=_LOOK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            with self.storage.transaction() as records:
                batch = records.get("batches", name)
                if batch["status"] != RUNNING:
                    return
                counts = batch["request_counts"]
                for number, failed, data in (task.result() for task in done if not task.exception()):
                    records.add_result(name, number, failed, data)
                    counts["failed" if failed else "completed"] += 1
                if not (done or running):
                    _conclude(records, batch, "completed")
                    return
                if done:
                    records.put("batches", batch)
            for task in done:
                task.result()

    async def _answer(self, line: Line, endpoint: str, first_uses: dict[str | None, int]) -> Result:
        custom_id = _custom_id(line)
        try:
            request = line.parse()
            if custom_id is None:
                raise ValueError("it needs a custom_id, which is a string")
            if first_uses[custom_id] != line.number:
                raise ValueError(f"its custom_id was already used in line {first_uses[custom_id]}")
            if (request.get("method", "POST"), request.get("url", endpoint)) != ("POST", endpoint):
                raise ValueError(f"its method and url must be POST and {endpoint}, the batch's endpoint")
            if not isinstance(body := request.get("body"), dict) or body.get("stream"):
                raise ValueError("it needs a body, which is an object and does not ask for a stream")
            reply = await self._generate(endpoint, body)
            response = {"status_code": 200, "request_id": reply["id"], "body": reply}
            return line.number, False, _output(custom_id, response, None)
        except ClosedError:
            raise
        except Exception as failure:
            fields = describe(failure)[1]
            error = {"code": fields["type"], "message": f"line {line.number}: {fields['message']}", "line": line.number}
            return line.number, True, _output(custom_id, None, error)

    async def _generate(self, endpoint: str, body: Json) -> Json:
        """A trainer's pauses, releases and use of memory are not the line's fault, so it is tried again after them."""
        while True:
            try:
                if endpoint == "/v1/embeddings":
                    return await embed(self._service, EmbeddingRequest.model_validate(body))
                exchange: Exchange
                if endpoint == "/v1/completions":
                    exchange = Completion(self._service, CompletionRequest.model_validate(body))
                else:
                    exchange = Chat(self._service, ChatRequest.model_validate(body))
                reply = await exchange.whole()
                if all(choice["finish_reason"] != "abort" for choice in reply["choices"]):
                    return reply
            except ClosedError:
                raise
            except (AbortedError, StateError, BusyError, OutOfMemoryError):
                pass
            await asyncio.sleep(_RETRY_SECONDS)
            while self._service.engine.stats()["state"].startswith(("released", "weights")):  # noqa: ASYNC110
                await asyncio.sleep(_RETRY_SECONDS)


def _resolved(model: str) -> str:
    """One folder has many spellings, and a relative one can mean many folders."""
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model


def _output(custom_id: str | None, response: Json | None, error: Json | None) -> bytes:
    name = f"batch_req_{uuid.uuid4().hex}"
    return encode_line({"id": name, "custom_id": custom_id, "response": response, "error": error})


def _custom_id(line: Line) -> str | None:
    try:
        name = line.parse().get("custom_id")
    except ValueError:
        return None
    return name if isinstance(name, str) else None


def _conclude(records: Records, batch: Json, status: str) -> Json:
    name = batch["id"]
    for kind, count in (("output", "completed"), ("error", "failed")):
        if batch["request_counts"][count]:
            file = records.add_file(f"{name}_{kind}.jsonl", "batch_output", records.results(name, kind == "error"))
            batch[f"{kind}_file_id"] = file["id"]
    records.delete_results(name)
    return records.put("batches", {**batch, "status": status, f"{status}_at": int(time.time())})
