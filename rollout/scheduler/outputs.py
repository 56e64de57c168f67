"""Gives a step's draws to their samples, and finds those that end: by a grammar, a stop, their length or an error."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from rollout.common.request import Finish, Ints, Needs, Request
from rollout.common.step import BROKEN, RUNNING, STOPPED, StepPlan, StepResult
from rollout.errors import SampleError
from rollout.scheduler.rows import Rows

Ending = Finish | Exception  # an error fails the row's whole request


def keep_details(rows: Rows, result: StepResult) -> list[tuple[Request, ValueError]]:
    """Returns the requests that now hold too many, and must fail."""
    samples, entries = rows.samples, Counter[Request]()
    for row, details, size in chain.from_iterable(result.details):
        sample = samples[row]
        if sample is not None and sample.finish is None:
            sample.details.append(details)
            entries[sample.request] += size
    failures = []
    for request, count in entries.items():
        try:
            request.count_details(count)
        except ValueError as error:
            failures.append((request, error))
    return failures


def endings(rows: Rows, plan: StepPlan, result: StepResult, counts: Ints) -> Iterator[tuple[int, Ending]]:
    """After `rows.append`. The caller closes each row, or its request's, before it takes the next."""
    if plan.needs & Needs.GRAMMAR.value:
        constrained = (counts > 0) & (plan.draw_needs & Needs.GRAMMAR.value > 0)
        yield from _advance_grammars(rows, plan.draw_rows[constrained].tolist(), result.tokens[constrained, 0].tolist())
    attended = (counts > 0) & (plan.draw_needs & Needs.HOST_CHECK.value > 0)
    if rows.watched:
        attended |= rows.may_stop(plan.draw_rows, result.tokens, counts)
    for draw in np.flatnonzero(attended | (result.status != RUNNING)).tolist():
        row = int(plan.draw_rows[draw])
        if not rows.open[row]:
            continue
        ending = _attend(rows, row, int(counts[draw])) if attended[draw] else None
        if ending is None and result.status[draw] != RUNNING:
            ending = _as_device_says(rows, row, int(result.status[draw]))
        if ending is not None:
            yield row, ending


def _advance_grammars(rows: Rows, constrained: list[int], tokens: list[int]) -> Iterator[tuple[int, Ending]]:
    """Such rows draw one token in a step."""
    grammars: list[Any] = [rows.sample(row).grammar for row in constrained]
    outcomes = grammars[0].advance(grammars, tokens) if grammars else {}
    for line, error in outcomes.items():
        if rows.open[constrained[line]]:  # or an earlier line has failed its request
            yield constrained[line], Finish("stop", tokens[line]) if error is None else error


def _attend(rows: Rows, row: int, count: int) -> Ending | None:
    """Show a row's newest tokens to its sample one by one, and drop those drawn past a stop."""
    sample = rows.sample(row)
    for token, logprob in zip(*rows.record(row, but=count), strict=True):
        try:
            finish = sample.accept(token, logprob)
        except Exception as error:  # from this request's tokenizer: the others go on
            return error
        if finish is not None:
            rows.drawn[row] = len(sample.ids)
            del sample.details[len(sample.ids) :]
            return finish
        if len(sample.ids) < sample.max_new_tokens and not sample.request.paced:
            sample.request.report(sample)
    return None


def _as_device_says(rows: Rows, row: int, status: int) -> Ending:
    rows.record(row)
    sample = rows.sample(row)
    if status == BROKEN:
        return SampleError(
            f"token {len(sample.ids)} of sample {sample.index} has no valid distribution: its logits hold NaN or "
            "infinity, or every token is ruled out. float16 can overflow where bfloat16 does not"
        )
    return Finish("stop", sample.ids[-1]) if status == STOPPED else Finish("length")
