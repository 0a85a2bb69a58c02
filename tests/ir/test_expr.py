"""Building, walking and rewriting scalar expressions."""

import math

import numpy as np
import pytest

from axloom.errors import InvalidIRError
from axloom.ir.dtype import DType, convert
from axloom.ir.expr import Tensor, call, const, index_value, lookup, reads_in, select, walk, when
from axloom.ir.index import Var
from axloom.ir.rewrite import Rewriter

x, half = Tensor("x", (8,), DType.FLOAT32), Tensor("half", (8,), DType.FLOAT16)
ids = Tensor("ids", (8,), DType.INT64)
i, j = Var("i", 8), Var("j", 8)


def test_equal_expressions_are_one_object():
    assert x[i] * 2 + 1 is x[i] * 2.0 + 1.0
    assert const(math.nan, DType.FLOAT32) is const(math.nan, DType.FLOAT32)
    assert x[i] + 0.0 is not x[i] + -0.0
    assert const(1, DType.INT32) is not const(1, DType.INT64)


def test_constants_take_the_precision_of_their_dtype():
    assert const(0.1, DType.FLOAT32).value == float(np.float32(0.1))
    assert const(300, DType.UINT8).value == 44
    assert const(2**63, DType.INT64).value == -(2**63)


def test_bfloat16_rounds_to_nearest_even():
    values = [1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, math.nan]
    np.testing.assert_equal(convert(values, DType.BFLOAT16), [1, 1 + 2**-6, math.inf, math.nan])


@pytest.mark.parametrize(
    "build",
    [
        lambda: x[i] + ids[i],
        lambda: half[i] + half[i],
        lambda: ids[i] / 2,
        lambda: x[i] & x[i],
        lambda: call("exp", x[i], x[i]),
        lambda: select(x[i], x[i], 0),
        lambda: x[i].bitcast(DType.INT64),
        lambda: x[i, j],
        lambda: lookup(x[i], 8),
        lambda: lookup(ids[i], 0),
    ],
)
def test_ill_typed_expressions_are_refused(build):
    with pytest.raises(InvalidIRError):
        build()


def test_decided_conditions_fold():
    assert when([i, 7 - i], x[i], 0) is x[i]
    assert when([i - 8], x[i], 0) is const(0, DType.FLOAT32)
    assert when([i, i - 1], x[i - 1], 0).conditions == (i - 1,)


def test_walk_visits_children_first_and_once():
    square = x[i] * x[i]
    assert walk([square + square]) == [x[i], square, square + square]


def test_lookups_are_reads_too():
    gathered = x[lookup(ids[i], 8) // 2]
    assert reads_in([gathered]) == [ids[i], gathered]
    assert gathered.variables == {i}


def test_variables_are_replaced_all_at_once():
    swap = Rewriter({i: j, j: i})
    assert swap(x[i] - x[lookup(ids[j], 8)]) is x[j] - x[lookup(ids[i], 8)]


def test_rewriting_folds_what_it_decides():
    assert Rewriter({i: 3})(when([i - 1], index_value(i * 2), 0)) is const(6, DType.INT64)
