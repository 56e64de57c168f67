"""A server in a child process."""

from __future__ import annotations

import argparse
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollout.common import checks
from rollout.common.secret import KEY_VARIABLE, SECRET_VARIABLE, find_secret
from rollout.protocol.flags import BAD_INPUT, flag
from rollout.protocol.server_flags import add_server_flags
from rollout.protocol.sockets import listen, url_of

_STOP_SECONDS = 10
_DYING_SECONDS = 2  # from a lost connection to the end of the process
_OURS = {"model", "model_path", "socket_fd", "owner_pid", "temporary_storage"}


class RefusedError(ValueError, RuntimeError):
    """A launch that failed over its model or options, for which the engine raises ValueError."""


class Child:
    def __init__(self, model: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ValueError(f"a server loads a folder or a hub name, not a {type(model).__name__}")
        _check_names(options)
        options = {"log_level": "warning", **{name: value for name, value in options.items() if value is not None}}
        self.api_key: str | None = options.pop("api_key", None)
        self._environment = _environment()
        secret = options.pop("dist_secret", None)
        if options.get("nnodes", 1) != 1:  # the other nodes cannot know a key that is made up here
            self._environment[SECRET_VARIABLE] = checks.string("dist_secret", find_secret(secret, self.api_key))
        if self.api_key is None and not checks.flag("allow_no_api_key", options.get("allow_no_api_key", False)):
            self.api_key = secrets.token_urlsafe(32)  # every user of the machine can reach loopback
        if self.api_key is not None:  # other users can read a command line, but not an environment
            self._environment[KEY_VARIABLE] = checks.string("api_key", self.api_key)

        self._folder: Path | None = None
        if "file_storage_path" not in options:
            self._folder = options["temporary_storage"] = Path(tempfile.gettempdir(), f"rollout-{uuid.uuid4().hex}")

        options.setdefault("host", "127.0.0.1")
        port = options.pop("port", 0)
        options.update(model_path=os.fspath(model), owner_pid=os.getpid())
        self._flags = [word for pair in options.items() for word in _as_arguments(*pair)]
        self._owner = os.getpid()
        self._seen_running = float("-inf")
        self._tail: deque[str] = deque(maxlen=40)
        self._reader = threading.Thread(target=self._relay, name="rollout-server-log", daemon=True)
        self._started = False

        # The port is taken here and handed over, so that servers that start together cannot clash.
        self._listener = listen(options["host"], port)
        host, port = self._listener.getsockname()[:2]
        self.url = url_of({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)

    def start(self) -> None:
        """Apart from the constructor, so that there is an object to stop whenever the caller is interrupted."""
        # Not `-m rollout`, which would run any rollout.py in the working directory.
        start = "import sys; sys.path.append(sys.path.pop(0)); import rollout.__main__"
        with self._listener as listener:
            self.process = subprocess.Popen(
                [sys.executable, "-c", start, "serve", f"--socket-fd={listener.fileno()}", *self._flags],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=self._environment,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is the owner's, who may catch it and go on
            )
            self._started = True
        self._reader.start()

    def _relay(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as output:
            for line in output:
                self._tail.append(line.decode(errors="replace"))
                with suppress(OSError, ValueError, AttributeError):
                    sys.stderr.write(self._tail[-1])

    def last_words(self) -> str:
        """How it ended, or nothing if it is running."""
        if self._owner != os.getpid():  # only a parent can ask
            return ""
        # Calls fail by the thousand, and only the first should wait.
        timeout = _DYING_SECONDS if time.monotonic() > self._seen_running + _DYING_SECONDS else 0
        try:
            code = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            if timeout:
                self._seen_running = time.monotonic()
            return ""
        self._reader.join(2)
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
        return f"the server {how}" + (f". Its last output:\n{''.join(self._tail)}" if self._tail else "")

    def check_running(self) -> None:
        code = self.process.poll()
        if code is not None:
            raise (RefusedError if code == BAD_INPUT else RuntimeError)(self.last_words())

    def stop(self) -> None:
        self._listener.close()
        if not self._started or self._owner != os.getpid():  # a forked child of the owner has no say
            return
        self.process.terminate()
        try:
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # Ctrl-C can leave Popen's own lock held, and then no wait ends
                self.process.wait(_STOP_SECONDS)
        if self._folder is not None:  # a server that was killed has left it
            shutil.rmtree(self._folder, ignore_errors=True)
        # The garbage collector calls from any thread.
        if self._reader.is_alive() and threading.current_thread() is not self._reader:
            self._reader.join(2)


def _environment() -> dict[str, str]:
    """Ours without the API key. The child must run this copy of the package, installed or not."""
    environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
    home = Path(__file__).parents[2]
    if home.name not in ("site-packages", "dist-packages"):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
    return environment


def _check_names(options: Mapping[str, Any]) -> None:
    """Here, because None or False never becomes a flag for the server to refuse."""
    parser = argparse.ArgumentParser()
    add_server_flags(parser)
    checks.known("option", options, {"log_level", "dist_secret", *vars(parser.parse_args([]))} - _OURS)
    switches = {action.dest for action in parser._actions if action.nargs == 0}
    for name, value in options.items():
        if value is False and name not in (*switches, "allowed_local_media_path"):
            raise ValueError(f"{name} takes a value, and cannot be False")


def _as_arguments(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name)] if value else []
    if isinstance(value, Mapping) and name in ("logit_processors", "lora_paths"):
        odd = [key for key in value if not isinstance(key, str) or "=" in key]
        if odd:
            raise ValueError(f"a name in {name} must be a string without '=', not {odd[0]!r}")
        value = [f"{key}={path}" for key, path in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        return [flag(name), *map(str, value)] if value else []
    if name == "device" and isinstance(value, int):
        value = f"cuda:{value}"
    text = json.dumps(value) if isinstance(value, Mapping) else str(value)
    return [f"{flag(name)}={text.removeprefix('torch.') if name == 'dtype' else text}"]
