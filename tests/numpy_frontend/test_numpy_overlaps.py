"""A written array that shares bytes with another gives NumPy's answer. Others compile."""

import array
import contextlib
import ctypes
import mmap
import tracemalloc
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest

import axloom
from axloom.errors import FallbackWarning
from axloom.frontend.numpy.objects import overlaps
from axloom.runtime import mappings

COUNT = 4096


def smooth(source, target):
    target[1:-1] = (source[:-2] + source[2:]) / 2


def descend(parameters, gradients):
    for parameter, gradient in zip(parameters, gradients):
        parameter -= 0.5 * gradient


def mapped(path, **keywords):
    with path.open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, **keywords))


@pytest.fixture
def files(tmp_path):
    paths = tmp_path / "first", tmp_path / "second"
    for seed, path in enumerate(paths):
        np.random.default_rng(seed).random(COUNT).tofile(path)
    return paths


PAIRS = {
    "memmap": lambda a, b: (np.memmap(a, float, "r"), np.memmap(b, float, "r+")),
    "private": lambda a, b: (np.memmap(a, float, "c"), np.memmap(b, float, "r+")),
    "frombuffer": lambda a, b: (mapped(a), mapped(b)),
    "views": lambda a, b: (np.asarray(np.memmap(a, float, "r"))[::2], mapped(b)[::2]),
    "offset": lambda a, b: (mapped(a, offset=16384), mapped(b)[2048:]),
    "as_strided": lambda a, b: (np.lib.stride_tricks.as_strided(mapped(a)), mapped(b)),
    "ctypes": lambda a, b: (np.ctypeslib.as_array(np.ctypeslib.as_ctypes(mapped(a))), mapped(b)),
    "dlpack": lambda a, b: (np.from_dlpack(mapped(a)), mapped(b)),
}


@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_two_maps_of_one_file_give_numpys_answer_and_of_two_files_compile(files, pair):
    first, second = files
    axloom.jit(smooth, strict=True)(*pair(first, second))
    jitted = axloom.jit(smooth)
    jitted(*pair(first, second))
    source, target = pair(first, first)
    expected = (source[:-2] + source[2:]) / 2
    with pytest.warns(FallbackWarning, match="target, which overlaps argument source"):
        jitted(source, target)
    np.testing.assert_array_equal(target[1:-1], expected)


def test_separate_parts_of_one_file_compile(files):
    jitted, path = axloom.jit(smooth, strict=True), files[0]
    for source, target in [
        (mapped(path)[:2048], mapped(path, offset=16384)),
        (mapped(path)[::2], mapped(path)[1::2]),
        (np.frombuffer(mmap.mmap(-1, 4096)), np.frombuffer(mmap.mmap(-1, 4096))),
    ]:
        jitted(source, target)
        np.testing.assert_array_equal(target[1:-1], (source[:-2] + source[2:]) / 2)


def test_the_process_map_is_read_only_if_a_written_array_may_lie_in_a_file(files, monkeypatch):
    jitted = axloom.jit(lambda a, b, target: smooth(a + b, target), strict=True)
    monkeypatch.delattr(mappings, "_mapping_at")
    zeros = [0.0] * COUNT
    for buffer in np.array(zeros), array.array("d", zeros), (ctypes.c_double * COUNT)(*zeros):
        a, b, target = *map(mapped, files), np.frombuffer(buffer)
        jitted(a, b, target)
        assert target[1:-1].all()


def test_shared_memory_that_is_attached_twice_gives_numpys_answer():
    x = np.random.default_rng(0).random(COUNT)
    with (
        contextlib.closing(SharedMemory(create=True, size=x.nbytes)) as first,
        contextlib.closing(SharedMemory(first.name)) as second,
    ):
        first.unlink()
        source, target = (np.ndarray(COUNT, buffer=block.buf) for block in (first, second))
        source[:] = x
        with pytest.warns(FallbackWarning, match="overlaps"):
            axloom.jit(smooth)(source, target)
        np.testing.assert_array_equal(target[1:-1], (x[:-2] + x[2:]) / 2)


def test_the_guards_of_many_updated_arrays_take_linear_memory():
    def peak(count):
        jitted, arguments = axloom.jit(descend), [list(np.ones((count, 8))) for _ in range(2)]
        tracemalloc.start()
        try:
            traced = jitted.trace(arguments, {}, jitted.history.continued())
            traced.trace.guards.entry(traced.lines)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(80) < 5 * peak(20)


@pytest.mark.parametrize("split", [list, np.transpose], ids=["rows", "columns"])
def test_many_views_of_one_array_are_not_compared_in_pairs(monkeypatch, split):
    views = list(split(np.ones((600, 600))))
    monkeypatch.delattr(np, "shares_memory")
    assert overlaps._first_overlap(views, len(views)) is None


def test_an_overlap_among_many_views_is_found():
    rng, found = np.random.default_rng(0), 0
    for _ in range(300):
        whole, views = np.ones((40, 40)), []
        for _ in range(12):
            starts, lengths, steps = rng.integers([[0], [1], [1]], [[40], [12], [4]], (3, 2))
            view = whole[tuple(map(slice, starts, starts + lengths, steps))]
            views.append(view[:: rng.choice([-1, 1])].T if rng.random() < 0.5 else view)
        exists = any(
            np.shares_memory(a, b) for k, a in enumerate(views[:9]) for b in views[k + 1 :]
        )
        assert (overlaps._first_overlap(views, 9) is not None) == exists
        found += exists
    assert 0 < found < 300
