"""Draw docs/rollouts.png from the table in docs/performance.md: python benchmarks/plot.py"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from workloads import MODELS, WORKLOADS

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    lines = (DOCS / "performance.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|")]
    figure, places = Figure(figsize=(11, 3.6), layout="constrained"), np.arange(len(WORKLOADS))
    for axes, model in zip(figure.subplots(1, len(MODELS)), MODELS, strict=True):
        floor, ours, vllm, _, elsewhere = np.array([row[2:] for row in rows if row[0] == model], float).T
        for shift, seconds, label, colour in ((-0.2, ours, "rollout", "tab:blue"), (0.2, vllm, "vLLM", "silver")):
            bars = axes.bar(places + shift, seconds / floor, 0.4, label=label, color=colour)
            axes.bar_label(bars, [f"{value:.1f} s" for value in seconds], fontsize=8)
        axes.plot(places + 0.2, elsewhere / floor, "k_", markersize=20, label="vLLM's best elsewhere")
        axes.axhline(1, color="tab:red", linestyle="--", linewidth=1, label="floor")
        axes.set(title=model, xticks=places, xticklabels=list(WORKLOADS))
    figure.supylabel("time / floor", fontsize=10)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS / "rollouts.png", dpi=110)


if __name__ == "__main__":
    main()
