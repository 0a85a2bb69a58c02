"""Concatenations, paddings, interleavings and transposes: their loops, and their exact values."""

from dataclasses import replace

import numpy as np
import pytest
from numpy_harness import guarded_memory

import axloom
from axloom import pipeline
from axloom.compiler.loops.ir import For, Mark, statements_in, stores_in
from axloom.frontend.numpy.guards import History
from axloom.ir.expr import When, walk
from axloom.options import Options
from axloom.runtime.cpu.machines import FAMILIES, host_target
from axloom.targets.cpu import passes as cpu
from axloom.targets.cpu.emitter import emit_module

IN_PIECES = {
    "columns": lambda x: np.concatenate([x[:, k : 2 * k + 1] for k in range(1, 40, 3)], 1),
    "flat": lambda x: np.concatenate([x[k, k:] for k in range(9)] * 2),
    "epilogue": lambda x: np.maximum(np.concatenate([x[:, k:] for k in range(70)], 1), 9),
    "wrap": lambda x: np.pad(x, (2, 3), "wrap"),
    "reflect": lambda x: np.pad(x, (3, 1), "reflect"),
    "constant": lambda x: np.pad(x, (1, 2)),
    "roll": lambda x: np.roll(x, (1, 5), (0, 1)),
    "gated": lambda x: np.concatenate([(y := x * x + x * 3 + 1) * x, y + x], 1),
    "triangle": lambda x: np.tril(x, 20),
    "whole rows": lambda x: np.concatenate([x[3:], x[:2], x[1:7]]),
    "planes of rows": lambda x: np.concatenate([(y := x[:10].reshape(2, 5, -1)), y[:, 2:]], 1),
    "whole columns": lambda x: np.concatenate([x.T[:, 3:], x.T[:, :2]], 1),
    "rolled rows": lambda x: np.roll(x, 3, 0),
    "padded rows": lambda x: np.pad(x, [(2, 1), (0, 0)]),
    "stack": lambda x: np.stack([x[5 * k :][:5] for k in range(2)] * 9, 1),
}
INTERLEAVED = {
    "pairs": lambda x: np.stack([x, x[::-1]], -1),
    "colours": lambda x: np.ascontiguousarray(x[:9].reshape(3, 3, -1).transpose(0, 2, 1)),
    "sevens": lambda x: np.repeat(x, 7, 1),
    "squares": lambda x: np.where(np.eye(3, dtype=bool), x[:, :3, None], x[:, None, 3:6]),
    "flags": lambda x: np.stack([x > 9, x > 50, x < 70], -1),
    "planes": lambda x: np.ascontiguousarray(x[:, :81].reshape(-1, 27, 3).transpose(2, 0, 1)),
    "alternate": lambda x: x[:, 1::2] + x[:, :-1:2],
}
CASES = IN_PIECES | INTERLEAVED | {"transpose": lambda x: np.ascontiguousarray(x.T)}


def numbers(shape, dtype):
    return np.random.default_rng(0).integers(1, 100, shape).astype(dtype)


def nest_for(fn, x, target):
    graph = axloom.jit(fn).trace((x,), {}, History()).graph
    (kernel,) = pipeline.fuse(graph, Options(), target).steps
    return cpu.loop_nest(kernel.clusters[-1], Options(), target)


@pytest.mark.parametrize(
    ("vector_bytes", "dtype"),
    [
        (64, np.uint8),
        (32, np.float32),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [(64, np.float32), (64, np.float64), (32, np.int16), (16, np.uint8)]
        ),
    ],
)
@pytest.mark.parametrize("name", CASES)
def test_values_at_fixed_and_symbolic_sizes(name, vector_bytes, dtype, monkeypatch):
    target = replace(host_target(2), vector_bytes=vector_bytes)
    monkeypatch.setattr(pipeline, "host_target", lambda cores: target)
    jitted = axloom.jit(CASES[name], strict=True)
    for shape in [(150, 299), (37, 90), (11, 129)][: 1 if name == "epilogue" else 3]:
        x = numbers(shape, dtype)
        np.testing.assert_array_equal(jitted(x), CASES[name](x), strict=True)


@pytest.mark.parametrize("name", IN_PIECES)
def test_no_vector_of_a_piece_makes_a_choice(name):
    nest = nest_for(IN_PIECES[name], numbers((150, 299), np.float32), FAMILIES["avx2"])
    values = [value for store in stores_in(nest.body) for value in store.values]
    assert not any(isinstance(expr, When) for expr in walk(values))


def test_a_costly_map_is_not_repeated_for_each_piece_of_a_short_row():
    def fn(x):
        return np.tanh(np.concatenate([x[:, :3], x[:, 4:7], x[:, 8:]], 1))

    nest = nest_for(fn, numbers((64, 18), np.float32), FAMILIES["avx512"])
    loops = (each for each in statements_in(nest.body) if isinstance(each, For))
    assert sum(loop.mark is Mark.VECTORIZE for loop in loops) == 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["pairs", "colours", "alternate"])
def test_a_short_last_axis_is_neither_scattered_nor_gathered(name, family):
    nest = nest_for(INTERLEAVED[name], numbers((16, 256), np.uint8), FAMILIES[family])
    assert "llvm.masked" not in emit_module(nest, FAMILIES[family])


