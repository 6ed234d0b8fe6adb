"""The device maths library, with the names and types of NVIDIA's libdevice, for every target.

Floats of 16 bits are computed in f32 and rounded back. docs/libdevice.md gives each function's accuracy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tilewright.language.builtin import Builtin
from tilewright.language.context import Context
from tilewright.language.dtypes import dtype, float32, float64, int32, int64, uint32, uint64
from tilewright.language.math import abs as _abs
from tilewright.language.numerics import (
    bessel,
    error_function,
    exponential,
    floats,
    gamma,
    integers,
    rounding,
    signatures,
    toolkit,
    trigonometric,
)
from tilewright.language.numerics.signatures import FLOAT, INTEGER, Kind
from tilewright.language.tensor import tensor


def _define(name: str, routine: Callable[..., tensor], about: str, *kinds: Kind) -> Builtin:
    parameters = {f"arg{k}": kind for k, kind in enumerate(kinds or [FLOAT])}
    return signatures.export(__name__, name, routine, about, **parameters)


def _roundings(stem: str, routine: Callable[..., tensor], about: str, *kinds: Kind, **fixed: Any) -> list[Builtin]:
    modes = {"rn": "to nearest", "rz": "towards zero", "rd": "down", "ru": "up"}
    return [
        _define(f"{stem}_{mode}", functools.partial(routine, mode=mode, **fixed), f"{about}, rounded {way}.", *kinds)
        for mode, way in modes.items()
    ]


def _reinterpreting(name: str, source: dtype, to: dtype) -> Builtin:
    return _define(name, functools.partial(integers.reinterpret, to=to), f"The same bits as {to}.", source)


def _pow(build: Context, x: Any, y: Any) -> tensor:
    if isinstance(y, int | float) and y == 2:  # common, and one multiplication is both quicker and correctly rounded
        return signatures.apply(build, "pow", lambda base: toolkit.mul_rn(base, base), {"arg0": FLOAT}, x)
    if isinstance(y, tensor) and y.dtype.is_int():
        return signatures.apply(build, "pow", exponential.power_of_integer, {"arg0": FLOAT, "arg1": INTEGER}, x, y)
    return signatures.apply(build, "pow", exponential.power, {"arg0": FLOAT, "arg1": FLOAT}, x, y)


# ---- Exponentials, logarithms, powers and roots

exp = _define("exp", exponential.exp, "e to the power x.")
exp2 = _define("exp2", exponential.exp2, "2 to the power x.")
exp10 = _define("exp10", exponential.exp10, "10 to the power x.")
expm1 = _define("expm1", exponential.expm1, "exp(x) - 1, accurate near zero.")
log = _define("log", exponential.log, "The natural logarithm.")
log2 = _define("log2", exponential.log2, "The logarithm to base 2.")
log10 = _define("log10", exponential.log10, "The logarithm to base 10.")
log1p = _define("log1p", exponential.log1p, "log(1 + x), accurate near zero.")
pow = signatures.declare(__name__, "pow", "x to a float or integer power.", ("arg0", "arg1"), _pow)
sqrt = _define("sqrt", toolkit.sqrt_rn, "The square root, rounded to nearest.")
rsqrt = _define("rsqrt", exponential.reciprocal_root, "One over the square root.")
cbrt = _define("cbrt", exponential.cbrt, "The cube root.")
rcbrt = _define("rcbrt", exponential.rcbrt, "One over the cube root.")
hypot = _define("hypot", floats.norm, "The length of (x, y), without overflow on the way.", FLOAT, FLOAT)
norm3d = _define("norm3d", floats.norm, "The length of a vector of three.", *[FLOAT] * 3)
norm4d = _define("norm4d", floats.norm, "The length of a vector of four.", *[FLOAT] * 4)
rhypot = _define("rhypot", floats.reciprocal_norm, "One over `hypot`.", FLOAT, FLOAT)
rnorm3d = _define("rnorm3d", floats.reciprocal_norm, "One over `norm3d`.", *[FLOAT] * 3)
rnorm4d = _define("rnorm4d", floats.reciprocal_norm, "One over `norm4d`.", *[FLOAT] * 4)

# ---- Circular and hyperbolic functions

sin = _define("sin", trigonometric.sin, "The sine.")
cos = _define("cos", trigonometric.cos, "The cosine.")
tan = _define("tan", trigonometric.tan, "The tangent.")
sinpi = _define("sinpi", trigonometric.sinpi, "sin(pi x).")
cospi = _define("cospi", trigonometric.cospi, "cos(pi x).")
asin = _define("asin", trigonometric.asin, "The inverse sine.")
acos = _define("acos", trigonometric.acos, "The inverse cosine.")
atan = _define("atan", trigonometric.atan, "The inverse tangent.")
atan2 = _define("atan2", trigonometric.atan2, "The angle of the point (arg1, arg0).", FLOAT, FLOAT)
sinh = _define("sinh", exponential.sinh, "The hyperbolic sine.")
cosh = _define("cosh", exponential.cosh, "The hyperbolic cosine.")
tanh = _define("tanh", exponential.tanh, "The hyperbolic tangent.")
asinh = _define("asinh", exponential.asinh, "The inverse hyperbolic sine.")
acosh = _define("acosh", exponential.acosh, "The inverse hyperbolic cosine.")
atanh = _define("atanh", exponential.atanh, "The inverse hyperbolic tangent.")

# ---- Special functions

erf = _define("erf", error_function.erf, "The error function.")
erfc = _define("erfc", error_function.erfc, "1 - erf(x), accurate in the tail.")
erfcx = _define("erfcx", error_function.erfcx, "exp(x^2) erfc(x).")
erfinv = _define("erfinv", error_function.erfinv, "The inverse of `erf`.")
erfcinv = _define("erfcinv", error_function.erfcinv, "The inverse of `erfc`.")
normcdf = _define("normcdf", error_function.normcdf, "The standard normal distribution function.")
normcdfinv = _define("normcdfinv", error_function.normcdfinv, "The inverse of `normcdf`.")
lgamma = _define("lgamma", gamma.lgamma, "The logarithm of the gamma function's magnitude.")
tgamma = _define("tgamma", gamma.tgamma, "The gamma function.")
j0 = _define("j0", bessel.j0, "Bessel's function of the first kind, of order 0.")
j1 = _define("j1", bessel.j1, "Bessel's function of the first kind, of order 1.")
jn = _define("jn", bessel.jn, "Bessel's function of the first kind, of order arg0.", int32, FLOAT)
y0 = _define("y0", bessel.y0, "Bessel's function of the second kind, of order 0.")
y1 = _define("y1", bessel.y1, "Bessel's function of the second kind, of order 1.")
yn = _define("yn", bessel.yn, "Bessel's function of the second kind, of order arg0.", int32, FLOAT)
cyl_bessel_i0 = _define("cyl_bessel_i0", bessel.i0, "The modified Bessel function of the first kind, of order 0.")
cyl_bessel_i1 = _define("cyl_bessel_i1", bessel.i1, "The modified Bessel function of the first kind, of order 1.")

# ---- Quick forms. Where the IR has no quicker way, they are the full functions.

fast_expf = _define("fast_expf", toolkit.exp_f32, "As `tl.exp`.", float32)
fast_exp10f = _define("fast_exp10f", exponential.quick_exp10, "10 to the power x, less accurate as x grows.", float32)
fast_logf = _define("fast_logf", exponential.log, "As `log`.", float32)
fast_log2f = _define("fast_log2f", exponential.log2, "As `log2`.", float32)
fast_log10f = _define("fast_log10f", exponential.log10, "As `log10`.", float32)
fast_powf = _define("fast_powf", exponential.quick_power, "exp2(y log2(x)).", float32, float32)
fast_sinf = _define("fast_sinf", trigonometric.quick_sin, "The sine of an angle up to 2^17.", float32)
fast_cosf = _define("fast_cosf", trigonometric.quick_cos, "The cosine of an angle up to 2^17.", float32)
fast_tanf = _define("fast_tanf", trigonometric.quick_tan, "The tangent of an angle up to 2^17.", float32)
fast_tanhf = _define("fast_tanhf", exponential.tanh, "As `tanh`.", float32)
fast_dividef = _define("fast_dividef", toolkit.binary("div"), "As `/`.", float32, float32)
rcp64h = _define("rcp64h", lambda x: 1 / x, "One over x.", float64)

# ---- Exact functions of floats

abs = signatures.declare(__name__, "abs", "The magnitude of any number.", ("arg0",), _abs.body)
fma = _define("fma", toolkit.fma, "x * y + z with one rounding.", FLOAT, FLOAT, FLOAT)
floor = _define("floor", toolkit.floor, "Rounds down.")
ceil = _define("ceil", toolkit.ceil, "Rounds up.")
trunc = _define("trunc", toolkit.trunc, "Rounds towards zero.")
rint = _define("rint", toolkit.rint, "Rounds to the nearest whole number, the even one in a tie.")
nearbyint = _define("nearbyint", toolkit.rint, "As `rint`.")
round = _define("round", floats.round_half_away, "Rounds to the nearest whole number, away from zero in a tie.")
llrint = _define("llrint", lambda x: toolkit.rint(x).to(int64), "`rint`, as an int64.")
llround = _define("llround", floats.llround, "`round`, as an int64.")
fmod = _define("fmod", toolkit.binary("rem"), "The remainder with the sign of the dividend.", FLOAT, FLOAT)
remainder = _define("remainder", floats.remainder, "The remainder nearest to zero.", FLOAT, FLOAT)
fdim = _define("fdim", floats.fdim, "x - y, or zero if that is negative.", FLOAT, FLOAT)
copysign = _define("copysign", floats.copysign, "The magnitude of arg0 with the sign of arg1.", FLOAT, FLOAT)
nextafter = _define("nextafter", floats.nextafter, "The float next to arg0 in the direction of arg1.", FLOAT, FLOAT)
ldexp = _define("ldexp", floats.ldexp, "x times 2 to an integer power.", FLOAT, INTEGER)
scalbn = _define("scalbn", floats.ldexp, "As `ldexp`.", FLOAT, INTEGER)
ilogb = _define("ilogb", floats.ilogb, "The binary exponent, as an int32.")
logb = _define("logb", floats.logb, "The binary exponent, as a float.")
saturatef = _define("saturatef", floats.saturate, "Clamps to [0, 1]; NaN gives 0.")
isnan = _define("isnan", lambda x: x != x, "Is it NaN?")
isinf = _define("isinf", lambda x: toolkit.absolute(x) == toolkit.INF, "Is it infinite?")
finitef = _define("finitef", floats.is_finite, "Is it neither infinite nor NaN?")
isfinited = _define("isfinited", floats.is_finite, "As `finitef`.")
signbit = _define("signbit", lambda x: floats.signbit(x).to(int32), "The sign bit, as an int32.")

# ---- Integers

clz = _define("clz", integers.clz, "The number of leading zero bits.", INTEGER)
popc = _define("popc", integers.popc, "The number of one bits.", INTEGER)
ffs = _define("ffs", integers.ffs, "The place of the lowest one bit, counted from 1; 0 if there is none.", INTEGER)
brev = _define("brev", toolkit.bit_reverse, "The bits in reverse order.", INTEGER)
mulhi = _define("mulhi", toolkit.mulhi, "The upper half of the product.", INTEGER, INTEGER)
mul24 = _define("mul24", integers.mul24, "The product of the low 24 bits of each.", INTEGER, INTEGER)
hadd = _define("hadd", integers.hadd, "The mean, rounded down, without overflow.", INTEGER, INTEGER)
rhadd = _define("rhadd", integers.rhadd, "The mean, rounded up, without overflow.", INTEGER, INTEGER)
sad = _define("sad", integers.sad, "abs(x - y) + z.", INTEGER, INTEGER, uint32)
byte_perm = _define("byte_perm", integers.byte_perm, "Four bytes picked from two words.", int32, int32, int32)

# ---- Bits

hiloint2double = _define(
    "hiloint2double", integers.hiloint2double, "The f64 with these upper and lower words.", int32, int32
)
double2hiint = _define("double2hiint", integers.double2hiint, "The upper word of an f64.", float64)
double2loint = _define("double2loint", integers.double2loint, "The lower word of an f64.", float64)
int_as_float = _reinterpreting("int_as_float", int32, float32)
uint_as_float = _reinterpreting("uint_as_float", uint32, float32)
float_as_int = _reinterpreting("float_as_int", float32, int32)
float_as_uint = _reinterpreting("float_as_uint", float32, int32)
longlong_as_double = _reinterpreting("longlong_as_double", int64, float64)
double_as_longlong = _reinterpreting("double_as_longlong", float64, int64)

# ---- Chosen roundings

add_rn, add_rz, add_rd, add_ru = _roundings("add", rounding.add, "The sum", FLOAT, FLOAT)
sub_rn, sub_rz, sub_rd, sub_ru = _roundings("sub", rounding.sub, "The difference", FLOAT, FLOAT)
mul_rn, mul_rz, mul_rd, mul_ru = _roundings("mul", rounding.mul, "The product", FLOAT, FLOAT)
div_rn, div_rz, div_rd, div_ru = _roundings("div", rounding.div, "The quotient", FLOAT, FLOAT)
rcp_rn, rcp_rz, rcp_rd, rcp_ru = _roundings("rcp", rounding.rcp, "One over x", FLOAT)
sqrt_rn, sqrt_rz, sqrt_rd, sqrt_ru = _roundings("sqrt", rounding.sqrt, "The square root", FLOAT)
fma_rn, fma_rz, fma_rd, fma_ru = _roundings("fma", rounding.fused, "x * y + z", *[FLOAT] * 3)
rsqrt_rn = _define("rsqrt_rn", rounding.rsqrt_nearest, "One over the square root, rounded to nearest.", float32)

# ---- Conversions. As in Triton, an unsigned result comes as the signed type with the same bits.


def _conversions(stem: str, source: dtype, to: dtype) -> list[Builtin]:
    return _roundings(stem, rounding.convert, f"Converts {source} to {to}", source, to=to)


double2float_rn, double2float_rz, double2float_rd, double2float_ru = _conversions("double2float", float64, float32)
double2int_rn, double2int_rz, double2int_rd, double2int_ru = _conversions("double2int", float64, int32)
double2uint_rn, double2uint_rz, double2uint_rd, double2uint_ru = _conversions("double2uint", float64, uint32)
double2ll_rn, double2ll_rz, double2ll_rd, double2ll_ru = _conversions("double2ll", float64, int64)
double2ull_rn, double2ull_rz, double2ull_rd, double2ull_ru = _conversions("double2ull", float64, uint64)
float2int_rn, float2int_rz, float2int_rd, float2int_ru = _conversions("float2int", float32, int32)
float2uint_rn, float2uint_rz, float2uint_rd, float2uint_ru = _conversions("float2uint", float32, uint32)
float2ll_rn, float2ll_rz, float2ll_rd, float2ll_ru = _conversions("float2ll", float32, int64)
float2ull_rn, float2ull_rz, float2ull_rd, float2ull_ru = _conversions("float2ull", float32, uint64)
int2float_rn, int2float_rz, int2float_rd, int2float_ru = _conversions("int2float", int32, float32)
uint2float_rn, uint2float_rz, uint2float_rd, uint2float_ru = _conversions("uint2float", uint32, float32)
ll2float_rn, ll2float_rz, ll2float_rd, ll2float_ru = _conversions("ll2float", int64, float32)
ull2float_rn, ull2float_rz, ull2float_rd, ull2float_ru = _conversions("ull2float", uint64, float32)
ll2double_rn, ll2double_rz, ll2double_rd, ll2double_ru = _conversions("ll2double", int64, float64)
ull2double_rn, ull2double_rz, ull2double_rd, ull2double_ru = _conversions("ull2double", uint64, float64)
int2double_rn = _define("int2double_rn", lambda x: x.to(float64), "Converts int32 to fp64, exactly.", int32)
uint2double_rn = _define("uint2double_rn", lambda x: x.to(float64), "Converts uint32 to fp64, exactly.", uint32)

__all__ = [name for name, member in list(globals().items()) if isinstance(member, Builtin)]
