"""Tells the native launcher how to make each of a kernel's parameters from the numbers and addresses in a call."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from tilewright import ir
from tilewright.runtime.arrays import HOST, Array, Place
from tilewright.runtime.devices.protocol import NativeCall, Number, argument_bytes
from tilewright.runtime.native import keys, program

if TYPE_CHECKING:
    from tilewright.runtime.native.launcher import Seen


class Source(NamedTuple):
    """The order is that of `program.SOURCE_*`. The range is of the item as a signed word."""

    steps: int = 0
    item: int = 0
    lowest: int = ir.i64.lowest
    highest: int = ir.i64.highest
    operand: int = 0


def find(seen: Seen, native_call: NativeCall) -> list[Source] | None:
    """None if a parameter needs something that only Python can do."""
    call, first_item, items = seen.call, {}, 0
    for name in filter(None, seen.written.names):
        first_item[name] = items
        items += call.counts.get(name, 0)
    limits = dict(seen.kernel.binary.limits.arguments)
    sources: list[Source] = []
    params = *seen.kernel.interface.params, *native_call.added
    for at, (leaf, element, value) in enumerate(zip(call.leaves, params, call.values, strict=True)):
        is_fixed = leaf.argument not in first_item or leaf.given is type(None)
        if leaf.given is Array:
            source = None if is_fixed else _address(call.arrays[leaf.name], seen.device.place, native_call)
        else:
            source = _literal(element, value) if is_fixed else _number(leaf.given, element, value)
        if source is None:
            return None
        item = 0 if is_fixed else first_item[leaf.argument] + leaf.ordinal
        sources.append(source._replace(item=item, highest=min(source.highest, limits.get(at, source.highest))))
    return sources if len(sources) <= keys.MOST_ITEMS else None


def _literal(element: ir.Element, value: Number) -> Source:
    bits = int.from_bytes(argument_bytes(element, value), "little") if element.is_float else int(value)
    return Source(program.IS_LITERAL, operand=bits)


def _address(array: Array, place: Place, native_call: NativeCall) -> Source | None:
    if array.place in (place, None) or array.low == array.high:
        return Source()
    # The key cannot tell pinned memory from pageable, on which the GPU would fault.
    can_check = array.place == HOST and native_call.pointer_query
    return Source(program.CHECK_PINNED, operand=native_call.pointer_query) if can_check else None


def _number(given: type, element: ir.Element, value: Number) -> Source | None:
    assert isinstance(element, ir.DType)
    if not element.is_float:
        return _integer(given, element)
    if given is not float and value >= 2**63:
        return None  # its word would pass for a negative number
    widening = 0 if given is float else program.MAKE_DOUBLE
    rounding = {64: 0, 32: program.ROUND_TO_32_BITS, 16: program.ROUND_TO_16_BITS}.get(element.bits)
    return None if rounding is None else Source(widening | rounding, operand=element.mantissa_bits)


def _integer(given: type, element: ir.DType) -> Source | None:
    if given is bool or element.bits == 64:  # the key tells signed words from unsigned ones
        return Source()
    if element is ir.i1:
        return None
    if element.lowest == 0:
        return Source(program.KEEP_LOW_BITS, operand=element.highest)
    return Source(lowest=element.lowest, highest=element.highest)
