"""Races engines on one model, for `axloom bench` and the benchmarks.

No engine is timed until its answer has been checked against the reference.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import math
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from axloom import api
from axloom.cli import WrongAnswer, one_line
from axloom.cli.subjects import Code
from axloom.interruptions import reraise_interruption
from axloom.nesting import arrays_in, leaves
from axloom.progress import step

TOLERANCE = 5e-4
"""The largest error of a right answer: a share of the largest float, or of the integers' count."""
_TOLERATED_ROUNDINGS = 16
"""A 16-bit float may instead be off by this many times its epsilon."""

BoundCall: TypeAlias = Callable[[], Any]


class Engine(NamedTuple):
    prepare: Callable[[Any], BoundCall]
    """Binds a model to its arguments. The first call may compile."""
    packages: tuple[str, ...] = ()


@dataclass
class Race:
    reference: str
    errors: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    first_seconds: dict[str, float] = field(default_factory=dict)
    """The time to prepare each engine and make its first call."""
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"axloom's answer agrees with {self.reference}.", ""]
        lines.append(f"{'engine':<15}{'time':>13}{'/ axloom':>10}{'error':>10}")
        for name, seconds in sorted(self.seconds.items(), key=lambda each: each[1]):
            error = f"{self.errors[name]:.1e}" if name in self.errors else ""
            ratio = seconds / self.seconds["axloom"]
            lines.append(f"{name:<15}{seconds * 1e3:>10.3f} ms{ratio:>9.2f}x{error:>10}".rstrip())
        lines += (f"{name} was skipped: {why}" for name, why in self.skipped.items())
        return "\n".join(lines)


def race(
    model: object,
    expected: ReferenceAnswer,
    engines: Mapping[str, Engine],
    rounds: int,
    required: Container[str] = (),
    unchecked: Mapping[str, BoundCall] = {},
) -> Race:
    """Times `engines` and the `unchecked` calls. An engine that fails or gives a wrong answer is
    skipped, unless it is `required`."""
    result, calls = Race(expected.source), dict(unchecked)
    for name, engine in engines.items():
        if missing := missing_packages(engine):
            result.skipped[name] = f"it needs {' and '.join(missing)}"
            continue
        step(f"compiling with {name}")
        try:
            start = time.perf_counter()
            got = (call := engine.prepare(model))()
            result.first_seconds[name] = time.perf_counter() - start
            result.errors[name], calls[name] = expected.check(got, name), call
        except Exception as error:
            reraise_interruption(error)
            if name in required:
                raise
            result.skipped[name] = one_line(error)[:200]
    step("timing")
    result.seconds = time_in_turns(calls, rounds)
    return result


def missing_packages(engine: Engine) -> list[str]:
    return [package for package in engine.packages if not importlib.util.find_spec(package)]


class ReferenceAnswer:
    """A copy of the arrays in the reference's result, to check other results against."""

    def __init__(self, source: str, result: Any) -> None:
        self.source, self.arrays = source, list(map(_copied, arrays_in(result)))

    def check(self, result: Any, name: str) -> float:
        """The largest error in `result`. Raises `WrongAnswer` if one exceeds its tolerance."""
        got = [_copied(value)[0] for value in arrays_in(result)]
        if [array.shape for array in got] != [array.shape for array, _ in self.arrays]:
            raise WrongAnswer(
                f"the results of {name} have other shapes than those of {self.source}"
            )
        errors = [_error(array, want) for array, (want, _) in zip(got, self.arrays)]
        for k, (error, (_, epsilon)) in enumerate(zip(errors, self.arrays)):
            # In float64 the same share of the digits must agree as in float32.
            tolerance = TOLERANCE * min(math.sqrt(epsilon / 2**-23), 1) if epsilon else TOLERANCE
            if error > max(tolerance, _TOLERATED_ROUNDINGS * epsilon):
                raise WrongAnswer(f"result {k} of {name} differs from {self.source} by {error:.1e}")
        return max(errors, default=0.0)


