"""Turns a kernel's statements into the engine's ops, once. Calls are expanded in place."""

from dataclasses import dataclass

from ..engine.clocks import MOST_INSTRUCTIONS
from ..engine.program import Op, Program, Site
from ..errors import Fault, SimulationError
from . import (  # noqa: F401  (each adds its instructions to DEFINITIONS)
    atomics,
    barriers,
    bits,
    comparisons,
    convert,
    copies,
    floating,
    integer,
    mbarrier,
    memory,
    mma,
    register_pool,
    tcgen05,
    tensor_memory,
    tma,
    warp,
    wgmma,
)
from .in_flight import guard_registers
from .instruction import DEFINITIONS, Definition, Instruction
from .parser import Function, Module, Scope, Statement
from .symbols import Frame, Symbols
from .system import system_call
from .types import B32, PRED, TYPES

_CONTROL = ("bra", "brx", "call", "ret", "exit")
_LONGEST_NAME = 5  # words, as in cp.reduce.async.bulk.tensor


@dataclass
class Kernel:
    module: Module
    entry: Function
    symbols: Symbols
    program: Program


def _find_definition(opcode: str, architecture: int) -> tuple[str, list[str], Definition]:
    words = opcode.split(".")
    last_type = next((TYPES[word] for word in reversed(words) if word in TYPES), None)
    for length in range(min(len(words), _LONGEST_NAME), 0, -1):
        name = ".".join(words[:length])
        for definition, since, floats in DEFINITIONS.get(name, ()):
            if floats is None or (last_type and last_type.is_float == floats):
                if architecture < since:
                    raise Fault("illegal", f"{name} needs sm_{since} or later, but the target is sm_{architecture}")
                return name, words[length:], definition
    raise Fault("unsupported", f"the instruction {opcode} is not simulated")


