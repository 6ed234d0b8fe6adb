"""Loops.

A run-time loop carries the variables that exist before it and that its body assigns. The body is compiled on that
guess; if it turns out to change a constant, or a variable's type, the guess is mended and the body compiled again.
Only then is the op chosen: a `for` that cannot be left early is a `For`, and anything else a `While`.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import ir
from tilewright.errors import CompilationError
from tilewright.frontend.expressions import assign, condition, evaluate, unrolled
from tilewright.frontend.frame import ABSENT, RUNNING, Exit, Flow, Frame, Unavailable
from tilewright.frontend.structures import (
    Mismatch,
    at_run_time,
    check_same_type,
    map_tensors,
    matching,
    placeholder,
    tensors_in,
    zip_leaves,
)
from tilewright.frontend.syntax import assigned_names, is_read_after
from tilewright.language import dtypes, loops
from tilewright.language.conversion import common_integer_type, convert, reshaped, to_tensor
from tilewright.language.operators import binary, select
from tilewright.language.tensor import describe, tensor

Step = ast.stmt | Exit | Callable[[], None]
Run = Callable[[Frame, Sequence[Step]], None]


class _ConstantChanges(Exception):
    pass


class _Loop:
    """The variables of one run-time loop, and the ops that carry them."""

    def __init__(self, frame: Frame, node: ast.For | ast.While, run: Run) -> None:
        self.frame, self.node, self.run, self.build = frame, node, run, frame.build
        self.span = frame.build.span
        self.line = self.span.line if self.span else 0
        self.outer = dict(frame.scope)
        self.initial: dict[str, Any] = {}
        frame.assigned += assigned_names(node)
        for name in assigned_names(node):
            if name not in self.outer:
                problem = f"`{name}` is not defined here: only the loop on line {self.line} sets it"
                self.outer[name] = Unavailable(problem, "give it a value before the loop")
            elif not isinstance(self.outer[name], Unavailable):
                self.initial[name] = self.outer[name]
        self.inits: list[ir.Value] = []
        self.changing: list[bool] = []  # for each tensor in `initial`, whether the loop has to carry it
        self.flow = RUNNING  # at the end of the body

    def _variables(self, make: Callable[[tensor], ir.Value]) -> dict[str, Any]:
        def replace(old: tensor) -> tensor:
            return tensor(self.build, make(old), old.dtype)

        return self.outer | {name: map_tensors(value, replace) for name, value in self.initial.items()}

    def enter(self) -> ir.Block:
        """A block whose arguments are now the variables."""
        block = ir.Block()

        def argument(old: tensor) -> ir.Value:
            block.args.append(ir.Value(old.handle.type, None, old.handle.name))
            return block.args[-1]

        self.frame.scope, self.frame.flow = self._variables(argument), RUNNING
        return block

    def compile_body(self, steps: Sequence[Step]) -> ir.Block:
        frame, enclosing = self.frame, self.frame.carried
        while True:
            body, frame.carried = self.enter(), set(self.initial)
            self.inits = [x.handle for x in tensors_in(tuple(self.initial.values()))]
            with self.build.nested(body):
                self.run(frame, [*steps, Exit.CONTINUE])
                self.build.span, self.flow = self.span, frame.flow
                mends = {} if self.flow.exits == {Exit.RETURN} else self._yield_variables(body)
            if not mends:
                body.yields = body.yields or list(body.args)
                frame.carried = enclosing
                return body
            for name, problem in mends.items():
                if problem:
                    self.outer[name] = problem
                    del self.initial[name]
                else:
                    self.initial[name] = at_run_time(self.build, self.initial[name])

    def _yield_variables(self, body: ir.Block) -> dict[str, Unavailable | None]:
        """Gives the variables that cannot be carried as they are: with the reason, or None if they are constants."""

        def carry(first: Any, last: Any) -> None:
            if not isinstance(first, tensor):
                raise _ConstantChanges
            last = matching(self.build, last, first)
            check_same_type(first, last)
            body.yields.append(last.handle)

        mends: dict[str, Unavailable | None] = {}
        for name, first in self.initial.items():
            last = self.frame.scope[name]
            try:
                if isinstance(last, Unavailable):
                    mends[name] = last
                else:
                    zip_leaves(first, last, carry)
            except _ConstantChanges:
                promotable = len(tensors_in(at_run_time(self.build, first))) > len(tensors_in(first))
                mends[name] = None if promotable else self._changes_type(name, Mismatch(first, last))
            except Mismatch as mismatch:
                mends[name] = self._changes_type(name, mismatch)
        return mends

    def _changes_type(self, name: str, mismatch: Mismatch) -> Unavailable:
        return Unavailable(
            f"`{name}` changes type in the loop on line {self.line}: from {mismatch.a} to {mismatch.b}",
            "a variable must keep its type and shape round a run-time loop",
        )

    def drop_unchanged(self, body: ir.Block, test: ir.Block | None = None) -> None:
        """Values that the body passes on as they are, such as a block pointer's strides, are read from outside."""
        self.changing = [arg is not last for arg, last in zip(body.args, body.yields, strict=True)]
        if all(self.changing):
            return
        body.yields = [last for last, changes in zip(body.yields, self.changing, strict=True) if changes]
        for block in (body, test) if test else (body,):
            rows = list(zip(block.args, self.inits, self.changing, strict=True))
            outside = {arg: init for arg, init, changes in rows if not changes}
            block.args = [arg for arg, _, changes in rows if changes]
            _substitute(block, outside)
            for x in tensors_in((self.flow.result, self.flow.code)):
                x.handle = outside.get(x.handle, x.handle)
        self.inits = [init for init, changes in zip(self.inits, self.changing, strict=True) if changes]

    def leave(self, results: Sequence[ir.Value]) -> None:
        remaining, changing = iter(results), iter(self.changing)

        def result(old: tensor) -> ir.Value:
            if not next(changing):
                return old.handle
            value = next(remaining)
            value.name = old.handle.name
            return value

        self.frame.scope, self.frame.flow = self._variables(result), RUNNING

    @property
    def can_be_left(self) -> bool:
        return self.flow.exits != {Exit.CONTINUE}

    def exit_code(self) -> tensor:
        code = self.flow.code
        return code if code is not None and len(self.flow.exits) > 1 else to_tensor(self.build, int(*self.flow.exits))

    def add_carried(self, blocks: tuple[ir.Block, ir.Block], first: tensor, last: tensor) -> tensor:
        """Carries one more value, and gives it as the test sees it."""
        self.inits.append(first.handle)
        blocks[1].yields.append(last.handle)
        for block in blocks:
            block.args.append(ir.Value(first.handle.type))
        return tensor(self.build, blocks[0].args[-1], first.dtype)

    def emit_while(self, test: ir.Block, body: ir.Block, can_finish: bool = True) -> None:
        """Emits the loop, carrying out of it what a `return` inside leaves."""
        build, returns = self.build, Exit.RETURN in self.flow.exits
        count = len(self.inits)
        if returns:
            with build.inside(body):
                code = self.exit_code()
            for last in (code, *tensors_in(self.flow.result)):
                self.add_carried((test, body), placeholder(build, last), last)
        op = build.emit(ir.While(tuple(self.inits), test, body))
        self.leave(op.results)
        if returns:
            code_value, *parts = op.results[count:]
            remaining = iter(parts)
            result = map_tensors(self.flow.result, lambda old: tensor(build, next(remaining), old.dtype))
            code = select(tensor(build, code_value) == int(Exit.RETURN), int(Exit.RETURN), int(Exit.NONE))
            goes_on = can_finish or Exit.BREAK in self.flow.exits
            self.frame.flow = Flow(frozenset({Exit.RETURN, Exit.NONE} if goes_on else {Exit.RETURN}), code, result)


