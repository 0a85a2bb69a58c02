"""Errors, and the user's ways of handling them, work as they do in NumPy."""

import contextlib
import copy
import numbers
import sys
import types
import typing
import warnings

import numpy as np
import pytest
from numpy_comparison import assert_same, check

import axloom
from axloom.errors import FallbackError, FallbackWarning

pytestmark = pytest.mark.filterwarnings(
    "ignore::axloom.errors.FallbackWarning", "error::axloom.errors.CompilerFailureWarning"
)


def log_after_a_write(x):
    x -= 1
    return np.log(x)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_errstate_around_a_call_raises_and_later_calls_are_compiled(is_compiled):
    jitted, x = axloom.jit(log_after_a_write), np.zeros(2)
    if is_compiled:
        jitted(np.zeros(2))
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        jitted(x)
    assert x.tolist() == [-1, -1]
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert np.isnan(jitted(x)).all()
    assert not caught


@pytest.mark.parametrize("mode", ["call", "log", "print"])
def test_seterr_reports_each_error_once(mode, capfd):
    class Listener(list):
        def write(self, *report):
            self.append(report)

        __call__ = write

    listener, jitted = Listener(), axloom.jit(log_after_a_write)
    with np.errstate(call=listener), pytest.warns(FallbackWarning, match="np.seterr"):
        np.seterr(invalid=mode)
        jitted(np.zeros(2))
    assert len(listener) + "".join(capfd.readouterr()).count("invalid value") == 1


def test_strict_refuses_errstate_and_a_loop_kernel_ignores_it():
    doubled = axloom.kernel(lambda x: axloom.compute(len(x), lambda i: 2 * x[i]))
    with np.errstate(over="raise"):
        assert doubled(np.ones(2)).tolist() == [2, 2]
        with pytest.raises(FallbackError, match=r"np\.errstate"):
            axloom.jit(log_after_a_write, strict=True)(np.ones(2))


@pytest.mark.parametrize(
    "rule", [{}, {"category": RuntimeWarning}, {"message": "invalid value encountered in log"}]
)
def test_a_warning_that_is_made_an_error_is_raised(rule):
    jitted = axloom.jit(log_after_a_write)
    jitted(np.zeros(2))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", **rule)
        with pytest.raises(RuntimeWarning, match="invalid value"):
            jitted(np.zeros(2))
        assert np.isnan(axloom.jit(log_after_a_write, strict=True)(np.zeros(2))).all()


def test_a_filter_that_makes_every_warning_an_error_refuses_only_what_cannot_be_compiled():
    warnings.simplefilter("error")
    assert axloom.jit(log_after_a_write)(np.full(1, 2.0)).tolist() == [0]
    for function in np.unwrap, lambda x: x if x.sum() else -x:
        with pytest.raises(FallbackWarning):
            axloom.jit(function)(np.ones(2))
    assert np.isnan(axloom.jit(log_after_a_write, verify=True)(np.zeros(2))).all()


def test_a_call_that_a_filter_leaves_to_numpy_warns_once():
    jitted = axloom.jit(log_after_a_write)
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.simplefilter("error", RuntimeWarning)
        jitted(np.full(2, 2.0))
        jitted(np.full(2, 2.0))
    (warning,) = caught
    assert "a warnings filter makes RuntimeWarning an error" in str(warning.message)


def test_errstate_inside_covers_a_call_between_kernels():
    def function(x):
        with np.errstate(invalid="ignore"):
            return np.spacing(x) + np.unwrap(x)

    with pytest.warns(FallbackWarning, match="between kernels") as caught:
        axloom.jit(function)(np.full(3, np.inf))
    assert len(caught) == 1


@pytest.mark.parametrize(
    "function",
    [
        np.errstate(all="raise")(log_after_a_write),
        lambda x: (np.seterr(all="raise"), log_after_a_write(x)),
    ],
)
def test_other_ways_to_ask_for_errors_inside(function):
    with np.errstate(), pytest.raises(FloatingPointError):
        axloom.jit(function)(np.zeros(2))


def named(attempt, x, s, config):
    try:
        return attempt(x, s, config)
    except (TypeError, AttributeError, ValueError, LookupError, ArithmeticError):
        return None


def bare(attempt, x, s, config):
    try:
        return attempt(x, s, config)
    except:  # noqa: E722
        return None


def from_a_variable(attempt, x, s, config, errors=Exception):
    try:
        return attempt(x, s, config)
    except errors:
        return None


def suppressed(attempt, x, s, config):
    with contextlib.suppress(Exception):
        return attempt(x, s, config)


def in_a_generator(attempt, x, s, config):
    def results():
        try:
            yield attempt(x, s, config)
        except Exception:
            yield None

    return next(results())


HANDLERS = [named, bare, from_a_variable, suppressed, in_a_generator]
CONFIG = types.SimpleNamespace()


