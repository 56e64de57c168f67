"""Clients of the `openai` package, and servers on a thread, which start in a moment and take any tokenizer."""

import dataclasses
import json
import socket
import ssl
import tempfile
import threading
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

import openai
import serving
import uvicorn
from tiny_tokenizers import ids_of

from rollout import RolloutEngine
from rollout.protocol.server_limits import ServerLimits
from rollout.server.app import create_app
from rollout.server.gate import Gate
from rollout.server.openai.batches import Batches
from rollout.server.openai.storage import Storage
from rollout.server.service import Service
from rollout.server.settings import Settings

OWN = object()
CHAT = [{"role": "user", "content": "the cat"}]
SLOW_LINE = {
    "custom_logit_processor": "dawdle",
    "custom_params": {"seconds": 0.05},
    "ignore_eos": True,
    "max_tokens": 200,
}
TLS = ssl.create_default_context()  # or each client reads all the system's certificates, which plain HTTP never uses


def connect(url, kind=openai.OpenAI, strict=True):
    """A strict client validates every reply and chunk against the package's types."""
    pool = openai.DefaultHttpxClient if kind is openai.OpenAI else openai.DefaultAsyncHttpxClient
    options = {"api_key": "none", "max_retries": 0, "timeout": 30, "_strict_response_validation": strict}
    return kind(base_url=f"{url}/v1", http_client=pool(verify=TLS), **options)


def say(tokenizer, text, **extra):
    """Arguments under which the model says this text, or these ids, and then EOS."""
    ids = ids_of(tokenizer, text) if isinstance(text, str) else text
    return {"extra_body": {"custom_logit_processor": "dictate", "custom_params": {"ids": ids}, **extra}}


def line(name, prompt="the cat", **body):
    """Of a batch for /v1/completions."""
    body = {"model": "tiny", "prompt": prompt, "max_tokens": 3, "seed": 0, **body}
    return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body}, ensure_ascii=False)


def submit(client, data, endpoint="/v1/completions", **options):
    data = data if isinstance(data, bytes) else "".join(f"{text}\n" for text in data).encode()
    file = client.files.create(file=("in.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options)


def ended(client, batch):
    return serving.until(lambda: (now := client.batches.retrieve(batch.id)).status != "in_progress" and now)


def has_finished(client, batch, count):
    serving.until(lambda: client.batches.retrieve(batch.id).request_counts.completed >= count)


def rows(client, file):
    """Read as most programs do, with a `splitlines` that also splits at U+2028."""
    return [] if file is None else [json.loads(text) for text in client.files.content(file).text.splitlines()]


class Threaded(NamedTuple):
    url: str
    client: openai.OpenAI
    engine: RolloutEngine


@contextmanager
def on_a_thread(model, tokenizer=None, *, storage=OWN, name="tiny", path="tiny", flags=None, **options):
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = listener.getsockname()[1]
        given = {
            "model_path": path,
            "served_model_name": name,
            "host": "127.0.0.1",
            "port": port,
            "limits": ServerLimits(),
        }
        given.update(flags or {})
        settings = Settings(**{field.name: given.get(field.name) for field in dataclasses.fields(Settings)})
        if storage is OWN:  # the default folder takes one server at a time, and tests run side by side
            storage = stack.enter_context(tempfile.TemporaryDirectory())
        stored = stack.enter_context(closing(Storage(storage and str(storage))))
        engine = stack.enter_context(RolloutEngine(model, tokenizer, device="cpu", **serving.ENGINE_OPTIONS, **options))
        service = Service(engine, settings, {"dictate": serving.dictate, "dawdle": serving.dawdle})
        app = create_app(service, stack.enter_context(closing(Batches(service, stored))))
        if settings.api_key is not None:
            gate = Gate(settings)
            gate.app, app = app, gate
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        yield Threaded(settings.url, stack.enter_context(connect(settings.url)), engine)
