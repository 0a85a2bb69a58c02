"""How much memory and work a call of a loaded model may take.

By default both grow with the data in hand, so a small file cannot ask for much.
"""

from __future__ import annotations

import os
from dataclasses import dataclass

from axloom.errors import LimitError

_BYTES_FOR_ANY_CALL, _BYTES_AN_ELEMENT = 1 << 30, 1 << 14
_STEPS_FOR_ANY_CALL, _STEPS_AN_ELEMENT = 1 << 32, 1 << 20


@dataclass(frozen=True)
class Limits:
    max_bytes: int | None = None
    max_steps: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name} takes a positive integer or None, not {value!r}")

    def bytes_for(self, elements: int) -> int:
        """`elements` is the number of elements in the weights and the arguments."""
        earned = _BYTES_FOR_ANY_CALL + _BYTES_AN_ELEMENT * elements
        return self.max_bytes or min(earned, _physical_memory() or earned)

    def check_steps(self, steps: int, elements: int) -> None:
        limit = self.max_steps or _STEPS_FOR_ANY_CALL + _STEPS_AN_ELEMENT * elements
        if steps > limit:
            raise LimitError(
                f"the call would take {steps:,} steps, and the limit is {limit:,}.\n"
                "If you trust the file, pass a larger max_steps to axloom.load."
            )


def _physical_memory() -> int | None:
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", ()):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
