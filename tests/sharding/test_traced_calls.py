"""A sharded call is traced once. Whatever that cannot repeat is noticed, or refused."""

import random

import numpy as np
import pytest
import torch
from joined_passes import check_gradients, simulated_passes
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from written_pages import Watched

import axloom
from axloom.errors import ShardingError

TWO, ROWS = axloom.Mesh(m=2), {"x": ("m", None)}


def plan_of(function, x):
    return axloom.plan(function, x, mesh=TWO, shardings=ROWS)


class Module(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        vars(self).update(attributes, function=function)

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: functional.dropout(torch.ones_like(x)),
        torch.randn_like,
        lambda x: torch.poisson(torch.full_like(x, 9)),  # Left to PyTorch.
    ],
)
def test_a_checkpoint_recomputes_with_the_same_random_numbers(noise):
    def noisy(x):
        return checkpoint(lambda x: x * noise(x), x, use_reentrant=False)

    x, state = torch.ones(4, 32, dtype=torch.float64, requires_grad=True), torch.get_rng_state()
    axloom.plan(noisy, x, mesh=TWO, shardings=ROWS, backward=True)
    assert torch.equal(torch.get_rng_state(), state)
    run = simulated_passes(lambda x: (noisy(x), noisy(x)), (x,), TWO, ROWS)[-1]
    first, second, gradient = run([x.detach(), torch.ones_like(x), torch.ones_like(x)])
    assert_close(gradient, first + second)
    assert not torch.equal(first, second)


def test_a_forked_generator_repeats_its_numbers():
    def twice(x, draw=torch.rand_like):
        with torch.random.fork_rng(devices=[]):
            first = draw(x)
        return first, draw(x)

    x = torch.ones(4, 4)
    assert_close(*plan_of(twice, x).simulate(x))
    with pytest.raises(ShardingError, match="restores the random generator"):
        plan_of(lambda x: twice(x, torch.poisson), x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: x * random.random(), "draws from `random`"),
        (lambda m, x: x * np.random.rand(), "draws from `random`"),
        (lambda m, x: (torch.manual_seed(1), torch.rand_like(x))[1], "seeds the random generator"),
        (lambda m, x: x + torch.rand(4, generator=torch.Generator()), "is given a generator"),
        (lambda m, x: m.seen.append(x.sum()), "stores a tensor"),
        (lambda m, x: setattr(m, "pair", (x, x)), "stores a tensor"),
        (lambda m, x: setattr(m, "phase", "late"), "assigns to its attribute phase"),
        (lambda m, x: setattr(x * 2, "data", x), r"(?s)`data`.*traced_calls\.py:\d+.*copy_"),
        (lambda m, x: m.total.add_(x), "Register it as a buffer"),
        (lambda m, x: x.t_(), "changes the shape or strides of x"),
    ],
)
def test_an_effect_that_would_happen_only_once_is_refused(function, message):
    model = Module(function, seen=[], phase="early", total=torch.zeros(4, 4))
    with pytest.raises(ShardingError, match=message):
        plan_of(model, torch.ones(4, 4))


@pytest.mark.parametrize(
    ("function", "change"),
    [
        (lambda m, x: x * m.sizes[0], lambda m: setattr(m, "sizes", (2, 1))),
        (lambda m, x: x * m.factors[0], lambda m: m.factors.reverse()),
        (lambda m, x: m.activation(x), lambda m: setattr(m, "activation", torch.cos)),
        (lambda m, x: x.to(m.precision), lambda m: setattr(m, "precision", torch.half)),
        (lambda m, x: x.long() * m.count, lambda m: setattr(m, "count", 1.0)),
        (lambda m, x: x * m.scale.item(), lambda m: m.scale.mul_(2)),
        (lambda m, x: x * (m.scale * 2).item(), lambda m: m.scale.mul_(2)),
        (lambda m, x: x * m.scale.tolist()[0], lambda m: m.scale.mul_(2)),
        (lambda m, x: x if m.scale else -x, lambda m: m.scale.zero_()),
        (lambda m, x: x, lambda m: m.register_forward_hook(lambda *call: -call[-1])),
        (lambda m, x: x, lambda m: m.register_full_backward_pre_hook(lambda *call: None)),
    ],
)
def test_a_changed_setting_is_noticed(function, change):
    settings = {"sizes": (1, 2), "factors": [1, 2], "activation": torch.sin, "count": 1}
    model = Module(function, **settings, precision=torch.double, scale=torch.ones(1))
    plan = plan_of(model, x := torch.ones(4, 4))
    assert_close(plan.simulate(x), model(x))
    change(model)
    with pytest.raises(ShardingError, match="another call"):
        plan.simulate(x)


