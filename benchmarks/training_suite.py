"""Training steps, with the model and the optimiser's step compiled.

A workload is called with a function that compiles, and returns a function for one timed call.
"""

import copy
from itertools import pairwise

import torch
import torch.nn.functional as F
import transformers as hf
from model_suite import MINILM
from torch import nn


def training(model, batch, optimiser, autocast=False):
    """`model(**batch)` gives the loss. The third one is checked, so it depends on the gradients."""

    def prepare(compiled):
        own = copy.deepcopy(model).train()
        descent = optimiser(own.parameters())
        forward, update = compiled(own), compiled(descent.step)

        @torch.enable_grad()
        def step():
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                result = forward(**batch)
            loss = getattr(result, "loss", result)
            loss.backward()
            update()
            descent.zero_grad()
            return loss.detach().bfloat16() if autocast else loss.detach()  # It sets the tolerance.

        step(), step()
        return step

    return prepare, ()


def sgd(parameters):
    return torch.optim.SGD(parameters, 1e-4, momentum=0.9)


def minilm(batch, length, autocast=False):
    model = hf.AutoModelForSequenceClassification.from_pretrained(
        MINILM,
        dtype=torch.float32,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        problem_type="single_label_classification",
    )
    ids, labels = torch.randint(1000, 20000, (batch, length)), torch.randint(2, (batch,))
    batch = {"input_ids": ids, "labels": labels}
    return training(model, batch, lambda weights: torch.optim.AdamW(weights, 2e-5), autocast)


def normalised(inputs, outputs, size=3, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = (
            normalised(inputs, outputs, 3, stride),
            normalised(outputs, outputs),
        )
        self.shortcut = normalised(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
        stem = normalised(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
        self.layers = nn.Sequential(*stem, *(Residual(*pair) for pair in pairwise(widths)), *head)

    def forward(self, images, labels):
        return F.cross_entropy(self.layers(images), labels)


class UNet(nn.Module):
    """Goes up by a transposed convolution at even levels, and by interpolation at odd ones."""

    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()

        def block(a, b):
            return nn.Sequential(normalised(a, b), nn.ReLU(), normalised(b, b), nn.ReLU())

        self.downs = nn.ModuleList(block(a, b) for a, b in pairwise((3, *widths)))
        self.ups = nn.ModuleList(
            nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(b, a, 1))
            if level % 2
            else nn.ConvTranspose2d(b, a, 2, stride=2)
            for level, (a, b) in enumerate(pairwise(widths))
        )
        self.merges = nn.ModuleList(block(2 * a, a) for a in widths[:-1])
        self.head = nn.Conv2d(widths[0], 4, 1)

    def forward(self, images, labels):
        x, skips = self.downs[0](images), []
        for down in self.downs[1:]:
            skips.append(x)
            x = down(F.max_pool2d(x, 2))
        for up, merge in zip(self.ups[::-1], self.merges[::-1]):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return F.cross_entropy(self.head(x), labels)


def vision(model, shape, labels, layout=torch.contiguous_format):
    batch = {"images": torch.randn(shape).to(memory_format=layout), "labels": labels}
    return training(model.to(memory_format=layout), batch, sgd)


def resnet18(batch, side, layout):
    return vision(ResNet18(), (batch, 3, side, side), torch.randint(1000, (batch,)), layout)


def unet(batch, side):
    return vision(UNet(), (batch, 3, side, side), torch.randint(4, (batch, side, side)))


def perceptron(*widths):
    return nn.Sequential(*(m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())))


class Dlrm(nn.Module):
    """Bags of embeddings and dense features, which meet in the dot product of every pair."""

    def __init__(self, tables, rows, width=64):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        for bag in self.bags:
            nn.init.normal_(bag.weight, std=0.05)
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))
        self.bottom = perceptron(13, 512, 256, width)
        self.top = perceptron(width + self.pairs.shape[1], 512, 256).append(nn.Linear(256, 1))

    def forward(self, dense, ids, offsets, labels):
        x = self.bottom(dense)
        parts = torch.stack([x, *(bag(own, offsets) for bag, own in zip(self.bags, ids))], 1)
        dots = (parts @ parts.mT)[:, self.pairs[0], self.pairs[1]]
        return F.binary_cross_entropy_with_logits(self.top(torch.cat([x, dots], 1))[:, 0], labels)


def dlrm(batch, tables=8, rows=20000, bag=20):
    inputs = {
        "dense": torch.randn(batch, 13),
        "ids": torch.randint(rows, (tables, batch * bag)),
        "offsets": torch.arange(batch) * bag,
        "labels": torch.rand(batch).round(),
    }
    return training(Dlrm(tables, rows), inputs, sgd)


TRAINING = {
    "resnet18_8x224": lambda: resnet18(8, 224, torch.contiguous_format),
    "resnet18_last_8x224": lambda: resnet18(8, 224, torch.channels_last),
    "unet_4x128": lambda: unet(4, 128),
    "minilm_16x128": lambda: minilm(16, 128),
    "minilm_autocast_16x128": lambda: minilm(16, 128, autocast=True),
    "dlrm_1024": lambda: dlrm(1024),
}
