"""The engines that run the workloads of loop_suite.py."""

import functools

import torch
from torch_engines import agrees, fresh_state

__all__ = ["ENGINES", "agrees", "bounds", "fresh_state", "reference"]


def compiled(backend):
    return lambda name, prepare, args: prepare(functools.partial(torch.compile, backend=backend))


ENGINES = {
    "eager": ("torch", lambda name, prepare, args: prepare(lambda f: f)),
    "inductor": ("torch", compiled("inductor")),
    "axloom": ("axloom", compiled("axloom")),
}


def reference(prepare, args):
    return prepare(lambda f: f)()


def bounds(prepare, args):
    """Generation must read every weight for each token."""
    from roofline import reading
    from torch_engines import contraction_seconds

    if hasattr(prepare, "bytes_read"):
        return 0.0, reading(prepare.bytes_read)
    return contraction_seconds(prepare(lambda f: f)), None
