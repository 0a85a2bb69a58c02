"""How kernels and the runtime call each other, and how a kernel reports a fault.

On a CPU every field is 64 bits, and `cpu/launcher.ll` calls:

    i64 kernel(i64* slots, i64* arguments, i8* scratch, Worker* worker)
    i64 scratch_bytes(i64* slots, i64* arguments)

Argument `n` is `slots[arguments[n]]`: the addresses of the inputs and of the outputs, then the
values of the symbols. A kernel returns 0 or a `Fault`. It gets tasks by calling the first field
of `worker` as `i64 claim(Worker*, i64 tasks)`, until that gives -1.
"""

from __future__ import annotations

import enum

from axloom.errors import IndexOutOfRangeError, IntegerDivisionError

KERNEL = "kernel"
SCRATCH_BYTES = "scratch_bytes"
ALIGNMENT = 64


class Fault(enum.IntEnum):
    INDEX_OUT_OF_RANGE = 1
    DIVISION_BY_ZERO = 2

    def error(self, source: str) -> Exception:
        place = f"in the kernel for:\n{source}".rstrip()
        if self is Fault.INDEX_OUT_OF_RANGE:
            return IndexOutOfRangeError(f"index out of range, {place}")
        return IntegerDivisionError(f"ZeroDivisionError: integer division by zero, {place}")
