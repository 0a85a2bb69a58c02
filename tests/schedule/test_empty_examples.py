"""A symbolic extent can be 0 at the example sizes, as for a slice that is empty at first."""

import itertools

import numpy as np
import pytest
from numpy_harness import compile_for_numpy

from axloom.ir.builder import GraphBuilder
from axloom.ir.combiners import MAX, SUM
from axloom.ir.dtype import DType
from axloom.ir.interpret import interpret

OPERATIONS = {
    "transpose": lambda b, x, m, n: [b.map((n, m), lambda i: x[i[1], i[0]] * 2)],
    "row sums": lambda b, x, m, n: b.reduce((m,), (n,), SUM, lambda i, r: [x[i[0], r[0]]]),
    "column maxima": lambda b, x, m, n: b.reduce((n,), (m,), MAX, lambda i, r: [x[r[0], i[0]]]),
    "total": lambda b, x, m, n: b.reduce((), (m, n), SUM, lambda i, r: [x[r]]),
    "scan": lambda b, x, m, n: b.scan((m, n), 0, SUM, lambda i: [x[i]]),
    "matmul": lambda b, x, m, n: b.reduce(
        (m, m), (n,), SUM, lambda i, r: [x[i[0], r[0]] * x[i[1], r[0]]]
    ),
}


@pytest.mark.parametrize(("name", "axis"), list(itertools.product(OPERATIONS, (0, 1))))
def test_a_plan_for_an_empty_example_serves_other_sizes(name, axis):
    build = GraphBuilder()
    shape = [40, 40]
    shape[axis] = build.symbol("n", 3) - 3
    x = build.input("x", shape, DType.FLOAT32)
    graph = build.finish([build.pin(t) for t in OPERATIONS[name](build, x, *shape)])
    values = np.arange(40 * 9, dtype=np.float32).reshape((40, 9) if axis else (9, 40)) % 7
    got = compile_for_numpy(graph)([values], (12,))
    np.testing.assert_array_equal(got, interpret(graph, [values], (12,)))
