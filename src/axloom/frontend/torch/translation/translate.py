"""From a functional ATen graph to axloom's graph."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any, cast

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from axloom.frontend.torch.aten.layouts import OPAQUE, Layouts, SizeTranslator, SymScalar, is_paired
from axloom.frontend.torch.aten.nodes import (
    argument_named,
    calls_of,
    is_barrier,
    is_view,
    mesh_dims_of,
    origin_of,
)
from axloom.frontend.torch.aten.randomness import SEED
from axloom.frontend.torch.aten.storage import NamedTarget
from axloom.frontend.torch.translation.calling import (
    AsComplex,
    Slot,
    StorageWindow,
    TorchCall,
    Translation,
)
from axloom.frontend.torch.translation.cuda_library import (
    Convolutions,
    GpuBuilder,
    leave_if_slower,
    leave_to_library,
    with_numbers_on,
)
from axloom.frontend.torch.translation.fallback import (
    Handover,
    Values,
    copied_at_once,
    fall_back,
    is_resolved,
    writes_some_complex_numbers,
)
from axloom.frontend.torch.translation.lower import (
    Lowerer,
    fills_its_storage,
    mirrors_an_argument,
    window_of_argument,
    window_of_result,
    with_window_written,
)
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Origin
from axloom.ops import LibraryCall, Unsupported, require

aten = torch.ops.aten

WHOLE_GRAPH = Origin("the whole graph")
"""The origin of the single external call that stands for a graph which cannot be translated."""

HAS_FLOATS = "axloom_has_floats"
"""A key of a module's `meta`: its symbolic floats are arguments, rather than read from tensors."""

_CPU = torch.device("cpu")
_ADDRESSING_STORAGE = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)
_ON_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default)


def translate(
    module: GraphModule,
    device: torch.device = _CPU,
    for_gpu: bool = False,
    has_libraries: bool = True,
    is_sharded: bool = False,
) -> Translation:
    """Translate `module` node by node.

    A node that has no native form, or that touches a tensor which is not on `device`, becomes an
    external call. At worst the whole graph becomes one.
    """
    uploading = with_numbers_on(device, module)
    try:
        while True:
            translator = _Translator(uploading, device, for_gpu, has_libraries, is_sharded)
            translation = translator.run()
            # A guard may have merged two symbols after both had gone into the graph.
            if not translator.sizes.has_merged_symbols:
                return translation
    except Unsupported as refusal:
        return _as_one_call(module, str(refusal))


