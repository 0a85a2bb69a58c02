import pytest
import torch
import torch.nn.functional as F
from traps import randint, randn

VIEWS = {
    "reshape": lambda x: (x.view(8, 15), x.view(4, 1, 2, 3, 5), x.mT.reshape(2, -1, 3)),
    "permute": lambda x: (x.permute(2, 0, 1), x.movedim(0, -1), x[0].t(), x[:, :1].squeeze()),
    "slice": lambda x: (x[1:, -4:-1, ::2], x[-1, :, 3], x[:, 9:], x[-9:2], x.narrow(1, 2, 3)),
    "split": lambda x: (*x.split([1, 0, 5], 1), *x.chunk(2, -1), *x.unbind(0)),
    "windows": lambda x: (x.unfold(1, 3, 2), x.diagonal(1, 2, 0), x.diagonal(-2, 1, 2)),
    "strided": lambda x: ((x + 1).as_strided((3, 4), (7, 2)), x[:, :1].expand(2, 4, 3, 5)),
    "copies": lambda x: (x.flip(0, 2), x.repeat(2, 1, 2, 1), x.roll(2, 1), x.tril(1), x.triu(-1)),
    "cat": lambda x: (torch.cat([x, x[:, :0], x[:, :2].int(), x, x], 1), torch.stack([x, x], 2)),
    "pad": lambda x: [
        F.pad(x, (2, 1, 0, 3), mode) for mode in ("constant", "reflect", "replicate")
    ],
    "scatter": lambda x: (x.slice_scatter(x[:, :2], 1, 1, 6, 3), x.select_scatter(x[0], 0, -1)),
    "diagonal": lambda x: [x.diagonal_scatter(x[:, 0, :4], k, 1, 2) for k in (1, -2)],
    "resize": lambda x: [
        F.interpolate(x[None], (9, 7), mode=mode) for mode in ("nearest", "bilinear")
    ],
}


@pytest.mark.parametrize("name", VIEWS)
def test_rearranging(compiler, name):
    def fn(x):
        parts = VIEWS[name](x)
        return parts, [part * 2 for part in parts]

    compiler.check(fn, randn(4, 6, 5))


INDEXING = {
    "adjacent": lambda x, i: (x[i], x[:, i], x[:, i, i[0]], x[i.int()]),
    "apart": lambda x, i: x[i, :, i[:, :1]],
    "select": lambda x, i: (x.index_select(1, i[0]), F.embedding(i, x[0]), x.take(i * -7)),
    "gather": lambda x, i: (x[0].gather(1, i), x[0].gather(0, i)),
    "put": lambda x, i: (
        x.index_put((i,), x[0], accumulate=True),
        x.index_put((i[0], i[1]), torch.tensor(2.0)),
        x.index_put((x[..., 0] > 0,), torch.tensor(2.0)),
    ),
    "scatter": lambda x, i: (
        x[0].scatter(1, i, 3.0),
        x[0].scatter_add(0, i, x[1]),
        x[0].scatter_reduce(1, i, x[1], "amax", include_self=False),
        x[0].scatter_reduce(1, i, x[1], "prod"),
    ),
    "slices": lambda x, i: (
        x.index_add(2, i[0], x[..., :3], alpha=2),
        x.index_fill(0, i[1], -1),
        x.index_copy(1, i[0, :1], x[:, 2:3]),
    ),
}


@pytest.mark.parametrize("name", INDEXING)
def test_indexing(compiler, name):
    compiler.check(INDEXING[name], randn(4, 6, 5), randint(0, 4, 2, 3))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.gather(0, i[None]),
        lambda x, i: x.scatter(0, i[None], 1.0),
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: F.cross_entropy(x[:2], i),
    ],
)
def test_negative_indices_raise_where_eager_refuses_them(compiler, fn):
    args = randn(4, 5), torch.tensor([1, -1])
    with pytest.raises((IndexError, RuntimeError)) as eager:
        fn(*args)
    with pytest.raises(eager.type, match="out of range"):
        compiler.compile(fn)(*args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.float64])
def test_reversed_rolled_and_joined_rows_that_end_within_a_vector(compiler, dtype):
    def rearranged(x):
        parts = [x[:, : 3 + 7 * n] + n for n in range(6)]
        return x.flip(1), x.roll((-5, 140), (0, 1)), x.roll(3), torch.cat(parts, 1).flip(1)

    compiler.check(rearranged, torch.arange(3 * 67).view(3, 67).to(dtype))


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_a_padded_channels_last_volume_keeps_its_layout(mode):
    def padded(x):
        return F.pad(x, (1, 2, 0, 1, 2, 1), mode)

    x = randn(2, 4, 5, 6, 7).contiguous(memory_format=torch.channels_last_3d)
    actual = torch.compile(padded, backend="axloom")(x)
    torch.testing.assert_close(actual, padded(x), rtol=0, atol=0, check_stride=True)


def test_the_gradient_of_a_padded_volume_is_not_transposed_and_needs_nothing_saved():
    def padded(x):
        return F.pad(x, (1, 2, 0, 1, 2, 1), mode="replicate")

    x = randn(2, 4, 5, 6, 7).contiguous(memory_format=torch.channels_last_3d).requires_grad_()
    y = torch.compile(padded, backend="axloom")(x)
    assert not y.grad_fn.saved_tensors
    grad = torch.randn_like(y)
    wanted = torch.autograd.grad(padded(x), x, grad)
    torch.testing.assert_close(torch.autograd.grad(y, x, grad, True), wanted, check_stride=True)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(y, x, grad)
    assert "aten::copy_" not in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("shape", "strides", "offset"),
    [((3, 5), (8, 1), 10), ((2, 1, 3), (2, 7, 16), 3), ((3, 5), (8, 1), 5), ((3, 2), (7, 1), 0)],
)
def test_a_strided_window_is_written_whether_or_not_it_is_a_slice(compiler, shape, strides, offset):
    def f(x, part):
        return (x + 1).as_strided_scatter(part, shape, strides, offset)

    compiler.check(f, torch.randn(6, 8), torch.randn(shape))
