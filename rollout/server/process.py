"""The life of a server's process. The main thread loads the engine and takes signals, while another speaks HTTP."""

from __future__ import annotations

import asyncio
import gc
import logging
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rollout.errors import ClosedError
from rollout.protocol.sockets import BACKLOG
from rollout.server.executor import CountingExecutor
from rollout.server.gate import Gate
from rollout.server.openai.storage import Storage
from rollout.server.processors import import_processor
from rollout.server.settings import Settings
from rollout.text.template import read_template

logger = logging.getLogger("rollout")

_DRAIN_SECONDS = 1
_MAX_HEADER_BYTES = 1 << 16


def serve(settings: Settings, listener: socket.socket) -> None:
    """Runs until Ctrl-C or SIGTERM."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _allow_many_connections()
    template = None if settings.chat_template is None else read_template(settings.chat_template)
    gate, executor = Gate(settings), CountingExecutor()
    with ExitStack() as stack:
        storage = stack.enter_context(closing(Storage(settings.file_storage_path, settings.temporary_storage)))
        http = stack.enter_context(_http_thread(gate, executor, settings, listener))
        logger.info("Loading %s; %s answers 503 until it is ready", settings.model_path, settings.url)
        # Only now, because importing torch takes seconds.
        processors = {name: import_processor(path) for name, path in settings.logit_processors.items()}
        from rollout.server.app import create_app
        from rollout.server.openai.batches import Batches
        from rollout.server.service import Service
        from rollout.server.startup import warm_engine

        engine = stack.enter_context(warm_engine(settings, template))
        service = Service(engine, settings, processors, executor)
        stack.callback(service.leases.drop_all)
        batches = stack.enter_context(closing(Batches(service, storage)))
        app = create_app(service, batches)
        # The engine's thread shares the interpreter with the routes. It must get it back before the device runs dry,
        # and never wait for a collection that walks all of torch and transformers.
        sys.setswitchinterval(0.0005)
        gc.freeze()
        try:
            gate.app = app
            logger.info("Serving %s at %s", settings.served_model_name, settings.url)
            _wait(lambda: not http.is_alive() or engine.stats()["state"] == "failed")
            try:
                engine.flush_cache()
            except ClosedError as error:  # the one way to the cause, whose traceback no reply carries
                logger.error("The engine has failed; restart the server", exc_info=error.__cause__)
            _wait(lambda: not http.is_alive())
        finally:
            gate.unavailable_reason, gate.app = "stopping", None
        raise OSError("the HTTP server has stopped")


def _wait(until: Callable[[], bool]) -> None:
    # Not Thread.join: a signal in it marks the thread as ended, and we would exit before the last replies are sent.
    while not until():
        time.sleep(0.5)


class _Protocol(HttpToolsProtocol):
    """httptools keeps a path or a header of any length, and does so before the key is looked at."""

    _header_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES:
            self.transport.abort()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, executor: CountingExecutor) -> None:
        super().__init__(config)
        self._executor = executor

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(self._executor)
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The engine has answered its calls by now. The rest, such as holds, end as if their clients had left."""

        def hang_up() -> None:
            for connection in list(self.server_state.connections):
                connection.transport.abort()

        asyncio.get_running_loop().call_later(_DRAIN_SECONDS, hang_up)
        await super().shutdown(sockets)


@contextmanager
def _http_thread(
    gate: Gate, executor: CountingExecutor, settings: Settings, listener: socket.socket
) -> Iterator[threading.Thread]:
    app: ASGIApp = gate
    if settings.allowed_origins:
        app = CORSMiddleware(gate, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"])
    debug = logger.isEnabledFor(logging.DEBUG)
    config = uvicorn.Config(
        app,
        http=_Protocol,
        lifespan="off",
        ws="none",
        backlog=BACKLOG,
        timeout_graceful_shutdown=_DRAIN_SECONDS + 2,
        log_config=None,
        log_level="info" if debug else "error",
        access_log=debug,
        # Clients pool connections across a training step, and lose a request if we close one just as they reuse it.
        timeout_keep_alive=3600,
    )
    server = _Server(config, executor)
    thread = threading.Thread(target=server.run, args=([listener],), name="rollout-http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join(10)


def _allow_many_connections() -> None:
    """Each takes a file descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 1 << 20) if hard < 0 else hard, hard))
