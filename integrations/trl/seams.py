"""The two places where TRL lets an engine in."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

from integrations.hf_trainer import RolloutCallback
from integrations.trl.asynchronous import AsyncRollouts
from integrations.trl.chats import check_images, fit_chats, template_options
from integrations.trl.compatibility import check_vllm_interface, generates_by_turn, kind_of
from integrations.trl.endings import completions_for
from integrations.trl.packed import SEAM, PackedPass
from integrations.trl.padding import align_padding
from integrations.trl.sampling import Sampling, read_sampling
from integrations.trl.siblings import Regrouping, may_regroup

_TRL_GAPS = "sampling/sampling_logp_difference/mean", "sampling/sampling_logp_difference/max"


def use_rollout(trainer: Any, engine: Any = None, *, packed: bool | str = "auto", **options: Any) -> Any:
    """Make a trainer generate with this engine. It takes the arguments of a `RolloutCallback`, and returns that.

    For an AsyncGRPOTrainer, it is an `AsyncRollouts` instead. `packed` says whether GRPO's or RLOO's logprobs come
    from `rollout.token_logprobs`: where that applies, always or never.
    """
    if packed != "auto" and not isinstance(packed, bool):
        raise ValueError(f"packed must be True, False or 'auto', not {packed!r:.80}")
    kind, args = kind_of(trainer), trainer.args
    if kind.__name__ not in ("GRPOTrainer", "RLOOTrainer"):
        if packed is True:
            raise ValueError(f"packed=True is for GRPOTrainer and RLOOTrainer; {kind.__name__} has its own pass")
        packed = False
    if kind.__name__ == "AsyncGRPOTrainer":
        return AsyncRollouts(trainer, engine, **options)
    check_vllm_interface(kind, trainer)
    if getattr(args, "vllm_sync_frequency", 1) != 1:
        raise ValueError("the engine gets the weights after every step: leave vllm_sync_frequency at 1")
    if trainer.use_vllm or args.vllm_tensor_parallel_size != 1:
        raise ValueError("the trainer already generates through vLLM's seam: leave use_vllm and its sizes unset")
    corrects = getattr(trainer, "vllm_importance_sampling_correction", False)
    if corrects and trainer.loss_type == "vespo" and not trainer.vllm_importance_sampling_mode.startswith("token"):
        raise ValueError("the VESPO loss needs vllm_importance_sampling_mode='token_truncate' or 'token_mask'")
    _check_server(args, engine)
    needs_ids = kind.__name__ == "IWOPDTrainer"  # it finds each token's logprob by its id
    sampling = read_sampling(trainer, corrects=corrects, reads=needs_ids)
    exact = options.get("deterministic") is True
    if exact and packed and engine is not None:  # whose own setting is checked later
        del options["deterministic"]
    if corrects:
        callback: RolloutCallback = _GapsFromTrl(engine, **{"measure_drift": False, **options})
    else:
        callback = RolloutCallback(engine, **options)
    callback.attach(trainer)
    align_padding(trainer)
    trainer.use_vllm = True
    trainer.vllm_mode = "colocate"
    trainer._last_loaded_step = trainer._last_vllm_sync_step = -1
    trainer.vllm_sync_frequency = 1
    trainer.vllm_generation = generation = _VLLMGeneration(trainer, callback, sampling, needs_ids)
    if generates_by_turn(kind):
        trainer._generate = wraps(trainer._generate)(partial(generation.episode, trainer._generate))
    if packed:
        named = (options.get("sync_options") or {}).get("adapter") is not None
        packed_pass = PackedPass(trainer, callback, required=packed is True, exact=exact, named=named)
        setattr(trainer, SEAM, packed_pass)
        if may_regroup(trainer):
            trainer._prepare_inputs = Regrouping(trainer, lambda: packed_pass.applies)
    return callback


def rollout_func(prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """For `GRPOTrainer(rollout_func=...)`. To give it options, add a `RolloutCallback` to the trainer's callbacks."""
    if trainer.tools:
        raise ValueError("TRL generates the turns after a tool call without rollout_func: use use_rollout(trainer)")
    if trainer.args.use_vllm:
        raise ValueError("rollout_func takes the place of vLLM: leave use_vllm unset")
    check_images(prompts, trainer)
    callbacks = [each for each in trainer.callback_handler.callbacks if isinstance(each, RolloutCallback)]
    callback = callbacks[0] if callbacks else RolloutCallback()
    _check_server(trainer.args, callback.given_engine)
    sampling = read_sampling(trainer, corrects=False)
    callback.attach(trainer)
    align_padding(trainer)
    options = dict(sampling.options)
    if prompts and not isinstance(prompts[0], str):
        options["chat_template_kwargs"] = template_options(trainer)
    batch = callback.rollout(prompts, **options)
    logprobs = batch.logprobs if sampling.rescore_at is None else None  # without ours, TRL takes its own
    return {"prompt_ids": batch.prompt_ids, "completion_ids": completions_for(trainer, batch), "logprobs": logprobs}


