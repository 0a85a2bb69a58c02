"""The last pass: from a graph's kernels and their code, an entry point that holds no graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from axloom.ir.expr import Tensor
from axloom.ir.graph import External, Graph
from axloom.ir.kernel import Cluster, Kernel, clusters_in
from axloom.runtime.program import (
    CompiledNest,
    EntryPoint,
    HostCall,
    KernelLaunch,
    ProgramStep,
    SizeConditions,
)


def assemble(
    graph: Graph, steps: Sequence[Kernel | External], code: Mapping[Any, object], outline: str = ""
) -> EntryPoint:
    """`code` has each cluster's, and for a GPU also each kernel's."""

    def nest(cluster: Cluster) -> CompiledNest:
        inputs, outputs = (tuple(t.storage for t in ts) for ts in (cluster.inputs, cluster.outputs))
        symbols, undo = cluster.signature[1], nest(cluster.undo) if cluster.undo else None
        return CompiledNest(
            code[cluster], inputs, outputs, symbols, cluster.work, cluster.source_lines(), undo
        )

    def assembled(step: Kernel | External) -> ProgramStep:
        if isinstance(step, Kernel):
            independent, tail = tuple(map(nest, step.independent)), tuple(map(nest, step.tail))
            return KernelLaunch(independent, tail, code=code.get(step))
        name = step.origins[0].operation if step.origins else step.reason
        return HostCall(name, step.call, step.inputs, step.results, step.is_library)

    return EntryPoint(
        SizeConditions(graph.symbols, work=sum(cluster.work for cluster in clusters_in(steps))),
        graph.inputs,
        with_dependences(list(map(assembled, steps))),
        graph.outputs,
        updated=tuple(target for target, _ in graph.updates),
        consumes_inputs=graph.consumes_inputs,
        outline=outline,
    )


def with_dependences(steps: list[ProgramStep]) -> tuple[ProgramStep, ...]:
    writer: dict[Tensor, int] = {}
    readers: dict[Tensor, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        if isinstance(step, KernelLaunch):
            written = [tensor for nest in step.nests for tensor in nest.outputs]
            after = {writer[tensor] for tensor in step.buffers if tensor in writer}
            after.update(reader for tensor in written for reader in readers.pop(tensor, ()))
            steps[position] = replace(step, after=tuple(sorted(after)))
            writer.update(dict.fromkeys(written, position))
            for tensor in step.buffers:
                readers[tensor].append(position)
    return tuple(steps)
