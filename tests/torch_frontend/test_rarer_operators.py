"""What `op_db`'s samples leave out: special values, bad indices and sizes that change."""

import collections
import math

import pytest
import torch
import torch.nn.functional as F
from traps import randint, randn
from whole_programs import check, leaf

from axloom.frontend.torch.aten.randomness import PERMUTATION, ROUNDS


def bags(mode):
    def fn(x):
        table = x.flatten(0, 2)
        rows = torch.arange(x.size(2) + 4) * 5 % 7
        return F.embedding_bag(rows, table, torch.tensor([0, 2, 2, 5]), mode=mode, padding_idx=3)

    return fn


def sampled(mode, padding):
    return lambda x: F.grid_sample(x, x[..., :2].sin() * 1.7, mode, padding, align_corners=False)


ON_IMAGES = {
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "avg_pool3d": lambda x: F.avg_pool3d(x, 2, ceil_mode=True),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    "max_pool3d": lambda x: F.max_pool3d(x, 2, 1),
    "unfold": lambda x: F.unfold(x, (2, 3), dilation=(2, 1), padding=1, stride=2),
    "reflect": lambda x: F.pad(x, (2, 1, -1, 3), "reflect"),
    "replicate": lambda x: F.pad(x, (2, 1, -1, 3), "replicate"),
    "bilinear_samples": sampled("bilinear", "reflection"),
    "bicubic_samples": sampled("bicubic", "zeros"),
    "cdist": lambda x: torch.cdist(x[0], x[1, :1], 3),
    "pdist": lambda x: F.pdist(x[0, 0]),
    "masked_scatter": lambda x: x.masked_scatter(x[0] > 0, x * 2),
    "mean_of_bags": bags("mean"),
    "max_of_bags": bags("max"),
    "scatter_mean": lambda x: x.scatter_reduce(2, (x > 0).long(), x * 2, "mean"),
    "strided": lambda x: (x * 2)[1:].as_strided((2, 3), (x.size(3), 2), 5),
}


@pytest.mark.parametrize("name", ON_IMAGES)
@pytest.mark.slow_when(compiler=["interpreter"])
def test_gradients_with_symbolic_sizes(compiler, name):
    makers = [lambda s=s: (randn(*s).requires_grad_(),) for s in ((2, 3, 5, 7), (4, 2, 9, 11))]
    compiler.check_calls(ON_IMAGES[name], makers, gradients=True, dynamic=True)


def with_special_values(*shape):
    x = randn(*shape)
    x.view(-1)[[1, 8, 17]] = torch.tensor([math.nan, math.inf, -math.inf])
    return x


@pytest.mark.parametrize("order", [0, 0.5, 1, 2, 3, math.inf])
def test_distances_between_special_values(compiler, order):
    x = with_special_values(7, 4)
    compiler.check(lambda x: (torch.cdist(x, x[2:], order), F.pdist(x, order)), x)


def test_distances_to_an_empty_batch_have_no_gradient(compiler):
    a, b = randn(1, 5, 3).requires_grad_(), randn(0, 4, 3).requires_grad_()
    compiler.check(lambda a, b: torch.cdist(a, b, 1), a, b, gradients=True)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_sampling_at_special_coordinates(compiler, mode, padding):
    x, grid = randn(1, 2, 4, 5), with_special_values(1, 3, 4, 2)
    grid[0, 2, 2:] = torch.tensor([[-1.0, 1.0], [1e30, 0.0]])
    compiler.check(lambda x, g: F.grid_sample(x, g, mode, padding, align_corners=True), x, grid)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [-1, 2])
@pytest.mark.parametrize("closing", [False, True])
def test_every_result_of_embedding_bag(compiler, mode, padding, closing):
    def fn(*args):
        number = ["sum", "mean", "max"].index(mode)
        return torch.ops.aten._embedding_bag(*args, False, number, False, None, closing, padding)

    rows, offsets = torch.tensor([0, 3, 2, 3, 0, 4, 2, 2]), torch.tensor([0, 3, 3, 6, 8])
    compiler.check(fn, with_special_values(5, 4), rows, offsets)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integer_powers_wrap_around(compiler, dtype):
    bases = torch.tensor([-3, -1, 0, 1, 2, 7]).to(dtype)
    exponents = torch.tensor([-3, -2, 0, 1, 5, 64, 127, 2**40 + 1]).to(dtype)
    compiler.check(lambda a, b: (a**b, 3**b), bases[:, None], exponents)


def put(x, mask, values):
    return x.index_put((mask,), values)


