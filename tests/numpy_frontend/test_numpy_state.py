"""Whatever a function reads from outside may change, and whatever it writes must arrive."""

import collections
import copy
import dataclasses
import enum
import functools
import math
import random
import sys
import threading
import time
import types
import typing

import numpy as np
import pytest
from numpy import float32, zeros
from numpy_comparison import assert_same, check

import axloom
from axloom.errors import FallbackWarning

pytestmark = pytest.mark.filterwarnings("error", "default::RuntimeWarning")
strict = axloom.jit(strict=True)
X = np.arange(4.0)

WORLD = """
import functools, types
import numpy as np

SCALE, TABLE, ITEMS, OPTIONS = 2.0, np.ones(4), [1, 2], {"gain": {"low": 1.0}}
ORDER, FLAG, ZERO = np.array([1, 2]), True, 0.0
config = types.ModuleType("config")
config.rate = 3

class Base:
    bias = 1
    def shift(self, x):
        return x + self.bias + SCALE

class Model(Base):
    def __init__(self):
        self.weights = np.ones(4)
        self.inner = types.SimpleNamespace(rate=0.5)
    @property
    def doubled(self):
        return self.weights * 2 * SCALE
    @classmethod
    def make(cls):
        return cls.bias
    def __call__(self, x):
        return super().shift(x) * self.weights

def helper(x, gain=2.0, *, offset=[1.0]):
    return x * gain + offset[0] + SCALE

def closure():
    level = 1.0
    def read():
        return level
    def write(value):
        nonlocal level
        level = value
    return read, write

model, (read, write), bound = Model(), closure(), functools.partial(helper, gain=4.0)
helper.extra = 1
activation = np.tanh
"""


@pytest.mark.parametrize(
    ("expression", "changes"),
    [
        ("x * SCALE", "SCALE = 3.0; SCALE = 4.0; SCALE = 5; SCALE = np.float32(2); SCALE = TABLE"),
        ("np.copysign(x, ZERO)", "ZERO = -0.0"),
        ("x + TABLE", "TABLE[0] = 5; TABLE = np.arange(4); TABLE = TABLE[::-1]; TABLE = TABLE[:1]"),
        ("x * np.exp(TABLE).sum()", "TABLE *= 2"),
        ("x * sum(ITEMS)", "ITEMS[0] = 7; ITEMS.append(3); ITEMS.clear()"),
        ("x * OPTIONS['gain'].get('high', 2)", "OPTIONS['gain']['high'] = 5"),
        ("np.roll(x, ORDER[0]) + x[:ORDER[1]].sum()", "ORDER[0] = 3; ORDER[1] = 4"),
        ("x if FLAG else -x", "FLAG = False"),
        ("x * config.rate", "config.rate = 4; config.rate = 5"),
        ("helper(x)", "SCALE = 9.0; helper.__kwdefaults__['offset'][0] = 3; helper = abs"),
        ("helper(x)", "helper.__defaults__ = (5.0,); helper.__code__ = (lambda x, g: x).__code__"),
        ("x * helper.extra", "helper.extra = 2"),
        ("bound(x)", "bound.keywords['gain'] = 1.5; SCALE = 0.5"),
        ("x * read()", "write(2.0); write(3.0); write(TABLE)"),
        ("model(x)", "model.weights[1] = 4; Base.bias = 5; model.bias = 6; model = Model()"),
        ("model(x)", "Base.shift = lambda self, x: -x; Model.__call__ = lambda self, x: x * 3"),
        ("x + model.doubled * model.inner.rate", "SCALE = 1.0; model.inner.rate = 2.0"),
        ("x + Model.make() + type(model).bias", "Base.bias = 3"),
        ("x + model.__class__.bias", "Base.bias = 3"),
        ("x + getattr(model, '__class__').bias", "Base.bias = 3"),
        ("x + getattr(model, 'late', 0)", "model.late = 1; del model.late"),
        ("x * isinstance(model, Model)", "model = Base()"),
        ("activation(x)", "activation = np.cos; activation = np.cumsum; activation = helper"),
        ("abs(x - 2)", "abs = np.negative"),
        ("[x * SCALE for _ in ITEMS]", "SCALE = 7.0"),
    ],
)
def test_a_change_outside_is_seen_by_the_next_call(expression, changes):
    world = {}
    exec(f"{WORLD}\ndef function(x): return {expression}", world)
    jitted = strict(world["function"])
    check(jitted, X)
    for change in changes.split("; "):
        exec(change, world)
        check(jitted, X)


