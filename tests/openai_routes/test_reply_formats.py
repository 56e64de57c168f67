"""What the real templates render is read back, however it is cut into pieces."""

import random
import sys
from dataclasses import replace

import pytest
from families import ASKED, CALLS, FAMILIES, FUNCTIONS, MARKERS, TEMPLATES, read, tokenizer_with, written
from tiny_tokenizers import ids_of

from rollout.server.openai.parser_names import CALL_PARSERS, REASONING_PARSERS, check_parser_names
from rollout.server.openai.parsing.dialect import CALL_FORMATS, REASONING_FORMATS, THINK, dialect_of, parser_for
from rollout.server.openai.parsing.harmony import ANALYSIS
from rollout.server.openai.parsing.reply import ParseOptions
from rollout.server.openai.parsing.specials import SpecialFilter
from rollout.server.openai.parsing.values import typed

TOKENIZER = tokenizer_with("special")
# By the start of a template's name; the longest counts.
EXPECTED = {
    **dict.fromkeys(["qwen2_5", "qwen3", "smollm3"], "hermes"),
    **dict.fromkeys(["qwen3_5", "qwen3_6", "qwen3_8", "qwen3_coder", "nemotron_3", "lfm3", "minicpmv4_7"], "qwen_xml"),
    **dict.fromkeys(["llama3_1", "llama3_2"], "llama3"),
    **dict.fromkeys(["mistral_large", "mistral_medium"], "mistral"),
    **dict.fromkeys(["deepseekv3", "deepseek_r1"], "deepseek_v3"),
    **dict.fromkeys(["deepseekv3_v5", "deepseekv3_v6"], "deepseek_v31"),
    **dict.fromkeys(["glm4moe", "laguna"], "glm45"),
    **dict.fromkeys(["glm4_7", "glm5", "laguna_v3", "laguna_v4"], "glm47"),
    **dict.fromkeys(["gemma4", "diffusion_gemma"], "gemma4"),
    **dict.fromkeys(["qwen2_5_vl", "llama3_1_v2"]),
    **dict.fromkeys(["old_mistral", "mistral_7b_v0_3", "mistral_nemo"], "mistral_list"),
    "deepseekv4_1": "deepseek_v41",
    "gptoss": "harmony",
}


def dialect(template, *flags):
    TOKENIZER.chat_template = TEMPLATES[template]
    return dialect_of(TOKENIZER, *flags or (None, None))


def reading_of(template, **options):
    found = dialect(template)
    prompt = TOKENIZER.apply_chat_template(ASKED, add_generation_prompt=True, return_dict=False, **options)
    opened, resumed = found.position(prompt, prefilled=False)
    return ParseOptions(found.reasoning, found.calls, FUNCTIONS, opened, resumed)


