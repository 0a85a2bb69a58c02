"""Shorthand for writing loop nests by hand, and running them."""

import ctypes
import textwrap

import numpy as np
from nest_interpreter import interpret_nest

from axloom.compiler.loops.compaction import compact
from axloom.compiler.loops.flat import recover_flat_indices
from axloom.compiler.loops.ir import For, Store
from axloom.compiler.loops.verify import verify_nest
from axloom.compiler.loops.versioning import separate_tails
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.index import size_value
from axloom.runtime.cpu.code import LoadedKernel, ObjectCode
from axloom.runtime.cpu.llvm import compile_object
from axloom.runtime.cpu.machines import host_target
from axloom.targets.cpu.emitter import emit_module

Claim = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
Kernel = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)


def tensors(**shapes):
    return [Tensor(name, shape, DType.FLOAT32) for name, shape in shapes.items()]


def put(target, value, combiner=None):
    return Store((target,), (value,), combiner)


def loop(var, *body, mark=None, conditions=()):
    return For(var, body, mark, conditions)


def lines(text):
    return textwrap.dedent(text).strip()


def shape_of(tensor, sizes):
    return [size_value(extent, sizes) for extent in tensor.shape]


def run_natively(nest, inputs, sizes=(), task_order=range):
    """On one thread, which takes the parallel tasks in the order `task_order(count)`."""
    target, bound = host_target(1), dict(zip(nest.symbols, sizes))
    code = LoadedKernel(ObjectCode("", False, compile_object(emit_module(nest, target), target)))
    outputs = [np.full(shape_of(output, bound), np.nan, np.float32) for output in nest.outputs]
    slots = np.array([*(array.ctypes.data for array in (*inputs, *outputs)), *sizes], np.int64)
    arguments, taken = np.arange(len(slots)), []
    needed = code.scratch_bytes(slots.ctypes.data, arguments.ctypes.data)
    scratch = np.full(needed + 64, 0xFF, np.uint8)

    @Claim
    def claim(worker, count):
        taken.append([*task_order(count), -1][len(taken)])
        return taken[-1]

    worker = np.array([ctypes.cast(claim, ctypes.c_void_p).value], np.int64)
    assert Kernel(code.address)(*(a.ctypes.data for a in (slots, arguments, scratch, worker))) == 0
    assert (scratch[needed:] == 0xFF).all()
    return outputs


def checked_compaction(nest, sizes=(), natively=False):
    """`compact(nest)`, which must define every output, and as `nest` does."""
    smaller, bound = compact(recover_flat_indices(nest)), dict(zip(nest.symbols, sizes))
    verify_nest(smaller)
    rng = np.random.default_rng(0)
    data = [rng.random(shape_of(tensor, bound), np.float32) - 0.5 for tensor in nest.inputs]
    expected = interpret_nest(nest, data, sizes)
    assert not any(np.isnan(output).any() for output in expected)
    runs = [interpret_nest(smaller, data, sizes, backwards) for backwards in (False, True)]
    if natively:
        runs.append(run_natively(separate_tails(smaller), data, sizes, out_of_order))
    for outputs in runs:
        for actual, wanted in zip(outputs, expected):
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)
    return smaller


def out_of_order(count):
    return [*range(1, count, 2), *range(0, count, 2)]
