"""Fits the polynomials of `axloom/targets/cpu/maths` and prints its `coefficients.py`.

Each minimises the worst relative error of the function that it is part of. Coefficients are
rounded to their type from the lowest up, and the rest are fitted again to make up for each
rounding. The targets are computed in `long double`, which must be wider than float64.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.longdouble]
LN2 = math.log(2)
ROOT_PI = np.sqrt(np.arccos(np.longdouble(-1)))


def erf(a: Array) -> Array:
    return np.where(a < 1, erf_series(a) * np.exp(-a * a), 1 - erfc(a))


def erfc(a: Array) -> Array:
    return erfcx(a) * np.exp(-a * a)


def erf_series(a: Array) -> Array:
    """`erf(a) * exp(a**2)`, for `a` up to 1."""
    total = np.zeros_like(a)
    for k in range(40, 0, -1):
        total = 2 * a * a / (2 * k + 1) * (1 + total)
    return 2 / ROOT_PI * a * (1 + total)


def erfcx(a: Array) -> Array:
    """`erfc(a) * exp(a**2)`. From 1 on, it is Laplace's continued fraction."""
    fraction = a
    for k in range(1000, 0, -1):
        fraction = a + k / 2 / np.maximum(fraction, 1)
    return np.where(a < 1, np.exp(a * a) - erf_series(a), 1 / (ROOT_PI * fraction))


def flattened_erfc(q: Array) -> Array:
    a = 3 * (1 + q) / (1 - q)
    return (2 * a + 1) * erfcx(a)


@dataclass(frozen=True)
class Problem:
    form: str
    degrees: dict[int, int]
    """By the bits of the float type."""
    interval: tuple[float, float]
    target: Callable[[Array], Array]
    weight: Callable[[Array], Array]
    """The relative error of the function for each unit of error in the polynomial."""
    power: int = 1
    """The polynomial is in this power of the argument."""


def odd_series(name: str, degrees: dict[int, int], limit: float) -> Problem:
    function = getattr(np, name)
    return Problem(
        f"{name}(r) = r - r**3 P(r**2)",
        degrees,
        (1e-3, limit),
        lambda r: (r - function(r)) / r**3,
        lambda r: r**3 / function(r),
        power=2,
    )


def single_logarithm(least: float) -> Problem:
    return Problem(
        f"log1p(f) = f + f**2 P(f), for 1 + f from {least:.2f} to {2 * least:.2f}",
        {32: 7},
        (least - 1, 2 * least - 1),
        lambda f: (np.log1p(f) / f - 1) / f,
        lambda f: f * f / np.log1p(f),
    )


def logarithm_series(terms: int, degree: int) -> Problem:
    """What follows the first `terms` of the Taylor series of `2 artanh(u / 2)`."""

    def rest(u: Array) -> Array:
        return sum((u * u / 4) ** k / (2 * (k + terms) + 1) for k in range(20)) / 4**terms

    return Problem(
        f"log((2 + u) / (2 - u)) = u + {'u**3 / 12 + ' * (terms - 1)}u**{2 * terms + 1} P(u**2)",
        {64: degree},
        (1e-3, 0.3432),
        rest,
        lambda u: u ** (2 * terms),
        power=2,
    )


# The intervals are a little wide because the range reductions round.
PROBLEMS = {
    "ROOT_OF_EXP": Problem(
        "exp(r / 2) = 1 + r P(r)",
        {32: 5},
        (-1.001 * LN2, 1.001 * LN2),
        lambda r: np.expm1(r / 2) / r,
        lambda r: 2 * r / np.exp(r / 2),
    ),
    "EXP": Problem(
        "exp(r) = 1 + r P(r)",
        {32: 4, 64: 10},
        (-0.501 * LN2, 0.501 * LN2),
        lambda r: np.expm1(r) / r,
        lambda r: r / np.exp(r),
    ),
    "EXPM1": Problem(
        "expm1(r) = r + r**2 P(r)",
        {32: 4, 64: 9},
        (-0.501 * LN2, 0.501 * LN2),
        lambda r: (np.expm1(r) / r - 1) / r,
        lambda r: r * r / np.expm1(r),
    ),
    "EXP2": Problem(
        "exp2(r) = 1 + r P(r)",
        {32: 5, 64: 10},
        (-0.5, 0.5),
        lambda r: (np.exp2(r) - 1) / r,
        lambda r: r / np.exp2(r),
    ),
    "SINH": odd_series("sinh", {32: 2, 64: 4}, 0.501 * LN2),
    "COSH": Problem(
        "cosh(r) = 1 + r**2 P(r**2)",
        {32: 2, 64: 5},
        (1e-3, 0.501 * LN2),
        lambda r: 2 * (np.sinh(r / 2) / r) ** 2,
        lambda r: r**2 / np.cosh(r),
        power=2,
    ),
    "TANH": odd_series("tanh", {32: 1}, 0.2501 * LN2),
    "ERF": Problem(
        "erfc(a) = (1 - (a + a P(a)) / 4) ** 4",
        {32: 9},
        (1e-4, 4),
        lambda a: 4 * (1 - erfc(a) ** 0.25) / a - 1,
        # The floor keeps the tail close enough to round to exactly 1.
        lambda a: a * np.maximum(erfc(a) ** 0.75, 1e-5) / erf(a),
    ),
    "LOG_OF_ERFC": Problem(
        "erfc(a) = exp(-a - a P(a))",
        {64: 23},
        (1e-4, 6),
        lambda a: -np.where(a < 1, np.log1p(-erf(np.minimum(a, 1))), np.log(erfc(a))) / a - 1,
        lambda a: a * np.maximum(erfc(a), 1e-15) / erf(a),
    ),
    "ERFC": Problem(
        "erfc(a) = exp(-a**2) (1 + P(q)) / (2 a + 1), for q = (a - 3) / (a + 3)",
        {32: 10, 64: 22},
        (-1, 0.802),
        lambda q: flattened_erfc(q) - 1,
        lambda q: 1 / flattened_erfc(q),
    ),
    "LOG1P": single_logarithm(math.sqrt(0.5)),
    "LOG_OF_MANTISSA": single_logarithm(0.75),
    "LOG": logarithm_series(terms=1, degree=6),
    "PRECISE_LOG": logarithm_series(terms=2, degree=7),
    "SIN": odd_series("sin", {32: 2, 64: 5}, 0.255 * math.pi),
    "COS": Problem(
        "cos(r) = 1 - r**2 P(r**2)",
        {32: 2, 64: 6},
        (1e-3, 0.255 * math.pi),
        lambda r: (1 - np.cos(r)) / r**2,
        lambda r: r**2 / np.cos(r),
        power=2,
    ),
    "TAN": odd_series("tan", {32: 5, 64: 13}, 0.2525 * math.pi),
    "ASIN": odd_series("asin", {32: 4, 64: 11}, 0.5),
    "ATAN": odd_series("atan", {32: 4, 64: 11}, 0.5),
}


