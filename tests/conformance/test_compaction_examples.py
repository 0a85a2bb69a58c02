"""Eight nests that tell a sound buffer compaction from an eager one, as in CINN's pass."""

import numpy as np
import pytest
from nest_interpreter import interpret_nest

from axloom.compiler.loops.compaction import compact, drop_axes
from axloom.compiler.loops.flat import flat_view, recover_flat_indices
from axloom.compiler.loops.ir import For, If, LoopNest, Mark, Store, stores_in
from axloom.compiler.loops.verify import verify_nest
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, const
from axloom.ir.index import Var

i, j, k = Var("i", 4), Var("j", 8), Var("k", 3)
other_i, other_j = Var("i", 4), Var("j", 8)
x, y = (Tensor(name, (4, 8), DType.FLOAT32) for name in "xy")
ZERO = const(0, DType.FLOAT32)

both_passes = pytest.mark.parametrize("run", [drop_axes, compact])


def temporary(*shape):
    return Tensor("T", shape, DType.FLOAT32)


def put(target, value, combiner=None):
    return Store((target,), (value,), combiner)


def loop(var, *body, mark=None):
    return For(var, body, mark)


def outcome(run, buffer, *body, shared=False):
    """The buffer's shape and the set of its indices after `run`, which must keep the values."""
    nest = LoopNest((x,), (y,), (), (buffer,), body, frozenset([buffer] if shared else []))
    smaller = run(recover_flat_indices(nest))
    verify_nest(smaller)
    data = [np.arange(32, dtype=np.float32).reshape(4, 8) ** 2]
    (expected,) = interpret_nest(nest, data)
    assert np.isfinite(expected).sum() >= 4
    for backwards in (False, True):
        np.testing.assert_array_equal(interpret_nest(smaller, data, (), backwards)[0], expected)
    (after,) = smaller.temporaries
    accesses = (access for s in stores_in(smaller.body) for access in (*s.targets, *s.loads))
    return after.shape, {access.at for access in accesses if access.tensor is after}


@both_passes
def test_1_an_element_used_at_once(run):
    t = temporary(4)
    assert outcome(run, t, loop(i, put(t[i], x[i, 0]), put(y[i, 0], t[i]))) == ((1,), {(0,)})


@both_passes
def test_2_a_row_passed_between_two_loops(run):
    t = temporary(4, 8)
    fill, use = loop(j, put(t[i, j], x[i, j])), loop(other_j, put(y[i, other_j], t[i, other_j]))
    assert outcome(run, t, loop(i, fill, use)) == ((1, 8), {(0, j), (0, other_j)})


@both_passes
def test_3_the_same_through_flat_offsets(run):
    t = temporary(4, 8)
    flat = flat_view(t)
    fill = loop(j, put(flat[8 * i + j], x[i, j]))
    use = loop(other_j, put(y[i, other_j], flat[8 * i + other_j]))
    assert outcome(run, t, loop(i, fill, use)) == ((1, 8), {(0, j), (0, other_j)})


@both_passes
@pytest.mark.parametrize(
    ("shared", "shape", "at"), [(True, (1, 8), (0, j)), (False, (1, 1), (0, 0))]
)
def test_4_blocks_and_threads(run, shared, shape, at):
    s = temporary(4, 8)
    threads = loop(j, put(s[i, j], x[i, j]), put(y[i, j], s[i, j]), mark=Mark.THREAD)
    assert outcome(run, s, loop(i, threads, mark=Mark.BLOCK), shared=shared) == (shape, {at})


@both_passes
@pytest.mark.parametrize("second", [i, other_i], ids=["one variable", "two variables"])
def test_5_a_buffer_that_outlives_its_loop(run, second):
    t = temporary(4)
    body = loop(i, put(t[i], x[i, 0])), loop(second, put(y[second, 0], t[second]))
    assert outcome(run, t, *body) == ((4,), {(i,), (second,)})


@both_passes
def test_6_an_accumulator_carried_across_an_outer_loop(run):
    t = temporary(4)
    steps = If((-k,), (put(t[i], ZERO),)), put(t[i], x[i, k], SUM), put(y[i, k], t[i])
    assert outcome(run, t, loop(k, loop(i, *steps))) == ((4,), {(i,)})


@both_passes
def test_7_a_conflict_is_permanent(run):
    t = temporary(4)
    body = loop(i, put(t[i], x[i, 0]), put(y[i, 0], t[0]), put(y[i, 1], t[i]))
    assert outcome(run, t, body) == ((4,), {(i,), (0,)})


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (drop_axes, ((5,), {(0,), (i,), (i + 1,)})),
        (compact, ((2,), {(0,), (i % 2,), ((i + 1) % 2,)})),
    ],
    ids=["unchanged by dropping", "folded into two slots"],
)
def test_8_a_sliding_window(run, expected):
    t = temporary(5)
    body = put(t[0], ZERO), loop(i, put(t[i + 1], x[i, 0]), put(y[i, 0], t[i + 1] - t[i]))
    assert outcome(run, t, *body) == expected
