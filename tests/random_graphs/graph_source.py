"""A NumPy program as printable data: its arguments, its lines and its outputs."""

import enum
import re
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Argument:
    shape: tuple
    dtype: str
    seed: int
    order: tuple | None = None
    """The axes as they lie in memory, outermost first."""
    step: int = 1
    """Of the innermost axis. Other than 1, it leaves gaps or runs backwards."""

    def make(self):
        order = self.order or tuple(range(len(self.shape)))
        stored = [self.shape[axis] for axis in order]
        stored[-1] *= abs(self.step)
        rng, kind = np.random.default_rng(self.seed), np.dtype(self.dtype).kind
        if kind == "f":
            values = rng.standard_normal(stored)
        else:
            values = rng.integers(*{"b": (0, 2), "u": (0, 200), "i": (-9, 10)}[kind], stored)
        return values.astype(self.dtype)[..., :: self.step].transpose(np.argsort(order))


class Rounding(enum.Enum):
    """How far two correct implementations of a line may differ, given the same operands."""

    EXACT = "not at all: it moves or selects values, or is one IEEE operation"
    FEW_ULP = "by a few roundings"
    SUM = "by the order in which terms are added"


@dataclass(frozen=True)
class Line:
    text: str
    target: str
    """The variable that it defines, or else writes into."""
    rounding: Rounding

    @property
    def defines(self):
        return self.text.startswith(f"{self.target} = ")

    @property
    def operands(self):
        names = dict.fromkeys(re.findall(r"\b[xv]\d+\b", self.text))
        return [name for name in names if name != self.target or not self.defines]


@dataclass(frozen=True)
class Program:
    arguments: dict
    lines: tuple
    outputs: tuple

    @property
    def source(self):
        body = [*(line.text for line in self.lines), f"return [{', '.join(self.outputs)}]"]
        return f"def program({', '.join(self.arguments)}):\n" + "".join(f"    {s}\n" for s in body)

    def resized(self, old, new):
        """With one extent changed wherever it occurs."""
        arguments = {
            name: replace(argument, shape=tuple(new if n == old else n for n in argument.shape))
            for name, argument in self.arguments.items()
        }
        return replace(self, arguments=arguments)
