"""Storage folding."""

import pytest
from nest_building import checked_compaction, loop, put, tensors

from axloom.compiler.loops.ir import If, LoopNest, Mark
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import const, when
from axloom.ir.index import Symbol, Var, ceil_div, minimum
from axloom.runtime.cpu.machines import FAMILIES
from axloom.targets.cpu.emitter import emit_module

ZERO = const(0, DType.FLOAT32)
i, k, w, r, lane = Var("i", 7), Var("k", 2), Var("w", 3), Var("r", 3), Var("lane", 4)
n = Symbol("n", 7)


def blur(height=7, tile=4, step=1, columns=2, outer_columns=False, producer="map", reader="sum"):
    """A window of three rows, of which each step computes only the new ones."""
    io, ii, jo = Var("io", ceil_div(height, tile)), Var("ii", tile), Var("jo", columns)
    at = 0 if io.extent == 1 else io
    row, column = tile * at + ii, 4 * jo + lane
    rows_shape = (step * (tile - 1) + 3, columns)[:: -1 if outer_columns else 1]
    x, y, rows = tensors(
        x=(step * (height - 1) + 3, 4 * columns + 1),
        y=(height, 4 * columns),
        rows=(io.extent, *rows_shape, 4),
    )

    def across(*statements):
        vectors = [loop(lane, statement, mark=Mark.VECTORIZE) for statement in statements]
        return vectors if outer_columns else [loop(jo, each) for each in vectors]

    def window(offset):
        return rows[(at, *(step * ii + offset, jo)[:: -1 if outer_columns else 1], lane)]

    source, result = x[step * row + w, column + k], y[row, column]
    fill = {
        "map": across(put(window(w), x[step * row + w, column])),
        "reduction": [*across(put(window(w), ZERO)), loop(k, *across(put(window(w), source, SUM)))],
    }[producer]
    use = {
        "sum": across(put(result, window(0) + 2 * window(1) + 3 * window(2))),
        "reduction": [*across(put(result, ZERO)), loop(r, *across(put(result, window(r), SUM)))],
        "padded": across(
            put(result, when([row - 1], window(0), 0) + when([5 - row], window(2), 0))
        ),
    }[reader]
    body = [loop(w, *fill, conditions=(w - (3 - step) * minimum(ii, 1),)), *use]
    body = [loop(jo, *body)] if outer_columns else body
    sliding = loop(ii, *body, conditions=(height - 1 - row,))
    whole = sliding if io.extent == 1 else loop(io, sliding, mark=Mark.PARALLEL)
    return LoopNest((x,), (y,), (n,), (rows,), (whole,))


BLURS = {
    "plain": ({}, (1, 3, 2, 4)),
    "step 2": ({"step": 2}, (1, 3, 2, 4)),
    "columns around the window": ({"outer_columns": True}, (1, 2, 3, 4)),
    "a reduction reads": ({"reader": "reduction"}, (1, 3, 2, 4)),
    "a reduction writes": ({"producer": "reduction"}, (1, 3, 2, 4)),
    "guarded reads": ({"reader": "padded"}, (1, 3, 2, 4)),
    "symbolic tiles and columns": ({"height": n, "columns": n}, (1, 3, n, 4)),
    "one tile": ({"tile": 7}, (1, 3, 2, 4)),
    "one symbolic tile": ({"height": n, "tile": n}, (1, 3, 2, 4)),
}


@pytest.mark.parametrize("name", BLURS)
def test_a_blur_keeps_three_rows(name):
    settings, shape = BLURS[name]
    assert checked_compaction(blur(**settings), [6], natively=True).temporaries[0].shape == shape


def test_folded_rows_are_read_in_whole_vectors():
    source = emit_module(checked_compaction(blur(), [6]), FAMILIES["avx2"])
    assert "load <4 x float>" in source
    assert "llvm.masked" not in source


def slots(x, y, t, *body):
    nest = LoopNest((x,), (y,), (n,), (t,), body)
    return checked_compaction(nest, [5], natively=True).temporaries[0].shape


@pytest.mark.parametrize("extent", [7, n])
def test_a_recurrence_read_after_its_loop(extent):
    x, y, t = tensors(x=(extent,), y=(), t=(extent + 2,))
    step = Var("step", extent)
    start = put(t[0], x[0]), put(t[1], ZERO)
    recur = loop(step, put(t[step + 2], t[step + 1] * 0.5 + t[step] + x[step]))
    assert slots(x, y, t, *start, recur, put(y[()], t[extent + 1] - t[extent])) == (3,)
    assert slots(x, y, t, *start, recur, put(y[()], t[extent + 1] - t[0])) == (extent + 2,)


def test_a_window_that_slides_backwards():
    x, y, t = tensors(x=(7,), y=(7,), t=(8,))
    body = loop(i, put(t[6 - i], x[i]), put(y[i], t[7 - i] - t[6 - i]))
    assert slots(x, y, t, put(t[7], ZERO), body) == (2,)


@pytest.mark.parametrize(("stride", "kept"), [(7, 2), (2, 8)], ids=["goes on", "goes back"])
def test_a_window_that_slides_through_two_loops(stride, kept):
    x, y, t = tensors(x=(3, 7), y=(3, 7), t=(22,))
    at = stride * w + i
    body = loop(w, loop(i, put(t[at + 1], x[w, i]), put(y[w, i], t[at + 1] - t[at])))
    assert slots(x, y, t, put(t[0], ZERO), body) == (kept,)


def test_a_window_is_not_folded_if_an_outer_loop_comes_back_for_it():
    x, y, t = tensors(x=(7,), y=(2, 7), t=(7,))
    body = loop(k, loop(i, If((-k,), (put(t[i], x[i]),)), put(y[k, i], t[i])))
    assert slots(x, y, t, body) == (7,)


def test_an_axis_of_vector_lanes_is_not_folded():
    x, y, t = tensors(x=(28,), y=(28,), t=(29,))
    at = 4 * i + lane
    passes = (
        loop(lane, s, mark=Mark.VECTORIZE) for s in (put(t[at + 1], x[at]), put(y[at], t[at]))
    )
    assert slots(x, y, t, put(t[0], ZERO), loop(i, *passes)) == (29,)


def test_a_parallel_loop_is_not_folded():
    x, y, t = tensors(x=(7,), y=(7,), t=(9,))
    body = loop(i, loop(w, put(t[i + w], x[i])), put(y[i], t[i] + t[i + 2]), mark=Mark.PARALLEL)
    assert slots(x, y, t, body) == (9,)
