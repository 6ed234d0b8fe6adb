"""Kernels of smooth functions, whose derivatives need more than those of whole numbers do.

Each value is a tile of one shape, with ragged edges, and stays near one in magnitude.
"""

import random

from fuzz.cases import Buffer, Case, Line

UNARY = [
    "tl.sin({})", "tl.sigmoid({})", "tl.erf({})", "tl.exp(-{0} * {0})", "tl.log(1 + {0} * {0})", "tl.abs({})",
    "tl.rsqrt(1 + {0} * {0})", "tl.where({0} > 0, tl.sqrt({0} + 0.1), {0})", "tl.clamp({}, -0.5, 0.75)",
    "tl.softmax({}, 1)", "tl.cumsum({}, 0) / 4", "tl.cumprod(tl.cos({}), 1, True)", "tl.flip({}, 1)", "tl.sort({}, 1)",
    "tl.where(tl.rand(7, at) > 0.3, {}, 0)", "tl.gather({}, (at * 5 + 1) % C, 1)",
    "{0} - tl.max({0}, 1)[:, None]", "{0} * tl.sin(tl.sum({0}, 0))[None, :]", "{0} + tl.min({0})",
    "{0} - tl.reduce({0}, 1, log_add)[:, None] / 4", "tl.associative_scan({}, 0, log_add) / 4",
]  # fmt: skip
BINARY = [
    "({} + {}) / 2", "{} * tl.cos({})", "{} / (1.5 + tl.sin({}))", "tl.maximum({}, {} / 2)",
    "tl.fma({0}, {1}, {1}) / 2", "tl.where(at % 3 == 0, {}, {})", "tl.sin(tl.dot(tl.dot({0}, tl.trans({1})), {0}) / 8)",
    "tl.associative_scan((tl.sigmoid({}), {}), 1, compose, True)[1] / 2",
]  # fmt: skip


def generate(seed):
    return (_Products if seed % 5 == 1 else _Generator)(random.Random(seed)).case()


