"""Scalar instructions on awkward and random inputs. Run on a Hopper card, this prints scalar_digests.txt."""

import functools
import hashlib
import itertools
import re
import zlib

import ml_dtypes
import numpy as np
from ptx_harness import FLOATS, run_body

THREADS, BLOCKS = 512, 2

# Each line is opcodes, then the types of the result and the operands. T is the opcode's last word and U the one before;
# W is twice as wide as T; n is a small number and nonzero a T that is not 0.
_TABLE = """
{add,sub,min,max,mul.lo,mul.hi}.{s,u}{16,32,64} T T T
{add,sub}.sat.s32 T T T
{add,min,max}.{s,u}16x2 T T T
{div,rem}.{s,u}{16,32,64} T T nonzero
{mad.lo,mad.hi,sad}.{s,u}{16,32,64} T T T T
mul.wide.{s,u}{16,32} W T T
mad.wide.{s,u}{16,32} W T T W
mul24.{lo,hi}.{s,u}32 T T T
{abs,neg}.s{16,32,64} T T
{and,or,xor}.b{16,64} T T T
{not,cnot}.b{16,32} T T
{shl.b,shr.u,shr.s}{16,32,64} T T n
shf.{l,r}.{clamp,wrap}.b32 T T T n
bfe.{s,u}{32,64} T T n n
bfi.b{32,64} T T T n n
bmsk.{clamp,wrap}.b32 T n n
szext.{clamp,wrap}.{s,u}32 T T n
{popc,clz}.b{32,64} b32 T
bfind{,.shiftamt}.{s,u}{32,64} b32 T
brev.b{32,64} T T
prmt.b32{,.f4e,.b4e,.rc8,.ecl,.ecr,.rc16} b32 b32 b32 b32
{dp4a,dp2a.lo,dp2a.hi}.{s,u}32.{s,u}32 b32 b32 b32 b32
setp.{eq,ne,lt,le,gt,ge}.{s16,u32,s64} pred T T
setp.{eq,ne,lt,ge,equ,neu,ltu,leu,gtu,geu,num,nan}.{f16,bf16,f32,f64} pred T T
set.{lt,neu}.{u32,f32}.f32 U T T
set.{lt,neu}.{u32,f16x2}.f16x2 U T T
slct.b32.{s32,f32} U U U T
testp.{finite,infinite,number,notanumber,normal,subnormal}.{f32,f64} pred T
{add,sub,mul,div}.{rn,rz,rm,rp}.{f32,f64} T T T
{sqrt,rcp}.{rn,rz,rm,rp}.{f32,f64} T T
fma.{rn,rz,rm,rp}.{f32,f64} T T T T
{add,mul}.rn.{ftz,sat}.{f16,f32} T T T
{add,sub,mul}.rn.{f16,bf16}{,x2} T T T
fma.rn{,.relu}.{f16,bf16}{,x2} T T T T
{min,max}{,.NaN}.{f16,bf16,f16x2,bf16x2,f32} T T T
{min,max}.f64 T T T
{abs,neg}.{f16,bf16,f16x2,bf16x2,f32,f64} T T
copysign.{f32,f64} T T T
cvt.{s8,u8,s16,u32,s64}.{s8,u16,s32,u64} U T
cvt.sat.{s8,u8,u16}.{s32,u64} U T
cvt.{rni,rzi}.{s8,u8,s16,u16,s32,u32,s64,u64}.{f16,f32,f64} U T
cvt.{rmi,rpi}.s32.f32 U T
cvt.rzi.{s16,u32,s64}.bf16 U T
cvt.{rn,rz,rm}.{f16,bf16,f32,f64}.{s16,u32,s64,u64} U T
cvt.{rni,rzi,rmi,rpi}.{f16.f16,f32.f32,f64.f64} U T
cvt.{rn,rz,rm,rp}.{f16.f32,bf16.f32,f16.f64,bf16.f64,f32.f64} U T
cvt.{f32,f64}.{f16,bf16} U T
cvt.{f64,sat.f32,ftz.f32,rna.tf32,rn.tf32,rz.tf32,rna.satfinite.tf32}.f32 U T
cvt.rn.{f16.bf16,bf16.f16} U T
cvt.{rn,rz,rn.relu,rn.satfinite}.{f16x2,bf16x2}.f32 U T T
cvt.rn.satfinite{,.relu}.{e4m3x2,e5m2x2}.f32 U T T
cvt.rn.satfinite.{e4m3x2,e5m2x2}.f16x2 U T
cvt.rn.f16x2.{e4m3x2,e5m2x2} U T
"""


