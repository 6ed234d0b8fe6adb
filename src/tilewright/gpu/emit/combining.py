"""Reductions, scans and histograms. An axis is a set of index bits, each in registers, lanes or warps."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ir
from tilewright.analysis.identities import identity_of
from tilewright.gpu.emit.shared import Place, in_order, read_shared, write_shared
from tilewright.gpu.emit.threads import Threads, lowers
from tilewright.gpu.emit.words import from_words, to_words, word_types
from tilewright.gpu.layout.algebra import Layout, bits_in, blocked
from tilewright.gpu.layout.rearranging import without_axis
from tilewright.gpu.layout.reductions import plan_reduction
from tilewright.gpu.layout.shared import plan_conversion
from tilewright.gpu.memory.scratch import combined_elements, side_by_side
from tilewright.llvm.emitter import Reg, bits_of

CHAINED_BITS = 3  # runs of eight are summed in turn, not as a tree, so that each addition can fuse with a product

Item = tuple[Reg, ...]  # one element of each input
Items = dict[int, Item]  # by register


class _Combiner:
    def __init__(self, t: Threads, op: ir.Combining) -> None:
        self.t, self.op, self.layout = t, op, t.layout(op)
        self.neutral = identity_of(op)
        self.elements = combined_elements(op)
        self.has_flag = len(self.elements) > len(op.inputs)

    def items(self) -> Items:
        t, op, items = self.t, self.op, {}
        for register in self.layout.registers:
            item, real = tuple(t.tiles[x][register] for x in op.inputs), t.is_real(self.layout, register, [op.axis])
            if self.has_flag:
                item = (*item, real)
            elif self.neutral is not None and real.number is None:
                item = (t.out.select(real, item[0], t.arithmetic.constant(self.neutral, op.inputs[0].dtype)),)
            items[register] = item
        return items

    def combine(self, left: Item, right: Item) -> Item:
        t, count = self.t, len(self.op.inputs)
        both = tuple(tile[0] for tile in t.run(self.op.combine, [{0: reg} for reg in left[:count] + right[:count]]))
        if not self.has_flag:
            return both
        chosen = self.choose(right[-1], self.choose(left[-1], both, right[:count]), left[:count])
        return (*chosen, left[-1] | right[-1])

    def choose(self, condition: Reg, if_true: Item, if_false: Item) -> Item:
        return tuple(self.t.out.select(condition, a, b) for a, b in zip(if_true, if_false, strict=True))

    def in_order(self, is_later: Reg, own: Item, other: Item) -> Item:
        """Both threads of a pair combine the same way round, so that they get the same bits."""
        if self.neutral is not None:
            return self.combine(own, other)
        return self.combine(self.choose(is_later, other, own), self.choose(is_later, own, other))

    def has_bit(self, position: int) -> Reg:
        return self.t.out.icmp("ne", self.t.thread & 1 << position, 0)

    def shuffle(self, item: Item, position: int) -> Item:
        out, moved = self.t.out, []
        for reg in item:
            words = to_words(out, [reg])
            words = [out.resize(self.t.gpu.shuffle(out.resize(w, 32), 1 << position), bits_of(w.type)) for w in words]
            moved.append(from_words(out, words, reg.type)[0])
        return tuple(moved)

    def within_warps(self, items: Items, layout: Layout, axis: int, given_away: Sequence[int] = ()) -> Items:
        along = layout.axes.masks[axis]
        chained = sum(bits_in(layout.register_mask & along)[:CHAINED_BITS]) if self.op.simple_fn == "add" else 0
        chains: Items = {}
        for register, item in items.items():
            head = register & ~chained
            chains[head] = self.combine(chains[head], item) if head in chains else item
        items = chains
        for bit in bits_in(layout.register_mask & along & ~chained):
            lows = ((register, item) for register, item in items.items() if not register & bit)
            items = {r: self.combine(item, items[r | bit]) if r | bit in items else item for r, item in lows}
        if all(basis & along for basis in layout.lanes) and not any(given_away) and (whole := self.at_once(items)):
            return whole
        for position, basis in enumerate(layout.lanes):
            if not basis & along:
                continue
            later, bit = self.has_bit(position), given_away[position] if given_away else 0
            pairs = {r: (item, items.get(r | bit, item)) for r, item in items.items() if not r & bit}
            items = {
                r: self.in_order(
                    later, self.choose(later, high, low), self.shuffle(self.choose(later, low, high), position)
                )
                for r, (low, high) in pairs.items()
            }
        return items

    def at_once(self, items: Items) -> Items:
        """Each combined over all the lanes of its warp. Empty unless the target has an instruction for that."""
        if self.neutral is None:
            return {}
        fn, element = self.op.simple_fn or "", self.elements[0]
        found = {register: self.t.gpu.reduce_warp(fn, element, item[0]) for register, item in items.items()}
        return {register: (reg,) for register, reg in found.items() if reg is not None}

    def places(self, count: int) -> list[tuple[Reg, ir.Element]]:
        start = self.t.address(self.op.scratch.buffer)
        return [
            (start + at, element)
            for at, element in zip(side_by_side(count, self.elements), self.elements, strict=False)
        ]

    def from_warp(self, items: Items, position: int) -> Items:
        """The items of the thread in the warp whose number differs in one bit."""
        t, found = self.t, {}
        places = self.places(len(items) * t.count)
        for at, item in enumerate(items.values()):
            for reg, (start, element) in zip(item, places, strict=True):
                t.gpu.store_shared(
                    start + t.thread * element.size, at * t.count * element.size, t.true, to_words(t.out, [reg])
                )
        t.barrier()
        for at, (register, item) in enumerate(items.items()):
            regs = []
            for reg, (start, element) in zip(item, places, strict=True):
                address = start + (t.thread ^ 1 << position) * element.size
                words = t.gpu.load_shared(address, at * t.count * element.size, word_types(element.size))
                regs += from_words(t.out, words, reg.type)
            found[register] = tuple(regs)
        return found

    def define(self, items: Items) -> None:
        for at, result in enumerate(self.op.results):
            self.t.tiles[result] = {register: item[at] for register, item in items.items()}


@lowers(ir.Reduce)
def _reduce(t: Threads, op: ir.Reduce) -> None:
    combiner, layout = _Combiner(t, op), t.layout(op)
    (result, given_away, written, read), drop = plan_reduction(layout, op.axis), without_axis(layout.shape, op.axis)
    items = {drop(r): item for r, item in combiner.within_warps(combiner.items(), layout, op.axis, given_away).items()}
    if written and read:
        parts, size = written.shape[1], written.axes.size
        places = [
            Place(start, plan_conversion(written, read, element.size, size * element.size).shared)
            for start, element in combiner.places(size)
        ]
        for at, place in enumerate(places):
            tile = {register * parts: item[at] for register, item in items.items()}
            write_shared(t, place, written, tile, list(tile))
        t.barrier()
        real = set(result.registers)
        wanted = [register for register in read.registers if register // parts in real]
        tiles = [read_shared(t, place, read, reg.type, wanted) for place, reg in zip(places, items[0], strict=True)]
        items = combiner.within_warps(
            {register: tuple(tile[register] for tile in tiles) for register in wanted}, read, 1
        )
        items = {register // parts: item for register, item in items.items()}
    combiner.define(items)


@lowers(ir.Scan)
def _scan(t: Threads, op: ir.Scan) -> None:
    """Doubles the length of the finished pieces with each bit: the later half takes in the earlier half's total."""
    combiner = _Combiner(t, op)
    layout, sums = combiner.layout, combiner.items()
    totals, done, crossed_warps = dict(sums), 0, False
    for bit in layout.axes.bits(op.axis):
        if bit & layout.register_mask:
            earlier = bit if op.reverse else 0
            for register, item in sums.items():
                if register & bit != earlier and (before := totals.get(register & ~done ^ bit)):
                    sums[register] = combiner.combine(before, item)
            pairs = [
                (r, [totals[x] for x in (r | earlier, r | earlier ^ bit) if x in totals]) for r in totals if not r & bit
            ]
            totals, done = {r: combiner.combine(*pair) if len(pair) == 2 else pair[0] for r, pair in pairs}, done | bit
            continue
        position = layout.threads.index(bit)
        later = ~combiner.has_bit(position) if op.reverse else combiner.has_bit(position)
        if position < len(layout.lanes):
            others = {register: combiner.shuffle(item, position) for register, item in totals.items()}
        else:
            if crossed_warps:
                t.barrier()
            others, crossed_warps = combiner.from_warp(totals, position), True
        sums = {r: combiner.choose(later, combiner.combine(others[r & ~done], item), item) for r, item in sums.items()}
        totals = {register: combiner.in_order(later, item, others[register]) for register, item in totals.items()}
    combiner.define(sums)


@lowers(ir.Histogram)
def _histogram(t: Threads, op: ir.Histogram) -> None:
    layout, start = t.layout(op.x), t.address(op.scratch.buffer)
    spread = blocked(op.result.shape, t.gpu.target.lanes, t.role.warps)
    write_shared(t, in_order(start, spread, 4), spread, dict.fromkeys(spread.registers, t.out.i32(0)))
    t.barrier()
    for register in layout.registers:
        value = t.tiles[op.x][register]
        counted = t.out.icmp("ult", value, op.bins) & t.is_real(layout, register) & t.owns(layout)
        t.gpu.count_in_shared(start + value * 4, counted)
    t.barrier()
    t.tiles[op.result] = read_shared(t, in_order(start, spread, 4), t.layout(op.result), "i32")
