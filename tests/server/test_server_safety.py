"""Who is let in, and how much they may ask."""

import json
import pickle
import re
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import pytest
import serving
from plain_http import Command, Http, altered, events, request, stopped
from serving import until

from rollout import RolloutClient
from rollout.cli import main

KEY, PAGE = "sk-open-sesame", "https://app.example"
FLAGS = f"""
    --log-level debug --allowed-origins {PAGE}/ --incremental-streaming-output --watchdog-timeout 0.5
    --max-body-bytes 100000 --max-batch-size 8 --max-n 4 --max-logprobs 3 --max-queued-requests 6
"""


@pytest.fixture(scope="module")
def command(saved, tmp_path_factory):
    with Command(saved[0].folder, tmp_path_factory.mktemp("guarded"), *FLAGS.split(), key=KEY) as command:
        yield command


@pytest.fixture
def guarded(command, saved):
    http = command.ready()
    with RolloutClient(http.url, KEY) as client:
        serving.reset(client, saved[0])
    return http


@pytest.fixture
def serve(monkeypatch, capsys):
    """Runs the command up to where it would serve. Returns its settings, or its error."""
    monkeypatch.delenv("ROLLOUT_API_KEY", raising=False)
    served = []
    monkeypatch.setattr("rollout.server.process.serve", lambda settings, listener: served.append(settings))
    monkeypatch.setattr("rollout.cli._log_to_stderr", lambda level: None)
    return lambda *flags: capsys.readouterr().err if main(["serve", "model", "--port=0", *flags]) else served.pop()


def operations(http):
    paths = http.get("/openapi.json")["paths"]
    return [(method, re.sub(r"\{.*?\}", "x", path)) for path in paths for method in paths[path]]


def test_beyond_loopback_a_key_or_the_opt_out_is_wanted(serve, monkeypatch):
    assert serve().host == "127.0.0.1"
    for flags in ([], ["--api-key", "None"]):
        assert "pass --api-key, or --allow-no-api-key" in serve("--host", "0.0.0.0", *flags)
    assert serve("--host", "0.0.0.0", "--api-key", KEY).api_key == KEY
    with monkeypatch.context() as patch:
        patch.setenv("ROLLOUT_API_KEY", KEY)
        settings = serve("--host", "0.0.0.0")
        assert (settings.api_key, KEY in repr(settings)) == (KEY, False)
    # A socket that is not bound gives its address as 0.0.0.0, and opens no port.
    monkeypatch.setattr("rollout.cli.serve.listen", lambda *_: socket.socket())
    settings = serve("--allow-no-api-key")
    assert (settings.host, settings.api_key, settings.local_names) == ("0.0.0.0", None, None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--api-key=", "the API key must be"),
        ("--port=65536", "port must be at most 65535"),
        ("--max-n=0", "max_n must be at least 1"),
        ("--watchdog-timeout=nan", "--watchdog-timeout must be in"),
        ("--tool-call-parser=llama9", "--tool-call-parser must be one of"),
        ("--allowed-origins app.example", "takes origins like"),
        ("--allowed-origins https://app.example/page", "takes origins like"),
        ("--logit-processors a", "takes NAME=MODULE:OBJECT"),
        ("--logit-processors a=b:c a=b:d", "names 'a' twice"),
    ],
)
def test_a_flag_that_could_not_work_is_refused(serve, flags, message):
    assert message in serve(*flags.split())


def test_none_from_a_launch_script_is_no_value(serve):
    names = ("api-key", "served-model-name", "chat-template", "tool-call-parser", "file-storage-path")
    settings = serve(*(f"--{name}=None" for name in names))
    assert (settings.api_key, settings.chat_template, settings.file_storage_path) == (None, None, None)
    assert settings.served_model_name == "model"


def test_the_key_guards_everything_but_health(guarded):
    stranger, others = Http(guarded.url), ["/openapi.json", "/nothing", "/health/", "/health/x", "//health"]
    for method, path in [*operations(guarded), *(("get", path) for path in others)]:
        response = stranger.send(method, path, {})
        expected = (200, {"state": "ready"}) if path == "/health" else (401, {"error": "Unauthorized"})
        assert (response.status_code, response.json()) == expected, path
    for wrong in ("Bearer None", "Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}", KEY, "Bearer é"):
        assert stranger.send("POST", "/pause_generation", headers={"Authorization": wrong}).status_code == 401
    assert guarded.get("/health") == {"state": "ready"}


