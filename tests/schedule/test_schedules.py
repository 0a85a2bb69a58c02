"""Schedules written by hand. The sizes are odd, so that no split is even."""

import numpy as np
import pytest
from nest_interpreter import interpret_nest
from numpy_harness import NumpyHost, randn
from schedule_harness import object_code

from axloom.compiler.autoschedule import mark_parallel
from axloom.compiler.loops.compaction import compact
from axloom.compiler.loops.ir import Mark, without_bindings
from axloom.compiler.loops.printer import format_nest
from axloom.compiler.loops.verify import verify_nest
from axloom.compiler.loops.versioning import separate_tails
from axloom.compiler.schedule.automatic.accesses import share
from axloom.compiler.schedule.axes import Inner, Outer
from axloom.compiler.schedule.inlining import Mode, inline, inline_by_footprint
from axloom.compiler.schedule.lowering import lower
from axloom.compiler.schedule.replay import replay
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.staging import cache_write, rfactor, stage_value
from axloom.errors import ScheduleError
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, call
from axloom.ir.graph import Graph, Map, Reduce, Scan
from axloom.ir.index import Symbol, Var
from axloom.ir.kernel import Cluster, Kernel
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cpu.runner import CpuRunner
from axloom.targets.assembly import assemble

TARGET = host_target(1)
i, j, k = Var("i", 5), Var("j", 11), Var("k", 7)
x = Tensor("x", (5, 11), DType.FLOAT32)
a, b = Tensor("a", (5, 7), DType.FLOAT32), Tensor("b", (7, 11), DType.FLOAT32)
X, A, B = randn(5, 11), randn(5, 7, seed=1), randn(7, 11, seed=2)


def result(name, axes):
    return (Tensor(name, tuple(axis.extent for axis in axes), DType.FLOAT32),)


def mapping(name, axes, body):
    return Map(result(name, axes), axes, (body,), ())


def summing(name, axes, over, body):
    return Reduce(result(name, axes), axes, (body,), (), over, SUM)


def schedule_of(*nodes, shared=()):
    schedule = Schedule(Cluster(nodes, nodes[-1].results, shared))
    return schedule, *schedule.stages


def matmul():
    return schedule_of(summing("c", (i, j), (k,), a[i, k] * b[k, j]), shared=(i, j))


def row_sums():
    return schedule_of(summing("s", (i,), (j,), x[i, j]), shared=(i,))


def softmax():
    e = mapping("e", (i, j), call("exp", x[i, j]))
    s = summing("s", (i,), (j,), e.result[i, j])
    return schedule_of(e, s, mapping("y", (i, j), e.result[i, j] / s.result[i]), shared=(i,))


def running_sum():
    return schedule_of(Scan(result("y", (i, j)), (i, j), (x[i, j],), (), 1, SUM), shared=(i,))


def running_sum_in_pieces():
    schedule, y = running_sum()
    y.split(j, 4)
    return schedule, y


SOFTMAX = np.exp(X) / np.exp(X).sum(1, keepdims=True)


def run_natively(kernel, nest, inputs, sizes):
    code = {kernel: object_code(nest, host_target(1))}
    graph = Graph(nest.symbols, kernel.inputs, kernel.nodes, kernel.outputs)
    return CpuRunner(assemble(graph, [Kernel((kernel,))], code), NumpyHost())(inputs, sizes)


def check(schedule, inputs, expected, sizes=()):
    """Run it as lowered and as finished, both ways. Gives the elements that temporaries keep."""
    whole = without_bindings(lower(schedule))
    finished = separate_tails(compact(whole))
    for nest in (whole, finished):
        verify_nest(nest)
        interpreted = interpret_nest(nest, inputs, sizes)
        for (actual,) in (interpreted, run_natively(schedule.cluster, nest, inputs, sizes)):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
    return {buffer.name: buffer.size for buffer in finished.temporaries}


def test_a_vector_scans_its_lanes():
    schedule, y = running_sum_in_pieces()
    y.mark(y.loops[-1], Mark.VECTORIZE)
    check(schedule, [X], X.cumsum(1))


def test_readers_of_a_scan_see_every_step():
    schedule, y = running_sum()
    cache_write(schedule, y)
    inline_by_footprint(schedule, TARGET)
    check(schedule, [X], X.cumsum(1))


def test_a_vectorized_loop_runs_innermost_wherever_it_stands():
    schedule, s = row_sums()
    outer, lane = s.split(j, 4)
    s.mark(lane, Mark.VECTORIZE)
    s.move_last([outer])
    assert "vectorize" in format_nest(without_bindings(lower(schedule))).splitlines()[-2]
    check(schedule, [X], X.sum(1))


