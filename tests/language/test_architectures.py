"""Models of many kinds generate eager's tokens, with no code for any of them."""

import functools

import numpy as np
import pytest
import torch
import transformers as hf

import axloom
from axloom import costs
from axloom.errors import ArgumentError, ExportError
from axloom.shipping import container

# Each config takes those of these settings that it has.
SMALL = {
    64: "hidden_size d_model n_embd word_embed_proj_dim max_position_embeddings n_positions",
    96: "intermediate_size intermediate_size_mlp encoder_ffn_dim decoder_ffn_dim ffn_dim",
    200: "vocab_size vocab_size_per_layer_input",
    32: "moe_intermediate_size shared_expert_intermediate_size",
    16: "head_dim linear_key_head_dim linear_value_head_dim",
    8: "rotary_dim hidden_size_per_layer_input laurel_rank state_size chunk_size",
    4: "num_attention_heads n_head encoder_attention_heads decoder_attention_heads num_heads "
    "sliding_window window_size attention_chunk_size num_local_experts num_experts "
    "n_routed_experts linear_num_value_heads",
    2: "num_hidden_layers num_layers n_layer decoder_layers num_key_value_heads eos_token_id "
    "num_experts_per_tok linear_num_key_heads",
    1: "encoder_layers bos_token_id",
    0: "pad_token_id",
    0.15: "initializer_range init_std",
}
SLIDING = ["sliding_attention", "full_attention"]
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
QUICK = {
    "qwen3": {},
    "gemma3_text": {"layer_types": SLIDING},
    "mixtral": {"num_hidden_layers": 1},
    "mamba": {},
}
SLOW = {
    **{name: {} for name in ("llama", "qwen2", "qwen3_moe", "gemma2", "gpt_oss", "llama4_text")},
    **{name: {} for name in ("opt", "bloom", "falcon", "gptj", "gpt_neox", "olmo2")},
    "bart": {"init_std": 0.5},
    "mpt": {"n_layers": 1, "n_heads": 4, "max_seq_len": 22},  # The test fills its context.
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
    "deepseek_v3": {
        **{"num_key_value_heads": 4, "head_dim": 8, "kv_lora_rank": 16, "q_lora_rank": 24},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
        **{"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
    },
    "gemma3n_text": {
        **{"num_hidden_layers": 4, "layer_types": SLIDING * 2, "num_kv_shared_layers": 2},
        "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0],
    },
}


def small(name, **settings):
    torch.manual_seed(0)
    kind = hf.CONFIG_MAPPING[name]
    known = kind().to_dict()
    sizes = {key: size for size, keys in SMALL.items() for key in keys.split() if key in known}
    config = kind(**sizes | settings, tie_word_embeddings=False)
    auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    return auto.from_config(config).eval()


def loaded(model, folder, **options):
    axloom.export(model, path=folder / "m.axloom", generate=True, **options)
    return axloom.load(folder / "m.axloom")


def some_ids(*shape):
    return torch.randint(3, 200, shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_greedy_tokens_are_eagers(name, tmp_path):
    original = small(name, **(QUICK | SLOW)[name])
    model, ids = loaded(original, tmp_path), some_ids(3, 11)
    mask = torch.arange(11) >= torch.tensor([[0], [10], [4]])
    mask = (mask.flip(1) if original.config.is_encoder_decoder else mask).long()
    settings = {"max_new_tokens": 12, "min_new_tokens": 12}
    for rows in (3, 1) if name in SLOW else (3,):
        given = {"input_ids": (ids * mask)[:rows], "attention_mask": mask[:rows], **settings}
        wanted = original.generate(**given)
        assert len(wanted[:, -12:].unique()) > rows, "each row only repeats one token"
        assert model.generate(**given).tolist() == wanted.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_model_in_16_bits(precision, tmp_path):
    original, ids = small("llama").bfloat16(), some_ids(1, 9)
    logits = loaded(original, tmp_path, precision=precision)(ids).logits
    wanted = original(ids).logits.detach().float().numpy()
    assert np.linalg.norm(logits - wanted) < 0.08 * np.linalg.norm(wanted)


@pytest.mark.slow
def test_a_rounded_mixture_has_small_experts_and_leaves_the_model_as_it_was(tmp_path):
    original, ids = small("mixtral", num_hidden_layers=1), some_ids(2, 1)
    setting = original.config._experts_implementation
    logits = loaded(original, tmp_path, precision="int8")(ids).logits
    wanted = original(ids).logits.detach().numpy()
    assert np.linalg.norm(logits - wanted) < 0.05 * np.linalg.norm(wanted)
    assert original.config._experts_implementation == setting
    weight_bytes = sum(weight.nbytes for weight in original.parameters())
    held = container.read(tmp_path / "m.axloom").weights.values()
    assert sum(each.array.nbytes for each in held) < 0.5 * weight_bytes


@pytest.mark.slow
def test_a_model_that_also_takes_images_goes_in_chunks_of_text(tmp_path, monkeypatch):
    text = small("gemma3_text", layer_types=SLIDING).config
    vision = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}
    original = hf.Gemma3ForConditionalGeneration(
        hf.Gemma3Config(text_config=text, vision_config=vision)
    )
    mask = (torch.arange(31) >= torch.tensor([[0], [26]])).long()
    given = {"input_ids": some_ids(2, 31), "attention_mask": mask, "max_new_tokens": 8}
    monkeypatch.setattr(costs, "PROMPT_CHUNK_TOKENS", 10)
    monkeypatch.setattr(costs, "LEAST_PROMPT_CHUNK", 5)
    wanted = original.eval().generate(**given)
    assert loaded(original, tmp_path).generate(**given).tolist() == wanted.tolist()


@pytest.mark.slow
def test_long_rope_ends_where_its_frequencies_would_change(tmp_path):
    with pytest.raises(ArgumentError, match="context holds 32"):
        loaded(small("phi3", **SLOW["phi3"]), tmp_path).generate(some_ids(1, 33))


def test_a_model_whose_trace_differs_from_generate_is_refused(tmp_path):
    original = small("gpt2", n_layer=1)
    original.lm_head.register_forward_hook(lambda _, __, y: y + torch.compiler.is_exporting())
    with pytest.raises(ExportError, match="does not give the logits of `generate`"):
        loaded(original, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_model_that_is_compiled_and_in_training_is_exported_for_inference(tmp_path):
    original, graphs, ids = small("gpt2", n_layer=1), [], some_ids(1, 5)
    wanted = original.generate(ids, max_new_tokens=6)
    original.train().lm_head.eval()
    original.forward = torch.compile(original.forward, backend=lambda g, _: graphs.append(g) or g)
    model = loaded(original, tmp_path)
    assert not graphs and original.transformer.drop.training and not original.lm_head.training
    assert model.generate(ids, max_new_tokens=6).tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"suppress_tokens": list(range(199))}, "its own way to choose tokens"),
        ({"unknown": 1}, "own `generate` fails.*unknown"),
    ],
)
def test_a_generate_of_the_models_own_is_the_one_compared(added, message, tmp_path):
    original = small("gpt2", n_layer=1)
    original.generate = functools.partial(original.generate, **added)
    with pytest.raises(ExportError, match=message):
        loaded(original, tmp_path)


