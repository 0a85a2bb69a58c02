import numpy as np
from numpy_harness import compile_for_numpy, randn

from axloom.compiler.simplify.canonical import canonicalize
from axloom.ir.builder import GraphBuilder
from axloom.ir.combiners import MAX, SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import call
from axloom.ir.graph import External
from axloom.ir.index import unflatten
from axloom.ir.interpret import interpret
from axloom.ir.printer import format_graph


def start(*shape):
    build = GraphBuilder()
    return build, build.input("x", shape, DType.FLOAT32)


def simplified(build, *outputs):
    """The canonical graph, which must give the very same bits."""
    graph = build.finish([build.pin(output) for output in outputs])
    after, data = canonicalize(graph), [randn(*graph.inputs[0].shape)]
    for actual, expected in zip(interpret(after, data), interpret(graph, data), strict=True):
        assert actual.tobytes() == expected.tobytes()
    return after


def test_views_fold_into_their_reader():
    build, x = start(4, 6)
    flat = build.map([24], lambda i: x[unflatten(i[0], x.shape)])
    matrix = build.map([4, 6], lambda i: flat[6 * i[0] + i[1]])
    turned = build.map([6, 4], lambda i: matrix[i[1], i[0]])
    sliced = build.map([2, 4], lambda i: turned[2 * i[0] + 1, i[1]])
    graph = simplified(build, build.map([2, 4], lambda i: call("exp", sliced[i])))
    assert len(graph.nodes) == 1
    assert "= exp(x[i1, 2*i0 + 1])" in format_graph(graph)


def test_work_that_is_equal_through_a_view_is_done_once():
    build, x = start(4, 6)
    turned = build.map([6, 4], lambda i: x[i[1], i[0]])
    (first,) = build.reduce([4], [6], SUM, lambda i, r: [x[i[0], r[0]]])
    (second,) = build.reduce([4], [6], SUM, lambda i, r: [turned[r[0], i[0]]])
    graph = simplified(build, build.map([4], lambda i: first[i] * second[i]))
    assert format_graph(graph).count("sum over") == 1


def test_work_that_only_looks_alike_stays():
    build, x = start(4, 4)
    results = [
        *build.reduce([4], [4], SUM, lambda i, r: [x[i[0], r[0]]]),
        *build.reduce([4], [4], MAX, lambda i, r: [x[i[0], r[0]]]),
        *build.reduce([4], [3], SUM, lambda i, r: [x[i[0], r[0]]]),
        *build.scan([4, 4], 0, SUM, lambda i: [x[i]]),
        *build.scan([4, 4], 1, SUM, lambda i: [x[i]]),
        build.map([4, 4], lambda i: x[i] * 0.0),
        build.map([4, 4], lambda i: x[i] * -0.0),
    ]
    readers = [build.map(t.shape, lambda i, t=t: -t[i]) for t in results]
    assert len(simplified(build, *readers).nodes) == 2 * len(results)


def test_dead_code_goes_but_external_calls_stay():
    build, x = start(4)
    unused = build.map([4], lambda i: call("exp", x[i]))
    build.map([4], lambda i: unused[i] + 1)
    build.external([x], [], lambda values, sizes: [], "it prints")
    graph = simplified(build, build.map([4], lambda i: x[i] * 2))
    assert [isinstance(node, External) for node in graph.nodes] == [True, False]
    assert "exp" not in format_graph(graph)


def test_a_chain_of_thousands_of_operations_compiles():
    build, value = start(3, 3)
    expected = data = np.arange(9, dtype=np.float32).reshape(3, 3)
    for _ in range(1000):
        value = build.map([3, 3], lambda i, t=value: t[i] + 1)
        value = build.map([3, 3], lambda i, t=value: t[i[1], i[0]])
        value = build.map([3, 3], lambda i, t=value: call("max", t[i], t[i[1], i[0]] - 2))
        expected = np.maximum(expected.T + 1, expected - 1)
    (actual,) = compile_for_numpy(build.finish([build.pin(value)]))([data])
    np.testing.assert_array_equal(actual, expected)
