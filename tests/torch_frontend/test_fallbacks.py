import pytest
import torch
from interpreter_backend import Interpreted, Recorder
from torch.fx.experimental.proxy_tensor import make_fx
from traps import randn

from axloom.frontend.torch.translation.translate import translate


@torch.library.custom_op("axloom_tests::mislaid", mutates_args=())
def mislaid(x: torch.Tensor) -> torch.Tensor:
    """Returns other strides than it predicts."""
    return (x * 3).T.contiguous().T


mislaid.register_fake(torch.empty_like)


@torch.library.custom_op("axloom_tests::double_in_place", mutates_args=["x"])
def double_in_place(x: torch.Tensor) -> None:
    x.mul_(2)


def test_between_native_parts(compiler):
    def fn(x):
        values, positions = (x * 2).T[1:].kthvalue(2, -1)
        return values + 1, positions, values[0]

    compiler.check(fn, randn(5, 7), fallbacks=["kthvalue"])


def test_with_symbolic_sizes(compiler):
    makers = [lambda n=n: (randn(n, 9),) for n in (4, 6)]
    compiler.check_calls(
        lambda x: (x + 1)[1:].kthvalue(x.size(0) - 1).values * 2, makers, ["kthvalue"], dynamic=True
    )


def test_random_numbers_keep_their_order(compiler):
    def fn(x):
        first, second = x.abs().multinomial(5), torch.poisson(x.abs())
        return second * x, first + x.abs().multinomial(5)

    compiler.check(fn, randn(5), fallbacks=["multinomial", "poisson"])


def test_complex_values(compiler):
    def fn(x):
        return torch.view_as_real(torch.fft.rfft(x + 1) * 2j)[..., 1] + 1

    compiler.check(fn, randn(3, 8), fallbacks=["_fft_r2c"])


def test_sizes_that_depend_on_data(compiler):
    compiled = compiler.compile(lambda x: (x * 2)[x > 0].sum() + 1, strict=False, fullgraph=True)
    for seed in range(2):
        x = randn(19, seed=seed)
        torch.testing.assert_close(compiled(x), (x * 2)[x > 0].sum() + 1)


def test_numbers_that_depend_on_data(compiler):
    compiled = compiler.compile(lambda x, n: x * n.item() + 1, strict=False, fullgraph=True)
    assert [compiled(torch.ones(1), torch.tensor(n)).item() for n in (3, -5)] == [4, -4]


def test_higher_order_operators(compiler):
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), [x]) + 1

    compiler.check_calls(fn, [lambda: (torch.ones(5),), lambda: (-torch.ones(5),)], ["cond"])


def test_a_result_with_unpredicted_strides(compiler):
    x = randn(3, 5)
    compiled = compiler.compile(lambda x: mislaid(x) + 1, strict=False)
    torch.testing.assert_close(compiled(x), x * 3 + 1)


def test_a_custom_operator_that_mutates(compiler):
    def fn(x):
        y = x + 1
        double_in_place(y)
        double_in_place(x)
        return x + y

    compiler.check(fn, randn(5), fallbacks=["auto_functionalized_v2"])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("part", [1, slice(1, 3)], ids=["a row", "a slice"])
def test_a_custom_operator_writes_to_its_view_wherever_the_argument_lies(part, dynamic):
    def fn(x, y):
        y.add_(1)
        double_in_place(x[part])
        double_in_place(y[part])

    compiled = torch.compile(fn, backend="axloom", dynamic=dynamic, fullgraph=True)
    for start in (2, 0, 3):
        memories = [(randn(9, 5), randn(9, 5)) for _ in range(2)]
        for version, (x, y) in zip((fn, compiled), memories):
            version(x[start : start + 4], y[start : start + 4])
        torch.testing.assert_close(*memories)


def test_another_device(compiler):
    result = compiler.compile(lambda x: x.T + 1, strict=False)(torch.empty(2, 3, device="meta"))
    assert (result.device.type, result.shape) == ("meta", (3, 2))


def test_a_lazily_negated_input(compiler):
    x = torch.complex(randn(5), randn(5, seed=1)).conj().imag
    torch.testing.assert_close(compiler.compile(lambda x: x + 1, strict=False)(x), x + 1)


def test_a_graph_that_is_not_functional_runs_whole():
    translation = translate(make_fx(lambda x: [x.mul_(2) + 1], tracing_mode="fake")(randn(3)))
    x = torch.ones(3)
    (result,) = translation.bind(Interpreted(translation.graph))([x])
    assert (x.tolist(), result.tolist()) == ([2] * 3, [3] * 3)
    assert "writes to its argument" in translation.graph.nodes[0].reason


@pytest.mark.parametrize(
    "fn, reason",
    [
        (lambda x: x.median(), "no lowering"),
        (lambda x: x.to(torch.uint16), "uint16"),
        (lambda x: (x * 1j).asin(), "for complex numbers"),
        (lambda x: x.view(torch.int16), "views float32 as int16"),
    ],
)
def test_each_has_a_reason(fn, reason):
    recorder = Recorder()
    torch.compile(fn, backend=recorder)(randn(2, 2, 3))
    assert reason in recorder.externals[0].reason
