"""Index arithmetic: the simplifications that passes count on, and that none of them lies."""

import itertools
import math
import operator
import random
from dataclasses import dataclass

import numpy as np
import pytest

from axloom.ir.index import (
    Symbol,
    Var,
    bounds_of,
    ceil_div,
    dense_strides,
    dot,
    evaluate,
    hint,
    is_nonnegative,
    is_within,
    maximum,
    minimum,
    product,
    size_value,
    stride_along,
    unflatten,
    variables_of,
)
from axloom.ir.rewrite import substitute

n, m = Symbol("n", 5), Symbol("m", 7)
maybe_empty, offset = Symbol("e", 3, 0), Symbol("offset", -2, None)


def variables(shape):
    return tuple(Var(f"i{axis}", extent) for axis, extent in enumerate(shape))


def test_equal_polynomials_are_one_object():
    i, j = variables((4, n))
    assert (i + j) * (i - j) is i * i - j * j
    assert (i + 3) * n - n * i - 3 * n == 0
    assert i + j - j is i


def test_variables_are_told_apart_by_identity():
    assert Var("i", 4) - Var("i", 4) != 0


@pytest.mark.parametrize("width", [8, n, n + 1, 2 * n, n * m], ids=str)
def test_division_undoes_flattening(width):
    i, j = variables((m, width))
    assert (i * width + j) // width == i
    assert (i * width + j) % width == j


def test_divisions_simplify():
    i, j, k = variables((100, 8, n))
    assert (i * 8 + j) // 32 == i // 4
    assert (i * n + k) // (4 * n) == i // 4
    assert i // 4 // 5 == i // 20
    assert i // n * n + i % n == i
    assert (j - 8) // 8 == -1
    assert (i * 8 + 19) // 8 == i + 2
    assert ceil_div(n * 8, 8) == n


@pytest.mark.parametrize(
    "shape", [(2, 3, 4), (n, 12, 64), (n, m, 8), (4, n, m), (n, n, n), (3, n + 1, 2)], ids=str
)
def test_unflatten_undoes_flattening(shape):
    point = variables(shape)
    assert unflatten(dot(point, dense_strides(shape)), shape) == point


@pytest.mark.parametrize(
    ("shape", "between"),
    [((6, 4), (3, 8)), ((n, m, 768), (n * m, 12, 64)), ((n, m), (m, n)), ((n, 1, 6), (2, n, 3))],
    ids=str,
)
def test_reshape_there_and_back_is_the_identity(shape, between):
    point = tuple(0 if v.extent == 1 else v for v in variables(shape))
    there = unflatten(dot(point, dense_strides(shape)), between)
    assert unflatten(dot(there, dense_strides(between)), shape) == point


def test_splitting_heads_leaves_other_axes_alone():
    b, s, h, d = point = variables((n, m, 12, 64))
    flat = dot(point, dense_strides((n, m, 12, 64)))
    assert unflatten(flat, (n, m, 768)) == (b, s, h * 64 + d)


def test_extremes_fold_only_when_the_order_is_proved():
    (i,) = variables((n,))
    assert minimum(i, n) == i
    assert maximum(i - n, 0) == 0
    assert minimum(n, 1) == 1
    assert minimum(maybe_empty, 1) not in (1, maybe_empty)
    assert is_within(maximum(minimum(i - 2, 7), 0), 8)


def test_bounds():
    i, j = variables((n, 8))
    assert bounds_of(i * 8 + j) == (0, 8 * n - 1)
    assert bounds_of(3 - j) == (-4, 3)
    assert bounds_of(i * offset) == (None, None)
    assert is_within(i * 8 + j, 8 * n)
    assert not is_within(i * 8 + j + 1, 8 * n)
    assert not is_nonnegative(offset)


def test_proofs_are_exact_for_huge_constants():
    huge = 2**62
    assert not is_nonnegative(n * huge - huge - 1)
    assert is_nonnegative(n * huge - huge)
    assert size_value(minimum(n + huge, n * huge + 2), {n: 1}) == huge + 1
    assert size_value(minimum(n * huge, huge + 1), {n: 1}) == huge


