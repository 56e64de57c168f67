"""JSON Lines: read as people really save them, and written so that any reader takes them."""

from __future__ import annotations

import json
import math
from collections import Counter
from typing import Any, NamedTuple

_OTHER_FORMATS = {
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"PK\x03\x04": "a ZIP archive or a spreadsheet",
    b"PAR1": "a Parquet file",
}
_DEEPEST = 100  # far enough from Python's recursion limit that whatever is read can be written again
_GLANCE = 1 << 20  # characters that tell a file's layout. Parsing holds up every other thread


class Line(NamedTuple):
    number: int  # as an editor counts, blank lines included
    text: str

    def parse(self) -> dict[str, Any]:
        """The line's object, which `encode_line` can write again. Raises ValueError for anything else."""
        return parse_object(self.text)


def read_lines(data: bytes, name: str) -> list[Line]:
    """The lines that are not blank. Raises only if the file as a whole is something else: a bad line fails alone."""
    kind = next((kind for start, kind in _OTHER_FORMATS.items() if data.startswith(start)), None)
    if kind:
        raise _not_json_lines(name, f"is {kind}")
    encoding = json.detect_encoding(data)
    if not encoding.startswith("utf-8"):
        raise _not_json_lines(name, f"is in {encoding[:6].upper()}")
    lines = []
    # Split as bytes, because str.splitlines also splits at characters that JSON allows in a string.
    for number, raw in enumerate(data.splitlines(), 1):
        try:
            text = raw.decode("utf-8-sig").strip()
        except UnicodeDecodeError as error:
            byte = error.object[error.start]
            raise _not_json_lines(name, f"is not in UTF-8 (line {number} has the byte {byte:#x})") from None
        if text:
            lines.append(Line(number, text))
    if not lines:
        raise ValueError(f"{name} is empty")
    layout = _other_layout(lines)
    if layout:
        raise _not_json_lines(name, layout)
    return lines


def parse_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}") from None
    except RecursionError:
        raise ValueError(f"it is nested more than {_DEEPEST} deep") from None
    if not isinstance(value, dict):
        raise ValueError(f"it must be a JSON object, not {text:.40}")
    _check_strict(value, "", 0)
    return value


def encode_line(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    for separator in "\x85\u2028\u2029":  # JSON allows them raw, but many readers end a line there
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode() + b"\n"


def _not_json_lines(name: str, problem: str) -> ValueError:
    return ValueError(f"{name} {problem}; it must be JSON Lines in UTF-8, with one object on each line")


def _other_layout(lines: list[Line]) -> str | None:
    first = lines[0].text
    if first.startswith("{") and (len(first) > _GLANCE or _first_value_end(first)):
        return None
    text = "\n".join(line.text for line in lines)
    end = _first_value_end(text[:_GLANCE])
    is_unfinished = not end and len(text) > _GLANCE
    if first == "[" or (first.startswith("[") and (end > len(first) or end == len(text) or is_unfinished)):
        return "is a JSON array (jq -c '.[]' converts it)"
    if end > len(first):
        return "has objects that span several lines (jq -c . converts it)"
    if not any(line.text.startswith("{") for line in lines):
        kind = "has no JSON objects" if first.startswith("[") else "looks like CSV or plain text"
        return f"{kind} (it begins {first[:40]!r})"
    return None


def _first_value_end(text: str) -> int:
    """0 if the text does not begin with a JSON value."""
    try:
        return json.JSONDecoder().raw_decode(text)[1]
    except (ValueError, RecursionError):
        return 0


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python would keep the last value, and say nothing."""
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError(f"it has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r:.40} twice")
    return value


def _check_strict(value: Any, key: str, depth: int) -> None:
    """Python reads NaN, infinities and lone surrogates. Echoed, they would spoil a whole file for other readers."""
    if depth > _DEEPEST:
        raise ValueError(f"it is nested more than {_DEEPEST} deep")
    if isinstance(value, dict):
        for name, item in value.items():
            _check_strict(name, name, depth)
            _check_strict(item, name, depth + 1)
    elif isinstance(value, list):
        for item in value:
            if type(item) is not int:  # token ids are many
                _check_strict(item, key, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{key!r:.40} holds {json.dumps(value)}, which JSON lacks; write null or a finite number")
    elif isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{key!r:.40} holds {value[error.start]!r}, which is half of a character") from None
