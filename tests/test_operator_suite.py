"""Every lowering has a case in benchmarks/operator_suite.py, so that `make bench-ops` times it."""

import importlib
import math
import warnings
from pathlib import Path

import numpy as np
import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import axloom
from axloom.frontend.numpy import dispatch
from axloom.frontend.numpy.guards import History
from axloom.frontend.numpy.operations.elementwise import UFUNCS
from axloom.frontend.numpy.operations.registry import LOWERINGS, UFUNC_METHODS
from axloom.frontend.recognition import INTRINSICS
from axloom.frontend.torch.aten.decompositions import DECOMPOSED, OWN_DECOMPOSITIONS
from axloom.frontend.torch.lowerings.registry import _LOWERINGS

ADVICE = "Add a call of each to a family in benchmarks/operator_suite.py."
ONLY_WHEN_TRACED = """
    aten::_native_batch_norm_legit_functional aten::_fused_rms_norm aten::_fused_rms_norm_backward
    aten.true_divide prims.view_of prims.broadcast_in_dim
    transformers::grouped_mm_fallback transformers::grouped_mm_fallback_backward
"""
"""Cases reach these only through tracing or a decomposition, and eager runs others."""


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    with warnings.catch_warnings(action="ignore"):
        yield importlib.import_module("operators")


def test_every_lowering_of_pytorch_has_a_case(sweep):
    reached = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            reached.update((op, op.overloadpacket, op.name(), op._schema.name))
            return op(*args, **kwargs or {})

    for trial in sweep.trials_of(only={"torch", "small"}):
        code, _ = sweep.code_of(trial, seed=0)
        with Recorder():
            sweep.reference_of(trial, code)
    missing = set(map(str, {*_LOWERINGS, *DECOMPOSED, *OWN_DECOMPOSITIONS} - reached)) - {
        *ONLY_WHEN_TRACED.split()
    }
    # The operators that axloom defines stand for random numbers and for users' kernels.
    assert not sorted(name for name in missing if not name.startswith("axloom")), ADVICE


def test_every_lowering_of_numpy_has_a_case(sweep, monkeypatch):
    reached, lowering_of = set(), dispatch.lowering_of

    def recorded(function):
        is_method = isinstance(getattr(function, "__self__", None), np.ufunc)
        reached.add(function.__name__ if is_method else function)
        return lowering_of(function)

    monkeypatch.setattr(dispatch, "lowering_of", recorded)
    for trial in sweep.trials_of(only={"numpy", "small"}):
        code, _ = sweep.code_of(trial, seed=0)
        assert axloom.jit(code.function).trace(code.args, {}, History()).graph, trial.case
    missing = {*LOWERINGS, *UFUNCS, *UFUNC_METHODS} - reached - {"__call__", *INTRINSICS.values()}
    assert not sorted(map(str, missing)), ADVICE


def test_the_sweep_reports_a_wrong_answer(sweep, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["operators.py", "hardswish", "np.hypot", "--only", "small"])
    monkeypatch.setenv("AXLOOM_CACHE_DIR", "")
    assert not sweep.main()
    assert "torch activations small backward: F.hardswish(x)" in capsys.readouterr().out
    monkeypatch.setattr(axloom, "jit", lambda strict: lambda function: np.add)
    assert sweep.main()
    assert "np.hypot(x, y)  # FAILED: result 0 of axloom differs" in capsys.readouterr().out


def test_a_slow_case_counts_its_middle_timing_or_any_failure(sweep, monkeypatch):
    noisy, slow, flaky, fast = sweep.trials_of(only={"numpy", "small"})[:4]
    ours = {noisy: [0.5, 9, 0.8], slow: [2, 0.5, 4], flaky: [1, math.inf, 1]}

    def measure(trial, options, at_length):
        return sweep.Outcome(trial, "", 1, ours[trial].pop())

    monkeypatch.setattr(sweep, "measure", measure)
    first = [sweep.Outcome(trial, "", 1, 5) for trial in ours] + [sweep.Outcome(fast, "", 1, 1)]
    assert [each.ours for each in sweep.confirmed(first, None)] == [0.8, 2, math.inf, 1]
