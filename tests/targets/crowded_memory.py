"""Loads code when the only free single pages lie gigabytes apart, as in a long-lived process."""

import ctypes
import mmap

from axloom.runtime.cpu.llvm import LoadedCode, compile_object
from axloom.runtime.cpu.machines import host_target

APART, HOLES = 3 << 30, 8
SOURCE = """
define double @scaled(double %x) {
  %y = fmul double %x, 1.25
  ret double %y
}
"""

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p


def reserved(size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_long(0))


def release_page(address):
    libc.munmap(ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE))


object_code = compile_object(SOURCE, host_target(1))
first = LoadedCode(object_code, ["scaled"])
start = reserved(APART * (HOLES + 1))
for hole in range(1, HOLES + 1):
    release_page(start + hole * APART)
for _ in range(50_000):  # Until every hole that the system prefers is filled.
    if start <= reserved(mmap.PAGESIZE) <= start + APART * HOLES:
        break
code = LoadedCode(object_code, ["scaled"])
print(ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(code.addresses["scaled"])(2.0))
