"""The files that --chat-template takes."""

import json
import re

import pytest

from rollout.text.template import read_template

TEMPLATE = "{% for m in messages %}\n{%- generation %}é{{ m.content }}{% endgeneration %}{% break %}{% endfor %}"
AS_JSON = json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE}, indent=1)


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
