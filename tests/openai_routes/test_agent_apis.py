"""The Responses API and Anthropic's Messages API, through their own clients, which validate every reply and event."""

import base64
import io
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
import requests
from agents import CALL, PARAMETERS, THOUGHT, TIDE, TOOLS, assert_matches, drawn, events_of, fetch, saying, spelt, user
from families import TEMPLATES
from openai_serving import TLS, connect, on_a_thread
from serving import until
from vision_models import picture, tiny_processor, tiny_vision_model

END = "<|im_end|>"
CALLING, ANSWER = f"{THOUGHT}Wait.{CALL}\n{CALL}{END}", f"{THOUGHT}Ask the cat{END}"
FUNCTION = {"type": "function", **TIDE}
TOOL = {"name": "tide", "description": "d", "input_schema": PARAMETERS, "cache_control": {"type": "ephemeral"}}
SLOW = {"custom_logit_processor": "dawdle", "ignore_eos": True, "logit_bias": {"70": 100}}


class Tide(pydantic.BaseModel):
    level: Literal["low", "high"]


def claude(url, key="none"):
    options = {"api_key": key, "max_retries": 0, "timeout": 30, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=url, http_client=anthropic.DefaultHttpxClient(verify=TLS), **options)


@pytest.fixture
def url(qwen):
    return f"{qwen.url}/sessions/{uuid.uuid4().hex}"


def respond(client, stream, **fields):
    if not stream:
        return client.responses.create(model="tiny", **fields)
    with client.responses.stream(model="tiny", **fields) as events:
        seen = list(events)
    final = seen[-1].response
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert "".join(event.delta for event in seen if event.type == "response.output_text.delta") == final.output_text
    done = [event.item.id for event in seen if event.type == "response.output_item.done"]
    assert done == [item.id for item in final.output]
    return final


def send(client, stream, max_tokens=300, **fields):
    if not stream:
        return client.messages.create(model="tiny", max_tokens=max_tokens, **fields)
    with client.messages.stream(model="tiny", max_tokens=max_tokens, **fields) as events:
        return events.get_final_message()


def chat_with(call_ids):
    """What both episodes stand for, after their first turn."""
    function = {"name": "tide", "arguments": {"port": "Cork"}}
    calls = [{"id": name, "type": "function", "function": function} for name in call_ids]
    turn = {"role": "assistant", "content": "Wait.", "reasoning_content": "hm", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": "low"} for name in call_ids]
    return [{"role": "system", "content": "Be brief."}, user("Tide?"), turn, *results]


def prompt_of(url):
    """Of a session's only turn."""
    [trajectory] = fetch(url)
    return trajectory["input_ids"][: trajectory["loss_mask"].index(1)]


@pytest.mark.parametrize("stream", [False, True])
def test_an_episode_of_responses_is_one_trajectory(qwen, url, family_models, stream):
    tokenizer, items = qwen.engine.tokenizer, [user([{"type": "input_text", "text": "Tide?"}])]
    fields = {"instructions": "Be brief.", "tools": [FUNCTION], "store": False}
    with connect(url) as client, connect(f"{url}-other") as other:
        first = respond(client, stream, input=items, **fields, extra_body=saying(tokenizer, CALLING))
        thought, _, *calls = first.output
        assert (first.status, thought.content[0].text, first.output_text) == ("completed", "hm", "Wait.")
        assert [(call.name, call.arguments) for call in calls] == [("tide", '{"port": "Cork"}')] * 2
        items += first.output
        items += [{"type": "function_call_output", "call_id": call.call_id, "output": "low"} for call in calls]
        second = respond(client, stream, input=items, **fields, extra_body=saying(tokenizer, ANSWER))
        respond(other, stream, input=items, **fields, max_output_tokens=1)
    [trajectory] = fetch(url)
    assert (second.output_text, drawn(tokenizer, trajectory)) == ("Ask the cat", [CALLING, ANSWER])
    assert_matches(family_models[:1], trajectory)
    usage = second.usage
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens == len(trajectory["input_ids"])
    assert (usage.input_tokens_details.cached_tokens > 0, usage.output_tokens_details.reasoning_tokens) == (True, 2)
    assert prompt_of(f"{url}-other") == qwen.engine.tokenize(chat_with([c.call_id for c in calls]), tools=TOOLS)


@pytest.mark.parametrize("stream", [False, True])
def test_each_response_comes_back_as_one_turn_even_if_empty_or_next_to_another(qwen, url, stream):
    tokenizer, items = qwen.engine.tokenizer, []
    texts = [END, f"a{END}", f"{THOUGHT}b{THOUGHT}c{END}", f"d{END}", f"e{END}", f"f{END}"]
    with connect(url) as client:
        for index, text in enumerate(texts):
            items += [user("?")] * (index < 2)
            response = respond(client, stream, input=items, extra_body=saying(tokenizer, text))
            items += response.output if index < 4 else [{"role": "assistant", "content": response.output_text}]
    assert [drawn(tokenizer, each) for each in fetch(url)] == [texts]


@pytest.mark.parametrize("stream", [False, True])
def test_an_episode_of_anthropics_messages_is_one_trajectory(qwen, url, family_models, stream):
    tokenizer, messages = qwen.engine.tokenizer, [user("Tide?")]
    fields = {"system": [{"type": "text", "text": "Be brief."}], "tools": [TOOL], "thinking": {"type": "adaptive"}}
    with claude(url) as client, claude(f"{url}-other") as other:
        first = send(client, stream, messages=messages, **fields, extra_body=saying(tokenizer, CALLING))
        thought, text, *calls = first.content
        assert (first.stop_reason, thought.thinking, text.text) == ("tool_use", "hm", "Wait.")
        assert [(call.name, call.input) for call in calls] == [("tide", {"port": "Cork"})] * 2
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "low"} for call in calls]
        messages += [{"role": "assistant", "content": first.content}, user(results)]
        counted = client.messages.count_tokens(model="tiny", messages=messages, **fields).input_tokens
        second = send(client, stream, messages=messages, **fields, extra_body=saying(tokenizer, ANSWER))
        send(other, stream, 1, messages=messages, **fields)
    [trajectory] = fetch(url)
    assert (second.stop_reason, second.content[1].text) == ("end_turn", "Ask the cat")
    assert drawn(tokenizer, trajectory) == [CALLING, ANSWER]
    assert_matches(family_models[:1], trajectory)
    usage = second.usage
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == counted
    assert counted + usage.output_tokens == len(trajectory["input_ids"])
    assert prompt_of(f"{url}-other") == qwen.engine.tokenize(chat_with([call.id for call in calls]), tools=TOOLS)


