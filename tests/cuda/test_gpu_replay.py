"""What a replay copies and when it captures, with a stand-in for CUDA's graphs."""

import contextlib
from unittest import mock

import pytest
import torch
from simulated_gpu import SimulatedHost
from torch import randn

from axloom.frontend.torch import cuda_host
from axloom.runtime.cuda.launch import BoundLaunch


@pytest.fixture
def graphs(simulator, monkeypatch):
    """Those that have been captured. Like real ones, they have their addresses built in."""
    made, memory = [], []
    launch, allocator = BoundLaunch.__call__, SimulatedHost.allocator

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            self.launches, self.replays, self.pool = [], 0, lambda: pool or self
            monkeypatch.setattr(BoundLaunch, "__call__", lambda *a: self.launches.append(a))

        def capture_end(self):
            monkeypatch.setattr(BoundLaunch, "__call__", launch)
            made.append(self)

        def replay(self):
            self.replays += 1
            for arguments in self.launches:
                launch(*arguments)

    def keeping(*layout):
        return lambda: memory.append(allocator(*layout)()) or memory[-1]

    cuda = mock.Mock(CUDAGraph=Graph, is_current_stream_capturing=lambda: False)
    cuda.stream = contextlib.nullcontext
    changed = {"cuda": cuda}
    stand_in = type("Torch", (), {"__getattr__": lambda _, n: changed.get(n, getattr(torch, n))})
    monkeypatch.setattr(cuda_host, "torch", stand_in())
    monkeypatch.setattr(cuda_host, "_capturing_stream", lambda device: mock.Mock())
    monkeypatch.setattr(cuda_host, "_pools", {})
    monkeypatch.setattr(cuda_host, "_is_on_gpu", torch.is_tensor)
    monkeypatch.setattr(SimulatedHost, "allocator", keeping)
    monkeypatch.setattr(SimulatedHost, "with_replay", lambda _, call: cuda_host.Replay(call, None))
    with simulator(), torch.no_grad():
        yield made


def test_inputs_that_move_are_copied_and_results_are_kept(graphs):
    def function(table, index, count):
        count.add_(1)
        return (table[:, 1::2] * index).T, table.softmax(1)

    compiled, table, count = torch.compile(function, backend="axloom"), randn(4, 6), torch.zeros(1)
    given = [randn(4, 9)[:, ::3] for _ in range(4)]
    results = [compiled(table, each, count) for each in given]
    torch.testing.assert_close(results, [function(table, each, torch.zeros(1)) for each in given])
    assert [graph.replays for graph in graphs] == [3] and count == 4


def test_a_parameter_that_moves_is_captured_anew_in_the_same_memory(graphs):
    compiled = torch.compile(lambda weight, index: weight[index] * 2, backend="axloom")
    weights, index = [torch.nn.Parameter(randn(5)) for _ in range(12)], torch.tensor([4, 1])
    for weight in weights * 2:
        torch.testing.assert_close(compiled(weight, index), weight[index] * 2)
    assert [(graph.replays, graph.pool()) for graph in graphs] == [(2, graphs[0])] * 8
    with pytest.raises(IndexError):
        compiled(weights[1], index.add_(1))


def test_a_call_with_no_memory_to_capture_is_launched(graphs, monkeypatch):
    monkeypatch.setattr(cuda_host, "_blank_like", mock.Mock(side_effect=torch.OutOfMemoryError))
    compiled = torch.compile(lambda x: x * 2, backend="axloom")
    for x in [randn(5) for _ in range(3)]:
        assert torch.equal(compiled(x), x * 2)
    assert not graphs
