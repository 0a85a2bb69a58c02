"""A line on standard error for each long step."""

from __future__ import annotations

import sys
import time


class Progress:
    def __init__(self, is_quiet: bool) -> None:
        self._is_quiet, self._start = is_quiet, time.monotonic()

    def __call__(self, step: str) -> None:
        if not self._is_quiet:
            print(f"[{time.monotonic() - self._start:5.1f} s] {step}", file=sys.stderr, flush=True)