def test_strides():
    i, j, k = variables((n, 8, 3))
    assert stride_along(i * m + j * 2, i) == m
    assert stride_along(i * m + j // 2, k) == 0
    assert stride_along(i + j // 2, j) is None
    assert stride_along(i * i, i) is None


def test_hints_use_the_example_sizes():
    assert hint(n * m + ceil_div(n, 2)) == 38


@pytest.mark.parametrize("divisor", [0, -2])
def test_divisors_must_be_positive(divisor):
    with pytest.raises(ValueError, match="positive"):
        n // divisor


def test_text():
    i, j = variables((n, 8))
    assert repr(j - 1 + 8 * i) == "8*i0 + i1 - 1"
    assert repr(-((i + 1) // 2)) == "-((i0 + 1) // 2)"
    assert repr((i + 1) % 3) == "(i0 + 1) % 3"
    assert repr(5 - 2 * (i % 3)) == "-2*(i0 % 3) + 5"
    assert repr(minimum(i, 3)) == "min(i0, 3)"


@dataclass(frozen=True)
class Case:
    """An index, and its values worked out by plain integer arithmetic with no simplification."""

    index: object
    values: np.ndarray


OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (minimum, np.minimum),
    "max": (maximum, np.maximum),
}


class World:
    """Three loops over random extents, tabulated at every point for several sizes."""

    def __init__(self, seed):
        self.random = choose = random.Random(seed)
        self.symbols = [n, m, maybe_empty, offset]
        extents = [1, 2, 3, 4, 8, n, n, m, n + 1, 2 * n, n * m, maybe_empty, ceil_div(n, 2)]
        self.loops = list(variables(choose.choices(extents, k=2)))
        partial_tile = minimum(3, self.loops[0].extent - self.loops[0])
        self.loops.append(Var("i2", choose.choice([*extents, partial_tile, self.loops[0] + 1])))
        sizes = [
            (1, 1, 0, -3),
            (1, 1, 1, 0),
            (1, 3, 2, 2),
            (2, 1, 1, -1),
            (3, 2, 0, 5),
            (4, 2, 3, -7),
        ]
        points = [dict(zip(self.symbols, row)) for row in sizes]
        for loop in self.loops:
            points = [{**p, loop: at} for p in points for at in range(size_value(loop.extent, p))]
        self.count = len(points)
        self.columns = {atom: np.array([p[atom] for p in points]) for atom in points[0]}

    def values(self, index, changes=None):
        columns = {**self.columns, **(changes or {})}
        return np.broadcast_to(evaluate(index, columns.__getitem__), self.count)

    def leaf(self, choices):
        index = self.random.choice(choices)
        return Case(index, self.values(index))

    def combine(self, op, left, right):
        symbolic, plain = OPERATIONS[op]
        return Case(symbolic(left.index, right.index), plain(left.values, right.values))

    def divisor(self):
        choices = [2, 3, 4, 6, 8, 16, n, m, 2 * n, 4 * n, n * m, n * n, n + 1, n + m, 2 * n - 1]
        choices += [n * m + n, maximum(offset, 1), minimum(n, 2), ceil_div(m, 2), self.loops[0] + 1]
        return self.leaf(choices + [loop.extent for loop in self.loops])

    def flat(self):
        order = self.random.sample(self.loops, self.random.randint(2, 3))
        return self.leaf([dot(order, dense_strides(loop.extent for loop in order))])

    def case(self, depth):
        if depth == 0:
            if self.random.random() < 0.3:
                return self.flat()
            return self.leaf([*self.loops * 4, *self.symbols, -9, -2, -1, 0, 1, 2, 3, 8])
        op = self.random.choice([*OPERATIONS, "+", "//"])
        left = self.case(depth - 1)
        if op in ("//", "%") or (op == "*" and self.random.random() < 0.6):
            return self.combine(op, left, self.divisor())
        return self.combine(op, left, self.case(self.random.randrange(depth)))

    def cases(self, count):
        return [self.case(self.random.randint(1, 4)) for _ in range(count)]


seeded = pytest.mark.parametrize("seed", range(25))


@seeded
def test_simplified_indices_keep_their_values(seed):
    world = World(seed)
    for case in world.cases(60):
        assert np.array_equal(world.values(case.index), case.values), case.index


@seeded
def test_bounds_and_proofs_hold_everywhere(seed):
    world = World(100 + seed)
    for case in world.cases(30):
        low, high = bounds_of(case.index)
        assert low is None or np.all(world.values(low) <= case.values), case.index
        assert high is None or np.all(world.values(high) >= case.values), case.index
        # The nearest claims that are false.
        assert not is_nonnegative(case.index - int(case.values.min()) - 1), case.index
        assert not is_nonnegative(int(case.values.max()) - 1 - case.index), case.index
        extent = world.divisor()
        if is_within(case.index, extent.index):
            assert np.all((case.values >= 0) & (case.values < extent.values)), case.index


@seeded
def test_strides_hold_everywhere(seed):
    world = World(200 + seed)
    for case, loop in itertools.product(world.cases(20), world.loops):
        stride = stride_along(case.index, loop)
        if stride is not None:
            moved = world.values(case.index, {loop: world.columns[loop] + 1})
            assert np.array_equal(moved - case.values, world.values(stride)), case.index
            assert loop not in variables_of(stride)


@seeded
def test_substitution_keeps_values(seed):
    world = World(300 + seed)
    loop = world.loops[-1]
    for case in world.cases(15):
        inside = world.combine("%", world.case(1), world.leaf([loop.extent]))
        expected = world.values(case.index, {loop: inside.values})
        got = world.values(substitute(case.index, {loop: inside.index}))
        assert np.array_equal(got, expected), (case.index, inside.index)


@seeded
def test_chains_of_reshapes_and_transposes_match_numpy(seed):
    choose = random.Random(seed)
    sizes = {n: choose.randint(1, 4), m: choose.randint(1, 4)}
    factors = choose.choices([1, 2, 2, 3, 4, n, m, n + 1], k=5)

    def random_shape():
        shuffled = choose.sample(factors, len(factors))
        cuts = [0, *sorted(choose.sample(range(1, 5), choose.randint(0, 3))), 5]
        return [product(shuffled[start:end]) for start, end in itertools.pairwise(cuts)]

    def concrete(shape):
        return [size_value(extent, sizes) for extent in shape]

    point = variables(random_shape())
    extents = concrete(v.extent for v in point)
    columns = {**sizes, **dict(zip(point, np.indices(extents).reshape(len(point), -1)))}
    flat = dot(point, dense_strides(v.extent for v in point))
    expected = np.arange(math.prod(extents))
    for _ in range(3):
        shape = random_shape()
        order = choose.sample(range(len(shape)), len(shape))
        at = unflatten(flat, shape)
        flat = dot([at[a] for a in order], dense_strides(shape[a] for a in order))
        position = np.unravel_index(expected, concrete(shape))
        expected = np.ravel_multi_index(
            [position[a] for a in order], concrete(shape[a] for a in order)
        )
        assert np.all(evaluate(flat, columns.__getitem__) == expected), flat


@pytest.mark.parametrize("extent", [40, Symbol("n", 40)])
@pytest.mark.parametrize("divisor", [2, 3, 4, 6])
def test_a_remainder_is_within_its_divisor(extent, divisor):
    row, offset = Var("row", extent), Var("offset", 2)
    for numerator in (row, row + offset + 7, 2 * row + offset, 5 - row):
        assert is_within(numerator % divisor, divisor)
        assert not is_within(numerator % divisor, divisor - 1)
        assert not is_within(numerator % divisor - 1, divisor)
