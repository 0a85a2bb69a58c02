"""A wide masked scatter. A scatter instruction would take as long for the lanes that are off."""

from __future__ import annotations

from axloom.targets.cpu.function import LlvmFunction, Value, constant


def store_active_lanes(
    f: LlvmFunction, pointers: Value, value: Value, mask: Value, itemsize: int
) -> None:
    """Loop over the set bits of a mask of 64 lanes, first to last. Only the end is mispredicted."""
    places, values, left = f.alloca("ptr", 64), f.alloca(value.element, 64), f.alloca("i64")
    bits = f.here(f"bitcast {f.freeze(f.splat(mask, 64))} to i64", "i64")
    for each, slot in (pointers, places), (f.splat(value, 64), values), (bits, left):
        f.do(f"store {each}, {slot}")
    with f.counted_loop(f.intrinsic("ctpop", bits)):
        bits = f.load(left, "i64")
        lane = f.here(f.declare("llvm.cttz.i64", "i64", [bits, constant(1, "i1")]), "i64")
        element = f.load(f.offset(values, value.element, lane), value.element)
        f.do(f"store {element}, {f.load(f.offset(places, 'ptr', lane), 'ptr')}, align {itemsize}")
        f.do(f"store {f.binary('and', bits, f.binary('sub', bits, constant(1, 'i64')))}, {left}")
