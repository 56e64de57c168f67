"""/v1/files and /v1/batches, through the `openai` package."""

import gzip
import json
import os
import time

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai_serving import CHAT, SLOW_LINE, ended, has_finished, line, on_a_thread, rows, submit
from serving import until

from rollout.errors import OutOfMemoryError

CLEAN = [line("a", echo=True), line("b", "one\u2028two\x85", echo=True), line("日本", "日本", echo=True)]


@pytest.fixture
def client(served):
    return served.client


@pytest.fixture
def fresh(saved, tmp_path):
    """A client of a server that has stored nothing."""
    with on_a_thread(saved[0].folder, storage=tmp_path / "storage") as served:
        yield served.client


def texts(client, batch):
    return [
        (row["custom_id"], row["response"]["body"]["choices"][0]["text"]) for row in rows(client, batch.output_file_id)
    ]


@pytest.mark.parametrize("size", [0, 10, (2 << 20) + 1])
def test_a_file_comes_back_until_it_is_deleted(client, size):
    data = os.urandom(size)
    file = client.files.create(file=("é 日.bin", data), purpose="user_data")
    assert (file.filename, file.bytes, file.purpose) == ("é 日.bin", size, "user_data")
    assert client.files.wait_for_processing(file.id) == file
    assert client.files.content(file.id).read() == data
    assert client.files.delete(file.id).deleted
    for call in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError, match=file.id):
            call(file.id)


def test_lists_come_in_pages(fresh):
    client = fresh
    assert list(client.files.list()) == list(client.batches.list()) == []
    other = client.files.create(file=b"x", purpose="user_data").id
    made = [ended(client, submit(client, ["{}"])) for _ in range(3)]
    inputs = [batch.input_file_id for batch in made]
    assert list(client.batches.list(limit=2)) == made[::-1]
    assert [file.id for file in client.files.list(limit=1, purpose="batch")] == inputs[::-1]
    page = client.files.list(limit=2, order="asc")
    assert ([file.id for file in page.data], page.has_more) == ([other, inputs[0]], True)
    assert not client.batches.list(limit=3).has_more
    with pytest.raises(openai.NotFoundError, match="after="):
        client.batches.list(after="nothing")
    with pytest.raises(openai.BadRequestError, match="limit"):
        client.files.list(limit=0)


def test_no_name_or_id_becomes_a_path(fresh, tmp_path):
    client, folder = fresh, tmp_path / "storage"
    (neighbour := tmp_path / "mine.txt").write_text("mine")
    for name in ("../mine.txt", str(neighbour), "storage.sqlite3", "a" * 1000, "x' OR '1'='1"):
        file = client.files.create(file=(name, b"other"), purpose="user_data")
        assert (file.filename, client.files.content(file.id).text) == (name, "other")
        for call in (client.files.content, client.files.delete, client.batches.retrieve, client.batches.cancel):
            with pytest.raises(openai.NotFoundError):
                call(name)
        with pytest.raises(openai.NotFoundError):
            client.batches.create(input_file_id=name, endpoint="/v1/completions", completion_window="24h")
    assert (neighbour.read_text(), {*tmp_path.iterdir()}) == ("mine", {neighbour, folder})
    assert {path.name for path in folder.iterdir()} <= {"storage.sqlite3", "storage.sqlite3-journal"}


def test_options_that_we_lack_are_refused(client):
    expiry = {"anchor": "created_at", "seconds": 3600}
    for message, call in {
        "expires_after": lambda: client.files.create(file=b"{}", purpose="batch", expires_after=expiry),
        "purpose": lambda: client.files.create(file=b"{}", purpose="other"),
        "output_expires_after": lambda: submit(client, CLEAN, output_expires_after=expiry),
        "endpoint": lambda: submit(client, CLEAN, "/v1/responses"),
    }.items():
        with pytest.raises(openai.BadRequestError, match=message):
            call()


def test_a_batch_gives_what_the_route_gives_in_the_order_of_its_lines(client):
    bodies = [{"messages": CHAT, "seed": seed, "max_tokens": 5 - seed % 5, "logprobs": True} for seed in range(70)]
    lines = [json.dumps({"custom_id": str(index), "body": body}) for index, body in enumerate(bodies)]
    batch = ended(client, submit(client, lines, "/v1/chat/completions", metadata={"run": "1"}))
    assert (batch.status, batch.metadata, batch.error_file_id) == ("completed", {"run": "1"}, None)
    assert batch.request_counts.model_dump() == {"total": 70, "completed": 70, "failed": 0}
    assert client.files.retrieve(batch.output_file_id).purpose == "batch_output"
    results = rows(client, batch.output_file_id)
    assert [(row["custom_id"], row["error"]) for row in results] == [(str(index), None) for index in range(70)]
    for body, row in list(zip(bodies, results, strict=True))[::23]:
        reply = ChatCompletion.model_validate(row["response"]["body"], strict=True)
        assert reply.choices[0].message == client.chat.completions.create(model="tiny", **body).choices[0].message
    with pytest.raises(openai.BadRequestError, match="completed, so it cannot be cancelled"):
        client.batches.cancel(batch.id)