@pytest.mark.parametrize("example", [torch.ones(1, 3, 8, 8), "a tokenizer"], ids=type)
def test_an_example_that_would_be_ignored_is_refused(example, tmp_path):
    with pytest.raises(ExportError, match="only token ids"):
        axloom.export(small("gpt2"), example, path=tmp_path / "m", generate=True)


def test_a_branch_on_data_is_refused_with_its_line(tmp_path):
    def clipped(module, args, logits):
        return logits if logits.max() < 100 else logits / 2

    original = small("gpt2", n_layer=1)
    original.lm_head.register_forward_hook(clipped)
    with pytest.raises(ExportError, match=r"(?s)contents of a tensor.*logits.max\(\) < 100"):
        loaded(original, tmp_path)


@pytest.mark.parametrize("model", [torch.nn.Linear(2, 2), hf.AutoModel, np.negative])
def test_what_does_not_generate_is_refused(model, tmp_path):
    model = small("gpt2").transformer if model is hf.AutoModel else model
    with pytest.raises(ExportError, match="does not generate text"):
        loaded(model, tmp_path)


@pytest.mark.slow
def test_a_prompt_past_the_encoders_positions_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match=r"65 tokens.* 64"):
        loaded(small("bart"), tmp_path).generate(some_ids(1, 65))


def test_a_prompt_that_cannot_be_traced_goes_in_by_tokens_with_a_warning(tmp_path):
    original, ids = small("gpt2", n_layer=1), some_ids(1, 5)
    original.lm_head.register_forward_hook(lambda _, __, y: torch.stack(y.unbind(1), 1))
    with pytest.warns(UserWarning, match="one token at a time, since the size 'length'"):
        model = loaded(original, tmp_path)
    np.testing.assert_allclose(model(ids).logits, original(ids).logits.detach(), atol=1e-4)
