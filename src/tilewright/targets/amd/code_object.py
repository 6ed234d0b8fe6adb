"""Turns the relocatable object that LLVM writes into the shared object that ROCm loads, with no linker.

One self-contained module needs little: its sections in a read-only and an executable segment, a dynamic symbol table
with the kernel and its descriptor, and the distance between the two. Every address equals its offset in the file.
The formats are those of the System V ABI, and of "ELF Code Object" in LLVM's AMDGPU guide.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from tilewright.errors import InternalError

_FILE = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")

_ET_DYN, _PAGE, _SEGMENTS = 3, 4096, 6
_SYMTAB, _STRTAB, _RELA, _HASH, _DYNAMIC, _NOTE, _DYNSYM = 2, 3, 4, 5, 6, 7, 11  # section types
_WRITE, _ALLOC, _EXECUTE = 1, 2, 4  # section flags
_PT_LOAD, _PT_DYNAMIC, _PT_NOTE, _PT_PHDR = 1, 2, 4, 6
_X, _W, _R = 1, 2, 4  # segment flags
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 4, 5, 6, 10, 11
_REL64 = 5  # R_AMDGPU_REL64


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: int
    info: int
    other: int
    section: int
    value: int
    size: int


class _Relocatable:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.identity, _, self.machine, _, _, _, table, self.flags, *_, count, self.names = _FILE.unpack_from(data)
        self.sections = [_Section(*_SECTION.unpack_from(data, table + at * _SECTION.size)) for at in range(count)]
        symbols = next(section for section in self.sections if section.type == _SYMTAB)
        self.symbols = [_Symbol(*fields) for fields in _SYMBOL.iter_unpack(self.contents(symbols))]
        self.symbol_names = symbols.link

    def contents(self, section: _Section) -> bytes:
        return self.data[section.offset : section.offset + section.size]

    def string(self, table: int, offset: int) -> bytes:
        start = self.sections[table].offset + offset
        return self.data[start : self.data.index(0, start)]


class _Image:
    def __init__(self) -> None:
        self.data = bytearray(_FILE.size + _SEGMENTS * _SEGMENT.size)
        self.sections, self.names = [_Section(*[0] * 10)], bytearray(1)

    def pad(self, alignment: int) -> int:
        self.data += bytes(-len(self.data) % max(alignment, 1))
        return len(self.data)

    def add(self, name: bytes, type: int, flags: int, data: bytes, alignment: int, links: tuple[int, ...] = ()) -> int:
        """Gives the section's offset. `links` are its header's link, info and entry size."""
        offset, (link, info, entry) = self.pad(alignment), links or (0, 0, 0)
        address = offset if flags & _ALLOC else 0
        self.sections.append(
            _Section(len(self.names), type, flags, address, offset, len(data), link, info, alignment, entry)
        )
        self.names += name + b"\0"
        self.data += data
        return offset


def link(relocatable: bytes) -> bytes:
    source, image = _Relocatable(relocatable), _Image()
    loaded = {at: section for at, section in enumerate(source.sections) if section.flags & _ALLOC}
    if any(section.flags & _WRITE for section in loaded.values()):
        raise InternalError("the code object has writable data")
    exported = [symbol for symbol in source.symbols if symbol.info >> 4 and symbol.section in loaded]
    names = [source.string(source.symbol_names, symbol.name) + b"\0" for symbol in exported]
    strings, count = b"\0" + b"".join(names), len(exported) + 1

    # These are sections 1, 2 and 3. The hash table has one bucket, whose chain runs down through every symbol.
    symbols = image.add(b".dynsym", _DYNSYM, _ALLOC, bytes(count * _SYMBOL.size), 8, (3, 1, _SYMBOL.size))
    chains = struct.pack(f"<{3 + count}I", 1, count, count - 1, 0, *range(count - 1))
    hashes = image.add(b".hash", _HASH, _ALLOC, chains, 4, (1, 0, 4))
    strings_at = image.add(b".dynstr", _STRTAB, _ALLOC, strings, 1)
    numbers, addresses, extents = {}, {}, []
    for executable in (0, _EXECUTE):
        start = image.pad(_PAGE) if executable else 0
        for at, section in loaded.items():
            if section.flags & _EXECUTE == executable:
                numbers[at], name = len(image.sections), source.string(source.names, section.name)
                flags = _ALLOC | executable
                addresses[at] = image.add(name, section.type, flags, source.contents(section), section.alignment)
        extents.append((start, len(image.data) - start))
    tags = _DT_SYMTAB, symbols, _DT_SYMENT, _SYMBOL.size, _DT_STRTAB, strings_at, _DT_STRSZ, len(strings)
    table = struct.pack("<12Q", *tags, _DT_HASH, hashes, 0, 0)
    dynamic = image.add(b".dynamic", _DYNAMIC, _ALLOC | _WRITE, table, _PAGE, (3, 0, 16))

    for at, symbol in enumerate(exported):
        name_at, value = 1 + sum(map(len, names[:at])), addresses[symbol.section] + symbol.value
        moved = symbol._replace(name=name_at, section=numbers[symbol.section], value=value)
        _SYMBOL.pack_into(image.data, symbols + (at + 1) * _SYMBOL.size, *moved)
    _relocate(source, image.data, addresses)

    image.add(b".shstrtab", _STRTAB, 0, bytes(image.names) + b".shstrtab\0", 1)
    note = next(section for section in image.sections if section.type == _NOTE)
    segments = [
        (_PT_PHDR, _R, _FILE.size, _SEGMENTS * _SEGMENT.size, 8),
        (_PT_LOAD, _R, *extents[0], _PAGE),
        (_PT_LOAD, _R | _X, *extents[1], _PAGE),
        (_PT_LOAD, _R | _W, dynamic, len(table), _PAGE),
        (_PT_DYNAMIC, _R | _W, dynamic, len(table), 8),
        (_PT_NOTE, _R, note.offset, note.size, 4),
    ]
    for at, (type, flags, start, size, alignment) in enumerate(segments):
        fields = type, flags, start, start, start, size, size, alignment
        _SEGMENT.pack_into(image.data, _FILE.size + at * _SEGMENT.size, *fields)
    sizes = _FILE.size, _SEGMENT.size, _SEGMENTS, _SECTION.size, len(image.sections), len(image.sections) - 1
    header = source.identity, _ET_DYN, source.machine, 1, 0, _FILE.size, image.pad(8), source.flags, *sizes
    _FILE.pack_into(image.data, 0, *header)
    return bytes(image.data) + b"".join(_SECTION.pack(*section) for section in image.sections)


def _relocate(source: _Relocatable, data: bytearray, addresses: dict[int, int]) -> None:
    for section in source.sections:
        if section.type != _RELA or section.info not in addresses:
            continue
        for offset, type, number, addend in _RELOCATION.iter_unpack(source.contents(section)):
            symbol, place = source.symbols[number], addresses[section.info] + offset
            if symbol.section not in addresses or type != _REL64:
                name = source.string(source.symbol_names, symbol.name).decode()
                raise InternalError(f"the code object has a relocation of type {type} against {name!r}")
            struct.pack_into("<q", data, place, addresses[symbol.section] + symbol.value + addend - place)