class _Generator:
    def __init__(self, draw):
        self.draw, self.count, self.arguments = draw, 0, {}
        self.rows, self.columns = draw.choice([2, 3, 4, 16]), draw.choice([2, 4, 5, 8, 16])
        self.grid = draw.choice([(1,), (2,), (3,), (2, 2), (5, 2)])
        self.height = self.rows * self.grid[0] - draw.choice([0, 0, 1])
        self.width = self.columns - draw.choice([0, 0, 1])

    def case(self):
        lines = [
            Line(f"C: tl.constexpr = {self.columns}"),
            Line(
                f"i, j = tl.program_id(0) * {self.rows} + tl.arange(0, {self.rows})[:, None], tl.arange(0, C)[None, :]"
            ),
            Line(f"at, live = i * {self.width} + j, (i < {self.number(self.height)}) & (j < {self.width})"),
            Line(f"own = at + tl.program_id(1) * {self.height * self.width}"),
        ]
        values = [self.load(lines, "0")]
        self.statements(lines, values, self.draw.randint(2, 6), 0, "0")
        for value in values[-2:]:
            self.store(lines, value)
        return Case(lines, self.arguments, self.grid, {"num_warps": self.draw.choice([1, 2, 4])})

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def number(self, value):
        self.arguments[name := self.name("n")] = value
        return name

    def buffer(self, stem, copies=2):
        self.arguments[name := self.name(stem)] = Buffer("float64", copies * self.height * self.width + 1, -1, 1)
        return name

    def assign(self, lines, expression):
        lines.append(Line(f"{(name := self.name('v'))} = {expression}"))
        return name

    def load(self, lines, step):
        size, place = self.height * self.width, self.draw.choice(["own", "at", "j + 0 * i", "at // 2", "at + 1"])
        known = [name for name in self.arguments if name.startswith("x")]
        array = self.draw.choice(known) if known and self.draw.random() < 0.3 else self.buffer("x", 8)
        if self.draw.random() < 0.2:
            return self.assign(lines, f"tl.load({array} + j + ({step}) % 4 * {size}, j < {self.width}) + 0 * at")
        return self.assign(lines, f"tl.load({array} + {place} + ({step}) % 4 * 2 * {size} // 2, live)")

    def store(self, lines, value):
        forms = "tl.store({} + own, {}, live)", "tl.store({} + own, {}, live)", "tl.atomic_add({} + at, {}, live)"
        lines.append(Line(self.draw.choice(forms).format(self.buffer("out"), value)))

    def statements(self, lines, values, count, depth, step):
        for _ in range(count):
            roll, a, b = self.draw.random(), values[-1], self.draw.choice(values)
            if roll < 0.3 and depth < 2:
                nest = self.draw.choice([self.recurrence, self.recurrence, self.online_softmax, self.branch])
                values.append(nest(lines, values, depth + 1, step))
            elif roll < 0.38:
                values.append(self.through_memory(lines, a))
            elif roll < 0.55:
                values.append(self.assign(lines, self.draw.choice(BINARY).format(a, self.load(lines, step))))
            else:
                values.append(self.assign(lines, self.draw.choice(UNARY + BINARY).format(a, b)))

    def through_memory(self, lines, value):
        array = self.buffer("out")
        old = self.assign(lines, f"tl.load({array} + own, live)")
        write = self.draw.choice(["store", "store", "atomic_add"])
        lines.append(Line(f"tl.{write}({array} + own, tl.sin({old} + {value}), live)"))
        return self.assign(lines, f"tl.load({array} + own, live) * {value}") if self.draw.random() < 0.5 else old

    def branch(self, lines, values, depth, step):
        result, blocks = self.name("v"), [[], []]
        for block in blocks:
            inner = list(values)
            self.statements(block, inner, self.draw.randint(0, 2), depth, step)
            block.append(Line(f"{result} = {inner[-1]}"))
        condition = self.draw.choice([f"(tl.program_id(0) + {step}) % 2 == 0", f"tl.sum({values[-1]}) > 0.01"])
        lines.append(Line(f"if {condition}:", blocks=blocks))
        return result

    def recurrence(self, lines, values, depth, step):
        state, index, body = self.assign(lines, values[-1]), self.name("k"), []
        is_sum, length = (
            self.draw.random() < 0.4,
            self.number(self.draw.choice([0, 1, 2, 3, 5, 11] if depth < 2 else [2, 3])),
        )
        inner = [*values, self.load(body, index), *[state] * (not is_sum)]
        self.statements(body, inner, self.draw.randint(1, 2), depth, index)
        body.append(
            Line(f"{state} += {inner[-1]} / 4" if is_sum else f"{state} = tl.sin({inner[-1]} + {inner[len(values)]})")
        )
        if self.draw.random() < 0.3:
            lines.append(Line(f"{index} = 1"))
            lines.append(Line(f"while {index} <= {length}:", blocks=[[*body, Line(f"{index} *= 2")]]))
        else:
            bounds = self.draw.choice([length, f"{length} - 1, -1, -1", f"tl.program_id(0), {length}, 2"])
            lines.append(Line(f"for {index} in range({bounds}):", blocks=[body]))
        return state

    def online_softmax(self, lines, values, depth, step):
        """With the variations that kernels have, some of which keep the maximum from cancelling."""
        pick, query = self.draw.choice, values[-1]
        peak = self.assign(lines, pick([f"tl.full(({self.rows},), -float('inf'), tl.float64)", f"tl.sum({query}, 1)"]))
        norm = self.assign(lines, f"tl.full(({self.rows},), {pick([0, 1])}, tl.float64)")
        total = self.assign(lines, f"tl.zeros(({self.rows}, C), tl.float64)")
        exp, log = pick([("tl.exp", "tl.log"), ("tl.exp2", "tl.log2")])
        scale = pick(["1.0", "0.5", self.assign(lines, f"tl.sigmoid(tl.sum({query}))")])
        for _ in range(pick([1, 1, 2])):
            body, index = [], self.name("k")
            scores = self.assign(body, f"3 * {query} * {self.load(body, index)}")
            if self.draw.random() < 0.5:
                scores = self.assign(body, f"tl.where((j <= i + {index}) | (j == 0), {scores}, -float('inf'))")
            higher = self.assign(body, f"tl.maximum({peak}, tl.max({scores}, 1))")
            shift = self.assign(body, pick([higher, f"tl.where({higher} == -float('inf'), 0, {higher})"]))
            weights = self.assign(body, f"{exp}(({scores} - {shift}[:, None]) * {scale})")
            shrink = self.assign(body, f"{exp}(({peak} - {shift}) * {pick([scale] * 9 + ['0.25'])})")
            body.append(Line(f"{norm} = {norm} * {shrink} + tl.sum({weights}, 1)"))
            body.append(Line(f"{total} = {total} * {shrink}[:, None] + {weights} * {self.load(body, index)}"))
            body.append(Line(f"{peak} = {pick([higher, shift])}"))
            lines.append(Line(f"for {index} in range({self.number(pick([1, 2, 3]))}):", blocks=[body]))
        mean, entropy = f"{total} / {norm}[:, None]", f"({peak} * {scale} + {log}({norm}))[:, None] / 4"
        return self.assign(lines, pick([mean, mean, f"{mean} + {entropy}", f"{mean} + {peak}[:, None] / 4", total]))


