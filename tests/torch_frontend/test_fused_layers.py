import pytest
import torch
from torch import nn

import axloom

BATCH, LENGTH, WIDTH = 3, 7, 16


def masks(kind):
    """(over pairs of positions, over padding); the last hides a whole sequence."""
    causal = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
    padding = torch.arange(LENGTH) >= torch.tensor([[LENGTH], [4], [0 if kind == "all" else 1]])
    return {
        "none": (None, None),
        "causal": (causal, None),
        "padding": (None, padding),
        "both": (causal, padding),
        "all": (None, padding),
    }[kind]


KINDS = ["none", "causal", "padding", "both", "all"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
@pytest.mark.slow_when(compiler=["interpreter"])
@torch.no_grad()
def test_encoder_layer(compiler, kind, activation, norm_first):
    layer = nn.TransformerEncoderLayer(
        WIDTH, 4, 24, activation=activation, norm_first=norm_first, batch_first=True
    ).eval()
    for parameter in layer.parameters():
        parameter.normal_(std=0.4)
    pairs, padding = masks(kind)
    compiler.check(lambda x: layer(x, pairs, padding), torch.randn(BATCH, LENGTH, WIDTH))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weights", ["dropped", "averaged", "by head"])
@pytest.mark.slow_when(compiler=["interpreter"])
@torch.no_grad()
def test_multi_head_attention(compiler, kind, weights):
    layer = nn.MultiheadAttention(WIDTH, 4, batch_first=True).eval()
    for parameter in layer.parameters():
        parameter.normal_(std=0.4)
    x = torch.randn(BATCH, LENGTH, WIDTH)
    mask, mask_type = layer.merge_masks(*masks(kind), x)
    parameters = layer.in_proj_weight, layer.in_proj_bias, *layer.out_proj.parameters()
    wanted = weights != "dropped", weights == "averaged"

    def attend(x):
        results = torch._native_multi_head_attention(
            x, x, x, WIDTH, 4, *parameters, mask, *wanted, mask_type
        )
        return results[: 1 + wanted[0]]

    compiler.check(attend, x)


@torch.no_grad()
def test_a_report_names_the_parts_of_a_layer(fresh_torch):
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 24, batch_first=True).eval()
    report = axloom.explain(layer, torch.randn(BATCH, LENGTH, WIDTH))
    names = {name for kernel in report.kernels for name in kernel.operations}
    assert names >= {"addmm", "_softmax", "relu", "native_layer_norm"}
