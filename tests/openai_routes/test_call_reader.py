"""Text is split into content and calls in the same way, however it is cut into pieces."""

import random

import pytest

from rollout.server.openai.parsing.dialect import CALL_FORMATS, THINK
from rollout.server.openai.parsing.reply import ParseOptions, TagParser

HERMES = ParseOptions(THINK, CALL_FORMATS["hermes"])
OPEN, CLOSE = "<tool_call>", "</tool_call>"
CALL, F = f'{OPEN}\n{{"name": "f", "arguments": {{"a": 1}}}}\n{CLOSE}', ("f", '{"a": 1}')
MALFORMED = [
    "",
    "f()",
    "[]",
    '{"name": 3}',
    '{"arguments": {}}',
    '{"name": "f", "arguments": {}} x',
    '{"name": "f", "arguments": [1]}',
    '{"name": "f", "arguments": "x"}',
    '{"name": "f", "arguments": {"a": NaN}}',
    '{"name": "f", "arguments": {"a": 1e999}}',
    '{"name": "f", "arguments": {"a": "\\ud800"}}',
    '{"name": "f',
    '{"name": "f", "arguments": {}, "parameters": {"a": 1}}',
    '{"name": "f", "args": {}}',
]
CASES = [
    (" a < b <tool> \n", " a < b <tool> \n", []),
    ("a <tool_cal", "a <tool_cal", []),
    (f"\n{CALL}\n\n{CALL}\n", "", [F, F]),
    (f"a \n{CALL}\nb {CALL} c ", "a\nb c ", [F, F]),
    (f"<{CALL}{CLOSE}", f"<{CLOSE}", [F]),
    (f"{OPEN} {CALL}", OPEN, [F]),
    (f"{OPEN}x{CLOSE}\n{CALL}", f"{OPEN}x{CLOSE}", [F]),
    (f'{OPEN}{{"name": "f{CLOSE}{CALL}', f'{OPEN}{{"name": "f{CLOSE}', [F]),
    (CALL.removesuffix(CLOSE), "", [F]),
    (CALL[:-3], CALL[:-3], []),
    (CALL[:30], CALL[:30], []),
    (
        f'{OPEN}{{"name": "f", "arguments": {{"a": "{CLOSE}{OPEN}é"}}}}{CLOSE}',
        "",
        [("f", f'{{"a": "{CLOSE}{OPEN}é"}}')],
    ),
    (f'{OPEN}{{"parameters": {{"a":1}}, "name": "f"}}{CLOSE}', "", [F]),
    (f'{OPEN}{{"name": "f", "arguments": "{{\\"a\\": 1}}"}}{CLOSE}', "", [F]),
    (f'{OPEN}{{"name": "f"}}{CLOSE}{OPEN}{{"name": "f", "arguments": null}}{CLOSE}', "", [("f", "{}")] * 2),
    *((text, text, []) for text in (f"a {OPEN}{inside}{CLOSE} b" for inside in MALFORMED)),
]


def read(text, cuts=()):
    reader, ends = TagParser(HERMES), [*cuts, len(text)]
    pieces = [text[start:end] for start, end in zip([0, *cuts], ends, strict=True)]
    results = [reader.read(piece, last=place == len(cuts)) for place, piece in enumerate(pieces)]
    return "".join(delta.content for delta in results), [call for delta in results for call in delta.calls]


@pytest.mark.parametrize(("text", "content", "calls"), CASES, ids=range(len(CASES)))
def test_every_cut_into_two_pieces_and_into_letters(text, content, calls):
    for cuts in [(), range(len(text)), *([place] for place in range(len(text) + 1))]:
        assert read(text, cuts) == (content, calls), cuts


def test_random_texts_read_the_same_in_random_pieces_and_lose_no_letter():
    generator = random.Random(0)
    atoms = [OPEN, CLOSE, CALL, '{"name": "f", "arguments": {"a": 1}}', '"', "\\", "<", "<tool", "x", " ", "\n"]
    for _ in range(2000):
        text = "".join(generator.choices(atoms, k=generator.randrange(9)))
        content, calls = read(text)
        assert read(text, sorted(generator.choices(range(len(text) + 1), k=8))) == (content, calls), text
        assert content.count("x") == text.count("x")
        assert content.count('"name"') + len(calls) == text.count('"name"')
        assert calls or content == text


def test_text_that_cannot_be_a_call_is_not_held_back():
    reader = TagParser(HERMES)
    assert [reader.read(piece, last=False).content for piece in ["a <to", "y", f" {OPEN}x{CLOSE}b"]] == [
        "a",
        " <toy",
        f" {OPEN}x{CLOSE}b",
    ]


def test_deep_nesting_stays_content():
    text = f'{OPEN}{{"name": "f", "arguments": {{"a": {"[" * 5000}{"]" * 5000}}}}}{CLOSE}'
    assert read(text) == (text, [])
