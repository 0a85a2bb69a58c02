"""Splitting a training graph into its forward and backward passes."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Set
from typing import Any, TypeGuard, cast

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from axloom import costs
from axloom.frontend.torch.aten.decompositions import decomposition_of
from axloom.frontend.torch.aten.nodes import argument_named, calls_of, is_view, storage_of
from axloom.frontend.torch.aten.randomness import number_seeds
from axloom.frontend.torch.lowerings.registry import lowering_of

aten = torch.ops.aten

_PARAMETERS = "static_lifetime_input_indices"
_BACKWARD, _DRAW = "axloom_backward", "axloom_draw"
_NORMALISATIONS = (aten.native_layer_norm.default, aten.native_group_norm.default)
_KNOWN_LIBRARIES = ("aten", "prims", "axloom")
_LONGEST_CHAIN = 4
"""A value is recomputed only through fewer operations than this. Without a limit, a residual stream
would be computed whole at the start of the backward pass."""

_storage = functools.partial(storage_of, key="val")


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **settings: Any
) -> tuple[GraphModule, GraphModule]:
    """Split by PyTorch's minimum cut, with corrections to what it saves and recomputes."""
    graph, results = joint.graph, num_fwd_outputs
    mark_backward(graph)
    checkpointed = _read_by(graph, is_checkpointed)
    # The arguments and results that eager saves too, and so forbids the caller to overwrite.
    kept = (_read_by(graph, is_backward) | checkpointed) & _in_callers_hands(graph, results)
    arguments = graph.find_nodes(op="placeholder")
    # The cut takes parameters to cost nothing, which is untrue of one that would be copied.
    free = [k for k in settings.get(_PARAMETERS) or () if _storage(arguments[k]) in kept]
    settings[_PARAMETERS] = free
    trusted = checkpointed | _storages(arguments[k] for k in free)
    number_seeds(joint)
    for number, node in enumerate(graph.nodes):
        # A checkpoint's draws are left to PyTorch, which restores the generator for them.
        if _may_draw(node) and not is_backward(node) and not is_checkpointed(node):
            node.meta[_DRAW] = number
    mark_cheap_values(graph)
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=results, **settings
    )
    save_draws(forward, backward, results)
    # A write to the source of a recomputed value would reach gradients that it leaves alone in
    # eager. But the backward pass's own writes must reach the original, and not a copy.
    sources = _read_by(backward.graph, lambda node: not is_backward(node) and not is_view(node))
    unchanging = kept - (sources - _written_by(backward.graph) - trusted)
    copy_what_may_change(forward, backward, results, unchanging)
    save_channels_last(forward, backward, results)
    return forward, backward


def mark_cheap_values(joint: Graph) -> None:
    """Have the backward pass recompute the values that follow cheaply from those that it keeps.

        h = x @ w;  a = gelu(h);  y = a @ v

    The gradient of `gelu` needs `h`, and that of `v` needs `a`. PyTorch's partitioner saves both,
    since it recomputes nothing that a matmul reads. Here `a` costs one more pass, and is not saved.
    """
    backward = {node for node in joint.nodes if is_backward(node)}
    bases: dict[Node, Node] = {}
    for node in joint.nodes:
        is_whole_view = is_view(node) and node.target is not operator.getitem
        bases[node] = bases[node.all_input_nodes[0]] if is_whole_view else node
    readers = (node for node in backward if not is_size(node))
    needed = {bases[operand] for reader in readers for operand in reader.all_input_nodes}
    steps: dict[Node, int] = {}
    """For each value, how many operations compute it from values that are saved anyway."""
    for node in (node for node in joint.nodes if node not in backward and bases[node] is node):
        before = [steps.get(bases[operand], _LONGEST_CHAIN) for operand in node.all_input_nodes]
        is_part = node.target is operator.getitem
        length = max(before, default=0) + (not is_part)
        if _is_statistic(node):
            steps[node] = 0
        elif (is_part and 0 < length < _LONGEST_CHAIN) or (
            _is_cheap(node) and length < _LONGEST_CHAIN
        ):
            steps[node] = length
        elif node in needed or is_size(node):
            steps[node] = 0
    for node in reversed(joint.nodes):
        if node not in backward and bases[node] in needed and steps.get(bases[node]):
            node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
            needed.update(bases[operand] for operand in node.all_input_nodes)
    # A kernel conjugates as it reads, whereas a saved conjugate would be copied first.
    for node in backward.intersection(calls_of(joint, aten._conj.default)):
        node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def mark_backward(joint: Graph) -> None:
    """Mark the backward nodes. A custom function's have no tag, but PyTorch traces them last."""
    has_begun = False
    for node in joint.nodes:
        tag = node.meta.get("partitioner_tag") or ""
        gradients = (n for n in node.all_input_nodes if n.name.startswith("tangents"))
        has_begun = has_begun or tag == "is_backward" or any(gradients)
        is_untagged = not tag and node.op == "call_function"
        node.meta[_BACKWARD] = "backward" in tag or (has_begun and is_untagged)


