import io
import json
import os
import runpy
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import yaml
from factory import HELLO, save_model, save_value_head
from fastapi.testclient import TestClient
from llamafactory.api.app import create_app
from llamafactory.chat import ChatModel as Reference
from llamafactory.chat import chat_model
from llamafactory.train.tuner import run_exp
from serving import until
from torch_sender import own_port
from transformers import TrainerCallback

from integrations.hf_trainer import RolloutCallback
from integrations.llamafactory import __main__ as commands
from integrations.llamafactory import api
from integrations.llamafactory.__main__ import main

EXAMPLES = Path(__file__).parents[2] / "examples"


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def port():
    with own_port() as port:
        yield port


@pytest.fixture(scope="module")
def client(args, port, tmp_path_factory):
    config = tmp_path_factory.mktemp("api") / "config.yaml"
    config.write_text(yaml.safe_dump(args))
    command = [sys.executable, "-m", "integrations.llamafactory", "api", config, "rollout_config.context_length=128"]
    settings = {"API_HOST": "127.0.0.1", "API_PORT": str(port), "API_KEY": "key", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, env={**os.environ, **settings}, cwd=EXAMPLES.parent) as process:
        try:
            until(lambda: process.poll() is not None or listens(port), 200)
            with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=0) as client:
                yield client
        finally:
            process.terminate()


def test_the_api_serves_the_openai_client(client, theirs):
    def ask(**call):
        return client.chat.completions.create(**{"model": "any", "messages": HELLO, **call})

    (expected,) = theirs.chat(HELLO)
    with ThreadPoolExecutor(4) as pool:
        for reply in pool.map(lambda _: ask(presence_penalty=0), range(4)):
            assert reply.choices[0].message.content == expected.response_text
            assert reply.choices[0].finish_reason == expected.finish_reason
            assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected.prompt_length, 12)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in ask(stream=True))
    assert streamed == "".join(theirs.stream_chat(HELLO))
    assert len({choice.message.content for choice in ask(n=3).choices}) == 3
    with pytest.raises(openai.BadRequestError, match="context length of 128"):
        ask(messages=[{"role": "user", "content": "x" * 200}])


