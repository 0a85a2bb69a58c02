"""The description of this machine, and of the families that code can be compiled for."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm

from axloom.hardware import DOT_PRODUCTS, MULTIPLY_ADDS, Target

_X86 = "x86_64-unknown-linux-gnu"


def with_dot_products(target: Target) -> Target:
    """`target`, with the instructions that its features allow and that beat a float32 multiply-add.

    On Intel's cores `vdpbf16ps` does not.
    """
    usable = (
        each
        for each in DOT_PRODUCTS.get(target.vector_bytes, ())
        if target.has(each.feature) and (each.name != "vdpbf16ps" or target.cpu.startswith("znver"))
    )
    return replace(target, multiply_adds=(*MULTIPLY_ADDS, *usable))


FAMILIES = {
    "avx2": with_dot_products(Target(_X86, "haswell", "+avx2", 32, 16, cores=4)),
    "avx512": with_dot_products(
        Target(_X86, "skylake-avx512", "+avx512bw", 64, 32, cores=4, l2_bytes=1 << 20)
    ),
    "neon": Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32, cores=4),
}


def host_target(cores: int) -> Target:
    return replace(_host(), cores=cores)


@functools.cache
def _host() -> Target:
    try:
        features = llvm.get_host_cpu_features()
        flattened = ",".join(sorted(features.flatten().split(",")))
    except RuntimeError:  # LLVM cannot read them on every system; the CPU's name implies most.
        features, flattened = {}, ""
    triple = llvm.get_process_triple()
    if features.get("avx512bw"):
        vector_bytes, registers = 64, 32
    elif features.get("avx"):
        vector_bytes, registers = 32, 16
    else:
        vector_bytes, registers = 16, 16 if triple.startswith("x86") else 32
    target = Target(triple, llvm.get_host_cpu_name(), flattened, vector_bytes, registers, cores=1)
    target, caches = with_dot_products(target), _data_caches()
    return replace(
        target, l1_bytes=caches[1] or target.l1_bytes, l2_bytes=caches[2] or target.l2_bytes
    )


def _data_caches() -> Counter[int]:
    """The bytes of each level of data cache, as Linux reports them, or 0 where it does not."""
    sizes: Counter[int] = Counter()
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            kind, level, size = (
                (folder / n).read_text().strip() for n in ("type", "level", "size")
            )
            if kind != "Instruction":
                sizes[int(level)] = int(size[:-1]) << {"K": 10, "M": 20}[size[-1]]
        except (OSError, ValueError, LookupError):
            continue
    return sizes
