"""Masked loads and stores of one- and two-byte elements.

Most CPUs have no such instructions, and LLVM would write out a branch for every lane.
"""

from __future__ import annotations

from axloom.targets.cpu.function import Function, Value, constant, vector_type


def load_masked(f: Function, start: Value, mask: Value, element: str, fits: Value) -> Value:
    """`fits` says that the whole vector lies in its buffer, so that reading it all is harmless."""
    kind, slot = vector_type(element, mask.width), f.alloca(element, mask.width)
    zeros = Value("zeroinitializer", element, mask.width)
    for is_at_the_edge in f.branch(f.binary("xor", fits, constant(1, "i1")), rare=True):
        if is_at_the_edge:
            # A buffer of its own, or the usual case would go through memory too.
            lanes = f.alloca(element, mask.width)
            _copy_lanes(f, start, lanes, mask, element)
        source = lanes if is_at_the_edge else start
        f.do(f"store {f.here(f'load {kind}, {source}, align 1', element, mask.width)}, {slot}")
    return f.select(mask, f.here(f"load {kind}, {slot}", element, mask.width), zeros)


def store_masked(f: Function, start: Value, value: Value, mask: Value, size: Value | None) -> None:
    """`size` is the bytes of the lanes that are on, if those are the first."""
    slot = f.alloca(value.element, value.width)
    f.do(f"store {value}, {slot}")
    if size is None:
        _copy_lanes(f, slot, start, mask, value.element)
    else:
        f.do(f.declare("llvm.memcpy.p0.p0.i64", "void", [start, slot, size, constant(0, "i1")]))


def _copy_lanes(f: Function, source: Value, target: Value, mask: Value, element: str) -> None:
    """A lane that is off goes through a spare slot, since a branch would often be mispredicted."""
    flags, spare = f.alloca("i8", mask.width), f.alloca(element)
    f.do(f"store {f.convert('zext', mask, 'i8')}, {flags}")
    with f.counted_loop(constant(mask.width, "i64")) as lane:
        flag = f.here(f"load i8, {f.here(f'getelementptr i8, {flags}, {lane}', 'ptr')}", "i8")
        is_on = f.binary("icmp ne", flag, constant(0, "i8"))
        old, new = (
            f.select(is_on, f.here(f"getelementptr {element}, {base}, {lane}", "ptr"), spare)
            for base in (source, target)
        )
        f.do(f"store {f.here(f'load {element}, {old}, align 1', element)}, {new}, align 1")
