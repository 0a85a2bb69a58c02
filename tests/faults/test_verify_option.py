"""`verify` finds the wrong kernel, and raises no false alarm."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy_harness import randn
from sample_kernels import SAMPLES, sample
from torch_harness import assert_matches

import axloom
from axloom.errors import VerificationError
from axloom.ir.expr import Call, call
from axloom.ir.rewrite import Rewriter
from axloom.runtime.cpu import code
from axloom.targets.cpu import passes as cpu

pytestmark = pytest.mark.usefixtures("fresh_torch")


def changed(nodes, op, change):
    rewriter = Rewriter(replace=lambda e: change(e) if type(e) is Call and e.op == op else e)
    return tuple(node.rewritten(rewriter) for node in nodes)


@pytest.fixture
def miscompile(monkeypatch, tmp_path):
    """Makes code generation change each use of one primitive."""
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(code, "_loaded", {})

    def inject(op, change, loop_nest=cpu.loop_nest):
        def wrong_nest(cluster, *args):
            nodes = changed(cluster.nodes, op, change)
            return loop_nest(replace(cluster, nodes=nodes), *args)

        monkeypatch.setattr(cpu, "loop_nest", wrong_nest)

    return inject


def three_kernels(x, w, library):
    first = axloom.barrier(x @ w)
    second = axloom.barrier(library.sin(first))
    return library.sin(second).sum(0)


FRONT_ENDS = {
    "jit": lambda fn, *args, **options: axloom.jit(lambda *a: fn(*a, np), **options)(*args),
    "torch": lambda fn, *args, **options: torch.compile(fn, backend="axloom", options=options)(
        *map(torch.from_numpy, args), torch
    ),
}


@pytest.mark.parametrize("run", FRONT_ENDS.values(), ids=FRONT_ENDS)
def test_the_first_wrong_kernel_is_named_with_its_line(miscompile, run):
    miscompile("sin", lambda sine: sine * 1.0001)
    with pytest.raises(VerificationError) as error:
        run(three_kernels, randn(40, 30), randn(30, 50), verify=True)
    heading, place, difference, _ = str(error.value).splitlines()
    assert heading.startswith("kernel 2 disagrees")
    assert f"{__file__}:{three_kernels.__code__.co_firstlineno + 2}  second = " in place
    assert difference.startswith("2,000 of 2,000 elements differ. The first, at [0, 0], is")


def doubled_in_place(x):
    x *= 2


WRONG = {
    "sum": (lambda x: (x * x).sum(1), "mul", lambda e: e * 1.001),
    "matmul": (lambda x: x @ x.T, "mul", lambda e: e.args[0] * abs(e.args[1])),
    "nan": (np.sqrt, "sqrt", lambda e: call("sqrt", abs(e.args[0]))),
    "mask": (lambda x: np.floor(x) < 0, "lt", lambda e: call("le", *e.args)),
    "large integer": (lambda x: x.astype(np.int64) + 2**60, "add", lambda e: e + 1),
    "scan": (lambda x: (x * x).cumsum(1), "mul", lambda e: e * 1.001),
    "scatter": (lambda x: np.bincount(x.argmax(0), x[0] / 3, 20), "div", lambda e: e * 1.001),
    "in place": (doubled_in_place, "mul", lambda e: e.args[0]),
}


@pytest.mark.parametrize(("fn", "op", "change"), WRONG.values(), ids=WRONG)
def test_each_kind_of_wrong_answer_is_found(miscompile, fn, op, change):
    miscompile(op, change)
    with pytest.raises(VerificationError):
        axloom.jit(fn, verify=True)(randn(20, 70))


@pytest.mark.parametrize("fn", [lambda x: x * 2, doubled_in_place], ids=["output", "in place"])
def test_a_wrong_rewrite_before_the_kernels_is_found(monkeypatch, fn):
    def wrong_graph(graph, canonicalize=cpu.canonicalize):
        nodes = changed(graph.nodes, "mul", lambda e: e.args[0])
        return canonicalize(replace(graph, nodes=nodes))

    monkeypatch.setattr(cpu, "canonicalize", wrong_graph)
    with pytest.raises(VerificationError, match="simplifying or fusing changed a result"):
        axloom.jit(fn, verify=True)(randn(20, 70))


@pytest.mark.parametrize(
    "lines", ["a[i] += 1; a[0, a[1] > 0] = 0", "a[1:] = a[:-1]; a[2] = a[i[1]]"]
)
def test_writes_to_parts_of_an_argument_raise_no_alarm(lines):
    scope = {}
    exec(f"def f(a, i):\n    {lines}\n    return a.sum(0)", scope)
    ours, numpys, rows = randn(4, 9), randn(4, 9), np.array([3, 1])
    axloom.jit(scope["f"], strict=True, verify=True)(ours, rows)
    scope["f"](numpys, rows)
    np.testing.assert_array_equal(ours, numpys)


@pytest.mark.parametrize("name", SAMPLES)
def test_the_sample_kernels_pass(name):
    traced, expected = sample(name)
    assert_matches(traced.run(verify=True)[0], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_small_transformer_passes(dtype):
    model = torch.nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True).eval()
    run = torch.compile(model.to(dtype), backend="axloom", options={"verify": True})
    x, tolerance = torch.randn(8, 39, 32, dtype=dtype), 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(run(x), model(x), rtol=tolerance, atol=tolerance)


ILL_CONDITIONED = {
    "cancellation": lambda x: (x + 1000).sum(1) - 1000 * x.shape[1],
    "near ties": lambda x: (np.sin(x) ** 2 + np.cos(x) ** 2).argmax(1),
    "rounded down": lambda x: np.floor(np.exp(np.log(np.ceil(abs(x) * 9)))).astype(np.int32),
    "equal terms": lambda x: (x * 0 + np.float32(0.1)).sum(),
    "not finite": lambda x: np.log(x[::-1]) + np.exp(x * 60).cumsum(1),
    "in place": doubled_in_place,
}


@pytest.mark.parametrize("fn", ILL_CONDITIONED.values(), ids=ILL_CONDITIONED)
def test_rounding_raises_no_alarm_and_checking_changes_no_result(fn):
    ours, theirs = randn(30, 300), randn(30, 300)
    actual = axloom.jit(fn, strict=True, verify=True)(ours)
    np.testing.assert_equal((actual, ours), (axloom.jit(fn, strict=True)(theirs), theirs))


def test_float32_terms_of_a_float64_sum_raise_no_alarm():
    def variances(x):
        return x.var((1, 3))

    verified = torch.compile(variances, backend="axloom", options={"verify": True})
    for seed in range(2):
        x = torch.randn(2, 7001, 32, 3, generator=torch.Generator().manual_seed(seed))
        assert_matches(verified(x), variances(x))