def shifted(x):
    out = zeros(x.shape, float32)
    out[1:] = x[:-1]
    return float32(out)


def test_constructors_trace_in_helpers_and_by_any_import():
    def function(x):
        import numpy
        from numpy import ones

        out = copy.deepcopy(ones(len(x)))
        out[:2] = numpy.zeros(2) + x[2:]
        return out + shifted(x) * math.sqrt(2)

    check(strict(function), X)


def test_other_threads_keep_the_real_numpy_while_a_trace_runs():
    seen = []

    def look(frame, event, argument):
        if frame.f_code is shifted.__code__ and event == "call":
            thread = threading.Thread(target=lambda: seen.append(type(shifted(X))))
            thread.start()
            thread.join()

    sys.setprofile(look)
    try:
        strict(shifted)(X)
    finally:
        sys.setprofile(None)
    assert seen == [np.ndarray]


class Optimiser:
    def __init__(self, size):
        self.weights, self.velocity, self.steps, self.time = np.ones(size), np.zeros(size), 0, 0.0

    @strict
    def step(self, gradient, rate=0.1):
        self.steps += 1
        self.time += rate
        self.velocity = 0.9 * self.velocity + gradient
        self.weights -= rate * self.velocity / (1 - 0.9**self.steps)
        return self


def test_a_method_updates_its_object_and_settles_on_one_variant():
    ours, theirs = Optimiser(4), Optimiser(4)
    weights = ours.weights
    for _ in range(8):
        assert ours.step(X) is ours
        Optimiser.step.__wrapped__(theirs, X)
    assert ours.weights is weights
    assert_same(vars(ours), vars(theirs))
    Optimiser(4).step(X)
    assert len(axloom.explain(ours.step, X).recompilations) == 1


STATE = np.zeros(4)


def test_writes_reach_globals_and_the_items_of_containers():
    def function(x, state):
        global STATE
        STATE += x
        state["sum"], state["parts"][1] = state["sum"] + x, x * 2

    jitted, state = strict(function), {"sum": X, "parts": [None, X]}
    jitted(X, state)
    jitted(X, state)
    assert_same([STATE, state], [X * 2, {"sum": X * 3, "parts": [None, X * 2]}])


@dataclasses.dataclass(frozen=True)
class Body:
    position: np.ndarray
    mass: float = 1.0


class Pair(typing.NamedTuple):
    first: np.ndarray
    second: object


class Mode(enum.Enum):
    UP = 1
    DOWN = 2


def test_structures_go_in_and_come_out():
    def function(tree, *rest, mode=Mode.UP, **named):
        (a, [b, pair]), sign = tree["parts"], 1 if mode is Mode.UP else -1
        total = a + b + pair.first + sum(rest) + named["gain"] * sign
        return {"total": total, "all": [Pair(total, "text"), None, 3], "same": pair.first}

    jitted, tree = strict(function), collections.OrderedDict(parts=(X, [2, Pair(X + 1, None)]))
    check(jitted, tree, X, 1.5, gain=2.0)
    check(jitted, tree, gain=np.float32(3), mode=Mode.DOWN)


def test_objects_made_inside_are_new_at_each_call():
    move = strict(lambda body, dt: Body(body.position + dt, body.mass * 2))
    first = move(Body(X), 0.5)
    second = move(first, 0.25)
    assert type(second) is Body
    assert_same([vars(first), second.position], [{"position": X + 0.5, "mass": 2.0}, X + 0.75])


def test_constants_that_are_returned_are_new_at_each_call():
    jitted = strict(lambda x: (np.array([1, 2]), np.broadcast_to(1, 2).copy(), np.zeros(2), [x]))
    first = jitted(X)
    for array in first[:3]:
        array += 5
    assert_same(jitted(X), jitted.__wrapped__(X))


def test_a_new_closure_of_the_same_code_needs_no_new_trace():
    apply = strict(lambda f, x: f(x))
    for table in (X + 1, X + 2, X + 3):
        assert_same(apply(functools.partial(lambda t, x: x * t, table), X), X * table)
    assert apply.recompilations == []


def test_closures_that_share_a_variable_see_each_others_writes():
    gain = 1

    def scaled(x):
        return x * gain

    def function(x):
        nonlocal gain
        before, gain = gain, 5
        result = scaled(x)
        gain = before
        return result

    check(strict(function), X)