def _substitute(block: ir.Block, mapping: dict[ir.Value, ir.Value]) -> None:
    for op in block.ops:
        op.substitute(mapping)
        for inner in op.blocks:
            _substitute(inner, mapping)
    block.yields = [mapping.get(value, value) for value in block.yields]


def _refuse_else(frame: Frame, node: ast.For | ast.While) -> None:
    if node.orelse:
        raise frame.error(node.orelse[0], "a loop in a kernel cannot have an `else`", "set a flag before `break`")


def while_loop(frame: Frame, node: ast.While, run: Run) -> None:
    _refuse_else(frame, node)
    build, question, steps = frame.build, node.test, node.body
    if assigned_names(question):  # the body needs what `:=` sets, so the test moves into it
        stop = ast.copy_location(ast.If(question, [], [ast.copy_location(ast.Break(), question)]), question)
        question, steps = ast.copy_location(ast.Constant(True), question), [stop, *steps]
    frame.at(node.test)
    loop = _Loop(frame, node, run)
    body = loop.compile_body(steps)
    with build.nested(loop.enter()) as test:
        goes_on = condition(frame, question)
        test.yields = [to_tensor(build, goes_on).handle]
    if goes_on is True and not loop.can_be_left:
        raise CompilationError("this loop never ends: its test always holds, and it has no `break` or `return`")
    loop.drop_unchanged(body, test)
    if loop.can_be_left:
        with build.inside(body):
            stays = loop.exit_code() == int(Exit.CONTINUE)
        staying = loop.add_carried((test, body), to_tensor(build, True), stays).handle
        asking, test.ops = ir.Block((), test.ops, test.yields), []
        with build.inside(test):  # the user's test may read memory, so it is not run after an exit
            test.yields = [staying if goes_on is True else build(ir.If(staying, asking, ir.Block((), (), [staying])))]
    loop.emit_while(test, body, can_finish=goes_on is not True)


