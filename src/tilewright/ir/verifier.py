"""Checks that a kernel is well typed and that every value is defined once, before its uses."""

from __future__ import annotations

from tilewright.errors import InternalError
from tilewright.ir.core import Block, Kernel, Value


def verify(kernel: Kernel) -> None:
    if len(kernel.facts) != len(kernel.params) or any(param.shape for param in kernel.params):
        raise InternalError(f"{kernel.name}: parameters are scalars, each with its facts")
    _verify_block(kernel.body, set(), set())


def _verify_block(block: Block, visible: set[Value], ever_defined: set[Value]) -> None:
    own: list[Value] = []

    def define(value: Value) -> None:
        if value in ever_defined:
            raise InternalError(f"{value} is defined twice")
        ever_defined.add(value)
        visible.add(value)
        own.append(value)

    for arg in block.args:
        define(arg)
    for op in block.ops:
        op.require(visible.issuperset(op.operands), "an operand is not defined here")
        for inner in op.blocks:
            _verify_block(inner, visible, ever_defined)
        op.require(list(op.result_types()) == [result.type for result in op.results], "its results have other types")
        for result in op.results:
            op.require(result.op is op, "a result belongs to another op")
            define(result)
    if not visible.issuperset(block.yields):
        raise InternalError(f"a block yields {block.yields}, not all of which are defined there")
    visible.difference_update(own)
