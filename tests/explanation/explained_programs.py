"""Programs whose pages the tests read."""

import json
import re

import numpy as np
import torch

import axloom


def standardise(x):
    mean = x.mean(0)  # <script>document.title = "broken"</script>
    centred = x - mean
    return np.unwrap(centred * 2)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layers(x, weights):
    x = axloom.barrier(x + 1)
    for weight in weights:
        x = axloom.barrier(x * weight)
        x = axloom.barrier(np.tanh(x))
    return x.sum()


def masked_layers(x, mask):
    """The layers differ in size, so they do not fold, and each reads the mask."""
    mask = axloom.barrier(np.exp(mask))
    for _ in range(10):
        x = axloom.barrier(x[1:] * mask)
    return x


def dense_layers(x):
    """Each layer reads all those before it. They differ in size, so they do not fold."""
    layers = [x]
    for size in range(7, 0, -1):
        layers.append(axloom.barrier(np.tanh(sum(layer[:size] for layer in layers))))
    return layers[-1]


def mlp(x, up, down):
    hidden = np.maximum(x @ up, 0)
    return hidden @ down


def standardise_report(**options):
    return axloom.explain(standardise, np.ones((16384, 200), np.float32), **options)


def layers_report(count=12, **options):
    return axloom.explain(layers, np.ones(64), [np.ones(64) for _ in range(count)], **options)


def mlp_plan(data, model, rows=128):
    arrays = np.ones((rows, 8)), np.ones((8, 32)), np.ones((32, 8))
    shardings = {"x": ("data", None), "up": (None, "model")}
    return axloom.plan(mlp, *arrays, mesh=axloom.Mesh(data=data, model=model), shardings=shardings)


def data_in(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text("utf-8"))[1])


class Tapering(torch.nn.Module):
    """Its last layer is too narrow to round."""

    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(64, 64), torch.nn.Linear(64, 2)

    def forward(self, x):
        hidden = self.body(self.body(x).relu())
        return self.head(hidden)
