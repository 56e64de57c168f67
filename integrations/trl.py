"""TRL's GRPOTrainer and RLOOTrainer, generating with this engine. docs/trl.md is the manual."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

import trl

from integrations.hf_trainer import RolloutCallback
from rollout import Rollouts

__all__ = ["rollout_func", "use_rollout"]

_VERSIONS = "TRL 1.17 to 1.20"
_TRL_GAPS = "sampling/sampling_logp_difference/mean", "sampling/sampling_logp_difference/max"
_ENGINE_SIDE = ("pad_token_id", "bos_token_id", "cache_implementation", "use_cache", "disable_compile")


def use_rollout(trainer: Any, engine: Any = None, **options: Any) -> RolloutCallback:
    """Make a GRPOTrainer or RLOOTrainer generate with this engine. The arguments are `RolloutCallback`'s."""
    _check_seam(trainer)
    args = trainer.args
    if trainer.use_vllm or args.vllm_tensor_parallel_size != 1:
        raise ValueError("the trainer already generates through vLLM's seam: leave use_vllm and its sizes unset")
    corrects = getattr(trainer, "vllm_importance_sampling_correction", False)
    if corrects and trainer.loss_type == "vespo" and not trainer.vllm_importance_sampling_mode.startswith("token"):
        raise ValueError("the VESPO loss needs vllm_importance_sampling_mode='token_truncate' or 'token_mask'")
    sampling = _sampling(trainer)
    if corrects and sampling["temperature"]:
        # TRL divides by the probability with which a token was really drawn, and normalises its own over the same ids.
        cut = sampling["top_k"] > 0 or sampling["top_p"] < 1 or sampling["min_p"] > 0
        constrained = any(map(sampling.get, ("regex", "json_schema", "ebnf")))
        if sampling.get("logprob_mode", "sampled") != "sampled":
            raise ValueError("the importance correction needs logprob_mode='sampled': leave it unset")
        sampling |= {"logprob_mode": "sampled", "return_candidates": cut or constrained}
        callback: RolloutCallback = _GapsFromTrl(engine, **{"measure_drift": False, **options})
    else:
        callback = RolloutCallback(engine, **options)
    callback.attach(trainer)
    trainer.use_vllm, trainer.vllm_mode, trainer._last_loaded_step = True, "colocate", -1
    trainer.vllm_generation = _Generation(callback, sampling)
    # All ranks come here together, and only here. A tool call's next turn then finds its prefix cached.
    trainer._generate = wraps(trainer._generate)(partial(_within, callback, trainer._generate))
    return callback


