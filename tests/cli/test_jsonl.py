import codecs
import gzip
import json

import pytest

from rollout.common.jsonl import Line, encode_line, read_lines

OBJECTS = [{"prompt": "café\u2028au\x85lait 🙂", "id": 1}, {"prompt": [1, 2], "meta": {"tags": [{"a": None}]}}]
LINES = [json.dumps(value, ensure_ascii=False) for value in OBJECTS]
CLEAN = "\n".join(LINES) + "\n"


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        (CLEAN, [1, 2]),
        ("\ufeff" + CLEAN, [1, 2]),
        ("".join(f"\ufeff{line}\n" for line in LINES), [1, 2]),  # two files, concatenated
        (CLEAN.replace("\n", "\r\n"), [1, 2]),
        (CLEAN.replace("\n", "\r"), [1, 2]),
        (CLEAN[:-1], [1, 2]),
        ("\n" + CLEAN.replace("\n", " \n\t\n"), [2, 4]),
    ],
)
def test_files_as_people_save_them_read_like_a_clean_one(text, numbers):
    lines = read_lines(text.encode(), "in.jsonl")
    assert [line.parse() for line in lines] == OBJECTS
    assert [line.number for line in lines] == numbers


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *((CLEAN.encode(encoding), "UTF-16") for encoding in ("utf-16", "utf-16-le", "utf-16-be")),
        (CLEAN.encode("utf-32"), "UTF-32"),
        ('{"a": 1}\n{"a": "café"}'.encode("latin-1"), r"not in UTF-8 \(line 2 has the byte 0xe9"),
        (gzip.compress(CLEAN.encode()), "gzip"),
        (b"PAR1\x15\x04", "Parquet"),
        (json.dumps(OBJECTS).encode(), "JSON array"),
        (json.dumps(OBJECTS, indent=2).encode(), "JSON array"),
        ("[{},\n{}]".format(*LINES).encode(), "JSON array"),
        ("[\n{},\n{},\n]".format(*LINES).encode(), "JSON array"),
        (json.dumps(OBJECTS[0], indent=2).encode(), "span several lines"),
        ("\n".join(json.dumps(value, indent=0) for value in OBJECTS).encode(), "span several lines"),
        (b"id,prompt\n1,Hello\n", "CSV"),
        (b'"id","prompt"\n1,"Hello"\n', "CSV"),
        (b"[1, 2]\n[3]\n", "no JSON objects"),
        (b"", "empty"),
        (codecs.BOM_UTF8 + b"\r\n", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_or_encoding_is_named(data, message):
    with pytest.raises(ValueError, match=f"^in.jsonl .*{message}"):
        read_lines(data, "in.jsonl")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ('{"prompt": "cut', "not valid JSON: Unterminated string starting at column 12"),
        ("[1, 2]", "must be a JSON object"),
        ("null", "must be a JSON object"),
        ('{"gold": NaN}', "'gold' holds NaN"),
        ('{"a": {"b": [-Infinity]}}', "'b' holds -Infinity"),
        ('{"a": 1e999}', "'a' holds Infinity"),
        (r'{"a": "cut \ud83d"}', "half of a character"),
        (r'{"\ud83d": 1}', "half of a character"),
        ('{"a": 1, "b": 2, "b": 3}', "key 'b' twice"),
        pytest.param('{"a": ' + "[" * 200 + "]" * 200 + "}", "nested", id="deep"),
        pytest.param('{"a": ' + "[" * 200_000, "nested", id="deeper than Python goes"),
    ],
)
def test_a_bad_line_fails_alone_even_if_it_is_the_first(text, message):
    bad, *good = read_lines(f"{text}\n{CLEAN}".encode(), "in.jsonl")
    with pytest.raises(ValueError, match=message) as caught:
        bad.parse()
    assert Line(1, encode_line({"error": str(caught.value)}).decode()).parse()
    assert [line.parse() for line in good] == OBJECTS


def test_a_written_line_is_one_line_to_any_reader():
    [line] = encode_line(OBJECTS[0]).decode().splitlines()
    assert json.loads(line) == OBJECTS[0]
    assert "café" in line


@pytest.mark.parametrize("separator", [b",", b",\n"])
def test_a_large_array_is_told_by_its_beginning(separator):
    with pytest.raises(ValueError, match="is a JSON array"):
        read_lines(b"[" + separator.join([b'{"prompt": "a"}'] * 100_000) + b"]", "big")
