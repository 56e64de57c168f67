"""The folder that keeps files and batches."""

import sqlite3
from contextlib import closing
from pathlib import Path

import openai
import pytest
from openai_serving import ended, on_a_thread, rows

from rollout.server.errors import BusyError
from rollout.server.openai.storage import FORMAT, Storage

DATABASE = "storage.sqlite3"


def run_sql(folder, script):
    folder.mkdir(exist_ok=True)
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        database.executescript(script)


def restore(folder, extra=""):
    run_sql(folder, Path(__file__).with_name("storage_format_1.sql").read_text() + extra)


def store(storage, data=b"x"):
    with storage.transaction(create=True) as records:
        return records.add_file("a", "user_data", [data])["id"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_folder_of_format_1_opens_whole_and_its_batch_goes_on(saved, tmp_path):
    restore(tmp_path)
    with on_a_thread(saved[0].folder, storage=tmp_path) as (_, client, engine):
        unfinished, completed = client.batches.list()
        notes, first_input, output, errors, second_input, *_ = client.files.list(order="asc")
        assert (notes.filename, client.files.content(notes.id).text) == ("notes.txt", "日本\n")
        assert (completed.status, completed.metadata) == ("completed", {"run": "1"})
        assert completed.request_counts.model_dump() == {"total": 2, "completed": 1, "failed": 1}
        assert [completed.input_file_id, completed.output_file_id, completed.error_file_id] == [
            first_input.id,
            output.id,
            errors.id,
        ]
        assert [row["custom_id"] for row in rows(client, first_input.id)] == ["good", "bad"]
        assert [row["response"]["body"]["choices"][0]["text"] for row in rows(client, output.id)] == [" sat"]
        assert [row["error"]["line"] for row in rows(client, errors.id)] == [2]

        unfinished = ended(client, unfinished)
        assert (unfinished.status, unfinished.input_file_id) == ("completed", second_input.id)
        kept, new = rows(client, unfinished.output_file_id)
        assert (kept["custom_id"], kept["response"]["body"]["choices"][0]["text"]) == ("finished", " sat")
        assert new["custom_id"] == "waiting"
        assert engine.stats()["generated_tokens"] == new["response"]["body"]["usage"]["completion_tokens"]


def test_a_batch_whose_input_no_longer_reads_fails_and_keeps_its_lines(saved, tmp_path):
    restore(tmp_path, "UPDATE chunks SET data = zeroblob(length(data)) WHERE instr(data, CAST('waiting' AS BLOB));")
    with on_a_thread(saved[0].folder, storage=tmp_path) as (_, client, _):
        batch = ended(client, client.batches.list().data[0])
        assert (batch.status, batch.errors.data[0].code) == ("failed", "invalid_file")
        assert [row["custom_id"] for row in rows(client, batch.output_file_id)] == ["finished"]


def test_the_default_folder_is_taken_up_when_its_owner_has_gone(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    restore(tmp_path / "rollout_storage")
    with closing(Storage("rollout_storage")) as owner, on_a_thread(saved[0].folder, storage=None) as (_, client, _):
        with pytest.raises(openai.InternalServerError, match="another server is using it"):
            client.files.list()
        owner.close()
        assert ended(client, client.batches.list().data[0]).status == "completed"


def test_nothing_is_created_until_something_is_stored(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with on_a_thread(saved[0].folder, storage=None) as (_, client, _):
        assert list(client.files.list()) == list(client.batches.list()) == []
        with pytest.raises(openai.BadRequestError):
            client.files.create(file=b"a,b", purpose="batch")
        with pytest.raises(openai.NotFoundError):
            client.batches.create(input_file_id="none", endpoint="/v1/completions", completion_window="24h")
        assert list(tmp_path.iterdir()) == []
        client.files.create(file=b"x", purpose="user_data")
    assert (tmp_path / "rollout_storage" / DATABASE).is_file()


def test_a_named_folder_is_made_at_once_and_only_a_temporary_one_is_removed(tmp_path):
    spare = str(tmp_path / "spare")
    with closing(Storage(str(named := tmp_path / "a" / "b"), spare)), closing(Storage(None, spare)) as temporary:
        assert (named.stat().st_mode & 0o777, temporary.folder.exists()) == (0o700, False)
        store(temporary)
        assert temporary.folder.exists()
    assert (named.exists(), temporary.folder.exists()) == (True, False)


def overwrite(folder, start, end):
    data = bytearray((folder / DATABASE).read_bytes())
    data[start:end] = b"" if end is None else b"\xff" * (end - start)
    (folder / DATABASE).write_bytes(data)


def replace_with_other(folder, version):
    (folder / DATABASE).unlink()
    run_sql(folder, f"CREATE TABLE mine (a); PRAGMA user_version = {version}")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: run_sql(folder, f"PRAGMA user_version = {FORMAT + 1}"), "upgrade rollout"),
        (lambda folder: overwrite(folder, 0, 16), "is damaged"),
        (lambda folder: overwrite(folder, 8192, 12288), "is damaged"),
        (lambda folder: overwrite(folder, 20000, None), "is damaged"),
        (lambda folder: replace_with_other(folder, 0), "another program's"),
        (lambda folder: replace_with_other(folder, FORMAT), "another program's"),
    ],
    ids=["newer", "header", "page", "cut", "foreign", "foreign-with-version"],
)
def test_a_database_that_we_cannot_use_is_refused_and_left_untouched(tmp_path, spoil, message):
    with closing(Storage(str(tmp_path))) as storage:
        store(storage)
    spoil(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"{tmp_path} cannot be opened: .*{message}"):
        Storage(str(tmp_path))
    assert contents(tmp_path) == before


def test_a_folder_has_one_owner_even_before_it_writes(tmp_path):
    restore(tmp_path)
    before = contents(tmp_path)
    with closing(Storage(str(tmp_path))), pytest.raises(ValueError, match="another server is using it"):
        Storage(str(tmp_path))
    assert contents(tmp_path) == before


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="--file-storage-path"):
        Storage(str(tmp_path / "file"))


def test_a_full_disk_stores_nothing_and_a_deletion_gives_room_back(tmp_path):
    with closing(Storage(str(tmp_path))) as storage:
        kept = store(storage, bytes(1 << 20))
        storage._database.execute("PRAGMA max_page_count = 600")
        with pytest.raises(BusyError, match="full"):
            store(storage, bytes(3 << 20))
        with storage.transaction() as records:
            assert [file["id"] for file in records.all("files")] == [kept]
            records.delete_file(kept)
        assert (tmp_path / DATABASE).stat().st_size < 1 << 17
