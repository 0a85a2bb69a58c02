"""The temporaries of a GPU's threads: which are shared, their barriers, and their sizes."""

from dataclasses import replace

import numpy as np
import pytest
from nest_building import checked_compaction, lines, loop, put, tensors
from nest_interpreter import interpret_nest
from numpy_harness import randn

from axloom.compiler.loops.ir import Barrier, LoopNest, Mark
from axloom.compiler.loops.printer import format_nest
from axloom.compiler.loops.threads import for_cpu, synchronize_threads
from axloom.errors import InvalidIRError
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import const, when
from axloom.ir.index import Var

ZERO = const(0, DType.FLOAT32)
b, k, t = Var("b", 2), Var("k", 3), Var("t", 4)
x, y, s = tensors(x=(2, 3, 4), y=(2, 3, 4), s=(2, 3, 4))
X = randn(2, 3, 4)


def threads(*body, conditions=()):
    return loop(t, *body, mark=Mark.THREAD, conditions=conditions)


def nest_of(*body, buffer=s, shared=False):
    blocks = loop(b, *body, mark=Mark.BLOCK)
    return LoopNest((x,), (y,), (), (buffer,), (blocks,), frozenset([buffer] if shared else []))


def finished(nest):
    """Shared and compacted, with the values that a CPU gives."""
    smaller = checked_compaction(synchronize_threads(nest))
    expected = interpret_nest(for_cpu(nest), [X])[0]
    np.testing.assert_allclose(interpret_nest(smaller, [X])[0], expected, rtol=1e-6)
    return smaller


FILL = threads(put(s[b, k, t], x[b, k, t]))
USE_OWN, USE_MIRRORED = (threads(put(y[b, k, t], s[b, k, at])) for at in (t, 3 - t))


def test_threads_that_read_each_other_share_and_wait():
    assert format_nest(finished(nest_of(loop(k, FILL, USE_MIRRORED)))).endswith(
        lines("""
        shared s: float32[1, 1, 4]
        block b < 2:
          for k < 3:
            thread t < 4:
              s[0, 0, t] = x[b, k, t]
            barrier
            thread t < 4:
              y[b, k, t] = s[0, 0, -t + 3]
            barrier
    """)
    )


def test_a_local_buffer_loses_its_thread_axis_across_sibling_loops():
    nest = finished(nest_of(loop(k, FILL), loop(k, USE_OWN)))
    assert (nest.temporaries[0].shape, nest.shared) == ((1, 3, 1), frozenset())
    assert "barrier" not in format_nest(nest)


def test_threads_of_another_variable_are_other_threads():
    other = Var("t", 4)
    use = loop(other, put(y[b, k, other], s[b, k, other]), mark=Mark.THREAD)
    (buffer,) = finished(nest_of(loop(k, FILL, use))).shared
    assert buffer.shape == (1, 1, 4)


def test_a_buffer_declared_shared_keeps_its_thread_axis():
    assert finished(nest_of(loop(k, FILL, USE_OWN), shared=True)).temporaries[0].shape == (1, 1, 4)


@pytest.mark.parametrize(
    ("before", "after", "steps"),
    [((), (), 3), ((Barrier(),), (), 1), ((), (Barrier(),), 1)],
    ids=["no barrier", "barrier first", "barrier last"],
)
def test_a_shared_buffer_loses_a_serial_axis_only_behind_a_barrier(before, after, steps):
    nest = nest_of(loop(k, *before, FILL, Barrier(), USE_MIRRORED, *after), shared=True)
    assert checked_compaction(nest).temporaries[0].shape == (1, steps, 4)


@pytest.mark.parametrize(("after", "slots"), [((), 4), ((Barrier(),), 2)])
def test_a_shared_window_is_folded_only_behind_a_barrier(after, slots):
    (rows,) = tensors(rows=(4, 4))
    fill = threads(put(rows[k + 1, t], x[b, k, t]))
    use = threads(put(y[b, k, t], rows[k + 1, 3 - t] + when([k - 1], rows[k, 3 - t], 0)))
    nest = nest_of(loop(k, fill, Barrier(), use, *after), buffer=rows, shared=True)
    assert checked_compaction(nest).temporaries[0].shape == (slots, 4)


def test_threads_wait_for_what_the_iteration_before_wrote():
    (rows,) = tensors(rows=(2, 4, 4))
    step = threads(put(y[b, k, t], rows[b, k, 3 - t]), put(rows[b, k + 1, t], x[b, k, t]))
    assert finished(nest_of(threads(put(rows[b, 0, t], ZERO)), loop(k, step), buffer=rows)).shared


def test_a_sum_over_threads_is_shared():
    (total,) = tensors(total=(2, 3))
    steps = put(total[b, k], ZERO), threads(put(total[b, k], x[b, k, t], SUM))
    nest = finished(nest_of(loop(k, *steps, threads(put(y[b, k, t], total[b, k]))), buffer=total))
    assert [buffer.shape for buffer in nest.shared] == [(1, 1)]


def test_a_sum_that_every_thread_repeats_is_local():
    (total,) = tensors(total=(2,))
    steps = put(total[b], ZERO), loop(k, put(total[b], x[b, k, 0], SUM))
    nest = finished(nest_of(threads(*steps, loop(k, put(y[b, k, t], total[b]))), buffer=total))
    assert not nest.shared


def test_threads_wait_before_they_read_each_others_outputs():
    (z,) = tensors(z=(2, 3, 4))
    body = threads(put(z[b, k, t], x[b, k, t]), put(s[b, k, t], z[b, k, 0])), USE_OWN
    assert "barrier" in format_nest(finished(replace(nest_of(loop(k, *body)), outputs=(y, z))))


def test_values_cannot_pass_between_blocks():
    passes = FILL, threads(put(y[b, k, t], s[1 - b, k, t]))
    body = tuple(loop(b, loop(k, each), mark=Mark.BLOCK) for each in passes)
    with pytest.raises(InvalidIRError, match=r"blocks cannot wait.* s"):
        synchronize_threads(LoopNest((x,), (y,), (), (s,), body))


def test_threads_cannot_all_write_one_shared_element():
    race = threads(put(s[b, k, 0], x[b, k, t])), loop(t, put(y[b, k, t], s[b, k, 0]))
    with pytest.raises(InvalidIRError, match="several threads would use one element of s"):
        synchronize_threads(nest_of(loop(k, *race)))


@pytest.mark.parametrize(
    ("shared", "between"), [(False, (Barrier(),)), (True, ())], ids=["local", "no barrier"]
)
def test_the_interpreter_shows_a_value_that_never_arrives(shared, between):
    nest = nest_of(loop(k, FILL, *between, USE_MIRRORED), shared=shared)
    assert np.isnan(interpret_nest(nest, [X])[0]).any()
