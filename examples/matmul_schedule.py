"""A matmul, from its naive loops to the speed of the automatic schedule.

python examples/matmul_schedule.py [SIZE ...]
"""

import statistics
import sys
import time

import numpy as np

import axloom


@axloom.kernel
def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    assert len(b) == k
    return axloom.compute(
        (m, n), lambda i, j: axloom.sum_over(k, lambda r: a[i, r] * b[r, j]), name="c"
    )


def tile(s, width):
    """Six rows of `width` should nearly fill the vector registers: 16 suits AVX2."""
    c = s["c"]
    jo, ji = c.split("j", 64)  # A task is a block of 48 x 64,
    io, ii = c.split("i", 48)
    panel, lane = c.split(ji, width)  # made of tiles that fill the registers.
    rows, row = c.split(ii, 6)
    c.reorder(jo, io, rows, panel, "r", row, lane)
    c.parallel(jo, io)
    packed = c.stage("b")  # A copy of b, in the order in which it is read.
    packed.layout(jo, panel, "r", lane)
    packed.reorder("r", panel)
    total = c.cache_write()  # The tile's accumulators.
    s[total, c].unroll(row)
    s[packed, total, c].vectorize(lane)
    s.inline()


def seconds(kernels, *args, rounds):
    """The median time of each. They take turns, so that noise falls on all alike."""
    times = [[] for _ in kernels]
    for _ in range(rounds):
        for kernel, own in zip(kernels, times):
            calls, start = 0, time.perf_counter()
            while time.perf_counter() - start < 0.05:
                kernel(*args)
                calls += 1
            own.append((time.perf_counter() - start) / calls)
    return map(statistics.median, times)


def main(sizes, rounds=9):
    for size in sizes:
        a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
        schedules = {width: matmul.schedule(a, b) for width in (16, 32, 64)}
        for width, schedule in schedules.items():
            tile(schedule, width)
        # New kernels, so that each size is compiled as a constant.
        kernels = [axloom.kernel(matmul.__wrapped__), *(s.compile() for s in schedules.values())]
        for kernel in kernels:
            np.testing.assert_allclose(kernel(a, b), a.astype(float) @ b, atol=1e-5 * size)
        automatic, *others = seconds(kernels, a, b, rounds=rounds)
        by_hand, width = min(zip(others, schedules))
        print(
            f"{size}: automatic {automatic * 1e3:.2f} ms, width {width} {by_hand * 1e3:.2f} ms, "
            f"{by_hand / automatic:.2f} of its time"
        )
    print(schedules[width])


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [256, 509, 1024, 2048])
