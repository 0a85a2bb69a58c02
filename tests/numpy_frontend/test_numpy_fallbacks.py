"""What cannot be compiled runs in NumPy, once, with one warning; under `strict` it is an error."""

import copy

import numpy as np
import pytest
from numpy_comparison import arrays, assert_same, check, program

import axloom
from axloom.errors import EscapedTracerError, FallbackError, FallbackWarning

pytestmark = pytest.mark.filterwarnings("error", "default::RuntimeWarning")
CALLS = 0


def branches(x):
    x += 1
    if x.sum() > 0:
        return x * 2
    return x


def masks(x):
    x += 1
    return x[x > 0]


def finds_distinct(x):
    x += 1
    return np.unique(x)


def converts(x):
    x += 1
    return float(x.sum())


def unwraps(x):
    x += 1
    return np.unwrap(x * 2, axis=1) + 1


def swallows(x):
    try:
        return x if x.any() else -x
    except BaseException:
        return None


def raises_on_overflow(x):
    x += 1
    with np.errstate(over="raise"):
        return np.exp(x)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (branches, "np.where"),
        (masks, "where=mask"),
        (finds_distinct, "unique cannot be compiled"),
        (converts, "convert it outside"),
        (unwraps, "unwrap"),
        (swallows, "branches on"),
        (raises_on_overflow, "floating-point errors"),
    ],
)
def test_one_warning_names_the_line_and_strict_refuses(function, words):
    jitted, line = axloom.jit(function), function.__code__.co_firstlineno + 2
    with pytest.warns(FallbackWarning, match=words) as caught:
        for rows in (5, 5, 7, 9):
            check(jitted, arrays(rows)["x"])
    (warning,) = caught
    assert (warning.filename, warning.lineno) == (__file__, line)
    assert f"{__file__}:{line}" in str(warning.message)

    x = np.zeros((2, 2))
    with pytest.raises(FallbackError, match=f"{__file__}:{line}"):
        axloom.jit(function, strict=True)(x)
    (fallback,) = axloom.explain(function, x).fallbacks
    assert fallback.lines[0].line == line
    assert not x.any()


@pytest.mark.parametrize(
    "source",
    [
        "np.unwrap(x, axis=0) + np.nancumsum(x * 2, 1), np.median(x, 1) * 2, np.quantile(x, s)",
        "np.linalg.solve(x @ x.T + np.eye(len(x)), y) * 2, np.linalg.slogdet(x @ x.T).sign",
        "np.digitize(x, [0, 1]), np.interp(x, [0, 1], [2, 3]), np.gcd(n, k) * 2, np.modf(x)",
    ],
)
def test_the_rest_stays_compiled_around_a_call_of_known_shape(source):
    function, names = program(source)
    jitted = axloom.jit(function)
    with pytest.warns(FallbackWarning, match="between kernels") as caught:
        for shape in (5, 6), (7, 10), (9, 12), (11, 14):
            given = [arrays(*shape)[name] for name in names]
            check(jitted, *given)
    report = axloom.explain(jitted, *given)
    assert (len(caught), len(report.recompilations)) == (1, 1)
    assert report.kernels


@pytest.mark.parametrize(
    "source",
    [
        "np.abs(np.fft.fft(x))",
        "(x * 1j).imag",
        "np.nonzero(b)",
        "x.sort(); x",
        "x[b] += 1; x",
        "np.bincount(u[0])",
        "np.bincount(u[0], minlength=2)",
        "x.view(np.int64)",
        "[1, 2] * x.argmax()",
        "f'{x.sum():.2f}'",
        "w = t + 1; q = w.T.reshape(-1); q[0] = 5; w",
        "w = x[:, i]; q = w.reshape(-1); w[0] = 5; q",
        "w = np.einsum('ii->i', x[:3, :3]); w[0] = 1; x",
        "w = np.broadcast_to(1.0, 2).copy(); w[0] = x.sum(); w",
        "w = np.broadcast_to(1.0, 2).copy(); w += v[:2]; w",
        "np.apply_along_axis(np.sum, 0, x)",
        "np.vectorize(lambda p: max(p, 0.0))(x)",
        "w = np.broadcast_to(1.0, 2).copy(); np.atleast_1d(w, v)[0][0] = 5; w",
        "np.array(x, copy=np._CopyMode.IF_NEEDED)",
        "np.shares_memory(x, x[1:])",
    ],
)
def test_whatever_else_is_left_to_numpy_is_right(source):
    function, names = program(source)
    with pytest.warns(FallbackWarning) as caught:
        check(axloom.jit(function), *(arrays()[name] for name in names))
    assert len(caught) == 1


