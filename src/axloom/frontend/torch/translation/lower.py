"""Lowering one ATen call: by its own rule, by PyTorch's decomposition, or on a whole storage."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, cast

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from axloom.errors import InvalidIRError
from axloom.frontend.torch.aten.decompositions import FUSED_LAYERS, decomposition_of
from axloom.frontend.torch.aten.layouts import Layout, Layouts, SymScalar, is_paired
from axloom.frontend.torch.aten.nodes import argument_named
from axloom.frontend.torch.aten.patches import has_users_kernel
from axloom.frontend.torch.lowerings.complex_numbers import complex_lowering_of, is_linear
from axloom.frontend.torch.lowerings.registry import Site, lowering_of
from axloom.frontend.torch.translation.calling import StorageWindow
from axloom.frontend.torch.translation.fallback import Values
from axloom.ir.builder import GraphBuilder
from axloom.ir.expr import Tensor, const
from axloom.ir.index import hint
from axloom.ops import Unsupported, require
from axloom.ops.complex_numbers import Pair
from axloom.ops.rearranging import strided_window, with_strided_window

Arguments: TypeAlias = tuple[Sequence[Any], Mapping[str, Any]]

aten = torch.ops.aten

# Each of these copies the whole storage of its first argument, and keeps that argument's offset.
_COPYING_STORAGE = (
    aten.slice_scatter.default,
    aten.select_scatter.default,
    aten.diagonal_scatter.default,
    aten.as_strided_scatter.default,
    aten.copy.default,
)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_REFUSALS = RuntimeError, AssertionError, TypeError, ValueError, IndexError, ZeroDivisionError
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


class Lowerer:
    def __init__(self, build: GraphBuilder, layouts: Layouts) -> None:
        self._build, self._layouts, self._sizes = build, layouts, layouts.sizes
        build.same_size, build.at_most = layouts.sizes.equal, layouts.sizes.at_most
        self._pairs: dict[Tensor, Pair] = {}
        """The parts of each complex result. Its readers take those, so it is seldom joined."""

    def lower(self, op: OpOverload, operands: Arguments, examples: Arguments, example: Any) -> Any:
        """The results of `op`: one tensor, or a list if `example`, its fake result, is a sequence.

        `examples` mirrors `operands` with fake tensors. Raises `Unsupported` to decline.
        """
        is_complex = _holds_complex([*examples[0], *examples[1].values(), example])
        rule = complex_lowering_of(op) if is_complex else lowering_of(op)
        may_decompose = not rule and (not is_complex or is_linear(op))
        decomposition = decomposition_of(op) if may_decompose else None
        require(rule or decomposition, "it has no lowering" + " for complex numbers" * is_complex)
        require(not has_users_kernel(op), "another kernel has been registered for it")
        if op in _RESHAPES:
            for traced, asked in zip(example.shape, examples[0][1]):
                self._sizes.prefer(traced, asked)
        several = isinstance(example, list | tuple)
        layouts = [
            None if part is None else self._layouts.of(part)
            for part in (example if several else [example])
        ]
        if all(layout and 0 in layout.shape for layout in layouts):
            results = [self._empty(layout) for layout in layouts if layout]
        else:
            if decomposition:
                returned = self._decompose(decomposition, operands, examples)
            elif rule and is_complex:
                returned = self._apply_to_pairs(rule, op, operands, examples, example, layouts)
            elif rule:
                returned = self._apply(rule, op, operands, examples, layouts)
            results = list(returned) if isinstance(returned, list | tuple) else [returned]
        require(len(results) == len(layouts), "its lowering gives another number of results")
        checked = [layout and self._checked(r, layout) for r, layout in zip(results, layouts)]
        return checked if several else checked[0]

    def _lower_part(self, op: OpOverload, *rest: Any) -> Any:
        """Name each part of a fused layer after its own operator, to tell the kernels apart."""
        whole = self._build.origin
        self._build.origin = replace(whole, operation=op.overloadpacket.__name__)
        try:
            return self.lower(op, *rest)
        finally:
            self._build.origin = whole

    def _apply(
        self,
        rule: Callable[..., Any],
        op: OpOverload,
        operands: Arguments,
        examples: Arguments,
        layouts: Sequence[Layout | None],
        is_complex: bool = False,
    ) -> Any:
        results, device = tuple(filter(None, layouts)), self._layouts.device
        site = Site(self._build, op, results, examples[0], self._sizes, device, is_complex)
        args, kwargs = map_aggregate(_with_defaults(op, *operands), self._operand)
        try:
            return rule(site, *args, **kwargs)
        except InvalidIRError as error:
            # The cause is usually a dtype that eager refuses too, and the fallback will say so.
            raise Unsupported(str(error)) from error

    def _apply_to_pairs(
        self,
        rule: Callable[..., Any],
        op: OpOverload,
        operands: Arguments,
        examples: Arguments,
        example: Any,
        layouts: Sequence[Layout | None],
    ) -> list[Tensor]:
        paired = {v for v, fake in zip(*map(tree_leaves, (operands, examples))) if is_paired(fake)}

        def split(value: Any) -> Any:
            if not isinstance(value, Tensor) or value not in paired:
                return value
            return self._pairs.get(value) or Pair.of(self._build, value)

        def joined(result: Pair | Tensor) -> Tensor:
            if isinstance(result, Tensor):
                return result
            self._pairs[whole := result.joined(self._build)] = result
            return whole

        if is_complex := _holds_complex([example]):
            layouts = [n and Layout(n.shape[:-1], n.dtype, n.strides[:-1]) for n in layouts]
        args: Any = map_aggregate(operands, split)
        results = self._apply(rule, op, args, examples, layouts, is_complex)
        return list(map(joined, results if isinstance(results, list) else [results]))

    def _operand(self, value: Any) -> Any:
        return self._sizes.scalar(value) if isinstance(value, SymScalar) else value

    def _decompose(
        self, function: Callable[..., Any], operands: Arguments, fakes: Arguments
    ) -> Any:
        """Decomposing here, rather than while tracing, leaves eager's strides on every node."""
        fake_mode = detect_fake_mode(tree_leaves(fakes))
        if fake_mode is None:
            raise Unsupported("it has no lowering")
        require(self._sizes.can_guard, "its decomposition may need a guard, and it is too late")
        mode = _LoweringMode(self._lower_part if function in FUSED_LAYERS.values() else self.lower)
        mode.remember(fakes, operands)
        try:
            with fake_mode, enable_python_dispatcher(), torch.no_grad(), mode:
                # Some decompositions write into their list arguments.
                args = [list(arg) if isinstance(arg, list) else arg for arg in fakes[0]]
                return mode.recall(function(*args, **fakes[1]))
        except _REFUSALS as error:
            raise Unsupported(f"its decomposition failed: {error}") from error

    def _empty(self, layout: Layout) -> Tensor:
        return self._build.map(layout.shape, lambda _: const(0, layout.dtype))

    def _checked(self, result: Any, layout: Layout) -> Tensor:
        if not isinstance(result, Tensor):
            raise Unsupported("its lowering lacks a result")
        require(result.dtype is layout.dtype, f"its lowering gives {result.dtype}")
        if result.shape == layout.shape:
            return result
        # PyTorch's guards can prove two sizes equal where their normal forms differ.
        same = list(map(hint, result.shape)) == list(map(hint, layout.shape))
        require(same, f"its lowering gives the shape {result.shape}")
        return self._build.map(layout.shape, lambda i: result[i])


