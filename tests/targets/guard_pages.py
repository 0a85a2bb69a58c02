"""Run as a script: a kernel that touches memory beside a tensor kills the process."""

import torch
from idle_work import collect_seldom, skip_dynamos_logs
from numpy_harness import guarded_memory
from sample_kernels import SAMPLES, sample
from torch_harness import assert_matches

from axloom.frontend.torch.aten.layouts import TORCH_DTYPES
from axloom.frontend.torch.host import TorchHost
from axloom.runtime.cpu.machines import FAMILIES


class GuardedHost(TorchHost):
    """Every tensor starts right after a forbidden page, or ends right before one."""

    at_end = False

    def empty(self, shape, strides, dtype):
        count = 1 + sum((extent - 1) * step for extent, step in zip(shape, strides))
        memory, offset = guarded_memory(count * dtype.itemsize, self.at_end)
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
