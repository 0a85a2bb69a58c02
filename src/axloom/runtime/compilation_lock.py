"""One thread compiles at a time.

Nothing is lost: the passes need the GIL, and llvmlite takes one call at a time.
"""

import contextlib
from collections.abc import Iterator

from axloom.runtime.forks import fork_safe_lock
from axloom.runtime.garbage import without_collections

compilation_lock = fork_safe_lock()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Passes make many objects and few cycles, and each collection walks the whole graph again."""
    with compilation_lock, without_collections():
        yield
