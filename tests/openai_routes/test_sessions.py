"""Sessions record the ids that were sampled, whatever the template makes of them later."""

import asyncio
import copy
import json
import runpy
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
import requests
import serving
import torch
from agents import CALL, THOUGHT, TOOLS, assert_matches, drawn, fetch, saying, shown, spelt, user
from families import TEMPLATES
from openai_serving import connect, on_a_thread
from serving import until

from rollout import RolloutClient, Session
from rollout.protocol.server_limits import ServerLimits
from rollout.server.openai.sessions import store

END = "<|im_end|>"
SLOW = {"custom_logit_processor": "dawdle", "custom_params": {"seconds": 0.01}, "ignore_eos": True}
LETTERS = dict.fromkeys(["70", "71", "72"], 100)  # a bias under which a freely drawn reply is plain text
XML_CALL = "<tool_call>\n<function=tide>\n<parameter=port>\nCork\n</parameter>\n</function>\n</tool_call>"
QWEN_RESULTS = "\n<|im_start|>user\n<tool_response>\nlow\n</tool_response>\n<tool_response>\nlow\n</tool_response>"
QWEN_NEXT = "\n<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\n"
LLAMA_HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n".format
HARMONY_THOUGHT = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
# By template: a turn with calls, what follows it, a turn of text, and what follows that.
EPISODES = {
    "qwen3": (
        f"{THOUGHT}{CALL}\n{CALL}{END}",
        f"{QWEN_RESULTS}{END}\n<|im_start|>assistant\n",
        f"{THOUGHT}Ask the cat {END}",
        QWEN_NEXT,
    ),
    "qwen3_5_think": (
        f"hm\n\n</think>{XML_CALL}{XML_CALL}{END}",
        f"{QWEN_RESULTS}{END}\n<|im_start|>assistant\n<think>\n",
        f"hm</think>Ask the cat {END}",
        f"{QWEN_NEXT}<think>\n",
    ),
    "llama3_1": (
        '<|python_tag|>{"name":"tide","parameters":{"port":"Cork"}}<|eom_id|>',
        f'{LLAMA_HEADER("ipython")}"low"<|eot_id|>{LLAMA_HEADER("assistant")}',
        "Ask the cat <|eot_id|>",
        f"{LLAMA_HEADER('user')}Sure?<|eot_id|>{LLAMA_HEADER('assistant')}",
    ),
    "gptoss": (
        f"{HARMONY_THOUGHT}<|channel|>commentary to=functions.tide <|constrain|>json"
        '<|message|>{"port":"Cork"}<|call|>',
        '<|start|>functions.tide to=assistant<|channel|>commentary<|message|>"low"<|end|><|start|>assistant',
        f"{HARMONY_THOUGHT}<|channel|>final<|message|>Ask the cat<|return|>",
        "<|start|>user<|message|>Sure?<|end|><|start|>assistant",
    ),
    "glm4_7": (
        "hm</think><tool_call>tide<arg_key>port</arg_key><arg_value>Cork</arg_value></tool_call><|observation|>",
        "<tool_response>low</tool_response><|assistant|><think>",
        "hm</think>Ask the cat<|user|>",
        "Sure?<|assistant|><think>",
    ),
    "gemma4_v5": (
        '<|tool_call>call:tide{port:<|"|>Cork<|"|>}<tool_call|><|tool_response>',
        'response:tide{value:<|"|>low<|"|>}<tool_response|>',
        "Ask the cat<turn|>",
        "\n<|turn>user\nSure?<turn|>\n<|turn>model\n",
    ),
}


