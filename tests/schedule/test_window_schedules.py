import numpy as np
import pytest
from scheduled_kernels import assert_refused, blur, check, numbers, stencil

import axloom

X = numbers(21, 8)


def clamped(t, i, j):
    return sum(t[np.clip(i + shift, 0, len(t) - 1), j] * (shift + 3) for shift in (-1, 0, 1))


def padded(t, i, j):
    return np.where(i >= 2, t[i - 2, j], 7) + np.where(i + 1 < len(t), t[i + 1, j], 9)


def summed(t, i, j):
    return axloom.sum_over(4, lambda r: t[i + r, j] * r)


# The rows of `t` that a tile of four rows needs, and that one row does.
STENCILS = {
    "shifted": (blur, 6, 3),
    "clamped": (stencil(lambda h: h, clamped), 6, 3),
    "padded": (stencil(lambda h: h, padded), 7, 4),
    "summed": (stencil(lambda h: h - 3, summed), 7, 4),
    "strided": (stencil(lambda h: h // 2, lambda t, i, j: t[2 * i, j] - t[2 * i + 2, j]), 9, 3),
}


@pytest.mark.parametrize("name", STENCILS)
def test_a_producer_computes_the_window_that_a_loop_needs(name):
    kernel, for_a_tile, for_a_row = STENCILS[name]
    for position, rows in (("io", for_a_tile), ("ii", for_a_row)):
        s = kernel.schedule(X)
        s["y"].parallel(s["y"].split("i", 4)[0])
        s["t"].compute_at("y", position)
        assert check(kernel, s, X) == {"t": rows * 8}
    s["t"].slide("i")
    assert "min(ii, 1)" in str(s)
    assert check(kernel, s, X) == {"t": for_a_row * 8}
    check(kernel, s, numbers(33, 5))


def test_upsampling_needs_half_as_many_rows():
    kernel = stencil(lambda h: 2 * h, lambda t, i, j: t[i // 2, j])
    for factor, rows in ((8, 4), (5, 3)):
        s = kernel.schedule(X)
        s["t"].compute_at("y", s["y"].split("i", factor)[0])
        assert check(kernel, s, X) == {"t": rows * 8}


def test_rows_slide_while_the_columns_are_shared():
    s = blur.schedule(X)
    outer, lane = s["y"].split("j", 4)
    s["t"].compute_at("y", outer)
    assert check(blur, s, X) == {"t": 3 * 4}
    s["t"].slide("i")
    s["t", "y"].vectorize(lane)
    assert check(blur, s, X) == {"t": 3 * 8}


def test_windows_add_up_along_a_chain():
    @axloom.kernel
    def twice(x):
        first = axloom.compute(x.shape, lambda i, j: x[i, j] + j, name="first")
        return blur(blur(first))

    s = twice.schedule(X)
    s["first"].compute_at(s.tensors[-1], "i")
    for name in s.tensors[1:-1]:
        s[name].slide("i")
    assert list(check(twice, s, X).values()) == [5 * 8, 5 * 8, 3 * 8, 3 * 8]


def test_a_checked_index_is_checked_even_where_it_is_not_read():
    @axloom.kernel
    def first_two(x, at):
        t = axloom.compute(len(at), lambda i: x[at[i]], name="t")
        return axloom.compute(1, lambda i: t[i] + t[i + 1], name="y")

    with pytest.raises(IndexError):
        first_two.schedule(X[0], np.arange(5)).compile()(X[0], np.array([0, 1, 2, 3, 99]))


def test_what_cannot_slide():
    s = blur.schedule(X)
    assert_refused(s, lambda: s["t"].slide("i"), "t, loop i: it cannot slide: it is no window")
    s["y"].parallel("i")
    s["t"].compute_at("y", "i")
    assert_refused(s, lambda: s["t"].slide("i"), "i is marked parallel")
    reversed_rows = stencil(lambda h: h - 1, lambda t, i, j: t[19 - i, j] + t[20 - i, j])
    s = reversed_rows.schedule(X)
    s["t"].compute_at("y", "i")
    assert_refused(s, lambda: s["t"].slide("i"), "moving forward")


def test_a_sliding_loop_cannot_become_parallel():
    s = blur.schedule(X)
    s["t"].compute_at("y", "i")
    s["t"].slide("i")
    assert_refused(s, lambda: s["y"].parallel("i"), "does not run in order")


def test_an_axis_no_longer_than_its_window_needs_no_sliding():
    kernel = STENCILS["clamped"][0]
    s = kernel.schedule(X)
    s["t"].compute_at("y", "i")
    s["t"].slide("i")
    check(kernel, s, X[:3])


def test_sibling_sums_still_slide_when_they_are_widened():
    @axloom.kernel
    def kernel(x):
        def sums(i):
            return axloom.sum_over(x.shape[1], lambda r: (x[i, r], x[i, r] ** 2))

        p, q = axloom.compute(len(x), sums, name=("p", "q"))
        return axloom.compute(len(x) - 2, lambda i: p[i] + q[i + 2], name="y")

    x = numbers(6, 9000).astype(np.float32) % 3
    s = kernel.schedule(x)
    s["p"].compute_at("y", "i")
    s["p"].slide("i")
    check(kernel, s, x)


def test_a_producer_with_a_broadcast_in_place_of_the_window_stands_inside_it():
    @axloom.kernel
    def kernel(x):
        row = axloom.compute((1, x.shape[1]), lambda i, j: x[3, j] + 1, name="row")
        t = axloom.compute(x.shape, lambda i, j: x[i, j] * row[0, j], name="t")
        return axloom.compute(
            (len(x) - 1, x.shape[1]), lambda i, j: t[i, j] + t[i + 1, j], name="y"
        )

    s = kernel.schedule(X)
    s["t"].compute_at("y", "i")
    s["row"].compute_at("t", "j")
    assert check(kernel, s, X) == {"row": 1, "t": 2 * 8}
