"""Measures the inline functions, as compiled, against a wider type.

A float32 function of one argument is measured at every bit pattern, and the others at samples.
"""

import argparse
import contextlib
import ctypes
import functools
import math
import sys
from unittest import mock

import numpy as np
import torch
from numpy_harness import compile_for_numpy

from axloom import pipeline
from axloom.ir.builder import GraphBuilder
from axloom.ir.combiners import MAX
from axloom.ir.dtype import DType
from axloom.ir.expr import call, select
from axloom.ir.primitives import PRIMITIVES
from axloom.runtime.cpu.machines import FAMILIES
from axloom.targets.cpu.maths import APPROXIMATIONS

MOST_ULP = 4
BLOCK = 1 << 16
BLOCKS = range((1 << 31) // BLOCK)
"""Runs of bit patterns. Each stands for its negatives too."""
PARITY = dict.fromkeys(("sin", "tan", "asin", "atan", "sinh", "tanh", "erf", "asinh", "atanh"), -1)
PARITY |= {"cos": 1, "cosh": 1}

NEAREST_TO_QUARTER_TURNS = 16367173 * 2.0**72, 6381956970095103 * 2.0**797
"""Of all float32, and of all float64."""

SENSITIVE_RANGES = {
    "exp": [(-105, -86), (86, 90), (-746, -707), (707, 711), (-750, 750)],
    "exp2": [(-151, -125), (126, 129), (-1076, -1020), (1022, 1025)],
    "expm1": [(0.3, 0.4), (-45, 45), (86, 90), (707, 711)],
    "sinh": [(0.3, 0.4), (80, 91), (700, 712), (-45, 45)],
    "cosh": [(80, 91), (700, 712), (-45, 45)],
    "tanh": [(-0.6, 0.6), (-21, 21)],
    "erf": [(0, 0.1), (0.4, 2.5)],
    "erfc": [(0, 0.1), (0.4, 2.5), (8, 11), (0, 28), (26, 28), (10, 40)],
    "asinh": [(0, 0.1), (0.2, 0.6)],
    "acosh": [(1, 1.001), (1, 1.2)],
    "atanh": [(0, 0.3), (0.999, 1)],
    "log1p": [(-1e-6, 1e-6), (-1e-15, 1e-15), (-1, -0.999)],
    **{
        name: [(0.5, 2), (0.99, 1.01), (0, 3e-38), (0, 5e-308)] for name in ("log", "log2", "log10")
    },
    **{name: [(-(2**17), 2**17), (-(2**40), 2**40)] for name in ("sin", "cos", "tan")},
    **{name: [(0.45, 0.6), (0.999, 1), (-1, -0.999)] for name in ("asin", "acos", "atan")},
}


def on_family(family):
    """A context in which code is compiled for that family, which this CPU must be able to run."""
    return mock.patch.object(pipeline, "host_target", lambda cores: FAMILIES[family])


def compiled(name, dtype):
    return _compiled(name, dtype, pipeline.host_target(1))


@functools.cache
def _compiled(name, dtype, target):
    build = GraphBuilder()
    shape = (build.symbol("n", 1000),)
    inputs = [build.input(f"x{n}", shape, dtype) for n in range(PRIMITIVES[name].arity)]
    result = build.map(shape, lambda i: call(name, *(x[i] for x in inputs)))
    return compile_for_numpy(build.finish([build.pin(result)]))


def compute(name, dtype, *arguments):
    arrays = [np.array(a, dtype.numpy).ravel() for a in np.broadcast_arrays(*arguments)]
    return compiled(name, dtype)(arrays, (len(arrays[0]),))[0]


class LongDouble(ctypes.c_longdouble):
    """ctypes would round a result of the base class to a Python float."""


def reference(name, arguments):
    if name in ("erf", "erfc") and arguments[0].dtype == np.longdouble:
        kind = ctypes.CFUNCTYPE(LongDouble, ctypes.c_longdouble)
        results = map(kind((f"{name}l", ctypes.CDLL(None))), arguments[0].astype(float).tolist())
        return np.frombuffer(b"".join(map(bytes, results)), np.longdouble)
    return PRIMITIVES[name].reference(*arguments)


def ulp_errors(name, dtype, arguments):
    """Infinite where a NaN, an infinity or a sign is wrong."""
    got, limits = compute(name, dtype, *arguments), np.finfo(dtype.numpy)
    wide = np.float64 if dtype is DType.FLOAT32 else np.longdouble
    with np.errstate(all="ignore"):
        exact = reference(name, [a.astype(wide) for a in arguments])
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
        yield [np.array(NEAREST_TO_QUARTER_TURNS)]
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


@functools.cache
def block_error():
    """The greatest of a block's `ulp_errors`, compiled: NumPy would take most of an hour."""
    build = GraphBuilder()
    results = build.input("results", (BLOCK,), DType.FLOAT32)
    references = build.input("references", (BLOCK,), DType.FLOAT64)

    def error(_, at):
        got, exact = results[at].to(DType.FLOAT64), references[at]
        size = call("max", abs(exact), 2.0**-126).bitcast(DType.INT64)
        ulps = abs(got - exact) / (size & 0x7FF << 52).bitcast(DType.FLOAT64) * 2.0**23
        overflows = abs(got).eq(math.inf) & results[at].eq(exact.to(DType.FLOAT32))
        ulps = select(overflows, 0, ulps)
        is_wrong = ulps.ne(ulps) | call("copysign", got, exact).bitcast(DType.INT64).ne(
            got.bitcast(DType.INT64)
        )
        return [select(got.ne(got) & exact.ne(exact), 0, select(is_wrong, math.inf, ulps))]

    run = compile_for_numpy(build.finish([build.pin(*build.reduce((), (BLOCK,), MAX, error))]))
    return lambda results, references: float(run([results, references])[0])


def block_reference(name, x):
    """PyTorch's float64 function, which is several times as fast as NumPy's."""
    function = getattr(torch, name)
    first, last = function(torch.from_numpy(x[[0, -1]]).double()).tolist()
    # The others are monotonic on each side of zero, and slowest where they are constant.
    if name not in ("sin", "cos", "tan") and repr(first) == repr(last):
        return np.full(BLOCK, first)
    return function(torch.from_numpy(x).double()).numpy()


def worst_error_everywhere(name, blocks=BLOCKS):
    """`worst_error` over all of float32."""
    worst, offsets = (0.0, ()), np.arange(BLOCK, dtype=np.uint32)
    function = compiled(name, DType.FLOAT32)
    for block in blocks:
        x, exact = (offsets + np.uint32(block * BLOCK)).view(np.float32), None
        for argument in (x, -x):
            if exact is not None and name in PARITY:
                exact *= PARITY[name]
            else:
                exact = block_reference(name, argument)
            error = block_error()(function([argument], (BLOCK,))[0], exact)
            if error > worst[0]:
                worst = error, argument
    # The figure itself comes from NumPy, which checks both the reference and the compiled measure.
    errors = ulp_errors(name, DType.FLOAT32, [worst[1]])
    assert math.isclose(errors.max(), worst[0], abs_tol=1e-6), (name, errors.max(), worst[0])
    return float(errors.max()), (worst[1][errors.argmax()].item(),)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", help="all of them, if none is named")
    parser.add_argument("--samples", type=int, default=10**6, help="in each of 5 to 10 sets")
    parser.add_argument("--quick", action="store_true", help="measure every function at samples")
    parser.add_argument("--family", choices=FAMILIES, help="compile for this, not for this CPU")
    options = parser.parse_args()
    if unknown := set(options.functions) - {name for name, _ in APPROXIMATIONS}:
        parser.error(f"not an inline function: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    with on_family(options.family) if options.family else contextlib.nullcontext():
        return max(measured(options)) > MOST_ULP


def measured(options):
    for name, dtype in APPROXIMATIONS:
        if name not in (options.functions or [name]):
            continue
        if dtype is DType.FLOAT32 and PRIMITIVES[name].arity == 1 and not options.quick:
            extent, (error, where) = "every input", worst_error_everywhere(name)
        else:
            extent, (error, where) = "samples", worst_error(name, dtype, options.samples)
        print(f"{name:6} {dtype}  {extent:11}  {error:.2f} ULP at {where}", flush=True)
        yield error


if __name__ == "__main__":
    sys.exit(main())
