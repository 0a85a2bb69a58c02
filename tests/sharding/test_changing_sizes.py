"""A size or a number that changes compiles once more, and a call may change its arguments."""

import collections
import copy
import dataclasses
import math
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from tiny_models import llama, tokens
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import axloom
from axloom.errors import ShardingError
from axloom.frontend.torch.sharding import variants

ONE = axloom.Mesh(m=1)


@pytest.fixture(autouse=True, scope="module")
def own_process_group():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def compiled(monkeypatch):
    made, make = [], variants.RankCall
    monkeypatch.setattr(variants, "RankCall", lambda *a: made.append(make(*a)) or made[-1])
    return made


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def check(function, calls):
    net = axloom.parallelize(Net(function), *copy.deepcopy(calls[0]), mesh=ONE)
    for args in calls:
        assert_close(net(*args), function(*args), equal_nan=True)


def rows(*lengths, batch=3):
    return [(torch.linspace(-1, 2, batch * n).view(batch, n),) for n in lengths]


def is_symbolic(call):
    return [[not isinstance(n, int) for n in port.shape] for port in call.plan.inputs]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def test_a_new_length_also_makes_the_batch_symbolic_but_not_the_features(compiled):
    shapes = (4, 4, 4), (4, 7, 4), (4, 9, 4), (2, 3, 4), (4, 4, 4)
    check(lambda x: x.softmax(1) / x.shape[1] ** 0.5, [(torch.randn(s),) for s in shapes])
    assert list(map(is_symbolic, compiled)) == [[[False] * 3], [[True, True, False]]]


def test_a_smaller_last_batch_leaves_steady_sizes_constant(compiled):
    calls = [(torch.randn(n, 3, 5, 5), tokens(n, 6)) for n in [4] * 9 + [3, 2]]
    check(lambda images, ids: (images * 2, ids + 1), calls)
    assert is_symbolic(compiled[-1]) == [[True, False, False, False], [True, False]]
    assert len(compiled) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.shape[1] > 5 else x * 2,
        lambda x: x.view(3, -1, 2).sum(2) if x.shape[1] % 2 == 0 else x,
        lambda x: (x[:, :5], x.shape, x.shape[1] / 2),
    ],
)
def test_code_that_asks_about_a_size_is_guarded(function, compiled):
    check(function, rows(2, 4, 7, 9, 8, 6, 3))
    assert len(compiled) <= 4


def test_symbols_are_given_up_for_a_length_that_the_code_needs(compiled):
    check(lambda x: x * len(range(x.shape[1])), rows(2, 3, 4, 5, 6))
    assert [bool(each.traced.symbols.pattern) for each in compiled] == [0, 1, 1, 1, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if type(x.shape[1]) is int else x * 3,
        lambda x: x * 2 if type(x.shape[1]) is int and x.shape[1] > 8 else x * 3,
        lambda x: x * 2 if type(x.shape[1]) in (int, float) and x.shape[1] > 8 else x * 3,
        lambda x: x * len(str(x.shape[1])),
        lambda x: x * {4: 1, 5: 2}.get(x.shape[1], 3),
    ],
)
def test_code_that_tells_a_symbol_from_a_number_gets_numbers(function):
    check(function, rows(4, 5, 11))


def test_an_argument_is_not_compared_by_identity_with_the_models_own_object():
    own = types.SimpleNamespace(scale=2)
    net = Net(lambda x, settings: x * 2 if settings is own else x)
    with pytest.raises(ShardingError, match=r"(?s)`is` could tell apart.*settings is own"):
        axloom.parallelize(net, torch.ones(2), own, mesh=ONE)
    check(lambda x, settings: x * settings.scale * own.scale, [(torch.ones(2), own)])