def is_backward(node: Node) -> bool:
    return bool(node.meta.get(_BACKWARD))


def is_checkpointed(node: Node) -> bool:
    """Whether the user's checkpoint recomputes `node`. Valid only before `mark_cheap_values`."""
    policies = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
    return node.meta.get("recompute") in policies


def is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def _is_statistic(node: Node) -> bool:
    """Whether `node` is a normalisation's mean or deviation: small to save, and slow to find."""
    is_later_part = node.target is operator.getitem and node.args[1] in (1, 2)
    return is_later_part and node.all_input_nodes[0].target in _NORMALISATIONS


def _is_cheap(node: Node) -> bool:
    """Whether `node` is cheap and safe to recompute, and no checkpoint has decided that already."""
    op = node.target
    return (
        isinstance(op, OpOverload)
        and (torch.Tag.pointwise in op.tags or op in _NORMALISATIONS)
        and torch.Tag.nondeterministic_seeded not in op.tags
        and not op._schema.is_mutable
        and "recompute" not in node.meta
        and bool(lowering_of(op) or decomposition_of(op))
    )


def save_draws(forward: GraphModule, backward: GraphModule, results: int) -> None:
    """Save the result of each random operation that the cut has put in both passes.

    Under an activation memory budget, PyTorch's cut recomputes even what is marked to be saved.
    The backward pass would then draw other numbers than the forward one.
    """
    drawn = {node.meta[_DRAW]: node for node in forward.graph.nodes if _DRAW in node.meta}
    again = [
        n for n in backward.graph.nodes if n.op != "placeholder" and n.meta.get(_DRAW) in drawn
    ]
    if not again:
        return
    output, saved = forward.graph.output_node(), list[Node]()
    # The backward pass takes sizes, then saved tensors, then the gradients of the results.
    arguments = backward.graph.find_nodes(op="placeholder")
    first_tensor = next(n for n in arguments if isinstance(n.meta.get("val"), torch.Tensor))
    for node in again:
        original = drawn[node.meta[_DRAW]]
        for part in [user for user in node.users if user.target is operator.getitem] or [node]:
            if not isinstance(part.meta.get("val"), torch.Tensor):
                continue
            with forward.graph.inserting_before(original.next):
                saved.append(
                    original if part is node else forward.graph.node_copy(part, lambda _: original)  # noqa: B023
                )
            with backward.graph.inserting_before(first_tensor):
                argument = backward.graph.placeholder(f"drawn_{len(saved)}")
            argument.meta["val"] = part.meta["val"]
            _pair(saved[-1], argument)
            part.replace_all_uses_with(argument)
            backward.graph.erase_node(part)
            if part is not node and not node.users:
                backward.graph.erase_node(node)
    values = list(cast(Any, output.args[0]))
    output.args = ((*values[:results], *saved, *values[results:]),)
    backward.graph.eliminate_dead_code()
    forward.recompile()
    backward.recompile()


def _may_draw(node: Node) -> bool:
    """Whether `node` may draw random numbers. A custom operator or a branch need not declare it."""
    op = node.target
    if not isinstance(op, OpOverload):
        return isinstance(op, HigherOrderOperator)
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op.namespace not in _KNOWN_LIBRARIES
    is_attention = op.name().startswith("aten::_scaled_dot_product")
    return not is_attention or bool(argument_named(node, "dropout_p"))


