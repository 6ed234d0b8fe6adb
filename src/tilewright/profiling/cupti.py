"""CUPTI's sampling of program counters, through ctypes. Numbers and layouts are from CUDA 13's cupti_pcsampling.h."""

from __future__ import annotations

import collections
import ctypes
import functools
import sys
from ctypes import POINTER, byref, c_char_p, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from tilewright import system
from tilewright.errors import TilewrightError

PERIOD = 15  # each multiprocessor samples one warp every 2**PERIOD cycles
MOST_COUNTERS = 20_000  # that one buffer holds
_NAME_BYTES = 128
_PERIOD, _STALL_REASONS, _DATA_BUFFER = 1, 2, 8  # CUpti_PCSamplingConfigurationAttributeType


class CuptiError(TilewrightError):
    """The library is missing, or refused a call."""


class _Stall(ctypes.Structure):
    _fields_ = [("reason", c_uint32), ("samples", c_uint32)]


class _Counter(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("checksum", c_uint64),
        ("offset", c_uint64),
        ("function_index", c_uint64),  # 4 bytes and padding
        ("function_name", c_void_p),
        ("stall_count", c_size_t),
        ("stalls", POINTER(_Stall)),
        ("correlation", c_uint32),
    ]


class _Buffer(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("capacity", c_size_t),
        ("samples", c_uint64),
        ("dropped", c_uint64),
        ("count", c_size_t),
        ("remaining", c_size_t),
        ("range", c_uint64),
        ("counters", POINTER(_Counter)),
        ("foreign_samples", c_uint64),
        ("is_full", c_uint8),
    ]


class _Attribute(ctypes.Structure):
    _fields_ = [("kind", c_uint32), ("status", c_uint32), ("words", c_uint64 * 3)]


@functools.cache
def _library() -> ctypes.CDLL:
    folders = [Path(entry, "nvidia/cu13/lib") for entry in sys.path if entry]
    folders += system.cuda_toolkit() / "extras/CUPTI/lib64", system.cuda_toolkit() / "lib64"
    found = (str(path) for folder in folders if (path := folder / "libcupti.so.13").exists())
    try:
        return ctypes.CDLL(next(found, "libcupti.so.13"))
    except OSError:
        raise CuptiError("CUPTI 13 was not found", hint="install nvidia-cuda-cupti") from None


def _call(name: str, *words: int) -> Any:
    """Each function takes one structure of 8-byte fields, the first of which is its size."""
    fields = (c_uint64 * (len(words) + 1))(8 * (len(words) + 1), *words)
    if status := getattr(_library(), name)(fields):
        text = c_char_p(b"an unknown error")
        _library().cuptiGetResultString(status, byref(text))
        raise CuptiError(f"{name} failed with {(text.value or b'').decode()}")
    return fields


def checksum_of(cubin: bytes) -> int:
    image = ctypes.create_string_buffer(cubin, len(cubin))
    return _call("cuptiGetCubinCrc", len(cubin), ctypes.addressof(image), 0)[3]


def _new_buffer(reasons: int) -> _Buffer:
    counters = (_Counter * MOST_COUNTERS)()
    for counter in counters:
        counter.size, counter.stalls = ctypes.sizeof(_Counter), (_Stall * reasons)()
    return _Buffer(size=ctypes.sizeof(_Buffer), capacity=MOST_COUNTERS, counters=counters)


class Sampling:
    """Samples every kernel of one context, from now until `stop`."""

    def __init__(self, context: int) -> None:
        self._context = context
        self.samples: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        """By a cubin's checksum, and then by the instruction's offset."""
        self._call("Enable")
        try:
            reasons = self._stall_reasons()
            self._filling, self._fetched = _new_buffer(len(reasons)), _new_buffer(len(reasons))
            attributes = (_Attribute * 3)(
                _Attribute(_PERIOD, 0, (PERIOD,)),
                _Attribute(_STALL_REASONS, 0, (len(reasons), ctypes.addressof(reasons))),
                _Attribute(_DATA_BUFFER, 0, (ctypes.addressof(self._filling),)),
            )
            self._call("SetConfigurationAttribute", len(attributes), ctypes.addressof(attributes))
        except CuptiError:
            self._call("Disable")
            raise

    def _call(self, name: str, *words: int) -> None:
        _call(f"cuptiPCSampling{name}", 0, self._context, *words)

    def _stall_reasons(self) -> Any:
        """Those that count each sample once. Running is one of them."""
        count = c_size_t()
        self._call("GetNumStallReasons", ctypes.addressof(count))
        indices = (c_uint32 * count.value)()
        names = [ctypes.create_string_buffer(_NAME_BYTES) for _ in indices]
        pointers = (c_void_p * len(names))(*map(ctypes.addressof, names))
        self._call("GetStallReasons", len(names), ctypes.addressof(indices), ctypes.addressof(pointers))
        wanted = [
            index
            for index, name in zip(indices, names, strict=True)
            if b"issue_stalled" in name.value and not name.value.endswith(b"not_issued")
        ]
        return (c_uint32 * len(wanted))(*wanted)

    def fetch(self) -> None:
        while True:
            self._call("GetData", ctypes.addressof(self._fetched))
            self._add(self._fetched)
            if not (self._fetched.count and self._fetched.remaining):
                return

    def stop(self) -> None:
        try:
            self.fetch()
        finally:
            self._call("Disable")  # which leaves the last samples in the buffer that it was given
        self._add(self._filling)

    def _add(self, buffer: _Buffer) -> None:
        for counter in buffer.counters[: buffer.count]:
            stalls = counter.stalls[: counter.stall_count]
            self.samples[counter.checksum][counter.offset] += sum(stall.samples for stall in stalls)
