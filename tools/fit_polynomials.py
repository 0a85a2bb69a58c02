"""Fits the polynomials of `axloom/targets/cpu/maths.py` and prints them, ready to paste.

Each minimises the worst relative error of the function that it is part of. Coefficients are
rounded to float32 from the lowest up, and the rest are fitted again to make up for each rounding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
LN2 = math.log(2)
erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


@dataclass(frozen=True)
class Problem:
    interval: tuple[float, float]
    degree: int
    target: Callable[[Array], Array]
    weight: Callable[[Array], Array]
    """The relative error of the function for each unit of error in the polynomial."""
    power: int = 1
    """The polynomial is in this power of the argument."""


# The intervals are a little wide because the range reductions round.
PROBLEMS = {
    "_EXP": Problem(
        (-1.001 * LN2, 1.001 * LN2),
        5,
        lambda r: np.expm1(r / 2) / r,
        lambda r: 2 * r / np.exp(r / 2),
    ),
    "_EXPM1": Problem(
        (-0.501 * LN2, 0.501 * LN2),
        4,
        lambda r: (np.expm1(r) / r - 1) / r,
        lambda r: r * r / np.expm1(r),
    ),
    "_LOG": Problem(
        (math.sqrt(0.5) - 1, math.sqrt(2) - 1),
        7,
        lambda f: (np.log1p(f) / f - 1) / f,
        lambda f: f * f / np.log1p(f),
    ),
    "_TANH": Problem(
        (1e-3, 0.2501 * LN2),
        1,
        lambda r: (r - np.tanh(r)) / r**3,
        lambda r: r**3 / np.tanh(r),
        power=2,
    ),
    "_ERF": Problem(
        (1e-4, 4),
        9,
        lambda a: 4 * (1 - erfc(a) ** 0.25) / a - 1,
        # The floor keeps the tail close enough to round to exactly 1.
        lambda a: a * np.maximum(erfc(a) ** 0.75, 1e-5) / erf(a),
    ),
    "_SIN": Problem(
        (1e-3, 0.255 * math.pi),
        2,
        lambda r: (r - np.sin(r)) / r**3,
        lambda r: r**3 / np.sin(r),
        power=2,
    ),
    "_COS": Problem(
        (1e-3, 0.255 * math.pi),
        2,
        lambda r: (1 - np.cos(r)) / r**2,
        lambda r: r**2 / np.cos(r),
        power=2,
    ),
}


def minimax(basis: Array, target: Array, rounds: int = 300) -> Array:
    """Lawson's method: least squares that lean ever harder on the worst points."""
    emphasis = np.ones_like(target)
    for _ in range(rounds):
        root = np.sqrt(emphasis / emphasis.sum())
        solution = np.linalg.lstsq(basis * root[:, None], target * root)[0]
        emphasis = root**2 * np.abs(basis @ solution - target) + 1e-300
    return solution


def fit(problem: Problem, samples: int = 1000) -> tuple[list[np.float32], float]:
    """The coefficients, lowest first, and the worst relative error that they leave."""
    low, high = problem.interval
    points = low + (high - low) * (1 - np.cos(np.linspace(0, math.pi, samples))) / 2
    weight = problem.weight(points)
    basis = np.vander(points**problem.power, problem.degree + 1, increasing=True) * weight[:, None]
    residual = problem.target(points) * weight
    coefficients = []
    for position in range(problem.degree + 1):
        coefficients.append(np.float32(minimax(basis[:, position:], residual)[0]))
        residual = residual - coefficients[-1] * basis[:, position]
    return coefficients, float(np.abs(residual).max())


def main() -> None:
    for name, problem in PROBLEMS.items():
        coefficients, error = fit(problem)
        print(f"{name} = ({', '.join(map(str, coefficients))})  # error {error:.1e}")


if __name__ == "__main__":
    main()
