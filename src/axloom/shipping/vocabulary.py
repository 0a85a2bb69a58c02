"""The names in the file format. They stay as they are when the IR changes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from axloom.ir import combiners
from axloom.ir.dtype import DType

VERSION = 2
"""The latest. A file has the earliest version that can hold it."""
_SINCE_VERSION_2 = {"ordered", "precision", "state", "grows", "entries", "sort"}
"""Keys of the interface, kinds of operation, and names of steps."""

DTYPES = {
    "bool": DType.BOOL,
    "uint8": DType.UINT8,
    "uint16": DType.UINT16,
    "uint32": DType.UINT32,
    "uint64": DType.UINT64,
    "int8": DType.INT8,
    "int16": DType.INT16,
    "int32": DType.INT32,
    "int64": DType.INT64,
    "float16": DType.FLOAT16,
    "bfloat16": DType.BFLOAT16,
    "float32": DType.FLOAT32,
    "float64": DType.FLOAT64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

PRECISION_NAMES = {name: name for name in ("float32", "bfloat16", "int8", "int4")}

COMBINERS = {
    "sum": combiners.SUM,
    "product": combiners.PRODUCT,
    "max": combiners.MAX,
    "min": combiners.MIN,
    "nanmax": combiners.MAX_IGNORING_NAN,
    "argmax": combiners.ARGMAX,
    "argmin": combiners.ARGMIN,
}
COMBINER_NAMES = {combiner: name for name, combiner in COMBINERS.items()}

_SAME_NAMES = """
    add sub mul div fma quotient remainder neg abs max min and or xor not shift_left shift_right
    eq ne lt le negligible copysign floor ceil trunc rint sqrt exp exp2 expm1 log log2 log10 log1p
    sin cos tan asin acos atan atan2 sinh cosh tanh pow hypot erf erfc asinh acosh atanh
"""
FUNCTIONS = {name: name for name in _SAME_NAMES.split()}
"""From the file's name to the IR's primitive."""
FUNCTION_NAMES = {primitive: name for name, primitive in FUNCTIONS.items()}


def earliest_version(interface: Mapping[str, Any], graphs: Iterable[Mapping[str, Any]]) -> int:
    operations = [operation for graph in graphs for operation in graph["operations"]]
    steps = (step[0] for operation in operations for step in operation["steps"])
    names = {*interface, *(operation["op"] for operation in operations), *steps}
    return 2 if names & _SINCE_VERSION_2 else 1


def held_as(dtype: DType) -> DType:
    """NumPy has no bfloat16, so arrays hold its bits."""
    return DType.UINT16 if dtype is DType.BFLOAT16 else dtype
