"""How fast this CPU multiplies and adds when it has nothing else to do."""

from __future__ import annotations

import ctypes
import threading
import time

from axloom.runtime.cpu.code import support_code
from axloom.runtime.cpu.machines import host_target

_CHAINS = 12
"""Independent accumulators: enough for two units with a latency of six cycles."""
_STEPS = 4_000_000


def _multiply_adds(lanes: int) -> str:
    """LLVM IR for a function that does nothing else, `_STEPS` times."""
    vector, chains = f"<{lanes} x float>", range(_CHAINS)
    call = f"call {vector} @llvm.fmuladd.v{lanes}f32"
    return "\n".join(
        [
            f"declare {vector} @llvm.fmuladd.v{lanes}f32({vector}, {vector}, {vector})",
            'define void @spin(ptr %data) "prefer-vector-width"="512" {',
            f"%x = load {vector}, ptr %data, align 4",
            *(f"%first{k} = load volatile {vector}, ptr %data, align 4" for k in chains),
            "br label %loop\nloop:\n%step = phi i64 [0, %0], [%next, %loop]",
            *(f"%old{k} = phi {vector} [%first{k}, %0], [%new{k}, %loop]" for k in chains),
            *(f"%new{k} = {call}({vector} %x, {vector} %x, {vector} %old{k})" for k in chains),
            f"%next = add i64 %step, 1\n%done = icmp eq i64 %next, {_STEPS}",
            "br i1 %done, label %end, label %loop\nend:",
            *(f"store volatile {vector} %new{k}, ptr %data, align 4" for k in chains),
            "ret void\n}",
        ]
    )


def cpu_peak(threads: int) -> float:
    """float32 operations a second, a multiply-add being two."""
    target = host_target(threads)
    lanes = target.lanes(4)
    code = support_code(_multiply_adds(lanes), target, ["spin"])
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.addresses["spin"])

    def seconds() -> float:
        team = [
            threading.Thread(target=spin, args=[(ctypes.c_float * lanes)()]) for _ in range(threads)
        ]
        start = time.perf_counter()
        for thread in team:
            thread.start()
        for thread in team:
            thread.join()
        return time.perf_counter() - start

    return 2 * lanes * _CHAINS * _STEPS * threads / min(seconds() for _ in range(15))
