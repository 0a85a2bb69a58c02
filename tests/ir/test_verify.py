"""The verifier names each kind of bad graph."""

from dataclasses import replace

import pytest

from axloom.errors import InvalidIRError
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Read, Tensor
from axloom.ir.graph import External, Graph, Map, Reduce, Region, Scatter
from axloom.ir.index import Var
from axloom.ir.regions import Composite
from axloom.ir.verify import verify_graph


def pinned(name, dtype=DType.FLOAT32, length=4):
    return Tensor(name, (length,), dtype, (1,))


x, y, short = pinned("x"), pinned("y"), pinned("short", length=3)
ids, opaque = pinned("ids", DType.INT64), pinned("opaque", DType.OPAQUE)
half, half_sum = pinned("half", DType.FLOAT16), pinned("half_sum", DType.FLOAT16)
loose = Tensor("loose", (4,), DType.FLOAT32)
i, j = Var("i", 4), Var("j", 4)
copy = Map((y,), (i,), (x[i],), ())
scatter = Scatter((y,), (i,), (x[i],), (), (j,), (3 - j,), x[j], None)


def graph(*nodes, outputs=(), updates=()):
    return Graph((), (x, short, ids, opaque, half), nodes, outputs, updates)


@pytest.mark.parametrize("node", [copy, scatter])
def test_the_graphs_that_the_bad_ones_are_made_from_are_good(node):
    assert verify_graph(graph(node, outputs=(y,), updates=((x, y),))) is None


BAD_GRAPHS = [
    ("y is never computed", graph(outputs=(y,))),
    ("edge unpinned", graph(replace(copy, results=(loose,)), outputs=(loose,))),
    ("is no input", graph(copy, updates=((y, x),))),
    ("another shape or dtype", graph(copy, updates=((short, y),))),
    ("another shape or dtype", graph(copy, updates=((ids, y),))),
    ("read before it is computed", graph(Map((loose,), (i,), (y[i],), ()), copy)),
    ("computed twice", graph(copy, copy)),
    (
        "lacks a result",
        graph(Composite((loose,), (x,), (), (Region((x,), (copy,), (loose,)),), "softmax")),
    ),
    ("meets the host unpinned", graph(External((loose,), (x,), sorted, (), "sorts"))),
    ("one variable for two loops", graph(Reduce((y,), (i,), (x[i],), (), (i,), SUM))),
    ("one body for each result", graph(replace(copy, bodies=(x[i], x[i])))),
    ("has shape", graph(replace(copy, axes=(i, j)))),
    ("is float32, not int64", graph(replace(copy, bodies=(ids[i],)))),
    ("16-bit float", graph(Reduce((half_sum,), (i,), (half[j],), (), (j,), SUM))),
    ("reads with the wrong rank", graph(replace(copy, bodies=(Read(x, (i, i)),)))),
    ("reads the opaque", graph(replace(copy, bodies=(opaque[i].to(DType.FLOAT32),)))),
    ("outside its loops", graph(replace(copy, bodies=(x[j],)))),
    ("wrong rank or dtype", graph(replace(scatter, at=(j, j)))),
    ("wrong rank or dtype", graph(replace(scatter, value=ids[j]))),
    ("outside its loops", graph(replace(scatter, value=x[i]))),
    ("outside its loops", graph(replace(scatter, bodies=(x[j],)))),
]


@pytest.mark.parametrize(("problem", "bad"), BAD_GRAPHS, ids=[case[0] for case in BAD_GRAPHS])
def test_bad_graphs_are_rejected(problem, bad):
    with pytest.raises(InvalidIRError, match=problem):
        verify_graph(bad)
