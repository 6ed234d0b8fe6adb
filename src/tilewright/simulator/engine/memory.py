"""Global memory, which is the host's own, and each thread's private memory.

Data moves in cells: opaque items of 1 to 32 bytes, naturally aligned. A load of n threads gives n cells.
"""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..errors import Fault
from .lanes import Array

CELL: dict[int, np.dtype] = {size: np.dtype(f"u{size}" if size <= 8 else f"V{size}") for size in (1, 2, 4, 8, 16, 32)}

#: Fills whatever was never written. It is a NaN in every float format of 8 to 64 bits.
JUNK_BYTE = 0xFF

_FIRST_ADDRESS = _PAGE = 4096
_ADDRESS_LIMIT = 1 << 56


@dataclass(frozen=True, slots=True)
class Region:
    """Host memory that a kernel may touch. The caller keeps it alive during the launch."""

    name: str
    address: int
    size: int
    writable: bool = True


class _AddressSpace:
    """Lets NumPy see the whole of the host's address space as one array. Only checked addresses index it."""

    def __init__(self, cell: np.dtype) -> None:
        shape = (_ADDRESS_LIMIT // cell.itemsize,)
        self.__array_interface__ = {"data": (_FIRST_ADDRESS, False), "shape": shape, "typestr": cell.str, "version": 3}


_HOST = {size: np.asarray(_AddressSpace(cell)) for size, cell in CELL.items()}


def thread_at(threads: Array | None, position: int | np.integer) -> int | None:
    return None if threads is None else int(threads[position])


def check_alignment(addresses: Array, alignment: int, what: str, threads: Array | None) -> None:
    if alignment > 1 and int(np.bitwise_or.reduce(addresses)) & (alignment - 1):
        at = (addresses & (alignment - 1) != 0).argmax()
        message = f"{what} at {int(addresses[at]):#x}, which is not a multiple of {alignment}"
        raise Fault("misaligned", message, thread_at(threads, at))


class _Intervals:
    """A union of regions."""

    def __init__(self, regions: Iterable[Region]) -> None:
        self.starts, self.ends = [-(1 << 63)], [-(1 << 63)]
        for region in sorted(regions, key=lambda region: region.address):
            if region.address > self.ends[-1]:
                self.starts.append(region.address)
                self.ends.append(region.address)
            self.ends[-1] = max(self.ends[-1], region.address + region.size)

    def first_outside(self, addresses: Array, sizes: int | Array) -> int | None:
        if isinstance(sizes, int):
            low, high = int(addresses.min()), int(addresses.max())
            if high + sizes <= self.ends[bisect.bisect_right(self.starts, low) - 1]:
                return None
        ends = np.array(self.ends)[np.searchsorted(self.starts, addresses, side="right") - 1]
        outside = (addresses >= ends) | (addresses > ends - sizes)
        return int(outside.argmax()) if outside.any() else None


class GlobalMemory:
    def __init__(self, regions: Iterable[Region]) -> None:
        self.regions = list(regions)
        self._readable = _Intervals(self.regions)
        self._writable = _Intervals(region for region in self.regions if region.writable)

    def check(self, addresses: Array, sizes: int | Array, writes: bool, threads: Array | None) -> None:
        at = (self._writable if writes else self._readable).first_outside(addresses, sizes)
        if at is None:
            return
        address, size = int(addresses[at]), sizes if isinstance(sizes, int) else int(sizes[at])
        access = f"{'write' if writes else 'read'} of {size} bytes at {address:#x}"
        if not self.regions:
            raise Fault("out-of-bounds", f"{access}, but the kernel was given no memory", thread_at(threads, at))
        place = f"{access}: {self.describe(address)}"
        if self._readable.first_outside(addresses[at : at + 1], size) is None:
            raise Fault("read-only", f"{place}, which is read-only", thread_at(threads, at))
        raise Fault("out-of-bounds", f"{place}, which has {self._nearest(address).size} bytes", thread_at(threads, at))

    def _nearest(self, address: int) -> Region:
        return min(self.regions, key=lambda r: max(r.address - address, address - (r.address + r.size - 1)))

    def is_mapped(self, address: int) -> bool:
        """Does the address share a page with some region? A stray read there would do no harm on a GPU."""
        return any(r.address // _PAGE <= address // _PAGE <= (r.address + r.size) // _PAGE for r in self.regions)

    def describe(self, address: int) -> str:
        region = self._nearest(address)
        return f"byte offset {address - region.address} of '{region.name}'"

    def locate(self, addresses: Array, size: int, writes: bool, threads: Array | None) -> tuple[Array, Array]:
        """Checks an access, and returns an array of cells and the indices of the addresses in it."""
        self.check(addresses, size, writes, threads)
        check_alignment(addresses, size, f"global {'write' if writes else 'read'} of {size} bytes", threads)
        return _HOST[size], (addresses - _FIRST_ADDRESS) >> (size.bit_length() - 1)

    def load(self, addresses: Array, size: int, threads: Array | None = None) -> Array:
        cells, index = self.locate(addresses, size, False, threads)
        return cells[index]

    def store(self, addresses: Array, values: Array, threads: Array | None = None) -> None:
        cells, index = self.locate(addresses, values.itemsize, True, threads)
        cells[index] = values

    def span(self, address: int, size: int, writes: bool = False) -> Array:
        """A checked view of contiguous bytes."""
        self.check(np.array([address]), size, writes, None)
        return _HOST[1][address - _FIRST_ADDRESS :][:size]


class LocalMemory:
    """The stack frame of every thread of a block."""

    def __init__(self, threads: int, size: int) -> None:
        self.size = size
        self.frames = np.full((threads, -(-size // 32) * 32), JUNK_BYTE, np.uint8)

    def locate(self, offsets: Array, size: int, threads: Array) -> tuple[Array, Array]:
        outside = (offsets < 0) | (offsets > self.size - size)
        if outside.any():
            at = outside.argmax()
            message = f"access of {size} bytes at offset {offsets[at]} of local memory, which has {self.size} bytes"
            raise Fault("out-of-bounds", message, int(threads[at]))
        check_alignment(offsets, size, f"local access of {size} bytes", threads)
        return self.frames.reshape(-1).view(CELL[size]), (threads * self.frames.shape[1] + offsets) // size
