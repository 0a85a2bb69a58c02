"""The inline elementary functions, as compiled."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest
import torch
from maths_accuracy import (
    BLOCK,
    BLOCKS,
    MOST_ULP,
    block_error,
    compute,
    on_family,
    samples,
    with_neighbours,
    worst_error,
    worst_error_everywhere,
)
from numpy_harness import compile_for_numpy

import axloom
from axloom import pipeline
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Tensor, call, walk
from axloom.ir.index import Var
from axloom.ir.interpret import Evaluator, interpret
from axloom.ir.primitives import PRIMITIVES
from axloom.ir.work import instructions
from axloom.options import Options
from axloom.runtime.cpu.llvm import compile_assembly
from axloom.runtime.cpu.machines import FAMILIES, host_target
from axloom.targets.cpu import passes as cpu
from axloom.targets.cpu.emitter import emit_module
from axloom.targets.cpu.maths import APPROXIMATIONS, EXPANSIONS, EXTREMES, WITH_AVX512

every_function = pytest.mark.parametrize(("name", "dtype"), APPROXIMATIONS, ids=str)
both_widths = pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64], ids=str)


def assert_same_bits(actual, expected):
    assert (
        actual.tobytes() == np.broadcast_to(expected, actual.shape).astype(actual.dtype).tobytes()
    )


@every_function
def test_within_4_ulp(name, dtype):
    if np.finfo(np.longdouble).nmant <= np.finfo(dtype.numpy).nmant:
        pytest.skip("no wider type to compare with")
    error, arguments = worst_error(name, dtype, 30_000)
    assert error <= MOST_ULP, f"{name}{arguments} is {error:.2f} ULP out"


@pytest.mark.skipif(not host_target(1).has("avx512bw"), reason="the other tests cover them")
@pytest.mark.parametrize(
    ("name", "dtype"), [key for key in EXPANSIONS if WITH_AVX512[key] != EXPANSIONS[key]], ids=str
)
def test_the_portable_formulas_that_this_cpu_does_not_use(name, dtype):
    with on_family("avx2"):
        test_within_4_ulp(name, dtype)


@pytest.mark.parametrize("length", [1, 2, 3, 8, 19, 100])
def test_a_result_does_not_depend_on_the_width_of_its_vector(length):
    values, names = (
        np.random.default_rng(0).uniform(0, 5, length).astype("f"),
        ("exp", "log", "erf"),
    )
    build = GraphBuilder()
    x = build.input("x", values.shape, DType.FLOAT32)
    results = [build.pin(build.map(x.shape, lambda i, n=n: call(n, x[i]))) for n in names]
    for name, actual in zip(names, compile_for_numpy(build.finish(results))([values])):
        assert_same_bits(actual, compute(name, DType.FLOAT32, values))


@pytest.mark.parametrize("name", ["exp", "log", "tan", "erf"])
def test_a_slice_of_the_sweep_over_every_float32(name):
    error, _ = worst_error_everywhere(name, [*BLOCKS[::1021], BLOCKS[-1]])
    assert 0.5 < error <= MOST_ULP


@pytest.mark.parametrize(
    ("got", "exact", "ulps"),
    [
        (1 + 5 * 2.0**-23, 1, 5),
        (0, 3 * 2.0**-149, 3),
        (np.inf, 1e39, 0),
        (np.nan, np.nan, 0),
        *((got, exact, np.inf) for got, exact in [(np.nan, 1), (1, np.nan), (np.inf, 1e38)]),
        *((got, exact, np.inf) for got, exact in [(0.0, -0.0), (1, np.inf), (-np.inf, np.inf)]),
    ],
)
def test_the_sweep_sees_one_wrong_element(got, exact, ulps):
    results, references = np.ones(BLOCK, np.float32), np.ones(BLOCK)
    results[-7], references[-7] = got, exact
    assert block_error()(results, references) == ulps


@both_widths
@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        *((name, [0.0, -0.0], 1.0) for name in ("exp", "exp2", "cos", "cosh", "erfc")),
        *((name, [-np.inf, -3e38, -1e9, -1e4, -1419, -1080], 0.0) for name in ("exp", "exp2")),
        *((name, [1024, 1e4, 3e38, np.inf], np.inf) for name in ("exp", "exp2", "expm1", "cosh")),
        *((name, [1], 0.0) for name in ("log", "log2", "log10", "acos", "acosh")),
        ("erfc", [28, 1e30, np.inf], 0.0),
        ("erfc", [-7, -1e30, -np.inf], 2.0),
        ("atanh", [1, -1], [np.inf, -np.inf]),
        *((name, [0.0, -0.0], -np.inf) for name in ("log", "log2", "log10")),
        ("expm1", [-38, -1e4, -np.inf], -1.0),
        ("log1p", [-1], -np.inf),
        *((name, [20, 1e30, np.inf], 1.0) for name in ("tanh", "erf")),
        *((name, [-20, -1e30, -np.inf], -1.0) for name in ("tanh", "erf")),
        ("sin", [math.pi / 2], 1.0),
        ("cos", [math.pi], -1.0),
        ("asin", [1], math.pi / 2),
        ("acos", [0.0, -0.0], math.pi / 2),
        ("acos", [-1], math.pi),
        ("atan", [1], math.pi / 4),
        ("atan", [1e30, np.inf], math.pi / 2),
        *(
            (name, [0.0, -0.0, 1e-30, -1e-44], [0.0, -0.0, 1e-30, -1e-44])
            for name in (
                "expm1",
                "log1p",
                "sinh",
                "tanh",
                "sin",
                "tan",
                "asin",
                "atan",
                "asinh",
                "atanh",
            )
        ),
    ],
)
def test_exact_values(name, dtype, arguments, expected):
    assert_same_bits(compute(name, dtype, arguments), expected)


@both_widths
def test_powers_of_the_base_have_whole_logarithms(dtype):
    limits = np.finfo(dtype.numpy)
    exponents = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    assert_same_bits(compute("exp2", dtype, exponents), np.ldexp(1.0, exponents))
    assert_same_bits(compute("log2", dtype, np.ldexp(1.0, exponents)), exponents)
    exponents = np.arange(int(np.log10(limits.tiny)), int(np.log10(limits.max)) + 1)
    assert_same_bits(compute("log10", dtype, [float(f"1e{n}") for n in exponents]), exponents)


def test_exp_and_log_agree_on_e():
    assert compute("exp", DType.FLOAT64, 1) == math.e
    assert compute("log", DType.FLOAT64, math.e) == 1


@both_widths
def test_a_power_that_the_type_can_hold_is_exact(dtype):
    limit = 2 ** (np.finfo(dtype.numpy).nmant + 1)
    cases = [(x, n, x**n) for x in range(-300, 301) for n in range(54) if abs(x**n) < limit]
    cases += [(x * x, 0.5, x) for x in range(2000)] + [(x * x, 1.5, x**3) for x in range(200)]
    cases += [(2, n, Fraction(2) ** n) for n in range(-149, 128)]
    x, y, expected = np.array(cases, np.float64).T
    assert_same_bits(compute("pow", dtype, x, y), expected)
    values = np.random.default_rng(0).standard_normal(10_000).astype(dtype.numpy)
    assert_same_bits(compute("pow", dtype, values, 1), values)


@both_widths
def test_the_compass_points_and_whole_hypotenuses_are_exact(dtype):
    y, x = [0, 2, 2, 2, 0, -2, -2, -2], [2, 2, 0, -2, -2, -2, 0, 2]
    assert_same_bits(compute("atan2", dtype, y, x), np.arctan2(y, x))
    assert_same_bits(compute("hypot", dtype, [3, -12, 0, 0], [4, 5, -7, 0]), [5, 13, 7, 0])


@both_widths
@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_never_beyond_one(name, dtype):
    assert 1 - 1e-9 <= np.abs(compute(name, dtype, np.linspace(-21, 21, 400_000))).max() <= 1


@both_widths
@pytest.mark.parametrize("name", sorted({name for name, dtype in EXTREMES if dtype.is_float}))
def test_an_extreme_argument_does_not_change_its_neighbours(name, dtype):
    calm = np.random.default_rng(0).uniform(0, 9, (PRIMITIVES[name].arity, 999))
    mixed = calm.copy()
    mixed[:, ::2] = np.inf
    assert_same_bits(compute(name, dtype, *mixed)[1::2], compute(name, dtype, *calm)[1::2])


@both_widths
def test_remainders_of_floats_are_exact(dtype):
    random, count = np.random.default_rng(0), 20_000
    divisors = random.uniform(0.01, 9, count).astype(dtype.numpy)
    multiples = divisors * np.rint(2 ** random.uniform(0, 60, count))
    near_multiples = with_neighbours(multiples, dtype, 1), divisors.repeat(3)
    with np.errstate(all="ignore"):
        for sample in (*samples("remainder", dtype, count), near_multiples):
            x, y = (np.asarray(each).astype(dtype.numpy).ravel() for each in sample)
            actual, expected = compute("remainder", dtype, x, y), np.fmod(x, y)
            assert_same_bits(*(np.where(np.isnan(v), np.nan, v) for v in (actual, expected)))


@both_widths
def test_floor_division_and_modulo_have_the_bits_of_numpy_and_eager(dtype):
    def divided(x, y):
        return x // y, x % y, x // 0.05, x % -6.2831853

    def assert_same(actual, expected, where=...):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*(np.where(np.isnan(v), np.nan, v)[where] for v in pair))

    with np.errstate(all="ignore"):
        sets = [[np.ravel(each) for each in pair] for pair in samples("remainder", dtype, 5000)]
        x, y = np.concatenate(sets, axis=1).astype(dtype.numpy)
        assert_same(axloom.jit(divided, strict=True)(x, y), divided(x, y))
        # Eager's vector code gives NaN where the quotient nearly overflows.
        is_tame = np.maximum(abs(x / y), abs(x)) < np.finfo(dtype.numpy).max / 1e9
    tensors = torch.from_numpy(x), torch.from_numpy(y)
    runs = torch.compile(divided, backend="axloom"), divided
    assert_same(*([each.numpy() for each in run(*tensors)] for run in runs), is_tame)


@both_widths
def test_cube_roots(dtype):
    cube_root = axloom.jit(lambda x: np.cbrt(x), strict=True)
    with np.errstate(all="ignore"):
        x = np.concatenate([each for (each,) in samples("sqrt", dtype, 20_000)]).astype(dtype.numpy)
        expected = np.cbrt(x.astype(np.longdouble))
    np.testing.assert_allclose(cube_root(x), expected, rtol=1.5 * np.finfo(dtype.numpy).eps)
    whole = np.arange(-250, 251).astype(dtype.numpy)
    assert_same_bits(cube_root(whole**3), whole)


@pytest.mark.parametrize("dtype", [each for each in DType if each.is_integer], ids=str)
@pytest.mark.parametrize("name", ["quotient", "remainder"])
def test_division_of_integers_is_exact(name, dtype):
    random, width = np.random.default_rng(0), 8 * dtype.itemsize

    def any_length():
        values = np.frombuffer(random.bytes(20_000 * dtype.itemsize), dtype.numpy)
        return values >> random.integers(width, size=len(values)).astype(dtype.numpy)

    edges = [(sign << n) + step for sign in (1, -1) for n in range(width) for step in (-1, 0, 1)]
    edges = np.array([each % 2**width for each in edges], np.uint64).astype(dtype.numpy)
    a, b = any_length(), any_length()
    multiple = (a >> width // 2) * (b >> width // 2), b >> width // 2
    for x, y in ((a, b), multiple, (multiple[0] - 1, multiple[1]), np.meshgrid(edges, edges)):
        x, y = x[y != 0], y[y != 0]
        with np.errstate(all="ignore"):
            assert_same_bits(compute(name, dtype, x, y), PRIMITIVES[name].reference(x, y))


@both_widths
def test_masked_scores_never_underflow(dtype):
    limits = np.finfo(dtype.numpy)
    values = np.array([-np.inf, limits.min, -1e4], dtype.numpy)
    x, i = Tensor("x", values.shape, dtype), Var("i", len(values))
    evaluator = Evaluator({x: values}, {i: np.arange(len(values))})
    steps = [e for e in walk([APPROXIMATIONS["exp", dtype](x[i])]) if isinstance(e, Call)]
    products = [e for e in steps if e.op == "mul" and not evaluator(e).any()]
    assert products
    for product in products:
        assert any(not evaluator(factor).any() for factor in product.args)
    for value in (evaluator(e) for e in steps if e.dtype.is_float):
        assert np.all((value == 0) | (np.abs(value) >= limits.tiny))


@pytest.mark.parametrize(("name", "dtype"), EXPANSIONS, ids=str)
def test_the_price_is_near_the_length_of_the_expansion(name, dtype):
    arguments = [Tensor("x", (), dtype)[()] for _ in range(PRIMITIVES[name].arity)]
    expansion = instructions([EXPANSIONS[name, dtype](*arguments)])
    assert expansion / 2 <= instructions([call(name, *arguments)]) <= expansion * 2


@pytest.mark.parametrize("family", FAMILIES)
def test_no_family_calls_the_c_library(family):
    build, target, options = GraphBuilder(), FAMILIES[family], Options()
    x = build.input("x", (1024,), DType.FLOAT64)
    names = [name for name, dtype in EXPANSIONS if dtype is DType.FLOAT64]
    total = build.map(x.shape, lambda i: sum(call(n, *[x[i]] * PRIMITIVES[n].arity) for n in names))
    (kernel,) = pipeline.fuse(build.finish([build.pin(total)]), options, target).steps
    source = emit_module(cpu.loop_nest(*kernel.clusters, options, target), target)
    assembly = compile_assembly(source, target)
    called = re.findall(r"^\s+(?:callq|bl)\s+([\w.]+)", assembly, re.MULTILINE)
    assert called
    assert all(name.startswith("extreme.") for name in called)


@both_widths
def test_constant_and_uniform_arguments(dtype):
    values = np.random.default_rng(0).uniform(0.1, 9, 37).astype(dtype.numpy)
    build = GraphBuilder()
    x = build.input("x", values.shape, dtype)
    elements = [
        lambda i: call("pow", x[i], 2.5),
        lambda i: call("pow", 10, x[i]),
        lambda i: call("atan2", x[0], x[i]) + call("tan", x[1]) * call("log10", x[2]),
        lambda i: call("hypot", x[i], math.inf),
    ]
    graph = build.finish([build.pin(build.map(x.shape, element)) for element in elements])
    for actual, expected in zip(compile_for_numpy(graph)([values]), interpret(graph, [values])):
        np.testing.assert_allclose(actual, expected, rtol=16 * np.finfo(dtype.numpy).eps)