class _Decoder:
    def __init__(self, module: Module, entry: Function) -> None:
        self.module, self.architecture = module, module.architecture
        self.symbols = Symbols(module, entry)
        self.ops: list[Op] = []
        self.decoded: list[tuple[Instruction, Op]] = []
        self.branches: list[tuple[Op, Frame, int]] = []  # to the statement with this index
        self.definitions: dict[str, tuple[str, list[str], Definition]] = {}

    def expand(self, frame: Frame) -> None:
        for statement in frame.function.statements:
            frame.addresses.append(len(self.ops))
            file, line = statement.source or (0, None)
            site = Site(statement.text, statement.line, self.module.files.get(file), line)
            try:
                self._statement(statement, frame, site)
            except Fault as fault:
                raise SimulationError(fault.kind, f"{fault.message}\n  at PTX {site}", site.file, site.line) from None
            except (ValueError, IndexError) as error:  # a malformed literal, or too few operands
                message = f"cannot read the operands ({error})\n  at PTX {site}"
                raise SimulationError("syntax", message, site.file, site.line) from None
        frame.addresses.append(len(self.ops))

    def _statement(self, statement: Statement, frame: Frame, site: Site) -> None:
        name, *modifiers = statement.opcode.split(".")
        if name in _CONTROL:
            instruction = Instruction(name, modifiers, statement, self.symbols, frame)
            instruction.ignore("uni", "idx")
            if name == "call":
                return self._call(instruction, statement, site)
            ops = self._transfer(instruction)
        else:
            if statement.opcode not in self.definitions:
                self.definitions[statement.opcode] = _find_definition(statement.opcode, self.architecture)
            name, modifiers, definition = self.definitions[statement.opcode]
            instruction = Instruction(name, modifiers.copy(), statement, self.symbols, frame)
            made = definition(instruction)
            ops = made if isinstance(made, list) else [made if isinstance(made, Op) else Op(made)]
        if instruction.modifiers:
            raise Fault("unsupported", f"the modifier .{instruction.modifiers[0]} of {name} is not simulated")
        for op in ops:
            op.site = site
            if statement.guard:
                if op.guard:
                    raise Fault("unsupported", f"a guard on {name} is not simulated")
                op.guard = instruction.reader(statement.guard, PRED)
        self.decoded.append((instruction, ops[0]))
        self.ops += ops
        if len(self.ops) >= MOST_INSTRUCTIONS:
            raise Fault("unsupported", f"the kernel has more than {MOST_INSTRUCTIONS} instructions")
        return None

    def _transfer(self, instruction: Instruction) -> list[Op]:
        frame = instruction.frame
        if instruction.name == "bra":
            return [self._branch(instruction.vector(instruction.operands[0], 1)[0], instruction.scope, frame)]
        if instruction.name == "brx":
            index, table = instruction.reader(instruction.operands[0], B32), str(instruction.operands[1])
            labels = self._scope_of(table, instruction.scope).branch_tables.get(table, [])
            ops = [self._branch(label, instruction.scope, frame) for label in labels]
            for case, op in enumerate(ops):
                op.guard = lambda registers, case=case: index(registers) == case  # type: ignore[misc]
            return ops
        if instruction.name == "exit" or frame.caller is None:
            return [Op(exits=True)]
        self.branches.append((Op(), frame, len(frame.function.statements)))
        return [self.branches[-1][0]]

    def _scope_of(self, label: str, scope: Scope | None) -> Scope:
        while scope and label not in scope.labels:
            scope = scope.parent
        if scope is None:
            raise Fault("syntax", f"the label {label} is not defined")
        return scope

    def _branch(self, label: str, scope: Scope, frame: Frame) -> Op:
        self.branches.append((Op(), frame, self._scope_of(label, scope).labels[label]))
        return self.branches[-1][0]

    def _call(self, instruction: Instruction, statement: Statement, site: Site) -> None:
        operands, frame = list(instruction.operands), instruction.frame
        results = instruction.vector(operands.pop(0)) if isinstance(operands[0], tuple) else ()
        name, arguments = str(operands[0]), instruction.vector(operands[1]) if len(operands) > 1 else ()
        offsets = []
        for argument in (*arguments, *results):
            variable = instruction.variable(argument)
            if variable is None:
                raise Fault("unsupported", f"the argument {argument} must be a .param variable")
            offsets.append(self.symbols.address(variable, frame))
        skip = Op(site=site)
        if statement.guard:
            guard = instruction.reader(statement.guard, PRED)
            skip.guard = lambda registers: ~guard(registers)
            self.ops.append(skip)
        if name in self.module.functions:
            callee, caller = self.module.functions[name], frame
            while caller.function is not callee and caller.caller:
                caller = caller.caller
            if caller.function is callee:
                raise Fault("unsupported", f"the recursive call of {name} is not simulated")
            formals = [variable.name for variable in (*callee.parameters, *callee.results)]
            self.expand(Frame(callee, frame, dict(zip(formals, offsets, strict=True))))
        else:
            self.ops.append(Op(system_call(name, offsets), site=site))
        skip.target = len(self.ops)


def decode(module: Module, name: str) -> Kernel:
    entry = module.functions.get(name)
    if entry is None or not entry.is_entry:
        kernels = ", ".join(function.name for function in module.functions.values() if function.is_entry)
        raise SimulationError("launch", f"the PTX has no kernel named {name}; it has: {kernels or 'none'}")
    decoder = _Decoder(module, entry)
    decoder.expand(Frame(entry))
    ops, symbols = decoder.ops, decoder.symbols
    ops.append(Op(exits=True, site=ops[-1].site if ops else Site("", 0)))
    for op, frame, statement in decoder.branches:
        op.target = frame.addresses[statement]
    guard_registers(decoder.decoded)
    program = Program(name, "PTX", ops, symbols.first_registers, symbols.block_values, symbols.local_bytes)
    return Kernel(module, entry, symbols, program)
