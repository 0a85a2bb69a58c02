"""The table of lowerings, and PyTorch's rules for the operands that they all take.

A lowering takes a `Site` and then the operator's arguments as its schema lists them, defaults
filled in. Tensors arrive as the graph's tensors and symbolic sizes as indices. It returns one
tensor or several, or raises `Unsupported`, and PyTorch then runs the operator.

Fake tensors let through some arguments that eager's kernels refuse. A lowering declines those, so
that the user gets eager's own error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
from torch._ops import OpOverload

from axloom.frontend.torch.aten.layouts import TORCH_DTYPES, Layout, SizeTranslator
from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor
from axloom.ir.index import hint
from axloom.ops import require
from axloom.ops.scalars import ElementAt, Scalar, scalar

aten = torch.ops.aten
prims = torch.ops.prims

Rule = TypeVar("Rule", bound=Callable[..., Any])
TensorOrScalar: TypeAlias = Tensor | Scalar

NUMBERS = frozenset(DType) - {DType.BOOL}
NO_REDUCTION, MEAN = 0, 1
"""Values of the `reduction` argument of a loss."""

_LOWERINGS: dict[object, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Site:
    """One call of an operator."""

    build: GraphBuilder
    op: OpOverload
    results: tuple[Layout, ...]
    """As PyTorch predicts them. The caller checks the lowering's results against these."""
    examples: Sequence[Any]
    """The positional arguments as fake tensors, which have eager's strides."""
    sizes: SizeTranslator
    device: torch.device
    is_complex: bool = False
    """Whether the results are complex. `results` then describes one part of each."""

    @property
    def name(self) -> str:
        """The operator's name, without its namespace and overload."""
        return self.op._opname

    @property
    def shape(self) -> Point:
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    def is_channels_last(self, position: int) -> bool:
        """Whether an argument's second axis is its innermost in eager, at the example sizes."""
        example = self.examples[position]
        extents, steps = (
            map(hint, self.sizes.indices(n)) for n in (example.shape, example.stride())
        )
        moving = {
            axis: step for axis, (n, step) in enumerate(zip(extents, steps)) if n > 1 and step
        }
        return example.dim() > 2 and min(moving, key=moving.__getitem__, default=None) == 1

    def result(self, element: ElementAt, number: int = 0) -> Tensor:
        """A map with the shape of a result, cast to its dtype."""
        shape, dtype, _ = self.results[number]
        return self.build.map(shape, lambda i: element(i).to(dtype))


def lowers(*operators: object, dtypes: Collection[DType] | None = None) -> Callable[[Rule], Rule]:
    """Register a lowering for these overloads, or for every overload of these operators.

    Given `dtypes`, it declines a first argument of any other.
    """

    def register(rule: Rule) -> Rule:
        def checking(site: Site, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            require(x.dtype in (dtypes or ()), f"its argument is of {x.dtype}")
            return rule(site, x, *args, **kwargs)

        for operator in operators:
            if operator in _LOWERINGS:
                raise ValueError(f"{operator} has two lowerings")
            _LOWERINGS[operator] = checking if dtypes else rule
        return rule

    return register


def forwards(operation: Callable[..., Any], *operators: object, **settings: Any) -> None:
    """Register a function of `axloom.ops` that takes the operators' arguments as they are."""
    lowers(*operators)(lambda site, *args: operation(site.build, *args, **settings))


def lowering_of(op: OpOverload) -> Callable[..., Any] | None:
    return _LOWERINGS.get(op) or _LOWERINGS.get(op.overloadpacket) or _LOWERINGS.get(op.name())


def fitting_scalar(value: TensorOrScalar, dtype: DType) -> Expr:
    """A fill value or a factor as `dtype`. Eager refuses a number that overflows it."""
    if isinstance(value, Tensor):
        return value[()].to(dtype)
    if isinstance(value, int | float) and dtype is not DType.BOOL:
        if dtype.is_float:
            fits = not math.isfinite(value) or abs(value) <= torch.finfo(TORCH_DTYPES[dtype]).max
        else:
            fits = dtype.lowest <= value <= dtype.highest
        require(fits, f"{value} does not fit in {dtype}")
    elif dtype is not DType.BOOL:
        holds_any_size = dtype is DType.INT64 or (dtype.is_float and dtype is not DType.FLOAT16)
        require(holds_any_size, f"a number that varies may not fit in {dtype}")
    return scalar(value, dtype)
