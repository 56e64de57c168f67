"""--chat-template"""

import json
import re
from pathlib import Path

import pytest
import serving
from openai_serving import CHAT, connect, say
from tiny_tokenizers import byte_level

from rollout.text.template import read_template

QWEN_LIKE = Path(__file__).with_name("qwen_like.jinja")
TEMPLATE = "{% for m in messages %}\n{%- generation %}é{{ m.content }}{% endgeneration %}{% break %}{% endfor %}"
AS_JSON = json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE}, indent=1)


def test_a_server_renders_chats_with_the_file(saved, monkeypatch):
    tokenizer, tools = byte_level(), [{"type": "function", "function": {"name": "now"}}]
    said = say(tokenizer, '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>', return_token_ids=True)
    with (
        serving.launch(saved[0].folder, monkeypatch, device="cpu", chat_template=QWEN_LIKE) as server,
        connect(server.url) as client,
    ):
        reply = client.chat.completions.create(model=saved[0].folder, messages=CHAT, tools=tools, **said)
    assert tokenizer.decode(reply.prompt_token_ids) == (
        f"<|turn|>system\n<tools>\n{json.dumps(tools[0])}\n</tools></s>\n<|turn|>user\nthe cat</s>\n<|turn|>assistant\n"
    )
    assert reply.choices[0].message.tool_calls[0].function.name == "now"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jinja", TEMPLATE),
        ("windows.txt", "\ufeff" + TEMPLATE.replace("\n", "\r\n")),
        ("tokenizer_config.json", AS_JSON),
        ("json_by_another_name", AS_JSON),
    ],
    ids=range(4),
)
def test_jinja_and_json_files_are_read(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_template(str(tmp_path / name)) == TEMPLATE


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("chatml", None, "No such file"),
        (".", None, "directory"),
        ("empty.jinja", b"", "no Jinja template"),
        ("README.md", b"How messages are rendered", "no Jinja template"),
        ("open.jinja", b"{{ messages }}\n{% if %}", "line 2"),
        ("wide.jinja", TEMPLATE.encode("utf-16"), "utf-8"),
        ("cut.json", b'{"chat_template": "{{ messages', "Unterminated string"),
        ("roles.json", b'{"name": "chatml", "messages": []}', "chat_template"),
        ("list.json", b"[]", "chat_template"),
        ("several.json", b'{"chat_template": [{"name": "default", "template": ""}]}', "a list of templates"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, data, message):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{re.escape(str(tmp_path))}.* cannot be used: .*{message}"):
        read_template(str(tmp_path / name))
