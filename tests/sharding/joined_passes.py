"""Both passes of a sharded call in one process, which `simulate` does not offer."""

import torch
from torch.testing import assert_close

from axloom import pipeline
from axloom.frontend.torch.aten.randomness import seed_source
from axloom.frontend.torch.host import TorchHost
from axloom.frontend.torch.sharding.calls import ModelCall
from axloom.frontend.torch.sharding.planning import Planner
from axloom.frontend.torch.sharding.structures import take_apart
from axloom.options import Options
from axloom.sharding.mesh import devices_of


def simulated_passes(function, args, mesh, shardings):
    """Last comes a function from the call's tensors and the tangents to results and gradients."""
    model = function if isinstance(function, torch.nn.Module) else None
    planner, call = Planner(mesh, shardings, Options()), ModelCall(model, function, args, {})
    traced = planner.trace(call, backward=True)
    partition = planner.later(call, traced, planner.first(call).partition()).partition()
    simulation = pipeline.simulation(partition, Options(), TorchHost())

    def run(inputs, on_each_device=False):
        inputs = [*inputs, *seed_source(traced.seeds)(), *traced.constants]
        return simulation.on_each_device(inputs) if on_each_device else simulation(inputs)

    return call, traced, partition, run


@torch.enable_grad()
def check_gradients(function, args, mesh, shardings):
    """Every device has its part of eager's results and gradients."""
    call, traced, partition, run = simulated_passes(function, args, mesh, shardings)
    results = take_apart(function(*args), "the results")[1]
    tangents = [torch.randn(result.shape, dtype=result.dtype) for result in results]
    wanted = [call.tensors[position] for position in traced.outline.differentiated]
    assert wanted
    expected = [*results, *torch.autograd.grad(results, wanted, tangents)]
    inputs = [*(t.detach().contiguous() for t in call.tensors), *tangents]
    for device, parts in zip(devices_of(mesh), run(inputs, on_each_device=True), strict=True):
        for tensor, part, whole in zip(
            partition.request.graph.outputs, parts, expected, strict=True
        ):
            placement = partition.deliveries[tensor].placement
            assert_close(part, whole[placement.local_slices(whole.shape, device)])
