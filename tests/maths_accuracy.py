"""Measures the inline functions, as compiled, against `long double`.

python tests/maths_accuracy.py [SAMPLES [FUNCTION ...]]
"""

import functools
import math
import sys

import numpy as np
from numpy_harness import compile_for_numpy

from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import call
from axloom.ir.primitives import PRIMITIVES
from axloom.targets.cpu.maths import APPROXIMATIONS

SENSITIVE_RANGES = {
    "exp": [(-105, -86), (86, 90), (-746, -707), (707, 711), (-750, 750)],
    "exp2": [(-151, -125), (126, 129), (-1076, -1020), (1022, 1025)],
    "expm1": [(0.3, 0.4), (-45, 45), (86, 90), (707, 711)],
    "sinh": [(0.3, 0.4), (80, 91), (700, 712), (-45, 45)],
    "cosh": [(80, 91), (700, 712), (-45, 45)],
    "tanh": [(-0.6, 0.6), (-21, 21)],
    "log1p": [(-1e-6, 1e-6), (-1e-15, 1e-15), (-1, -0.999)],
    **{
        name: [(0.5, 2), (0.99, 1.01), (0, 3e-38), (0, 5e-308)] for name in ("log", "log2", "log10")
    },
    **{name: [(-(2**17), 2**17), (-(2**40), 2**40)] for name in ("sin", "cos", "tan")},
    **{name: [(0.45, 0.6), (0.999, 1), (-1, -0.999)] for name in ("asin", "acos", "atan")},
}


@functools.cache
def compiled(name, dtype):
    build = GraphBuilder()
    shape = (build.symbol("n", 1000),)
    inputs = [build.input(f"x{n}", shape, dtype) for n in range(PRIMITIVES[name].arity)]
    result = build.map(shape, lambda i: call(name, *(x[i] for x in inputs)))
    return compile_for_numpy(build.finish([build.pin(result)]))


def compute(name, dtype, *arguments):
    arrays = [np.array(a, dtype.numpy).ravel() for a in np.broadcast_arrays(*arguments)]
    return compiled(name, dtype)(arrays, (len(arrays[0]),))[0]


def ulp_errors(name, dtype, arguments):
    """Infinite where a NaN, an infinity or a sign is wrong."""
    got, limits = compute(name, dtype, *arguments), np.finfo(dtype.numpy)
    wide = np.float64 if dtype is DType.FLOAT32 else np.longdouble
    with np.errstate(all="ignore"):
        exact = PRIMITIVES[name].reference(*(a.astype(wide) for a in arguments))
        exponents = np.frexp(np.maximum(np.abs(exact), limits.tiny))[1]
        errors = np.abs(got - exact) / np.ldexp(wide(1), exponents - limits.nmant - 1)
        errors[np.isinf(got) & (got == exact.astype(dtype.numpy))] = 0
    errors[np.isnan(errors) | (np.signbit(got) != np.signbit(exact))] = np.inf
    errors[np.isnan(got) & np.isnan(exact)] = 0
    return errors


def with_neighbours(values, dtype, reach):
    integer = f"i{dtype.itemsize}"
    patterns = np.asarray(values).astype(dtype.numpy).view(integer)[:, None]
    return (patterns + np.arange(-reach, reach + 1, dtype=integer)).ravel().view(dtype.numpy)


def special_values(dtype):
    limits = np.finfo(dtype.numpy)
    extremes = [float(v) for v in (limits.max, limits.tiny, limits.smallest_subnormal)]
    logarithms = [function(v) for v in extremes for function in (math.log, math.log2)]
    magnitudes = [0, 0.5, 1, 2, 3, math.sqrt(0.5), 2**limits.nmant, np.inf, np.nan]
    values = np.array([*magnitudes, *extremes, *logarithms, *np.sqrt(extremes)])
    return np.concatenate([values, -values])


def samples(name, dtype, count, seed=0):
    """Sets of arguments, of about `count` elements each."""
    random, limits = np.random.default_rng(seed), np.finfo(dtype.numpy)
    arity = PRIMITIVES[name].arity

    def any_bits():
        return np.frombuffer(random.bytes(count * dtype.itemsize), dtype.numpy)

    def any_moderate_size():
        return random.choice([-1, 1], count) * 2 ** random.uniform(-60, 60, count)

    yield [any_bits() for _ in range(arity)]
    yield [any_moderate_size() for _ in range(arity)]
    for low, high in [(-1, 1), (-7, 7), *SENSITIVE_RANGES.get(name, [])]:
        yield [random.uniform(low, high, count) for _ in range(arity)]
    if arity == 2:
        yield np.meshgrid(*[with_neighbours(special_values(dtype), dtype, 2)] * 2)
    else:
        powers = 2.0 ** np.arange(limits.minexp - limits.nmant, limits.maxexp)
        yield [with_neighbours([*special_values(dtype), *powers, *-powers], dtype, 8)]
    if name in ("sin", "cos", "tan"):
        turns = np.concatenate([np.arange(85_000), random.integers(2**40, size=count)])
        yield [with_neighbours(turns * np.arccos(np.longdouble(0)), dtype, 1)]
    if name == "pow":
        # The error of the logarithm counts most where the result nearly leaves the range.
        result_exponents = random.uniform(limits.minexp - limits.nmant, limits.maxexp, count)
        for x in (random.uniform(0.5, 2, count), random.normal(1, 1e-4, count), abs(any_bits())):
            yield [x, result_exponents / np.log2(x)]
        yield [random.uniform(-7, 7, count), random.integers(-40, 40, count)]


def worst_error(name, dtype, count):
    """In ULP, and the arguments that give it."""
    worst = 0.0, ()
    with np.errstate(all="ignore"):
        for sample in samples(name, dtype, count):
            arguments = [np.asarray(a).astype(dtype.numpy).ravel() for a in sample]
            # The C library's pow and hypot treat a signalling NaN unlike a quiet one.
            arguments = [np.where(np.isnan(a), np.copysign(np.nan, a), a) for a in arguments]
            errors = ulp_errors(name, dtype, arguments)
            if errors.max() > worst[0]:
                worst = float(errors.max()), tuple(a[errors.argmax()].item() for a in arguments)
    return worst


if __name__ == "__main__":
    for name, dtype in APPROXIMATIONS:
        if name in (sys.argv[2:] or [name]):
            error, where = worst_error(name, dtype, int(sys.argv[1]) if sys.argv[1:] else 10**6)
            print(f"{name:6} {dtype}  {error:.2f} ULP at {where}", flush=True)
