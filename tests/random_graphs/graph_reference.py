"""What NumPy makes of a program, and how far a correct compiler may be from that.

The tolerance is measured, not fixed. The program is run a few more times with noise, of the size of
its rounding error, added to each inexact line; a result may be off by a multiple of what that moves
it by. A value that no rounding reaches must be equal.
"""

import functools
import math

import numpy as np
from graph_source import Rounding

import axloom

NAMES = {"np": np, "axloom": axloom}
MOST_ELEMENTS = 300_000
LARGEST_FLOAT = 1e3

NOISY_RUNS = 4
NOISE_MULTIPLE = 16
FLOAT32_NOISE = 2.0**-23
FLOAT64_NOISE = 2.0**-40
"""With room for NumPy's term-by-term sums, whose error no wider type is at hand to measure."""


class Unsuitable(Exception):
    """A line that NumPy refuses, or that would make the comparison slow or meaningless."""


def storage_of(value):
    while isinstance(value.base, np.ndarray):
        value = value.base
    return value


def is_float(value):
    return value.dtype.kind == "f"


def largest(value):
    return float(np.abs(value).max()) if is_float(value) else 0.0


class Evaluation:
    """The variables of a program, as NumPy runs it line by line."""

    def __init__(self, noise=None):
        self.values = {}
        self._inexact = set()
        self._noise = noise

    @classmethod
    def of(cls, program, noise=None):
        evaluation = cls(noise)
        for name, argument in program.arguments.items():
            evaluation.add_argument(name, argument)
        for line in program.lines:
            evaluation.run(line)
        return evaluation

    def is_exact(self, name):
        return id(storage_of(self.values[name])) not in self._inexact

    def add_argument(self, name, argument):
        if math.prod(argument.shape) > MOST_ELEMENTS:
            raise Unsuitable("too large")
        self.values[name] = argument.make()

    def run(self, line):
        """Changes nothing if the line is unsuitable."""
        operands = {name: self.values[name] for name in line.operands}
        from_exact = all(map(self.is_exact, operands))
        before = None if line.defines else operands[line.target].copy()
        try:
            result = _execute(line, operands)
            if not self._noise:
                _require_suitable(result, from_exact)
        except (Unsuitable, ValueError, TypeError, IndexError, ArithmeticError) as refusal:
            if before is not None and operands[line.target].flags.writeable:
                operands[line.target][...] = before
            raise Unsuitable(line.text) from refusal
        is_view = line.defines and any(
            storage_of(result) is storage_of(v) for v in operands.values()
        )
        if (
            is_float(result)
            and not is_view
            and not (from_exact and line.rounding is Rounding.EXACT)
        ):
            if self._noise:
                result += _rounding_error(line, operands, result) * self._draw(result)
            self._inexact.add(id(storage_of(result)))
        self.values[line.target] = result

    def _draw(self, like):
        return self._noise.standard_normal(like.shape).astype(like.dtype)[()]


def _execute(line, operands):
    scope = {**NAMES, **operands}
    with np.errstate(all="raise", under="ignore"):
        exec(line.text, scope)
    return scope[line.target]


def _require_suitable(result, from_exact):
    if not 0 < result.size <= MOST_ELEMENTS or result.ndim > 5:
        raise Unsuitable("empty or too large")
    if result.dtype == np.float16 or largest(result) > LARGEST_FLOAT:
        raise Unsuitable("too few digits are left")
    if not is_float(result) and not from_exact:
        raise Unsuitable("a rounding could change a comparison, a position or an integer")


def _rounding_error(line, operands, result):
    values = [result, *operands.values()]
    scale, numpys_own = max(map(largest, values)), 0.0
    if line.rounding is Rounding.SUM:
        wide = {name: value.astype(np.float64) for name, value in operands.items()}
        numpys_own = largest(_execute(line, wide) - result)
        scale = max(scale, largest(_execute(line, {n: np.abs(v) for n, v in wide.items()})))
    is_single = any(value.dtype == np.float32 for value in values)
    return scale * (FLOAT32_NOISE if is_single else FLOAT64_NOISE) + numpys_own / 4


class Reference:
    def __init__(self, program):
        self.program = program
        self._clean = Evaluation.of(program)

    @functools.cached_property
    def _noisy(self):
        return [Evaluation.of(self.program, np.random.default_rng(n)) for n in range(NOISY_RUNS)]

    def tolerance(self, name):
        moved = (run.values[name] - self._clean.values[name] for run in self._noisy)
        return NOISE_MULTIPLE * max(map(largest, moved))

    def check(self, results, arguments):
        """Of a call that returned `results` and left its `arguments` so."""
        for name, got in zip(self.program.outputs, results, strict=True):
            self._compare(f"output {name}", name, got, self._clean.values[name])
        for name, got in zip(self.program.arguments, arguments, strict=True):
            # The whole storage, so that a write between the elements shows.
            want = storage_of(self._clean.values[name])
            self._compare(f"argument {name}", name, storage_of(got), want)

    def _compare(self, label, name, got, want):
        kinds = [(value.shape, value.dtype) for value in (got, want)]
        assert kinds[0] == kinds[1], f"{label} is {kinds[0]}, not {kinds[1]}"
        if self._clean.is_exact(name):
            wrong, allowed = got != want, 0
        else:
            error = np.abs(got - want)
            if error.max() <= 4 * np.finfo(want.dtype).eps * largest(want):
                return  # Most are this close, and need no noisy runs.
            allowed = self.tolerance(name)
            wrong = ~(error <= allowed)
        if wrong.any():
            at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            raise AssertionError(
                f"{label} is wrong in {wrong.sum()} of {wrong.size} places: at {at} it is"
                f" {got[at]}, not {want[at]} within {allowed:.2g}"
            )