def or_one(function, n):
    try:
        return function(n)
    except ZeroDivisionError:
        return 1


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda n: round(n, -1), (10, 20, 23)),
        (lambda n: 1 // n, (0.3, 0.4, 0.1)),
        (lambda n: (n + 1e16) - 1e16, (2.0, 4.0, 0.5)),
        (lambda n: math.copysign(1, n * 0), (3.0, 4.0, -5.0)),
        (lambda n: 2 if n * n < math.inf else 3, (3.0, 4.0, 1e200)),
        (lambda n: (n * 6364136223846793005 + 1) % 1000003, (0, 1, 5)),
        (lambda n: {"11": 5}.get(f"{n}", 1), (3, 4, 11)),
        (lambda n: 2 if isinstance(n + 1, int) and (n > 8) is True else 3, (3, 4, 11)),
        (lambda n: or_one(lambda m: 7 // (m - 4), n), (3, 4, 5, 4)),
    ],
)
def test_a_symbol_computes_as_pythons_number_does(function, values):
    check(lambda x, n: x * function(n), [(*rows(2)[0], value) for value in values])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if isinstance(x.shape[1], int) and x.size(1) > 8 else x,
        lambda x: x * 2 if str(x.shape) == "torch.Size([3, 11])" else x,
        lambda x: x * math.floor(x.numel() * 0.7 * 10),
    ],
)
def test_a_symbolic_size_computes_as_pythons_number_does(function):
    check(function, rows(4, 5, 11, 2))


def test_a_message_shows_the_example_and_leaves_its_size_symbolic(compiled, capsys):
    def printing(x):
        print(f"length {x.shape[1]:02}", x.shape)
        return x + 1

    net = axloom.parallelize(Net(printing), *rows(4)[0], mesh=ONE)
    for (x,) in rows(4, 5, 6):
        assert_close(net(x), x + 1)
    assert capsys.readouterr().out.endswith("length 05 torch.Size([3, 5])\n")
    assert len(compiled) == 2


def test_a_sentinel_among_the_arguments_keeps_its_identity():
    missing = object()
    check(lambda x, given: x + 1 if given is missing else x, [(*rows(2)[0], missing)])


def test_a_backward_pass_that_tells_a_symbol_from_a_number_gets_numbers():
    def hooked(x):
        def scaled(gradient):
            if type(gradient.shape[1]) is int:
                return gradient * 2
            return gradient * 3

        if (y := x + 1).requires_grad:
            y.register_hook(scaled)
        return y

    net = axloom.parallelize(Net(hooked), *rows(4)[0], mesh=ONE)
    for (x,) in rows(4, 5):
        assert_close(torch.autograd.grad(net(x.requires_grad_()).sum(), x)[0], x * 0 + 2)


@pytest.mark.parametrize("store", ["self.batch", "self.function.batch"])
def test_no_symbol_is_left_in_the_users_objects(store):
    class Noting(Net):
        def forward(self, x):
            (self if store == "self.batch" else self.function).batch = x.shape[0]
            return x * 2

    net = Noting(types.SimpleNamespace(batch=3))
    net.batch = 3
    axloom.parallelize(net, *rows(4)[0], mesh=ONE)
    for (x,) in rows(4, 5):
        assert_close(net(x), x * 2)
        assert type(net.batch) is type(net.function.batch) is int


def test_a_strided_argument_of_changing_length(compiled):
    check(lambda x: x.flatten() * 2, [(torch.randn(3, 12)[:, :n],) for n in (4, 6, 9)])
    assert len(compiled) == 2


def test_an_argument_that_is_not_read_may_change_too(compiled):
    calls = [(torch.ones(2), torch.ones(n), n / 3, torch.tensor(n)) for n in (4, 6, 9)]
    check(lambda x, *unread: x + 1, calls)
    assert len(compiled) == 2


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, n: x * n + (1 - n) / 3, (0.1, 0.2, 0.3, -7.5)),
        (lambda x, n: x * n, tuple(np.cos([0.1, 0.2, 0.3]))),
        (lambda x, n: x / n if isinstance(n, float) and n > 0 else x, (0.1, 0.2, 0.3)),
        (lambda x, n: x + n, (0, 1, 2, -3)),
        (lambda x, n: x[:, -n:] * 2 if isinstance(n, int) else x[:, n], (2, 3, 4)),
        (lambda x, n: x[None, ..., n] + x[n - 2, None, 1:4] + x[1, -n], (2, 3, 4)),
        (lambda x, n: x * torch.tensor(n) + torch.tensor([[1], [n], [2]]), (0.1, 0.2, 0.3)),
        (lambda x, n: x / torch.as_tensor(n, dtype=torch.float64).sqrt(), (2, 3, 4)),
        (lambda x, n: x.sum() / n, tuple(torch.tensor([5, 6, 7]))),
        (lambda x, n: x * n.item(), tuple(torch.tensor([0.5, 0.6, 0.7]))),
        (lambda x, n: x[:, : n.item()] + 1, tuple(torch.tensor([2, 3, 4]))),
    ],
)
def test_a_changing_number_compiles_at_most_twice(function, values, compiled):
    check(function, [(*rows(6)[0], value) for value in values])
    assert len(compiled) <= 2


