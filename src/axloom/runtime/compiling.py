"""The process-wide state that a compilation holds: one lock, and a paused garbage collector.

Compiling on one thread at a time loses nothing, since the passes need the GIL and llvmlite takes
one call at a time.
"""

import contextlib
import gc
from collections.abc import Iterator

from axloom.runtime.forks import fork_safe_lock, restoring

compilation_lock = fork_safe_lock()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    with compilation_lock, without_collections():
        yield


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Passes make many objects and few cycles, and each collection would walk the whole graph."""
    # Only the thread that will restore the collector may pause it.
    with restoring(gc.enable) if (is_own := gc.isenabled()) else contextlib.nullcontext():
        if is_own:
            gc.disable()
        yield
