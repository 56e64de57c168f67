"""The client as its users see it. docs/server.md is the manual, and `RolloutEngine` describes the methods."""

from __future__ import annotations

import asyncio
import os
import time
import weakref
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, aclosing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

from rollout.client.awake import Awake
from rollout.client.child import Child
from rollout.client.connection import SHUT_DOWN, Connection
from rollout.client.images import async_pack, pack, pack_template_options
from rollout.common import checks
from rollout.common.generate_arguments import ARGUMENTS
from rollout.errors import StateError
from rollout.protocol.rollouts_json import Remainder, from_wire, to_wire
from rollout.results import Rollouts

if TYPE_CHECKING:
    import torch

Reply = dict[str, Any]

_NOT_ASKED = object()


class RolloutClient:
    """`RolloutEngine`'s methods and results, from a server. Any thread, event loop or forked process may call it."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        parts = urlsplit(checks.string("url", url))
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"url must be like http://host:port, not {url!r}")
        self.url = url.rstrip("/").removesuffix("/v1")
        self.api_key = api_key
        self._tokenizer: Any = _NOT_ASKED
        self._connections: dict[int, Connection] = {}  # by process id
        self._children: list[Child] = []  # the server, if this client launched it
        self._close = weakref.finalize(self, _close, self._connections, self._children)

    @classmethod
    def launch(cls, model: str | os.PathLike[str], *, timeout: float | None = None, **options: Any) -> RolloutClient:
        """Start a server on a free port, and wait until it has warmed up. It ends with the client or this process.

        `options` are the flags of `rollout serve`, with underscores. Without an `api_key` it makes one up, which the
        client has as `api_key`, unless `allow_no_api_key` is set.
        """
        deadline = None if timeout is None else time.monotonic() + checks.number("timeout", timeout, 0, 1e9)
        child = Child(model, options)
        client = cls(child.url, child.api_key)
        client._children.append(child)
        try:
            child.start()
            while not client._is_up():
                child.check_running()
                if deadline is not None and time.monotonic() > deadline:
                    raise TimeoutError(f"the server was not ready after {timeout} s")
                time.sleep(0.05)
        except BaseException:
            client.shutdown()
            raise
        return client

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
            children = self._children  # not self, which the connection's thread would keep alive
            new = Connection(self.url, self.api_key, lambda: _last_words(children))
            # No lock, which a fork could copy while it is held. Of threads that get here together, one wins.
            if self._connections.setdefault(process, new) is not new or not self._close.alive:
                new.close()
        return self._connections[process]

    def _post(self, path: str, **body: Any) -> Any:
        return self._http.call("POST", path, body).json

    async def _async_post(self, path: str, **body: Any) -> Any:
        return (await self._http.async_call("POST", path, body)).json

    def __repr__(self) -> str:
        return f"RolloutClient({self.url!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy reaches the same server, and does not own it.

        No two pickles are alike. `datasets` takes one as a key to its cache, and the server's weights are not in it.
        """
        return type(self), (self.url, self.api_key), {"_pickle_id": os.urandom(16)}

    # Text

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

    def get_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("the server has no tokenizer")
        return self.tokenizer

    def tokenize(
        self,
        prompt: Any,
        *,
        tools: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        image_data: Any = None,
        add_special_tokens: bool = True,
    ) -> list[int]:
        [prompt], image_data = pack([prompt], image_data)
        # The route takes these two, as SGLang's does, but the engine does not.
        if isinstance(prompt, str) and not prompt:
            raise ValueError("the prompt is empty")
        if checks.is_listing(prompt) and len(prompt) and isinstance(prompt[0], str):
            raise ValueError("tokenize takes one prompt: a string, a list of token ids or a list of chat messages")
        options: Reply = {"tools": tools, "chat_template_kwargs": chat_template_kwargs, "image_data": image_data}
        options["add_special_tokens"] = checks.flag("add_special_tokens", add_special_tokens)
        return list(self._post("/tokenize", prompt=prompt, **pack_template_options(options))["tokens"])

    # Generating

    def rollout(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Rollouts:
        prompts, sampling["image_data"] = pack(prompts, sampling.get("image_data"))
        return from_wire(self._post("/rollout", prompts=prompts, n=n, sampling=pack_template_options(sampling)))

    async def async_rollout(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Rollouts:
        prompts, sampling["image_data"] = await async_pack(prompts, sampling.get("image_data"))
        return from_wire(
            await self._async_post("/rollout", prompts=prompts, n=n, sampling=pack_template_options(sampling))
        )

    def iter_rollouts(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Iterator[Rollouts]:
        prompts, sampling["image_data"] = pack(prompts, sampling.get("image_data"))
        body = {"prompts": prompts, "n": n, "sampling": pack_template_options(sampling)}
        return self._http.stream("/iter_rollouts", body, keep=self, read=from_wire)

    async def async_iter_rollouts(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> AsyncIterator[Rollouts]:
        prompts, sampling["image_data"] = await async_pack(prompts, sampling.get("image_data"))
        body = {"prompts": prompts, "n": n, "sampling": pack_template_options(sampling)}
        return await self._http.async_stream("/iter_rollouts", body, keep=self, read=from_wire)

    def continue_rollout(
        self, batch: Rollouts, *, finish_groups: int | None = None, rid: str | None = None
    ) -> Rollouts:
        rest = self._post("/continue_rollout", batch=_aborted_rows(batch), finish_groups=finish_groups, rid=rid)
        return batch.continued(from_wire(rest))

    async def async_continue_rollout(
        self, batch: Rollouts, *, finish_groups: int | None = None, rid: str | None = None
    ) -> Rollouts:
        rows = await asyncio.to_thread(_aborted_rows, batch)  # it may encode images
        rest = await self._async_post("/continue_rollout", batch=rows, finish_groups=finish_groups, rid=rid)
        return batch.continued(from_wire(rest))

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Reply | list[Reply] | Iterator[Reply]:
        body = _generate_body(prompt, sampling_params, input_ids, stream, options)
        _, body["image_data"] = pack(None, body.get("image_data"))
        return self._http.stream("/generate", body, keep=self) if stream else self._post("/generate", **body)

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Reply | list[Reply] | AsyncIterator[Reply]:
        body = _generate_body(prompt, sampling_params, input_ids, stream, options)
        _, body["image_data"] = await async_pack(None, body.get("image_data"))
        if stream:
            return await self._http.async_stream("/generate", body, keep=self)
        return (await self._http.async_call("POST", "/generate", body)).json

    async def stream_text(self, prompt: str, sampling_params: Mapping[str, Any] | None = None) -> AsyncIterator[str]:
        """The new text of one sample, piece by piece."""
        if checks.mapping("sampling_params", sampling_params or {}).get("n") not in (None, 1):
            raise ValueError("stream_text follows one sample; for more, use async_generate(..., stream=True)")
        options = {"incremental": True, "coalesce": True}
        body = _generate_body(checks.string("prompt", prompt), sampling_params, None, True, options)
        async with aclosing(await self._http.async_stream("/generate", body)) as chunks:
            async for chunk in chunks:
                if chunk["text"]:
                    yield chunk["text"]

    def cache_prefix(self, text: str) -> None:
        """Compute a text now, so that the prompts that begin with it find it in the prefix cache."""
        self.generate(checks.string("text", text), {"max_new_tokens": 0, "seed": 0})

    def logprobs(
        self,
        prompt_ids: Sequence[Sequence[int]],
        completion_ids: Sequence[Sequence[int]],
        temperature: float = 1.0,
        *,
        lora_path: Any = None,
        image_data: Any = None,
    ) -> list[list[float]]:
        body = {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "temperature": temperature}
        _, image_data = pack(None, image_data)
        return list(self._post("/logprobs", **body, lora_path=lora_path, image_data=image_data))

    async def async_logprobs(
        self,
        prompt_ids: Sequence[Sequence[int]],
        completion_ids: Sequence[Sequence[int]],
        temperature: float = 1.0,
        *,
        lora_path: Any = None,
        image_data: Any = None,
    ) -> list[list[float]]:
        body = {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "temperature": temperature}
        _, image_data = await async_pack(None, image_data)
        return list(await self._async_post("/logprobs", **body, lora_path=lora_path, image_data=image_data))

    # Scores and embeddings

    def score(self, prompts: Sequence[Any], **options: Any) -> list[Any]:
        return self._pool("/score", prompts, options)

    async def async_score(self, prompts: Sequence[Any], **options: Any) -> list[Any]:
        return await self._async_pool("/score", prompts, options)

    def encode(self, prompts: Sequence[Any], **options: Any) -> list[list[float]]:
        return self._pool("/embed", prompts, options)

    async def async_encode(self, prompts: Sequence[Any], **options: Any) -> list[list[float]]:
        return await self._async_pool("/embed", prompts, options)

    def _pool(self, path: str, prompts: Any, options: dict[str, Any]) -> list[Any]:
        prompts, options["image_data"] = pack(prompts, options.get("image_data"))
        return list(self._post(path, prompts=prompts, options=pack_template_options(options)))

    async def _async_pool(self, path: str, prompts: Any, options: dict[str, Any]) -> list[Any]:
        prompts, options["image_data"] = await async_pack(prompts, options.get("image_data"))
        return list(await self._async_post(path, prompts=prompts, options=pack_template_options(options)))

    # Adapters

    def load_lora_adapter(
        self, lora_name: str, lora_path: Any, *, in_flight: str = "wait", check_base: bool = True
    ) -> None:
        """`lora_path` is a folder on the server's machine, a hub name, or a live PEFT model in this process."""
        if hasattr(lora_path, "named_parameters"):
            from rollout.client.tensors import send_live_adapter

            send_live_adapter(self.channel, lora_name, lora_path, in_flight, check_base)
        else:
            self._post(
                "/load_lora_adapter",
                lora_name=lora_name,
                lora_path=lora_path,
                in_flight=in_flight,
                check_base=check_base,
            )

    def load_lora_adapter_from_tensors(
        self,
        lora_name: str,
        tensors: Mapping[str, torch.Tensor],
        config_dict: Mapping[str, Any],
        *,
        in_flight: str = "wait",
        check_base: bool = True,
    ) -> None:
        from rollout.client.tensors import send_adapter

        send_adapter(self.channel, lora_name, tensors, config_dict, in_flight, check_base)

    def unload_lora_adapter(self, lora_name: str) -> None:
        self._post("/unload_lora_adapter", lora_name=lora_name)

    # Memory

    def release_memory_occupation(self, tags: Sequence[str] | None = None, keep_weights: bool = True) -> int:
        answer = self._http.call("POST", "/release_memory_occupation", {"tags": tags, "keep_weights": keep_weights})
        return int(answer.headers["X-Freed-Bytes"])

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._post("/resume_memory_occupation", tags=tags)

    def awake(self) -> AbstractContextManager[None]:
        """The server counts the blocks of all its clients, and releases the KV cache when the last ends."""
        return cast("AbstractContextManager[None]", Awake(self, self._http))

    # Weights

    @property
    def weight_version(self) -> int:
        return int(self.stats()["weight_version"])

    def update_weight_version(self, new_version: int | str, abort_all_requests: bool = True) -> int:
        sent = self._post("/update_weight_version", new_version=new_version, abort_all_requests=abort_all_requests)
        return int(sent["version"])

    def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], *, weight_version: int | str | None = None, in_flight: str = "wait"
    ) -> int:
        """`model_path` is a folder on the server's machine, or a hub name."""
        body = {"model_path": model_path, "weight_version": weight_version, "in_flight": in_flight}
        return int(self._post("/update_weights_from_disk", **body)["version"])

    def update_weights_from_tensor(
        self,
        named_tensors: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]],
        load_format: None = None,
        flush_cache: bool = True,
        *,
        weight_version: int | str | None = None,
        in_flight: str = "wait",
    ) -> int:
        """Each call makes a link to the server and closes it again. `WeightSync` keeps its link."""
        from rollout.client.tensors import send_tensors

        return send_tensors(self.channel, named_tensors, load_format, flush_cache, weight_version, in_flight)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int | str,
        rank_offset: int,
        world_size: int,
        group_name: str = "weight_update_group",
        backend: str = "nccl",
    ) -> None:
        self._post(
            "/init_weights_update_group",
            master_address=master_address,
            master_port=master_port,
            rank_offset=rank_offset,
            world_size=world_size,
            group_name=group_name,
            backend=backend,
        )

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[str | torch.dtype],
        shapes: Sequence[Sequence[int]],
        group_name: str = "weight_update_group",
        flush_cache: bool = True,
        load_format: str | None = None,
        *,
        weight_version: int | str | None = None,
        in_flight: str = "wait",
    ) -> int:
        spelt = [*map(str, dtypes)] if checks.is_listing(dtypes) else str(dtypes)  # which the server refuses
        sent = self._post(
            "/update_weights_from_distributed",
            names=names,
            dtypes=spelt,
            shapes=shapes,
            group_name=group_name,
            flush_cache=flush_cache,
            load_format=load_format,
            weight_version=weight_version,
            in_flight=in_flight,
        )
        return int(sent["version"])

    def destroy_weights_update_group(self, group_name: str = "weight_update_group") -> None:
        self._post("/destroy_weights_update_group", group_name=group_name)

    def begin_weight_update(self) -> None:
        self._post("/begin_weight_update")

    def end_weight_update(self, weight_version: int | str | None = None) -> int:
        return int(self._post("/end_weight_update", weight_version=weight_version)["version"])

    def fail_weight_update(self, reason: str, group_name: str | None = None) -> None:
        self._post("/weight_sync/failures", reason=reason, group_name=group_name)

    @property
    def channel(self) -> _Channel:
        """The receiving end of `WeightSync`."""
        return _Channel(self.url, self._http)

    def weights_checksum(self) -> str:
        return str(self._http.call("GET", "/weights_checksum").json["checksum"])

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        return list(self._post("/get_weights_by_name", name=name, truncate_size=truncate_size))

    # Control

    def pause_generation(self, mode: str = "abort") -> None:
        self._post("/pause_generation", mode=mode)

    def continue_generation(self) -> None:
        self._post("/continue_generation")

    def abort_request(self, rid: str | None = None, abort_all: bool = False, *, within: float = 0) -> None:
        self._post("/abort_request", rid=rid, abort_all=abort_all, within=within)

    def flush_cache(self) -> None:
        self._post("/flush_cache?force=true")

    def stats(self) -> dict[str, Any]:
        return dict(self._http.call("GET", "/stats").json)

    def state_dict(self) -> dict[str, int]:
        return dict(self._http.call("GET", "/state_dict").json)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._http.call("PUT", "/state_dict", checks.mapping("state", state))

    def shutdown(self) -> None:
        """Close the connections, and stop the server if this client launched it."""
        self._close.detach()
        _close(self._connections, self._children)  # every time, because the last may have been interrupted

    def __enter__(self) -> RolloutClient:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


