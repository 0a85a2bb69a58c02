"""Files with state and further entry points, and what the loader refuses of them."""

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
    logits_by_parts,
    stateful_file,
    stateful_parts,
)

import axloom
from axloom.cli.main import main
from axloom.errors import ArgumentError, LimitError, ModelFileError
from axloom.language.generation import parts_of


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


EDITS = {
    "there is no input 'nothing'": lambda p: p["interface"]["state"].append("nothing"),
    "'sums' is used twice": lambda p: p["interface"]["state"].append("sums"),
    "there is no size 'wider'": lambda p: p["interface"].update(grows="wider"),
    "it has no step": lambda p: p["interface"].update(grows="batch"),
    "total on two axes": lambda p: shape_of(p, 3).append("total"),
    "another shape or dtype": lambda p: p["graph.0"]["outputs"].reverse(),
    "its outputs": lambda p: p["graph.0"]["outputs"].pop(),
    "one graph for each variant": lambda p: p.pop("graph.2"),
    "needs an encoder": lambda p: (p["interface"].pop("entries"), p.pop("graph.2")),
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
