"""What the code generator needs to know about a processor."""

from __future__ import annotations

import dataclasses
import functools
import os

from tilewright.errors import LaunchError
from tilewright.llvm import codegen, host
from tilewright.system import cached_property

CACHE_LINE = 64

_SSE4 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16")
_AVX2 = (*_SSE4, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_VNNI = (*_AVX512, "avx512vnni")
_BF16 = (*_VNNI, "avx512bf16")
_AMX = (*_BF16, "amx-tile", "amx-int8", "amx-bf16")

# The choices of TILEWRIGHT_CPU_ISA: the architecture, LLVM's name for the processor, and its features.
INSTRUCTION_SETS: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "sse2": ("x86_64", "x86-64", ()),
    "sse4": ("x86_64", "x86-64", _SSE4),
    "avx2": ("x86_64", "x86-64-v3", _AVX2),
    "avx512": ("x86_64", "x86-64-v4", _AVX512),
    "avx512vnni": ("x86_64", "x86-64-v4", _VNNI),
    "avx512bf16": ("x86_64", "x86-64-v4", _BF16),
    "amx": ("x86_64", "x86-64-v4", _AMX),
    "neon": ("aarch64", "generic", ("neon",)),
}


@dataclasses.dataclass(frozen=True)
class Machine:
    """A processor that is none of those named here gets 16-byte vectors, which LLVM splits up if it must."""

    triple: str
    cpu: str
    features: str  # as LLVM takes them: "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return feature in self._enabled

    @cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(feature[1:] for feature in self.features.split(",") if feature.startswith("+"))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @cached_property
    def has_avx512(self) -> bool:
        return all(self.has(feature) for feature in ("avx512f", "avx512bw", "avx512dq", "avx512vl"))

    @cached_property
    def has_amx(self) -> bool:
        """Only Linux has a call that tells generated code whether it may use the registers."""
        return "linux" in self.triple and all(map(self.has, _AMX))

    @property
    def multiplies_bytes(self) -> bool:
        return self.has_avx512 and self.has("avx512vnni")

    @property
    def multiplies_bf16(self) -> bool:
        """On a Xeon, AVX-512 bf16 is slower than widening to f32. So it is for AMD, and for those who ask by name."""
        is_wanted = self.cpu.startswith(("znver", "x86-64-v4"))
        return self.has_amx or (self.has_avx512 and self.has("avx512bf16") and is_wanted)

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if self.has("avx2") else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.has_avx512 or self.is_arm else 16

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.has("fma")

    @property
    def converts_f16(self) -> bool:
        return self.is_arm or self.has("f16c")

    @property
    def swaps_16_bytes(self) -> bool:
        """Is there an atomic compare-and-swap of that size?"""
        return self.is_arm or self.has("cx16")

    def masks(self, element_bytes: int) -> bool:
        """Are there masked loads and stores for elements of this size?"""
        return self.has_avx512 or (self.has("avx2") and element_bytes >= 4)

    def gathers(self, element_bytes: int) -> bool:
        """Are there gathers and scatters? Those of AVX2 are often slower than a load per lane, and do not count."""
        return self.has_avx512 and element_bytes >= 4


def named(name: str, triple: str = "") -> Machine:
    """The plainest processor that has one of INSTRUCTION_SETS."""
    architecture, cpu, features = INSTRUCTION_SETS[name]
    return Machine(triple or f"{architecture}-unknown-linux-gnu", cpu, ",".join(f"+{feature}" for feature in features))


@functools.cache
def _native() -> Machine:
    llvm = codegen.binding()
    try:
        features = str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # some systems do not tell
        features = ""
    return Machine(host.triple(), str(llvm.get_host_cpu_name()), features)


def usable_choices() -> list[str]:
    native = _native()

    def is_usable(architecture: str, _: str, features: tuple[str, ...]) -> bool:
        return native.is_arm if architecture == "aarch64" else native.is_x86 and all(map(native.has, features))

    return [name for name, choice in INSTRUCTION_SETS.items() if is_usable(*choice)]


def current() -> Machine:
    """This machine's processor, or as much of it as TILEWRIGHT_CPU_ISA allows."""
    name = os.environ.get("TILEWRIGHT_CPU_ISA", "")
    if name and name not in usable_choices():
        choices = ", ".join(usable_choices()) or "its own"
        raise LaunchError(f"TILEWRIGHT_CPU_ISA is {name!r}, but this processor has only: {choices}")
    return named(name, _native().triple) if name else _native()
