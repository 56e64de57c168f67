"""What the routes share: the engine, and the rules that the server adds to it."""

from __future__ import annotations

import reprlib
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import Depends, Request

from rollout.api.engine import RolloutEngine
from rollout.common import checks
from rollout.server.bodies import BodyReader
from rollout.server.errors import BusyError, NotFoundError
from rollout.server.executor import CountingExecutor, pending_samples
from rollout.server.health import Health
from rollout.server.leases import Leases
from rollout.server.lora_limits import LoraLimits
from rollout.server.metrics import Metrics
from rollout.server.nccl import CuMem
from rollout.server.processors import Processor
from rollout.server.reply_size import RequestSize
from rollout.server.settings import Settings


class Service:
    def __init__(
        self,
        engine: RolloutEngine,
        settings: Settings,
        processors: Mapping[str, Processor],
        executor: CountingExecutor | None = None,
    ) -> None:
        self.engine = engine
        self.settings = settings
        self._processors = processors
        self.model_path = settings.model_path  # where the weights were last read from
        self.weights_snapshot: str | None = None  # the checksum that /weights_checker compares with
        self.id = uuid.uuid4().hex  # tells a restarted server from the one before
        self.started = int(time.time())
        self.health = Health(engine, settings.watchdog_timeout)
        self.metrics = Metrics(engine)
        self.leases = Leases()
        self._executor, self._model_stats = executor or CountingExecutor(), engine.stats()
        self.bodies = BodyReader(settings.limits, self._model_stats["context_length"])
        self.lora_limits = LoraLimits(engine, settings)
        self.cumem = CuMem(free=settings.sets_cumem and self._model_stats["tp_size"] == 1)

    def measure(self, prompts: int, sampling: Iterable[Any] = (), prompt_tokens: int = 0) -> int:
        """Apply the limits on one request with these dicts of options, and return its count of samples.

        Values of a wrong type are left to the engine.
        """
        limits = self.settings.limits
        limits.check("max_batch_size", prompts)
        size = RequestSize(sampling)
        limits.check("max_logprobs", max(size.top_logprobs, size.chosen_logprobs))
        limits.check("max_n", size.n)
        limits.check("max_batch_size", prompts * size.n)
        try:
            limits.check("max_reply_bytes", size.reply_bytes(prompts, prompt_tokens, self._model_stats))
        except ValueError as error:
            raise ValueError(
                f"the reply may grow too large; ask for fewer samples, tokens or logprobs: {error}"
            ) from None
        self.lora_limits.note_use(size.adapters())
        return prompts * size.n

    @contextmanager
    def admit(self, samples: int) -> Iterator[None]:
        """Around the engine's call, if the queue has room.

        Make that call before anything else can run, or a whole burst passes before the queue grows.
        """
        waiting = self.engine.stats()["waiting"] + self._executor.samples
        if waiting >= self.settings.limits.max_queued_requests:
            raise BusyError(f"the queue is full, with {waiting} samples (--max-queued-requests); try again later")
        pending_samples.set(samples)
        yield
        pending_samples.set(1)

    def with_processors(self, options: Any) -> Any:
        """The options, with the logit processor that they name in place of its name. Lists are taken entry by entry."""
        if isinstance(options, list):
            return [self.with_processors(entry) for entry in options]
        if not isinstance(options, dict) or (names := options.get("custom_logit_processor")) is None:
            return options
        found = [*map(self._processor, names)] if isinstance(names, list) else self._processor(names)
        return {**options, "custom_logit_processor": found}

    def _processor(self, name: Any) -> Any:
        registered = self._processors
        if name is not None and not (isinstance(name, str) and name in registered):
            raise ValueError(
                "custom_logit_processor must be a name that was registered with --logit-processors "
                f"({', '.join(registered) or 'none was'}), not {reprlib.repr(name)}. "
                "The server runs no code that it is sent"
            )
        return None if name is None else registered[name]

    def processor_name(self, processor: Processor) -> str:
        return next(name for name, registered in self._processors.items() if registered is processor)

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.settings.served_model_name, self.settings.model_path, self.model_path, "default"

    def choose_adapter(self, model: str | None, lora_path: str | None = None) -> str | None:
        """`model` names the served model, an adapter, or both as "model:adapter". None is the model by itself."""
        own = self.model_names
        if not model or model in own:
            return lora_path or None
        loaded = self.engine.stats()["adapters"]
        readings = (model, *(model.removeprefix(f"{name}:") for name in own))
        adapter = next((name for name in readings if name in loaded), None)
        if adapter is None:
            adapters = f", with the adapters {', '.join(loaded)}" if loaded else ""
            raise NotFoundError(f"the model {model!r:.80} is not served here; {own[0]!r} is{adapters}")
        if lora_path and lora_path != adapter:
            raise ValueError(f"model names the adapter {adapter!r}, but lora_path names {lora_path!r:.80}")
        return adapter

    def adapter_of_routed_request(self, model: Any, lora_path: Any) -> Any:
        """On SGLang's own routes, `model` is for a router, and may be any name. That of an adapter must not be lost."""
        if not isinstance(model, str):
            return lora_path
        try:
            adapter = self.choose_adapter(model)
        except NotFoundError:
            return lora_path
        if adapter is not None and lora_path not in (None, adapter):
            raise ValueError(f"model names the adapter {adapter!r}, but lora_path names {reprlib.repr(lora_path)}")
        return adapter or lora_path


def check_template_options(options: Any) -> None:
    if "chat_template" in checks.mapping("chat_template_kwargs", options or {}):
        raise ValueError("a chat_template is code, which the server does not take; launch it with --chat-template")


def check_call_options(field: str, options: dict[str, Any], *positional: str) -> None:
    """`options` become the keyword arguments of an engine method, which has these `positional` ones."""
    misplaced = options.keys() & {"self", *positional}
    if misplaced:
        raise ValueError(f"{min(misplaced)} cannot be given in {field}")
    check_template_options(options.get("chat_template_kwargs"))


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
