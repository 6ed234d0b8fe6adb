"""Runs cases in a child process, so that a compiler that crashes or a kernel that hangs is one more finding."""

import functools
import multiprocessing
import os
import re
import traceback
from pathlib import Path
from typing import NamedTuple

import numpy as np
from support.arrays import is_float, wide
from support.sources import load
from support.targets import Launcher

from fuzz.cases import allocate
from fuzz.replicas import execute_under_load
from fuzz.schedules import launch_scheduled
from tilewright.errors import DerivativeError, OutOfResources
from tilewright.interpreter import Checker
from tilewright.runtime.compiled import compile
from tilewright.runtime.source import ASTSource
from tilewright.runtime.specialize import specialize

ORACLE = "interpreter"
ASSEMBLER = "compile:"  # as in "compile:sm_90", which goes through ptxas and runs nothing
UNDER_LOAD = "busy:"  # as in "busy:cuda"
DERIVATIVES = "derive:"  # as in "derive:cpu"


class Failure(NamedTuple):
    target: str
    kind: str  # the same for failures that are likely to have one cause
    detail: str


DOES_NOT_FIT, REFUSED, CONSTANT = "does not fit", "has no derivative", "has a derivative of zero"
NO_FAULTS = DOES_NOT_FIT, REFUSED, CONSTANT


class _Constant(Exception):
    """The case shows nothing about derivatives."""


def execute(text, target):
    """The contents of every buffer after the launch."""
    if target.startswith(UNDER_LOAD):
        return execute_under_load(text, target.removeprefix(UNDER_LOAD))
    if target.startswith(DERIVATIVES):
        from fuzz.derivatives import check_derivatives  # which needs PyTorch

        if not check_derivatives(text, target.removeprefix(DERIVATIVES)):
            raise _Constant
        return None
    module = load(f"from fuzz.cases import Buffer\n{text}")
    values, storages = allocate(module["ARGUMENTS"])
    if target.startswith(ASSEMBLER):
        name = target.removeprefix(ASSEMBLER)
        launch_scheduled(functools.partial(_assemble, module, values, name), module["SCHEDULE"], text)
        return None
    launch = functools.partial(
        Launcher(target), module["kernel"], module["GRID"], *values.values(), **module["OPTIONS"]
    )
    with Checker().install() as checker:
        launch_scheduled(launch, 0 if target in (ORACLE, "cpu") else module["SCHEDULE"], text)
    if checker.faults:
        raise checker.faults[0]
    return storages


def _assemble(module, values, target, **schedule):
    kernel = module["kernel"]
    arguments, options = kernel.bind(tuple(values.values()), module["OPTIONS"] | schedule)
    source = ASTSource.from_descriptions(kernel, specialize(kernel.params, arguments).descriptions)
    assert compile(source, target, options).binary.image, "there is no ptxas for this target"


def difference(got, want):
    for name in want:
        a, b = (wide(x[name]) if is_float(x[name].dtype) else x[name] for x in (got, want))
        wrong = np.flatnonzero((a != b) & ((a == a) | (b == b)))
        if len(wrong):
            shown, tally = wrong[:6], f"{len(wrong)} of {len(a)} differ"
            return f"{name}{shown.tolist()} is {a[shown].tolist()}, not {b[shown].tolist()} ({tally})"
    return None


def _describe(error, target):
    for kind, name in zip((OutOfResources, DerivativeError, _Constant), NO_FAULTS, strict=True):
        if isinstance(error, kind):
            return Failure(target, name, str(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    words = re.sub(r"<[^>]*>|\S*\d\S*", "", getattr(error, "message", str(error)).split("\n")[0]).split()[:4]
    kind = f"{type(error).__name__} in {Path(frame.filename).name}:{frame.name} {' '.join(words)}"
    return Failure(target, kind, "".join(traceback.format_exception(error, limit=-4, chain=False)))


def _serve(connection, environment):
    os.environ.update(environment)
    want = None
    while request := connection.recv():
        text, target = request
        os.environ["TILEWRIGHT_SIM_SEED"] = str(len(text) % 4)  # other orders of warps
        try:
            got = execute(text, target)
        except Exception as error:
            connection.send(_describe(error, target))
            continue
        want = got if target == ORACLE else want
        detail = got and difference(got, want)
        connection.send(Failure(target, "wrong values", detail) if detail else None)


class Worker:
    CASES_PER_PROCESS = 500  # compiled code is never unloaded

    def __init__(self, timeout, environment=()):
        self.timeout, self.environment = timeout, dict(environment)
        self.process, self.cases = None, 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.join()
            self.connection.close()
            self.process = None

    def _ask(self, text, target):
        if self.process is None:
            context = multiprocessing.get_context("forkserver")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, self.environment), daemon=True)
            self.process.start()
            theirs.close()
        try:
            self.connection.send((text, target))
            if self.connection.poll(self.timeout):
                failure = self.connection.recv()
                if failure and "cuda" in target and re.search("CUDA|Accelerator", failure.detail):
                    self.stop()  # the context is lost
                return failure
            failure = Failure(target, "hang", f"no answer in {self.timeout} s")
        except (EOFError, ConnectionError):
            self.process.join()
            failure = Failure(target, "crash", f"the process ended with code {self.process.exitcode}")
        self.stop()
        return failure

    def compare(self, text, targets):
        """How the targets fail on this case. A failure of the interpreter means that the case itself is illegal."""
        self.cases += 1
        if self.cases % self.CASES_PER_PROCESS == 0:
            self.stop()
        failures, oracle_process = [], None
        for target in targets:
            if self.process is None or self.process is not oracle_process:
                if illegal := self._ask(text, ORACLE):
                    return [illegal]
                oracle_process = self.process
            if target != ORACLE and (failure := self._ask(text, target)):
                failures.append(failure)
        return failures
