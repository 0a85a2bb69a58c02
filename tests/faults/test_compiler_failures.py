"""A bug in the compiler, or code past its limits, costs speed and never an answer."""

import re
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from sample_kernels import sample
from torch._dynamo.exc import BackendCompilerFailed

import axloom
from axloom import pipeline
from axloom.errors import (
    CompilerFailureWarning,
    FallbackError,
    FallbackWarning,
    KernelError,
    ScheduleError,
)
from axloom.frontend.torch import capture, training
from axloom.frontend.torch.dynamo import eager
from axloom.frontend.torch.host import TorchHost
from axloom.frontend.torch.translation.lower import Lowerer
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.graph import Origin
from axloom.ir.printer import format_graph
from axloom.options import Options
from axloom.targets.cpu import passes as cpu

pytestmark = pytest.mark.usefixtures("fresh_torch")


class Bug(Exception):
    pass


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))


@pytest.fixture
def break_in(monkeypatch):
    """Gives a function that mends it again."""

    def inject(name, owner=cpu, error=Bug):
        def fail(*args, **kwargs):
            raise error("injected")

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, fail)
        return lambda: monkeypatch.setattr(owner, name, original)

    return inject


def script_in(message):
    return Path(re.search(r"\S+failure-\w+\.py", str(message))[0])


def assert_one_warning_with_a_reproducer(caught):
    (warning,) = (w for w in caught if issubclass(w.category, FallbackWarning))
    script = script_in(warning.message)
    assert "Bug: injected" in str(warning.message)
    assert not re.search("secret|31337|test_compiler_failures", script.read_text())
    with pytest.raises((Bug, BackendCompilerFailed), match="injected"):
        runpy.run_path(script)
    return script


def update(secret, total):
    total += secret.sum(0)
    return secret.T * 0.125


@pytest.mark.parametrize("step", ["canonicalize", "find_kernels", "auto_schedule", "emit_module"])
def test_jit_falls_back_to_numpy(break_in, step):
    mend = break_in(step)
    jitted, total = axloom.jit(update), np.zeros(3)
    with pytest.warns(CompilerFailureWarning, match="update runs in plain NumPy") as caught:
        for rows in (2, 2, 5):
            x = np.full((rows, 3), 31337.0)
            np.testing.assert_array_equal(jitted(x, total), x.T / 8)
    assert (total == 9 * 31337).all()
    script = assert_one_warning_with_a_reproducer(caught)
    mend()
    runpy.run_path(script)


def test_code_that_aotautograd_cannot_trace_runs_in_eager():
    def program(flat, square):
        flat.mul_(2)
        return square.float() + 1

    def arguments():
        flat = torch.ones(4)
        return flat, flat.view(torch.int32).view(2, 2)

    with pytest.warns(FallbackWarning, match="AOTAutograd failed to trace it"):
        result = torch.compile(program, backend="axloom")(*arguments())
    assert torch.equal(result, program(*arguments()))
    with pytest.raises(Exception, match="FallbackError: this code cannot be compiled: AOT"):
        torch.compile(program, backend="axloom", options={"strict": True})(*arguments())


@pytest.mark.parametrize(
    ("step", "owner", "dynamic"),
    [
        ("lower", Lowerer, True),
        ("emit_module", cpu, False),
        ("mark_cheap_values", training, False),
    ],
)
def test_torch_falls_back_to_eager_forward_and_backward(break_in, step, owner, dynamic):
    def program(secret, total):
        scaled = secret.reshape(-1) * torch.tensor([31337.0])
        return update(secret.detach(), total), scaled.clamp(max=float("inf")).double()

    mend, total = break_in(step, owner), torch.zeros(3)
    compiled = torch.compile(program, backend="axloom", dynamic=dynamic)
    x = torch.full((2, 3), 2.0, requires_grad=True)
    with pytest.warns(CompilerFailureWarning, match="eager") as caught, torch.enable_grad():
        for _ in range(2):
            transposed, scaled = compiled(x, total)
            scaled.sum().backward()
    assert (transposed == 0.25).all() and (total == 8).all() and (x.grad == 2 * 31337).all()
    script = assert_one_warning_with_a_reproducer(caught)
    mend()
    runpy.run_path(script)


def test_torch_falls_back_in_inference(break_in):
    break_in("find_kernels")
    x, total = torch.ones(2, 3), torch.zeros(3)
    with pytest.warns(CompilerFailureWarning):
        assert torch.equal(torch.compile(update, backend="axloom")(x, total), x.T / 8)
    assert (total == 2).all()


