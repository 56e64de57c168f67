"""Reasoning and calls of each family, through the `openai` package and the family's real template."""

import json

import openai
import pytest
from families import ASKED, CALLS, FAMILIES, TEMPLATES, TOOLS, tokenizer_with, written
from openai_serving import on_a_thread, say
from support import tiny_model
from tiny_tokenizers import EOS, TEMPLATE, ids_of

NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "array"}}}


def serve(markers, **flags):
    model = tiny_model(vocab_size=384, eos_token_id=EOS, max_position_embeddings=4096, num_hidden_layers=1)
    return on_a_thread(model, tokenizer_with(markers), flags=flags)


@pytest.fixture(scope="module")
def special():
    with serve("special") as served:
        yield served


@pytest.fixture(scope="module")
def flagged():
    with serve("text", tool_call_parser="llama3", reasoning_parser="qwen3") as served:
        yield served


def with_template(served, name):
    served.engine.tokenizer.chat_template = TEMPLATES.get(name, TEMPLATE)
    return served.engine.tokenizer


def request(served, text, extra=None, **options):
    said = say(served.engine.tokenizer, text, return_token_ids=True, **extra or {})
    return {"model": "tiny", "messages": ASKED, **said, **options}


def ask(served, text="", extra=None, **options):
    return served.client.chat.completions.create(**request(served, text, extra, **options))


def prompt_of(served, extra=None, **options):
    return served.engine.tokenizer.decode(ask(served, "", extra, max_tokens=0, **options).prompt_token_ids)


