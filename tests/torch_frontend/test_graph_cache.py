"""A graph that is in the cache is not traced again, and behaves as if it had been."""

import contextlib
import json
import logging
import os
from unittest import mock

import pytest
import torch
from numpy_harness import run_python
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import axloom
from axloom.errors import CompilerFailureWarning, FallbackError
from axloom.frontend.torch import capture
from axloom.frontend.torch.translation.lower import Lowerer
from axloom.runtime import cache


class Processes:
    """Stands for a series of processes, and counts the graphs that the latest has traced."""

    def __init__(self, monkeypatch):
        self._spy = mock.Mock(side_effect=capture.aot_module_simplified)
        monkeypatch.setattr(capture, "aot_module_simplified", self._spy)

    def new(self, function, dynamic=None, **options):
        torch.compiler.reset()
        counters.clear()
        self._spy.reset_mock()
        return torch.compile(function, backend="axloom", dynamic=dynamic, options=options)

    @property
    def traced(self):
        return self._spy.call_count

    def each(self, function, **settings):
        """Gives the function in a first process, and then in a second which must trace nothing."""
        yield self.new(function, **settings)
        assert self.traced
        yield self.new(function, **settings)
        assert not self.traced


@pytest.fixture
def processes(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path / "cache"))
    caplog.set_level(logging.DEBUG, "axloom")  # A failing test then shows why it missed.
    return Processes(monkeypatch)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, check_stride=True, rtol=1e-4, atol=1e-5)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def partly_cast(x):
    with torch.autocast("cpu"):
        y = x.round() @ x.round().T
    return y, x @ x.T


PROGRAMS = {
    "autocast": partly_cast,
    "native": lambda x: (x @ x.T).softmax(-1),
    "fallback": lambda x: x.T.logcumsumexp(-1).exp(),
    "views": lambda x: (x[1:, ::2], (y := x * 2).T, y[0]),
    "constant": lambda x: x * torch.tensor([[1.5, float("inf")]]).T[0],
    "computed size": lambda x: (x * x.shape[0] ** 0.5, x.shape[0] * 2, x[: int(x.shape[0] / 1.5)]),
    "storage": lambda x: x[1:].as_strided((2, 2), (1, 3), 0) + 1,
    "branch": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "checkpoint": lambda x: checkpoint(lambda y: y.sin().exp(), x, use_reentrant=False),
    "complex": lambda x: (torch.fft.fft(x).conj() * torch.polar(x, x)).imag * 2,
    "custom function": lambda x: Doubled.apply(x),
}


@pytest.mark.slow_when(dynamic=[True])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_inference(processes, name, dynamic):
    for compiled in processes.each(PROGRAMS[name], dynamic=dynamic):
        for x in (torch.randn(4, 6), torch.randn(5 if dynamic else 4, 6)):
            same(compiled(x), PROGRAMS[name](x))


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [("native", True), *((n, False) for n in ("fallback", "views", "complex", "custom function"))],
)
def test_training(processes, name, dynamic):
    def gradient(function, x):
        results = function(x)
        loss = sum(each.sin().sum() for each in (results if name == "views" else [results]))
        return results, torch.autograd.grad(loss, x)[0].contiguous()

    for compiled in processes.each(PROGRAMS[name], dynamic=dynamic):
        for rows in (4, 5 if dynamic else 4):
            x = torch.randn(rows, 6, requires_grad=True)
            same(gradient(compiled, x), gradient(PROGRAMS[name], x))


def test_a_backward_pass_that_only_the_second_process_runs(processes):
    x, function = torch.randn(3, requires_grad=True), lambda x: x.sin() * x
    processes.new(function)(x)
    compiled = processes.new(function)
    same(torch.autograd.grad(compiled(x).sum(), x), torch.autograd.grad(function(x).sum(), x))
    same(
        *(
            torch.autograd.grad(f(x), x, torch.eye(3), is_grads_batched=True)
            for f in (compiled, function)
        )
    )
    assert not processes.traced


