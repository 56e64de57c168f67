"""Checks that the installed TRL talks to vLLM in the form that `use_rollout` stands in for."""

from __future__ import annotations

import copy
import inspect
from types import SimpleNamespace
from typing import Any

import trl

_VERSIONS = "TRL 1.17 to 1.21"
_BY_TURN = "use_vllm", "vllm_mode", "eos_token_ids", "_generate", "_generate_single_turn", "_metrics"
_POLICY_GRADIENT = (*_BY_TURN, "_buffered_inputs", "_get_per_token_logps_and_entropies")
# By name, because importing the experimental ones warns. Each has what it must have for `use_rollout`.
_TRAINERS = {
    "GRPOTrainer": _POLICY_GRADIENT,
    "RLOOTrainer": _POLICY_GRADIENT,
    "AsyncGRPOTrainer": (),
    "DistillationTrainer": _BY_TURN,
    "GOLDTrainer": ("use_vllm", "_generate_on_policy_for_slices"),
    "IWOPDTrainer": ("use_vllm", "_generate_student_completions"),
    "SDFTTrainer": ("use_vllm", "_generate_vllm"),
    "SDPOTrainer": ("use_vllm", "_generate_vllm"),
}
_PROMPT, _COMPLETION = [1, 2], [3]


def kind_of(trainer: Any) -> type:
    """The class of TRL's that it is, or is derived from."""
    for kind in type(trainer).__mro__:
        if kind.__name__ in _TRAINERS and kind.__module__.startswith("trl."):
            return kind
    raise ValueError(f"use_rollout takes a {', '.join(_TRAINERS)}, not a {type(trainer).__name__}")


def generates_by_turn(kind: type) -> bool:
    """It has TRL's loop over tool calls, which starts from chats."""
    return "_generate_single_turn" in _TRAINERS[kind.__name__]


def check_vllm_interface(kind: type, trainer: Any) -> None:
    cause = None
    try:
        fits = all(hasattr(trainer, name) for name in _TRAINERS[kind.__name__])
        if fits and (not generates_by_turn(kind) or _completions(kind, trainer) == [_COMPLETION]):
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
