"""Mutation and aliasing."""

import pytest
import torch
from eager_comparison import differences, observe
from traps import randn
from whole_programs import assert_close, compiled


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
    compiler.check_calls(
        lambda x: (x[2:], x[3:].logcumsumexp(-1) + 1), makers, fallbacks=["logcumsumexp"]
    )


def test_inputs_that_overlap_each_other(compiler):
    def fn(a, b):
        a.mul_(2)
        return b + 1

    def make_args():
        base = randn(12)
        return base[:8], base[4:]

    compiler.check_calls(fn, [make_args], fallbacks=["as_strided", "as_strided_scatter"])


def update_from_its_own_halves(x, y):
    x.add_(x.view(torch.int16)[:, ::2].flip(0) > 0)


def read_halves_after_the_new_value(x, y):
    halves = x.view(torch.int16)[:, ::2].flip(0).clone()
    return halves * x.add_(1).amax()


def move_through_complex(x, y):
    old = torch.view_as_real(torch.view_as_complex(x)).clone()
    x.zero_()
    y.copy_(old)


@pytest.mark.parametrize(
    "fn", [update_from_its_own_halves, read_halves_after_the_new_value, move_through_complex]
)
def test_a_view_that_falls_back_is_read_before_its_base_is_updated(fn):
    def make_args():
        return randn(99, 2), randn(99, 2, seed=1)

    runs = (observe(version, make_args) for version in (fn, torch.compile(fn, backend="axloom")))
    assert list(differences(*runs)) == []


def test_a_mutation_raises_the_version(compiler):
    x = randn(5)
    before = x._version
    compiler.compile(add_in_place)(x, randn(5))
    assert x._version > before


def window_after_an_update(x, y):
    x.mul_(3)
    return x.as_strided((4,), (2,)).clone()


def window_before_an_update(x, y):
    window = torch.as_strided(x, (3,), (1,), 5)
    x.add_(1)
    return window * 2


def update_through_a_window(x, y):
    x.as_strided((5,), (3,)).neg_()


def window_onto_an_updated_neighbour(x, y):
    y.mul_(2)
    return x.as_strided((20,), (1,)) + 1


@pytest.mark.filterwarnings("ignore:.*AOTAutograd failed to trace it")
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(
    "fn",
    [
        window_after_an_update,
        window_before_an_update,
        update_through_a_window,
        window_onto_an_updated_neighbour,
    ],
)
def test_as_strided_addresses_the_storage_of_an_updated_argument(fn, step):
    def make_args():
        base = randn(30)
        return base[3 : 3 + 4 * step : step], base[16:]

    runs = (observe(version, make_args) for version in (fn, torch.compile(fn, backend="axloom")))
    assert list(differences(*runs)) == []


def test_a_window_within_one_argument_is_compiled_beside_an_update_of_another():
    def fn(x, count):
        count += 1
        return x.as_strided((3, 4), (2, 1)) * 2

    compiled, args = torch.compile(fn, backend="axloom"), (randn(8), torch.zeros(()))
    compiled(*args)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(compiled(*args), args[0].unfold(0, 4, 2) * 2)
    assert [event.name for event in profile.events()].count("aten::add_") == 0


def test_results_keep_their_strides_after_a_permuted_argument_is_updated(compiler):
    def fn(x):
        x.masked_fill_(x > 0, 0)
        return x * 2, x.sum(), (x.T + 1).masked_fill_(x.T < 0, 3).t_()

    compiler.check(fn, randn(3, 4).T)


UPDATES = {
    "masked_fill_": lambda y: y.masked_fill_(y > 0, 0),
    "scatter_": lambda y: y.scatter_(0, torch.ones(1, 3, dtype=torch.long), 1.0),
    "index_add_": lambda y: y.index_add_(0, torch.tensor([1]), torch.ones(1, 3)),
    "tril_": lambda y: y.tril_(),
    "cumsum_": lambda y: y.cumsum_(0),
    "addmm_": lambda y: y.addmm_(torch.ones(4, 2), torch.ones(2, 3)),
    "out": lambda y: torch.add(torch.ones(4, 3).T, 1, out=y.T),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_permuted_intermediate_keeps_its_strides_when_updated(compiler, name):
    def fn(x):
        y = x.T * 2
        UPDATES[name](y)
        return y, y + 1, y.as_strided((5,), (2,)) * 2

    x = randn(3, 4)
    compiler.check(fn, x)
    if name != "out":
        compiler.check(fn, x.requires_grad_(), gradients=True)


def test_sliding_cache_update():
    """A sliding-window cache is rolled and written in place, step after step."""

    def f(cache, new):
        moved = cache.roll(-1, 2)
        moved[:, :, -1:] = new
        cache.copy_(moved)
        return (cache * new).sum(-1)

    run, ours = compiled(f), torch.randn(1, 4, 300, 32)
    theirs = ours.clone()
    for _ in range(3):
        new = torch.randn(1, 4, 1, 32)
        assert_close((run(ours, new), ours), (f(theirs, new), theirs))