class Agent:
    """The `openai` package, at a new session's base URL."""

    def __init__(self, served, name=None):
        self.url = f"{served.url}/sessions/{name or uuid.uuid4().hex}"
        self.client, self.tokenizer = connect(self.url, strict=False), served.engine.tokenizer

    def ask(self, messages, text=None, extra=None, **fields):
        extra = {**(saying(self.tokenizer, text) if text else {}), **(extra or {})}
        return self.client.chat.completions.create(model="tiny", messages=messages, extra_body=extra, **fields)

    def reply(self, messages, text=None, stream=False, **fields):
        if not stream:
            return self.ask(messages, text, **fields).choices[0].message
        extra = saying(self.tokenizer, text)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in self.ask(messages, extra=extra, stream=True, **fields):
            state.handle_chunk(chunk)
        return state.get_final_completion().choices[0].message

    def drawn(self):
        return [drawn(self.tokenizer, trajectory) for trajectory in fetch(self.url)]


@pytest.fixture
def agent(qwen):
    made = Agent(qwen)
    with made.client:
        yield made


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("template", EPISODES)
def test_an_episode_with_tools_is_one_trajectory_that_matches_transformers(
    qwen, agent, family_models, template, stream
):
    tokenizer, (calls, results, answer, question) = qwen.engine.tokenizer, EPISODES[template]
    tokenizer.chat_template = TEMPLATES[template]
    messages = [{"role": "system", "content": "Be brief."}, user("Tide?")]
    opening = qwen.engine.tokenize(messages, tools=TOOLS)
    messages.append(agent.reply(messages, calls, stream, tools=TOOLS))
    assert len(messages[-1].tool_calls) == calls.count("Cork")
    messages += [{"role": "tool", "tool_call_id": call.id, "content": "low"} for call in messages[-1].tool_calls]
    messages += [agent.reply(messages, answer, stream, tools=TOOLS), user("Sure?")]
    last = agent.ask(messages, tools=TOOLS, max_tokens=6, seed=0, extra={"return_token_ids": True})  # drawn freely

    [trajectory] = fetch(agent.url)
    assert_matches(family_models[:1], trajectory)
    ids = trajectory["input_ids"]
    assert ids == last.prompt_token_ids + last.choices[0].token_ids
    assert ids[: len(opening) + len(spelt(tokenizer, calls))] == opening + spelt(tokenizer, calls)
    assert shown(tokenizer, trajectory).startswith(
        f"{tokenizer.decode(opening)}«{calls}»{results}«{answer}»{question}«"
    )
    assert last.usage.prompt_tokens_details.cached_tokens > len(opening)
    assert qwen.engine.tokenize(messages, tools=TOOLS) != last.prompt_token_ids


@pytest.mark.parametrize(
    ("template", "text", "fields", "expected"),
    [
        ("qwen3", "ab\ncd", {"max_tokens": 3}, f"«ab\n»{END}{QWEN_NEXT}"),
        ("qwen3", "ab STOP c", {"stop": "STOP"}, f"«ab STOP»{END}{QWEN_NEXT}"),
        ("qwen3", "ab</s>", {}, f"«ab</s>»{END}{QWEN_NEXT}"),
        ("gptoss", HARMONY_THOUGHT, {"max_tokens": 11}, "<|message|>h»<|end|><|start|>user<|message|>Sure?"),
        ("cohere2", "ab<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", {}, "<|END_OF_TURN_TOKEN|>»<|START_OF_TURN_TOKEN|>"),
    ],
)
def test_a_turn_is_closed_once_however_it_ended(agent, template, text, fields, expected):
    agent.tokenizer.chat_template = TEMPLATES[template]
    agent.ask([user("a"), agent.reply([user("a")], text, **fields), user("Sure?")], max_tokens=1)
    [trajectory] = fetch(agent.url)
    assert expected in shown(agent.tokenizer, trajectory)


