import pytest
import torch
import torch.nn.functional as F
from traps import INF, NAN, cycle, randint, randn
from whole_programs import check, compiled

SPECIAL = [0.0, -0.0, 0.5, -0.75, 1.0, -2.5, 3.5, 20.0, -30.0, INF, -INF, NAN]

UNARY = {
    "exponential": "exp expm1 exp2 log log1p log2 log10 sqrt rsqrt reciprocal erf erfc sigmoid",
    "trigonometric": "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh",
    "rounding": "floor ceil trunc round frac sign signbit abs neg isnan isinf nan_to_num",
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("family", UNARY)
def test_unary(compiler, family, dtype):
    functions = [getattr(torch, name) for name in UNARY[family].split()]
    compiler.check(lambda x: [f(x) for f in functions], cycle(SPECIAL, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_activations(compiler, dtype):
    def fn(x):
        plain = F.relu, F.gelu, F.silu, F.mish, F.elu, F.selu, F.hardswish, F.hardsigmoid, F.relu6
        tuned = F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.2), F.softplus(x, 2, 5)
        return [f(x) for f in plain], tuned, F.logsigmoid(x), F.glu(x)

    compiler.check(fn, (randn(3, 22) * 4).to(dtype))


def test_binary_on_special_values(compiler):
    names = "add sub mul div floor_divide remainder fmod pow atan2 hypot copysign fmin xlogy"
    functions = [getattr(torch, name) for name in [*names.split(), "logaddexp", "le", "ne"]]
    values = torch.tensor(SPECIAL)
    compiler.check(lambda a, b: [f(a, b) for f in functions], values[:, None], values)


def test_powers(compiler):
    def fn(x, n):
        return [x**k for k in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)], n**5, n**0.5, 2**x

    compiler.check(fn, randn(37), randint(-9, 9, 37))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_bits(compiler, dtype):
    def fn(a, b):
        return a & b, a | 5, a ^ b, ~a, a << b, a >> 2, torch.logical_xor(a, b), a.sign()

    compiler.check(fn, randint(0, 120, 35, dtype=dtype), randint(0, 7, 35, dtype=dtype))


@pytest.mark.parametrize(
    "left, right",
    [
        (torch.bool, torch.bool),
        (torch.uint8, torch.int8),
        (torch.int64, torch.float16),
        (torch.float16, torch.bfloat16),
    ],
)
def test_promotion(compiler, left, right):
    def fn(a, b):
        mixed = a + b, a * b, a / b, a < b, torch.maximum(a, b), torch.where(a > 1, a, b)
        return mixed, a * b[0], a == b[0], a + 2, a * 2.5, a >= 1.5, a + True

    compiler.check(fn, randint(0, 5, 35).to(left), randint(1, 5, 35, seed=1).to(right))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_arithmetic_with_numbers_is_bit_exact(compiler, dtype):
    def fn(x):
        return x + 0.3, x - 0.3, 0.3 - x, x * 0.3, x / 0.3, x * x + x, x > 0.3

    x = randn(500).to(dtype)
    assert all(map(torch.equal, compiler.compile(fn)(x), fn(x)))


def test_scaled_and_ternary(compiler):
    def fn(a, b, c):
        scaled = torch.add(a, b, alpha=3), torch.rsub(a, b, alpha=2), a.addcdiv(b, c, value=0.1)
        return scaled, a.addcmul(b, c), a.lerp(b, c), a.clamp(b, c), a.masked_fill(b > 0, -2)

    compiler.check(fn, randn(3, 19), randn(19, seed=1), randn(3, 1, seed=2))


def test_creation(compiler):
    def fn(x):
        ramps = torch.arange(3, 20, 4), torch.arange(0.5, 2, 0.1), torch.linspace(0, 1, 7)
        filled = torch.full((2, 3), 7), torch.ones_like(x.T), x.new_zeros(4), torch.eye(3)
        return ramps, filled, x + torch.tensor([1.0, 2.0, 3.0]), x.view(torch.int32) + 1

    compiler.check(fn, randn(2, 3))


def test_remainder_extremes():
    """A float remainder by infinity, or with a huge quotient, is eager's in vector code."""
    a = torch.tensor([3.5, -3.5, 1e19, 2.0**31, 6.0] * 13)
    b = torch.tensor([torch.inf, torch.inf, 7.0, 3.0, 0.3] * 13)
    check(torch.remainder, (a, b))


def test_small_erf_and_atanh():
    """erf and atanh keep their relative accuracy near zero."""
    x = torch.logspace(-12, -2, 67)
    got = compiled(lambda x: (x.erf(), x.atanh()))(x)
    torch.testing.assert_close(got, (x.erf(), x.atanh()), rtol=1e-6, atol=0)
