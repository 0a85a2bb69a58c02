"""One thread compiles at a time, and a fork waits for it to finish.

A child would otherwise inherit whichever locks that thread held, LLVM's among them, and hang.
Nothing is lost: the passes need the GIL, and llvmlite takes one call at a time.
"""

import os
import threading

compilation_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compilation_lock.acquire,
        after_in_parent=compilation_lock.release,
        after_in_child=compilation_lock.release,
    )
