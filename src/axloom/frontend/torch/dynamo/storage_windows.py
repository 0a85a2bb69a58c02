"""`as_strided` of an argument's storage, in a graph that writes to that storage.

AOTAutograd replaces an updated argument by a new tensor, which has neither its place in the storage
nor its neighbours, and would address that instead. So such a graph runs in eager.
"""

from __future__ import annotations

from torch import Tensor
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from axloom.frontend.torch.rewrites.eager_strides import is_row_major
from axloom.frontend.torch.rewrites.examples import (
    example_of,
    graphs_in,
    operation_name,
    storage_of,
)


def addresses_written_storage(module: GraphModule, facts: ViewAndMutationMeta | None) -> bool:
    inputs = facts.input_info if facts else []
    if not any(info.mutates_data for info in inputs):
        return False
    arguments = module.graph.find_nodes(op="placeholder")
    is_aligned = len(arguments) == len(inputs)
    for node in (node for each in graphs_in(module) for node in each.graph.nodes):
        if not operation_name(node).startswith("as_strided"):
            continue
        storage = storage_of(node.all_input_nodes[0])
        for position, argument in enumerate(arguments):
            if storage is not None and storage_of(argument) == storage:
                may_be_written = not is_aligned or inputs[position].mutates_data
                # What lies beyond one argument may be another.
                if may_be_written or not _stays_within(node, example_of(argument)):
                    return True
    return False


def _stays_within(node: Node, argument: Tensor | None) -> bool:
    window = example_of(node)
    has_offset = len(node.args) > 3 or "storage_offset" in node.kwargs
    if window is None or argument is None or has_offset or not is_row_major(argument):
        return False
    first = window.storage_offset() - argument.storage_offset()
    last = first + sum((extent - 1) * step for extent, step in zip(window.shape, window.stride()))
    return statically_known_true(last < argument.numel())
