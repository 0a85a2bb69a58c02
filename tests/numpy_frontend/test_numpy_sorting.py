import numpy as np
import pytest
from numpy_comparison import check, check_program

import axloom

SPECIAL = np.array([0.0, np.nan, -0.0, 2, -np.inf, 0.0, -np.nan, np.inf, -0.0, -1, 2], np.float32)


@pytest.mark.parametrize(
    "source",
    [
        "np.sort(x), np.sort(t, 0), np.sort(h, None), np.sort(b), np.sort(u), np.sort(e)",
        "np.argsort(t), n.argsort(0, kind='stable'), np.argsort(u.astype(np.uint64), stable=True)",
        "np.searchsorted(np.sort(v), f), np.searchsorted([0, 1], n, 'right')",
        "np.sort(v)[:0].searchsorted(s), np.sort(v).searchsorted(s)",
    ],
)
def test_sorts_and_searches(source):
    check_program(source, (5, 6), (7, 70))


def test_nan_comes_last_and_a_stable_sort_keeps_zeros_in_order():
    @axloom.jit(strict=True)
    def ordered(x):
        row = np.sort(x)
        found = np.searchsorted(row, x), np.searchsorted(row, x, side="right")
        return row, np.signbit(np.sort(x, kind="stable")), np.argsort(x, kind="stable"), found

    check(ordered, SPECIAL)


def test_one_long_row_is_left_to_numpy_but_exports(tmp_path):
    def doubled(x):
        return np.sort(x) * 2

    x = np.random.default_rng(0).standard_normal(5000)
    check(axloom.jit(doubled, strict=True), x)
    assert [call.operation for call in axloom.explain(doubled, x).library_calls] == ["sort"]
    axloom.export(doubled, x, path=tmp_path / "sort.axloom", dynamic={"x": ("n",)})
    loaded = axloom.load(tmp_path / "sort.axloom")
    for length in (1, 3, 5000):
        np.testing.assert_array_equal(loaded(x[:length]), doubled(x[:length]))


def test_the_extremes_of_numbers_tell_infinity_from_nothing():
    x = np.array([[np.nan, -np.inf, np.inf, np.nan, 1], [np.nan, np.nan, np.nan, 3, -2]])
    extremes = axloom.jit(lambda x: (np.nanmax(x, 0), np.nanmin(x, 0), np.nanmin(x)), strict=True)
    check(extremes, x)
    check(extremes, x[:1])
