"""When a language model compiles, and that one layer's kernels serve all its layers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from plans_made import plans_made
from tiny_generators import CONTEXT, exported, with_documents

import axloom
from axloom.errors import ArgumentError, ModelFileError
from axloom.shipping import container
from axloom.shipping.source import ModelFile

GREEDY = {"do_sample": False, "max_new_tokens": 3, "min_new_tokens": 3}


def tokens(batch, length):
    return np.arange(batch * length).reshape(batch, length) * 7 % 90 + 6


@pytest.mark.parametrize("first", [1, 5])
def test_nothing_compiles_after_the_first_token(first):
    model = axloom.load(exported("decoder")[1])
    text = model.generate(tokens(1, first), max_new_tokens=1)
    with plans_made() as made:
        for more in (1, 2, 100):
            text = model.generate(np.hstack([text, tokens(1, more)]), **GREEDY)
    assert not made


def test_each_graph_is_decoded_once_and_only_if_it_is_used(tmp_path, monkeypatch):
    decoded, decode = [], ModelFile.decoded
    # Another document gives the file another checksum, so the cache has none of its plans.
    model = axloom.load(with_documents("decoder", tmp_path / "m", note=str(tmp_path)))
    monkeypatch.setattr(ModelFile, "decoded", lambda *a: decoded.append(a[1]) or decode(*a))
    assert model.generate(tokens(1, 5), **GREEDY).shape == (1, 8)
    assert len(decoded) == len(set(decoded)) == 2


def test_an_edited_graph_is_refused_at_its_first_use(tmp_path):
    contents = container.read(exported("decoder")[1])
    graphs = [graph.replace('"op":"reduce"', '"op":"fold"') for graph in contents.graphs]
    (path := tmp_path / "m").write_bytes(container.to_bytes(replace(contents, graphs=graphs)))
    with pytest.raises(ModelFileError, match="there is no operation 'fold'"):
        axloom.load(path).generate(tokens(1, 5), **GREEDY)
    with pytest.raises(ModelFileError, match=f"cannot load {path}: graph .*no operation 'fold'"):
        axloom.load(path, sizes={})


@pytest.mark.slow_when(most=[9])
@pytest.mark.parametrize("most", [1, 9])
def test_no_call_within_the_sizes_compiles(most):
    model = axloom.load(exported("decoder")[1], sizes={"batch": most})
    with plans_made() as made:
        for batch in {1, min(2, most), most}:
            for length in (1, 2, CONTEXT - 3):
                model.generate(tokens(batch, length), **GREEDY)
                model(tokens(batch, length))
    assert not made


@pytest.mark.slow
def test_nor_does_a_translation():
    path = exported("translator")[1]
    model = axloom.load(path, sizes={"batch": 3, "source": 20, "length": 30})
    with plans_made() as made:
        for batch, source in ((1, 1), (1, 20), (3, 1), (3, 7)):
            model.generate(tokens(batch, source), **GREEDY)
            model.generate(tokens(batch, source), decoder_input_ids=tokens(batch, 4), **GREEDY)
    assert not made
    with pytest.raises(ArgumentError, match="must give the greatest 'source'"):
        axloom.load(path, sizes={})


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"total": 8}, "no size 'total': its sizes are batch, length"),
        ({"length": CONTEXT + 1}, f"the model needs length <= {CONTEXT}"),
    ],
)
def test_sizes_that_are_refused(sizes, message):
    with pytest.raises(ArgumentError, match=message):
        axloom.load(exported("decoder")[1], sizes=sizes)


_SIZES = {"vocab_size": 99, "hidden_size": 32, "pad_token_id": 0, "eos_token_id": 2}
_LAYERS = {"intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1, **_SIZES}
DEEP = {
    "llama": hf.LlamaConfig(**_LAYERS, num_hidden_layers=4, initializer_range=0.3),
    "gemma": hf.Gemma3TextConfig(
        **_LAYERS,
        **{"num_hidden_layers": 8, "head_dim": 8, "sliding_window": 3},
        layer_types=["sliding_attention", "full_attention"] * 4,
    ),
    "mamba": hf.MambaConfig(**_SIZES, num_hidden_layers=4, state_size=4),
    "t5": hf.T5Config(
        **_SIZES, num_layers=5, d_kv=8, d_ff=48, num_heads=2, decoder_start_token_id=0
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DEEP)
def test_one_layer_is_compiled_for_all(tmp_path, name):
    torch.manual_seed(0)
    has_encoder, path = DEEP[name].is_encoder_decoder, tmp_path / "m.axloom"
    kind = hf.AutoModelForSeq2SeqLM if has_encoder else hf.AutoModelForCausalLM
    eager = kind.from_config(DEEP[name]).eval()
    with torch.no_grad():
        for weight in eager.parameters():  # So that no two layers share their norms' weights.
            weight += torch.randn_like(weight) / 10
    axloom.export(eager, path=path, generate=True)
    model, ids = axloom.load(path), torch.from_numpy(tokens(2, 5))
    settings = {**GREEDY, "max_new_tokens": 9, "min_new_tokens": 9}
    with plans_made() as made:
        got = model.generate(ids.numpy(), **settings)
    assert np.array_equal(got, eager.generate(ids, **settings))
    for number, sizes, form, _ in made:
        assert model._source.decoded(number, sizes, form).rolled.repeats
    given = {"decoder_input_ids": ids[:, :3]} if has_encoder else {}
    with torch.no_grad():
        np.testing.assert_allclose(
            model(ids, **given).logits, eager(ids, **given).logits, atol=1e-3
        )
