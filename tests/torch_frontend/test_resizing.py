"""`interpolate` picks eager's pixels, whichever of its kernels eager would run."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from traps import randn

import axloom


def channels_last(x):
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return x.contiguous(memory_format=layout)


FRACTIONS = {
    "nearest, small": ("nearest", randn(1, 2, 4, 6), (1.2, 2.1)),
    "nearest, large": ("nearest", randn(1, 2, 4, 80), (1.2, 1.75)),
    "nearest, channels last": ("nearest", channels_last(randn(1, 4, 4, 80)), (1.2, 1.75)),
    "nearest, float64": ("nearest", randn(1, 2, 4, 6).double(), (2.1, 1.1)),
    "nearest, one axis": ("nearest", randn(1, 2, 4), (2.2,)),
    "nearest, volume": ("nearest", channels_last(randn(1, 4, 3, 4, 5)), (1.2, 0.7, 2.1)),
    "exact": ("nearest-exact", randn(1, 2, 4, 6), (1.2, 2.1)),
    "linear": ("linear", randn(1, 2, 4), (1.2,)),
    "bilinear": ("bilinear", randn(1, 2, 4, 6), (1.2, 2.1)),
    "trilinear": ("trilinear", randn(1, 2, 3, 4, 5), (1.2, 0.7, 1.1)),
    "bicubic": ("bicubic", randn(1, 1, 4, 6), (1.2, 1.1)),
}


@pytest.mark.parametrize("name", FRACTIONS)
def test_a_fraction_that_keeps_or_doubles_a_length(compiler, name):
    mode, x, factors = FRACTIONS[name]

    def resize(x):
        return F.interpolate(x, scale_factor=factors, mode=mode)

    compiler.check(resize, x.clone().requires_grad_(), gradients=True)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_symbolic_length_that_a_fraction_keeps_in_some_calls(compiler, mode):
    makers = [lambda n=n: (randn(2, 3, n, 7),) for n in (9, 4, 12, 3)]
    compiler.check_calls(
        lambda x: F.interpolate(x, scale_factor=1.2, mode=mode), makers, dynamic=True
    )


def test_ties_in_float64(compiler):
    def resize(x, y):
        return F.interpolate(x, (24, 218)), F.interpolate(y, 93, mode="nearest-exact")

    compiler.check(resize, randn(1, 1, 14, 118).double(), randn(1, 1, 98).double())


def test_a_pixel_midway_between_two(compiler):
    def resize(x):
        sizes = (41, 41), (41, 123)
        return [F.interpolate(x, size, mode="nearest-exact") for size in sizes]

    compiler.check(resize, randn(1, 2, 2, 2).requires_grad_(), gradients=True)


@pytest.mark.parametrize("name", ["exact", "bilinear", "bicubic"])
def test_exported(name, tmp_path):
    mode, x, factors = FRACTIONS[name]
    resize = torch.nn.Upsample(scale_factor=factors, mode=mode)
    axloom.export(resize, x, path=tmp_path / "resize.axloom")
    actual = axloom.load(tmp_path / "resize.axloom")(x.numpy())
    torch.testing.assert_close(torch.from_numpy(actual), resize(x))


def test_inside_a_checkpoint(compiler):
    def resize(x):
        return checkpoint(
            lambda x: F.interpolate(x, scale_factor=1.2).sin(), x, use_reentrant=False
        )

    compiler.check(resize, randn(1, 2, 4, 6).requires_grad_(), gradients=True)


def test_under_vmap(compiler):
    resize = torch.vmap(lambda x: F.interpolate(x, scale_factor=(1.2, 30.5)))
    gradient = torch.func.grad(lambda x: resize(x).square().sum())
    compiler.check(lambda x: (resize(x), gradient(x)), randn(3, 1, 2, 4, 6))


def test_a_program_of_aten_operators(compiler):
    def resize(x):
        return torch.ops.aten.upsample_bilinear2d.vec(x, None, False, [1.2, 2.1])

    compiler.check(resize, randn(1, 2, 4, 6))


@pytest.mark.slow
def test_shrinking_a_symbolic_length_by_a_fraction(compiler):
    ramps = (torch.arange(n * 600.0).view(1, 2, -1) / 1e5 for n in (396, 7, 50))
    makers = [lambda ramp=ramp: (ramp.clone(),) for ramp in ramps]
    compiler.check_calls(
        lambda x: F.interpolate(x, scale_factor=1 / 300, mode="linear"), makers, dynamic=True
    )


@pytest.mark.slow
def test_resizing_to_the_symbolic_size_of_another_tensor(compiler):
    def resize(x, like):
        size = like.shape[-2:]
        return F.interpolate(x, size, mode="bilinear") + F.interpolate(x, size) + like

    makers = [
        lambda a=a, b=b: (randn(2, 3, *a).requires_grad_(), randn(2, 3, *b))
        for a, b in [((5, 7), (11, 13)), ((6, 9), (6, 4)), ((14, 3), (46, 21))]
    ]
    compiler.check_calls(resize, makers, gradients=True, dynamic=True)
