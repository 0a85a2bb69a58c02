"""The threads that kernels run on: how many, and whether they are PyTorch's or axloom's own.

An OpenMP runtime that PyTorch has loaded is shared, because its threads spin for milliseconds after
each region, on the cores that a second pool would need. Otherwise `threads.ll` is the pool.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import math
import os
import signal
import time
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from axloom.hardware import Target
from axloom.runtime.cpu.code import support_code
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.host import OpenMP

OWN_VARIABLE = "AXLOOM_NUM_THREADS"
_MOST_THREADS = 1024
_OPENMP_FUNCTIONS = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
_PAUSE_SOFT = 1
_FORKED_WITHOUT_EXEC = 0x40
"""Linux's `PF_FORKNOEXEC`."""
_SIGNAL_SET_BYTES = 128


@functools.cache
def thread_count() -> int:
    """What the environment asks for, or else the cores that the process may keep busy."""
    for name in (OWN_VARIABLE, "OMP_NUM_THREADS"):
        if text := os.environ.get(name, "").strip():
            return _parsed(name, text)
    return _available_cores()


@functools.cache
def count_despite(bad_setting: str) -> int:
    """As OpenMP does, this warns of the setting and goes on without it."""
    warnings.warn(bad_setting, RuntimeWarning, stacklevel=1)
    return _available_cores()


if hasattr(os, "register_at_fork"):
    # A worker process often narrows its affinity or environment before it computes.
    os.register_at_fork(after_in_child=thread_count.cache_clear)
    os.register_at_fork(after_in_child=count_despite.cache_clear)


def cgroup_quotas(root: Path) -> Iterator[int]:
    """In cores, rounded up: the quota of each control group that the process is inside."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except (OSError, ValueError):
        return
    for membership in memberships:
        controllers, _, path = membership.partition(":")[2].partition(":")
        if not controllers:
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may have its own group mounted as the root, which is the last of these.
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            # No limit is written as "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                words = " ".join((mount / folder / name).read_text() for name in files).split()
                quota, period = map(int, words)
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)


def _parsed(name: str, text: str) -> int:
    # OpenMP allows a list, with a count for each level of nesting.
    count = text if name == OWN_VARIABLE else text.partition(",")[0].strip()
    if not (count.isdecimal() and 1 <= int(count) <= _MOST_THREADS):
        raise ValueError(
            f"{name} is {text!r}, but must be a whole number from 1 to {_MOST_THREADS}.\n"
            "Correct it or unset it. Until then, every available core is used."
        )
    return int(count)


def _available_cores() -> int:
    return min(_allowed_cores(), *cgroup_quotas(Path("/")), _MOST_THREADS)


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def linked_openmp(library_path: str) -> OpenMP | None:
    """The runtime that the library is linked to, if it has GNU's entry points."""
    try:
        library = ctypes.CDLL(library_path)
        functions = [getattr(library, name) for name in _OPENMP_FUNCTIONS]
    except (OSError, AttributeError):
        return None
    return OpenMP(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))


def fork_safe_openmp(library_path: str) -> OpenMP | None:
    """`linked_openmp`, provided that using it can hang neither this process nor a child.

    After a fork, GNU's runtime waits for ever for the threads that the parent had.
    """
    if _may_be_forked() or not stop_threads_before_forks(library_path):
        return None
    return linked_openmp(library_path)


@functools.cache
def stop_threads_before_forks(library_path: str) -> bool:
    """Stop OpenMP's threads before each fork, if it can. They start again when next needed."""
    try:
        stop_threads = ctypes.CDLL(library_path).omp_pause_resource_all
    except (OSError, AttributeError):
        return False
    os.register_at_fork(before=functools.partial(stop_threads, _PAUSE_SOFT))
    return True


def _may_be_forked() -> bool:
    """Asks the kernel, since the fork may have come before this module was imported."""
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
        return bool(int(after_name.split()[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, ValueError, IndexError):
        return True


@functools.cache
def own_threads() -> OpenMP | None:
    """axloom's own pool, whose threads start when first needed. None without pthreads."""
    if not _has_pthreads():
        return None
    target = host_target(cores=1)
    source = pool_source(target)
    entry_points = [field.name for field in dataclasses.fields(OpenMP)]
    code = support_code(source, target, [*entry_points, "initialise", "forget_threads"])
    if ctypes.CFUNCTYPE(ctypes.c_int)(code.addresses["initialise"])():
        return None
    # Workers run this code until the process ends, which is after Python has freed its objects.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
    os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(code.addresses["forget_threads"]))
    return OpenMP(*(code.addresses[name] for name in entry_points))


def pool_source(target: Target) -> str:
    mask = "".join(f"\\{byte:02x}" for byte in _blocked_signals())
    return "\n".join(
        [
            Path(__file__).with_suffix(".ll").read_text(),
            f"@CLOCK_MONOTONIC = internal constant i32 {time.CLOCK_MONOTONIC}",
            f"@SIG_SETMASK = internal constant i32 {signal.SIG_SETMASK.value}",
            f'@BLOCKED_SIGNALS = internal constant [{_SIGNAL_SET_BYTES} x i8] c"{mask}", align 8',
            pause_function(target.triple),
        ]
    )


def _has_pthreads() -> bool:
    return os.name == "posix" and hasattr(ctypes.CDLL(None), "pthread_create")


def _blocked_signals() -> bytes:
    """A `sigset_t` of all but the faults, which must reach handlers such as `faulthandler`."""
    library, signals = ctypes.CDLL(None), ctypes.create_string_buffer(_SIGNAL_SET_BYTES)
    library.sigfillset(signals)
    for fault in (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL):
        library.sigdelset(signals, fault.value)
    return signals.raw


def pause_function(triple: str) -> str:
    """Tells the core that this is a spin loop."""
    declaration = call = ""
    if triple.startswith("x86"):
        declaration = "declare void @llvm.x86.sse2.pause()"
        call = "call void @llvm.x86.sse2.pause()"
    elif triple.startswith(("aarch64", "arm64")):
        # Most Arm cores treat `yield` as no instruction at all.
        declaration = "declare void @llvm.aarch64.isb(i32)"
        call = "call void @llvm.aarch64.isb(i32 15)"
    return f"{declaration}\ndefine internal void @pause() nounwind {{\n  {call}\n  ret void\n}}"
