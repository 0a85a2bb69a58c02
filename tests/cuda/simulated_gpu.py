"""A GPU that is the host: each kernel's CUDA source is compiled against simulated_cuda.h."""

import contextlib
import ctypes
import functools
import itertools
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from axloom.frontend.torch import backend, explain
from axloom.frontend.torch.host import TorchHost
from axloom.hardware import H100
from axloom.runtime.cuda.host import GpuHost
from axloom.runtime.host import span

HEADER = Path(__file__).with_name("simulated_cuda.h")
OUTCOMES = ("fine", "trapped", "diverged", "misaligned", "past shared memory")
SMALL_GPU = replace(H100, cores=2, block_threads=64, most_threads=128, block_elements=1 << 10)
"""On it, small tensors take the paths of large ones."""
_FLAGS = ["-shared", "-fPIC", "-w", "-U_FORTIFY_SOURCE", "-ffp-contract=off", "-xc++", "-std=c++17"]
_LIBRARIES = ["-nodefaultlibs", "-lm", "-lgcc", "-lc"]
_numbers = itertools.count()


class KernelStopped(AssertionError):
    pass


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="simulated-gpu-")


def _library(source, *flags, mode=ctypes.RTLD_LOCAL):
    path = Path(_folder().name, f"{next(_numbers)}.so")
    command = ["g++", *_FLAGS, *flags, "-include", HEADER, "-", "-o", path, *_LIBRARIES]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert not done.returncode, done.stderr[:3000]
    return ctypes.CDLL(path, mode)


@functools.cache
def _scheduler():
    launch = _library("", "-O1", "-DSCHEDULER", mode=ctypes.RTLD_GLOBAL).launch
    launch.argtypes = [*[ctypes.c_void_p] * 2, *[ctypes.c_int] * 3, ctypes.c_bool]
    return launch


class Marker:
    def record(self, stream, in_graph=False):
        self.time = time.perf_counter()

    def wait(self):
        pass

    def seconds_since(self, earlier):
        return self.time - earlier.time


class SimulatedDevice:
    current = contextlib.nullcontext()
    marker = Marker
    _entries = {}  # noqa: RUF012

    def __init__(self, target=H100, edit=str):
        """`edit` changes each kernel's source."""
        self.target, self.edit = target, edit
        self.backwards = self.capturing = False
        self.sources, self.launches = [], 0

    def load(self, kernels):
        kernels = [(name, self.edit(source)) for name, source in kernels]
        self.sources += (source for _, source in kernels if source not in self.sources)
        missing = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._entries]
        if missing:
            _scheduler()
            parts = (
                f"namespace k{n} {{\n{source}\nHALF_CONVERSIONS\n"
                f'extern "C" void entry{n}(Table* table) {{ {name}(*table); }}\n}}\n'
                for n, (name, source) in enumerate(missing)
            )
            text = "".join(parts).replace('extern "C" __global__', "")
            text = text.replace("extern __shared__ uint4 shared_memory[];", "")
            library = _library(text, "-O0", "-fsanitize=alignment", "-fno-exceptions")
            self._entries.update({k: library[f"entry{n}"] for n, k in enumerate(missing)})
        return [self._entries[kernel] for kernel in kernels]

    def launcher(self, function, blocks, threads, shared_bytes, parameters):
        assert threads % 32 == 0 and threads <= 1024 and shared_bytes <= self.target.shared_bytes

        def launch(stream):
            self.launches += 1
            table = ctypes.c_void_p.from_address(parameters)
            if outcome := _scheduler()(
                function, table, blocks, threads, shared_bytes, self.backwards
            ):
                raise KernelStopped(OUTCOMES[outcome])

        return launch

    def is_capturing(self, stream):
        return self.capturing


class SimulatedHost(TorchHost, GpuHost):
    def __init__(self, device):
        self.device = device

    def allocator(self, shape, strides, dtype):
        """Memory starts as NaN, so that an element which no thread writes shows."""

        def allocate():
            tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype.label))
            ctypes.memset(tensor.data_ptr(), 0xFF, span(shape, strides) * dtype.itemsize)
            return tensor

        return allocate

    def for_constants(self):
        return self

    def stream(self):
        return None

    def flags(self, count):
        return np.zeros(count, np.int32)

    def on_cpu(self, tensor):
        return tensor


@contextlib.contextmanager
def simulating(target=H100, edit=str):
    """Inside it, the back end takes the CPU's tensors to be on a GPU, which it gives."""
    device = SimulatedDevice(target, edit)

    def host_for(module, replays=False):
        return SimulatedHost(device)

    with (
        mock.patch.object(backend, "host_for", host_for),
        mock.patch.object(explain, "host_for", host_for),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield device
