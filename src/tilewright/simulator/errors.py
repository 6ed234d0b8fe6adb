"""What the simulator raises."""

from typing import Literal

Kind = Literal[
    "assertion",  # a device-side assertion failed, or the kernel trapped
    "deadlock",
    "illegal",  # an operand or a sequence that the instruction set forbids
    "launch",  # the driver would refuse this launch or tensor map
    "misaligned",
    "missing-fence",
    "missing-wait",
    "out-of-bounds",
    "race",
    "read-only",
    "syntax",
    "timeout",
    "unsupported",
]


class SimulationError(Exception):
    """The simulated program is wrong, or uses something that the simulator does not know.

    `file` and `line` point into the kernel's source, and are None if the code carries no line information.
    """

    def __init__(self, kind: Kind, message: str, file: str | None = None, line: int | None = None) -> None:
        super().__init__(kind, message, file, line)
        self.kind, self.message, self.file, self.line = kind, message, file, line

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}: " if self.file else ""
        return f"{place}{self.kind}: {self.message}"


class Fault(Exception):
    """Raised where the instruction at fault is not known; its caller turns it into a SimulationError."""

    def __init__(self, kind: Kind, message: str, thread: int | None = None) -> None:
        super().__init__(message)
        self.kind, self.message, self.thread = kind, message, thread