@pytest.mark.parametrize("stream", [False, True])
def test_each_api_says_why_a_reply_ended(qwen, stream):
    said = {"extra_body": saying(qwen.engine.tokenizer, "ab STOP c")}
    cut = respond(qwen.client, stream, input="a", max_output_tokens=2, **said)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "ab")
    assert cut.output[0].status == "incomplete"
    with claude(qwen.url) as client:
        assert send(client, stream, 2, messages=[user("a")], **said).stop_reason == "max_tokens"
        stopped = send(client, stream, messages=[user("a")], stop_sequences=["STOP"], **said)
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == ("stop_sequence", "STOP", "ab ")


def test_an_aborted_message_is_paused_and_goes_on_when_it_is_sent_back(qwen, url):
    engine = qwen.engine
    with claude(url) as client, ThreadPoolExecutor(2) as pool:
        running = pool.submit(send, client, False, 1000, messages=[user("a")], extra_body=SLOW)
        response = pool.submit(respond, qwen.client, True, input="a", extra_body=SLOW)
        until(lambda: engine.stats()["running"] == 2)
        before = engine.stats()["generated_tokens"]
        until(lambda: engine.stats()["generated_tokens"] > before + 4)
        engine.abort_request(abort_all=True)
        paused = running.result()
        assert (paused.stop_reason, response.result().status) == ("pause_turn", "incomplete")
        messages = [user("a"), {"role": "assistant", "content": paused.content}]
        send(client, False, messages=messages, extra_body=saying(engine.tokenizer, f"b{END}"))
    assert [drawn(engine.tokenizer, each) for each in fetch(url)] == [[f"{paused.content[0].text}b{END}"]]


@pytest.mark.parametrize(
    ("text", "in_session", "stream"),
    [(f"Wait.{CALL[:20]}", True, False), (f"{CALL}\n", True, True), ("<think>hm", False, False)],
)
def test_an_aborted_message_that_cannot_go_on_is_an_error_to_retry(qwen, url, text, in_session, stream):
    engine, fields = qwen.engine, {"messages": [user("a")], "tools": [TOOL]}
    said = saying(engine.tokenizer, text + " " * 900)
    aim = engine.stats()["generated_tokens"] + len(spelt(engine.tokenizer, text))
    with claude(url if in_session else qwen.url) as client, ThreadPoolExecutor(1) as pool:
        running = pool.submit(send, client, stream, 1000, **fields, extra_body=said)
        until(lambda: engine.stats()["generated_tokens"] > aim)
        engine.abort_request(abort_all=True)
        with pytest.raises(anthropic.APIStatusError, match="cannot be continued") as caught:
            running.result()
        assert caught.value.body["error"]["type"] == "overloaded_error"
        send(client, stream, **fields, extra_body=saying(engine.tokenizer, ANSWER))
    if in_session:
        assert [drawn(engine.tokenizer, each) for each in fetch(url)] == [[ANSWER]]


