"""Run as a script: a kernel that touches memory beside a tensor kills the process."""

import ctypes
import mmap

import torch
from idle_work import collect_seldom, skip_dynamos_logs
from sample_kernels import SAMPLES, sample
from torch_harness import assert_matches

from axloom.frontend.torch.aten.layouts import TORCH_DTYPES
from axloom.frontend.torch.host import TorchHost
from axloom.runtime.cpu.machines import FAMILIES

PAGE = mmap.PAGESIZE
PROT_NONE = 0
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class GuardedHost(TorchHost):
    """Every tensor starts right after a forbidden page, or ends right before one."""

    at_end = False

    def empty(self, shape, strides, dtype):
        count = 1 + sum((extent - 1) * step for extent, step in zip(shape, strides))
        size = count * dtype.itemsize
        room = size + -size % PAGE
        memory = mmap.mmap(-1, PAGE + room + PAGE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for guard in (start, start + PAGE + room):
            assert mprotect(guard, PAGE, PROT_NONE) == 0
        offset = PAGE + (room - size if self.at_end else 0)
        flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
        return flat.as_strided(shape, strides)

    def allocator(self, shape, strides, dtype):
        return lambda: self.empty(shape, strides, TORCH_DTYPES[dtype])


if __name__ == "__main__":
    collect_seldom()
    skip_dynamos_logs()
    host = GuardedHost()
    for name in SAMPLES:
        print(name, flush=True)
        traced, expected = sample(name)
        for target in FAMILIES.values():
            executable = traced.executable(host, like=target)
            for host.at_end in (False, True):
                inputs = [host.empty(t.shape, t.stride(), t.dtype).copy_(t) for t in traced.inputs]
                assert_matches(executable(inputs, traced.sizes)[0], expected)