def test_a_reduction_starts_just_outside_its_first_reduced_loop():
    schedule, c = matmul()
    c.reorder([i, k, j])
    assert format_nest(without_bindings(lower(schedule))).splitlines()[3:] == [
        "for i < 5:",
        "  for j < 11:",
        "    c[i, j] = 0",
        "  for k < 7:",
        "    for j < 11:",
        "      c[i, j] sum= (a[i, k] * b[k, j])",
    ]
    check(schedule, [A, B], A @ B)


@pytest.mark.parametrize("factor", [1, 3, 16])
@pytest.mark.parametrize("axis", [j, k], ids=["kept", "reduced"])
def test_split(axis, factor):
    schedule, c = matmul()
    outer, inner = c.split(axis, factor)
    assert (outer.extent, inner.extent) == (-(-axis.extent // factor), factor)
    check(schedule, [A, B], A @ B)


@pytest.mark.parametrize("seed", range(6))
def test_nested_splits_in_any_order(seed):
    schedule, c = matmul()
    c.split(c.split(j, 5)[1], 2)
    c.split(k, 3)
    c.reorder([c.loops[n] for n in np.random.default_rng(seed).permutation(len(c.loops))])
    check(schedule, [A, B], A @ B)


@pytest.mark.parametrize("pair", [(i, j), (j, i)], ids=["rows first", "columns first"])
def test_vectors_across_merged_loops(pair):
    schedule, c = matmul()
    _, lane = c.split(c.merge(*pair), 8)
    c.move_last([lane])
    c.mark(lane, Mark.VECTORIZE)
    check(schedule, [A, B], A @ B)


def test_a_piece_of_a_split_merges_with_another_loop():
    schedule, c = matmul()
    c.merge(i, c.split(j, 4)[0])
    check(schedule, [A, B], A @ B)


@pytest.mark.parametrize("piece", [0, 1], ids=["outer", "inner"])
def test_rfactor(piece):
    schedule, s = row_sums()
    rfactor(schedule, s, [s.split(j, 4)[piece]])
    inline_by_footprint(schedule, TARGET)
    assert check(schedule, [X], X.sum(1))["s_part"] <= 4


@pytest.mark.parametrize("length", [1, 4, 11])
def test_a_partial_sum_for_each_lane_of_a_symbolic_row(length):
    column = Var("j", Symbol("n", 11))
    rows = Tensor("x", (5, column.extent), DType.FLOAT32)
    schedule, s = schedule_of(summing("s", (i,), (column,), rows[i, column]))
    outer, lane = s.split(column, 4)
    for stage in (rfactor(schedule, s, [outer]), s):
        stage.mark(lane, Mark.VECTORIZE)
    inline_by_footprint(schedule, TARGET)
    data = randn(5, length)
    assert check(schedule, [data], data.sum(1), (length,)) == {"s_part": 4}


def test_a_register_tile_is_a_split_a_reorder_and_a_compacted_accumulator():
    schedule, c = matmul()
    share(schedule, [Outer(j, 4), Outer(i, 2)])
    row, lane = Inner(i, 2), Inner(j, 4)
    c.move_last([k, row, lane])
    (copy,) = cache_write(schedule, c)
    stage_value(schedule, c, b[k, j], "packed").mark(lane, Mark.VECTORIZE)
    for stage in (c, copy):
        stage.mark(row, Mark.UNROLL)
        stage.mark(lane, Mark.VECTORIZE)
    mark_parallel(schedule, 2)
    inline_by_footprint(schedule, TARGET)
    assert check(schedule, [A, B], A @ B) == {"packed": 7 * 4, "c_acc": 2 * 4}


def test_a_wider_accumulator_keeps_what_float32_would_lose():
    schedule, s = row_sums()
    cache_write(schedule, s, DType.FLOAT64)
    data = np.tile(np.float32([2**25, *[1] * 9, -(2**25)]), (5, 1))
    check(schedule, [data], [9] * 5)


def test_a_scan_in_vectors_across_its_rows():
    schedule, y = running_sum()
    _, lane = y.split(i, 4)
    y.move_last([lane])
    y.mark(lane, Mark.VECTORIZE)
    check(schedule, [X], X.cumsum(1))


def test_softmax_keeps_a_row():
    schedule, e, s, y = softmax()
    assert check(schedule, [X], SOFTMAX) == {"e": 55, "s": 5}
    inline_by_footprint(schedule, TARGET)
    assert [stage.compute_at for stage in (e, s, y)] == [1, 1, 0]
    assert check(schedule, [X], SOFTMAX) == {"e": 11, "s": 1}


def test_a_producer_streams_into_a_reduction_whose_reader_waits():
    e = mapping("e", (i, j), x[i, j] * x[i, j])
    s = summing("s", (i,), (j,), e.result[i, j])
    schedule, *stages = schedule_of(e, s, mapping("y", (i,), s.result[i] + 1))
    inline_by_footprint(schedule, TARGET)
    assert [stage.compute_at for stage in stages] == [2, 1, 0]
    assert check(schedule, [X], (X * X).sum(1) + 1) == {"e": 1, "s": 1}


@pytest.mark.parametrize(("position", "elements"), [(0, 5 * 12), (1, 12), (2, 4), (3, 1)])
def test_each_position_leaves_the_product_of_the_remaining_extents(position, elements):
    node = mapping("t", (i, j), x[i, j] * 2)
    schedule, t, _ = schedule_of(node, mapping("y", (i, j), node.result[i, j] + 1))
    t.split(j, 4)
    replay(schedule, t, 3)
    inline(schedule, t, position, Mode.STANDARD)
    assert check(schedule, [X], X * 2 + 1) == {"t": elements}


@pytest.mark.parametrize(("replayed", "position", "elements"), [(False, 0, 55), (True, 2, 1)])
def test_a_transpose_shares_loops_only_in_the_same_order(replayed, position, elements):
    node = mapping("t", (i, j), x[i, j] * 2)
    schedule, t, y = schedule_of(node, mapping("y", (j, i), node.result[i, j]))
    if replayed:
        replay(schedule, y, 2)
    inline_by_footprint(schedule, TARGET)
    assert t.compute_at == position
    assert check(schedule, [X], X.T * 2) == {"t": elements}


def test_a_matrix_plus_its_transpose_shares_nothing():
    column, square = Var("j", 5), Tensor("x", (5, 5), DType.FLOAT32)
    node = mapping("t", (i, column), square[i, column] * 2)
    both = node.result[i, column] + node.result[column, i]
    schedule, t, _ = schedule_of(node, mapping("y", (i, column), both))
    inline_by_footprint(schedule, TARGET)
    assert t.compute_at == 0
    data = randn(5, 5)
    assert check(schedule, [data], 2 * (data + data.T)) == {"t": 25}


def state_of(schedule):
    return [
        (stage, stage.node, list(stage.loops), dict(stage.marks), stage.compute_at, stage.anchors)
        for stage in schedule.stages
    ]


def assert_refused(schedule, step, reason):
    before = state_of(schedule)
    with pytest.raises(ScheduleError, match=reason):
        step()
    assert state_of(schedule) == before


@pytest.mark.parametrize(
    ("make", "step", "reason"),
    [
        (matmul, lambda _, c: c.split(i, 0), "c, loop i: .* not 0"),
        (matmul, lambda _, c: c.split(Var("q", 4), 2), "has no loop q"),
        (matmul, lambda _, c: c.merge(j, k), "only one of it and k is reduced"),
        (matmul, lambda _, c: c.merge(j, j), "merged with itself"),
        (matmul, lambda _, c: c.reorder([i, j]), "no permutation"),
        (matmul, lambda _, c: c.reorder([i, j, j]), "no permutation"),
        (matmul, lambda _, c: c.mark(k, Mark.PARALLEL), "c, loop k: .* use rfactor"),
        (matmul, lambda schedule, c: rfactor(schedule, c, [j]), "only the reduced loops"),
        (running_sum, lambda schedule, y: rfactor(schedule, y, [j]), "of a reduction"),
        (running_sum_in_pieces, lambda _, y: y.move_last([y.loops[1]]), "keep their order"),
        (running_sum_in_pieces, lambda _, y: y.mark(y.loops[1], Mark.VECTORIZE), "each other"),
    ],
)
def test_an_illegal_step_changes_nothing(make, step, reason):
    schedule, stage = make()
    assert_refused(schedule, lambda: step(schedule, stage), reason)


def test_marked_and_shared_loops_are_settled():
    schedule, e, _, y = softmax()
    inline_by_footprint(schedule, TARGET)
    assert_refused(schedule, lambda: e.split(i, 2), "shared with its consumers")
    assert_refused(schedule, lambda: e.reorder([j, i]), "shared with its consumers")
    outer, inner = y.split(j, 8)
    y.mark(inner, Mark.VECTORIZE)
    assert_refused(schedule, lambda: y.mark(outer, Mark.VECTORIZE), "vectorized already")
    assert_refused(schedule, lambda: y.split(inner, 2), "marked")
    check(schedule, [X], SOFTMAX)


@pytest.mark.parametrize(
    ("stage", "reason"), [(0, "e, loop j: .* must persist"), (1, "s, loop j: .* is reduced")]
)
def test_a_position_past_the_limit_names_the_axis_and_the_rule(stage, reason):
    schedule, *stages = softmax()
    own = stages[stage]
    assert_refused(schedule, lambda: inline(schedule, own, 2, Mode.STANDARD, [own]), reason)