def test_counting_tokens_does_not_change_which_of_two_equal_replies_goes_on(qwen, url):
    tokenizer, texts = qwen.engine.tokenizer, [f"b{END}", f"{THOUGHT}b{END}"]
    messages = [user("a"), {"role": "assistant", "content": "b"}, user("c")]
    with claude(url) as client:
        for text in texts:
            send(client, False, messages=messages[:1], extra_body=saying(tokenizer, text))
        client.messages.count_tokens(model="tiny", messages=messages)
        send(client, False, messages=messages, extra_body=saying(tokenizer, END))
    assert [drawn(tokenizer, each) for each in fetch(url)] == [[texts[0]], [texts[1], END]]


def test_min_tokens_is_among_the_extensions(qwen):
    eager = {"logit_bias": {str(qwen.engine.tokenizer.eos_token_id): 100}, "min_tokens": 3}
    assert respond(qwen.client, False, input="a", extra_body=eager).usage.output_tokens == 4


def test_schemas_and_forced_calls_are_enforced(qwen):
    schema = {**Tide.model_json_schema(), "additionalProperties": False}
    no_thought = {str(qwen.engine.tokenizer.convert_tokens_to_ids("<think>")): -100}
    quiet = {"extra_body": {"temperature": 0, "logit_bias": no_thought}}
    thoughtless = {"model": "tiny", "input": "a", "reasoning": {"effort": "none"}, **quiet}
    assert qwen.client.responses.parse(text_format=Tide, **thoughtless).output_parsed.level in ("low", "high")
    function = {"type": "function", "name": "note", "parameters": schema}
    choice = {"type": "function", "name": "note"}
    *_, call = qwen.client.responses.create(tools=[FUNCTION, function], tool_choice=choice, **thoughtless).output
    assert (call.name, bool(Tide.model_validate_json(call.arguments))) == ("note", True)
    with claude(qwen.url) as client:
        fields = {"messages": [user("a")], "thinking": {"type": "disabled"}, **quiet}
        output = {"format": {"type": "json_schema", "schema": schema}}
        Tide.model_validate_json(send(client, False, output_config=output, **fields).content[-1].text)
        tools = [TOOL, {"name": "note", "input_schema": schema}]
        *_, call = send(client, False, tools=tools, tool_choice={"type": "tool", "name": "note"}, **fields).content
    assert (call.name, bool(Tide.model_validate(call.input))) == ("note", True)


def test_thinking_and_a_tools_failure_show_in_the_prompt(qwen, url):
    call = {"type": "tool_use", "id": "x", "name": "tide", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "x", "content": "no port", "is_error": True}
    messages = [user("a"), {"role": "assistant", "content": [call]}, user([result, {"type": "text", "text": "b"}])]
    with claude(url) as client:
        send(client, False, 1, messages=messages, tools=[TOOL], thinking={"type": "disabled"})
        assert qwen.engine.tokenizer.decode(prompt_of(url)).endswith(
            f"Error: no port\n</tool_response>{END}\n<|im_start|>user\nb{END}\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        qwen.engine.tokenizer.chat_template = TEMPLATES["gptoss"]
        with pytest.raises(anthropic.BadRequestError, match="thinking cannot be disabled"):
            send(client, False, messages=[user("a")], thinking={"type": "disabled"})


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"max_tool_calls": 1}, "max_tool_calls"),
        ({"include": ["message.output_text.logprobs"]}, "message.output_text.logprobs"),
        ({"reasoning": {"summary": "detailed"}}, "summary"),
        ({"text": {"verbosity": "low"}}, "verbosity"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{**FUNCTION, "defer_loading": True}]}, "defer_loading"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [user([{"type": "input_file", "file_id": "f"}])]}, "input_file"),
        ({"extra_body": {"n": 2}}, "n"),
        ({"extra_body": {"separate_reasoning": False}}, "separate_reasoning"),
    ],
)
def test_responses_refuses_by_name_what_it_does_not_do(qwen, fields, name):
    with pytest.raises(openai.BadRequestError, match=rf"\b{name}\\?'? is not supported"):
        qwen.client.responses.create(**{"model": "tiny", "input": "a", **fields})


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"container": "c"}, "container"),
        ({"thinking": {"type": "enabled", "budget_tokens": 100}}, "thinking.budget_tokens"),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, "display"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"tools": [{**TOOL, "input_examples": [{}]}]}, "input_examples"),
        ({"messages": [user([{"type": "document", "source": {}}])]}, "document"),
        ({"extra_body": {"mcp_servers": [{}]}}, "mcp_servers"),
    ],
)
def test_messages_refuses_by_name_what_it_does_not_do(qwen, fields, name):
    with claude(qwen.url) as client, pytest.raises(anthropic.BadRequestError) as caught:
        send(client, False, **{"messages": [user("a")], **fields})
    body = anthropic.types.ErrorResponse.model_validate(caught.value.body)
    assert body.error.type == "invalid_request_error"
    assert f"{name} is not supported" in body.error.message.replace("'", "")


