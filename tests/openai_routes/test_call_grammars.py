"""A grammar takes what the model was trained to write, and whatever it takes is read as the calls that it promises."""

import random
from dataclasses import replace
from functools import cache

import jsonschema
import numpy as np
import pytest
from families import ASKED, CALLS, FAMILIES, FUNCTIONS, MARKERS, TEMPLATES, read, tokenizer_with, written
from tiny_tokenizers import EOS, ids_of

from rollout.sampling.grammar import Grammars
from rollout.server.openai.parsing.arguments import Signature
from rollout.server.openai.parsing.dialect import dialect_of
from rollout.server.openai.parsing.grammar import MAX_CALLABLE, Constraints, reply_grammar
from rollout.server.openai.parsing.lark import Lark
from rollout.server.openai.parsing.reply import ParseOptions
from rollout.server.openai.parsing.specials import special_names

TREE = {"type": "object", "properties": {"in": {"$ref": "#/$defs/Tree"}}, "additionalProperties": False}
STRICT = {
    "type": "object",
    "properties": {
        "unit": {"$ref": "#/$defs/Unit"},
        "u": {"type": "integer", "minimum": 3, "maximum": 7},
        "note": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 3}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
        "tree": {"$ref": "#/$defs/Tree"},
        "kind": {"const": "1"},
    },
    "required": ["u", "kind"],
    "additionalProperties": False,
    "$defs": {"Unit": {"type": "string", "enum": ["°C", "K", "12"]}, "Tree": TREE},
}
SCHEMAS = {"f": STRICT, "f2": {"additionalProperties": False}}
ANSWER = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}


class Model:
    def __init__(self, markers):
        self.tokenizer = tokenizer_with(markers)
        self._grammars = Grammars(self.tokenizer, len(self.tokenizer), [EOS])
        self.special = {name: token for token, name in special_names(self.tokenizer).items() if name in MARKERS}

    def reading(self, template, functions):
        self.tokenizer.chat_template = TEMPLATES[template]
        dialect = dialect_of(self.tokenizer, None, None)
        prompt = self.tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_dict=False)
        return ParseOptions(dialect.reasoning, dialect.calls, functions, *dialect.position(prompt, prefilled=False))

    def matcher(self, reading, constraints):
        return self._grammars.matcher("ebnf", reply_grammar(Lark(self.special), reading, constraints))

    def takes(self, reading, constraints, text):
        matcher = self.matcher(reading, constraints)
        try:
            for token in ids_of(self.tokenizer, text):
                accept(matcher, token)
            return EOS in allowed(matcher, self.tokenizer)
        except ValueError:
            return False

    def draw(self, reading, constraints, start, chance):
        matcher, ids = self.matcher(reading, constraints), ids_of(self.tokenizer, start)
        for token in ids:
            accept(matcher, token)
        while (token := int(chance.choice(allowed(matcher, self.tokenizer)))) != EOS:
            accept(matcher, token)
            ids.append(token)
        stops = (*reading.reasoning.stops, *reading.calls.stops)
        text = self.tokenizer.decode(ids)
        return next((text.removesuffix(stop) for stop in stops if text.endswith(stop)), text)


def accept(matcher, token):
    """Whether it ends the text."""
    outcome = matcher.advance([matcher], [token])
    if outcome.get(0):
        raise outcome[0]
    return bool(outcome)


