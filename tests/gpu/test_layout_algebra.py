"""The algebra of layouts, against brute force on small tiles."""

import itertools
import random

import pytest

from tilewright.gpu.layout.algebra import Layout, axes_of, bits_in, blocked, combinations
from tilewright.gpu.layout.reductions import plan_reduction
from tilewright.gpu.layout.shared import plan_conversion, swizzled

SHAPES = [(1,), (7,), (96,), (4096,), (16, 8), (6, 10), (64, 64), (128, 32), (3, 16, 20)]


def random_layout(shape, seed, warp_bits=2):
    chosen = bits_in(axes_of(shape).size - 1) + [0] * max(5 + warp_bits - axes_of(shape).size.bit_length() + 1, 0)
    random.Random(seed).shuffle(chosen)
    return Layout(shape, tuple(chosen[:5]), tuple(chosen[5 : 5 + warp_bits]))


def owned(layout):
    """The real elements that each owning thread holds."""
    threads = [part for number, part in enumerate(combinations(layout.threads)) if not number & layout.copies]
    indices = (part + register for part in threads for register in layout.registers)
    return sorted(tuple(layout.axes.coordinates(index)) for index in indices if layout.axes.is_live(index))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_element_has_one_owner(shape):
    layouts = [blocked(shape, 32, warps, axis, run) for warps in (1, 8) for axis in (0, -1) for run in (1, 8)]
    layouts += [random_layout(shape, seed) for seed in range(3)]
    for layout in layouts + [each.without_lane_copies() for each in layouts]:
        assert owned(layout) == list(itertools.product(*map(range, shape))), layout


@pytest.mark.parametrize("shape", SHAPES[4:], ids=str)
def test_a_reduction_leaves_every_result_with_one_owner(shape):
    for axis, seed in itertools.product(range(len(shape)), range(6)):
        result = plan_reduction(random_layout(shape, seed), axis).result
        assert owned(result) == list(itertools.product(*map(range, shape[:axis] + shape[axis + 1 :])))


def test_panels_have_the_swizzle_of_the_ptx_manual():
    layout = swizzled((64, 128), 2, 1)
    for row, column in itertools.product(range(64), range(128)):
        panel, byte = divmod(2 * column, 128)
        assert (
            layout.offset(row * 128 + column) == panel * 64 * 128 + row * 128 + 16 * (byte // 16 ^ row % 8) + byte % 16
        )


def worst_conflict(layout, shared, width):
    """The most different words that lanes which are served together ask of one bank."""
    offsets = [shared.offset(part) for part in combinations(layout.lanes)]
    together = 128 // max(width, 4)
    groups = [{offset // 4 for offset in offsets[at : at + together]} for at in range(0, 32, together)]
    return max(sum(word % 32 == bank for word in words) for words in groups for bank in range(32))


def access_width(layout, shared):
    held, width = {shared.offset(bit) for bit in bits_in(layout.register_mask)}, shared.unit
    while width < 16 and width in held:
        width *= 2
    return width


@pytest.mark.parametrize("unit", [1, 2, 4, 8])
def test_an_exchange_keeps_elements_apart_and_banks_too(unit):
    for seed in range(40):
        source, target = random_layout((64, 64), seed), random_layout((64, 64), seed + 100)
        exchange = plan_conversion(source, target, unit, room=4096)
        one_round = [index for index in range(4096) if not index & sum(exchange.rounds)]
        assert len({exchange.shared.offset(index) for index in one_round}) == len(one_round)
        assert exchange.shared.size == len(one_round) * unit
        common = min(unit << (source.register_mask & target.register_mask).bit_count(), 16)
        widths = [access_width(layout, exchange.shared) for layout in (source, target)]
        assert min(widths) >= common or sorted(widths) == [4, 16]  # the rows of ldmatrix and stmatrix
        if min(widths) >= 4:
            assert [worst_conflict(x, exchange.shared, n) for x, n in zip((source, target), widths, strict=True)] == [
                1,
                1,
            ]
