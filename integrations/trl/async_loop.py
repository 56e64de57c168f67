"""What runs in the process where TRL's AsyncGRPOTrainer generates."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, TurnRecord

from rollout import RolloutClient


@dataclass(frozen=True)
class VersionedTurn(TurnRecord):  # type: ignore[misc,unused-ignore]
    weight_versions: list[int] = field(default_factory=list)  # the trainer's `model_version` that drew each token


class _Loop(AsyncRolloutLoop):  # type: ignore[misc,unused-ignore]
    # Under names that a `loop_cls` will not choose for its own.
    _rollout_client: RolloutClient
    _rollout_context: int

    async def generate_one_turn(self, prompt_ids: list[int]) -> VersionedTurn:
        config, oldest = self.config, self.model_version
        truncated = self.sampling_replay or bool(config.min_p)  # the loss then normalises over the candidates
        batch = await self._rollout_client.async_rollout(
            [prompt_ids],
            max_new_tokens=max(1, min(config.max_completion_length, self._rollout_context - len(prompt_ids))),
            temperature=config.temperature,
            top_p=config.top_p,
            top_k=config.top_k or -1,
            min_p=config.min_p,
            stop_token_ids=self.eos_token_ids,
            logprob_mode="sampled" if truncated else "tempered",
            return_candidates=truncated,
            top_logprobs_num=self.num_sampler_logprobs,
        )
        [versions] = batch.weight_versions
        if batch.finish_reasons == ["abort"]:
            raise RuntimeError("someone else has aborted the trainer's samples, by a pause, an update or abort_request")
        if not oldest <= min(versions) <= max(versions) <= self.model_version + 1:
            raise RuntimeError(
                f"the server drew from weights of versions {sorted(set(versions))}, and the trainer is at "
                f"{self.model_version}: it has been restarted, or someone else updates it"
            )
        # As [sum, count]. TRL logs the ratio.
        lag = self._rates["rollout/token_version_lag"]
        lag[0] += sum(versions[-1] - version for version in versions)
        lag[1] += len(versions)
        top = _as_arrays(batch.top_logprobs[0]) if batch.top_logprobs else (None, None)
        mask = batch.candidates[0] if batch.candidates else None
        return VersionedTurn(prompt_ids, batch.completion_ids[0], batch.logprobs[0], None, mask, *top, versions)

    # TRL asks vLLM how it was started and how full its cache is. Our calls say what they want, and the engine queues.

    async def _check_sampling_replay(self) -> None:
        pass

    async def _init_kv_cap(self) -> None:
        pass

    async def _control_loop(self, stop_event: Any) -> None:
        pass


def make_loop(kind: type, client: RolloutClient, context: int, **arguments: Any) -> Any:
    """`kind` is the trainer's `loop_cls`. Whatever it overrides comes first, and finds ours through `super()`."""
    bases = (_Loop,) if kind is AsyncRolloutLoop else (kind, _Loop)
    return type(kind.__name__, bases, {"_rollout_client": client, "_rollout_context": context})(**arguments)


def _as_arrays(tops: list[dict[int, float]]) -> tuple[Any, Any]:
    shape = len(tops), max(map(len, tops))
    ids, logprobs = np.full(shape, -1), np.full(shape, -np.inf, np.float32)
    for line, top in enumerate(tops):
        ids[line, : len(top)], logprobs[line, : len(top)] = [*top], [*top.values()]
    return ids, logprobs
