"""A random program as data: its inputs, its lines, and how it is compiled and called."""

import dataclasses
import inspect
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torch_inputs
from torch_inputs import Input

NAMES = {"torch": torch, "F": F, "inf": float("inf"), "nan": float("nan")}
VARIABLE = re.compile(r"\b[xv]\d+\b")


class Line(NamedTuple):
    name: str | None
    """None for a statement that only writes in place."""
    text: str

    def __str__(self):
        return f"{self.name} = {self.text}" if self.name else self.text


@dataclass(frozen=True)
class Program:
    inputs: dict
    """By name, an `Input` or an expression: a number, or a view of an earlier input."""
    lines: tuple
    outputs: tuple
    resizings: tuple = ()
    """One for each call after the first: which extents change, and to what."""
    dynamic: bool = False
    disable: tuple = ()
    target: dict = field(default_factory=dict)
    """How the CPU that is compiled for differs from this one."""
    gpu: str | None = None
    """`cuda`, or `simulated` for the CUDA source to run on the host."""

    @property
    def source(self):
        body = [*self.lines, f"return [{', '.join(self.outputs)}]"]
        return f"def program({', '.join(self.inputs)}):\n" + "".join(f"    {s}\n" for s in body)

    def function(self):
        scope = dict(NAMES)
        exec(self.source, scope)
        return scope["program"]

    @property
    def calls(self):
        """The inputs of each."""
        return [self.inputs, *(resized(self.inputs, change) for change in self.resizings)]

    def script(self):
        """A file that needs only PyTorch and axloom, and shows the two results side by side."""
        makers = "".join(
            f"def arguments{number}():\n"
            + "".join(f"    {name} = {_spelt(each)}\n" for name, each in inputs.items())
            + f"    return [{', '.join(inputs)}]\n\n\n"
            for number, inputs in enumerate(self.calls)
        )
        options = f", options={{'disable': {list(self.disable)}}}" if self.disable else ""
        return _SCRIPT.format(
            helpers=inspect.getsource(torch_inputs).split("\n", 2)[2],
            observe=inspect.getsource(observe),
            program=self.source,
            makers=makers,
            target=_TARGET.format(self.target) if self.target else "",
            settings=f"dynamic={self.dynamic}{options}",
            calls=", ".join(f"arguments{number}" for number in range(len(self.calls))),
        )

    def __str__(self):
        calls = (
            "".join(f"{name} = {_spelt(each)}\n" for name, each in inputs.items())
            for inputs in self.calls
        )
        settings = f"dynamic={self.dynamic}, disable={self.disable}, target={self.target}"
        return self.source + "# and then\n".join(calls) + settings


def resized(inputs, change):
    def new(each):
        if not isinstance(each, Input):
            return each if VARIABLE.search(each) else f"{each} + 1"
        shape = tuple(change.get(extent, extent) for extent in each.shape)
        return replace(each, shape=shape, below=change.get(each.below, each.below))

    return {name: new(each) for name, each in inputs.items()}


def make_arguments(inputs, device=None):
    made = {}
    for name, each in inputs.items():
        made[name] = each.make(device) if isinstance(each, Input) else eval(each, NAMES | made)
    return list(made.values())


def observe(function, arguments):
    """All that a call gives or changes: results, gradients, and the memory under its arguments."""
    tensors = {f"argument {n}": x for n, x in enumerate(arguments) if torch.is_tensor(x)}
    seen = {f"result {n}": result for n, result in enumerate(function(*arguments))}
    leaves = {name: x for name, x in tensors.items() if x.requires_grad and x.is_leaf}
    if roots := [result for result in seen.values() if result.requires_grad]:
        weights = [Input(r.shape, r.dtype, seed=n).make(r.device) for n, r in enumerate(roots)]
        gradients = torch.autograd.grad(roots, [*leaves.values()], weights, materialize_grads=True)
        seen |= {f"gradient of {name}": each.contiguous() for name, each in zip(leaves, gradients)}
    for name, x in tensors.items():
        seen[f"memory of {name}"] = x.new_empty(0).set_(x.untyped_storage())
    return seen


def _spelt(each):
    if not isinstance(each, Input):
        return each
    fields = [(f.name, getattr(each, f.name), f.default) for f in dataclasses.fields(each)[1:]]
    settings = "".join(f", {name}={value!r}" for name, value, usual in fields if value != usual)
    return f"Input({each.shape}{settings}).make()"


_TARGET = """\
from dataclasses import replace
from axloom import pipeline

target = replace(pipeline.host_target(1), **{})
pipeline.host_target = lambda cores: target
"""
_SCRIPT = """\
from math import inf, nan

import torch.nn.functional as F
{helpers}

{observe}

{program}

{makers}{target}\
compiled = torch.compile(program, backend="axloom", fullgraph=True, {settings})
for arguments in [{calls}]:
    actual, expected = observe(compiled, arguments()), observe(program, arguments())
    for name, eager in expected.items():
        mine = actual[name]
        same = (mine.shape, mine.dtype, mine.stride()) == (eager.shape, eager.dtype, eager.stride())
        if not same or str(mine.tolist()) != str(eager.tolist()):
            print(name, "differs", mine, mine.stride(), eager, eager.stride(), sep="\\n")
"""
