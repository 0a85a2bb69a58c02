"""A traced kernel as one PyTorch operator, which autograd and every back end can handle."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from axloom import pipeline
from axloom.frontend.kernels.gradients import backward_graph
from axloom.frontend.torch.cuda_host import host_on
from axloom.frontend.torch.host import TorchHost
from axloom.ir.builder import GraphBuilder
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph, Map, all_nodes
from axloom.ir.index import Atom, Index, Minimum, Quotient, product, terms_of
from axloom.ir.printer import Printer, format_graph
from axloom.ir.regions import Scheduled
from axloom.ir.rewrite import Copier
from axloom.options import Options
from axloom.runtime.replanning import LoadedProgram

PROGRAMS: weakref.WeakValueDictionary[str, KernelGraph] = weakref.WeakValueDictionary()
_IN_GRAPHS: set[KernelGraph] = set()
"""Keeps alive the kernels that fx graphs call, since those hold only their keys."""


class KernelGraph:
    """A traced loop kernel. It can run by itself or join another graph, on any strides."""

    def __init__(self, graph: Graph, options: Options, key: str) -> None:
        self.graph, self._options, self._key = graph, options, key
        self._backward: dict[tuple[int, ...], KernelGraph] = {}
        self._executables: dict[torch.device, LoadedProgram] = {}

    @staticmethod
    def of(graph: Graph, options: Options) -> KernelGraph:
        """The key is a digest of the graph, since PyTorch's caches outlast the process."""
        text = repr([*_contents(graph), sorted(options.disable), options.verify])
        key = hashlib.sha256(text.encode()).hexdigest()[:32]
        return PROGRAMS.setdefault(key, KernelGraph(graph, options, key))

    def __call__(self, inputs: Sequence[torch.Tensor], sizes: Sequence[Any]) -> list[torch.Tensor]:
        outputs: list[torch.Tensor] = _loop_kernel(self._key, list(inputs), list(sizes))
        return outputs

    def add_to(
        self, build: GraphBuilder, inputs: Sequence[Tensor], sizes: Sequence[Index]
    ) -> list[Tensor]:
        """Copy its nodes into another graph."""
        copier = Copier({}, dict(zip(self.graph.symbols, sizes, strict=True)))
        for own, given in zip(self.graph.inputs, inputs, strict=True):
            shape = copier.shape_of(own)  # Equal sizes may have different forms.
            same = given.shape == shape
            copier.tensors[own] = given if same else build.map(shape, given.__getitem__)
        for node in self.graph.nodes:
            if isinstance(node, Map) and not node.origins:  # It pins an output, as the caller will.
                copier.tensors[node.result] = copier.tensors[node.inputs[0]]
            else:
                build.extend([node.copied(copier)])
        return [copier.tensors[output] for output in self.graph.outputs]

    def backward(self, wanted: tuple[int, ...]) -> KernelGraph:
        """The kernel that computes the gradients of the inputs at these positions."""
        if wanted not in self._backward:
            graph = backward_graph(self.graph, [self.graph.inputs[k] for k in wanted])
            self._backward[wanted] = KernelGraph.of(graph, self._options)
        return self._backward[wanted]

    def executable(self, device: torch.device) -> LoadedProgram:
        """The kernel compiled by itself, for row-major inputs."""
        if device not in self._executables:
            self._executables[device] = self._compiled(host_on(device))
        return self._executables[device]

    def _compiled(self, host: TorchHost) -> LoadedProgram:
        build = GraphBuilder()
        sizes = [build.symbol(s.name, s.hint, s.minimum) for s in self.graph.symbols]
        shape_of = Copier({}, dict(zip(self.graph.symbols, sizes))).shape_of
        inputs = [build.input(t.name, shape_of(t), t.dtype) for t in self.graph.inputs]
        outputs = list(map(build.pin, self.add_to(build, inputs, sizes)))
        return pipeline.compile_graph(build.finish(outputs), self._options, host)


def device_of(inputs: Sequence[object]) -> torch.device:
    """The GPU of any input, or else the CPU. A variable number is always a tensor on the CPU."""
    gpus = (x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda)
    return next(gpus, torch.device("cpu"))


def _contents(graph: Graph) -> list[object]:
    exact = Printer(anonymous=True)
    parts: list[object] = [[(exact.name(s), s.minimum) for s in graph.symbols], format_graph(graph)]
    parts += map(exact.declaration, graph.inputs)
    for node in all_nodes(graph.nodes):
        parts += (exact.node(node), node.origins)
        if isinstance(node, Scheduled):
            parts += (node.steps, node.at_fixed_sizes and exact.region(node.at_fixed_sizes))
    return parts


@torch.library.custom_op("axloom::loop_kernel", mutates_args=(), device_types=("cpu", "cuda"))
def _loop_kernel(key: str, inputs: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    device = device_of(inputs)
    tensors = [x.to(device).contiguous() for x in inputs]
    return list(PROGRAMS[key].executable(device)(tensors, tuple(sizes)))


@_loop_kernel.register_fake
def _blank_results(key: str, inputs: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    _IN_GRAPHS.add(program := PROGRAMS[key])
    values: dict[Atom, Any] = dict(zip(program.graph.symbols, sizes))
    return [
        torch.empty(
            [_size(n, values) for n in t.shape],
            dtype=getattr(torch, t.dtype.label),
            device=device_of(inputs),
        )
        for t in program.graph.outputs
    ]


def _size(size: Index, values: Mapping[Atom, Any]) -> Any:
    """Evaluates `size` as `size_value` does, but leaves PyTorch's symbolic sizes symbolic."""

    def factor(atom: Atom) -> Any:
        if not isinstance(atom, Quotient | Minimum):
            return values[atom]
        left, right = (_size(operand, values) for operand in atom.operands)
        return left // right if isinstance(atom, Quotient) else torch.sym_min(left, right)

    return sum(count * product(map(factor, atoms)) for atoms, count in terms_of(size))


def _save(ctx: Any, inputs: tuple[str, list[torch.Tensor], list[int]], output: Any) -> None:
    key, tensors, ctx.sizes = inputs
    ctx.program = PROGRAMS[key]
    ctx.wanted = tuple(k for k, tensor in enumerate(tensors) if tensor.requires_grad)
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradients: list[torch.Tensor]) -> tuple[Any, ...]:
    program, inputs = ctx.program, ctx.saved_tensors
    given = (g for g, output in zip(gradients, program.graph.outputs) if output.dtype.is_float)
    found = dict(zip(ctx.wanted, program.backward(ctx.wanted)([*inputs, *given], ctx.sizes)))
    # PyTorch mistakes an empty list of sizes for a list of tensors, and expects a list back.
    return None, [found.get(k) for k in range(len(inputs))], None if ctx.sizes else []


_loop_kernel.register_autograd(_backward, setup_context=_save)
LOOP_KERNEL = torch.ops.axloom.loop_kernel