def test_writes_under_a_mask(compiler):
    mask = torch.tensor([[True, False, True], [False, False, True]])
    for shape in ((3, 4), (3, 1), (4,), (1, 1)):
        compiler.check(put, randn(2, 3, 4), mask, randn(*shape, seed=1), dynamic=False)


MASK = torch.tensor([True, False, True])
BAD_CALLS = {
    "too_many_values": (put, randn(3), MASK, randn(3)),
    "no_values": (put, randn(3), MASK, randn(0)),
    "short_source": (torch.masked_scatter, randn(3), MASK, randn(1)),
    "empty_source": (torch.masked_scatter, randn(3), MASK, randn(0)),
    "late_first_bag": (F.embedding_bag, randint(0, 3, 4), randn(3, 2), torch.tensor([1, 2])),
    "bag_past_the_end": (F.embedding_bag, randint(0, 3, 4), randn(3, 2), torch.tensor([0, 5])),
    "bags_out_of_order": (F.embedding_bag, randint(0, 3, 4), randn(3, 2), torch.tensor([0, 3, 1])),
    "row_past_the_end": (F.embedding_bag, torch.tensor([0, 3]), randn(3, 2), torch.tensor([0])),
    "past_a_scalar": (lambda x, i: x.gather(0, i), torch.tensor(2.0), torch.tensor(1)),
    "past_one_element": (torch.take, randn(1), torch.tensor([1])),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_data_raises_as_in_eager(compiler, name):
    fn, *args = BAD_CALLS[name]
    with pytest.raises((RuntimeError, IndexError)):
        fn(*args)
    with pytest.raises(IndexError):
        compiler.compile(lambda *args: fn(*args))(*args)


@pytest.mark.parametrize("offset", [None, 1])
def test_a_window_follows_its_argument_through_the_storage(compiler, offset):
    def fn(x):
        window = x[1:].as_strided((2, 3), (4, 2), offset)
        return window, window * 2

    compiler.check_calls(fn, [lambda k=k: (randn(20)[k : k + 4],) for k in (0, 5)])


def test_uninitialised_elements_may_overlap(compiler):
    result = compiler.compile(lambda: torch.empty_strided((5, 5), (2, 1)))()
    assert (result.stride(), result.untyped_storage().nbytes()) == ((2, 1), 13 * 4)


def test_a_returned_fallback_keeps_eagers_strides(compiler):
    image = randn(1, 2, 4, 6).contiguous(memory_format=torch.channels_last)
    pooled = F.max_pool2d(image, 2, return_indices=True)
    compiler.check(lambda x, i: F.max_unpool2d(x, i, 2), *pooled, fallbacks=["max_unpool2d"])


def test_a_backward_graph_with_effects(compiler):
    x = randn(3, 3).requires_grad_()
    compiled = compiler.compile(lambda x: torch.linalg.eigvals(x).real.sum(), strict=False)
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x)[0], torch.eye(3))


def test_a_confident_margin_has_an_accurate_gradient(compiler):
    x = torch.tensor([12.0, 15.0], requires_grad=True)
    compiler.compile(lambda x: F.soft_margin_loss(x, torch.ones(2), reduction="sum"))(x).backward()
    torch.testing.assert_close(x.grad, -(-x.detach()).sigmoid(), rtol=1e-6, atol=0)


def test_randperm_permutes(compiler):
    compiled = compiler.compile(lambda x: torch.randperm(x.size(0)), dynamic=True)
    for length in (0, 1, 2, 37, 1000):
        assert compiled(torch.empty(length)).sort().values.tolist() == list(range(length))


def test_every_permutation_is_as_likely():
    compiled = torch.compile(lambda: torch.randperm(4), backend="axloom", options={"strict": True})
    counts = collections.Counter(tuple(compiled().tolist()) for _ in range(4800))
    chi_squared = sum((count - 200) ** 2 / 200 for count in counts.values())
    assert len(counts) == 24 and chi_squared < 60


def test_a_permutation_is_the_same_in_eager(compiler):
    keys = randint(0, 100, ROUNDS).int(), randint(-(2**31), 2**31, ROUNDS).int()
    compiler.check(lambda pivots, salts: PERMUTATION(pivots, salts, 100), *keys)


@pytest.mark.parametrize("dynamic", [False, True])
def test_index_fill_keeps_the_order_of_its_operands_axes(compiler, dynamic):
    def fill(x, index, value):
        turned = x.permute(2, 0, 1)
        return turned.index_fill(1, index, 2) * 2, turned[::2].index_fill(1, index, value)

    x, index = torch.randn(4, 5, 6, requires_grad=True), torch.tensor([0, 3])
    compiler.check(fill, x.detach(), index, torch.tensor(7.0), dynamic=dynamic)
    compiler.check(fill, x, index, torch.tensor(7.0), dynamic=dynamic, gradients=True)


