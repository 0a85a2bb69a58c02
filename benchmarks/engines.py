"""The engines of each suite: those of `axloom bench`, and the peers that need more set-up."""

import contextlib
import functools
import importlib
import os
import sys
import tempfile

import numpy as np

import axloom
from axloom.cli.engines import (
    OURS,
    OURS_ROUNDED,
    PEERS,
    PEERS_ROUNDED,
    compiled,
    onnxruntime_in_blocks,
    plain,
    under_autocast,
)
from axloom.cli.racing import Engine


def inductor_frozen(code):
    """Inductor at its best for inference: weights frozen and prepacked."""
    import torch._inductor.config as config

    call = compiled(code, "inductor", cpp_wrapper=True)
    with config.patch(freezing=True):
        call()
    return call


def xla(ports, code, has_float64=False):
    """Runs the function of the module `ports` that is named after the workload's builder."""
    import jax

    jax.config.update("jax_enable_x64", has_float64)
    port = getattr(importlib.import_module(ports), code.function.__qualname__.partition(".")[0])
    arrays = [x if isinstance(x, float) else np.asarray(x) for x in code.args]
    jitted, arrays = jax.jit(port), jax.device_put(arrays)
    return lambda: jax.block_until_ready(jitted(*arrays))


def in_a_loop(backend):
    """For training and generation, whose workloads choose what to compile."""
    return Engine(lambda code: code.function(sys.modules["torch"].compile(backend=backend)))


# The first engine of each table gives the reference answer.
TORCH = {
    "eager": Engine(plain),
    "inductor-frozen": Engine(inductor_frozen),
    "xla": Engine(functools.partial(xla, "kernel_suite_jax"), ("jax",)),
    **PEERS,
    **OURS,
}
ROUNDED = {
    **TORCH,
    **PEERS_ROUNDED,
    "eager-bfloat16": under_autocast(TORCH["eager"]),
    "inductor-bfloat16": under_autocast(TORCH["inductor-frozen"]),
    "onnxruntime-blocks-int8": onnxruntime_in_blocks(8),
    **OURS_ROUNDED,
}
LOOPS = {
    "eager": Engine(lambda code: code.function(lambda f: f)),
    "inductor": in_a_loop("inductor"),
    "axloom": in_a_loop("axloom"),
}
NUMPY = {
    "numpy": Engine(plain),
    "jax": Engine(functools.partial(xla, "numpy_suite_jax", has_float64=True), ("jax",)),
    "axloom": Engine(functools.partial(plain, wrap=axloom.jit(strict=True))),
}


@contextlib.contextmanager
def fresh_state():
    """If PyTorch is in use: the same random numbers, no compiled frames, and no gradients."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
        torch.compiler.reset()
    with torch.no_grad() if torch else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def empty_caches():
    """Points every compiler's cache at a new folder, for this process and those that it starts."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("AXLOOM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = os.path.join(folder, name)
        yield folder
