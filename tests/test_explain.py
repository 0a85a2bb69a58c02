import doctest

import pytest
import torch

import axloom
from axloom import api
from axloom.errors import FallbackError

pytestmark = pytest.mark.usefixtures("fresh_torch")


def sorted_sums(x, bias):
    y = (x + bias).exp()
    z = y.sort(-1).values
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
        "fallback: sort",
        f"  {line(2)}  z = y.sort(-1).values",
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


def test_explaining_a_function_many_times_keeps_working():
    for size in range(2, 12):
        (kernel,) = axloom.explain(lambda x: -x, torch.randn(size)).kernels
        assert kernel.bytes_written == 4 * size


def test_the_example_in_the_docstring():
    results = doctest.testmod(api)
    assert results.attempted > 0
    assert results.failed == 0


def test_strict_names_the_operation_and_its_line():
    with pytest.raises(FallbackError, match="sort cannot be compiled") as error:
        axloom.explain(sorted_sums, torch.randn(16, 64), torch.randn(64), strict=True)
    assert f"{line(2)}  z = y.sort(-1).values" in str(error.value)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"fast": True}, ValueError, "'fast'; the options are disable, freeze, strict"),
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
