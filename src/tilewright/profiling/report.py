"""One HTML page, with no scripts and nothing to fetch: the kernels, a roofline, and each source beside its costs."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path

from tilewright.costs.listing import cells_of, source_lines
from tilewright.profiling.summary import KernelProfile, Profile, Roofline
from tilewright.profiling.timeline import Timeline

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 760, 300, 50, 20, 44  # of the chart, in its own units
LABEL_WIDTH, LABEL_HEIGHT = 140, 14
OCTAVES = 6  # on each side of the ridge
ROW_HEIGHT, NAME_WIDTH = 22, 120  # of a timeline
MOST_WAITS = 100  # of a warp, in a timeline. The trace has the rest
LOWEST_SHARE, HIGHEST_SHARE = 2.0**-8, 2.0


def report_of(profile: Profile, title: str) -> str:
    style = Path(__file__).with_name("report.css").read_text("utf-8")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}: Tilewright profile</title><style>{style}</style>",
        f"<h1>{escape(title)}</h1><p>{escape(profile.headline)}</p>",
        *_kernels(profile),
        *_chart(profile),
    ]
    for number, own in enumerate(profile.kernels):
        parts += _listing(own, number)
        if own.costs and own.timeline:
            parts += _timeline(own.timeline)
    return "\n".join(parts) + "\n"


def _cells(tag: str, texts: list[str] | tuple[str, ...]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _kernels(profile: Profile) -> Iterator[str]:
    yield f'<div class="scrolls"><table><tr><th class="text">kernel</th>{_cells("th", profile.HEADINGS)}</tr>'
    for number, own in enumerate(profile.kernels):
        name = escape(own.kernel.src.name)
        link = f'<a href="#kernel{number}">{name}</a>' if own.costs else name
        figures = _cells("td", profile.row(own))
        yield f'<tr><td class="text">{link} <small>{escape(own.constants)}</small></td>{figures}</tr>'
    yield "</table></div>"


def _chart(profile: Profile) -> Iterator[str]:
    """Each kernel has roofs of its own, by type and size. The axes are shares of those, so one roof serves all."""
    plotted = [(own, own.roofline) for own in profile.kernels if own.costs and own.roofline and own.roofline.flops]
    if not plotted:
        return
    yield "<h2>Roofline</h2>"
    yield "<p>The kernels that have dots. The roof is what a plain copy and a plain matrix product reach.</p>"
    yield f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="Roofline">'
    for share in (0.01, 0.03, 0.1, 0.3, 1):
        yield f'<line x1="{LEFT}" x2="{WIDTH}" y1="{_y(share)}" y2="{_y(share)}"/>'
        yield f'<text x="{LEFT - 6}" y="{_y(share) + 4}" text-anchor="end">{share:.0%}</text>'
    for ratio, label in (1 / 16, "1/16"), (1 / 4, "1/4"), (1, "the ridge"), (4, "4"), (16, "16"):
        yield f'<text x="{_x(ratio)}" y="{HEIGHT - BOTTOM + 16}" text-anchor="middle">{label}</text>'
    yield f'<text x="{_x(1)}" y="{HEIGHT - 6}" text-anchor="middle">flops for each byte, over the ridge\'s</text>'
    yield f'<text x="{LEFT}" y="12">share of the plain product\'s speed</text>'
    corners = (2.0**-OCTAVES, 2.0**-OCTAVES), (1, 1), (2.0**OCTAVES, 1)
    yield f'<polyline points="{" ".join(f"{_x(ratio)},{_y(share)}" for ratio, share in corners)}"/>'
    labels: list[tuple[int, int]] = []
    for own, roofline in plotted:
        yield _point(own, roofline, own.seconds / profile.kernel_seconds, labels)
    yield "</svg>"


def _point(own: KernelProfile, roofline: Roofline, share: float, labels: list[tuple[int, int]]) -> str:
    """Its label goes below any of `labels` that is in the way, and joins them."""
    x = _x(roofline.product_seconds / max(roofline.copy_seconds, 1e-12))
    y, radius = _y(roofline.product_seconds / roofline.seconds), 4 + 8 * math.sqrt(share)
    name, tip = escape(own.kernel.src.name), escape(f"{own.constants}: {roofline.share:.0%} of the roofline")
    row = y + LABEL_HEIGHT + 6
    while any(abs(x - left) < LABEL_WIDTH and abs(row - top) < LABEL_HEIGHT for left, top in labels):
        row += 2
    labels.append((x, row))
    side = "end" if x > WIDTH / 2 else "start"
    label = f'<line x1="{x}" y1="{y}" x2="{x}" y2="{row}"/>'
    label += f'<text class="name" x="{x}" y="{row}" text-anchor="{side}">&#160;{name}&#160;</text>'
    return f'<circle cx="{x}" cy="{y}" r="{radius:.0f}"><title>{tip}</title></circle>{label}'


def _x(ratio: float) -> int:
    octaves = min(max(math.log2(ratio), -OCTAVES), OCTAVES)
    return round(LEFT + (octaves + OCTAVES) / (2 * OCTAVES) * (WIDTH - LEFT - 14))


def _y(share: float) -> int:
    height = math.log(min(max(share, LOWEST_SHARE), HIGHEST_SHARE) / LOWEST_SHARE, HIGHEST_SHARE / LOWEST_SHARE)
    return round(TOP + (1 - height) * (HEIGHT - TOP - BOTTOM))


def _listing(own: KernelProfile, number: int) -> Iterator[str]:
    """A line is shaded by its share of the time or, where that is unknown, of the instructions."""
    if not (costs := own.costs):
        return
    cells, shares = cells_of(costs), own.shares
    for line, share in shares.items():
        cells[line] = {"time": f"{share:.0%}"} | cells.get(line, {})
    headings = sorted(dict.fromkeys(each for row in cells.values() for each in row), key=lambda each: each != "time")
    notes = collections.defaultdict(list)
    for loss in costs.losses:
        notes[loss.line].append(str(loss))
    about = f"Shaded by time, from {own.samples.total():,} samples." if shares else ""
    if not shares and costs.instructions:
        shares = {line: each.instructions / costs.instructions for line, each in costs.lines.items()}
        about = f"Shaded by instructions, of which there are {costs.instructions:,}."
    yield f'<h2 id="kernel{number}">{escape(own.kernel.src.name)} <small>{escape(own.constants)}</small></h2>'
    yield f"<p>{about or 'It ran too briefly for its time to be shared among its lines.'}</p>"
    yield '<div class="scrolls"><table class="source">'
    file, blanks = None, _cells("td", [""] * (len(headings) + 1))
    for line, text in source_lines(own.kernel, [*cells, *notes]).items():
        if line[0] != file:
            file = line[0]
            yield f'<tr>{_cells("th", [*headings, ""])}<th class="text">{escape(file)}</th></tr>'
        figures = _cells("td", [*(cells.get(line, {}).get(heading, "") for heading in headings), str(line[1])])
        yield f'<tr>{figures}<td class="code" style="--share: {shares.get(line, 0):.1%}">{escape(text)}</td></tr>'
        for note in notes[line]:
            yield f'<tr>{blanks}<td class="text loss">{escape(note)}</td></tr>'
    yield "</table></div>"


def _timeline(timeline: Timeline) -> Iterator[str]:
    """Of the first warp of each warpgroup: its others do much the same."""
    warps = list({warp.number // 4: warp for warp in reversed(timeline.warps)}.values())[::-1]
    cycles = min((warp.waits[MOST_WAITS].start for warp in warps if warp.waits[MOST_WAITS:]), default=0)
    cycles = cycles or max(warp.end for warp in warps)
    scale = (WIDTH - NAME_WIDTH) / cycles

    def bar(row: int, first: int, last: int, kind: str, tip: str) -> str:
        box = f'x="{NAME_WIDTH + first * scale:.1f}" width="{(min(last, cycles) - first) * scale:.1f}"'
        box += f' y="{row * ROW_HEIGHT}" height="{ROW_HEIGHT - 4}"'
        return f'<rect class="{kind.replace(" ", "-")}" {box}><title>{escape(tip)}</title></rect>'

    kinds = dict.fromkeys(wait.site.awaited for warp in warps for wait in warp.waits if wait.start < cycles)
    keys = ", ".join(f'<span class="{kind.replace(" ", "-")}">&#9632;</span> {kind}' for kind in kinds)
    yield f"<p>The first {cycles:,} cycles of one block, and its waits for {keys}.</p>"
    yield f'<svg class="timeline" viewBox="0 0 {WIDTH} {len(warps) * ROW_HEIGHT}" role="img" aria-label="Timeline">'
    for row, warp in enumerate(warps):
        yield f'<text y="{row * ROW_HEIGHT + 13}">{warp.name}</text>'
        yield bar(row, min(warp.start, cycles), warp.end, "working", warp.name)
        for site, first, last in warp.waits:
            if first < cycles:
                yield bar(row, first, last, site.awaited, f"{last - first:,} cycles for {site.awaited} {site.place}")
    yield "</svg>"
