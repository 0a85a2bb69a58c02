"""Running a random program on a GPU, real or simulated. Eager on the CPU remains the judge."""

import contextlib
import random
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torch_program import make_arguments, observe

sys.path.insert(0, str(Path(__file__).parents[1] / "cuda"))
from simulated_gpu import SMALL_GPU, simulating

from axloom.hardware import H100
from axloom.runtime.cuda.driver import cuda_device


def draw_gpu(rng):
    tiny = replace(SMALL_GPU, cores=1, block_elements=1 << 8, shared_bytes=8 << 10)
    return rng.choice([H100, SMALL_GPU, tiny, replace(H100, cores=1, block_elements=1 << 12)])


@contextlib.contextmanager
def any_gpu(program):
    rng = random.Random(program.source)
    target = draw_gpu(rng)
    if program.gpu == "simulated":
        with simulating(target) as device:
            device.backwards = rng.random() < 0.5
            yield
    elif program.gpu:
        device = cuda_device(0)
        with mock.patch.object(device, "target", replace(target, cpu=device.target.cpu)):
            yield
    else:
        yield


def observe_on(gpu, function, inputs):
    if gpu != "cuda":
        return observe(function, make_arguments(inputs))

    def on_gpu(*arguments):
        with torch.device("cuda"):
            return function(*arguments)

    memories = {}

    def on_cpu(x):
        storage = x.untyped_storage()
        memory = memories.setdefault(storage._cdata, storage.cpu())
        copy = torch.empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())
        return copy.requires_grad_(x.requires_grad)

    return {name: on_cpu(x) for name, x in observe(on_gpu, make_arguments(inputs, "cuda")).items()}