def test_frozen_weights_are_not_in_the_entry(processes):
    def layers():
        return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16)).eval().requires_grad_(False)

    x = torch.randn(5, 8)
    for compiled in processes.each(lambda model, x: model(x), freeze=True):
        model = layers()
        model[1].running_mean.normal_()
        same(compiled(model, x), model(x))


def test_an_optimisers_step_updates_this_processes_weights(processes):
    for traced in (1, 0):
        weights = [nn.Parameter(start.clone()) for start in [torch.randn(5)] * 2]
        ours, eagers = (torch.optim.Adam([each], lr=0.1) for each in weights)
        steps = processes.new(ours.step), eagers.step
        for gradient in torch.randn(2, 5):
            for weight, step in zip(weights, steps):
                weight.grad = gradient.clone()
                step()
        same(*weights)
        assert processes.traced == traced


def test_random_numbers_follow_the_seed(processes):
    results = []
    for compiled in processes.each(lambda x: functional.dropout(x) + torch.rand(50)):
        torch.manual_seed(3)
        results.append([compiled(torch.ones(50)), compiled(torch.ones(50))])
    same(*results)
    assert not torch.equal(*results[1])


def test_writes_are_counted_and_overlaps_run_in_eager(processes):
    def update(x, y):
        x.add_(1)
        return y * 2

    for compiled in processes.each(update):
        x = torch.zeros(4)
        same(compiled(x, torch.ones(4)), torch.full((4,), 2.0))
        assert x.tolist() == [1] * 4 and x._version == 1
        same(compiled(x, x[:]), torch.full((4,), 4.0))


def test_errors_name_the_line_and_leave_earlier_writes(processes):
    def pick(count, x, index):
        count.add_(1)
        return x[index]

    for compiled in processes.each(pick):
        count = torch.zeros(1)
        with pytest.raises(IndexError, match=r"test_graph_cache.py:\d+ +return x\[index\]"):
            compiled(count, torch.ones(3), torch.tensor([3]))
        assert count.item() == 1


def test_strict_errors_are_raised_again(processes):
    x = torch.randn(4, 6)
    processes.new(PROGRAMS["fallback"])(x)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="logcumsumexp cannot be compiled"):
            processes.new(PROGRAMS["fallback"], strict=True)(x)

    class Sorting(Doubled):
        @staticmethod
        def backward(ctx, gradient):
            return gradient.logcumsumexp(-1)

    for compiled in processes.each(lambda x: Sorting.apply(x), strict=True):
        with pytest.raises(FallbackError, match="logcumsumexp cannot be compiled"):
            compiled(x.requires_grad_()).sum().backward()


def test_a_failed_compilation_is_not_kept(processes):
    function, x = PROGRAMS["native"], torch.randn(4, 6)
    for _ in range(2):
        broken = mock.patch.object(Lowerer, "lower", side_effect=KeyError)
        with broken, pytest.warns(CompilerFailureWarning):
            same(processes.new(function)(x), function(x))


@pytest.fixture
def tracing_asks_for_the_length():
    """Dynamo does not run decompositions, so only tracing adds this one's guard."""
    by_length = {torch.ops.aten.neg.default: lambda x: x * -1 if x.shape[-1] < 10 else 0 - x}
    with mock.patch.dict(capture.DECOMPOSITIONS, by_length):
        yield


def test_the_guards_of_tracing_are_added_again(processes, tracing_asks_for_the_length):
    def negated(x):
        return -x

    for compiled in processes.each(negated, dynamic=True):
        for length in (8, 9, 30, 31):
            x = torch.randn(2, 3, length)
            same(compiled(x), -x)
        assert counters["stats"]["unique_graphs"] == 2


def test_a_guard_that_makes_two_sizes_one_is_added_again(processes):
    """Fake tensors do not compare these lengths. Lowering does, so that eager raises its error."""

    def function(x, index, source):
        return x.put(index, source)

    def arguments(indices, values):
        return torch.zeros(12), torch.arange(indices), torch.ones(values)

    with torch.fx.experimental._config.patch(use_duck_shape=False):
        for compiled in processes.each(function, dynamic=True):
            for count in (4, 5):
                same(compiled(*arguments(count, count)), function(*arguments(count, count)))
        with pytest.raises((IndexError, RuntimeError)):
            compiled(*arguments(5, 4))


