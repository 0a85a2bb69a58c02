import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from traps import randn
from whole_programs import check, leaf

PROGRAMS = {
    "reshape": lambda x: x.view(-1, 3, 2).mT.reshape(x.size(0), -1, 3).mT.flatten() + 1,
    "slices": lambda x: (x[:, -3:] * 2, x[:, 1::2].sum(1), x[-1, : x.size(1) // 2], x.mT[1:]),
    "joins": lambda x: (torch.cat([x, x[:, 1:]], 1).flip(1), F.pad(x, (0, 0, 1, x.size(0)))),
    "statistics": lambda x: (x.mean(1), x.var((0, 1)), x.argmax(1), x.softmax(1), x.cumsum(1)),
    "sizes_as_values": lambda x: (x * x.size(1) + torch.arange(x.size(1))[:, None], x.size(0) * 2),
    "float_arithmetic": lambda x: x / math.sqrt(x.size(1)) + x.size(0) / 3,
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True),
    "windows": lambda x: (F.max_pool2d(x, 3, 2, 1), F.conv1d(x.mT, x[0, :3].T[None], padding=1)),
    "resize": lambda x: F.interpolate(x.mT, scale_factor=1.5),
}


def batch(rows, length):
    def make_args():
        x = randn(rows, length, 6)
        torch._dynamo.mark_dynamic(x, (0, 1))
        return (x,)

    return make_args


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow_when(compiler=["interpreter"])
def test_one_compilation_serves_every_size(compiler, name):
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiler.check_calls(PROGRAMS[name], [batch(3, 7), batch(2, 21), batch(5, 9)])


def test_symbolic_strides_and_offsets(compiler):
    makers = [lambda n=n: (randn(n, n + 3)[n // 2 :, 1:-1],) for n in (6, 9, 12)]
    compiler.check_calls(lambda x: (x.T * 2, x[1:]), makers, dynamic=True)


def test_a_size_that_is_a_multiple_of_another(compiler):
    makers = [lambda n=n: (randn(2, n, 3, 3),) for n in (8, 12, 20)]
    compiler.check_calls(lambda x: F.pixel_shuffle(x, 2).sum(1), makers, dynamic=True)


def test_integer_arguments_may_be_negative(compiler):
    makers = [lambda n=n: (torch.arange(9), n) for n in (5, 7, -4, -9)]
    compiler.check_calls(lambda x, n: x * (n // 2) + n % 3 + 20 // n, makers, dynamic=True)


def test_float_arguments_may_change(compiler):
    makers = [lambda scale=scale: (randn(9), scale) for scale in (0.5, 1.5, -2.25)]
    compiler.check_calls(lambda x, scale: x * scale + 1, makers)


def test_sizes_that_only_eager_compares_are_guarded(compiler):
    def arguments(positions, values):
        args = torch.zeros(9), torch.arange(positions), torch.ones(values)
        for arg in args[1:]:
            torch._dynamo.maybe_mark_dynamic(arg, 0)
        return args

    compiled = compiler.compile(lambda x, i, v: x.index_put((i,), v), strict=False)
    assert compiled(*arguments(4, 4)).sum() == 4
    with pytest.raises(RuntimeError, match="shape mismatch"):
        compiled(*arguments(5, 3))


@pytest.mark.slow
def test_padding_from_parity():
    """A convolution's padding follows from the parity of a symbolic length."""

    def f(x, w):
        return F.conv1d(x, w, stride=2, padding=1 + x.shape[-1] % 2)

    check(f, *[(leaf(2, 3, n), leaf(5, 3, 4)) for n in (31, 44, 57)], dynamic=True)


@pytest.mark.slow
def test_encoder_symbolic_with_padding():
    """nn.TransformerEncoder with a padding mask is right for symbolic sizes at inference."""
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1, enable_nested_tensor=False
    ).eval()
    calls = [
        (torch.randn(b, n, 16), torch.arange(n) >= torch.randint(1, n, (b, 1)))
        for b, n in ((3, 7), (4, 12))
    ]
    with torch.no_grad():
        check(lambda x, pad: encoder(x, src_key_padding_mask=pad), *calls, dynamic=True)
