"""Adds readings of the clock to finished PTX, around each instruction that waits. The schedule stays as it was.

The first lane of each warp of the grid's middle block writes one record for each wait. Warps take turns in the buffer,
so one limit serves them all, and every other thread starts at that limit. Nothing branches:

    | warp 0, wait 0 | warp 1, wait 0 | ... | warp 0, wait 1 | ...        a record: clock before, clock after, site
"""

from __future__ import annotations

import codecs
import os
import re
from typing import NamedTuple

from tilewright.costs.sass import Line

RECORD_WORDS, RECORD_BYTES = 4, 16
BUFFER_BYTES = 1 << 20
START, END = "the start", "the end"  # sites that are no waits

_WAITS = {
    "mbarrier.try_wait": "a buffer",
    "wgmma.wait_group": "the tensor cores",
    "cp.async.wait_group": "loads",
    "cp.async.bulk.wait_group": "stores",
    "bar.sync": "other warps",
    "barrier.cluster.wait": "other blocks",
    "ret;": END,
}
_WAIT = re.compile(rf"(?:^|[\s;])({'|'.join(map(re.escape, _WAITS))})")
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"(.*)"', re.MULTILINE)
_LOCATION = re.compile(r"\s*\.loc\s+(\d+) (\d+)")
_PARAMETER = re.compile(r"\.param [^,)]*[^,)\s]")

_PROLOGUE = """
.reg .b32 %tl_at, %tl_before, %tl_after, %tl_site; .reg .b64 %tl_base, %tl_address; .reg .pred %tl_on;
mov.u32 %tl_at, %tid.x; and.b32 %tl_before, %tl_at, 31; setp.eq.u32 %tl_on, %tl_before, 0;
{middle}
shr.u32 %tl_at, %tl_at, 5; mul.lo.u32 %tl_at, %tl_at, {record}; selp.u32 %tl_at, %tl_at, {limit}, %tl_on;
ld.param.u64 %tl_base, [tilewright_timeline];
"""
_MIDDLE = (
    "mov.u32 %tl_before, %ctaid.{0}; mov.u32 %tl_after, %nctaid.{0}; shr.u32 %tl_after, %tl_after, 1; "
    "setp.eq.and.u32 %tl_on, %tl_before, %tl_after, %tl_on;"
)
_BEFORE = "mov.u32 %tl_before, %clock;"
_AFTER = """mov.u32 %tl_after, %clock; mov.u32 %tl_site, {site}; setp.lt.u32 %tl_on, %tl_at, {limit};
cvt.u64.u32 %tl_address, %tl_at; add.u64 %tl_address, %tl_address, %tl_base;
@%tl_on st.global.v4.u32 [%tl_address], {{%tl_before, %tl_after, %tl_site, %tl_site}};
@%tl_on add.u32 %tl_at, %tl_at, {stride};"""


class Site(NamedTuple):
    awaited: str
    line: Line | None

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.line[0])}:{self.line[1]}" if self.line else ""


class Marked(NamedTuple):
    ptx: str
    sites: list[Site]  # a record holds a position in this, plus one


def mark_waits(ptx: str, name: str, position: int, warps: int) -> Marked:
    """The buffer's address becomes the kernel's parameter at `position`."""
    entry = re.search(rf"(?ms)\.entry {re.escape(name)}\((.*?)\).*?^\{{\n(.*?)^\$L__func_end", ptx)
    assert entry is not None
    files = {number: os.fsdecode(codecs.escape_decode(text.encode())[0]) for number, text in _FILE.findall(ptx)}
    sites: list[Site] = []

    def record(site: Site) -> str:
        sites.append(site)
        return _AFTER.format(site=len(sites), limit=BUFFER_BYTES, stride=warps * RECORD_BYTES)

    middle = "\n".join(map(_MIDDLE.format, "xyz"))
    body = [_PROLOGUE.format(middle=middle, record=RECORD_BYTES, limit=BUFFER_BYTES), _BEFORE]
    body.append(record(Site(START, None)))
    line = None
    for text in entry[2].splitlines():
        if location := _LOCATION.match(text):
            line = (files[location[1]], int(location[2])) if int(location[2]) else None
        wait = _WAIT.search(text.partition("//")[0])
        if not (wait and _is_whole(text)):
            body.append(text)
        elif _WAITS[wait[1]] == END:
            body += _BEFORE, record(Site(END, None)), text
        else:
            body += _BEFORE, text, record(Site(_WAITS[wait[1]], line))
    parameters = _PARAMETER.findall(entry[1])
    parameters.insert(position, ".param .u64 tilewright_timeline")
    pieces = ptx[: entry.start(1)], ",\n".join(parameters), ptx[entry.end(1) : entry.start(2)], "\n".join(body)
    return Marked("".join([*pieces, "\n", ptx[entry.end(2) :]]), sites)


def _is_whole(text: str) -> bool:
    """A user's assembly may spread one statement over lines, or guard it. That is left alone."""
    statement = text.strip()
    return statement.endswith((";", "}")) and statement.count("{") == statement.count("}") and statement[0] != "@"
