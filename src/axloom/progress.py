"""Reports a long compilation: one line on a terminal, and records for the `axloom` logger.

    with progress("compiling softmax"):         axloom: compiling softmax: fusing (4 s)
        step("fusing")

Only a thread's outermost `progress` is timed. One inside it becomes its current step.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator

DELAY_SECONDS = 3.0
"""Work that ends sooner draws nothing, and is logged only at the level DEBUG."""
_REDRAW_SECONDS = 0.25

_logger = logging.getLogger("axloom")
_local = threading.local()


@contextlib.contextmanager
def progress(title: str, *, is_quiet: bool = False) -> Iterator[None]:
    """Times a block or a decorated function. With `is_quiet` it is logged but not drawn."""
    if (outer := getattr(_local, "task", None)) is not None:
        previous = outer.step
        try:
            step(title)
            yield
        finally:
            outer.step = previous
        return
    task, ending = _Task(title), "stopped after"
    try:
        _local.task = task
        if not is_quiet:
            task.start_drawing()
        yield
        ending = "took"
    finally:
        _local.task = None
        task.stop_drawing()
        task.log(f"{title} {ending} {task.seconds:.1f} s")


def step(text: str) -> None:
    """Names what this thread's `progress` is doing now. Outside one it does nothing."""
    if (task := getattr(_local, "task", None)) is not None:
        task.step = text
        task.log(str(task))


class _Task:
    """A thread draws the line, since a pass or a call of LLVM can run for seconds.

    That thread writes straight to the file descriptor and waits on a bare lock, so it holds no
    lock that a forked child could need.
    """

    def __init__(self, title: str) -> None:
        self.title, self.step = title, ""
        self._start, self._running = time.monotonic(), threading.Lock()
        self._running.acquire()
        self._drawer: threading.Thread | None = None

    def __str__(self) -> str:
        return f"{self.title}{': ' * bool(self.step)}{self.step} ({self.seconds:.0f} s)"

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def log(self, message: str) -> None:
        _logger.log(logging.INFO if self.seconds >= DELAY_SECONDS else logging.DEBUG, message)

    def start_drawing(self) -> None:
        # Standard error may be None, closed or no file. No thread starts as the interpreter exits.
        with contextlib.suppress(AttributeError, OSError, ValueError, RuntimeError):
            if os.isatty(terminal := sys.stderr.fileno()) and os.environ.get("TERM") != "dumb":
                self._drawer = threading.Thread(target=self._draw, args=[terminal], daemon=True)
                self._drawer.start()

    def stop_drawing(self) -> None:
        self._running.release()
        if self._drawer and self._drawer.is_alive():
            self._drawer.join()

    def _draw(self, terminal: int) -> None:
        """The cursor is left in the first column, so that other output overwrites the line."""
        wait, is_drawn = DELAY_SECONDS, False
        with contextlib.suppress(OSError):  # The terminal may close at any time.
            while not self._running.acquire(timeout=wait):
                wait = _REDRAW_SECONDS
                if not _is_background_job(terminal):
                    text = "".join(c if " " <= c <= "~" else "?" for c in f"axloom: {self}")
                    width = os.get_terminal_size(terminal).columns or 80
                    is_drawn = bool(os.write(terminal, f"\r{text[: width - 1]}\x1b[K\r".encode()))
            if is_drawn:
                os.write(terminal, b"\r\x1b[K")


def _is_background_job(terminal: int) -> bool:
    """A job that the shell runs in the background must not draw over the prompt."""
    with contextlib.suppress(AttributeError, OSError):  # Windows, or not the session's terminal.
        return os.tcgetpgrp(terminal) != os.getpgrp()
    return False
