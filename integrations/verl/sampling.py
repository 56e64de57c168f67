"""From a request of verl's agent loop to `generate`'s arguments, and from its reply to a `TokenOutput`."""

import math
from collections.abc import Mapping
from typing import Any

from verl.workers.config import HFModelConfig, RolloutConfig
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.utils import get_vision_placeholder_token_ids

_VLLM_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}


class Sampling:
    def __init__(self, config: RolloutConfig, model: HFModelConfig, context_length: int) -> None:
        self._config = config
        self._context_length = context_length
        # The trainer's forward pass fails on a placeholder that has no image behind it.
        self._banned = dict.fromkeys(get_vision_placeholder_token_ids(model.processor), -math.inf)

    def arguments(
        self, prompt_ids: list[int], sampling_params: Mapping[str, Any], image_data: Any = None, **others: Any
    ) -> dict[str, Any]:
        """The engine refuses the sampling parameters that it does not know."""
        config = self._config
        params = {_VLLM_NAMES.get(name, name): value for name, value in sampling_params.items()}
        refused = [name for name, value in others.items() if value not in (None, [], {})]
        if params.pop("n", 1) != 1:
            refused.append("n in sampling_params")
        if params.setdefault("ignore_eos", config.ignore_eos) and params.get("stop_token_ids"):
            refused.append("stop_token_ids with ignore_eos")  # vLLM would stop at them, and the engine would not
        if refused:
            raise ValueError(f"rollout.name=rollout does not support {', '.join(refused)}")

        limit = params.get("max_new_tokens")
        if limit is None:  # a later turn has what the earlier ones left of the trainer's row
            left = config.prompt_length + config.response_length - len(prompt_ids)
            limit = max(1, min(config.response_length, left))
        params["max_new_tokens"] = min(limit, max(1, self._context_length - len(prompt_ids)))
        params["top_k"] = params.get("top_k") or -1  # 0 is no limit for vLLM and for transformers
        params.setdefault("logprob_mode", self._logprob_mode(params))
        if self._banned:
            params["logit_bias"] = {**(params.get("logit_bias") or {}), **self._banned}
        return {
            "input_ids": prompt_ids,
            "return_logprob": bool(params.pop("logprobs", False)),
            "sampling_params": params,
            "image_data": image_data or None,
        }

    def _logprob_mode(self, params: Mapping[str, Any]) -> str:
        """vLLM's "processed" logprobs follow top-k and top-p, but greedy sampling leaves them alone."""
        if self._config.logprobs_mode == "raw_logprobs":
            return "raw"
        return "tempered" if params.get("temperature") == 0 else "sampled"


def token_output(reply: Mapping[str, Any], global_steps: int | None) -> TokenOutput:
    info = reply["meta_info"]
    logprobs = info.get("output_token_logprobs")
    return TokenOutput(
        token_ids=reply["output_ids"],
        log_probs=None if logprobs is None else [logprob for logprob, *_ in logprobs],
        stop_reason="aborted" if info["finish_reason"]["type"] == "abort" else "completed",
        num_preempted=info["num_retractions"],
        extra_fields={"global_steps": global_steps, "num_cached_tokens": info["cached_tokens"]},
    )
