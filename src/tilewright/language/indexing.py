"""`tile[...]`, with NumPy's meaning: `None`, `...`, constant slices, and constant or run-time indices."""

from __future__ import annotations

from typing import Any

from tilewright import ir
from tilewright.errors import CompilationError
from tilewright.language import dtypes
from tilewright.language.arguments import as_int, as_sequence
from tilewright.language.conversion import broadcast, constant, convert, fit, reshaped
from tilewright.language.limits import check_shape
from tilewright.language.operators import select
from tilewright.language.shapes import axis_indices, concatenated, sliced
from tilewright.language.tensor import describe, tensor

_ALL = slice(None)


def _spelled_out(x: tensor, index: Any) -> list[Any]:
    """One entry for each axis of `x`, with the `None`s among them."""
    entries, rank = list(as_sequence(index)), len(x.handle.type.shape)
    if not rank:  # a scalar broadcasts like a tile of one element, so `scalar[:, None]` is harmless
        if not all(entry is None or entry is ... or _is_whole(entry) for entry in entries):
            hint = "to read through a pointer, use tl.load" if x.dtype.is_ptr() else ""
            raise CompilationError("a scalar has no axis to index", hint=hint)
        return [entry for entry in entries if entry is None]
    dots = [at for at, entry in enumerate(entries) if entry is ...]
    missing = rank - sum(entry is not None and entry is not ... for entry in entries)
    if len(dots) > 1:
        raise CompilationError("an index can have only one `...`")
    while missing < 0 and (spare := [at for at, entry in enumerate(entries) if _is_whole(entry)]):
        del entries[spare[-1]]  # Triton ignores a surplus `:`, and kernels rely on that
        missing += 1
    if missing < 0:
        raise CompilationError(f"too many indices for a tile of shape {list(x.shape)}")
    at = next((at for at, entry in enumerate(entries) if entry is ...), len(entries))
    entries[at : at + 1] = [_ALL] * missing
    return entries


def _is_whole(entry: Any) -> bool:
    return isinstance(entry, slice) and entry.start is None and entry.stop is None and entry.step is None


def _positions(entry: Any, extent: int) -> range:
    """What a slice or a constant index selects."""
    if isinstance(entry, slice):
        bounds = [None if at is None else as_int(at, "a slice's bound") for at in (entry.start, entry.stop, entry.step)]
        if bounds[2] == 0:
            raise CompilationError("a slice's step cannot be zero")
        chosen = range(extent)[slice(*bounds)]
        if not chosen:
            raise CompilationError(f"the slice selects nothing from an axis of extent {extent}")
        return chosen
    at = as_int(entry, "a tile's index")
    if not -extent <= at < extent:
        raise CompilationError(f"index {at} is out of range for an axis of extent {extent}")
    return range(at % extent, at % extent + 1)


def _run_time_index(entry: Any, extent: int) -> tensor | None:
    if not isinstance(entry, tensor) or isinstance(entry.known, int):
        return None
    if entry.dtype.family is not dtypes.Family.INTEGER:
        raise CompilationError(
            f"a tile's index must be an integer, not {describe(entry)}", hint="for masks, use tl.where"
        )
    at = convert(entry, dtypes.int32)
    return select(at < 0, at + extent, at) if entry.dtype.is_int_signed() else at


def get_item(x: tensor, index: Any) -> tensor:
    entries = _spelled_out(x, index)
    if sum(isinstance(entry, tensor) and bool(entry.shape) for entry in entries) > 1:
        raise CompilationError("only one axis at a time can be indexed by a tile", hint="see tl.gather")
    shape: list[int] = []
    axis = 0
    for entry in entries:
        if entry is None:
            shape.append(1)
            continue
        extent = x.handle.type.shape[axis]
        if _is_whole(entry):
            shape.append(extent)
        elif (at := _run_time_index(entry, extent)) is not None:
            shape.extend(at.shape)
            picks = reshaped(at, ir.with_extent((1,) * len(x.shape), axis, at.numel)) if at.shape else at
            picks = broadcast(picks, check_shape(ir.with_extent(x.shape, axis, at.numel)))
            x = x.derive(ir.Gather(x.handle, picks.handle, axis))
        else:
            chosen = _positions(entry, extent)
            x = sliced(x, axis, chosen.start, len(chosen), chosen.step)
            if isinstance(entry, slice):
                shape.append(len(chosen))
        axis += 1
    return reshaped(x, check_shape(tuple(shape)))


def with_item(x: tensor, index: Any, value: Any) -> tensor:
    """A copy of `x` in which `x[index]` is `value`."""
    build = x.context
    entries = [entry for entry in _spelled_out(x, index) if entry is not None]
    if any(isinstance(entry, tensor) and entry.shape for entry in entries):
        raise CompilationError("a tile of indices cannot be assigned through", hint="use tl.where")
    chosen = constant(build, True, dtypes.int1)
    regions: list[range | None] = []
    for axis, (entry, extent) in enumerate(zip(entries, x.shape, strict=True)):
        place = axis_indices(build, x.shape, axis)
        at = _run_time_index(entry, extent)
        region = _positions(entry, extent) if at is None else range(0)
        regions.append(region if isinstance(entry, slice) else None)
        if at is not None:
            chosen &= place == at
        elif len(region) < extent:
            chosen &= (place >= min(region)) & (place <= max(region)) & ((place - min(region)) % abs(region.step) == 0)
    patch = fit(build, value, x.dtype, tuple(len(region) for region in regions if region))
    patch = reshaped(patch, tuple(len(region) if region else 1 for region in regions))
    for axis, kept in enumerate(regions):
        if kept and len(kept) > 1:
            patch = _spread_over(patch, axis, kept, x.shape[axis])
    return select(chosen, patch, x)


def _spread_over(patch: tensor, axis: int, region: range, extent: int) -> tensor:
    """Puts the elements of `patch` at the positions `region` of an axis of `extent`, with anything in between."""
    if region.step != 1:
        shape = ir.with_extent(patch.shape, axis, extent)
        source = (axis_indices(patch.context, shape, axis) - region[0]) // region.step
        source = broadcast(source.clamp(0, len(region) - 1), shape)
        return patch.derive(ir.Gather(patch.handle, source.handle, axis))
    for gap, leads in ((region.start, True), (extent - region.stop, False)):
        if gap:
            filler = constant(patch.context, 0, patch.dtype, ir.with_extent(patch.shape, axis, gap))
            patch = concatenated(filler, patch, axis) if leads else concatenated(patch, filler, axis)
    return patch
