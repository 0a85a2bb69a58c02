import copy

import pytest
import torch
from torch import nn

import axloom
from axloom.errors import FallbackError

pytestmark = pytest.mark.usefixtures("fresh_torch")


def sorted_sums(x, bias):
    y = (x + bias).exp()
    z = y.logcumsumexp(-1)
    return z.sum(-1)


def line(offset):
    return f"{__file__}:{sorted_sums.__code__.co_firstlineno + offset}"


def test_the_text_gives_operations_lines_bytes_and_fallbacks():
    report = axloom.explain(sorted_sums, torch.randn(16, 64), torch.randn(64))
    (fallback,) = report.fallbacks
    assert fallback.reason
    assert str(report).splitlines() == [
        "2 kernels, 1 fallback, 12.3 KiB moved",
        "",
        "kernel 1: add, exp",
        f"  {line(1)}  y = (x + bias).exp()",
        "  reads 4.2 KiB, writes 4.0 KiB",
        "",
        "fallback: logcumsumexp",
        f"  {line(2)}  z = y.logcumsumexp(-1)",
        f"  left to the framework: {fallback.reason}",
        "",
        "kernel 2: sum",
        f"  {line(3)}  return z.sum(-1)",
        "  reads 4.0 KiB, writes 64 B",
    ]


def test_only_the_part_of_a_tensor_that_is_read_counts():
    (kernel,) = axloom.explain(lambda x: x[:2].double(), torch.randn(100, 8)).kernels
    assert (kernel.bytes_read, kernel.bytes_written) == (64, 128)


def test_the_graphs_around_a_break_are_reported_as_they_ran():
    def fn(x):
        y = x.exp()
        if y.sum() > 0:
            return y.sin()
        return y.cos()

    operations = [name for k in axloom.explain(fn, torch.randn(8)).kernels for name in k.operations]
    assert operations == ["exp", "sum", "gt", "sin"]


def test_one_graph_is_compiled_but_not_run():
    log = []

    def fn(x, index):
        log.append("ran")
        x.add_(1)
        return x[index] + torch.rand(1) + torch.poisson(torch.ones(1))

    x, state = torch.zeros(8), torch.get_rng_state()
    report = axloom.explain(fn, x, torch.tensor([99]))
    assert report.kernels
    assert [fallback.operation for fallback in report.fallbacks] == ["poisson"]
    assert (log, x.tolist()) == ([], [0] * 8)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_module_in_training_keeps_its_buffers_and_its_hooks_are_reported(compiled):
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    module.register_forward_pre_hook(lambda _, args: args[0].sin())
    before = copy.deepcopy(module.state_dict())
    with torch.enable_grad():
        subject = torch.compile(module, backend="axloom") if compiled else module
        report = axloom.explain(subject, torch.randn(8, 4))
    assert {"sin", "addmm"} <= {name for kernel in report.kernels for name in kernel.operations}
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_function_without_tensor_arguments_is_reported_whole():
    def ramp():
        return torch.arange(8.0).exp()

    def wave():
        return torch.arange(9.0).sin()

    report = axloom.explain(lambda: (ramp(), wave()))
    assert {"exp", "sin"} <= {name for kernel in report.kernels for name in kernel.operations}


def test_a_function_with_a_break_runs_once_and_every_piece_is_reported():
    def piece(x):
        return x.add_(1)

    def fn(x):
        for _ in range(3):
            piece(x)
            torch._dynamo.graph_break()

    x = torch.zeros(4)
    report = axloom.explain(fn, x)
    assert x.tolist() == [3] * 4
    assert sum("add" in kernel.operations for kernel in report.kernels) == 3


def test_explaining_leaves_compiled_code_in_place_where_pytorch_cannot_isolate_it(monkeypatch):
    def fn(x):
        return x.exp()

    compile_, x = torch.compile, torch.ones(4)
    compiled = compile_(fn, backend="axloom")
    compiled(x)
    monkeypatch.setattr(
        torch,
        "compile",
        lambda fn, backend, dynamic: compile_(fn, backend=backend, dynamic=dynamic),
    )
    assert len(axloom.explain(fn, x).kernels) == 1
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)


def test_explaining_a_function_many_times_keeps_working():
    for size in range(2, 12):
        (kernel,) = axloom.explain(lambda x: -x, torch.randn(size)).kernels
        assert kernel.bytes_written == 4 * size


def test_strict_names_the_operation_and_its_line():
    with pytest.raises(FallbackError, match="logcumsumexp cannot be compiled") as error:
        axloom.explain(sorted_sums, torch.randn(16, 64), torch.randn(64), strict=True)
    assert f"{line(2)}  z = y.logcumsumexp(-1)" in str(error.value)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"fast": True}, ValueError, "'fast'; the options are disable, freeze, precision, strict"),
        ({"disable": ["fuse"]}, ValueError, "'fuse'; the passes are fusion, inlining, compaction"),
        ({"disable": True}, TypeError, "a list of pass names"),
        ({"strict": "no"}, TypeError, "True or False"),
    ],
)
def test_a_bad_option_says_what_is_valid(options, kind, message):
    with pytest.raises(kind, match=message):
        axloom.explain(torch.exp, torch.ones(1), **options)


def test_only_callables_are_explained():
    with pytest.raises(TypeError, match="a function or a module, not Tensor"):
        axloom.explain(torch.ones(1))


def test_a_running_total_is_rounded_in_its_own_kernel(fresh_torch):
    (kernel,) = axloom.explain(lambda x: x.cumsum(1) * 2, torch.randn(300, 1000)).kernels
    assert kernel.bytes_written == 300 * 1000 * 4


def test_the_text_and_the_page_shorten_atens_names():
    def attend(x, weight):
        q = torch.layer_norm(x, [32]) @ weight
        return nn.functional.scaled_dot_product_attention(q, q, q)

    args = torch.randn(2, 4, 256, 32), torch.randn(32, 32)
    report = axloom.explain(attend, *args)
    assert "native_layer_norm" in report.kernels[0].operations
    assert "kernel 1: layer_norm, " in str(report) and "not fused: `attention`" in str(report)
    for shown in report, axloom.plan(attend, *args, mesh=axloom.Mesh(data=2)):
        text = str(shown) + shown._repr_html_()
        assert "native_layer_norm" not in text and "flash_attention" not in text


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_module_that_pytorch_does_not_trace_is_named_with_its_switch(kind):
    layer, x = kind(4, 4), torch.randn(2, 3, 4)
    for function in (layer, lambda x: layer(x.sin())[0].cos()) * 2:
        assert "not compiled: PyTorch does not trace nn.LSTM" in str(axloom.explain(function, x))
    with pytest.raises(FallbackError, match="allow_rnn = True"):
        axloom.explain(layer, x, strict=True)
    with torch._dynamo.config.patch(allow_rnn=True):
        report = axloom.explain(layer, x, strict=True)
    assert report.kernels and "not compiled" not in str(report)
