"""Attention for few queries, the masks of generation steps, and computing only what is read."""

from dataclasses import replace

import numpy as np
import pytest

from axloom import pipeline
from axloom.compiler.simplify.canonical import canonicalize
from axloom.compiler.simplify.slices import with_only_read_parts
from axloom.errors import IndexOutOfRangeError
from axloom.ir.axes import has_key_chunks
from axloom.ir.builder import GraphBuilder
from axloom.ir.combiners import MAX, SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import call, const, gather, index_value, lookup, select, when
from axloom.ir.index import hint
from axloom.ir.interpret import interpret
from axloom.ir.kernel import clusters_in
from axloom.ops.attention import Attention
from axloom.ops.normalisation import softmax
from axloom.options import Options
from axloom.runtime.cpu.machines import FAMILIES, host_target
from axloom.runtime.cpu.numpy_host import NumpyHost

F32 = DType.FLOAT32
LOWEST = float(np.finfo(np.float32).min)


def compiled(graph, target=None, precision="float32"):
    target, options = target or host_target(2), Options(precision=precision)
    clustering = pipeline.fuse(graph, options, target)
    program = pipeline.generate(graph, clustering, options, target)
    return pipeline.load(program, NumpyHost()), clusters_in(clustering.steps)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize(
    ("heads", "shared", "queries", "features", "family"),
    [(6, 2, 1, 64, None), (2, 2, 1, 20, None), (14, 2, 1, 128, "avx2"), (2, 1, 3, 80, None)],
)
def test_few_queries_take_their_keys_in_chunks(heads, shared, queries, features, family):
    build = GraphBuilder()
    batch, keys = build.symbol("batch", 2), build.symbol("keys", 300)
    query = build.input("query", (batch, heads, queries, features), F32)
    key, value = (build.input(name, (batch, shared, keys, features), F32) for name in "kv")
    mask = build.input("mask", (batch, 1, 1, keys), F32)
    graph = build.finish([build.pin(Attention(build, query, key, value, mask).forward()[0])])
    is_usable = family and host_target(2).has(family)
    run, clusters = compiled(graph, replace(FAMILIES[family], cores=2) if is_usable else None)
    assert sum(any(map(has_key_chunks, cluster.nodes)) for cluster in clusters) == 1
    for count in (1, 17, 256, 257, 600):
        rows = (4, shared, count, features)
        inputs = normal((4, heads, queries, features), rows, rows, (4, 1, 1, count))
        inputs[3][1, ..., :-1] = inputs[3][2] = -np.inf  # Whole chunks are masked, or all.
        inputs[1][3, 0, -1, 0], inputs[2][3, -1, -1, 1] = np.nan, np.inf
        (wanted,) = interpret(graph, inputs, (4, count))
        np.testing.assert_allclose(run(inputs, (4, count))[0], wanted, atol=1e-5)


def step_graph(fill, window, is_last, has_sinks):
    """Attention as a model writes it out, with its mask made of positions."""
    build = GraphBuilder()
    length, total = build.symbol("length", 128), build.symbol("total", 512)
    query = build.input("query", (4, length, 16), F32)
    key, value = (build.input(name, (4, total, 16), F32) for name in "kv")
    real = build.input("real", (total,), DType.BOOL)

    def bias(at):
        own, other = index_value(at[0] + total - length), index_value(at[1])
        is_seen = (other <= own) & real[at[1]]
        return select(is_seen & (own - window < other) if window else is_seen, const(0, F32), fill)

    mask, shape = build.map((length, total), bias), (4, length, total)
    (dots,) = build.reduce(
        shape, (16,), SUM, lambda i, r: [query[(*i[:2], *r)] * key[(i[0], i[2], *r)]]
    )
    scores = build.map(shape, lambda i: dots[i] + mask[i[1:]])
    if has_sinks:
        shape = 4, length, total + 1
        joined = build.map(shape, lambda i: when([total - 1 - i[2]], scores[i], key[i[0], 0, 0]))
        (peak,) = build.reduce(shape[:2], shape[2:], MAX, lambda i, r: [joined[(*i, *r)]])
        scores = build.map(shape, lambda i: joined[i] - peak[i[:2]])
    weights = softmax(build, scores, -1, F32)
    (mixed,) = build.reduce(
        query.shape, (total,), SUM, lambda i, r: [weights[(*i[:2], *r)] * value[i[0], r[0], i[2]]]
    )
    last = build.map((4, 16), lambda i: mixed[i[0], length - 1, i[1]])
    return replace(build.finish([build.pin(last if is_last else mixed)]), is_step=True)


