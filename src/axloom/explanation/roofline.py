"""The best that a host can do: its bandwidth and its multiply-add peak."""

from __future__ import annotations

from dataclasses import dataclass

from axloom import pipeline
from axloom.explanation.cpu_peak import cpu_peak
from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.dtype import DType
from axloom.ir.expr import Const, Expr
from axloom.ir.graph import Graph
from axloom.options import Options
from axloom.runtime.cuda.host import GpuHost
from axloom.runtime.host import Host
from axloom.runtime.stopwatch import Stopwatch

_COPIED = 1 << 25
"""Elements: more than the caches hold."""
_CHAINS, _STEPS = 16, 32
"""Multiply-adds for each element, so that a GPU does not wait for its memory."""


@dataclass(frozen=True)
class Roofline:
    bytes_per_second: float
    """Read and written by a large copy."""
    operations_per_second: float
    """In float32, a multiply-add being two."""


def measure_roofline(host: Host) -> Roofline:
    bandwidth = 2 * _COPIED * DType.FLOAT32.itemsize / _seconds(_copy(_COPIED), host)
    if not isinstance(host, GpuHost):
        return Roofline(bandwidth, cpu_peak(host.threads() if host.openmp else 1))
    operations = 2 * _CHAINS * _STEPS * _COPIED
    return Roofline(bandwidth, operations / _seconds(_multiply_adds(_COPIED), host))


def _copy(size: int) -> Graph:
    build = GraphBuilder()
    return build.finish([build.pin(build.input("x", (size,), DType.FLOAT32))])


def _multiply_adds(size: int) -> Graph:
    build = GraphBuilder()
    x = build.input("x", (size,), DType.FLOAT32)

    def element(at: Point) -> Expr:
        total: Expr = x[at]
        for number in range(_CHAINS):
            chain: Expr = Const(number + 2.0, DType.FLOAT32)
            for _ in range(_STEPS - 1):
                chain = chain * x[at] + x[at]
            total = chain * x[at] + total
        return total

    return build.finish([build.pin(build.map(x.shape, element))])


def _seconds(graph: Graph, host: Host) -> float:
    """Its input is written first: pages that never were would all be one page of zeros."""
    build = GraphBuilder()
    halves = build.map(graph.inputs[0].shape, lambda at: Const(0.5, DType.FLOAT32))
    inputs = pipeline.compile_graph(build.finish([build.pin(halves)]), Options(), host)([])
    stopwatch = Stopwatch()
    run, _ = pipeline.compile_and_record(graph, Options(), host, stopwatch)
    run(inputs)
    return sum(stopwatch.measure(lambda: run(inputs), min).values())
