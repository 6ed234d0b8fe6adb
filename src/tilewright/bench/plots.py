"""Draws a report of `tilewright bench`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

OURS, THEIRS = "#1f6fb2", "#c8553d"


def roofline(report: dict[str, Any], rows: list[dict[str, Any]]) -> Figure:
    """Each product's rate against its operations per byte, under the two roofs that were measured."""
    peak, bandwidth = report["roofs"]["operations_per_second"], report["roofs"]["bytes_per_second"]
    intensity = [row["operations"] / row["bytes"] for row in rows]
    corners = [min(*intensity, peak / bandwidth) / 2, peak / bandwidth, max(*intensity, peak / bandwidth) * 2]
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.loglog(corners, [min(x * bandwidth, peak) / 1e12 for x in corners], color="gray", label="measured roof")
    for key, label, color, mark in (
        ("seconds", "Tilewright", OURS, "o"),
        ("baseline_seconds", rows[0]["baseline"], THEIRS, "x"),
    ):
        axes.plot(intensity, [row["operations"] / row[key] / 1e12 for row in rows], mark, color=color, label=label)
    axes.set_title(f"Matrix products on {report['device']}", parse_math=False)
    axes.set(xlabel="operations per byte", ylabel="TFLOP/s")
    axes.legend()
    return figure


def ratios(report: dict[str, Any], rows: list[dict[str, Any]]) -> Figure:
    speeds = [row["baseline_seconds"] / row["seconds"] for row in rows]
    figure = Figure(figsize=(7, 1.2 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh([row["name"] for row in rows], speeds, color=OURS), fmt="%.2f", padding=3)
    axes.axvline(1, color=THEIRS)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_title(f"{rows[0]['experiment']} on {report['device']}", parse_math=False)
    axes.set_xlabel(f"speed, where {rows[0]['baseline']} is 1")
    return figure


def draw(report: dict[str, Any], folder: Path) -> None:
    """One chart for each experiment, and the roofline."""
    timed = [row for row in report["cases"] if "error" not in row]
    for experiment in dict.fromkeys(row["experiment"] for row in timed):
        rows = [row for row in timed if row["experiment"] == experiment]
        ratios(report, rows).savefig(folder / f"{experiment.replace(' ', '-')}.png", dpi=120)
        if experiment == "matmul":
            roofline(report, rows).savefig(folder / "roofline.png", dpi=120)
