import itertools
import math
import random

import pytest

from axloom.ir.index import Symbol, Var, evaluate, minimum, nested_atoms, terms_of
from axloom.ir.magnitudes import Magnitudes


@pytest.mark.parametrize("seed", range(40))
def test_no_term_or_sum_of_terms_exceeds_the_bound(seed):
    rng, n = random.Random(seed), Symbol("n", 3)
    i, j = Var("i", n + 1), Var("j", 4)

    def draw(depth):
        if depth == 0:
            return rng.choice([i, j, n, rng.randint(-9, 9)])
        a, b = draw(depth - 1), draw(depth - 1)
        return rng.choice([a + b, a - b, a * b, minimum(a, b), a // rng.choice([2, 5, n, j + 1])])

    index, size = draw(3), rng.randint(1, 5)
    parts = [index, *(operand for atom in nested_atoms(index) for operand in atom.operands)]
    largest = 0
    for point, part in itertools.product(itertools.product(range(size + 1), range(4)), parts):
        value_of = {i: point[0], j: point[1], n: size}.__getitem__
        terms = (c * math.prod(evaluate(a, value_of) for a in atoms) for atoms, c in terms_of(part))
        largest = max(largest, sum(map(abs, terms)))
    assert not Magnitudes.of([index]).are_below(largest, {n: size})


def test_the_bound_of_a_row_major_offset_is_about_the_tensors_size():
    n = Symbol("n", 3)
    magnitudes = Magnitudes.of([Var("i", n) * 100 + Var("j", 400) // 4])
    assert [magnitudes.are_below(limit, {n: 7}) for limit in (801, 802)] == [False, True]
