"""One layer is compiled for all that are like it, and gives what each would have."""

import random

import numpy as np
import pytest
from edited_files import handwritten

import axloom
from axloom import costs
from axloom.compiler.fusion.patterns import PatternGraph
from axloom.errors import ArgumentError, ModelFileError
from axloom.ir.interpret import interpret
from axloom.shipping.interface import Form
from axloom.shipping.limits import Limits
from axloom.shipping.plans import Plans
from axloom.shipping.source import ModelFile

WIDTH = 16
STEPS = [
    lambda a, b, w: np.tanh(a @ w),
    lambda a, b, w: a + np.sin(b),
    lambda a, b, w: a * np.cos(w[0] * 2),
    lambda a, b, w: a - a.mean(1, keepdims=True),
    lambda a, b, w: np.roll(a, 1, 1),
    lambda a, b, w: a[::-1],
    lambda a, b, w: np.tanh(a @ b.T) @ b / 8,
    lambda a, b, w: np.maximum(a, w.sum(0) / 4),
    lambda a, b, w: np.cumsum(a, 1) / WIDTH,
    lambda a, b, w: np.sin(w[np.argsort(np.arange(WIDTH) % 3, stable=True)][1] + a),
]


@pytest.fixture(autouse=True)
def short_layers(monkeypatch):
    monkeypatch.setattr(costs, "FEWEST_REPEATED_OPERATIONS", 2)


def random_model(seed):
    """Stacks of layers that carry two tensors, share some weights, and return some values."""
    rng, floats = random.Random(seed), np.random.default_rng(seed)

    def stack():
        count, kinds = rng.randint(4, 6), rng.choice([1, 1, 2])
        bodies = [
            [(rng.choice(STEPS), rng.randint(1, 2 + k), rng.randint(1, 3 + k)) for k in range(4)]
            for _ in range(kinds)
        ]
        pool = [floats.standard_normal((WIDTH, WIDTH), np.float32) / 4 for _ in range(30)]
        pool = pool[: rng.choice([1, 3, 30, 30])]
        layers = [(bodies[k % kinds], rng.choices(pool, k=4)) for k in range(count * kinds)]
        return layers, rng.randint(1, 4), rng.choice([(), (), (1,), range(99)])

    stacks = [stack() for _ in range(rng.randint(1, 2))]

    def model(x):
        state, results = (np.exp(-x * x), x + 1), []
        for layers, other, returned in stacks:
            shared = np.cos(state[0])
            for number, (body, weights) in enumerate(layers):
                values = [shared, *state]
                for (step, first, second), weight in zip(body, weights):
                    values.append(step(values[-first], values[-second], weight))
                state = values[-other - 1], np.tanh(values[-1] + values[-2])
                results += [values[-2]] if number in returned else []
        return [state[0] + state[1], state[1], *results]

    return model


def run_rolled(path, x):
    source = ModelFile(path)
    variant = source.interface.variant_for(sizes := {"n": len(x)})
    form = variant.form._replace(is_rolled=True)
    runner = Plans(source, variant, form).runner_within(Limits(), 1, values := form.values(sizes))
    return runner([x], values), source.decoded(variant.graph, sizes, form).rolled.repeats


def check(seed, path):
    model, x = random_model(seed), np.cos(np.arange(5 * WIDTH, dtype=np.float32)).reshape(5, -1)
    axloom.export(model, x, path=path, dynamic={"x": ("n", None)})
    got, repeats = run_rolled(path, x)
    for mine, wanted in zip(got, model(x.astype(np.float64)), strict=True):
        np.testing.assert_allclose(mine, wanted, atol=2e-4)
    assert len({each.ctypes.data for each in got}) == len(got)
    return repeats


@pytest.mark.slow_when(seed=[1, 3, 5])
@pytest.mark.parametrize("seed", [0, 1, 3, 5])
def test_random_stacks(tmp_path, seed):
    assert check(seed, tmp_path / "m.axloom")


def chain(weights):
    """x = tanh(x * w[0]) + sum(first), for each weight. The sum would fuse with the first layer."""
    first = {
        "op": "map",
        "shape": ["n"],
        "steps": [["read", "x", ["#0"]], ["exp", 0]],
        "values": [1],
    }
    operations = [first, {**first, "steps": [["read", 0, ["#0"]], ["sin", 0]]}]
    for name in weights:
        product = [["read", len(operations) - 1, ["#0"]], ["read", name, [1]], ["mul", 0, 1]]
        total = [["read", len(operations), ["#0"]], ["read", 0, ["#0"]], ["add", 0, 1]]
        operations += ({**first, "steps": steps, "values": [2]} for steps in (product, total))
    return operations


