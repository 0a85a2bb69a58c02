"""Files with state and further entry points, and what the loader refuses of them."""

import json

import fuzz_loader
import numpy as np
import pytest
from stateful_files import (
    CONTEXT,
    LAYERS,
    PARTS,
    SOURCE,
    TABLE,
    TOKENS,
    Interpreted,
    logits_by_parts,
    stateful_file,
    stateful_parts,
)

import axloom
from axloom import costs
from axloom.cli.main import main
from axloom.errors import ArgumentError, LimitError, ModelFileError
from axloom.language.generation import parts_of
from axloom.shipping.source import ModelFile


def steps_of(path, parts=None, **limits):
    return parts_of(axloom.load(stateful_file(path / "m.axloom", parts), **limits))[0]


def last_logits(tokens):
    x = (TABLE[tokens] + np.arange(tokens.shape[1])[:, None]) * TABLE[SOURCE].sum(1, keepdims=True)
    sums = x.sum(1)
    for _ in range(LAYERS):
        x = x - np.tanh(x).cumsum(1)
    return (x[:, -1] + sums) @ TABLE.T


def test_state_lasts_from_step_to_step(tmp_path):
    wanted = [last_logits(TOKENS[:, : part.stop]) for part in PARTS]
    np.testing.assert_allclose(logits_by_parts(steps_of(tmp_path)), wanted, rtol=1e-4, atol=1e-4)


def test_state_moves_to_larger_arrays_until_the_context_is_full(tmp_path):
    tokens = np.resize(TOKENS, (2, CONTEXT))
    sequences = steps_of(tmp_path).start(2, {"input_ids": SOURCE})
    for token in tokens.T:
        logits = sequences.extend(token[:, None])
    np.testing.assert_allclose(logits, last_logits(tokens), rtol=1e-3)
    with pytest.raises(ArgumentError, match="401 tokens are more than the model's context of 400"):
        sequences.extend(tokens[:, :1])


def test_state_counts_against_the_limit_on_memory(tmp_path):
    with pytest.raises(LimitError, match="its state"):
        logits_by_parts(steps_of(tmp_path, max_bytes=20_000))


def shape_of(parts, number):
    return parts["interface"]["inputs"][number]["shape"]


def with_a_further_size(parts):
    shape_of(parts, 3)[2] = "width"
    for variant in parts["interface"]["variants"]:
        variant["sizes"]["width"] = {"min": 1, "example": 4}


EDITS = {
    "a size that its encoder lacks": with_a_further_size,
    "there is no input 'nothing'": lambda p: p["interface"]["state"].append("nothing"),
    "'sums' is used twice": lambda p: p["interface"]["state"].append("sums"),
    "there is no size 'wider'": lambda p: p["interface"].update(grows="wider"),
    "it has no step": lambda p: p["interface"].update(grows="batch"),
    "total on two axes": lambda p: shape_of(p, 3).append("total"),
    "another shape or dtype": lambda p: p["graph.0"]["outputs"].reverse(),
    "its outputs": lambda p: p["graph.0"]["outputs"].pop(),
    "one graph for each variant": lambda p: p.pop("graph.2"),
    "needs an encoder": lambda p: (p["interface"].pop("entries"), p.pop("graph.2")),
    "its encoder has state": lambda p: p["interface"]["entries"]["encode"].update(grows="source"),
    "encoder does not fit its step": lambda p: p["graph.2"].update(outputs=["input_ids"]),
    "gives no logits": lambda p: p.update({"document.vocabulary": 11}),
    "its vocabulary": lambda p: p.pop("document.vocabulary"),
    "no generation config": lambda p: p.pop("document.generation"),
    "an index reaches": lambda p: p["graph.0"]["operations"][1]["at"][1].append(1),
}


@pytest.mark.parametrize("message", EDITS)
def test_an_edited_file_is_refused(tmp_path, message):
    EDITS[message](parts := stateful_parts())
    with pytest.raises((ModelFileError, ArgumentError), match=message):
        logits_by_parts(steps_of(tmp_path, parts))


def editable_parts():
    """No two places share an object."""
    return json.loads(json.dumps(stateful_parts()))


def assert_as_interpreted(path, parts, feed=logits_by_parts):
    got = feed(steps_of(path, parts))
    np.testing.assert_allclose(got, feed(Interpreted(ModelFile(path / "m.axloom"))), 1e-4, 1e-4)


