"""Takes the shifts that cancel out of the derivative, and with them an online softmax's need for history.

    for j in ...:                                   m, total = (the loop as it is, for its values)
        new = maximum(m, max(s))                    for j in ...:               (for the derivative of `total`)
        total = total * exp(m - new) + f(s, new)        total += f(s, m)
        m = new

Since any running maximum gives the same results, the derivative may use the final one from the start. The rescaling is
then by one, and what remains is a plain sum, whose iterations can run backwards in any order.
"""

from __future__ import annotations

import math

from tilewright import ir
from tilewright.autodiff.transform.loops import values_inside, without_writes
from tilewright.autodiff.transform.shift_forms import Form, RunningMaximum, Shifts, Term
from tilewright.ir import Builder, Value
from tilewright.ir.derivatives import Routine, WithDerivative
from tilewright.language.numerics import exponential
from tilewright.passes.dead_code import backward_slice
from tilewright.passes.rewriter import Rewriter


def detach_shifts(kernel: ir.Kernel) -> dict[Value, Value]:
    """For a kernel that has only `for` loops, and no stores but those that matter.

    For the results of each loop that has become a sum, it gives those of the copy that runs as the loop did.
    """
    shifts, rewriter = Shifts(kernel), Rewriter(kernel)
    settling = [each for shift, each in shifts.running.items() if shift in shifts.free and _only_sums(shifts, each)]
    for shift in shifts.free:
        if shift.op and not any(each.shift is shift for each in settling):
            with rewriter.after(shift.op) as build:
                rewriter.replace_uses(shift, build(WithDerivative(shift)))
    moved: dict[Value, Value] = {}
    for running in settling:
        moved.update(zip(running.loop.results, _settle(rewriter, shifts, running), strict=True))
        kernel.remark(running.loop, "derivative", "the running maximum cancels out, so only its final value is needed")
    return moved


def _terms_of(form: Form, shift: Value) -> dict[Term, float]:
    return {term: weight for term, weight in form.terms.items() if term.shift is shift}


def _only_sums(shifts: Shifts, running: RunningMaximum) -> bool:
    """Early terms may underflow against the final maximum. That does no harm as long as they are only added up."""
    loop, slot, shift = running
    for op in loop.body.walk():
        divides = isinstance(op, ir.Binary | Routine) and any(word in op.attributes[0] for word in ("div", "log"))
        if op.effects & ir.Effect.WRITE or (divides and _terms_of(shifts.of(op.operands[-1]), shift)):
            return False
    weights = [list(_terms_of(shifts.of(carried), shift).values()) for carried in loop.carried]
    if any(weight > 0 for at, each in enumerate(weights) if at != slot for weight in each):
        return False
    unscaled = [value for value, each in zip(loop.body.yields, weights, strict=True) if not each]
    return backward_slice(loop.body, unscaled).isdisjoint((shift, loop.carried[slot]))


def _settle(rewriter: Rewriter, shifts: Shifts, running: RunningMaximum) -> tuple[Value, ...]:
    loop, slot, shift = running
    with rewriter.before(loop) as build:
        finals = build.emit(without_writes(loop, {})).results
        final = build(WithDerivative(finals[slot]))
        is_empty = build.compare("eq", final, -math.inf)
        settled = build.select(is_empty, build.like(final, 0), final)
        has_not_started = build.binary("and", is_empty, build.compare("eq", loop.inits[slot], final))
        rise = build.select(has_not_started, build.like(final, 0), build.binary("sub", settled, loop.inits[slot]))
        inits = [
            init if at == slot else _rescaled(build, init, rise, _terms_of(shifts.of(carried), shift))
            for at, (init, carried) in enumerate(zip(loop.inits, loop.carried, strict=True))
        ]
        ones = {x: build.like(x, 1) for x in _rescalings(shifts, running)}
    with rewriter.changing(loop):
        loop.inits = tuple(inits)
    for old, new in (ones | dict.fromkeys((shift, loop.carried[slot]), settled)).items():
        rewriter.replace_uses(old, new)
    with rewriter.after(loop) as build:
        for at, result in enumerate(loop.results):
            source = result if result.element.is_float and at != slot else None
            rewriter.replace_uses(result, build(WithDerivative(finals[at], source)))
    return finals


def _rescalings(shifts: Shifts, running: RunningMaximum) -> list[Value]:
    """The values that are one if the maximum does not rise."""
    inside = values_inside(running.loop)
    bare = [(x, form) for x, form in shifts.forms.items() if x in inside and form.is_factor and form.is_bare]
    return [x for x, form in bare if not form.at(running.shift, before=False).terms]


def _rescaled(build: Builder, x: Value, rise: Value, terms: dict[Term, float]) -> Value:
    dtype = ir.f64 if x.element is ir.f64 else ir.f32
    for term, weight in terms.items():
        exponent = build.binary("mul", build.cast(rise, dtype), weight)
        for scale in term.scales:
            exponent = build.binary("mul", exponent, build.broadcast(build.cast(scale, dtype), rise.shape))
        factor = build(Routine((exponent,), "exp", dtype, exponential.exp))
        x = build.binary("mul", x, _aligned(build, build.cast(factor, x.dtype), term.axes, x.shape))
    return x


def _aligned(build: Builder, x: Value, axes: tuple[int | None, ...], shape: ir.Shape) -> Value:
    if x.shape:
        x = build(ir.Permute(x, tuple(sorted(range(len(axes)), key=lambda at: axes[at] or 0))))
    return build.broadcast(build.reshape(x, tuple(n if at in axes else 1 for at, n in enumerate(shape))), shape)
