"""Every chat template that TRL installs. Each text of a chat is a word in capitals, which the prompt must hold."""

import json
import re
from pathlib import Path

import pytest
from chats import Renderer, call, calling, parts, say, tool

FOLDER = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

ASK, ID, OTHER_ID = say("user", "TIDE"), "call_0123456789abcdef01234567", "call_89abcdef0123456701234567"
CALL, SECOND = call("LOOKUP", {"port": "CORK"}, ID), call("FORECAST", {"area": "FASTNET"}, OTHER_ID)
RESULT = say("tool", "HIGH", tool_call_id=ID, name="LOOKUP")
SECOND_RESULT = say("tool", "GALE", tool_call_id=OTHER_ID, name="FORECAST")
TURNS = [say("assistant", "NOON"), say("user", "WHERE")]
SIMPLE = [ASK, calling(CALL, content=""), RESULT]

PLAIN = {
    "one message": [ASK],
    "turns": [ASK, *TURNS],
    "one part": [say(m["role"], parts(m["content"])) for m in (ASK, *TURNS)],
    "two parts": [say("user", parts("TIDE", "TODAY")), say("assistant", parts("NOON", "SHARP")), TURNS[1]],
}
WITH_SYSTEM = {
    "system": [say("system", "BRIEF"), ASK],
    "system in parts": [say("system", parts("BRIEF", "KIND")), ASK],
    "two systems": [say("system", "BRIEF"), say("system", "KIND"), ASK],
}
WITH_CALLS = {
    "a call": SIMPLE,
    "null content": [ASK, calling(CALL), RESULT],
    "content beside a call": [ASK, calling(CALL, content="WAIT"), RESULT, *TURNS],
    "reasoning beside content": [
        ASK,
        calling(CALL, content="WAIT", reasoning_content="hm", reasoning="hm", thinking="hm"),
        RESULT,
    ],
    "two calls": [ASK, calling(CALL, SECOND, content=""), RESULT, SECOND_RESULT],
    "two rounds": [*SIMPLE, calling(SECOND, content=""), SECOND_RESULT],
    "no ids": [ASK, calling(call("LOOKUP", {"port": "CORK"}), content=""), say("tool", "HIGH", name="LOOKUP")],
    "a result in parts": [*SIMPLE[:2], {**RESULT, "content": parts("HIGH", "WATER")}],
    "a result that is data": [*SIMPLE[:2], {**RESULT, "content": {"level": "HIGH"}}],
    "ipython": [*SIMPLE[:2], {**RESULT, "role": "ipython"}],
}
DOUBTFUL = {
    "a later system": [ASK, TURNS[0], say("system", "BRIEF"), TURNS[1]],
    "only a system": [say("system", "BRIEF")],
    "two users": [ASK, TURNS[1]],
    "a result without a call": [ASK, say("tool", "HIGH")],
    "another role": [ASK, say("critic", "WRONG"), TURNS[1]],
}
TOOLS = {
    "nested": [tool("LOOKUP", PORT="string"), tool("FORECAST", AREA="string")],
    "flat": [tool("LOOKUP", PORT="string")["function"]],
    "only a name": [{"type": "function", "function": {"name": "LOOKUP"}}],
}


