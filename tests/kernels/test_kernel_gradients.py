"""The backward pass that is derived from a kernel's index expressions."""

import numpy as np
import pytest
import torch
from example_kernels import blur, convolve, matmul, moments, plain_blur, softmax, take
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import axloom
from axloom import compute, kernel, max_over, min_over, sum_over
from axloom.frontend.kernels.gradients import _RULES, adjoints, backward_graph
from axloom.frontend.numpy.guards import History
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, call, const
from axloom.ir.graph import Scatter
from axloom.ir.interpret import Evaluator
from axloom.ir.primitives import PRIMITIVES


@pytest.fixture(autouse=True)
def with_gradients(fresh_torch):
    with torch.enable_grad():
        yield


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def one_liner(extent, element):
    return kernel(lambda x: compute(extent, lambda i: element(x, i)))


CASES = {
    "stencil": (blur, (5, 6)),
    "scheduled": (blur._with_steps(()), (5, 4)),
    "contraction": (matmul, (3, 4), (4, 2)),
    "hoisted": (softmax, (3, 4)),
    "siblings": (moments, (3, 4)),
    "guarded": (convolve, (7,), (3,)),
    "no terms": (matmul, (3, 0), (0, 2)),
    "strided": (one_liner(4, lambda x, i: min_over(3, lambda r: x[2 * i + r])), (9,)),
    "reversed": (one_liner(4, lambda x, i: x[7 - 2 * i] * x[0]), (9,)),
    "diagonal": (one_liner(4, lambda x, i: x[i, i] * x[i, 3 - i]), (4, 4)),
    "clamped": (one_liner(9, lambda x, i: np.where(i > 1, x[np.minimum(i - 2, 5)] ** 2, 1)), (6,)),
    "flat": (one_liner(6, lambda x, i: sum_over(7, lambda r: x[i * 7 + r] * r)), (42,)),
    "masked": (
        one_liner(4, lambda x, i: max_over(4, lambda r: np.where(r <= i, x[r], -np.inf))),
        (4,),
    ),
    "nan side": (one_liner(6, lambda x, i: np.where(x[i] > 0, np.sqrt(x[i]), x[i])), (6,)),
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_finite_differences(case):
    function, *shapes = CASES[case]
    assert gradcheck(function, [leaf(*shape) for shape in shapes])


def test_a_gather_and_its_second_derivative():
    positions = torch.tensor([2, 0, 2, 9])

    @kernel
    def squares(x, at):
        return compute(4, lambda i: np.where(i < 3, x[at[i]] ** 3, 0))

    assert gradcheck(squares, (leaf(4), positions))
    assert gradgradcheck(squares, (leaf(4), positions))


def test_only_reads_that_cannot_be_solved_scatter():
    def scatters(function, *arrays):
        graph = function.trace(arrays, {}, History()).graph
        return sum(isinstance(n, Scatter) for n in backward_graph(graph, graph.inputs[:1]).nodes)

    assert scatters(convolve, np.ones(50), np.ones(5)) == scatters(blur, np.ones((9, 9))) == 0
    assert scatters(take, np.ones(50), np.arange(50)) == 1


@pytest.mark.parametrize("op", sorted(_RULES.keys() & PRIMITIVES.keys()))
def test_each_rule_is_the_slope_of_its_primitive(op):
    tensors = [Tensor(name, (), DType.FLOAT64) for name in "ab"[: PRIMITIVES[op].arity]]
    root, point = call(op, *(t[()] for t in tensors)), [1.7 if op == "acosh" else 0.7, -0.3]

    def value(expr, steps=(0, 0)):
        return Evaluator(dict(zip(tensors, map(np.array, np.add(point, steps)))), {})(expr)

    found = {read.tensor: value(d) for read, _, d in adjoints(root, const(1, root.dtype), tensors)}
    for tensor, step in zip(tensors, np.eye(2) * 1e-6):
        slope = (value(root, step) - value(root, -step)) / 2e-6
        assert found.get(tensor, 0) == pytest.approx(slope, abs=1e-6)


def test_ties_share_the_gradient_in_the_inputs_dtype():
    x = torch.tensor([3, 1, 3], dtype=torch.bfloat16, requires_grad=True)
    kernel(lambda x: max_over(3, lambda r: x[r]))(x).backward()
    assert_close(x.grad, torch.tensor([0.5, 0, 0.5], dtype=torch.bfloat16))


def test_a_compiled_model_trains_at_any_size():
    def loss(x, w, blurred=blur, product=matmul):
        return blurred(product(x, w).tanh()).square().sum()

    compiled = torch.compile(
        loss, backend="axloom", fullgraph=True, dynamic=True, options={"strict": True}
    )
    for rows in (7, 12):
        x, w = leaf(rows, 5), leaf(5, 6)
        expected = torch.autograd.grad(loss(x, w, plain_blur, torch.matmul), (x, w))
        assert_close(torch.autograd.grad(compiled(x, w), (x, w)), expected)
    assert not axloom.explain(loss, x, w).fallbacks


def test_a_chain_of_guarded_updates_stays_small():
    @axloom.kernel
    def recurrence(x):
        def element(i):
            total = x[i]
            for k in range(1, 19):
                total = np.where((i < k) | (i == 9), total, total * 0.5 + x[i - k])
            return total

        return axloom.compute(len(x), element)

    weights = torch.eye(30)
    for k in range(1, 19):
        rows = [i for i in range(k, 30) if i != 9]
        weights[rows] = weights[rows] * 0.5 + torch.eye(30)[[i - k for i in rows]]
    x, seed = torch.randn(30, requires_grad=True), torch.randn(30)
    assert_close(y := recurrence(x), weights @ x)
    assert_close(torch.autograd.grad(y, x, seed)[0], seed @ weights)
