"""What this host can do at best: its multiply-add peak, and the time to move some bytes."""

import ctypes
import functools
import threading
import time

import torch

from axloom.targets.cpu.machines import host_target
from axloom.targets.cpu.native import LoadedCode, compile_object

CHAINS = 12
"""Independent accumulators: enough for two units with a latency of six cycles."""
STEPS = 4_000_000


def _multiply_adds(lanes):
    """LLVM IR for a function that does nothing else, `STEPS` times."""
    vector, chains = f"<{lanes} x float>", range(CHAINS)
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
            f"%next = add i64 %step, 1\n%done = icmp eq i64 %next, {STEPS}",
            "br i1 %done, label %end, label %loop\nend:",
            *(f"store volatile {vector} %new{k}, ptr %data, align 4" for k in chains),
            "ret void\n}",
        ]
    )


@functools.cache
def peak(threads):
    """float32 operations a second, a multiply-add being two."""
    target = host_target(threads)
    lanes = target.lanes(4)
    code = LoadedCode(compile_object(_multiply_adds(lanes), target), ["spin"])
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.addresses["spin"])

    def seconds():
        team = [
            threading.Thread(target=spin, args=[(ctypes.c_float * lanes)()]) for _ in range(threads)
        ]
        start = time.perf_counter()
        for thread in team:
            thread.start()
        for thread in team:
            thread.join()
        return time.perf_counter() - start

    return 2 * lanes * CHAINS * STEPS * threads / min(seconds() for _ in range(15))


def copying(size):
    """A call that moves `size` bytes: it reads half of them, and writes the other half."""
    source, target = torch.ones(2, max(size // 8, 1))
    return lambda: target.copy_(source)


def reading(size):
    """A call that reads `size` bytes, none of them from a cache if there are many."""
    turns = max(size // (512 << 20), 1)
    source = torch.ones(max(size // turns // 4, 1))
    return lambda: [source.sum() for _ in range(turns)]