def renderer(name):
    return Renderer((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"))


def is_whole(text, *given):
    words = re.findall(r"\b[A-Z]{4,}\b", json.dumps(given))
    prints_objects = re.search(r"""type\W+text\W+text|text\W+[A-Z]{4,}\W+type|\{'(level|port)'|None""", text)
    return all(word in text for word in words) and not prints_objects


def outcome(render, messages, tools=None):
    """The prompt, or None for a refusal. Either is checked against what transformers makes of the same."""
    theirs = render.by_transformers(messages, tools)
    try:
        ours = render(messages, tools)
    except ValueError:
        assert not is_whole(theirs, messages, tools), messages
        return None
    assert is_whole(ours, messages, tools), (messages, ours)
    # A role that is printed as any word would be gives way to the template's own.
    if is_whole(theirs, messages, tools) and messages[-1]["role"] != "ipython":
        assert ours == theirs, messages
    return ours


@pytest.mark.parametrize("name", NAMES)
def test_a_chat_is_shown_whole_or_refused(name):
    render = renderer(name)
    assert all(outcome(render, chat) for chat in PLAIN.values())
    for chat in DOUBTFUL.values():
        outcome(render, chat)
    assert render([ASK], []) == render([ASK], enable_thinking=None) == render([ASK])

    # A template that takes one form of a thing is given all the others in that form.
    systems = {case: outcome(render, chat) for case, chat in WITH_SYSTEM.items()}
    assert all(systems.values()) or not any(systems.values()), systems
    if systems["system"]:
        assert render([say("developer", "BRIEF"), ASK]).count("BRIEF") == 1
        assert (
            "developer" not in render([say("developer", "BRIEF"), ASK]) or "developer" in render.tokenizer.chat_template
        )
    tools = {case: outcome(render, [ASK], given) for case, given in TOOLS.items()}
    assert all(tools.values()) or not any(tools.values()), tools
    calls = {case: outcome(render, chat) for case, chat in WITH_CALLS.items()}
    if name.startswith(("mistral_7b_v0_3", "mistral_nemo")):  # they allow an assistant one text between two questions
        assert calls.pop("content beside a call") is None
    assert all(calls.values()) or not any(calls.values()), calls
    if calls["a call"]:
        as_string = call("LOOKUP", '{"port": "CORK"}', ID)
        assert render([ASK, calling(as_string, content=""), RESULT]) == calls["a call"]
        assert render([*SIMPLE[:2], say("tool", "HIGH", tool_call_id=ID)]) == calls["a call"]
        keys = ("reasoning_content", "reasoning", "thinking")
        [reasoned] = {render([ASK, calling(CALL, content="", **{key: "PONDER"}), RESULT]) for key in keys}
        shown = [render.by_transformers([ASK, calling(CALL, content="", **{key: "PONDER"}), RESULT]) for key in keys]
        assert reasoned.count("PONDER") == max(text.count("PONDER") for text in shown)


def test_a_text_models_template_gets_strings():
    render = renderer("qwen3")
    assert render([say("user", parts("Tide?"))]) == "<|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\n"
    assert render([say("user", parts("a", "b"))]) == render([say("user", "a\nb")])
    assert render([say("developer", "a"), ASK]) == render([say("system", "a"), ASK])


def test_arguments_have_the_form_that_the_template_needs():
    chat = [ASK, calling(call("tide", '{"port":"Cork"}')), say("tool", "high")]
    assert '"arguments": {"port": "Cork"}}' in renderer("qwen2_5")(chat)
    assert '"arguments": {"port":"Cork"}}' in renderer("qwen3")(chat)  # which prints a string as the model wrote it
    chat[1] = calling(call("tide", {"port": "Córk"}))
    assert '```json\n{"port": "Córk"}\n```' in renderer("deepseekv3")(chat)


def test_calls_go_into_the_content_where_a_template_asks_for_them_and_reads_none():
    chat = [ASK, calling(call("tide", '{"port":"Cork"}'), content="Wait."), say("tool", "high")]
    written = 'Wait.\n<tool_call>\n{"name": "tide", "arguments": {"port": "Cork"}}\n</tool_call><|im_end|>'
    assert written in renderer("smollm3")(chat)


def test_arguments_that_are_no_json_are_shown_or_refused():
    chat = [ASK, calling(call("tide", '{"port": Cork')), say("tool", "high")]
    assert '"arguments": {"port": Cork}' in renderer("qwen3")(chat)
    with pytest.raises(ValueError, match="chat template"):
        renderer("glm4moe")(chat)


def test_each_result_follows_its_own_call_where_a_turn_holds_one():
    text = renderer("gptoss")([ASK, calling(CALL, SECOND), SECOND_RESULT, RESULT])
    assert re.findall(r"\b[A-Z]{4,}\b", text) == [
        "TIDE",
        "LOOKUP",
        "CORK",
        "LOOKUP",
        "HIGH",
        "FORECAST",
        "FASTNET",
        "FORECAST",
        "GALE",
    ]


def test_results_without_ids_keep_their_own_names():
    chat = [
        ASK,
        calling(call("tide", {}), call("wind", {})),
        say("tool", "a", name="tide"),
        say("tool", "b", name="wind"),
    ]
    assert re.findall(r"response:(\w+)", renderer("gemma4")(chat)) == ["tide", "wind"]


def test_a_long_chat_gets_the_repairs_of_a_short_one():
    render, opening = renderer("gptoss"), [say("system", "BRIEF"), say("developer", "KIND")]
    turn = [ASK, calling(CALL, SECOND, content="WAIT"), RESULT, SECOND_RESULT, TURNS[0]]
    short, long = (render([*opening, *turn * count, TURNS[1]]) for count in (1, 20))
    assert long.startswith(short.partition("WHERE")[0])
    assert long.count("WAIT") == long.count("FASTNET") == 20


@pytest.mark.parametrize(
    ("name", "chat", "tools", "cause"),
    [
        ("gptoss", DOUBTFUL["a later system"], None, r"would drop the content of message 2 \(role 'system'\)"),
        ("qwen3", DOUBTFUL["another role"], None, "does not know the role 'critic'"),
        ("qwen2_5_vl", [say("usr", "a")], None, "the role 'usr'; did you mean 'user'"),
        ("qwen2_5_vl", [say("human", "a")], None, "the role 'human'; did you mean 'user'"),
        ("qwen2_5_vl", [say("User", "a")], None, "lower case, such as 'user', not 'User'"),
        ("llama3", SIMPLE, None, "would drop call 0 of message 1"),
        ("llava_next", SIMPLE, None, "tool_calls, and the chat template has no place for them"),
        ("phi3", [ASK], TOOLS["nested"], "would drop the tools"),
        ("qwen3", [ASK, say("assistant", "", tool_call=CALL), RESULT], None, "would drop 'tool_call' of message 1"),
        ("qwen3", [say("user", {"question": "a"})], None, "would drop the content of message 0"),
    ],
)
def test_a_refusal_names_what_would_be_lost(name, chat, tools, cause):
    with pytest.raises(ValueError, match=cause):
        renderer(name)(chat, tools)