def test_a_short_symbolic_axis_gets_a_version_for_its_example_and_still_takes_others(monkeypatch):
    def fn(x):
        return np.ascontiguousarray((x * x.sum(0)).T)

    fixed = []

    def spy(nest, target, special):
        fixed.extend(special[0].values() if special else ())
        return emit_module(nest, target, special)

    monkeypatch.setattr(cpu, "emit_module", spy)
    jitted = axloom.jit(fn, strict=True)
    for shape in [(4, 99), (3, 90_001), (3, 70_000), (5, 70_000), (2, 9), (3, 2)]:
        x = numbers(shape, np.int32)
        np.testing.assert_array_equal(jitted(x), fn(x))
    assert fixed == [3]


@pytest.mark.parametrize("count", [20, pytest.param(400, marks=pytest.mark.slow)])
def test_a_stack_of_many_arguments(count):
    parts = [part.copy() for part in numbers((count, 33, 70), np.float32)]
    stacked = axloom.jit(lambda *each: np.stack(each, 1), strict=True)(*parts)
    np.testing.assert_array_equal(stacked, np.stack(parts, 1))


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("group", "missing"), [(2, 0), (2, 1), (3, 0), (3, 1)])
def test_whole_groups_are_loaded_only_where_they_exist(group, missing, at_end):
    def ends(x):
        return x[::group][: 256 - missing] - x[group - 1 :: group], x[::group] * 2

    size = 256 * group - missing
    memory, offset = guarded_memory(4 * size, at_end)
    x = np.frombuffer(memory, np.float32, size, offset)
    x[:] = numbers(size, np.float32)
    np.testing.assert_equal(axloom.jit(ends, strict=True)(x), ends(x))


@pytest.mark.parametrize("at_end", [False, True])
def test_a_partial_vector_of_pairs_stays_in_its_buffer(at_end):
    def products(x):
        return (x[..., 0] * x[..., 1]).sum(1), x[..., 1].max(1)

    memory, offset = guarded_memory(4 * 9 * 45 * 2, at_end)
    x = np.ndarray((9, 45, 2), np.float32, memory, offset)
    x[...] = numbers(x.shape, np.float32)
    np.testing.assert_equal(axloom.jit(products, strict=True)(x), products(x))


@pytest.mark.parametrize(("columns", "tiles"), [(200, 1), (4000, 0)])
def test_a_cheap_blur_of_a_large_image_keeps_no_rows(columns, tiles):
    def blur(x):
        rows = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 3
        return (rows[:-2] + rows[1:-1] + rows[2:]) / 3

    x = numbers((401, columns), np.float32)
    assert len(nest_for(blur, x, FAMILIES["avx512"]).temporaries) == tiles
    np.testing.assert_array_equal(axloom.jit(blur, strict=True)(x), blur(x))


def test_the_maxima_of_rows_that_are_rolled_into_each_other():
    def fn(x):
        rolled = np.roll(x, -33)
        return np.concatenate([rolled.max(2, keepdims=True), rolled[:, :, :1] * 2], 2)

    x = numbers((3, 8, 16), np.int16)
    np.testing.assert_array_equal(axloom.jit(fn, strict=True)(x), fn(x))


@pytest.mark.parametrize(
    ("join", "kernels"),
    [
        (lambda a, b: np.concatenate([a, b], 1), 1),
        (lambda a, b: np.stack([a, b], 1), 1),
        (lambda a, b: np.stack([a, b], 2), 2),
        (lambda a, b: np.concatenate([a[1:], b]), 2),
    ],
)
def test_products_are_written_straight_into_the_whole_that_they_fill(join, kernels):
    def joined(x, y):
        return join(axloom.barrier(x @ y), axloom.barrier(x[:, 1:] @ y[1:]))

    x, y = numbers((40, 24), np.float32), numbers((24, 48), np.float32)
    graph = axloom.jit(joined).trace((x, y), {}, History()).graph
    assert len(pipeline.fuse(graph, Options(), host_target(2)).steps) == kernels
    np.testing.assert_array_equal(axloom.jit(joined, verify=True)(x, y), joined(x, y))


def shift_rows(x):
    x[1:] = x[:-1]
    return x


LONG_RUNS = {
    "whole": np.copy,
    "rows": lambda x: x[::-2, 3:-2].copy(),
    "joined": lambda x: np.concatenate([x[:2], x[1:]]),
    "in place": shift_rows,
}


@pytest.mark.parametrize("name", LONG_RUNS)
def test_a_long_run_is_copied_to_its_very_end_and_no_further(name):
    jitted = axloom.jit(LONG_RUNS[name], strict=True)
    for shape in [(5, 9001), (4, 8200), (3, 4099), (3, 7)]:
        memory, start = guarded_memory(8 * shape[0] * shape[1], at_end=True)
        x = np.ndarray(shape, np.float64, memory, start)
        x[...] = numbers(shape, np.float64)
        expected = LONG_RUNS[name](x.copy())
        np.testing.assert_array_equal(jitted(x), expected, strict=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_a_long_plain_run_is_left_to_the_c_library(family):
    def calls_it(fn, length):
        nest = nest_for(fn, numbers((9, length), np.float64), FAMILIES[family])
        return "memmove" in emit_module(nest, FAMILIES[family])

    assert calls_it(np.copy, 9000)
    assert calls_it(lambda x: np.concatenate([x[1:], x[:5]] * 4), 200)
    assert not calls_it(np.copy, 50)
    assert not any(calls_it(fn, 9000) for fn in (np.negative, lambda x: x[:, ::-1].copy()))
