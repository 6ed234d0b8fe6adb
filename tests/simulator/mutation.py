"""Deletes synchronisation from a working kernel, to show that the simulator notices."""

import re

from tilewright.simulator import SimulationError

_SYMPTOMS = {"race", "missing-wait", "missing-fence", "deadlock"}


def _uses(ptx, opcode):
    uses = list(re.finditer(rf"(?:@!?%?\w+\s+)?(?<![\w.]){re.escape(opcode)}[\w.:]*\s*([^,;\s]*)[^;]*;", ptx))
    assert uses, f"the kernel has no {opcode}"
    return uses


def _without(ptx, uses):
    for use in reversed(uses):
        stand_in = f"mov.pred {use[1]}, 1;" if "try_wait" in use[0] else ""
        ptx = ptx[: use.start()] + stand_in + ptx[use.end() :]
    return ptx


def single_deletions(ptx, opcode):
    """The PTX without each use of an instruction in turn. A wait that is deleted succeeds at once."""
    return [_without(ptx, [use]) for use in _uses(ptx, opcode)]


def verdict(ptx, error, tolerance):
    """The report that a damaged kernel gets. With none, it must still be right, even with its warps out of step."""
    try:
        in_step = error(ptx)
    except SimulationError as report:
        return report
    assert in_step < tolerance, "a wrong result went unreported"
    assert error(ptx, seed=1) < tolerance, "a wrong result went unreported"
    return None


def assert_caught(ptx, error, tolerance, *opcodes, source=None):
    """Deleting every use of any of these instructions must be reported, with a line of `source` if given."""
    for opcode in opcodes:
        report = verdict(_without(ptx, _uses(ptx, opcode)), error, tolerance)
        assert report is not None, f"nothing was reported without {opcode}"
        overrun = "more arrivals at the mbarrier" in report.message  # a producer that no longer waits
        assert report.kind in _SYMPTOMS or overrun, str(report)
        assert source is None or (report.line and source in str(report)), str(report)
