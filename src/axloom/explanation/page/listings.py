"""A loop nest at each step on its way to machine code. Compilation keeps none of them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from axloom.compiler.loops.ir import LoopNest
from axloom.compiler.loops.printer import format_nest
from axloom.explanation.page.document import Data
from axloom.hardware import Gpu, Target
from axloom.ir.expr import Tensor
from axloom.ir.graph import Node
from axloom.ir.index import hint
from axloom.ir.kernel import Cluster
from axloom.ir.printer import Printer
from axloom.ir.work import example_bytes
from axloom.options import Options
from axloom.runtime.compilation_lock import compilation_lock
from axloom.runtime.cpu.llvm import compile_assembly
from axloom.targets.cpu import passes as cpu
from axloom.targets.cpu.emitter import emit_module
from axloom.targets.cuda import passes as gpu

_DIRECTIVE = re.compile(r"^\s*\.(?:cfi_|p2align|file|type|size|globl|ident|section|text).*\n", re.M)


def listing(cluster: Cluster, options: Options, target: Target) -> Data:
    def nest(*disabled: str) -> LoopNest:
        without = replace(options, disable=options.disable.union(disabled))
        if isinstance(target, Gpu):
            return gpu.loop_nest(cluster, without, target)[0]
        return cpu.loop_nest(cluster, without, target)

    with compilation_lock:
        separate, inlined, compacted = nest("inlining", "compaction"), nest("compaction"), nest()
        assembly = None if isinstance(target, Gpu) else _assembly(compacted, target)
    return {
        "operations": definitions(cluster.all_nodes),
        "separate": _loops(separate),
        "inlined": _loops(inlined),
        "compacted": _loops(compacted),
        "assembly": assembly,
        "buffers": list(_buffers(inlined, compacted)),
    }


def definitions(nodes: Sequence[Node]) -> str:
    return "\n".join(map(Printer().node, nodes))


def type_of(tensor: Tensor) -> str:
    """At the example sizes."""
    return f"{tensor.dtype}{list(map(hint, tensor.shape))}"


def _loops(nest: LoopNest) -> str:
    """Without the declarations, which the table of buffers has."""
    declared = len(nest.inputs) + len(nest.outputs) + len(nest.temporaries)
    return "\n".join(format_nest(nest).split("\n")[declared:])


def _assembly(nest: LoopNest, target: Target) -> str:
    text = compile_assembly(emit_module(nest, target), target)
    return _DIRECTIVE.sub("", text).expandtabs(4).strip("\n")


def _buffers(before: LoopNest, after: LoopNest) -> Iterator[Data]:
    """Compaction makes new temporaries, under the old names."""
    earlier: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in before.temporaries:
        earlier[tensor.name].append(tensor)
    printer = Printer()
    groups = {"input": after.inputs, "output": after.outputs, "temporary": after.temporaries}
    for role, tensors in groups.items():
        for tensor in tensors:
            olds = earlier[tensor.name] if role == "temporary" else []
            old = olds.pop(0) if olds else tensor
            yield {
                "name": printer.name(tensor),
                "role": "shared" if tensor in after.shared else role,
                "type": type_of(tensor),
                "bytes": example_bytes(tensor),
                "typeBefore": type_of(old),
                "bytesBefore": example_bytes(old),
            }
