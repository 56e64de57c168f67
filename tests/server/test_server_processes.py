"""How a server starts and ends, and what it leaves behind."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import pytest
from plain_http import ENVIRONMENT, PATIENCE, PROMPT, Command, Http, events, request
from processes import descendants, is_gone
from serving import until

from rollout import RolloutClient, StateError

KEY = "sk-open-sesame"
SLOWLY = {"custom_logit_processor": "dawdle", "custom_params": {"seconds": 0.2}, "ignore_eos": True}
OWNER = """
import sys, time
from rollout import RolloutClient
client = RolloutClient.launch(sys.argv[1], device="cpu", logit_processors={"hang": "server.mishaps:hang"})
print(client.url, client.api_key, flush=True)
time.sleep(600)
"""


class Owner:
    """A program that launches a server."""

    def __init__(self, model, folder):
        self.folder, environment = folder, {**ENVIRONMENT, "TMPDIR": str(folder)}
        words = [sys.executable, "-c", OWNER, model]
        self.process = subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True)

    def ready(self):
        return Http(*self.process.stdout.readline().split())

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


@pytest.fixture(scope="module")
def temporary(tmp_path_factory):
    """Where the servers that this process launches keep their files."""
    folder = tmp_path_factory.mktemp("temporary")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(folder))
        for name in ("PYTHONPATH", "HF_HUB_OFFLINE", "OMP_NUM_THREADS"):
            patch.setenv(name, ENVIRONMENT[name])
        yield folder


@pytest.fixture(scope="module")
def fleet(saved, tmp_path_factory, temporary):
    """Servers that start all at once. Each test uses one up."""
    model, fleet = saved[0].folder, {}
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        for name in ("idle", "generating"):
            fleet[name] = Owner(model, tmp_path_factory.mktemp(name))
            stack.callback(fleet[name].kill)
        for name in ("SIGTERM", "SIGINT"):
            fleet[name] = stack.enter_context(Command(model, tmp_path_factory.mktemp(name)))
        processors = {"dawdle": "serving:dawdle", "crash": "server.mishaps:crash"}
        launches = {
            name: pool.submit(RolloutClient.launch, model, device="cpu", api_key=key, logit_processors=processors)
            for name, key in (("killed", None), ("crashed", KEY))
        }
        yield fleet | {name: stack.enter_context(launch.result()) for name, launch in launches.items()}


def port_of(process):
    return next((each.laddr.port for each in process.net_connections() if each.status == psutil.CONN_LISTEN), None)


def is_listening(port):
    return any(each.laddr.port == port and each.status == psutil.CONN_LISTEN for each in psutil.net_connections())


def process_of(client):
    return descendants(lambda process: port_of(process) == urlsplit(client.url).port)[0]


def stored(folder):
    return list(folder.glob("rollout-*"))


def store_a_file(http, folder):
    before = len(stored(folder))
    assert http.send("POST", "/v1/files", data={"purpose": "user_data"}, files={"file": b"a"}).ok
    assert len(stored(folder)) == before + 1


def kill_and_watch(owner):
    family = psutil.Process(owner.process.pid).children(recursive=True)
    port = port_of(family[0])
    assert is_listening(port)
    owner.kill()
    until(lambda: all(is_gone(each.pid) for each in family) and not is_listening(port), 10)
    assert not stored(owner.folder)


def test_the_owner_is_killed_while_its_server_loads(saved, tmp_path):
    owner = Owner(saved[0].folder, tmp_path)
    try:
        [server] = until(psutil.Process(owner.process.pid).children, PATIENCE)
        until(lambda: any("libtorch" in part.path for part in server.memory_maps()), PATIENCE)
        http = Http(f"http://127.0.0.1:{port_of(server)}", server.environ()["ROLLOUT_API_KEY"])
        for method, path in (("GET", "/health"), ("GET", "/health_generate"), ("POST", "/generate")):
            response = http.send(method, path)
            assert (response.status_code, response.json()["message"]) == (503, "the server is starting")
        kill_and_watch(owner)
    finally:
        owner.kill()


@pytest.mark.parametrize("when", ["idle", "generating"])
def test_the_owner_is_killed(fleet, when):
    http = fleet[when].ready()
    store_a_file(http, fleet[when].folder)
    if when == "generating":  # in a step that never ends, which is the worst case
        http.later("/generate", request(custom_logit_processor="hang"))
        until(lambda: http.load() == (1, 0))
    kill_and_watch(fleet[when])


@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 0), ("SIGINT", 130)])
def test_a_signal_ends_the_server_cleanly(fleet, name, code):
    command, http = fleet[name], fleet[name].ready()
    assert http.get("/get_weight_version") == {"weight_version": "default"}
    # With neither a key nor the opt-out, a page whose name was pointed at loopback is refused.
    for host, status in (("app.example", 403), ("localhost", 200), ("[::1]", 200), (socket.gethostname(), 200)):
        typed_in = {"Host": f"{host}:{urlsplit(http.url).port}", "Sec-Fetch-Site": "none"}
        assert http.send("GET", "/server_info", headers=typed_in).status_code == status
    hold = http.send("POST", "/awake", stream=True)
    whole, stream = http.start_slow(), http.start_slow(stream=True)
    until(lambda: http.load() == (2, 0))
    command.process.send_signal(getattr(signal, name))
    assert (whole.result().status_code, events(stream.result().content)[-1]["error"]["code"]) == (503, 503)
    assert command.process.wait(30) == code
    hold.close()
    assert not any(word in command.log for word in ("Traceback", "ERROR", "Warning")), command.log


def pending_calls(client, pool):
    chunks = client.generate(None, SLOWLY, PROMPT, stream=True)
    calls = [pool.submit(list, chunks), *(pool.submit(client.rollout, [PROMPT], **SLOWLY) for _ in range(3))]
    until(lambda: client.stats()["running"] == 4)
    return calls


def test_the_server_is_killed(fleet, temporary):
    client = fleet["killed"]
    server = process_of(client)
    assert len(client.api_key) >= 32  # made up by the launch
    assert client.api_key not in " ".join([*server.cmdline(), repr(client)])
    assert Http(client.url).send("POST", "/update_weights_from_disk", {"model_path": "."}).status_code == 401
    with pickle.loads(pickle.dumps(client)) as copy:
        assert copy.weight_version == 0
    store_a_file(Http(client.url, client.api_key), temporary)
    with ThreadPoolExecutor() as pool:
        calls = pending_calls(client, pool)
        server.kill()
        for call in (*calls, pool.submit(client.stats)):
            with pytest.raises(ConnectionError, match="was killed by SIGKILL"):
                call.result(10)
    client.shutdown()
    assert not stored(temporary)


def test_the_engines_loop_raises(fleet, temporary, capsys):
    client, http = fleet["crashed"], Http(fleet["crashed"].url, KEY)
    with ThreadPoolExecutor() as pool:
        calls = [*pending_calls(client, pool), pool.submit(client.rollout, [PROMPT], custom_logit_processor="crash")]
        for call in calls:
            with pytest.raises(StateError, match=r"has failed.*the device is gone"):
                call.result(10)
    assert "has failed" in http.refusal("/generate", request(), 503)
    with pytest.raises(StateError, match="has failed"):
        client.flush_cache()
    for path in ("/health", "/health_generate"):
        response = http.send("GET", path)
        assert (response.status_code, "'failed'" in response.json()["message"]) == (503, True)
    assert 'state="failed"' in http.send("GET", "/metrics").text
    log = []
    until(lambda: log.append(capsys.readouterr().err) or "in crash" in "".join(log))  # a line of the traceback

    server = process_of(client)
    store_a_file(http, temporary)
    client.shutdown()
    assert not server.is_running()
    assert not stored(temporary)


def test_a_taken_port_fails_before_the_model_loads(temporary):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        words = [sys.executable, "-X", "importtime", "-m", "rollout", "serve", "/nowhere", f"--port={port}"]
        result = subprocess.run(words, env=ENVIRONMENT, capture_output=True, text=True, check=False)
        with pytest.raises(ValueError, match="Address already in use"):
            RolloutClient.launch("/nowhere", port=port)
    assert result.returncode == 2
    assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in result.stderr
    assert " torch\n" not in result.stderr


@pytest.fixture
def leaves_nothing(temporary):
    def holdings():
        me = psutil.Process()
        return {child.pid for child in me.children()}, set(me.net_connections()), set(stored(temporary))

    before = holdings()
    yield
    assert all(now <= then for now, then in zip(holdings(), before, strict=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "'/nowhere' is not a folder"),
        ({"logit_processors": {"a": ".relative:b"}}, r"processor \.relative:b cannot be loaded"),
        ({"context_length": "long"}, "invalid int value: 'long'"),
        ({"enable_dp_attention": True}, "not supported: --enable-dp-attention"),
        ({"lora_paths": {"a=b": "c"}}, "a name in lora_paths"),
        ({"disable_radix": False}, "did you mean 'disable_radix_cache'"),
        ({"speculation": False}, "speculation takes a value"),
        ({"model_path": "other"}, "unknown option 'model_path'"),
    ],
)
def test_a_launch_that_fails_says_why(leaves_nothing, options, message):
    with pytest.raises(ValueError, match=message):
        RolloutClient.launch("/nowhere", **options)


@pytest.mark.parametrize("answers", [True, False])
def test_a_launch_keeps_its_timeout(leaves_nothing, monkeypatch, tmp_path, answers):
    if not answers:  # it hangs with the port open, before it speaks HTTP
        (tmp_path / "uvicorn.py").write_text("import time; time.sleep(600)")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    start = time.monotonic()
    with pytest.raises(TimeoutError, match=r"not ready after 1\.5 s"):
        RolloutClient.launch("/nowhere", timeout=1.5, logit_processors={"a": "server.mishaps:NeverLoads"})
    assert time.monotonic() - start < 10
