"""Writes to parts of an argument store to those parts alone, and a call that fails stores once."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from written_pages import Watched

import axloom
from axloom.errors import FallbackWarning, IndexOutOfRangeError

SHAPE = 6, 5, 20
WRITES = [
    "a[2] += 1",
    "a[1:-1, ::2, 3:] = np.tanh(a[1:-1, ::2, 3:]) * np.exp(b[3:])",
    "a[::-2, 1] = b",
    "a[1:] = a[:-1]",
    "a[3, :, 1:] += a[3, :, :-1]",
    "a[0] = a[1]; a[1] = 0",
    "old = a[0].copy(); a[0] = 1; a[1] = old",
    "a.T[3] = 7",
    "a.reshape(-1)[5:333:7] = 2",
    "a.reshape(30, 20)[i * 5] = b",
    "a.reshape(6, 100)[1:3, 17:60].T[::2] *= 3",
    "a.reshape(3, 2, 5, 4, 5)[1, :, :, 2] = 0",
    "np.fill_diagonal(a[1, :, 4:9], b[:5])",
    "a[i, :4] = 1",
    "a[i, 2, i] = a[0, 0, :3]",
    "a[i] += b",
    "a[1][:, i] = 5; a[4][i[:2]] = a[1][:2]",
    "np.add.at(a[2], (i, slice(2, 9)), 1)",
    "np.put_along_axis(a[0], i[None], 3, 1)",
    "a[b[:6].argmax()][1:3] = 0",
    "a[b[:6].argmin()] += 1",
    "a[a > 500] = 0",
    "a[2][:, b > 0] = 4",
    "np.copyto(a[1:], b, where=a[:-1] % 7 == 0)",
    "np.add(a[3], b, out=a[4], where=b < 0)",
    "a[5] = a[4] @ np.outer(b, b)",
    "a[2, 3, 4] = a.sum(); a[0, 0, 0] = a.max()",
    "a[1] = 0; a[2] = np.unwrap(a[1] - b)",
    "for k in range(1, 6): a[k, 0] = a[k - 1, 0] * b",
]


def function_of(lines):
    scope = {"np": np}
    exec(f"def f(a, b, i):\n    {lines}\n    return a[1:3].sum(1)", scope)
    return scope["f"]


def arguments():
    values = np.arange(600.0).reshape(SHAPE)
    return values, np.sin(np.arange(20.0)), np.array([4, 0, 3])


@pytest.mark.filterwarnings("ignore:parts of f run in plain NumPy")
@pytest.mark.parametrize("lines", WRITES)
def test_only_the_addressed_elements_are_stored_to(lines):
    f, (values, *others) = function_of(lines), arguments()
    for dense in (0, 3) if "reshape" in lines else (0, 1):
        ours, numpys = Watched(values, dense), Watched(values, dense)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "f runs in plain NumPy")
            result = axloom.jit(f)(ours.array, *others)
        np.testing.assert_allclose(result, f(numpys.array, *others))
        np.testing.assert_allclose(ours.array, numpys.array)
        np.testing.assert_array_equal(ours.written(), numpys.written())


def test_a_small_write_costs_no_more_in_a_large_array():
    def mark(table, rows):
        table.reshape(-1, 64)[rows, :4] = 1.0
        table[3, ::100] += table[4, ::100]
        return table[rows].sum()

    kernels = axloom.explain(mark, np.zeros((512, 512)), np.array([3, 5])).kernels
    assert sum(kernel.bytes_read + kernel.bytes_written for kernel in kernels) < 10_000


def test_a_write_computes_its_elementwise_value_itself():
    def step(u, v):
        u[1:-1] += np.tanh(v[2:] - v[:-2]) * u[1:-1]

    (kernel,) = axloom.explain(step, np.zeros((300, 300)), np.zeros((300, 300))).kernels
    assert kernel.bytes_written == 298 * 300 * 8


def test_threads_that_write_their_own_rows_lose_nothing():
    @axloom.jit(strict=True)
    def work(out, k):
        out[k] += 1

    out = np.zeros((4, 20_000))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: [work(out, k) for _ in range(200)], range(4)))
    assert (out == 200).all()


FAILING = [
    "np.add.at(a, i * 2, 1)",
    "a[0] += 1; a[i + 2] = 0; a[1] += 1",
    "np.add.at(a, i, 1); a[0] = b[a[4, 0, :1].astype(int)]",
    "a[a < 9] = -1; a[2] = b[a[1, 0].astype(int)]",
    "a[i] = 1; a[i[:2], 1:] = 2; np.linalg.inv(a[4, :, :5])",
    "a *= 2; b[i * 7]",
    "a[1] *= 2; b[0] = 5; a[i.max() + 2]",
]


@pytest.mark.filterwarnings("ignore:parts of f run in plain NumPy")
@pytest.mark.parametrize("lines", FAILING)
def test_an_error_leaves_what_numpy_would(lines):
    f, ours, numpys = function_of(lines), arguments(), arguments()
    with pytest.raises((IndexError, np.linalg.LinAlgError)) as expected:
        f(*numpys)
    with pytest.raises(expected.type):
        axloom.jit(f)(*ours)
    np.testing.assert_equal(ours, numpys)


def test_under_strict_a_bad_index_leaves_the_arguments_as_they_were():
    args = arguments()
    with pytest.raises(IndexOutOfRangeError):
        axloom.jit(function_of(FAILING[2]), strict=True)(*args)
    np.testing.assert_equal(args, arguments())


def test_add_at_is_applied_once_when_the_call_is_run_again_in_numpy():
    @axloom.jit
    def accumulate(sums, labels, x):
        np.add.at(sums, labels, x)
        return np.bincount(labels, minlength=3)

    sums = np.zeros(5)
    with pytest.warns(FallbackWarning):
        accumulate(sums, np.array([0, 1, 4]), np.ones(3))
    assert sums.tolist() == [1, 1, 0, 0, 1]


def test_add_at_is_applied_once_when_a_later_error_is_handled():
    @axloom.jit
    def fit(gram, i, rhs):
        np.add.at(gram, (i, i), 1.0)
        try:
            return np.linalg.solve(gram + 0, rhs)
        except np.linalg.LinAlgError:
            return np.zeros_like(rhs)

    gram = np.zeros((3, 3))
    with pytest.warns(FallbackWarning):
        fit(gram, np.array([0, 1]), np.ones(3))
    assert gram.diagonal().tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    "probe",
    [
        lambda table, at: table[at],
        lambda table, at: table[at.max()],
        lambda table, at: np.concatenate([table[at], table])[len(at) :],
    ],
)
def test_an_index_is_checked_even_if_what_it_selects_goes_unused(probe):
    def f(table, at):
        rows = probe(table, at)
        return rows * 2 if rows.shape == table.shape else table

    compiled = axloom.jit(f, strict=True)
    compiled(np.ones((4, 2)), np.array([3]))
    with pytest.raises(IndexError):
        compiled(np.ones((4, 2)), np.array([9]))


def test_a_handler_sees_the_error_of_an_index_that_is_only_probed():
    @axloom.jit
    def are_valid(table, indices):
        try:
            table[indices]
        except IndexError:
            return False
        return True

    assert are_valid(np.ones(4), np.array([3]))
    with pytest.warns(FallbackWarning):
        assert not are_valid(np.ones(4), np.array([9]))


def test_a_row_chosen_by_argmax_is_a_view():
    population = np.zeros((3, 2))
    choose = axloom.jit(lambda rows, fitness: rows[fitness.argmax()][1:], strict=True)
    choose(population, np.array([0, 5, 1]))[...] = 1
    assert population.tolist() == [[0, 0], [0, 1], [0, 0]]
