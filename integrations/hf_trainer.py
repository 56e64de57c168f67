"""Rollouts for any `transformers.Trainer`. docs/trainer.md is the manual."""

from __future__ import annotations

import hashlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from integrations.bridge import Bridge
from integrations.drift import DriftAlarm, DriftWarning, choose_probe, measure
from integrations.evaluation import Evaluation, Metric
from integrations.metrics import StepMetrics
from rollout import Rollouts

__all__ = ["DriftWarning", "RolloutCallback"]


class RolloutCallback(TrainerCallback):  # type: ignore[misc,unused-ignore]
    """Keeps an engine on the trainer's weights, gives a loss its rollouts, and generates at evaluation.

    `engine` is a `RolloutEngine`, a `RolloutClient` or a server's URL. Without one, it builds its own from the
    trainer's model, with `engine_options`, and shuts that down when training ends or fails.
    """

    def __init__(
        self,
        engine: Any = None,
        *,
        eval_prompts: Sequence[Any] | None = None,
        eval_sampling: Mapping[str, Any] | None = None,
        eval_metric: Metric | None = None,
        drift_threshold: float | None = None,
        measure_drift: bool = True,
        release_kv: bool = True,
        sync_options: Mapping[str, Any] | None = None,
        **engine_options: Any,
    ) -> None:
        if not (engine is None or isinstance(engine, str) or hasattr(engine, "rollout")):
            raise ValueError(f"engine must be an engine, a client or a URL, not a {type(engine).__name__}")
        if engine is not None and engine_options:
            raise ValueError(f"{min(engine_options)} is an option for a new engine, but an engine was given")
        if eval_prompts is None and (eval_sampling is not None or eval_metric is not None):
            raise ValueError("eval_sampling and eval_metric need eval_prompts")
        if drift_threshold is not None and not (isinstance(drift_threshold, int | float) and drift_threshold > 0):
            raise ValueError(f"drift_threshold must be a number above 0, not {drift_threshold!r}")
        self.given_engine = engine  # or client or URL
        self._engine_options = engine_options
        self._sync_options = dict(sync_options or {})
        self._evaluation = None if eval_prompts is None else Evaluation(eval_prompts, eval_sampling, eval_metric)
        self._alarm = DriftAlarm(drift_threshold)
        self._measures = measure_drift
        self._release = release_kv
        self._trainer: Any = None
        self._bridge: Bridge | None = None
        self._stale = self._unmeasured = True
        self._interrupted = False  # after which the trainer still says that it is training
        self._depth = 0  # of `awake` blocks
        self._calls: Counter[tuple[int, bool]] = Counter()  # by step, and by whether the model was training
        self._metrics = StepMetrics()

    @property
    def engine(self) -> Any:
        """The engine or client; None while there is none."""
        return self.given_engine if self._bridge is None else self._bridge.engine

    def attach(self, trainer: Any) -> RolloutCallback:
        """Add the callback to a trainer that was created without it."""
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        if trainer is not self._trainer:
            if getattr(getattr(trainer.accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1:
                raise ValueError("each rank draws its own samples, so tensor and context parallelism cannot work")
            self.close()
            self._trainer = trainer
            # A callback is told of no exception, and hears of a log only after the reporters have.
            trainer.log = wraps(trainer.log)(partial(self._log, trainer.log))
            for name in ("train", "training_step", "evaluate", "predict", "log"):
                setattr(trainer, name, self._guarded(getattr(trainer, name)))
        return self

    def rollout(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Rollouts:
        """`RolloutEngine.rollout` with the trainer's present weights. After an optimizer step, every rank calls it.

        Without a `seed`, samples follow from the trainer's seed, the rank and the step, so a resumed run repeats them.
        """
        bridge = self._open()
        with self.awake():
            prompts, sampling = bridge.prompting.prepare(prompts, sampling)
            batch = bridge.rollout(prompts, n, self._seeded(sampling))
            due = self._measures and self._unmeasured
            probe = choose_probe(self._trainer, batch, sampling, self.logprobs) if due else None
        if probe is not None:  # now that the KV cache has made room
            self._unmeasured = False
            self.record_gap(measure(self._trainer, probe))
        return batch

    def logprobs(
        self,
        prompt_ids: Any,
        completion_ids: Any,
        temperature: float = 1.0,
        image_data: Any = None,
        *,
        video_data: Any = None,
        audio_data: Any = None,
    ) -> list[list[float]]:
        """`RolloutEngine.logprobs` with the trainer's present weights."""
        with self.awake():
            return self._open().logprobs(
                prompt_ids,
                completion_ids,
                temperature,
                image_data=image_data,
                video_data=video_data,
                audio_data=audio_data,
            )

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Push if need be, and keep the KV cache until the block ends: for several turns that build on each other."""
        bridge = self._open()
        # Between runs, anything may have changed the weights.
        if self._stale or not (self._depth or self._training):
            bridge.push(self._trainer.state.global_step)
            self._stale, self._unmeasured = False, True
        before = self._metrics.totals.copy()
        self._depth += 1
        try:
            with bridge.awake():
                yield
        finally:
            self._depth -= 1
            if not self._trainer.model.training:  # an evaluation is no part of a training step's figures
                self._metrics.totals = before

    def weights_changed(self) -> None:
        """For changes that no optimizer step made. The next rollout pushes first."""
        self._stale = True

    def record_gap(self, gaps: Any) -> None:
        """Log and check the differences, token by token, between the loss's own logprobs and the sampler's."""
        gaps = torch.as_tensor(gaps).detach().float().abs()
        if gaps.numel():
            self._note_gap(float(gaps.mean()), float(gaps.max()))

    def close(self, tidy: bool = True) -> None:
        """Shut down an engine of its own. A later rollout builds another."""
        bridge, self._bridge = self._bridge, None
        self._stale = True
        if bridge is not None:
            bridge.close(tidy)

    # The trainer's events

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        self._find_trainer()

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        if self._trainer is None:
            self._find_trainer()

    def on_train_begin(self, args: Any, state: Any, *_: Any, **kwargs: Any) -> None:
        self._find_trainer()
        self.close()  # of an evaluation before, whose model was not yet wrapped or resumed
        self._calls.clear()
        self._interrupted = False
        self._metrics.logged_step = state.global_step
        bridge = self._open()  # now, so that a model that is refused costs no step
        if self._release:
            bridge.engine.release_memory_occupation(["kv_cache"])

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._interrupted = False  # the error was caught within the run

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._stale = True

    def on_evaluate(self, *args: Any, optimizer: Any = None, **kwargs: Any) -> None:
        """A schedule-free optimizer puts other weights into the model for an evaluation."""
        self._stale |= hasattr(getattr(optimizer, "optimizer", optimizer), "eval")

    def on_train_end(self, args: Any, state: Any, *_: Any, **kwargs: Any) -> None:
        """An engine of the user's is left on the final weights, which may be those of the best checkpoint."""
        if self.given_engine is not None and self._bridge is not None:
            self._bridge.push(state.global_step)
        self.close()

    @property
    def _training(self) -> bool:
        return bool(self._trainer.is_in_train) and not self._interrupted

    def _find_trainer(self) -> None:
        """Events bring the model, but not the trainer."""
        frame = inspect.currentframe()
        while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
            frame = frame.f_back
        if frame is not None:
            self.attach(frame.f_locals["self"])

    def _open(self) -> Bridge:
        if self._trainer is None:
            self._find_trainer()
        if self._trainer is None:
            raise RuntimeError("the callback has no trainer: pass it in callbacks=[...], or call attach(trainer)")
        if self._bridge is None:
            self._bridge = Bridge(
                self._trainer, self.given_engine, self._engine_options, self._sync_options, self._release, self._metrics
            )
        return self._bridge

    def _guarded(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                result = method(*args, **kwargs)
            except BaseException:
                self._interrupted = True
                self.close(tidy=False)  # a server may be what has failed
                raise
            if not (self._training or self._depth):
                self.close()
            return result

        return guarded

    def _seeded(self, sampling: Mapping[str, Any]) -> dict[str, Any]:
        if sampling.get("seed") is not None or sampling.get("sampling_seed") is not None:
            return dict(sampling)
        args = self._trainer.args
        step = self._trainer.state.global_step
        moment = step, self._trainer.model.training
        self._calls = Counter({key: count for key, count in self._calls.items() if key[0] == step})
        self._calls[moment] += 1
        parts = self._engine_options.get("random_seed", args.seed), args.process_index, *moment, self._calls[moment]
        return {**sampling, "seed": int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")}

    # Logs

    def _note_gap(self, mean: float, largest: float) -> None:
        self._metrics.gaps.append((mean, largest))
        self._alarm.check(mean, self._trainer, self._open().engine)

    def _log(self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """An evaluation logs the dict that it then returns, so what is added here can choose the best checkpoint."""
        prefix = next((key.removesuffix("runtime") for key in logs if key.endswith("_runtime")), None)
        if "loss" in logs:
            logs.update(self._metrics.flush(self._trainer.state.global_step))
        elif prefix not in (None, "train_") and self._evaluation is not None:
            results = self._evaluation.run(
                self.rollout, self._trainer.args.process_index, self._trainer.args.world_size
            )
            logs.update({f"{prefix}{name}": value for name, value in results.items()})
        log(logs, *args, **kwargs)
