"""Layers under random annotations: the joined passes, simulated, give eager's gradients.

python tests/sharding/test_sharded_gradients.py FIRST_SEED COUNT
"""

import random
import sys
from pathlib import Path

import pytest
import torch
from joined_passes import check_gradients
from torch import nn
from torch.nn import functional

import axloom

sys.path.insert(0, str(Path(__file__).parents[1] / "random_graphs"))
from sharded_graphs import draw_dims

MESHES = ((2,), (3,), (4,), (2, 2), (2, 3), (2, 2, 2))


class Layers(nn.Module):
    """Every layer takes and gives (batch, length, width)."""

    def __init__(self, rng, mesh):
        super().__init__()
        self.heads, self.kinds = rng.choice((2, 3, 4)), rng.sample(list(LAYERS), 2)
        width = self.heads * rng.choice((2, 3))
        self.table, self.linear = nn.Embedding(7, width, padding_idx=1), nn.Linear(width, width)
        self.norm, self.conv = nn.LayerNorm(width), nn.Conv1d(width, width, 3, padding=1)
        self.dims = [draw_dims(rng, 3, mesh) if rng.random() < 0.5 else None for _ in self.kinds]

    def forward(self, ids, x):
        for kind, dims in zip(self.kinds, self.dims):
            x = LAYERS[kind](self, ids, x)
            x = axloom.shard(x, *dims) if dims else x
        return x

    def in_heads(self, x):
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


def fused_attention(model, ids, x):
    q, k = model.in_heads(model.linear(x)), model.in_heads(x)
    return (
        functional.scaled_dot_product_attention(q, k, k, is_causal=True).transpose(1, 2).flatten(2)
    )


def written_attention(model, ids, x):
    q, k = model.in_heads(model.linear(x)), model.in_heads(x)
    return ((q @ k.mT).softmax(-1) @ k).transpose(1, 2).flatten(2)


def tied_loss(model, ids, x):
    logits = (x @ model.table.weight.T).flatten(0, 1)
    return x * functional.cross_entropy(logits, ids.flatten(), ignore_index=2)


def resized(x, length):
    return functional.interpolate(x, length, mode="linear")


LAYERS = {
    "embedding": lambda model, ids, x: x + model.table(ids),
    "mlp": lambda model, ids, x: x + model.linear(model.linear(x).tanh()),
    "norm": lambda model, ids, x: model.norm(x),
    "conv": lambda model, ids, x: model.conv(x.mT).mT,
    "pool": lambda model, ids, x: functional.max_pool2d(x, 3, 1, 1),
    "resize": lambda model, ids, x: resized(resized(x, 7), x.shape[-1]),
    "bags": lambda model, ids, x: x + functional.embedding_bag(ids, model.table.weight)[:, None],
    "scan": lambda model, ids, x: x.cumsum(1) - x.amax(0),
    "halves": lambda model, ids, x: torch.cat(x.chunk(2, -1)[::-1], -1),
    "gather": lambda model, ids, x: x.gather(1, (ids % x.shape[1])[..., None].expand_as(x)),
    "counted": lambda model, ids, x: x * x[torch.arange(len(x)), ids[:, 0] % x.shape[1]][:, None],
    "stack": lambda model, ids, x: torch.stack([x, x.sin()]).prod(0),
    "regroup": lambda model, ids, x: x.reshape(x.shape[::-1]).sin().reshape(x.shape),
    **{each.__name__: each for each in (fused_attention, written_attention, tied_loss)},
}


def check_seed(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    mesh = axloom.Mesh(**dict(zip("abc", rng.choice(MESHES))))
    model = Layers(rng, mesh).double()
    ids = torch.randint(7, (rng.randint(2, 5), rng.randint(3, 6)))
    x = torch.randn(*ids.shape, model.linear.in_features, dtype=torch.float64, requires_grad=True)
    tensors = {**dict(model.named_parameters()), "ids": ids, "x": x}
    globs = {
        name: draw_dims(rng, t.ndim, mesh) for name, t in tensors.items() if rng.random() < 0.4
    }
    training = {"fsdp": rng.choice((None, *mesh.names)), "accumulates": rng.random() < 0.3}
    check_gradients(model, (ids, x), mesh, globs, **training)


@pytest.mark.parametrize("seed", range(4))
def test_every_device_has_its_part_of_eagers_gradients(seed):
    check_seed(seed)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for number in range(first, first + count):
        print(number, flush=True)
        check_seed(number)
