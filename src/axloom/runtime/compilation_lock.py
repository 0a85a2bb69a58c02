"""One thread compiles at a time, and a fork waits for it to finish.

A child would otherwise inherit whichever locks that thread held, LLVM's among them, and hang.
Nothing is lost: the passes need the GIL, and llvmlite takes one call at a time.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

from axloom.runtime.garbage import without_collections

compilation_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compilation_lock.acquire,
        after_in_parent=compilation_lock.release,
        after_in_child=compilation_lock.release,
    )


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Passes make many objects and few cycles, and each collection walks the whole graph again."""
    with compilation_lock, without_collections():
        yield
