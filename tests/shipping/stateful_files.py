"""A small file with state and two entry points, written from the manual's description."""

import numpy as np
from edited_files import listing, seal

from axloom.ir.interpret import interpret
from axloom.language.steps import Stepper
from axloom.shipping.interface import Form, shape_at
from axloom.shipping.limits import Limits

VOCABULARY, WIDTH, LAYERS, CONTEXT = 10, 4, 4, 400
TABLE = np.sin(np.arange(VOCABULARY * WIDTH, dtype=np.float32)).reshape(VOCABULARY, WIDTH)
SOURCE = np.array([[3, 1, 4], [1, 5, 9]])
TOKENS = np.array([[2, 7, 1, 8, 2, 8, 1], [6, 0, 3, 3, 9, 4, 5]])
PARTS = slice(0, 3), slice(3, 4), slice(4, 5), slice(5, 6), slice(6, 7)

_PAST = ["add", "total", ["mul", -1, "length"]]
_ROWS, _ALL = ["batch", "length", WIDTH], ["#0", "#1", "#2"]


def _operation(shape, *steps, **more):
    kind = "scatter" if "at" in more else "reduce" if more else "map"
    more = {"values": [len(steps) - 1], **({"combine": "sum"} if kind == "reduce" else {}), **more}
    return {"op": kind, "shape": shape, "steps": list(steps), **more}


def _layer(keys, x):
    """Adds tensor `x` to `keys`, and then the keys so far to `x`."""
    written = ["#3", ["add", _PAST, "#4"], "#5"]
    return [
        _operation(
            ["batch", "total", WIDTH],
            *(["read", keys, _ALL], ["read", x, ["#3", "#4", "#5"]], ["tanh", 1]),
            **{"over": _ROWS, "at": written, "update": 2, "values": [0]},
        ),
        _operation(
            _ROWS,
            *(["read", x + 1, ["#0", "#3", "#2"]], ["read", "mask", ["#0", "#3"]]),
            *(["const", "float32", 0], ["select", 1, 0, 2]),
            ["when", [["add", _PAST, "#1", ["mul", -1, "#3"]]], 3, 2],
            over=["total"],
        ),
        _operation(_ROWS, ["read", x, _ALL], ["read", x + 2, _ALL], ["sub", 0, 1]),
    ]


def _step():
    row = ["read", "table", [["lookup", 0, VOCABULARY], "#2"]]
    operations = [
        _operation(
            _ROWS,
            *(["read", "tokens", _ALL[:2]], row, ["read", "positions", _ALL[:2]]),
            *(["cast", "float32", 2], ["add", 1, 3], ["read", "memory", ["#0", "#2"]]),
            ["mul", 4, 5],
        )
    ]
    for layer in range(LAYERS):
        operations += _layer(f"keys{layer}", 3 * layer)
    x, ends = 3 * LAYERS, ["#0", ["add", "length", -1], "#1"]
    operations += [
        _operation(["batch", WIDTH], ["read", 0, ["#0", "#2", "#1"]], over=["length"]),
        _operation(
            ["batch", WIDTH], ["read", "sums", _ALL[:2]], ["read", x + 1, _ALL[:2]], ["add", 0, 1]
        ),
        _operation(
            ["batch", "length", VOCABULARY],
            *(["read", x, ["#0", "#1", "#3"]], ["read", x + 2, ["#0", "#3"]], ["add", 0, 1]),
            *(["read", "table", ["#2", "#3"]], ["mul", 2, 3]),
            over=[WIDTH],
        ),
        _operation(["batch", VOCABULARY], ["read", x + 3, ends]),
    ]
    return {"operations": operations, "outputs": [x + 3, x + 4, *range(1, x, 3), x + 2]}


def _entry(inputs, *variants):
    named = [{"name": n, "dtype": dtype, "shape": shape} for n, (dtype, *shape) in inputs.items()]
    parameters = [
        {"name": name, "positional": False, "value": {"array": number}}
        for number, name in enumerate(inputs)
    ]
    return {"parameters": parameters, "inputs": named, "variants": list(variants)}


def _variant(results, conditions=(), **sizes):
    sizes = {"batch": {"min": 1, "example": 2}, **sizes}
    tree = {"list": [{"array": number} for number in range(results)]}
    return {"sizes": sizes, "conditions": list(conditions), "results": tree}


def stateful_parts():
    state = {f"keys{layer}": ("float32", "batch", "total", WIDTH) for layer in range(LAYERS)}
    state["sums"] = row = "float32", "batch", WIDTH
    ids, total = ("int64", "batch", "length"), {"min": 1, "max": CONTEXT, "example": 7}
    inputs = {"tokens": ids, "mask": ("bool", "batch", "total"), "positions": ids}
    interface = _entry(
        {**inputs, **state, "memory": row},
        _variant(2, length={"min": 1, "max": 1, "example": 1}, total=total),
        _variant(2, [[">=", _PAST]], length={"min": 2, "example": 3}, total=total),
    )
    source = {"input_ids": ("int64", "batch", "source")}
    encoder = _entry(source, _variant(1, source={"min": 1, "example": 3}))
    picked = ["read", "table", [["lookup", 0, VOCABULARY], "#1"]]
    summed = _operation(row[1:], ["read", "input_ids", ["#0", "#2"]], picked, over=["source"])
    return {
        "interface": {
            **interface,
            **{"state": list(state), "grows": "total", "entries": {"encode": encoder}},
        },
        "weights": listing({"table": TABLE}),
        **{"graph.0": _step(), "graph.1": _step()},
        "graph.2": {"operations": [summed], "outputs": [0]},
        "document.generation": {"decoder_start_token_id": 0},
        "document.vocabulary": VOCABULARY,
    }


def stateful_file(path, parts=None):
    return seal(path, parts or stateful_parts(), {"table": TABLE}, "2")


def logits_by_parts(stepper, rows=2):
    sequences = stepper.start(rows, {"input_ids": SOURCE[:rows]})
    return [sequences.extend(TOKENS[:rows, part]) for part in PARTS]


class TooLarge(Exception):
    pass


class Interpreted(Stepper):
    def __init__(self, source, vocabulary=VOCABULARY):
        super().__init__(source.interface, vocabulary, Limits())
        self._source = source

    def run(self, entry, variant, sizes, arrays, result):
        decoded = self._source.decoded(variant.graph, sizes, Form())
        if any(node.iterations > 1 << 20 for node in decoded.graph.nodes):
            raise TooLarge
        shapes = (shape_at(each.shape, sizes) for each in entry.inputs)
        views = [array[tuple(map(slice, shape)) or ...] for array, shape in zip(arrays, shapes)]
        names = decoded.input_names[len(arrays) :]
        weights = [self._source.contents.weights[name].array for name in names]
        results = interpret(decoded.graph, [*views, *weights])
        return list(results) if result is None else [results[result]]