def test_jitted_functions_inline():
    inner = strict(lambda x: np.exp(x))
    outer = strict(lambda x: inner(x) + axloom.jit(inner)(-x))
    assert_same(outer(X), np.exp(X) + np.exp(-X))
    assert len(axloom.explain(outer, X).kernels) == 1


def test_random_numbers_are_those_that_numpy_would_draw():
    def function(x, rng):
        return x + rng.normal(size=x.shape) * np.random.rand(len(x)) + rng.integers(9)

    def results(f):
        np.random.seed(1)
        return [f(np.ones(n), np.random.default_rng(n)) for n in (3, 3, 4, 5, 6)]

    jitted = axloom.jit(function)
    with pytest.warns(FallbackWarning, match="random.normal") as caught:
        actual = results(jitted)
    assert_same(actual, results(function))
    assert (len(caught), len(jitted.recompilations)) == (1, 1)


@pytest.mark.parametrize(
    "source",
    [time.perf_counter, random.random, np.random.rand, iter(range(99)).__next__],
    ids=["time", "random", "numpy", "iterator"],
)
def test_a_call_with_hidden_state_is_never_frozen(source):
    jitted = axloom.jit(lambda x: x + source())
    with pytest.warns(FallbackWarning):
        first = jitted(X)
    assert (jitted(X) != first).all()


def test_an_object_that_lends_its_memory_is_never_frozen():
    data = np.ones(4)
    lender = types.SimpleNamespace(__array_interface__=data.__array_interface__)
    jitted = axloom.jit(lambda x: x + np.asarray(lender))
    with pytest.warns(FallbackWarning):
        jitted(X)
    data[:] = 5
    assert_same(jitted(X), X + 5)


CLASSES = """
import enum, typing
import numpy as np

class Pair(typing.NamedTuple):
    first: float
class Mode(enum.Enum):
    FAST = 1
class Failure(Exception):
    pass
class Metres(np.float64):
    def scaled(self):
        return SCALE
class Base:
    def gain(self):
        return 1
class Middle(Base):
    pass
class Leaf(Middle):
    def gain(self):
        return super().gain()

SCALE, pair, length, leaf, modes = 1, Pair(1.0), Metres(2), Leaf(), (Mode.FAST,)
"""


@pytest.mark.parametrize(
    ("expression", "change"),
    [
        ("getattr(Pair, 'gain', 1)", "Pair.gain = {}"),
        ("getattr(pair, 'gain', 1)", "Pair.gain = {}"),
        ("getattr(Mode.FAST, 'gain', 1)", "Mode.FAST.gain = {}"),
        ("getattr(modes[0], '_gain', 1)", "Mode._gain = {}"),
        ("getattr(Failure, 'gain', 1)", "Failure.gain = {}"),
        ("length.scaled()", "SCALE = {}"),
        ("leaf.gain()", "Middle.gain = lambda self: {}"),
        ("bool(leaf)", "Base.__len__ = lambda self: {} - 2"),
        ("(leaf == 2)", "Base.__eq__ = lambda self, other: other == {}"),
    ],
)
def test_a_change_to_a_class_of_values_is_seen(expression, change):
    world = {"__name__": "classes"}
    exec(f"{CLASSES}\ndef function(x): return x * {expression}", world)
    jitted = strict(world["function"])
    check(jitted, X)
    for value in 2, 3:
        exec(change.format(value), world)
        check(jitted, X)


def test_nan_keeps_its_identity():
    jitted = strict(lambda x, fill: (fill is np.nan, fill is math.inf))
    for fill in 1.0, np.nan, float("nan"), math.inf, float("inf"), np.nan, 2.0:
        assert jitted(X, fill) == (fill is np.nan, fill is math.inf)


def test_numpys_clock_is_read_at_each_call():
    jitted = axloom.jit(lambda: np.datetime64("now"))
    with pytest.warns(FallbackWarning, match="clock"):
        first = jitted()
    time.sleep(1.05)
    assert jitted() > first


def test_an_error_from_made_up_arrays_never_reaches_the_users_handler():
    def function(x):
        try:
            return np.average(x, 0, x, True)
        except ZeroDivisionError:
            return None

    with pytest.warns(FallbackWarning):
        check(axloom.jit(function), X)
