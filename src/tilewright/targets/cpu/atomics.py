"""Atomic updates, which processors have only for one element at a time."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.llvm.emitter import Reg
from tilewright.targets.cpu.arithmetic import CpuArithmetic
from tilewright.targets.cpu.buffers import Buffer
from tilewright.targets.cpu.indices import Place
from tilewright.targets.cpu.nests import Sink, State
from tilewright.targets.cpu.tiles import Cursor, Tiles

_ORDERS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}


def compare_and_swap(arithmetic: CpuArithmetic, pointer: Reg, expected: Reg, new: Reg, order: str) -> Reg:
    """On integers. Gives the old value."""
    out, on_failure = arithmetic.out, "acquire" if order in ("acquire", "acq_rel") else "monotonic"
    pair = out.effect(f"{{{new.type}, i1}}", f"cmpxchg {pointer}, {expected}, {new} {order} {on_failure}")
    return out.pure(new.type, f"extractvalue {pair}, 0")


def _update(arithmetic: CpuArithmetic, op: ir.Atomic | ir.AtomicCas, pointer: Reg, data: Sequence[Reg]) -> Reg:
    out, dtype, order, value = arithmetic.out, op.value.dtype, _ORDERS[op.order], data[-1]
    if isinstance(op, ir.AtomicCas):
        expected, new = (out.bitcast(x, f"i{dtype.bits}") for x in data)
        return out.bitcast(compare_and_swap(arithmetic, pointer, expected, new, order), value.type)
    if dtype.is_float and dtype not in arithmetic.native_floats:

        def attempt(state: list[Reg]) -> tuple[Reg, list[Reg]]:
            seen = compare_and_swap(
                arithmetic, pointer, state[0], arithmetic.binary("add", dtype, state[0], value), order
            )
            return out.icmp("ne", seen, state[0]), [seen]

        guess = out.effect(value.type, f"load atomic {value.type}, {pointer} monotonic, align 2")
        return out.repeat(out.const("i1", 1), [guess], attempt)[0]
    prefix = (
        "f" if dtype.is_float and op.fn == "add" else "u" if op.fn in ("min", "max") and not dtype.is_signed else ""
    )
    return out.effect(value.type, f"atomicrmw {prefix}{op.fn} {pointer}, {value} {order}")


def atomic(tiles: Tiles, op: ir.Atomic | ir.AtomicCas, place: Place, cursor: Cursor) -> Reg:
    out = tiles.out
    pointer = out.as_pointer(tiles.read(op.pointer, place, cursor))
    data = [tiles.read(x, place, cursor) for x in ([op.expected] if isinstance(op, ir.AtomicCas) else []) + [op.value]]
    live = tiles.read(op.mask, place, cursor) if op.mask else out.const("i1", 1)
    zero = tiles.arithmetic.constant(0, op.value.dtype)
    return out.branch(live, lambda: [_update(tiles.arithmetic, op, pointer, data)], lambda: [zero])[0]


class Update(Sink):
    def __init__(self, tiles: Tiles, op: ir.Atomic | ir.AtomicCas, buffer: Buffer | None) -> None:
        self.tiles, self.op, self.buffer = tiles, op, buffer

    def step(self, place: Place, cursor: Cursor, state: State) -> State:
        old = atomic(self.tiles, self.op, place, cursor)
        if self.buffer:
            self.tiles.put(self.buffer, place, old)
        return state
