"""Calling a jitted function: memory, sizes, scalars, threads, and what `explain` says."""

import concurrent.futures
import inspect
import math
import operator
import pickle
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
from numpy_comparison import assert_same, check, check_program
from numpy_harness import peak_bytes, run_python

import axloom
from axloom.errors import FallbackWarning

pytestmark = pytest.mark.filterwarnings("error", "default::RuntimeWarning")
strict = axloom.jit(strict=True)
SCALE = 2.0


def layouts(rows, columns):
    base = np.random.default_rng(0).standard_normal((2 * rows, 3 * columns))
    return [
        base[:rows, :columns],
        base[::-2, ::-3],
        np.asfortranarray(base[:rows, :columns]),
        np.broadcast_to(base[0, :columns], (rows, columns)),
        np.broadcast_to(base[:rows, :1], (rows, columns)),
    ]


def test_any_strides_at_changing_sizes():
    jitted = strict(lambda x: (x * 2, x.sum(0), x.reshape(-1)[1:], x[1:] - x[:-1]))
    for shape in (4, 5), (6, 19), (7, 23):
        for x in layouts(*shape):
            assert_same(jitted(x), jitted.__wrapped__(x))
    assert len(jitted.recompilations) < 10


def test_a_write_through_any_strides_touches_only_its_own_elements():
    jitted = strict(lambda x: np.negative(x, out=x))
    for key in np.s_[::-2, 1::3], np.s_[1:3, :], np.s_[:, 2]:
        ours, theirs = np.ones((6, 9)), np.ones((6, 9))
        view = ours[key]
        assert jitted(view) is view
        theirs[key] *= -1
        assert_same(ours, theirs)


def test_read_only_and_mapped_arrays_are_not_copied(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((512, 512)))
    total, mapped = strict(lambda x: x[::-1].sum()), np.load(tmp_path / "x.npy", mmap_mode="r")
    assert total(mapped) == total(mapped.T) == 512 * 512
    assert peak_bytes(lambda: (total(mapped), total(mapped.T))) < mapped.nbytes / 20

    double = strict(lambda x: x.__imul__(2))
    double(np.load(tmp_path / "x.npy", mmap_mode="r+")).flush()
    assert np.load(tmp_path / "x.npy")[5, 5] == 2
    with pytest.raises(ValueError, match="read-only"):
        double(mapped)


def test_a_small_write_to_a_large_array_costs_only_its_own_size():
    def step(history, t):
        history[t] = history[t - 1] + 1
        history[t, ::-2] *= 2

    jitted, ours, theirs = strict(step), np.zeros((300, 200)), np.zeros((300, 200))
    for t in range(1, 9):
        jitted(ours, t)
        step(theirs, t)
    assert_same(ours, theirs)
    assert sum(k.bytes_written for k in axloom.explain(jitted, ours, 5).kernels) <= 3 * 200 * 8
    assert len(jitted.recompilations) == 1


def test_arguments_that_overlap_while_one_is_written():
    def function(a, b):
        a += b
        return a * b, a is b

    jitted = axloom.jit(function)
    pairs = [
        lambda w: (w[:4], w[4:]),
        lambda w: (w[1:5], w[:4]),
        lambda w: (w[:4], w[:4]),
        lambda w: [w[:4]] * 2,
        lambda w: (w[::2], w[1::2]),
        lambda w: (w[:4], w[3::-1]),
        lambda w: (np.lib.stride_tricks.as_strided(w, (4,), (0,)), w[4:]),
        lambda w: (w[:4], w[4:]),
    ]
    with pytest.warns(FallbackWarning, match="argument a, which overlaps argument b"):
        for pair in pairs:
            ours, theirs = np.arange(8.0), np.arange(8.0)
            assert_same((jitted(*pair(ours)), ours), (function(*pair(theirs)), theirs))


