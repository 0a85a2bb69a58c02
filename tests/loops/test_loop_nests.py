"""The loop IR's printer, verifier and interpreter, and the separation of tails and interiors."""

import numpy as np
import pytest
from nest_building import lines, loop, put
from nest_interpreter import interpret_nest
from numpy_harness import randn

from axloom.compiler.loops.ir import Barrier, For, If, Let, LoopNest, Mark, Store, without_bindings
from axloom.compiler.loops.printer import format_nest
from axloom.compiler.loops.threads import for_cpu
from axloom.compiler.loops.verify import verify_nest
from axloom.compiler.loops.versioning import separate_interiors, separate_tails
from axloom.errors import InvalidIRError
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, const, when
from axloom.ir.index import Symbol, Var, ceil_div
from axloom.runtime.cpu.machines import FAMILIES
from axloom.targets.cpu.emitter import emit_module

x, y, stranger = (Tensor(name, (4, 8), DType.FLOAT32) for name in ("x", "y", "stranger"))
t = Tensor("t", (), DType.FLOAT32)
n = Symbol("n", 4)
i, j = Var("i", 4), Var("j", 8)


def nest_of(*body):
    return LoopNest((x,), (y,), (n,), (t,), body)


COPY, ROW, CORNER = put(y[i, j], x[i, j]), put(y[0, j], x[0, j]), put(y[0, 0], x[0, 0])


def test_every_kind_of_statement_prints():
    nest = nest_of(
        loop(
            i,
            put(t[()], const(0, DType.FLOAT32)),
            loop(j, put(t[()], x[i, j], SUM), mark=Mark.UNROLL, conditions=(n - j,)),
            If(
                (i - 1, 2 - i),
                (loop(j, put(y[i, j], x[i, j] / t[()]), mark=Mark.VECTORIZE),),
                (loop(j, COPY),),
            ),
            mark=Mark.PARALLEL,
        )
    )
    verify_nest(nest)
    assert format_nest(nest) == lines("""
        input x: float32[4, 8]
        output y: float32[4, 8]
        temporary t: float32[]
        parallel i < 4:
          t[] = 0
          unroll j < 8 if -j + n >= 0:
            t[] sum= x[i, j]
          if i - 1 >= 0 and -i + 2 >= 0:
            vectorize j < 8:
              y[i, j] = (x[i, j] / t[])
          else:
            for j < 8:
              y[i, j] = x[i, j]
    """)


BAD_NESTS = {
    "a value for each target": [Store((y[0, 0],), ())],
    "x is written but is not writable": [put(x[0, 0], y[0, 0])],
    "stranger is written but is not writable": [put(stranger[0, 0], x[0, 0])],
    "stranger is read but not declared": [put(y[0, 0], stranger[0, 0])],
    "y is float32, not float64": [put(y[0, 0], x[0, 0].to(DType.FLOAT64))],
    "y uses a loop it is not in": [loop(i, COPY)],
    "j - 1 uses a loop it is not in": [loop(i, If((j - 1,), (CORNER,)))],
    "written by several threads": [CORNER, loop(j, ROW, mark=Mark.PARALLEL)],
    "the loop j is nested in itself": [loop(j, loop(j, ROW))],
    "parallel loop j is not outermost": [loop(i, loop(j, COPY, mark=Mark.PARALLEL))],
    "m needs a constant extent": [loop(Var("m", n), CORNER, mark=Mark.UNROLL)],
    "needs a power of two": [loop(Var("m", 6), CORNER, mark=Mark.VECTORIZE)],
    "vectorized loop i is not innermost": [loop(i, loop(j, COPY), mark=Mark.VECTORIZE)],
}


@pytest.mark.parametrize("complaint", BAD_NESTS)
def test_the_verifier_rejects(complaint):
    with pytest.raises(InvalidIRError, match=complaint):
        verify_nest(nest_of(*BAD_NESTS[complaint]))


