from numpy_harness import run_python

TRANSFORMER = """
import shutil
import torch
from torch import nn
from torch._dynamo.utils import counters

assert not any(map(shutil.which, ["cc", "gcc", "g++", "c++", "clang", "ld"]))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(32), nn.Linear(32, 96)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


model = nn.Sequential(nn.Embedding(100, 32), Block(), Block()).eval()
compiled = torch.compile(model, backend="axloom", fullgraph=True, options={"strict": True})
with torch.no_grad():
    for length in (12, 19, 2, 64, 131):
        tokens = torch.randint(100, (1, length))
        torch.testing.assert_close(compiled(tokens), model(tokens), rtol=1e-4, atol=1e-4)
print(counters["stats"]["unique_graphs"])
"""


def test_importing_axloom_loads_no_heavy_dependency():
    script = "import sys, axloom; print([m for m in ('torch', 'llvmlite') if m in sys.modules])"
    assert run_python("-c", script) == "[]"


def test_a_transformer_takes_five_lengths_without_a_c_compiler(tmp_path):
    assert run_python("-c", TRANSFORMER, PATH=str(tmp_path)) in ("1", "2")
