"""The real sglang-router, with all its ports on the loopback address."""

import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import requests
from plain_http import ENVIRONMENT, PATIENCE, Http
from serving import until


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def started(folder):
    """Without workers and without a circuit breaker, as slime starts it."""
    port, metrics_port = free_ports(2)
    words = [sys.executable, "-m", "sglang_router.launch_router", "--host=127.0.0.1", f"--port={port}"]
    words += ["--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}", "--disable-circuit-breaker"]
    words += ["--policy=round_robin"]
    http, log = Http(f"http://127.0.0.1:{port}"), folder / "router.log"
    with log.open("wb") as output:
        process = subprocess.Popen(words, cwd=folder, env=ENVIRONMENT, stdout=output, stderr=output)

    def listens():
        assert process.poll() is None, log.read_text()
        try:
            return http.send("GET", "/workers").ok
        except requests.ConnectionError:
            return False

    try:
        until(listens, PATIENCE)
        yield http
    finally:
        process.kill()
        process.wait()


def register(router, url):
    """The router replies at once, and then asks the worker what it is."""
    assert router.send("POST", "/workers", {"url": url, "worker_type": "regular"}).ok
    return until(lambda: [each for each in router.get("/workers")["workers"] if each["is_healthy"]])[0]
