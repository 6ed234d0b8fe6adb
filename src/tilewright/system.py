"""All that differs between Linux, Windows and macOS."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

IS_WINDOWS = os.name == "nt"
CUDA_DRIVER = "nvcuda.dll" if IS_WINDOWS else "libcuda.so.1"
HIP_RUNTIMES = (
    ("amdhip64_7.dll", "amdhip64_6.dll") if IS_WINDOWS else ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")
)
OBJECT_SUFFIX = ".obj" if IS_WINDOWS else ".o"

# ---- Libraries


@functools.cache
def c_library() -> ctypes.CDLL:
    """The C library and its maths. Elsewhere than on Windows, it shows all that the process has loaded."""
    return ctypes.CDLL("ucrtbase" if IS_WINDOWS else None)


def address_of(symbol: str) -> int:
    """Of a function or variable of CPython or of the C library."""
    library = ctypes.pythonapi if hasattr(ctypes.pythonapi, symbol) else c_library()
    return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))


def yield_thread() -> Any:
    """The C function that lets another thread run."""
    return ctypes.CDLL("kernel32").SwitchToThread if IS_WINDOWS else c_library().sched_yield


def cuda_toolkit() -> Path:
    return Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")


# ---- The processor


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def processor_name() -> str:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            import winreg

            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
                return winreg.QueryValueEx(key, "ProcessorNameString")[0].strip()
        with open("/proc/cpuinfo", encoding="utf-8") as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


# ---- Processes


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, where processes fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


class cached_property(functools.cached_property[T]):  # noqa: TID251
    """Without the lock of Python 3.11's, which a forked child would inherit from a thread that it does not have."""

    def __init__(self, func: Callable[[Any], T]) -> None:
        super().__init__(func)
        self.lock = contextlib.nullcontext()


def was_forked() -> bool:
    """Did this process come from a fork before Tilewright was imported? Only Linux tells."""
    forked_without_exec = 0x40  # PF_FORKNOEXEC, in the ninth field: proc(5)
    try:
        status = Path("/proc/self/stat").read_bytes()
        return bool(int(status.rpartition(b")")[2].split()[6]) & forked_without_exec)
    except (OSError, ValueError, IndexError):
        return False


def without_console() -> dict[str, Any]:
    """Keywords of `subprocess.Popen` for a child that Ctrl-C does not reach, and that opens no window."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
    return {"start_new_session": True}


# ---- Files


def replace(draft: Path, path: Path) -> None:
    """Windows refuses while a reader or a virus scanner has either file open, which is never for long."""
    for pause in (0.001, 0.01, 0.1, 0.5) if IS_WINDOWS else ():
        with contextlib.suppress(PermissionError):
            return os.replace(draft, path)
        time.sleep(pause)
    return os.replace(draft, path)


# ---- Memory


class Mapping(NamedTuple):
    start: int
    stop: int
    writable: bool
    file: str = ""


def readable_memory() -> list[Mapping]:
    """What the process can touch without dying. Empty where the system does not tell, as on macOS."""
    with contextlib.suppress(OSError):
        return list(_windows_mappings() if IS_WINDOWS else _linux_mappings())
    return []


def _linux_mappings() -> Iterator[Mapping]:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        bounds, permissions, _, _, _, *file = line.split(None, 5)
        start, stop = (int(bound, 16) for bound in bounds.split(b"-"))
        if b"r" in permissions:
            yield Mapping(start, stop, b"w" in permissions, os.fsdecode(b"".join(file)))


class _MemoryBasicInformation(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_uint64) for name in ("base", "allocation", "allocation_protection", "size")),
        *((name, ctypes.c_uint32) for name in ("state", "protection", "type")),
    ]


def _windows_mappings() -> Iterator[Mapping]:
    committed, readable, writable, guard = 0x1000, 0xEE, 0xCC, 0x100  # MEM_COMMIT, and sets of PAGE_* flags
    query, region, address = ctypes.CDLL("kernel32").VirtualQuery, _MemoryBasicInformation(), 0
    while query(ctypes.c_void_p(address), ctypes.byref(region), ctypes.c_size_t(ctypes.sizeof(region))):
        address = region.base + region.size
        if region.state == committed and region.protection & readable and not region.protection & guard:
            yield Mapping(region.base, address, bool(region.protection & writable))
