"""The back end that calls a server. A command is a POST of its arguments to the route of its name, as a rule."""

from __future__ import annotations

import asyncio
import os
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from rollout.api.backend import Call, ContinueCall, GenerateCall, LogprobsCall, PoolingCall, RolloutCall, StreamedCall
from rollout.client.awake import Awake
from rollout.client.child import Child
from rollout.client.connection import SHUT_DOWN, Connection
from rollout.client.media import pack, pack_template_options
from rollout.common import checks
from rollout.common.modalities import media_of
from rollout.errors import StateError
from rollout.protocol.rollouts_json import Remainder, from_wire, to_wire
from rollout.results import Rollouts
from rollout.text.parts import may_hold_media

Json = dict[str, Any]

_NOT_ASKED = object()
_OTHER_PATHS = {"flush_cache": "/flush_cache?force=true", "fail_weight_update": "/weight_sync/failures"}
_GIVE_VERSIONS = (
    "update_weight_version",
    "update_weights_from_disk",
    "update_weights_from_distributed",
    "end_weight_update",
)


class _Post(NamedTuple):
    path: str
    body: Json
    read: Callable[[Any], Any] = lambda reply: reply


class HttpBackend:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url
        self.api_key = api_key
        self.children: list[Child] = []  # the server, if it was launched from here
        self._tokenizer: Any = _NOT_ASKED
        self._connections: dict[int, Connection] = {}  # by process id
        self._close = weakref.finalize(self, _close, self._connections, self.children)

    def launch(self, child: Child, seconds: float | None) -> None:
        began = time.monotonic()
        self.children.append(child)
        try:
            child.start()
            while not self._is_up():
                child.check_running()
                if seconds is not None and time.monotonic() - began > seconds:
                    raise TimeoutError(f"the server was not ready after {seconds:g} s")
                time.sleep(0.05)
        except BaseException:
            self.shutdown()
            raise

    def set_api_key(self, key: str | None) -> None:
        if self._connections:
            raise StateError("the client has already connected with its old api_key; create a new one")
        self.api_key = key

    def _is_up(self) -> bool:
        with suppress(ConnectionError, RuntimeError):
            self._http.call("GET", "/health")
            return True
        return False

    @property
    def _http(self) -> Connection:
        if not self._close.alive:
            raise StateError(SHUT_DOWN)
        process = os.getpid()
        if process not in self._connections:
            children = self.children  # not self, which the connection's thread would keep alive
            new = Connection(self.url, self.api_key, lambda: _last_words(children))
            # No lock, which a fork could copy while it is held. Of threads that get here together, one wins.
            if self._connections.setdefault(process, new) is not new or not self._close.alive:
                new.close()
        return self._connections[process]

    @property
    def channel(self) -> Channel:
        return Channel(self.url, self._http)

    @property
    def tokenizer(self) -> Any | None:
        """A copy of the server's, with its chat template."""
        if self._tokenizer is _NOT_ASKED:  # `cached_property` would hold a lock, before Python 3.12
            self._tokenizer = self._fetch_tokenizer()
        return self._tokenizer

    def _fetch_tokenizer(self) -> Any | None:
        sent = self._http.call("GET", "/tokenizer").json
        if sent is None:
            return None
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(sent["tokenizer"]), **sent["options"])

    def submit(self, call: Call) -> Any:
        path, body, read = _encode(call)
        return read(self._http.call("POST", path, body).json)

    async def async_submit(self, call: Call) -> Any:
        path, body, read = await _async_encode(call)
        answer = await self._http.async_call("POST", path, body)
        return read(answer.json)

    def stream(self, call: StreamedCall) -> Iterator[Any]:
        path, body, read = _encode(call, stream=True)
        return self._http.stream(path, body, keep=self, read=read)

    async def async_stream(self, call: StreamedCall) -> AsyncGenerator[Any, None]:
        path, body, read = await _async_encode(call, stream=True)
        return await self._http.async_stream(path, body, keep=self, read=read)

    def command(self, name: str, /, **arguments: Any) -> Any:
        http = self._http
        match name:
            case "stats" | "state_dict":
                return http.call("GET", f"/{name}").json
            case "weight_version":
                return self.command("stats")["weight_version"]
            case "weights_checksum":
                return http.call("GET", "/weights_checksum").json["checksum"]
            case "load_state_dict":
                return http.call("PUT", "/state_dict", checks.mapping("state", arguments["state"]))
            case "tokenize":
                return http.call("POST", "/tokenize", _tokenize_body(**arguments)).json["tokens"]
            case "get_weights_by_name":
                return http.call("POST", f"/{name}", arguments).json
            case "release_memory_occupation":
                return int(http.call("POST", f"/{name}", arguments).headers["X-Freed-Bytes"])
            case "update_weights_from_tensor":
                from rollout.client.tensors import send_tensors

                return send_tensors(self.channel, **arguments)
            case "load_lora_adapter_from_tensors":
                from rollout.client.tensors import send_adapter

                return send_adapter(self.channel, **arguments)
            case "load_lora_adapter" if hasattr(arguments["lora_path"], "named_parameters"):
                from rollout.client.tensors import send_live_adapter

                return send_live_adapter(self.channel, **arguments)
            case "update_weights_from_distributed":
                dtypes = arguments["dtypes"]  # the server refuses what is no list
                arguments["dtypes"] = [*map(str, dtypes)] if checks.is_listing(dtypes) else str(dtypes)
        reply = http.call("POST", _OTHER_PATHS.get(name, f"/{name}"), arguments)
        return reply.json["version"] if name in _GIVE_VERSIONS else None

    def awake(self) -> AbstractContextManager[None]:
        """The server counts the blocks of all its clients, and releases the KV cache when the last ends."""
        return cast("AbstractContextManager[None]", Awake(self, self._http))

    def shutdown(self) -> None:
        self._close.detach()
        _close(self._connections, self.children)  # every time, because the last may have been interrupted


