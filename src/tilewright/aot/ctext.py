"""Spells names, text and data in C. Whatever the user wrote stays data."""

from __future__ import annotations

import ctypes
import re

from tilewright import ir

_RESERVED = frozenset(
    """alignas alignof asm auto bitand bitor bool case catch char compl concept const consteval constexpr constinit
    decltype default delete do double enum errno explicit export extern false float friend goto inline int linux long
    main mutable namespace new noexcept nullptr operator private protected public register requires restrict short
    signed sizeof static static_assert struct switch template this thread_local throw true typedef typeid typename
    typeof union unix unsigned using virtual void volatile xor I NULL
    """.split()  # noqa: SIM905
)


def is_usable_name(name: str) -> bool:
    """Can both C and C++ have a variable of this name?"""
    return bool(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)) and name not in _RESERVED and not name.endswith("_t")


def is_in_the_c_library(name: str) -> bool:
    """A function of such a name, like `exp` or `select`, would take the library's place in the whole program."""
    return hasattr(ctypes.CDLL(None), name)


def string(text: str) -> str:
    plain = re.compile(rb"[ !#-9:->@-\[\]-~]")  # no quote, backslash, or question mark, which begins a trigraph
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if plain.match(bytes([byte])) else f"\\{byte:03o}" for byte in data) + '"'


def comment(text: str) -> str:
    """Text for the inside of a comment."""
    return re.sub(r"[^ -~]|[\\?]|(?<=\*)/|/(?=\*)", "_", text)


def byte_array(name: str, data: bytes) -> str:
    rows = (",".join(map(str, data[at : at + 32])) for at in range(0, len(data), 32))
    return f"_Alignas(16) static const unsigned char {name}[] = {{\n" + ",\n".join(rows) + "};"


def integer(value: int) -> str:
    """As an int64_t."""
    return "INT64_MIN" if value == -(2**63) else f"INT64_C({value})"


def type_name(element: ir.Element, is_written: bool = True) -> str:
    """What precedes a variable's name. Floats that C has no type for are passed as their bits."""
    if isinstance(element, ir.Pointer):
        return "void *" if is_written else "const void *"
    if element in (ir.i1, ir.f32, ir.f64):
        return {ir.i1: "bool ", ir.f32: "float ", ir.f64: "double "}[element]
    return f"{'u' * (element.is_float or element.lowest == 0)}int{8 * element.size}_t "
