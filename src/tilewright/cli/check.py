"""`tilewright check SCRIPT`: runs a program with its kernels in the interpreter, and reports their faults."""

from __future__ import annotations

import argparse
import os
import sys

from tilewright.cli import run as run_command
from tilewright.interpreter import Checker

FOUND_FAULTS, CHECKED_NOTHING = 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run_command.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    os.environ.update(TILEWRIGHT_TARGET="interpreter", TILEWRIGHT_GPU_TARGET="interpreter")
    with Checker(on_fault=lambda fault: print(fault, end="\n\n", file=sys.stderr)).install() as checker:
        try:
            status = run_command.run(args)
        except SystemExit as request:
            if request.code:
                raise
            status = 0
        finally:
            print(f"tilewright check: {_summary(checker)}", file=sys.stderr)
    return FOUND_FAULTS if checker.faults else status or (0 if checker.launches else CHECKED_NOTHING)


def _summary(checker: Checker) -> str:
    faults, launches = len(checker.faults), checker.launches
    if not launches:
        return "nothing was checked, as no kernel ran in this process's interpreter"
    return f"{faults or 'no'} fault{'s' * (faults != 1)} in {launches} launch{'es' * (launches != 1)}"
