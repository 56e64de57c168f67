"""Brings the device's row tables in line with a plan, uploading only what changed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rollout.common.request import STOP_SLOTS, Ints
from rollout.common.sampling_params import LOGPROB_MODES
from rollout.common.step import FULL, RUNNING, Admission, StepPlan
from rollout.kernels.tables import RowTables
from rollout.memory.staging import upload


def update_tables(tables: RowTables, plan: StepPlan) -> None:
    device = tables.tokens.device
    if plan.admitted:
        _write_settings(tables, plan.admitted)
        leaders = [a for a in plan.admitted if a.leader is None]
        if leaders:
            cells = np.concatenate([a.row * tables.tokens.shape[1] + np.arange(len(a.tokens)) for a in leaders])
            tokens = np.concatenate([a.tokens for a in leaders])
            tables.tokens.view(-1)[upload(cells, device)] = upload(tokens, device, np.int32)
        # A forked row never computes its prompt, but penalties and drafts read it.
        forks = [a for a in plan.admitted if a.leader is not None]
        if forks:
            targets, sources = upload([[a.row for a in forks], [a.leader for a in forks]], device)
            longest = max(len(a.tokens) for a in forks)
            tables.tokens[targets, :longest] = tables.tokens[sources, :longest]
    if len(plan.repaged):
        _write_pages(tables, plan.repaged, [table[plan.repaged] for table in _page_tables(plan)])


def _page_tables(plan: StepPlan) -> list[Ints]:
    return [plan.page_table] if plan.windows is None else [plan.page_table, plan.windows.page_table]


def _write_pages(tables: RowTables, rows: Ints, pages: list[Ints]) -> None:
    device = tables.pages.device
    for table, own in zip((tables.pages, tables.window_pages), pages, strict=False):
        table[upload(rows, device)] = upload(own, device, np.int32)


def _write_settings(tables: RowTables, admitted: list[Admission]) -> None:
    integers, floats, stops = [], [], []
    for _, sample, tokens, _ in admitted:
        prompt, p = sample.prompt, sample.prompt.params
        # In the order of RowTables.progress and RowTables.settings.
        integers.append(
            (
                len(tokens),
                RUNNING,
                sample.seed & 0xFFFFFFFF,
                sample.seed >> 32,
                len(prompt.ids),
                len(prompt.ids) + sample.max_new_tokens,
                p.top_k,
                LOGPROB_MODES.index(p.logprob_mode),
                prompt.adapter_number,
                prompt.prompt_hash,
                prompt.rope_shift,
            )
        )
        floats.append((p.temperature, p.top_p, p.min_p, p.repetition_penalty, p.frequency_penalty, p.presence_penalty))
        stops.append((*prompt.stop_ids, *(-1,) * STOP_SLOTS)[:STOP_SLOTS])
    hints = np.full((len(admitted), 1), -1)
    columns = np.array(integers, np.int64).astype(np.int32), np.array(floats, np.float32).view(np.int32), hints, stops
    values = upload(np.concatenate(columns, axis=1).T, tables.tokens.device, np.int32)
    rows = upload([admission.row for admission in admitted], tables.tokens.device)
    tables.progress[:2, rows], tables.settings[:, rows] = values[:2], values[2:]


def retire_scorers(tables: RowTables, plan: StepPlan) -> None:
    """Between the forward pass and the draw: a sample with max_new_tokens=0 is done once its prompt is computed."""
    rows = [row for row in plan.draw_rows[plan.decoding :].tolist() if not plan.sample(row).max_new_tokens]
    if rows:
        tables.status.index_fill_(0, upload(rows, tables.tokens.device), FULL)


class RowChanges(NamedTuple):
    """As much of a plan's admissions as a worker's decoder reads."""

    repaged: Ints
    pages: list[Ints]  # those rows of each page table
    settings: list[tuple[int, int, int]]  # each new row, with its adapter and its RoPE shift

    @classmethod
    def of(cls, plan: StepPlan) -> RowChanges:
        settings = [(row.row, row.sample.prompt.adapter_number, row.sample.prompt.rope_shift) for row in plan.admitted]
        return cls(plan.repaged, [table[plan.repaged] for table in _page_tables(plan)], settings)

    def apply(self, tables: RowTables, page_tables: Ints) -> None:
        device = tables.pages.device
        page_tables[:, self.repaged] = self.pages
        _write_pages(tables, self.repaged, self.pages)
        if self.settings:
            rows, adapters, shifts = upload(self.settings, device, np.int32).T
            tables.adapter[rows] = adapters
            tables.rope_shift[rows] = shifts