def allowed(matcher, tokenizer):
    mask = np.zeros((1, -(-len(tokenizer) // 32)), np.int32)
    assert not matcher.fill_masks([matcher], mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


model_with = cache(Model)
each_family = pytest.mark.parametrize("template", FAMILIES)
each_kind = pytest.mark.parametrize("markers", ["special", "added", "text"])


def signatures(functions, strict):
    return [Signature(name, schema, strict) for name, schema in functions.items()]


@each_kind
@each_family
def test_what_each_promise_allows(template, markers):
    model = model_with(markers)
    reading = model.reading(template, FUNCTIONS)
    thinks = template not in ("llama3_1", "old_mistral", "deepseekv3_v5")

    def say(calls, content=""):
        text = written(model.tokenizer, calls, content, "Hm <tool_call> x" if thinks else None)
        if markers == "special":  # free text holds no special token
            text = text.replace("<tool_call> x", "x").replace('"<think>', '"')
        return text.replace(', "id": "abcdefgh0"', "").replace(', "id": "abcdefgh1"', "").replace("False", "false")

    one, now, prose = say(CALLS[:1]), say(CALLS[1:]), say([], "No need.")
    wrong, unknown = say([(CALLS[0][0], {"count": "x", "digits": "1"})]), say([("other", {})])
    incomplete, answer = say([(CALLS[0][0], {"count": 1})]), say([], '{"a": true}')
    two = [] if template in ("llama3_1", "gptoss") else [say(CALLS)]
    strict, free = signatures(FUNCTIONS, True), signatures({name: {} for name in FUNCTIONS}, False)
    cases = [
        (Constraints(strict, forced=True), [one, now, *two], [prose, wrong, unknown, incomplete]),
        (Constraints(strict[:1], forced=True, single=True), [one], [now, *two]),
        (Constraints(strict), [one, prose, answer, *two], [wrong, unknown, incomplete]),
        (Constraints(free, single=True), [one, now, prose, wrong], [unknown, *two]),
        (Constraints(answer=ANSWER), [answer], [prose, one]),
    ]
    if template != "llama3_1":
        cases.append((Constraints(free, answer=ANSWER), [answer, one, *two], [prose]))
    for constraints, taken, refused in cases:
        assert [text for text in taken if not model.takes(reading, constraints, text)] == [], constraints
        assert [text for text in refused if model.takes(reading, constraints, text)] == [], constraints


@pytest.mark.parametrize("markers", ["special", "text"])
@each_family
def test_any_text_of_a_strict_grammar_is_read_as_calls_that_fit(template, markers):
    model, chance = model_with(markers), random.Random(0)
    reading = replace(model.reading(template, SCHEMAS), separate=False)
    constraints, keys = Constraints(signatures(SCHEMAS, True), forced=True), set()
    for _ in range(12):
        text = model.draw(reading, constraints, "Hm</think>" if reading.opened else "", chance)
        _, content, calls = read(replace(reading, separate=True), text)
        assert (bool(calls), content) == (True, ""), text
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[name])
            keys.update(arguments)
    assert len(keys) > 2


@pytest.mark.parametrize("template", ["qwen3_5_think", "glm4_7", "deepseekv4_1_flash", "gemma4_v5"])
def test_only_a_strict_schema_must_be_enforceable(template):
    model = model_with("special")
    schema = {"properties": {"a": {"type": "string", "pattern": "^a"}}}
    reading = model.reading(template, {"f": schema})
    text = written(model.tokenizer, [("f", {"a": "b"})])
    assert model.takes(reading, Constraints([Signature("f", schema, False)], forced=True), text)
    for name, parameters, message in [
        ("f", schema, "pattern in the schema of 'f' cannot be enforced"),
        ("f", {"properties": {"a": {"$ref": "#/properties/a"}}}, "refers to itself"),
        ("f", {"properties": {"a": {"$ref": "other.json"}}}, "points to no part"),
        ("a b", {}, "cannot spell the name 'a b'"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.matcher(reading, Constraints([Signature(name, parameters, True)]))


@pytest.mark.parametrize("template", ["qwen3_5_think", "gemma4_v5"])
def test_a_small_schema_cannot_ask_for_endless_work(template):
    chain = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(3000)}
    properties = {f"a{key}": {"$ref": "#/$defs/0", "title": str(key)} for key in range(3000)}
    schema = {"properties": properties, "$defs": {**chain, "3000": {"type": "string"}}}
    reading = model_with("special").reading(template, {"f": schema})
    with pytest.raises(ValueError, match="need a grammar of more than"):
        reply_grammar(Lark({}), reading, Constraints([Signature("f", schema, True)]))


@pytest.mark.parametrize(("template", "stop"), [("gptoss", "<|call|>"), ("gemma4_v5", "<|tool_response>")])
def test_the_token_that_hands_over_may_be_an_eos(template, stop):
    model = model_with("special")
    reading, tokenizer = model.reading(template, FUNCTIONS), model.tokenizer
    ids = ids_of(tokenizer, written(tokenizer, CALLS[1:]))
    grammar = reply_grammar(Lark(model.special), reading, Constraints(signatures(FUNCTIONS, True), forced=True))
    for eos_ids in ([ids[-1], EOS], [EOS, ids[-1]]):
        matcher = Grammars(tokenizer, len(tokenizer), eos_ids).matcher("ebnf", grammar)
        for token in ids:
            assert token in allowed(matcher, tokenizer)
            ended = accept(matcher, token)
        assert (tokenizer.decode(ids[-1:]), ended) == (stop, True)


@pytest.mark.parametrize("template", ["gptoss", "qwen3_5_think"])
def test_as_many_tools_as_the_limit_can_be_called(template):
    model = model_with("special")
    many = signatures({f"f{number}": {} for number in range(MAX_CALLABLE + 1)}, False)
    reading = model.reading(template, FUNCTIONS)
    assert model.takes(reading, Constraints(many[1:]), written(model.tokenizer, [("f7", {})]))
    with pytest.raises(ValueError, match="at most 512 tools"):
        model.matcher(reading, Constraints(many))
