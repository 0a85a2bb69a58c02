"""Whether the caller has asked to hear of floating-point errors, which kernels do not report."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy._core import _ufunc_config

error_state: Callable[[], object] = vars(_ufunc_config)["_extobj_contextvar"].get
"""An object that `np.errstate` and `np.seterr` replace. `np.geterr` is too slow for every call."""
_NUMPYS_WORDS = re.compile("encountered|divide|overflow|underflow|invalid|slice|freedom")


def acts_on_errors(modes: Iterable[object]) -> bool:
    return any(mode not in ("ignore", "warn", None) for mode in modes)


@functools.lru_cache(maxsize=16)
def has_error_handling(state: object) -> bool:
    """`state` is what `error_state` gives now."""
    return acts_on_errors(np.geterr().values())


class WarningFilters:
    """Remembers the last filters under which NumPy's RuntimeWarnings were not errors."""

    harmless: list[Any] | None = None

    def raise_numpys(self) -> bool:
        filters = list(warnings.filters)
        for action, message, category, module, line in filters:
            if not issubclass(RuntimeWarning, category):
                continue
            may_match = not message or message.match("") or _NUMPYS_WORDS.search(message.pattern)
            if action == "error" and may_match:
                return True
            if not (message or module or line):
                break
        self.harmless = filters
        return False
