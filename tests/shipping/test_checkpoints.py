"""The command takes a checkpoint's own weights, and makes none up."""

import pytest
import torch
import transformers as hf

from axloom.cli import subjects
from axloom.cli.main import main

pytestmark = pytest.mark.usefixtures("fresh_torch")


def saved(folder, kind=hf.BertModel, settings=None, **edits):
    """A checkpoint, whose configuration is then edited."""
    config = hf.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model = kind(config, **settings or {})
    model.save_pretrained(folder)
    config.update(edits)
    config.save_pretrained(folder)
    return model


@pytest.mark.parametrize("command", ["export -o out", "explain -o out", "bench"])
@pytest.mark.parametrize(
    ("has_pooler", "edits", "named"),
    [
        (True, {"architectures": ["BertForSequenceClassification"]}, ["classifier.weight"]),
        (False, {"architectures": ["SomeOtherBert"]}, ["SomeOtherBert", "pooler.dense.weight"]),
        (True, {"architectures": ["SomeOtherBert"]}, ["SomeOtherBert"]),
        (False, {"architectures": None}, ["pooler.dense.bias, pooler.dense.weight"]),
        (True, {"num_hidden_layers": 2}, ["encoder.layer.1.", "and 8 more"]),
        (True, {"vocab_size": 11}, ["word_embeddings.weight as [9, 8] instead of [11, 8]"]),
    ],
)
def test_what_a_checkpoint_lacks_is_named(
    tmp_path, monkeypatch, capsys, command, has_pooler, edits, named
):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, settings={"add_pooling_layer": has_pooler}, **edits)
    assert main([*command.split(), str(tmp_path)]) == 1
    error = capsys.readouterr().err
    assert all(each in error for each in named), error
    assert not (tmp_path / "out").exists()


def test_another_class_is_not_planned_in_place_of_an_unknown_one(tmp_path, capsys):
    saved(tmp_path, architectures=["SomeOtherBert"])
    assert main(["plan", str(tmp_path), "--mesh", "data=2"]) == 1
    assert "SomeOtherBert" in capsys.readouterr().err


def test_tied_and_unused_weights_are_no_fault(tmp_path):
    original = saved(tmp_path, hf.BertForPreTraining, architectures=["BertForMaskedLM"])
    decoder = subjects.pretrained(str(tmp_path), needs_weights=True).cls.predictions.decoder
    assert torch.equal(decoder.weight, original.bert.embeddings.word_embeddings.weight)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_loaded_checkpoint_does_not_depend_on_its_file(tmp_path, name):
    weights, path = saved(tmp_path).state_dict(), tmp_path / name
    if name.endswith(".bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(weights, path)
    model = subjects.pretrained(str(tmp_path), needs_weights=True)
    path.write_bytes(bytes(path.stat().st_size))
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
