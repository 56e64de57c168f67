"""Runs batches one after another, on a thread of its own. A line is stored as soon as it has finished."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
import uuid
from contextlib import suppress
from itertools import islice
from pathlib import Path

from rollout.common.jsonl import Line
from rollout.errors import ClosedError
from rollout.server.errors import BusyError, describe
from rollout.server.openai.batch_lines import LineRunner, Result, read_batch
from rollout.server.openai.handler import Json
from rollout.server.openai.schema import BatchRequest
from rollout.server.openai.storage import DiskError, Records, Storage
from rollout.server.service import Service

logger = logging.getLogger("rollout")

RUNNING = "in_progress"
_POLL_SECONDS = 0.1  # how soon a cancellation or a shutdown is noticed
_RETRY_SECONDS = 1.0


class Batches:
    def __init__(self, service: Service, storage: Storage) -> None:
        self._service, self.storage = service, storage
        self._model = {
            "model": service.settings.served_model_name,
            "model_path": _resolved(service.settings.model_path),
        }
        # What is true of a batch, but cannot be stored while the disk is full.
        self._endings: dict[str, Json] = {}
        self._disk_error: str | None = None
        self._engine_error: str | None = None
        self._wakeup, self._closed = threading.Event(), False
        storage.on_open = self._wakeup.set  # the default folder may become ours only later, with batches in it
        self._wakeup.set()
        self._thread = threading.Thread(target=self._work, name="rollout-batches", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """An unfinished batch goes on when a server next opens the folder."""
        self._closed = True
        self._wakeup.set()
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
        self._wakeup.set()
        return batch

    def get(self, name: str) -> Json:
        with self.storage.transaction() as records:
            return self._present(records.get("batches", name))

    def all(self) -> list[Json]:
        """The oldest first."""
        with self.storage.transaction() as records:
            return [*map(self._present, records.all("batches"))]

    def cancel(self, name: str) -> Json:
        """The lines that have finished are kept."""
        self._end(name, "cancelled")
        batch = self.get(name)
        if batch["status"] != "cancelled":
            raise ValueError(f"the batch is {batch['status']}, so it cannot be cancelled")
        return batch

    def _present(self, batch: Json) -> Json:
        """The stored record, with what could not be stored. One that cannot run now says why."""
        if batch["status"] != RUNNING:
            return batch
        ending = self._endings.get(batch["id"])
        if ending:
            unfiled = _errors("storage_error", "its finished lines get their files when the storage can be written")
            earlier = ending["errors"]["data"] if ending["errors"] else []
            return {**batch, **ending, "errors": {**unfiled, "data": [*earlier, *unfiled["data"]]}}
        if not self._is_ours(batch):
            reason = f"it waits for a server of {batch['model_path']}, named {batch['model']}"
            return {**batch, "errors": _errors("model_not_served", reason)}
        if self._engine_error is not None:
            return {**batch, "errors": _errors("engine_error", f"it waits for a new server: {self._engine_error}")}
        if self._disk_error is not None:
            reason = f"it waits, and goes on when there is room: {self._disk_error}"
            return {**batch, "errors": _errors("storage_error", reason)}
        return batch

    def _is_ours(self, batch: Json) -> bool:
        return self._model.items() <= batch.items()

    def _end(self, name: str, status: str, errors: Json | None = None) -> None:
        """It takes effect at once, whether or not it can be stored. A batch that has ended stays as it is."""
        with self.storage.transaction() as records:
            if records.get("batches", name)["status"] == RUNNING:
                self._endings.setdefault(name, _ending(status, errors))
        self._store_endings()
        self._wakeup.set()

    def _store_endings(self) -> None:
        """As far as that is possible now."""
        for name, ending in list(self._endings.items()):
            with suppress(BusyError):
                with self.storage.transaction() as records:
                    batch = records.get("batches", name)
                    if batch["status"] == RUNNING:
                        _conclude(records, batch, ending)
                self._endings.pop(name, None)

    def _lines(self, file: str) -> list[Line]:
        return read_batch(b"".join(self.storage.read(file)), f"the file {file}")

    def _work(self) -> None:
        while True:
            self._wakeup.wait(_RETRY_SECONDS if self._endings or self._disk_error else None)
            self._wakeup.clear()
            if self._closed:
                return
            try:
                self._store_endings()
                for batch in self.all():
                    if batch["status"] == RUNNING and self._engine_error is None:
                        self._attempt(batch)
                self._disk_error = None
            except DiskError as error:
                self._wait_for_disk(error)
            except Exception as error:  # the folder is another server's, or cannot be read
                logger.warning("Batches cannot run: %s", error, exc_info=not isinstance(error, BusyError))

    def _attempt(self, batch: Json) -> None:
        if not self._is_ours(batch):
            logger.warning("%(id)s waits for a server of %(model_path)s, named %(model)s", batch)
            return
        try:
            asyncio.run(self._run(batch))
        except ClosedError as error:
            self._engine_error = str(error)
        except DiskError:
            raise
        except Exception as error:  # it would fail again, and hold up the batches behind it
            self._end(batch["id"], "failed", _errors("server_error", describe(error)[1]["message"]))

    def _wait_for_disk(self, error: DiskError) -> None:
        if self._disk_error is None:
            logger.warning("Batches wait: %s", error)
        self._disk_error = str(error)

    async def _run(self, batch: Json) -> None:
        name, window = batch["id"], self._service.engine.stats()["max_running_requests"]
        if self._closed or self.get(name)["status"] != RUNNING:
            return
        with self.storage.transaction() as records:
            finished = records.finished_lines(name)
        try:
            lines = self._lines(batch["input_file_id"])
        except ValueError as error:  # the release that took the file read it otherwise, or it has just been deleted
            self._end(name, "failed", _errors("invalid_file", str(error)))
            return
        runner = LineRunner(self._service, batch["endpoint"], lines)
        todo = (line for line in lines if line.number not in finished)
        running = set[asyncio.Task[Result]]()
        while True:
            running |= {asyncio.create_task(runner.answer(line)) for line in islice(todo, window - len(running))}
            done: set[asyncio.Task[Result]] = set()
            if running:
                done, running = await asyncio.wait(running, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            results = [task.result() for task in done if not task.exception()]
            if not await self._keep(name, results, is_last=not (done or running)):
                return
            for task in done:
                task.result()

    async def _keep(self, name: str, results: list[Result], is_last: bool) -> bool:
        """Whether the batch goes on. While the disk is full, the results wait here, and no new line starts."""
        while True:
            try:
                goes_on = self._store(name, results, is_last)
                if self._disk_error is not None:
                    self._disk_error = None
                    self._store_endings()
                return goes_on and not self._closed
            except DiskError as error:
                self._wait_for_disk(error)
            if self._closed:
                return False
            await asyncio.sleep(_RETRY_SECONDS)

    def _store(self, name: str, results: list[Result], is_last: bool) -> bool:
        with self.storage.transaction() as records:
            batch = records.get("batches", name)
            if batch["status"] != RUNNING or name in self._endings:
                return False
            for number, failed, data in results:
                records.add_result(name, number, failed, data)
                batch["request_counts"]["failed" if failed else "completed"] += 1
            if is_last:
                _conclude(records, batch, _ending("completed"))
            elif results:
                records.put("batches", batch)
        return not is_last


def _resolved(model: str) -> str:
    """One folder has many spellings, and a relative one can mean many folders."""
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model


def _errors(code: str, message: str) -> Json:
    return {"object": "list", "data": [{"code": code, "message": message}]}


def _ending(status: str, errors: Json | None = None) -> Json:
    return {"status": status, f"{status}_at": int(time.time()), "errors": errors}


def _conclude(records: Records, batch: Json, ending: Json) -> None:
    name = batch["id"]
    for kind, count in (("output", "completed"), ("error", "failed")):
        if batch["request_counts"][count]:
            file = records.add_file(f"{name}_{kind}.jsonl", "batch_output", records.results(name, kind == "error"))
            batch[f"{kind}_file_id"] = file["id"]
    records.delete_results(name)
    records.put("batches", {**batch, **ending})
