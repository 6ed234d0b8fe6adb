"""Hopper's warpgroup matrix instructions.

A warpgroup's queue is an agent (see engine/clocks.py) whose epochs are its commit groups. Operands in shared memory
stay in use, and accumulators stay unusable (see in_flight.py), until their group has been waited for.
"""

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, Lanes
from ..engine.program import Op
from ..errors import Fault
from .descriptors import K_BYTES, multiply, read_matrix
from .in_flight import Pipeline, Pipelines
from .instruction import Instruction, defines, uniform
from .mma import accumulator_matrix, accumulator_registers, left_matrix, register_type, stack, take_shape
from .types import B32, B64, PRED, Type
from .warp import WARPGROUP, WHOLE_WARPGROUP, require_whole_warpgroups

_SWIZZLES = (0, 128, 64, 32)  # by the top two bits of a descriptor
_ACCUMULATORS = {
    "f16": ("f16", "f32"),
    "bf16": ("f32",),
    "tf32": ("f32",),
    "e4m3": ("f16", "f32"),
    "e5m2": ("f16", "f32"),
    "s8": ("s32",),
    "u8": ("s32",),
}


def _queues(block: Block, lanes: Lanes) -> list[tuple[Lanes, Pipeline, int]]:
    """Each warpgroup's threads, registers in flight, and agent."""
    groups = require_whole_warpgroups(lanes)
    return [
        (
            lanes if len(groups) == 1 else lanes.where(block.space.thread_ids >> 7 == group),
            pipeline,
            block.cluster.clocks.agent(("wgmma", block.rank, group), f"a wgmma of warpgroup {group}{block.suffix}"),
        )
        for group, pipeline in zip(groups, block.unit(Pipelines).of(lanes), strict=True)
    ]


def _require_hopper(instruction: Instruction) -> None:
    instruction.ignore("sync", "aligned")
    if "sm_90a" not in instruction.symbols.module.target:
        raise Fault("illegal", f"wgmma needs the target sm_90a, not {instruction.symbols.module.target}")


@defines("wgmma.fence", "wgmma.commit_group", "wgmma.wait_group")
def _synchronise(instruction: Instruction) -> Op:
    _require_hopper(instruction)
    action = instruction.name.removeprefix("wgmma.")
    groups_left = instruction.immediate(instruction.operands[0]) if action == "wait_group" else 0

    def run(block: Block, lanes: Lanes) -> None:
        for group, pipeline, agent in _queues(block, lanes):
            if action == "fence":
                pipeline.fenced, pipeline.waited_since_fence = True, False
            elif action == "commit_group":
                pipeline.committed += 1
            else:
                pipeline.completed = max(pipeline.completed, pipeline.committed - groups_left)
                pipeline.waited_since_fence = True
                block.cluster.clocks.learn(block.warps(group), agent, pipeline.completed)

    return Op(run, WHOLE_WARPGROUP)


def _check_shape(shape: tuple[int, int, int], d_type: Type, a_type: Type, b_type: Type) -> None:
    m, n, k = shape
    step = 16 if not a_type.is_float and n > 32 else 8
    types_agree = a_type is b_type or (a_type.size == b_type.size == 1 and a_type.is_float == b_type.is_float)
    if not types_agree or d_type.name not in _ACCUMULATORS.get(a_type.name, ()):
        raise Fault("illegal", f"wgmma cannot multiply {a_type.name} by {b_type.name} into {d_type.name}")
    if m != 64 or k * a_type.size != K_BYTES or n % step or not 8 <= n <= 256:
        raise Fault("illegal", f"wgmma has no shape m{m}n{n}k{k} for {a_type.name}")


@defines("wgmma.mma_async")
def _multiply(instruction: Instruction) -> Op:
    _require_hopper(instruction)
    shape, saturates = take_shape(instruction), bool(instruction.take("satfinite"))
    d_type, a_type, b_type = (instruction.type() for _ in range(3))
    _check_shape(shape, d_type, a_type, b_type)
    operands, n = instruction.operands, shape[1]
    a_in_registers = isinstance(operands[1], tuple)
    instruction.expect(4 + 2 * a_type.is_float + (a_type.size == 2) * (2 - a_in_registers))
    options = [instruction.immediate(operand) for operand in operands[4:]]
    sign = options[0] * options[1] if options else 1
    a_transposed, b_transposed = ([False, False] + [bool(flag) for flag in options[2:]])[-2:]
    if abs(sign) != 1:
        raise Fault("illegal", "wgmma scales A and B only by 1 or -1")
    d = [
        instruction.destination(name, register_type(d_type))
        for name in instruction.vector(operands[0], n * d_type.size // 8)
    ]
    a = [
        instruction.source(name, B32 if a_in_registers else B64)
        for name in instruction.vector(operands[1], 4 if a_in_registers else 1)
    ]
    b, accumulates = instruction.source(operands[2], B64), instruction.reader(operands[3], PRED)
    instruction.is_asynchronous = True

    def product(block: Block, group: Lanes, stamp: int) -> Array:
        who = block.accessors(group)._replace(warps=block.warps(group), threads=None)

        def from_shared(slot: int, type: Type, rows: int, transposed: bool) -> Array:
            descriptor = uniform(block.registers[slot][group.index], group, "a matrix descriptor")
            return read_matrix(block, who, stamp, descriptor, _SWIZZLES[descriptor >> 62], type, rows, transposed)

        if a_in_registers:
            left = left_matrix(stack(block, a, group.index), a_type, 16).reshape(64, -1)
        else:
            left = from_shared(a[0], a_type, 64, a_transposed)
        return multiply(left * sign, from_shared(b, b_type, n, b_transposed)).reshape(WARPGROUP, 16, n)

    def run(block: Block, lanes: Lanes) -> None:
        products = []
        block.converge(lanes)
        for group, pipeline, agent in _queues(block, lanes):
            if not pipeline.fenced:
                message = "wgmma with no wgmma.fence since the kernel began or its accumulators were last used"
                raise Fault("missing-fence", message, group.first)
            pipeline.require_finished(block, a)
            products.append(product(block, group, block.stamp(agent, pipeline.committed + 1)))
            pipeline.marks.update(dict.fromkeys(d, (pipeline.committed + 1, block.pc)))
        total, keeps = np.concatenate(products), accumulates(block.registers)[lanes.index]
        if keeps.any():
            old = accumulator_matrix(stack(block, d, lanes.index), d_type, 16)
            total += old if keeps.all() else np.where(keeps[::32, None, None], old, 0)
        block.scatter_all(d, accumulator_registers(total, d_type, saturates), lanes)

    return Op(run, WHOLE_WARPGROUP)
