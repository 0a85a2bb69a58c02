"""Both passes of a sharded call in one process, which `simulate` does not offer."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
from torch.testing import assert_close

from axloom import pipeline
from axloom.frontend.torch.aten.randomness import seed_source
from axloom.frontend.torch.host import TorchHost
from axloom.frontend.torch.sharding.calls import ModelCall
from axloom.frontend.torch.sharding.marks import Marks
from axloom.frontend.torch.sharding.planning import Planner
from axloom.frontend.torch.sharding.structures import Parts
from axloom.options import Options
from axloom.sharding import simulation
from axloom.sharding.annotations import parse_shardings
from axloom.sharding.mesh import devices_of
from axloom.sharding.placement import PARTIAL
from axloom.sharding.training import training_programs


def simulation_of_two_calls(partition):
    """Each device runs its forward program and then its backward one, as a rank does."""
    request = partition.request
    if not request.gradients:
        return pipeline.simulation(partition, Options(), TorchHost())
    results = len(request.graph.needed) - len(request.gradients)

    def graphs_for(partition, device):
        graphs = training_programs(partition, device)
        return SimpleNamespace(symbols=graphs[0].symbols, both=graphs)

    def compiled(graphs):
        forward, backward = (
            pipeline.compile_for_device(graph, Options(), TorchHost()) for graph in graphs.both
        )

        def run(inputs, sizes):
            given = dict(zip(request.graph.inputs, inputs))
            tangents = list(map(given.pop, request.tangents))
            outputs = forward(list(given.values()), sizes)
            given = dict(zip(graphs.both[0].inputs, given.values()))
            kept = [given[tensor] for tensor in graphs.both[1].inputs if tensor in given]
            return outputs[:results] + backward([*kept, *outputs[results:], *tangents], sizes)

        return run

    with mock.patch.object(simulation, "device_program", graphs_for):
        return simulation.Simulation(partition, compiled, TorchHost())


def simulated_passes(function, args, mesh, shardings, fsdp=None, accumulates=False):
    """Last comes a function from the call's tensors and the tangents to results and gradients."""
    model = function if isinstance(function, torch.nn.Module) else None
    globs, goal = parse_shardings(shardings)
    planner = Planner(mesh, globs, Options(), fsdp, goal)
    call = ModelCall(model, function, args, {})
    with Marks(model, globs).installed():
        job = planner.training(call, planner.first(call))
    traced = job.traced
    partition = replace(job, accumulates=accumulates).partition()
    devices = simulation_of_two_calls(partition)

    def run(inputs, on_each_device=False):
        inputs = [*inputs, *seed_source(traced.seeds)(), *traced.constants]
        return devices.on_each_device(inputs) if on_each_device else devices(inputs)

    return call, traced, partition, run


@torch.enable_grad()
def check_gradients(function, args, mesh, shardings, **training):
    """Every device has its part of eager's results and gradients."""
    call, traced, partition, run = simulated_passes(function, args, mesh, shardings, **training)
    results = Parts.of(function(*args), "the results").tensors
    tangents = [torch.randn(result.shape, dtype=result.dtype) for result in results]
    wanted = [call.tensors[position] for position in traced.outline.differentiated]
    assert wanted
    expected = [*results, *torch.autograd.grad(results, wanted, tangents)]
    inputs = [*(t.detach().contiguous() for t in call.tensors), *tangents]
    outputs = zip(partition.request.graph.outputs, expected, strict=True)
    for (tensor, whole), parts in zip(outputs, zip(*run(inputs, on_each_device=True)), strict=True):
        placement, sums = partition.deliveries[tensor].placement, {}
        for device, part in zip(devices_of(mesh), parts, strict=True):
            first = tuple(0 if role is PARTIAL else at for role, at in zip(placement, device))
            sums[first] = sums[first] + part if first in sums else part
        for device, total in sums.items():
            assert_close(total, whole[placement.local_slices(whole.shape, device)])
