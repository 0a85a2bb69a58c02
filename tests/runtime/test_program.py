"""Compiled programs as data, and the cache of whole programs."""

import json
from dataclasses import replace

import numpy as np
import pytest
from test_executable import calls_of, expected_sums, running_sums

import axloom
from axloom import pipeline
from axloom.errors import IndexOutOfRangeError
from axloom.frontend.numpy.guards import History
from axloom.ir import codec
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.graph import Origin
from axloom.options import Options
from axloom.runtime.cache import cache_entries
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.runtime.program import KernelLaunch


def program_of(graph):
    job = Options(), host_target(2)
    return pipeline.generate(graph, pipeline.fuse(graph, *job), *job)


def traced(function, *args):
    return axloom.jit(function).trace(args, {}, History()).graph


@pytest.fixture
def fusions(monkeypatch, tmp_path):
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))
    return calls_of(monkeypatch, pipeline, "fuse")


def test_a_program_with_state_runs_after_a_trip_through_json():
    x, w = np.arange(64.0).reshape(8, 8), np.arange(8 * 64.0).reshape(8, 64)
    graph = traced(lambda x, w: x @ (w + 1), x, w)
    program = program_of(replace(graph, weights=frozenset(graph.inputs[1:])))
    copy = codec.decode(json.loads(json.dumps(codec.encode(program))))
    assert copy.prepare and copy.call.state == copy.prepare.outputs and str(copy) == str(program)
    np.testing.assert_array_equal(pipeline.load(copy, NumpyHost())([x, w])[0], x @ (w + 1))


def test_a_stored_program_keeps_its_undo_and_its_source_lines():
    def update(x, at):
        x[0] = 7
        return x.cumsum()[at]

    x = np.zeros(4)
    copy = codec.loads(codec.dumps(program_of(traced(update, x, np.array([1])))))
    with pytest.raises(IndexOutOfRangeError, match=r"test_program.py:\d+ +return x.cumsum"):
        pipeline.load(copy, NumpyHost())([x, np.array([9])])
    assert not x.any()


def test_launches_depend_on_writers_and_on_the_readers_of_what_they_overwrite():
    def update(x, y):
        sums = x.cumsum(0).cumsum(1)
        x[1:3] = 0
        return sums, y.cumsum(0), x.cumsum(1)

    steps = program_of(traced(update, np.ones((400, 400)), np.ones((400, 400)))).call.steps
    assert all(isinstance(step, KernelLaunch) for step in steps)

    def ancestors(position):
        return {a for earlier in steps[position].after for a in (earlier, *ancestors(earlier))}

    written = [{t for nest in step.nests for t in nest.outputs} for step in steps]
    for later, step in enumerate(steps):
        conflicts = {
            earlier
            for earlier in range(later)
            if written[earlier] & set(step.buffers) or written[later] & set(steps[earlier].buffers)
        }
        assert set(step.after) <= conflicts <= ancestors(later)
    assert any(step.after for step in steps)


def scaled(scale=2.0, call=np.negative, rows=4, line=1, dtype=DType.FLOAT64):
    build = GraphBuilder()
    build.origin = Origin("mul", "model.py", line)
    x = build.input("x", [build.symbol("rows", rows)], dtype)
    product = build.pin(build.map(x.shape, lambda i: x[i] * scale))
    layout = x.shape, dtype, (1,)
    return build.finish(build.external([product], [layout], lambda v, _: [call(v[0])], "a test"))


def test_a_hit_runs_no_pass_and_calls_its_own_graphs_host_functions(fusions):
    for call in (np.negative, np.square):
        run = pipeline.compile_graph(scaled(call=call), Options(), NumpyHost())
        np.testing.assert_array_equal(run([np.arange(3.0)], (3,))[0], call(np.arange(3.0) * 2))
    assert len(fusions) == 1


def test_the_key_covers_the_graph_the_options_and_the_target(fusions, monkeypatch):
    others = [{"scale": 0.0}, {"scale": -0.0}, {"rows": 5}, {"line": 2}, {"dtype": DType.FLOAT32}]
    for change in ({}, *others):
        pipeline.compile_graph(scaled(**change), Options(), NumpyHost())
    pipeline.compile_graph(scaled(), Options(disable=frozenset(["fusion"])), NumpyHost())
    monkeypatch.setattr(pipeline, "host_target", lambda cores: host_target(cores + 1))
    pipeline.compile_graph(scaled(), Options(), NumpyHost())
    assert len(fusions) == len(others) + 3


def test_a_damaged_program_is_compiled_again(fusions):
    pipeline.compile_graph(scaled(), Options(), NumpyHost())
    for entry in cache_entries():
        entry.write_bytes(entry.read_bytes().replace(b"KernelLaunch", b"CompiledNest"))
    run = pipeline.compile_graph(scaled(), Options(), NumpyHost())
    assert run([np.ones(2)], (2,))[0].tolist() == [-2, -2] and len(fusions) == 2


def test_replanning_changes_no_symbol_and_is_cached_too(fusions):
    x = np.ones((1 << 18, 16), np.float32)
    for _ in range(2):
        graph = running_sums(2, external_after=0)
        run = pipeline.compile_graph(graph, Options(), NumpyHost())
        np.testing.assert_allclose(run([x], x.shape[:1])[0], -expected_sums(x, 2), rtol=1e-6)
        assert graph.symbols[0].hint == 256 and len(run.runners) == 2
    assert len(fusions) == 2


def test_a_host_call_keeps_its_own_symbols_in_a_later_plan(fusions, monkeypatch):
    monkeypatch.setattr("axloom.targets.cpu.passes.outline", lambda steps: "")
    build = GraphBuilder()
    x = build.input("x", [rows := build.symbol("rows", 4)], DType.FLOAT64)
    doubled, layout = build.pin(build.map(x.shape, lambda i: x[i] * 2)), (x.shape, x.dtype, (1,))
    results = build.external([doubled], [layout], lambda v, sizes: [v[0] + sizes[rows]], "a test")
    run = pipeline.compile_graph(build.finish(results), Options(), NumpyHost())
    assert (run([np.ones(1 << 21)], (1 << 21,))[0] == 2 + (1 << 21)).all()
    assert len(set(run.runners.values())) == 2


def test_a_restored_program_is_compiled_again_only_for_another_target(fusions, monkeypatch):
    data, x = pipeline.stored(running_sums(2), Options(), NumpyHost()), np.ones((3, 16), np.float32)
    for cores, expected in [(0, 1), (1, 2)]:
        monkeypatch.setattr(pipeline, "host_target", lambda n, more=cores: host_target(n + more))
        (result,) = pipeline.restored(data, NumpyHost())([x], (3,))
        np.testing.assert_allclose(result, expected_sums(x, 2), rtol=1e-6)
        assert len(fusions) == expected
    monkeypatch.setattr("axloom.runtime.cache._compiler_digest", lambda: "another version")
    with pytest.raises(codec.Unstorable, match="another version"):
        pipeline.restored(data, NumpyHost())
