"""`tilewright profile SCRIPT`: runs a program, and shows where its kernels' time goes."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tilewright.cli import run as run_command
from tilewright.cli.explain import UNWRAPPED
from tilewright.costs.listing import source_lines
from tilewright.errors import TilewrightError
from tilewright.profiling import Profile, Recorder, summarise
from tilewright.profiling.report import report_of
from tilewright.profiling.summary import KernelProfile
from tilewright.profiling.trace import trace_of

TIMED_NOTHING = 2
SHOWN_SHARE = 0.03  # of a kernel's time, below which a line is left to the report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        metavar="DIR",
        default="tilewright-profile",
        help="for report.html and trace.json (default: %(default)s)",
    )
    parser.add_argument(
        "--timeline", action="store_true", help="on an NVIDIA GPU, also record what the warps of each kernel wait for"
    )
    run_command.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    folder = Path(args.out).absolute()  # the program may change directory
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TilewrightError(f"cannot make the folder {args.out}: {error.strerror}") from None
    with Recorder(args.timeline).recording() as recorder:
        try:
            status = run_command.run(args)
        except SystemExit as request:
            status = request.code if isinstance(request.code, int) else int(request.code is not None)
            if not isinstance(request.code, int | None):
                print(request.code, file=sys.stderr)
        except KeyboardInterrupt:  # which is how a server's run ends
            status = 0
    if not recorder.records:
        print(
            "tilewright profile: nothing was timed, as no kernel ran on a real device in this process", file=sys.stderr
        )
        return status or TIMED_NOTHING
    profile = summarise(recorder)
    console = Console(highlight=False, width=None if sys.stdout.isatty() else UNWRAPPED)
    _print_kernels(console, profile)
    for own in profile.kernels:
        _print_lines(console, own)
        _print_waits(console, own)
    if profile.unsampled:
        console.print(Text(f"no time by line on the GPU: {profile.unsampled}"), soft_wrap=True)
    if args.timeline and not any(own.timeline for own in profile.kernels):
        console.print("no timeline: no kernel on an NVIDIA GPU waited for buffers, tensor cores or other warps")
    title = " ".join([*(args.module or ()), *args.script])
    for name, text in ("report.html", report_of(profile, title)), ("trace.json", trace_of(profile)):
        (folder / name).write_text(text, "utf-8", "backslashreplace")
        console.print(Text(f"wrote {Path(args.out, name)}"), soft_wrap=True)
    return status


def _print_kernels(console: Console, profile: Profile) -> None:
    console.print(Text(f"\n{profile.headline}"), soft_wrap=True)
    columns = [Column(heading, justify="right", no_wrap=True) for heading in profile.HEADINGS]
    table = Table(
        Column("kernel", overflow="fold"), *columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )
    for own in profile.kernels:
        table.add_row(Text.assemble(own.kernel.src.name, (f" {own.constants}", "dim")), *profile.row(own))
    console.print(table)


def _print_lines(console: Console, own: KernelProfile) -> None:
    shares = {line: share for line, share in own.shares.items() if share >= SHOWN_SHARE}
    losses = own.costs.losses if own.costs else []
    if not (shares or losses):
        return
    texts = source_lines(own.kernel, [*shares, *(loss.line for loss in losses)])
    sampled = f": time by line, from {own.samples.total():,} samples" if shares else ""
    console.print(Text.assemble((own.kernel.src.name, "bold"), (f" {own.constants}", "dim"), sampled), soft_wrap=True)
    for line in sorted({*shares, *(loss.line for loss in losses)}, key=lambda line: -shares.get(line, 0)):
        share, place = f"{shares[line]:.0%}" if line in shares else "", f"{Path(line[0]).name}:{line[1]}"
        console.print(
            Text.assemble((f"{share:>6}", "cyan"), (f"  {place}  ", "dim"), texts[line].strip()), soft_wrap=True
        )
        for loss in losses:
            if loss.line == line:
                console.print(Text(f"        ! {loss}", "red"), soft_wrap=True)
    console.print()


def _print_waits(console: Console, own: KernelProfile) -> None:
    if not (own.costs and own.timeline):
        return
    console.print(Text.assemble((own.kernel.src.name, "bold"), (f" {own.constants}", "dim"), ": waits"), soft_wrap=True)
    for role, shares in own.timeline.shares().items():
        console.print(Text.assemble((f"{sum(shares.values()):>6.0%}", "cyan"), f"  of a {role or 'warp'}'s time"))
        for site, share in shares.items():
            if share >= SHOWN_SHARE:
                console.print(
                    Text.assemble((f"{share:>12.0%}", "cyan"), f"  for {site.awaited}  ", (site.place, "dim"))
                )
    console.print()
