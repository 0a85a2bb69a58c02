"""The backward pass sees the values that the forward pass saw, wherever eager's would."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from traps import randn
from whole_programs import compiled


def budget(fraction):
    return torch._functorch.config.patch(activation_memory_budget=fraction)


LOSSES = {
    "difference": lambda x, w: ((w - x) ** 2).mean(),
    "scaled": lambda x, w: (x / 255 * w).sum(),
    "clone": lambda x, w: (x.clone() * w).sum(),
    "part": lambda x, w: ((x[2:, :] + 1) * w).sin().sum(),
    "mask": lambda x, w: torch.where(x > 2, w, w * 3).sum(),
    "converted": lambda x, w: (x.double() @ w.double()).sum(),
}


@pytest.mark.parametrize("fraction", [1, 0])
@pytest.mark.parametrize("name", LOSSES)
def test_a_reused_numpy_buffer_leaves_gradients_as_in_eager(name, fraction):
    def gradient(loss_of):
        w, buffer, total = torch.zeros(8, requires_grad=True), np.zeros((16, 8), np.float32), 0
        for batch in (1, 5):
            buffer[:] = batch
            total = total + loss_of(torch.from_numpy(buffer), w)
        total.backward()
        return w.grad

    with budget(fraction):
        torch.testing.assert_close(gradient(compiled(LOSSES[name])), gradient(LOSSES[name]))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("is_counted", [False, True])
def test_arguments_parameters_and_results_that_eager_does_not_save_may_be_written(
    is_counted, dynamic
):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(randn(8))

        def forward(self, x, w):
            y = (x + self.shift).sin() @ w
            return y, (y * 2).cos()

    def gradients(wrap):
        model, x, w = Shifted(), randn(16, 8, seed=1), randn(8, 8, seed=2).requires_grad_()
        y, z = wrap(model)(x, w)
        with torch.no_grad():
            for tensor in (x, y, model.shift):
                (tensor if is_counted else tensor.data).fill_(7)
        z.sum().backward()
        return model.shift.grad, w.grad

    ours = gradients(lambda model: compiled(model, dynamic=dynamic))
    torch.testing.assert_close(ours, gradients(lambda model: model), rtol=1e-4, atol=1e-4)


def test_a_write_spoils_no_gradient_that_it_leaves_right_in_eager():
    def loss(batch, w, v):
        return (batch[:, :4] * v).sum() + ((w - batch[:, 4:]) ** 2).mean()

    def gradients(loss_of):
        batch, weights = randn(16, 8), [torch.zeros(4, requires_grad=True) for _ in range(2)]
        total = loss_of(batch, *weights)
        batch.numpy()[:, 4:] = 9
        return torch.autograd.grad(total, weights)

    torch.testing.assert_close(gradients(compiled(loss)), gradients(loss))


@pytest.mark.parametrize("fraction", [1, 0])
def test_hooks_that_are_graphs_are_compiled(fraction):
    def loss(x, w):  # The backward pass gets a copy, a draw, or an image with its channels last.
        y = F.conv2d(F.conv2d(x, w).tanh(), w)
        return y * torch.bernoulli(torch.ones_like(y)), y.exp().view(-1)

    def gradient(fn):
        with budget(fraction), torch.autograd.graph.saved_tensors_hooks(copy, copy):
            return torch.autograd.grad(sum(each.sum() for each in fn(x, w)), w)

    copy = torch.fx.symbolic_trace(lambda t: t.clone())
    x, w = randn(2, 16, 3, 4), (randn(16, 16, 1, 1) / 4).requires_grad_()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "this code runs in eager")
        torch.testing.assert_close(gradient(compiled(loss)), gradient(loss), rtol=1e-4, atol=1e-4)


def test_the_parameters_of_a_layer_are_not_copied():
    model, saved = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(model)(randn(16, 8))
    small = {t.data_ptr() for t in saved if t.numel() in (8, 64)}
    assert small and small <= {each.data_ptr() for each in model.parameters()}


def test_what_eager_saves_is_not_copied():
    def layers(x, w):
        return checkpoint(lambda x: (x + 1).sin() @ w, x, use_reentrant=False).exp()

    x, w, saved = randn(16, 8), randn(8, 8).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = compiled(layers)(x, w)
    assert {t.data_ptr() for t in saved} == {x.data_ptr(), y.data_ptr()}


def test_what_a_custom_function_saves_is_not_copied():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, gradient):
            x, w = ctx.saved_tensors
            return gradient * w, gradient * x

    args, saved = [randn(16, 8).requires_grad_() for _ in range(2)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(lambda x, w: Product.apply(x, w), fullgraph=True)(*args)
    assert {t.data_ptr() for t in saved} == {each.data_ptr() for each in args}


def test_an_argument_updated_by_the_call_is_saved_as_it_was_read():
    def scale(x, b):
        b.mul_(3)
        return x * (b + 1)

    x, b = randn(9).requires_grad_(), torch.ones(9)
    y = compiled(scale, options={"strict": True})(x, b)
    b.zero_()
    y.sum().backward()
    assert x.grad.tolist() == [4] * 9


@torch.library.custom_op("saved_values::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)

DRAWS = {
    "dropout": lambda x: F.dropout(x * 3, 0.5) * torch.rand_like(x),
    "checkpoint": lambda x: checkpoint(F.dropout, x * 3, use_reentrant=False),
    "poisson": lambda x: x * torch.poisson(x.detach() * 4),
    "custom": lambda x: x * noise(x.detach()),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fraction", [0, 0.3])
@pytest.mark.parametrize("name", DRAWS)
def test_a_memory_budget_does_not_draw_again(name, fraction, dynamic):
    """Each function is linear in `x`, so at ones its gradient is its result."""
    x = torch.ones(64, 48, requires_grad=True)
    with budget(fraction):
        y = compiled(DRAWS[name], dynamic=dynamic)(x)
        y.sum().backward()
    torch.testing.assert_close(x.grad, y.detach())


def test_a_memory_budget_does_not_run_a_branch_that_draws_again():
    def branch(x):
        sides = (lambda t: (torch.rand_like(t), t + 1)), (lambda t: (t * 2, t + 2))
        drawn, _ = torch.cond(x.sum() > 0, *sides, (x.detach(),))
        return x * drawn

    x = torch.ones(8, 6, requires_grad=True)
    with budget(0):
        y = compiled(branch, fullgraph=True)(x)
        y.sum().backward()
    torch.testing.assert_close(x.grad, y.detach())


@pytest.mark.slow
@pytest.mark.parametrize("fraction", [0.5, 0.2, 0.05])
def test_a_network_under_a_memory_budget_has_the_gradients_of_the_masks_it_drew(fraction):
    weights = [torch.eye(64, requires_grad=True) for _ in range(4)]

    def network(x):
        for weight in weights:
            x = F.dropout(x @ weight, 0.25)
        return x

    x = torch.ones(128, 64, requires_grad=True)
    with budget(fraction):
        y = compiled(network)(x)
        y.sum().backward()
    torch.testing.assert_close(x.grad, y.detach())


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_eager_checkpoint_around_compiled_dropout_replays_its_mask(reentrant):
    layer = compiled(lambda x, w: F.dropout(x @ w, 0.5))
    x = torch.ones(32, 16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = checkpoint(layer, x, torch.eye(16), use_reentrant=reentrant)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y.detach().float())
