"""Operators that take or give complex tensors.

These lowerings have a table of their own. They get each complex tensor as a `Pair`, and give one
back. Their `Site` has the shape and dtype of one part.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch._ops import OpOverload

from axloom.frontend.torch.lowerings.pointwise import promoted
from axloom.frontend.torch.lowerings.reductions import running_totals
from axloom.frontend.torch.lowerings.registry import (
    Rule,
    Site,
    aten,
    fitting_scalar,
    lowering_of,
    prims,
)
from axloom.ir.builder import Point
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Const, Expr, Tensor
from axloom.ops import Unsupported, require
from axloom.ops import complex_numbers as formulas
from axloom.ops.complex_numbers import Complex, Pair
from axloom.ops.elementwise import isinf, isnan
from axloom.ops.rearranging import broadcast, reshaped
from axloom.ops.reductions import Rows, fold
from axloom.ops.scalars import scalar

_LOWERINGS: dict[object, Callable[..., Any]] = {}

_LINEAR_NAMES = """
    alias detach lift_fresh expand view _unsafe_view _reshape_alias squeeze unsqueeze permute
    transpose t unfold slice select diagonal unbind split split_with_sizes unsafe_split
    unsafe_split_with_sizes flip repeat roll tril triu cat stack diag_embed slice_scatter
    select_scatter diagonal_scatter constant_pad_nd reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d masked_fill index
    _unsafe_index index_put index_select gather take index_copy scatter_add
    select_backward slice_backward diagonal_backward unfold_backward