def test_a_changing_position_is_written_and_read_with_its_gradient(compiled):
    def step(x, n):
        y = x.clone()
        y[:, n] = x[:, n - 1].sin()
        return y.square()

    (x,) = rows(6)[0]
    net = axloom.parallelize(Net(step), x.requires_grad_(), 1, mesh=ONE)
    for n in 1, 2, 5, 3, 0, -2:
        assert_close(*((y := f(x, n), torch.autograd.grad(y.sum(), x)) for f in (net, step)))
        assert len(compiled) <= 2 or n <= 0
    with pytest.raises(ShardingError, match=r"out of (range|bounds)"):
        net(x, 6)


def test_floats_that_no_symbol_stands_for():
    values = 0.5, 0.25, 0.0, -0.0, math.inf, math.nan, 2
    check(lambda x, n: 1 / (x * n - x * 0 * n), [(*rows(5)[0], value) for value in values])


def test_a_scalar_that_is_written_to_is_not_read_from_before():
    def counted(x, n):
        return x * n.add_(1).item()

    with pytest.raises(ShardingError, match="contents of a tensor"):
        axloom.plan(counted, torch.ones(2), torch.tensor(1.0), mesh=ONE)


@dataclasses.dataclass(slots=True)
class Slotted:
    total: torch.Tensor
    calls: int = 0


def remembering(x, memory):
    memory.seen = torch.cat([memory.seen, x], 1)
    memory.length += x.shape[1]
    memory.latest.append(x.sum())
    memory.table["twice"] = x * 2
    memory.inner.total = memory.inner.total + x.sum()
    memory.inner.calls += 1
    return memory.seen.mean(1), memory


def test_changes_to_an_argument_are_made_on_the_callers_object(compiled):
    def memory():
        return types.SimpleNamespace(
            seen=torch.ones(3, 2),
            length=2,
            latest=collections.deque([torch.ones(())], maxlen=1),
            table={"own": torch.ones(2), "twice": torch.ones(3, 1)},
            inner=Slotted(torch.zeros(())),
        )

    ours, theirs, x = memory(), memory(), torch.randn(3, 1)
    net, own = axloom.parallelize(Net(remembering), x, ours, mesh=ONE), ours.table["own"]
    for step in range(5):
        mean, same = net(x + step, ours)
        assert_close(mean, remembering(x + step, theirs)[0])
        assert same is ours
    assert ours.table["own"] is own
    found = [
        (m.seen, m.length, list(m.latest), m.table, m.inner.total, m.inner.calls)
        for m in (ours, theirs)
    ]
    assert_close(*found)
    assert len(compiled) == 2


def test_a_change_that_cannot_be_repeated_is_refused():
    with pytest.raises(ShardingError, match="cannot be repeated"):
        axloom.plan(lambda x, a: a.fill(1) or x + 1, torch.ones(2), np.zeros(2), mesh=ONE)


@pytest.mark.slow
def test_llama_trains_on_changing_batches_with_two_compilations(compiled):
    reference = llama(1).train()
    model = axloom.parallelize(copy.deepcopy(reference), tokens(), mesh=ONE)
    for batch, length in (4, 4), (4, 9), (4, 4), (4, 13), (3, 5), (2, 2):
        ids = tokens(batch, length)
        mask = torch.arange(length) < length - torch.arange(batch)[:, None] % 2
        given = {"attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        losses = [m(ids, **given, num_items_in_batch=mask.sum()).loss for m in (model, reference)]
        assert_close(*losses)
        sum(losses).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        assert_close(whole(ours.grad), theirs.grad)
    assert len(compiled) == 2


@pytest.mark.slow
def test_llama_generates_with_three_compilations(compiled):
    reference = llama(1)
    model = axloom.parallelize(copy.deepcopy(reference), tokens(), mesh=ONE)
    for batch, length in (3, 5), (3, 7), (2, 9):
        given = {"inputs": tokens(batch, length), "max_new_tokens": 5, "min_new_tokens": 5}
        assert_close(model.generate(**given), reference.generate(**given))
    assert len(compiled) == 3
