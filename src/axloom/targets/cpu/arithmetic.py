"""Casts and primitives as LLVM instructions. None of them may trap or be undefined."""

from __future__ import annotations

from collections.abc import Sequence

from axloom.ir.dtype import DType
from axloom.targets.cpu.function import Function, Value, constant, element_type

_FLOAT_OPS = {
    "add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv",
    "eq": "fcmp oeq", "ne": "fcmp une", "lt": "fcmp olt", "le": "fcmp ole",
}  # fmt: skip
_FLOAT_INTRINSICS = {"abs": "fabs", "rint": "roundeven"} | {
    name: name for name in ("fma", "copysign", "floor", "ceil", "trunc", "sqrt")
}
_LIBRARY_NAMES = {"remainder": "fmod"}


def primitive(f: Function, op: str, dtype: DType, args: Sequence[Value]) -> Value:
    """`dtype` is that of the operands. An integer divisor must not be zero."""
    if dtype.is_float:
        return _float_primitive(f, op, *args)
    return _integer_primitive(f, op, dtype, *args)


def library_call(f: Function, op: str, args: Sequence[Value]) -> Value:
    """The C library's function, lane by lane."""
    args = f.matched(*args)
    element, width = args[0].element, args[0].width
    name = _LIBRARY_NAMES.get(op, op) + ("f" if element == "float" else "")
    if width == 1:
        return f.pure(f.declare(name, element, args), element, 1, *args)
    # A loop over memory: written out, every call would spill every live vector.
    slots = [f.alloca(element, width) for _ in args]
    for slot, argument in zip(slots, args):
        f.do(f"store {argument}, {slot}")
    with f.counted_loop(constant(width, "i64")) as lane:
        places = [f.here(f"getelementptr {element}, {slot}, {lane}", "ptr") for slot in slots]
        scalars = [f.here(f"load {element}, {place}", element) for place in places]
        f.do(f"store {f.here(f.declare(name, element, scalars), element)}, {places[0]}")
    return f.here(f"load {args[0].type}, {slots[0]}", element, width)


def cast(f: Function, value: Value, source: DType, target: DType) -> Value:
    if source is target:
        return value
    if source.is_half:
        return cast(f, _widen_half(f, value, source), DType.FLOAT32, target)
    if target.is_half:
        return _round_to_half(f, cast(f, value, source, DType.FLOAT32), target)
    element = element_type(target)
    if target is DType.BOOL:
        return primitive(f, "ne", source, [value, constant(0, value.element)])
    if source.is_float and target.is_float:
        return f.convert("fpext" if target is DType.FLOAT64 else "fptrunc", value, element)
    if source.is_float:
        return _truncate_to_integer(f, value, target)
    if target.is_float:
        return f.convert("sitofp" if source.is_signed else "uitofp", value, element)
    if element == value.element:
        return value
    if source is not DType.BOOL and source.itemsize > target.itemsize:
        return f.convert("trunc", value, element)
    return f.convert("sext" if source.is_signed else "zext", value, element)


def _truncate_to_integer(f: Function, value: Value, target: DType) -> Value:
    """As on x86, where a narrow or unsigned integer is the low bits of a wide signed one."""
    if target is DType.UINT64:
        is_high = f.binary("fcmp oge", value, constant(2.0**63, value.element))
        value = f.select(is_high, f.binary("fsub", value, constant(2.0**64, value.element)), value)
    wide = DType.INT32 if target.highest <= DType.INT32.highest else DType.INT64
    return cast(f, f.freeze(f.convert("fptosi", value, element_type(wide))), wide, target)


def _float_primitive(f: Function, op: str, *args: Value) -> Value:
    if op in _FLOAT_OPS:
        return f.binary(_FLOAT_OPS[op], *args)
    if op in _FLOAT_INTRINSICS:
        return f.intrinsic(_FLOAT_INTRINSICS[op], *args)
    if op == "neg":
        return f.pure(f"fneg {args[0]}", args[0].element, args[0].width, *args)
    if op not in ("max", "min"):
        return library_call(f, op, args)
    first, second = args if args[0].ref.startswith("%") else args[::-1]
    # One instruction, which passes on a NaN in `first`.
    chosen = f.select(
        f.binary("fcmp ogt" if op == "max" else "fcmp olt", second, first), second, first
    )
    return f.select(f.binary("fcmp uno", second, second), second, chosen)


def _integer_primitive(f: Function, op: str, dtype: DType, *args: Value) -> Value:
    sign, element = "s" if dtype.is_signed else "u", args[0].element
    zero = constant(0, element)
    if op in ("add", "sub", "mul", "and", "or", "xor"):
        return f.binary(op, *args)
    if op in ("eq", "ne", "lt", "le"):
        return f.binary(f"icmp {sign if op[0] == 'l' else ''}{op}", *args)
    if op in ("max", "min"):
        return f.intrinsic(sign + op, *args)
    if op == "not":
        return f.binary("xor", args[0], constant(-1, element))
    if op == "neg":
        return f.binary("sub", zero, args[0])
    if op == "abs":
        return (
            f.intrinsic("smax", args[0], f.binary("sub", zero, args[0])) if sign == "s" else args[0]
        )
    if op in ("shift_left", "shift_right"):
        value, count = args
        last = constant(8 * dtype.itemsize - 1, element)
        instruction = "shl" if op == "shift_left" else "ashr" if sign == "s" else "lshr"
        shifted = f.binary(instruction, value, f.intrinsic("umin", count, last))
        fits = f.binary("icmp ule", count, last)
        return shifted if instruction == "ashr" else f.select(fits, shifted, zero)
    value, divisor = args
    instruction = sign + ("div" if op == "quotient" else "rem")
    if sign == "u":
        return f.binary(instruction, value, divisor)
    # The most negative value over -1 would trap.
    negates = f.binary("icmp eq", divisor, constant(-1, element))
    result = f.binary(instruction, value, f.select(negates, constant(1, element), divisor))
    return f.select(negates, f.binary("sub", zero, value), result) if op == "quotient" else result


def _widen_half(f: Function, bits: Value, dtype: DType) -> Value:
    if dtype is DType.FLOAT16:
        return f.convert("fpext", f.convert("bitcast", bits, "half"), "float")
    shifted = f.binary("shl", f.convert("zext", bits, "i32"), constant(16, "i32"))
    return f.convert("bitcast", shifted, "float")


def _round_to_half(f: Function, value: Value, dtype: DType) -> Value:
    if dtype is DType.FLOAT16:
        return f.convert("bitcast", f.convert("fptrunc", value, "half"), "i16")
    bits, sixteen = f.convert("bitcast", value, "i32"), constant(16, "i32")
    is_odd = f.binary("and", f.binary("lshr", bits, sixteen), constant(1, "i32"))
    rounded = f.binary("add", f.binary("add", bits, constant(0x7FFF, "i32")), is_odd)
    is_nan = f.binary("fcmp uno", value, value)
    high = f.select(is_nan, constant(0x7FC0, "i32"), f.binary("lshr", rounded, sixteen))
    return f.convert("trunc", high, "i16")