@dataclass
class Channel:
    url: str
    _http: Connection

    def call(self, method: str, path: str, body: Json | None = None) -> Any:
        return self._http.call(method, path, body).json

    def events(self, path: str, body: Json) -> Generator[Json, None, None]:
        return self._http.stream(path, body)


def _encode(call: Call, stream: bool = False) -> _Post:
    match call:
        case RolloutCall(prompts, n, sampling):
            prompts, sampling = _packed(prompts, sampling)
            body = {"prompts": prompts, "n": n, "sampling": sampling}
            return _Post("/iter_rollouts" if stream else "/rollout", body, from_wire)
        case ContinueCall():
            return _Post("/continue_rollout", {**call._asdict(), "batch": _aborted_rows(call.batch)}, from_wire)
        case GenerateCall(prompt, sampling, input_ids, options):
            body = {"text": prompt, "sampling_params": sampling, "input_ids": input_ids, "stream": stream}
            return _Post("/generate", {**body, "incremental": False, "coalesce": False, **pack(None, options)[1]})
        case LogprobsCall():
            return _Post("/logprobs", pack(None, call._asdict())[1], _with_top if call.top_logprobs_num else list)
        case PoolingCall(task, prompts, options):
            prompts, options = _packed(prompts, options)
            return _Post("/score" if task == "score" else "/embed", {"prompts": prompts, "options": options})


def _with_top(reply: list[Any]) -> Any:
    """JSON has no integer keys."""
    logprobs, top = reply
    return logprobs, [[{int(token): value for token, value in each.items()} for each in row] for row in top]


async def _async_encode(call: Call, stream: bool = False) -> _Post:
    """On a thread, if it may have to encode media."""
    match call:
        case RolloutCall(prompts, _, options) | PoolingCall(_, prompts, options):
            slow = may_hold_media(prompts, options)
        case GenerateCall():
            slow = may_hold_media(None, call.options)
        case LogprobsCall():
            slow = may_hold_media(None, call._asdict())
        case ContinueCall():
            slow = True
    return await asyncio.to_thread(_encode, call, stream) if slow else _encode(call, stream)


def _packed(prompts: Any, options: Mapping[str, Any]) -> tuple[Any, Json]:
    prompts, options = pack(prompts, options)
    return prompts, pack_template_options(options)


def _tokenize_body(prompt: Any, **options: Any) -> Json:
    [prompt], options = _packed([prompt], options)
    # The route takes these two, as SGLang's does, but the engine does not.
    if isinstance(prompt, str) and not prompt:
        raise ValueError("the prompt is empty")
    if checks.is_listing(prompt) and len(prompt) and isinstance(prompt[0], str):
        raise ValueError("tokenize takes one prompt: a string, a list of token ids or a list of chat messages")
    checks.flag("add_special_tokens", options["add_special_tokens"])
    return {"prompt": prompt, **options}


def _aborted_rows(batch: Rollouts) -> Json:
    def pack_media(remainder: Remainder) -> Remainder:
        """Those of a batch that an engine in this process has begun."""
        return pack(None, remainder)[1] if media_of(remainder) else remainder

    return to_wire(batch.select(batch.aborted_rows), pack_media)


def _last_words(children: list[Child]) -> str:
    return "".join(f": {words}" for child in children if (words := child.last_words()))


def _close(connections: dict[int, Connection], children: list[Child]) -> None:
    try:
        for connection in connections.copy().values():
            connection.close()
    finally:
        for child in children:
            child.stop()
