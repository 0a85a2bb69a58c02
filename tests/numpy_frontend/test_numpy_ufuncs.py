"""Every native ufunc, on the values where implementations differ."""

import numpy as np
import pytest
from numpy_comparison import TOLERANCES

import axloom
from axloom.frontend.numpy.operations.elementwise import UFUNCS

DTYPES = [bool, np.int8, np.uint8, np.int32, np.int64, np.uint64, np.float16, np.float32, float]


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.array([0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, 7, np.inf, -np.inf, np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    extremes = np.array([limits.min, limits.max], dtype)
    return np.concatenate([np.array([0, 1, 2, 3, 7, -1, -2, -7]).astype(dtype), extremes])


def agree(actual, expected, name):
    assert actual.dtype == expected.dtype, name
    if expected.dtype.kind == "f":
        tolerance = TOLERANCES[expected.itemsize]
        np.testing.assert_allclose(actual, expected, tolerance, tolerance / 100, err_msg=name)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=name)


@pytest.mark.parametrize("dtype", DTYPES)
@np.errstate(all="ignore")
def test_each_ufunc_on_each_pair_of_edge_values(dtype):
    a, b = (grid.ravel() for grid in np.meshgrid(edge_values(dtype), edge_values(dtype)))
    expected = {}
    for ufunc, operation in UFUNCS.items():
        if ufunc is np.reciprocal and a.dtype.kind != "f":
            continue  # NumPy's result for 0 depends on the platform.
        try:
            result = ufunc(*(a, b)[: ufunc.nin])
        except (TypeError, ValueError):
            continue
        if not operation.dtypes or result.dtype.name in map(str, operation.dtypes):
            expected[ufunc] = result
    ufuncs = list(expected)
    results = axloom.jit(lambda *xs: [f(*xs[: f.nin]) for f in ufuncs], strict=True)(a, b)
    assert len(results) > 50
    for ufunc, result in zip(ufuncs, results, strict=True):
        agree(result, expected[ufunc], ufunc.__name__)


@pytest.mark.parametrize("dtype", [np.float32, float])
@np.errstate(all="ignore")
def test_constant_powers_keep_the_special_values(dtype):
    def powers(x):
        return [x**p for p in (0, 1, 2, 3, 8, 0.5, 1.5, -0.5, -1.5, -1, -2, -3, 2.5)]

    x = edge_values(dtype)
    for k, (actual, expected) in enumerate(zip(axloom.jit(powers)(x), powers(x), strict=True)):
        agree(actual, expected, str(k))


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint32])
@np.errstate(all="ignore")
def test_integers_divide_by_constants_and_wrap(dtype):
    def results(x):
        divisors = (0, 1, 3, 4) if x.dtype.kind == "u" else (0, 1, 3, 4, -1, -4)
        return [*(x // d for d in divisors), *(x % d for d in divisors), x**5, x ** (x & 63), x * x]

    x = edge_values(dtype)
    for k, (actual, expected) in enumerate(zip(axloom.jit(results)(x), results(x), strict=True)):
        agree(actual, expected, str(k))


@np.errstate(all="ignore")
def test_zeros_keep_their_sign():
    def signs(x):
        return [x % 1, x % -1, x // 9, np.sign(x), np.rint(x), -x, np.sqrt(x), x * 0, np.ceil(x)]

    x = np.array([0.0, -0.0, 2, -2, -0.25])
    for actual, expected in zip(axloom.jit(signs)(x), signs(x), strict=True):
        assert np.array_equal(
            np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0])
        )


@pytest.mark.parametrize("dtype", [np.float32, float])
def test_scipys_activations_are_native(dtype):
    special = pytest.importorskip("scipy.special")

    def activations(x):
        return special.erf(x), special.erfc(x), special.expit(x * 200)

    x = edge_values(dtype)
    for actual, expected in zip(axloom.jit(activations, strict=True)(x), activations(x)):
        agree(actual, expected, "scipy")
