"""Mutation and aliasing."""

import pytest
from traps import randn


def add_in_place(x, y):
    return x.add_(y)


def write_a_slice(x, y):
    x[1:, ::2] = y[:-1, ::2] * 2
    return x.sum()


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return old


def transpose_in_place(x, y):
    x.copy_(x.T.clone())
    return x[0], y


def views_of_a_result(x, y):
    total = x + y
    return total, total.T, total[1:, 2], total.expand(2, 5, 5), total, total.clone()


def equal_results_stay_apart(x, y):
    return x + y, x + y, x.clone(), x.clone(), x.detach()


@pytest.mark.parametrize(
    "fn",
    [
        add_in_place,
        write_a_slice,
        swap,
        transpose_in_place,
        views_of_a_result,
        equal_results_stay_apart,
    ],
)
def test_agrees_with_eager(compiler, fn):
    compiler.check_calls(fn, [lambda: (randn(7, 8)[1:6, 2:7], randn(5, 5, seed=1).T)])


def test_views_follow_the_offset_of_each_call(compiler):
    makers = [lambda start=start: (randn(20)[start : start + 8],) for start in (0, 5, 11)]
    compiler.check_calls(lambda x: (x[2:], x[3:].sort().values + 1), makers, fallbacks=["sort"])


def test_inputs_that_overlap_each_other(compiler):
    def fn(a, b):
        a.mul_(2)
        return b + 1

    def make_args():
        base = randn(12)
        return base[:8], base[4:]

    compiler.check_calls(fn, [make_args], fallbacks=["as_strided", "as_strided_scatter"])


def test_a_mutation_raises_the_version(compiler):
    x = randn(5)
    before = x._version
    compiler.compile(add_in_place)(x, randn(5))
    assert x._version > before
