"""Requests that are too long or too large, replies that span an update, and batches whose storage fails."""

import threading
from contextlib import contextmanager
from urllib.request import urlopen

import openai
import pytest
from openai_serving import CHAT, SLOW_LINE, connect, ended, has_finished, line, rows, submit
from serving import until
from tiny_tokenizers import BOS

from rollout.server.openai import batch_lines
from rollout.server.openai.storage import Records, Storage

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def saying(text):
    return {"messages": [{"role": "user", "content": text}]}


@pytest.mark.parametrize(
    ("fields", "excess"),
    [
        (saying("x" * 600), "your messages resulted in 617 tokens"),
        (
            {**saying("x" * 483), "max_tokens": 13},
            "you requested 513 tokens (500 in the messages, 13 in the completion)",
        ),
        ({**saying("x" * 495), "stream": True}, "your messages resulted in 512 tokens"),
        (saying("x" * 100_000), "your request needs more"),
        ({"messages": [], "extra_body": {"input_ids": [5] * 513}}, "your messages resulted in 513 tokens"),
        ({"prompt": ["a", "x" * 600]}, "your messages resulted in 601 tokens"),
    ],
    ids=range(6),
)
def test_a_request_that_is_too_long_says_so_as_openai_does(served, fields, excess):
    route = served.client.completions if "prompt" in fields else served.client.chat.completions
    with pytest.raises(openai.BadRequestError) as caught:
        route.create(model="tiny", **fields)
    assert caught.value.code == "context_length_exceeded"
    assert caught.value.body["message"].startswith(
        f"This model's maximum context length is 512 tokens. However, {excess}."
    )


def test_a_line_that_is_too_long_has_the_code_too(served):
    batch = ended(served.client, submit(served.client, [line("a", "x" * 600)]))
    assert rows(served.client, batch.error_file_id)[0]["error"]["code"] == "context_length_exceeded"


def test_a_completion_may_go_without_the_tokenizers_bos(served):
    for special in (True, False):
        extra = {"add_special_tokens": special, "return_token_ids": True}
        [choice] = served.client.completions.create(model="tiny", prompt="a", max_tokens=0, extra_body=extra).choices
        assert (BOS in choice.prompt_token_ids) == special


def test_a_reply_that_spans_an_update_gives_its_versions(served, saved):
    client, engine = served.client, served.engine
    slow = {**SLOW_LINE, "custom_params": {"seconds": 0.02}, "max_tokens": 60}  # for each of three requests
    found = []

    def whole():
        found.append(
            client.chat.completions.create(model="tiny", messages=CHAT, extra_body=slow).choices[0].model_dump()
        )

    engine.pause_generation("in_place")  # so that all start together
    (thread := threading.Thread(target=whole)).start()
    batch = submit(client, [line("a", **slow)])
    with connect(served.url, strict=False) as lax:
        events = lax.completions.create(model="tiny", prompt="a", stream=True, extra_body=slow)
        until(lambda: engine.stats()["waiting"] == 3)
        engine.continue_generation()
        next(events)
        engine.pause_generation("in_place")
        engine.update_weights_from_disk(saved[1].folder, weight_version=1)
        engine.continue_generation()
        found.append([*events][-1].choices[0].model_dump())
    thread.join()
    found.append(rows(client, ended(client, batch).output_file_id)[0]["response"]["body"]["choices"][0])
    assert len(found) == 3
    for choice in found:
        first, second = choice["weight_versions"]
        assert (first["version"], first["start"], second["version"], second["end"]) == ("0", 0, "1", 60)
        assert first["end"] == second["start"]


def test_health_answers_while_a_chat_is_rendered(served, monkeypatch):
    entered, answered, tokenize = threading.Event(), threading.Event(), served.engine.tokenize

    def slowly(*args, **options):
        entered.set()
        answered.wait(20)
        return tokenize(*args, **options)

    monkeypatch.setattr(served.engine, "tokenize", slowly)
    call = {"model": "tiny", "messages": [{**CHAT[0], "name": "x" * 100_000}], "max_tokens": 1}
    thread = threading.Thread(target=served.client.chat.completions.create, kwargs=call)
    thread.start()
    try:
        assert entered.wait(20)
        with urlopen(f"{served.url}/health", timeout=10) as answer:
            assert answer.status == 200
    finally:
        answered.set()
        thread.join()


