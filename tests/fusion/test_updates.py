import numpy as np
import pytest
from fusion_harness import arrays, explained, for_target

import axloom


def scale(x, y):
    x *= y


def into_out(x, y):
    np.exp(y, out=x)


def normalise_rows(x, y):
    x -= x.max(1, keepdims=True)
    np.exp(x, out=x)
    x /= x.sum(1, keepdims=True)


def momentum(x, y):
    y *= 0.9
    y += np.tanh(x)
    x -= y


def total_of_the_new(x, y):
    x += y
    return x.sum(0)


def border(x, y):
    x[:, 0] = 1


def shift(x, y):
    x[:, 1:] = np.sin(np.exp(x[:, :-1]))


def symmetrise(x, y):
    x += x.T


def swap(x, y):
    x[:], y[:] = y.copy(), x.copy()


def mix_rows(x, y):
    x[:] = (x[:, :, None] * y[:8].T[None]).sum(1).repeat(50, axis=1)


def project(x, y):
    x[:] = x @ y


def old_value_read_later(x, y):
    old = x * 1
    x += y
    return old / x.max()


def gather_that_may_raise(x, y):
    x += y[(y[:, 0] > 0).astype(int)]


DIRECT = [scale, into_out, normalise_rows, total_of_the_new, border]
COPIED = [symmetrise, project, old_value_read_later, gather_that_may_raise]


@pytest.mark.parametrize("fn", [*DIRECT, *COPIED, shift, momentum, swap, mix_rows])
def test_updates_are_those_of_numpy(fn):
    ours, theirs = arrays((400, 400), (400, 400)), arrays((400, 400), (400, 400))
    with for_target():
        actual = axloom.jit(fn, strict=True)(*ours)
    for got, expected in zip([actual, *ours], [fn(*theirs), *theirs]):
        if expected is not None:
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("fn", DIRECT + COPIED)
def test_an_update_is_copied_only_if_the_old_value_may_still_be_needed(fn):
    report = explained(fn, *arrays((400, 400), (400, 400)))
    assert ("in-place update" in report.kernels[-1].operations) == (fn in COPIED)
    assert any("updates an argument" in b.reason for b in report.boundaries) == (fn in COPIED)


def test_the_tiles_of_a_stencil_all_read_the_old_values():
    def fn(x, y):
        e = np.exp(np.sin(y - x[:, :1]))
        x[...] = e[:, :-2] + e[:, 1:-1] + e[:, 2:]

    ours, theirs = arrays((2, 200_000), (2, 200_002)), arrays((2, 200_000), (2, 200_002))
    with for_target():
        axloom.jit(fn, strict=True)(*ours)
    fn(*theirs)
    assert "with halo" in explained(fn, *ours).dump()
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-5)


@pytest.mark.parametrize("mask", [lambda: np.arange(4) >= 0, lambda: np.ones(4, bool)])
def test_a_bad_index_that_a_constant_mask_hides_still_stops_an_update(mask):
    def fn(x, picks):
        x[:] = np.where(mask(), x + 1, x[picks])

    x, run = np.zeros(4), axloom.jit(fn, strict=True)
    with pytest.raises(IndexError):
        run(x, np.array([0, 1, 2, 4]))
    assert not x.any()
    run(x, np.array([0, 1, 2, 3]))
    assert (x == 1).all()


def test_a_failed_call_updates_nothing():
    def fn(x, picks):
        picked = x[picks].sum()
        x += 1
        return picked

    x = np.zeros(100_000)
    with pytest.raises(IndexError):
        axloom.jit(fn, strict=True)(x, np.array([0, len(x)]))
    assert not x.any()
