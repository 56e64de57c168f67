"""Scores and embeddings: what becomes of a prompt's last token when nothing is drawn."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from rollout.errors import StateError
from rollout.memory.staging import download, upload
from rollout.models.network import Network
from rollout.models.parameters import Weights
from rollout.runner.pending import PendingStep


def pool(step: PendingStep, hidden: Tensor, network: Network, weights: Weights) -> None:
    """`hidden` has a line for each of the plan's draws."""
    plan = step.plan
    samples = {draw: plan.sample(plan.draw_rows[draw]) for draw in range(plan.decoding, len(plan.draw_rows))}
    samples = {draw: sample for draw, sample in samples.items() if sample.prompt.pooled}
    if not samples:
        return
    if weights.stale_values:
        error = StateError("the last full update brought no value head, so there is none to score by: push one")
        step.errors += [(sample, error) for sample in samples.values()]
        return
    values = network.final(hidden[upload(list(samples), hidden.device)]).float()
    scorer = weights.scorer
    if scorer is not None:
        values = functional.linear(values, scorer.weight.float(), None if scorer.bias is None else scorer.bias.float())
    step.pooled = list(samples.values()), download(values)
