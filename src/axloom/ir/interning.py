"""One object for each distinct expression, so that equality and hashing cost nothing."""

from __future__ import annotations

import threading
import weakref
from typing import Any

_live: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Interned(type):
    """Calling such a class twice with equal positional arguments gives the same object."""

    def __call__(cls, *args: Any) -> Any:
        key = cls.identity(*args)  # type: ignore[attr-defined]
        if key is None:
            return super().__call__(*args)
        found = _live.get((cls, key))
        if found is None:
            with _lock:
                found = _live.setdefault((cls, key), super().__call__(*args))
        return found