def rollout_func(prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """For `GRPOTrainer(rollout_func=...)`. To give it options, add a `RolloutCallback` to the trainer's callbacks."""
    if trainer.tools:
        raise ValueError("TRL generates the turns after a tool call without rollout_func: use use_rollout(trainer)")
    callbacks = [each for each in trainer.callback_handler.callbacks if isinstance(each, RolloutCallback)]
    callback, sampling = (callbacks[0] if callbacks else RolloutCallback()).attach(trainer), _sampling(trainer)
    if prompts and not isinstance(prompts[0], str):
        template = {"chat_template": trainer.chat_template} if trainer.chat_template else {}
        sampling["chat_template_kwargs"] = {**template, **trainer.chat_template_kwargs}
    batch = callback.rollout(prompts, **sampling)
    return {"prompt_ids": batch.prompt_ids, "completion_ids": batch.completion_ids, "logprobs": batch.logprobs}


class _Generation:
    """What TRL takes for its `VLLMGeneration`."""

    def __init__(self, callback: RolloutCallback, sampling: Mapping[str, Any]) -> None:
        self._callback, self._sampling = callback, sampling

    @property
    def llm(self) -> Any:
        """Where the tool loop looks for the context length."""
        config = SimpleNamespace(max_model_len=self._callback.engine.stats()["context_length"])
        return SimpleNamespace(llm_engine=SimpleNamespace(model_config=config))

    def sync_weights(self) -> None:
        """The callback has pushed already. It also sees a checkpoint being loaded, which TRL's step count does not."""

    def generate(self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None) -> Any:
        """The prompts come already repeated, and the engine finds the groups among them."""
        context, most = self.llm.llm_engine.model_config.max_model_len, self._sampling["max_new_tokens"]
        budgets = [max(1, min(most or context, context - len(ids))) for ids in prompts]
        with profiler or nullcontext():
            batch: Rollouts = self._callback.rollout(
                prompts, **{**self._sampling, "max_new_tokens": budgets, "image_data": images}
            )
        logprobs = [[[logprob] for logprob in row] for row in batch.logprobs]
        return batch.prompt_ids, batch.completion_ids, logprobs, None, batch.candidates


class _GapsFromTrl(RolloutCallback):
    """The importance correction compares every token, so no forward pass of ours is needed."""

    def on_step_end(self, args: Any, *_: Any, **kwargs: Any) -> None:
        metrics, count = self._trainer._metrics["train"], args.gradient_accumulation_steps
        means, largest = (metrics.get(name, [])[-count:] for name in _TRL_GAPS)
        if means:
            self._note_gap(sum(means) / len(means), max(largest))


def _within(callback: RolloutCallback, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with callback.awake():
        return generate(*args, **kwargs)


def _check_seam(trainer: Any) -> None:
    kind = next((kind for kind in (trl.GRPOTrainer, trl.RLOOTrainer) if isinstance(trainer, kind)), None)
    if kind is None:
        raise ValueError(f"use_rollout takes a GRPOTrainer or an RLOOTrainer, not a {type(trainer).__name__}")
    source = ""
    with suppress(AttributeError, OSError):
        source = inspect.getsource(kind._generate_single_turn)
    names = ("use_vllm", "vllm_mode", "eos_token_ids", "_generate", "_metrics")
    five_results = re.search(r"(\w+, ){4}\w+ = self\.vllm_generation\.generate\(\s*prompts=prompt_ids", source)
    if not five_results or not all(hasattr(trainer, name) for name in names):
        raise RuntimeError(
            f"use_rollout stands in for TRL's private vLLM interface, which TRL {trl.__version__} has in another form. "
            f"It works with {_VERSIONS}; integrations.trl.rollout_func needs only GRPO's public interface"
        )


def _sampling(trainer: Any) -> dict[str, Any]:
    """The engine's options for the trainer's. `generation_kwargs` may hold transformers' names or the engine's."""
    args = trainer.args
    settings = {name: getattr(args, name) for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
    settings |= {"max_new_tokens": args.max_completion_length, "regex": args.vllm_structured_outputs_regex}
    settings |= {"eos_token_id": getattr(trainer, "eos_token_ids", None), **getattr(trainer, "generation_kwargs", {})}
    settings |= args.generation_kwargs or {}
    if not settings.pop("do_sample", True):
        settings["temperature"] = 0
    if settings.pop("num_beams", None) not in (None, 1):
        raise ValueError("generation_kwargs asks for beam search, which the engine does not do")
    if fixed := sorted(settings.keys() & {"n", "seed", "sampling_seed"}):
        raise ValueError(f"generation_kwargs cannot set {fixed[0]}: use the trainer's num_generations and seed")
    if settings.get("stop") and settings.get("stop_strings"):
        raise ValueError("stop and stop_strings are the same option; give one in generation_kwargs")
    ends, banned = settings.pop("eos_token_id"), settings.pop("suppress_tokens", None) or ()
    ends = [] if ends is None else [ends] if isinstance(ends, int) else ends
    settings |= {
        "top_k": settings["top_k"] or -1,
        "top_p": 1.0 if settings["top_p"] is None else settings["top_p"],
        "min_p": settings["min_p"] or 0.0,
        "stop": settings.pop("stop_strings", None) or settings.get("stop"),
        "stop_token_ids": [token for token in (*ends, *settings.get("stop_token_ids", ())) if token is not None],
        "logit_bias": {**settings.get("logit_bias", {}), **dict.fromkeys(banned, -math.inf)},
    }
    return {name: value for name, value in settings.items() if name not in _ENGINE_SIDE}
