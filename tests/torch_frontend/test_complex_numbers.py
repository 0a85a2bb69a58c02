"""Complex tensors, which native code holds as pairs of reals."""

import itertools
import math

import numpy as np
import pytest
import torch
from interpreter_backend import Recorder
from torch import cdouble, cfloat, randn, view_as_complex, view_as_real
from torch.testing import assert_close
from torch_harness import trace

import axloom
from axloom import pipeline
from axloom.errors import ArgumentError
from axloom.options import Options
from axloom.runtime.cpu.machines import FAMILIES
from axloom.targets.cpu.emitter import example_scratch_bytes
from axloom.targets.cpu.passes import loop_nest

FUNCTIONS = "abs", "angle", "sgn", "sqrt", "exp", "log", "reciprocal"
FUNCTIONS += "sin", "cos", "tan", "sinh", "cosh", "tanh"


def native(function, **settings):
    return torch.compile(function, backend="axloom", options={"strict": True}, **settings)


def each_function(z):
    return [getattr(torch, name)(z) for name in FUNCTIONS]


def arithmetic(z, w, x):
    sums = z + w, z - x, 2j - z, torch.add(z, w, alpha=1 - 2j), -z.conj()
    products = z * w.conj(), x * z, z / w, z / 3, x / w, x * 1j, torch.addcmul(z, z, w, value=2)
    return *sums, *products, z**2, torch.where(x > 0, z, w), torch.complex(x, z.imag)


