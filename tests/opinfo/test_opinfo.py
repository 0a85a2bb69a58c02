"""A slice of `make opinfo`, and proof that its checks can fail."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from op_checks import Outcome, check_batch
from op_coverage import Coverage
from op_judging import Reference, complaints
from op_random import random_complaints
from op_report import report
from op_runs import in_eager, observe
from op_samples import Sample
from op_workers import Worker, WorkerLost

from axloom import pipeline
from axloom.frontend.torch.lowerings import registry

SLICE = """
    add addmm as_strided.partial_views cdist cumsum gather index_put masked_scatter pow softmax sort
    scatter_reduce.mean var grid_sampler_2d nn.functional.avg_pool2d nn.functional.conv_transpose2d
    nn.functional.dropout nn.functional.embedding_bag nn.functional.layer_norm empty_strided
    aten.randperm.default aten.atan2.out
"""


def opinfo(*arguments):
    """In a process of its own, since importing `op_db` changes PyTorch's settings."""
    command = [sys.executable, Path(__file__).with_name("run_opinfo.py"), *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_slice_through_torch_compile():
    run = opinfo(*SLICE.split(), "--samples", "2", "--route", "dynamo")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "21 operators ran natively, and 1 with a fallback" in run.stdout


def sample_of(function, *args, gradients=False):
    return Sample(0, function, (args, {}), gradients)


def aspects(right, wrong, *args, gradients=False):
    sample = sample_of(right, *args, gradients=gradients)
    (run,) = observe(in_eager(wrong), [sample])
    return set(complaints(Reference(sample), run))


X = torch.linspace(-3, 3, 12).view(3, 4)


@pytest.mark.parametrize(
    "wrong, expected",
    [
        (lambda x: x.double().sin().float(), set()),
        (lambda x: x.sin() * (1 + 4e-6), {("output 0", "values")}),
        (lambda x: x.sin().where(x < 3, torch.nan), {("output 0", "values")}),
        (lambda x: x.sin().double(), {("output 0", "dtype")}),
        (lambda x: x.sin().T, {("output 0", "shape")}),
        (lambda x: x.T.contiguous().T.sin(), {("output 0", "strides")}),
        (lambda x: x.sin_().clone(), {("input 0", "values")}),
        (lambda x: x.sin_(), {("input 0", "values"), ("output 0 and input 0", "storage")}),
        (lambda x: (x.sin(), x), {("outputs", "number")}),
    ],
)
def test_each_kind_of_difference_is_noticed(wrong, expected):
    assert aspects(torch.sin, wrong, X) == expected


def test_a_wrong_gradient_is_noticed():
    x = X.clone().requires_grad_()
    found = aspects(torch.sin, lambda x: x.detach().sin() + (x - x.detach()), x, gradients=True)
    assert found == {("gradient 0", "values")}


def test_a_jump_is_no_rounding_error():
    found = aspects(torch.floor, lambda x: (x - 1e-6).floor(), torch.tensor([3.0]))
    assert found == {("output 0", "values")}


@pytest.mark.parametrize(
    "other, expected",
    [
        (lambda x: 1 - torch.rand_like(x), set()),
        (lambda x: torch.rand_like(x) * 0.8, {"distribution"}),
        (lambda x: torch.rand(()).expand_as(x), {"distribution"}),
        (lambda x: torch.rand(3, 4, generator=OWN_GENERATOR), {"seed"}),
    ],
)
def test_random_operators_are_judged_by_distribution(other, expected):
    found = random_complaints(in_eager(other), sample_of(torch.rand_like, X), ["output 0"])
    assert {aspect for _, aspect in found} == expected


OWN_GENERATOR = torch.Generator()


def checked(function, route="aot"):
    outcome, coverage = Outcome("", ""), Coverage()
    with coverage.recording():
        check_batch([Reference(sample_of(function, x)) for x in (X, X[0])], route, outcome)
    outcome.forbidden = coverage.forbidden
    return outcome


@pytest.mark.parametrize("route", ["aot", "dynamo"])
def test_a_wrong_lowering_fails(route):
    table, aten = registry._LOWERINGS, torch.ops.aten
    assert checked(torch.sin, route).passed == 2
    with mock.patch.dict(table, {aten.sin: table[aten.cos]}):
        assert len(checked(torch.sin, route).failed) == 2


def test_a_failure_of_the_compiler_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pipeline, "fuse", None)
    assert len(checked(torch.sin).failed) == 2


def test_what_aot_eager_gets_wrong_is_set_aside():
    outcome = checked(lambda x: torch.nn.functional.dropout(x, training=False))
    assert (len(outcome.set_aside), outcome.failed) == (2, [])


def test_a_core_operator_may_not_fall_back():
    assert report([checked(torch.nonzero)], is_complete=False)
    with mock.patch.dict(registry._LOWERINGS, {torch.ops.aten.sin: None}):
        assert not report([checked(torch.sin)], is_complete=False)


def test_a_complete_run_must_reach_every_core_operator(capsys):
    assert not report([checked(torch.sin)], is_complete=True)
    assert "NEVER RAN aten.cos.default" in capsys.readouterr().out


def work(job, on_progress):
    if job == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if job == "hang":
        time.sleep(60)
    return job


@pytest.mark.parametrize("job, problem", [("die", "code -9"), ("hang", "no progress")])
def test_a_lost_worker_is_replaced(job, problem):
    worker = Worker(work, patience=2)
    with pytest.raises(WorkerLost, match=problem):
        worker.run(job)
    assert worker.run("next") == "next"
    worker.stop()
