"""Writes through `expand` or `unfold`, whose views may repeat elements or leave some out.

AOTAutograd carries such a write back to the base by the view's gradient formula. That rounds, turns
an infinity into NaN, and zeroes what no window covers. So a graph that has one runs in eager.
"""

from __future__ import annotations

from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from axloom.frontend.torch.rewrites.examples import graphs_in, operation_name, storage_of

_REPEATING = {"expand", "expand_as", "broadcast_to", "unfold"}
_AUGMENTED = "iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift"
_ASSIGNING = {"setitem", *_AUGMENTED.split()}


def writes_through_repeating_view(module: GraphModule) -> bool:
    views: dict[Node, object] = {}  # With the storage that each lies in.
    for node in (node for each in graphs_in(module) for node in each.graph.nodes):
        bases = views.keys() & node.all_input_nodes
        if bases and not bases.isdisjoint(_written_by(node)):
            return True
        if operation_name(node) in _REPEATING:
            views[node] = storage_of(node)
        for base in bases:
            # A tuple, as from `split`, has no storage to tell by.
            if (own := storage_of(node)) is None or own in {views[base]}:
                views[node] = views[base]
    return False


def _written_by(node: Node) -> list[Node]:
    name = operation_name(node).removeprefix("__").removesuffix("__")
    is_in_place = (
        name in _ASSIGNING
        or node.kwargs.get("inplace")
        or (name.endswith("_") and name not in ("and_", "or_", "not_", "is_", "requires_grad_"))
    )
    written = node.args[:1] if is_in_place else node.kwargs.get("out")
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Node)]
