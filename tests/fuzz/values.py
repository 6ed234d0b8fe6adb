"""Expressions of known type, shape and magnitude, and the state of a kernel while it is being written."""

import contextlib
import dataclasses
import itertools
import math
from typing import NamedTuple

from fuzz.cases import Buffer, Line

# The magnitude up to which a type holds every whole number, with room to spare in the widest floats.
LIMITS = {
    "int1": 1,
    **{f"int{bits}": 2 ** (bits - 1) - 1 for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": 2**bits - 1 for bits in (8, 16, 32, 64)},
    "float8e4nv": 16,
    "float8e5": 8,
    "bfloat16": 256,
    "float16": 2048,
    "float32": 2**22,
    "float64": 2**30,
}
NUMBERS = ["float32"] * 6 + ["int32"] * 4 + ["float16"] * 3 + ["bfloat16", "int64", "int8"] * 2
NUMBERS += ["float64", "int16", "uint8", "uint16", "uint32", "uint64"]
STORABLE = [*NUMBERS, "int1", "float8e4nv", "float8e5"]


def is_float(dtype):
    return "float" in dtype


def is_unsigned(dtype):
    return dtype.startswith("uint") or dtype == "int1"


def bits(dtype):
    return 8 if "float8" in dtype or dtype == "int1" else int(dtype.lstrip("bfloatuin"))


def wrapped(dtype):
    """The bound of an integer that may be anything."""
    return LIMITS[dtype] + 1


class Expr(NamedTuple):
    """No element's magnitude is above `bound`. The text can be followed by `.to(...)` or an index."""

    text: str
    dtype: str
    shape: tuple[int, ...]
    bound: int

    def __str__(self):
        return self.text

    def but(self, text, **changes):
        result = self._replace(text=text, **changes)
        if is_float(result.dtype):
            assert result.bound <= LIMITS[result.dtype], result
        return result._replace(bound=min(result.bound, wrapped(result.dtype)))

    def tame(self, bound):
        """Within a bound, while still depending on the low bits of every element."""
        assert bound > 0
        if self.bound <= bound or self.dtype == "int1":
            return self
        if not is_float(self.dtype):
            return self.but(f"({self} % {min(bound | 1, bound + 1, LIMITS[self.dtype])})", bound=bound)
        return self.but(f"({self}.to(tl.int32) % {bound | 1}).to(tl.{self.dtype})", bound=bound)

    def to(self, dtype):
        if dtype == self.dtype:
            return self
        x = self.tame(LIMITS[dtype]) if is_float(dtype) else self
        may_wrap = is_unsigned(dtype) and not is_unsigned(x.dtype)
        bound = 1 if dtype == "int1" else wrapped(dtype) if may_wrap else x.bound
        return x.but(f"{x}.to(tl.{dtype})", dtype=dtype, bound=bound)

    def arithmetic(self):
        return self if self.dtype in NUMBERS else self.to("float32" if is_float(self.dtype) else "int32")

    def within(self, bound):
        """Fit for sums or products that make it at most LIMITS / bound times as large. Integers may simply wrap."""
        return self.tame(bound) if is_float(self.dtype) else self


class Axis(NamedTuple):
    """A run of `extent` indices from `start`, into an array axis of `size`."""

    indices: str
    start: str
    extent: int
    size: str
    length: int  # the value of `size`
    overhangs: bool  # may an index reach `size`?
    negative: bool = False  # may one be below zero?
    grid_axis: int | None = None  # programs that differ along it get different indices
    loop: "Scope | None" = None  # whose trips move it
    first: str = ""  # `start` on the first trip
    step: int = 0  # per trip
    wraps: bool = False  # loads take the indices modulo `size`, and only stores are masked


@dataclasses.dataclass(eq=False)
class Scope:
    """A block that is being written, with what it can see."""

    lines: list[Line]
    values: list[Expr]
    axes: list[Axis]
    runs: int = 1  # at most this often per program
    before: list[Line] = dataclasses.field(default_factory=list)  # goes ahead of the statement that holds the block
    last: list[Line] = dataclasses.field(default_factory=list)


class Writer:
    def __init__(self, random, grid):
        self.random, self.grid = random, grid
        self.is_tidy = random.random() < 0.5  # aligned and regular enough for the fastest paths
        self.arguments, self.preamble, self.used = {}, [], set()
        self.scopes = [Scope([], [], [])]
        self._serial = itertools.count()

    @property
    def scope(self):
        return self.scopes[-1]

    def chance(self, probability):
        return self.random.random() < probability

    def rarely(self, probability):
        """The chance of something that keeps an access off the fastest paths."""
        return self.chance(probability / 5 if self.is_tidy else probability)

    def pick(self, *choices):
        return self.random.choice(choices)

    def name(self, stem):
        return f"{stem}{next(self._serial)}"

    def argument(self, stem, spec):
        name = self.name(stem)
        self.arguments[name] = spec
        return name

    def number(self, stem, value):
        """An integer that is known at run time, or now and then at compile time."""
        return str(value) if self.chance(0.25) else self.argument(stem, value)

    def input(self, dtype, size, bound, offset=0):
        bound = min(bound, LIMITS[dtype])
        return self.argument("x", Buffer(dtype, size + offset, 0 if is_unsigned(dtype) else -bound, bound, offset))

    def program(self):
        """This program's number in the whole grid."""
        terms = [f"tl.program_id({axis}) * {math.prod(self.grid[:axis])}" for axis in range(len(self.grid))]
        return f"({' + '.join(terms).replace(' * 1 ', ' ')})".replace(" * 1)", ")")

    def say(self, text, *simpler):
        self.scope.lines.append(Line(text, simpler))

    def define(self, value, *simpler):
        """Names an expression. `simpler` are others of its shape that might do in its place."""
        name, size, offsets = self.name("v"), math.prod(value.shape), dense(value.shape)
        probe = self.argument("probe", Buffer(value.dtype, size * math.prod(self.grid), 0, 0))
        fits = [x for x in simpler if (x.dtype, x.shape) == (value.dtype, value.shape) and x.bound <= value.bound]
        plain = f"tl.load({self.input(value.dtype, size, min(value.bound, 3))} + {offsets})"
        self.scope.lines.append(
            Line(
                f"{name} = {value}",
                tuple(f"{name} = {text}" for text in [*fits, plain]),
                f"tl.store({probe} + {self.program()} * {size} + {offsets}, {name})",
            )
        )
        self.scope.values.append(value._replace(text=name))
        return self.scope.values[-1]

    def take(self, fits=lambda value: True):
        """A visible value, most likely a recent or unused one; None if none fits."""
        found = [value for value in self.scope.values if fits(value)]
        if not found:
            return None
        weights = [(place + 1) * (1 if value.text in self.used else 5) for place, value in enumerate(found)]
        (value,) = self.random.choices(found, weights)
        self.used.add(value.text)
        return value

    @contextlib.contextmanager
    def inside(self, runs):
        outer = self.scope
        self.scopes.append(Scope([], list(outer.values), list(outer.axes), outer.runs * runs))
        yield self.scope
        self.scopes.pop()


def along(text, axis, rank):
    """A one-axis tile as that axis of `rank`."""
    return text if rank == 1 else f"{text}[{', '.join(':' if k == axis else 'None' for k in range(rank))}]"


def dense(shape):
    """Row-major offsets."""
    terms = [along(f"tl.arange(0, {n})", axis, len(shape)) for axis, n in enumerate(shape)]
    scaled = [f"{term} * {math.prod(shape[axis + 1 :])}" for axis, term in enumerate(terms[:-1])]
    return f"({' + '.join(scaled + terms[-1:])})" if shape else "0"