@pytest.mark.parametrize(
    ("layout", "function"),
    [
        (lambda x: x.T, lambda x: x.contiguous().add_(1) + x),
        (lambda x: x.T, lambda x: x.T.view(-1).mul_(2)),
        (lambda x: x.T, lambda x: x.as_strided((4,), (1,))),
        (lambda x: x[:, 1:4], lambda x: x.flatten().zero_() + x.sum()),
        (lambda x: x[:, ::2], lambda x: x.view(-1).add_(1)),
        (lambda x: x[0].expand(4, 6), lambda x: x.contiguous().add_(1) + (x * 2).view(-1)[7]),
    ],
)
def test_strides_decide_what_is_a_view_as_in_eager(layout, function):
    ours, theirs = (torch.arange(24.0).view(4, 6) for _ in range(2))
    assert_close(plan_of(function, layout(ours)).simulate(layout(ours)), function(layout(theirs)))
    assert_close(ours, theirs)


def test_a_strided_complex_argument():
    x = torch.randn(4, 6, dtype=torch.cfloat)[:, 1:3]
    assert_close(axloom.plan(torch.exp, x, mesh=TWO).simulate(x), x.exp())


def test_slices_of_wider_batches_share_a_plan():
    plan, x = plan_of(lambda x: x * 2, torch.ones(4, 5)[:, :3]), torch.randn(4, 9)[:, :3]
    assert_close(plan.simulate(x), x * 2)


def test_an_annotation_marks_no_other_view_of_a_tensor_that_is_written_to():
    def views(x):
        y = x * 2
        row = axloom.shard(axloom.shard(y, "m", None)[0], "m")
        y.add_(1)
        return row * row

    check_gradients(views, (torch.randn(4, 4, requires_grad=True),), TWO, ROWS)


def test_an_lstm_trains_with_nothing_gathered():
    model, x = nn.LSTM(3, 4, batch_first=True), torch.randn(4, 2, 3)
    shardings = {"input": ("m", None, None)}
    check_gradients(model, (x,), TWO, shardings)
    plan = axloom.plan(model, x, mesh=TWO, shardings=shardings, backward=True)
    assert all("the gradient of" in each.cause for each in plan.collectives)


def test_a_write_that_autograd_would_have_to_follow_is_refused():
    def counting(x, total):
        (y := x * 2).register_hook(lambda gradient: total.add_(gradient) * 0 + gradient)
        return y

    args = torch.ones(4, requires_grad=True), torch.zeros(4)
    with pytest.raises(ShardingError, match="needs a gradient into total"):
        axloom.plan(lambda x, total: total.add_(x) * 2, *args, mesh=TWO, backward=True)
    with pytest.raises(ShardingError, match="t in its backward pass"):
        simulated_passes(lambda x, t: counting(x, t) if x.requires_grad else x, args, TWO, {})


@pytest.mark.parametrize(
    "function", [torch.linalg.cholesky, lambda x: (torch._assert_async(x.sum() > 0), x + 1)[1]]
)
def test_checks_still_raise(function):
    x = torch.eye(4)
    plan = plan_of(lambda x: function(x), x)
    assert_close(plan.simulate(x), function(x))
    with pytest.raises(RuntimeError):
        plan.simulate(-x)


def test_equal_strings_make_the_same_call():
    x, word = torch.ones(4), "ab"
    plan = axloom.plan(lambda x, *words: (x + 1, words), x, word, word, mesh=TWO)
    assert plan.simulate(x, word, "AB".lower())[1] == (word, word)


def test_values_that_no_rank_has_are_refused():
    x, unloaded = torch.ones(4, 4), torch.ones(4, device="meta")
    with pytest.raises(ShardingError, match="storage behind an argument"):
        plan_of(lambda x: x[:1].as_strided((9,), (1,)), x)
    with pytest.raises(ShardingError, match=r"(?s)meta device.*x \* unloaded.*as a buffer"):
        plan_of(lambda x: x * unloaded, x)


def test_a_sparse_gradient_is_refused():
    with pytest.raises(ShardingError, match="gradient of weight is sparse"):
        axloom.plan(nn.Embedding(4, 2, sparse=True), torch.arange(4), mesh=TWO, backward=True)


@pytest.mark.parametrize("framework", ["numpy", "simulated", "parallel"])
def test_a_write_to_a_part_stores_to_that_part_alone(framework):
    def write(x):
        x[1, 2:] = -0.0
        return x.sum(1)

    watched = Watched(np.zeros((4, 5), np.float32))
    x = watched.array if framework == "numpy" else torch.from_numpy(watched.array)
    if framework == "parallel":
        axloom.parallelize(Module(lambda _, x: write(x)), x, mesh=axloom.Mesh(m=1))(x)
        torch.distributed.destroy_process_group()
    else:
        plan_of(write, x).simulate(x)
    assert np.argwhere(watched.written()).tolist() == [[1, 2], [1, 3], [1, 4]]
    assert np.signbit(watched.array).sum() == 3
