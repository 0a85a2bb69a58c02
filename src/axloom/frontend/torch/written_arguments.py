"""Changes to AOTAutograd's graph, so that a write to part of an argument copies no other part."""

from __future__ import annotations

import contextlib
from typing import Any, cast

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from axloom.frontend.torch.aten.viewing import is_view

aten = torch.ops.aten

_OF_AN_INPUT = (OutputType.alias_of_input, OutputType.is_input)


def write_in_place(module: GraphModule, facts: ViewAndMutationMeta) -> None:
    """`module` is a forward graph on plain tensors.

    It returns the new value of an argument that needs a gradient, for AOTAutograd to copy over the
    old. Now it makes that write itself and returns the same memory, which `copy_` leaves alone.
    It returns views of new values too, of which AOTAutograd only needs the layout.
    """
    if not any(info.mutates_data for info in facts.input_info):
        return
    graph = module.graph
    # Tokens, which order effects, come first among both.
    tokens, output = len(facts.tokens), graph.output_node()
    arguments = graph.find_nodes(op="placeholder")[tokens:]
    returned = tuple(cast(Any, output.args[0]))
    results = list(returned[tokens:])
    for number, position in enumerate(facts.mutated_inp_runtime_indices):
        info, argument = facts.input_info[position], arguments[position]
        if info.mutates_data and not (info.mutates_metadata or info.mutates_storage_metadata):
            with graph.inserting_before(output):
                graph.call_function(aten.copy_.default, (argument, results[number]))
            results[number] = _view(aten.detach.default, (argument,), argument)
    new_values = {
        write.args[0]: write.args[1]
        for write in graph.find_nodes(op="call_function", target=aten.copy_.default)
    }
    for number, about in enumerate(facts.output_info, len(facts.mutated_inp_runtime_indices)):
        if about.output_type in _OF_AN_INPUT and about.base_idx is not None:
            argument = arguments[about.base_idx]
            if isinstance(new := new_values.get(argument), Node):
                results[number] = _same_view(results[number], new, argument) or results[number]
    output.args = ((*returned[:tokens], *results),)
    module.recompile()


def _same_view(view: Node, new: Node, argument: Node) -> Node | None:
    """The view of `argument` that `view` is of its `new` value, if it is one."""
    if view is new:
        return argument
    base = _same_view(cast(Node, view.args[0]), new, argument) if is_view(view) else None
    return base and _view(view.target, (base, *view.args[1:]), view)


def _view(target: Any, args: tuple[Any, ...], like: Node) -> Node:
    """A new node, which goes ahead of the writes."""
    graph = like.graph
    first_write = graph.find_nodes(op="call_function", target=aten.copy_.default)[0]
    with graph.inserting_before(first_write):
        node = graph.call_function(target, args, like.kwargs)
    examples = map_arg((args, like.kwargs), lambda operand: operand.meta["val"])
    with (
        detect_fake_mode(examples) or contextlib.nullcontext(),
        enable_python_dispatcher(),
        torch.no_grad(),
    ):
        node.meta = {**like.meta, "val": target(*examples[0], **examples[1])}
    return node
