"""Features of PyTorch that cut across operators, with gradients where they have any."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from traps import randn


@torch.library.custom_op("axloom_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) ** 3)


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: grad * 3 * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def test_custom_operators_and_functions_keep_their_gradients(compiler):
    def fn(x):
        return cube(x.sin()) * StraightThrough.apply(x)

    compiler.check(fn, randn(5, 3).requires_grad_(), gradients=True, fallbacks=["cube"])


def test_graph_breaks(compiler):
    def fn(x, count):
        y = x.exp()
        count += 1
        if y.sum() > 20:
            count.mul_(2)
            return y * x
        return y - count

    makers = [lambda n=n: (randn(4, 3).add(n).requires_grad_(), torch.ones(())) for n in (2, -2)]
    compiler.check_calls(fn, makers, gradients=True, fullgraph=False)


@pytest.mark.parametrize("inside", [False, True])
def test_training_under_autocast(inside):
    def fn(x, w):
        with torch.autocast(
            "cpu", torch.bfloat16, enabled=inside or torch.is_autocast_enabled("cpu")
        ):
            hidden = F.gelu(F.linear(x, w))
            return hidden, F.cross_entropy(hidden @ w, torch.arange(6))

    results = []
    for version in (fn, torch.compile(fn, backend="axloom", options={"strict": True})):
        x, w = randn(6, 8).requires_grad_(), randn(8, 8, seed=1).div(3).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
            hidden, loss = version(x, w)
        results.append((hidden, loss, torch.autograd.grad(loss, (x, w))))
    assert results[1][0].dtype is torch.bfloat16
    torch.testing.assert_close(*results, rtol=2e-2, atol=1e-2)


def test_inference_tensors_are_updated_in_place(compiler):
    def fn(total, x):
        total[1:] += x[:-1]
        return total.T, F.dropout(x, 0.5, training=False) * 2

    with torch.inference_mode():
        compiler.check(fn, randn(4, 3), randn(4, 3, seed=1))
        assert compiler.compile(fn)(randn(4, 3), randn(4, 3))[1].is_inference()


def test_training_in_channels_last_updates_weights_and_statistics():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6(), nn.MaxPool2d(2)
    eager = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    model = copy.deepcopy(eager)
    x, results = randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last), []
    for version in (eager, torch.compile(model, backend="axloom", options={"strict": True})):
        results.append(version(x))
        results[-1].sin().sum().backward()
    states = ([*m.buffers(), *(p.grad for p in m.parameters())] for m in (eager, model))
    torch.testing.assert_close(*zip(results, states), rtol=1e-4, atol=1e-4, check_stride=True)


def test_one_tensor_given_twice_gets_both_gradients(compiler):
    def arguments():
        x = randn(4, 4).requires_grad_()
        return x, x, x.T

    compiler.check_calls(lambda a, b, c: a.sin() * b @ c, [arguments], gradients=True)


def test_an_input_that_is_updated_in_place_passes_on_its_gradient(compiler):
    def fn(hidden):
        hidden.mul_(3).relu_()
        return hidden.sin()

    gradients = []
    for version in (fn, compiler.compile(fn)):
        x = randn(5, 3).requires_grad_()
        hidden = x + 1
        gradients += torch.autograd.grad((version(hidden) * hidden).sum(), x)
    torch.testing.assert_close(*gradients)


def test_jagged_tensors(compiler):
    layer = nn.Linear(4, 6)
    compiled = compiler.compile(lambda x: F.gelu(layer(x)))
    for lengths in ((3, 5), (2, 7)):
        x = torch.nested.nested_tensor([randn(n, 4) for n in lengths], layout=torch.jagged)
        results = [y.values() for y in (compiled(x), F.gelu(layer(x)))]
        gradients = (torch.autograd.grad(y.sum(), layer.weight) for y in results)
        torch.testing.assert_close(*zip(results, gradients))
