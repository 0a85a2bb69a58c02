"""Growing a random program a line at a time, beside the values that eager gives it."""

import contextlib
import math
import random
import warnings
from dataclasses import replace

import torch
from torch_check import require_suitable
from torch_inputs import Input
from torch_program import NAMES, VARIABLE, Line, Program, resized
from torch_steps import DTYPES, FLOATS, STEPS
from torch_undefined import Defined, Unsuitable

from axloom.options import PASSES

SMALL = (1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 13)
EXTENTS = (*SMALL, *SMALL, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 67, 127, 130, 257, 600, 1031)
LONG = (4099, 20_000, 65_537)
MOST_ELEMENTS = 300_000
_ALIASES = ("{}", "{}[...]", "{}.transpose(0, -1)", "{}[1:]", "{}[..., ::2]", "{}[-1]")


class Draft:
    """What a step may ask for while it writes its line."""

    def __init__(self, rng):
        self.rng, self.scope = rng, dict(NAMES)
        self.inputs, self.lines, self.values = {}, [], []
        self.trains = rng.random() < 0.12
        self.size = rng.choice((60, 600, 600, 3000, 3000, 3000, 20_000, 150_000))
        self.dtype = rng.choice(FLOATS if self.trains else DTYPES)

    def __getitem__(self, name):
        return self.scope[name]

    def one_of(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def extent(self, most=2000):
        return 0 if self.chance(0.01) else self.rng.choice([n for n in EXTENTS if n <= most])

    def first_shape(self):
        shape = [self.extent() for _ in range(self.one_of(0, *[1, 2, 2, 2, 3, 3, 4, 4] * 3, 5))]
        if shape and len(shape) < 3 and self.size > LONG[0] and self.chance(0.3):
            shape[self.rng.randrange(len(shape))] = self.rng.choice(LONG)
        while _room(shape) > self.size:
            shape[self.rng.randrange(len(shape))] = self.rng.choice(SMALL)
        return shape

    def new(self, shape, dtype=None, **settings):
        """A new input, of any layout."""
        rng, rank = self.rng, len(shape)
        if _room(shape) > MOST_ELEMENTS:
            raise Unsuitable("too large")
        dtype = dtype or (self.dtype if self.chance(0.6) else rng.choice(DTYPES))
        values = self.one_of(*["plain"] * 5, "whole", "whole", "special", "special", "wide")
        if not dtype.is_floating_point and self.chance(0.3):
            values = "wide"
        each = Input(
            tuple(shape),
            dtype,
            "shifted" if self.chance(0.05) else values,
            seed=rng.randrange(1000),
            requires_grad=self.trains and dtype.is_floating_point and self.chance(0.75),
        )
        if self.chance(0.4) and settings.get("values") != "distinct":
            channels_last = (0, *range(2, rank), 1) if rank > 2 else ()
            each = replace(
                each,
                order=self.one_of((), channels_last, tuple(rng.sample(range(rank), rank))),
                step=self.one_of(1, 1, 1, 1, 2, 3),
                gap=self.one_of(0, 0, 0, 1, 5),
                offset=self.one_of(0, 0, 1, 7),
                expanded=tuple(axis for axis in range(rank) if self.chance(0.1)),
            )
        return self._add(replace(each, **settings))

    def indices(self, shape, below, values="index", dtype=torch.int64):
        if not below:
            raise Unsuitable("nothing to point at")
        return self.new(shape, dtype, values=values, below=below)

    def number(self, text):
        """A Python number as an argument, which is symbolic if sizes are."""
        return self._add(text)

    def alias(self):
        """A further input that shares the memory of the first."""
        return self._add(self.rng.choice(_ALIASES).format("x0"))

    def _add(self, each):
        name = f"x{len(self.inputs)}"
        self.scope[name] = each.make() if isinstance(each, Input) else eval(each, self.scope)
        self.inputs[name] = each
        return name

    def grow(self):
        x = self.values[-1] if self.chance(0.7) else self.rng.choice(self.values)
        before, name = dict(self.inputs), f"v{len(self.lines)}"
        try:
            text = self.rng.choice(STEPS)(self, x)
            line = Line(None if "] = " in text else name, text)
            with Defined():
                exec(str(line), self.scope)
            if line.name and _room(self[name].shape) > MOST_ELEMENTS:
                raise Unsuitable("too large")
        except (Unsuitable, RuntimeError, IndexError, ValueError, TypeError, OverflowError):
            self.inputs = before
            return
        self.lines.append(line)
        self.values += [name] if line.name else []


def _room(shape):
    """An empty tensor counts too: a reduction or a concatenation can fill it."""
    return math.prod(filter(None, shape))


def draw_target(rng):
    """Every one runs on this CPU. With tiny caches, small tensors take the paths of large ones."""
    vector_bytes, registers = rng.choice(((32, 16), (32, 16), (32, 16), (64, 32), (16, 32)))
    l1, l2 = rng.choice(((512, 4 << 10), (4 << 10, 32 << 10), (32 << 10, 512 << 10),
                         (48 << 10, 2 << 20)))  # fmt: skip
    return {
        "cores": rng.choice((1, 2, 2, 3, 16)),
        "vector_bytes": vector_bytes,
        "vector_registers": registers,
        "l1_bytes": l1,
        "l2_bytes": l2,
    }


def programs(seed):
    """An endless series, of which the first is the seed's own."""
    rng = random.Random(seed)
    while True:
        with contextlib.suppress(Unsuitable):
            with warnings.catch_warnings(action="ignore"):
                program = _draw(rng)
            yield program


def _draw(rng):
    draft = Draft(rng)
    draft.values.append(draft.new(draft.first_shape(), draft.dtype))
    if draft["x0"].dim() and not draft.trains and draft.chance(0.08):
        with contextlib.suppress(IndexError):
            draft.values.append(draft.alias())
    dynamic = draft.chance(0.1)
    length = rng.randint(1, 4 if draft.trains or dynamic else 8)
    while len(draft.lines) < length:
        draft.grow()
    read = {name for line in draft.lines for name in VARIABLE.findall(line.text)}
    outputs = [v for v in draft.values if v not in read or draft.chance(0.1)] or draft.values[-1:]
    program = Program(
        draft.inputs,
        tuple(draft.lines),
        tuple(outputs),
        dynamic=dynamic,
        disable=tuple(name for name in PASSES if draft.chance(0.03)),
        target=draw_target(rng),
    )
    require_suitable(program.function(), program.inputs)
    return replace(program, resizings=_resizings(rng, program)) if dynamic else program


def _resizings(rng, program):
    tensors = [each for each in program.inputs.values() if isinstance(each, Input)]
    extents = sorted({n for each in tensors for n in each.shape if n > 1})
    found = []
    for _ in range(5 if extents else 0):
        changed = rng.sample(extents, min(len(extents), rng.choice((1, 1, 2))))
        change = {old: rng.randint(2, 2 * old + 20) for old in changed}
        shapes = ([change.get(n, n) for n in each.shape] for each in tensors)
        if len(found) < 2 and max(map(_room, shapes)) <= MOST_ELEMENTS:
            with contextlib.suppress(Unsuitable):
                require_suitable(program.function(), resized(program.inputs, change))
                found.append(change)
    return tuple(found)
