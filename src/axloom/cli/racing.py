"""Races engines on one model, for `axloom bench` and the benchmarks.

No engine is timed until its answer has been checked against the reference.
"""

from __future__ import annotations

import importlib.util
import math
import statistics
import sys
import time
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from axloom.cli import WrongAnswer, one_line
from axloom.interruptions import reraise_interruption
from axloom.nesting import arrays_in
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
    precision: str
    errors: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    first_seconds: dict[str, float] = field(default_factory=dict)
    """The time to prepare each engine and make its first call."""
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        own, heading = own_name(self.precision), f"axloom's answer agrees with {self.reference}."
        if self.precision != "float32":
            heading = (
                f"The error is the root mean square of the difference from {self.reference}, "
                "over that of its answer."
            )
        lines = [heading, "", f"{'engine':<20}{'time':>13}{f'/ {own}':>19}{'error':>10}"]
        for name, seconds in sorted(self.seconds.items(), key=lambda each: each[1]):
            error = f"{self.errors[name]:.1e}" if name in self.errors else ""
            ratio = seconds / self.seconds[own]
            lines.append(f"{name:<20}{seconds * 1e3:>10.3f} ms{ratio:>18.2f}x{error:>10}".rstrip())
        lines += (f"{name} was skipped: {why}" for name, why in self.skipped.items())
        return "\n".join(lines)


def own_name(precision: str) -> str:
    return "axloom" if precision == "float32" else f"axloom-{precision}"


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
    result, calls = Race(expected.source, expected.precision), dict(unchecked)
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

    def __init__(self, source: str, result: Any, precision: str = "float32") -> None:
        """`precision` is what the engines may round to."""
        self.source, self.precision = source, precision
        self.arrays = list(map(_copied, arrays_in(result)))

    def check(self, result: Any, name: str) -> float:
        """The largest error in `result`. Raises `WrongAnswer` if one exceeds its tolerance.

        Under a precision, errors are there to be compared. An answer is then wrong only if it is
        further off than zeros would be.
        """
        got = [_copied(value)[0] for value in arrays_in(result)]
        if [array.shape for array in got] != [array.shape for array, _ in self.arrays]:
            raise WrongAnswer(
                f"the results of {name} have other shapes than those of {self.source}"
            )
        is_rounded = self.precision != "float32"
        norm = _root_mean_square if is_rounded else _largest
        errors = [_error(array, want, norm) for array, (want, _) in zip(got, self.arrays)]
        for k, (error, (_, epsilon)) in enumerate(zip(errors, self.arrays)):
            # In float64 the same share of the digits must agree as in float32.
            tolerance = TOLERANCE * min(math.sqrt(epsilon / 2**-23), 1) if epsilon else TOLERANCE
            if error > (1 if is_rounded else max(tolerance, _TOLERATED_ROUNDINGS * epsilon)):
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


def _largest(values: Any) -> float:
    return float(np.abs(values).max(initial=0))


def _root_mean_square(values: Any) -> float:
    return float(np.linalg.norm(values)) / math.sqrt(values.size or 1)


def _error(got: Any, want: Any, norm: Callable[[Any], float]) -> float:
    """For floats, the norm of the difference over that of `want`. For integers, the share that
    differ, since an `argmax` of nearly equal floats may go either way."""
    if want.dtype.kind not in "fc":
        return float(np.mean(got != want)) if want.size else 0.0
    if not (finite := np.isfinite(want)).all():
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return math.inf
        got, want = got[finite], want[finite]
    got, want = (each.astype(np.result_type(each, np.float64), copy=False) for each in (got, want))
    gap, scale = norm(got - want), norm(want)
    return gap / (scale or 1) if math.isfinite(gap) else math.inf


def time_in_turns(
    calls: Mapping[str, BoundCall], rounds: int, block_seconds: float = 0.04, waits: bool = True
) -> dict[str, float]:
    """Seconds a call. Each round times a block of each, and the block with the lowest median
    counts, since noise only ever adds time. Engines that share their threads need no `waits`."""
    blocks: dict[str, list[float]] = {engine: [] for engine in calls}
    for _ in range(rounds):
        for engine, call in calls.items():
            if waits:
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
