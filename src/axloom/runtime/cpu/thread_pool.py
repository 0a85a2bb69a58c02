"""axloom's own threads, for where there is no OpenMP runtime to share. See `thread_pool.ll`."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import os
import signal
import time
from pathlib import Path

from axloom.hardware import Target
from axloom.runtime.cpu.code import support_code
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.host import OpenMP

_SIGNAL_SET_BYTES = 128


@functools.cache
def own_threads() -> OpenMP | None:
    """Each thread starts when a team first needs it. None on a system without pthreads."""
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
            _pause_function(target.triple),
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


def _pause_function(triple: str) -> str:
    """Tells the core that this is a spin loop."""
    declaration = call = ""
    if triple.startswith("x86"):
        declaration, call = (
            "declare void @llvm.x86.sse2.pause()",
            "call void @llvm.x86.sse2.pause()",
        )
    elif triple.startswith(("aarch64", "arm64")):
        # Most Arm cores treat `yield` as no instruction at all.
        declaration = "declare void @llvm.aarch64.isb(i32)"
        call = "call void @llvm.aarch64.isb(i32 15)"
    return f"{declaration}\ndefine internal void @pause() nounwind {{\n  {call}\n  ret void\n}}"
