"""Running samples, in eager or compiled, and keeping all that can be seen of each run.

A *program* takes a list of (args, kwargs), one for each of its samples, and gives their results.
"""

import operator

import torch
from op_samples import tensors_in
from torch._dynamo.backends.registry import lookup_backend
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only


def in_eager(function):
    return lambda calls: [function(*args, **kwargs) for args, kwargs in calls]


def through_dynamo(function, backend, dynamic=False):
    torch.compiler.reset()
    return torch.compile(in_eager(function), backend=backend, dynamic=dynamic)


def from_aot_autograd(function, backend, counts):
    """Hands `backend` a graph as Dynamo would, which saves a third of the time.

    `counts` has the number of results of each call.
    """
    compiled = None

    def compile_for(calls):
        inputs = tensors_in(calls)
        places = {id(tensor): place for place, tensor in enumerate(inputs)}

        def call_all(*tensors):
            traced = tree_map_only(torch.Tensor, lambda tensor: tensors[places[id(tensor)]], calls)
            return tree_leaves(in_eager(function)(traced))

        graph = torch.fx.Graph()
        placeholders = tuple(graph.placeholder(f"x{place}") for place in range(len(inputs)))
        results = graph.call_function(call_all, placeholders)
        graph.output(
            [graph.call_function(operator.getitem, (results, k)) for k in range(sum(counts))]
        )
        mode = FakeTensorMode(shape_env=ShapeEnv())
        fakes = [mode.from_tensor(tensor, static_shapes=True) for tensor in inputs]
        with tracing(TracingContext(mode)):
            return lookup_backend(backend)(torch.fx.GraphModule({}, graph), fakes)

    def program(calls):
        nonlocal compiled
        compiled = compiled or compile_for(calls)
        results = iter(compiled(*tensors_in(calls)))
        return [[next(results) for _ in range(count)] for count in counts]

    return program


def observe(program, samples, calls=None, seed=0):
    """For each sample, its outputs, its inputs afterwards and their gradients, by label."""
    calls = calls or [sample.copied() for sample in samples]
    torch.default_generator.manual_seed(seed)
    runs, outputs, cotangents, wanted = [], [], [], []
    for sample, call, results in zip(samples, calls, program(calls), strict=True):
        seen = {f"output {k}": value for k, value in enumerate(tree_leaves(results))}
        for k, output in enumerate(seen.values()):
            if sample.gradients and isinstance(output, torch.Tensor) and output.requires_grad:
                outputs.append(output)
                cotangents.append(_cotangent(output, k))
        for k, tensor in enumerate(tensors_in(call)):
            seen[f"input {k}"] = tensor
            if sample.gradients and tensor.requires_grad:
                wanted.append((seen, f"gradient {k}", tensor))
        runs.append(seen)
    inputs = [tensor for _, _, tensor in wanted]
    gradients = [None] * len(inputs)
    if outputs and inputs:
        gradients = torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
    for (seen, label, tensor), gradient in zip(wanted, gradients):
        seen[label] = torch.zeros_like(tensor) if gradient is None else gradient
    return runs


def _cotangent(output, seed):
    """Values that every float dtype holds exactly, so that all runs get the same."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(output.shape, generator=generator, dtype=torch.float32)
    values = values.bfloat16().to(output.dtype)
    return values if output.layout is torch.strided else values.sparse_mask(output.detach())
