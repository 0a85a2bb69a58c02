"""The promises of docs/numerics.md that need long sums, or every 16-bit value."""

import pytest
import torch
import torch.nn.functional as F

from axloom.targets.cpu.maths import APPROXIMATIONS

pytestmark = pytest.mark.usefixtures("fresh_torch")
HALVES = torch.float16, torch.bfloat16


def compiled(function):
    return torch.compile(function, backend="axloom", dynamic=False, options={"strict": True})


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert ((actual.signbit() == expected.signbit()) | expected.isnan()).all()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_value_widens_and_every_tie_rounds_as_in_eager(dtype):
    values = every_value(dtype)
    beyond = 2.0 * 2.0 ** torch.tensor(torch.finfo(dtype).max).double().log2().floor()
    wide = values.double().clamp(-beyond, beyond)
    ties = ((wide[1:] + wide[:-1]) / 2).float().view(torch.int32)
    near = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    widened, rounded = compiled(lambda x, y: (x.float(), y.to(dtype)))(values, near)
    assert_identical(widened, values.float())
    assert_identical(rounded, near.to(dtype))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_fused_arithmetic_is_rounded_after_each_operation(dtype):
    def chain(x, y):
        return ((x + y) * y - x) / y * 0.1

    x = every_value(dtype)
    y = x[torch.randperm(len(x))]
    assert_identical(compiled(chain)(x, y), chain(x, y))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_each_inline_function_is_within_an_ulp_at_every_value(dtype):
    names = sorted({name for name, _ in APPROXIMATIONS} - {"atan2", "pow", "hypot"})
    x, limits = every_value(dtype), torch.finfo(dtype)
    results = compiled(lambda x: [getattr(torch, name)(x) for name in names])(x)
    for name, result in zip(names, results):
        exact = getattr(torch, name)(x.double())
        ulp = limits.eps * 2 ** exact.abs().clamp_min(limits.tiny).log2().floor()
        is_same = (result == exact.to(dtype)) | (result.isnan() & exact.isnan())
        assert (is_same | ((result - exact).abs() <= 0.501 * ulp)).all(), name


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_whole_quotients_are_rounded_as_in_eager(dtype):
    def quotients(a, b):
        pairs = (a, b), (a, 0.3), (a, b[0]), (torch.tensor(7.3), b)
        return [torch.div(*pair, rounding_mode=m) for pair in pairs for m in ("floor", "trunc")]

    a, b = (torch.randn(4099) * 2000).to(dtype), torch.randn(4099).to(dtype)
    for actual, expected in zip(compiled(quotients)(a, b), quotients(a, b)):
        assert_identical(actual, expected)
    assert_identical(compiled(torch.floor_divide)(a, b), a // b)


def long_sums(terms, rows, weights, equal):
    return {
        "sum": terms.sum(),
        "cumsum": terms.cumsum(0),
        "columns": terms.view(-1, 64).mean(0),
        "variance": rows.var(1),
        "softmax": rows.softmax(1),
        "layer norm": F.layer_norm(rows, rows.shape[1:]),
        "matmul": rows @ weights,
        "equal sum": equal.sum(),
        "equal matmul": equal.view(16, -1) @ equal.view(-1, 16),
    }


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_long_sums_are_about_as_accurate_as_in_eager(dtype):
    scale = 1 if dtype is torch.float32 else 0.1
    terms, rows = torch.rand(1 << 20) * scale, (torch.randn(64, 8192) + 30) * scale
    given = terms, rows, torch.rand(8192, 32), torch.full_like(terms, 0.1 * scale)
    arguments = [x.to(dtype) for x in given]
    mine, eager = compiled(long_sums)(*arguments), long_sums(*arguments)
    for name, exact in long_sums(*(x.double() for x in arguments)).items():
        unit = exact.abs().max() * torch.finfo(dtype).eps
        error, eagers = (((each[name] - exact).abs().max() / unit).item() for each in (mine, eager))
        drifts = name.startswith("equal") and dtype is torch.float32
        assert error <= (64 if drifts else 4 * max(eagers, 1)), name


@pytest.mark.parametrize(("rows", "columns"), [(8, 512), (32, 512), (128, 128)])
def test_equal_terms_drift_as_little_in_each_layout_of_a_matmul(rows, columns):
    def layouts(x, x_transposed, w, w_transposed):
        return x @ w, x @ w_transposed.T, x_transposed.T @ w

    depth = 8192
    shapes = (rows, depth), (depth, rows), (depth, columns), (columns, depth)
    exact = depth * torch.tensor(0.1).item() ** 2
    for result in compiled(layouts)(*(torch.full(shape, 0.1) for shape in shapes)):
        assert (result.double() / exact - 1).abs().max() <= 64 * torch.finfo(torch.float32).eps


def test_scaled_sums_round_once_so_that_cancelling_terms_leave_their_difference():
    def differences(x, y):
        scaled = x.add(y, alpha=-0.75), x.sub(y, alpha=0.75), torch.rsub(y, x, alpha=0.75)
        return *scaled, x.addcmul(y, torch.full_like(y, 0.75), value=-1)

    y = torch.randn(67)
    x = y * 0.75
    exact = (x.double() - y.double() * 0.75).float()
    for actual in compiled(differences)(x, y):
        assert exact.any() and torch.equal(actual, exact)