class _LoweringMode(TorchDispatchMode):
    """Lowers each ATen call that a decomposition makes on fake tensors."""

    def __init__(self, lower: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._lower = lower
        self._known: dict[int, tuple[torch.Tensor, Any]] = {}

    def remember(self, fakes: Any, values: Any) -> None:
        for fake, value in zip(tree_leaves(fakes), tree_leaves(values), strict=True):
            if isinstance(fake, torch.Tensor):
                self._known[id(fake)] = fake, value  # Holding the fake keeps its id unique.

    def recall(self, fakes: Any) -> Any:
        def value_of(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            require(id(leaf) in self._known, "its decomposition holds a constant tensor")
            return self._known[id(leaf)][1]

        return map_aggregate(fakes, value_of)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs or {}
        require(not func._schema.is_mutable, f"its decomposition writes in place with {func}")
        if not lowering_of(func) and not decomposition_of(func):
            if func.namespace == "aten" and func.has_kernel_for_dispatch_key(_COMPOSITE):
                with self:
                    return func.decompose(*args, **arguments[1])
            example = func(*args, **arguments[1])
            is_query = not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(example))
            require(
                is_query and torch.Tag.data_dependent_output not in func.tags, f"it needs {func}"
            )
            return example
        example = func(*args, **arguments[1])
        self.remember(example, self._lower(func, self.recall(arguments), arguments, example))
        return example


def _holds_complex(values: Sequence[Any]) -> bool:
    return any(
        _holds_complex(v) if isinstance(v, list | tuple) else is_paired(v) or isinstance(v, complex)
        for v in values
    )


def _with_defaults(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Every argument of the schema: by position, except for the keyword-only ones."""
    positional, named = list(args), {}
    for parameter in op._schema.arguments[len(args) :]:
        value = kwargs.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            named[parameter.name] = value
        else:
            positional.append(value)
    return tuple(positional), named


def mirrors_an_argument(values: Values, base: Node) -> bool:
    """Whether eager would lay out the storage of `base` as that of an argument."""
    while base.target in _COPYING_STORAGE:
        base = values.base_of(cast(Node, base.args[0]))
    return base.op == "placeholder"


def window_of_argument(values: Values, node: Node, position: int) -> StorageWindow:
    """`as_strided`, of the storage of the argument at `position`."""
    source = cast(Node, node.args[0])
    layout = values.layout_of(node)
    is_relative = argument_named(node, "storage_offset") is None
    start = values.base_of(source).meta["val"].storage_offset() if is_relative else 0
    offset = values.sizes.index(node.meta["val"].storage_offset() - start)
    return StorageWindow(position, layout, offset, is_relative)


def window_of_result(build: GraphBuilder, values: Values, node: Node) -> Tensor:
    """`as_strided`, of a storage that the graph itself fills."""
    base = values.base_of(cast(Node, node.args[0]))
    example, whole = node.meta["val"], base.meta["val"]
    require(not mirrors_an_argument(values, base), "it addresses an argument's storage")
    require(example.dtype is whole.dtype, "its storage is of another dtype")
    shape, _, strides = values.layout_of(node)
    offset = values.sizes.index(example.storage_offset() - whole.storage_offset())
    layout = values.layout_of(base)
    require(fills_its_storage(values, base), "it may reach outside its argument")
    return strided_window(build, values.of[base], layout.strides, shape, strides, offset)


def with_window_written(build: GraphBuilder, values: Values, node: Node) -> Tensor:
    """`as_strided_scatter`, into a storage that the graph itself fills."""
    target, source = cast(tuple[Node, Node], node.args[:2])
    geometry: Any = (*node.args[2:4], argument_named(node, "storage_offset") or 0)
    shape, strides, offset = map_arg(geometry, values.of.__getitem__)
    is_whole = values.base_of(target) is target and fills_its_storage(values, target)
    require(is_whole and not mirrors_an_argument(values, target), "it may reach beyond a tensor")
    sizes = values.sizes
    layout, part = (values.layout_of(each) for each in (target, source))
    window = Layout(sizes.indices(shape), layout.dtype, sizes.indices(strides))
    require(part.shape == window.shape and not window.may_overlap, "the part may not fit")
    x, new = values.of[target], values.of[source]
    return with_strided_window(build, x, layout.strides, new, window.strides, sizes.index(offset))


def fills_its_storage(values: Values, base: Node) -> bool:
    example = base.meta["val"]
    stored = values.sizes.index(example.untyped_storage().nbytes())
    return bool(stored == values.of[base].size * values.of[base].dtype.itemsize)
