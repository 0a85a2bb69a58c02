"""The ways to run a model. Each function prepares one, and gives a call with no arguments."""

from __future__ import annotations

import copy
import functools
import importlib
import os
import tempfile
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

from axloom import api
from axloom.cli.subjects import Code
from axloom.frontend.numpy.recording.nesting import leaves

Call: TypeAlias = Callable[[], Any]


def plain(code: Code) -> Call:
    return _bound(code.function, code)


def jitted(code: Code) -> Call:
    return _bound(api.jit(code.function), code)


def compiled(code: Code, backend: Any, **options: Any) -> Call:
    import torch

    settings = {"backend": backend, "dynamic": False, "options": options or None}
    return _bound(torch.compile(code.function, **settings), code)


def by_axloom(code: Code, **options: Any) -> Call:
    from axloom.frontend.torch.backend import compile_graph

    return compiled(code, compile_graph, **options)


def onnxruntime(code: Code) -> Call:
    import torch

    runtime = importlib.import_module("onnxruntime")
    count, args = len(code.args), (*code.args, *code.kwargs.values())

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = code.function  # So that its parameters are found.

        def forward(self, *given: Any) -> list[Any]:
            result = code.function(*given[:count], **dict(zip(code.kwargs, given[count:])))
            return [each for each in leaves(result) if isinstance(each, torch.Tensor)]

    settings, flat = runtime.SessionOptions(), Flat()
    settings.intra_op_num_threads, flat.training = torch.get_num_threads(), False
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = os.path.join(folder, "model.onnx")
        torch.onnx.export(flat, args, path, dynamo=True, verbose=False)
        session = runtime.InferenceSession(path, settings)
    tensors = [each for each in leaves(args) if isinstance(each, torch.Tensor)]
    feed = {i.name: t.detach().numpy() for i, t in zip(session.get_inputs(), tensors, strict=True)}
    return functools.partial(session.run, None, feed)


PEERS: dict[str, tuple[tuple[str, ...], Callable[[Code], Call]]] = {
    "inductor": (("torch",), functools.partial(compiled, backend="inductor")),
    "onnxruntime": (("onnxruntime", "onnxscript"), onnxruntime),
}
"""For PyTorch code, each with the packages that it needs."""


def _bound(function: Callable[..., Any], code: Code) -> Call:
    """Each engine has its own arguments, since the model may write to them."""
    args, kwargs = copy.deepcopy((code.args, code.kwargs))
    return functools.partial(function, *args, **kwargs)
