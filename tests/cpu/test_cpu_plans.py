"""The decisions that make CPU code fast, and code for processors that this machine may not be."""

import re

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as tl
from tilewright.ir.parser import parse
from tilewright.targets.binary import Options
from tilewright.targets.cpu import compiler, machine


@tw.jit
def softmax(x, out, columns, N: tl.constexpr):
    j = tl.arange(0, N)
    row = tl.load(x + tl.program_id(0) * columns + j, mask=j < columns, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * columns + j, weights / tl.sum(weights), mask=j < columns)


@tw.jit
def double(x, out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), 2 * tl.load(x + tl.arange(0, N)))


@tw.jit
def matmul(a, b, out, depth, T: tl.constexpr):
    i, j = tl.arange(0, T)[:, None], tl.arange(0, T)[None, :]
    total = tl.zeros((T, T), tl.float32)
    for k in range(0, depth, T):
        total += tl.dot(tl.load(a + i * depth + k + j), tl.load(b + (k + i) * T + j))
    tl.store(out + i * T + j, total)


def floats():
    return np.zeros(1 << 14, np.float32)


def build(kernel, *args, isa="avx2"):
    text = kernel.warmup(*args, grid=(1,), target="cpu").asm["ttir"]
    return compiler.compile_for(parse(text), machine.named(isa), Options(keep_stages=True))


def scratch_bytes(binary):
    return binary.profile.scratch_bytes


def test_softmax_holds_one_row_and_its_code_does_not_grow_with_it():
    small, large = (build(softmax, floats(), floats(), 100, n) for n in (1024, 1 << 20))
    assert (scratch_bytes(small), scratch_bytes(large)) == (4 * 1024, 4 << 20)
    assert len(large.asm["llir"].splitlines()) <= len(small.asm["llir"].splitlines()) + 10
    assert "prefetch" in small.asm["asm"]


def test_a_load_is_copied_only_if_a_store_may_overtake_it():
    x = floats()
    assert scratch_bytes(build(double, x, floats(), 1024)) == 0
    overlapping = build(double, x, x[4:], 1024)
    assert scratch_bytes(overlapping) == 4096
    assert any(remark.declined and "may overlap" in remark.text for remark in overlapping.remarks)


@tw.jit
def count(out, index, SEM: tl.constexpr, N: tl.constexpr):
    tl.atomic_add(out + tl.load(index + tl.arange(0, N)), 1.0, sem=SEM)


@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
def test_a_scatter_add_copies_its_indices_only_if_it_must_follow_their_load(isa):
    def growth(sem):
        small, large = (build(count, floats(), np.zeros(4096, np.int32), sem, n, isa=isa) for n in (2048, 4096))
        return scratch_bytes(large) - scratch_bytes(small)

    assert growth("release") - growth("relaxed") == 2048 * 4


@pytest.mark.parametrize(
    "isa,instruction,stack",
    [
        ("avx2", r"vfmadd\d+ps.*ymm", r"ymm.*\(%r[sb]p\)|\(%r[sb]p\).*ymm"),
        ("avx512", r"vfmadd\d+ps.*zmm", r"zmm.*\(%rsp\)|\(%rsp\).*zmm"),
        ("neon", r"fmla\s+v\d+\.4s", r"\bq\d+.*\[sp"),
        ("sse2", r"mulps", r"xmm.*\(%rsp\)|\(%rsp\).*xmm"),
    ],
)
def test_dot_accumulates_in_place_and_in_registers(isa, instruction, stack):
    binary = build(matmul, floats(), floats(), floats(), 128, 64, isa=isa)
    assert scratch_bytes(binary) < 3.1 * 4 * 64 * 64
    blocks = re.split(r"^\.LBB\w+:", binary.asm["asm"], flags=re.M)
    inner_loops = [block for block in blocks if len(re.findall(instruction, block)) >= 16]
    assert inner_loops and not any(re.search(f"(?:{stack}).*Spill", block) for block in inner_loops)
    assert re.search("prefetch|prfm", binary.asm["asm"])


@tw.jit
def convert(x, out, n, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, tl.load(x + i))
    tl.store(out + N + i, tl.load(x + N + i), mask=i < n)


@pytest.mark.parametrize("isa", machine.INSTRUCTION_SETS)
def test_a_store_of_odd_length_is_split(isa):
    """On Arm, LLVM cannot select the store of three i64 as bytes, and ends the process."""
    binary = build(convert, np.zeros(14, np.int64), np.zeros(14, np.int8), 5, 7, isa=isa)
    assert set(re.findall(r"store (?:volatile )?<(\d+) x", binary.asm["llir"])) == {"2", "4"}


def test_an_instruction_set_that_the_machine_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CPU_ISA", "avx2" if machine.current().is_arm else "neon")
    with pytest.raises(tw.LaunchError, match="TILEWRIGHT_CPU_ISA.*has only"):
        tw.jit(double.fn)[(1,)](floats(), floats(), 16, target="cpu")


def test_inline_assembly_is_refused_with_its_line():
    @tw.jit
    def with_ptx(out):
        tl.store(out, tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, is_pure=True, pack=1))

    with pytest.raises(tw.UnsupportedError, match=r"(?s)inline assembly with the operand %smid.*mov\.u32"):
        with_ptx[(1,)](np.zeros(1, np.int32), target="cpu")


def test_products_of_bytes_in_odd_shapes_take_pairs():
    @tw.jit
    def product(a, out):
        at = tl.arange(0, 66)[:, None] * 66 + tl.arange(0, 66)
        tl.store(out + at, tl.dot(tl.load(a + at), tl.load(a + at)))

    text = product.warmup(np.zeros(1, np.int8), np.zeros(1, np.int32), target="cpu").asm["ttir"]
    plain = machine.named("avx512")
    for features, instruction in (plain.features, "vpmaddwd"), (f"{plain.features},+avx512vnni", "vpdpwssd"):
        processor = machine.Machine(plain.triple, plain.cpu, features)
        assembly = compiler.compile_for(parse(text), processor, Options(keep_stages=True)).asm["asm"]
        assert len(re.findall(rf"{instruction}\s.*zmm", assembly)) >= 24