class _Translator:
    def __init__(
        self,
        module: GraphModule,
        device: torch.device,
        for_gpu: bool,
        has_libraries: bool,
        is_sharded: bool,
    ) -> None:
        self._module, self._for_gpu = module, for_gpu
        self._placeholders = list(module.graph.find_nodes(op="placeholder"))
        self._seeds = [node for node in calls_of(module.graph, SEED) if node.users]
        self._build = GpuBuilder() if for_gpu else GraphBuilder()
        self._build.has_libraries, self._build.is_sharded = has_libraries, is_sharded
        examples = [node.meta.get("val") for node in self._placeholders]
        self.sizes = SizeTranslator(self._build, examples, module.meta.get(HAS_FLOATS, False))
        self._layouts = Layouts(self.sizes, device)
        self._values = Values(self._build, self._layouts)
        self._lowerer = Lowerer(self._build, self._layouts)
        self._convolutions = Convolutions(self._build, self._values)
        self._positions: dict[Tensor, int] = {}
        self._paired: list[int] = []
        self._constants: list[torch.Tensor | StorageWindow] = []
        self._updated = {write.args[0] for write in calls_of(module.graph, aten.copy_.default)}
        self._overwritten: set[Node] = set()
        """The updated inputs whose update has been translated."""

    def run(self) -> Translation:
        for position, node in enumerate((*self._placeholders, *self._seeds)):
            example = node.meta.get("val")
            if self._is_known_scalar(example):
                self._values.of[node] = example
            elif node.users:
                self._input(node, example, position)
        for node in self._module.graph.nodes:
            if node.op == "get_attr":
                self._attribute(node)
            elif node.op not in ("placeholder", "output") and node.target is not SEED:
                require(node.op == "call_function", f"the graph holds a {node.op} node")
                self._call(node)
        return self._finish(_results_of(self._module))

    def _input(self, node: Node, example: Any, position: int) -> None:
        tensor = self._build.input(node.name, *self._values.layout_or_opaque(example))
        self._values.of[node] = self._values.stored[node] = tensor
        if is_paired(example) and not _is_opaque(tensor):
            self._paired.append(len(self._positions))
        self._positions[tensor] = position

    def _further_input(
        self, node: Node, example: Any, source: torch.Tensor | StorageWindow
    ) -> None:
        position = len(self._placeholders) + len(self._seeds) + len(self._constants)
        self._input(node, example, position)
        self._constants.append(source)

    def _attribute(self, node: Node) -> None:
        constant = operator.attrgetter(cast(str, node.target))(self._module)
        if isinstance(constant, torch.Tensor):
            node.meta.setdefault("val", constant)
            self._further_input(node, constant, constant)
        else:
            self._values.of[node] = constant

    def _call(self, node: Node) -> None:
        values, example = self._values, node.meta.get("val")
        operands = node.all_input_nodes
        if self._is_known_scalar(example) and self._is_size_arithmetic(node):
            values.of[node] = example
            return
        stale = any(values.base_of(operand) in self._overwritten for operand in operands)
        require(not stale, "an input is read after it is overwritten")
        if node.target is operator.getitem and isinstance(values.of[operands[0]], list):
            self._item(node, operands[0])
        elif node.target is aten.copy_.default:
            self._update(node)
        else:
            self._operation(node)
        if node in values.stored and self._updated and is_view(node):
            values.of[node] = copied_at_once(self._build, values.of[node])

    def _item(self, node: Node, parent: Node) -> None:
        values = self._values
        values.of[node] = item = values.of[parent][node.args[1]]
        if parent in values.bases:
            values.bases[node] = values.bases[parent]
        elif parent in values.stored:
            values.stored[node] = item

    def _operation(self, node: Node) -> None:
        values, target = self._values, node.target
        self._build.origin = origin_of(node)
        writes = isinstance(target, OpOverload) and target._schema.is_mutable
        require(not writes, f"{target} writes to its argument")
        start = self._build.mark()
        try:
            values.of[node] = self._lower_for_gpu(node) if self._for_gpu else self._lower(node)
        except Unsupported as refusal:
            self._build.rewind(start)
            if target in _ON_STORAGE and self._lower_on_storage(node):
                return
            self._require_eager_storage(node)
            values.of[node] = values.stored[node] = fall_back(
                self._build, values, node, str(refusal), isinstance(refusal, LibraryCall)
            )
            return
        if is_barrier(node):
            values.of[node] = self._build.barrier(values.of[node])
        if annotation := mesh_dims_of(node):
            mesh_dims, glob = annotation
            self._build.origin = replace(self._build.origin, operation="shard")
            dims = (*mesh_dims, None) if is_paired(node.meta["val"]) else mesh_dims
            values.of[node] = self._build.annotate(values.of[node], dims, glob)
        if is_view(node):
            values.bases[node] = values.base_of(cast(Node, node.args[0]))

    def _lower_on_storage(self, node: Node) -> bool:
        """Lower an operation that reaches beyond its argument, if that can be done."""
        values = self._values
        base = values.base_of(cast(Node, node.args[0]))
        try:
            operands = (base, *node.all_input_nodes)
            require(not any(_is_opaque(values.of[each]) for each in operands), "it is opaque")
            require(not any(is_paired(each.meta.get("val")) for each in operands), "it is complex")
            if node.target is aten.as_strided_scatter.default:
                values.of[node] = with_window_written(self._build, values, node)
                return True
            if base.op != "placeholder":
                values.of[node] = window_of_result(self._build, values, node)
                values.bases[node] = base
                return True
            # The compiler would not know that a write to an argument may change the window.
            is_same_dtype = node.meta["val"].dtype is base.meta["val"].dtype
            require(not self._updated and is_same_dtype, "it is unsafe")
            window = window_of_argument(values, node, self._placeholders.index(base))
        except Unsupported:
            return False
        self._further_input(node, node.meta["val"], window)
        return True

    def _lower_for_gpu(self, node: Node) -> Any:
        if self._convolutions.fits(node):
            return self._convolutions.lower(node)
        start = self._build.mark()
        leave_to_library(node, self._layouts.device)
        results = self._lower(node)
        leave_if_slower(self._build.added_since(start))
        return results

    def _lower(self, node: Node) -> Any:
        given = {operand: self._values.of[operand] for operand in node.all_input_nodes}
        for operand, value in given.items():
            if _is_opaque(value):
                if isinstance(operand.meta.get("val"), torch.Tensor):
                    self._values.layout_of(operand)  # Refuses with the precise reason.
                raise Unsupported("an argument depends on data or is no tensor")
        if not isinstance(node.target, OpOverload):
            raise Unsupported("it is not an ATen operator")
        require(not node.meta.get("unbacked_bindings"), "a size or a Python value depends on data")
        arguments = node.args, node.kwargs
        operands = map_arg(arguments, given.__getitem__)
        examples = map_arg(arguments, lambda operand: operand.meta.get("val"))
        return self._lowerer.lower(node.target, operands, examples, node.meta.get("val"))

    def _update(self, node: Node) -> None:
        values = self._values
        target, source = node.args[:2]
        if not (isinstance(target, Node) and isinstance(source, Node)):
            raise Unsupported("a number is copied into an input")
        old, new = values.of[target], values.of[source]
        plain = target.op == "placeholder" and not _is_opaque(old) and not _is_opaque(new)
        require(plain and not is_resolved(target), "it overwrites what native code cannot write")
        require(not writes_some_complex_numbers(target, source), "it writes part of a complex view")
        require(not self._values.layout_of(target).may_overlap, "an input overlaps")
        self._build.origin = origin_of(node)
        fakes = target.meta["val"], source.meta["val"]
        value = self._lowerer.lower(aten.copy.default, ((old, new), {}), (fakes, {}), fakes[0])
        self._build.update(old, value)
        self._overwritten.add(target)
        node.meta.setdefault("val", target.meta["val"])
        values.of[node], values.bases[node] = old, target

    def _require_eager_storage(self, node: Node) -> None:
        """Refuse a fallback that would address a storage laid out otherwise than eager's.

        A pinned tensor starts its own storage, and leaves any gaps between its elements undefined.
        """
        if getattr(node.target, "overloadpacket", None) not in _ADDRESSING_STORAGE:
            return
        base = self._values.base_of(cast(Node, node.args[0]))
        require(not is_resolved(base), f"{node.target} addresses a conjugated tensor")
        if (
            base not in self._values.stored
            or self._values.stored[base] is not self._values.of[base]
        ):
            shifted = argument_named(node, "storage_offset") is not None
            shifted = shifted and mirrors_an_argument(self._values, base)
            whole = fills_its_storage(self._values, base) and not shifted
            require(whole, f"{node.target} may reach outside its argument")

    def _finish(self, results: list[Any]) -> Translation:
        handover = Handover(self._values)
        recipes = tuple(handover.recipe(result) for result in results)
        outputs = [tensor for tensor in handover.slots if tensor not in self._positions]
        graph = self._build.finish(outputs)
        places = {tensor: place for place, tensor in enumerate((*outputs, *graph.inputs))}
        stored = [self._values.stored.get(r) if isinstance(r, Node) else None for r in results]
        is_plain = stored == outputs and not any(isinstance(each, AsComplex) for each in recipes)
        return Translation(
            graph,
            tuple(self._constants),
            tuple(self._positions.values()),
            tuple(self.sizes.sources),
            tuple(places[tensor] for tensor in handover.slots),
            None if is_plain else recipes,
            tuple(cast(Any, node.args) for node in self._seeds),
            tuple(self._paired),
        )

    def _is_known_scalar(self, example: Any) -> bool:
        if isinstance(example, SymScalar):
            return self.sizes.knows(example)
        return isinstance(example, int | float)

    def _is_size_arithmetic(self, node: Node) -> bool:
        """Whether `node` only computes on sizes. `item` does not, even if its example is known."""
        if node.target in (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default):
            return True
        if node.target is aten.sym_storage_offset.default:
            base = self._values.base_of(cast(Node, node.args[0]))
            return not mirrors_an_argument(self._values, base)
        operands = [self._values.of[operand] for operand in node.all_input_nodes]
        on_scalars = all(isinstance(operand, SymScalar | int | float) for operand in operands)
        return on_scalars and not isinstance(node.target, OpOverload)


def _is_opaque(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype is DType.OPAQUE


def _results_of(module: GraphModule) -> list[Any]:
    return list(cast(Any, module.graph.output_node().args[0]))


def _as_one_call(module: GraphModule, reason: str) -> Translation:
    build = GraphBuilder()
    build.origin = WHOLE_GRAPH
    placeholders = module.graph.find_nodes(op="placeholder")
    inputs = [build.input(node.name, *OPAQUE) for node in placeholders]
    results = tuple(enumerate([OPAQUE] * len(_results_of(module))))
    call = TorchCall(NamedTarget(_interpret), (module, *map(Slot, range(len(inputs)))), {}, results)
    outputs = build.external(inputs, [OPAQUE] * len(results), call, reason)
    return Translation(build.finish(outputs), (), tuple(range(len(inputs))), ())


def _interpret(module: GraphModule, *args: Any) -> Any:
    return torch.fx.Interpreter(module).run(*args)
