"""The launches that the benchmark kernels and a transformer layer take."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from fusion_harness import explained
from transformers.models.bert.modeling_bert import BertLayer

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
from kernel_suite import KERNELS

pytestmark = pytest.mark.usefixtures("fresh_torch")


@pytest.mark.parametrize("name", KERNELS)
def test_each_benchmark_kernel_is_one_launch(name):
    fn, args = KERNELS[name]()
    # Its column means must be known before any row is written.
    assert len(explained(fn, *args).kernels) == (2 if name == "column_standardize" else 1)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_bert_layer_is_seven_kernels(attention):
    layer = BertLayer(transformers.BertConfig(attn_implementation=attention)).eval()
    assert len(explained(layer, torch.randn(1, 128, 768)).kernels) <= 7


def by_hand(q, k, v, mask):
    scores = 30 * torch.tanh(q @ k.mT / 8 / 30)
    return scores.masked_fill(mask, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, attn_mask=~mask),
        by_hand,
    ],
)
def test_attention_over_8192_tokens_writes_no_scores(fn):
    q, k, v = (torch.randn(1, 2, 8192, 64) for _ in "qkv")
    report = explained(fn, q, k, v, torch.zeros(1, 8192, dtype=torch.bool))
    assert sum(kernel.bytes_written for kernel in report.kernels) < 2 * q.nbytes