def in_any_pieces(reading, text, cut=False):
    whole = read(reading, text, cut=cut)
    for cuts in [range(len(text) + 1), *([place] for place in range(0, len(text), 1 + len(text) // 40))]:
        assert read(reading, text, cuts, cut) == whole, cuts
    return whole


def calls_for(template):
    return CALLS[:1] if template.startswith(("llama", "gptoss")) else CALLS


@pytest.mark.parametrize("template", [name for name in TEMPLATES if not name.endswith("_training")])
def test_a_template_shows_its_format_and_its_calls_are_read_back(template):
    starts = [start for start in EXPECTED if template.startswith(start)]
    name = EXPECTED[max(starts, key=len)] if starts else None
    # These look for calls only beside a null content, which newer releases of transformers take out of a message.
    if template.startswith(("deepseek_r1", "deepseekv3_v3")) and dialect(template).calls is None:
        name = None
    assert dialect(template).calls is CALL_FORMATS.get(name)
    if name is not None:
        reading, calls = reading_of(template), calls_for(template)
        text = written(TOKENIZER, calls).removesuffix("<|tool_response>")
        assert read(reading, text) == read(reading, text, range(len(text))) == ("", "", calls)


@pytest.mark.parametrize("template", [name for name in FAMILIES if name not in ("llama3_1", "old_mistral")])
def test_a_call_inside_reasoning_is_none(template):
    options = {"thinking": True} if template == "deepseekv3_v5" else {}
    reading, calls = reading_of(template, **options), calls_for(template)
    block = written(TOKENIZER, CALLS[1:]).rpartition("</think>")[2].removesuffix("<|tool_response>").strip()
    thought = f"Maybe {block} or not"
    text = written(TOKENIZER, calls, reasoning=thought, **options).removesuffix("<|tool_response>")
    if template == "gptoss":  # its call ends a message, so reasoning can hold only the rest
        text, thought = (each.replace(block, block.removesuffix("<|call|>")) for each in (text, thought))
    assert in_any_pieces(reading, text) == (thought, "", calls)
    # Cut off, and unfinished.
    for cut in (True, False):
        assert in_any_pieces(reading, text.partition(" or not")[0], cut) == (thought.removesuffix(" or not"), "", [])
    _, content, found = in_any_pieces(replace(reading, separate=False), text)
    assert (found, thought in content, content.rstrip().endswith(reading.reasoning.closer)) == (calls, True, True)


@pytest.mark.parametrize("template", FAMILIES)
def test_a_call_that_is_cut_off_is_whole_or_stays_content(template):
    reading = replace(reading_of(template), opened=False)
    text = written(TOKENIZER, CALLS[:1]).rpartition("</think>")[2].removesuffix("<|tool_response>").strip("\n")
    for end in range(text.index("12"), len(text)):
        _, content, calls = read(reading, text[:end], cut=True)
        assert calls == CALLS[:1] or (content, calls) == (text[:end], []), end


@pytest.mark.parametrize("template", FAMILIES)
def test_damaged_replies_read_the_same_in_any_pieces_and_lose_no_letter(template):
    reading, chance = reading_of(template), random.Random(0)
    good = written(TOKENIZER, calls_for(template), reasoning=None if template == "old_mistral" else "Hm")
    own = [marker for marker in MARKERS if marker in good]
    for _ in range(150):
        text = good + chance.choice(["", good])
        for _ in range(chance.randrange(1, 4)):
            place = chance.randrange(len(text) + 1)
            text = text[:place] + chance.choice(["Ω", '"', "}", "\n", *own]) + text[place + chance.randrange(9) :]
        cut, chosen = chance.random() < 0.3, replace(reading, separate=chance.random() < 0.7)
        whole = read(chosen, text, cut=cut)
        assert read(chosen, text, sorted(chance.choices(range(len(text) + 1), k=30)), cut) == whole, text
        if template not in ("gptoss", "old_mistral"):  # which have headers and ids that are only the format's
            assert str(whole).count("Ω") == text.count("Ω"), text


@pytest.mark.parametrize("template", FAMILIES)
def test_the_cost_grows_with_the_text(template):
    reading = replace(reading_of(template), opened=False)
    good = written(TOKENIZER, CALLS[:1]).rpartition("</think>")[2]
    unclosed = good[: good.index("12") + 2]

    def steps(text):
        count = 0

        def tally(frame, event, argument):
            nonlocal count
            count += len(argument) if event == "return" and frame.f_code.co_name == "_take" else 1

        sys.setprofile(tally)
        try:
            read(reading, text, range(0, len(text), 50))
        finally:
            sys.setprofile(None)
        return count

    for piece in (unclosed, "a<think>", " " * 40):
        assert steps(unclosed + piece * 120) < 4.5 * steps(unclosed + piece * 40)


HERMES = ParseOptions(THINK, CALL_FORMATS["hermes"], FUNCTIONS)
NOW, NOW_BLOCK = [("now", {})], '<tool_call>{"name": "now"}</tool_call>'


@pytest.mark.parametrize(
    ("changes", "text", "expected"),
    [
        ({}, "\n<think>\n a \n</think>\n\nb ", ("a", "b ", [])),
        ({}, "<think>\n\n</think>\n\nb", ("", "b", [])),
        ({}, "  a</think>b", ("", "  a</think>b", [])),
        ({}, f"Use <think> so. {NOW_BLOCK}", ("", "Use <think> so.", NOW)),
        ({}, f"<think>a</think>b <think>{NOW_BLOCK}</think>c", (f"a\n{NOW_BLOCK}", "b c", [])),
        ({"separate": False}, f"So <think>{NOW_BLOCK}</think>c", ("", f"So <think>{NOW_BLOCK}</think>c", [])),
        ({"opened": True}, "<think>a</think>b", ("a", "b", [])),
        ({"opened": True, "resumed": True}, " and so</think>b", (" and so", "b", [])),
        ({"resumed": True}, " b", ("", " b", [])),
        ({"json_answer": True}, '<think>a</think>["<think></think>"]', ("a", '["<think></think>"]', [])),
    ],
)
def test_where_reasoning_begins_and_ends(changes, text, expected):
    assert in_any_pieces(replace(HERMES, **changes), text) == expected


def test_reasoning_can_come_in_one_piece():
    for stream, expected in ((True, ["a", " b", "", ""]), (False, ["", "", "a b", ""])):
        reader = parser_for(replace(HERMES, stream_reasoning=stream))
        assert [reader.read(piece, last=False).reasoning for piece in ("<think>a", " b</th", "ink>", "c")] == expected
    assert read(replace(HERMES, stream_reasoning=False), "<think>a b ", [8], cut=True) == ("a b ", "", [])


DSML = '<｜DSML｜function_calls>\n<｜DSML｜invoke name="now">\n{"a": 1}\n</｜DSML｜invoke>\n</｜DSML｜function_calls>'
XML = "<tool_call><function=now><parameter=a>\n%s\n</parameter></function>"


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("llama3", '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}; {"name": "now"}', "", NOW * 2),
        ("llama3", '{"name": "Bob"}', None, []),
        ("llama3", 'Say {"name": "now", "parameters": {}}', None, []),
        ("llama3", '<|python_tag|>search.call(query="a")', None, []),
        ("mistral", "a[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}", "a", NOW),
        ("mistral", '[TOOL_CALLS][{"name": "now", "arguments": "{}"}] b', " b", NOW),
        ("mistral", '[TOOL_CALLS][{"name": "now"}, 3]', None, []),
        ("deepseek_v32", f"a\n\n{DSML}", "a", [("now", {"a": 1})]),
        ("qwen_xml", XML % "b</parameter>c", "", [("now", {"a": "b</parameter>c"})]),
        ("qwen_xml", XML % NOW_BLOCK, "", [("now", {"a": NOW_BLOCK})]),
        ("qwen_xml", XML % "1\n</parameter><parameter=a>2", None, []),
        (
            "gemma4",
            '<|tool_call>call:now{<|"|>a:b<|"|>: [ ], c d:-1e3}<tool_call|>',
            "",
            [("now", {"a:b": [], "c d": -1e3})],
        ),
        ("gemma4", "<|tool_call>call:now{a:" + "[" * 2000, None, []),
        ("harmony", "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}", "", NOW),
        ("harmony", "<|channel|>analysis to=python code<|message|>print(1)", None, []),
        ("harmony", "<|channel|>commentary to=functions.now<|message|>{", None, []),
        ("harmony", "plain text", None, []),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.now<|channel|>analysis"
            "<|message|>{}<|call|>",
            "Wait.",
            NOW,
        ),
    ],
)
def test_forms_that_models_write_and_templates_do_not(name, text, content, calls):
    reading = ParseOptions(ANALYSIS if name == "harmony" else THINK, CALL_FORMATS[name], FUNCTIONS)
    assert in_any_pieces(reading, text) == ("", text if content is None else content, calls)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "007", "007"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"$ref": "#/$defs/Code"}, "1", "1"),
        ({"$ref": "#/$defs/Loop"}, "1", 1),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"enum": ["1", 2]}, "1", "1"),
        ({}, "12,5", "12,5"),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_a_bare_value_has_the_type_of_its_schema(schema, text, value):
    definitions = {"Code": {"enum": ["1", "2"]}, "Loop": {"$ref": "#/$defs/Loop"}}
    found = typed(text, {"properties": {"a": schema}, "$defs": definitions}, "a")
    assert (found, type(found)) == (value, type(value))