@pytest.mark.parametrize(
    "array",
    [
        np.ones(3, complex),
        np.ones(3, ">f8"),
        np.ma.masked_array([1.0, 2.0], [True, False]),
        np.zeros(25, np.uint8)[1:].view(float),
        np.zeros(3, "f8, i1")["f0"],
    ],
    ids=["complex", "big-endian", "masked", "misaligned", "field"],
)
def test_an_unusual_array_is_left_to_numpy_and_plain_ones_are_not(array):
    jitted = axloom.jit(lambda x: (x + 1).sum())
    check(jitted, np.ones(3))
    with pytest.warns(FallbackWarning, match="argument x"):
        assert jitted(array) == (array + 1).sum()
    assert not axloom.explain(jitted, np.ones(3)).fallbacks


def test_side_effects_happen_once_for_each_call(capsys):
    log = []

    def counts(x):
        global CALLS
        CALLS += 1
        return x + CALLS

    def logs(x):
        log.append(x.sum())

    for function in counts, logs, lambda x: print(x.sum()):
        jitted = axloom.jit(function)
        with pytest.warns(FallbackWarning):
            jitted(np.ones(2))
        jitted(np.ones(2))
    assert (CALLS, log, capsys.readouterr().out) == (2, [2, 2], "2.0\n2.0\n")


def test_the_codes_own_errors_and_handlers_work_as_in_python():
    def function(x, i):
        if x.ndim != 1:
            raise KeyError("a vector is needed")
        try:
            return x[i]
        except IndexError:
            return None

    jitted = axloom.jit(function)
    with pytest.raises(KeyError, match="a vector"):
        jitted(np.ones((2, 2)), 0)
    assert [jitted(np.arange(3.0), i) for i in (5, 2, 7, -1, -4)] == [None, 2, None, 2, None]
    with pytest.warns(FallbackWarning, match="index"):
        assert jitted(np.ones(3), np.array([3])) is None


def test_a_long_loop_is_left_to_python(monkeypatch):
    monkeypatch.setattr("axloom.frontend.numpy.trace._MOST_OPERATIONS", 200)

    def function(x):
        for _ in range(1000):
            x = x * 0.5 + 1
        return x

    with pytest.warns(FallbackWarning, match="jit its step"):
        check(axloom.jit(function), np.ones(3))


def test_compiling_stops_when_something_needs_a_new_trace_each_time():
    jitted = axloom.jit(lambda x, name: (x, name))
    with pytest.warns(FallbackWarning, match="argument name changed") as caught:
        names = [jitted(np.ones(1), str(k))[1] for k in range(100)]
    assert (names, len(caught)) == (list(map(str, range(100))), 1)


def test_a_stand_in_that_escapes_says_so():
    def function(x):
        raise RuntimeError(x)

    with pytest.raises(RuntimeError) as caught:
        axloom.jit(function, strict=True)(np.ones(2))
    (escaped,) = caught.value.args
    for use in np.asarray, np.sum, bool, copy.copy, lambda x: x + 1, axloom.jit(np.exp):
        with pytest.raises(EscapedTracerError, match="tracing function"):
            use(escaped)
    assert_same(repr(escaped), "<escaped stand-in for float64[2]>")
