#!/usr/bin/env python3
"""Draw the JSON that run.py writes: Tilewright's speed on each case, as a multiple of Triton's.

chart.py RESULTS.json CHART.svg
"""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

AHEAD, BEHIND = "#1f5fa8", "#c8553d"


def draw(results: Path, chart: Path) -> None:
    report = json.loads(results.read_text())
    speeds = {
        name: sum(rows["triton"]["kernels_us"].values()) / sum(rows["tilewright"]["kernels_us"].values())
        for name, rows in report["cases"].items()
        if not any("error" in row for row in rows.values())
    }
    names = sorted(speeds, key=speeds.__getitem__)
    figure = Figure(figsize=(8, 0.8 + 0.17 * len(names)), layout="constrained")
    panel = figure.subplots()
    colours = [AHEAD if speeds[name] >= 1 else BEHIND for name in names]
    bars = panel.barh(names, [speeds[name] - 1 for name in names], left=1, color=colours)
    panel.bar_label(bars, [f"{speeds[name]:.2f}" for name in names], fontsize=7, padding=2)
    panel.axvline(1, color="black", linewidth=0.7)
    panel.set_xlim(left=min(*speeds.values(), 1) - 0.2)
    panel.margins(y=0.01)
    panel.tick_params(axis="y", labelsize=8)
    panel.spines[["top", "right"]].set_visible(False)
    panel.set_xlabel(f"Speed on the {report['device']}, where Triton is 1")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(chart, facecolor="white")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    draw(**vars(parser.parse_args()))
