import pytest
from named_operators import OPERATORS

from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.sharding import spmd_rules
from axloom.sharding.spmd_rules import label

CASE_FILE = "spmd_rules.jsonl"


def as_mapping(dims):
    return tuple(None if dim == -1 else dim for dim in dims)


def answer_to(case):
    build = GraphBuilder()
    dtypes = [DType.INT64 if case["op"] == "embedding" else DType.FLOAT32]
    inputs = [
        build.input(f"x{k}", shape, DType.FLOAT32 if k else dtypes[0])
        for k, shape in enumerate(case["shapes"]["inputs"])
    ]
    outputs = OPERATORS[case["op"]](build, *inputs, **case["attrs"])
    assert [list(output.shape) for output in outputs] == case["shapes"]["outputs"]
    (operator,) = build.finish([]).nodes
    rule = label(operator)
    try:
        if case["direction"] == "forward":
            given = dict(zip(inputs, map(as_mapping, case["given"]["inputs"])))
            answer = spmd_rules.forward(rule, [given[x] for x in operator.inputs], case["mesh"])
        else:
            answer = spmd_rules.reverse(
                rule, list(map(as_mapping, case["given"]["outputs"])), case["mesh"]
            )
    except spmd_rules.RuleConflict as conflict:
        return conflict.kind

    def mappings(tensors):
        labels = {**rule.inputs, **rule.outputs}
        return [[answer.get(label, -1) for label in labels[t]] for t in tensors]

    # A result is partial over the mesh dims of the reduced or looked-up labels that it lacks.
    folded = rule.looked_up | {
        label
        for node, loops in rule.loops.items()
        for label, loop in loops.items()
        if loop in node.inner_axes
    }
    partial = [
        sorted(dim for label, dim in answer.items() if label in folded - {*rule.outputs[output]})
        for output in outputs
    ]
    return {"inputs": mappings(inputs), "outputs": mappings(outputs), "partial": partial}


def test_rule(case):
    expected = case["error"] if case["expected"] == "error" else case["expected"]
    answer = answer_to(case)
    if case.get("unsound"):
        assert answer != expected
    elif case.get("beyond_spec") and answer != expected:
        pytest.skip("Paddle goes beyond the rule here, and matching it is optional")
    else:
        assert answer == expected