def test_a_batch_has_limits(served, monkeypatch):
    monkeypatch.setattr(batch_lines, "MAX_LINE_BYTES", 1000)
    for message, call in {
        "more than 1000000 lines": lambda: submit(served.client, b"{}\n" * 1_000_001),
        "line 2 of in.jsonl is over the limit": lambda: submit(served.client, [line("a"), line("b", "x" * 1000)]),
        "metadata": lambda: submit(served.client, [line("a")], metadata={"a": "x" * 5000}),
    }.items():
        with pytest.raises(openai.BadRequestError, match=message):
            call()


@contextmanager
def full_disk(monkeypatch):
    """SQLite itself then refuses any page that the database does not have yet."""
    transaction = Storage.transaction

    def capped(pages):
        @contextmanager
        def limited(self, create=False):
            with transaction(self, create) as records:
                records._run(f"PRAGMA max_page_count = {pages}")
                yield records

        return limited

    monkeypatch.setattr(Storage, "transaction", capped(1))
    yield
    monkeypatch.setattr(Storage, "transaction", capped(1 << 30))


def large(name, **body):
    """Its result takes pages of its own."""
    return line(name, "x" * 400, echo=True, logprobs=3, **body)


def test_on_a_full_disk_a_batch_says_that_it_waits_and_then_goes_on(served, monkeypatch):
    client, engine = served.client, served.engine
    engine.pause_generation("retract")
    batch, before = submit(client, [large("a"), large("b")]), engine.stats()["generated_tokens"]
    with full_disk(monkeypatch):
        engine.continue_generation()
        [error] = until(lambda: client.batches.retrieve(batch.id).errors).data
        assert (error.code, client.batches.list().data[0].status) == ("storage_error", "in_progress")
        assert "goes on when there is room" in error.message
        assert "disk is full" in error.message
    batch = ended(client, batch)
    assert (batch.status, batch.errors) == ("completed", None)
    results = [row["response"]["body"] for row in rows(client, batch.output_file_id)]
    assert engine.stats()["generated_tokens"] - before == sum(body["usage"]["completion_tokens"] for body in results)
    assert len(results) == 2


def test_on_a_full_disk_a_batch_can_be_cancelled_and_keeps_its_lines(served, monkeypatch):
    client = served.client
    batch = submit(client, [large("a"), line("slow", **SLOW_LINE)])
    has_finished(client, batch, 1)
    with full_disk(monkeypatch):
        cancelled = client.batches.cancel(batch.id)
        assert (cancelled.status, cancelled.errors.data[0].code) == ("cancelled", "storage_error")
        assert client.batches.retrieve(batch.id) == cancelled
        until(lambda: not served.engine.stats()["running"], 5)
    output = until(lambda: client.batches.retrieve(batch.id).output_file_id)
    assert [row["custom_id"] for row in rows(client, output)] == ["a"]
    assert (client.batches.retrieve(batch.id).status, client.batches.retrieve(batch.id).errors) == ("cancelled", None)


def test_any_other_failure_of_the_worker_fails_the_batch_alone(served, monkeypatch):
    def fail(*args):
        raise MemoryError("none is left")

    with monkeypatch.context() as patch:
        patch.setattr(Records, "add_result", fail)
        batch = ended(served.client, submit(served.client, [line("a")]))
    assert (batch.status, batch.errors.data[0].message) == ("failed", "MemoryError: none is left")
    assert ended(served.client, submit(served.client, [line("a")])).status == "completed"


def test_a_new_database_is_private_in_a_folder_that_is_not(tmp_path):
    tmp_path.chmod(0o755)
    Storage(str(tmp_path)).close()
    assert (tmp_path / "storage.sqlite3").stat().st_mode & 0o777 == 0o600
