"""Gradients that gather, ragged bags and looked-up positions, at sizes that fill vectors."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from numpy_harness import guarded_memory
from torch_harness import trace
from traps import randn

import axloom
from axloom import pipeline
from axloom.compiler.loops.ir import For, If, Prefetch, statements_in
from axloom.ir.expr import lookups_in
from axloom.options import Options
from axloom.runtime.cpu.machines import FAMILIES
from axloom.targets.cpu import passes as cpu

natively = pytest.mark.parametrize(
    "compiler", ["native", pytest.param("interpreter", marks=pytest.mark.slow)], indirect=True
)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def with_ties_and_nan(*shape):
    x = randn(*shape).round()
    return x.masked_fill(x > 1, torch.nan)


POOLS = {
    "apart": lambda x: F.max_pool2d(x, 2, return_indices=True),
    "overlapping": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
    "dilated": lambda x: F.max_pool2d(x, 2, 1, dilation=2, return_indices=True),
    "wide": lambda x: F.max_pool2d(x, 5, 1, 2, return_indices=True),
    "adaptive": lambda x: F.adaptive_max_pool2d(x, (4, 5), return_indices=True),
}


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("name", POOLS)
@natively
def test_the_winner_of_each_window_gets_its_gradient(compiler, name, layout):
    x = layout(with_ties_and_nan(1, 17, 7, 22)).requires_grad_()
    compiler.check(POOLS[name], x, gradients=True)


@natively
def test_averages_spread_along_a_row(compiler):
    def pools(x):
        return F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, (2, 5))

    compiler.check(pools, randn(2, 9, 6, 38).requires_grad_(), gradients=True)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@natively
def test_margins_that_overlap_or_crop(compiler, mode):
    x = channels_last(randn(2, 3, 4, 19)).requires_grad_()
    compiler.check(lambda x: F.pad(x, (-2, 18, 3, 3), mode), x, gradients=True)


@pytest.mark.parametrize("channels", [3, 19])
@natively
def test_a_warp_and_its_gradients(compiler, channels):
    def warp(x, theta):
        grid = F.affine_grid(theta, (2, channels, 5, 21), align_corners=False)
        return F.grid_sample(x, grid, align_corners=False)

    x, theta = randn(2, channels, 6, 9).double(), torch.eye(2, 3) + 0.3 * randn(2, 2, 3).double()
    compiler.check(warp, x.requires_grad_(), theta.requires_grad_(), gradients=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
@natively
def test_columns_near_each_other_and_far_apart(compiler, dtype):
    near, far = torch.arange(300).flip(0)[:37], torch.randint(300, (32,))
    x = (randn(5, 300) * 40).abs().to(dtype)
    compiler.check(lambda x, i: x[:, i], x, torch.cat([near, far, torch.tensor([0, 299])]))


def bags(table, rows, lengths):
    offsets = lengths.cumsum(0) - lengths
    return F.embedding_bag(rows, table, offsets, mode="mean")


@natively
def test_bags_of_any_lengths_share_one_program(compiler):
    def arguments(*lengths):
        rows = torch.randint(50, (sum(lengths),))
        return randn(50, 40).requires_grad_(), rows, torch.tensor(lengths)

    makers = [lambda n=n: arguments(*n) for n in [(3, 0, 600), (0, 0, 1, 1, 7, 0)]]
    compiler.check_calls(bags, makers, gradients=True, dynamic=True)


@natively
def test_entries_after_the_last_bag_are_neither_checked_nor_fetched(compiler):
    def closed(table, rows, offsets):
        return F.embedding_bag(rows, table, offsets, mode="sum", include_last_offset=True)

    table, rows = randn(9000, 64), torch.tensor([5, 8999, 0] + [-7, 1 << 40] * 20)
    actual = compiler.compile(closed)(table, rows, torch.tensor([0, 2, 3]))
    torch.testing.assert_close(actual, torch.stack([table[5] + table[8999], table[0]]))


def test_a_bag_runs_over_its_own_entries_and_fetches_ahead():
    rows, offsets = torch.randint(9000, (4000,)), torch.arange(0, 4000, 8)
    graph = trace(F.embedding_bag, rows, randn(9000, 64), offsets).graph
    target, options = FAMILIES["avx2"], Options()
    clusters = (c for step in pipeline.fuse(graph, options, target).steps for c in step.clusters)
    statements = [
        s for c in clusters for s in statements_in(cpu.loop_nest(c, options, target).body)
    ]
    (terms,) = (s for s in statements if isinstance(s, For) and s.var.extent == len(rows))
    assert lookups_in(terms.conditions)
    assert any(isinstance(statement, Prefetch) for statement in terms.body)


@pytest.mark.parametrize("width", [96, 100])
def test_bags_in_a_matrix_whose_rows_fill_some_of_the_registers(width):
    memory, start = guarded_memory(35 * 8, at_end=True)
    rows = torch.frombuffer(memory, dtype=torch.int64, count=35, offset=start).random_(9000)
    args = rows.view(5, 7), randn(9000, width)
    actual = torch.compile(lambda *args: F.embedding_bag(*args), backend="axloom")(*args)
    torch.testing.assert_close(actual, F.embedding_bag(*args))


def test_fetching_ahead_stays_inside_reversed_entries():
    def reversed_bags(rows, table, offsets):
        return F.embedding_bag(rows.flip(0), table, offsets)

    memory, start = guarded_memory(40 * 8, at_end=False)
    rows = torch.frombuffer(memory, dtype=torch.int64, count=40, offset=start).random_(9000)
    args = rows, randn(9000, 128), torch.tensor([0, 7])
    actual = torch.compile(reversed_bags, backend="axloom")(*args)
    torch.testing.assert_close(actual, reversed_bags(*args))


@natively
def test_the_maximum_of_a_lone_entry(compiler):
    def maxima(rows, table, offsets):
        return F.embedding_bag(rows, table, offsets, mode="max")

    compiler.check(maxima, torch.tensor([3]), randn(9, 5), torch.tensor([0]))


@natively
def test_nearest_samples_in_vectors_of_channels(compiler):
    def sample(x, grid):
        return F.grid_sample(x, grid, "nearest", align_corners=False)

    compiler.check(sample, channels_last(randn(2, 19, 5, 6)), randn(2, 7, 11, 2))


@pytest.mark.parametrize("shape", [(2, 5), (40, 3), (141, 130), (163, 9)])
@natively
def test_each_pair_of_rows_has_its_distance(compiler, shape):
    compiler.check(F.pdist, randn(*shape))


def test_a_large_base_is_copied_before_its_few_updates():
    def update(x, rows, values):
        return x.index_add(0, rows, values)

    x, rows, values = randn(3000, 40), torch.tensor([2999, 5, 5]), randn(3, 40)
    assert len(axloom.explain(update, x, rows, values).kernels) == 2
    compiled = torch.compile(update, backend="axloom")
    assert torch.equal(compiled(x, rows, values), update(x, rows, values))
    with pytest.raises((IndexError, RuntimeError)):
        compiled(x, rows + 1, values)


def test_each_thread_updates_its_own_rows_in_order():
    def update(x, rows, values):
        return x.index_add(0, rows, values)

    args = randn(90, 140), torch.randint(90, (800,)), randn(800, 140)
    traced, target = trace(update, *args), replace(FAMILIES["avx2"], cores=2)
    (step,) = pipeline.fuse(traced.graph, Options(), target).steps
    (threads,) = cpu.loop_nest(*step.clusters, Options(), target).body
    guards = (s.conditions for s in statements_in(threads.body) if isinstance(s, If))
    assert threads.var.extent == 2 and any(map(lookups_in, guards))
    compiled = torch.compile(update, backend="axloom")
    assert torch.equal(compiled(*args), update(*args))
    with pytest.raises((IndexError, RuntimeError)):
        compiled(args[0], args[1] + 50, args[2])


@pytest.mark.parametrize("how", ["sum", "amax"])
@natively
def test_lanes_that_each_update_another_row(compiler, how):
    x, rows = with_ties_and_nan(5, 37), torch.randint(5, (9, 37))
    compiler.check(lambda x, i, y: x.scatter_reduce(0, i, y, how), x, rows, randn(9, 37))


@pytest.mark.parametrize("is_expanded", [False, True])
@natively
def test_whole_rows_under_a_mask(compiler, is_expanded):
    def fill(x, mask, source):
        return x.masked_scatter(mask.expand_as(x) if is_expanded else mask, source)

    x, mask = randn(2, 3, 20), torch.tensor([[1, 0, 1], [0, 0, 1]]).bool()[..., None]
    compiler.check(fill, x.requires_grad_(), mask, randn(67).requires_grad_(), gradients=True)
    with pytest.raises((IndexError, RuntimeError)):
        compiler.compile(fill)(x.detach(), mask, randn(59))
