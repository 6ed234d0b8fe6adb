"""Values, blocks, kernels, and the base class from which every op gets its generic behaviour.

The IR is structured SSA: an op may hold blocks, a block ends by yielding values, and there are no jumps.
Values keep no use lists. A pass walks forwards and substitutes operands as it meets them.
"""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

from tilewright.errors import InternalError, Span
from tilewright.ir.types import DType, Element, Pointer, Shape, Type


class Effect(enum.IntFlag):
    PURE = 0
    READ = 1
    WRITE = 2
    ORDER = 4  # no memory access may move across it, and it is never removed


EVERYTHING = Effect.READ | Effect.WRITE | Effect.ORDER


class Value:
    """An op's result, or a block's argument, whose `op` is None. Only on a GPU do tiles come to have a layout."""

    __slots__ = ("layout", "name", "op", "type")

    def __init__(self, type: Type, op: Op | None = None, name: str = "", layout: Any = None) -> None:
        self.type, self.op, self.name, self.layout = type, op, name, layout

    __match_args__ = ("op",)

    def __repr__(self) -> str:
        return f"<{self.name or type(self.op).__name__}: {self.type}>"

    def twin(self, op: Op | None = None) -> Value:
        """A new value that is like this one."""
        return Value(self.type, op, self.name, self.layout)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def element(self) -> Element:
        return self.type.element

    @property
    def dtype(self) -> DType:
        """The element type of a value that holds numbers."""
        element = self.type.element
        if isinstance(element, Pointer):
            raise InternalError(f"expected numbers, found {self.type}")
        return element

    @property
    def pointee(self) -> DType:
        element = self.type.element
        if not isinstance(element, Pointer):
            raise InternalError(f"expected pointers, found {self.type}")
        return element.pointee


class Block:
    __slots__ = ("args", "ops", "yields")

    def __init__(self, args: Sequence[Value] = (), ops: Sequence[Op] = (), yields: Sequence[Value] = ()) -> None:
        self.args, self.ops, self.yields = list(args), list(ops), list(yields)

    def walk(self) -> Iterator[Op]:
        """Every op in here, at any depth, in program order; an op comes before those inside it."""
        for op in self.ops:
            yield op
            for name in op.block_fields:
                yield from getattr(op, name).walk()

    def take_ops(self) -> list[Op]:
        """Empties the block, for a pass that rebuilds it in one walk."""
        ops, self.ops = self.ops, []
        return ops

    def defined(self) -> list[Value]:
        """The arguments, and the results of the ops that are directly in here."""
        return [*self.args, *(result for op in self.ops for result in op.results)]

    def uses(self) -> list[Value]:
        """Each operand and each yielded value, at any depth, as often as it is used."""
        found = list(self.yields)
        for op in self.walk():
            found += op.operands
            for block in op.blocks:
                found += block.yields
        return found

    def clone(self, mapping: dict[Value, Value]) -> Block:
        """A deep copy that reads outside values through `mapping`, and adds its own values to it."""
        args = [arg.twin() for arg in self.args]
        mapping.update(zip(self.args, args, strict=True))
        ops = [op.clone(mapping) for op in self.ops]
        return Block(args, ops, [mapping.get(value, value) for value in self.yields])


T = TypeVar("T")
OpT = TypeVar("OpT", bound="Op")


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Op:
    """An operation. Subclasses declare fields: those that hold values are operands, the rest blocks and attributes."""

    results: tuple[Value, ...] = dataclasses.field(default=(), kw_only=True)
    span: Span | None = dataclasses.field(default=None, kw_only=True)
    scratch: Any = dataclasses.field(default=None, kw_only=True)  # on a GPU: see `gpu.ir.storage.Scratch`

    mnemonic: ClassVar[str]
    own_effects: ClassVar[Effect]
    operand_fields: ClassVar[tuple[str, ...]]
    block_fields: ClassVar[tuple[str, ...]]
    attribute_fields: ClassVar[tuple[str, ...]]

    def __repr__(self) -> str:
        return f"<{self.mnemonic} at {self.span}>"

    def result_types(self) -> Sequence[Type]:
        """Checks the operands, and gives the types of the results."""
        return ()

    def require(self, condition: object, problem: str) -> None:
        """Front ends check users' programs before they build ops, so a failure here is our own fault."""
        if not condition:
            raise InternalError(
                f"ill-formed {self.mnemonic}({', '.join(map(repr, self.operands))}): {problem}", self.span
            )

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def effects(self) -> Effect:
        """What this op does besides giving results, leaving out the ops inside it."""
        return self.own_effects

    @property
    def operands(self) -> list[Value]:
        found: list[Value] = []
        for name in self.operand_fields:
            held = getattr(self, name)
            if type(held) is Value:
                found.append(held)
            elif held:
                found += [value for value in held if value is not None]
        return found

    @property
    def blocks(self) -> Sequence[Block]:
        return [getattr(self, name) for name in self.block_fields] if self.block_fields else ()

    @property
    def attributes(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self.attribute_fields])

    def map_operands(self, replace: Callable[[Value], Value]) -> None:
        for name in self.operand_fields:
            held = getattr(self, name)
            if type(held) is Value:
                setattr(self, name, replace(held))
            elif held:
                setattr(self, name, tuple([None if value is None else replace(value) for value in held]))

    def substitute(self, mapping: dict[Value, Value]) -> None:
        if mapping:
            self.map_operands(lambda value: mapping.get(value, value))

    def clone(self: OpT, mapping: dict[Value, Value]) -> OpT:
        """A deep copy that reads its operands through `mapping`, and adds its results to it."""
        copy = object.__new__(type(self))
        for name in (*self.operand_fields, *self.attribute_fields, "span", "scratch"):
            setattr(copy, name, getattr(self, name))
        copy.substitute(mapping)
        for name in self.block_fields:
            setattr(copy, name, getattr(self, name).clone(mapping))
        copy.results = tuple([result.twin(copy) for result in self.results])
        mapping.update(zip(self.results, copy.results, strict=True))
        return copy