@pytest.mark.parametrize(
    ("fill", "window", "is_last", "has_sinks"),
    [
        (-np.inf, 0, False, False),
        (LOWEST, 9, False, True),
        (LOWEST, 9, True, False),
        (LOWEST, 0, True, True),
    ],
)
def test_a_step_skips_the_keys_that_positions_hide(fill, window, is_last, has_sinks):
    graph = step_graph(fill, window, is_last, has_sinks)
    run, clusters = compiled(graph)
    stored = (hint(tensor.size) for cluster in clusters for tensor in cluster.outputs)
    assert max(stored) < 128 * 512  # No mask and no scores.
    assert any(has_key_chunks(node) for cluster in clusters for node in cluster.nodes) == is_last
    for length, total in [(2, 2), (70, 70), (33, 300)]:
        inputs = normal((4, length, 16), (4, total, 16), (4, total, 16))
        inputs.append(np.arange(total) % 5 != 1)
        inputs[-1][-length:] = True
        (wanted,) = interpret(graph, inputs, (length, total))
        np.testing.assert_allclose(run(inputs, (length, total))[0], wanted, atol=1e-5)
    if not is_last:
        inputs[1][:, -1] = np.nan
        got = run(inputs, (length, total))[0]
        assert np.isfinite(got[:, :-1]).all() and np.isnan(got[:, -1]).all()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_heads_that_share_a_narrow_cache_skip_hidden_keys(precision):
    build = GraphBuilder()
    length, total = build.symbol("length", 128), build.symbol("total", 512)
    query = build.input("query", (1, 6, length, 32), F32)
    stored = [build.input(name, (1, 2, total, 32), DType.BFLOAT16) for name in "kv"]
    key, value = (build.map(t.shape, lambda i, t=t: t[i].to(F32)) for t in stored)

    def bias(at):
        is_seen = index_value(at[1]) <= index_value(at[0] + total - length)
        return select(is_seen, const(0, F32), -np.inf)

    result = Attention(build, query, key, value, build.map((length, total), bias)).forward()[0]
    run, _ = compiled(replace(build.finish([build.pin(result)]), is_step=True), precision=precision)
    for sizes in [(2, 2), (45, 46), (33, 1101)]:
        q, k, v = normal((1, 6, sizes[0], 32), *[(1, 2, sizes[1], 32)] * 2)
        bits = [(each.view(np.uint32) >> 16).astype(np.uint16) for each in (k, v)]
        k, v = ((each.astype(np.uint32) << 16).view(np.float32).repeat(3, 1) for each in bits)
        weights = np.exp(q @ k.swapaxes(2, 3) / 32**0.5) * np.tri(*sizes, sizes[1] - sizes[0])
        wanted = weights @ v / weights.sum(3, keepdims=True)
        tolerance = 1e-5 if precision == "float32" else 2e-2
        np.testing.assert_allclose(run([q, *bits], sizes)[0], wanted, atol=tolerance)
    bits[1][0, 0, -1] = 0x7FC0  # A product with this NaN would reach the first query.
    assert np.isfinite(run([q, *bits], sizes)[0][0, :, 0]).all()


