"""The time that each kernel and host call takes, as part of a whole call."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from axloom.ir.graph import External
from axloom.ir.kernel import Kernel
from axloom.runtime.workspace import Step

_FEWEST_CALLS, _MOST_CALLS, _SECONDS = 3, 50, 1.0


class Stopwatch:
    def __init__(self) -> None:
        self._laps: dict[Kernel | External, list[float]] = defaultdict(list)

    def timing(self, subject: Kernel | External, step: Step) -> Step:
        def timed(values: list[Any]) -> None:
            start = time.perf_counter()
            step(values)
            self.record(subject, time.perf_counter() - start)

        return timed

    def record(self, subject: Kernel | External, seconds: float) -> None:
        self._laps[subject].append(seconds)

    def measure(
        self,
        call: Callable[[], object],
        summary: Callable[[list[float]], float] = statistics.median,
    ) -> dict[Kernel | External, float]:
        """The seconds of each step that ran. `call` has been made once, to warm up."""
        cold = {subject: laps[-1:] for subject, laps in self._laps.items()}
        self._laps.clear()
        end = time.perf_counter() + _SECONDS
        for made in range(1, _MOST_CALLS + 1):
            call()
            if made >= _FEWEST_CALLS and time.perf_counter() > end:
                break
        return {subject: summary(laps) for subject, laps in (cold | self._laps).items()}
