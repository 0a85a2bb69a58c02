import math

import numpy as np
import pytest
from nest_building import checked_compaction, loop, put, tensors
from nest_interpreter import interpret_nest

from axloom.compiler.loops.compaction import compact, drop_axes
from axloom.compiler.loops.flat import flat_view
from axloom.compiler.loops.ir import If, Let, LoopNest, Mark, Prefetch
from axloom.compiler.loops.printer import format_nest
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import const, lookup, when
from axloom.ir.index import Symbol, Var

ZERO = const(0, DType.FLOAT32)
i, j, k = Var("i", 4), Var("j", 8), Var("k", 3)
other_j = Var("j", 8)


def compacted_shape(x, y, t, *body):
    return checked_compaction(LoopNest((x,), (y,), (), (t,), body)).temporaries[0].shape


@pytest.mark.parametrize("second", [j, other_j], ids=["one variable", "two variables"])
def test_a_row_that_passes_between_two_loops_stays(second):
    x, y, t = tensors(x=(4, 8), y=(4, 8), t=(4, 8))
    body = loop(i, loop(j, put(t[i, j], x[i, j])), loop(second, put(y[i, second], t[i, second])))
    assert compacted_shape(x, y, t, body) == (1, 8)


def test_an_accumulator_started_in_each_iteration_needs_one_element():
    x, y, t = tensors(x=(3, 4), y=(4,), t=(4,))
    body = loop(i, put(t[i], ZERO), loop(k, put(t[i], x[k, i], SUM)), put(y[i], t[i]))
    assert compacted_shape(x, y, t, body) == (1,)


def test_elements_left_by_earlier_iterations_stay():
    x, y, t = tensors(x=(3, 4), y=(3, 4), t=(4, 3))
    body = loop(k, loop(i, put(t[i, k], x[k, i]), put(y[k, i], t[i, 0])))
    assert compacted_shape(x, y, t, body) == (4, 3)


def test_vector_lanes_keep_an_element_each():
    x, y, t = tensors(x=(4, 8), y=(4, 8), t=(4, 8))
    lanes = loop(j, put(t[i, j], x[i, j]), put(y[i, j], t[i, j]), mark=Mark.VECTORIZE)
    assert compacted_shape(x, y, t, loop(i, lanes, mark=Mark.PARALLEL))[1] == 8


def test_a_read_inside_an_index_counts():
    x, y, t = tensors(x=(4,), y=(4,), t=(4,))
    sign = lookup((t[0] > 0).to(DType.INT64), 4)
    assert compacted_shape(x, y, t, loop(i, put(t[i], x[i]), put(y[i], x[sign] + t[i]))) == (4,)


def test_an_axis_indexed_by_data_stays():
    x, y, t = tensors(x=(4,), y=(4,), t=(2,))
    sign = lookup((x[i] > 0).to(DType.INT64), 2)
    assert compacted_shape(x, y, t, loop(i, put(t[sign], x[i]), put(y[i], t[sign]))) == (2,)


def test_a_read_inside_a_condition_counts():
    x, y, t = tensors(x=(4,), y=(4,), t=(4,))
    is_positive = lookup((t[0] > 0).to(DType.INT64), 2) - 1
    choice = If((is_positive,), (put(y[i], t[i]),), (put(y[i], -t[i]),))
    assert compacted_shape(x, y, t, loop(i, put(t[i], x[i]), choice)) == (4,)


def test_conditions_and_prefetches_follow_a_buffer_that_shrinks():
    x, y, t = tensors(x=(4,), y=(4,), t=(4,))
    sign = lookup((t[i] > 0).to(DType.INT64), 2)
    choice = If((sign - 1,), (put(y[i], t[i]),), (put(y[i], -t[i]),))
    body = loop(i, put(t[i], x[i]), Prefetch(x, sign), Prefetch(t, i + 1), choice)
    text = format_nest(checked_compaction(LoopNest((x,), (y,), (), (t,), (body,)), natively=True))
    assert "t[i]" not in text
    assert "prefetch t" not in text
    assert "prefetch x + lookup(int64((0 < t[0])) < 2)" in text


def test_a_store_that_data_guards_may_leave_an_older_value():
    x, y, t = tensors(x=(3, 4), y=(3, 4), t=(4,))
    (is_first,) = tensors(is_first=())
    store = If((lookup(is_first[()].to(DType.INT64), 2) - 1,), (put(t[i], x[k, i]),))
    steps = put(is_first[()], when([-k], const(1, DType.FLOAT32), 0)), store, put(y[k, i], t[i])
    nest = LoopNest((x,), (y,), (), (t, is_first), (loop(k, loop(i, *steps)),))
    assert checked_compaction(nest).temporaries[0].shape == (4,)


def test_a_load_before_the_store_sees_the_last_iteration():
    x, y, t = tensors(x=(3, 4), y=(2, 4), t=(4,))
    body = loop(k, loop(i, If((k - 1,), (put(y[k - 1, i], t[i]),)), put(t[i], x[k, i])))
    assert compacted_shape(x, y, t, body) == (4,)


