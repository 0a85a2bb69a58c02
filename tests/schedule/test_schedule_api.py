import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy_harness import randn
from scheduled_kernels import assert_refused, blur, check, matmul, moments, normalise, numbers

import axloom
from axloom.errors import ScheduleError

A, B = numbers(13, 7), numbers(7, 21)
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "matmul_schedule.py"))


def test_the_loops_print_at_every_step_under_the_user_s_names():
    s = normalise.schedule(A)
    s["s"].split("r", 4)
    loops = [line.strip() for line in str(s).splitlines() if "for " in line]
    assert loops[2:5] == ["for i < 13:", "for ro < 2:", "for ri < 4 if -4*ro - ri + 6 >= 0:"]
    assert repr(s["s"]) == "s: [i, ro, ri]"


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda s: s["d"], "there is no tensor 'd'; there are a, b, c"),
        (lambda s: s["c"].split("k", 2), r"c has no loop 'k'; it has \[i, j, r\]"),
        (lambda s: s["c"].split(3, 2), "c has no loop 3"),
        (lambda s: s["c"].split("i", 0), "c, loop i: .* not 0"),
        (lambda s: s["c"].split("i", 2.5), "whole numbers, not 2.5"),
        (lambda s: s["c"].split("i", "2"), "must be a whole number"),
        (lambda s: s["c"].merge("r"), "c, loop r: no loop follows it"),
        (lambda s: s["c"].merge("j"), "c, loop j: only one of it and r is reduced"),
        (lambda s: s["c"].reorder("i", "i"), "c, loop i: it is listed twice"),
        (lambda s: s["c"].split("i", 2**30), "c, loop ii: the splits pad 1911 points"),
        (lambda s: s["c"].split("i", np.array(2.0)), "whole numbers"),
        (lambda s: s["c"].vectorize("r"), "c, loop r: .* power of two up to 256, not 7"),
        (lambda s: s["c"].unroll("i", "j", "r"), "c, loop r: .* 1911 times"),
        (lambda s: s["c"].parallel("j"), "c, loop j: parallel loops must be outermost"),
        (lambda s: s["c"].inline(mode="deep"), "no mode 'deep'; there are standard"),
        (lambda s: s["c"].inline(uninlinable=["c"]), r"takes \(tensor, loop\) pairs"),
        (lambda s: s["c"].compute_at("a", 1), "a does not depend on c"),
        (lambda s: s["a"].unroll(0), "a is an input"),
        (lambda s: s["c"].stage("c"), "c has no operand 'c'; it can stage 'a', 'b'"),
        (lambda s: s["c"].stage("a", name="b"), "'b' cannot name a new tensor"),
        (lambda s: s["c"].rfactor("i"), "c, loop i: only the reduced loops"),
        (lambda s: s["c"].recompute(), "c is a reduction"),
        (lambda s: s["c"].layout("j", "i"), "c is a result of the kernel"),
        (lambda s: s["c"].cache_write(dtype="float64"), "only a floating-point sum"),
        (lambda s: s["c"].prefetch("a", "__import__('os')"), "is no offset"),
    ],
)
def test_an_illegal_step_says_why_and_changes_nothing(step, reason):
    s = matmul.schedule(A, B)
    assert_refused(s, lambda: step(s), reason)


def test_a_step_on_several_tensors_is_taken_by_all_or_none():
    s = normalise.schedule(A)
    assert_refused(s, lambda: s["e", "s"].split("j", 2), "s has no loop 'j'")


def test_splitting_and_merging_without_end_is_refused():
    c = matmul.schedule(A, B)["c"]
    with pytest.raises(ScheduleError, match="too often"):
        for _ in range(50):
            c.merge(*c.split(0, 13))


def test_an_operand_is_staged_by_name_or_by_its_text():
    s = blur.schedule(A)
    whole, part = s["y"].stage("t"), s["t"].stage("(x[i, j] * 3)", name="tripled")
    whole.compute_at("y", "i")
    s.inline(selected=[part])
    assert check(blur, s, A) == {"tripled": 1, "t": 13 * 7, "t_copy": 3 * 7}


def test_a_factor_is_staged_by_its_number_whatever_the_sizes():
    @axloom.kernel
    def shifted(a, b):
        return matmul(a, axloom.compute(b.shape, lambda k, j: b[k, j] + len(b), name="moved"))

    s = shifted.schedule(A, B)
    s["moved"].recompute()
    s["c"].stage(1, name="packed")
    assert check(shifted, s, numbers(4, 5), numbers(5, 6)) == {"packed": 7 * 21}


def test_a_hint_for_a_tensor_of_another_phase_is_dropped():
    s = normalise.schedule(A)
    s["e", "s", "y"].parallel("i")
    s["y"].prefetch("x", "7*i + 7")
    assert "prefetch" not in str(s)
    check(normalise, s, A)