def test_a_client_may_spell_a_reply_in_its_own_way(agent):
    options = {"tools": TOOLS, "extra": {"separate_reasoning": True}}
    reply = agent.reply([user("a")], f"{THOUGHT}Wait. {CALL}{END}", **options)
    assert reply.reasoning_content == "hm"
    arguments = json.dumps(json.loads(reply.tool_calls[0].function.arguments), indent=1)
    call = {"id": "mine", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    again = {"role": "assistant", "name": "me", "content": [{"type": "text", "text": "Wait.\n"}], "tool_calls": [call]}
    agent.ask([user("a"), again, {"role": "tool", "tool_call_id": "mine", "content": "low"}], f"b{END}", **options)
    assert agent.drawn() == [[f"{THOUGHT}Wait. {CALL}{END}", f"b{END}"]]


@pytest.mark.parametrize("change", ["question", "content", "reasoning", "tools", "template options"])
def test_a_chat_that_does_not_extend_the_sessions_starts_a_trajectory(qwen, agent, family_models, change):
    first = agent.reply([user("a")], f"{THOUGHT}b{END}", extra={"separate_reasoning": True}).to_dict()
    first |= {"content": {"content": "B"}, "reasoning": {"reasoning_content": "oh"}}.get(change, {})
    messages = [user("A" if change == "question" else "a"), first, user("c")]
    tools = TOOLS if change == "tools" else None
    options = {"enable_thinking": False} if change == "template options" else None
    agent.ask(messages, f"d{END}", {"chat_template_kwargs": options}, tools=tools)
    assert agent.drawn() == [[f"{THOUGHT}b{END}"], [f"d{END}"]]
    second = fetch(agent.url)[1]
    assert second["input_ids"][:-2] == qwen.engine.tokenize(messages, tools=tools, chat_template_kwargs=options)
    assert_matches(family_models[:1], second)


@pytest.mark.parametrize(("template", "count"), [("qwen3", 1), ("deepseekv3", 2)])
def test_a_later_system_message_is_not_lost_where_the_template_moves_it_to_the_top(agent, template, count):
    agent.tokenizer.chat_template = TEMPLATES[template]
    later = [{"role": "system", "content": "Hurry."}, user("c")]
    agent.ask([user("a"), agent.reply([user("a")], "b"), *later], "d")
    trajectories = fetch(agent.url)
    assert len(trajectories) == count
    assert "Hurry." in shown(agent.tokenizer, trajectories[-1])


def test_branches_keep_the_sampled_ids_and_count_each_token_once(agent, family_models):
    history = [user("a"), agent.reply([user("a")], f"{THOUGHT}b the cat{END}")]
    choices = agent.ask([*history, user("c")], n=2, max_tokens=5, seed=1, extra={"ignore_eos": True}).choices
    agent.ask([*history, user("c"), choices[1].message, user("e")], f"f{END}")
    agent.ask([*history, user("C")], f"g{END}")
    trajectories = fetch(agent.url)
    first = spelt(agent.tokenizer, f"{THOUGHT}b the cat{END}")
    assert [sum(each["loss_mask"]) for each in trajectories] == [len(first) + 5, 5 + 2, 2]
    start = trajectories[0]["loss_mask"].index(1)
    for trajectory in trajectories:
        assert trajectory["input_ids"][start : start + len(first)] == first
        assert_matches(family_models[:1], trajectory)


def test_replies_that_differ_only_in_hidden_tokens_are_told_apart_by_their_calls_ids(agent):
    texts = [f"{CALL}{END}", f"{CALL.replace('  ', ' ')}{END}"]
    first, _ = [agent.reply([user("a")], text, tools=TOOLS) for text in texts]
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "low"}
    agent.ask([user("a"), first, result], f"b{END}", tools=TOOLS)
    assert agent.drawn() == [[texts[0], f"b{END}"], [texts[1]]]


def test_chats_that_run_together_in_one_session_each_have_their_trajectory(agent, family_models):
    def play(name):
        messages = [user(name)]
        for turn in range(3):
            messages += [agent.reply(messages, f"{name}{turn}{END}", stream=turn == 1), user("more")]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(play, "abcdef"))
    assert sorted(agent.drawn()) == [[f"{name}{turn}{END}" for turn in range(3)] for name in "abcdef"]
    for trajectory in fetch(agent.url):
        assert_matches(family_models[:1], trajectory)


