"""Scheduling a cluster through the public API, and running what that gives."""

import hashlib
import math
from dataclasses import replace

import numpy as np
from nest_interpreter import interpret_nest

from axloom.compiler.loops.ir import parallel_loops
from axloom.compiler.schedule.phases import kernels_of
from axloom.frontend.kernels.scheduling import KernelSchedule
from axloom.ir.graph import Graph
from axloom.ir.interpret import interpret_nodes
from axloom.ir.kernel import Kernel
from axloom.options import Options
from axloom.runtime.cpu.code import ObjectCode
from axloom.runtime.cpu.llvm import compile_object
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.runtime.cpu.runner import CpuRunner
from axloom.targets.assembly import assemble
from axloom.targets.cpu import passes as cpu
from axloom.targets.cpu.emitter import emit_module

TARGET = host_target(2)


def object_code(nest, target):
    image = compile_object(emit_module(nest, target), target)
    return ObjectCode(hashlib.sha256(image).hexdigest(), bool(parallel_loops(nest.body)), image)


def schedule_of(cluster, target=TARGET):
    """Its `compile` gives the cluster with the steps."""
    return KernelSchedule(cluster, target, lambda steps: replace(cluster, steps=steps))


def unscheduled_results(cluster, arrays, sizes=None):
    values = dict(arrays)
    interpret_nodes(cluster.nodes, values, sizes or {})
    return [values[output] for output in cluster.outputs]


class Lowered:
    """The kernels of a cluster with steps, and their loop nests."""

    def __init__(self, cluster, target=TARGET, disable=()):
        self.cluster, self.target = cluster, target
        self.kernels = kernels_of(Kernel((cluster,)), target)
        options = Options.parse({"disable": disable})
        parts = (kernel.clusters[0] for kernel in self.kernels)
        self.nests = {part: cpu.loop_nest(part, options, target) for part in parts}

    def elements(self):
        """For each temporary, by name, how many."""
        buffers = (buffer for nest in self.nests.values() for buffer in nest.temporaries)
        return {buffer.name: math.prod(buffer.shape) for buffer in buffers}

    def interpret(self, arrays, sizes=None, backwards=False):
        values = dict(arrays)
        for part, nest in self.nests.items():
            own_sizes = [sizes[symbol] for symbol in nest.symbols]
            results = interpret_nest(nest, [values[t] for t in part.inputs], own_sizes, backwards)
            values.update(zip(part.outputs, results, strict=True))
        return [values[output] for output in self.cluster.outputs]

    def run(self, arrays, sizes=None):
        cluster, sizes = self.cluster, sizes or {}
        graph = Graph(tuple(sizes), cluster.inputs, cluster.nodes, cluster.outputs)
        code = {part: object_code(nest, self.target) for part, nest in self.nests.items()}
        executable = CpuRunner(assemble(graph, self.kernels, code), NumpyHost())
        inputs = [np.ascontiguousarray(arrays[tensor]) for tensor in cluster.inputs]
        return executable(inputs, tuple(sizes.values()))