def test_files_as_people_save_them_read_like_a_clean_one(client):
    expected = texts(client, ended(client, submit(client, CLEAN)))
    assert [name for name, _ in expected] == ["a", "b", "日本"]
    assert expected[1][1].startswith("one\u2028two\x85")
    for text in ("\ufeff" + "\n".join(CLEAN), "\r\n".join([*CLEAN, ""]), "\n \n".join(["", *CLEAN, ""])):
        batch = ended(client, submit(client, text.encode()))
        assert (texts(client, batch), batch.request_counts.total) == (expected, 3)


def test_a_bad_line_fails_alone_with_its_number(client):
    bad = {
        "not valid JSON": '{"custom_id": "cut',
        "must be a JSON object": "[1]",
        "needs a custom_id": '{"custom_id": 3, "body": {}}',
        "needs a body": '{"custom_id": "bare"}',
        "already used in line 1": line("first"),
        "the batch's endpoint": line("url").replace("/v1/", "/v1/chat/"),
        "ask for a stream": line("stream", stream=True),
        "prompt": line("prompt", None),
        "is not served here": line("model", model="other"),
        "suffix is not supported": line("suffix", suffix="x"),
        "exceed the context": line("long", max_tokens=999),
        "no valid distribution": line("none", regex="a", custom_logit_processor="dictate", custom_params={"ids": []}),
        "NaN": line("nan", temperature=float("nan")),
        "Infinity": line("huge", top_p=0.5).replace("0.5", "1e999"),
        "'custom_id' holds": line("HALF").replace("HALF", "\\ud800"),
        "'prompt' holds": line("half", "HALF").replace("HALF", "\\udc00"),
        "seed beside its body": '{"custom_id": "beside", "seed": 1, "body": {"prompt": "a"}}',
        "nested": '{"a": ' + "[" * 100_000,
    }
    batch = ended(client, submit(client, [line("first"), "", *bad.values(), line("last")]))
    assert batch.request_counts.model_dump() == {"total": len(bad) + 2, "completed": 2, "failed": len(bad)}
    for row, name in zip(rows(client, batch.output_file_id), ["first", "last"], strict=True):
        assert row["custom_id"] == name
        Completion.model_validate(row["response"]["body"], strict=True)
    for number, (cause, row) in enumerate(zip(bad, rows(client, batch.error_file_id), strict=True), 3):
        assert (row["response"], row["error"]["line"]) == (None, number)
        assert row["error"]["message"].startswith(f"line {number}: ")
        assert cause in row["error"]["message"]


def test_another_format_or_encoding_is_named(fresh):
    client, text = fresh, "\n".join(CLEAN)
    for message, data in {
        "UTF-16": text.encode("utf-16"),
        "not in UTF-8": line("é").encode("cp1252"),
        "gzip": gzip.compress(text.encode()),
        "JSON array": json.dumps([*map(json.loads, CLEAN)], indent=1).encode(),
        "CSV": b"custom_id,prompt\na,the cat\n",
        "empty": b"\n",
    }.items():
        with pytest.raises(openai.BadRequestError, match=message):
            client.files.create(file=data, purpose="batch")
        file = client.files.create(file=data, purpose="user_data")
        with pytest.raises(openai.BadRequestError, match=message):
            client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    assert list(client.files.list(purpose="batch")) == list(client.batches.list()) == []


def test_a_cancelled_batch_keeps_its_finished_lines_and_frees_the_rest(client, served):
    batch = submit(client, [line("quick"), line("slow", **SLOW_LINE)])
    queued, last = submit(client, CLEAN), submit(client, CLEAN)
    has_finished(client, batch, 1)
    with pytest.raises(openai.BadRequestError, match="cancel that first"):
        client.files.delete(batch.input_file_id)
    assert client.batches.cancel(queued.id).output_file_id is None
    cancelled = client.batches.cancel(batch.id)
    assert (cancelled.status, [name for name, _ in texts(client, cancelled)]) == ("cancelled", ["quick"])
    client.files.delete(batch.input_file_id)
    assert ended(client, last).request_counts.completed == 3
    until(lambda: not served.engine.stats()["running"], 3)
    assert client.batches.cancel(batch.id) == client.batches.retrieve(batch.id) == cancelled


@pytest.mark.parametrize("upset", ["abort", "pause", "release", "discard", "memory"])
def test_a_batch_outlasts_what_a_trainer_does(client, served, saved, monkeypatch, upset):
    engine = served.engine
    engine.pause_generation("retract")  # so that the line cannot finish before it is upset
    batch = submit(client, [line("a", ignore_eos=True, max_tokens=10)])
    until(lambda: engine.stats()["waiting"])

    async def out_of_memory(*args, **options):
        raise OutOfMemoryError("the trainer has it")

    with monkeypatch.context() as patch:
        if upset == "memory":
            patch.setattr(engine, "async_generate", out_of_memory)
        if upset in ("abort", "memory"):
            engine.abort_request(abort_all=True)
        else:
            engine.pause_generation("abort")
        if upset in ("release", "discard"):
            engine.release_memory_occupation(keep_weights=upset == "release")
            engine.continue_generation()
        time.sleep(0.1)
        assert client.batches.retrieve(batch.id).status == "in_progress"
    engine.resume_memory_occupation()
    if upset == "discard":
        engine.update_weights_from_disk(saved[0].folder)
    engine.continue_generation()
    expected = engine.generate("the cat", {"seed": 0, "max_new_tokens": 10, "ignore_eos": True})["text"]
    assert texts(client, ended(client, batch)) == [("a", expected)]
