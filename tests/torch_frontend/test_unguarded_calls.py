"""Programs that go wrong if PyTorch's tracing is taken at its word."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

from axloom.frontend.torch.dynamo.eager import _overlaps


def scale_then_update(x, b):
    y = x * (b * 2)
    b.mul_(3)
    return y


def copy_then_update(x, b):
    y = x * b.clone()
    b.add_(1)
    return y


def slice_then_update(x, b):
    y = x[::2] * (b[::2] + 1)
    b.zero_()
    return y


def update_then_scale(x, b):
    return x * b.add_(1)


@pytest.mark.parametrize(
    "fn", [scale_then_update, copy_then_update, slice_then_update, update_then_scale]
)
def test_gradients_see_a_buffer_as_it_was_when_it_was_read(compiler, fn):
    results = []
    for function in (fn, compiler.compile(fn)):
        x, b = torch.ones(6, requires_grad=True), torch.arange(6.0)
        function(x, b).sum().backward()
        results.append((x.grad, b))
    torch.testing.assert_close(*results)


def test_forward_mode_tangents_survive(compiler):
    compiled, x = compiler.compile(lambda x: x.sin()), torch.randn(5)
    compiled(x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, torch.ones(5)))).tangent
    torch.testing.assert_close(tangent, x.cos())


def test_gradients_may_have_tangents(compiler):
    x = torch.randn(5, requires_grad=True)
    y = compiler.compile(lambda x: x.sin())(x)
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(y, x, forward_ad.make_dual(x.detach(), torch.ones(5)))
        torch.testing.assert_close(forward_ad.unpack_dual(gradient).tangent, x.cos())


def test_gradients_may_come_in_a_batch(compiler):
    compiled, x = compiler.compile(lambda x: x.sin()), torch.randn(5)
    jacobian = torch.autograd.functional.jacobian(compiled, x, vectorize=True)
    torch.testing.assert_close(jacobian, x.cos().diag())


def test_fake_tensors_have_no_memory_to_read():
    compiled = torch.compile(lambda x: x.sin(), backend="axloom")
    with FakeTensorMode():
        x = torch.empty(5)
        assert compiled(x).shape == (5,)
    assert compiled(x).shape == (5,)


def test_a_tracer_sees_the_backward_pass():
    x = torch.randn(5, requires_grad=True)
    y = torch.compile(lambda x: x.sin(), backend="axloom")(x)
    torch.autograd.grad(y, x, torch.ones(5), retain_graph=True)
    traced = make_fx(lambda g: torch.autograd.grad(y, x, g)[0])(torch.ones(5))
    torch.testing.assert_close(traced(x.detach()), x * x.cos())


def test_an_update_of_a_list_goes_in_order(compiler):
    def fn(a, b):
        torch._foreach_add_([a, b], [b, a], alpha=2)
        torch._foreach_mul_([a, a, b], [2, 3, 4])
        torch._foreach_mul_([b[:2], b[1:]], 2)

    compiler.check(fn, torch.randn(3), torch.randn(3))


@pytest.mark.parametrize("first", [(0, 0), (0, 1)], ids=["overlapping", "apart"])
def test_views_of_one_tensor_may_lie_elsewhere_on_a_later_call(first):
    def fn(a, b):
        a.add_(1)
        return b * 2

    compiled = torch.compile(fn, backend="axloom")
    for layers in (first, (2, 3), (3, 1)):
        results = []
        for version in (fn, compiled):
            cache = torch.arange(96.0).view(4, 2, 4, 3)
            results.append((version(*(cache[layer, :, :2] for layer in layers)), cache))
        torch.testing.assert_close(*results)


def test_inputs_that_first_alias_on_a_later_call(compiler):
    def fn(a, b):
        a.add_(1)
        return b * 2

    compiled, shared = compiler.compile(fn), torch.zeros(9)
    compiled(torch.zeros(9), torch.zeros(9))
    assert compiled(shared, shared.view(9)).tolist() == [2] * 9


class Marked(torch.nn.Parameter):
    pass


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: Marked(x, requires_grad=False),
        lambda x: TwoTensor(x.detach(), torch.ones(100).as_strided([99], [1], x.storage_offset())),
    ],
    ids=["storages of their own", "a subclass", "a wrapper"],
)
def test_overlap_is_seen_whatever_holds_the_memory(wrap):
    compiled = torch.compile(lambda a, b: a.copy_(b * 2), backend="axloom")
    compiled(wrap(torch.ones(99)), wrap(torch.ones(99)))
    shared = torch.ones(100)
    compiled(wrap(shared[1:]), wrap(shared[:-1]))
    assert shared.tolist() == [1] + [2] * 99


def test_writing_to_a_result_whose_view_is_saved_is_noticed(compiler):
    def fn(x, w):
        hidden = x @ w
        return hidden, hidden.T @ w

    hidden, y = compiler.compile(fn)(torch.randn(5, 5), torch.randn(5, 5, requires_grad=True))
    hidden.relu_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_writing_to_a_result_that_is_a_view_leaves_gradients_right(compiler):
    def fn(x, w, b):
        hidden = F.linear(x, w, b)
        return hidden, (hidden * 2).sin()

    gradients, x, w = [], torch.randn(2, 3, 5), torch.randn(4, 5, requires_grad=True)
    for function in (fn, compiler.compile(fn)):
        hidden, y = function(x, w, torch.ones(4))
        gradients += torch.autograd.grad((hidden.relu_() + y).sum(), w)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_only_overlap_with_a_written_input_counts():
    flat = torch.zeros(12)
    assert not _overlaps([flat[:6], flat[6:], 3], written=[0])
    assert not _overlaps([flat[:4], flat[4:], flat[6:]], written=[0])
    assert _overlaps([flat[:7], flat[6:]], written=[0])
    assert _overlaps([flat[:7], flat[6:]], written=[1])


@pytest.mark.parametrize("scale", [1e20, 1e-25])
def test_std_of_values_whose_squares_leave_float32(compiler, scale):
    x = torch.randn(12, 10) * scale
    torch.testing.assert_close(compiler.compile(lambda x: x.std(0))(x), x.std(0), rtol=1e-5, atol=0)


def test_a_convolution_without_dilation_is_refused(compiler):
    compiled = compiler.compile(lambda x, w: F.conv2d(x, w, dilation=0), strict=False)
    with pytest.raises(RuntimeError, match="dilation"):
        compiled(torch.ones(1, 2, 5, 5), torch.ones(2, 2, 3, 3))


def test_a_varying_bound_that_overflows_is_refused(compiler):
    compiled = compiler.compile(lambda x, bound: x.clamp(max=bound), strict=False)
    x = torch.arange(9, dtype=torch.int8)
    assert [compiled(x, bound).max().item() for bound in (3, 4)] == [3, 4]
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(x, 220)


def test_index_fill_of_an_empty_tensor_is_compiled():
    x, fill = torch.ones(3, 0, 5).permute(2, 0, 1), lambda x, at: x.index_fill(1, at, 2)
    compiled = torch.compile(fill, backend="axloom", options={"strict": True})
    assert compiled(x, torch.tensor([1])).shape == (5, 3, 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_power_of_a_number_is_row_major_as_in_eager(dynamic):
    x = torch.arange(12.0).reshape(4, 3).T
    compiled = torch.compile(lambda x: 2**x, backend="axloom", dynamic=dynamic)
    torch.testing.assert_close(compiled(x), 2**x, check_stride=True)