def test_a_hint_may_name_a_loop_of_one_iteration():
    s = matmul.schedule(A, B)
    s["c"].split("i", 1)
    s["c"].prefetch("a", "7*(io + ii + 1)")
    assert "prefetch a + 7*io + 7" in str(s)
    check(matmul, s, A, B)


def test_copies_times_lanes_are_limited():
    s = matmul.schedule(numbers(128, 2), numbers(2, 256))
    s["c"].vectorize("j")
    assert_refused(s, lambda: s["c"].unroll("i"), "c, loop j: 128 copies of 256 lanes")


def test_a_recomputed_tensor_takes_no_memory():
    s = blur.schedule(A)
    s["t"].recompute()
    assert check(blur, s, A) == {}


@pytest.mark.parametrize(
    ("kernel", "args"),
    [
        (matmul, (randn(100, 600), randn(600, 90))),
        (normalise, (randn(300, 200),)),
        (moments, (randn(300, 200),)),
        (blur, (randn(300, 2000),)),
    ],
    ids=["matmul", "normalise", "moments", "blur"],
)
def test_the_automatic_schedule_is_a_script_that_can_be_run_and_extended(kernel, args):
    automatic, again = kernel.schedule(*args), kernel.schedule(*args)
    automatic.automate()
    assert "vectorize" in str(automatic) and "parallel" in str(automatic)
    exec(automatic.script, {"s": again})
    assert (str(again), again.script) == (str(automatic), automatic.script)
    np.testing.assert_allclose(again.compile()(*args), kernel(*args), rtol=1e-4, atol=1e-3)
    assert_refused(again, again.automate, "starts from the naive loops")


def test_a_long_float32_sum_stays_accurate_under_any_schedule():
    @axloom.kernel
    def total(x):
        return axloom.compute((), lambda: axloom.sum_over(len(x), lambda r: x[r]), name="total")

    naive = total.schedule(np.ones(10, np.float32)).compile()
    for length in (10, 20, 3_000_000, 30):
        assert naive(np.full(length, 0.1, np.float32)) == pytest.approx(length / 10, rel=1e-6)


def test_a_phase_gets_the_sizes_that_only_its_guards_use():
    s = matmul.schedule(A, B)
    outer, inner = s["c"].split("r", 4)
    s["c"].rfactor(outer).parallel("i")
    assert s["c"].loops == ("i", "j", inner)
    in_two_phases = s.compile()
    for depth in (7, 9, 2):
        a, b = numbers(13, depth), numbers(depth, 21)
        np.testing.assert_array_equal(in_two_phases(a, b), a @ b)


def test_verify_checks_the_phases_of_a_schedule_together():
    s = axloom.kernel(matmul.__wrapped__, verify=True).schedule(A, B)
    outer, inner = s["c"].split("r", 4)
    s["c"].reorder(outer, "i", "j")
    s["c"].rfactor(inner).parallel(outer)
    np.testing.assert_array_equal(s.compile()(A, B), A @ B)


def test_sizes_are_fixed_where_a_step_needs_them_constant():
    s = matmul.schedule(A, B)
    s["c"].unroll("r")
    unrolled = s.compile()
    for depth in (7, 3, 5):
        a, b = numbers(13, depth), numbers(depth, 21)
        np.testing.assert_array_equal(unrolled(a, b), a @ b)
    with pytest.raises(ScheduleError, match=r"does not fit a: int64\[13, 2000\].* loop r"):
        unrolled(numbers(13, 2000), numbers(2000, 21))


@pytest.mark.parametrize("width", [16, 64])
def test_the_matmul_example_keeps_a_tile_in_registers_and_suits_any_shape(width):
    s = EXAMPLE["matmul"].schedule(randn(100, 50), randn(50, 70))
    EXAMPLE["tile"](s, width)
    assert f"c_acc: float32[1, 1, 6, 1, 1, {width}]" in str(s)
    tiled = s.compile()
    for m, k, n in [(100, 50, 70), (53, 9, 131), (1, 9, 1), (5, 0, 3)]:
        a, b = randn(m, k), randn(k, n, seed=1)
        np.testing.assert_allclose(tiled(a, b), a @ b, atol=1e-4)
    assert len(inspect.getsourcelines(EXAMPLE["tile"])[0]) < 20


def test_the_matmul_example_runs(capsys):
    EXAMPLE["main"]([70], rounds=1)
    assert "of its time" in capsys.readouterr().out


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scheduled_kernel_runs_in_a_compiled_model(fresh_torch, dynamic):
    import torch

    s = matmul.schedule(torch.ones(13, 7), torch.ones(7, 21))
    s["c"].unroll("r")
    s["c"].parallel("i")
    scheduled = s.compile()
    model = torch.compile(
        lambda a, b: scheduled(a + 1, b).relu(), backend="axloom", fullgraph=True, dynamic=dynamic
    )
    for m, k in ((13, 7), (20, 7), (20, 5)):
        a, b = torch.randn(m, k), torch.randn(k, 21)
        torch.testing.assert_close(model(a, b), ((a + 1) @ b).relu())