def test_the_api_scores(tmp_path, make_model):
    args = save_model(tmp_path)
    save_value_head(tmp_path)
    model = make_model({**args, "stage": "rm"})
    reply = TestClient(create_app(model)).post("/v1/score/evaluation", json={"model": "any", "messages": ["a", "bc"]})
    assert reply.json()["scores"] == pytest.approx(model.get_scores(["a", "bc"]), abs=1e-4)


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setattr(chat_model, "ChatModel", chat_model.ChatModel)  # which the command replaces

    def run(*words, typed=""):
        monkeypatch.setattr(sys, "argv", ["llamafactory", *map(str, words)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        main()

    return run


@pytest.mark.hub
def test_the_chat_command_runs_the_example(command, capsys):
    question, config = "What is the capital of France?", EXAMPLES / "llamafactory.yaml"
    command("chat", config, "do_sample=false", typed=f"{question}\n")
    printed = capsys.readouterr().out
    theirs = Reference({**yaml.safe_load(config.read_text()), "do_sample": False})
    theirs.engine.model.float()  # it ignores infer_dtype
    (expected,) = theirs.chat([{"role": "user", "content": question}])
    assert "Paris" in expected.response_text
    assert f"Assistant: {expected.response_text}\n" in printed


def test_a_bad_command_line_gets_one_message(command, tmp_path):
    (broken := tmp_path / "broken.yaml").write_text("a: [")
    for words, cause in (
        (["train", broken], "usage"),
        (["chat"], "usage"),
        (["chat", tmp_path / "absent.yaml"], "absent.yaml"),
        (["chat", broken], "broken.yaml"),
        (["chat", EXAMPLES / "llamafactory.yaml", "temprature=1"], "temprature"),
    ):
        with pytest.raises(SystemExit, match=cause):
            command(*words)


def test_the_api_refuses_fields_that_it_would_not_follow(ours):
    client, body = TestClient(api.create_app(ours)), {"model": "any", "messages": HELLO}
    for name, value in {"seed": 0, "presence_penalty": 0.5, "max_completion_tokens": 2, "tool_choice": "none"}.items():
        reply = client.post("/v1/chat/completions", json={**body, name: value})
        assert (reply.status_code, name in reply.json()["detail"]) == (400, True)
    harmless = {"seed": None, "frequency_penalty": 0.0, "user": "u", "tool_choice": "auto"}
    assert client.post("/v1/chat/completions", json={**body, **harmless}).status_code == 200
    assert client.post("/v1/chat/completions", content="{").status_code == 422


def test_without_a_key_the_api_stays_on_this_machine(ours, monkeypatch):
    hosts = []
    monkeypatch.setattr(commands.uvicorn, "run", lambda app, host, port: hosts.append(host))
    for settings in ({}, {"API_KEY": "key"}, {"API_HOST": "::"}):
        for name in ("API_KEY", "API_HOST"):
            monkeypatch.setenv(name, settings.get(name, ""))
        commands.api(ours)
    assert hosts == ["127.0.0.1", "0.0.0.0", "::"]


def test_the_callback_formats_chats_with_the_template_that_is_trained(args, tmp_path, make_model):
    (tmp_path / "rows.json").write_text(json.dumps([{"instruction": "a", "input": "", "output": "b"}] * 2))
    (tmp_path / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.json"}}))
    model = {"model_name_or_path": args["model_name_or_path"], "template": "alpaca", "default_system": "Be brief."}
    tool = {"name": "f", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    called = [*parts, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}]
    instructed, tools = [{"role": "system", "content": "S"}, *parts], [{"type": "function", "function": tool}]
    callback, seen = RolloutCallback(measure_drift=False), []

    class Ask(TrainerCallback):
        def on_step_begin(self, *_, **kwargs):
            seen.extend(callback.rollout([parts, instructed], max_new_tokens=1).prompt_ids)
            seen.extend(callback.rollout([called], tools=tools, max_new_tokens=1).prompt_ids)

    data = {"dataset_dir": str(tmp_path), "dataset": "rows", "output_dir": str(tmp_path / "out"), "report_to": "none"}
    run_exp({**model, **data, "do_train": True, "max_steps": 1}, callbacks=[callback, Ask()])
    engine = make_model(model).engine
    turns = [*HELLO, {"role": "function", "content": '{"name": "f", "arguments": {"x": 1}}'}]
    turns.append({"role": "observation", "content": "2"})
    reply = [{"role": "assistant", "content": ""}]
    cases = (HELLO + reply, None, None), (HELLO + reply, "S", None), (turns + reply, None, json.dumps([tool]))
    assert seen == [engine.template.encode_oneturn(engine.tokenizer, *case)[0] for case in cases]
    assert "Be brief." in engine.tokenizer.decode(seen[0])


def test_the_callback_follows_a_lora_run(args, ours, tmp_path, monkeypatch):
    """The example, on a small model."""
    monkeypatch.setattr(
        sys, "argv", ["example", *(f"{name}={args[name]}" for name in ("model_name_or_path", "template"))]
    )
    sys.argv += ["learning_rate=0.02"]
    example = runpy.run_path(str(EXAMPLES / "llamafactory_sft.py"))
    example["main"](tmp_path)

    history = json.loads((tmp_path / "adapter" / "trainer_state.json").read_text())["log_history"]
    logs = [log for log in history if "eval_exact" in log]
    assert [log["step"] for log in logs] == [4, 8]
    question = example["HELD_OUT"][0]
    call = {"messages": [{"role": "user", "content": question}], "system": example["SYSTEM"], "max_new_tokens": 8}
    (trained,) = Reference({**args, "adapter_name_or_path": str(tmp_path / "adapter")}).chat(**call)
    assert [trained] != ours.chat(**call)
    assert logs[-1]["eval_rollout/samples"].startswith(f"{question}\n-> {trained.response_text}\n\n")