def _copied(value: Any) -> tuple[Any, float]:
    """An array of any framework as a NumPy array, and the epsilon of its dtype."""
    if hasattr(value, "detach"):
        torch = sys.modules["torch"]
        epsilon = torch.finfo(value.dtype).eps if value.is_floating_point() else 0
        wide = value.float() if value.dtype is torch.bfloat16 else value
        return np.array(wide.numpy(force=True)), epsilon
    array = np.array(value)
    return array, float(np.finfo(array.dtype).eps) if array.dtype.kind == "f" else 0


def _error(got: Any, want: Any) -> float:
    """For floats, the largest difference over the largest value. For integers, the share that
    differ, since an `argmax` of nearly equal floats may go either way."""
    if want.dtype.kind not in "fc":
        return float(np.mean(got != want)) if want.size else 0.0
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    got, want = (each[finite].astype(np.result_type(each, np.float64)) for each in (got, want))
    gap, scale = (float(np.abs(each).max(initial=0)) for each in (got - want, want))
    return gap / (scale or 1) if math.isfinite(gap) else math.inf


def time_in_turns(
    calls: Mapping[str, BoundCall], rounds: int, block_seconds: float = 0.04
) -> dict[str, float]:
    """Seconds a call. Each round times a block of each, and the block with the lowest median
    counts, since noise only ever adds time."""
    blocks: dict[str, list[float]] = {engine: [] for engine in calls}
    for _ in range(rounds):
        for engine, call in calls.items():
            _wait_until_idle()
            call()
            times: list[float] = []
            end = time.perf_counter() + block_seconds
            while len(times) < 2 or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            blocks[engine].append(statistics.median(times))
    return {engine: min(times) for engine, times in blocks.items()}


def _wait_until_idle(pause: float = 0.03, most_pauses: int = 30) -> None:
    """The threads of OpenBLAS, OpenMP and XLA spin for a while after their work, holding cores."""
    for _ in range(most_pauses):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return


def plain(code: Code, wrap: Callable[[Any], Any] = lambda function: function) -> BoundCall:
    """Each engine gets its own copy of the arguments, since the model may write to them."""
    args, kwargs = copy.deepcopy((code.args, code.kwargs))
    return functools.partial(wrap(code.function), *args, **kwargs)


def compiled(code: Code, backend: Any, **options: Any) -> BoundCall:
    import torch

    from axloom.frontend.torch.backend import compile_graph

    # PyTorch knows the name only if the package is installed.
    backend = compile_graph if backend == "axloom" else backend
    return plain(code, torch.compile(backend=backend, dynamic=False, options=options or None))


def _onnxruntime(code: Code) -> BoundCall:
    import torch

    runtime = importlib.import_module("onnxruntime")
    count, args = len(code.args), (*code.args, *code.kwargs.values())

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = code.function  # So that the exporter finds its parameters.

        def forward(self, *given: Any) -> list[Any]:
            return _tensors(code.function(*given[:count], **dict(zip(code.kwargs, given[count:]))))

    settings, flat = runtime.SessionOptions(), Flat()
    settings.intra_op_num_threads, flat.training = torch.get_num_threads(), False
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = os.path.join(folder, "model.onnx")
        torch.onnx.export(flat, args, path, dynamo=True, verbose=False)
        session = runtime.InferenceSession(path, settings)
    inputs = zip(session.get_inputs(), _tensors(args), strict=True)
    return functools.partial(session.run, None, {i.name: t.detach().numpy() for i, t in inputs})


def _tensors(value: Any) -> list[Any]:
    return [each for each in leaves(value) if isinstance(each, sys.modules["torch"].Tensor)]


JIT = Engine(functools.partial(plain, wrap=api.jit))
OURS = {
    "axloom": Engine(functools.partial(compiled, backend="axloom")),
    "axloom-frozen": Engine(functools.partial(compiled, backend="axloom", freeze=True)),
}
PEERS = {
    "inductor": Engine(functools.partial(compiled, backend="inductor")),
    "onnxruntime": Engine(_onnxruntime, ("onnxruntime", "onnxscript")),
}
"""`OURS` and `PEERS` take PyTorch code, and `JIT` takes NumPy code."""
