"""Writes to parts of an argument store to those parts alone, and a call that fails stores once."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch_harness import trace
from written_pages import Watched

import axloom
from axloom.compiler.simplify.canonical import canonicalize
from axloom.errors import IndexOutOfRangeError
from axloom.ir.index import hint

pytestmark = pytest.mark.filterwarnings("ignore::axloom.errors.FallbackWarning")


@torch.library.custom_op("partial_writes::mark", mutates_args=("x",))
def mark(x: torch.Tensor) -> None:
    x[0] = -1


IN_PLACE = [
    "a[2] += 1; a[1:-1, ::2, 3:].tanh_().mul_(b[3:].exp())",
    "a[1:] = a[:-1].clone()",
    "old = a[0].clone(); a[0] = 1; a[1] = old",
    "a.view(-1, 20)[i * 5] = b; a.view(6, 100)[1:3, 17:60].T[::2] *= 3",
    "a[0].index_copy_(0, i, a[5, :3]); a[1].index_add_(0, i, a[0, :3])",
    "a[1].diagonal(3).copy_(b[:5]); a[3].view(20, 5).fill_diagonal_(1, wrap=True)",
    "a.unbind(1)[2].split(4)[1].zero_(); a.permute(2, 0, 1).narrow(0, 3, 2).index_fill_(1, i, 9)",
    "a[i, 2, i] += 1; a[4].scatter_(1, i[None], 3.0); a[5].put_(i * 7, b[:3])",
    "a[a > 500] = 0; a[2].masked_fill_(b > 0, 4); a[0].masked_scatter_(b < -0.9, b)",
    "a.view(torch.int32)[1, 2] = 5",
    "a[1] = b; a[2] = a[1].logcumsumexp(-1)",
    "torch.add(a[0], b, out=a[3]); return a[3, 1:], a",
    "a[1:3].triu_(2); a.tril_(17)",
]
BY_COMPARISON = ["mark(a[1])", "a[b[:6] > 0.5, :, i[:1]] = 1", "a[2, b[:5] > 0.5, i[:1]] = 1"]
IN_EAGER = ["a.expand(2, -1, -1, -1)[0, 1] = torch.inf", "a.unfold(2, 2, 7)[1].add_(1)"]


def function_of(lines):
    scope = {"torch": torch, "mark": mark}
    exec(f"def f(a, b, i):\n    {lines}\n    return a[1:3].sum(1)", scope)
    return scope["f"]


def arguments():
    return torch.arange(600.0).view(6, 5, 20), torch.arange(20.0).sin(), torch.tensor([4, 0, 3])


def assert_stores_as_eager(f, values, *others, **settings):
    ours, eagers = (Watched(values.numpy()) for _ in range(2))
    actual = torch.compile(f, backend="axloom", **settings)(torch.from_numpy(ours.array), *others)
    torch.testing.assert_close(actual, f(torch.from_numpy(eagers.array), *others))
    torch.testing.assert_close(ours.array, eagers.array)
    assert not (ours.written() & ~eagers.written()).any()
    assert not eagers.written().all()


@pytest.mark.parametrize("lines", IN_PLACE + BY_COMPARISON + IN_EAGER)
def test_only_the_addressed_elements_are_stored_to(lines, fresh_torch):
    assert_stores_as_eager(function_of(lines), *arguments())


@pytest.mark.parametrize("lines", [*IN_PLACE[3:5], IN_PLACE[6]])
def test_the_same_with_symbolic_sizes(lines, fresh_torch):
    assert_stores_as_eager(function_of(lines), *arguments(), dynamic=True)


@pytest.mark.parametrize("number", [2, 4, 7, 9, 10, 11])
def test_no_kernel_reads_or_writes_the_whole_argument(number, fresh_torch):
    a, b, i = arguments()
    a = a.repeat(100, 1, 1)
    kernels = axloom.explain(function_of(IN_PLACE[number]), a, b, i).kernels
    assert max(k.bytes_read + k.bytes_written for k in kernels) < a.nbytes / 10


def test_a_write_that_needs_a_gradient_stores_to_its_part_alone():
    def f(cache, w):
        cache[1] = w.sin()
        return (cache[:2] * w.detach()).sum()

    def run(f):
        watched, w = Watched(torch.ones(4, 8).numpy()), torch.arange(8.0).requires_grad_()
        cache = torch.from_numpy(watched.array)
        (f(cache, w) + cache.square().sum()).backward()
        return cache.detach(), w.grad, watched.written()

    torch.testing.assert_close(run(torch.compile(f, backend="axloom")), run(f))


def test_a_sum_in_sixteen_bits_stores_to_its_rows_alone(fresh_torch):
    def f(a, b, i):
        return a.index_put_((i,), b, accumulate=True).sum(0)

    a, b, i = arguments()
    assert_stores_as_eager(f, a.half(), b.half(), i)


@pytest.mark.parametrize("lines", ["a[i, 1] = b * 1j", "a[2].imag.zero_()", "a.real[1].add_(b)"])
def test_a_complex_argument_is_written_in_part(fresh_torch, lines):
    a, b, i = arguments()
    assert_stores_as_eager(function_of(lines), a.cfloat() + 1j, b, i)


def test_a_view_that_pytorch_makes_is_read_before_the_write(fresh_torch):
    def f(a):
        old = torch.view_as_complex(a.view(-1, 2)).conj().sin()
        a[0] = 0
        return old

    a = arguments()[0] / 600
    torch.testing.assert_close(torch.compile(f, backend="axloom")(a.clone()), f(a))


def test_autograd_notices_the_write():
    w, cache = torch.ones(3, requires_grad=True), torch.ones(2, 3)
    loss = (w * cache).sum()
    torch.compile(lambda x: x[0].zero_().sum(), backend="axloom")(cache)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_threads_that_write_their_own_rows_lose_nothing():
    @torch.compile(backend="axloom")
    def work(out, k):
        out[k] += 1

    out = torch.zeros(4, 20_000)
    for k in range(4):
        work(out.clone(), k)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: [work(out, k) for _ in range(200)], range(4)))
    assert (out == 200).all()


@pytest.mark.parametrize(
    ("lines", "error"),
    [
        (
            "a[0] += 1; b *= 2; a.index_add_(0, i + 2, a[:3] * 0 + 1); a[1] += 1",
            IndexOutOfRangeError,
        ),
        ("a.index_add_(0, i, a[:3] * 2); a[1] = b[a[4, 0].long()]", IndexOutOfRangeError),
        ("a[i] += 1; i[:1] //= i[1]; a[0] = 0", ZeroDivisionError),
        ("a[i] = 1; a[2] += torch.linalg.inv(a[4, :, :5]).sum()", torch.linalg.LinAlgError),
    ],
)
def test_an_error_leaves_what_eager_would(lines, error, fresh_torch):
    f, ours, eagers = function_of(lines), arguments(), arguments()
    with pytest.raises((IndexError, RuntimeError)):
        f(*eagers)
    with pytest.raises(error):
        torch.compile(f, backend="axloom")(*ours)
    torch.testing.assert_close(ours, eagers)
    assert not torch.equal(ours[0], arguments()[0])


def test_an_error_leaves_the_modes_and_the_generator_as_eager_would():
    def f(a, b, i):
        with torch.no_grad(), torch.autocast("cpu"):
            a[0] = torch.poisson(a[1])
            a[i + 2] = 0

    def run(f):
        torch.manual_seed(0)
        args = arguments()
        with pytest.raises(IndexError):
            f(*args)
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        return args, torch.rand(1)

    torch.testing.assert_close(run(torch.compile(f, backend="axloom")), run(f))


def test_a_view_that_pytorch_makes_of_a_clone_is_not_of_the_argument(fresh_torch):
    def f(a):
        before = torch.view_as_complex(a.view(-1, 2).clone())
        a[0] = 0
        return before * 2, a.clone().view(torch.uint8)

    ours, eagers = arguments()[0], arguments()[0]
    actual, expected = torch.compile(f, backend="axloom")(ours), f(eagers)
    ours.fill_(1)
    torch.testing.assert_close(actual, expected)


def test_a_write_through_a_symbolic_reshape_is_made_in_place(fresh_torch):
    def f(a, i):
        a.view(-1, 64)[i] = 1
        a.view(4, -1)[1, :9] += 2

    ours, eagers, i = torch.zeros(64, 128), torch.zeros(64, 128), torch.tensor([9, 2, 70])
    graph = canonicalize(trace(f, ours.clone(), i, dynamic=True).graph)
    assert sum(hint(node.iterations) for node in graph.nodes) < 300
    torch.compile(f, backend="axloom", dynamic=True)(ours, i)
    f(eagers, i)
    assert torch.equal(ours, eagers)