@pytest.mark.parametrize("key", [None, "wrong"])
def test_a_client_with_a_wrong_key_says_so(guarded, key):
    with RolloutClient(guarded.url, key) as client:
        for call in (client.stats, lambda: client.generate("the", stream=True)):
            with pytest.raises(PermissionError, match="refused the API key"):
                call()


def test_the_key_is_in_no_reply_and_no_log(guarded, command):
    for method, path in operations(guarded):
        if method == "get" or "generate" in path:
            response = guarded.send(method, path, {})
            assert KEY not in f"{response.headers} {response.text}", path
    with RolloutClient(guarded.url, KEY) as client:
        assert KEY not in repr(client)
    assert "GET /server_info" in command.log
    assert KEY not in command.log


def test_an_unknown_key_is_logged_once(guarded, command):
    for _ in range(3):
        guarded.post("/generate", request(colour="red", image_data=None))
    assert re.findall(r"Ignoring the unknown key (\S+)", command.log) == ["'colour'"]


def test_web_pages_are_refused_by_default(server):
    http = Http(server.url)
    for method, path, headers in (
        ("POST", "/pause_generation", {"Origin": PAGE}),
        ("POST", "/pause_generation", {"Origin": "null"}),
        ("OPTIONS", "/generate", {"Origin": PAGE, "Access-Control-Request-Method": "POST"}),
        ("GET", "/flush_cache", {"Sec-Fetch-Site": "cross-site"}),
    ):
        response = http.send(method, path, headers=headers)
        assert (response.status_code, response.headers.get("access-control-allow-origin")) == (403, None)


def test_an_allowed_page_gets_cors_and_still_needs_the_key(guarded):
    asking = {
        "Origin": PAGE,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    calling = {"Origin": PAGE, "Sec-Fetch-Site": "cross-site", "Host": "proxy.example"}
    for response, status in (
        (Http(guarded.url).send("OPTIONS", "/generate", headers=asking), 200),
        (Http(guarded.url).send("POST", "/generate", request(), calling), 401),
        (guarded.send("POST", "/generate", request(), calling), 200),
    ):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, PAGE)
    assert guarded.send("POST", "/generate", request(), {"Origin": "https://other.example"}).status_code == 403


@pytest.mark.parametrize(
    "code", ["serving:dictate", json.dumps({"callable": pickle.dumps(print).hex()}), ["dawdle", {"a": 1}]], ids=range(3)
)
def test_a_logit_processor_is_only_ever_a_name(guarded, code):
    given = {"custom_logit_processor": code}
    for path, body in (
        ("/generate", request(**given)),
        ("/generate", {"text": ["a"], "sampling_params": [given]}),
        ("/rollout", {"prompts": ["a"], "sampling": given}),
        ("/iter_rollouts", {"prompts": ["a"], "sampling": given}),
        ("/continue_rollout", stopped(1, given)),
        ("/continue_rollout", stopped(1, json.dumps(given))),
    ):
        assert "registered with --logit-processors (dictate, dawdle, crash, hang)" in guarded.refusal(path, body)


def test_a_chat_template_is_not_taken_either(guarded):
    chat, given = [{"role": "user", "content": "a"}], {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}
    assert "is code" in guarded.refusal("/tokenize", {"prompt": chat, **given})
    for path in ("/rollout", "/iter_rollouts"):
        assert "is code" in guarded.refusal(path, {"prompts": [chat], "sampling": given})
    for path in ("/score", "/embed"):
        assert "is code" in guarded.refusal(path, {"prompts": [chat], "options": given})


