#!/usr/bin/env python3
"""Draw the JSON that run.py writes: each compiler's speed on each case, as a share of the vendor library's.

chart.py RESULTS.json CHART.svg
"""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

COLOURS = {"tilewright": "#1f5fa8", "triton": "#b5b5b5"}
KINDS = {"FLOP": "Compute-bound", "B": "Memory-bound"}


def draw(results: Path, chart: Path) -> None:
    report = json.loads(results.read_text())
    kinds = [{name: row["seconds"] for name, row in report["cases"].items() if row["unit"] == unit} for unit in KINDS]
    figure = Figure(figsize=(8, 1.6 + 0.36 * len(report["cases"])), layout="constrained")
    panels = figure.subplots(len(kinds), height_ratios=[max(len(cases), 1) for cases in kinds])
    for panel, title, cases in zip(panels, KINDS.values(), kinds, strict=True):
        for shift, (compiler, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
            speeds = [seconds["vendor"] / seconds.get(compiler, float("inf")) for seconds in cases.values()]
            bars = panel.barh(
                [at + shift for at in range(len(cases))], speeds, 0.38, color=colour, label=compiler.title()
            )
            panel.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
        panel.set_yticks(range(len(cases)), list(cases), fontsize=8)
        panel.invert_yaxis()
        panel.axvline(1, color="black", linewidth=0.7, zorder=0)
        panel.set_title(title, fontsize=10, loc="left")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(fontsize=8, frameon=False, loc="lower right", bbox_to_anchor=(1, 1), ncols=2)
    panels[-1].set_xlabel(f"Speed on the {report['device']}, where PyTorch's vendor library is 1")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(chart, facecolor="white")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    draw(**vars(parser.parse_args()))