def test_each_client_gets_errors_in_its_own_shape(qwen):
    failing = {**saying(qwen.engine.tokenizer, "ab"), "ignore_eos": True}  # the processor raises at the fourth token
    with pytest.raises(openai.BadRequestError) as too_long:
        qwen.client.responses.create(model="tiny", input="a" * 3000)
    assert too_long.value.code == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="IndexError"):
        respond(qwen.client, True, input="a", extra_body=failing)
    with claude(qwen.url) as client:
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            send(client, False, messages=[user("a" * 3000)])
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            client.messages.create(model="other", max_tokens=1, messages=[user("a")])
        with pytest.raises(anthropic.APIStatusError, match="IndexError") as failed:
            send(client, True, messages=[user("a")], extra_body=failing)
    assert anthropic.types.ErrorResponse.model_validate(failed.value.body).error.type == "api_error"


def test_a_stream_names_its_events_and_has_no_other_end(qwen):
    body = {"messages": [user("a")], "max_tokens": 1, "stream": True, **saying(qwen.engine.tokenizer, "b")}
    events = events_of(requests.post(f"{qwen.url}/v1/messages", json=body))
    blocks = [f"content_block_{stage}" for stage in ("start", "delta", "stop")]
    assert [name for name, _ in events] == ["message_start", *blocks, "message_delta", "message_stop"]
    assert all(name == data["type"] for name, data in events)


def test_sessions_need_the_key_which_may_come_in_anthropics_header(saved):
    with on_a_thread(saved[0].folder, flags={"api_key": "sesame"}) as served:
        url = f"{served.url}/sessions/a"
        with claude(url, "wrong") as client, pytest.raises(anthropic.AuthenticationError) as caught:
            send(client, False, messages=[user("a")])
        assert anthropic.types.ErrorResponse.model_validate(caught.value.body).error.type == "authentication_error"
        with claude(url, "sesame") as client:
            assert send(client, False, 1, messages=[user("a")]).usage.output_tokens == 1
        assert [ask(url).status_code for ask in (requests.get, requests.delete)] == [401, 401]
        assert len(requests.get(url, headers={"Authorization": "Bearer sesame"}).json()["trajectories"]) == 1


def test_a_session_spells_out_the_images_of_each_turn_in_either_api(tmp_path):
    model, images, data = tiny_vision_model("idefics3"), [picture(20, 12), picture(8, 8)], []
    model.save_pretrained(tmp_path)
    tiny_processor("idefics3").save_pretrained(tmp_path)
    for image in images:
        image.save(buffer := io.BytesIO(), "PNG")
        data.append(base64.b64encode(buffer.getvalue()).decode())
    said = {"custom_logit_processor": "dictate", "custom_params": {"ids": [7, 8]}, "logprob_mode": "raw"}
    with on_a_thread(str(tmp_path)) as served:
        url, messages, items = f"{served.url}/sessions/", [], []
        with claude(f"{url}messages") as client, connect(f"{url}responses") as other:
            for png in data:
                source = {"type": "base64", "media_type": "image/png", "data": png}
                messages.append(user([{"type": "image", "source": source}]))
                reply = send(client, False, 2, messages=messages, extra_body=said)
                messages.append({"role": "assistant", "content": reply.content})
                items.append(user([{"type": "input_image", "image_url": f"data:image/png;base64,{png}"}]))
                items += respond(other, False, input=items, max_output_tokens=2, extra_body=said).output
        [trajectory], [same] = fetch(f"{url}messages"), fetch(f"{url}responses")
        ids = trajectory["input_ids"]
        assert (ids, sum(trajectory["loss_mask"])) == (same["input_ids"], 4)
        assert served.engine.tokenize(ids, image_data=images) == ids
        [expected] = served.engine.logprobs([ids[:-2]], [ids[-2:]], image_data=[images])
    assert trajectory["logprobs"][-2:] == pytest.approx(expected, abs=1e-4)
