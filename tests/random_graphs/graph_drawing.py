"""Drawing a random program, a step at a time beside the values that NumPy gives it."""

import contextlib
import math

import numpy as np
from graph_reference import MOST_ELEMENTS, Evaluation, Unsuitable, is_float
from graph_source import Argument, Line, Program, Rounding

SHORT = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17)
LONG = (*SHORT, 24, 31, 32, 33, 48, 64, 67, 100, 130, 256, 600, 1031, 4099)
DTYPES = (*["float32", "float64"] * 6, "int32", "int64", "uint8", "bool")


class Draft:
    """What steps add to. Values are known by their names."""

    def __init__(self, rng):
        self.rng = rng
        self.arguments, self.lines = {}, []
        self._evaluation = Evaluation()
        self._dtype = rng.choice(DTYPES)
        # The largest are shared among threads.
        sizes = ((1, 400), (400, 10_000), (40_000, MOST_ELEMENTS // 2))
        (self._size,) = rng.choices(sizes, (60, 28, 12))

    def __getitem__(self, name):
        return self._evaluation.values[name]

    @property
    def names(self):
        return list(self._evaluation.values)

    def is_exact(self, name):
        return self._evaluation.is_exact(name)

    def one_of(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def extent(self):
        return self.rng.choice(SHORT if self._size[1] <= 400 else LONG[:-2])

    def shape(self):
        least, most = self._size
        rank = self.one_of(1, 2, 2, 2, 2, 3, 3, 4)
        if rank == 1:
            return (self.rng.randint(least, most),)
        while True:
            shape = tuple(self.rng.choice(LONG) for _ in range(rank))
            if least <= math.prod(shape) <= most:
                return shape

    def argument(self, shape, dtype=None):
        rank, name = len(shape), f"x{len(self.arguments)}"
        argument = Argument(
            tuple(shape),
            str(dtype or (self._dtype if self.chance(0.8) else self.rng.choice(DTYPES))),
            self.rng.randrange(1000),
            tuple(self.rng.sample(range(rank), rank)) if self.chance(0.2) else None,
            self.one_of(2, 3, -1) if self.chance(0.12) else 1,
        )
        self._evaluation.add_argument(name, argument)
        self.arguments[name] = argument
        return name

    def let(self, expression, rounding=Rounding.EXACT):
        name = f"v{len(self.lines)}"
        return self.write(name, f"{name} = {expression}", rounding)

    def write(self, target, statement, rounding=Rounding.EXACT):
        line = Line(statement, target, rounding)
        self._evaluation.run(line)
        self.lines.append(line)
        return target

    def floating(self, x):
        if is_float(self[x]):
            return x
        return self.let(f"{x}.astype(np.{self.one_of('float32', 'float64')})")

    def require_room(self, *shapes):
        """For the result of broadcasting these, before NumPy allocates it."""
        with contextlib.suppress(ValueError):
            if math.prod(np.broadcast_shapes(*shapes)) <= MOST_ELEMENTS:
                return
        raise Unsuitable("they do not broadcast, or the result is too large")


def draw_program(rng, steps):
    """Each of `steps` takes a draft and the name of an array, adds lines, and names its result."""
    draft = Draft(rng)
    latest, wanted = (
        draft.argument(draft.shape()),
        rng.choice((2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 10)),
    )
    while len(draft.lines) < wanted:
        if not draft[latest].ndim or draft.chance(0.25):
            latest = rng.choice([name for name in draft.names if draft[name].ndim])
        with contextlib.suppress(Unsuitable):
            latest = rng.choice(steps)(draft, latest)
    read = {name for line in draft.lines for name in line.operands if name != line.target}
    defined = [line.target for line in draft.lines if line.defines]
    outputs = [name for name in defined if name not in read or draft.chance(0.1)]
    used = {name for line in draft.lines for name in line.operands}
    arguments = {name: argument for name, argument in draft.arguments.items() if name in used}
    return Program(arguments, tuple(draft.lines), tuple(outputs))
