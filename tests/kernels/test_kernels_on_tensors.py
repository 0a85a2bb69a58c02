"""Loop kernels on PyTorch's tensors, in eager mode and under `torch.compile`."""

import math

import numpy as np
import pytest
import torch
from example_kernels import blur, convolve, matmul, moments, plain_blur, scale, softmax, take
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close

import axloom
from axloom.errors import FallbackWarning, KernelError, OutOfBoundsError

pytestmark = pytest.mark.usefixtures("fresh_torch")
OFFSET = 1.0


def counted(function, **settings):
    counter = CompileCounterWithBackend("axloom")
    return torch.compile(function, backend=counter, fullgraph=True, **settings), counter


def test_eager_calls_take_any_shape_strides_and_numbers():
    for shape in [(5, 6), (7, 6), (4, 9), (2, 3)]:
        x = torch.randn(shape[::-1]).T
        assert_close(blur(x), plain_blur(x))
        assert_close(scale(x, factor=shape[0] / 2), x * shape[0] / 2)
    assert_close(moments(x), (x.sum(1), (x * x).sum(1)))
    assert [t.name for t in matmul._cluster_for(x, x.T).arguments] == ["a", "b", "c"]
    with pytest.raises(IndexError):
        take(x[0], torch.tensor([0, 3]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_floats_accumulate_in_float32(dtype):
    a, b = torch.rand(3, 2000).to(dtype), torch.rand(2000, 2).to(dtype)
    assert_close(matmul(a, b), (a.double() @ b.double()).to(dtype))
    recast = axloom.kernel(lambda x: axloom.compute(2, lambda i: np.float64(i).astype(x.dtype)))
    assert_close(recast(a), torch.arange(2, dtype=dtype))


def test_bfloat16_keeps_its_range_and_promotes_with_float16():
    x = torch.ones(3, dtype=torch.bfloat16)
    assert_close(scale(x, 1e30), x * 1e30)
    add = axloom.kernel(lambda a, b: axloom.compute(3, lambda i: a[i] + b[i]))
    assert_close(add(x, x.half()), x + x.half())


def test_a_kernel_fuses_with_its_neighbours_in_a_model():
    def model(x):
        return softmax(x.tanh()) + 1

    x = torch.randn(64, 32)
    compiled = torch.compile(model, backend="axloom", fullgraph=True, options={"strict": True})
    assert_close(compiled(x), x.tanh().softmax(1) + 1)
    report = axloom.explain(model, x)
    assert (len(report.kernels), report.fallbacks) == (1, [])
    assert "example_kernels.py" in str(report)


def test_one_compilation_serves_every_size():
    own = blur._with_steps(())
    compiled, counter = counted(lambda x: scale(own(x.exp())), dynamic=True)
    for shape in [(6, 7), (9, 5), (12, 30)]:
        x = torch.randn(shape)
        assert_close(compiled(x), plain_blur(x.exp()) * 2)
    assert counter.frame_count == 1


def test_a_scheduled_kernel_is_one_kernel_with_no_copy():
    report = axloom.explain(blur._with_steps(()), torch.randn(8, 9), strict=True)
    assert (len(report.kernels), report.fallbacks) == (1, [])


def test_sizes_that_go_out_of_bounds_later_are_refused():
    compiled = torch.compile(lambda a, b: matmul(a, b), backend="axloom", dynamic=True)
    a, b = torch.randn(4, 5), torch.randn(6, 7)
    assert_close(compiled(a, b), a @ b[:5])
    with pytest.raises(OutOfBoundsError, match="`b` is read out of bounds"):
        compiled(torch.randn(4, 9), b)


def test_arithmetic_on_dynamic_numbers():
    @axloom.kernel
    def mix(x, shift, alpha):
        m, n = x.shape
        weight = (1 - alpha) / math.sqrt(n) if alpha > 0 else np.float32(2) * alpha
        return axloom.compute((m // 2, n), lambda i, j: x[(i + shift) % m, j] * weight / m)

    compiled, counter = counted(lambda x, shift, alpha: mix(x, shift, alpha), dynamic=True)
    frames = []
    for m, shift, alpha in [
        (6, 3, 0.25),
        (9, 2, 0.5),
        (11, 7, 0.125),
        (8, -3, -0.5),
        (8, -3, -1.0),
    ]:
        x, weight = torch.randn(m, 4), (1 - alpha) / 2 if alpha > 0 else 2 * alpha
        assert_close(compiled(x, shift, alpha), x.roll(-shift, 0)[: m // 2] * weight / m)
        frames.append(counter.frame_count)
    assert frames[0] == frames[2]


def test_captured_values_never_go_stale(monkeypatch):
    table = np.array([1, 2], np.float32)
    shifted = axloom.kernel(lambda x: axloom.compute(2, lambda i: x[i] * table[i] + OFFSET))
    compiled, counter = counted(lambda x: shifted(x) + 1)
    x = torch.ones(2)
    for change in (
        lambda: 0,
        lambda: monkeypatch.setitem(globals(), "OFFSET", 5.0),
        table.sort,
        lambda: table.fill(3),
    ):
        change()
        assert_close(compiled(x), torch.tensor(table) + OFFSET + 1)
        assert_close(shifted(x), torch.tensor(table) + OFFSET)
    assert counter.frame_count == 3


@pytest.mark.parametrize("place", ["global", "cell", "item", "array", "new attribute"])
def test_a_value_that_the_compiled_code_assigns_is_seen(place, monkeypatch):
    monkeypatch.setitem(globals(), "OFFSET", 0.0)
    cell, items, array, holder = 0.0, [0.0], np.zeros(2), type("Holder", (), {})()

    @axloom.kernel
    def shifted(x):
        offset = OFFSET + cell + items[0] + getattr(holder, "offset", 0)
        return axloom.compute(2, lambda i: x[i] + offset + array[i])

    def model(x):
        global OFFSET
        nonlocal cell
        if place == "global":
            OFFSET = 2.0
        elif place == "cell":
            cell = 2.0
        elif place == "item":
            items[0] = 2.0
        elif place == "array":
            array[:] = 2.0
        else:
            holder.offset = 2.0
        return shifted(x)

    assert torch.compile(model, backend="axloom")(torch.zeros(2)).tolist() == [2, 2]


def test_an_input_that_shares_a_captured_arrays_memory_is_noticed():
    table = np.ones(2, np.float32)
    scaled = axloom.kernel(lambda x, shape: axloom.compute(shape, lambda i: x[i] * table[i]))
    compiled = torch.compile(lambda x: scaled(x.mul_(2), x.shape), backend="aot_eager")
    assert compiled(torch.ones(2)).tolist() == [2, 2]
    assert compiled(torch.from_numpy(table)).tolist() == [4, 4]


def test_other_back_ends_run_it_as_an_operator():
    x, w = torch.randn(9), torch.randn(3)
    compiled = torch.compile(convolve, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x, w), torch.conv1d(x[None], w[None, None], padding=1)[0])


def test_arrays_under_compile_and_tensors_under_jit():
    x = torch.ones(3)
    compiled = torch.compile(lambda a, b: torch.from_numpy(scale(a)) + b, backend="axloom")
    assert_close(compiled(x.numpy(), x), x * 3)
    with pytest.warns(FallbackWarning, match="gives a kernel the tensor"):
        assert_close(axloom.jit(lambda x: scale(x))(x), x * 2)


def test_what_a_kernel_cannot_take_is_refused():
    weights = torch.ones(3)
    with pytest.raises(KernelError, match="closure variable weights"):
        axloom.kernel(lambda x: axloom.compute(3, lambda i: x[i] * weights[i]))(weights.clone())
    with pytest.raises(KernelError, match="complex64"):
        scale(torch.ones(3, dtype=torch.complex64))
    with pytest.raises(KernelError, match="on the CPU"):
        scale(torch.ones(3, device="meta"))
    with pytest.raises(KernelError, match="forward-mode"), forward_ad.dual_level():
        scale(torch._make_dual(weights, weights.clone(), 0))