"""
_LINEAR = frozenset(f"aten::{name}" for name in _LINEAR_NAMES.split())
_POSITIONS = "index", "indices", "mask"
"""The arguments that pick elements, and so are the same for both parts."""
_AXES_AT = {
    aten.cat.default: 1,
    aten.roll.default: 2,
    aten.sum.dim_IntList: 1,
    aten.mean.dim: 1,
    aten.cumsum.default: 1,
}
"""The operators that `_by_rows` serves, and which argument of each names its axes."""


def is_linear(op: OpOverload) -> bool:
    """Whether `op` only moves and adds elements, so that its real lowering or its decomposition
    serves each part."""
    return op._schema.name in _LINEAR and op is not aten.view.dtype


def complex_lowering_of(op: OpOverload) -> Callable[..., Any] | None:
    own = _LOWERINGS.get(op) or _LOWERINGS.get(op.overloadpacket)
    return own or (_part_by_part if is_linear(op) and lowering_of(op) else None)


def _lowers(*operators: object) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _LOWERINGS.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _part_by_part(site: Site, *args: Any, **kwargs: Any) -> Any:
    if joined := _by_rows(site, *args, **kwargs):
        return joined
    rule, names = lowering_of(site.op), [each.name for each in site.op._schema.arguments]
    assert rule is not None
    require(site.is_complex, "it takes the real part")

    def part_of(value: Any, name: str, which: str) -> Any:
        if name in _POSITIONS:
            return value
        if isinstance(value, list | tuple):
            return [part_of(each, name, which) for each in value]
        require(not isinstance(value, Tensor), "it mixes real and complex tensors")
        if name == "value":
            require(isinstance(value, Pair | complex | float | int), "its value is symbolic")
        return getattr(value, which) if name == "value" or isinstance(value, Pair) else value

    real, imag = (
        rule(site, *(part_of(*each, which) for each in zip(args, names)), **kwargs)
        for which in ("real", "imag")
    )
    return Pair(real, imag) if isinstance(real, Tensor) else list(map(Pair, real, imag))


def _by_rows(site: Site, *given: Any, **kwargs: Any) -> Pair | None:
    """If the operands are interleaved already, take each row as a real one of twice the length.
    That suits a concatenation, a roll, and a sum down the columns."""
    rule, args = lowering_of(site.op), list(given)
    if not (rule and site.is_complex and site.op in _AXES_AT):
        return None
    operands = args[0] if site.name == "cat" else args[:1]
    sources = [z.source for z in operands if isinstance(z, Pair) and z.source and z.real.shape]
    if len(sources) < len(operands):
        return None
    dims, rank = args[_AXES_AT[site.op]], len(sources[0].shape) - 1
    is_last = [(dim + 1) % rank == 0 for dim in ([dims] if isinstance(dims, int) else dims or ())]
    if not is_last or (any(is_last) and site.name not in ("cat", "roll")):
        return None
    if site.name == "roll" and len(args[1]) == len(is_last):
        args[1] = [shift * (1 + doubled) for shift, doubled in zip(args[1], is_last)]
    rows = [reshaped(site.build, x, _doubled(x.shape[:-1])) for x in sources]
    wide = replace(site, results=(site.results[0]._replace(shape=_doubled(site.shape)),))
    result = rule(wide, rows if site.name == "cat" else rows[0], *args[1:], **kwargs)
    result = result if isinstance(result, Tensor) else result[0]
    return Pair.of(site.build, reshaped(site.build, result, (*site.shape, 2)))


def _doubled(shape: Point) -> Point:
    return (*shape[:-1], 2 * shape[-1])


@_lowers(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
def total(site: Site, z: Any, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Pair:
    """One reduction takes both parts, so that memory is read once."""
    require(site.is_complex and isinstance(z, Pair), "it mixes real and complex tensors")
    if joined := _by_rows(site, z, dims, keepdim, dtype=dtype):
        return joined
    rows = Rows(site.build, z.real.shape, dims or range(len(z.real.shape)))

    def terms(i: Point, r: Point) -> list[Expr]:
        return [part[rows.point(i, r)].to(site.dtype) for part in (z.real, z.imag)]

    sums = fold(site.build, rows.outer, rows.inner, SUM, terms)
    if site.name == "mean":
        sums = tuple(rows.each(s, lambda sum: sum / scalar(rows.length, site.dtype)) for s in sums)
    return Pair(*(rows.result(part, site.dtype, keepdim) for part in sums))


@_lowers(aten.cumsum.default)
def running_total(site: Site, z: Any, dim: int, dtype: Any) -> Pair:
    require(site.is_complex and isinstance(z, Pair), "it mixes real and complex tensors")
    if joined := _by_rows(site, z, dim, dtype=dtype):
        return joined
    return Pair(*running_totals(site, [z.real, z.imag], dim))


@_lowers(aten.view_as_real.default)
def view_as_real(site: Site, z: Pair) -> Tensor:
    return z.joined(site.build)


@_lowers(aten.view_as_complex.default)
def view_as_complex(site: Site, x: Tensor) -> Pair:
    return Pair.of(site.build, x)


def _value(site: Site, operand: Any, at: Point, dtype: DType) -> Complex:
    """As in eager, a real operand becomes a complex one with a zero in it."""
    if isinstance(operand, complex):
        return Complex.constant(operand, dtype)
    parts = (operand.real, operand.imag) if isinstance(operand, Pair) else (operand, 0)
    values = (broadcast(p, at, site.shape) if isinstance(p, Tensor) else p for p in parts)
    return Complex(*(scalar(value, dtype) for value in values))


def _result(site: Site, element: Callable[[Point], Complex | Expr]) -> Pair | Tensor:
    def part(which: str, at: Point) -> Expr:
        value = element(at)
        return getattr(value, which) if isinstance(value, Complex) else value

    real = site.result(functools.partial(part, "real"))
    return Pair(real, site.result(functools.partial(part, "imag"))) if site.is_complex else real


def _elementwise(*operators: object) -> Callable[[Rule], Rule]:
    """Register a formula that gets every argument as a `Complex` of the promoted dtype."""

    def register(formula: Rule) -> Rule:
        @_lowers(*operators)
        def lower(site: Site, *args: Any, **kwargs: Any) -> Pair | Tensor:
            require(kwargs.pop("rounding_mode", None) is None, "it rounds a complex number")
            operands = (*args, *kwargs.values())
            dtype = _promoted_part(operands) if site.dtype is DType.BOOL else site.dtype
            require(dtype in (DType.FLOAT32, DType.FLOAT64), f"its parts are of {dtype}")
            return _result(site, lambda i: formula(*(_value(site, x, i, dtype) for x in operands)))

        return formula

    return register


def _promoted_part(operands: Sequence[Any]) -> DType:
    return promoted([x.real if isinstance(x, Pair | complex) else x for x in operands])


def _scaled(z: Complex, factor: Complex) -> Complex:
    return z if factor == z.one else z * factor


_SAME_NAMES = "angle sqrt exp expm1 log log1p reciprocal sigmoid sin cos tan sinh cosh tanh"
for _name in _SAME_NAMES.split():
    _elementwise(getattr(aten, _name))(getattr(formulas, _name))
_elementwise(aten.abs)(abs)
_elementwise(aten.neg)(operator.neg)
_elementwise(aten.sgn)(formulas.sign)
_elementwise(aten._conj, aten.conj_physical, aten._conj_physical)(formulas.conjugate)
_elementwise(aten.rsqrt)(functools.partial(formulas.constant_power, exponent=-0.5))
_elementwise(aten.log2)(functools.partial(formulas.logarithm_to, 2))
_elementwise(aten.log10)(functools.partial(formulas.logarithm_to, 10))
_elementwise(aten.add)(lambda a, b, alpha: a + _scaled(b, alpha))
_elementwise(aten.sub)(lambda a, b, alpha: a - _scaled(b, alpha))
_elementwise(aten.rsub)(lambda a, b, alpha: b - _scaled(a, alpha))
_elementwise(aten.mul)(operator.mul)
_elementwise(aten.div, aten.true_divide)(operator.truediv)
_elementwise(aten.addcmul)(lambda z, a, b, value: z + _scaled(a, value) * b)
_elementwise(aten.addcdiv)(lambda z, a, b, value: z + _scaled(a, value) / b)
_elementwise(aten.pow.Tensor_Tensor)(formulas.power)
_elementwise(aten.pow.Scalar)(lambda z, w: z if z == z.one else formulas.power(z, w))
_elementwise(aten.eq)(Complex.eq)
_elementwise(aten.ne)(lambda a, b: ~a.eq(b))
_elementwise(aten.isnan)(lambda z: isnan(z.real) | isnan(z.imag))
_elementwise(aten.isinf)(lambda z: isinf(z.real) | isinf(z.imag))
_elementwise(aten.tanh_backward)(lambda grad, y: grad * formulas.conjugate(y.one - y * y))
_elementwise(aten.sigmoid_backward)(lambda grad, y: grad * formulas.conjugate((y.one - y) * y))


@_elementwise(aten.pow.Tensor_Scalar)
def power_by_number(z: Complex, exponent: Complex) -> Complex:
    real, imag = exponent.real, exponent.imag
    if not (isinstance(real, Const) and isinstance(imag, Const)):
        raise Unsupported("its exponent is symbolic")
    return formulas.constant_power(z, complex(real.value, imag.value))


@_lowers(aten.complex.default, aten.polar.default)
def from_reals(site: Site, a: Tensor, b: Tensor) -> Pair | Tensor:
    require(a.dtype is b.dtype is site.dtype, "its parts are of other dtypes")
    formula = Complex if site.name == "complex" else formulas.polar
    return _result(site, lambda i: formula(*(broadcast(x, i, site.shape) for x in (a, b))))


@_lowers(aten.where.self)
def where(site: Site, condition: Tensor, *sides: Any) -> Pair | Tensor:
    def element(i: Point) -> Complex:
        values = (_value(site, side, i, site.dtype) for side in sides)
        return formulas.choose(broadcast(condition, i, site.shape), *values)

    return _result(site, element)


@_lowers(aten._to_copy, prims.convert_element_type, aten.clone, aten.lift_fresh_copy)
def convert(site: Site, source: Any, *_: Any, **options: Any) -> Any:
    require(not options.get("pin_memory"), "it asks for pinned memory")
    if site.dtype is DType.BOOL:
        return _result(site, lambda i: formulas.is_nonzero(_value(site, source, i, DType.FLOAT64)))
    layout = (source.real.shape, source.real.dtype) if isinstance(source, Pair) else None
    if site.is_complex and layout == (site.shape, site.dtype):
        return source
    return _result(site, lambda i: _value(site, source, i, site.dtype))


_lowers(aten.copy.default)(lambda site, target, source, non_blocking: convert(site, source))


@_lowers(aten.full, aten.full_like, aten.new_full, aten.fill.Scalar, aten.scalar_tensor)
def full(site: Site, *args: Any, **options: Any) -> Pair | Tensor:
    value = args[-1]
    require(site.is_complex or not isinstance(value, complex), "its value is complex")
    parts = (value.real, value.imag) if isinstance(value, complex) else (value, 0)
    return _result(site, lambda _: Complex(*(fitting_scalar(part, site.dtype) for part in parts)))


@_lowers(aten.ones, aten.ones_like, aten.new_ones)
@_lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
@_lowers(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)
def zeros_or_ones(site: Site, *_: Any, **options: Any) -> Pair | Tensor:
    return full(site, int("ones" in site.name))
