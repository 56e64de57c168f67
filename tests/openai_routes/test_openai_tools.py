"""Calls of tools through the `openai` package, with tags of each kind that tokenizers have."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
from openai_serving import CHAT, on_a_thread, say
from support import tiny_model
from tiny_tokenizers import EOS, byte_level, ids_of
from tokenizers import AddedToken

TAGS = ["<tool_call>", "</tool_call>"]
WORDS = ["name", "arguments", "weather", "unit", "tool_", "call"]  # fewer tokens, and so fewer steps


class Unit(pydantic.BaseModel):
    name: Literal["°C", "K"]


class Weather(pydantic.BaseModel):
    unit: Unit


class Verdict(pydantic.BaseModel):
    warm: bool


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def block(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


STRICT = openai.pydantic_function_tool(Weather, name="weather")
TOOLS = [tool("weather", parameters=STRICT["function"]["parameters"]), tool("now")]
GOOD = {"unit": {"name": "°C"}}
CALL, BAD_CALL, NOW = block("weather", GOOD), block("weather", {"unit": 3}), block("now", {})
FORMAT = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": Verdict.model_json_schema()}}
NAMED = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(scope="module", params=["text", "added", "special"])
def tags(request):
    return request.param


@pytest.fixture(scope="module")
def served(tags):
    tokenizer = byte_level()
    tokenizer.chat_template = Path(__file__).with_name("qwen_like.jinja").read_text()
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in WORDS])
    if tags != "text":
        special = tags == "special"
        tokenizer.add_tokens([AddedToken(tag, special=special, normalized=False) for tag in TAGS], special)
    longer = {"max_position_embeddings": 2048}  # tools take a token for each letter
    model = tiny_model(eos_token_id=EOS, num_hidden_layers=1)
    with on_a_thread(model, tokenizer, json_model_override_args=longer) as served:
        yield served


def ask(served, text=None, extra=None, **options):
    """With a text, the model says it if it is allowed to."""
    said = {"extra_body": extra} if text is None else say(served.engine.tokenizer, text, **extra or {})
    return served.client.chat.completions.create(
        **{"model": "tiny", "messages": CHAT, "tools": TOOLS, **said, **options}
    )


def facts(choice):
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
    return choice.message.content, calls, choice.finish_reason


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("", {}, ("", [], "stop")),
        ("No need. ", {}, ("No need. ", [], "stop")),
        (CALL, {}, (None, [("weather", GOOD)], "tool_calls")),
        (f"Let me see.\n{CALL}\n{NOW}", {}, ("Let me see.", [("weather", GOOD), ("now", {})], "tool_calls")),
        ("<tool_call>\nweather()\n</tool_call>", {}, ("<tool_call>\nweather()\n</tool_call>", [], "stop")),
        (CALL + NOW, {"stop": TAGS[1]}, (None, [("weather", GOOD)], "tool_calls")),
        (CALL + "abc", {"max_tokens": -1}, ("ab", [("weather", GOOD)], "length")),
    ],
    ids=["nothing", "text", "one", "several", "malformed", "stopped", "cut"],
)
def test_calls_are_parsed_whole_and_streamed(served, text, options, expected):
    if "max_tokens" in options:
        options = {"max_tokens": len(ids_of(served.engine.tokenizer, text)) - 1}
    call = {"model": "tiny", "messages": CHAT, "tools": TOOLS, **say(served.engine.tokenizer, text), **options}
    with served.client.chat.completions.stream(**call, n=2) as stream:
        assert facts(ask(served, text, **options).choices[0]) == expected
        choices = stream.until_done().current_completion_snapshot.choices
    assert [*map(facts, choices)] == [expected] * 2
    assert len({call.id for choice in choices for call in choice.message.tool_calls or []}) == 2 * len(expected[1])


def test_the_next_turn_is_rendered_as_the_model_wrote_it(served):
    tokenizer, ids = served.engine.tokenizer, {"return_token_ids": True}
    first = ask(served, f"{NOW}\n{block('weather', {'unit': {'name': 'K'}})}", ids)
    assert json.dumps(TOOLS[1]) in tokenizer.decode(first.prompt_token_ids)
    message = first.choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "12"} for call in message.tool_calls]
    closing = {"role": "assistant", "content": "Cold.", "tool_calls": []}
    for spelling in (message, message.model_dump()):
        second = ask(served, "", ids, messages=[*CHAT, spelling, *results, closing])
        result = "<|turn|>user\n<tool_response>\n12\n</tool_response></s>\n"
        rest = ids_of(tokenizer, f"\n{result * 2}<|turn|>assistant\nCold.</s>\n<|turn|>assistant\n")
        assert second.prompt_token_ids == first.prompt_token_ids + first.choices[0].token_ids + rest


def test_tool_choice_none_neither_offers_nor_parses(served):
    reply = ask(served, CALL, {"return_token_ids": True, "skip_special_tokens": False}, tool_choice="none")
    assert facts(reply.choices[0]) == (CALL, [], "stop")
    assert "weather" not in served.engine.tokenizer.decode(reply.prompt_token_ids)


@pytest.mark.parametrize(
    ("options", "allowed", "forbidden"),
    [
        ({"tool_choice": "auto"}, [BAD_CALL, block("other", {})], []),
        ({"tool_choice": "required"}, [CALL, f"{NOW}\n{CALL}"], ["", "a", BAD_CALL, block("now", {"a": 1})]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [NOW], [f"{NOW}\n{NOW}"]),
        ({"tool_choice": NAMED}, [CALL], ["", NOW, BAD_CALL, f"{CALL}\n{CALL}"]),
        ({"parallel_tool_calls": False}, ["", "a <tool> b", f"So:\n{CALL}", BAD_CALL], [f"{NOW}\n{NOW}", NOW + NOW]),
        (
            {"tools": [STRICT, TOOLS[1]]},
            ["", "日本", f"<think>a</think>\n{CALL}\n{block('now', {'a': 1})} b"],
            [BAD_CALL, f"a{BAD_CALL}", f"{NOW}\n{BAD_CALL}", block("other", {}), "a<tool_call>"],
        ),
        ({"response_format": FORMAT}, ['{"warm": true}', f"{CALL}\n{NOW}"], ["a", '{"warm": 1}', f"a{CALL}"]),
    ],
    ids=["auto", "required", "required-single", "named", "single", "strict", "format"],
)
def test_what_a_request_allows_the_model_to_say(served, options, allowed, forbidden):
    with ThreadPoolExecutor(8) as pool:  # so that they share their steps
        replies = {text: pool.submit(ask, served, text, **options) for text in allowed + forbidden}
    for text in allowed:
        content, calls, reason = facts(replies[text].result().choices[0])
        assert len(calls) == text.count(TAGS[0]), text
        assert reason == "tool_calls" if calls else content == text
    for text in forbidden:
        with pytest.raises(openai.UnprocessableEntityError, match="no valid distribution"):
            replies[text].result()


def test_a_tag_spelt_letter_by_letter_commits_to_a_strict_call_too(served):
    tokenizer = served.engine.tokenizer
    tag = [ids_of(tokenizer, letter)[0] for letter in TAGS[0]]
    good, bad = (tag + ids_of(tokenizer, text.removeprefix(TAGS[0])) for text in (CALL, BAD_CALL))
    assert facts(ask(served, good, tools=[STRICT]).choices[0])[1] == [("weather", GOOD)]
    with pytest.raises(openai.UnprocessableEntityError):
        ask(served, bad, tools=[STRICT])


def test_a_random_model_makes_a_forced_call_in_the_tokens_that_it_would_be_trained_on(served):
    call = {"model": "tiny", "messages": CHAT, "tools": [STRICT], "tool_choice": NAMED, "n": 4, "seed": 0}
    for choice in served.client.chat.completions.parse(**call, extra_body={"return_token_ids": True}).choices:
        [made] = choice.message.tool_calls
        assert isinstance(made.function.parsed_arguments, Weather)
        text = block("weather", made.function.parsed_arguments.model_dump())
        assert choice.token_ids == [*ids_of(served.engine.tokenizer, text), EOS]


@pytest.mark.parametrize(("skip", "content"), [(None, "ab"), (True, "ab"), (False, "a<|turn|>b")])
def test_other_special_tokens_stay_out_of_the_content(served, skip, content):
    reply = ask(served, f"a<|turn|>b{CALL}", {"skip_special_tokens": skip})
    assert facts(reply.choices[0]) == (content, [("weather", GOOD)], "tool_calls")


def test_only_a_strict_schema_must_be_enforceable(served):
    parameters = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    name = 'q"\\🙂'
    reply = ask(served, block(name, {"a": []}), tools=[tool(name, parameters=parameters)], tool_choice="required")
    assert facts(reply.choices[0])[1] == [(name, {"a": []})]
    with pytest.raises(openai.BadRequestError, match=r"a schema in tools .*uniqueItems"):
        ask(served, tools=[tool("f", parameters=parameters, strict=True)])


@pytest.mark.parametrize("tags", ["text"], indirect=True)
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [], "tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "'other', which is not among"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {}}}, "tool_choice"),
        ({"tools": [TOOLS[0], {"type": "function", "function": {}}]}, "tool 1"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tool 0"),
        ({"tools": [{"type": "web_search", "name": "f"}]}, r"tools\.0\.type"),
        ({"tools": [TOOLS[0], tool("weather")]}, "two different functions named 'weather'"),
        ({"tools": [TOOLS[1]] * 5000}, "4096"),
        ({"tool_choice": "required", "regex": "a"}, "regex and ebnf cannot be combined"),
        ({"json_schema": "{"}, "json_schema must be a JSON object"),
        ({"ebnf": "root ::= nothing"}, "ebnf is not valid"),
    ],
)
def test_bad_tools_are_refused(served, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        ask(served, extra=fields)
