import math

import numpy as np
import pytest
from nest_building import loop, put, tensors
from numpy_harness import randn

from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import const, lookup
from axloom.ir.index import Var
from axloom.loops.compaction import compact
from axloom.loops.interpret import interpret_nest
from axloom.loops.ir import If, LoopNest, Mark
from axloom.loops.verify import verify_nest

ZERO = const(0, DType.FLOAT32)
i, j, k = Var("i", 4), Var("j", 8), Var("k", 3)
other_i, other_j = Var("i", 4), Var("j", 8)


def compacted_shape(x, y, t, *body):
    """The shape of `t` after compaction, which must leave the result as it was."""
    nest = LoopNest((x,), (y,), (), (t,), body)
    smaller = compact(nest)
    verify_nest(smaller)
    data = [randn(*x.shape)]
    (before,), (after,) = interpret_nest(nest, data), interpret_nest(smaller, data)
    assert not np.isnan(before).any()
    np.testing.assert_array_equal(after, before)
    return smaller.temporaries[0].shape


def test_a_value_used_at_once_needs_one_element():
    x, y, t = tensors(x=(4,), y=(4,), t=(4,))
    assert compacted_shape(x, y, t, loop(i, put(t[i], x[i]), put(y[i], t[i] * 2))) == (1,)


@pytest.mark.parametrize("second", [j, other_j], ids=["one variable", "two variables"])
def test_a_row_that_passes_between_two_loops_stays(second):
    x, y, t = tensors(x=(4, 8), y=(4, 8), t=(4, 8))
    body = loop(i, loop(j, put(t[i, j], x[i, j])), loop(second, put(y[i, second], t[i, second])))
    assert compacted_shape(x, y, t, body) == (1, 8)


@pytest.mark.parametrize("second", [i, other_i], ids=["one variable", "two variables"])
def test_a_buffer_that_outlives_its_loop_stays(second):
    x, y, t = tensors(x=(4,), y=(4,), t=(4,))
    body = loop(i, put(t[i], x[i])), loop(second, put(y[second], t[second]))
    assert compacted_shape(x, y, t, *body) == (4,)


def test_an_accumulator_carried_across_an_outer_loop_stays():
    x, y, t = tensors(x=(3, 4), y=(3, 4), t=(4,))
    steps = If((-k,), (put(t[i], ZERO),)), put(t[i], x[k, i], SUM), put(y[k, i], t[i])
    assert compacted_shape(x, y, t, loop(k, loop(i, *steps))) == (4,)


def test_an_accumulator_started_in_each_iteration_needs_one_element():
    x, y, t = tensors(x=(3, 4), y=(4,), t=(4,))
    body = loop(i, put(t[i], ZERO), loop(k, put(t[i], x[k, i], SUM)), put(y[i], t[i]))
    assert compacted_shape(x, y, t, body) == (1,)


def test_a_conflict_is_permanent():
    x, y, t = tensors(x=(4,), y=(2, 4), t=(4,))
    body = loop(i, put(t[i], x[i]), put(y[0, i], t[0]), put(y[1, i], t[i]))
    assert compacted_shape(x, y, t, body) == (4,)


def test_a_sliding_window_is_folded():
    x, y, t = tensors(x=(4,), y=(4,), t=(5,))
    body = put(t[0], ZERO), loop(i, put(t[i + 1], x[i]), put(y[i], t[i + 1] - t[i]))
    assert compacted_shape(x, y, t, *body) == (2,)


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
    from axloom.targets.cpu.machines import FAMILIES

    rows, columns, target = 256, 1024, FAMILIES["avx2"]
    functions = {
        "softmax": lambda x: x.softmax(-1),
        "layer_norm": lambda x: torch.nn.functional.layer_norm(x.tanh(), [columns]),
    }
    graph = trace(functions[operation], torch.randn(rows, columns)).graph
    (kernel,) = pipeline.fuse(graph, Options(), target).steps[0].clusters

    def largest_temporary(**options):
        nest = pipeline.loop_nest(kernel, Options.parse(options), target)
        return max(math.prod(buffer.shape) for buffer in nest.temporaries)

    assert largest_temporary(disable="compaction") >= rows * columns
    assert largest_temporary() <= columns
