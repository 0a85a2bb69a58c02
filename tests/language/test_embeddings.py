"""`encode`, against sentence-transformers on tiny models."""

import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from plans_made import plans_made
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny_tokenizers import SENTENCES, tiny_tokenizer

import axloom
from axloom import costs
from axloom.cli.main import main
from axloom.errors import ArgumentError, ExportError, ModelFileError, TruncationWarning
from axloom.frontend.torch.backend import compile_graph
from axloom.language.embeddings import batches
from axloom.shipping import container

TEXTS = [*SENTENCES, "", "a", " THE Cat ", "the " * 30]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
PROMPTS = {"query": "Is it the ", "document": "a day : ", "other": "rain "}


def transformer(folder, kind=hf.BertModel, tokenizer=None, settings=None, **config):
    torch.manual_seed(0)
    tokenizer = tokenizer or tiny_tokenizer("words", chat_template=None)
    config = {**SIZES, "num_hidden_layers": 1, "vocab_size": len(tokenizer), **config}
    kind(kind.config_class(initializer_range=0.5, **config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return modules.Transformer(str(folder), max_seq_length=48, **settings or {})


def exported_by_command(folder, *flags):
    assert main(["export", str(folder), "-o", str(folder / "model.axloom"), *flags]) == 0
    return axloom.load(folder / "model.axloom")


def assert_close(got, wanted):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(got, wanted, atol=2e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with one of everything."""
    folder = tmp_path_factory.mktemp("pipeline")
    parts = [
        transformer(tmp_path_factory.mktemp("bert"), settings={"do_lower_case": True}),
        modules.Pooling(16, modules.Pooling.POOLING_MODES, include_prompt=False),
        modules.Dropout(0.5),
        modules.Dense(16 * 6, 12, activation_function=None),
        modules.Normalize(),
    ]
    SentenceTransformer(modules=parts, prompts=PROMPTS, device="cpu").save(
        str(folder), create_model_card=False
    )
    return folder


@pytest.fixture(scope="module")
def pair(folder):
    model = exported_by_command(folder, "--static", "--size", "batch=9,length=48")
    return SentenceTransformer(str(folder), device="cpu"), model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prompt_name": "other", "batch_size": 2, "convert_to_numpy": True, "device": "cpu"},
        {"prompt": "on the ", "truncate_dim": 5, "show_progress_bar": False},
        {"truncate_dim": 5, "normalize_embeddings": True, "show_progress_bar": True},
    ],
)
def test_encode_gives_the_librarys_embeddings(pair, options, monkeypatch):
    monkeypatch.setattr(costs, "TEXTS_SORTED_TOGETHER", 7)
    original, model = pair
    assert_close(model.encode(TEXTS, **options), original.encode(TEXTS, **options))
    assert_close(model.encode(TEXTS[0], **options), original.encode(TEXTS[0], **options))


def test_queries_and_documents_get_their_prompts(pair):
    original, model = pair
    assert_close(model.encode_query(np.array(TEXTS)), original.encode_query(TEXTS))
    assert_close(model.encode_document(iter(TEXTS)), original.encode_document(TEXTS))
    assert_close(model.encode_query(TEXTS, prompt=""), original.encode(TEXTS))
    assert model.encode([]).shape == (0, 12)


def test_a_long_text_is_cut_as_by_the_library_with_a_warning(pair):
    original, model = pair
    texts = ["the " * 46, "the " * 47, " ".join(SENTENCES)]
    with pytest.warns(TruncationWarning, match="2 of 3 texts have over 48 tokens.*is text 1"):
        assert_close(model.encode(texts), original.encode(texts))
    with pytest.raises(AttributeError):
        model.max_seq_length = 64


def test_a_plain_call_keeps_the_models_results_and_adds_the_embedding(pair):
    original, model = pair
    tokens = dict(original.tokenizer(TEXTS, padding="max_length", return_tensors="pt"))
    tokens["token_type_ids"] = torch.zeros_like(tokens["input_ids"])
    got = model(*tokens.values())
    assert list(got) == ["last_hidden_state", "pooler_output", "sentence_embedding"]
    for name, wanted in original.transformers_model(**tokens).items():
        assert_close(getattr(got, name), wanted.detach().numpy())
    assert_close(got.sentence_embedding, original.encode(TEXTS))


def test_threads_share_a_model_that_was_compiled_ahead(pair, folder):
    original = pair[0]
    model = pickle.loads(pickle.dumps(axloom.load(folder / "model.axloom", sizes={})))
    calls = [TEXTS[:count] for count in range(1, 9)] + [TEXTS * 200]
    with plans_made() as made, ThreadPoolExecutor(4) as threads:
        for texts, got in zip(calls, threads.map(model.encode, calls)):
            assert_close(got[:9], original.encode(texts[:9]))
    assert not made


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        (["a", None], {}, "text 1 is None"),
        ([["a", "b"]], {}, "takes strings"),
        (b"a", {}, "takes strings"),
        ("a", {"prompt_name": "x"}, "no prompt 'x'.*query"),
        ("a", {"prompt_name": "query", "prompt": "a"}, "in place of"),
        ("a", {"batch_size": 0}, "batch_size takes a positive"),
        ("a", {"convert_to_tensor": True}, "only convert_to_tensor=False"),
        ("a", {"precision": "binary"}, "only precision='float32'"),
        ("a", {"pool": 1}, "argument 'pool'"),
    ],
)
def test_what_encode_does_not_support_is_named(pair, inputs, options, words):
    with pytest.raises(ArgumentError, match=words):
        pair[1].encode(inputs, **options)


@pytest.mark.parametrize(
    ("document", "old", "new"),
    [
        ("embedding", '"dimension":12', '"dimension":13'),
        ("embedding", '"right"', '"up"'),
        ("embedding", '"default_prompt_name":null', '"default_prompt_name":"x"'),
        ("embedding", "{", "["),
        (None, '"embed"', '"other"'),
        (None, "pooling_mask", "other"),
    ],
)
def test_an_edited_file_is_refused(pair, folder, tmp_path, document, old, new):
    contents = container.read(folder / "model.axloom")
    if document:
        edited = {**contents.documents, document: contents.documents[document].replace(old, new)}
        contents = replace(contents, documents=edited)
    else:
        graphs = [graph.replace(old, new) for graph in contents.graphs]
        contents = replace(contents, interface=contents.interface.replace(old, new), graphs=graphs)
    (tmp_path / "edited").write_bytes(container.to_bytes(contents))
    with pytest.raises(ModelFileError):
        axloom.load(tmp_path / "edited").encode("a")


def test_batches_hold_each_text_once_with_little_padding():
    draw = random.Random(0)
    lengths = [int(draw.lognormvariate(3, 0.8)) + 2 for _ in range(1000)] + [5000]
    made = list(batches(lengths))
    assert sorted(k for batch in made for k in batch) == list(range(len(lengths)))
    assert sum(len(batch) * lengths[batch[0]] for batch in made) < 1.05 * sum(lengths)
    assert len(made) < 2 * sum(lengths) / costs.EMBEDDED_TOKENS
    assert max(map(len, batches(lengths, 3))) == 3


def test_the_command_never_drops_the_pooling_in_silence(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.warns(UserWarning, match=r"no pooling.*pip install \"axloom\[models\]\""):
        assert main(["export", str(folder), "-o", str(tmp_path / "m"), "--static"]) == 0
    assert not hasattr(axloom.load(tmp_path / "m"), "encode")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tokenizer": tiny_tokenizer("words")}, "chat messages"),
        ({"tokenizer": hf.ByT5Tokenizer()}, "ByT5Tokenizer"),
        pytest.param({"settings": {"query_length": 8}}, "a query", marks=pytest.mark.slow),
    ],
)
def test_a_model_that_a_file_cannot_follow_is_refused(tmp_path, settings, words):
    parts = [transformer(tmp_path, **settings), modules.Pooling(16)]
    with pytest.raises(ExportError, match=words):
        axloom.export(SentenceTransformer(modules=parts, device="cpu"), path=tmp_path / "m")


@pytest.mark.slow
def test_under_pytorch_encode_needs_the_models_own_compile(tmp_path, fresh_torch):
    def backend(*args):
        graphs.append(compile_graph(*args, options={"strict": True}))
        return graphs[-1]

    parts, graphs = [transformer(tmp_path), modules.Pooling(16), modules.Normalize()], []
    model = SentenceTransformer(modules=parts, device="cpu")
    wanted = torch.compile(model, backend=backend).encode(TEXTS)
    assert not graphs
    model.compile(backend=backend, dynamic=True)
    assert_close(model.encode(TEXTS, batch_size=3), wanted)
    assert len(graphs) == 1


@pytest.mark.slow
def test_an_example_call_is_kept_even_where_there_is_no_encode(tmp_path):
    class Unmasked(modules.Pooling):
        def forward(self, features):
            return features | {"sentence_embedding": features["token_embeddings"].mean(1)}

    parts = [transformer(tmp_path), Unmasked(16)]
    original = SentenceTransformer(modules=parts, device="cpu").eval()
    features = dict(original.preprocess(TEXTS))
    with pytest.warns(UserWarning, match="no `encode`: in a padded batch"):
        axloom.export(original, features, path=tmp_path / "m")
    got = axloom.load(tmp_path / "m")(features)["sentence_embedding"]
    assert_close(got, original(features)["sentence_embedding"].detach().numpy())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "pooling", "config"),
    [
        (hf.MistralModel, "lasttoken", {"num_key_value_heads": 1, "sliding_window": 36}),
        (hf.MPNetModel, "mean", {}),
        (hf.ModernBertModel, "cls", {"num_hidden_layers": 2, "local_attention": 8}),
    ],
)
def test_other_architectures_export_from_python(tmp_path, kind, pooling, config):
    sides = {"padding_side": "left", "truncation_side": "left"} if pooling == "lasttoken" else {}
    tokenizer = tiny_tokenizer("words", chat_template=None, **sides)
    parts = [transformer(tmp_path, kind, tokenizer, pad_token_id=0, **config)]
    settings = {"prompts": PROMPTS, "default_prompt_name": "other", "truncate_dim": 10}
    original = SentenceTransformer(modules=[*parts, modules.Pooling(16, pooling)], **settings)
    axloom.export(original, path=tmp_path / "m")
    texts = [*TEXTS, " ".join(SENTENCES)]
    model = axloom.load(tmp_path / "m", sizes={"batch": range(9, 10), "length": range(2, 49)})
    with plans_made() as made, pytest.warns(TruncationWarning):
        assert_close(model.encode(texts), original.encode(texts))
    tokens = tokenizer(TEXTS, padding=True, return_tensors="pt")
    wanted = original(dict(tokens))["sentence_embedding"].detach().numpy()
    with plans_made() as further:
        assert_close(model(**tokens).sentence_embedding, wanted)
    assert not made + further


@pytest.mark.slow
def test_a_head_that_the_config_names_but_the_weights_lack_is_left_out(tmp_path):
    parts = [transformer(tmp_path / "bert"), modules.Pooling(16)]
    original = SentenceTransformer(modules=parts, device="cpu")
    original.save(str(tmp_path), create_model_card=False)
    original.transformers_model.config.architectures = ["BertForMaskedLM"]
    original.transformers_model.config.save_pretrained(tmp_path)
    assert_close(exported_by_command(tmp_path, "--static").encode(TEXTS), original.encode(TEXTS))