def facts(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    return getattr(message, "reasoning_content", None), message.content, calls, choice.finish_reason


def both_ways(served, text, extra=None, **options):
    with served.client.chat.completions.stream(**request(served, text, extra, **options)) as stream:
        [whole] = ask(served, text, extra, **options).choices
        try:
            stream.until_done()
        except openai.LengthFinishReasonError:
            assert whole.finish_reason == "length"
        assert facts(stream.current_completion_snapshot.choices[0]) == facts(whole)
    return facts(whole)


@pytest.mark.parametrize("template", FAMILIES)
def test_a_call_is_made_sent_back_and_answered(special, template):
    tokenizer = with_template(special, template)
    thought = None if template in ("llama3_1", "old_mistral", "deepseekv3_v5") else "Hm"
    calls, extra = [(CALLS[0][0], {"digits": "12"})], {"separate_reasoning": True}
    text = written(tokenizer, calls, reasoning=thought).replace(', "id": "abcdefgh0"', "")
    assert both_ways(special, text, extra, tools=TOOLS) == (thought, None, calls, "tool_calls")
    reply = ask(special, text, extra, tools=TOOLS, tool_choice="required")
    assert facts(reply.choices[0]) == (thought, None, calls, "tool_calls")
    assert "get-tide.v2" in tokenizer.decode(reply.prompt_token_ids)

    message = reply.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Ebbing"}
    after = prompt_of(special, tools=TOOLS, messages=[*ASKED, message, result]).partition("Tide?")[2]
    assert "Ebbing" in after
    assert text[text.index("digits") - 1 : text.index("12") + 2] in after  # the arguments are not quoted twice


def test_openais_own_ids_pass_mistrals_rule(special):
    with_template(special, "old_mistral")
    call = {"id": "call_" + "a" * 24, "type": "function", "function": {"name": "now", "arguments": "{}"}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": "12"}]
    assert "[TOOL_RESULTS]" in prompt_of(special, tools=TOOLS, messages=[*ASKED, *turns])


@pytest.mark.parametrize("template", ["gptoss", "gemma4_v5", "glm4moe", "llama3_1"])
def test_generation_stops_where_the_model_hands_over_to_its_tools(special, template):
    tokenizer = with_template(special, template)
    stop = {"gptoss": "<|call|>", "gemma4_v5": "<|tool_response>", "glm4moe": "<|observation|>"}.get(
        template, "<|eom_id|>"
    )
    text = written(tokenizer, CALLS[1:]).removesuffix(stop) + stop
    [choice] = ask(special, text + "made up", tools=TOOLS).choices
    assert (choice.token_ids, facts(choice)[2:]) == (ids_of(tokenizer, text), (CALLS[1:], "tool_calls"))


HARMONY = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b"
APART, CONTINUED = {"separate_reasoning": True}, {"separate_reasoning": True, "continue_final_message": True}


@pytest.mark.parametrize(
    ("template", "text", "extra", "options", "expected"),
    [
        ("qwen3", "<think>a</think>b", {}, {}, (None, "<think>a</think>b", [], "stop")),
        ("qwen3", f"<think>{NOW}</think>b", {}, {"tools": TOOLS}, (None, f"<think>{NOW}</think>b", [], "stop")),
        ("qwen3", f"<think>{NOW}</think>b<s>", APART, {"tools": TOOLS}, (NOW, "b", [], "stop")),
        ("qwen3", "<think>abc", APART, {"max_tokens": 3}, ("ab", "", [], "length")),
        ("qwen3", "<think>a</think>[]", APART, {"response_format": FORMAT}, ("a", "[]", [], "stop")),
        ("qwen3_5_think", "a</think>\n\nb", APART, {}, ("a", "b", [], "stop")),
        ("qwen3_5_think", "a</think>\n\n[]", {}, {"response_format": FORMAT}, ("a", "[]", [], "stop")),
        (
            "qwen3_5_think",
            "b",
            {**APART, "chat_template_kwargs": {"enable_thinking": False}},
            {},
            (None, "b", [], "stop"),
        ),
        ("qwen2_5", " b</think>c", CONTINUED, {"prefill": "<think>a"}, (" b", "c", [], "stop")),
        ("qwen2_5", " c", CONTINUED, {"prefill": "<think>a</think>b"}, (None, " c", [], "stop")),
        ("gptoss", HARMONY, {}, {}, ("a", "b", [], "stop")),
        ("gptoss", HARMONY, {"separate_reasoning": False}, {}, (None, HARMONY, [], "stop")),
        ("gptoss", HARMONY[:-1] + "[]", {}, {"response_format": FORMAT}, ("a", "[]", [], "stop")),
        ("gptoss", " c", CONTINUED, {"prefill": "b"}, (None, " c", [], "stop")),
        ("gemma4_v5", "<|channel>thought\na\n<channel|>b", {}, {}, ("a", "b", [], "stop")),
    ],
)
def test_reasoning_whole_and_streamed(special, template, text, extra, options, expected):
    with_template(special, template)
    options = dict(options)
    if prefill := options.pop("prefill", None):
        options["messages"] = [*ASKED, {"role": "assistant", "content": prefill}]
    assert both_ways(special, text, extra, **options) == expected


def test_reasoning_can_be_streamed_in_one_piece(special):
    with_template(special, "qwen3")
    chunks = ask(special, "<think>a b c d</think>e", {**APART, "stream_reasoning": False}, stream=True)
    assert [*filter(None, (getattr(c.choices[0].delta, "reasoning_content", None) for c in chunks))] == ["a b c d"]


def test_the_flags_name_the_formats_and_split_reasoning_by_default(flagged):
    with_template(flagged, "qwen3")
    text = '<think>a</think>{"name": "now", "parameters": {}}'
    assert both_ways(flagged, text, tools=TOOLS) == ("a", None, CALLS[1:], "tool_calls")
    assert both_ways(flagged, text, {"separate_reasoning": False}) == (None, text, [], "stop")


def test_allowed_tools_are_all_shown_but_only_they_can_be_called(special):
    tokenizer = with_template(special, "qwen3")
    other = written(tokenizer, [(CALLS[0][0], {"digits": "1"})]).rpartition("</think>\n\n")[2]

    def choosing(mode, text):
        tools = [{"type": "function", "function": {"name": "now"}}]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
        return ask(special, text, tools=TOOLS, tool_choice=choice)

    assert facts(choosing("required", NOW).choices[0])[2] == CALLS[1:]
    assert "get-tide.v2" in tokenizer.decode(choosing("auto", "No.").prompt_token_ids)
    for mode, text in (("auto", other), ("required", other), ("required", "No.")):
        with pytest.raises(openai.UnprocessableEntityError):
            choosing(mode, text)


@pytest.mark.parametrize(
    ("template", "effort", "sign"),
    [
        ("gptoss", "low", "Reasoning: low"),
        ("glm5_3", "max", "Effort: Max"),
        ("mistral_medium_3_5", "high", '"reasoning_effort": "high"'),
        ("deepseekv4_1_flash", 7, "Effort: 7 "),
        ("deepseekv3_v5", "high", "<｜Assistant｜><think>"),
        ("qwen3", "none", "<think>\n\n</think>"),
    ],
)
def test_reasoning_effort_reaches_the_template(special, template, effort, sign):
    with_template(special, template)
    assert sign in prompt_of(special, reasoning_effort=effort)


@pytest.mark.parametrize(
    ("template", "fields", "message"),
    [
        ("qwen3", {"reasoning_effort": "high"}, "reasoning_effort is not supported as 'high'.*only 'none'"),
        ("qwen2_5", {"reasoning_effort": "none"}, "reasoning_effort is not supported"),
        ("glm5_3", {"reasoning_effort": "medium"}, "reasoning_effort is not supported as 'medium'"),
        ("gptoss", {"reasoning_effort": "none"}, "reasoning_effort must be"),
        ("mistral_medium_3_5", {"reasoning_effort": "low"}, "reasoning_effort must be either"),
        ("gptoss", {"reasoning_effort": "low", "input_ids": [5]}, "with input_ids"),
        ("gptoss", {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}, "but chat_templ"),
        ("olmo3_instruct", {"tools": TOOLS}, "no known format of calls.*--tool-call-parser"),
        ("llama3_1", {"tools": TOOLS, "response_format": FORMAT}, "response_format cannot be combined with tools"),
        ("qwen3_5_think", {**APART, "regex": "a"}, "would constrain the reasoning"),
    ],
)
def test_what_cannot_be_honoured_is_refused(special, template, fields, message):
    with_template(special, template)
    with pytest.raises(openai.BadRequestError, match=message):
        ask(special, extra=fields)


def test_a_response_template_serves_where_the_format_is_not_ours(special, monkeypatch):
    tokenizer = with_template(special, "lfm2_2_5")
    if not hasattr(tokenizer, "get_response_parser"):
        with pytest.raises(openai.BadRequestError, match="no known format"):
            ask(special, tools=TOOLS)
        return
    from trl.chat_template_utils import lfm2_2_5_template

    monkeypatch.setattr(tokenizer, "response_template", lfm2_2_5_template)
    calls = [("now", {"a": "b"})]
    block = written(tokenizer, calls)
    text = written(tokenizer, calls, "So", f"Maybe {block}")
    assert both_ways(special, text, APART, tools=TOOLS) == (f"Maybe {block}", "So", calls, "tool_calls")
    assert both_ways(special, " No. ", tools=TOOLS) == (None, " No. ", [], "stop")
    with pytest.raises(openai.BadRequestError, match="can be read but not enforced"):
        ask(special, tools=TOOLS, tool_choice="required")