def test_an_entry_whose_guards_fail_leads_to_another(processes, tracing_asks_for_the_length):
    def negated(x):
        return -x

    for length, traced in ((8, 1), (30, 1), (9, 0), (31, 0)):
        x = torch.randn(2, 3, length)
        same(processes.new(negated, dynamic=True)(x), -x)
        assert processes.traced == traced


def test_the_key_covers_the_inputs(processes):
    def function(x, y):
        return x * 2 + y

    base, y = torch.randn(8, 4), torch.randn(4, 4)
    inputs = [base[:4].clone(), y.T.clone(), y.double(), y[:1].clone(), base[:4], base[4:], y[:]]
    inputs += [y.clone().requires_grad_(), y.clone().requires_grad_() * 1, y.clone()._neg_view()]
    inputs += [nn.Parameter(y.clone(), requires_grad=False)]
    for x in inputs:
        same(processes.new(function)(x, y), function(x, y))
        assert processes.traced


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def test_the_key_covers_the_settings(processes):
    def function(x):
        return functional.scaled_dot_product_attention(x, x, x) + torch.ones(1)

    x = torch.randn(1, 1, 2, 4)
    for context in [
        contextlib.nullcontext,
        torch.no_grad,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autocast("cpu", torch.float16),
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
        lambda: setting(torch.get_num_threads, torch.set_num_threads, torch.get_num_threads() + 1),
        lambda: setting(lambda: False, torch.use_deterministic_algorithms, True),
        lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
        lambda: mock.patch.object(torch.version, "git_version", "another"),
        lambda: mock.patch.object(cache, "_compiler_digest", lambda: "another"),
    ]:
        with context():
            assert processes.new(function)(x).dtype == function(x).dtype
        assert processes.traced
    for options in ({"freeze": True}, {"strict": True}, {"disable": ["fusion"]}):
        processes.new(function, **options)(x)
        assert processes.traced


def test_the_key_covers_constants_annotations_and_lines(processes):
    x = torch.ones(2, dtype=torch.int32)
    for number in (0, 0.0, -0.0, False, 1):
        result = processes.new(lambda x: x * number)(x)  # noqa: B023
        assert processes.traced and repr(result) == repr(x * number)

    def annotated(x):
        with torch.fx.traceback.annotate(annotation):
            return torch.ops.aten.alias.default(x + 1) * 2

    for annotation in ({"other": True}, {"axloom_barrier": True}):  # noqa: B007
        processes.new(annotated)(x)
        assert processes.traced
    for line in (1, 2):
        function = eval(compile("\n" * line + "lambda x: x + 1", "model.py", "eval"), globals())
        processes.new(function)(x)
        assert processes.traced


def test_what_the_key_cannot_describe_is_traced_each_time(processes):
    """Each of these gives the same Dynamo graph for either factor."""
    x = torch.ones(3)
    for factor in (2.0, 3.0):

        def scaled(x, factor=factor):
            return x * factor

        with torch.library._scoped_library("cache_test", "DEF") as library:
            library.define("scaled(Tensor x) -> Tensor")
            library.impl("scaled", scaled, "CompositeImplicitAutograd")
            same(processes.new(lambda x: torch.ops.cache_test.scaled(x))(x), x * factor)
        opaque = torch.compiler.allow_in_graph(lambda x: scaled(x))
        same(processes.new(lambda x: opaque(x))(x), x * factor)  # noqa: B023
        kernel = axloom.kernel(lambda x: axloom.compute(3, lambda i: x[i] * factor))  # noqa: B023
        same(processes.new(lambda x: kernel(x))(x), x * factor)  # noqa: B023


@contextlib.contextmanager
def registered(name, key, by_decorator=False):
    with torch.library._scoped_library("aten", "IMPL") as library:
        if by_decorator:  # This form makes its own library, whose location is in PyTorch.
            torch.library.impl(f"aten::{name}", key, lambda x: x * 3)
            library = torch.library._keep_alive.pop()
        else:
            library.impl(name, lambda x: x * 3, key)
        try:
            yield
        finally:
            library._destroy()


