"""AMX, AVX-512 bf16 and VNNI in NumPy, after the pseudocode of Intel's manual, and a way to run generated code on them.

The lowering is that for a processor with the instructions. Each call of one then becomes a call of its reference, and
LLVM compiles the rest for this machine.
"""

import ctypes
import itertools
import re
import struct
import threading
from collections import Counter

import numpy as np

from tilewright.llvm import host
from tilewright.targets.cpu import machine
from tilewright.targets.cpu.lowering import Lowering

CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)
_serial_numbers = itertools.count()


def memory(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def flushed(x):
    x = x.astype(np.float32)
    return np.where(abs(x) < 2.0**-126, np.copysign(np.float32(0), x), x).astype(np.float64)


def as_pairs(data):
    """The last axis tells the even element from the odd one."""
    floats = (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return flushed(floats).reshape(*data.shape[:-1], -1, 2)


class Processor:
    """Each method has its intrinsic's name. What would raise #UD goes to `faults`."""

    def __init__(self, is_permitted=True):
        self.is_permitted, self.has_asked = is_permitted, False
        self.registers, self.counts, self.faults, self.callbacks = {}, Counter(), [], {}

    @property
    def tiles(self):
        return self.registers[threading.get_ident()]

    def syscall(self, *request):
        assert request[:3] == (158, 0x1023, 18)
        self.has_asked = True
        return 0 if self.is_permitted else -1

    def ldtilecfg(self, address, *_):
        palette, reserved, *sizes = struct.unpack("<B15s16H16B", memory(address, 64))
        widths, heights = sizes[:16], sizes[16:]
        assert self.has_asked and self.is_permitted and palette == 1 and not any([*reserved, *widths[8:], *heights[8:]])
        assert max(widths) <= 64 and max(heights) <= 16
        self.registers[threading.get_ident()] = [np.zeros(each, np.uint8) for each in zip(heights, widths, strict=True)]

    def tilerelease(self, *_):
        del self.registers[threading.get_ident()]

    def tilezero(self, number, *_):
        self.tiles[number][:] = 0

    def tileloadd64(self, number, address, stride, _):
        for at, row in enumerate(self.tiles[number]):
            row[:] = memory(address + at * stride, len(row))

    def tilestored64(self, number, address, stride, _):
        for at, row in enumerate(self.tiles[number]):
            memory(address + at * stride, len(row))[:] = row

    def _operands(self, numbers):
        c, a, b = (self.tiles[number] for number in numbers[:3])
        assert len(set(numbers[:3])) == 3 and c.shape == (len(a), b.shape[1]) and a.shape[1] == 4 * len(b)
        return c, a, b

    def _byte_product(self, numbers, dtype):
        c, a, b = self._operands(numbers)
        a, b = (x.view(dtype).reshape(len(x), -1, 4).astype(np.int32) for x in (a, b))
        c.view(np.int32)[:] += np.einsum("mki,kni->mn", a, b)

    def tdpbssd(self, *numbers):
        self._byte_product(numbers, np.int8)

    def tdpbuud(self, *numbers):
        self._byte_product(numbers, np.uint8)

    def tdpbf16ps(self, *numbers):
        c, a, b = self._operands(numbers)
        a, b, sums = as_pairs(a), as_pairs(b), 0
        for k in range(len(b)):
            sums = flushed(sums + a[:, k, None] * b[k])
        c.view(np.float32)[:] = flushed(flushed(c.view(np.float32)) + flushed(sums.sum(-1)))

    def vpdpbusd(self, address, *_):
        c, a, b = memory(address, 3 * 64).reshape(3, 64)
        c.view(np.int32)[:] += (a.astype(np.int32) * b.view(np.int8)).reshape(16, 4).sum(1, dtype=np.int32)

    def dpbf16ps(self, address, *_):
        data = memory(address, 3 * 64).reshape(3, 64)
        c, (even, odd) = data[0].view(np.float32), as_pairs(data[1:]).prod(0).T
        c[:] = flushed(flushed(flushed(c) + odd) + even)

    # ---- Calls from generated code

    def _callee(self, name):
        def run(*args):
            self.counts[name] += 1
            try:
                with np.errstate(all="ignore"):
                    return getattr(self, name)(*args) or 0
            except Exception as error:  # ctypes would only print it
                self.faults.append((name, error))
                return 0

        callback = self.callbacks.setdefault(name, CALLBACK(run))
        return f"inttoptr (i64 {ctypes.cast(callback, ctypes.c_void_p).value} to ptr)"

    def rewritten(self, text):
        functions = {}

        def on_tiles(match):
            args = [arg.replace("i8 ", "i64 ") for arg in match[2].split(", ") if arg]
            return f"{self._callee(match[1])}({', '.join((args + ['i64 0'] * 4)[:4])})"

        def on_vectors(match):
            """Through memory, since ctypes passes no vectors."""
            result, name, types = match[1], match[2], re.findall(r"<\d+ x \w+>(?= [%s])", match[3])
            stores = [
                f"%p{at} = getelementptr i8, ptr %p, i64 {64 * at}\nstore {type} %x{at}, ptr %p{at}, align 1"
                for at, type in enumerate(types)
            ]
            functions[name] = f"""
                define internal {result} @{name}({types[0]} %x0, {types[1]} %x1, {types[2]} %x2) noinline {{
                    %p = alloca [192 x i8]
                    {chr(10).join(stores)}
                    call void {self._callee(name)}(ptr %p, i64 0, i64 0, i64 0)
                    %sums = load {result}, ptr %p, align 1
                    ret {result} %sums
                }}"""
            return f"{result} @{name}({match[3]}"

        text = re.sub(r"@llvm\.x86\.(ldtilecfg|tile\w+|tdp\w+)\((.*)\)", on_tiles, text)
        text = re.sub(r"(?<=call \S{3} )\(i64, \.\.\.\) @(syscall)\((.*)\)", on_tiles, text)
        text = re.sub(r"(<16 x \w+>) @llvm\.x86\.avx512\w*\.(vpdpbusd|dpbf16ps)\.512\((.*)", on_vectors, text)
        return "\n".join([re.sub(r'"[\w-]+-width"="512"', "", text), *functions.values()])

    def install(self, isa, monkeypatch):
        """The code holds this object's addresses, so it has a cache of its own."""
        wanted, own = machine.named(isa), machine.current()
        target, module, usual = host.machine(own.triple, own.cpu, own.features), Lowering.module, host.machine
        pretended = machine.Machine(wanted.triple, f"{wanted.cpu} {next(_serial_numbers)}", wanted.features)
        monkeypatch.setattr(machine, "current", lambda: pretended)
        monkeypatch.setattr(
            host, "machine", lambda *args, **kw: target if pretended.cpu in args else usual(*args, **kw)
        )
        monkeypatch.setattr(Lowering, "module", lambda lowering: self.rewritten(module(lowering)))