class _VLLMGeneration:
    """What TRL takes for its `VLLMGeneration`."""

    def __init__(self, trainer: Any, callback: RolloutCallback, sampling: Sampling, needs_ids: bool) -> None:
        self._needs_ids = needs_ids
        self._trainer = trainer
        self._callback = callback
        self._sampling = sampling
        self._first_prompts: set[tuple[int, ...]] | None = None  # of the episode; empty until its first turn

    @property
    def llm(self) -> Any:
        """Where the tool loop looks for the context length."""
        config = SimpleNamespace(max_model_len=self._callback.engine.stats()["context_length"])
        return SimpleNamespace(llm_engine=SimpleNamespace(model_config=config))

    def sync_weights(self) -> None:
        """The callback has pushed already. It also sees a checkpoint being loaded, which TRL's step count does not."""

    def sleep(self) -> None:
        """The end of `episode`, or else of `generate`, frees the KV cache."""

    def episode(self, generate: Callable[..., Any], prompts: list[Any], *args: Any, **kwargs: Any) -> Any:
        """All ranks come here together, and only here. A tool call's next turn then finds its prefix cached."""
        try:
            self._first_prompts = set()
            with self._callback.awake():
                return generate(fit_chats(prompts, self._trainer), *args, **kwargs)
        finally:
            self._first_prompts = None

    def generate(self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None) -> Any:
        """The prompts come already repeated, and the engine finds the groups among them."""
        prompts = [list(map(int, ids)) for ids in prompts]  # a later turn's hold the endings of those before
        with profiler or nullcontext(), self._callback.awake():
            options = {**self._sampling.options, "max_new_tokens": self._budgets(prompts), "image_data": images}
            batch = self._callback.rollout(prompts, **options)
            rows = batch.logprobs
            if self._sampling.rescore_at is not None:
                rows = self._callback.logprobs(prompts, batch.completion_ids, self._sampling.rescore_at, images)
        logprobs = [[[logprob] for logprob in row] for row in rows]
        ids = [[[token] for token in row] for row in batch.completion_ids] if self._needs_ids else None
        return batch.prompt_ids, completions_for(self._trainer, batch), logprobs, ids, batch.candidates

    def _budgets(self, prompts: list[list[int]]) -> list[int]:
        """A turn after a tool call gets what is left of `max_completion_length`, since TRL would cut off the rest."""
        context = self._callback.engine.stats()["context_length"]
        options = self._sampling.options
        budgets = [min(options.get("max_new_tokens", context), context - len(ids)) for ids in prompts]
        if self._first_prompts:
            lengths = sorted(set(map(len, self._first_prompts)), reverse=True)
            for row, ids in enumerate(prompts):
                start = next((length for length in lengths if tuple(ids[:length]) in self._first_prompts), len(ids))
                left = self._trainer.max_completion_length - (len(ids) - start)
                budgets[row] = min(budgets[row], max(left, options.get("min_new_tokens", 0)))
        elif self._first_prompts is not None and getattr(self._trainer, "tools", None):
            self._first_prompts.update(map(tuple, prompts))
        return [max(1, budget) for budget in budgets]


class _GapsFromTrl(RolloutCallback):
    """The importance correction compares every token, so no forward pass of ours is needed."""

    def on_step_end(self, args: Any, *_: Any, **kwargs: Any) -> None:
        metrics, count = self._trainer._metrics["train"], args.gradient_accumulation_steps
        means, largest = (metrics.get(name, [])[-count:] for name in _TRL_GAPS)
        if means:
            self._note_gap(sum(means) / len(means), max(largest))


def _check_server(args: Any, engine: Any) -> None:
    if engine is None and (args.vllm_mode == "server" or args.vllm_server_base_url is not None):
        raise ValueError(
            "vllm_mode and vllm_server_base_url ask for a server: give its URL to use_rollout or to RolloutCallback, "
            "or leave them unset for an engine in this process"
        )
    if args.vllm_enable_sleep_mode:
        warnings.warn(
            "vllm_enable_sleep_mode is not used: the engine frees its KV cache between rollouts in any case, "
            "and share_weights=True saves its copy of the weights",
            stacklevel=3,
        )
