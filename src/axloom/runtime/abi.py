"""How kernels and the launcher (`launcher.ll`) call each other. Every field is 64 bits.

    i64 kernel(i64* slots, i64* arguments, i8* scratch, Worker* worker)
    i64 scratch_bytes(i64* slots, i64* arguments)

Argument `n` is `slots[arguments[n]]`: the addresses of the inputs and of the outputs, then the
values of the symbols. A kernel returns 0 or a `Fault`. It gets tasks by calling the first field
of `worker` as `i64 claim(Worker*, i64 tasks)`, until that gives -1.
"""

KERNEL = "kernel"
SCRATCH_BYTES = "scratch_bytes"
ALIGNMENT = 64
