"""TRL's AsyncGRPOTrainer, whose samples go on while new weights arrive. It needs a server."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from accelerate.utils import broadcast_object_list

from integrations.engine_options import check_engine, compute_dtype
from rollout import RolloutClient
from weight_sync import WeightSync

_MODULE = "trl.trainer.async_grpo_trainer"
_SEAMS = "_sync_weight_merged", "_lora_sync", "weight_transfer", "rollout_worker", "model_version", "loop_cls"
_SHARED_GPU = 0.3  # of its memory, for a server that runs while the trainer does


class AsyncRollouts:
    """`engine` is a client or a URL. Without one, it launches a server with `flags` for as long as training runs."""

    def __init__(
        self, trainer: Any, engine: Any = None, *, sync_options: Mapping[str, Any] | None = None, **flags: Any
    ) -> None:
        if find_spec(_MODULE) is None or not all(hasattr(trainer, name) for name in _SEAMS):
            raise RuntimeError("use_rollout works with the AsyncGRPOTrainer of TRL 1.21, and this one has another form")
        url = trainer.args.vllm_server_base_url
        if url != type(trainer.args).vllm_server_base_url:
            if engine is not None and getattr(engine, "url", engine) != url:
                raise ValueError(f"vllm_server_base_url is {url}, but another engine was given: keep one")
            engine = engine or url
        if not (engine is None or isinstance(engine, str | RolloutClient)):
            raise ValueError(
                "AsyncGRPOTrainer generates in another process, so engine must be a RolloutClient or a URL, not a "
                f"{type(engine).__name__}. Without one, use_rollout launches a server"
            )
        if engine is not None and flags:
            raise ValueError(f"{min(flags)} is a flag for a new server, but an engine was given")
        self._trainer, self._given, self._flags = trainer, engine, flags
        self._sync_options = dict(sync_options or {})
        if "adapter" in self._sync_options:
            raise ValueError("with AsyncGRPOTrainer an adapter is always merged: leave adapter out of sync_options")
        self.engine: Any = None  # the client, on the main process and while training runs
        self._sync: WeightSync | None = None
        trainer.weight_transfer, trainer._lora_sync = None, False
        trainer._sync_weight_merged = self._push
        trainer.train = wraps(trainer.train)(partial(self._train, trainer.train))

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as self._opened:
            try:
                if self._trainer.accelerator.is_main_process:
                    self._connect()
                return train(*args, **kwargs)
            finally:
                self.engine = self._sync = None

    def _connect(self) -> None:
        from integrations.trl.async_loop import make_loop

        trainer, self.engine = self._trainer, self._given
        if self._given is None:
            self.engine = self._opened.enter_context(self._launch())
        elif isinstance(self._given, str):
            self.engine = self._opened.enter_context(RolloutClient(self._given, os.environ.get("ROLLOUT_API_KEY")))
        stats = self.engine.stats()
        check_engine(trainer, stats)
        if trainer.args.token_budget is None:
            trainer.args.token_budget = stats["context_length"]
        worker = trainer.rollout_worker
        worker._loop_kwargs["lora_name"] = None
        worker._loop_cls = partial(make_loop, trainer.loop_cls, self.engine, stats["context_length"])

    def _launch(self) -> RolloutClient:
        """With random weights, which the push at the start of training replaces."""
        trainer = self._trainer
        dtype = str(compute_dtype(trainer)).removeprefix("torch.")
        flags: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": dtype}
        if not self._flags.keys() & {"device", "devices", "base_gpu_id"}:
            flags["device"] = str(trainer.args.device)
            if trainer.args.device.type == "cuda":
                flags["mem_fraction_static"] = _SHARED_GPU
        with tempfile.TemporaryDirectory() as folder:
            trainer.model.config.save_pretrained(folder)
            return RolloutClient.launch(folder, **{**flags, **self._flags})

    def _push(self, began: float) -> tuple[float, float, float]:
        """Returns the ends of the pause, of the barrier and of the transfer."""
        trainer = self._trainer
        [version] = broadcast_object_list([trainer.model_version + 1])
        ready = time.time()
        if self._sync is None:  # now that the model is wrapped
            sync = WeightSync(trainer.model_wrapped, self.engine or [], **self._sync_options)
            self._sync = self._opened.enter_context(sync)
        self._sync.push(version, in_flight="in_place")
        trainer.model_version = version
        if trainer.accelerator.is_main_process:
            trainer.rollout_worker.update_model_version(version)
        return began, ready, time.time()


class _NoWeightTransfer:
    def __init__(self, **_: Any) -> None:
        pass

    def init_weight_transfer(self) -> None:
        raise ImportError("AsyncGRPOTrainer needs vLLM, or a call of integrations.trl.use_rollout(trainer)")

    def destroy(self) -> None:
        pass


def allow_without_vllm() -> None:
    """The trainer's constructor fails without vLLM, before anyone could give it an engine. This defers that error."""
    if find_spec(_MODULE) is not None and find_spec("vllm") is None:
        vars(import_module(_MODULE))["WeightTransferClient"] = _NoWeightTransfer
