"""Getting hold of the graph behind a PyTorch function."""

from dataclasses import dataclass, replace
from unittest import mock

import torch

from axloom import pipeline
from axloom.frontend.torch.aten.layouts import TORCH_DTYPES, values_of
from axloom.frontend.torch.dynamo.aot import aot_backend
from axloom.frontend.torch.host import TorchHost
from axloom.ir.graph import Graph
from axloom.options import Options
from axloom.runtime.cpu.machines import host_target


@dataclass
class Traced:
    graph: Graph
    inputs: list
    sizes: tuple

    def executable(self, host=None, like=None, **options):
        """Code for this CPU; with `like`, in the vector widths and tiles of that other target."""

        def target(cores):
            own = host_target(cores)
            if like is None:
                return own
            return replace(like, triple=own.triple, cpu=own.cpu, features=own.features)

        with mock.patch.object(pipeline, "host_target", target):
            return pipeline.compile_graph(self.graph, Options.parse(options), host or TorchHost())

    def frozen(self, model):
        """With the parameters and buffers of `model` as the graph's weights."""
        own = {tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())}
        given = zip(self.graph.inputs, self.inputs)
        weights = frozenset(tensor for tensor, value in given if value.data_ptr() in own)
        return replace(self, graph=replace(self.graph, weights=weights))

    def run(self, **settings):
        return self.executable(**settings)(self.inputs, self.sizes)


def trace(fn, *args, dynamic=False):
    """The one graph of `fn`, and what it would be called with. Nothing is compiled."""
    calls = []

    def make_executable(graph):
        def record(inputs, sizes):
            calls.append(Traced(graph, list(inputs), sizes))
            bound = dict(zip(graph.symbols, sizes))
            return [
                torch.empty_strided(
                    values_of(t.shape, bound),
                    values_of(t.layout, bound),
                    dtype=TORCH_DTYPES[t.dtype],
                )
                for t in graph.outputs
            ]

        return record

    def backend(gm, example_inputs):
        return aot_backend(gm, example_inputs, make_executable)

    with torch.no_grad():
        torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)(*args)
    (call,) = calls
    return call


def assert_matches(actual, expected):
    """Float32 sums may be reordered, so they get more room than PyTorch's default."""
    loose = {"rtol": 1e-4, "atol": 1e-4} if expected.dtype is torch.float32 else {}
    torch.testing.assert_close(actual, expected, **loose)
