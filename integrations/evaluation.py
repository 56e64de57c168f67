"""Generating on given prompts when a trainer evaluates."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from accelerate.utils import gather_object

from rollout import Rollouts

Metric = Callable[[list[Any], list[str]], "float | Mapping[str, float]"]
_SHOWN = 4  # samples in the log
_BY_PROMPT = ("max_new_tokens", "seed", "rid", "lora_path", "image_data")  # options that may be lists


class Evaluation:
    def __init__(self, prompts: Sequence[Any], sampling: Mapping[str, Any] | None, metric: Metric | None) -> None:
        if isinstance(prompts, str) or not len(prompts):
            raise ValueError("eval_prompts must be a list of prompts that is not empty")
        if not (metric is None or callable(metric)):
            raise ValueError(f"eval_metric must be a function of prompts and completions, not {metric!r:.80}")
        self._prompts, self._metric = list(prompts), metric
        self._sampling: dict[str, Any] = {"n": 1, "max_new_tokens": 128, **(sampling or {})}

    def run(self, rollout: Callable[..., Rollouts], rank: int, ranks: int) -> dict[str, Any]:
        """Each rank generates for its share of the prompts, and all get the same result."""
        prompts, n = self._prompts, self._sampling["n"]
        share = slice(len(prompts) * rank // ranks, len(prompts) * (rank + 1) // ranks)
        by_prompt = {name: value[share] for name in _BY_PROMPT if isinstance(value := self._sampling.get(name), list)}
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


def _last_words(prompt: Any) -> Any:
    return prompt[-1].get("content") if isinstance(prompt[-1], Mapping) else prompt
