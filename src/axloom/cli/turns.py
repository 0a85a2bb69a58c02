"""Timing several engines in turns, so that a slow spell of the machine falls on all of them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping


def time_in_turns(
    calls: Mapping[str, Callable[[], object]], rounds: int, block_seconds: float = 0.04
) -> dict[str, float]:
    """For each of `calls`, the lowest of its blocks' medians, as noise only ever adds."""
    blocks: dict[str, list[float]] = {engine: [] for engine in calls}
    for _ in range(rounds):
        for engine, call in calls.items():
            wait_until_idle()
            call()
            times: list[float] = []
            end = time.perf_counter() + block_seconds
            while len(times) < 2 or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            blocks[engine].append(statistics.median(times))
    return {engine: min(times) for engine, times in blocks.items()}


def wait_until_idle(pause: float = 0.03, most_pauses: int = 30) -> None:
    """The threads of OpenBLAS, OpenMP and XLA spin for a while after their work, holding cores."""
    for _ in range(most_pauses):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return