def test_a_reduction_repeated_in_a_loop_that_it_does_not_depend_on():
    x, y, t = tensors(x=(4, 8), y=(3, 4, 8), t=(4, 8))
    sums = loop(j, put(t[i, j], ZERO), loop(other_j, put(t[i, j], x[i, other_j], SUM)))
    body = loop(k, loop(i, sums, loop(j, put(y[k, i, j], t[i, 7 - j]))))
    assert compacted_shape(x, y, t, body) == (1, 8)


def test_one_statement_that_stands_twice_is_two_loops():
    x, y, t = tensors(x=(4,), y=(4,), t=(4,))
    twice = loop(i, If((-k,), (put(t[i], ZERO),)), put(t[i], x[i], SUM), put(y[i], t[i]))
    body = (Let(((k, step),), (twice,)) for step in range(2))
    assert compacted_shape(x, y, t, *body) == (4,)


def test_bindings_hide_neither_a_match_nor_a_conflict():
    x, y, t = tensors(x=(4,), y=(4,), t=(4,))
    name = Var("name", 4)
    store = Let(((name, i),), (put(t[name], x[i]),))
    assert compacted_shape(x, y, t, loop(i, store, put(y[i], t[i]))) == (1,)
    first = Let(((name, 0),), (put(y[i], t[name]),))
    assert compacted_shape(x, y, t, loop(i, store, first)) == (4,)


def test_flat_offsets_with_a_symbolic_stride():
    n = Symbol("n", 5)
    column = Var("column", n)
    x, y, t = tensors(x=(4, n), y=(4, n), t=(4, n))
    fill = loop(column, put(flat_view(t)[n * i + column], x[i, column]))
    body = loop(i, fill, loop(column, put(y[i, column], t[i, n - 1 - column])))
    smaller = checked_compaction(LoopNest((x,), (y,), (n,), (t,), (body,)), [6])
    assert smaller.temporaries[0].shape == (1, n)


def test_a_merged_loop_goes_from_both_of_its_axes():
    x, y, t = tensors(x=(32,), y=(32,), t=(4, 8, 3))
    m = Var("m", 32)
    rows = loop(k, put(t[m // 8, m % 8, k], x[m]), conditions=(m - k,))
    assert compacted_shape(x, y, t, loop(m, rows, put(y[m], t[m // 8, m % 8, 0]))) == (1, 1, 3)


@pytest.mark.parametrize("size", [32, 29])
def test_a_split_axis_keeps_one_tile(size):
    x, y, t = tensors(x=(size,), y=(size,), t=(size,))
    at = 8 * i + j
    passes = (
        loop(j, store, mark=Mark.VECTORIZE, conditions=(size - 1 - at,))
        for store in (put(t[at], x[at]), put(y[at], t[at] + t[8 * i]))
    )
    nest = LoopNest((x,), (y,), (), (t,), (loop(i, *passes, mark=Mark.PARALLEL),))
    assert drop_axes(nest).temporaries[0].shape == (size,)
    assert checked_compaction(nest, natively=True).temporaries[0].shape == (8,)


def test_a_tile_that_reads_the_one_before_keeps_that_too():
    x, y, t = tensors(x=(32,), y=(32,), t=(32,))
    at = 8 * i + j
    use = loop(j, put(y[at], when([at - 1], t[at - 1], 0)))
    assert compacted_shape(x, y, t, loop(i, loop(j, put(t[at], x[at])), use)) == (9,)


def test_only_temporaries_shrink():
    x, y, z = tensors(x=(4,), y=(4,), z=(4,))
    nest = compact(LoopNest((x,), (y, z), (), (), (loop(i, put(y[i], x[i]), put(z[i], y[i])),)))
    for result in interpret_nest(nest, [np.float32([1, 2, 3, 4])]):
        assert result.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("operation", ["softmax", "layer_norm"])
def test_row_kernels_are_lowered_whole_and_compacted_to_a_row(operation, fresh_torch):
    import torch
    from torch_harness import trace

    from axloom import pipeline
    from axloom.options import Options
    from axloom.runtime.cpu.machines import FAMILIES
    from axloom.targets.cpu import passes as cpu

    rows, columns, target = 256, 1024, FAMILIES["avx2"]
    functions = {
        "softmax": lambda x: x.softmax(-1),
        "layer_norm": lambda x: torch.nn.functional.layer_norm(x.tanh(), [columns]),
    }
    graph = trace(functions[operation], torch.randn(rows, columns)).graph
    (kernel,) = pipeline.fuse(graph, Options(), target).steps[0].clusters

    def largest_temporary(**options):
        nest = cpu.loop_nest(kernel, Options.parse(options), target)
        return max(math.prod(buffer.shape) for buffer in nest.temporaries)

    assert largest_temporary(disable="compaction") >= rows * columns
    assert largest_temporary() <= columns
