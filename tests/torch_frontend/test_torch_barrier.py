import pytest
import torch
from numpy_harness import run_python
from torch_harness import trace

from axloom import barrier, explain


def divided(x):
    return barrier(x.exp()).sin()


def test_in_eager_it_returns_its_argument():
    x = torch.ones(3)
    assert barrier(x) is x


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_other_back_ends_see_an_identity(backend):
    x = torch.randn(8)
    assert torch.equal(torch.compile(divided, backend=backend, fullgraph=True)(x), x.exp().sin())


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_reaches_the_graph(dynamic):
    assert len(trace(divided, torch.randn(8), dynamic=dynamic).graph.barriers) == 1


def test_it_parts_what_would_be_one_kernel():
    x = torch.randn(64, 64)
    assert len(explain(lambda x: x.exp().sin(), x).kernels) == 1
    assert [kernel.operations for kernel in explain(divided, x).kernels] == [("exp",), ("sin",)]


def test_its_first_use_in_a_process_is_traced_without_a_break_or_a_recompilation():
    script = """
import axloom, torch
compiled = torch.compile(lambda x: axloom.barrier(x + 1) * 2, backend="aot_eager", fullgraph=True)
compiled(torch.ones(1))
import axloom.pipeline
with torch.compiler.set_stance("fail_on_recompile"):
    print(compiled(torch.ones(1)).item())
"""
    assert run_python("-c", script) == "4.0"


def test_a_plain_alias_is_no_barrier():
    assert not trace(lambda x: torch.ops.aten.alias(x.exp()).sin(), torch.randn(8)).graph.barriers


def test_values_and_gradients_are_those_of_eager(compiler):
    compiler.check(divided, torch.randn(5, 7).T.requires_grad_(), gradients=True)


def test_it_shares_memory_with_its_argument_as_in_eager(compiler):
    def fn(x):
        y = x.exp()
        z = barrier(y)
        before = z * 2
        z.add_(1)
        barrier(x).mul_(3)
        return before, y * 5, z * 7

    compiler.check(fn, torch.randn(5, 7))
