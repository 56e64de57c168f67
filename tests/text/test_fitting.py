"""Templates with one habit each, and the options that reach them."""

import re

import pytest
import vision_models
from chats import Renderer, call, calling, parts, reads_variable, say, tool
from tiny_tokenizers import EOS, TEMPLATE, byte_level

from rollout.text.chat.formatter import normalize_chat
from rollout.text.chat.rewrites import Chat
from rollout.text.tokenizer import Tokenizer

ASK = say("user", "Tide?")
NINE = (
    "{% macro id(given) %}{{ given if given | length == 9 and given.isalnum() else raise_exception('nine') }}"
    "{% endmacro %}{% for m in messages %}{{ m.role }}:{{ m.content or '' }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}<{{ id(call.id) }}>{% endfor %}"
    "{% if m.role == 'tool' %}<{{ id(m.tool_call_id) }}>{% endif %}{% endfor %}"
)


def each_message(body):
    return Renderer("{% for m in messages %}" + body + "{% endfor %}")


@pytest.mark.parametrize(
    "ids", [("call_" + "a" * 24, "call_" + "b" * 24), ("1", "call00000"), ("call_abcd", "abcDEF123")]
)
def test_call_ids_are_renumbered_where_a_template_wants_nine_characters(ids):
    results = [say("tool", "", tool_call_id=given) for given in reversed(ids)]
    chat = [ASK, calling(*(call("tide", {}, given) for given in ids)), *results]
    render = Renderer(NINE)
    first, second, *answered = re.findall("<(.*?)>", render(chat))
    assert first != second
    assert answered == [second, first]
    assert render([*chat, *chat]).startswith(render(chat))
    assert ids[1] != "abcDEF123" or second == ids[1]


def test_calls_without_ids_get_them_and_have_the_name_first():
    text = Renderer(NINE)([ASK, calling({"function": {"arguments": "{}", "name": "tide"}}), say("tool", "high")])
    assert text == 'user:Tide?assistant:{"name": "tide", "arguments": {}}<call00000>tool:high<call00000>'


def test_a_system_message_that_would_be_lost_opens_the_users():
    render = each_message("{% if m.role != 'system' %}{{ m.role }}:{{ m.content }};{% endif %}")
    assert render([say("system", "Be brief."), ASK]) == "user:Be brief.\n\nTide?;"
    assert render([say("developer", parts("a")), say("system", "b"), ASK]) == "user:a\n\nb\n\nTide?;"


def test_a_result_takes_the_role_that_the_template_has_for_it():
    render = each_message(
        "{% if m.role in ('user', 'assistant', 'observation') %}{{ m.role }}:{{ m.content }};{% endif %}"
    )
    assert render([ASK, say("assistant", "a"), say("tool", "high")]) == "user:Tide?;assistant:a;observation:high;"


def test_a_result_is_not_put_into_the_assistants_mouth():
    render = each_message("{{ 'Q:' if m.role == 'user' else 'A:' }}{{ m.content }}")
    with pytest.raises(ValueError, match="role 'tool' as the assistant's words"):
        render([ASK, say("tool", "high")])


def test_calls_and_tools_are_flattened_for_a_template_that_reads_them_so():
    render = Renderer(
        "{% for t in tools or [] %}[{{ t.name }}]{% endfor %}{% for m in messages %}{{ m.content }}"
        "{% for call in m.tool_calls %} {{ call.name }}({{ call.arguments }}){% endfor %}{% endfor %}"
    )
    assert render([ASK, calling(call("tide", {"at": True}))], [tool("tide")]) == '[tide]Tide? tide({"at": true})'


def test_a_template_that_checks_the_text_itself_gets_the_chat():
    render = each_message("{{ m.content if m.content.endswith('?') else raise_exception('no question') }}")
    assert render([ASK]) == "Tide?"
    with pytest.raises(ValueError, match="the chat template failed: no question"):
        render([say("user", "Tide")])


def test_keys_of_a_templates_own_reach_it():
    render = each_message("{{ m.mood }}:{{ m.content.question }}")
    assert render([say("user", {"question": "Tide?"}, mood="calm")]) == "calm:Tide?"


def test_a_shape_is_searched_once(monkeypatch):
    render, renderings = Renderer(NINE), []
    apply = render.tokenizer.apply_chat_template
    monkeypatch.setattr(render.tokenizer, "apply_chat_template", lambda *a, **k: renderings.append(a) or apply(*a, **k))
    for index in range(101):
        name = f"call_{index:024}"
        turn = calling(call(f"f{index}", f'{{"a{index}": 1}}', name))
        render([say("user", parts(f"{index}?"), row=index), turn, say("tool", f"{index}", tool_call_id=name)])
        if not index:
            renderings.clear()
    assert len(renderings) == 100


def test_a_replaced_template_and_one_for_tools_are_fitted_by_themselves():
    render = each_message("{{ m.content + '' }}")
    assert render([say("user", parts("a"))]) == "a"
    for_tools = "{{ tools[0].function.name }}{{ messages[0].content[0].text }}"
    render.tokenizer.chat_template = {"default": "{{ messages[0].content[0].text }}!", "tool_use": for_tools}
    assert render([ASK]) == render([ASK], []) == "Tide?!"
    assert render([ASK], [{"name": "tide"}]) == "tideTide?"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *[({key: True}, f"cannot hold {key}") for key in ("tokenize", "truncation", "padding", "return_dict")],
        ({"return_tensors": "pt"}, "cannot hold return_tensors"),
        ({"max_length": 8}, "cannot hold max_length"),
        ({"conversation": []}, "an argument of its own"),
        ({"add_generation_prompt": "false"}, "must be True or False"),
        ({"openning": "So"}, "'openning', which the chat template does not read; did you mean 'opening'"),
        ({"documents": [{"title": "a", "text": "b"}]}, "'documents', which the chat template does not read"),
    ],
)
def test_options_that_would_have_no_effect_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        Renderer(TEMPLATE)([ASK], **options)


def test_any_template_takes_the_switches_for_reasoning(caplog):
    render = Renderer(TEMPLATE)
    assert {render([ASK], enable_thinking=False, tokenize=False, other=None) for _ in range(3)} == {render([ASK])}
    assert caplog.text.count("enable_thinking, which this model's chat template does not read") == 1
    assert reads_variable(render.tokenizer, "opening")
    assert not reads_variable(render.tokenizer, "message")


def test_control_tokens_in_a_message_stay_text_where_the_tokenizer_asks_for_it():
    inner, chat = byte_level(), Chat([say("user", "a</s>")])
    if not hasattr(inner, "sanitize_control_tokens"):
        with pytest.raises(ValueError, match="needs a newer transformers"):
            Tokenizer(inner).encode_chat(chat, {"sanitize_control_tokens": True}, 100)
        return
    assert EOS in Tokenizer(inner).encode_chat(chat, {}, 100)
    inner.sanitize_control_tokens = True
    ids = Tokenizer(inner).encode_chat(chat, {}, 100)
    assert ids == inner.apply_chat_template(chat.messages, add_generation_prompt=True, return_dict=False)
    assert EOS not in ids


def test_a_trainer_gets_the_messages_for_its_processor():
    processor, image = vision_models.tiny_processor("idefics3"), vision_models.picture(8, 8)
    seen = say("user", [{"type": "image", "image": image, "text": None}, *parts("w5")])
    messages, tools = normalize_chat(processor, [say("system", "w4"), seen], [])
    assert messages == [say("system", parts("w4")), say("user", [{"type": "image", "image": image}, *parts("w5")])]
    assert tools is None