def test_the_flags_choose_a_format():
    assert {name for names in CALL_PARSERS.values() for name in names} == set(CALL_FORMATS)
    assert set(REASONING_PARSERS.values()) == {None, *REASONING_FORMATS}
    assert dialect("qwen3", "llama3", None).calls is CALL_FORMATS["llama3"]
    assert dialect("old_mistral", "mistral", None).calls is CALL_FORMATS["mistral_list"]
    assert dialect("smollm2", None, "gpt-oss").calls is CALL_FORMATS["harmony"]
    assert dialect("smollm2", None, "deepseek-r1").position([5], prefilled=False) == (True, False)
    assert dialect("smollm2", None, "qwen3").position([5], prefilled=False) == (False, False)
    for names, message in [
        (("pythonic", None), "--tool-call-parser"),
        ((None, "r1"), "--reasoning-parser"),
        (("qwen", "gpt-oss"), "one format"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_parser_names(*names)


@pytest.mark.parametrize(
    ("template", "prefill", "position"),
    [
        ("qwen3", "", (False, False)),
        ("qwen3", "<think>\n", (True, False)),
        ("qwen3", "<think>\nSo", (True, True)),
        ("qwen3", "<think>a</think>b", (False, True)),
        ("qwen3", "b", (False, True)),
        ("gptoss", "", (False, False)),
        ("gptoss", "<|channel|>analysis<|message|>So", (True, True)),
        (
            "gptoss",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>",
            (False, True),
        ),
    ],
)
def test_only_the_models_own_turn_opens_reasoning(template, prefill, position):
    found, chat = dialect(template), [{"role": "user", "content": "What is <think> or <|channel|>analysis<|message|>?"}]
    prompt = TOKENIZER.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert found.position(ids_of(TOKENIZER, prompt + prefill), prefilled=True) == position


def test_only_special_tokens_that_were_drawn_are_hidden():
    specials = SpecialFilter({1: "<s>"})
    pieces = [("a<s>", [7, 8, 9], False), ("b<", [7, 1], False), ("s>c", [7], True)]
    assert "".join(specials.read(*piece) for piece in pieces) == "a<s>bc"
