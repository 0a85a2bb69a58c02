"""PyTorch's precompilation saves and loads axloom's code, or refuses clearly."""

import io
from dataclasses import replace
from unittest import mock

import pytest
import torch
from numpy_harness import run_python
from torch import nn

from axloom import pipeline
from axloom.errors import AxloomError
from axloom.frontend.torch import capture
from axloom.runtime import cache


def saved(function, *args, **settings):
    compiled = torch.compile(function, backend="axloom", fullgraph=True, **settings)
    compiled = compiled.aot_compile((args, {}))
    return type(compiled).serialize(compiled).serialized_data


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads as on another machine: with an empty cache, and tracing nothing."""

    def load(data):
        torch.compiler.reset()
        monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(capture, "aot_module_simplified", None)
        return torch.compiler.load_compiled_function(io.BytesIO(data))

    return load


def apply(model, x):
    return model(x).logcumsumexp(-1)


def update(x, y):
    x.add_(1)
    return y[1:] * 2


def test_training_with_symbolic_sizes_needs_no_compilation(load):
    model = nn.Linear(4, 6)
    loaded = load(saved(apply, model, torch.randn(3, 4), dynamic=True))
    with mock.patch.object(pipeline, "fuse", side_effect=AssertionError):
        for x in (torch.randn(3, 4), torch.randn(7, 4)):
            results = loaded(model, x), apply(model, x)
            torch.testing.assert_close(*results)
            gradients = (torch.autograd.grad(y.sin().sum(), model.weight) for y in results)
            torch.testing.assert_close(*gradients)


def test_a_call_that_overlaps_runs_the_saved_graph_in_eager(load):
    loaded, x = load(saved(update, torch.zeros(3), torch.ones(3))), torch.zeros(3)
    assert loaded(x, torch.ones(3)).tolist() == [2, 2]
    assert loaded(x, x[:]).tolist() == [4, 4]


def wide_product(x):
    with torch.autocast("cpu", enabled=False):
        return torch.linalg.matrix_exp(x) @ x.logcumsumexp(0)


def test_loaded_fallbacks_ignore_the_callers_autocast(load):
    x = torch.randn(4, 4)
    with torch.autocast("cpu"):
        loaded = load(saved(wide_product, x))
        torch.testing.assert_close(loaded(x), wide_product(x))


def test_another_cpu_compiles_again(load, monkeypatch):
    data, own = saved(update, torch.zeros(3), torch.ones(3)), pipeline.host_target
    monkeypatch.setattr(pipeline, "host_target", lambda n: replace(own(n), l2_bytes=123 << 10))
    with mock.patch.object(pipeline, "fuse", side_effect=pipeline.fuse) as fuse:
        assert load(data)(torch.zeros(3), torch.ones(3)).tolist() == [2, 2]
    assert fuse.called


def test_another_version_or_a_damaged_file_is_refused(load, monkeypatch):
    data = saved(update, torch.zeros(3), torch.ones(3))
    with pytest.raises(AxloomError, match="damaged"):
        load(data.replace(b"CallChecks", b"CallCheckz"))
    monkeypatch.setattr(cache, "_compiler_digest", lambda: "another")
    with pytest.raises(AxloomError, match="another version of axloom"):
        load(data)


@torch.compiler.allow_in_graph
def opaque(x):
    return x * 2


def calls_opaque(x):
    return opaque(x)


def test_what_cannot_be_saved_still_runs():
    x = torch.ones(2)
    compiled = torch.compile(calls_opaque, backend="axloom", fullgraph=True).aot_compile(((x,), {}))
    assert compiled(x).tolist() == [2, 2]
    with pytest.raises(AxloomError, match=r"cannot be saved: .*opaque"):
        type(compiled).serialize(compiled)


SCRIPT = """
import sys, torch
from torch._dynamo.precompile_context import PrecompileContext
from torch._dynamo.utils import counters
from axloom.runtime import cache

cache._compiler_digest = lambda: sys.argv[1]
torch._dynamo.config.caching_precompile = True

def halves(x):
    y = x.exp()
    torch._dynamo.graph_break()
    return y.logcumsumexp(-1) + 1

x = torch.randn(5)
torch.testing.assert_close(torch.compile(halves, backend="axloom")(x), halves(x))
PrecompileContext.save_to_dynamo_cache()
print(counters["stats"]["unique_graphs"])
"""


@pytest.mark.slow
def test_caching_precompile_skips_dynamo_until_the_version_changes(tmp_path):
    (script := tmp_path / "serve.py").write_text(SCRIPT)
    folder = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "torch")}
    graphs = [run_python(str(script), version, **folder) for version in ("1", "1", "2")]
    assert graphs == ["2", "0", "2"]
