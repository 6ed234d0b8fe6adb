"""Lets a launch save what its loops end with, so that its derivatives need not run them again for that.

    the launch                                   its derivative
    m, norm = for ...                            m, norm = load result.0, load result.1
    store result.0, m; store result.1, norm      for ...: (only the loop of the derivative)
    store out, m + log(norm)

Only what is cheap to keep is saved: statistics, and sums of products that are no larger than what a program stores.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable, Mapping

from tilewright import ir
from tilewright.autodiff.transform import workspaces
from tilewright.autodiff.transform.workspaces import PROGRAMS, RESULT, Workspace
from tilewright.ir import Builder, Value
from tilewright.ir.derivatives import WithDerivative
from tilewright.passes.dead_code import backward_slice
from tilewright.passes.rewriter import Rewriter

Results = dict[Workspace, Value]


def worth_saving(kernel: ir.Kernel) -> Results:
    """The same names for each copy of a kernel."""
    rewriter, found = Rewriter(kernel), list[Value]()
    stored = max((op.value.type.numel for op in rewriter.ops(ir.Store)), default=0)
    for loop in rewriter.ops(ir.For) if not rewriter.ops(ir.While) else ():
        loaded = max((op.result.type.numel for op in loop.body.walk() if isinstance(op, ir.Load)), default=0)
        most = stored if any(isinstance(op, ir.Dot) for op in loop.body.walk()) else loaded // 2
        values = [_reduced(rewriter, x) for x in loop.results if x.element.is_float]
        if _runs_once_alike(rewriter, loop) and all(x.type.numel <= most for x in values):
            found += values
    return {Workspace(f"{RESULT}{at}", x.type, (PROGRAMS,)): x for at, x in enumerate(found)}


def _runs_once_alike(rewriter: Rewriter, loop: ir.For) -> bool:
    """A branch on floats might round another way in the derivative, which would then load what nothing stored."""
    deciding = backward_slice(rewriter.kernel.body, rewriter.around(loop))
    return not rewriter.loops_around(loop) and not any(isinstance(x, Value) and x.element.is_float for x in deciding)


def _reduced(rewriter: Rewriter, x: Value) -> Value:
    """A tile of partial sums is often only added up."""
    match rewriter.users(x):
        case [ir.Reduce(simple_fn=str()) as user] if x.op and rewriter.block_of(user) is rewriter.block_of(x.op):
            return _reduced(rewriter, user.result)
    return x


def _pointers(build: Builder, kernel: ir.Kernel, workspace: Workspace) -> Value:
    return workspaces.pointers(build, kernel, workspace, [workspaces.program_number(build)])


def save(kernel: ir.Kernel, wanted: Container[Workspace]) -> None:
    rewriter = Rewriter(kernel)
    for workspace, x in worth_saving(kernel).items():
        if x.op and workspace in wanted:
            with rewriter.after(x.op) as build:
                build.emit(ir.Store(_pointers(build, kernel, workspace), x))
            kernel.remark(x.op, "derivative", "its results are saved, so that derivatives need not repeat it")


def read_saved(kernel: ir.Kernel, results: Results, moved: Mapping[Value, Value]) -> None:
    """`moved` has the results that another loop now gives."""
    rewriter, present = Rewriter(kernel), {x for block in kernel.blocks() for x in block.defined()}
    for workspace, x in results.items():
        if (x := moved.get(x, x)) in present and x.op:
            with rewriter.after(x.op) as build:
                rewriter.replace_uses(x, build(WithDerivative(build(ir.Load(_pointers(build, kernel, workspace))), x)))


def can_stand_for(copy: ir.Kernel, original: ir.Kernel) -> bool:
    """Code for differentiation lacks assertions and the like, and spells a few functions in other ways."""

    def census(kernel: ir.Kernel) -> Counter[Hashable]:
        return Counter((type(op), repr(op.attributes), *(x.type for x in op.results)) for op in kernel.walk())

    is_plain = all(not op.effects or op.effects in (ir.Effect.READ, ir.Effect.WRITE) for op in original.walk())
    return is_plain and census(copy) == census(original)
