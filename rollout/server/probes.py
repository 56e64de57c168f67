"""The least work that shows that an engine computes. `rollout generate` imports this too, so it needs no FastAPI."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollout.api.engine import RolloutEngine


def plain_prompt(engine: RolloutEngine) -> list[int]:
    """One token that stands for no image, video or audio. A model has at most three that do."""
    for token in (0, 1, 2):
        with suppress(ValueError):
            return engine.tokenize([token], image_data=[])
    return [3]


async def probe(engine: RolloutEngine, **sampling: Any) -> None:
    prompts, task = [plain_prompt(engine)], engine.stats()["task"]
    if task == "generate":
        # With a seed, so that the users' calls get the ones they would have got.
        await engine.async_rollout(prompts, max_new_tokens=1, seed=0, **sampling)
    else:
        await (engine.async_score if task == "score" else engine.async_encode)(prompts)
