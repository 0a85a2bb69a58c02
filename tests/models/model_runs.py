"""Running a model in eager and compiled, for the tests and for `check_models.py`."""

import torch
from architectures import tokens
from torch.utils._pytree import tree_map

from axloom.frontend.torch.backend import compile_graph


class CountingBackend:
    """axloom under `strict`."""

    def __init__(self):
        self.compilations = 0

    def __call__(self, gm, example_inputs):
        compiled = compile_graph(gm, example_inputs, options={"strict": True})
        self.compilations += 1  # Not before: AOTAutograd may ask Dynamo to start again.
        return compiled


@torch.no_grad()
def errors(model, inputs):
    """The compiled model's and eager's, as the root mean square relative to float64's."""
    compiled = torch.compile(model.eval(), backend=CountingBackend(), fullgraph=True)
    results = compiled(**inputs)[0], model(**inputs)[0]
    wide = tree_map(lambda x: x.double() if x.is_floating_point() else x, inputs)
    exact = model.double()(**wide)[0]
    return [((result - exact).norm() / exact.norm()).item() for result in results]


def generated(model, prompt, count, cache):
    """Eager's new tokens, the compiled model's, and how many graphs were compiled."""
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    settings |= {} if cache == "default" else {"cache_implementation": cache}
    expected, backend = model.eval().generate(**prompt, **settings), CountingBackend()
    model.forward = torch.compile(model.forward, backend=backend)
    actual = model.generate(**prompt, **settings)
    return expected[:, -count:], actual[:, -count:], backend.compilations


def labelled_batches(count, size, length, vocabulary):
    """Two classes, which draw their tokens from the two halves of a range."""
    torch.manual_seed(1)
    batches = [tokens(size, length) | {"labels": torch.randint(2, (size,))} for _ in range(count)]
    for batch in batches:
        batch["input_ids"] += vocabulary // 2 + 90 * batch["labels"][:, None]
    return batches


def losses(model, batches, compiled, rate):
    """Those of training with AdamW. With `compiled`, the model and the optimiser's step are."""
    optimiser = torch.optim.AdamW(model.train().parameters(), rate)
    step = optimiser.step
    if compiled:
        model = torch.compile(model, backend=CountingBackend(), fullgraph=True)
        step = torch.compile(step, backend=CountingBackend())
    curve = []
    for batch in batches:
        loss = model(**batch).loss
        loss.backward()
        step()
        optimiser.zero_grad()
        curve.append(loss.item())
    return curve
