"""The workloads at sizes for a GPU. Models are made from configs, so nothing is downloaded."""

import torch
from kernel_suite import KERNELS

# Each moves several times what the largest L2 cache holds.
SIZES = {
    "masked_softmax": {"b": 16, "h": 16, "s": 512},
    "add_layer_norm": {"n": 65536, "d": 768},
    "rms_norm": {"n": 32768, "d": 2048},
    "bias_gelu": {"n": 24576, "d": 3072},
    "split_swiglu": {"n": 16384, "d": 2816},
    "rotary": {"b": 32, "h": 16, "s": 2048},
    "cross_entropy": {"n": 8192, "v": 32000},
    "layer_norm_backward": {"n": 65536, "d": 768},
    "group_norm_silu": {"b": 128, "c": 128, "s": 64},
    "column_standardize": {"n": 262144, "d": 200},
    "adam_updates": {"tensors": 16, "n": 2_000_000},
    "transpose_add": {"n": 7000},
    "nearest_centroid": {"n": 1_000_000},
    "two_stage_blur": {"h": 8192, "w": 8192},
    "black_scholes": {"n": 40_000_000},
    "lstm_gates": {"n": 16384, "d": 1536},
}


def kernel(name, dtype, sizes):
    function, arguments = KERNELS[name](**sizes)
    return function, tuple(x.to(dtype) if x.is_floating_point() else x for x in arguments)


def _text(kind, batch, length, dtype, **config):
    import transformers as hf
    from model_suite import Output

    settings = hf.AutoConfig.for_model(kind, use_cache=False, **config)
    model = Output(hf.AutoModel.from_config(settings), ("input_ids",)).to(dtype).eval()
    return model, (torch.randint(1000, 20000, (batch, length)),)


def _resnet(batch, dtype):
    import transformers as hf
    from model_suite import Output

    model = Output(hf.ResNetModel(hf.ResNetConfig()), ("pixel_values",)).to(dtype).eval()
    return model, (torch.randn(batch, 3, 224, 224, dtype=dtype),)


_LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_hidden_layers": 4,
}
MODELS = {
    "bert_1x128": lambda dtype: _text("bert", 1, 128, dtype),
    "bert_64x256": lambda dtype: _text("bert", 64, 256, dtype),
    "llama4_8x1024": lambda dtype: _text("llama", 8, 1024, dtype, **_LLAMA),
    "resnet50_64": lambda dtype: _resnet(64, dtype),
    "bert4_training_64x256": lambda dtype: _text("bert", 64, 256, dtype, num_hidden_layers=4),
}
