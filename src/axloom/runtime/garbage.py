"""What compilations leave behind, and Python's collector of cycles."""

import contextlib
import gc
from collections.abc import Iterator

from axloom.ir import axes, index
from axloom.runtime.forks import restoring


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    with restoring(gc.enable) if gc.isenabled() else contextlib.nullcontext():
        gc.disable()
        yield


def clear_index_caches() -> None:
    """Their keys hold the loops and tensors of finished compilations, which no later one has."""
    for value in (*vars(index).values(), *vars(axes).values()):
        if hasattr(value, "cache_clear"):
            value.cache_clear()