def test_adaptive_pool_to_nothing():
    """Adaptive pooling to size zero gives an empty tensor."""
    check(lambda x: F.adaptive_avg_pool2d(x, (0, 2)) + 1, (torch.randn(2, 3, 5, 5),))


def test_fold_without_batch():
    """fold of an unbatched input, with gradients."""
    check(lambda x: F.fold(x, (6, 6), 2, stride=2), (leaf(8, 9),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_eye_with_more_rows_than_a_byte_counts(compiler, dtype):
    compiler.check(lambda x: torch.eye(300, 7, dtype=dtype) * x, torch.randn(7))


def test_a_gradient_that_is_all_zeros_needs_no_fallback(compiler):
    compiler.check(lambda x: x.sgn() * x, torch.randn(5, requires_grad=True), gradients=True)


@pytest.mark.parametrize("axis", [0, 2])
def test_the_gradients_of_weight_norm(compiler, axis):
    direction = torch.randn(5, 3, 4, requires_grad=True)
    length = torch.norm_except_dim(torch.randn(5, 3, 4), 2, axis).requires_grad_()
    compiler.check(lambda v, g: torch._weight_norm(v, g, axis), direction, length, gradients=True)


@pytest.mark.parametrize("shape", [(5,), (6, 5), (2, 5, 3, 4)])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.slow_when(compiler=["interpreter"])
def test_the_gradient_of_a_likelihood_with_weights_and_ignored_targets(compiler, shape, reduction):
    def f(x, target, weight):
        return torch.nn.functional.nll_loss(x, target, weight, ignore_index=1, reduction=reduction)

    target = torch.randint(5, shape[:1] + shape[2:]) if shape[1:] else torch.tensor(3)
    compiler.check(f, torch.randn(shape, requires_grad=True), target, torch.rand(5), gradients=True)


@pytest.mark.parametrize("label", [-1, 5])
def test_the_gradient_of_a_likelihood_checks_its_targets(compiler, label):
    def f(one, x, target):
        return torch.ops.aten.nll_loss_backward(one, x, target, None, 1, -100, one)

    with pytest.raises((IndexError, RuntimeError), match="out of"):
        compiler.compile(f)(torch.tensor(1.0), torch.randn(2, 5), torch.tensor([0, label]))


def test_a_gradient_of_zeros_can_be_added_to():
    x = torch.randn(5, requires_grad=True)
    torch.compile(torch.sgn, backend="axloom")(x).sum().backward()
    (2 * x).sum().backward()
    assert x.grad.tolist() == [2] * 5


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_cumprod_around_zeros(compiler, dynamic):
    x = torch.randn(6, 7)
    x[1, 0] = x[2, 3] = x[3, 2] = x[3, 3] = x[4, 1] = x[4, 5] = x[5, 6] = 0
    run = lambda x: (x.cumprod(0), x.cumprod(-1), x[:1].cumprod(0))  # noqa: E731
    compiler.check(run, x.requires_grad_(), gradients=True, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_windows_along_one_axis(compiler, dynamic):
    def windows(x):
        return x.unfold(0, 3, 2), x.unfold(-1, 2, 5), x.unfold(1, 4, 1), x[0, 0].unfold(0, 1, 1)

    x = torch.randn(10, 13, requires_grad=True)
    compiler.check(lambda x: [2 * each for each in windows(x)], x, gradients=True, dynamic=dynamic)


def test_a_dilated_window_may_lie_wholly_in_the_padding(compiler):
    def pool(x):
        return F.max_pool2d(x, 2, 1, padding=1, dilation=(3, 2), return_indices=True)

    compiler.check(pool, torch.randn(2, 3, 2, 5))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_large_and_uneven_windows_are_pooled_an_axis_at_a_time(compiler, layout):
    def pools(x):
        maxima = F.max_pool2d(x, 11, 2, 4, ceil_mode=True, return_indices=True)
        means = F.avg_pool2d(x, (10, 12), 3, 2, count_include_pad=False)
        return maxima, means, F.adaptive_max_pool2d(x, (5, 3), True), F.adaptive_avg_pool2d(x, 4)

    x = torch.randn(2, 9, 23, 18).contiguous(memory_format=layout)
    x[0, 1, 4, 5] = torch.nan
    compiler.check(pools, x)