def test_the_verifier_rejects_two_parallel_nests():
    with pytest.raises(InvalidIRError, match="not outermost"):
        verify_nest(nest_of(*(loop(j, ROW, mark=Mark.PARALLEL) for _ in range(2))))


@pytest.mark.parametrize("store", [put(y[0, j - 1], x[0, j]), put(y[0, j], x[0, j + 1])])
def test_the_interpreter_checks_bounds(store):
    with pytest.raises(InvalidIRError, match="out of bounds"):
        interpret_nest(nest_of(loop(j, store)), [randn(4, 8)], [4])


def doubling_in_vectors(size):
    source, result = (Tensor(name, (size,), DType.FLOAT32) for name in "xy")
    tile = Var("o", ceil_div(size, 8))
    at = 8 * tile + j
    store = put(result[at], source[at] * 2)
    lanes = loop(j, store, mark=Mark.VECTORIZE, conditions=(size - 1 - at,))
    symbols = () if isinstance(size, int) else (size,)
    return LoopNest((source,), (result,), symbols, (), (loop(tile, lanes),))


def test_full_tiles_lose_their_mask_and_the_last_gets_a_constant_one():
    nest = separate_tails(doubling_in_vectors(100))
    assert format_nest(nest) == lines("""
        input x: float32[100]
        output y: float32[100]
        for o < 13:
          if -8*o + 92 >= 0:
            vectorize j < 8:
              y[8*o + j] = (x[8*o + j] * 2)
          else:
            vectorize j < 8 if -j + 3 >= 0:
              y[8*o + j] = (x[8*o + j] * 2)
    """)
    np.testing.assert_array_equal(interpret_nest(nest, [randn(100)])[0], randn(100) * 2)


@pytest.mark.parametrize("is_guarded", [False, True])
def test_the_last_tile_gets_a_constant_mask_only_if_no_tile_is_empty(is_guarded):
    room = 19 - 8 * i
    lanes = loop(j, COPY, mark=Mark.VECTORIZE, conditions=(room - j,))
    nest = separate_tails(nest_of(loop(i, lanes, conditions=(2 - i,) * is_guarded)))
    assert ("if -j + 3 >= 0" in format_nest(nest)) == is_guarded
    assert np.isfinite(interpret_nest(nest, [randn(4, 8)], [4])[0]).sum() == 20


@pytest.mark.parametrize("size", [1, 7, 8, 9, 16, 23])
def test_tails_of_a_symbolic_size(size):
    nest = separate_tails(doubling_in_vectors(n))
    verify_nest(nest)
    (choice,) = nest.body[0].body
    assert choice.then[0].conditions == ()
    np.testing.assert_array_equal(interpret_nest(nest, [randn(size)], [size])[0], randn(size) * 2)


def choosing_in_vectors(start):
    """Zeros before `start`, and from there on the input."""
    source, result = (Tensor(name, (64,), DType.FLOAT32) for name in "xy")
    tile = Var("o", 8)
    at = 8 * tile + j
    store = put(result[at], when([at - start], source[at - start], 0))
    return LoopNest(
        (source,), (result,), (), (), (loop(tile, loop(j, store, mark=Mark.VECTORIZE)),)
    )


def test_tiles_away_from_a_border_make_no_choice():
    assert format_nest(separate_interiors(choosing_in_vectors(3))) == lines("""
        input x: float32[64]
        output y: float32[64]
        for o < 8:
          if 8*o - 3 >= 0:
            vectorize j < 8:
              y[8*o + j] = x[8*o + j - 3]
          else:
            vectorize j < 8:
              y[8*o + j] = (x[8*o + j - 3] if 8*o + j - 3 >= 0 else 0)
    """)


@pytest.mark.parametrize(("start", "has_versions"), [(3, True), (8, True), (30, False), (57, True)])
def test_only_a_lopsided_choice_gets_a_version(start, has_versions):
    nest = separate_interiors(choosing_in_vectors(start))
    verify_nest(nest)
    assert isinstance(nest.body[0].body[0], If) == has_versions
    expected = np.concatenate([np.zeros(start), randn(64)[:-start]])
    np.testing.assert_array_equal(interpret_nest(nest, [randn(64)])[0], expected)


