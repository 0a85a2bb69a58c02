"""Addresses of NumPy arrays, and the memory of outputs."""

import ctypes
import pickle
import weakref

import numpy as np
import pytest

from axloom.ir.dtype import DType
from axloom.runtime.cpu import numpy_host as host
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.runtime.memory import RecyclingPool

LENGTH = 1 << 15


@pytest.fixture(autouse=True)
def small_pool(monkeypatch):
    monkeypatch.setattr(host, "_pool", RecyclingPool(host._ArrayBlock, capacity=4 * 8 * LENGTH))


def vector(length=LENGTH):
    return NumpyHost().allocator((length,), (1,), DType.FLOAT64)()


def test_the_address_of_any_array(tmp_path):
    x = np.arange(24.0).reshape(4, 6)
    x.tofile(tmp_path / "x")
    mapped = np.memmap(tmp_path / "x", np.float64, "r", offset=8)
    read_only = np.frombuffer(b"12345678", np.uint8)
    for array in (x, x[::-1, 1::2], x[1, 2, ...], x[:0], mapped, mapped[3:], read_only):
        assert NumpyHost().address(array) == array.ctypes.data


@pytest.mark.parametrize("value", [np.float64(1), [1.0], None])
def test_only_arrays_have_an_address(value):
    with pytest.raises(TypeError, match="needs a NumPy array"):
        NumpyHost().address(value)


@pytest.mark.parametrize("n", [3, 5000])
@pytest.mark.parametrize("order", ["rows", "columns", "permuted", "padded"])
def test_outputs_are_ordinary_arrays_with_the_strides_asked_for(n, order):
    strides = {
        "rows": (8, 4, 1), "columns": (1, n, 2 * n), "permuted": (8, 1, 2), "padded": (16, 5, 1)
    }[order]  # fmt: skip
    array = NumpyHost().allocator((n, 2, 4), strides, DType.INT32)()
    assert (type(array), array.dtype, array.shape) == (np.ndarray, np.int32, (n, 2, 4))
    assert array.strides == tuple(4 * step for step in strides)
    array[...] = expected = np.arange(8 * n).reshape(n, 2, 4)
    assert np.array_equal(pickle.loads(pickle.dumps(array)), expected)
    assert n == 3 or array.ctypes.data % 64 == 0


@pytest.mark.parametrize(("shape", "strides"), [((), ()), ((0, 3), (3, 1)), ((2, 0), (1, 2))])
def test_outputs_without_axes_or_elements(shape, strides):
    assert NumpyHost().allocator(shape, strides, DType.BOOL)().shape == shape


WAYS_TO_KEEP = {
    "itself": (lambda y: y, np.asarray),
    "view of a view": (lambda y: y[5:].reshape(1, -1).T, np.asarray),
    "subclass": (lambda y: y.view(np.recarray), np.asarray),
    "memoryview": (memoryview, np.asarray),
    "buffer": (lambda y: np.frombuffer(y.data), np.asarray),
    "strided": (lambda y: np.lib.stride_tricks.sliding_window_view(y, 2), np.asarray),
    "dlpack": (np.from_dlpack, np.asarray),
    "iterator": (lambda y: y.flat, np.asarray),
    "ctypes": (lambda y: (ctypes.c_double * 9).from_buffer(y), np.asarray),
    "base": (lambda y: y.base, lambda base: base[64:-64].view(np.float64)),
}


@pytest.mark.parametrize("way", WAYS_TO_KEEP)
def test_an_output_that_is_kept_is_never_given_out_again(way):
    (keep, read), first = WAYS_TO_KEEP[way], vector()
    first.fill(2)
    kept = keep(first)
    del first
    for _ in range(3):
        vector().fill(0)
    assert (read(kept) == 2).all()


def test_dead_outputs_are_recycled_even_for_a_slightly_different_size():
    memory = weakref.ref(vector().base)
    assert vector().base is memory()
    assert vector(LENGTH - 100).base is memory()


@pytest.mark.parametrize(
    "change", [lambda m: m.setflags(write=False), lambda m: m.resize(8, refcheck=False)]
)
def test_memory_that_its_last_owner_changed_is_not_recycled(change):
    change(vector().base)
    output = vector()
    output.fill(1)
    assert output.sum() == LENGTH


def test_the_pool_keeps_no_more_than_twice_its_capacity():
    outputs = [*(vector() for _ in range(10)), vector(5 * LENGTH)]
    memories = [weakref.ref(output.base) for output in outputs]
    del outputs
    assert [memory() is not None for memory in memories] == [False] * 2 + [True] * 8 + [False]


def test_sizes_that_keep_changing_hold_no_more_than_the_capacity():
    memories = [weakref.ref(vector(LENGTH * n // 8).base) for n in range(8, 16)]
    assert [memory() is not None for memory in memories] == [False] * 6 + [True] * 2