ERF_STEP, ERF_PIECES = float(np.float32(4 / 31)), 32


def erf_piece(number: int) -> Problem:
    """The first piece is an odd function's, so it starts from 0 and has no constant term."""
    centre = np.longdouble(number * ERF_STEP)
    if number == 0:
        return Problem(
            "", {32: 3}, (1e-4, 0.501 * ERF_STEP), lambda r: erf(r) / r, lambda r: r / erf(r)
        )
    interval = -0.501 * ERF_STEP, 0.501 * ERF_STEP
    return Problem("", {32: 4}, interval, lambda r: erf(centre + r), lambda r: 1 / erf(centre + r))


def minimax(basis: Array, target: Array, rounds: int = 300) -> Array:
    """Lawson's method: least squares that lean ever harder on the worst points."""
    coarse_basis = basis.astype(np.float64)
    scales = np.abs(coarse_basis).max(0)
    solution, emphasis = np.zeros(basis.shape[1], np.longdouble), np.ones(len(target))
    for number in range(rounds):
        # LAPACK has only float64, so each round solves for a correction to the last.
        root = np.sqrt(emphasis / emphasis.sum())
        residual = (target - basis @ solution).astype(np.float64)
        step = np.linalg.lstsq(coarse_basis / scales * root[:, None], residual * root)[0]
        solution += step / scales
        if number >= 2:  # Until then the errors are the solver's, not the polynomial's.
            emphasis = root**2 * np.abs(basis @ solution - target).astype(np.float64) + 1e-300
    return solution


def fit(problem: Problem, bits: int, samples: int = 1000) -> tuple[list[np.floating], float]:
    """The coefficients, lowest first, and the worst relative error that they leave."""
    (low, high), count = problem.interval, problem.degrees[bits] + 1
    angles = np.linspace(0, math.pi, samples, dtype=np.longdouble)
    points = low + (high - low) * (1 - np.cos(angles)) / 2
    weight = problem.weight(points)
    basis = np.vander(points**problem.power, count, increasing=True) * weight[:, None]
    residual = problem.target(points) * weight
    coefficients = []
    for position in range(count):
        coefficients.append(minimax(basis[:, position:], residual)[0].astype(f"float{bits}"))
        residual = residual - coefficients[-1] * basis[:, position]
    return coefficients, float(np.abs(residual).max())


def print_pieces_of_erf() -> None:
    pieces, errors = zip(*(fit(erf_piece(number), 32, samples=200) for number in range(ERF_PIECES)))
    pieces[0].insert(0, np.float32(0))
    print(f"\n# erf(k ERF_STEP + r) = P_k(r), in float32\nERF_STEP = {ERF_STEP}")
    print(f"PIECES_OF_ERF = (  # Relative error {max(errors):.1e}")
    for piece in pieces:
        print(f"    ({', '.join(map(str, piece))}),")
    print(")")


def main() -> None:
    if np.finfo(np.longdouble).nmant <= np.finfo(np.float64).nmant:
        raise SystemExit("This needs a long double wider than float64, as Linux has.")
    print('"""Written by tools/fit_polynomials.py. Each P has its lowest power first."""\n')
    print("from axloom.ir.dtype import DType\n\n# fmt: off")
    for name, problem in PROBLEMS.items():
        print(f"\n# {problem.form}\n{name} = {{")
        for bits in problem.degrees:
            coefficients, error = fit(problem, bits)
            print(f"    DType.FLOAT{bits}: (  # Relative error {error:.1e}")
            per_line = 5 if bits == 32 else 3
            for start in range(0, len(coefficients), per_line):
                print(f"        {', '.join(map(str, coefficients[start : start + per_line]))},")
            print("    ),")
        print("}")
    print_pieces_of_erf()


if __name__ == "__main__":
    main()