def test_strict_raises_and_names_the_script(break_in):
    break_in("find_kernels")
    with pytest.raises(FallbackError, match="Bug: injected") as error:
        axloom.jit(update, strict=True)(np.ones((2, 3)), np.ones(3))
    assert isinstance(error.value.__cause__, Bug) and script_in(error.value).exists()
    with pytest.raises(RuntimeError, match=r"FallbackError.*Bug: injected"):
        torch.compile(torch.exp, backend="axloom", options={"strict": True})(torch.ones(3))


@pytest.mark.parametrize("error", [ScheduleError, KernelError, MemoryError, KeyboardInterrupt])
def test_other_errors_are_not_taken_for_bugs(break_in, tmp_path, error):
    break_in("find_kernels", error=error)
    with pytest.raises(error, match="injected"):
        axloom.jit(update)(np.ones((2, 3)), np.ones(3))
    assert not list(tmp_path.glob("failure-*"))


def test_the_script_goes_elsewhere_if_the_cache_cannot_be_written(break_in, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    break_in("find_kernels")
    with pytest.warns(CompilerFailureWarning) as caught:
        axloom.jit(update)(np.ones((2, 3)), np.ones(3))
    assert_one_warning_with_a_reproducer(caught)


def symbolic(**options):
    jitted = axloom.jit(lambda x: (x * 2).sum(), **options)
    assert [jitted(np.ones(n)) for n in (4, 5)] == [8, 10]
    return jitted


def test_a_failed_replanning_keeps_the_earlier_plan(break_in):
    jitted, strict, large = symbolic(), symbolic(strict=True), np.ones(1 << 20)
    break_in("find_kernels")
    # The suite makes the warning an error, and nothing may swallow that.
    with pytest.raises(CompilerFailureWarning):
        jitted(large)
    with pytest.warns(CompilerFailureWarning, match="smaller sizes") as caught:
        assert [jitted(large), jitted(large[1:])] == [2 << 20, (2 << 20) - 2]
    assert_one_warning_with_a_reproducer(caught)
    with pytest.raises(FallbackError):
        strict(large)


def rebuilt(graph, monkeypatch):
    graphs = []
    monkeypatch.setattr(pipeline, "generate", lambda graph, *_: graphs.append(graph))
    exec(pipeline.reproducer(graph, Options(), TorchHost()), {})
    return graphs[0]


@pytest.mark.parametrize("name", ["symbolic", "row reductions", "padding", "scatter"])
def test_a_script_builds_the_same_graph(monkeypatch, name):
    graph = sample(name)[0].graph
    assert format_graph(rebuilt(graph, monkeypatch)) == format_graph(graph)


def test_a_users_text_stays_text(monkeypatch):
    text = "'\\\"\nraise SystemExit\n"
    build = GraphBuilder()
    build.origin = Origin(text)
    x = build.input(text, [build.symbol(text, 3)], DType.FLOAT32)
    graph = rebuilt(build.finish([build.pin(build.map(x.shape, lambda i: -x[i]))]), monkeypatch)
    names = graph.inputs[0].name, graph.symbols[0].name, graph.nodes[0].origins[0].operation
    assert names == (text, text, text)


def test_the_most_axes_compile():
    x = torch.randn(2, *[1] * 62, 3)
    fn = torch.compile(lambda x: x * 2, backend="axloom", options={"strict": True})
    assert torch.equal(fn(x), x * 2)


@pytest.mark.parametrize(
    ("shape", "message"),
    [([1] * 65, r"65 axes.*limit is 64\n.*x\.clone"), ([2], "3 operations.*limit is 2")],
)
def test_code_past_a_limit_is_refused_before_it_is_traced(break_in, monkeypatch, shape, message):
    def program(x):
        return x.clone() if x.dim() > 1 else x.sin().cos().exp()

    monkeypatch.setattr(eager, "_MOST_OPERATIONS", 2)
    break_in("aot_module_simplified", capture)
    x = torch.ones(shape)
    with pytest.warns(FallbackWarning, match=message):
        assert torch.equal(torch.compile(program, backend="axloom")(x), program(x))
    with pytest.raises(RuntimeError, match=message), warnings.catch_warnings(action="error"):
        torch.compile(program, backend="axloom", options={"strict": True})(x)
