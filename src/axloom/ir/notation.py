"""A polynomial as text, in the printed IR, in guards and in CUDA alike."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def polynomial_text(terms: Iterable[tuple[Sequence[str], int]], times: str) -> str:
    """From each term's factors and coefficient. The longest strides come first, a constant last."""
    parts = []
    for factors, coefficient in terms:
        scale = [str(abs(coefficient))] if abs(coefficient) != 1 or not factors else []
        body = times.join([*scale, *factors])
        parts.append((not factors, -abs(coefficient), body, coefficient < 0))
    text = "".join(f" {'-' if minus else '+'} {body}" for *_, body, minus in sorted(parts))
    return "0" if not text else text[3:] if text[1] == "+" else f"-{text[3:]}"