def _expand(pattern):
    parts = re.split(r"[{}]", pattern)
    return map("".join, itertools.product(*(part.split(",") for part in parts)))


def _signatures():
    for pattern, *types in map(str.split, _TABLE.strip().splitlines()):
        for opcode in _expand(pattern):
            *_, before, last = opcode.split(".")
            wide = last[0] + {"16": "32", "32": "64"}.get(last[1:], "")
            names = {"T": last, "U": before, "W": wide, "nonzero": f"nonzero {last}"}
            yield opcode, [names.get(name, name) for name in types]


SIGNATURES = dict(_signatures())


def _bits(type):
    if type in ("n", "pred"):
        return 32
    element = type.removesuffix("x2")
    bits = 8 * np.dtype(FLOATS[element]).itemsize if element in FLOATS else int(re.sub(r"\D", "", element))
    return bits * (2 if type.endswith("x2") else 1)


@functools.cache
def inputs(type, position):
    """One u64 for each thread. Corner cases come first, meeting each other in every pair."""
    count, element = THREADS * BLOCKS, type.removesuffix("x2")
    noise = np.frombuffer(hashlib.shake_128(f"{type} {position}".encode()).digest(8 * count), "u8").copy()
    if type == "n":
        return noise % 70
    if type.endswith("x2"):
        return inputs(element, position) | inputs(element, position + 1)[::-1] << _bits(element)
    bits = _bits(type)
    if type in FLOATS:
        info, raw = ml_dtypes.finfo(FLOATS[type]), f"u{bits // 8}"
        corners = [0.0, -0.0, 1, -1, 0.5, 2.5, -3.5, np.inf, -np.inf, np.nan, 464, 65520, 2.0**31, -(2.0**63)]
        corners += [float(x) for x in (info.max, info.min, info.tiny, info.smallest_subnormal, 1 + float(info.eps))]
        moderate = np.ldexp(noise.view("i8") / 2.0**63, (noise % 20).astype("i4") - 6)
        with np.errstate(all="ignore"):
            corners, moderate = (np.array(x, float).astype(FLOATS[type]).view(raw) for x in (corners, moderate))
        noise[: 3 * count // 4] = moderate[: 3 * count // 4]
    else:
        top = 1 << bits - 1
        corners = np.array([x % (2 * top) for x in (0, 1, -1, 2, -2, 7, -7, top, top - 1, top + 1, 255, 256)], "u8")
        noise[::2] >>= noise[::2] % 64
    index = np.arange(len(corners) ** 2)
    noise[index] = corners[(index % len(corners), index // len(corners), index * 7 // 5 % len(corners))[position % 3]]
    if type.startswith("nonzero"):
        noise[noise % np.uint64(1 << min(bits, 63)) == 0] = 3
    return noise


def outputs(opcode, execute=run_body):
    """Returns the inputs, and the results with every NaN made the same."""
    result, *operands = SIGNATURES[opcode]
    values = [inputs(type, position) for position, type in enumerate(operands)]
    out = np.zeros(THREADS * BLOCKS, "u8")
    widths = [max(_bits(type), 16) for type in (result, *operands)]
    names = [f"%{ {16: 'h', 32: 'r', 64: 'd'}[bits] }{n}" for n, bits in enumerate(widths)]
    lines = [f"mad.wide.u32 %at{n}, %block, {8 * THREADS}, %at{n};" for n in range(len(names))]
    lines += [f"ld.global.b{widths[n]} {names[n]}, [%at{n}];" for n in range(1, len(names))]
    if result == "pred":
        lines += [f"{opcode} %p0, {', '.join(names[1:])};", "selp.b32 %r0, 1, 0, %p0;"]
    else:
        lines += [f"{opcode} {', '.join(names)};"]
    lines += [f"st.global.b{widths[0]} [%at0], {names[0]};"]
    execute("\n".join(lines), out, *values, threads=THREADS, blocks=BLOCKS, stride=8)
    if dtype := FLOATS.get(result.removesuffix("x2")):
        with np.errstate(invalid="ignore"):
            out.view(f"u{np.dtype(dtype).itemsize}")[np.isnan(out.view(dtype))] = 0xFF
    return values, out


def digest(opcode, execute=run_body):
    return f"{zlib.crc32(outputs(opcode, execute)[1]):08x}"


if __name__ == "__main__":
    from hopper_card import run_on_card

    for opcode in SIGNATURES:
        print(opcode, digest(opcode, functools.partial(run_body, run=run_on_card)))