@pytest.mark.parametrize(
    ("flag", "most", "path", "make"),
    [
        ("n", 4, "/generate", lambda n: request(1, {"n": n})),
        ("n", 4, "/generate", lambda n: {"text": ["a"], "sampling_params": [{"n": n, "max_new_tokens": 1}]}),
        ("n", 4, "/rollout", lambda n: {"prompts": ["a"], "n": n, "sampling": {"max_new_tokens": 1}}),
        ("n", 4, "/iter_rollouts", lambda n: {"prompts": ["a"], "n": n, "sampling": {"max_new_tokens": 1}}),
        ("n", 4, "/continue_rollout", stopped),
        ("batch-size", 8, "/continue_rollout", lambda n: altered(stopped(n), n=1, prompt_ids=[[5]] * n)),
        (
            "logprobs",
            3,
            "/continue_rollout",
            lambda n: altered(stopped(1, {"top_logprobs_num": n}), top_logprobs=[[[]]]),
        ),
        ("batch-size", 8, "/generate", lambda n: request(1, input_ids=[[1]] * n)),
        ("batch-size", 4, "/generate", lambda n: request(1, {"n": 2}, input_ids=None, text=["a"] * n)),
        ("batch-size", 8, "/rollout", lambda n: {"prompts": ["a"] * n, "sampling": {"max_new_tokens": 1}}),
        ("batch-size", 8, "/logprobs", lambda n: {"prompt_ids": [[1]] * n, "completion_ids": [[1]] * n}),
        ("logprobs", 3, "/generate", lambda n: request(1, top_logprobs_num=n)),
        ("logprobs", 3, "/generate", lambda n: request(1, {"top_logprobs_num": n})),
        ("logprobs", 3, "/generate", lambda n: request(1, token_ids_logprob=[*range(n)])),
        ("logprobs", 3, "/generate", lambda n: request(1, input_ids=[[1], [2]], token_ids_logprob=[None, [*range(n)]])),
    ],
)
def test_a_limit_holds_exactly_and_names_its_flag(guarded, flag, most, path, make):
    assert guarded.send("POST", path, make(most)).status_code == 200
    assert f"(--max-{flag})" in guarded.refusal(path, make(most + 1))


@pytest.mark.parametrize("framing", [bytes, lambda data: iter([data[:60000], data[60000:]])], ids=["sized", "chunked"])
def test_the_size_of_a_body(guarded, framing):
    body = json.dumps(request()).encode()
    assert guarded.send("POST", "/generate", data=framing(body.ljust(100000))).ok
    response = guarded.send("POST", "/generate", data=framing(body.ljust(100001)))
    assert (response.status_code, "--max-body-bytes" in response.json()["message"]) == (413, True)


def raw_request(http, headers, body=b""):
    connection = socket.create_connection(("127.0.0.1", urlsplit(http.url).port), timeout=30)
    head = f"POST /generate HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n{headers}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


@pytest.mark.parametrize(
    ("headers", "start"),
    [(f"Content-Length: {10**12}", b""), ("Transfer-Encoding: chunked", b"%x\r\n%b" % (10**9, b" " * 100001))],
    ids=["sized", "chunked"],
)
def test_a_huge_body_is_refused_before_it_has_arrived(guarded, headers, start):
    with raw_request(guarded, headers, start) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_deep_nesting(guarded):
    response = guarded.send("POST", "/generate", data='{"input_ids": ' + "[" * 40000 + "]" * 40000 + "}")
    assert (response.status_code, "nested more than 200" in response.json()["message"]) == (400, True)


def test_the_queue_holds_against_a_burst(guarded, command):
    guarded.post("/pause_generation")
    body, process = json.dumps(request()).encode(), psutil.Process(command.process.pid)
    with ExitStack() as stack:
        burst = [stack.enter_context(raw_request(guarded, f"Content-Length: {len(body)}")) for _ in range(20)]
        guarded.get("/health")
        process.suspend()  # so that all the bodies are there at once
        for connection in burst:
            connection.sendall(body)
        process.resume()
        until(lambda: guarded.load()[1] >= 6)
        response = guarded.send("POST", "/generate", request(stream=True))
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert response.json()["error"]["retryable"]
        assert "--max-queued-requests" in response.json()["message"]
        guarded.post("/continue_generation")
        assert sorted(connection.recv(12)[-3:] for connection in burst) == [b"200"] * 6 + [b"503"] * 14


def test_the_flag_for_deltas_is_only_a_default(guarded):
    body = request(6, stream=True, coalesce=False)
    for fields, sizes in (({}, [1] * 6), ({"incremental": False}, [1, 2, 3, 4, 5, 6])):
        chunks = events(guarded.send("POST", "/generate", {**body, **fields}).content)
        assert [len(chunk["output_ids"]) for chunk in chunks] == sizes


def test_health_fails_for_as_long_as_a_step_stalls(guarded):
    stalled = guarded.later("/generate", request(1, {"custom_params": {"seconds": 3}}, custom_logit_processor="hang"))
    until(lambda: "has stalled" in guarded.send("GET", "/health").text)
    assert guarded.send("GET", "/health_generate").status_code == 503
    assert stalled.result().ok
    assert guarded.get("/health") == {"state": "ready"}
