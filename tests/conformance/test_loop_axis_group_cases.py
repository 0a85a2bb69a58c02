import functools
import operator

from axloom.ir.builder import GraphBuilder
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import const
from axloom.sharding.axis_groups import axis_graph
from axloom.sharding.spmd_rules import DisjointSets, label

CASE_FILE = "loop_axis_groups.jsonl"


def groups_of(case):
    """Each block is a scatter, which may write anywhere, into what its buffer held before."""
    build = GraphBuilder()

    def start(name, shape, role):
        if role == "input":
            return build.input(name, shape, DType.FLOAT32)
        return build.map(shape, lambda _: const(0, DType.FLOAT32))

    def update(block, point):
        def position(access):
            return tuple(
                eval(index, {}, dict(zip(block["iters"], point))) for index in access["index"]
            )

        reads = [read for read in block["reads"] if read != block["write"]]
        factors = [tensors[read["buffer"]][position(read)] for read in reads]
        return position(block["write"]), functools.reduce(operator.mul, factors)

    tensors = {buffer["name"]: start(**buffer) for buffer in case["buffers"]}
    for block in case["blocks"]:
        name, loops = block["write"]["buffer"], list(block["iters"].values())
        combiner = SUM if block["write"] in block["reads"] else None
        tensors[name] = build.scatter(
            tensors[name], loops, functools.partial(update, block), combiner
        )

    sets, groups = DisjointSets(), {}
    for axis, edges in axis_graph(map(label, build.finish([]).nodes)).items():
        for other, _ in edges:
            sets.join(axis, other)
    for buffer in case["buffers"]:
        for axis in range(len(buffer["shape"])) if buffer["role"] != "temporary" else ():
            member = [buffer["name"], axis]
            groups.setdefault(sets.number((tensors[buffer["name"]], axis)), []).append(member)
    return sorted(sorted(group) for group in groups.values() if len(group) > 1)


def test_groups(case):
    groups = groups_of(case)
    if case.get("unsound"):  # The group that needs communication is refused, and no other.
        assert len(groups) == len(case["groups"]) - 1
        assert all(group in case["groups"] for group in groups)
    else:
        assert groups == sorted(case["groups"])
