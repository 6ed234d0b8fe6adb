"""Code from outside the language: inline PTX, and functions in bitcode libraries."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright import ir
from tilewright.errors import CompilationError, UnsupportedError
from tilewright.ir.derivatives import FromAssembly
from tilewright.language.arguments import as_dtype, as_flag, as_int, as_sequence
from tilewright.language.builtin import builtin
from tilewright.language.constants import Tuple
from tilewright.language.context import Context
from tilewright.language.conversion import broadcast_all, promote, shape_of, to_tensor
from tilewright.language.dtypes import float32
from tilewright.language.numerics import exponential, signatures
from tilewright.language.tensor import describe, tensor

_FIRST_WITH_TANH = 75


def _registers(element: ir.Element, pack: int) -> int:
    """Elements narrower than 32 bits share registers."""
    return -(-pack * element.bits // 32) if element.bits in (8, 16) else pack


def _with_immediates(text: str, constraints: str, inputs: Sequence[tensor]) -> tuple[str, str]:
    """Writes the operands whose constraint is `n` or `i` into the text. They stay as registers that it does not use."""
    letters = [one.strip() for one in constraints.split(",") if one.strip()]
    registers = [at for at, letter in enumerate(letters) if letter[0] != "~"]
    for number, x in enumerate(inputs, len(registers) - len(inputs)):
        if letters[registers[number]] not in ("n", "i"):
            continue
        source = x.handle.op
        while isinstance(source, ir.Broadcast | ir.Reshape):
            source = source.x.op
        if not isinstance(source, ir.Const) or not x.dtype.is_int():
            problem = f"operand ${number} of the assembly is an immediate, so it must be a constant integer"
            raise CompilationError(problem, hint="the constraint r takes a value that is computed")
        text = re.sub(rf"(?<!\$)\$({number}(?!\d)|\{{{number}\}})", str(source.value), text)
        letters[registers[number]] = "l" if x.dtype.ir.bits == 64 else "r"
    return text, ",".join(letters)


def _run_ptx(build: Context, op: ir.InlineAsm) -> list[tensor]:
    if not build.settings.takes_ptx:
        from tilewright.language import ptx  # most programs never need it

        try:
            results = ptx.translate(build, op)
            if build.settings.differentiating:
                return [x.derive(FromAssembly(x.handle, op.args)) for x in results]
            return results
        except UnsupportedError:
            if not build.settings.interpreter:  # which gives the rest to the simulator
                raise
    return [tensor(build, value) for value in build.emit(op).results]


@builtin
def inline_asm_elementwise(
    build: Context, asm: Any, constraints: Any, args: Any, dtype: Any, is_pure: Any, pack: Any
) -> Any:
    """Runs PTX on `pack` elements of `args` at a time. `dtype` is the result's type, or a tuple for several results."""
    if not isinstance(asm, str) or not isinstance(constraints, str):
        raise CompilationError(f"the assembly and its constraints must be strings, not {describe((asm, constraints))}")
    tiles = broadcast_all(*[to_tensor(build, arg) for arg in as_sequence(args)])
    types, pack = [as_dtype(one) for one in as_sequence(dtype)], as_int(pack, "`pack`")
    if pack < 1:
        raise CompilationError(f"`pack` must be positive, not {pack}")
    listed = [one.strip() for one in constraints.split(",") if one.strip() and not one.strip().startswith("~")]
    given = sum(one.startswith("=") for one in listed), sum(not one.startswith("=") for one in listed)
    needed = sum(_registers(one.ir, pack) for one in types), sum(_registers(x.dtype.ir, pack) for x in tiles)
    if given != needed:
        raise CompilationError(
            f"the constraints name {given[0]} outputs and {given[1]} inputs, "
            f"but with pack={pack} there are {needed[0]} and {needed[1]} registers"
        )
    if {"n", "i"} & set(listed):
        asm, constraints = _with_immediates(
            asm, constraints, [x for x in tiles for _ in range(_registers(x.dtype.ir, pack))]
        )
    held = tuple(ir.u64 if one.is_ptr() else one.ir for one in types)
    pure = as_flag(is_pure, "`is_pure`")
    op = ir.InlineAsm(tuple(x.handle for x in tiles), asm, constraints, held, shape_of(*tiles), pack, pure)
    results = [x.to(one, bitcast=True) for x, one in zip(_run_ptx(build, op), types, strict=True)]
    return Tuple(results) if isinstance(dtype, tuple) else results[0]


@builtin
def fast_tanh(build: Context, x: Any) -> tensor:
    """The hyperbolic tangent, with a relative error under 2^-11. On NVIDIA GPUs it is one instruction."""

    def by_instruction(single: tensor) -> tensor:
        text = "tanh.approx.f32 $0, $1;"
        return inline_asm_elementwise(text, "=f,f", [single], float32, is_pure=True, pack=1)

    has_instruction = build.settings.takes_ptx and build.settings.target.arch >= _FIRST_WITH_TANH
    routine = by_instruction if has_instruction else exponential.quick_tanh
    if isinstance(x, tensor) and x.dtype.is_fp64():
        raise CompilationError("fast_tanh() takes floats of up to 32 bits, not fp64", hint="libdevice.tanh takes it")
    return signatures.apply(build, "fast_tanh", lambda each: routine(each.to(float32)), {"x": signatures.FLOAT}, x)


@builtin
def extern_elementwise(
    build: Context, lib_name: str, lib_path: str, args: Any, arg_type_symbol_dict: Mapping[Any, Any], is_pure: Any
) -> tensor:
    """Calls a function of `extern_libs` on each element. The table maps argument types to (symbol, result type)."""
    tiles = [to_tensor(build, arg) for arg in as_sequence(args)]
    if tuple(x.dtype for x in tiles) not in arg_type_symbol_dict:
        for _ in range(2):  # one round finds the common type, and the next gives it to every argument
            for at in range(len(tiles)):
                tiles[0], tiles[at] = promote(build, tiles[0], tiles[at])
    tiles = broadcast_all(*tiles)
    types = tuple(x.dtype for x in tiles)
    if types not in arg_type_symbol_dict:
        raise CompilationError(
            f"the external function does not take {describe(types)}",
            hint=f"it takes {', '.join(map(describe, arg_type_symbol_dict))}",
        )
    symbol, result = arg_type_symbol_dict[types]
    type = ir.Type(as_dtype(result).ir, shape_of(*tiles))
    call = ir.ExternCall(tuple(x.handle for x in tiles), symbol, type, as_flag(is_pure, "`is_pure`"))
    return tensor(build, build(call), result)
