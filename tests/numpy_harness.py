"""Running graphs and schedules natively, without PyTorch."""

import ctypes
import mmap
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np

from axloom import pipeline
from axloom.options import Options


class NumpyHost:
    """Allocates row-major arrays of an odd value, so that an element never written shows."""

    openmp = None

    def address(self, array):
        return array.ctypes.data

    def threads(self):
        return 1

    def allocator(self, shape, strides, dtype):
        return lambda: np.full(shape, 77, dtype.numpy)


def compile_for_numpy(graph, **options):
    return pipeline.compile_graph(graph, Options.parse(options), NumpyHost())


def randn(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def guarded_memory(size, at_end):
    """A buffer, and the offset of `size` bytes in it that lie right beside a forbidden page."""
    page, mprotect = mmap.PAGESIZE, ctypes.CDLL(None).mprotect
    room = size + -size % page
    memory = mmap.mmap(-1, page + room + page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in (start, start + page + room):
        assert mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    return memory, page + (room - size if at_end else 0)


def peak_bytes(call):
    """The most that Python and NumPy hold during `call`. An arena counts; torch tensors do not."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def python_environment(**variables):
    """That of a new interpreter which can import the modules beside this one."""
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}


def run_python(*arguments, **environment):
    """What a new interpreter prints. It can import the modules beside this one."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=python_environment(**environment),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout.strip()
