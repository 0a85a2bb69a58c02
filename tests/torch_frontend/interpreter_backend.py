"""A torch.compile back end that runs translated graphs on the reference interpreter."""

import dataclasses

import torch

from axloom.frontend.torch.aten.layouts import TORCH_DTYPES, values_of
from axloom.frontend.torch.dynamo.aot import aot_backend
from axloom.ir.dtype import DType
from axloom.ir.graph import External
from axloom.ir.interpret import interpret_nodes
from axloom.ir.verify import verify_graph


def to_array(tensor, value, sizes):
    """Also checks the layout, which native code would take on trust."""
    assert value.dtype is TORCH_DTYPES[tensor.dtype]
    assert value.shape == values_of(tensor.shape, sizes)
    for extent, actual, pinned in zip(
        value.shape, value.stride(), values_of(tensor.strides, sizes)
    ):
        assert extent < 2 or actual == pinned or value.numel() == 0
    value = value.detach()
    return (value.float() if tensor.dtype is DType.BFLOAT16 else value).numpy().copy()


def to_torch(tensor, array, sizes):
    shape, strides = values_of(tensor.shape, sizes), values_of(tensor.strides, sizes)
    result = torch.empty_strided(shape, strides, dtype=TORCH_DTYPES[tensor.dtype])
    return result.copy_(torch.from_numpy(array.copy() if array.ndim else array[None]).view(shape))


@dataclasses.dataclass
class Interpreted:
    graph: object

    def __call__(self, inputs, sizes):
        graph = self.graph
        sizes = dict(zip(graph.symbols, sizes, strict=True))
        arrays, held = {}, {}

        def receive(tensors, values):
            for tensor, value in zip(tensors, values, strict=True):
                held[tensor] = value
                if tensor.dtype is not DType.OPAQUE and value is not None:  # None is a token.
                    arrays[tensor] = to_array(tensor, value, sizes)

        def hand_over(tensor):
            if tensor not in held:
                held[tensor] = to_torch(tensor, arrays[tensor], sizes)
            return held[tensor]

        receive(graph.inputs, inputs)
        for node in graph.nodes:
            if isinstance(node, External):
                receive(node.results, node.call([hand_over(t) for t in node.inputs], sizes))
            else:
                interpret_nodes([node], arrays, sizes)
        for target, value in graph.updates:
            held[target].data.copy_(hand_over(value))
        return [hand_over(output) for output in graph.outputs]


class Recorder:
    """A back end that keeps the graphs it is given, and runs them with `make_executable`."""

    def __init__(self, make_executable=Interpreted):
        self.graphs = []
        self.make_executable = make_executable

    def __call__(self, gm, example_inputs):
        return aot_backend(gm, example_inputs, self.record)

    def record(self, graph):
        verify_graph(graph)
        self.graphs.append(graph)
        return self.make_executable(graph)

    @property
    def externals(self):
        return [node for graph in self.graphs for node in graph.nodes if isinstance(node, External)]

    @property
    def fallbacks(self):
        return [node.origins[0].operation for node in self.externals]
