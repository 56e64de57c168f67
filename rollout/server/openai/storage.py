"""Files and batches, in one SQLite database: every change is whole or absent, and no name ever becomes a path."""

from __future__ import annotations

import json
import shutil
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from rollout.server.errors import BusyError, NotFoundError

Json = dict[str, Any]
Table = Literal["files", "batches"]

FORMAT = 1  # kept as the database's user_version. A later one must migrate this
_SCHEMA = f"""
BEGIN;
CREATE TABLE files (seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, record TEXT NOT NULL);
CREATE TABLE chunks (file TEXT NOT NULL, place INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (file, place));
CREATE TABLE batches (seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, record TEXT NOT NULL);
CREATE TABLE results (
    batch TEXT NOT NULL, line INTEGER NOT NULL, failed INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (batch, line)
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_DEFAULT_FOLDER, _DATABASE = "rollout_storage", "storage.sqlite3"
_CHUNK_BYTES = 1 << 20


class DiskError(BusyError):
    """The disk is full, or cannot be written for another reason that may pass."""


class Storage:
    """One server owns a folder at a time. A folder that nobody named is made only when something is stored."""

    def __init__(self, folder: str | None, temporary: str | None = None) -> None:
        """`temporary` takes the default folder's place, and is removed at the end."""
        self.folder = Path(folder or temporary or _DEFAULT_FOLDER).expanduser().absolute()
        self._temporary = bool(temporary and not folder)
        self.on_open: Callable[[], None] = lambda: None
        self._lock = threading.RLock()
        self._database: sqlite3.Connection | None = None
        if folder is not None:
            try:
                self._open()
            except BusyError as error:
                raise ValueError(str(error)) from None

    def close(self) -> None:
        with self._lock:
            if self._database is not None:
                self._database.close()
                if self._temporary:
                    shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def transaction(self, create: bool = False) -> Iterator[Records]:
        with self._lock:
            if self._database is None and not create and not (self.folder / _DATABASE).exists():
                with closing(sqlite3.connect(":memory:")) as empty:
                    empty.executescript(_SCHEMA)
                    yield Records(empty)
                return
            try:
                with self._database or self._open() as database:
                    yield Records(database)
            except sqlite3.DatabaseError as error:
                kind = DiskError if isinstance(error, sqlite3.OperationalError) else BusyError  # the other is damage
                raise kind(f"the storage folder {self.folder} cannot be used: {error}") from error

    def read(self, file: str) -> Iterator[bytes]:
        """Chunk by chunk, so that a slow download holds nobody up."""
        with self.transaction() as records:
            left, place = records.get("files", file)["bytes"], 0
        while left:
            with self.transaction() as records:
                chunk = records.chunk(file, place)
            left, place = left - len(chunk), place + 1
            yield chunk

    def _open(self) -> sqlite3.Connection:
        database = None
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):  # it holds prompts and results, and the folder may be open to others
                (self.folder / _DATABASE).touch(0o600, exist_ok=False)
            database = sqlite3.connect(self.folder / _DATABASE, timeout=0, check_same_thread=False)
            # The lock is kept from here on, and goes with the process however that ends.
            database.executescript("PRAGMA locking_mode = EXCLUSIVE")
            if _is_new(database):
                database.executescript(f"PRAGMA auto_vacuum = FULL; {_SCHEMA}")
            database.executescript("BEGIN EXCLUSIVE; END")
        except (OSError, sqlite3.Error) as error:
            if database is not None:
                database.close()
            cause: object = error
            if isinstance(error, sqlite3.OperationalError) and "locked" in str(error):
                cause = "another server is using it"
            elif type(error) is sqlite3.DatabaseError:
                cause = f"its {_DATABASE} is damaged ({error})"
            raise BusyError(
                f"the storage folder {self.folder} cannot be opened: {cause}. See --file-storage-path"
            ) from None
        self._database = database
        self.on_open()
        return database


def _is_new(database: sqlite3.Connection) -> bool:
    """Raises for a database that this release must not write to. It only reads, so such a one stays as it is."""
    [version] = database.execute("PRAGMA user_version").fetchone()
    if version > FORMAT:
        raise OSError(f"it has format {version}, and this release reads up to {FORMAT}; upgrade rollout")
    tables = {name for [name] in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    if not version and not tables:
        return True
    if version != FORMAT or not tables >= {"files", "chunks", "batches", "results"}:
        raise OSError(f"its {_DATABASE} is another program's")
    verdict = database.execute("PRAGMA quick_check(1)").fetchone()[0]
    if verdict != "ok":
        raise OSError(f"its {_DATABASE} is damaged ({verdict.splitlines()[-1]})")
    return False


class Records:
    """The tables, inside one transaction. A record is the object that the API shows."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute

    def get(self, table: Table, name: str) -> Json:
        row = self._run(f"SELECT record FROM {table} WHERE id = ?", [name]).fetchone()
        if row is None:
            raise NotFoundError(f"there is no {'file' if table == 'files' else 'batch'} with the id {name!r:.80}")
        record: Json = json.loads(row[0])
        return record

    def all(self, table: Table) -> list[Json]:
        """The oldest first."""
        return [json.loads(record) for [record] in self._run(f"SELECT record FROM {table} ORDER BY seq")]

    def put(self, table: Table, record: Json) -> Json:
        upsert = (
            f"INSERT INTO {table} (id, record) VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET record = excluded.record"
        )
        self._run(upsert, [record["id"], json.dumps(record)])
        return record

    def add_file(self, filename: str, purpose: str, parts: Iterable[bytes]) -> Json:
        name, size = f"file-{uuid.uuid4().hex}", 0
        for place, chunk in enumerate(_chunked(parts)):
            self._run("INSERT INTO chunks VALUES (?, ?, ?)", [name, place, chunk])
            size += len(chunk)
        facts = {"bytes": size, "created_at": int(time.time()), "filename": filename, "purpose": purpose}
        return self.put("files", {"id": name, "object": "file", **facts, "status": "processed"})

    def chunk(self, file: str, place: int) -> bytes:
        row = self._run("SELECT data FROM chunks WHERE file = ? AND place = ?", [file, place]).fetchone()
        if row is None:
            raise NotFoundError("the file was deleted while it was being read")
        return bytes(row[0])

    def delete_file(self, name: str) -> None:
        self._run("DELETE FROM chunks WHERE file = ?", [name])
        self._run("DELETE FROM files WHERE id = ?", [name])

    def add_result(self, batch: str, line: int, failed: bool, data: bytes) -> None:
        self._run("INSERT INTO results VALUES (?, ?, ?, ?)", [batch, line, failed, data])

    def finished_lines(self, batch: str) -> set[int]:
        return {line for [line] in self._run("SELECT line FROM results WHERE batch = ?", [batch])}

    def results(self, batch: str, failed: bool) -> Iterator[bytes]:
        query = "SELECT data FROM results WHERE batch = ? AND failed = ? ORDER BY line"
        return (data for [data] in self._run(query, [batch, failed]))

    def delete_results(self, batch: str) -> None:
        self._run("DELETE FROM results WHERE batch = ?", [batch])


def _chunked(parts: Iterable[bytes]) -> Iterator[bytes]:
    pending = bytearray()
    for part in parts:
        pending += part
        while len(pending) >= _CHUNK_BYTES:
            yield bytes(pending[:_CHUNK_BYTES])
            del pending[:_CHUNK_BYTES]
    if pending:
        yield bytes(pending)
