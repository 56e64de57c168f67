"""Draw docs/rollouts.png from the SGLang table in docs/performance.md: python benchmarks/plot.py"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from workloads import DENSE, WORKLOADS

DOCS = Path(__file__).parent.parent / "docs"
HEADING = "### Against SGLang"


def read_seconds() -> dict[tuple[str, str], np.ndarray]:
    """Seconds for each workload, by model and engine."""
    section = (DOCS / "performance.md").read_text().split(HEADING)[1].split("\n#")[0]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in section.splitlines()]
    return {(row[0], row[1]): np.array(row[2 : 2 + len(WORKLOADS)], float) for row in rows if row[0] in DENSE}


def main() -> None:
    seconds = read_seconds()
    figure, places = Figure(figsize=(11, 3.6), layout="constrained"), np.arange(len(WORKLOADS))
    for axes, model in zip(figure.subplots(1, len(DENSE)), DENSE, strict=True):
        for shift, engine, colour in ((-0.2, "rollout", "tab:blue"), (0.2, "SGLang", "silver")):
            bars = axes.bar(places + shift, seconds[model, engine], 0.4, label=engine, color=colour)
            axes.bar_label(bars, fmt="%.2f", fontsize=8)
        speedup = np.exp(np.log(seconds[model, "SGLang"] / seconds[model, "rollout"]).mean())
        axes.set(title=f"{model}: {speedup:.1f}x as fast", xticks=places, xticklabels=list(WORKLOADS))
        axes.margins(y=0.1)
    figure.supylabel("seconds on one H100 (lower is better)", fontsize=10)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(DOCS / "rollouts.png", dpi=110)


if __name__ == "__main__":
    main()