@contextmanager
def in_mid_turn(served, agent, messages, **fields):
    """Gives a future of the reply, once some of it has been drawn."""
    before = served.engine.stats()["generated_tokens"]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(agent.ask, messages, extra={**SLOW, "logit_bias": LETTERS}, seed=0, **fields)
        until(lambda: served.engine.stats()["generated_tokens"] > before + 2)
        yield running


def test_each_token_names_the_weights_that_drew_it(qwen, agent, family_models):
    messages = [user("a"), agent.reply([user("a")], f"b{END}"), user("c")]
    before = qwen.engine.stats()["generated_tokens"]
    chunks = agent.ask(messages, extra=SLOW, max_tokens=40, stream=True)
    until(lambda: qwen.engine.stats()["generated_tokens"] > before + 2)
    qwen.engine.pause_generation("retract")
    qwen.engine.update_weights_from_tensor(family_models[1].state_dict(), weight_version="a label")
    qwen.engine.continue_generation()
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    agent.ask([*messages, {"role": "assistant", "content": text}, user("d")], f"e{END}")
    [trajectory] = fetch(agent.url)
    versions = [version for version in trajectory["weight_versions"] if version >= 0]
    assert versions == sorted(versions)
    assert 2 < versions.count(0) < 42
    assert_matches(family_models, trajectory)


@pytest.mark.parametrize("then", ["retries", "goes on", "continues the reply"])
def test_an_aborted_turn_counts_unless_the_agent_asks_again(qwen, agent, then):
    messages = [user("a"), agent.reply([user("a")], f"b{END}"), user("c")]
    with in_mid_turn(qwen, agent, messages, max_tokens=500) as running:
        qwen.engine.abort_request(abort_all=True)
    [choice] = running.result().choices
    part = choice.message.content
    assert (choice.finish_reason, agent.drawn()) == ("abort", [[f"b{END}", part]])
    if then == "retries":
        agent.ask(messages, f"d{END}")
        assert agent.drawn() == [[f"b{END}", f"d{END}"]]
    elif then == "goes on":
        agent.ask([*messages, choice.message, user("e")], f"d{END}")
        assert agent.drawn() == [[f"b{END}", part, f"d{END}"]]
    else:
        agent.ask([*messages, choice.message], f"d{END}", {"continue_final_message": True})
        agent.ask([*messages, {"role": "assistant", "content": f"{part}d"}, user("e")], f"f{END}")
        assert agent.drawn() == [[f"b{END}", f"{part}d{END}", f"f{END}"]]


@pytest.mark.parametrize(
    ("template", "text", "fields", "goes_on"),
    [
        ("qwen3", CALL[:20], {"tools": TOOLS}, False),
        ("qwen3", "<think>hm</th", {"separate_reasoning": True}, False),
        ("gptoss", f"{HARMONY_THOUGHT}<|channel|>comm", {"tools": TOOLS}, False),
        ("qwen3", '{"a', {"response_format": {"type": "json_object"}}, False),
        ("qwen3", "ab", {"regex": "[a-z]+"}, False),
        ("qwen3", "Wait. ", {"tools": TOOLS, "parallel_tool_calls": False}, True),
        ("qwen3", "<think>hm", {"tools": TOOLS, "tool_choice": "required", "separate_reasoning": True}, True),
    ],
)
def test_a_reply_is_continued_only_where_a_new_parser_and_grammar_can_begin(agent, template, text, fields, goes_on):
    agent.tokenizer.chat_template = TEMPLATES[template]
    cut = agent.reply([user("a")], text, extra=fields, max_tokens=len(spelt(agent.tokenizer, text)))
    with nullcontext() if goes_on else pytest.raises(openai.BadRequestError, match="cannot be continued"):
        agent.ask([user("a"), cut], "b", {**fields, "continue_final_message": True}, max_tokens=1)
    assert agent.drawn() == [[text + "b" * goes_on]]


