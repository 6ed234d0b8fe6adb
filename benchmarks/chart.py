#!/usr/bin/env python3
"""Draw the JSON that run.py writes, against the vendor libraries, or that field/run.py writes, against Triton.

chart.py RESULTS.json CHART.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

COLOURS = {"tilewright": "#1f5fa8", "triton": "#b5b5b5"}
BEHIND = "#c8553d"
KINDS = {"FLOP": "Compute-bound", "B": "Memory-bound"}


def against_vendor(report: dict[str, Any]) -> Figure:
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
    return figure


def against_triton(report: dict[str, Any]) -> Figure:
    speeds = {
        name: sum(rows["triton"]["kernels_us"].values()) / sum(rows["tilewright"]["kernels_us"].values())
        for name, rows in report["cases"].items()
        if not any("error" in row for row in rows.values())
    }
    names = sorted(speeds, key=speeds.__getitem__)
    figure = Figure(figsize=(8, 0.8 + 0.17 * len(names)), layout="constrained")
    panel = figure.subplots()
    colours = [COLOURS["tilewright"] if speeds[name] >= 1 else BEHIND for name in names]
    bars = panel.barh(names, [speeds[name] - 1 for name in names], left=1, color=colours)
    panel.bar_label(bars, [f"{speeds[name]:.2f}" for name in names], fontsize=7, padding=2)
    panel.axvline(1, color="black", linewidth=0.7)
    panel.set_xlim(left=min(*speeds.values(), 1) - 0.2)
    panel.margins(y=0.01)
    panel.tick_params(axis="y", labelsize=8)
    panel.spines[["top", "right"]].set_visible(False)
    panel.set_xlabel(f"Speed on the {report['device']}, where Triton is 1")
    return figure


def draw(results: Path, chart: Path) -> None:
    report = json.loads(results.read_text())
    is_yardstick = all("unit" in row for row in report["cases"].values())
    figure = against_vendor(report) if is_yardstick else against_triton(report)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(chart, facecolor="white")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    draw(**vars(parser.parse_args()))