def copy_what_may_change(
    forward: GraphModule, backward: GraphModule, results: int, unchanging: Set[StorageWeakRef]
) -> None:
    """Save a copy of each value that may be overwritten before the backward pass.

    For `(w - x) ** 2`, eager saves `w - x`, and so the caller may refill `x`. PyTorch's cut may
    save `x` instead, to compute the difference again.

    Autograd would also miss two kinds of write to a value that eager does save. In
    `y = x * (b * 2); b.mul_(3)`, the forward graph itself overwrites `b`. And AOTAutograd gives a
    result that is a view a version counter of its own.
    """
    graph = forward.graph
    writes = calls_of(graph, aten.copy_.default)
    output, values = graph.output_node(), _outputs(graph)
    views = _storages(v for v in values[:results] if isinstance(v, Node) and is_view(v))
    exposed = _in_callers_hands(graph, results) - unchanging
    exposed |= views - _storages(graph.find_nodes(op="placeholder"))
    overwritten, arguments = _written_by(graph), _arguments(backward.graph)
    for position, saved in enumerate(values[results:], results):
        if not isinstance(saved, Node):
            continue
        is_overwritten = _storage(saved) in overwritten and saved not in writes
        if is_overwritten or _storage(saved) in exposed:
            with graph.inserting_before(writes[0] if is_overwritten else output):
                values[position] = _cloned(saved)
            if argument := arguments.get(saved.name):
                _pair(values[position], argument)
    output.args = (tuple(values),)
    forward.recompile()
    backward.recompile()


def save_channels_last(forward: GraphModule, backward: GraphModule, results: int) -> None:
    """Save the images around a CPU's convolutions with their channels last.

    That is how the kernels of both passes hold them, so each would otherwise be transposed twice.
    The backward pass starts by restoring the layout, which costs nothing in native code.
    """
    layers = [n for n in calls_of(forward.graph, aten.convolution.default) if n.args[-1] == 1]
    images = (n.meta["val"] for layer in layers for n in (layer, cast(Node, layer.args[0])))
    shapes = {str(image.shape) for image in images if _suits_channels_last(image)}
    if not shapes:
        return
    output, values = forward.graph.output_node(), _outputs(forward.graph)
    holders = Counter(map(_storage, [*values, *forward.graph.find_nodes(op="placeholder")]))
    arguments = _arguments(backward.graph)
    start, written = next(reversed(arguments.values())).next, _written_by(backward.graph)
    for position, saved in enumerate(values[results:], results):
        argument = arguments.get(saved.name) if isinstance(saved, Node) else None
        if not argument or holders[_storage(saved)] != 1 or _storage(argument) in written:
            continue
        image = argument.meta.get("val")
        if not (_suits_channels_last(image) and str(image.shape) in shapes):
            continue
        layout = torch.channels_last if image.dim() == 4 else torch.channels_last_3d
        with forward.graph.inserting_before(output):
            values[position] = _cloned(saved, layout)
        with backward.graph.inserting_before(start):
            restored = _cloned(argument, torch.contiguous_format)
        argument.replace_all_uses_with(restored, lambda user: user is not restored)  # noqa: B023
        argument.meta["val"] = values[position].meta["val"]
        _pair(values[position], argument)
    output.args = (tuple(values),)
    forward.recompile()
    backward.recompile()


def _suits_channels_last(image: Any) -> TypeGuard[FakeTensor]:
    return (
        type(image) is FakeTensor
        and image.is_cpu
        and image.dim() in (4, 5)
        and isinstance(image.shape[1], int)
        and image.shape[1] >= costs.FEWEST_CHANNELS_LAST
        and is_contiguous_or_false(image)
    )


def _cloned(node: Node, layout: torch.memory_format = torch.preserve_format) -> Node:
    copy = node.graph.call_function(aten.clone.default, (node,), {"memory_format": layout})
    with node.meta["val"].fake_mode:
        copy.meta["val"] = node.meta["val"].clone(memory_format=layout)
    return copy


def _pair(saved: Node, argument: Node) -> None:
    """Give both one name, by which AOTAutograd matches them when it inlines saved-tensor hooks."""
    name = f"saved_{argument.name}"
    saved._rename(name)
    argument._rename(name)


def _arguments(graph: Graph) -> dict[str, Node]:
    return {node.name: node for node in graph.find_nodes(op="placeholder")}


def _read_by(graph: Graph, is_reader: Callable[[Node], bool]) -> set[StorageWeakRef]:
    calls = (node for node in graph.nodes if node.op == "call_function" and not is_size(node))
    return _storages(each for node in filter(is_reader, calls) for each in node.all_input_nodes)


def _written_by(graph: Graph) -> set[StorageWeakRef]:
    return _storages(write.args[0] for write in calls_of(graph, aten.copy_.default))


def _in_callers_hands(graph: Graph, results: int) -> set[StorageWeakRef]:
    return _storages([*graph.find_nodes(op="placeholder"), *_outputs(graph)[:results]])


def _outputs(graph: Graph) -> list[Any]:
    return list(tree_leaves(graph.output_node().args))


def _storages(nodes: Iterable[object]) -> set[StorageWeakRef]:
    return {storage for storage in map(_storage, nodes) if storage is not None}
