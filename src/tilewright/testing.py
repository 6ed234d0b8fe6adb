"""Timing, comparing and plotting kernels."""

from __future__ import annotations

import csv
import dataclasses
import html
import importlib
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tilewright.errors import TilewrightError
from tilewright.runtime.driver import driver
from tilewright.runtime.timing import do_bench, do_bench_cudagraph

__all__ = [
    "Benchmark", "Mark", "assert_close", "do_bench", "do_bench_cudagraph", "get_dram_gbps", "nvsmi", "perf_report",
]  # fmt: skip


def assert_close(
    x: Any,
    y: Any,
    atol: float | Callable[[Any], float] | None = None,
    rtol: float | Callable[[Any], float] | None = None,
    err_msg: str = "",
) -> None:
    """Raises AssertionError unless `x` is within `atol + rtol * abs(y)` of `y` everywhere. NaN equals NaN.

    The tolerances default to 0.01 and 0, and may be functions of the dtype of `x`.
    """
    import numpy

    def as_numpy(value: Any) -> Any:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = value.double() if value.is_floating_point() else value
        value = numpy.asarray(value)
        return value.astype(float) if value.dtype.kind == "V" else value  # the types of ml_dtypes

    absolute, relative = (given(x.dtype) if callable(given) else given for given in (atol, rtol))
    absolute = 0.01 if absolute is None else absolute
    numpy.testing.assert_allclose(as_numpy(x), as_numpy(y), relative or 0, absolute, equal_nan=True, err_msg=err_msg)


def get_dram_gbps(device: int | None = None) -> float:
    """A GPU's nominal memory bandwidth, in GB/s."""
    properties = driver.active.utils.get_device_properties(device)
    transfers = 2 * properties["mem_clock_rate"] * 1e3  # two in each cycle, and the clock is given in kHz
    return transfers * properties["mem_bus_width"] / 8 / 1e9


def nvsmi(attrs: Sequence[str]) -> list[int]:
    """Whole-number fields of `nvidia-smi --query-gpu`, for the first GPU."""
    command = ["nvidia-smi", "--id=0", f"--query-gpu={','.join(attrs)}", "--format=csv,noheader,nounits"]
    return [int(field) for field in subprocess.check_output(command, text=True).split(",")]


@dataclasses.dataclass
class Benchmark:
    """One table and plot: a row for each of `x_vals`, and a column (a line) for each of `line_vals`.

    The measured function gets `args`, one of `line_vals` as `line_arg`, and one of `x_vals` under `x_names`: a sequence
    gives one value for each name, and anything else is given to all of them. `styles` holds (colour, line style) pairs.
    """

    x_names: Sequence[str]
    x_vals: Sequence[Any]
    line_arg: str
    line_vals: Sequence[Any]
    line_names: Sequence[str]
    plot_name: str
    args: Mapping[str, Any]
    xlabel: str = ""
    ylabel: str = ""
    x_log: bool = False
    y_log: bool = False
    styles: Sequence[tuple[str, str]] | None = None


@dataclasses.dataclass
class _Results:
    benchmark: Benchmark
    points: list[list[Any]]  # a value for each of `x_names`
    cells: list[list[tuple[Any, Any, Any]]]  # for each point and line: the figure, and its range or two Nones

    def table(self, with_difference: bool) -> tuple[list[str], list[list[Any]]]:
        bench = self.benchmark
        unit = f" ({bench.ylabel})" if bench.ylabel else ""
        header = [*bench.x_names, *(f"{name}{unit}" for name in bench.line_names)]
        rows = [[*point, *(cell[0] for cell in cells)] for point, cells in zip(self.points, self.cells, strict=True)]
        if with_difference and len(bench.line_names) == 2:
            return [*header, "Diff"], [[*row, row[-1] - row[-2]] for row in rows]
        return header, rows

    def draw(self, pyplot: Any) -> Any:
        bench, xs = self.benchmark, [point[0] for point in self.points]
        figure, axes = pyplot.subplots()
        for line, name in enumerate(bench.line_names):
            middle, low, high = zip(*(cells[line] for cells in self.cells), strict=True)
            colour, style = bench.styles[line] if bench.styles else (None, None)
            (drawn,) = axes.plot(xs, middle, label=name, color=colour, linestyle=style)
            if None not in low + high:
                axes.fill_between(xs, low, high, alpha=0.15, color=drawn.get_color())
        axes.set(xlabel=bench.xlabel or bench.x_names[0], ylabel=bench.ylabel)
        if bench.x_log:
            axes.set_xscale("log")
        if bench.y_log:
            axes.set_yscale("log")
        axes.legend()
        return figure