def test_an_encoder_may_have_a_fixed_batch(tmp_path):
    encoder = (parts := editable_parts())["interface"]["entries"]["encode"]
    encoder["inputs"][0]["shape"][0] = parts["graph.2"]["operations"][0]["shape"][0] = 2
    del encoder["variants"][0]["sizes"]["batch"]
    assert_as_interpreted(tmp_path, parts)


def test_a_context_of_one_token(tmp_path):
    variants = (parts := editable_parts())["interface"]["variants"]
    variants[0]["sizes"]["total"] = {"min": 1, "max": 1, "example": 1}
    del variants[1]
    parts["graph.1"] = parts.pop("graph.2")
    logits = steps_of(tmp_path, parts).start(2, {"input_ids": SOURCE}).extend(TOKENS[:, :1])
    np.testing.assert_allclose(logits, last_logits(TOKENS[:, :1]), 1e-4, 1e-4)


def test_each_token_runs_the_first_variant_that_takes_it(tmp_path):
    token, later = (parts := editable_parts())["interface"]["variants"]
    later.update(sizes=token["sizes"], conditions=[])
    token["conditions"] = [[">=", ["add", "total", -4]]]
    parts["graph.0"]["operations"][1]["steps"][2][0] = "sin"
    assert_as_interpreted(tmp_path, parts)


def test_state_that_was_cropped_grows_by_zeros(tmp_path):
    (parts := editable_parts())["interface"]["state"].remove("sums")
    parts["interface"]["entries"]["encode"]["variants"][0]["results"]["list"].append({"array": 1})
    parts["graph.2"]["outputs"] *= 2
    for graph in (parts["graph.0"], parts["graph.1"]):
        graph["outputs"].pop()
        graph["operations"][1]["combine"] = "sum"
    sequences = steps_of(tmp_path, parts).start(2, {"input_ids": SOURCE})
    sequences.extend(TOKENS[:, :2])
    first = sequences.extend(TOKENS[:, 2:])
    assert sequences.crop(2)
    np.testing.assert_array_equal(sequences.extend(TOKENS[:, 2:]), first)


def also_reading(operation, tensor, at):
    count = len(operation["steps"])
    operation["steps"] += [["read", tensor, at], ["add", count - 1, count]]
    operation["values"] = [count + 1]


@pytest.mark.parametrize(
    ("read", "is_rolled"),
    [
        (lambda k: ("memory", ["#0", "#2"]), True),
        (lambda k: ("sums", ["#0", "#2"]), True),
        (lambda k: (f"keys{k}", ["#0", 0, "#2"]), True),
        (lambda k: ("keys2", ["#0", 0, "#2"]), False),
        (lambda k: (f"keys{(k + 1) % LAYERS}", ["#0", 0, "#2"]), False),
    ],
    ids=["an argument", "one state", "its own old state", "one layer's state", "the next's state"],
)
def test_one_layer_stands_for_all_with_state(tmp_path, monkeypatch, read, is_rolled):
    monkeypatch.setattr(costs, "FEWEST_REPEATED_OPERATIONS", 2)
    parts = editable_parts()
    for layer in range(LAYERS):
        also_reading(parts["graph.0"]["operations"][3 * layer + 3], *read(layer))
    assert_as_interpreted(tmp_path, parts)
    variant = (source := ModelFile(tmp_path / "m.axloom")).interface.variants[0]
    decoded = source.decoded(0, variant.example, variant.form._replace(is_rolled=True))
    assert bool(decoded.rolled.repeats) == is_rolled


def test_mutated_files_are_refused_or_right(tmp_path):
    files = [(stateful_file(tmp_path / "m.axloom"), [1, 2])]
    outcomes = {fuzz_loader.check(seed, files, tmp_path) for seed in range(25)}
    assert {"resealed, ran correctly", "resealed, refused at loading"} <= outcomes


def test_a_step_is_explained_and_timed(tmp_path, capsys):
    path = stateful_file(tmp_path / "m.axloom")
    report = axloom.explain(
        axloom.load(path), SOURCE, kwargs={"decoder_input_ids": TOKENS}, profile=True
    )
    assert report.kernels and all(kernel.seconds > 0 for kernel in report.kernels)
    assert main(["explain", str(path), "--profile", "--size", "length=9"]) == 0
    assert main(["bench", str(path)]) == 2
    assert "explain --profile" in capsys.readouterr().err
