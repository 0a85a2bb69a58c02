"""Keep a rank's collectives in the order that the others expect, despite threads and Ctrl-C.

Threads take turns, a whole pass each. During a turn Ctrl-C waits for a point at which the rank can
tell the others that it has failed, so the model can still be saved. A second Ctrl-C does not wait.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.RLock()


class _Turn(threading.local):
    depth = presses = 0
    is_due = is_stoppable = is_holding = False

    def __enter__(self) -> None:
        if not self.depth:
            self.presses, self.is_due, self.is_stoppable = 0, False, False
            is_main = threading.current_thread() is threading.main_thread()
            # A program's own handler is left alone.
            self.is_holding = is_main and _signal.getsignal(_SIGINT) is signal.default_int_handler
            if self.is_holding:
                _signal.signal(_SIGINT, self._pressed)
        self.depth += 1
        _lock.acquire()

    def __exit__(self, *_: object) -> None:
        _lock.release()
        self.depth -= 1
        if not self.depth:
            if self.is_holding and _signal.getsignal(_SIGINT) == self._pressed:
                _signal.signal(_SIGINT, signal.default_int_handler)
            self.stop_if_asked()

    def _pressed(self, number: int, frame: object) -> None:
        self.presses, self.is_due = self.presses + 1, True
        if self.is_stoppable or self.presses > 1:
            self.stop_if_asked()

    def stop_if_asked(self) -> None:
        if self.is_due:
            self.is_due = False
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def stoppable(self) -> Iterator[None]:
        """For code that does not communicate, such as compiling."""
        before, self.is_stoppable = self.is_stoppable, True
        try:
            self.stop_if_asked()
            yield
        finally:
            self.is_stoppable = before


_signal: Any = vars(signal)["_signal"]
"""`signal`'s own functions take several microseconds to convert handlers to enums."""
_SIGINT = int(signal.SIGINT)
turn = _Turn()
"""Enter it around collectives that belong together."""
