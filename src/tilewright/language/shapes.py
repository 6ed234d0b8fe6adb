"""Builtins that rearrange a tile's elements."""

from __future__ import annotations

import math
from typing import Any

from tilewright import ir
from tilewright.errors import CompilationError
from tilewright.language import conversion
from tilewright.language.arguments import as_axis, as_int, as_sequence, as_shape, spread
from tilewright.language.builtin import builtin
from tilewright.language.context import Context
from tilewright.language.conversion import broadcast_all, promote, reshaped, to_tensor
from tilewright.language.limits import check_shape
from tilewright.language.tensor import describe, tensor


def without_axis(shape: ir.Shape, axis: int) -> ir.Shape:
    return (*shape[:axis], *shape[axis + 1 :])


def sliced(x: tensor, axis: int, start: int, length: int, step: int = 1) -> tensor:
    if length == x.shape[axis] and (step == 1 or length == 1):
        return x
    return x.derive(ir.Slice(x.handle, axis, start, length, step))


def permuted(x: tensor, order: tuple[int, ...]) -> tensor:
    return x if order == tuple(range(len(order))) else x.derive(ir.Permute(x.handle, order))


def concatenated(a: tensor, b: tensor, axis: int) -> tensor:
    check_shape(ir.with_extent(a.shape, axis, a.shape[axis] + b.shape[axis]))
    return a.derive(ir.Concat(a.handle, b.handle, axis))


def axis_indices(build: Context, shape: ir.Shape, axis: int) -> tensor:
    """Each element's index along `axis`, in a tile that broadcasts to `shape`."""
    return tensor(build, build.indices(tuple(shape), axis))


@builtin
def broadcast(build: Context, input: Any, other: Any) -> tuple[tensor, ...]:
    """Both tiles, stretched to their common shape."""
    return tuple(broadcast_all(to_tensor(build, input), to_tensor(build, other)))


@builtin
def broadcast_to(build: Context, input: Any, *shape: Any) -> tensor:
    """Repeats `input` along its axes of extent one, and along new leading axes."""
    return conversion.broadcast(to_tensor(build, input), as_shape(spread(shape)))


@builtin
def reshape(build: Context, input: Any, *shape: Any, can_reorder: bool = False) -> tensor:
    """The same elements, in row-major order, with another shape. One extent may be -1."""
    x = to_tensor(build, input)
    extents = [as_int(extent, "each extent of a shape") for extent in spread(shape)]
    if extents.count(-1) == 1 and math.prod(extents) < 0 and x.numel % math.prod(extents) == 0:
        extents[extents.index(-1)] = x.numel // -math.prod(extents)
    if math.prod(extents) != x.numel:
        raise CompilationError(f"cannot reshape {list(x.shape)} to {extents}: the number of elements differs")
    return reshaped(x, as_shape(tuple(extents)))


@builtin
def view(build: Context, input: Any, *shape: Any) -> tensor:
    """An older name for `reshape`."""
    return reshape.body(build, input, *shape)


@builtin
def ravel(build: Context, x: Any, can_reorder: bool = False) -> tensor:
    """All elements along one axis."""
    return reshape.body(build, x, -1)


@builtin
def item(build: Context, input: Any) -> tensor:
    """The only element of a tile, as a scalar."""
    return reshape.body(build, input, ())


@builtin
def expand_dims(build: Context, input: Any, axis: Any) -> tensor:
    """Adds an axis of extent one, or several. Their positions are counted in the result."""
    x, given = to_tensor(build, input), as_sequence(axis)
    rank = len(x.shape) + len(given)
    new = {as_axis(one, rank) for one in given}
    if len(new) != len(given):
        raise CompilationError(f"expand_dims() was given duplicate axes: {describe(given)}")
    extents = iter(x.shape)
    return reshaped(x, check_shape(tuple(1 if at in new else next(extents) for at in range(rank))))


@builtin
def unsqueeze(build: Context, x: Any, dim: Any) -> tensor:
    """Adds an axis of extent one at `dim`."""
    return expand_dims.body(build, x, dim)