def for_loop(frame: Frame, node: ast.For, run: Run) -> None:
    _refuse_else(frame, node)
    iterable = evaluate(frame, node.iter)
    frame.at(node.iter)
    if not isinstance(iterable, loops.range):
        _unroll(frame, node, unrolled(frame, iterable), run)
        return
    if not isinstance(node.target, ast.Name):
        raise frame.error(node.target, "the index of a loop over a range must be one variable")
    build, name = frame.build, node.target.id
    start, stop, step = _bounds(frame, iterable)
    earlier = frame.scope.pop(name, ABSENT)
    if name in (frame.carried or ()) or is_read_after(frame.function.definition, node, name):
        frame.scope[name] = earlier if isinstance(earlier, tensor) and earlier.type == start.type else start
    loop, index = _Loop(frame, node, run), ir.Value(start.handle.type, None, name)
    body = loop.compile_body([lambda: frame.scope.update({name: tensor(build, index)}), *node.body])
    loop.drop_unchanged(body)
    if loop.can_be_left:
        _count_by_hand(loop, body, tensor(build, index), start, stop, step)
        return
    body.args.insert(0, index)
    op = ir.For(start.handle, stop.handle, step.handle, tuple(loop.inits), body, iterable.num_stages)
    loop.leave(build.emit(op).results)


def _bounds(frame: Frame, iterable: loops.range) -> list[tensor]:
    given = iterable.start, iterable.end, iterable.step
    for bound in given:
        if not (bound.dtype.is_int() and bound.numel == 1 if isinstance(bound, tensor) else isinstance(bound, int)):
            raise CompilationError(f"a loop's bounds must be scalar integers, not {describe(bound)}")
    bounds = [reshaped(to_tensor(frame.build, bound), ()) for bound in given]
    if bounds[2].known == 0:
        raise CompilationError("a loop's step cannot be zero")
    type = functools.reduce(common_integer_type, [bound.dtype for bound in bounds])
    if type is dtypes.int1 or (type.is_int_unsigned() and any((bound.known or 0) < 0 for bound in bounds)):
        type = dtypes.int64 if type.int_bitwidth >= 32 else dtypes.int32
    return [convert(bound, type) for bound in bounds]


def _count_by_hand(loop: _Loop, body: ir.Block, index: tensor, start: tensor, stop: tensor, step: tensor) -> None:
    """A `While` over a range. It asks whether another step fits before taking it, so the index cannot wrap."""
    build = loop.build
    test = ir.Block([ir.Value(arg.type) for arg in body.args])
    unsigned = dtypes.get_int_dtype(index.dtype.int_bitwidth, False)

    def either(upwards: Callable[[], tensor], downwards: Callable[[], tensor]) -> tensor:
        if step.known is None:
            return select(step > 0, upwards(), downwards())
        return upwards() if step.known > 0 else downwards()

    def fits(low: tensor, high: tensor, stride: tensor) -> tensor:
        return convert(binary("sub", high, low), unsigned) > convert(stride, unsigned)

    starts = either(lambda: start < stop, lambda: (start > stop) & (step < 0))
    with build.inside(body):
        more = either(lambda: fits(index, stop, step), lambda: fits(stop, index, -step))
        more, following = more & (loop.exit_code() == int(Exit.CONTINUE)), binary("add", index, step)
    loop.add_carried((test, body), start, following)
    body.args[-1] = index.handle
    test.yields = [loop.add_carried((test, body), starts, more).handle]
    loop.emit_while(test, body)


def _unroll(frame: Frame, node: ast.For, items: list[Any], run: Run) -> None:
    enclosing, frame.carried = frame.carried, None
    for item in items:
        run(frame, [functools.partial(assign, frame, node.target, item), *node.body])
        _resume(frame, Exit.CONTINUE)
    _resume(frame, Exit.BREAK)
    frame.carried = enclosing


def _resume(frame: Frame, exit: Exit) -> None:
    """Paths that took `exit` run again from here."""
    flow = frame.flow
    if exit in flow.exits:
        exits = flow.exits - {exit} | {Exit.NONE}
        code = None
        if len(exits) > 1 and flow.code is not None:
            code = select(flow.code == int(exit), int(Exit.NONE), flow.code)
        frame.flow = Flow(exits, code, flow.result)
