"""Turns a module's statements into the engine's operations, and sets up the registers that a wave starts with."""

import functools
import re
from collections.abc import Callable

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Array, Lanes
from ..engine.program import Op, Program
from ..errors import Fault, SimulationError
from . import crossing, matrix, memory, scalar, vector, waits  # noqa: F401  (they add their decoders)
from .instruction import DECODERS, Decoder, Instruction
from .machine import BANKS, EXEC, FIRST_SCALAR, SCC, SLOTS, VCC, Machine
from .parser import Module

ARGUMENTS = "the kernel's arguments"  # among the launch's constants

# These govern timing, caches and the release of registers.
_WITHOUT_EFFECT = re.compile(
    r"[sv]_nop|s_(clause|delay_alu|setprio|sleep|set_inst_prefetch_distance|code_end|wait_alu|waitcnt_depctr)"
    r"|buffer_(gl[01]_inv|inv|invl2|wbl2|wbinvl1|wbinvl1_vol)|s_dcache_(inv|wb)"
)
# In the order of their registers: "Initial Kernel Execution State" in LLVM's AMDGPU guide.
_USER_REGISTERS = {
    "private_segment_buffer": 4,
    "dispatch_ptr": 2,
    "queue_ptr": 2,
    "kernarg_segment_ptr": 2,
    "dispatch_id": 2,
    "flat_scratch_init": 2,
}
_JUNK = 0xFFFFFFFF


@functools.cache
def _decoder_for(name: str) -> Decoder | None:
    return next((decoder for pattern, decoder in DECODERS if pattern.fullmatch(name)), None)


def _guard(instruction: Instruction) -> Callable[[list[Array]], Array] | None:
    if instruction.name == "s_branch":
        return None
    condition = re.fullmatch(r"s_cbranch_(scc|vcc|exec)(0|1|z|nz)", instruction.name)
    if not condition:
        raise instruction.unsupported()
    low = {"scc": SCC, "vcc": VCC, "exec": EXEC}[condition[1]]
    high, wanted = low + (low != SCC and instruction.machine.lanes == 64), condition[2] in ("1", "nz")
    return lambda registers: (registers[low] | registers[high] != 0) == wanted


def _trap(block: Block, lanes: Lanes) -> None:
    raise Fault("assertion", "the kernel trapped")


def _past_the_end(block: Block, lanes: Lanes) -> None:
    raise Fault("illegal", "the wave ran past the end of the kernel")


def _decode(instruction: Instruction, labels: dict[str, int]) -> list[Op]:
    name = instruction.name
    if _WITHOUT_EFFECT.fullmatch(name) or instruction.operands == ["sendmsg(MSG_DEALLOC_VGPRS)"]:
        return []
    if name.startswith(("s_branch", "s_cbranch")):
        return [Op(target=labels[instruction.operands[0]], guard=_guard(instruction))]
    signal, wait = Op(waits.signal_barrier), Op(waits.leave_barrier, waits.BARRIER)
    control = {"s_barrier": [signal, wait], "s_barrier_signal": [signal], "s_barrier_wait": [wait]}
    control |= {"s_endpgm": [Op(exits=True)], "s_trap": [Op(_trap)]}
    if name in control:
        return control[name]
    decoder = _decoder_for(name)
    if decoder is None:
        raise instruction.unsupported()
    step = decoder(instruction)
    if instruction.modifiers:
        raise instruction.unsupported(f"the modifier {next(iter(instruction.modifiers))} of {name}")
    return [Op(waits.checked(instruction, step) if instruction.touched else step)]


def decode(module: Module, machine: Machine) -> Program:
    ops: list[Op] = []
    starts = []
    for text, site in module.statements:
        starts.append(len(ops))
        try:
            decoded = _decode(Instruction(text, machine), module.labels)
        except Fault as fault:
            raise SimulationError(fault.kind, f"{fault.message}\n  at AMDGPU {site}", site.file, site.line) from None
        except (LookupError, ValueError, StopIteration):
            message = f"this form of the instruction is not simulated\n  at AMDGPU {site}"
            raise SimulationError("unsupported", message, site.file, site.line) from None
        for op in decoded:
            op.site = site
        ops += decoded
    starts.append(len(ops))
    ops.append(Op(_past_the_end, site=module.statements[-1][1]))
    for op in ops:
        op.target = None if op.target is None else starts[op.target]

    registers = [np.full(machine.space.width, _JUNK, np.uint32)] * SLOTS
    registers[BANKS["v"][0]] = machine.space.thread_ids.astype(np.uint32)
    registers[EXEC : EXEC + 2] = [*machine.pack(machine.space.all.mask), np.zeros_like(registers[0])][:2]
    registers[SCC] = np.ones_like(registers[0])
    values = [(slot, functools.partial(_everywhere, value)) for slot, value in _inputs(module).items()]
    frame = module.descriptor.get("private_segment_fixed_size", 0)
    return Program(module.name, "AMDGPU", ops, lambda space: registers.copy(), list(values), frame)


def _everywhere(value: Callable[[Block], int], block: Block) -> Array:
    return np.full(block.space.width, value(block), np.uint32)


def _inputs(module: Module) -> dict[int, Callable[[Block], int]]:
    """The scalar registers that the kernel's descriptor asks for."""

    def address_word(at: int, block: Block) -> int:
        return int(block.launch.constants[ARGUMENTS].ctypes.data >> 32 * at & _JUNK)

    def argument_word(at: int, block: Block) -> int:
        return int(block.launch.constants[ARGUMENTS].view(np.uint32)[at])

    def block_id(axis: int, block: Block) -> int:
        return block.index[axis]

    inputs: dict[int, Callable[[Block], int]] = {}
    asked, slot = module.descriptor, FIRST_SCALAR
    for name, count in _USER_REGISTERS.items():
        if asked.get(f"user_sgpr_{name}"):
            if name == "private_segment_buffer":
                inputs[slot + 3] = lambda block: memory.PRIVATE_BUFFER
            elif name == "kernarg_segment_ptr":
                inputs |= {slot + at: functools.partial(address_word, at) for at in range(2)}
            slot += count
    for at in range(asked.get("user_sgpr_kernarg_preload_length", 0)):
        inputs[slot + at] = functools.partial(argument_word, asked["user_sgpr_kernarg_preload_offset"] + at)
    if module.processor == "gfx1201":
        first = BANKS["ttmp"][0]
        inputs[first + 9] = functools.partial(block_id, 0)
        inputs[first + 7] = lambda block: block.index[2] << 16 | block.index[1]
        return inputs
    axes = [axis for axis in range(3) if asked.get(f"system_sgpr_workgroup_id_{'xyz'[axis]}")]
    first = FIRST_SCALAR + asked["user_sgpr_count"]
    return inputs | {first + at: functools.partial(block_id, axis) for at, axis in enumerate(axes)}
