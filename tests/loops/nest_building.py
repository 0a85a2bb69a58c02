"""Shorthand for writing loop nests by hand, and running them."""

import ctypes
import textwrap

import numpy as np

from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.index import size_value
from axloom.loops.ir import For, Store
from axloom.runtime.code import KernelCode
from axloom.targets.cpu.emitter import emit_module
from axloom.targets.cpu.machines import host_target
from axloom.targets.cpu.native import compile_object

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


def run_natively(nest, inputs, sizes=(), task_order=range):
    """On one thread, which takes the parallel tasks in the order `task_order(count)`."""
    target, bound = host_target(1), dict(zip(nest.symbols, sizes))
    code = KernelCode(False, compile_object(emit_module(nest, target), target))
    shapes = [[size_value(extent, bound) for extent in output.shape] for output in nest.outputs]
    outputs = [np.full(shape, np.nan, np.float32) for shape in shapes]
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
