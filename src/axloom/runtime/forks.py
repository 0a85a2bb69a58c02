"""A forked child has only the thread that forked, but every lock that the others held.

So a fork waits for other threads' compilations. It waits only a few seconds, since those run the
user's code, which may be waiting for the forking thread. The child then resets the locks they held.
"""

from __future__ import annotations

# At a fork, this module and `logging` take locks that a compilation needs. Handlers run in reverse
# order of registration, so importing it first makes ours run before theirs.
import concurrent.futures.thread  # noqa: F401
import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_PATIENCE_SECONDS = 5.0
_RLock = type(threading.RLock())

_awaited: weakref.WeakSet[Any] = weakref.WeakSet()
_innermost: list[Any] = []
_held: dict[int, contextlib.ExitStack] = {}
"""The locks that each forking thread has taken."""
_restorers: dict[object, tuple[int, Callable[[], object]]] = {}


def fork_safe_lock() -> threading.RLock:
    _awaited.add(lock := threading.RLock())
    return lock


def hold_during_forks(lock: Any) -> None:
    """For a lock on state that a child could not repair. Its holder must wait for nothing else."""
    _innermost.append(lock)


@contextlib.contextmanager
def restoring(restore: Callable[[], object]) -> Iterator[None]:
    """Restores a process-wide setting at the end, and in a child that another thread forks."""
    key = object()
    try:
        _restorers[key] = threading.get_ident(), restore
        yield
    finally:
        restore()
        _restorers.pop(key, None)


def _before() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    held = _held[threading.get_ident()] = contextlib.ExitStack()
    for lock in _awaited_locks():
        if lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            held.callback(lock.release)
    while _is_another_thread_importing() and time.monotonic() < deadline:
        time.sleep(0.001)
    for lock in _innermost:
        held.enter_context(lock)


def _after() -> None:
    if held := _held.pop(threading.get_ident(), None):
        held.close()


def _in_child() -> None:
    _after()
    for lock in (*_awaited_locks(), *_global_locks()):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    for key, (thread, restore) in reversed(list(_restorers.items())):
        if thread != threading.get_ident():
            restore()
            del _restorers[key]


def _awaited_locks() -> list[Any]:
    """Dynamo holds its lock while it calls the back end, so that lock comes first."""
    dynamo = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    return [*([dynamo] if dynamo else []), *_awaited]


def _global_locks() -> Iterator[Any]:
    """The locks in axloom's modules, and the one in each `cached_property` in Python 3.11."""
    for name in filter(_is_own, list(sys.modules)):
        for value in list(vars(sys.modules[name]).values()):
            if type(value) is _RLock:
                yield value
            elif issubclass(type(value), type) and value.__module__ == name:
                for member in vars(value).values():
                    if type(member) is functools.cached_property and hasattr(member, "lock"):
                        yield member.lock


def _is_another_thread_importing() -> bool:
    """The compiler is imported at first use, and a child would wait for that import to end."""
    locks = sys.modules["_frozen_importlib"]._module_locks.copy()
    owners = {getattr(lock(), "owner", None) for name, lock in locks.items() if _is_own(name)}
    return bool(owners - {None, threading.get_ident()})


def _is_own(module: str) -> bool:
    return module.startswith("axloom.")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