def test_a_bfloat16_model_reads_its_cache_as_it_is_stored():
    build = GraphBuilder()
    total, half = build.symbol("total", 512), DType.BFLOAT16
    shapes = {"query": (1, 6, 1, 32), "key": (1, 2, total, 32), "value": (1, 2, total, 32)}
    given = [build.input(name, shape, half) for name, shape in shapes.items()]
    wide = [build.map(t.shape, lambda i, t=t: t[i].to(F32)) for t in given]
    narrow = [build.map(t.shape, lambda i, t=t: t[i].to(half)) for t in wide]
    result = Attention(build, *narrow).forward()[0]
    graph = replace(build.finish([build.pin(result)]), is_step=True)
    clusters = clusters_in(pipeline.fuse(graph, Options(), host_target(2)).steps)
    (reader,) = (cluster for cluster in clusters if set(given[1:]) & set(cluster.inputs))
    assert all(map(has_key_chunks, reader.nodes))


def test_only_the_rows_that_are_read_are_computed():
    build = GraphBuilder()
    batch, length = build.symbol("batch", 3), build.symbol("length", 40)
    x, w = build.input("x", (batch * length, 8), F32), build.input("w", (8, 8), F32)
    doubled = build.map(x.shape, lambda i: x[i] * 2)
    (y,) = build.reduce(x.shape, (8,), SUM, lambda i, r: [doubled[i[0], r[0]] * w[r[0], i[1]]])
    last = build.map((batch, 8), lambda i: y[i[0] * length + length - 1, i[1]] + 1)
    graph = build.finish([build.pin(last)])
    narrowed = with_only_read_parts(canonicalize(graph))
    assert {node.result.shape for node in narrowed.nodes} == {(batch, 8)}
    for sizes in [(3, 40), (5, 1)]:
        inputs = normal((sizes[0] * sizes[1], 8), (8, 8))
        wanted = interpret(graph, inputs, sizes)[0]
        np.testing.assert_allclose(interpret(narrowed, inputs, sizes)[0], wanted, atol=1e-5)


def test_an_unread_row_still_raises_its_error():
    build = GraphBuilder()
    table, rows = build.input("table", (5,), F32), build.input("rows", (40,), DType.INT64)
    picked = build.map((40,), lambda i: gather(table, [lookup(rows[i], 5)]))
    run, _ = compiled(build.finish([build.pin(build.map((1,), lambda _: picked[39] + 1))]))
    with pytest.raises(IndexOutOfRangeError):
        run([np.zeros(5, np.float32), np.arange(40)[::-1].copy()])


@pytest.mark.parametrize("is_step", [False, True])
def test_keys_and_masks_are_read_before_a_later_write_to_them(is_step):
    build = GraphBuilder()
    length, total = build.symbol("length", 128) if is_step else 2, 600
    query, real = build.input("query", (length, 16), F32), build.input("real", (total,), DType.BOOL)
    key, shape = build.input("key", (total, 16), F32), (length, total)
    (dots,) = build.reduce(shape, (16,), SUM, lambda i, r: [query[i[0], r[0]] * key[i[1], r[0]]])

    def bias(at):
        is_seen = index_value(at[1]) <= index_value(at[0] + total - length)
        return select(is_seen & real[at[1]], const(0, F32), -np.inf)

    mask = build.map(shape, bias)
    new_key = build.write(key, (16,), lambda r: ((3, *r), const(5, F32)))
    new_real = build.write(real, (9,), lambda r: (r, const(False, DType.BOOL)))
    later = build.map((total,), lambda i: new_key[i[0], 0] * new_real[i].to(F32))
    scores = build.map(shape, lambda i: dots[i] + mask[i] + later[i[1]])
    (peak,) = build.reduce(shape[:1], shape[1:], MAX, lambda i, r: [scores[(*i, *r)]])
    terms = build.map(shape, lambda i: call("exp", scores[i] - peak[i[0]]))
    (mixed,) = build.reduce(
        query.shape, (total,), SUM, lambda i, r: [terms[i[0], r[0]] * new_key[r[0], i[1]]]
    )
    build.update(key, new_key)
    build.update(real, new_real)
    graph = replace(build.finish([build.pin(mixed)]), is_step=is_step)
    run, _ = compiled(graph)
    sizes = (2,) * is_step
    q, k = normal((2, 16), (total, 16))
    wanted = interpret(graph, [q, np.ones(total, bool), k.copy()], sizes)[0]
    np.testing.assert_allclose(run([q, np.ones(total, bool), k], sizes)[0], wanted, atol=1e-4)
