import functools
import json
import math
import struct
import subprocess
import sys

import numpy as np
import pytest

import axloom
from axloom.frontend.numpy.guards import History
from axloom.ir import codec
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, walk
from axloom.ir.graph import Origin
from axloom.ir.index import Symbol, Var, ceil_div, hint, minimum
from axloom.ir.interpret import interpret
from axloom.ir.printer import format_graph


def copied(value):
    return codec.decode(json.loads(json.dumps(codec.encode(value), allow_nan=False)))


@pytest.mark.parametrize(
    "value",
    [
        None,
        (1, 1.0, True, -0.0, 2**70, "a" * 100, "\ud800", b"\0\xff"),
        [math.inf, -math.inf, 1j, slice(None, 3, -1), range(4), ...],
        {"a": [()], 2: {3}, (4,): frozenset("x")},
        (np.float32(0.1), np.float64(2), np.bool_(True), np.dtype(">i2"), DType.BFLOAT16),
        (Origin("add", line=1), Origin("add", line=True), Origin("add", line=1.0)),
        ceil_div,
    ],
)
def test_a_value_comes_back_with_its_types(value):
    assert repr(copied(value)) == repr(value)


def test_a_nan_keeps_its_bits():
    assert struct.pack("d", copied(-math.nan)) == struct.pack("d", -math.nan)


@pytest.mark.parametrize("order", "CF")
def test_an_array_keeps_its_layout(order):
    array = np.arange(6, dtype=np.int16).reshape((2, 3), order=order)
    copy = copied(array)
    assert (copy.tolist(), copy.strides, copy.dtype) == (array.tolist(), array.strides, array.dtype)


def test_a_partial_of_a_named_function_is_data():
    assert copied(functools.partial(ceil_div, divisor=4))(9) == 3


def holding_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "make",
    [lambda: lambda: 0, lambda: json.dumps, object, holding_itself, lambda: np.empty(1, "O")],
)
def test_what_is_not_plain_data_is_refused(make):
    with pytest.raises(codec.Unstorable):
        codec.encode((1, make()))


def test_identity_is_kept_and_equal_looking_objects_stay_apart():
    first, second = (Tensor("x", (4,), DType.INT8) for _ in range(2))
    a, b, c = copied((first, second, first))
    assert a is c and a is not b


def test_indices_are_in_normal_form_whatever_the_order_of_their_atoms():
    n = Symbol("n", 5)
    i, j = Var("i", n), Var("j", 8)
    j2, i2, n2, index = copied((j, i, n, (i * n + j) // 3 + minimum(i, j) * n))
    assert index == (i2 * n2 + j2) // 3 + minimum(i2, j2) * n2


def test_given_objects_are_replaced_by_position():
    n, m, closure = Symbol("n", 5), Symbol("n", 50), lambda: 0
    data = codec.encode((2 * n + 1, closure), given=[n, closure])
    size, call = codec.decode(data, [m, "other"])
    assert (hint(size), call) == (101, "other")
    with pytest.raises(codec.Unstorable, match="needs 2 objects"):
        codec.decode(data)


def test_an_expression_may_be_deeper_than_pythons_stack():
    expr = x = Tensor("x", (), DType.FLOAT32)[()]
    for _ in range(5000):
        expr = expr * x
    assert len(walk([copied(expr)])) == 5001


def test_a_size_may_be_nested_to_any_depth():
    size = Symbol("n", 1000)
    for _ in range(70):
        size = size * 30 // 31
    assert hint(copied(Tensor("x", (size,), DType.INT8)).size) == hint(size) == 87


def test_deep_expressions_that_share_their_parts_are_encoded_in_linear_time(monkeypatch):
    expr, steps = Tensor("x", (), DType.FLOAT32)[()], []
    for _ in range(32):
        for _ in range(70):
            expr = -expr
        steps.append(expr)
    looks, original = [], codec._nestable_in
    monkeypatch.setattr(codec, "_nestable_in", lambda parts: looks.append(1) or original(parts))
    assert len(walk(copied(tuple(steps)))) == 32 * 70 + 1
    assert 0 < len(looks) < 32 * 70


def graph_and_inputs():
    def function(x, ids):
        x[1:3] = 0
        return np.cumsum(x[ids].reshape(4, 5), 1).argmax(0), np.pad(x, 1).sum()

    args = np.arange(50.0).reshape(5, 10), np.array([4, 1])
    return axloom.jit(function).trace(args, {}, History()).graph, args


def test_a_graph_prints_and_computes_the_same():
    graph, args = graph_and_inputs()
    copy = copied(graph)
    assert format_graph(copy) == format_graph(graph)
    np.testing.assert_equal(*(interpret(g, [a.copy() for a in args]) for g in (copy, graph)))


def test_another_process_writes_the_same_text():
    script = f"import runpy; m = runpy.run_path({__file__!r}); "
    script += "print(m['codec'].dumps(m['graph_and_inputs']()[0]).decode())"
    other = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert other.stdout.strip() == codec.dumps(graph_and_inputs()[0])
