"""Inlining gives nvFuser's positions, and the scheduled kernel gives the unscheduled values."""

import numpy as np
import pytest
from schedule_harness import Lowered, schedule_of, unscheduled_results

from axloom.errors import ScheduleError
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Map, Reduce
from axloom.ir.index import Var, dense_strides
from axloom.ir.kernel import Cluster

CASE_FILE = "inlining.jsonl"
MEASURES = {
    "compute_at": lambda tensor: tensor.position,
    "max_producer": lambda tensor: tensor.max_producer_position,
    "rank": lambda tensor: len(tensor.loops),
}


def test_positions_and_values(case):
    cluster = cluster_of(case)
    schedule = schedule_of(cluster)
    for op in (op for op in case["ops"] if op["op"] == "reduce"):
        loops = schedule[op["out"]].loops
        schedule[op["out"]].reorder(*sorted(loops, key=lambda name: int(name[1:])))
    *earlier, last = case["steps"]
    for step in earlier:
        take(schedule, step)
    if case["expect"] == "error":
        before = state_of(schedule)
        with pytest.raises(ScheduleError):
            take(schedule, last)
        assert state_of(schedule) == before
        return
    take(schedule, last)
    found = {
        measure: {name: MEASURES[measure](schedule[name]) for name in expected}
        for measure, expected in case["expect"].items()
    }
    assert found == case["expect"]
    random = np.random.default_rng(0)
    arrays = {t: random.integers(-99, 99, t.shape, dtype=np.int32) for t in cluster.inputs}
    results = Lowered(schedule.compile()).run(arrays)
    for actual, expected in zip(results, unscheduled_results(cluster, arrays), strict=True):
        np.testing.assert_array_equal(actual, expected)


def state_of(schedule):
    tensors = [schedule[name] for name in schedule.tensors]
    return str(schedule), [(t.loops, t.position, t.max_producer_position) for t in tensors]


def take(schedule, step):
    tensor = schedule[step.get("tensor") or step.get("reference") or step["producer"]]
    match step["do"]:
        case "split":
            tensor.split(step["axis"], step["factor"])
        case "merge":
            tensor.merge(step["axis"])
        case "reorder":
            tensor.reorder(*step["order"])
        case "mark":
            getattr(tensor, step["kind"])(step["axis"])
        case "replay":
            tensor.replay()
        case "inline":
            tensor.inline(step["position"], mode=step["mode"])
        case "compute_at":
            tensor.compute_at(step["consumer"], step["position"], mode=step["mode"])
        case other:
            pytest.fail(f"unknown step {other!r}")


def cluster_of(case):
    """In wrapping integer arithmetic, so that no order of the loops changes a bit."""

    def tensor(name, shape):
        is_argument = name in case["inputs"] or name in case["outputs"]
        return Tensor(
            name, tuple(shape), DType.INT32, dense_strides(shape) if is_argument else None
        )

    tensors = {name: tensor(name, shape) for name, shape in case["inputs"].items()}
    nodes = []
    for op in case["ops"]:
        loops, reads = loops_and_reads(op, [tensors[name] for name in op["in"]])
        over = tuple(loops[axis] for axis in op["axes"]) if op["op"] == "reduce" else ()
        axes = tuple(loop for loop in loops if loop not in over)
        results = tuple(tensor(name, [axis.extent for axis in axes]) for name in op["out"])
        value = sum((read * (3 + 2 * n) for n, read in enumerate(reads[1:])), reads[0] * 7)
        bodies = tuple(value + number for number in range(len(results)))
        node = (
            Reduce(results, axes, bodies, (), over, SUM) if over else Map(results, axes, bodies, ())
        )
        nodes.append(node)
        tensors.update((result.name, result) for result in results)
    return Cluster(tuple(nodes), tuple(tensors[name] for name in case["outputs"]), (), steps=())


def loops_and_reads(op, operands):
    first = operands[0]
    if op["op"] == "broadcast":
        rank = len(first.shape) + len(op["axes"])
        new = {axis % rank for axis in op["axes"]}
        kept = iter(first.shape)
        loops = variables([1 if axis in new else next(kept) for axis in range(rank)])
        return loops, [first[tuple(loop for n, loop in enumerate(loops) if n not in new)]]
    if op["op"] == "transpose":
        loops = variables([first.shape[axis] for axis in op["axes"]])
        return loops, [first[tuple(loops[n] for n in np.argsort(op["axes"]))]]
    loops = variables(np.broadcast_shapes(*(operand.shape for operand in operands)))

    def read(tensor):
        own = loops[len(loops) - len(tensor.shape) :]
        return tensor[tuple(v if v.extent == n else 0 for v, n in zip(own, tensor.shape))]

    return loops, list(map(read, operands))


def variables(extents):
    return [Var(f"i{number}", int(extent)) for number, extent in enumerate(extents)]
