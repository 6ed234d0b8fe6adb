"""The notation in which the pool is written: functions over records that several threads share."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator

from tilewright.llvm.emitter import Reg
from tilewright.targets.cpu.machine import CACHE_LINE
from tilewright.targets.cpu.vectors import VectorEmitter


class Routine(VectorEmitter):
    """Records are arrays of i64, named by the fields of a ctypes structure. Every access to one is atomic."""

    def __init__(self, pause: str) -> None:
        super().__init__()
        self._pause = pause
        self.settings = self.symbol("settings")

    def symbol(self, name: str) -> Reg:
        return Reg(self, "ptr", f"@{name}")

    def field(self, record: Reg, field: ctypes._CField | int) -> Reg:
        return self.advance(record, 1, field if isinstance(field, int) else field.offset)

    def get(self, record: Reg, field: ctypes._CField | int = 0, type: str = "i64") -> Reg:
        return self.effect(type, f"load atomic {type}, {self.field(record, field)} seq_cst, align 8")

    def set(self, record: Reg, field: ctypes._CField | int, value: Reg | int) -> None:
        value = value if isinstance(value, Reg) else self.i64(value)
        self.effect("void", f"store atomic {value}, {self.field(record, field)} release, align 8")

    def update(self, fn: str, record: Reg, field: ctypes._CField | int, value: Reg | int) -> Reg:
        value = value if isinstance(value, Reg) else self.i64(value)
        return self.effect("i64", f"atomicrmw {fn} {self.field(record, field)}, {value} seq_cst")

    def set_if_zero(self, record: Reg, field: ctypes._CField, value: Reg) -> Reg:
        pair = self.effect("{i64, i1}", f"cmpxchg {self.field(record, field)}, i64 0, {value} seq_cst seq_cst")
        return self.pure("i1", f"extractvalue {pair}, 1")

    def holds(self, record: Reg, field: ctypes._CField) -> Reg:
        return self.icmp("ne", self.get(record, field), 0)

    def leave_if(self, condition: Reg, result: Reg | int = 0) -> None:
        with self.when(condition):
            self.leave(result)

    def leave(self, result: Reg | int = 0) -> None:
        self.lines.append(f"ret {result if isinstance(result, Reg) else self.i64(result)}")
        self.start(self.fresh("unreached"))

    def until(self, step: Callable[[Reg], Reg]) -> None:
        """Calls `step` with the number of earlier trips until it gives true."""
        self.repeat(self.const("i1", 1), [self.i64(0)], lambda state: (~step(state[0]), [state[0] + 1]))

    def pause(self) -> None:
        if self._pause:
            self.effect("void", self._pause)

    def fill(self, record: Reg, layout: type[ctypes.Structure], **values: Reg | int) -> None:
        for name, value in values.items():
            self.set(record, getattr(layout, name), value)

    def new(self, layout: type[ctypes.Structure], **values: Reg | int) -> Reg:
        """A record on the stack. The fields that are not given are zero."""
        record = self.alloca(f"[{ctypes.sizeof(layout)} x i8]", CACHE_LINE)
        self.fill(record, layout, **{field[0]: values.get(field[0], 0) for field in layout._fields_})
        return record


class Module:
    def __init__(self, triple: str, declarations: str) -> None:
        self.text = [declarations]
        is_arm = triple.startswith(("aarch64", "arm64"))
        hint = "call void @llvm.aarch64.hint(i32 1)" if is_arm else ""
        self._pause = "call void @llvm.x86.sse2.pause()" if triple.startswith("x86") else hint

    @contextlib.contextmanager
    def function(self, name: str, *types: str, exported: bool = False) -> Iterator[tuple[Routine, list[Reg]]]:
        """Every function gives an i64, which callers that expect nothing ignore."""
        f = Routine(self._pause)
        args = [Reg(f, type, f"%arg{position}") for position, type in enumerate(types)]
        yield f, args
        start = f"define {'' if exported else 'internal '}i64 @{name}({', '.join(map(str, args))}) nounwind {{"
        self.text += [start, f.body(), "ret i64 0", "}"]