@pytest.mark.parametrize("handler", HANDLERS)
@pytest.mark.parametrize(
    "attempt",
    [
        lambda x, s, config: memoryview(x).nbytes,
        lambda x, s, config: float.is_integer(s),
        lambda x, s, config: np.ndarray.sum(x),
        lambda x, s, config: x.__array_namespace__().sin(x),
        lambda x, s, config: x.__array_interface__["shape"],
        lambda x, s, config: np.sum.__wrapped__(x),
    ],
)
def test_an_error_that_only_a_stand_in_causes_is_not_handled(handler, attempt):
    tracer = sys.gettrace()
    with pytest.warns(FallbackWarning):
        actual = axloom.jit(handler)(attempt, np.ones(3), 2.0, CONFIG)
    assert_same(actual, attempt(np.ones(3), 2.0, CONFIG))
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("handler", HANDLERS)
@pytest.mark.parametrize(
    "attempt",
    [
        lambda x, s, config: x * s,
        lambda x, s, config: len(s),
        lambda x, s, config: len(x.sum()),
        lambda x, s, config: x.values,
        lambda x, s, config: s.shape,
        lambda x, s, config: config.scale,
        lambda x, s, config: np.no_such_function,
        lambda x, s, config: {"a": 1}["b"],
        lambda x, s, config: x.shape[1],
        lambda x, s, config: 1 / (s - 2),
        lambda x, s, config: x + np.ones(7),
        lambda x, s, config: np.linalg.inv(np.zeros((2, 2))),
    ],
)
def test_an_error_that_real_arguments_would_give_is_handled_while_tracing(handler, attempt):
    actual = axloom.jit(handler, strict=True)(attempt, np.ones(3), 2.0, CONFIG)
    assert_same(actual, handler(attempt, np.ones(3), 2.0, CONFIG))


@pytest.mark.parametrize("handler", HANDLERS)
@pytest.mark.parametrize(
    "attempt",
    [
        lambda x, s, config: x[x.astype(int) + 5],
        lambda x, s, config: np.linalg.inv(np.outer(x, x)),
        lambda x, s, config: (np.linalg.inv(np.outer(x, x)), 1)[1],
        lambda x, s, config: 2 ** -x.astype(int),
        lambda x, s, config: np.average(x, weights=x - 1),
    ],
)
def test_an_error_that_depends_on_data_is_handled(handler, attempt):
    assert axloom.jit(handler)(attempt, np.ones(3), 2.0, CONFIG) is None


def test_a_stand_in_does_not_show_its_own_attributes_to_a_handler():
    def unwrapped(x):
        try:
            return x.tensor is None
        except AttributeError:
            return x * 2

    def tagged(x):
        try:
            x.tensor_name = "x"
        except AttributeError:
            return x * 2
        return x

    for function in unwrapped, tagged:
        with pytest.warns(FallbackWarning, match="tensor"):
            check(axloom.jit(function), np.ones(3))


def test_a_loop_that_retries_after_a_stand_ins_error_ends():
    def function(x):
        while True:
            try:
                return np.ndarray.sum(x)
            except TypeError:
                pass

    with pytest.warns(FallbackWarning, match="only tracing raised"):
        check(axloom.jit(function), np.ones(3))


def test_an_error_found_while_tracing_follows_the_writes_before_it():
    def function(x, generator):
        x += generator.random(3)
        try:
            return x + np.ones(7)
        finally:
            x *= 2

    x = np.zeros(3)
    with pytest.raises(ValueError, match="could not be broadcast"):
        axloom.jit(function, strict=True)(x, np.random.default_rng(0))
    assert not x.any()
    with pytest.raises(ValueError, match="could not be broadcast"):
        axloom.jit(function)(x, np.random.default_rng(0))
    assert_same(x, 2 * np.random.default_rng(0).random(3))


def factorised(matrix, generator):
    first = generator.standard_normal(3)
    try:
        factor = np.linalg.cholesky(matrix + 0 * first)
    except np.linalg.LinAlgError:
        factor = np.eye(3)
    return factor @ generator.standard_normal(3) + first


def looked_up(matrix, generator):
    try:
        return matrix[(generator.standard_normal(3) + 9).astype(int)]
    except IndexError:
        return matrix


def scaled(matrix, generator):
    first = generator.standard_normal(3)
    with contextlib.suppress(ValueError):
        return generator.normal(first, matrix[0])
    return first


@pytest.mark.parametrize("function", [factorised, looked_up, scaled])
@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_a_handler_runs_in_a_function_that_draws_and_each_draw_is_made_once(function, make):
    jitted, ours = axloom.jit(function), make(0)
    theirs = copy.deepcopy(ours)
    for sign in (-1, 1, -1):
        assert_same(jitted(sign * np.eye(3), ours), function(sign * np.eye(3), theirs))
    assert_same(ours.standard_normal(3), theirs.standard_normal(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: [kind is float for kind in map(type, (x, s))],
        lambda x, s: (isinstance(np.float32, type), type(type(x)) is type, type is type(s)),
        lambda x, s: (isinstance(s, typing.Iterable), isinstance(x, (str, typing.Hashable))),
        lambda x, s: (issubclass(type(s), numbers.Real), issubclass(numbers.Real, numbers.Number)),
    ],
)
def test_questions_about_types_see_through_stand_ins(function):
    check(axloom.jit(function, strict=True), np.ones(3), 2.0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: (lambda kind_of: kind_of(s) is float)(type),
        lambda x, s, kinds=(type,): [next(map(kind, [s])) is float for kind in kinds],
    ],
)
def test_type_as_a_value_is_left_to_numpy(function):
    with pytest.warns(FallbackWarning, match="passes `type`"):
        check(axloom.jit(function), np.ones(3), 2.0)


def test_a_typed_named_tuple_compiles():
    class Pair(typing.NamedTuple):
        first: np.ndarray
        second: float

    check(axloom.jit(lambda x: Pair(x * 2, 1.0), strict=True), np.ones(2))
