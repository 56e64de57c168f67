"""JSON in pieces is JSON as a whole, wherever the cuts fall."""

import asyncio
import json
import random
from itertools import groupby

import pydantic_core
import pytest

from rollout.protocol.server_limits import ServerLimits
from rollout.server import bodies, json_reader, json_writer
from rollout.server.json_reader import JsonReader

TEXTS = ["", ",", "a,b", '"', "\\", '\\"', '\\\\",[', "]}", "日本,語", "😀", "\n"]


def random_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 4 else 2)
    if kind < 2:
        return rng.choice([None, True, 0, -12345, 1.5e-7, *TEXTS])
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(6))]
    return items if kind < 4 else {rng.choice(TEXTS): item for item in items}


def read(data):
    reader = JsonReader()
    for start in range(0, len(data), 7):
        reader.add(data[start : start + 7])
        while reader.has_piece:
            reader.read_piece()
    return reader.finish()


def outcome(parse, data):
    try:
        return json.dumps(parse(data))  # which shows the order of keys too
    except ValueError:
        return "refused"


@pytest.mark.parametrize("piece", [2, 5, 16, 100])
def test_reading_agrees_with_the_parser_on_good_and_damaged_text(monkeypatch, piece):
    monkeypatch.setattr(json_reader, "PIECE_BYTES", piece)
    rng, refused = random.Random(piece), 0
    for _ in range(150):
        text = json.dumps([random_value(rng), {"a": random_value(rng)}], ensure_ascii=rng.random() < 0.5).encode()
        assert json.dumps(read(b"\xef\xbb\xbf" + text)) == json.dumps(json.loads(text))
        place = rng.randrange(len(text))
        damaged = text[:place] + rng.choice([b"", b",", b"]", b"[", b"{", b"}", b'"', b":"]) + text[place + 1 :]
        assert outcome(read, damaged) == outcome(pydantic_core.from_json, damaged), damaged
        refused += outcome(read, damaged) == "refused"
    assert refused > 50


@pytest.mark.parametrize(
    "text",
    [
        "[1,]",
        "[,1]",
        "[1,,2]",
        '{"a":1,}',
        '{"a",1}',
        '{"a":,1}',
        "1,2",
        "[1],[2]",
        "[1,2",
        "[" * 300 + "1,2" + "]" * 300,
        '{"a":[1,2],"b":3,"a":[4,5,6],"":[7,8]}',
        "[NaN,-Infinity,1]",
        '["a"  ,  "b"]   ',
        "[1]\ufeff",
    ],
)
def test_reading_odd_text(monkeypatch, text):
    for piece in range(2, 12):
        monkeypatch.setattr(json_reader, "PIECE_BYTES", piece)
        assert outcome(read, text.encode()) == outcome(pydantic_core.from_json, text)


@pytest.mark.parametrize("piece", [1, 3, 20])
def test_writing_agrees_with_the_serialiser(monkeypatch, piece):
    monkeypatch.setattr(json_writer, "PIECE_VALUES", piece)
    rng = random.Random(piece)
    for _ in range(200):
        value = {"a": random_value(rng), 5: (random_value(rng), float("inf"), "long" * 200)}
        assert b"".join(json_writer.pieces(value)) == json_writer.to_json(value)


def test_no_piece_is_long_however_uneven_the_rows():
    rows = [[], [[0.5, 7, None]] * 100_000, *[[1]] * 100_000]
    assert max(map(len, json_writer.pieces({"rows": rows}))) < 8 * json_writer.PIECE_VALUES


def test_bodies_take_turns_but_not_behind_one_that_has_stalled(monkeypatch):
    monkeypatch.setattr(json_reader, "PIECE_BYTES", 16)
    monkeypatch.setattr(bodies, "_READ_TOGETHER_BYTES", 0)
    monkeypatch.setattr(bodies, "_TURN_SECONDS", 0.3)
    order = []

    async def chunks(name, stalls=False):
        yield b"["
        for _ in range(20):
            order.append(name)
            yield b"1," * 8
        if stalls:
            await asyncio.Event().wait()
        yield b"1]"

    async def main():
        reader = bodies.BodyReader(ServerLimits(), 1000)
        stalled = asyncio.create_task(reader.read(chunks("stalled", stalls=True)))
        results = await asyncio.wait_for(asyncio.gather(*(reader.read(chunks(name)) for name in "ab")), 30)
        stalled.cancel()
        return [value for value, _ in results]

    assert asyncio.run(main()) == [[1] * 161] * 2
    assert len(list(groupby(order))) < 12  # and not a piece of each by turns
