"""`interpolate` picks eager's pixels, whichever of its kernels eager would run."""

from fractions import Fraction
from math import floor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher
from torch.utils.checkpoint import checkpoint
from traps import randn

import axloom
from axloom.frontend.torch.aten.composites import replacing_composites
from axloom.frontend.torch.aten.layouts import whole_ratio
from axloom.frontend.torch.aten.resizing import RESIZINGS
from axloom.ir.graph import Scatter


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


class Pyramid(torch.nn.Module):
    def forward(self, x):
        small = F.interpolate(x, scale_factor=0.5, mode="bilinear")
        large = F.interpolate(
            F.interpolate(small, scale_factor=2), scale_factor=1.5, mode="bicubic"
        )
        large = F.interpolate(large, scale_factor=0.75, recompute_scale_factor=True)
        large = F.interpolate(large, (floor(x.shape[2] / 2), floor(x.shape[3] * 1.2)))
        return x - F.interpolate(large, x.shape[-2:], mode="bilinear")


def test_exported_at_free_sizes(tmp_path):
    path, free = tmp_path / "pyramid.axloom", {"x": {2: "h", 3: "w"}}
    axloom.export(Pyramid(), randn(1, 3, 16, 20), path=path, dynamic=free)
    model = axloom.load(path)
    for x in (randn(1, 3, 23, 30), randn(1, 3, 6, 41)):
        torch.testing.assert_close(torch.from_numpy(model(x.numpy())), Pyramid()(x))


@pytest.mark.parametrize("factor", [0.5, 1 / 3, 0.3, 0.7, 1.1, 1.2, 1.4, 2.3])
def test_a_size_is_found_without_floats_only_if_that_is_exact(factor):
    exact, lengths = Fraction(factor).limit_denominator(1024), np.arange(100_000)
    is_same = (lengths * factor).astype(int) == lengths * exact.numerator // exact.denominator
    assert whole_ratio(factor) == (exact if is_same.all() else None)


GRADIENTS = {
    "doubled": ((2, 3, 6, 19), {"scale_factor": 2, "mode": "bilinear"}),
    "tripled": ((1, 9, 5, 7), {"scale_factor": 3, "mode": "bicubic"}),
    "repeated": ((2, 2, 3, 11), {"scale_factor": (2, 3)}),
    "pixels skipped": ((1, 2, 9, 150), {"size": (2, 20), "mode": "bilinear"}),
    "corners": ((1, 2, 1, 9), {"size": (6, 1), "mode": "bicubic", "align_corners": True}),
    "antialiased": ((1, 3, 5, 90), {"size": (8, 17), "mode": "bicubic", "antialias": True}),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_is_gathered_and_keeps_nan_where_eager_does(compiler, name):
    shape, settings = GRADIENTS[name]

    def gradient(x, grad):
        result, backward = torch.func.vjp(lambda x: F.interpolate(x, **settings), x)
        return result, backward(grad)[0].contiguous()

    x = channels_last(randn(*shape)) if shape[1] > 2 else randn(*shape)
    grad = torch.randn_like(F.interpolate(x, **settings))
    grad[0, 0, 1, grad.shape[-1] // 2] = torch.nan
    compiler.check(gradient, x, grad)
    nodes = [node for graph in compiler.recorder.graphs for node in graph.nodes]
    assert not any(isinstance(node, Scatter) for node in nodes)


@pytest.mark.parametrize("antialias", [False, True])
def test_bytes_are_eagers_exactly(compiler, antialias):
    def resize(x):
        large = F.interpolate(x, (23, 70), mode="bilinear", antialias=antialias)
        return F.interpolate(large, (9, 19), mode="bicubic", antialias=antialias)

    compiler.check(resize, channels_last(torch.randint(256, (2, 3, 11, 37), dtype=torch.uint8)))


@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")
def test_pytorchs_own_export_works_before_and_after(tmp_path):
    resize, x = torch.nn.Upsample(scale_factor=2), randn(1, 2, 3, 4)
    for _ in range(2):
        theirs = torch.export.export(resize, (x,)).run_decompositions().module()
        axloom.export(resize, x, path=tmp_path / "resize.axloom")
        ours = torch.from_numpy(axloom.load(tmp_path / "resize.axloom")(x.numpy()))
        assert torch.equal(theirs(x), resize(x)) and torch.equal(ours, resize(x))


def test_tracing_leaves_pytorchs_kernels_as_they_were(compiler):
    ops = [op for kind in RESIZINGS for op in (kind.by_factors, kind.forward, kind.backward)]
    before = [dict(op.py_kernels) for op in ops]
    compiler.check(lambda x: F.interpolate(x, scale_factor=2), randn(1, 2, 3))
    assert [op.py_kernels for op in ops] == before


def test_kernels_come_back_after_the_last_tracer_even_if_it_fails():
    op = torch.ops.aten.upsample_bilinear2d.vec
    before, first = dict(op.py_kernels), replacing_composites()
    first.__enter__()
    with pytest.raises(KeyError), replacing_composites():
        first.__exit__(None, None, None)  # As another thread might.
        assert op.py_kernels != before
        raise KeyError
    assert op.py_kernels == before


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_empty_batch(compiler, mode):
    x = randn(0, 2, 3, 4).requires_grad_()
    compiler.check(lambda x: F.interpolate(x, scale_factor=1.5, mode=mode), x, gradients=True)


@pytest.mark.slow
def test_compiled_autograd_takes_the_gradient_at_symbolic_sizes():
    def resize(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear").sin().sum()

    x = randn(2, 3, 5, 9).requires_grad_()
    loss = torch.compile(resize, backend="axloom", dynamic=True)(x)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="axloom")):
        loss.backward()
    torch.testing.assert_close(x.grad, *torch.autograd.grad(resize(x), x))


@pytest.mark.parametrize("kind", [kind for kind in RESIZINGS if kind.rank > 1], ids=repr)
def test_a_traced_gradient_has_eagers_strides(kind):
    grad = channels_last(randn(2, 3, *[4] * kind.rank))
    args = grad.shape[2:], (2, 3, *[5] * kind.rank), *[False] * bool(kind.radius)
    with enable_python_dispatcher():
        traced = kind.backward(grad.to("meta"), *args)
    assert traced.stride() == kind.backward(grad, *args).stride()


def test_pixels_beyond_what_the_factor_gives_read_the_last_one(compiler):
    def gradient(grad):
        return torch.ops.aten.upsample_linear1d_backward(grad, [30], [1, 2, 4], False, 2.0)

    compiler.check(gradient, randn(1, 2, 30))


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
