"""Checks that the installed TRL talks to vLLM in the form that `use_rollout` stands in for."""

from __future__ import annotations

import copy
import inspect
from types import SimpleNamespace
from typing import Any

import trl

_VERSIONS = "TRL 1.17 to 1.21"
_ATTRIBUTES = (
    "use_vllm",
    "vllm_mode",
    "eos_token_ids",
    "_generate",
    "_metrics",
    "_buffered_inputs",
    "_get_per_token_logps_and_entropies",
)
_PROMPT, _COMPLETION = [1, 2], [3]


def check_vllm_interface(trainer: Any) -> None:
    kind = next((kind for kind in (trl.GRPOTrainer, trl.RLOOTrainer) if isinstance(trainer, kind)), None)
    if kind is None:
        raise ValueError(f"use_rollout takes a GRPOTrainer or an RLOOTrainer, not a {type(trainer).__name__}")
    cause = None
    try:
        if all(hasattr(trainer, name) for name in _ATTRIBUTES) and _completions(kind, trainer) == [_COMPLETION]:
            return
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        cause = error
    raise RuntimeError(
        f"use_rollout stands in for TRL's private vLLM interface, which TRL {trl.__version__} has in another form. "
        f"It works with {_VERSIONS}; integrations.trl.rollout_func needs only GRPO's public interface"
    ) from cause


def _completions(kind: Any, trainer: Any) -> Any:
    """What one turn of TRL's makes of a fixed answer. It runs on a copy of the trainer, which reports to nobody."""

    def generate(prompts: Any, images: Any, num_generations: int, profiler: Any = None) -> Any:
        return prompts, [_COMPLETION] if prompts == [_PROMPT] else [], [[[0.0]]], None, None

    probe = copy.copy(trainer)
    probe.args = copy.copy(trainer.args)
    probe.args.report_to = []
    probe.use_vllm = True
    probe._last_loaded_step = -1
    probe.vllm_generation = SimpleNamespace(generate=generate, sync_weights=lambda: None)

    known = {"prompt_ids": [_PROMPT], "num_generations": 1}
    _, *names = inspect.signature(kind._generate_single_turn).parameters
    result = kind._generate_single_turn(probe, **{name: known.get(name) for name in names})
    return result[0] if isinstance(result, tuple) else result