def test_sizes_that_change_become_symbolic_and_the_others_stay_constant():
    def function(x):
        out = np.zeros((len(x) + 1, x.shape[1]))
        out[1:] = x / x.size * math.sqrt(x.shape[0])
        return out[: len(x) // 2].reshape(-1, 2), x.shape[0] - 1

    jitted = strict(function)
    for rows in (100, 120, 7, 64, 33):
        check(jitted, np.ones((rows, 4)))
    assert axloom.explain(jitted, np.ones((9, 4))).recompilations == (
        "argument x: axis 0 changed from 100 to 120; it is now symbolic",
    )


@pytest.mark.parametrize(
    "source",
    [
        "x[1:-1] + x[2:].sum(0), x[:3], x[-4:] * 2, x[::2] * 1, x[::-3] * 1",
        "np.roll(x, 3, 0), x.mean(0), np.arange(2, len(x))",
        "x[:, 1:] * x[:, :1], np.diff(x, 2, 0), x.reshape(-1) * 1, x.squeeze()",
        "x[1:-1] = x[2:] + x[:-2]; x[k:] *= 2; x * 2 if len(x) > 4 else x.T",
    ],
)
def test_a_symbolic_size_meets_every_small_case(source):
    check_program(source, (8, 6), (9, 6), *((rows, 6) for rows in (4, 3, 2, 1)), (5, 1), (12, 2))


def test_arithmetic_on_sizes_does_not_wrap():
    jitted = strict(lambda x: x * math.prod([len(x)] * 12))
    for size in (2, 3, 100):
        check(jitted, np.ones(size))


def test_sizes_that_were_equal_may_part():
    jitted = strict(lambda a, b: a.sum() + b)
    for sizes in (3, 3), (4, 4), (5, 6), (7, 7), (8, 1):
        check(jitted, *map(np.ones, sizes))


def test_a_new_float_compiles_nothing_unless_the_code_needs_its_value():
    def step(x, dt, rate):
        damping = math.exp(-rate * dt) if dt > 0 else 1.0
        return x * damping + np.sqrt(abs(dt)) * x ** float(rate), dt / 2

    jitted, x = strict(step), np.ones(4, np.float32)
    for dt in (0.1, 0.2, 1e30, float("inf")):
        check(jitted, x, dt, np.float32(0.5 + (dt > 1)))
    assert jitted.recompilations == []
    check(jitted, x, -1.0, np.float32(1))
    assert "a test of argument dt" in jitted.recompilations[0]

    named = strict(lambda x, dt: x * len(str(dt)))
    check(named, x, 0.5)
    check(named, x, 0.25)
    assert re.match("argument dt changed, and .* needs its value", named.recompilations[0])


def test_a_counter_compiles_twice_and_keeps_pythons_arithmetic():
    jitted = strict(lambda x, t: (x * (t % 3) + t // 2, t**30))
    for t in range(20):
        check(jitted, np.ones(2, np.int8), t)
    assert len(jitted.recompilations) == 1
    with pytest.raises(OverflowError):
        jitted(np.ones(2, np.int8), 1000)


def test_explain_says_why_it_compiled_again(monkeypatch):
    jitted = strict(lambda x, mode="a": x * SCALE)
    jitted(np.ones(3))
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    jitted(np.ones(3))
    jitted(np.ones(3, np.float32))
    assert axloom.explain(jitted, np.ones(3)).recompilations == (
        "global SCALE changed from 2.0 to 3.0; it is now symbolic",
        "argument x: its dtype is no longer float64",
    )


def standardised(x):
    centred = x - x.mean(axis=0)
    x[0] = axloom.barrier(centred * 2).sum(axis=0)
    return centred


def test_explain_names_operations_and_lines_and_touches_no_data():
    x = np.zeros((64, 32))
    report = axloom.explain(standardised, np.lib.stride_tricks.as_strided(x))
    operations = {name for kernel in report.kernels for name in kernel.operations}
    assert {"mean", "subtract", "sum"} <= operations
    assert "centred = x - x.mean(axis=0)" in str(report)
    assert {line.file for kernel in report.kernels for line in kernel.lines} == {__file__}
    huge = np.broadcast_to(np.float32(0), (1 << 20, 1 << 20))
    assert axloom.explain(lambda x: np.exp(x) + 1, huge).kernels[0].bytes_written == 1 << 42


def test_a_barrier_parts_kernels_and_is_otherwise_nothing():
    x = np.ones(8)
    assert axloom.barrier(x) is x
    assert len(axloom.explain(lambda x: np.sin(np.exp(x)), x).kernels) == 1
    assert len(axloom.explain(lambda x: np.sin(axloom.barrier(np.exp(x))), x).kernels) == 2
    assert len(axloom.explain(lambda x: axloom.barrier(np.exp(x)), x).kernels) == 1


def test_calls_from_several_threads():
    jitted = strict(lambda x, s: (x * s).sum(1))

    def work(seed):
        x = np.random.default_rng(seed).random((50 + seed % 5, 300))
        assert_same(jitted(x, seed / 2), (x * (seed / 2)).sum(1))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(200)))
    assert len(jitted.recompilations) == 1


@axloom.jit
def documented(x, gain=1.0):
    """Scales."""
    return x * gain


class Methods:
    @axloom.jit
    @staticmethod
    def static(x):
        return x + 1

    @axloom.jit
    @classmethod
    def named(cls, x):
        return x + len(cls.__name__)


def test_it_looks_like_the_function():
    assert (documented.__name__, documented.__doc__) == ("documented", "Scales.")
    assert str(inspect.signature(documented)) == "(x, gain=1.0)"
    assert pickle.loads(pickle.dumps(documented)) is documented
    assert (Methods().static(np.ones(())), Methods.named(np.ones(()))) == (2, 8)


def test_bad_uses_of_jit_say_what_is_wrong():
    with pytest.raises(ValueError, match="unknown axloom option 'fast'"):
        axloom.jit(fast=True)
    with pytest.raises(TypeError, match="takes a function"):
        axloom.jit(3)
    with pytest.raises(TypeError, match="missing 1 required"):
        documented()


def test_the_manual_runs_where_pytorch_cannot_be_imported(tmp_path):
    page = (Path(__file__).parents[2] / "docs/numpy.md").read_text()
    examples = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "example.py").write_text(examples)
    printed = run_python("-W", "error", "-W", "default::RuntimeWarning", tmp_path / "example.py")
    assert "0 fallbacks" in printed
    assert "axis 0 changed from 100 to 120; it is now symbolic" in printed


def test_it_keeps_no_argument_alive():
    jitted, x = strict(lambda x, rest: x + rest[0]), np.ones(3)
    jitted(x, [x])
    reference = weakref.ref(x)
    del x
    assert reference() is None


@pytest.mark.parametrize("test", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_a_comparison_of_varying_integers_holds_on_both_sides_of_its_boundary(test):
    compare = getattr(operator, test)

    def f(x, k):
        return x[: abs(k)] if compare(len(x) - 5, k) else -x

    jitted = axloom.jit(f, strict=True)
    for n, k in [(9, 1), (8, 2), (8, 3), (8, 4), (7, 2), (3, -3), (3, -2), (4, -2), (9, 3)]:
        np.testing.assert_array_equal(jitted(np.arange(n), k), f(np.arange(n), k), strict=True)