def test_labels_and_bindings_name_variables_within_their_scope():
    whole, twin = Var("i", 8), Var("j", 8)
    bound = Let(((twin, j), (whole, 7 - twin)), (put(y[i, whole], x[i, twin]),))
    rows = For(i, (For(j, (bound,), label="row"), Barrier(), loop(twin, CORNER)), label="row")
    nest = LoopNest((x,), (y,), (), (t,), (rows, loop(i, loop(j, COPY))), frozenset([t]))
    verify_nest(nest)
    assert format_nest(nest) == lines("""
        input x: float32[4, 8]
        output y: float32[4, 8]
        shared t: float32[]
        for row < 4:
          for row'1 < 8:
            let j = row'1, i = -j + 7:
              y[row, i] = x[row, j]
          barrier
          for j < 8:
            y[0, 0] = x[0, 0]
        for i < 4:
          for j < 8:
            y[i, j] = x[i, j]
    """)


def test_bindings_are_substituted_everywhere_in_their_scope():
    outer, inner = Var("o", 2), Var("v", 4)
    stores = If((6 - j,), (COPY,), (put(y[i, j], x[j // 4, j % 4]),))
    nest = nest_of(
        loop(outer, loop(inner, Let(((j, 4 * outer + inner), (i, j // 4)), (stores,)))),
        Let(((j, 1), (i, 3)), (loop(j, COPY),)),
    )
    verify_nest(nest)
    assert format_nest(without_bindings(nest)).endswith(
        lines("""
        for o < 2:
          for v < 4:
            if -4*o - v + 6 >= 0:
              y[o, 4*o + v] = x[o, 4*o + v]
            else:
              y[o, 4*o + v] = x[o, v]
        for j < 8:
          y[3, j] = x[3, j]
    """)
    )


def test_a_cpu_unrolls_groups_and_takes_blocks_and_threads_in_turn():
    group = loop(Var("g", 2), COPY, mark=Mark.GROUP)
    nest = for_cpu(nest_of(loop(i, loop(j, group, mark=Mark.THREAD), Barrier(), mark=Mark.BLOCK)))
    assert format_nest(nest).endswith(
        lines("""
        for i < 4:
          for j < 8:
            unroll g < 2:
              y[i, j] = x[i, j]
    """)
    )


def test_a_cpu_refuses_threads_that_wait_for_each_other():
    with pytest.raises(InvalidIRError, match="cannot take turns"):
        for_cpu(nest_of(loop(j, ROW, Barrier(), ROW, mark=Mark.THREAD)))


def test_threads_are_not_mistaken_for_a_serial_loop():
    with pytest.raises(InvalidIRError, match="no CPU code"):
        emit_module(nest_of(loop(j, ROW, mark=Mark.THREAD)), FAMILIES["avx2"])


def test_a_sums_vectors_beyond_its_tensor_load_nothing():
    source, total = Tensor("x", (43,), DType.FLOAT32), Tensor("y", (8,), DType.FLOAT32)
    tile = Var("o", 8)
    term = when([42 - 8 * tile - j], source[8 * tile + j], 0)
    start = loop(j, put(total[j], const(0, DType.FLOAT32)))
    folds = loop(tile, loop(j, Store((total[j],), (term,), SUM), mark=Mark.VECTORIZE))
    nest = separate_interiors(LoopNest((source,), (total,), (), (), (start, folds)))
    assert "if 8*o - 43 >= 0:\n    vectorize j < 8:\n      y[j] sum= 0" in format_nest(nest)
    expected = np.pad(randn(43), (0, 21)).reshape(8, 8).sum(0)
    np.testing.assert_allclose(interpret_nest(nest, [randn(43)])[0], expected, rtol=1e-5)
