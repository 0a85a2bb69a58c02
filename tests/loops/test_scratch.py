"""Where temporaries end up: sharing an arena, overwriting each other, or in registers."""

import re

import numpy as np
import pytest
from nest_building import checked_compaction, loop, put, run_natively, tensors

from axloom import costs
from axloom.compiler.loops.compaction import compact
from axloom.compiler.loops.ir import If, LoopNest, Mark, after
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import const
from axloom.ir.index import Symbol, Var, hint
from axloom.runtime.cpu.llvm import compile_assembly
from axloom.runtime.cpu.machines import FAMILIES
from axloom.targets.cpu.emitter import emit_module, example_scratch_bytes, scratch_layout

ZERO = const(0, DType.FLOAT32)
n = Symbol("n", 16)
i, k, j = Var("i", 2), Var("k", 2), Var("j", n)
x, y, a, b, c = tensors(x=(2, n), y=(2, n), a=(2, n), b=(2, n), c=(2, n))
ROW_BYTES = 64


def copy(target, source, at=n - 1 - j):
    return loop(j, put(target[i, j], source[i, at] * 2))


def offsets(*body, output=y, temporaries=(a, b, c)):
    nest = LoopNest((x,), (output,), (n,), temporaries, body)
    places, total = scratch_layout(checked_compaction(nest, [19], natively=True))
    return {buffer.name: hint(start) // ROW_BYTES for buffer, start in places.items()}, hint(total)


def test_buffers_that_are_never_live_together_share_memory():
    body = loop(i, copy(a, x), copy(b, a), copy(c, b), copy(y, c))
    assert offsets(body) == ({"a": 0, "b": 1, "c": 0}, 2 * ROW_BYTES)


def test_a_last_elementwise_use_is_overwritten_in_place():
    body = loop(i, copy(a, x), copy(b, a, j), copy(c, b, j), copy(y, c))
    assert offsets(body) == ({"a": 0, "b": 0, "c": 0}, ROW_BYTES)


def test_a_buffer_that_is_read_again_is_not_overwritten():
    use = loop(j, put(y[i, j], a[i, j] + b[i, n - 1 - j]))
    assert offsets(loop(i, copy(a, x), copy(b, a, j), use), temporaries=(a, b))[1] == 2 * ROW_BYTES


def test_a_store_that_is_repeated_is_not_made_in_place():
    body = loop(i, copy(a, x), loop(k, copy(b, a, j)), copy(y, b))
    assert offsets(body, temporaries=(a, b))[1] == 2 * ROW_BYTES


def test_a_value_carried_round_a_loop_is_live_all_through_it():
    carried = If((-k,), (copy(a, x),)), copy(b, a), copy(c, b), copy(y, c)
    assert offsets(loop(i, loop(k, *carried)))[1] == 3 * ROW_BYTES


def test_a_buffer_filled_between_parallel_loops_lasts_through_their_tasks():
    (z,) = tensors(z=(2, 2, n))
    tasks = loop(k, copy(b, a), copy(c, b), loop(j, put(z[i, k, j], c[i, j])), mark=Mark.PARALLEL)
    assert offsets(loop(i, copy(a, x), tasks, mark=Mark.PARALLEL), output=z)[1] == 3 * ROW_BYTES


def test_a_prelude_gives_back_its_temporaries_but_not_its_results():
    prelude = LoopNest((x,), (b,), (n,), (a,), (loop(i, copy(a, x), copy(b, a)),))
    main = LoopNest((b,), (y,), (n,), (c,), (loop(i, copy(c, b), copy(y, c)),))
    places, total = scratch_layout(after([compact(prelude)], compact(main)))
    assert {t.name: hint(start) // ROW_BYTES for t, start in places.items()} == {
        "b": 0,
        "a": 2,
        "c": 2,
    }
    assert hint(total) == 3 * ROW_BYTES


def test_a_place_is_reused_only_if_it_is_large_enough_at_every_size(monkeypatch):
    monkeypatch.setattr(costs, "STACK_TEMPORARY_BYTES", 0)
    (fixed,) = tensors(fixed=(2, 16))
    slot = Var("slot", 16)
    first = loop(slot, put(fixed[i, slot], x[i, 0] + 1)), loop(j, put(b[i, j], fixed[i, j % 16]))
    places, _ = offsets(loop(i, *first, copy(c, b), copy(y, c)), temporaries=(fixed, b, c))
    assert places["c"] > places["b"]


@pytest.mark.parametrize("family", ["avx2", "neon"])
def test_an_element_and_a_tile_live_in_registers(family):
    target = FAMILIES[family]
    width = target.lanes(4)
    row, lane, term = Var("row", 4), Var("lane", width), Var("term", n)
    left, right, out, tile, factor = tensors(
        left=(n, 4, n), right=(n, width), out=(n, 4, width), tile=(n, 4, width), factor=(n, n, 4)
    )

    def each(store, *before):
        return loop(row, *before, loop(lane, store, mark=Mark.VECTORIZE), mark=Mark.UNROLL)

    total, scale = tile[j, row, lane], factor[j, term, row]
    add = each(put(total, scale * right[term, lane], SUM), put(scale, left[j, row, term] * 2))
    body = loop(j, each(put(total, ZERO)), loop(term, add), each(put(out[j, row, lane], total)))
    nest = compact(LoopNest((left, right), (out,), (n,), (tile, factor), (body,)))
    assert example_scratch_bytes(nest) == 4 * (4 * width + 1)

    assembly = compile_assembly(emit_module(nest, target), target)
    vector_stores = {"avx2": r"vmov[au]ps\s+%ymm\d+, .*\(", "neon": r"\bst(?:r|p|ur)\s+q"}[family]
    on_the_stack = {"avx2": r"mm\d.*\(%r[sb]p|\(%r[sb]p.*mm\d", "neon": r"\b[qsv]\d+.*\[(sp|x29)"}
    assert len(re.findall(r"vfmadd|fmla", assembly)) == 4
    assert 0 < len(re.findall(vector_stores, assembly)) <= 4
    assert not re.search(on_the_stack[family], assembly)


def test_a_statement_that_a_thread_may_repeat_does_not_overwrite_in_place():
    outer, task, column = Var("outer", 2), Var("task", 3), Var("column", 1024)
    x, a, b, y = tensors(x=(2, 1024), a=(2, 1024), b=(2, 1024), y=(2, 3))
    tasks = loop(task, put(y[outer, task], b[outer * outer, task]), mark=Mark.PARALLEL)
    body = (
        loop(i, loop(column, put(a[i, column], x[i, column]))),
        loop(
            outer,
            loop(column, put(b[outer, column], a[outer, column] * 2)),
            tasks,
            mark=Mark.PARALLEL,
        ),
    )
    checked_compaction(LoopNest((x,), (y,), (), (a, b), body), natively=True)


def test_a_tile_is_not_read_ahead_of_its_stores():
    row, lane = Var("row", 8), Var("lane", 8)
    x, y, t = tensors(x=(8, 8), y=(8, 8), t=(8, 8))
    stores = put(t[lane, row], x[row, lane] * 2), put(y[row, lane], t[lane, row] + 1)
    body = loop(row, loop(lane, *stores, mark=Mark.VECTORIZE), mark=Mark.UNROLL)
    data = np.arange(64, dtype=np.float32).reshape(8, 8)
    (found,) = run_natively(LoopNest((x,), (y,), (), (t,), (body,)), [data])
    assert np.array_equal(found, data * 2 + 1)