class _Products(_Generator):
    """Matmuls and attentions, whose programs share operands. Some variations keep their boxes from being widened."""

    def case(self):
        pick, lines = self.draw.choice, []
        rows, self.size, self.step = pick([4, 8]), pick([4, 8]), pick([2, 2, 4])
        self.grid = pick([(2, 1), (3, 1), (2, 2), (3, 2)])
        self.height, self.width = rows * self.grid[0] - pick([0, 0, 1]), self.size * self.grid[1] - pick([0, 0, 1])
        self.depth = self.step * pick([2, 3, 4, 4, 8]) - pick([0, 0, 1])
        lines.append(Line(f"i = tl.program_id(0) * {rows} + tl.arange(0, {rows})[:, None]"))
        lines.append(Line(f"j = tl.program_id(1) * {self.size} + tl.arange(0, {self.size})[None, :]"))
        lines.append(Line(f"M, N, K = {self.number(self.height)}, {self.width}, {self.number(self.depth)}"))
        lines.append(Line(f"at, live, k = i * N + j, (i < M) & (j < N), tl.arange(0, {self.step})"))
        lines.append(Line(f"total = tl.zeros(({rows}, {self.size}), tl.float64)"))
        lines.append(
            Line(f"peak, norm = tl.full(({rows},), -float('inf'), tl.float64), tl.full(({rows},), 1, tl.float64)")
        )
        arrays = [self.array() for _ in range(3)]
        self.transposed = [array for array in arrays if self.draw.random() < 0.3]
        lines.append(Line(f"query = tl.load({arrays[2]} + at, live)"))
        iteration, cut = pick([self.multiply, self.attend]), pick([2 * self.step, f"tl.program_id(0) * {rows}"])
        for first, last in pick(
            [[(0, "K")], [(0, "K")], [(0, cut), (cut, "K")], [(0, "K"), (0, cut)], [(cut, "K"), (0, "K")]]
        ):
            body = iteration(*arrays[:2])
            if self.draw.random() < 0.15:
                body = [Line(f"if done % {pick([3, 8])} < 4 - tl.program_id(0):", blocks=[body])]
            lines.append(Line(f"for done in range({first}, {last}, {self.step}):", blocks=[body]))
        result = pick(["total / norm[:, None]"] * 2 + ["tl.sin(total / norm[:, None])"])
        lines.append(Line(f"tl.store({self.array('out')} + at, {result}, live)"))
        return Case(lines, self.arguments, self.grid, {"num_warps": pick([1, 2, 4])})

    def array(self, stem="x"):
        self.arguments[name := self.name(stem)] = Buffer("float64", 1600, -1, 1)
        return name

    def rarely(self, usual, *others):
        return self.draw.choice(others) if self.draw.random() < 0.2 else usual

    def varied(self, tile, along):
        """`along` indexes a vector so that it runs along the tile's summed axis."""
        forms = "tl.sin({0})", "{0} * (done + k){1} / 16", "{0} * k{1} / 2", "{0} * (done + 1) / 16"
        masks = "tl.where((done + k){1} % 3 > 0, {0}, 0)", "tl.where(k{1} > 0, {0}, 0)"
        return self.rarely("{0}", *forms, *masks).format(tile, along)

    def positions(self):
        place = self.rarely(
            "done + k", "2 * done + k", "2 * (done + k)", "40 - done - k", "40 - done + k", "done // 2 + k"
        )
        return Line(
            f"n, inside = {place}, {self.rarely('k < K - done', 'done + k < K', 'k < K - 2 * done', 'k <= done')}"
        )

    def by_rows(self, array):
        if array in self.transposed:
            return f"tl.trans(tl.load({array} + tl.trans(j) * 72 + n[None, :], inside[None, :] & tl.trans(j < N)))"
        return f"tl.load({array} + n[:, None] * N + j, inside[:, None] & (j < N))"

    def multiply(self, a, b):
        left = self.varied(f"tl.load({a} + i * 66 + n[None, :], (i < M) & inside[None, :])", "[None, :]")
        return [self.positions(), Line(f"total += tl.dot({left}, {self.varied(self.by_rows(b), '[:, None]')})")]

    def attend(self, keys, values):
        scores = f"tl.dot(query, tl.trans({self.varied(self.by_rows(keys), '[:, None]')}))"
        hidden = self.draw.choice(["{}", "tl.where((n[None, :] <= i) | (k[None, :] == 0), {}, -float('inf'))"])
        return [
            self.positions(),
            Line(f"scores = {hidden.format(scores)}"),
            Line("higher = tl.maximum(peak, tl.max(scores, 1))"),
            Line("weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)"),
            Line(f"total = total * shrink[:, None] + tl.dot(weights, {self.by_rows(values)})"),
            Line("norm, peak = norm * shrink + tl.sum(weights, 1), higher"),
        ]