CHANGES = {
    "composite kernel": lambda: registered("special_expit", "CompositeImplicitAutograd"),
    "autograd kernel": lambda: registered("silu", "AutogradCPU", by_decorator=True),
    "CPU kernel": lambda: registered("silu", "CPU"),
    "inner function": lambda: mock.patch.object(torch, "relu", lambda x: x * 3),
    "callable object": lambda: mock.patch.object(torch._C._nn, "silu", mock.Mock(wraps=torch.neg)),
    "operator": lambda: mock.patch.object(torch.Tensor, "__matmul__", lambda x, y: x * y),
    "swapped method": lambda: mock.patch.object(torch.Tensor, "sin", torch.Tensor.cos),
}


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
@pytest.mark.parametrize("change", CHANGES)
def test_a_modified_pytorch_shares_no_entry_with_the_original(processes, change):
    def function(x):
        return torch.special.expit(x), functional.silu(x), functional.relu(x), x @ x, x.sin()

    x, modified, original = torch.randn(4, 4), CHANGES[change], contextlib.nullcontext
    for context in (modified, original, modified, original):
        with context():
            same(processes.new(function)(x), function(x))
    assert not processes.traced


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="PyTorch is too old")
def test_the_key_covers_the_dtype_of_a_gradient(processes):
    def function(x, y):
        return x * y

    y = torch.randn(8)
    for dtype in (torch.bfloat16, torch.float32):  # The second must run in eager, and not hit.
        x = torch.ones(8, dtype=torch.bfloat16, requires_grad=True)
        x.grad_dtype = dtype
        compiled = processes.new(function)
        ours, eagers = (torch.autograd.grad(f(x, y).sum(), x)[0] for f in (compiled, function))
        assert torch.equal(ours, eagers) and bool(processes.traced) == (dtype is x.dtype)


def test_a_checkpoints_policy_is_not_cached(processes):
    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    def function(x):
        return checkpoint(torch.sin, x, use_reentrant=False, context_fn=contexts)

    for _ in range(2):
        processes.new(function)(torch.ones(3, requires_grad=True))
        assert processes.traced


def test_a_guard_on_overlap_is_not_cached(processes):
    def update(x, y):
        x.add_(1)
        return y * 2

    for _ in range(2):
        memory = torch.zeros(8)
        same(processes.new(update, dynamic=True)(memory[:4], memory[4:]), torch.zeros(4))
        assert processes.traced


@pytest.mark.parametrize("damage", ["bytes", "contents", "permissions", "switched off"])
def test_an_unusable_entry_is_compiled_again(processes, damage):
    function, x = PROGRAMS["fallback"], torch.randn(4, 6)
    processes.new(function)(x)
    for path in cache.cache_entries():
        if damage == "bytes":
            path.write_bytes(path.read_bytes()[:-1])
        elif damage == "contents" and b"StoredGraph" in path.read_bytes():
            cache.keep(path.stem, json.dumps([0, [], ["os:system", "true"]]).encode())
        elif damage == "permissions":
            path.chmod(0o666)
    with torch.compiler.config.patch(force_disable_caches=damage == "switched off"):
        same(processes.new(function)(x), function(x))
    assert processes.traced
    same(processes.new(function)(x), function(x))
    assert not processes.traced


SCRIPT = """
import sys, torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU())
step = torch.compile(lambda x: model(x).logcumsumexp(-1), backend="axloom")
for rows in (3, 5):
    step(torch.randn(rows, 4)).square().sum().backward()
slow = ("axloom.frontend.torch.translation.translate", "axloom.compiler.fusion.clustering")
print(model[0].weight.grad.sum().item(), any(name in sys.modules for name in slow))
"""


def test_a_second_process_does_not_even_import_the_compiler(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    folders = {"AXLOOM_CACHE_DIR": f"{tmp_path}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{tmp_path}/its"}
    first, second = (run_python(str(script), **folders).split() for _ in range(2))
    assert first[0] == second[0] and (first[1], second[1]) == ("True", "False")
    assert not [name for _, _, names in os.walk(tmp_path / "its") for name in names]
