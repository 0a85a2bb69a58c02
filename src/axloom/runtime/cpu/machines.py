"""The description of this machine, and of the families that code can be compiled for."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm

from axloom.hardware import DOT_PRODUCTS, MATRIX_MULTIPLIES, MULTIPLY_ADDS, Target

AMX_VARIABLE = "AXLOOM_AMX"
_X86 = "x86_64-unknown-linux-gnu"
_ARMS_OWN = "neoverse", "cortex", "grace"
_ONLY_FAST_ON = {
    "vdpbf16ps": ("znver",),
    **dict.fromkeys(["bfdot", "bfmmla", "smmla", "ummla"], _ARMS_OWN),
}
"""The starts of those CPUs' names. Intel's and Apple's cores multiply bfloat16 vectors more slowly
than float32 ones, and on Apple's and Qualcomm's `smmla` is no faster than `sdot`."""
_ARM_CAPABILITIES = {"dotprod": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}
"""Each feature's entry in Linux's auxiliary vector, and its bit there."""
_AMX_REQUEST = 158, 0x1023, 18
"""Linux's `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`."""


def with_dot_products(target: Target) -> Target:
    """`target`, with the instructions that its features allow and that are fast on its CPU."""

    def is_usable(name: str, feature: str) -> bool:
        return target.has(feature) and target.cpu.startswith(_ONLY_FAST_ON.get(name, ""))

    usable = []
    for each in DOT_PRODUCTS.get(target.vector_bytes, ()):
        matrix = MATRIX_MULTIPLIES.get((each.name, target.vector_bytes))
        if matrix and is_usable(matrix.name, matrix.feature) and target.has(each.feature):
            usable.append(replace(each, matrix=matrix))
        elif is_usable(each.name, each.feature):
            usable.append(each)
    return replace(target, multiply_adds=(*MULTIPLY_ADDS, *usable))


FAMILIES = {
    "avx2": with_dot_products(Target(_X86, "haswell", "+avx2", 32, 16, cores=4)),
    "avx512": with_dot_products(
        Target(_X86, "skylake-avx512", "+avx512bw", 64, 32, cores=4, l2_bytes=1 << 20)
    ),
    "neon": with_dot_products(
        Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+dotprod", 16, 32, cores=4)
    ),
}


def host_target(cores: int) -> Target:
    return replace(_host(), cores=cores)


@functools.cache
def _host() -> Target:
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot read them on every system; the CPU's name implies most.
        features = {}
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        features |= dict.fromkeys(_arm_features(), True)
    if features.get("amx-tile") and not _may_use_amx():
        features |= {name: False for name in features if name.startswith("amx")}
    flattened = ",".join(sorted("-+"[is_on] + name for name, is_on in features.items()))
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


def _arm_features() -> list[str]:
    """LLVM does not report these."""
    if sys.platform != "linux":
        return ["dotprod"] if sys.platform == "darwin" else []
    entry = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return [name for name, (key, bit) in _ARM_CAPABILITIES.items() if entry(key) >> bit & 1]


def _may_use_amx() -> bool:
    """The code for AMX has never been executed, so the user must ask for it."""
    setting = os.environ.get(AMX_VARIABLE, "").strip()
    if setting in ("", "0"):
        return False
    if setting == "1" and request_amx():
        return True
    problem = "the system does not allow AMX" if setting == "1" else "it takes 0 or 1"
    warnings.warn(f"{AMX_VARIABLE}={setting} is ignored: {problem}", RuntimeWarning, stacklevel=1)
    return False


def request_amx() -> bool:
    """Without Linux's permission, which serves all threads, AMX would kill the process."""
    request = map(ctypes.c_long, _AMX_REQUEST)
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)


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