def _optional(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise TilewrightError(f"{purpose} needs {package}", hint=f"pip install {package}") from None


def _text(value: Any, digits: int) -> str:
    return f"{value:.{digits}f}" if isinstance(value, float) else str(value)


class Mark:
    """A function together with the benchmarks to run it over. It gives a figure, or a figure and its range."""

    def __init__(self, fn: Callable[..., Any], benchmarks: Benchmark | Sequence[Benchmark]) -> None:
        self.fn, self.benchmarks = fn, benchmarks

    def run(
        self,
        show_plots: bool = False,
        print_data: bool = False,
        save_path: str | Path = "",
        return_df: bool = False,
        diff_col: bool = False,
        save_precision: int = 6,
        **kwargs: Any,
    ) -> Any:
        """Measures everything. The folder `save_path` receives each table as CSV, each plot, and results.html.

        With `return_df` the tables come back as pandas frames. Other keywords go to the function.
        """
        benchmarks = [self.benchmarks] if isinstance(self.benchmarks, Benchmark) else self.benchmarks
        # Find out about a missing package before the measurements, not after.
        pyplot = _optional("matplotlib.pyplot", "plotting") if show_plots or save_path else None
        pandas = _optional("pandas", "return_df") if return_df else None
        folder, frames = Path(save_path), []
        if save_path:
            folder.mkdir(parents=True, exist_ok=True)
        for bench in benchmarks:
            if save_path:  # a name such as "GB/s" makes a subfolder
                (folder / f"{bench.plot_name}.csv").parent.mkdir(parents=True, exist_ok=True)
            results = self._measure(bench, kwargs)
            header, rows = results.table(diff_col)
            if print_data:
                _print_table(bench.plot_name, [header, *([_text(value, 6) for value in row] for row in rows)])
            if save_path:
                with (folder / f"{bench.plot_name}.csv").open("w", newline="", encoding="utf-8") as file:
                    csv.writer(file).writerows([header, *([_text(v, save_precision) for v in row] for row in rows)])
            if pyplot and bench.plot_name:
                figure = results.draw(pyplot)
                if save_path:
                    figure.savefig(folder / f"{bench.plot_name}.png")
                if show_plots:
                    pyplot.show()
                pyplot.close(figure)
            if pandas:
                frames.append(pandas.DataFrame(rows, columns=header))
        if save_path:
            names = [bench.plot_name for bench in benchmarks if bench.plot_name]
            images = "".join(f'<img src="{quote(name)}.png" alt="{html.escape(name)}">\n' for name in names)
            (folder / "results.html").write_text(f'<!doctype html>\n<meta charset="utf-8">\n{images}', "utf-8")
        return (frames[0] if isinstance(self.benchmarks, Benchmark) else frames) if pandas else None

    def _measure(self, bench: Benchmark, extra: Mapping[str, Any]) -> _Results:
        results = _Results(bench, [], [])
        for x in bench.x_vals:
            point = list(x) if isinstance(x, list | tuple) else [x] * len(bench.x_names)
            if len(point) != len(bench.x_names):
                raise ValueError(f"{x} does not give one value for each of {list(bench.x_names)}")
            fixed = {**dict(zip(bench.x_names, point, strict=True)), **bench.args, **extra}
            figures = [self.fn(**fixed, **{bench.line_arg: line}) for line in bench.line_vals]
            results.points.append(point)
            results.cells.append(
                [(f[0], f[1], f[2]) if isinstance(f, list | tuple) else (f, None, None) for f in figures]
            )
        return results


def _print_table(title: str, rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"{title}:")
    for row in rows:
        print("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))


def perf_report(benchmarks: Benchmark | Sequence[Benchmark]) -> Callable[[Callable[..., Any]], Mark]:
    """Decorates the function to measure. Call `.run()` on the result."""
    return lambda fn: Mark(fn, benchmarks)
