"""Generating on given prompts when a trainer evaluates."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from accelerate.utils import gather_object

from rollout import Rollouts

Metric = Callable[[list[Any], list[str]], "float | Mapping[str, float]"]
_SHOWN = 4  # samples in the log
_BY_PROMPT = (
    "max_new_tokens",
    "seed",
    "sampling_seed",
    "rid",
    "lora_path",
    "prompt_indices",
    "image_data",
    "video_data",
    "audio_data",
)


class Evaluation:
    def __init__(self, prompts: Sequence[Any], sampling: Mapping[str, Any] | None, metric: Metric | None) -> None:
        # Iterating over a table or a dict would give its column names, and they are prompts too.
        is_table = isinstance(prompts, Mapping) or hasattr(prompts, "columns") or hasattr(prompts, "column_names")
        if is_table or isinstance(prompts, str) or not hasattr(prompts, "__len__") or not len(prompts):
            raise ValueError("eval_prompts must be a list of prompts that is not empty; of a table, give the column")
        if any(isinstance(prompt, Mapping) and isinstance(prompt.get("role", ""), str) for prompt in prompts):
            raise ValueError("each of eval_prompts is a string, token ids or a list of messages, not a row or message")
        if not (metric is None or callable(metric)):
            raise ValueError(f"eval_metric must be a function of prompts and completions, not {metric!r:.80}")
        self._prompts, self._metric = list(prompts), metric
        sampling = sampling or {}
        given = {name: value for name, value in sampling.items() if value is not None}
        # With their indices, the prompts get the same samples of a seed on any number of ranks.
        defaults = {"n": 1, "prompt_indices": range(len(self._prompts))}
        self._sampling: dict[str, Any] = {"max_new_tokens": sampling.get("max_new_tokens", 128), **defaults, **given}
        self._by_prompt = {name: list(value) for name, value in self._sampling.items() if _is_by_prompt(name, value)}
        for name, values in self._by_prompt.items():
            if len(values) != len(self._prompts):
                raise ValueError(f"eval_sampling has {len(values)} entries in {name}, for {len(self._prompts)} prompts")

    def run(self, rollout: Callable[..., Rollouts], rank: int, ranks: int) -> dict[str, Any]:
        """Each rank generates for its share of the prompts, and all get the same result."""
        prompts, n = self._prompts, self._sampling["n"]
        share = slice(len(prompts) * rank // ranks, len(prompts) * (rank + 1) // ranks)
        by_prompt = {name: values[share] for name, values in self._by_prompt.items()}
        batch = rollout(prompts[share], **{**self._sampling, **by_prompt})
        rows = gather_object(list(zip(batch.texts, map(len, batch.completion_ids), strict=True)))
        texts = [text for text, _ in rows]
        shown = list(zip(prompts, texts[::n], strict=True))[:_SHOWN]
        results = {
            "rollout/length": sum(length for _, length in rows) / len(rows),
            "rollout/samples": "\n\n".join(f"{_last_words(prompt)}\n-> {text}" for prompt, text in shown),
        }
        if self._metric is not None:
            scores = self._metric([prompt for prompt in prompts for _ in range(n)], texts)
            named = scores if isinstance(scores, Mapping) else {"rollout/metric": scores}
            results |= {name: float(value) for name, value in named.items()}
        return results


def _is_by_prompt(name: str, value: Any) -> bool:
    return name in _BY_PROMPT and (isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0)


def _last_words(prompt: Any) -> Any:
    *_, last = prompt
    return last.get("content") if isinstance(last, Mapping) else getattr(last, "content", prompt)
