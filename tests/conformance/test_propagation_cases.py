from named_operators import OPERATORS

from axloom import Mesh
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.sharding.axis_groups import AnnotatedCut, axis_graph, propagate
from axloom.sharding.cuts import Cut
from axloom.sharding.spmd_rules import label

CASE_FILE = "propagation.jsonl"


def answer_to(case):
    build, sources = GraphBuilder(), {}
    mesh = Mesh(**{f"m{dim}": size for dim, size in enumerate(case["mesh"])})
    tensors = {x["name"]: build.input(x["name"], x["shape"], DType.FLOAT32) for x in case["inputs"]}
    for op in case["ops"]:
        operands = [tensors[name] for name in op["in"]]
        if op["op"] == "annotate":
            cuts = {int(p[1:]): dim for dim, p in enumerate(op["attrs"]["placement"]) if p != "R"}
            names = [f"m{cuts[k]}" if k in cuts else None for k in range(len(operands[0].shape))]
            results = [build.annotate(*operands, names)]
            for axis, dim in cuts.items():
                sources[results[0], axis] = AnnotatedCut(dim, Cut(mesh.shape[dim], 1), op["out"][0])
        else:
            results = OPERATORS[op["op"]](build, *operands, **op["attrs"])
        assert [list(result.shape) for result in results] == op["shapes"]
        tensors.update(zip(op["out"], results, strict=True))
    proposed, conflicts = propagate(axis_graph(map(label, build.finish([]).nodes)), sources, mesh)
    if conflicts:
        return conflicts[0].kind
    cut = {(t, source.mesh_dim): f"S{axis}" for (t, axis), source in proposed.items()}
    dims = range(len(mesh.shape))
    return {name: [cut.get((t, dim), "R") for dim in dims] for name, t in tensors.items()}


def test_propagation(case):
    scored = case.get("repaired", case)
    assert answer_to(case) == scored["error" if scored["expected"] == "error" else "expected"]