def movements(z, w, x):
    parts = z.T[1:, ::2], z.flip(0).roll(1, 1), torch.cat([z, w[None]]), torch.stack([w, w], 1)
    parts += z.roll((2, -1), (-1, 0)), z.roll(4), torch.cat([z, z], -1)
    sums = z.sum(1), z.mean(), z.mean(-2, keepdim=True), z.sum(0), z.cumsum(0), z.cumsum(1)
    written = z * 2
    written[1] = w * x[0]
    picked = z[torch.arange(3) // 2], torch.nn.functional.pad(z, (1, 2)), z.masked_fill(x > 0, 2j)
    return *(part * 2 for part in (*parts, *picked)), written, *sums


@pytest.mark.parametrize("function", [arithmetic, movements])
def test_values_and_gradients(compiler, function):
    args = randn(3, 5, dtype=cfloat), randn(5, dtype=cfloat), randn(3, 5)
    compiler.check(function, *(each.requires_grad_() for each in args), gradients=True)


def test_promotion_conversion_and_comparison(compiler):
    def function(z, wide, counts):
        mixed = z * wide, z * wide[0], z + counts, counts * 1j, z.to(cdouble), z.real.to(cfloat)
        made = torch.zeros_like(z), torch.ones_like(z), torch.full_like(z, 1 - 2j)
        return *mixed, *made, z == z.flip(0), z != 1j, z.isnan(), z.bool(), z.sum(dtype=cdouble)

    z = torch.tensor([1j, 0, 2 + 1j, complex(1, math.nan), 1j])
    compiler.check(function, z, randn(5, dtype=cdouble), torch.arange(5))


@pytest.mark.parametrize("dtype", [cfloat, cdouble], ids=str)
def test_functions_are_accurate_at_every_size(dtype):
    def function(z):
        others = z.expm1(), z.log1p(), z.log10(), z.sigmoid(), z.rsqrt(), z**-2, z ** (0.3 + 0.1j)
        return *each_function(z), *others

    sizes = 2 ** torch.empty(2000, 2).uniform_(-12, 3) * randn(2000, 2).sign()
    z = view_as_complex(torch.cat([sizes, sizes / 1000 + torch.tensor([1, 0])])).to(dtype)
    for number, (got, want) in enumerate(zip(native(function)(z), function(z.to(cdouble)))):
        errors = (got - want).abs() / want.abs() / torch.finfo(dtype).eps
        assert errors.quantile(0.99) < 8, number
        assert errors.max() < 8 or number >= len(FUNCTIONS), number


def test_infinities_nan_and_branch_cuts_are_those_of_c():
    values = [0.0, -0.0, 1e-42, 1.5, -1.5, 89, -89, 3e38, math.inf, -math.inf, math.nan]
    z = view_as_complex(torch.tensor(list(itertools.product(values, values))))
    for name, got in zip(FUNCTIONS, native(each_function)(z)):
        if name not in ("sgn", "reciprocal"):
            with np.errstate(all="ignore"):
                want = torch.from_numpy(getattr(np, name)(z.numpy()))
            # C leaves open the sign of an infinity beside a NaN.
            got, want = (view_as_real(each.to(cfloat)) for each in (got, want))
            is_open = want.isnan().any(1, keepdim=True)
            got, want = (torch.where(is_open, each.abs(), each) for each in (got, want))
            assert_close(
                got, want, rtol=2e-6, atol=1e-37, equal_nan=True, msg=f"{name}: {{}}".format
            )


@pytest.mark.parametrize("exponent", [4, -3, 1.5, 2 + 1j, -2 + 1j])
def test_a_power_of_infinity_has_its_limit_even_beside_a_nan(exponent):
    values = [0.0, 1.5, math.inf, -math.inf, math.nan]
    z = view_as_complex(torch.tensor(list(itertools.product(values, values))))
    got, want = native(lambda z: z**exponent)(z), z**exponent
    assert_close(got.abs(), want.abs(), equal_nan=True)


def test_division_by_zero_and_by_huge_numbers():
    values = [0.0, 2.0, -3e37, 1e-30, math.inf, math.nan]
    z = view_as_complex(torch.tensor(list(itertools.product(values, values))))
    got, want = native(torch.div)(z[:, None], z), z[:, None] / z
    assert_close(view_as_real(got), view_as_real(want), equal_nan=True)


def test_long_sums_at_symbolic_sizes(compiler):
    def function(z):
        return z.sum(1), z.mean((0, 1), keepdim=True), z.cumsum(1), z.sum(-1, dtype=cdouble)

    makers = [lambda s=s: (randn(s, dtype=cfloat) + 1,) for s in ((3, 700), (5, 2), (2, 33))]
    compiler.check_calls(function, makers, dynamic=True)


def test_parts_of_two_dtypes_are_refused():
    with pytest.raises(RuntimeError, match="scalar type"):
        torch.compile(torch.complex, backend="axloom")(randn(3), randn(3).double())


def test_views_share_memory_as_in_eager(compiler):
    def function(z, x):
        product = z * view_as_complex(x)
        return product, product.imag, product[1:].conj(), z.real, view_as_complex(x + 1)[::2]

    compiler.check(function, randn(4, 6, dtype=cfloat)[:, 1:4], randn(4, 3, 2))


def test_whole_arguments_are_updated_in_place(compiler):
    def function(z, w, x):
        z.mul_(w)
        view_as_real(w).mul_(2)
        view_as_complex(x).mul_(z.flip(0)[:, 0, None])
        return z + w

    compiler.check(function, randn(3, 70, dtype=cfloat), randn(70, dtype=cfloat), randn(3, 90, 2))


def test_only_a_partial_write_of_complex_numbers_is_left_to_eager():
    def through_a_view(cache, z):
        view_as_complex(cache[1])[2] = z[0]

    def of_their_parts(cache, z):
        cache[1] = view_as_real((z * z).view(-1))

    for function, reasons in (
        (through_a_view, ["it writes part of a complex view"]),
        (of_their_parts, []),
    ):
        recorder, z, caches = Recorder(), randn(4, dtype=cfloat), torch.zeros(2, 3, 4, 2)
        torch.compile(function, backend=recorder)(cache := caches[0].clone(), z)
        function(caches[1], z)
        assert_close(cache, caches[1])
        assert [node.reason for node in recorder.externals] == reasons


def test_lazily_conjugated_arguments(compiler):
    def function(z, w):
        return z * w, w.conj().real + 1, torch.fft.fft(z[1:]), (z * 2).conj() @ w

    def make():
        return randn(4, 6, dtype=cfloat)[:, ::2].conj(), randn(3, dtype=cfloat).conj()

    compiler.check_calls(function, [make], fallbacks=["_fft_c2c", "mv"])


def test_a_filter_between_two_transforms_with_symbolic_sizes(compiler):
    def function(x, gain):
        return torch.fft.irfft(torch.fft.rfft(x) * gain.exp()), gain.roll(2, 0)[1:] * x.shape[0]

    makers = [lambda n=n: (randn(n, 2 * n), randn(n + 1, dtype=cfloat)) for n in (4, 7)]
    compiler.check_calls(function, makers, ["_fft_r2c", "_fft_c2r"], dynamic=True)


def test_a_write_to_a_saved_complex_argument_is_noticed():
    z, w = randn(4, dtype=cfloat, requires_grad=True), randn(4, dtype=cfloat)
    loss = native(lambda z, w: (z * w).real.sum())(z, w)
    w.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Rotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(randn(16))
        angles = torch.outer(torch.arange(32.0), 0.5 ** torch.arange(8.0))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def forward(self, x):
        pairs = view_as_complex((x * self.gain).float().unflatten(-1, (-1, 2)))
        return view_as_real(pairs * self.turns[: x.shape[1], None]).flatten(3).type_as(x)


def test_the_parts_of_a_product_stay_in_registers():
    def rotate(x, turns):
        return view_as_real(view_as_complex(x) * view_as_complex(turns))

    graph, target = (
        trace(rotate, randn(4, 16, 256, 32, 2), randn(256, 32, 2)).graph,
        FAMILIES["avx2"],
    )
    (kernel,) = pipeline.fuse(graph, Options(), target).steps
    assert example_scratch_bytes(loop_nest(*kernel.clusters, Options(), target)) <= 8 * 32


def test_a_rotary_embedding_is_one_kernel_and_trains():
    model, x = Rotary(), randn(2, 9, 3, 16)
    with torch.no_grad():
        report = axloom.explain(model, x)
    assert (len(report.kernels), len(report.fallbacks)) == (1, 0)
    losses = (run(x).sin().sum() for run in (native(model), model))
    assert_close(*(torch.autograd.grad(loss, model.gain) for loss in losses))


@pytest.mark.parametrize("option", ["freeze", "verify"])
def test_a_complex_buffer_under_an_option(option):
    model, x = Rotary().requires_grad_(False), randn(2, 9, 3, 16)
    compiled = torch.compile(model, backend="axloom", options={option: True, "strict": True})
    for _ in range(2):
        assert_close(compiled(x), model(x))
        model.turns.mul_(1j)


def test_a_complex_buffer_is_exported(tmp_path):
    model, path = Rotary(), tmp_path / "rotary.axloom"
    axloom.export(model, randn(2, 9, 3, 16), path=path, dynamic={"x": {1: "length"}})
    x = randn(2, 20, 3, 16)
    assert_close(torch.from_numpy(axloom.load(path)(x.numpy())), model(x))


def test_complex_arguments_and_results_are_exported(tmp_path):
    def function(z, w):
        return {"product": z * w.conj(), "size": z.abs(), "total": z.sum()}

    path, w = tmp_path / "model.axloom", torch.tensor(1 + 2j)
    axloom.export(function, randn(3, 4, dtype=cfloat), w, path=path, dynamic={"z": {0: "n"}})
    model, z = axloom.load(path), randn(4, 5, dtype=cfloat).T
    for given in (z.numpy(), z.conj().resolve_conj().conj()):
        results = {name: torch.from_numpy(each) for name, each in model(given, w.numpy()).items()}
        assert_close(results, function(z, w))
    with pytest.raises(ArgumentError, match="z is float32, but the model takes complex64"):
        model(z.real.numpy(), w.numpy())


def test_complex_tensors_are_sharded():
    def function(z, w):
        return (z * w).exp(), (z.abs() * w).sum(0)

    args, mesh = (randn(6, 4, dtype=cfloat), randn(4, dtype=cfloat).conj()), axloom.Mesh(m=2)
    plan = axloom.plan(function, *args, mesh=mesh, shardings={"z": ("m", None)})
    assert {each.kind for each in plan.collectives} <= {"all_reduce", "all_gather"}
    assert_close(plan.simulate(*args), function(*args))
