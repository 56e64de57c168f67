"""What only a server in a process of its own can show. To save a launch, the last test kills the one they share."""

import json
import signal
from pathlib import Path

import pytest
import serving
from openai_serving import CHAT, SLOW_LINE, connect, ended, has_finished, line, on_a_thread, rows, say, submit
from tiny_tokenizers import byte_level


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("storage")


@pytest.fixture(scope="module")
def launched(saved, folder):
    template = Path(__file__).with_name("qwen_like.jinja")
    options = {"device": "cpu", "served_model_name": "tiny", "file_storage_path": folder, "chat_template": template}
    with serving.launch(saved[0].folder, pytest.MonkeyPatch(), **options) as server:
        yield server


def test_a_server_renders_chats_with_the_template_file(launched):
    tokenizer, tools = byte_level(), [{"type": "function", "function": {"name": "now"}}]
    said = say(tokenizer, '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>', return_token_ids=True)
    with connect(launched.url) as client:
        reply = client.chat.completions.create(model="tiny", messages=CHAT, tools=tools, **said)
    assert tokenizer.decode(reply.prompt_token_ids) == (
        f"<|turn|>system\n<tools>\n{json.dumps(tools[0])}\n</tools></s>\n<|turn|>user\nthe cat</s>\n<|turn|>assistant\n"
    )
    assert reply.choices[0].message.tool_calls[0].function.name == "now"


def test_a_killed_server_loses_no_finished_line_and_repeats_none(launched, saved, folder, monkeypatch):
    lines = [line(str(index), **({} if index % 2 else SLOW_LINE)) for index in range(10)]
    with connect(launched.url) as client:
        batch = submit(client, lines)
        has_finished(client, batch, 5)
        assert launched.stats()["running"] == 5
        with (
            pytest.raises(ValueError, match="another server is using it"),
            on_a_thread(saved[0].folder, storage=folder),
        ):
            pass
        process = launched._backend.children[0].process
        process.send_signal(signal.SIGKILL)
        process.wait()

    for name, path in [("tiny", saved[1].folder), ("other", saved[0].folder)]:
        with on_a_thread(path, storage=folder, name=name, path=path) as (_, client, engine):
            own = ended(client, submit(client, [line("own", model=name, ignore_eos=True)]))  # they run in order
            assert (own.request_counts.completed, engine.stats()["generated_tokens"]) == (1, 3)
            assert client.batches.retrieve(batch.id).status == "in_progress"

    monkeypatch.setattr(serving, "dawdle", lambda logits, rows: logits)
    with on_a_thread(saved[0].folder, storage=folder, path=f"{saved[0].folder}/.") as (_, client, engine):
        batch = ended(client, batch)
        assert [row["custom_id"] for row in rows(client, batch.output_file_id)] == [*map(str, range(10))]
        assert (batch.request_counts.completed, engine.stats()["generated_tokens"]) == (10, 1000)
