"""The cluster that a schedule starts from, and kernels that keep a loop nest of their own."""

import numpy as np
import pytest
from example_kernels import assert_close, blur, matmul, moments, plain_blur, random, scale, softmax

import axloom
from axloom.frontend.numpy.guards import History
from axloom.ir.graph import Map, Reduce
from axloom.ir.interpret import interpret


@axloom.kernel
def pair_sums(a, b):
    """Like a matmul, each element reads a whole row and a whole column."""
    (m, k), n = a.shape, b.shape[1]
    return axloom.compute((m, n), lambda i, j: axloom.sum_over(k, lambda r: a[i, r] + b[r, j]))


def plain_pair_sums(a, b):
    return (a[:, :, None] + b).sum(1)


def outline(cluster):
    return [
        (type(node), *(t.name for t in node.results), "".join(loop.name for loop in node.loops))
        for node in cluster.nodes
    ]


def test_the_cluster_has_the_users_names_and_lines():
    cluster = blur._cluster_for(random(6, 7))
    assert outline(cluster) == [(Map, "rows", "ij"), (Map, "out", "ij")]
    assert [t.name for t in cluster.arguments] == ["x", "out"]
    assert (cluster.shared, cluster.steps) == ((), ())
    assert set(cluster.nodes[0].loops).isdisjoint(cluster.nodes[1].loops)
    assert cluster.nodes[0].origins[0].code == "@axloom.compute((h, w - 2))"


@pytest.mark.parametrize("shape", [(4, 5), (1, 1)])
def test_reductions_are_hoisted_under_names_that_no_shape_affects(shape):
    x = random(*shape)
    nodes = [(Reduce, "out_max", "ir"), (Reduce, "out_sum", "ir"), (Map, "out", "ij")]
    assert outline(softmax._cluster_for(x)) == nodes
    assert outline(matmul._cluster_for(x, x.T)) == [(Reduce, "c", "ijr")]
    assert outline(moments._cluster_for(x)) == [(Reduce, "s", "squares", "ir")]


def test_a_returned_reduction_needs_no_copy():
    total = axloom.kernel(lambda x: axloom.sum_over(x.shape, lambda *r: x[r]))
    assert outline(total._cluster_for(random(2, 3))) == [(Reduce, "sum", "r0r1")]


def test_one_array_given_twice_is_two_tensors():
    x = random(4, 4)
    a, b = matmul._cluster_for(x, b=x).inputs
    assert (a.name, b.name) == ("a", "b") and a.storage is b.storage
    assert_close(pair_sums._with_steps(())(x, x), plain_pair_sums(x, x))


def test_names_are_unique_and_dead_tensors_are_dropped():
    own = scale._with_steps(())

    @axloom.kernel
    def twice(x):
        axloom.compute(3, lambda i: i, name="unused")
        y = scale(own(x))
        total = axloom.compute(
            (), lambda: axloom.sum_over(3, lambda r: axloom.sum_over(2, lambda r: y[0]))
        )
        return x, total

    cluster = twice._cluster_for(random(3))
    names = [t.name for node in cluster.nodes for t in node.results]
    assert names == ["tensor", "tensor_2", "tensor_3_sum", "tensor_3", "x_copy"]


@pytest.mark.parametrize("disable", [(), "fusion"])
def test_a_scheduled_kernel_works_at_any_shape(disable):
    own = axloom.kernel(pair_sums.__wrapped__, disable=disable)._with_steps(())
    for m, k, n in [(5, 6, 7), (9, 4, 3), (8, 11, 2), (1, 1, 1), (3, 0, 2), (0, 3, 2)]:
        a, b = random(m, k), random(n, k).T
        assert_close(own(a, b), plain_pair_sums(a, b))


def test_a_scheduled_kernel_is_native_and_keeps_its_boundaries():
    own = blur._with_steps(())

    @axloom.jit(strict=True)
    def around(x):
        return own(np.exp(x)) + 1

    x = random(9, 8)
    assert_close(around(x), plain_blur(np.exp(x)) + 1)
    assert_close(interpret(around.trace((x,), {}, History()).graph, [x])[0], around(x))
    report = axloom.explain(around, x)
    assert (len(report.kernels), report.fallbacks) == (3, [])
    assert str(report).count("`blur` has a schedule") == 2
    assert len(axloom.explain(lambda x: own(own(x)), x).kernels) == 2
    assert len(axloom.explain(lambda x: (own(x), x + 1)[1], x).kernels) == 1


def test_a_scheduled_kernel_keeps_its_loop_nest_inside_a_plain_one():
    own = blur._with_steps(())
    outer = axloom.kernel(lambda x: scale(own(scale(x))))
    x = random(9, 8)
    assert_close(outer(x), plain_blur(x) * 4)
    assert len(axloom.explain(outer, x).kernels) == 3


def test_no_argument_is_overwritten_before_a_scheduled_kernel_has_read_it():
    own = pair_sums._with_steps(())

    @axloom.jit(strict=True)
    def update(x, y):
        new = y + 1
        x[...] = own(x, x) + own(new, y)
        y[...] = new

    @axloom.jit(strict=True)
    def square(x):
        x[...] = own(x, x)

    x, y = random(20, 20), random(20, 20) / 2
    expected = plain_pair_sums(x, x) + plain_pair_sums(y + 1, y), y + 1
    update(x, y)
    assert_close(x, expected[0])
    assert_close(y, expected[1])
    square(y)
    assert_close(y, plain_pair_sums(expected[1], expected[1]))