@dataclass
class _Channel:
    url: str
    _http: Connection

    def call(self, method: str, path: str, body: Reply | None = None) -> Any:
        return self._http.call(method, path, body).json

    def events(self, path: str, body: Reply) -> Generator[Reply, None, None]:
        return self._http.stream(path, body)


def _aborted_rows(batch: Any) -> Reply:
    if not isinstance(batch, Rollouts):
        raise ValueError(f"batch must be the Rollouts that rollout() returned, not a {type(batch).__name__}")

    def pack_images(remainder: Remainder) -> Remainder:
        """Those of a batch that an engine in this process has begun."""
        images = remainder.get("image_data")
        return {**remainder, "image_data": pack(None, images)[1]} if images else remainder

    return to_wire(batch.select(batch.aborted_rows), pack_images)


def _generate_body(prompt: Any, sampling: Any, input_ids: Any, stream: bool, options: Mapping[str, Any]) -> Reply:
    checks.known("argument", options, ARGUMENTS)  # the route would ignore an unknown one
    if (prompt is None) == (input_ids is None):
        raise ValueError("give either prompt or input_ids")
    call = {
        "text": prompt,
        "sampling_params": sampling,
        "input_ids": input_ids,
        "stream": checks.flag("stream", stream),
    }
    return {**call, "incremental": False, "coalesce": False, **options}


def _last_words(children: list[Child]) -> str:
    return "".join(f": {words}" for child in children if (words := child.last_words()))


def _close(connections: dict[int, Connection], children: list[Child]) -> None:
    try:
        for connection in connections.copy().values():
            connection.close()
    finally:
        for child in children:
            child.stop()