def test_a_prefill_is_given_and_not_drawn(agent):
    messages = [user("a"), agent.reply([user("a")], f"b{END}"), user("c")]
    agent.ask([*messages, {"role": "assistant", "content": "Well"}], f", d{END}", {"continue_final_message": True})
    agent.ask([*messages, {"role": "assistant", "content": "Well, d"}, user("e")], f"f{END}")
    [trajectory] = fetch(agent.url)
    assert f"Well«, d{END}»\n<|im_start|>user\ne" in shown(agent.tokenizer, trajectory)


def test_a_turn_that_fails_or_that_its_client_leaves_is_not_recorded(qwen, agent):
    messages = [user("a"), agent.reply([user("a")], f"b{END}"), user("c")]
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        agent.ask(messages, max_tokens=5000)
    with pytest.raises(openai.InternalServerError):  # the processor raises at the third token
        agent.ask(messages, "x", {"ignore_eos": True})
    with agent.ask(messages, extra=SLOW, max_tokens=1000, stream=True) as chunks:
        next(chunks), next(chunks)
    until(lambda: not qwen.engine.stats()["running"])
    agent.ask(messages, f"d{END}")
    assert agent.drawn() == [[f"b{END}", f"d{END}"]]


def test_a_deleted_session_is_gone_even_with_a_turn_under_way(qwen, agent):
    with in_mid_turn(qwen, agent, [user("a")], max_tokens=30) as running:
        assert requests.delete(agent.url).status_code == 200
    assert running.result().usage.completion_tokens == 30
    assert [send(agent.url).status_code for send in (requests.get, requests.delete)] == [404, 404]


def test_what_a_session_cannot_record_is_refused(agent):
    assert [model.id for model in agent.client.models.list()] == ["tiny"]
    with pytest.raises(openai.BadRequestError, match="input_ids is not supported in a session"):
        agent.ask([user("a")], extra={"input_ids": [5]})
    response = requests.post(f"{agent.url}/v1/completions", json={"prompt": "a"})
    assert (response.status_code, "records only chats" in response.text) == (400, True)
    assert requests.get(agent.url).status_code == 404  # and it has taken no room


@contextmanager
def limited(saved, **limits):
    with on_a_thread(saved[0].folder, flags={"limits": ServerLimits(**limits)}) as served:
        yield served


def chat(served, name, **fields):
    body = {"messages": [user("a")], "max_tokens": 2, "ignore_eos": True, **fields}
    return requests.post(f"{served.url}/sessions/{name}/v1/chat/completions", json=body)


@pytest.mark.parametrize(("limit", "value"), [("max_sessions", 2), ("max_session_tokens", 40)])
def test_a_full_store_refuses_a_new_session_and_keeps_the_others(saved, limit, value):
    with limited(saved, **{limit: value}) as served:
        *_, refused = responses = [chat(served, name) for name in "abc"]
        assert [response.status_code for response in responses] == [200, 200, 503]
        assert f"--{limit.replace('_', '-')}" in refused.json()["message"]
        assert [len(fetch(f"{served.url}/sessions/{name}")) for name in "ab"] == [1, 1]
        requests.delete(f"{served.url}/sessions/a")
        assert chat(served, "c").status_code == 200


def test_a_session_stops_growing_while_it_can_still_be_read(saved):
    with limited(saved, max_reply_bytes=4000) as served:
        responses = [chat(served, "a") for _ in range(5)]
        assert "--max-reply-bytes" in responses[-1].json()["message"]
        assert len(fetch(f"{served.url}/sessions/a")) == sum(response.ok for response in responses) > 1