OPS: dict[str, type[Op]] = {}  # by mnemonic
ATTRIBUTES: dict[str, type] = {}
ATTRIBUTE_NAMES: dict[type, tuple[str, bool]] = {}  # and whether it is printed in place


class Field(NamedTuple):
    name: str
    annotation: str
    default: object


def fields_of(record: Any) -> list[Field]:
    """Those of an op, a dataclass or a named tuple that its text gives."""
    if not dataclasses.is_dataclass(record):
        defaults = [record._field_defaults.get(name, dataclasses.MISSING) for name in record._fields]
        return [Field(name, "", default) for name, default in zip(record._fields, defaults, strict=True)]
    fields = [Field(field.name, str(field.type), field.default) for field in dataclasses.fields(record)]
    if not issubclass(record, Op):  # type: ignore[arg-type]
        return fields
    _results, _span, scratch, *own = fields
    return [*own, scratch]


def attribute(name: str, is_inline: bool = False) -> Callable[[type[T]], type[T]]:
    """Lets ops hold a dataclass or a named tuple, and still be printed and parsed."""

    def declare(cls: type[T]) -> type[T]:
        ATTRIBUTES[name], ATTRIBUTE_NAMES[cls] = cls, (name, is_inline)
        return cls

    return declare


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
def op(mnemonic: str = "", effects: Effect = Effect.PURE) -> Callable[[type[OpT]], type[OpT]]:
    """Declares an op, or with no mnemonic a family of ops."""

    def declare(cls: type[OpT]) -> type[OpT]:
        cls = dataclasses.dataclass(slots=True, eq=False, repr=False)(cls)
        hints = {field.name: field.annotation for field in fields_of(cls)[:-1]}
        cls.mnemonic, cls.own_effects = mnemonic, effects
        cls.operand_fields = tuple(name for name, hint in hints.items() if re.search(r"\bValue\b", hint))
        cls.block_fields = tuple(name for name, hint in hints.items() if hint == "Block")
        cls.attribute_fields = tuple(name for name in hints if name not in cls.operand_fields + cls.block_fields)
        if mnemonic:
            OPS[mnemonic] = cls
        return cls

    return declare


@dataclasses.dataclass(frozen=True, slots=True)
class Facts:
    """What the launcher guarantees about one argument."""

    divisor: int = 1  # a power of two that divides the integer, or the address in bytes
    non_negative: bool = False
    disjoint: bool = False  # no byte reached through this pointer is reached through another while either is written


@attribute("limits", is_inline=True)
@dataclasses.dataclass(frozen=True, slots=True)
class Limits:
    """The launches that a kernel is compiled for. The launcher gives any other a variant without limits."""

    grid: tuple[int, int, int] = (2**31 - 1,) * 3  # the most programs along each axis
    arguments: tuple[tuple[int, int], ...] = ()  # positions in `Kernel.params`, each with its largest value

    def admit(self, grid: Sequence[int], arguments: Sequence[int]) -> bool:
        is_within = all(extent <= most for extent, most in zip(grid, self.grid, strict=True))
        return is_within and all(arguments[at] <= highest for at, highest in self.arguments)


@dataclasses.dataclass(frozen=True, slots=True)
class Remark:
    """A decision that the compiler took at a source line, or something faster that it declined, with the reason."""

    span: Span | None
    topic: str
    text: str
    declined: bool = False


@dataclasses.dataclass(slots=True, eq=False)
class Kernel:
    """One specialisation of a kernel, with calls inlined. The body takes the run-time arguments, all scalars."""

    name: str
    body: Block
    facts: list[Facts]
    span: Span | None = None
    remarks: list[Remark] = dataclasses.field(default_factory=list)
    limits: Limits = Limits()

    @property
    def params(self) -> list[Value]:
        return self.body.args

    def walk(self) -> Iterator[Op]:
        return self.body.walk()

    def blocks(self) -> list[Block]:
        return [self.body, *(block for op in self.walk() for block in op.blocks)]

    def clone(self) -> Kernel:
        return Kernel(self.name, self.body.clone({}), list(self.facts), self.span, list(self.remarks), self.limits)

    def remark(self, op: Op | None, topic: str, text: str, declined: bool = False) -> None:
        self.remarks.append(Remark(op.span if op else self.span, topic, text, declined))
