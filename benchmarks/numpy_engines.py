"""The engines that run NumPy programs, and how closely they must agree with NumPy."""

import contextlib
import functools

import numpy as np


def plain(name, f, args):
    return functools.partial(f, *args)


def xla(name, f, args):
    import jax
    import numpy_suite_jax

    jax.config.update("jax_enable_x64", True)
    jitted, arrays = jax.jit(getattr(numpy_suite_jax, name)), jax.device_put(args)
    return lambda: jax.block_until_ready(jitted(*arrays))


def jitted(name, f, args):
    import axloom

    return functools.partial(axloom.jit(f, strict=True), *args)


ENGINES = {"numpy": ("numpy", plain), "jax": ("jax", xla), "axloom": ("axloom", jitted)}
"""For each, the package that it needs and a function that prepares a call."""

fresh_state = contextlib.nullcontext


def reference(f, args):
    return f(*args)


def bounds(f, args):
    """None, as some programs make many passes, and the roofline needs PyTorch's threads."""
    return 0.0, None


def agrees(got, want):
    """In the same dtype, integers match exactly, and floats to half of their digits."""
    if got.dtype != want.dtype:
        return False
    if want.dtype.kind != "f":
        return np.array_equal(got, want)
    return np.abs(got - want).max() <= np.finfo(want.dtype).eps ** 0.5 * np.abs(want).max()