def test_choices_whose_copies_of_the_prompt_would_make_a_session_unreadable_are_refused(saved):
    with limited(saved, max_reply_bytes=100_000) as served:
        responses = [chat(served, "a", messages=[user("a" * 300)], n=n) for n in (1, 128)]
        assert len(fetch(f"{served.url}/sessions/a")) == 1
        assert (responses[1].status_code, "--max-reply-bytes" in responses[1].text) == (400, True)


def test_an_unused_session_expires_and_says_so(saved, monkeypatch, caplog):
    now = [time.monotonic()]
    monkeypatch.setattr(store, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with limited(saved, max_sessions=3, max_session_idle_seconds=100) as served, ThreadPoolExecutor(1) as pool:
        assert [chat(served, name).status_code for name in ("idle", "read")] == [200, 200]
        served.engine.pause_generation("in_place")
        waiting = pool.submit(chat, served, "waiting")
        until(lambda: served.engine.stats()["waiting"])
        for _ in range(2):
            now[0] += 60
            fetch(f"{served.url}/sessions/read")
        served.engine.continue_generation()
        assert (waiting.result().status_code, len(fetch(f"{served.url}/sessions/waiting"))) == (200, 1)
        for response in (requests.get(f"{served.url}/sessions/idle"), chat(served, "idle")):
            assert (response.status_code, "expired after 100 s" in response.text) == (410, True)
        assert "'idle' has expired" in caplog.text
        assert requests.delete(f"{served.url}/sessions/idle").status_code == 200
        assert chat(served, "idle").status_code == 200


def tide(port: str):
    """The tide.

    Args:
        port: A port.
    """


def test_a_session_in_process_takes_the_chat_routes_fields(qwen, family_models):
    session, tokenizer = Session(qwen.engine), qwen.engine.tokenizer

    def fields(text):
        return {**saying(tokenizer, text), "custom_logit_processor": serving.dictate, "tools": [tide]}

    message = session.chat([user("a")], **fields(f"{THOUGHT}{CALL}{END}"))["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": {"tide": "low"}}
    reply = asyncio.run(session.async_chat([user("a"), message, result], **fields(f"b{END}")))
    assert reply["choices"][0]["message"]["content"] == "b"
    [trajectory] = session.trajectories()
    assert drawn(tokenizer, trajectory) == [f"{THOUGHT}{CALL}{END}", f"b{END}"]
    assert_matches(family_models[:1], trajectory)
    for name, value in {"stream": True, "model": "other", "max_new_tokens": 3}.items():
        with pytest.raises(ValueError, match=f"{name} is not supported"):
            session.chat([user("a")], **{name: value})


def test_a_session_in_process_works_over_a_client(qwen, family_models):
    with RolloutClient(qwen.url) as client:
        session = Session(client)
        first = session.chat([user("a")], **saying(client.tokenizer, f"b the cat{END}"))["choices"][0]["message"]
        session.chat([user("a"), first, user("c")], max_tokens=4, ignore_eos=True)
    [trajectory] = session.trajectories()
    assert sum(trajectory["loss_mask"]) == len("b the cat") + 1 + 4
    assert_matches(family_models[:1], trajectory)


def test_the_example_learns_from_the_logprobs_that_its_agent_drew(qwen, family_models, monkeypatch):
    path = Path(__file__).parents[2] / "examples" / "agent.py"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    example = runpy.run_path(str(path))
    qwen.engine.tokenizer.chat_template = path.with_suffix(".jinja").read_text()
    with RolloutClient(qwen.url, "none") as client:
        episodes = asyncio.run(example["play"](client, [(12, 34)]))
    assert requests.get(f"{qwen.url}/sessions/0").status_code == 404
    model = copy.deepcopy(family_models[0])
    rows = [(index % 2 - 0.5, trajectory) for index, (_, [trajectory]) in enumerate(episodes)]
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    before, after = (example["learn"](model, optimizer, rows) for _ in range(2))
    assert before < 1e-4 < after
