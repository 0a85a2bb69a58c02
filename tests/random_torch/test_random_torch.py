"""A few seeds of the fuzzer, and that it finds and shrinks what a wrong back end does."""

import math
import os
import signal
from dataclasses import replace

import fuzz_torch
import pytest
import torch
from fuzz_torch import check_seed
from random_writes import Call, Writes, check_writes
from torch_check import judge
from torch_drawing import programs
from torch_inputs import Input
from torch_program import Line, Program
from torch_undefined import Unsuitable
from torch_worker import Died, Worker
from torch_writes import judge_writes

from axloom import pipeline


def program_of(*texts, **inputs):
    lines = tuple(Line(f"v{number}", text) for number, text in enumerate(texts))
    return Program(inputs, lines, (lines[-1].name,))


def computing(*texts):
    """A back end that ignores the graph, and runs these lines."""

    def backend(graph, examples):
        names = {f"x{number}": None for number in range(len(examples))}
        return program_of(*texts, **names).function()

    return backend


def wrong_past_four_columns(graph, examples):
    """Flips only rows that are short."""
    for node in graph.graph.find_nodes(op="call_method", target="flip"):
        if node.meta["example_value"].shape[-1] > 4:
            node.target, node.args = "clone", node.args[:1]
    graph.recompile()
    return graph.forward


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("seed", [*range(8), 76, 114, 2056, 3042, 5214, 5660])
def test_writes_through_views_are_eagers(seed):
    verdict = judge_writes(seed)
    assert not verdict.failure, verdict.details


def test_a_back_end_that_rewrites_whole_arguments_is_noticed():
    assert any("it stored to" in judge_writes(seed, "aot_eager").details for seed in range(8))


@pytest.mark.parametrize("seed", range(20))
def test_agrees_with_eager(seed):
    outcome = check_seed(seed, shrinks=False)
    assert not outcome.verdict.failure, f"{outcome.verdict.details}\n{outcome.program}"
    assert outcome.verdict.counts["calls"] >= 1


def test_a_seed_always_draws_the_same_program():
    assert [next(programs(seed)) for seed in range(5)] == [next(programs(n)) for n in range(5)]


ROWS = Input((30, 700))
HALVES = Input((30, 700), torch.bfloat16)


@pytest.mark.parametrize(
    ("x", "right", "wrong", "failure"),
    [
        (ROWS, "x0 / 3", "x0 * (1 / 3)", "values"),
        (ROWS, "x0.exp()", "x0.exp() * (1 + 3e-6)", "values"),
        (ROWS, "x0.sum(1)", "x0[:, 1:].sum(1)", "values"),
        (ROWS, "x0.tanh() > 0.5", "x0.tanh() > 0.501", "values"),
        (ROWS, "x0 * -0.0", "x0 * 0.0", "values"),
        (ROWS, "x0.half().float()", "x0.clone()", "values"),
        (ROWS, "x0.add_(1) * 2", "(x0 + 1) * 2", "values"),
        (ROWS, "x0.clone()", "x0", "aliasing"),
        (ROWS, "x0.T * 2", "(x0.T * 2).contiguous()", "strides"),
        (ROWS, "x0 * 2", "x0.double() * 2", "dtype"),
        (HALVES, "x0.sum(1)", "sum(x0.unbind(1))", "values"),
        (replace(ROWS, requires_grad=True), "x0 * x0", "x0 * x0.detach()", "values"),
        (replace(ROWS, values="special"), "x0.amax(1)", "x0.nan_to_num(0, inf).amax(1)", "values"),
        (replace(ROWS, values="whole"), "x0.argmax(1)", "699 - x0.flip(1).argmax(1)", "values"),
        (
            replace(ROWS, values="shifted"),
            "x0.var(1, correction=0)",
            "(x0 * x0).mean(1) - x0.mean(1) ** 2",
            "values",
        ),
        (ROWS, "x0.sum(1)", "x0.flip(1).sum(1)", None),
        (ROWS, "x0.exp()", "x0.double().exp().float()", None),
        (ROWS, "x0.softmax(1).sum(1) > 1", "x0.softmax(1).flip(1).sum(1) > 1", None),
        (
            Input((3000, 12), values="whole"),
            "1 / torch.var_mean(x0, 1)[1] == inf",
            "1 / x0.mean(1) == inf",
            None,
        ),
        (HALVES, "x0.sum(1)", "x0.double().sum(1).bfloat16()", None),
    ],
)
def test_only_rounding_is_allowed(x, right, wrong, failure):
    verdict = judge(program_of(right, x0=x), computing(wrong))
    assert verdict.failure == failure, verdict.details


@pytest.mark.parametrize("text", ["(x0 / 0).long()", "x0.add_(x0.T)", "x0 @ x0[1:]"])
def test_a_program_without_a_defined_result_is_not_judged(text):
    with pytest.raises(Unsuitable):
        judge(program_of(text, x0=Input((4, 4))))


def test_a_fault_is_shrunk(monkeypatch):
    program = program_of(
        *("x0.tanh()", "v0 * x1", "v1.sum(0)", "x1.mul_(2)", "v2.flip(-1)", "v4 + v3"),
        x0=Input((3, 7, 24), torch.float16, "special", order=(2, 0, 1), step=2),
        x1=Input((7, 24), torch.float64, offset=1),
    )
    monkeypatch.setattr(fuzz_torch, "draw", lambda *_: replace(program, target={"cores": 3}))
    outcome = check_seed(0, backend=wrong_past_four_columns)
    assert outcome.verdict.failure == "values"
    (line,), (x,) = outcome.program.lines, outcome.program.inputs.values()
    assert line.text.endswith(".flip(-1)")
    assert x == Input(x.shape) and math.prod(x.shape) == 5
    assert outcome.program.target == {}


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_printed_script_stands_alone(is_wrong, monkeypatch, capsys):
    program = program_of("x0.flip(-1) * x1", x0=Input((2, 6), values="special"), x1="x0[0]")
    script = replace(program, resizings=({6: 3},), target={"cores": 3}).script()
    if is_wrong:
        script = script.replace('"axloom"', "wrong")
    monkeypatch.setattr(pipeline, "host_target", pipeline.host_target)  # The script replaces it.
    exec(script, {"__name__": __name__, "wrong": wrong_past_four_columns})
    assert capsys.readouterr().out.count("result 0\ndiffers") == is_wrong


def test_a_worker_that_dies_is_replaced():
    worker = Worker()
    try:
        first = worker(os.getpid)
        with pytest.raises(Died, match="status -9"):
            worker(crash)
        assert worker(os.getpid) not in (first, os.getpid())
    finally:
        worker.close()


def test_a_triangle_of_a_view_whose_size_only_a_guard_fixes_stores_only_its_zeros():
    lines = ("v0 = a0.narrow(-1,1,1).split(2)[-1]", "v0[:9:3].triu_()", "v0[v0>3]=8")
    sizes = [(3, 3, 6), (4, 3, 4), (4, 4, 4)]
    calls = tuple(Call((shape, shape[-1:]), "float32", 1, 0, "") for shape in sizes)
    program = Writes("torch", lines, calls)
    assert check_writes(program, torch.compile(program.function(), backend="axloom")) == 0
