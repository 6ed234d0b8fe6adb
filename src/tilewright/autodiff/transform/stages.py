"""The steps from a kernel to its derivatives, in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from tilewright import ir
from tilewright.autodiff.transform import expansion, loops, refusals, results, tapes
from tilewright.autodiff.transform.linearize import linearize
from tilewright.autodiff.transform.memory import Buffers, Memory, Question
from tilewright.autodiff.transform.ops import TangentLoad, TangentStore
from tilewright.autodiff.transform.shifts import detach_shifts
from tilewright.autodiff.transform.transpose import transpose
from tilewright.autodiff.transform.workspaces import Workspace
from tilewright.frontend.calls import Inliner
from tilewright.language.context import Settings
from tilewright.passes import limit_launches, optimize, run_pass
from tilewright.passes.boxes.inductions import carry_scalars
from tilewright.passes.boxes.wraparound import remove_wraparound
from tilewright.passes.dead_code import prune
from tilewright.passes.loops import canonicalize_loops

_WRITES = ir.Store | ir.Atomic | ir.AtomicCas


class Reversed(NamedTuple):
    kernel: ir.Kernel  # with `Take` and `Deposit`
    replay: ir.Kernel | None  # it must run first
    workspaces: list[Workspace]
    reread: Buffers


def prepare(kernel: ir.Kernel, is_limited: bool) -> None:
    """For IR as the front end gives it. If `is_limited`, only for the launches that `kernel.limits` then admits."""
    optimize(kernel)
    if is_limited:
        limit_launches(kernel)
    canonicalize_loops(kernel)
    carry_scalars(kernel)
    optimize(kernel)
    run_pass(remove_wraparound, kernel)  # rows that wrap around would look like rows that are read twice
    run_pass(refusals.isolate_effects, kernel)
    kernel.remarks.clear()


def forward_mode(prepared: ir.Kernel, question: Question, settings: Settings) -> tuple[ir.Kernel, Buffers]:
    """Also gives the buffers that it writes as the kernel did, since it reads them back."""
    kernel = prepared.clone()
    reread = Memory(kernel, question.buffer_of).reread_buffers()
    if question.saved and not reread:
        _without_repeats(kernel, _saved(kernel, question))
    _linearize(kernel, question, reread, settings)
    _drop_idle_writes(kernel, question, lambda memory: reread & memory.reached_by(ir.Load))
    return _finished(kernel, settings, is_forward=True), reread


def _saved(kernel: ir.Kernel, question: Question) -> results.Results:
    return {each: x for each, x in results.worth_saving(kernel).items() if each.name in question.saved}


def _without_repeats(kernel: ir.Kernel, saved: results.Results) -> None:
    results.read_saved(kernel, saved, run_pass(detach_shifts, kernel))


def _linearized_for_reverse(
    prepared: ir.Kernel, question: Question, settings: Settings
) -> tuple[ir.Kernel, tapes.Tapes, Buffers]:
    kernel = prepared.clone()
    saved = _saved(kernel, question)
    loops.count_while_loops(kernel, set(Memory(kernel, question.buffer_of).rereads()))
    run_pass(loops.solve_inductions, kernel)
    reread = Memory(kernel, question.buffer_of).reread_buffers()
    taped = tapes.read_from_tapes(kernel, question.buffer_of)
    memory = Memory(kernel, question.buffer_of)
    prune(kernel.body, lambda op: isinstance(op, _WRITES) and _may_reach(memory, op, question.outputs | reread))
    _without_repeats(kernel, saved)
    _linearize(kernel, question, reread, settings)
    _drop_idle_writes(kernel, question, lambda memory: frozenset())
    return kernel, taped, reread


def buffers_needed(prepared: ir.Kernel, question: Question, settings: Settings) -> Buffers:
    """Those whose contents before the launch reverse mode may need."""
    kernel, taped, _ = _linearized_for_reverse(prepared, question, settings)
    uses_tapes = not {value.name for value in kernel.body.uses()}.isdisjoint(each.name for each in taped.workspaces)
    return Memory(prepared if uses_tapes else kernel, question.buffer_of).reached_by(ir.Load)


def results_needed(prepared: ir.Kernel, question: Question, settings: Settings) -> list[Workspace]:
    """Those that the derivatives would read, if the launch saved them."""
    if not (offered := results.worth_saving(prepared)):
        return []
    question = question._replace(saved=frozenset(each.name for each in offered))
    kernel, _, _ = _linearized_for_reverse(prepared, question, settings)
    used = {value.name for value in set(kernel.body.uses()).intersection(kernel.params)}
    return [each for each in offered if each.name in used]


def saving(prepared: ir.Kernel, wanted: list[Workspace], settings: Settings) -> ir.Kernel:
    """The kernel itself, which also saves these results."""
    kernel = prepared.clone()
    results.save(kernel, wanted)
    return as_ordinary(kernel, settings)


def as_ordinary(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    expansion.erase_markers(kernel)
    return _finished(kernel, settings)


def reverse_mode(prepared: ir.Kernel, question: Question, settings: Settings) -> Reversed:
    kernel, (replay, workspaces), reread = _linearized_for_reverse(prepared, question, settings)
    refusals.refuse_what_remains(kernel)
    workspaces += run_pass(transpose, kernel)
    _finished(kernel, settings)
    used = {value.name for value in set(kernel.body.uses()).intersection(kernel.params)}
    workspaces = [workspace for workspace in workspaces if workspace.name in used]
    if not any(param.name == workspace.name for workspace in workspaces for param in replay.params):
        return Reversed(kernel, None, workspaces, reread)
    tapes.trim(replay, question.buffer_of, reread, used)
    return Reversed(kernel, as_ordinary(replay, settings), workspaces, reread)


def _may_reach(memory: Memory, access: ir.Access, buffers: Buffers) -> bool:
    return not buffers.isdisjoint(memory.buffers(access.pointer))


def _linearize(kernel: ir.Kernel, question: Question, reread: Buffers, settings: Settings) -> None:
    linearize(kernel, question, reread, Inliner(settings))
    run_pass(expansion.erase_markers, kernel)
    optimize(kernel)


def _drop_idle_writes(kernel: ir.Kernel, question: Question, still_read: Callable[[Memory], Buffers]) -> None:
    """Leaves the outputs' tangents, and the writes on which they depend."""
    memory = Memory(kernel, question.buffer_of)
    known = None
    while known != (known := (question.outputs | memory.reached_by(TangentLoad), still_read(memory))):
        tangents, values = known
        wanted: set[ir.Op] = {
            op for op in kernel.walk() if isinstance(op, TangentStore) and _may_reach(memory, op, tangents)
        }
        wanted |= {op for op in kernel.walk() if isinstance(op, _WRITES) and _may_reach(memory, op, values)}
        prune(kernel.body, wanted.__contains__)


def _finished(kernel: ir.Kernel, settings: Settings, is_forward: bool = False) -> ir.Kernel:
    optimize(kernel)
    refusals.refuse_what_remains(kernel)
    expansion.expand(kernel, Inliner(dataclasses.replace(settings, differentiating=False)), is_forward)
    optimize(kernel)
    return kernel
