"""The back end that talks to a pool's coordinator. A command goes to the engine of every actor, as a rule."""

from __future__ import annotations

import os
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
import ray.cloudpickle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from integrations.ray import replies
from integrations.ray.coordinator import Coordinator
from integrations.ray.fleet import Plan
from integrations.ray.member import MAX_CALLS
from integrations.ray.pieces import split
from integrations.ray.replies import ClosedError, check_not_forked, is_forked
from integrations.ray.sender import Sender
from rollout.backend import Call, GenerateCall, StreamedCall

_SHUTDOWN_SECONDS = 30


class RayBackend:
    def __init__(self, plan: Plan) -> None:
        self._placement = plan.placement
        # It ends with this process in any case, so here no other machine's failure can take it.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        coordinator = ray.remote(Coordinator).options(num_cpus=0, max_concurrency=MAX_CALLS, scheduling_strategy=here)
        self._coordinator: Any = coordinator.remote()
        self.sender = Sender(self._coordinator, plan.timeout)
        try:
            self._ask("start", plan)
        except BaseException:
            self.shutdown()
            raise

    def __getstate__(self) -> tuple[bytes, str]:
        """No two pickles are alike: `datasets` caches by a function's pickle, and its cache would outlive a push."""
        check_not_forked()
        state = {name: value for name, value in vars(self).items() if name != "tokenizer"}
        return ray.cloudpickle.dumps(state), uuid.uuid4().hex

    def __setstate__(self, state: tuple[bytes, str]) -> None:
        """In a forked process, even unpickling Ray's handles would hang. There, each call raises instead."""
        if not is_forked():
            vars(self).update(ray.cloudpickle.loads(state[0]))

    @cached_property
    def tokenizer(self) -> Any | None:
        """A copy of the engines'."""
        return self._ask("ask_one", "tokenizer")

    def submit(self, call: Call) -> Any:
        pieces, join = split(call)
        return join(replies.request(self._send("serve", pieces)))

    async def async_submit(self, call: Call) -> Any:
        pieces, join = split(call)
        return join(await replies.async_request(self._send("serve", pieces)))

    def stream(self, call: StreamedCall) -> Iterator[Any]:
        return replies.stream(self._open_stream(call))

    async def async_stream(self, call: StreamedCall) -> AsyncIterator[Any]:
        return await replies.async_stream(self._open_stream(call))

    def _open_stream(self, call: StreamedCall) -> Any:
        if isinstance(call, GenerateCall):
            raise ValueError("a pool cannot stream: a sample that is run again could not take back its chunks")
        return self._send("stream", split(call).pieces)

    def command(self, name: str, /, **arguments: Any) -> Any:
        match name:
            case "tokenize":
                return self._ask("ask_one", name, arguments)
            case "load_lora_adapter":
                advice = "; for a live model, call WeightSync(model, pool, adapter=name).push()"
                arguments["lora_path"] = folder("lora_path", arguments["lora_path"], advice)
            case "load_lora_adapter_from_tensors":
                arguments["tensors"] = _on_host(arguments["tensors"])
                arguments["config_dict"] = _without_enums(arguments["config_dict"])
            case "update_weights_from_disk":
                arguments["model_path"] = folder("model_path", arguments["model_path"])
            case "update_weights_from_tensor":
                if arguments["load_format"] is not None:  # before every tensor is copied
                    raise ValueError(f"load_format={arguments['load_format']!r} is not supported; pass named tensors")
                arguments["named_tensors"] = _on_host(arguments["named_tensors"])
        return self._ask("command", name, arguments)

    @contextmanager
    def awake(self) -> Iterator[None]:
        """The blocks of all handles nest."""
        token = uuid.uuid4().hex
        try:
            try:
                self._ask("wake", token)
                yield
            finally:
                self._rest(token)
        except KeyboardInterrupt:  # it may have come during the first attempt
            self._rest(token)
            raise

    def _rest(self, token: str) -> None:
        with suppress(ClosedError):
            self._ask("rest", token)

    def shutdown(self) -> None:
        """End the actors, for all handles, and free the placement group if it is the pool's own."""
        if is_forked():  # the actors are the parent's
            return
        self.sender.close()
        if ray.is_initialized():
            with suppress(RayError):  # Ray ends the coordinator's actors with it
                ray.get(self._coordinator.shutdown.remote(), timeout=_SHUTDOWN_SECONDS)
            ray.kill(self._coordinator)
            self._placement.free()

    def _send(self, method: str, *arguments: Any) -> Any:
        check_not_forked()
        return getattr(self._coordinator, method).remote(*arguments)

    def _ask(self, method: str, *arguments: Any) -> Any:
        return replies.result(self._send(method, *arguments))


def folder(name: str, path: Any, advice: str = "") -> str:
    """The actors have working directories of their own."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"{name} must be a hub name or a folder, not a {type(path).__name__}{advice}")
    return str(Path(path).resolve() if path and Path(path).is_dir() else path)


def _without_enums(settings: Any) -> Any:
    """To unpickle one of PEFT's, the coordinator and every actor would need PEFT, and seconds to import it."""
    if not isinstance(settings, Mapping):
        return settings  # for the engine to refuse
    return {name: value.value if isinstance(value, Enum) else value for name, value in settings.items()}


def _on_host(named: Any) -> list[tuple[str, Any]]:
    """Copies, because a view is pickled with all of its storage."""
    try:
        pairs = named.items() if isinstance(named, Mapping) else named
        return [(name, tensor.detach().to("cpu", copy=True)) for name, tensor in pairs]
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError("the tensors must be a dict of tensors, or an iterable of (name, tensor) pairs") from error
