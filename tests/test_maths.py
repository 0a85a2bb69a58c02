"""The inline float32 functions against float64."""

import math

import numpy as np
import pytest

from axloom.ir.dtype import DType
from axloom.ir.evaluate import Evaluator
from axloom.ir.expr import Call, Tensor, walk
from axloom.ir.index import Var
from axloom.ir.primitives import PRIMITIVES
from axloom.targets.cpu.maths import APPROXIMATIONS, VALID_BELOW

FLOAT32 = np.finfo(np.float32)
SENSITIVE_RANGES = {
    "exp": [(-2, 2), (-105, -86), (86, 90), (-90, 90)],
    "expm1": [(-1.1, 1.1), (-21, 21), (86, 90)],
    "log": [(0.5, 2), (0.99, 1.01), (0, 3e-38)],
    "log1p": [(-1, 1.5), (-1e-6, 1e-6), (-1, -0.999)],
    "tanh": [(-0.6, 0.6), (-11, 11)],
    "erf": [(-1, 1), (-4.5, 4.5)],
    "sin": [(-7, 7), (-(2**17), 2**17)],
    "cos": [(-7, 7), (-(2**17), 2**17)],
}
every_function = pytest.mark.parametrize("name", APPROXIMATIONS)


def approximate(name, values):
    values = np.asarray(values, np.float32)
    x, i = Tensor("x", values.shape, DType.FLOAT32), Var("i", len(values))
    return Evaluator({x: values}, {i: np.arange(len(values))})(APPROXIMATIONS[name](x[i]))


def ulp_errors(name, values):
    """Infinite where a NaN, an infinity or a sign is wrong."""
    got = approximate(name, values)
    with np.errstate(all="ignore"):
        exact = PRIMITIVES[name].reference(values.astype(np.float64))
        rounded = exact.astype(np.float32)
        ulp = np.ldexp(1.0, np.frexp(np.maximum(np.abs(exact), FLOAT32.tiny))[1] - 24)
        errors = np.where(got == rounded, 0, np.abs(got - exact) / ulp)
    errors[np.isnan(errors) | (np.signbit(got) != np.signbit(exact))] = np.inf
    errors[np.isnan(got) & np.isnan(exact)] = 0
    return errors


def assert_accurate(name, values):
    values = np.asarray(values, np.float32)
    if name in VALID_BELOW:
        values = values[~(np.abs(values) >= VALID_BELOW[name])]
    errors = ulp_errors(name, values)
    assert errors.max() <= 4, f"{name}({values[errors.argmax()]!r}) is {errors.max():.2f} ULP out"


def with_neighbours(values, reach):
    bits = np.asarray(values, np.float32).view(np.int32)[:, None]
    return (bits + np.arange(-reach, reach + 1, dtype=np.int32)).reshape(-1).view(np.float32)


@every_function
def test_accurate_across_all_bit_patterns(name):
    stride = 2**14
    starts = np.arange(0, 2**32, stride, dtype=np.uint32)
    offsets = np.random.default_rng(0).integers(stride, size=len(starts), dtype=np.uint32)
    assert_accurate(name, (starts + offsets).view(np.float32))


@every_function
def test_accurate_in_sensitive_ranges(name):
    random = np.random.default_rng(1)
    for low, high in SENSITIVE_RANGES[name]:
        assert_accurate(name, random.uniform(low, high, 100_000))


@every_function
def test_accurate_around_special_values(name):
    limits = [math.log(FLOAT32.max), math.log(FLOAT32.tiny), math.log(2.0**-150)]
    edges = np.array([0, np.inf, np.nan, math.sqrt(0.5), *limits, *2.0 ** np.arange(-149, 128)])
    assert_accurate(name, with_neighbours([*edges, *-edges], 40))


@pytest.mark.parametrize("name", VALID_BELOW)
def test_accurate_beside_every_zero(name):
    assert_accurate(name, with_neighbours(np.arange(0, VALID_BELOW[name], math.pi / 2), 1))


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("exp", [0.0, -0.0], 1.0),
        ("exp", [-np.inf, FLOAT32.min, -1e9, -1e4, -176, -105], 0.0),
        ("exp", [88.73, 1e4, np.inf], np.inf),
        ("expm1", [-18, -1e4, -np.inf], -1.0),
        ("log", [1], 0.0),
        ("log", [0.0, -0.0], -np.inf),
        ("log1p", [-1], -np.inf),
        ("tanh", [10, 1e30, np.inf], 1.0),
        ("tanh", [-10, -1e30, -np.inf], -1.0),
        ("erf", [4, 1e30, np.inf], 1.0),
        ("erf", [-4, -1e30, -np.inf], -1.0),
        ("cos", [0.0, -0.0, 1e-5], 1.0),
        *((name, [z], z) for name in ("expm1", "log1p", "tanh", "erf", "sin") for z in (0.0, -0.0)),
    ],
)
def test_exact_values(name, arguments, expected):
    assert (
        approximate(name, arguments).tobytes() == np.float32([expected] * len(arguments)).tobytes()
    )


@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_never_beyond_one(name):
    assert np.abs(approximate(name, np.linspace(-11, 11, 400_000))).max() == 1


def test_masked_scores_never_underflow():
    values = np.float32([-np.inf, FLOAT32.min, -1e4])
    x, i = Tensor("x", values.shape, DType.FLOAT32), Var("i", len(values))
    evaluator = Evaluator({x: values}, {i: np.arange(len(values))})
    steps = [e for e in walk([APPROXIMATIONS["exp"](x[i])]) if isinstance(e, Call)]
    products = [
        math.prod(evaluator(a).astype(float) for a in e.args) for e in steps if e.op == "mul"
    ]
    assert products
    for value in (*products, *(evaluator(e) for e in steps if e.dtype.is_float)):
        assert np.all((value == 0) | (np.abs(value) >= FLOAT32.tiny))
