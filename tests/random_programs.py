"""Seeded random PyTorch programs, compiled natively and compared with eager.

    python tests/random_programs.py FIRST_SEED COUNT

Programs are traced with make_fx, which is far quicker than torch.compile, and compiled for a
target drawn from several vector widths, cache sizes and core counts. All run on this CPU.
"""

import dataclasses
import math
import random
import sys
import traceback
from unittest import mock

import torch
import torch.nn.functional as F
from torch._dynamo.source import LocalSource
from torch.fx.experimental.proxy_tensor import make_fx

from axloom import pipeline
from axloom.frontend.torch.host import TorchHost
from axloom.frontend.torch.translate import translate
from axloom.options import PASSES, Options
from axloom.targets.cpu.machines import host_target

EXTENTS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 31, 32, 33, 48, 64, 67, 100, 130, 256, 600, 1031)
MOST_ELEMENTS = 400_000


class Program:
    """Source text, grown a line at a time beside the values that eager gives it."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.scope = {"torch": torch, "F": F}
        self.inputs, self.recipes, self.values, self.lines = [], [], [], []
        shape = [self.rng.choice(EXTENTS) for _ in range(self.rng.choice((1, 2, 2, 3, 3, 4, 4)))]
        while math.prod(shape) > MOST_ELEMENTS:
            shape[self.rng.randrange(len(shape))] = self.rng.choice(EXTENTS[:10])
        self.values.append(self.new_input(shape))
        for _ in range(self.rng.randint(1, 9)):
            self.grow()
        self.outputs = [self.values[-1], *(v for v in self.values[1:-1] if self.rng.random() < 0.2)]

    @property
    def source(self):
        body = [*self.lines, f"return [{', '.join(self.outputs)}]"]
        return f"def program({', '.join(self.inputs)}):\n" + "".join(f"    {s}\n" for s in body)

    def new_input(self, shape, below=None):
        """Floats in any memory order and with gaps, or else indices `below` a bound."""
        order = list(range(len(shape)))
        if math.prod(shape) > 4 * MOST_ELEMENTS:
            raise ValueError("too large")
        if self.rng.random() < 0.25:
            self.rng.shuffle(order)
        name = f"x{len(self.inputs)}"
        self.recipes.append((shape, order, self.rng.choice((1,) * 8 + (2, 3)), below))
        self.scope[name] = self.tensor(*self.recipes[-1])
        self.inputs.append(name)
        return name

    def tensor(self, shape, order, step, below):
        stored = [*(shape[axis] for axis in order), step]
        if below is None:
            tensor = torch.randn(stored, generator=self.generator)
        else:
            tensor = torch.randint(below, stored, generator=self.generator)
        return tensor[..., 0].permute([order.index(axis) for axis in range(len(shape))]).detach()

    def resized_inputs(self):
        """New inputs, with one extent changed wherever it occurs."""
        old = self.rng.choice(self.recipes[0][0])
        change = {old: self.rng.choice([n for n in range(2, 2 * old + 40) if n != old])}
        return [
            self.tensor([change.get(n, n) for n in shape], order, step, change.get(below, below))
            for shape, order, step, below in self.recipes
        ]

    def grow(self):
        name = self.values[-1] if self.rng.random() < 0.75 else self.rng.choice(self.values)
        shape = list(self.scope[name].shape)
        try:
            text = self.rng.choice(STEPS)(self, name, shape, self.rng.randrange(len(shape)))
            value = eval(text, self.scope)
        except (RuntimeError, IndexError, ValueError):
            return
        if 0 < value.numel() <= 2 * MOST_ELEMENTS and value.abs().max() < 1e4:
            self.values.append(f"v{len(self.values)}")
            self.scope[self.values[-1]] = value
            self.lines.append(f"{self.values[-1]} = {text}")

    def pointwise(self, x, shape, dim):
        forms = ("{0}.tanh()", "{0} * 0.5 + 1", "F.gelu({0})", "{0}.relu()", "{0}.sin()",
                 "{0}.sigmoid()", "({0} * {0} + 1).log()",
                 "{0}.double().cos().to({0}.dtype)")  # fmt: skip
        return self.rng.choice(forms).format(x)

    def binary(self, x, shape, dim):
        other = self.rng.choice(self.values)
        if self.rng.random() < 0.4:
            other = self.new_input([n if self.rng.random() < 0.7 else 1 for n in shape])
        elif self.rng.random() < 0.2:
            other += ".transpose(0, -1)"
        pair = torch.broadcast_shapes(shape, eval(other, self.scope).shape)
        if math.prod(pair) > 2 * MOST_ELEMENTS:
            raise ValueError("too large")
        return self.rng.choice(("{} + {}", "{} * {}", "torch.maximum({}, {})")).format(x, other)

    def reduce(self, x, shape, dim):
        dims = sorted({dim, *(d for d in range(len(shape)) if self.rng.random() < 0.3)})
        kind = self.rng.choice(("mean", "mean", "amax", "sum", "logsumexp", "var"))
        keep = self.rng.random() < 0.6
        reduced = f"{x}.{kind}({dims}, keepdim={keep})"
        return f"{x} - {reduced}" if keep and self.rng.random() < 0.5 else reduced

    def position(self, x, shape, dim):
        # Of an input alone, where rounding cannot move the extreme.
        x = self.inputs[0]
        return f"{x}.argmax({dim % self.scope[x].dim()}, keepdim=True).to({x}.dtype) / 64"

    def normalise(self, x, shape, dim):
        forms = (f"{x}.softmax({dim})", f"{x}.log_softmax({dim})", f"{x}.cumsum({dim})",
                 f"F.layer_norm({x}, {x}.shape[{dim}:], eps=0.1)",
                 f"F.group_norm({x}, {self.rng.choice((1, 2, 4))}, eps=0.1)")  # fmt: skip
        return self.rng.choice(forms)

    def view(self, x, shape, dim):
        rng = self.rng
        start = rng.randrange(shape[dim])
        forms = (
            f"{x}.transpose({dim}, -1)",
            f"{x}.transpose({dim}, 0).contiguous()",
            f"{x}.flatten({dim})",
            f"{x}.flatten(0, {dim})",
            f"{x}.unflatten({dim}, (-1, {rng.choice((2, 3, 4, 8))}))",
            f"{x}.reshape(-1, {x}.shape[{dim}])",
            f"{x}[{':, ' * dim}{start // 2}::{rng.choice((1, 2, 3))}]",
            f"{x}.select({dim}, {start})",
            f"{x}.flip({dim})",
            f"{x}.roll({start}, {dim})",
            f"{x}.repeat_interleave(2, {dim})",
            f"{x}[{':, ' * dim}1:] - {x}[{':, ' * dim}:-1]",
        )
        return rng.choice(forms)

    def join(self, x, shape, dim):
        if self.rng.random() < 0.5:
            return f"F.pad({x}, {[self.rng.randint(-1, 9) for _ in range(2 * (len(shape) - dim))]})"
        other = self.new_input([*shape[:dim], self.rng.choice(EXTENTS[:14]), *shape[dim + 1 :]])
        return f"torch.cat([{other}, {x}, {other}.exp()], {dim})"

    def indirect(self, x, shape, dim):
        taken = [*shape[:dim], self.rng.choice(EXTENTS[:17]), *shape[dim + 1 :]]
        kind = self.rng.randrange(4)
        index = self.new_input(taken if kind % 2 else [taken[dim]], below=shape[dim])
        if kind < 2:
            return f"{x}.{('index_select', 'gather')[kind]}({dim}, {index})"
        return (
            f"{x}.{('index_add', 'scatter_add')[kind - 2]}({dim}, {index}, {self.new_input(taken)})"
        )

    def matmul(self, x, shape, dim):
        rng, depth, width = self.rng, shape[-1], self.rng.choice(EXTENTS)
        scale = f"{depth**-0.5:.3f}"
        if math.prod(shape) * max(width, math.prod(shape[-2:-1])) > 1e8:
            raise ValueError("too large")
        kind = rng.randrange(5)
        x = x if len(shape) > 1 else f"{x}[None]"
        if kind == 0:
            weight, bias = self.new_input([width, depth]), self.new_input([width])
            return f"F.linear({x}, {weight}, {bias}) * {scale}"
        if kind == 1:
            return f"{x} @ {self.new_input([*shape[:-2], depth, width])} * {scale}"
        if kind == 2:
            return f"{x} @ {x}.mT * {scale}"
        if kind == 3:
            weight = self.new_input([depth, width])
            return f"({x}.double() @ {weight}.double()).to({x}.dtype) * {scale}"
        return f"{self.new_input([width, shape[-2]])} @ {x} * {shape[-2] ** -0.5:.3f}"

    def attend(self, x, shape, dim):
        batch, heads, queries, depth = shape
        keys = self.rng.choice(EXTENTS[:19])
        k, v = (self.new_input([batch, heads, keys, depth]) for _ in range(2))
        extra = self.rng.choice(("", "is_causal=True", self.new_input([queries, keys])))
        return f"F.scaled_dot_product_attention({x}.tanh(), {k}, {v}, {extra})"

    def convolve(self, x, shape, dim):
        rng, rank = self.rng, len(shape) - 2
        window, stride = rng.choice((1, 2, 3, 3, 5)), rng.choice((1, 1, 2, 3))
        if rank not in (1, 2):
            raise ValueError("no image")
        if rng.random() < 0.25:
            kind = rng.choice(("max", "avg"))
            return f"F.{kind}_pool{rank}d({x}, {window}, {stride}, {window // 2})"
        groups = rng.choice([g for g in (1, 1, 1, 2, shape[1]) if shape[1] % g == 0])
        weight = [groups * rng.choice(EXTENTS[:13]), shape[1] // groups, *[window] * rank]
        settings = f"None, {stride}, {rng.randint(0, 2)}, {rng.choice((1, 1, 2))}, {groups}"
        scale = math.prod(weight[1:]) ** -0.5
        return f"F.conv{rank}d({x}, {self.new_input(weight)}, {settings}) * {scale:.3f}"


STEPS = (
    *[Program.pointwise, Program.binary, Program.reduce, Program.view, Program.matmul] * 3,
    *[Program.normalise, Program.convolve] * 2,
    *[Program.position, Program.join, Program.indirect, Program.attend],
)


def random_target(rng):
    vector_bytes, registers = rng.choice(((32, 16), (32, 16), (64, 32), (16, 32)))
    return dataclasses.replace(
        host_target(rng.choice((1, 2, 2, 16))),
        vector_bytes=vector_bytes,
        vector_registers=registers,
        l2_bytes=rng.choice((64 << 10, 512 << 10, 2 << 20)),
    )


def check(seed):
    """Returns how many sets of sizes the program was compared at."""
    program = Program(seed)
    rng, scope = program.rng, {"torch": torch, "F": F}
    exec(program.source, scope)
    function, args = scope["program"], [program.scope[name] for name in program.inputs]
    mode, target = rng.choice(("fake", "fake", "symbolic")), random_target(rng)
    disable = frozenset(name for name in PASSES if rng.random() < 0.04)
    try:
        traced = make_fx(torch.func.functionalize(function), tracing_mode=mode)(*args)
        translation = translate(traced)
        # Here even a weight's sizes are symbolic, which grouped convolution does not take.
        options = Options(strict=mode == "fake", disable=disable)
        with mock.patch.object(pipeline, "host_target", lambda cores: target):
            run = translation.bind(pipeline.compile_graph(translation.graph, options, TorchHost()))
        compare(run, function, args)
        others = [program.resized_inputs() for _ in range(3 if mode == "symbolic" else 0)]
        valid = [other for other in others if is_valid_call(traced, function, other)]
        for args in valid:
            compare(run, function, args)
    except Exception as error:
        layouts = [(tuple(arg.shape), arg.stride()) for arg in args]
        machine = dataclasses.replace(target, features="")
        error.add_note(f"{program.source}{layouts}\n{mode}, without {set(disable)}, {machine}")
        raise
    return 1 + len(valid)


def is_valid_call(traced, function, args):
    examples = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
    guards = examples[0].fake_mode.shape_env
    if max(arg.numel() for arg in args) > 4 * MOST_ELEMENTS:
        return False
    try:
        function(*args)
    except (RuntimeError, IndexError):
        return False
    # One at a time: PyTorch joins them without brackets, so an `or` in one lets the rest off.
    sources = [LocalSource(f"t{number}") for number in range(len(args))]
    conditions = guards.produce_guards(examples, sources, ignore_static=False)
    return all(guards.evaluate_guards_expression(condition, args) for condition in conditions)


def compare(run, function, args):
    """Each output must be about as close to the float64 answer as eager's is."""
    exact = function(*(arg.double() if arg.is_floating_point() else arg for arg in args))
    for mine, eager, truth in zip(run(list(args)), function(*args), exact, strict=True):
        assert mine.shape == eager.shape
        allowed = 20 * (eager - truth).abs().max() + 3e-5 * (truth.abs().max() + 1)
        assert (mine - truth).abs().max() <= allowed


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failures = calls = 0
    for seed in range(first, first + count):
        try:
            calls += check(seed)
        except Exception:
            failures += 1
            print(f"seed {seed}\n{traceback.format_exc(limit=-4)}", flush=True)
    print(f"{count} programs, {calls} calls compared, {failures} programs failed")
    sys.exit(bool(failures))
