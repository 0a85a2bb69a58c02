"""Constants, casts and primitives as C expressions. Integers wrap, and nothing is undefined."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import numpy as np

from axloom.ir.dtype import DType
from axloom.ir.expr import Const

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=",
}  # fmt: skip
_WRAPPING = ("add", "sub", "mul")
_IN_THE_PRELUDE = {"max": "greater", "min": "lesser", "remainder": "rest"}
_LIBRARY_NAMES = {"abs": "fabs", "remainder": "fmod"}


def type_of(dtype: DType) -> str:
    if dtype in (DType.BOOL, DType.BFLOAT16):
        return "bool" if dtype is DType.BOOL else "bf16"
    return f"{dtype.label[0]}{8 * dtype.itemsize}"


def constant(expr: Const) -> str:
    value, dtype = expr.value, expr.dtype
    if dtype is DType.BOOL:
        return "true" if value else "false"
    if dtype.is_integer:
        is_plain = -(2**31) < value < 2**31
        return f"{type_of(dtype)}({value if is_plain else f'{int(value) % 2**64}ull'})"
    if dtype is DType.FLOAT16:
        return f"f16{{{np.float16(value).view(np.uint16).item()}}}"
    if dtype is DType.BFLOAT16:
        return f"bf16{{{struct.unpack('<2H', struct.pack('<f', value))[1]}}}"
    if not math.isfinite(value):
        return f"{type_of(dtype)}(bit_cast<f32>({np.float32(value).view(np.uint32).item():#x}u))"
    text = repr(float(value)) if dtype is DType.FLOAT64 else f"{np.float32(value)!s}f"
    return f"({text})" if text.startswith("-") else text


def cast(value: str, source: DType, target: DType) -> str:
    if source is target:
        return value
    if source.is_half:
        return cast(f"widen({value})", DType.FLOAT32, target)
    if target.is_half:
        return f"to_{type_of(target)}({cast(value, source, DType.FLOAT32)})"
    if source.is_float and target is DType.UINT64:
        return f"({value} < 0 ? u64(i64({value})) : u64({value}))"
    if source.is_float and target.is_integer and target not in (DType.INT32, DType.INT64):
        value = f"{'i32' if target.is_signed else 'i64'}({value})"  # Its low bits are kept.
    return f"{type_of(target)}({value})"


def primitive(op: str, dtype: DType, args: Sequence[str]) -> str:
    """`dtype` is that of the operands. An integer divisor must not be zero."""
    listed, first = ", ".join(args), args[0]
    unsigned = "u64" if dtype.itemsize == 8 else "u32"
    if op in _OPERATORS:
        wraps = dtype.is_integer and op in _WRAPPING
        return f" {_OPERATORS[op]} ".join(f"{unsigned}({a})" if wraps else a for a in args)
    if op == "not":
        return f"!{first}" if dtype is DType.BOOL else f"~{first}"
    if op == "neg":
        return f"-{first}" if dtype.is_float else f"0 - {unsigned}({first})"
    if dtype.is_float and op not in ("max", "min"):
        return f"{_LIBRARY_NAMES.get(op, op)}{'f' if dtype is DType.FLOAT32 else ''}({listed})"
    if op == "abs":
        return f"{first} < 0 ? 0 - {unsigned}({first}) : {first}" if dtype.is_signed else first
    return f"{_IN_THE_PRELUDE.get(op, op)}({listed})"
