"""A second thread for work that lets go of the GIL, as LLVM does, while this one runs Python."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from axloom.runtime.forks import restoring

Job: TypeAlias = Callable[[], bytes]

_SWITCH_SECONDS = 1e-4
"""The thread needs the GIL after each of its many calls, and would wait 5 ms for it every time."""


@contextlib.contextmanager
def background(is_worth_it: bool) -> Iterator[Callable[[Job], Job]]:
    """Gives a function that starts a job, and returns one that waits for its result."""
    if not is_worth_it:
        yield lambda job: job
        return
    pool, usual = ThreadPoolExecutor(1), sys.getswitchinterval()

    def start(job: Job) -> Job:
        try:
            return pool.submit(job).result
        except RuntimeError:  # No thread can start, as while the interpreter exits.
            return job

    try:
        with restoring(lambda: sys.setswitchinterval(usual)):
            sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
            yield start
    finally:
        pool.shutdown(cancel_futures=True)