@builtin
def squeeze(build: Context, x: Any, dim: Any) -> tensor:
    """Removes the axis `dim`, which has extent one."""
    x = to_tensor(build, x)
    axis = as_axis(dim, len(x.shape))
    if x.shape[axis] != 1:
        raise CompilationError(f"cannot squeeze axis {axis} of shape {list(x.shape)}: its extent is not 1")
    return reshaped(x, without_axis(x.shape, axis))


@builtin
def permute(build: Context, input: Any, *dims: Any) -> tensor:
    """Reorders the axes: axis k of the result is axis `dims[k]` of `input`."""
    x = to_tensor(build, input)
    order = tuple(as_axis(axis, len(x.shape)) for axis in spread(dims))
    if sorted(order) != list(range(len(x.shape))):
        raise CompilationError(f"{list(order)} does not name each axis of shape {list(x.shape)} once")
    return permuted(x, order)


@builtin
def trans(build: Context, input: Any, *dims: Any) -> tensor:
    """Swaps the last two axes, or with `dims` acts as `permute`."""
    x = to_tensor(build, input)
    rank = len(x.shape)
    if not spread(dims) and rank < 2:
        raise CompilationError(f"only a tile with at least 2 axes can be transposed, not {describe(x)}")
    return permute.body(build, x, spread(dims) or (*range(rank - 2), rank - 1, rank - 2))


@builtin
def cat(build: Context, input: Any, other: Any, can_reorder: bool = False, dim: Any = 0) -> tensor:
    """`input` followed by `other` along `dim`."""
    a, b = to_tensor(build, input), to_tensor(build, other)
    if not a.shape or len(a.shape) != len(b.shape):
        raise CompilationError(f"cat() takes two tiles of the same rank, 1 or more, not {a} and {b}")
    if len(a.shape) > 1 and can_reorder and can_reorder is not True:
        raise CompilationError("the third argument of cat() is `can_reorder`", hint=f"write dim={can_reorder}")
    axis = as_axis(dim, len(a.shape))
    if without_axis(a.shape, axis) != without_axis(b.shape, axis):
        raise CompilationError(f"cannot concatenate {a} and {b} along axis {axis}: their other extents differ")
    common = conversion.common_type(a.dtype, b.dtype)
    return concatenated(conversion.convert(a, common), conversion.convert(b, common), axis)


@builtin
def join(build: Context, a: Any, b: Any) -> tensor:
    """Pairs two tiles along a new last axis of extent 2."""
    a, b = promote(build, a, b)
    shape = (*a.shape, 1)
    return concatenated(reshaped(a, shape), reshaped(b, shape), len(a.shape))


@builtin
def split(build: Context, a: Any) -> tuple[tensor, ...]:
    """The two halves of a last axis of extent 2. It undoes `join`."""
    x = to_tensor(build, a)
    if x.shape[-1:] != (2,):
        raise CompilationError(f"split() takes a tile whose last axis has extent 2, not {describe(x)}")
    return tuple(reshaped(sliced(x, len(x.shape) - 1, half, 1), x.shape[:-1]) for half in (0, 1))


@builtin
def interleave(build: Context, a: Any, b: Any) -> tensor:
    """Alternates the elements of two tiles along their last axis."""
    pairs = join.body(build, a, b)
    return reshaped(pairs, (*pairs.shape[:-2], math.prod(pairs.shape[-2:])))


@builtin
def flip(build: Context, x: Any, dim: Any = None) -> tensor:
    """Reverses the axis `dim`, by default the last."""
    x = to_tensor(build, x)
    axis = as_axis(-1 if dim is None else dim, len(x.shape))
    return sliced(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


@builtin
def gather(build: Context, src: Any, index: Any, axis: Any) -> tensor:
    """Picks elements of `src` along `axis`, as NumPy's `take_along_axis` does."""
    x, index = to_tensor(build, src), to_tensor(build, index)
    if not index.dtype.is_int():
        raise CompilationError(f"gather() takes integer indices, not {index.dtype}")
    axis = as_axis(axis, len(x.shape))
    if len(x.shape) != len(index.shape) or without_axis(x.shape, axis) != without_axis(index.shape, axis):
        raise CompilationError(
            f"gather() needs shapes that agree but for axis {axis}, not {list(x.shape)} and {list(index.shape)}"
        )
    return x.derive(ir.Gather(x.handle, build.cast(index.handle, ir.i32), axis))
