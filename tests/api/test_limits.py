"""Past a limit comes a quick refusal. Below it, cost grows with the job."""

import asyncio
import json
import time
from functools import reduce

import pytest
from caps import memory_cap
from serving import until
from support import VOCAB, tiny_model
from tiny_tokenizers import EOS, byte_level

from rollout.common import limits
from rollout.sampling import grammar


@pytest.fixture
def engine(make_engine):
    return make_engine(tiny_model(eos_token_id=EOS), byte_level())


def chain(length):
    """A schema in which each definition refers to the next."""
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{length}": {"type": "integer"}}}


def rules(length):
    return "".join(f'rule{i}: "a" rule{i + 1}\n' for i in range(length)) + f'rule{length}: "a"\n'


def nested(depth):
    return '{"type": "array", "items": ' * depth + "{}" + "}" * depth


DOUBLED = reduce(lambda inner, _: {"anyOf": [inner, inner]}, range(60), {"type": "integer"})
TOO_LARGE = {
    "a chain of definitions": ({"json_schema": chain(2000)}, "refers to 2001 definitions"),
    "a deep schema": ({"json_schema": nested(100_000)}, "json_schema is (not valid|too complex)"),
    "a schema that shares its parts": ({"json_schema": DOUBLED}, "more than the limit"),
    "a huge array": ({"json_schema": {"type": "array", "minItems": 10**9}}, None),
    "repeats of repeats, as a stop": ({"stop_regex": "((a{1000}){1000}){1000}"}, "stop_regex is too complex"),
    "a deep stop": ({"stop_regex": "(" * 2000 + "a" + ")" * 2000}, "stop_regex"),
    "a deep regex": ({"regex": "(" * 100_000 + "a" + ")" * 100_000}, "regex is (not valid|too complex)"),
    "a deep grammar": ({"ebnf": "root ::= " + "(" * 100_000 + '"a"' + ")" * 100_000}, "ebnf is (not valid|too c)"),
    "a chain of rules": ({"ebnf": "start: rule0\n" + rules(100_000)}, None),
    "the same after a token's id": ({"ebnf": f"start: <[{VOCAB - 1}]> rule0\n" + rules(100_000)}, None),
    "optional parts": ({"regex": "a?" * (limits.MAX_GRAMMAR_OPTIONALS + 1)}, "optional parts"),
    "a long regex": ({"regex": "a" * (limits.MAX_GRAMMAR_LENGTH + 1)}, "limit"),
    "stop strings": ({"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)}, "limit"),
    "a long stop": ({"stop": "a" * (limits.MAX_STOP_LENGTH + 1)}, "limit"),
    "stop patterns": ({"stop_regex": ["a"] * (limits.MAX_STOP_PATTERNS + 1)}, "limit"),
    "stop ids": ({"stop_token_ids": range(10**12)}, "limit"),
    "chosen ids": ({"token_ids_logprob": range(10**12)}, "limit"),
    "top logprobs": ({"n": 4096, "max_new_tokens": 500, "top_logprobs_num": VOCAB}, "would return"),
    "candidates": ({"n": 4096, "max_new_tokens": 500, "return_candidates": True}, "would return"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_what_is_too_large_ends_quickly_and_the_engine_serves_on(engine, name):
    """Where no cause is given, a release of llguidance may also cope with it."""
    (options, cause), began = TOO_LARGE[name], time.monotonic()
    engine.rollout([[1]], max_new_tokens=1, regex="a")  # so that its threads are there before the cap
    with memory_cap(1 << 30):
        try:
            outcome = engine.rollout([[1]], **{"max_new_tokens": 2, **options})
        except ValueError as error:
            outcome = error
    assert time.monotonic() - began < 15
    if cause is not None:
        with pytest.raises(ValueError, match=cause):
            raise outcome
    assert engine.rollout([[1]], max_new_tokens=4, regex="ab").texts == ["ab"]


def test_a_grammar_that_names_a_token_is_tried_to_its_end():
    grammar.try_grammar("ebnf", f'start: <[{VOCAB - 1}]> "a"', VOCAB)
    with pytest.raises(ValueError, match="not valid"):
        grammar.try_grammar("ebnf", f'start: <[{VOCAB}]> "a"', VOCAB)


def test_what_users_bring_is_within_the_limits(engine):
    fields = {f"field{i}": {"type": "string", "maxLength": 50} for i in range(300)}
    for options in (
        {"json_schema": chain(50)},
        {"json_schema": json.dumps({"type": "object", "properties": fields})},
        {"json_schema": {"enum": [f"label {i}" for i in range(5000)]}},
        {"regex": "|".join(f"word{i}" for i in range(5000))},
        {"stop": [f"<end{i}>" for i in range(limits.MAX_STOP_STRINGS)]},
        {"stop_regex": [rf"answer{i}: \d+" for i in range(100)]},
    ):
        assert engine.rollout([[1]], max_new_tokens=3, seed=0, **options).completion_ids[0]


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def test_stop_strings_cost_no_more_than_in_proportion(engine):
    def seconds(count):
        options = {"stop": [f"<end{i}>" for i in range(count)], "max_new_tokens": 20, "ignore_eos": True}
        return min(cpu_seconds(lambda: engine.rollout([[1]], n=8, **options)) for _ in range(3))

    assert seconds(1600) < 4 * seconds(400)


def test_aborts_cost_in_proportion(engine):
    async def seconds(count):
        engine.pause_generation("in_place")
        calls = [asyncio.create_task(engine.async_rollout([[1]], rid=f"r{i}")) for i in range(count)]
        await asyncio.to_thread(until, lambda: engine.stats()["waiting"] == count)
        spent = cpu_seconds(lambda: [engine.abort_request(f"r{i}") for i in range(count)])
        assert {batch.finish_reasons[0] for batch in await asyncio.gather(*calls)} == {"abort"}
        return spent

    few, many = (min(asyncio.run(seconds(count)) for _ in range(2)) for count in (200, 2000))
    assert many < 30 * few


def test_a_read_of_weights_is_limited(engine, monkeypatch):
    monkeypatch.setattr("rollout.core.weight_commands.MAX_WEIGHT_VALUES", 640)
    assert len(engine.get_weights_by_name("model.embed_tokens.weight", 10)) == 10
    with pytest.raises(ValueError, match="lower truncate_size"):
        engine.get_weights_by_name("model.embed_tokens.weight", 11)
