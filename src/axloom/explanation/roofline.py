"""Measures the limits of a machine: its memory bandwidth and its peak rate of multiply-adds."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from axloom import pipeline
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import Const, Expr
from axloom.options import Options
from axloom.runtime.cpu.code import support_code
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cuda.host import GpuHost
from axloom.runtime.host import Host
from axloom.runtime.runner import Stopwatch

_COPIED = 1 << 25
"""The float32 elements that are copied, which must be more than any cache holds."""
_GPU_CHAINS, _GPU_STEPS = 16, 32
"""Each element takes this many chains of this many multiply-adds, to hide the GPU's memory."""


@dataclass(frozen=True)
class Roofline:
    bytes_per_second: float
    """The bytes that a large copy reads and writes."""
    operations_per_second: float
    """In float32. A multiply-add counts as two operations."""


def measure_roofline(host: Host) -> Roofline:
    bandwidth = 2 * _COPIED * DType.FLOAT32.itemsize / _seconds(lambda x: x, host)
    if not isinstance(host, GpuHost):
        return Roofline(bandwidth, cpu_peak(host.threads() if host.openmp else 1))
    operations = 2 * _GPU_CHAINS * _GPU_STEPS * _COPIED
    return Roofline(bandwidth, operations / _seconds(_multiply_adds, host))


def _multiply_adds(x: Expr) -> Expr:
    total = x
    for number in range(_GPU_CHAINS):
        chain: Expr = Const(number + 2.0, DType.FLOAT32)
        for _ in range(_GPU_STEPS - 1):
            chain = chain * x + x
        total = chain * x + total
    return total


def _seconds(formula: Callable[[Expr], Expr], host: Host) -> float:
    """The fastest time of an elementwise kernel. Its input is filled first: unwritten pages all
    map to one page of zeros, which would stay in the cache."""
    fill, build, stopwatch = GraphBuilder(), GraphBuilder(), Stopwatch()
    halves = fill.map((_COPIED,), lambda at: Const(0.5, DType.FLOAT32))
    inputs = pipeline.compile_graph(fill.finish([fill.pin(halves)]), Options(), host)([])
    x = build.input("x", (_COPIED,), DType.FLOAT32)
    graph = build.finish([build.pin(build.map(x.shape, lambda at: formula(x[at])))])
    run, _ = pipeline.compile_and_record(graph, Options(), host, stopwatch)
    run(inputs)
    return sum(stopwatch.measure(lambda: run(inputs), min).values())


_CHAINS = 12
"""Independent accumulators: enough for two units with a latency of six cycles."""
_STEPS = 4_000_000


def _spin_code(lanes: int) -> str:
    """LLVM IR for a loop of `_STEPS` iterations that does only multiply-adds in registers."""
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
    """The most float32 operations a second on `threads` threads. A multiply-add counts as two."""
    target = host_target(threads)
    lanes = target.lanes(4)
    code = support_code(_spin_code(lanes), target, ["spin"])
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.addresses["spin"])

    def seconds() -> float:
        vectors = [(ctypes.c_float * lanes)() for _ in range(threads)]
        team = [threading.Thread(target=spin, args=[vector]) for vector in vectors]
        start = time.perf_counter()
        for thread in team:
            thread.start()
        for thread in team:
            thread.join()
        return time.perf_counter() - start

    return 2 * lanes * _CHAINS * _STEPS * threads / min(seconds() for _ in range(15))
