"""Decoded code: the form in which an instruction set hands a kernel to the engine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .lanes import Array, Lanes, LaneSpace

if TYPE_CHECKING:
    from .block import Block

Step = Callable[["Block", Lanes], None]


@dataclass(frozen=True, slots=True)
class Site:
    """Where an instruction stands in the assembly text and, if known, in the user's source."""

    text: str
    assembly_line: int
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        source = f" ({self.file}:{self.line})" if self.file else ""
        text = " ".join(self.text.split())
        if len(text) > 160:
            text = f"{text[:100]} ... {text[-50:]}"
        return f"line {self.assembly_line}{source}: {text}"


@dataclass(frozen=True, slots=True)
class Gate:
    """A condition that holds threads back before an instruction.

    `ready` gives the threads that may go on, and is asked again whenever `Cluster.events` has changed.
    `explain` says what the others wait for.
    """

    ready: Callable[[Block, Lanes], Lanes]
    explain: Callable[[Block, Lanes], str]


@dataclass(slots=True)
class Op:
    run: Step | None = None
    gate: Gate | None = None
    target: int | None = None  # a branch
    exits: bool = False
    guard: Callable[[list[Array]], Array] | None = None
    joins: bool = False  # threads on different paths can meet here
    site: Site = Site("", 0)


@dataclass
class Program:
    name: str
    language: str
    ops: list[Op]
    #: The register file at the start of any block. Constants live in registers too.
    registers: Callable[[LaneSpace], list[Array]]
    #: The registers whose first value depends on the block.
    block_values: list[tuple[int, Callable[[Block], Array]]]
    local_bytes: int = 0
    #: Per op, its `run` if it needs nothing from the scheduler.
    straight: list[Step | None] = field(init=False)

    def __post_init__(self) -> None:
        for pc, op in enumerate(self.ops):
            if op.target is not None:
                self.ops[op.target].joins = self.ops[pc + 1].joins = True
            if op.gate is not None:
                op.joins = True
        self.straight = [None if op.joins or op.guard else op.run for op in self.ops]

    def describe(self, pc: int) -> str:
        return f"{self.language} {self.ops[pc].site}"