WEIGHTS = {f"w{k}": np.float32([0, k + 2]) for k in range(5)}
X = np.float32([0.5, -1, 2])


def chained(x):
    value = np.sin(np.exp(x))
    for weight in WEIGHTS.values():
        value = value * weight[1] + np.exp(x)
    return value


def test_layers_that_fusion_has_entangled_are_compiled_one_by_one(tmp_path, monkeypatch):
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))
    link = PatternGraph._link_all
    monkeypatch.setattr(PatternGraph, "_link_all", lambda self: (link(self), self.section.clear()))
    (got,), repeats = run_rolled(handwritten(tmp_path / "m", chain(WEIGHTS), **WEIGHTS), X)
    assert repeats
    np.testing.assert_allclose(got, chained(X), rtol=1e-5)


def check_rewired(seed, path):
    """Some reads go elsewhere: in one layer, or alike in many. Gives whether any was rolled."""
    rng, names = random.Random(seed), [*WEIGHTS, *WEIGHTS]
    operations = chain(names)
    for _ in range(rng.randint(1, 2)):
        first, step = rng.randrange(3, len(operations), 2), rng.choice([2, 2, 4, 99])
        back, fixed = rng.randint(1, min(first, 6)), rng.choice([None, None, rng.randrange(first)])
        for k in range(first, rng.choice([len(operations), first + 10]), step):
            if k < len(operations):
                operations[k]["steps"][1][1] = k - back if fixed is None else fixed
    source = ModelFile(handwritten(path, operations, [rng.choice([21, 21, 20, 9])], **WEIGHTS))
    whole = source.decoded(0, {"n": 3}, Form())
    wanted = interpret(whole.graph, [X, *(WEIGHTS[name] for name in whole.input_names[1:])])
    got, repeats = run_rolled(path, X)
    np.testing.assert_allclose(got, wanted, rtol=1e-4)
    return bool(repeats)


def test_rewired_layers(tmp_path):
    assert sum(check_rewired(seed, tmp_path / "m") for seed in range(12)) > 6


def test_a_later_layer_with_a_smaller_weight_is_refused(tmp_path):
    path = handwritten(tmp_path / "m", chain(WEIGHTS), **WEIGHTS | {"w4": np.float32([1])})
    with pytest.raises(ModelFileError, match="operation 10: an index reaches 1, on an axis of 1"):
        axloom.load(path)


def test_a_proof_that_only_a_later_layer_allows_is_checked_at_each_call(tmp_path):
    """Where both lookups read one weight they cancel, so that layer's proof is its own."""
    weights = {f"k{k}": np.int64([0, k]) for k in range(6)}
    operations = chain([])
    for pair in ("01", "23", "45", "55", "55"):
        at = ["add", "#0", ["lookup", 0, 9], ["mul", -1, ["lookup", 1, 9]]]
        steps = [*(["read", f"k{k}", [0]] for k in pair), ["read", "w", [at]]]
        total = [["read", len(operations) - k, ["#0"]] for k in (0, 1)]
        operations.append({**operations[0], "steps": steps, "values": [2]})
        operations.append({**operations[0], "steps": [*total, ["add", 0, 1]], "values": [2]})
    path = handwritten(tmp_path / "m", operations, w=np.ones(6, np.float32), **weights)
    model = axloom.load(path)
    np.testing.assert_allclose(model(X), np.sin(np.exp(X)) + 5, rtol=1e-5)
    with pytest.raises((ArgumentError, IndexError)):
        model(np.ones(7, np.float32))


def test_the_work_of_every_layer_counts(tmp_path):
    source = ModelFile(handwritten(tmp_path / "m", chain(WEIGHTS), **WEIGHTS))
    whole, rolled = (
        source.decoded(0, {"n": 4}, Form(("n",), None, each)) for each in (False, True)
    )
    assert len(rolled.graph.nodes) < len(whole.graph.nodes)
    assert 1 <= rolled.conditions.work_at((99,)) / whole.conditions.work_at((99,)) < 1.2
